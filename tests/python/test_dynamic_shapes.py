"""Sizes that the export left open: their formulas, their ranges and what the trace assumed."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import taper as package
from archives import Archive
from helpers import (
    Function,
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    randomize_norms,
    run_eager,
    run_model,
    save_inputs,
    taper,
)

OPEN = Dim.DYNAMIC


def refusal(path, *inputs):
    return taper("run", path, *save_inputs(inputs, path.parent), status=1).stderr


@both_forms
def test_batch_height_and_width(decomposed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(
                nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, ceil_mode=True)
            )
            self.up = nn.ConvTranspose2d(8, 4, 4, 2, 1)
            self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

        def forward(self, x):
            y = self.down(x)
            doubled = functional.interpolate(y, scale_factor=2.0)
            return (
                functional.interpolate(self.up(y), x.shape[2:], mode="bilinear"),
                doubled,
                self.head(y),
            )

    assert_matches_eager(
        randomize_norms(Model()),
        torch.randn(2, 3, 21, 26),
        decomposed=decomposed,
        dynamic_shapes=[{0: OPEN, 2: OPEN, 3: OPEN}],
        other_inputs=[torch.randn(1, 3, 16, 17), torch.randn(3, 3, 40, 19)],
    )


@both_forms
def test_arithmetic_on_sizes(decomposed):
    def function(x):
        n = x.shape[0]
        steps = torch.arange(n)
        return (
            x / n + n**0.5,
            x.reshape(2 * n, 3)[n // 2 :],
            x[: torch.sym_int(n * 0.75)].flip(0),
            x[-3:],
            x[n - 1] * (n % 3),
            functional.pad(x, (0, 0, 0, -n % 4)),
            torch.ones(n, n).tril() @ x,
            (steps[:, None] - steps).abs(),
            x.roll(1, 0).repeat(2, 1),
            x.var(0),
        )

    assert_matches_eager(
        function,
        torch.randn(9, 6),
        decomposed=decomposed,
        dynamic_shapes=[{0: OPEN}],
        other_inputs=[torch.randn(n, 6) for n in (6, 8, 23)],
    )


def test_sizes_derived_from_one_another(tmp_path):
    def function(x, y, z):
        return x[1:] + y.view(-1, 2).sum(1) + z

    def inputs(n):
        return torch.randn(n + 1), torch.randn(2 * n), torch.randn(n)

    n = Dim("n", min=3, max=20)
    shapes = [{0: n + 1}, {0: 2 * n}, {0: n}]
    path = export(function, inputs(5), tmp_path / "model.pt2", dynamic_shapes=shapes)
    for case in map(inputs, (3, 20)):
        assert_all_close(run_model(path, case), run_eager(function, case))
    for size in (2, 21):
        assert "from 3 to 20" in refusal(path, *inputs(size))
    assert "inputs_1" in refusal(path, inputs(6)[0], inputs(7)[1], inputs(6)[2])


def test_a_size_that_appears_only_doubled(tmp_path):
    def function(x):
        return x.view(-1, 2).sum(1)

    shapes = [{0: 2 * Dim("half", min=2)}]
    path = export(function, torch.randn(10), tmp_path / "model.pt2", dynamic_shapes=shapes)
    x = torch.randn(14)
    assert_all_close(run_model(path, x), [function(x)])
    assert "2*s0" in refusal(path, torch.randn(13))


class WithPast(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm, self.conv = nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(4, 3, 3)

    def forward(self, x, past):
        keys = torch.cat([self.norm(self.project(past)), x], 1)
        seen = past.shape[1]
        mask = torch.arange(keys.shape[1]) <= seen + torch.arange(x.shape[1])[:, None]
        return (
            functional.scaled_dot_product_attention(x, keys, keys, mask),
            self.conv(keys.mT),
            keys[:, seen:] * seen,
            self.project(past).softmax(1).cumsum(1).flip(1).mT.reshape(2, 4 * seen),
            past.sum(1) + (past.mT @ past)[:, 0],
            past.mean(1),
            (past > 0).all(1),
        )


@both_forms
def test_a_size_whose_range_begins_at_zero_may_be_zero(decomposed):
    x = torch.randn(2, 3, 4)
    assert_matches_eager(
        WithPast(),
        (x, torch.randn(2, 5, 4)),
        decomposed=decomposed,
        dynamic_shapes=[None, {1: Dim("past", min=0, max=64)}],
        other_inputs=[(x, torch.randn(2, length, 4)) for length in (0, 1)],
    )


@pytest.mark.parametrize("dims", [(), (0,), ((0, 1),)], ids=["bare", "one", "list"])
def test_a_squeeze_is_refused_only_where_it_would_change_the_rank(tmp_path, dims):
    def function(x):
        return x.squeeze(*dims) * 2

    shapes = [{0: Dim("rows")}]
    path = export(function, torch.randn(3, 1, 2), tmp_path / "model.pt2", dynamic_shapes=shapes)
    for x in (torch.randn(0, 1, 2), torch.randn(2, 1, 2)):
        assert_all_close(run_model(path, x), [function(x)])
    assert "squeeze()" in refusal(path, torch.randn(1, 1, 2))


def test_there_is_no_extreme_of_nothing(tmp_path):
    shapes = [{0: Dim("rows")}]
    path = export(torch.max, torch.randn(3), tmp_path / "model.pt2", dynamic_shapes=shapes)
    assert "no elements" in refusal(path, torch.randn(0))


def test_a_norm_over_a_size_that_may_be_zero_keeps_its_precision():
    def function(x):
        return functional.layer_norm(x, x.shape[1:])

    x = torch.randn(2, 3000, 2) + 3000
    program = torch.export.export(Function(function), (x,), dynamic_shapes=(({1: Dim("n")},),))
    model = package.load(program)
    assert_all_close([model(x)], [function(x.double()).float()], 1e-5)
    assert model(x[:, :0]).shape == (2, 0, 2)


def test_an_empty_batch():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.GroupNorm(2, 8)),
        *(nn.Flatten(), nn.Linear(32, 2)),
    )
    assert_matches_eager(
        model,
        torch.randn(3, 3, 4, 4),
        dynamic_shapes=[{0: Dim("batch")}],
        other_inputs=[torch.randn(0, 3, 4, 4)],
    )


def test_a_size_that_the_tracer_chose_may_be_one_but_not_zero(tmp_path):
    model = nn.Linear(4, 3)
    path = export(model, torch.randn(5, 4), tmp_path / "model.pt2", dynamic_shapes=[{0: OPEN}])
    x = torch.randn(1, 4)
    assert_all_close(run_model(path, x), run_eager(model, x))
    assert "at least 1" in refusal(path, torch.randn(0, 4))


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda n, m: n % 2 == 1, (9, 4), (8, 4)),
        (lambda n, m: n > m, (5, 4), (4, 4)),
        (lambda n, m: n * m <= 30, (3, 10), (4, 8)),
        (lambda n, m: n != 6, (5, 3), (6, 3)),
        (lambda n, m: n / m > 1.5, (8, 5), (6, 4)),
        (lambda n, m: n // 4 != 2, (12, 4), (9, 4)),
        (lambda n, m: (n + 1) // 4 != 1, (12, 4), (5, 4)),
        (lambda n, m: n - m != 1, (9, 4), (5, 4)),
        (lambda n, m: abs(n - m) > 2, (2, 9), (4, 5)),
    ],
)
def test_a_python_branch_on_a_size_is_guarded(tmp_path, condition, good, bad):
    """The file holds only the side that the example took."""

    def function(x):
        return x + 1 if condition(*x.shape) else x - 1

    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}]
    path = export(function, torch.randn(7, 4), tmp_path / "model.pt2", dynamic_shapes=shapes)
    x = torch.randn(good)
    assert_all_close(run_model(path, x), [x + 1])
    assert "must" in refusal(path, torch.randn(bad))


def test_guards_reach_nested_and_keyword_inputs(tmp_path):
    class Model(nn.Module):
        def forward(self, pair, *, named):
            assert pair[1].shape[0] % 2 == 1
            assert named["a"].shape[0] % 3 == 1
            return pair[0].sum() + pair[1].sum() + named["a"].sum()

    program = torch.export.export(
        Model(),
        ([torch.randn(2), torch.randn(5)],),
        {"named": {"a": torch.randn(7)}},
        dynamic_shapes={"pair": [None, {0: Dim.AUTO}], "named": {"a": {0: Dim.AUTO}}},
    )
    path = tmp_path / "model.pt2"
    torch.export.save(program, path)
    inputs = torch.randn(2), torch.randn(9), torch.randn(10)
    assert_all_close(run_model(path, inputs), [torch.cat(inputs).sum()])
    assert "'pair.1'" in refusal(path, inputs[0], torch.randn(8), inputs[2])
    assert "'named.a'" in refusal(path, *inputs[:2], torch.randn(9))


def test_a_file_without_guards_has_its_ranges(tmp_path):
    shapes = [{0: Dim("rows", max=9)}]
    archive = Archive(export(torch.relu, torch.randn(5), tmp_path / "m.pt2", dynamic_shapes=shapes))
    del archive.program["guards_code"]
    path, x = archive.save(tmp_path / "old.pt2"), torch.randn(7)
    assert_all_close(run_model(path, x), [x.relu()])
    assert "to 9" in refusal(path, torch.randn(10))


def test_a_guard_that_cannot_be_read_keeps_its_sizes_to_the_example(tmp_path):
    def function(x):
        return x + 1 if round(x.shape[0] / 3) > 1 else x - 1

    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}]
    path = export(function, torch.randn(7, 4), tmp_path / "model.pt2", dynamic_shapes=shapes)
    x = torch.randn(7, 6)
    assert_all_close(run_model(path, x), [x + 1])
    assert "round(" in refusal(path, torch.randn(3, 4))


def test_a_number_taken_from_a_tensor():
    def function(x, position):
        index = position.item()
        torch._check(index >= 0)
        torch._check(index < 4)
        return x[index] * x.max().item(), x.narrow(0, index, 2)

    x = torch.randn(6, 3)
    assert_matches_eager(function, (x, torch.tensor(1)), other_inputs=[(x, torch.tensor(3))])
