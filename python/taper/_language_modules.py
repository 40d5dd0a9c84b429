"""Modules that hold a transformers model's caches in buffers, so that torch.export keeps them."""

import inspect
from typing import Any

import torch
from transformers import cache_utils

from taper._errors import UnsupportedError

PARTS = ("keys", "values")
PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def call(model: Any, cache: Any, **inputs: Any) -> Any:
    """transformers has had two names for the cache."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    result = model(**inputs, **{name: cache}, use_cache=True, return_dict=True)
    return result, getattr(result, name, None)


def plain_layers(cache: Any) -> list[Any]:
    layers = getattr(cache, "layers", None)
    if not layers:
        raise UnsupportedError("it keeps no keys and values in a transformers cache")
    for index, layer in enumerate(layers):
        if type(layer) not in PLAIN_LAYERS or layer.keys is None:
            raise UnsupportedError(
                f"its layer {index} keeps a {type(layer).__name__}, and not just keys and values"
            )
    return list(layers)


def room_for(positions: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(*like.shape[:2], positions, like.shape[3])


class Decoder(torch.nn.Module):
    """Takes the next tokens. What came before is in buffers: each layer's keys and values, and how
    many of them there are. A sliding window is left to the mask, since transformers' own cache for
    it counts in Python."""

    def __init__(self, model: Any, filled: Any, context: int, all_logits: bool) -> None:
        """`filled` is a cache that the model has made, which shows each layer's shapes."""
        super().__init__()
        self.model, self.all_logits = model, all_logits
        self.cache = cache_utils.Cache(layers=[])
        for index, found in enumerate(plain_layers(filled)):
            layer = cache_utils.StaticLayer(max_cache_len=context)
            layer.lazy_initialization(found.keys, found.values)
            self.cache.layers.append(layer)
            for name in (*PARTS, "cumulative_length"):
                self.register_buffer(f"{name}_{index}", getattr(layer, name))

    def logits(self, tokens: torch.Tensor) -> Any:
        return call(self.model, self.cache, input_ids=tokens)[0].logits

    def forward(self, tokens: torch.Tensor) -> Any:
        # Export swaps the buffers for stand-ins, and the cache must write to those.
        for index, layer in enumerate(self.cache.layers):
            for name in (*PARTS, "cumulative_length"):
                setattr(layer, name, getattr(self, f"{name}_{index}"))
        # The quantizer judges every position, and the compiler computes only what is returned.
        logits = self.logits(tokens)
        return logits if self.all_logits else logits[:, -1]


class Encoder(torch.nn.Module):
    """Leaves the keys and values of each cross-attention in buffers, and empties the decoder's
    cache. Tokens fill the start of those buffers, and a mask says how much."""

    def __init__(
        self, model: Any, frontend: torch.nn.Module | None, source: torch.Tensor, context: int
    ) -> None:
        super().__init__()
        self.model, self.frontend = model, frontend
        self.takes_tokens = not source.is_floating_point()
        hidden, self.filled = self.encode(source)
        positions = context if self.takes_tokens else hidden.shape[1]
        self.hidden_shape = (1, positions, hidden.shape[2])
        for index, layer in enumerate(plain_layers(self.filled.cross_attention_cache)):
            self.register_buffer(f"cumulative_length_{index}", torch.tensor(0))
            for name in PARTS:
                self.register_buffer(
                    f"cross_{name}_{index}", room_for(positions, getattr(layer, name))
                )
        mask = torch.zeros(1, positions, dtype=torch.bool) if self.takes_tokens else None
        self.register_buffer("source_mask", mask)

    def inputs_for(self, source: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = source if self.frontend is None else self.frontend(source)
        return {self.model.main_input_name: inputs}

    def encode(self, source: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Only a step of the decoder fills the cache. Nothing needs the rest of that step."""
        cache = cache_utils.EncoderDecoderCache(
            cache_utils.DynamicCache(), cache_utils.DynamicCache()
        )
        token = torch.zeros(1, 1, dtype=torch.int64)
        result, _ = call(self.model, cache, **self.inputs_for(source), decoder_input_ids=token)
        return result.encoder_last_hidden_state, cache

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        hidden, cache = self.encode(source)
        length = hidden.shape[1]
        for index, layer in enumerate(cache.cross_attention_cache.layers):
            getattr(self, f"cumulative_length_{index}").zero_()
            for name in PARTS:
                buffer = getattr(self, f"cross_{name}_{index}")
                if self.takes_tokens:
                    buffer.index_copy_(2, torch.arange(length), getattr(layer, name))
                else:
                    buffer.copy_(getattr(layer, name))
        if self.takes_tokens:
            mask = self.get_buffer("source_mask")
            mask.copy_(torch.arange(mask.shape[1])[None] < length)
        return hidden


class CrossDecoder(Decoder):
    """A decoder that has its encoder's buffers too, under the same names."""

    def __init__(self, encoder: Encoder, context: int, all_logits: bool) -> None:
        super().__init__(encoder.model, encoder.filled.self_attention_cache, context, all_logits)
        self.hidden_shape = encoder.hidden_shape
        for name, buffer in encoder.named_buffers(recurse=False):
            self.register_buffer(name, buffer)

    def logits(self, tokens: torch.Tensor) -> Any:
        cross = cache_utils.Cache(layers=[cache_utils.DynamicLayer() for _ in self.cache.layers])
        for index, layer in enumerate(cross.layers):
            layer.keys, layer.values = (getattr(self, f"cross_{name}_{index}") for name in PARTS)
            layer.is_initialized = True
        # With a full cache, the model reads only the shape of the encoder's result.
        hidden = torch.zeros(self.hidden_shape, dtype=self.model.dtype)
        result, _ = call(
            self.model,
            cache_utils.EncoderDecoderCache(self.cache, cross),
            decoder_input_ids=tokens,
            encoder_outputs=(hidden,),
            attention_mask=getattr(self, "source_mask", None),
        )
        return result.logits
