"""Exports an nn.Module on the first batch of its data."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map

from taper._arrays import as_tensor
from taper._ctc import exporting_ctc
from taper._data import by_name, parts_of, rows_of
from taper._errors import note

Arguments = tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]

# PyTorch's tracing has global state, and a module's mode and state are changed for the while.
EXPORTING = threading.RLock()


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL


def input_key(values: Mapping[str, Any], name: str, index: int, is_alone: bool) -> str:
    """Which of a batch's values is that input, as the library finds it."""
    own = [] if is_alone and name == "y" else [name]
    only = list(values) if is_alone and len(values) == 1 else []
    for key in (*own, *(["x"] if is_alone else []), f"arr_{index}", *only):
        if key in values:
            return key
    raise ValueError(f"the data has {list(values)}, and nothing for the model's input {name!r}")


def as_example(array: Any, dtype: torch.dtype) -> torch.Tensor:
    """A copy, since an export takes inputs that share memory for one."""
    tensor: torch.Tensor = as_tensor(array)
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()


def axes_that_differ(array: Any, other: Any) -> set[int]:
    sizes = enumerate(zip(array.shape, other.shape, strict=False))
    return {axis for axis, (a, b) in sizes if a != b}


def export_on(
    module: torch.nn.Module, arguments: Arguments, axes: Callable[[torch.Tensor], list[int]]
) -> torch.export.ExportedProgram:
    """Those axes of each argument are dynamic, where the module allows it."""
    shapes: Any = torch.export.ShapesCollection()
    for example in tree_leaves(arguments):
        if chosen := [axis for axis in axes(example) if example.shape[axis] > 1]:
            shapes[example] = dict.fromkeys(chosen, torch.export.Dim.AUTO)
    with exporting_ctc():
        program = torch.export.export(module, *arguments, dynamic_shapes=shapes)
    program.example_inputs = None  # or the user's data would go into the written file
    return program


def has_frozen_norms(module: torch.nn.Module) -> bool:
    """Its file might look like that of a module all in eval mode, whose norms are trained."""
    kind = torch.nn.modules.batchnorm._NormBase
    norms = [layer for layer in module.modules() if isinstance(layer, kind)]
    modes = {layer.training for layer in norms if layer.track_running_stats}
    return module.training and modes == {False}


@contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextmanager
def without_cache(module: torch.nn.Module) -> Iterator[None]:
    """A transformers model would return its cache, which torch.export cannot flatten."""
    configs = [getattr(layer, "config", None) for layer in module.modules()]
    caching: list[Any] = [each for each in configs if getattr(each, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True


class Exporter:
    """Finds the arguments of the model, or of its teacher, in a batch."""

    def __init__(
        self, batches: list[Any], workflow: str, options: Mapping[str, Any], has_data: bool
    ) -> None:
        self.batches, self.batch = batches, batches[0]
        loss = options.get("loss", "")
        self.has_targets = has_data and not (isinstance(loss, str) and loss == "output")
        is_built_in = isinstance(loss, str) and not loss.endswith(".pt2")
        self.has_any_targets = self.has_targets and not is_built_in
        self.may_lack_labels = workflow == "quantize" or "teacher" in options

    def inputs_of(self, module: torch.nn.Module) -> list[str] | int:
        """The names of the inputs that the batch holds by name, or else how many it has."""
        parameters = inspect.signature(module.forward).parameters
        parts = parts_of(self.batch)
        if isinstance(parts[0], Mapping):
            # A transformers model takes `labels` too, and would then return its own loss first.
            skipped = "labels" if self.has_targets and len(parts) == 1 else None
            return [name for name in parameters if name in parts[0] and name != skipped] or 1
        if isinstance(parts[0], list | tuple):
            return len(parts[0])
        arrays = sum(not isinstance(part, Mapping | list | tuple) for part in parts)
        required = sum(map(is_required, parameters.values()))
        kinds = [each.kind for each in parameters.values()]
        ordered = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        most = arrays if inspect.Parameter.VAR_POSITIONAL in kinds else ordered
        if not self.has_targets or arrays == required:
            return arrays
        if arrays < len(parts):
            return min(arrays, most)
        if self.has_any_targets:
            return max(required, 1)
        if self.may_lack_labels and 1 < arrays <= len(parameters):
            note("a batch's last array is taken for labels; give ((x1, x2),) if it is an input")
        return max(min(arrays - 1, most), 1)

    def arguments_of(
        self, module: torch.nn.Module, inputs: list[str] | int, batch: Any
    ) -> Arguments:
        names = inputs if isinstance(inputs, list) else [""] * inputs
        values = by_name(batch, len(names))
        floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        dtype = next(floats, torch.float32)
        keys = [input_key(values, name, i, len(names) == 1) for i, name in enumerate(names)]
        examples = tuple(as_example(values[key], dtype) for key in keys)
        if isinstance(inputs, list):
            return (), dict(zip(names, examples, strict=True))
        return examples, {}

    def export(self, module: torch.nn.Module, keeps_mode: bool) -> torch.export.ExportedProgram:
        """The batch's axis is dynamic, and so is any along which the first batches differ."""
        inputs = self.inputs_of(module)
        first = self.arguments_of(module, inputs, self.batch)
        axes = {id(x): {0} if x.ndim else set() for x in tree_leaves(first)}
        for batch in self.batches[1:]:
            others = tree_leaves(self.arguments_of(module, inputs, batch))
            for x, other in zip(tree_leaves(first), others, strict=True):
                axes[id(x)] |= axes_that_differ(x, other)
        mode = nullcontext() if keeps_mode else in_eval_mode(module)
        with EXPORTING, mode, without_cache(module):
            return export_on(module, first, lambda x: sorted(axes[id(x)]))

    def batch_test(self, module: torch.nn.Module) -> Callable[[int], bool]:
        """A function that tells whether the batch's first rows get other results alone."""

        @functools.cache
        def depends(rows: int) -> bool:
            arguments = self.arguments_of(module, self.inputs_of(module), self.batch)
            return depends_on_batch(module, arguments, rows)

        return lambda rows: rows < rows_of(self.batch) and depends(rows)


def depends_on_batch(module: torch.nn.Module, arguments: Arguments, rows: int) -> bool:
    def outputs_of(count: int | None) -> list[torch.Tensor]:
        # Copies, since a forward pass may write to them.
        ordered, named = tree_map(lambda x: (x[:count] if x.ndim else x).clone(), arguments)
        tensors = chain(module.named_parameters(), module.named_buffers())
        state = {name: tensor.clone() for name, tensor in tensors}
        with torch.random.fork_rng(devices=[]):
            outputs = torch.func.functional_call(module, state, ordered, named)
        return cast(list[torch.Tensor], list(filter(torch.is_tensor, tree_leaves(outputs))))

    def differs(alone: torch.Tensor, among: torch.Tensor) -> bool:
        among = among[:rows] if among.ndim else among
        if alone.numel() != among.numel():
            return True
        rounding = 4 * torch.finfo(among.dtype).eps if among.is_floating_point() else 0
        error = (alone.flatten().double() - among.flatten().double()).norm()
        return bool(error > max(1e-4, rounding) * among.double().norm())

    with EXPORTING, torch.no_grad(), in_eval_mode(module), without_cache(module):
        among = outputs_of(None)
        try:
            alone = outputs_of(rows)
        except RuntimeError:  # it takes no other size, so the file says all
            return False
    return any(map(differs, alone, among))
