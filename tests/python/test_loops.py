"""while_loop, scan and map against eager PyTorch, through every door."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.scan import scan
from torch.nn import functional

from helpers import (
    assert_all_close,
    assert_close,
    assert_matches_eager,
    export,
    relative_error,
    run_eager,
    run_model,
    save_inputs,
    taper,
    taper_json,
)
from test_gradients import train
from training import assert_says, save_arrays

ANY = torch.export.Dim.DYNAMIC


@pytest.fixture(autouse=True)
def fresh_tracer():
    """Dynamo remembers the sizes of earlier loops, and would make this one's dynamic."""
    torch._dynamo.reset()


def zero():
    return torch.zeros((), dtype=torch.long)


def eager(module, inputs):
    """Without compiling the loops first, which takes seconds each time."""
    with torch.compiler.set_stance("force_eager"):
        return run_eager(module, inputs)


def assert_runs(path, module, cases, *flags):
    for case in cases:
        assert_all_close(run_model(path, case, *flags), eager(module, case))


class Refine(nn.Module):
    """Two carries that swap, a linear layer, a branch, and a loop inside."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, turns):
        def body(i, a, b):
            y = self.layer(a).tanh() + x
            y = torch.cond(y.sum() > 0, lambda y: y - 1, lambda y: y.flip(1) * 2, (y,))
            _, y = torch.while_loop(lambda j, y: j < i, lambda j, y: (j + 1, y.cos()), (zero(), y))
            return i + 1, b.clone(), y

        return torch.while_loop(lambda i, a, b: i < turns, body, (zero(), x * 2, x.sin()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.refine, self.after = nn.Linear(8, 8), Refine(), nn.Linear(8, 3)

    def forward(self, x):
        taken, a, b = self.refine(self.before(x), x[0, 0].long())
        return self.after(a + b), taken


def with_turns(turns, rows=4):
    x = torch.randn(rows, 8)
    x[0, 0] = turns
    return x


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    torch.manual_seed(0)
    model = Model().eval()
    return model, export(model, with_turns(2), tmp_path_factory.mktemp("loops") / "model.pt2")


def test_nested_loops_turn_as_often_as_the_data_says(nested, tmp_path):
    model, path = nested
    assert_runs(path, model, [with_turns(turns) for turns in (0, 1, 5)])
    for turns in (0, 4):
        taper("verify", path, *save_inputs(with_turns(turns), tmp_path))


@pytest.mark.full(seconds=8)
def test_a_standalone_library_loops(nested, tmp_path):
    model, path = nested
    taper("compile", path, "-o", tmp_path / "library")
    assert_runs(tmp_path / "library", model, [with_turns(0), with_turns(6)])


@pytest.mark.full(seconds=5)
def test_nested_loops_are_written_for_pytorch(nested, tmp_path):
    (model, path), out = nested, tmp_path / "int8.pt2"
    taper("quantize", path, "--weights-only", "-o", out)
    loaded, cases = torch.export.load(out).module(), [with_turns(0), with_turns(3)]
    assert_runs(out, loaded, cases)
    assert relative_error(eager(loaded, cases[0])[0], eager(model, cases[0])[0]) < 0.05


def test_a_gpu_and_training_refuse_by_name(nested, tmp_path):
    path = nested[1]
    result = taper("inspect", path, "--target", "sm_90", "--stage", "source", status=1)
    assert_says(result, "layer 'refine", "a loop is not supported on a GPU")
    data = save_arrays(tmp_path / "data.npz", x=with_turns(2).numpy(), y=np.array([0, 1, 2, 0]))
    command = "train", path, "--data", data, "-o", tmp_path / "out.pt2", "--steps", 1, "--batch", 4
    assert_says(taper(*command, status=1), "layer 'refine", "no gradient passes through a loop")


@pytest.mark.full(seconds=6)
def test_layers_after_a_frozen_loop_train(nested, tmp_path):
    model, path = nested
    x, y = with_turns(3), torch.tensor([0, 1, 2, 0])
    flags = "--steps", 1, "--batch", 4, "--optimizer", "sgd", "--lr", 1
    state = train(tmp_path, path, x, y, *flags, "--freeze", "before", "--freeze", "refine")
    _, a, b = map(torch.as_tensor, eager(model.refine, (model.before(x).detach(), x[0, 0].long())))
    weight = model.after.weight
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model.after(a + b), y), weight)
    assert_close(weight.detach() - state["after.weight"], gradient)


class Recur(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.cell, self.after = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        def step(h, row):
            h = (self.cell(h) + row).tanh()
            return h, h * 2

        rows = self.before(x).transpose(0, 1)
        last, every = scan(step, x.new_zeros(x.shape[0], 16), rows, reverse=True)
        return self.after(last + every.mean(0))


def recur(x):
    """Recur's forward as a plain loop."""

    def forward(model):
        h, total = x.new_zeros(len(x), 16), 0
        for row in model.before(x).transpose(0, 1).flip(0):
            h = (model.cell(h) + row).tanh()
            total = total + h * 2
        return model.after(h + total / x.shape[1])

    return forward


