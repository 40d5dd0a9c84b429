"""Loading a model, and calling it."""

from __future__ import annotations

import functools
import operator
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from taper import _native
from taper._arrays import (
    Allocator,
    borrow,
    converted,
    current_stream,
    cut_to,
    given_outputs,
    gpu_among,
    is_array,
    is_foreign_on_gpu,
    is_tensor,
    new_arrays,
    tensors_on,
    writing_to,
)
from taper._errors import Error, note
from taper._files import Stored, restored
from taper._options import make_options
from taper._sources import Path, Port, Signature, Source

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from taper import _keywords as keywords

KEPT_SIZES = 4  # each holds a prepared copy of the weights


class Instance:
    """A program's state and working memory, and the lock that keeps them to one thread."""

    def __init__(self, program: _native.ProgramHandle) -> None:
        self.handle = _native.instance_create(program)
        self.lock = threading.Lock()
        self.has_run = False
        with enlisting:
            instances.add(self)

    def reset(self) -> None:
        with self.lock:
            _native.instance_reset(self.handle)
            self.has_run = False


# A child would wait for ever on a lock that another thread held at the fork, and would find that
# thread's run half done. So a fork waits for the calls that are under way.
instances: weakref.WeakSet[Instance] = weakref.WeakSet()
enlisting = threading.RLock()
paused: list[Instance] = []


def pause_models() -> None:
    enlisting.acquire()
    for instance in list(instances):
        instance.lock.acquire()
        paused.append(instance)


def resume_models() -> None:
    while paused:
        paused.pop().lock.release()
    enlisting.release()


os.register_at_fork(
    before=pause_models, after_in_parent=resume_models, after_in_child=resume_models
)


def as_number(name: str, value: Any) -> Any:
    """The array with no elements that stands for a dynamic Python int."""
    if np.ndim(value) == 2:
        return value
    if operator.index(value) < 0:
        raise ValueError(f"the input {name!r} is a dynamic int, which may not be negative")
    return np.empty((operator.index(value), 0), np.int64)


