"""One of Dynamo's graphs as a taper model. A model is a pure function in eval mode that returns new
tensors, so a graph that is anything else is refused here with an UnsupportedError."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from taper import _native
from taper._arrays import borrow, current_stream, gpu_among, new_tensors
from taper._errors import UnsupportedError, note
from taper._model import ResizingModel, load
from taper._watch import can_watch

FUSED_TRANSFORMERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")


def traced_inputs(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def traced_outputs(module: torch.fx.GraphModule, key: str) -> list[Any]:
    (output,) = module.graph.find_nodes(op="output")
    return [getattr(node, "meta", {}).get(key, node) for node in tree_leaves(output.args)]


def refuse_call(module: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
    """What shows before any export."""
    outputs = traced_outputs(module, "example_value")
    if any(getattr(output, "requires_grad", False) for output in outputs):
        raise UnsupportedError("gradients are needed; for inference, use torch.no_grad()")
    gpu = gpu_among([*examples, *outputs])
    if torch.is_autocast_enabled("cpu") or (gpu and torch.is_autocast_enabled("cuda")):
        raise UnsupportedError("torch.autocast is on; give options={'autocast': 'bf16'} instead")
    for value in (*examples, *outputs):
        if isinstance(value, torch.Tensor) and (
            not (value.is_cpu or value.device == gpu) or value.layout != torch.strided
        ):
            raise UnsupportedError(f"it has a {value.layout} tensor on {value.device}")
        if isinstance(value, torch.Tensor) and value.is_complex():
            raise UnsupportedError("it takes or returns a complex tensor")
    for value in examples:
        if not isinstance(value, torch.Tensor | torch.SymInt | int | float):
            raise UnsupportedError(f"it takes a {type(value).__name__}")
        if isinstance(value, torch.Tensor) and type(value) not in (
            torch.Tensor,
            torch.nn.Parameter,
        ):
            raise UnsupportedError(f"it takes a {type(value).__name__}")


def is_weight(tensor: torch.Tensor) -> bool:
    # Dynamo marks buffers so.
    marked = isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")
    return marked and not tensor.is_inference()


class Signature:
    """What each of a graph's arguments is to the model, by its index."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], freezing: bool
    ) -> None:
        self.inputs: list[int] = []
        self.frozen: list[int] = []
        self.weights: list[int] = []  # those inputs that are seldom replaced
        self.dynamic: dict[int, list[int]] = {}  # an input's axes
        self.sizes: dict[int, tuple[int, int]] = {}  # a number that is an axis of an input
        self.constants: list[int] = []  # any other number
        outputs = traced_outputs(module, "example_value")
        self.dtypes = [getattr(output, "dtype", None) for output in outputs]  # None for a number
        self.devices = [getattr(output, "device", "cpu") for output in outputs]
        self.gpu = gpu_among([*examples, *outputs])
        nodes = traced_inputs(module)
        traced: list[Any] = [node.meta.get("example_value") for node in nodes]
        places, shared = {}, 0
        for index, example in enumerate(examples):
            if not isinstance(example, torch.Tensor):
                continue
            for axis, extent in enumerate(traced[index].shape):
                if isinstance(extent, torch.SymInt):
                    self.dynamic.setdefault(index, []).append(axis)
                    places[str(extent)] = (index, axis)
            freezes = freezing and is_weight(example) and index not in self.dynamic
            shared += freezes and not can_watch(example)
            (self.frozen if freezes and can_watch(example) else self.inputs).append(index)
            if is_weight(example) and index not in self.dynamic and index not in self.frozen:
                self.weights.append(index)
        if shared:
            note(
                f"{shared} weights are not frozen, since they share memory with NumPy, a file or "
                "another process; copy.deepcopy the module to freeze them"
            )
        for index, example in enumerate(examples):
            if isinstance(example, torch.Tensor) or not nodes[index].users:
                continue
            if str(traced[index]) in places:
                self.sizes[index] = places[str(traced[index])]
            else:
                self.constants.append(index)

    def constants_in(self, arguments: Sequence[Any]) -> list[str]:
        return [repr(arguments[index]) for index in self.constants]


