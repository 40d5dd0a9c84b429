"""Loading a model, and calling it."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from taper import _native
from taper._arrays import Allocator, borrow, converted, is_array, is_tensor, new_arrays, new_tensors
from taper._errors import Error, note
from taper._sources import (
    QUANTIZING_OPTIONS,
    TRAINING_OPTIONS,
    Path,
    Port,
    Source,
    make_options,
    refuse_options,
)

if TYPE_CHECKING:
    from torch.export import ExportedProgram

KEPT_SIZES = 4  # each holds a prepared copy of the weights


class Model:
    """A compiled model, as `load` returns it. Calls from several threads take turns."""

    def __init__(self, source: Source, program: _native.ProgramHandle) -> None:
        self._source, self._program = source, program
        self._instance = _native.instance_create(program)
        self._lock = threading.Lock()
        self._names = [port.name for port in source.inputs]
        self._dtypes = [port.dtype for port in source.outputs]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._source.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._source.outputs

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Takes an array for each of `self.inputs`, in order or by name, and returns the output,
        or a tuple if there are several: torch tensors if an input is one, else NumPy arrays."""
        if named or len(inputs) != len(self._names):
            inputs = self._in_order(inputs, named)
        allocate = new_tensors if any(map(is_tensor, inputs)) else new_arrays
        try:
            outputs = self._run(inputs, allocate)
        except Error:  # so that a call with the model's own dtypes spends nothing on comparing them
            fitted = self._converted(inputs)
            if all(map(operator.is_, fitted, inputs)):
                raise
            outputs = self._run(fitted, allocate)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: Sequence[Any], allocate: Allocator) -> list[Any]:
        borrowed = list(map(borrow, inputs))
        with self._lock:
            shapes = _native.instance_bind(self._instance, borrowed, len(self._dtypes))
            outputs, memory = allocate(shapes, self._dtypes)
            _native.instance_run(self._instance, borrowed, memory)
        return outputs

    def _converted(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            converted(value, port.dtype) if is_array(value) else value
            for value, port in zip(inputs, self.inputs, strict=True)
        ]

    def _in_order(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(inputs) :]
        if len(inputs) > len(self._names) or named.keys() != set(rest):
            also = f" and {', '.join(named)} by name" if named else ""
            raise TypeError(
                f"the model takes ({', '.join(self._names)}), but got {len(inputs)} in order{also}"
            )
        return (*inputs, *map(named.get, rest))

    def reset(self) -> None:
        """Puts the buffers that the model writes, such as a KV cache, back as they were."""
        with self._lock:
            _native.instance_reset(self._instance)

    def clone(self) -> Model:
        """A model that shares this one's code and weights, and can run at the same time. It has
        threads and working memory of its own, and buffers as they are after `reset`."""
        return Model(self._source, self._program)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<taper.Model ({inputs}) -> ({outputs})>"


class ResizingModel(Model):
    """Compiles a static export again for each other batch or length that it is given."""

    def __init__(
        self, source: Source, program: _native.ProgramHandle, options: Mapping[str, object]
    ) -> None:
        super().__init__(source, program)
        self._options = options
        self._for_shapes = functools.lru_cache(KEPT_SIZES)(self._compile)

    def _compile(self, shapes: tuple[tuple[int, ...], ...]) -> Model:
        return Model(
            self._source, compiled(self._source, {**self._options, "input_shapes": shapes})
        )

    def _run(self, inputs: Sequence[Any], allocate: Allocator) -> list[Any]:
        shapes = tuple(tuple(np.shape(array)) for array in inputs)
        pairs = (
            zip(shape, port.shape, strict=False)
            for shape, port in zip(shapes, self.inputs, strict=True)
        )
        if all(fixed in (given, None) for pair in pairs for given, fixed in pair):
            return super()._run(inputs, allocate)
        return self._for_shapes(shapes)._run(inputs, allocate)

    def clone(self) -> Model:
        return ResizingModel(self._source, self._program, self._options)


def run_options(options: Mapping[str, object]) -> _native.OptionsHandle:
    refuse_options(options, QUANTIZING_OPTIONS, "taper.quantize")
    refuse_options(options, ("state",), "taper.train or taper.quantize; a model has reset()")
    refuse_options(options, TRAINING_OPTIONS, "taper.train")
    return make_options(options)


def compiled(source: Source, options: Mapping[str, object]) -> _native.ProgramHandle:
    program = _native.program_create(source.handle, make_options(options))
    for text in _native.program_notes(program):
        note(text)
    return program


def load(model: Path | ExportedProgram, **options: object) -> Model:
    """Compiles a .pt2 file or an ExportedProgram, or opens a folder that `taper compile` wrote.
    The options are those of taper.h, such as `threads=4` or `mode="eval"`."""
    run_options(options)
    source = Source(model)
    program = compiled(source, options)
    # Each size would have state of its own, so such a model takes one: that of `input_shapes`.
    if options.get("resize") and not (options.get("input_shapes") or source.carries_state):
        return ResizingModel(source, program, options)
    return Model(source, program)
