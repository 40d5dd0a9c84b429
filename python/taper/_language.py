"""taper.export, which needs torch and transformers only once it is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from taper._sources import Path

if TYPE_CHECKING:
    import torch

USUAL_CONTEXT = 2048


def most_positions(config: Any) -> int | None:
    names = ("max_target_positions", "max_position_embeddings")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def export(
    model: torch.nn.Module,
    output: Path,
    *,
    context: int | None = None,
    all_logits: bool = False,
    frontend: torch.nn.Module | None = None,
    example: torch.Tensor | None = None,
) -> None:
    """Writes a Hugging Face causal or encoder-decoder model, with its KV cache, as a .pt2 file.

    The written model takes the next `tokens`, of shape [1, length], and returns the logits of the
    token after them, or with `all_logits` of the token after each. Its cache holds `context`
    tokens: by default 2,048, or as many as the model has positions for if that is fewer.

    An encoder-decoder becomes two models. `encoder` takes a `source`, and starts `decoder` afresh
    on it. A source is up to `context` tokens, or else has the shape of `example`, which Whisper
    does not need. `frontend` turns such a source into what the model's own encoder takes.
    """
    if not (hasattr(model, "can_generate") and model.can_generate()):  # type: ignore[operator]
        raise TypeError(
            f"expected a transformers model that generates text, got {type(model).__name__}; "
            "export any other with torch.export"
        )
    config: Any = model.config
    most = most_positions(config.get_text_config(decoder=True))
    if context is None:
        context = min(most or USUAL_CONTEXT, USUAL_CONTEXT)
    if context < 2:
        raise ValueError(f"the context must be at least 2 tokens, and is {context}")
    if most and context > most:
        raise ValueError(f"the context is {context} tokens, but the model has {most} positions")
    if not config.is_encoder_decoder and (frontend is not None or example is not None):
        raise ValueError("`frontend` and `example` are for an encoder, and this model has none")
    if frontend is not None and example is None:
        raise ValueError("`frontend` needs an `example` of what it takes")

    from taper._language_export import write_model

    write_model(model, os.fspath(output), context, all_logits, frontend, example)
