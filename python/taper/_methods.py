"""All the models of an archive, which share their weights and their state."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NoReturn, Unpack

from taper import _native
from taper._model import Instance, Method, compiled, run_options
from taper._sources import Path, Signature

if TYPE_CHECKING:
    from taper import _keywords as keywords


class Methods(Mapping[str, Method]):
    """The models by name, as `load_all` returns them. Calls from several threads take turns."""

    def __init__(self, signatures: Mapping[str, Signature], program: _native.ProgramHandle) -> None:
        self._signatures, self._program = signatures, program
        self._instance = Instance(program)
        self._methods = {
            name: Method(signature, self._instance, name) for name, signature in signatures.items()
        }

    def __getitem__(self, name: str) -> Method:
        return self._methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def __len__(self) -> int:
        return len(self._methods)

    def reset(self) -> None:
        """Puts the buffers that any of the models writes back as they were."""
        self._instance.reset()

    def clone(self) -> Methods:
        """The same code and weights, with threads of their own and state as after `reset`."""
        return Methods(self._signatures, self._program)

    def __reduce__(self) -> NoReturn:
        raise TypeError("these models cannot be pickled; call taper.load_all in each process")

    def __repr__(self) -> str:
        return f"<taper.Methods {', '.join(self)}>"


def load_all(path: Path, **options: Unpack[keywords.Program]) -> Methods:
    """Compiles all the models of a .pt2 file, or opens a folder that `taper compile` made of them.
    A buffer that one of them writes is the same state in all that have a buffer of its name."""
    run_options(options)
    if options.get("model_name") is not None:
        raise TypeError("load_all takes all the models; for model_name, call load")
    whole = _native.model_load_all(os.fsencode(path))
    signatures = {name: Signature(method) for name, method in _native.model_methods(whole)}
    return Methods(signatures, compiled(Signature(whole), options))
