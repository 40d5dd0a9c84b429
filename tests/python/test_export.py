"""Graphs written operator by operator, judged by PyTorch. `make test-rewritten` does the same to
the models of the other tests."""

import collections
import copy
import zipfile

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from helpers import (
    as_module,
    as_tuple,
    assert_all_close,
    export,
    randomize_norms,
    rewritten,
    run_model,
    save_inputs,
    taper,
    tensors_in,
)
from round_trips import assert_sound_metas

OPS = torch.ops.quantized_decomposed


def round_trip(folder, module, inputs, dynamic_shapes=None, others=()):
    """PyTorch and taper get from the rewritten file what the module gives. Returns its program."""
    source = export(module, inputs, folder / "model.pt2", dynamic_shapes=dynamic_shapes)
    path = rewritten(source)
    program = torch.export.load(path)
    for case in (inputs, *others):
        with torch.no_grad():
            expected = copy.deepcopy(as_module(module))(*as_tuple(case))
            actual = torch.export.load(path).module()(*as_tuple(case))
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        assert_all_close(tensors_in(actual), tensors_in(expected), what="PyTorch's output")
        assert_all_close(run_model(path, case), tensors_in(expected), what="taper's output")
    return program


def calls_of(program):
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    return [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]


def names_of_calls(program):
    return [node.target._opname for node in calls_of(program)]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 2, padding="same", groups=8), nn.ReLU6())
        self.up = nn.ConvTranspose2d(16, 4, 3, 2, 1, output_padding=1, groups=2)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = torch.cat([x + self.depthwise(x), F.leaky_relu(x, 0.25) * 0.5], 1)
        x = F.avg_pool2d(self.up(x).clamp(-1, 2), 2, ceil_mode=True)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def test_a_cnn_keeps_its_calls_layers_and_dynamic_sizes(tmp_path):
    module, x = randomize_norms(Convolutional()).eval(), torch.randn(2, 3, 20, 24)
    shapes = ({0: Dim("batch", max=64), 2: Dim.DYNAMIC},)
    program = round_trip(tmp_path, module, x, shapes, [torch.randn(1, 3, 31, 24)])
    source = torch.export.load(tmp_path / "model.pt2")
    assert sorted(names_of_calls(program)) == sorted(names_of_calls(source))
    layers = [
        {node.target: node.meta["nn_module_stack"] for node in calls_of(each)}
        for each in (program, source)
    ]
    for target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
        assert layers[0][target] == layers[1][target]
    assert 64 in [bounds.upper for bounds in program.range_constraints.values()]
    assert set(module.state_dict()) - set(program.state_dict) == {"stem.1.num_batches_tracked"}
    assert_sound_metas(program, x)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=4)
        self.gru = nn.GRU(8, 8, bias=False, batch_first=True)
        self.norm, self.rms, self.linear = nn.LayerNorm(8), nn.RMSNorm(8), nn.Linear(8, 8)

    def forward(self, tokens):
        x, (h, c) = self.lstm(self.embedding(tokens))
        x = self.linear(self.norm(self.gru(x)[0]))
        heads = self.rms(x).unflatten(2, (2, 4)).transpose(1, 2)
        mask = (tokens > 3)[:, None, None]
        return {"y": F.scaled_dot_product_attention(heads, heads, heads, mask), "state": (h, c)}


def test_layers_of_sequences_stay_whole(tmp_path):
    module, tokens = randomize_norms(Sequence()).eval(), torch.randint(20, (3, 5))
    program = round_trip(tmp_path, module, tokens, ({0: Dim.DYNAMIC},), [torch.randint(20, (2, 5))])
    calls = collections.Counter(names_of_calls(program))
    whole = {"embedding": 1, "lstm": 4, "gru": 1, "layer_norm": 1, "rms_norm": 1, "linear": 1}
    assert {name: calls[name] for name in whole} == whole
    assert calls["scaled_dot_product_attention"] == 1
    assert not calls.keys() & {"mul", "add", "matmul", "expand"}


