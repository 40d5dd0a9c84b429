"""Makes, from a plain CPU export, the file that another vendor's operators would have given.

Arguments are placed and results counted by the installed PyTorch's schema of each operator.
Usage: respell.py IN.pt2 OUT.pt2 cudnn|miopen|OPERATOR...
"""

import copy
import sys

import torch

from archives import FLOAT32, UINT8, Archive

NONE = {"as_none": True}
MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
VENDORS = {
    "cudnn": [
        "cudnn_batch_norm",
        "_cudnn_rnn",
        "cudnn_convolution",
        "cudnn_convolution_transpose",
        "_scaled_dot_product_cudnn_attention",
    ],
    "miopen": [
        "miopen_batch_norm",
        "miopen_rnn",
        "miopen_depthwise_convolution",
        "miopen_convolution",
        "miopen_convolution_transpose",
        "_scaled_dot_product_efficient_attention",
    ],
}


def literal(value):
    """A Python value as the file writes it. What the file has written already stays."""
    tags = {bool: "as_bool", int: "as_int", float: "as_float", list: "as_ints"}
    return (
        NONE if value is None else value if isinstance(value, dict) else {tags[type(value)]: value}
    )


def tensor(name):
    return {"as_tensor": {"name": name}}


class Call:
    """A node, with its arguments by name."""

    def __init__(self, graph, node):
        self.graph, self.node = graph, node
        self.operator = node["target"].split(".")[3] if "aten" in node["target"] else ""
        self.given = {item["name"]: item["arg"] for item in node["inputs"]}

    def value(self, name, otherwise=None):
        argument = self.given.get(name, NONE)
        return otherwise if argument == NONE else next(iter(argument.values()))

    def meta(self, argument):
        return self.graph["tensor_values"][argument["as_tensor"]["name"]]

    def sizes(self, argument):
        return [size.get("as_int") for size in self.meta(argument)["sizes"]]

    def new_tensor(self, sizes, dtype=None):
        meta = copy.deepcopy(self.meta(self.node["outputs"][0]))
        strides = torch.empty([size or 0 for size in sizes]).stride()
        meta["sizes"], meta["strides"] = ([literal(n) for n in part] for part in (sizes, strides))
        meta["dtype"] = dtype or meta["dtype"]
        name = f"respelled_{len(self.graph['tensor_values'])}"
        self.graph["tensor_values"][name] = meta
        return tensor(name)

    def spelled(self, operator, overload="default", outputs=None, **arguments):
        """The node as a call of `operator`. Results that it lacks are added as unused ones."""
        schema = getattr(getattr(torch.ops.aten, operator), overload)._schema
        known = self.given | {name: literal(value) for name, value in arguments.items()}
        inputs = [
            {"name": item.name, "arg": known[item.name], "kind": 1 + item.kwarg_only}
            for item in schema.arguments
            if item.name in known or not item.has_default_value()
        ]
        outputs = list(outputs or self.node["outputs"])
        for result in schema.returns[len(outputs) :]:
            outputs.append(self.new_tensor([0]) if str(result.type) == "Tensor" else literal(0))
        target = f"torch.ops.aten.{operator}.{overload}"
        node = self.node | {"target": target, "inputs": inputs, "outputs": outputs}
        node.pop("name", None)  # with several results, it may not be that of the first
        return node


def batch_norm(call, operator):
    if call.operator != "batch_norm" or call.value("weight") is None:
        return None
    if call.value("training") and "_no_" in operator:
        return None
    if not call.value("training") and "with_update" in operator:
        return None
    saved = call.sizes(call.given["weight"]) if call.value("training") else [0]
    outputs = [*call.node["outputs"], call.new_tensor(saved), call.new_tensor(saved)]
    if operator == "cudnn_batch_norm":
        outputs.append(call.new_tensor([0], UINT8))
    renamed = {"exponential_average_factor": call.given["momentum"], "epsilon": call.given["eps"]}
    return [call.spelled(operator, outputs=outputs, **renamed)]


def rnn(call, operator):
    if call.operator not in MODES:
        return None
    if call.operator == "lstm":
        h, c = (tensor(item["name"]) for item in call.value("hx"))
    else:
        h, c = call.given["hx"], None
    width, hidden = call.sizes(h)[2], call.sizes(c or h)[2]
    if width != hidden and operator == "miopen_rnn":
        return None
    node = call.spelled(
        operator,
        weight=call.given["params"],
        weight_stride0=2 + 2 * call.value("has_biases") + (width != hidden),
        weight_buf=None,
        hx=h,
        cx=c,
        mode=MODES[call.operator],
        hidden_size=hidden,
        proj_size=width if width != hidden else 0,
        batch_sizes=[],
        dropout_state=None,
    )
    call.meta(node["outputs"][3])["dtype"] = UINT8
    return [node]


