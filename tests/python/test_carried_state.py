"""Buffers that inference writes carry from batch to batch, unless --state says otherwise."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper as package
from helpers import assert_close, export
from training import evaluate, save_arrays, train


class Echo(nn.Module):
    """What it hears comes back two batches later."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.register_buffer("near", torch.randn(2, 6))
        self.register_buffer("far", torch.randn(2, 6))

    def forward(self, x):
        rows = len(x)
        y = self.layer(x + self.far[:rows])
        self.far.copy_(self.near)
        self.near[:rows].copy_(x)
        return y


def stream(folder, count):
    model, x, y = Echo().eval(), torch.randn(count, 6), torch.randint(0, 3, (count,))
    path = export(copy.deepcopy(model), x[:2], folder / "m.pt2")
    return model, path, x, y, save_arrays(folder / "data.npz", x=x, y=y)


def losses(model, x, y, state):
    first = copy.deepcopy(dict(model.named_buffers()))
    for rows, labels in zip(x.split(2), y.split(2), strict=True):
        yield F.cross_entropy(model(rows), labels, reduction="none")
        if state == "reset":
            model.load_state_dict(first, strict=False)


@pytest.mark.parametrize("state", [None, "carry", "reset"])
def test_eval(tmp_path, state):
    model, path, x, y, data = stream(tmp_path, 11)
    score = evaluate(path, data, *(("--state", state) if state else ()))
    assert score["samples"] == 11
    expected = torch.cat(list(losses(model, x, y, state))).mean().item()
    assert score["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("state", [None, "reset"])
def test_train(tmp_path, state):
    """Only carried state keeps the samples in order by default."""
    model, path, x, y, data = stream(tmp_path, 11)
    flags = ("--state", state, "--no-shuffle") if state else ()
    train(path, data, tmp_path / "command.pt2", "--optimizer", "sgd", "--lr", 0.1, *flags)
    options = {"state": state, "shuffle": False} if state else {}
    package.train(path, (x, y), tmp_path / "package.pt2", optimizer="sgd", lr=0.1, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loss in losses(model, x, y, state):
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    for door in ("command", "package"):
        written = torch.export.load(tmp_path / f"{door}.pt2").state_dict
        for name, value in model.state_dict().items():
            assert_close(written[name], value, what=f"{door}: {name}")


def test_shuffling_can_be_asked_for(tmp_path):
    _, path, x, _, data = stream(tmp_path, 40)
    train(path, data, tmp_path / "t.pt2", "--shuffle")
    heard = torch.export.load(tmp_path / "t.pt2").state_dict["near"]
    assert not torch.equal(heard, x[-2:])
    assert all((x == row).all(1).any() for row in heard)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def test_a_count_of_the_calls_is_lost_neither_to_another_size_nor_to_a_pickle(tmp_path):
    x = torch.zeros(3, 6)
    model = package.load(export(Counting(), x[:2], tmp_path / "m.pt2"), resize=True)
    assert_close(model(x[:2]), x[:2] + 1)
    with pytest.raises(package.Error, match="input_shapes"):
        model(x)
    with pytest.raises(TypeError, match="pickle would lose"):
        copy.deepcopy(model)