def modes() -> tuple[bool, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )


class Exportable(torch.nn.Module):
    """The graph as a module that takes only the signature's inputs."""

    def __init__(
        self, graph: torch.fx.GraphModule, signature: Signature, arguments: Sequence[Any]
    ) -> None:
        super().__init__()
        self.graph, self.signature = graph, signature
        self.numbers = [None if isinstance(value, torch.Tensor) else value for value in arguments]
        for index in signature.frozen:
            self.register_buffer(f"weight{index}", arguments[index].detach())

    def forward(self, *inputs: torch.Tensor) -> Any:
        arguments: list[Any] = list(self.numbers)
        for index, tensor in zip(self.signature.inputs, inputs, strict=True):
            arguments[index] = tensor
        for index in self.signature.frozen:
            arguments[index] = getattr(self, f"weight{index}")
        for index, (source, axis) in self.signature.sizes.items():
            arguments[index] = arguments[source].shape[axis]
        before = modes()
        outputs = self.graph(*arguments)
        if modes() != before:
            raise UnsupportedError("it leaves one of torch's modes switched")
        return outputs


def export(
    graph: torch.fx.GraphModule, signature: Signature, arguments: Sequence[Any], dynamic: bool
) -> torch.export.ExportedProgram:
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        examples = []
        shapes: Any = torch.export.ShapesCollection()
        for index in signature.inputs:
            given = arguments[index]
            # With the same strides, since they decide which results share memory.
            example = torch.empty_strided(
                given.shape, given.stride(), dtype=given.dtype, device=given.device
            )
            if dynamic and index in signature.dynamic:
                shapes[example] = dict.fromkeys(signature.dynamic[index], torch.export.Dim.AUTO)
            examples.append(example)
        module = Exportable(graph, signature, arguments)
        program = torch.export.export(module, tuple(examples), dynamic_shapes=shapes or None)
    program.example_inputs = None
    return program


def memory_of(values: object) -> list[StorageWeakRef]:
    traced = (getattr(value, "meta", {}).get("val", value) for value in tree_leaves(values))
    tensors = [value for value in tree_leaves(list(traced)) if isinstance(value, torch.Tensor)]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def operator_calls(program: torch.export.ExportedProgram) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each operator that is called, with all of its arguments by name."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload):
                usual = {known.name: known.default_value for known in node.target._schema.arguments}
                yield node.target, usual | dict(zip(usual, node.args, strict=False)) | node.kwargs


def acts_as_in_training(operator: Any, given: Mapping[str, Any]) -> bool:
    if given.get("use_input_stats"):  # an instance norm, which may move its running statistics
        return given["running_mean"] is not None
    if "dropout_p" in given:
        return bool(given["dropout_p"])
    if "train" in given:  # dropout, or an RNN with some
        return given["train"] is not False and given.get("p", given.get("dropout")) != 0
    if "training" in given:
        return bool(given["training"])
    return torch.Tag.nondeterministic_seeded in operator.tags


def refuse_effects(program: torch.export.ExportedProgram) -> None:
    given_memory = set(memory_of(traced_inputs(program.graph_module)))
    calls = list(operator_calls(program))
    for operator, given in calls:
        if acts_as_in_training(operator, given):
            raise UnsupportedError(f"{operator} is random, or in train mode: call model.eval()")
    for operator, given in calls:
        if operator.name() in FUSED_TRANSFORMERS:
            advice = "call torch.backends.mha.set_fastpath_enabled(False)"
            raise UnsupportedError(f"{operator} is a fast path of PyTorch's own: {advice}")
        if "as_strided" in operator.name():
            raise UnsupportedError(f"{operator} depends on where its input lies in memory")
        for known in operator._schema.arguments:
            if known.is_write and given_memory.intersection(memory_of(given[known.name])):
                raise UnsupportedError(f"{operator} writes to an input or a buffer")
    returned = memory_of(traced_outputs(program.graph_module, "val"))
    if given_memory.intersection(returned) or len(set(returned)) < len(returned):
        raise UnsupportedError("it returns a view of an input or of another output")