def convolution(call, operator):
    transposed = call.operator.startswith("conv_transpose")
    if not transposed and call.operator not in ("conv1d", "conv2d", "conv3d"):
        return None
    if operator.startswith(("cudnn", "miopen", "mkldnn")) and transposed != (
        "transpose" in operator
    ):
        return None
    if "depthwise" in operator and call.value("groups", 1) != call.sizes(call.given["input"])[1]:
        return None
    rank = len(call.sizes(call.given["weight"])) - 2
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    arguments = {name: call.value(name, [default] * rank) for name, default in defaults.items()}
    arguments |= dict.fromkeys(("benchmark", "deterministic", "cudnn_enabled", "allow_tf32"), False)
    arguments |= {"groups": call.value("groups", 1), "transposed": transposed}
    bias = call.given.get("bias", NONE)
    call.given |= {"self": call.given["input"], "bias": bias}
    if bias == NONE or not operator.startswith("cudnn"):
        return [call.spelled(operator, **arguments)]

    # cuDNN's takes no bias, so PyTorch adds that afterwards.
    result = call.node["outputs"][0]
    shape = [1, *call.sizes(bias)] + [1] * rank
    unbiased, column = call.new_tensor([]), call.new_tensor(shape)
    call.meta(unbiased).update(call.meta(result))
    nodes = [call.spelled(operator, outputs=[unbiased], **arguments)]
    call.given = {"self": bias}
    nodes.append(call.spelled("reshape", outputs=[column], shape=shape))
    call.given = {"self": unbiased}
    return [*nodes, call.spelled("add_", "Tensor", other=column)]


def attention(call, operator):
    if call.operator != "scaled_dot_product_attention":
        return None
    mask = call.given.get("attn_mask", NONE)
    if mask != NONE and (
        operator.endswith("flash_attention") or call.meta(mask)["dtype"] != FLOAT32
    ):
        return None
    return [call.spelled(operator, attn_bias=mask, compute_log_sumexp=False)]


FAMILIES = {
    "batch_norm": batch_norm,
    "rnn": rnn,
    "convolution": convolution,
    "attention": attention,
}


def respell_node(graph, node, operators):
    """The first of the operators that can stand for the node is used."""
    for operator in operators:
        family = next(family for word, family in FAMILIES.items() if word in operator)
        nodes = family(Call(graph, node), operator)
        if nodes:
            return nodes
    return [node]


def flatten_rnn_weights(archive):
    """Moves each RNN's weights into one storage, as flatten_parameters() does on a GPU."""
    modules = {}
    for name, entry in archive.weights.items():
        module, _, leaf = name.rpartition(".")
        if leaf.startswith(("weight_ih_l", "weight_hh_l", "weight_hr_l", "bias_ih_l", "bias_hh_l")):
            modules.setdefault(module, []).append((leaf.startswith("bias"), entry))
    for entries in modules.values():
        storage, member = b"", entries[0][1]["path_name"]
        for _, entry in sorted(entries, key=lambda pair: pair[0]):  # the matrices come first
            assert entry["tensor_meta"]["dtype"] == FLOAT32
            entry["tensor_meta"]["storage_offset"] = literal(len(storage) // 4)
            storage += archive.members.pop(f"data/weights/{entry['path_name']}")
            entry["path_name"] = member
        archive.members[f"data/weights/{member}"] = storage


def respell(source, target, *spellings):
    """Each spelling is an operator or a vendor. A vendor also moves the model to its GPU."""
    archive = Archive(source)
    operators = [operator for name in spellings for operator in VENDORS.get(name, [name])]
    for graph in [item for item in archive.objects() if "tensor_values" in item]:
        graph["nodes"] = [
            new for old in graph["nodes"] for new in respell_node(graph, old, operators)
        ]
    if any(name in VENDORS for name in spellings):
        flatten_rnn_weights(archive)
        for item in archive.objects():
            if item.get("type") == "cpu":
                item.update(type="cuda", index=0)
    return archive.save(target)


if __name__ == "__main__":
    respell(*sys.argv[1:])