@pytest.mark.full(seconds=12)
def test_a_scan_of_any_length_runs_and_quantizes_around_its_body(tmp_path):
    model, out = Recur().eval(), tmp_path / "int8.pt2"
    shapes = ({0: ANY, 1: ANY},)
    path = export(model, torch.randn(4, 5, 6), tmp_path / "model.pt2", dynamic_shapes=shapes)
    for x in (torch.randn(2, 1, 6), torch.randn(3, 70, 6)):
        assert_close(*run_model(path, x), recur(x)(model))
    data = save_arrays(tmp_path / "data.npz", x=torch.randn(64, 9, 6).numpy())
    report = taper_json("quantize", path, "--data", data, "-o", out)
    (left,) = (layer for layer in report["left_out"] if layer["kind"] == "linear")
    assert (left["name"], left["reason"]) == ("cell.weight", "it is inside a loop")
    program = torch.export.load(out)
    outside = [str(node.target) for node in program.graph.nodes]
    assert outside.count("aten.linear.default") == 2  # neither has moved into the body
    (loaded,) = eager(program.module(), x)
    assert relative_error(loaded, recur(x)(model).detach()) < 0.05
    assert relative_error(*run_model(out, x), loaded) < 0.01


@pytest.mark.full(seconds=6)
def test_a_short_scan_has_gradients_and_compiles_for_a_gpu(tmp_path):
    model, x, y = Recur(), torch.randn(4, 5, 6), torch.tensor([0, 1, 2, 0])
    path = export(model, x, tmp_path / "model.pt2")
    state = train(tmp_path, path, x, y, "--steps", 1, "--batch", 4, "--optimizer", "sgd", "--lr", 1)
    functional.cross_entropy(recur(x)(model), y).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.detach() - state[name], parameter.grad, what=name)
    taper("inspect", path, "--target", "sm_90", "--stage", "source")


def sweeps(x):
    def running(total, row):
        return total * 0.5 + row, (total.sum(), row.argmax())

    def each(row, whole):
        return (whole @ row).softmax(0), row.outer(row)

    def affine(a, b, next_a, next_b):
        return [a * next_a, b * next_a + next_b]

    return (
        scan(running, x[0] * 0, x),
        map_rows(each, x, x * 2),
        associative_scan_op(affine, [x.sigmoid(), x * 3], ()),
    )


@pytest.mark.parametrize("length", [pytest.param(3, marks=pytest.mark.full(seconds=5)), 40])
def test_scans_and_maps(length, tmp_path):
    x = torch.randn(length, 5)
    path = export(sweeps, x, tmp_path / "model.pt2")
    assert_all_close(run_model(path, x), run_eager(sweeps, x))
    assert ("while(" in taper("inspect", path, "--stage", "graph").stdout) == (length > 32)


