"""Exports a loss, on outputs of the shapes that the model will give for the first batch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from taper._export import EXPORTING, as_example, axes_that_differ, export_on, input_key, is_required
from taper._sources import Source

if TYPE_CHECKING:
    from taper._job import Job

LABEL_NAMES = ("y", "target", "labels")


def as_module(function: Callable[..., Any], names: list[str], in_order: int) -> torch.nn.Module:
    """The export names its inputs by the signature. Only the first need go in order."""

    def forward(**named: torch.Tensor) -> Any:
        ordered = [named.pop(name) for name in names[:in_order]]
        return function(*ordered, **named)

    kind = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    module = torch.nn.Module()
    module.forward = forward
    return module


class Operands:
    """Examples of what the library will give each of a loss's parameters."""

    def __init__(self, job: Job) -> None:
        self.job, self.arrays = job, job.arrays_of(job.examples[0])
        self.others = list(map(job.arrays_of, job.examples[1:]))
        source = Source(job.path, job.options)
        self.inputs = self.inputs_of(source)
        self.spare = [key for key in self.arrays if key not in self.inputs.values()]
        self.dynamic: dict[int, list[int]] = {}  # by a tensor's id
        self.outputs = self.outputs_of(job.path, source)
        self.dtype = next((x.dtype for x in self.outputs if x.is_floating_point()), torch.float32)
        teacher = job.options.get("teacher")
        self.taught = self.outputs_of(teacher, Source(teacher, {})) if teacher else []
        self.sizes_vary = any(None in port.shape[1:] for port in source.inputs)

    def inputs_of(self, source: Source) -> dict[str, str]:
        is_alone = len(source.inputs) == 1
        return {
            port.name: input_key(self.arrays, port.name, index, is_alone)
            for index, port in enumerate(source.inputs)
        }

    def outputs_of(self, path: str, source: Source) -> list[torch.Tensor]:
        shapes = [tuple(self.arrays[key].shape) for key in self.inputs.values()]
        found = self.job.outputs_for(path, shapes)
        if path == self.job.path and "classes" in self.job.options:
            scores = found[0]["shape"]
            scores[1 if len(scores) > 3 else -1] = self.job.options["classes"]
        outputs = [torch.zeros(x["shape"], dtype=getattr(torch, x["dtype"])) for x in found]
        for tensor, port in zip(outputs, source.outputs, strict=True):
            axes = enumerate(port.shape)
            self.dynamic[id(tensor)] = [axis for axis, size in axes if size is None or not axis]
        return outputs

    def by_its_name(self, name: str) -> torch.Tensor | None:
        if self.taught and (match := re.fullmatch(r"teacher(?:_(\d+))?", name)):
            return next(iter(self.taught[int(match[1] or 0) :]), None)
        if name in self.spare:
            self.spare.remove(name)
            return self.target(name)
        key = self.inputs.get(name, name if name in self.inputs.values() else None)
        return None if key is None else self.target(key)

    def by_its_place(self, is_last: bool) -> torch.Tensor | None:
        numbered = [key for key in self.spare if re.fullmatch(r"arr_\d+", key)]
        keys = [key for key in LABEL_NAMES if is_last and key in self.spare] + numbered
        return self.by_its_name(keys[0]) if keys else None

    def target(self, key: str) -> torch.Tensor:
        tensor = as_example(self.arrays[key], self.dtype)
        # An array that has no row for each sample, as a list of boxes, varies with them.
        axes = set(range(tensor.ndim)[: None if self.sizes_vary else 1])
        for arrays in self.others:
            axes |= axes_that_differ(tensor, arrays.get(key, tensor))
        self.dynamic[id(tensor)] = sorted(axes)
        return tensor

    def refuse(self, cause: str, parameters: list[inspect.Parameter]) -> ValueError:
        def listed(arrays: Mapping[Any, Any]) -> str:
            return ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())

        return ValueError(
            f"{cause}\nthe loss takes {', '.join(str(each.name) for each in parameters)}\n"
            f"the model gives {listed({f'out{i} ': x for i, x in enumerate(self.outputs)})}\n"
            f"the data holds {listed({f'{key} ': x for key, x in self.arrays.items()})}"
        )

    def bind(self, parameters: list[inspect.Parameter]) -> dict[str, torch.Tensor]:
        """A parameter that has a default keeps it, unless something goes by its name."""
        count = len(self.outputs)
        if sum(each.kind < each.VAR_POSITIONAL for each in parameters) < count:
            raise self.refuse("a loss has a parameter for each of the outputs", parameters)
        bound = {each.name: x for each, x in zip(parameters, self.outputs, strict=False)}
        found = {each.name: self.by_its_name(each.name) for each in parameters[count:]}
        wanted = [
            each.name
            for each in parameters[count:]
            if is_required(each)
            or found[each.name] is not None
            or (each.kind == each.KEYWORD_ONLY and each.default is each.empty)
        ]
        targets = [name for name in wanted if not (self.taught and name.startswith("teacher"))]
        for name in wanted:
            tensor = found[name]
            if tensor is None:
                tensor = self.by_its_place(is_last=[name] == targets[-1:])
            if tensor is None:
                raise self.refuse(f"there is no array for the target {name!r}", parameters)
            bound[name] = tensor
        return bound


def refuse_lost_gradients(
    loss: torch.nn.Module, bound: dict[str, torch.Tensor], model: torch.nn.Module | None
) -> None:
    """In a file, other parameters than the loss's own would be copies that nothing trains."""
    own = dict(loss.named_parameters())
    state = {name: x.detach().clone() for name, x in (own | dict(loss.named_buffers())).items()}
    operands = {name: tensor.clone() for name, tensor in bound.items()}
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        result = tree_leaves(torch.func.functional_call(loss, state, (), operands))[0]
    models = set(model.parameters() if model is not None else ())
    if getattr(result, "requires_grad", False) or models.intersection(own.values()):
        raise ValueError(
            "the loss uses parameters that are not its own. Make it an nn.Module that holds "
            "them; or if they are the model's, let the model return that term as an output"
        )


def export_loss(
    loss: Callable[..., Any], job: Job, model: torch.nn.Module | None
) -> torch.export.ExportedProgram:
    is_module = isinstance(loss, torch.nn.Module)
    signature = inspect.signature(loss.forward if is_module else loss)  # type: ignore[attr-defined]
    parameters = list(signature.parameters.values())
    operands = Operands(job)
    bound = operands.bind(parameters)
    in_order = sum(each.kind == each.POSITIONAL_ONLY and each.name in bound for each in parameters)
    module = loss if isinstance(loss, torch.nn.Module) else as_module(loss, list(bound), in_order)
    with EXPORTING:
        try:
            program = export_on(module, ((), bound), lambda tensor: operands.dynamic[id(tensor)])
        except Exception as error:
            error.add_note(str(operands.refuse("taper was exporting the loss", parameters)))
            raise
        refuse_lost_gradients(module, bound, model)
    return program
