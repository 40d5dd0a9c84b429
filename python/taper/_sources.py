"""Opens a model, whichever way it is given, and turns keywords into the library's options."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from taper import _native

Path: TypeAlias = str | os.PathLike[str]

DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
DLPACK_BOOL = 6

# The library ignores an option that is not for the work at hand, which would hide a slip.
QAT_OPTIONS = ("freeze_norms_after", "freeze_observers_after", "like_torchao")
TRAINING_OPTIONS = (
    *("loss", "label_smoothing", "ignore_index", "optimizer", "momentum", "weight_decay", "clip"),
    *("freeze", "freeze_norms", "classes", *QAT_OPTIONS),
)
QUANTIZING_OPTIONS = (
    *("preset", "observer", "weight_bits", "per_tensor", "weights_only", "skip", *QAT_OPTIONS),
    *("check", "max_drop", "min_snr"),
)


@dataclass(frozen=True)
class Port:
    """An input or output. None stands for an extent that depends on the inputs."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


def as_port(name: str, code: int, bits: int, shape: tuple[int, ...]) -> Port:
    dtype = "bool" if code == DLPACK_BOOL else f"{DLPACK_KINDS[code]}{bits}"
    return Port(name, dtype, tuple(extent if extent >= 0 else None for extent in shape))


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def open_program(program: object) -> _native.ModelHandle:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(program, torch.export.ExportedProgram):
        advice = "; export it with torch.export.export" if is_module(program) else ""
        kind = type(program).__name__
        raise TypeError(f"expected a path or an ExportedProgram, got {kind}{advice}")
    # The library keeps the file open, so its name can go.
    with tempfile.TemporaryDirectory(prefix="taper-") as folder:
        path = os.path.join(folder, "exported.pt2")
        torch.export.save(program, path)
        return _native.model_load(os.fsencode(path))


class Source:
    """A loaded model, not yet compiled."""

    def __init__(self, model: object) -> None:
        if isinstance(model, str | os.PathLike):
            self.handle = _native.model_load(os.fsencode(model))
        else:
            self.handle = open_program(model)
        self.inputs = tuple(as_port(*port) for port in _native.model_inputs(self.handle))
        self.outputs = tuple(as_port(*port) for port in _native.model_outputs(self.handle))
        self.carries_state = _native.model_carries_state(self.handle)


def option_text(value: Any, nested: bool = False) -> str:
    """["a", "b"] reads a,b and [(1, 3), (2,)] reads [1,3],[2]."""
    if isinstance(value, list | tuple):
        items = ",".join(option_text(item, nested=True) for item in value)
        return f"[{items}]" if nested else items
    if isinstance(value, bool):
        return "true" if value else "false"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def refuse_options(options: Mapping[str, object], names: Iterable[str], advice: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise TypeError(f"{name} goes with {advice}")


def make_options(keywords: Mapping[str, object]) -> _native.OptionsHandle:
    """None and an empty list leave the default."""
    options = _native.options_create()
    for name, value in keywords.items():
        if value is not None and not (isinstance(value, list | tuple) and not value):
            _native.options_set(options, name, os.fsencode(option_text(value)))
    return options