def axis_order(traced: object) -> list[int] | None:
    """From the outermost in memory, or None for row-major and for a number."""
    if not isinstance(traced, torch.Tensor) or traced.is_contiguous():
        return None
    strides = [int(stride) for stride in traced.stride()]
    return sorted(range(traced.ndim), key=lambda axis: -strides[axis])


def on_gpu(options: Mapping[str, Any], gpu: torch.device | None) -> Mapping[str, Any]:
    if gpu is None:
        return options
    kind = "hip" if torch.version.hip else "cuda"
    if options.get("device") not in (None, kind, f"{kind}:{gpu.index}"):
        raise UnsupportedError(f"it has tensors on {gpu}, and the device is {options['device']}")
    return {**options, "device": f"{kind}:{gpu.index}"}


class Compiled:
    """Takes and returns what the graph does."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        signature: Signature,
        arguments: Sequence[Any],
        dynamic: bool,
        options: Mapping[str, Any],
    ) -> None:
        options = on_gpu(options, signature.gpu)
        program = export(graph, signature, arguments, dynamic)
        refuse_effects(program)
        # Eager has no bound on such a size, and taper has one.
        self.has_sizes_from_data = any(
            node.meta.get("unbacked_bindings") for node in program.graph.nodes
        )
        self.signature, self.model = signature, load(program, **options)
        self.allocate = functools.partial(new_tensors, signature.devices)
        self.known: tuple[list[Any], dict[int, object]] = [], {}
        traced = traced_outputs(program.graph_module, "val")
        if len(traced) != len(self.model.outputs):
            raise UnsupportedError("it returns what is neither a tensor nor a number")
        for port, dtype in zip(self.model.outputs, signature.dtypes, strict=True):
            if dtype not in (None, getattr(torch, port.dtype)):
                raise UnsupportedError(f"an output of {dtype} is {port.dtype} in its export")
        self.forms = [(isinstance(value, torch.Tensor), axis_order(value)) for value in traced]

    def borrow_inputs(self, arguments: Sequence[Any]) -> list[object]:
        """To borrow hundreds of weights takes longer than a GPU's run, so the dense ones are
        borrowed again only when any has moved."""
        inputs = self.signature.inputs
        weights = {index: arguments[index] for index in self.signature.weights}
        forms = [(w.data_ptr(), w.dtype, w.shape, w.is_contiguous()) for w in weights.values()]
        known, described = self.known
        if forms != known:
            described = {
                index: _native.tensor_disowned(borrow(weight))
                for index, weight in weights.items()
                if weight.is_contiguous() and not weight.is_neg()
            }
            self.known = forms, described
        return [described.get(index) or borrow(arguments[index]) for index in inputs]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        stream = current_stream(self.signature.gpu)
        if isinstance(self.model, ResizingModel):
            inputs = [arguments[index] for index in self.signature.inputs]
            return self.model._run(inputs, self.allocate, stream, False)
        return self.model._run_borrowed(self.borrow_inputs(arguments), self.allocate, stream, False)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self(*arguments)
        outputs = self.run(arguments)
        for index, (is_tensor, order) in enumerate(self.forms):
            output = outputs[index]
            if not is_tensor:
                outputs[index] = output.item()
            elif order:  # later code may count on eager's layout, as `view` does
                outputs[index] = torch.empty_permuted(
                    output.shape, order, dtype=output.dtype, device=output.device
                ).copy_(output)
        return tuple(outputs)
