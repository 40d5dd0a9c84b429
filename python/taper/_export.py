"""Exports an nn.Module on the first batch of its data."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from taper._arrays import as_tensor
from taper._data import LABEL_KEYS, unpack
from taper._errors import note


def arguments_of(module: torch.nn.Module, batch: Any, labelled: bool) -> list[str] | int:
    """The names of the inputs that a batch holds by name, or else how many it holds in order."""
    parameters = inspect.signature(module.forward).parameters
    nested = (
        isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping | list | tuple)
    )
    inputs = batch[0] if nested else batch
    if isinstance(inputs, Mapping):
        # A transformers model takes `labels` too, and would then return its own loss first.
        keys = [key for key in inputs if nested or key != LABEL_KEYS[0]]
        return [name for name in parameters if name in keys] or 1
    if not isinstance(inputs, list | tuple):
        return 1
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    ]
    only_inputs = nested or (not labelled and len(inputs) == len(required))
    if not (only_inputs or labelled) and 1 < len(inputs) <= len(parameters):
        note("a batch's last array is taken for labels; give ((x1, x2),) if it is an input")
    return len(inputs) if only_inputs else max(len(inputs) - 1, 1)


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


def export(module: torch.nn.Module, batch: Any, trains: bool) -> torch.export.ExportedProgram:
    """The batch size is dynamic where the module allows it. For training, each layer stays in the
    mode that it is in."""
    arguments = arguments_of(module, batch, labelled=trains)
    names = arguments if isinstance(arguments, list) else [f"x{i}" for i in range(arguments)]
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.float32)
    # Copies, since an export takes inputs that share memory for one.
    examples = [
        tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for tensor in map(as_tensor, unpack(batch, names).inputs)
    ]
    shapes: Any = torch.export.ShapesCollection()
    for example in examples:
        if example.ndim and len(example) > 1:
            shapes[example] = {0: torch.export.Dim.AUTO}
    named = dict(zip(names, examples, strict=True)) if isinstance(arguments, list) else {}
    with nullcontext() if trains else in_eval_mode(module):
        program = torch.export.export(
            module, () if named else tuple(examples), named, dynamic_shapes=shapes
        )
    program.example_inputs = None  # or the user's data would go into the written file
    return program
