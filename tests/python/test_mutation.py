"""In-place operators, writes through views, and writes to buffers and inputs."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import Dim

from helpers import (
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    save_inputs,
    taper,
)


def test_a_write_through_a_view_whose_place_is_computed():
    def function(x, place):
        z, row = x + 1, place.item()
        torch._check(row >= 0)
        torch._check(row < 4)
        z.select(0, row).mul_(3)
        return z

    x = torch.randn(4, 6)
    assert_matches_eager(function, (x, torch.tensor(2)), other_inputs=[(x, torch.tensor(0))])


@both_forms
def test_writes_show_in_the_base_and_in_older_views(decomposed):
    def function(x, y):
        z = x + 1
        row, turned, pieces = z[1], z.t(), z.chunk(2, 1)
        z[0] = y
        z[:, 1::2] *= 2
        z[2:, :3].fill_(7)
        turned[4].sub_(3)
        pieces[1].relu_()
        z.view(-1)[5:9].neg_()
        z.unsqueeze(0).expand(1, 4, 6)[0, 3, 0] = 5
        return z, row, turned * 1, pieces[0]

    assert_matches_eager(function, (torch.randn(4, 6), torch.randn(6)), decomposed=decomposed)


@both_forms
def test_what_may_copy_shares_memory_only_when_eager_does(decomposed):
    def function(x):
        results = []
        for maybe_view in (
            lambda z: z.reshape(-1),
            lambda z: z.t().reshape(-1),
            lambda z: z[:, :3].flatten(),
            lambda z: z[1:3].flatten(),
            lambda z: z.contiguous(),
            lambda z: z.t().contiguous(),
            lambda z: z.to(torch.float32),
            lambda z: z.to(torch.float32, copy=True),
            lambda z: z.to(torch.float64),
            lambda z: z.type_as(x),
            lambda z: z.detach(),
            lambda z: z.clone(),
            lambda z: z[torch.tensor([0, 1])],
        ):
            z = x * 2
            other = maybe_view(z)
            other.add_(1)
            z.mul_(3)
            results += [z, other]
        return results

    assert_matches_eager(function, torch.randn(4, 6), decomposed=decomposed)


def test_eval_dropout_returns_its_input():
    def function(x):
        z = x * 2
        nn.functional.dropout(z, 0.5, training=False).add_(1)
        return z

    assert_matches_eager(function, torch.randn(5))


@both_forms
def test_equal_values_do_not_share_memory(decomposed):
    def function(x):
        a, b, zeros, more = x + 1, x + 1, torch.zeros(5), torch.zeros(5)
        a.mul_(2)
        zeros[1] = x[0]
        return a, b, zeros, more

    assert_matches_eager(function, torch.randn(5), decomposed=decomposed)


@both_forms
def test_in_place_keeps_the_targets_dtype(decomposed):
    def function(x, n):
        flags = x > 0
        flags &= n > 2
        return x.half().add_(x), x.clone().lt_(0), n.int().mul_(n), n.clone().copy_(x), flags

    assert_matches_eager(function, (9 * torch.randn(7), torch.arange(7)), decomposed=decomposed)


@both_forms
def test_in_place_views(decomposed):
    def function(x):
        z = x + 1
        before = z[0]
        z.t_().unsqueeze_(0)
        z[0, 2].zero_()
        return z.squeeze_(0), before

    assert_matches_eager(function, torch.randn(4, 6), decomposed=decomposed)


@both_forms
def test_writes_by_index_and_mask(decomposed):
    def function(x, index):
        z = x.clone()
        z[1:][index] = x[:2] * 2
        z[:, index] += 1
        z.t()[z.t() < -0.5] = 9
        z[2].masked_fill_(x[0] > 0, -1)
        return z

    assert_matches_eager(function, (torch.randn(4, 6), torch.tensor([2, 0])), decomposed=decomposed)


@both_forms
def test_out_arguments(decomposed):
    def function(x, y):
        z, wide, unsized = torch.zeros(3, 4, 4), torch.empty(4, 4).double(), torch.empty(0)
        torch.add(x, y, alpha=2, out=z[0])
        torch.mm(x, y, out=z[1])
        torch.sum(x, 1, out=z[2, 1])
        torch.mul(x, y, out=wide)
        torch.cat([x, y], out=unsized)
        return z, wide, unsized

    assert_matches_eager(function, (torch.randn(4, 4), torch.randn(4, 4)), decomposed=decomposed)


def random_view(rng, x):
    axis, other = (rng.randrange(x.dim()) for _ in range(2))
    size = x.shape[axis]
    start = rng.randrange(size)
    views = [
        lambda: x.transpose(axis, other),
        lambda: x.narrow(axis, start, size - start),
        lambda: x[(slice(None),) * axis + (slice(start, None, rng.randint(1, 3)),)],
        lambda: x.select(axis, start) if x.dim() > 1 else x[None],
        lambda: x.unflatten(axis, (2, -1)) if size % 2 == 0 and x.dim() < 5 else x,
        lambda: x.flatten(min(axis, other), max(axis, other)),
        lambda: rng.choice(x.split(2, axis)),
        lambda: x.unfold(axis, 2, 2) if size > 1 and x.dim() < 5 else x,
        lambda: x.contiguous(),
    ]
    return rng.choice(views)()


@pytest.mark.parametrize(
    "seed",
    [
        seed if seed < 4 else pytest.param(seed, marks=pytest.mark.full(seconds=3))
        for seed in range(60)
    ],
)
def test_random_views_and_writes(seed):
    def function(x):
        rng, tensors = random.Random(seed), [x + 1]
        for step in range(14):
            target = rng.choice(tensors)
            tensors.append(random_view(rng, target))
            if step % 2:
                rng.choice([target.add_, target.mul_, target.fill_])(step)
                tensors[-1].copy_(tensors[-1].flip(0) - 1)
        return tensors

    assert_matches_eager(function, torch.randn(4, 6, 8))


@both_forms
def test_writes_through_views_of_a_dynamic_size(decomposed):
    def function(x):
        z = torch.zeros_like(x)
        z[:, 0::2] = x[:, :3]
        z[1:] += x[:-1]
        z[-1] = 4
        return z

    others = [torch.randn(n, 6) for n in (3, 18)]
    assert_matches_eager(
        function,
        torch.randn(5, 6),
        decomposed=decomposed,
        dynamic_shapes=[{0: Dim.DYNAMIC}],
        other_inputs=others,
    )


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.Buffer(torch.randn(4, 3))
        self.calls = nn.Buffer(torch.tensor([1]), persistent=False)
        self.constant = nn.Buffer(torch.randn(3))

    def forward(self, x):
        before = self.history.sum(0)
        self.history.index_copy_(0, self.calls, x[None] + self.constant)
        self.history[0, 1:].mul_(2)
        self.calls += 1
        return before, self.history * self.calls


@both_forms
def test_written_buffers_become_updates(tmp_path, decomposed):
    model, x = Stateful(), torch.randn(3)
    path = export(copy.deepcopy(model), x, tmp_path / "model.pt2", decomposed)
    assert_all_close(run_model(path, x), run_eager(model, x))
    lines = [
        line.split() for line in taper("inspect", path, "--stage", "graph").stdout.splitlines()
    ]
    names = {words[0]: words[3] for words in lines if words[2] == "weight"}
    assert {names[words[1]] for words in lines if words[0] == "update"} == {'"history"', '"calls"'}


def test_a_written_buffer_must_not_overlap_another(tmp_path):
    class Overlapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = nn.Buffer(torch.randn(6))
            self.part = nn.Buffer(self.whole[2:5])

        def forward(self, x):
            self.part.add_(x)
            return self.whole + 1

    x = torch.randn(3)
    path = export(Overlapping(), x, tmp_path / "model.pt2")
    message = taper("run", path, *save_inputs(x, tmp_path), status=1).stderr
    assert "writes to 'part', which shares memory with 'whole'" in message


@both_forms
def test_writing_to_an_input(tmp_path, decomposed):
    def function(x):
        x[1:].mul_(2)
        return x + 1

    x = torch.randn(5)
    path = export(function, x, tmp_path / "model.pt2", decomposed)
    assert_all_close(run_model(path, x), run_eager(function, x))
    assert "writes to its input" in taper("inspect", path).stdout
