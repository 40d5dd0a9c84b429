"""Opens a model, whichever way it is given."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from taper import _native
from taper._files import Origin

Path: TypeAlias = str | os.PathLike[str]

DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
DLPACK_BOOL = 6


@dataclass(frozen=True)
class Port:
    """An input or output. None stands for an extent that depends on the inputs."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    is_written: bool = False
    """Whether it is an input that the model changes in place."""


@dataclass(frozen=True)
class Constant:
    """An argument that the export has fixed."""

    position: int  # among the inputs and constants together
    value: Any


def as_port(name: str, code: int, bits: int, shape: tuple[int, ...], is_written: int) -> Port:
    dtype = "bool" if code == DLPACK_BOOL else f"{DLPACK_KINDS[code]}{bits}"
    extents = tuple(extent if extent >= 0 else None for extent in shape)
    return Port(name, dtype, extents, bool(is_written))


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def open_path(path: Path, name: str | None) -> tuple[_native.ModelHandle, Origin]:
    return _native.model_load(os.fsencode(path), name), Origin(os.fspath(path))


def saved(program: object, path: str) -> str:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(program, torch.export.ExportedProgram):
        advice = "; export it with torch.export.export" if is_module(program) else ""
        kind = type(program).__name__
        raise TypeError(f"expected a path or an ExportedProgram, got {kind}{advice}")
    torch.export.save(program, path)
    return path


def open_program(program: object, name: str | None) -> tuple[_native.ModelHandle, Origin]:
    # The library keeps the file open, so its name can go.
    with tempfile.TemporaryDirectory(prefix="taper-") as folder:
        return open_path(saved(program, os.path.join(folder, "exported.pt2")), name)


def is_equal(given: Any, wanted: object) -> bool:
    if wanted is None or isinstance(wanted, str):
        return isinstance(given, type(wanted)) and given == wanted
    same = given == wanted if wanted == wanted else given != given  # NaN
    return bool(same.all() if hasattr(same, "all") else same)


class Signature:
    """What a loaded model takes and gives."""

    def __init__(self, handle: _native.ModelHandle) -> None:
        self.handle = handle
        self.inputs = tuple(as_port(*port) for port in _native.model_inputs(self.handle))
        self.outputs = tuple(as_port(*port) for port in _native.model_outputs(self.handle))
        self.constants = {
            name: Constant(position, json.loads(value))
            for name, position, value in _native.model_constants(self.handle)
        }

    def require_constants(self, given: Mapping[str, Any]) -> None:
        """Refuses another value than the export's, for those names that are constants'."""
        for name in self.constants.keys() & given.keys():
            wanted = self.constants[name].value
            if not is_equal(given[name], wanted):
                raise ValueError(
                    f"the export has fixed the argument {name!r} at {wanted!r}; export the model "
                    "again with the new value, or with a tensor there"
                )


class Source(Signature):
    """A loaded model, not yet compiled."""

    def __init__(self, model: object, options: Mapping[str, object]) -> None:
        name = None if options.get("model_name") is None else str(options["model_name"])
        if isinstance(model, str | os.PathLike):
            handle, self.origin = open_path(model, name)
        else:
            handle, self.origin = open_program(model, name)
        super().__init__(handle)