class Decoder(nn.Module):
    """Greedy decoding into a buffer, with attention, an LSTM and a convolution in the body."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(11, 16), nn.LSTMCell(16, 16)
        self.mix, self.scores = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 11)

    def forward(self, picture, limit):
        def body(i, tokens, picture, h, c):
            place = i.item()
            torch._check(place >= 0)
            torch._check(place < 9)
            picture = self.mix(picture).tanh()
            keys = picture.flatten(2).transpose(1, 2)[None]
            query = self.embed(tokens[place]).view(1, 1, 1, 16)
            seen = functional.scaled_dot_product_attention(query, keys, keys)
            h, c = self.cell((seen + query).view(1, 16), (h, c))
            tokens = tokens.index_put((i[None] + 1,), self.scores(h).argmax(1))
            return i + 1, tokens, picture, h, c

        state = picture.new_zeros(1, 16), picture.new_ones(1, 16)
        first = zero(), torch.zeros(12, dtype=torch.long), picture.clone(), *state
        return torch.while_loop(lambda i, *_: i < limit, body, first)


@pytest.mark.full(seconds=15)
def test_a_decoder_and_its_checks(tmp_path):
    model, picture = Decoder().eval(), torch.randn(1, 16, 24, 24)
    path = export(model, (picture, torch.tensor(3)), tmp_path / "model.pt2")
    assert_runs(path, model, [(picture, torch.tensor(limit)) for limit in (0, 9)])
    past = save_inputs((picture, torch.tensor(10)), tmp_path)
    assert_says(taper("run", path, *past, status=1), "an assertion failed")


@pytest.mark.full(seconds=8)
def test_sizes_from_data_inside_and_around_a_loop():
    def function(x):
        def halve(x):
            return (x - x[x > 1].min() / 2,)

        (low,) = torch.while_loop(lambda x: x.max() > 1, halve, (x * 1,))
        rows = x[x[:, 0] > 0]
        return low, torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (rows,))

    x = torch.randn(6, 3) * 4
    assert_matches_eager(function, x, other_inputs=(-x.abs(), x.abs()))


@pytest.mark.full(seconds=2)
def test_python_ints_are_carried(tmp_path):
    def function(x):
        i, power = torch.while_loop(lambda i, _: i < 5, lambda i, power: (i + 1, power * 2), (0, 1))
        return x * power + i

    x = torch.randn(3)
    assert_runs(export(function, x, tmp_path / "model.pt2"), function, [x])


class Doubling(nn.Module):
    def forward(self, x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))


def test_an_endless_loop_is_an_error_that_names_its_layer(tmp_path):
    model = nn.Sequential(nn.ReLU(), Doubling())
    path = export(model, torch.ones(5), tmp_path / "model.pt2")
    assert_runs(path, model, [torch.rand(5)])
    result = taper("run", path, *save_inputs(torch.zeros(5), tmp_path), status=1)
    assert_says(result, "layer '1'", "has not ended after 1048576 turns")


@pytest.mark.full(seconds=4)
def test_each_turn_of_each_loop_draws_anew(tmp_path):
    def draw(row):
        return functional.dropout(row, 0.5, True), torch.randn(64)

    def function(x):
        return map_rows(lambda rows: map_rows(draw, rows), x)

    x = torch.ones(33, 34, 64)
    path = export(function, x, tmp_path / "model.pt2")
    kept, noise = (rows.reshape(-1, 64) for rows in run_model(path, x, "--mode", "exported"))
    assert len(np.unique(kept, axis=0)) == len(np.unique(noise, axis=0)) == 33 * 34
    assert np.abs(kept.mean(0) - 1).max() < 0.15  # 5 standard errors, as are the next
    assert np.abs(noise.mean(0)).max() < 0.15
    assert np.abs((noise[1:] * noise[:-1]).mean(0)).max() < 0.15