class Method:
    """A model that can be called. With a `name`, it is one of several that share `instance`."""

    def __init__(self, signature: Signature, instance: Instance, name: str | None = None) -> None:
        self._signature, self._instance, self._name = signature, instance, name
        self._names = [port.name for port in signature.inputs]
        self._dtypes = [port.dtype for port in signature.outputs]
        ports = list(enumerate(signature.inputs))
        self._numbers = [i for i, port in ports if (port.dtype, port.shape) == ("int64", (None, 0))]
        self._written = [i for i, port in ports if port.is_written]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._signature.outputs

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Takes an array for each of `self.inputs`, in order or by name, and returns the output,
        or a tuple if there are several: torch tensors if an input is one, else NumPy arrays.
        If an input is on a GPU, so are the tensors, and the run is on torch's current stream."""
        inputs = self._as_arrays(inputs, named)
        gpu = gpu_among(inputs)
        allocate = tensors_on(gpu) if gpu or any(map(is_tensor, inputs)) else new_arrays
        outputs = self._run_fitted(inputs, allocate, current_stream(gpu), inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_into(self, outputs: Sequence[Any], /, *inputs: Any, **named: Any) -> None:
        """As a call, but it fills the caller's arrays, one for each of `self.outputs`."""
        inputs = self._as_arrays(inputs, named)
        if is_array(outputs) or len(outputs) != len(self._dtypes):
            raise TypeError(f"expected a list of {len(self._dtypes)} arrays for the outputs")
        arrays = (*inputs, *outputs)
        stream = current_stream(gpu_among(arrays))
        filled = self._run_fitted(inputs, given_outputs(outputs, stream), stream, arrays)
        if not all(map(operator.is_, filled, outputs)):
            raise ValueError("an output's size depends on data, so call the model to get it")

    def _as_arrays(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if named or len(inputs) != len(self._names):
            inputs = self._in_order(inputs, named)
        for index in self._numbers:
            number = as_number(self._names[index], inputs[index])
            inputs = (*inputs[:index], number, *inputs[index + 1 :])
        return inputs

    def _run_fitted(
        self, inputs: Sequence[Any], allocate: Allocator, stream: int | None, given: Sequence[Any]
    ) -> list[Any]:
        # Another library would not keep its memory for torch's stream.
        waits = stream is not None and any(map(is_foreign_on_gpu, given))
        try:
            return self._run(inputs, allocate, stream, waits)
        except Error:  # so that a call with the model's own dtypes spends nothing on comparing them
            fitted = self._converted(inputs)
            if all(map(operator.is_, fitted, inputs)):
                raise
            return self._run(fitted, allocate, stream, waits)

    def _run(
        self, inputs: Sequence[Any], allocate: Allocator, stream: int | None, waits: bool
    ) -> list[Any]:
        if not self._written:
            return self._run_borrowed([borrow(x, stream) for x in inputs], allocate, stream, waits)
        with writing_to(inputs, self._written) as arrays:
            return self._run_borrowed([borrow(x, stream) for x in arrays], allocate, stream, waits)

    def _run_borrowed(
        self, borrowed: list[object], allocate: Allocator, stream: int | None, waits: bool
    ) -> list[Any]:
        instance = self._instance
        with instance.lock:
            if self._name is not None:
                _native.instance_select(instance.handle, self._name)
            shapes = _native.instance_bind(instance.handle, borrowed, len(self._dtypes))
            outputs, memory = allocate(shapes, self._dtypes)
            instance.has_run = True
            settled = _native.instance_run(instance.handle, borrowed, memory, stream)
            if waits:
                _native.instance_wait(instance.handle)
        return outputs if settled is None else list(map(cut_to, outputs, settled))

    def _converted(self, inputs: Sequence[Any]) -> list[Any]:
        return [
            converted(value, port.dtype) if is_array(value) and not port.is_written else value
            for value, port in zip(inputs, self.inputs, strict=True)
        ]

    def _in_order(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """Arguments that the export has fixed may be given too, or be left out."""
        constants = self._signature.constants
        names = list(self._names)
        if len(inputs) + len(named.keys() - constants.keys()) > len(names):
            for name, constant in constants.items():
                names.insert(constant.position, name)
        given = dict(zip(names, inputs, strict=False)) | named
        if len(given) < len(inputs) + len(named) or given.keys() - constants.keys() != set(
            self._names
        ):
            also = f" and {', '.join(named)} by name" if named else ""
            raise TypeError(
                f"the model takes ({', '.join(names)}), but got {len(inputs)} in order{also}"
            )
        self._signature.require_constants(given)
        return tuple(given[name] for name in self._names)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        kind = "Model" if self._name is None else f"Method {self._name}"
        return f"<taper.{kind} ({inputs}) -> ({outputs})>"


class Model(Method):
    """A compiled model, as `load` returns it. Calls from several threads take turns."""

    def __init__(
        self, source: Source, program: _native.ProgramHandle, options: Mapping[str, object]
    ) -> None:
        super().__init__(source, Instance(program))
        self._source, self._program, self._options = source, program, options

    def reset(self) -> None:
        """Puts the buffers that the model writes, such as a KV cache, back as they were."""
        self._instance.reset()

    def clone(self) -> Model:
        """A model that shares this one's code and weights, and can run at the same time. It has
        threads and working memory of its own, and buffers as they are after `reset`."""
        return type(self)(self._source, self._program, self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the archive and the options, and is compiled when it is loaded."""
        if self._instance.has_run and _native.model_has_state(self._source.handle):
            raise TypeError(
                "the model has state from its earlier calls, which a pickle would lose; pickle "
                "its clone(), or reset() it first"
            )
        return load_stored, (self._source.origin.stored(), dict(self._options))


class ResizingModel(Model):
    """Compiles a static export again for each other batch or length that it is given."""

    def __init__(
        self, source: Source, program: _native.ProgramHandle, options: Mapping[str, object]
    ) -> None:
        super().__init__(source, program, options)
        self._for_shapes = functools.lru_cache(KEPT_SIZES)(self._compile)

    def _compile(self, shapes: tuple[tuple[int, ...], ...]) -> Model:
        options = {**self._options, "input_shapes": shapes}
        return Model(self._source, compiled(self._source, options), options)

    def _run(
        self, inputs: Sequence[Any], allocate: Allocator, stream: int | None, waits: bool
    ) -> list[Any]:
        shapes = tuple(tuple(np.shape(array)) for array in inputs)
        pairs = (
            zip(shape, port.shape, strict=False)
            for shape, port in zip(shapes, self.inputs, strict=True)
        )
        if all(fixed in (given, None) for pair in pairs for given, fixed in pair):
            return super()._run(inputs, allocate, stream, waits)
        return self._for_shapes(shapes)._run(inputs, allocate, stream, waits)


def run_options(options: Mapping[str, object]) -> _native.OptionsHandle:
    return make_options("program", {**options, "model_name": None})  # which is the Source's


def compiled(source: Signature, options: Mapping[str, object]) -> _native.ProgramHandle:
    program = _native.program_create(source.handle, run_options(options))
    for text in _native.program_notes(program):
        note(text)
    return program


def load(model: Path | ExportedProgram, **options: Unpack[keywords.Program]) -> Model:
    """Compiles a .pt2 file or an ExportedProgram, or opens a folder that `taper compile` wrote.
    The options are those of taper.h, such as `threads=4` or `mode="eval"`."""
    run_options(options)
    source = Source(model, options)
    if not isinstance(model, str | os.PathLike):
        options["cache_limit"] = 0  # no later start would find its temporary file again
    program = compiled(source, options)
    # Each size would have state of its own, so such a model takes one: that of `input_shapes`.
    has_one_size = options.get("input_shapes") or _native.model_has_state(source.handle)
    if options.get("resize") and not has_one_size:
        return ResizingModel(source, program, options)
    return Model(source, program, options)


def load_stored(stored: Stored, options: dict[str, Any]) -> Model:
    if isinstance(stored, bytes):
        options = {**options, "cache_limit": 0}
    with restored(stored) as path:
        return load(path, **options)
