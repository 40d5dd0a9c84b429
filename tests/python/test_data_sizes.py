"""Sizes that depend on data: masks, unique, item() and cond, against eager PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import taper as package
from helpers import (
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    save_inputs,
    taper,
    taper_json,
)

ANY = torch.export.Dim.DYNAMIC


def some_none_and_all(*shape):
    x = torch.randn(*shape)
    return {"inputs": x, "other_inputs": (-x.abs(), x.abs(), torch.randn(*shape))}


def refusal(module, example, inputs, tmp_path, *flags):
    path = export(module, example, tmp_path / "model.pt2")
    return taper("run", path, *save_inputs(inputs, tmp_path), *flags, status=1).stderr


def masks(x):
    rows, cube = x[x[:, 0] > 0], x.view(3, 4, 5)
    return (
        (x > 0).nonzero(),
        torch.where(cube > 0),
        x.masked_select(x[0] > 0),
        cube[cube[:, :, 0] > 0],
        cube[:, cube[0, :, 1] > 0],
        (rows[:3], rows[2:], rows[-2:], rows[::2].flip(0), rows.t() @ rows, rows.softmax(0)),
        (rows.sum(0), rows.cumsum(0), rows.sort(0)[0], rows.max(1)[1], x * rows.shape[0]),
        torch.cat([x.t() * 2, rows.t(), x.t()], 1),
        rows[rows[:, 1] > 0] + 1,
    )


@both_forms
def test_masks(decomposed):
    assert_matches_eager(masks, **some_none_and_all(12, 5), decomposed=decomposed)


@pytest.mark.full(seconds=10)
def test_masks_of_a_dynamic_tensor():
    def select(x):
        rows = x[x[:, 0] > 0]
        return rows.relu() @ x.t(), (x > 0).nonzero(), torch.cat([rows, x])

    others = (torch.randn(70, 5), torch.randn(2, 5), -torch.ones(9, 5))
    assert_matches_eager(select, torch.randn(6, 5), dynamic_shapes=({0: ANY},), other_inputs=others)


def writes(x):
    keep, y = x[:, 0] > 0, x.clone()
    y[keep] = x[keep].flip(0) * 2
    rows = x[keep]
    rows.reshape(-1).add_(1)
    rows[:, 1:3] = 7
    return y, rows


def test_writes_through_selections():
    assert_matches_eager(writes, **some_none_and_all(9, 4))


def distinct(x):
    whole = (x * 2).long()
    options = {"return_inverse": True, "return_counts": True}
    return (
        whole.unique(**options),
        whole.unique_consecutive(**options),
        (whole > 0).int().unique(dim=0, **options),
        (whole > 0).int().unique_consecutive(dim=1, **options),
        x[x > 0].round().unique(),
        whole.abs().flatten().bincount(x.flatten(), minlength=3),
        x.repeat_interleave(whole[:, 0].clamp(0, 3), 0),
    )


def test_unique_and_repeats():
    assert_matches_eager(distinct, **some_none_and_all(11, 3))


def by_numbers(x, numbers):
    first, second, free = numbers.tolist()
    for count in (first, second):
        torch._check(count >= 0)
        torch._check(count <= 6)
    torch._check(first + second == 6)
    return (
        x.split([first, second]),
        (x[:first], x[first:], x[:free], x[free:], x[first:free:2]),
        (torch.arange(first), torch.arange(-2, second), x.new_ones(first, second)),
        x.flatten().topk(second)[0],
    )


def test_sizes_from_item():
    x = torch.randn(6, 2)
    others = [(x, torch.tensor(numbers)) for numbers in ([0, 6, -2], [6, 0, 9], [3, 3, -9])]
    assert_matches_eager(by_numbers, (x, torch.tensor([2, 4, 5])), other_inputs=others)


def writes_by_numbers(x, number):
    n, rows = number.item(), x[x[:, 0] > 0]
    a, b, c, d = (x.clone() for _ in range(4))
    a[:n] = 1
    b[n:] *= 2
    c[1:n:2, -n:] = 3
    d.narrow(0, 1, n % 3).add_(1)
    return rows, a, b, c, d, x.roll(n, 0), x.roll(n * 100_001)


@pytest.mark.full(seconds=3)
@pytest.mark.parametrize("rows", [None, ANY], ids=["static", "dynamic"])
def test_writes_and_rolls_by_item(rows):
    x = torch.randn(7, 4)
    assert_matches_eager(
        writes_by_numbers,
        (x, torch.tensor(2)),
        dynamic_shapes=({0: rows}, None),
        other_inputs=[(x, torch.tensor(n)) for n in (0, 5, -3, 9, -9)],
    )


@pytest.mark.full(seconds=3)
def test_paddings_and_cuts_by_a_negative_item():
    def function(x, number):
        n = number.item()
        return nn.functional.pad(x, (0, 1, n, 1)), x.tensor_split([n])

    x = torch.randn(7, 4)
    others = [(x, torch.tensor(n)) for n in (0, -3, 9, -7)]
    assert_matches_eager(function, (x, torch.tensor(2)), other_inputs=others)


@pytest.mark.full(seconds=3)
def test_statistics_and_attention_of_no_rows():
    def function(x):
        rows = x[x[:, 0] > 0]
        seen = (rows @ x.t() + x[:, 1]).softmax(-1) @ x
        return rows.median(), rows.nanmedian(), rows.histc(4), seen

    assert_matches_eager(function, **some_none_and_all(9, 4))


def branches(x):
    rows = x[x[:, 0] > 0]
    best = torch.cond(
        rows.shape[0] > 1,
        lambda rows: rows.squeeze(0).sum(0),  # which one row would break
        lambda rows: rows.new_zeros(4),
        (rows,),
    )
    picked = torch.cond(x[0, 1] > 0, lambda x: x[x[:, 2] > 0] * 2, lambda x: x[:1] + 1, (x,))
    return best, picked, picked.sum(0)


def test_a_branch_assumes_nothing_unless_it_is_taken():
    cases = some_none_and_all(7, 4)
    cases["other_inputs"] += (torch.eye(7, 4) - 0.5,)
    assert_matches_eager(branches, **cases)


@pytest.mark.full(seconds=4)
def test_a_branch_waits_though_a_later_one_takes_a_result():
    def function(x):
        def first_two(rows):
            pair = rows[torch.arange(2)] * 2
            return pair.sum(0), pair.sum(1)

        rows, later = x[x[:, 0] > 0], x[0, 1] > 0
        a, b = torch.cond(
            rows.shape[0] > 1, first_two, lambda rows: (rows.new_ones(4), rows.new_ones(2)), (rows,)
        )
        return b, torch.cond(later, lambda a: a + 1, lambda a: a.new_zeros(4), (a,))

    cases = some_none_and_all(7, 4)
    flipped = [x * torch.tensor([1, -1, 1, 1]) for x in cases["other_inputs"]]
    cases["other_inputs"] += tuple(flipped)
    assert_matches_eager(function, **cases)


class Experts(nn.Module):
    def __init__(self, count=4, width=24):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 40), nn.GELU(), nn.Linear(40, width))
            for _ in range(count)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            tokens, places = torch.where(chosen == index)
            y.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, places, None])
        return y


def test_a_mixture_of_experts():
    others = (torch.randn(1, 24).expand(5, -1), torch.randn(90, 24))
    assert_matches_eager(
        Experts(), torch.randn(16, 24), dynamic_shapes=({0: ANY},), other_inputs=others
    )


@pytest.mark.full(seconds=8)
def test_many_selections_join():
    def by_class(x):
        return torch.cat([x[x[:, i] > 0] for i in range(x.shape[1])]).t().cumsum(1)

    assert_matches_eager(by_class, **some_none_and_all(6, 20))


def checked(x):
    places = (x > 0).nonzero()
    torch._check(places.shape[0] <= 3)
    return places


def test_a_check_is_the_bound_and_is_enforced(tmp_path):
    x = torch.tensor([1.0, 0, 0, 1, 0, 0])
    message = refusal(checked, x, torch.ones(6), tmp_path)
    assert "size of 6, and its bound is 3" in message
    (count,) = taper_json("inspect", tmp_path / "model.pt2")["dynamic"]
    assert (count["min"], count["max"], count["bound"]) == (0, 3, "3")


def test_what_eager_rejects_is_an_error(tmp_path):
    x = torch.tensor([[1.0, 1], [2, 3]])
    message = refusal(lambda x: x[x[:, 0] > 0].argmax(0), x, -x, tmp_path)
    assert "= 0 (from the data)" in message


def test_a_bound_that_is_too_large_is_refused(tmp_path):
    def pairs(x):
        kept = x[x > 0]
        return kept[:, None] * kept

    x = -torch.ones(100_000)
    assert "limit of 16 GiB; bound it with torch._check" in refusal(pairs, x, x, tmp_path)


def test_a_gpu_refuses_by_name(tmp_path):
    x = torch.ones(6)
    path = export(checked, x * 0, tmp_path / "model.pt2")
    result = taper("inspect", path, "--target", "sm_90", "--stage", "source", status=1)
    assert "depends on data is not supported on a GPU" in result.stderr


def test_python_and_a_compiled_folder_give_the_sizes_found(tmp_path):
    def select(x):
        return x[x[:, 0] > 0].t() * 2, x.sum()

    path = export(select, torch.randn(6, 3), tmp_path / "model.pt2", dynamic_shapes=({0: ANY},))
    taper("compile", path, "-o", tmp_path / "library")
    assert "depends on the data, and is at most s0" in (tmp_path / "library/model.h").read_text()
    models = [package.load(path), package.load(tmp_path / "library")]
    for x in (torch.randn(9, 3), -torch.ones(4, 3), torch.ones(2, 3)):
        expected = run_eager(select, x)
        assert_all_close(run_model(tmp_path / "library", x), expected)
        for model in models:
            assert_all_close(list(map(np.asarray, model(x.numpy()))), expected)
