"""Regions of a model that the file keeps as subgraphs: no_grad, autocast and cond."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from archives import FLOAT32, Archive
from helpers import (
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    taper,
)


def test_no_grad_region(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                y[0].mul_(2)
                first, second = super().forward(y), y.t()
            second[1] += 1
            return first, y

    model, x = Model(4, 4).requires_grad_(False), torch.randn(3, 4)
    path = export(model, x, tmp_path / "model.pt2")
    assert "higher_order.wrap_with_set_grad_enabled" in Archive(path).operators()
    assert_all_close(run_model(path, x), run_eager(model, x))


@both_forms
def test_autocast_region(decomposed):
    """Small integers, so that sums are exact in any order and only the casts can differ."""

    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = nn.functional.linear(x, weight)
            with torch.autocast("cpu", enabled=False):
                wide = x @ weight.t()
            mixed = torch.cat([narrow, wide])
        return narrow.float(), wide, mixed

    x, weight = torch.randint(-999, 999, (3, 5)).float(), torch.randint(-9, 9, (4, 5)).float()
    narrow, wide, _ = function(x, weight)
    assert not narrow.equal(wide)
    assert_matches_eager(function, (x, weight), decomposed=decomposed, tolerance=0)


def test_autocast_that_the_file_does_not_show_is_refused(tmp_path):
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    archive = Archive(export(function, torch.randn(3, 3), tmp_path / "narrow.pt2"))
    assert "autocast" not in taper("inspect", tmp_path / "narrow.pt2").stderr
    for meta in (item for item in archive.objects() if "sizes" in item):
        meta["dtype"] = FLOAT32
    assert "strict=False" in taper("bench", archive.save(tmp_path / "wide.pt2"), status=1).stderr


@pytest.mark.filterwarnings("ignore:.*CUDA")
def test_autocast_that_narrows_nothing():
    def function(x):
        with torch.autocast("cuda", torch.float16):
            y = x @ x
        with torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", enabled=False):
            return y @ x

    assert_matches_eager(function, torch.randn(3, 3))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        def inner(x):
            y = torch.cond(x.max() > 5, torch.sin, lambda x: self.second(x), (x,))
            return y, y.sum()

        return torch.cond(x.sum() > 0, inner, lambda x: (self.first(x).relu(), x.mean()), (x,))


@both_forms
def test_cond(decomposed):
    x = torch.rand(3, 5)
    assert_matches_eager(Branches(), x, decomposed=decomposed, other_inputs=[-x, x + 9])


def test_cond_on_a_size():
    def function(x):
        return torch.cond(x.shape[0] > 4, lambda x: x.cos() + x[3], lambda x: x.sin(), (x,))

    others = [torch.randn(n, 3) for n in (4, 5, 9)]
    assert_matches_eager(
        function, torch.randn(6, 3), dynamic_shapes=[{0: Dim.DYNAMIC}], other_inputs=others
    )


def test_the_branch_not_taken_cannot_fail():
    def function(table, index):
        fits = index.max() < 4
        return torch.cond(fits, lambda t, i: t[i], lambda t, i: t[:2] * 0, (table, index))

    table = torch.randn(4, 3)
    others = [(table, torch.tensor([1, 400]))]
    assert_matches_eager(function, (table, torch.tensor([3, 0])), other_inputs=others)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_write_in_a_branch_happens_only_if_it_is_taken(tmp_path, sign):
    """PyTorch traces such a branch only in some modes, so this one is edited in."""

    def function(x):
        y = x * 2
        return torch.cond(x.sum() > 0, lambda y: (y[1:] + 1).sum(), lambda y: y.sum(), (y,)), y

    x = sign * torch.rand(5)
    archive = Archive(export(function, x, tmp_path / "model.pt2"))
    (addition,) = (n for n in archive.objects() if n.get("target") == "torch.ops.aten.add.Tensor")
    addition["target"] = "torch.ops.aten.add_.Tensor"
    total, y = function(x)
    y[1:] += sign > 0
    assert_all_close(run_model(archive.save(tmp_path / "model.pt2"), x), [total, y])
