"""Lets torch.export take a CTC loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def result_shapes(scores: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    steps, batch, _classes = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * targets.shape[-1] + 1)


@contextmanager
def exporting_ctc() -> Iterator[None]:
    """Within it, torch.export takes `ctc_loss`. PyTorch has no rule for its shapes, since a table
    that it keeps depends on the longest target. No file reads that table, so a bound will do."""
    import torch

    library = torch.library.Library("aten", "FRAGMENT")
    try:
        for name in ("aten::_ctc_loss", "aten::_ctc_loss.Tensor"):
            with suppress(RuntimeError):  # it has a rule already
                torch.library.register_fake(name, result_shapes, lib=library)
        yield
    finally:
        library._destroy()  # or torch.compile would take the bound for the size
