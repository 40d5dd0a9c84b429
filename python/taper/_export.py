"""Exports an nn.Module on the first batch of its data."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves, tree_map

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


def examples_of(
    module: torch.nn.Module, batch: Any, labelled: bool
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """The module's arguments, in order or by name."""
    arguments = arguments_of(module, batch, labelled)
    names = arguments if isinstance(arguments, list) else [f"x{i}" for i in range(arguments)]
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.float32)
    # Copies, since an export takes inputs that share memory for one.
    examples = tuple(
        tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        for tensor in map(as_tensor, unpack(batch, names).inputs)
    )
    if isinstance(arguments, list):
        return (), dict(zip(names, examples, strict=True))
    return examples, {}


def export(module: torch.nn.Module, batch: Any, trains: bool) -> torch.export.ExportedProgram:
    """The batch size is dynamic where the module allows it. For training, each layer stays in the
    mode that it is in."""
    ordered, named = examples_of(module, batch, trains)
    shapes: Any = torch.export.ShapesCollection()
    for example in (*ordered, *named.values()):
        if example.ndim and len(example) > 1:
            shapes[example] = {0: torch.export.Dim.AUTO}
    with nullcontext() if trains else in_eval_mode(module):
        program = torch.export.export(module, ordered, named, dynamic_shapes=shapes)
    program.example_inputs = None  # or the user's data would go into the written file
    return program


def depends_on_batch(module: torch.nn.Module, batch: Any, rows: int) -> bool:
    """Whether the first `rows` of a labelled batch get other results alone than in the batch."""

    def first_output(count: int | None) -> torch.Tensor:
        examples = examples_of(module, batch, labelled=True)
        ordered, named = tree_map(lambda x: x[:count] if x.ndim else x, examples)
        # Copies, since a forward pass may write to them.
        tensors = chain(module.named_parameters(), module.named_buffers())
        state = {name: tensor.clone() for name, tensor in tensors}
        with torch.random.fork_rng(devices=[]):
            outputs = torch.func.functional_call(module, state, ordered, named)
        return cast(torch.Tensor, next(filter(torch.is_tensor, tree_leaves(outputs))))

    with torch.no_grad(), in_eval_mode(module):
        among = first_output(None)[:rows]
        try:
            alone = first_output(rows)
        except RuntimeError:  # it takes no other size, so the file says all
            return False
    if alone.numel() != among.numel():
        return True
    rounding = max(1e-4, 4 * torch.finfo(among.dtype).eps)
    return bool((alone.flatten() - among.flatten()).norm() > rounding * among.norm())
