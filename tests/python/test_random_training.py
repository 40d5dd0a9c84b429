"""Seeded modules of views, writes, no_grad regions and ties, trained by taper and by eager PyTorch.

TAPER_SEEDS names a range of seeds, as in 0-999, or one. A failure prints the seed's forward pass.
"""

import os
import random
import textwrap

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import export
from test_gradients import train

SIDE, STEPS, STATEMENTS = 4, 3, 12
GROUP = 8  # seeds that share one export and one compilation

# In each, {a} and {b} are square matrices and {v} is a vector. Any may be a view of any other, so
# a write takes a copy, `* 1`: PyTorch leaves the result open where they overlap.
MATRICES = """
{a}.t()
{a}.detach()
{a}.view({a}.shape)
{a}.contiguous()
{a}.to(torch.float64)
{a}.flatten().view(4, 4)
{a}.clone()
{a}.clone().detach_()
{a}.reshape(4, 4)
{a}[:]
torch.broadcast_tensors({a}, {v})[0]
functional.dropout({a}, 0.0)
{a}.flip(0)
{v}.expand(4, 4) + {a}
{a} + {b}
{a} * {b}.tanh()
{a}.tanh() @ {b} / 4
{a}.relu()
{a}.clamp(-1, 1)
{a}.abs()
{a}.softmax(1)
{a} + ({a}.round() - {a}).detach()
torch.maximum({a}, {b})
torch.minimum({a}, torch.zeros(4))
torch.where({a} > {b}, {a}, 2 * {b})
{a}.sort(dim=0, stable=True).values
{a} * {b}[1, 2].item()
m.layer({a})
m.twin({a})
use(m.norm({a}))
use(m.instances({a}.reshape(2, 2, 4))).reshape(4, 4)
"""
VECTORS = """
{a}[1]
{a}[:, 2]
{a}.diagonal()
{a}[2:, 1:3].reshape(4)
{a}.unbind(1)[3]
{a}.split(1)[2].squeeze(0)
{a}.detach().t()[1]
{v}.detach()
{a}.mean(0)
{a}.max(1).values
{a}.amin(0)
{a}.cummax(1).values[:, 2]
"""
WRITES = """
{t}.add_({v} * 1)
{t}.sub_(1)
{t}.mul_(0.5)
{t}.mul_({v}.tanh())
{t}.copy_({v} * 1)
{t}.clamp_(-0.5, 0.5)
{t}.relu_()
{t}.detach().add_({v} * 1)
{t}.fill_({v}[1] * 1)
{t}.lerp_({v} * 1, 0.25)
{t}.masked_fill_({t} > 0.25, 1)
{t}[1:3] = 1
{t}[::2] *= 2
{a}[0] = {v} * 1
{a}[:, 1] += {v} * 1
{a}.index_add_(0, m.rows, {b}[:3] * 1)
{a}[m.rows[:2]] = {b}[2:] * 1
"""
UNTRACKED_WRITES = """
{t}.round_()
{t}.zero_()
torch.add({v} * 1, 1, out={u})
"""
# A norm whose result goes nowhere is not computed, so each is made to count.
USE = "used = []; use = lambda y: (used.append(y * 1), y)[1]"


class Drawn(nn.Module):
    """Small whole numbers make ties, at the first step at least."""

    def __init__(self, seed, lines):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)

        def values(*shape):
            return torch.randint(-2, 3, shape, generator=generator, dtype=torch.float64) / 2

        self.square, self.row = nn.Parameter(values(SIDE, SIDE)), nn.Parameter(values(SIDE))
        self.frozen = nn.Parameter(values(SIDE, SIDE), requires_grad=False)
        self.table, self.average = nn.Buffer(values(SIDE, SIDE)), nn.Buffer(values(SIDE))
        self.rows = nn.Buffer(torch.tensor([2, 0, 2]))
        self.layer, self.twin = (nn.Linear(SIDE, SIDE, bias=False) for _ in range(2))
        self.layer.weight = self.twin.weight = nn.Parameter(values(SIDE, SIDE))
        self.norm = nn.BatchNorm1d(SIDE, eps=0.1).double()
        self.instances = nn.InstanceNorm1d(2, 0.1, affine=True, track_running_stats=True).double()
        self.source = "def forward(m, x):\n" + textwrap.indent("\n".join(lines), "    ")
        names = {"torch": torch, "functional": functional}
        exec(self.source, names)
        self.function = names["forward"]

    def forward(self, x):
        return self.function(self, x)