def test_the_other_operators(tmp_path):
    def function(x, index):
        whole = (4 * x).int()
        return (
            *(x.flip(1)[:, ::2], x.unfold(1, 3, 2), F.unfold(x[None, None], 2, dilation=2)),
            *(F.pad(x, (1, -2, 0, 3), value=7), x[:, :1].expand(-1, 4) + 1, 2 - x, 3 / x),
            *(x.gather(1, index), x[index[:, 0] - 2, index[:, 1]], x.index_select(1, index[0])),
            *(x.scatter_add(1, index, x), x.scatter_reduce(0, index, x, "amax")),
            *(x.index_reduce(0, index[:, 0], x, "prod"), x.index_put((index[0, :1],), x[1])),
            *(x.sum(0), whole.sum(1, dtype=torch.int32), x.prod(), x.amax(1), (x > 0).any(0)),
            *(x.argmin(1), x.cumsum(1), x.cummax(0).values, x.sort(1, descending=True).values),
            *(x.log_softmax(0), F.gelu(x, approximate="tanh"), x.round(), x.abs().rsqrt()),
            *(whole // 3, whole % 3, whole << 2, ~whole, x.abs() ** x, x.half() * 0.1),
            *(F.batch_norm(x, None, None, training=True), torch.arange(x.shape[0]) * x.shape[0]),
        )

    inputs, others = ((torch.randn(n, 6), torch.randint(3, (n, 2))) for n in (4, 5))
    rows = {0: Dim("rows", min=4)}
    assert_sound_metas(round_trip(tmp_path, function, inputs, (rows, rows), [others]), inputs)


def test_only_the_chosen_branch_runs(tmp_path):
    def function(x, index):
        shared = x.sin()
        return shared + torch.cond(
            index.max() < 4, lambda x, i: x.index_select(0, i), lambda x, i: -x, (shared, index)
        )

    x = torch.randn(4, 3)
    round_trip(tmp_path, function, (x, torch.arange(4).flip(0)), others=[(x, torch.arange(5, 9))])


def test_structure_of_inputs_and_outputs(tmp_path):
    class Nested(nn.Module):
        def forward(self, pair, factor, named):
            total = pair[0] * factor + named["bias"]
            return {"total": total, "rest": (None, pair[1], total, 3, total.shape[0] + 1)}

    inputs = (torch.randn(3), torch.randn(2)), 2, {"bias": torch.randn(1)}
    shapes = ({0: Dim.DYNAMIC}, None), None, {"bias": None}
    source = export(Nested(), inputs, tmp_path / "model.pt2", dynamic_shapes=shapes)
    inputs = (torch.randn(5), inputs[0][1]), *inputs[1:]
    actual = torch.export.load(rewritten(source)).module()(*inputs)
    torch.testing.assert_close(actual, Nested()(*inputs))


def test_written_buffers_persist(tmp_path):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.older = nn.Buffer(torch.ones(3)), nn.Buffer(torch.zeros(3))
            self.count = nn.Buffer(torch.zeros(()), persistent=False)

        def forward(self, x):
            oldest = self.older.clone()
            self.older.copy_(self.last)
            self.last.copy_(x)
            self.count.add_(1)
            return oldest, self.count.clone()

    module = Delay()
    loaded = torch.export.load(rewritten(export(module, torch.randn(3), tmp_path / "a.pt2")))
    loaded = loaded.module()
    for x in torch.randn(4, 3):
        torch.testing.assert_close(loaded(x), module(x))


def test_what_the_trace_assumed_is_still_checked(tmp_path):
    def function(x):
        return x.unflatten(0, (-1, 2)).sum(1) if x.shape[0] > 5 else x

    path = rewritten(export(function, torch.randn(8), tmp_path / "a.pt2", False, ({0: Dim.AUTO},)))
    loaded = torch.export.load(path).module()
    assert loaded(torch.ones(10)).tolist() == [2] * 5
    for length in (4, 9):
        taper("run", path, *save_inputs(torch.ones(length), tmp_path), status=1)
        with pytest.raises((AssertionError, RuntimeError)):
            loaded(torch.ones(length))


def test_quantized_operators_are_as_torchao_writes_them(tmp_path):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(torch.randint(-127, 128, (4, 4), dtype=torch.int8))
            self.scales, self.zeros = nn.Buffer(torch.rand(4)), nn.Buffer(torch.zeros(4).long())
            self.leftover = nn.Parameter(torch.randn(100, 100))

        def forward(self, x):
            coding = 0.03125, 3, -128, 127, torch.int8
            x = OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, *coding), *coding)
            limits = -127, 127, torch.int8
            weight = OPS.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, *limits)
            return F.linear(x, weight) + x

    program = round_trip(tmp_path, Quantized(), torch.randn(2, 4))
    calls = calls_of(program)
    dequantizes = [node for node in calls if node.target == OPS.dequantize_per_tensor.default]
    assert [len(node.users) for node in dequantizes] == [1, 1]
    assert all(node.args[1:] == (0.03125, 3, -128, 127, torch.int8) for node in dequantizes)
    (weight,) = [node for node in calls if node.target == OPS.dequantize_per_channel.default]
    assert [(node.op, node.meta["val"].dtype) for node in weight.args[:3]] == [
        ("placeholder", dtype) for dtype in (torch.int8, torch.float32, torch.int64)
    ]
    assert "leftover" not in program.state_dict
    with zipfile.ZipFile(tmp_path / "model.rewritten.pt2") as archive:
        assert max(item.file_size for item in archive.infolist() if "weight_" in item.filename) < 99