def fit(model, x, y, optimizer):
    for batch, labels in zip(x.split(SIDE), y.split(SIDE), strict=True):
        optimizer.zero_grad()
        functional.mse_loss(model(batch.clone()), labels).backward()
        optimizer.step()
        for tensor in [*model.buffers(), *model.parameters()]:
            if not tensor.is_leaf:
                tensor.detach_()  # no gradient goes back into an earlier step


def is_allowed(seed, lines):
    """Autograd refuses many writes, some of them only in the backward pass."""
    model, x = Drawn(seed, lines), torch.ones(SIDE, SIDE, dtype=torch.float64)
    try:
        model(x).sum().backward()
    except RuntimeError:
        return False
    return True


def draw(seed):
    rng = random.Random(seed)
    matrices = ["h", "g", "h", "m.square", "m.frozen", "m.table", "m.layer.weight"]
    vectors = ["m.row", "m.average"]
    lines = [USE, "h = x * m.row + m.square", "g = m.layer(x)"]

    def pick(names):
        return rng.choice(names[-3:] if rng.random() < 0.5 else names)

    def ending(names):
        """Every parameter gets some gradient, so that weight decay treats all alike."""
        terms = " + ".join(f"{name} * {1 + i % 5}" for i, name in enumerate(names))
        return [f"return ({terms} + sum(used)) / 16 + 0 * sum(p.sum() for p in m.parameters())"]

    while len(lines) <= STATEMENTS:
        added, new_matrices, new_vectors = [], matrices.copy(), vectors.copy()
        untracked = rng.random() < 0.35
        for _ in range(rng.randint(1, 3) if untracked else 1):
            writes = WRITES.strip() + (UNTRACKED_WRITES if untracked else "")
            kind = rng.choice([MATRICES, MATRICES, VECTORS, writes, writes])
            line = rng.choice(kind.strip().splitlines()).format(
                **{key: pick(new_matrices) for key in "ab"},
                **{key: pick(new_vectors) for key in "uv"},
                t=pick(rng.choice([new_matrices, new_vectors])),
            )
            if kind is not writes:
                name = f"t{len(new_matrices) + len(new_vectors)}"
                (new_matrices if kind is MATRICES else new_vectors).append(name)
                line = f"{name} = {line}"
            if untracked and rng.random() < 0.15:
                line = f"with torch.enable_grad():\n        {line}"
            added.append(f"    {line}" if untracked else line)
        added = ["with torch.no_grad():", *added] if untracked else added
        if is_allowed(seed, lines + added + ending(new_matrices + new_vectors)):
            lines, matrices, vectors = [*lines, "\n".join(added)], new_matrices, new_vectors
    return Drawn(seed, lines + ending(matrices + vectors))


class Group(nn.ModuleDict):
    def forward(self, x):
        return torch.cat([module(x) for module in self.values()], 1)


def groups():
    if "TAPER_SEEDS" not in os.environ:
        return [
            pytest.param(
                range(start, start + GROUP),
                marks=pytest.mark.full(seconds=10) if start >= 16 else (),
            )
            for start in range(0, 400, GROUP)
        ]
    ends = os.environ["TAPER_SEEDS"].split("-")
    seeds = range(int(ends[0]), int(ends[-1]) + 1)
    return [seeds[start : start + GROUP] for start in range(0, len(seeds), GROUP)]


@pytest.mark.parametrize("seeds", groups(), ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")
def test_training_leaves_the_state_that_eager_does(seeds, tmp_path):
    model = Group({f"seed{seed}": draw(seed) for seed in seeds})
    x = torch.randint(-2, 3, (STEPS * SIDE, SIDE)).double()
    y = torch.randn(STEPS * SIDE, SIDE * len(seeds), dtype=torch.float64)
    path = export(model, x[:SIDE].clone(), tmp_path / "model.pt2")
    if seeds[0] // GROUP % 2:
        flags = ("--optimizer", "adamw")
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    else:
        flags = ("--optimizer", "sgd", "--momentum", 0.5)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.5, weight_decay=0.1)
    flags += ("--lr", 0.05, "--weight-decay", 0.1, "--batch", SIDE, "--threads", 1)
    state = train(tmp_path, path, x, y, *flags)
    fit(model, x, y, optimizer)
    wrong = {}
    for name, expected in model.state_dict().items():
        if not torch.allclose(state[name], expected, 1e-6, 1e-7):
            seed, _, rest = name.partition(".")
            wrong.setdefault(seed, []).append(rest)
    assert not wrong, "\n".join(f"{s}: {names}\n{model[s].source}" for s, names in wrong.items())
