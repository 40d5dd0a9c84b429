"""The loss of connectionist temporal classification, and its gradient."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import taper as package
from gpus import environment_for
from helpers import (
    assert_all_close,
    assert_close,
    export,
    rewritten,
    run_eager,
    run_model,
    save_inputs,
    taper,
)
from training import assert_says

# Repeats, padding that is no class, an empty target, one that cannot fit, and an empty input.
TARGETS = torch.tensor([[1, 1, 2, 4], [2, 4, -1, 99], [0, 0, 0, 0], [2, 2, 2, 1], [1, 0, 0, 0]])
STEPS, LENGTHS = [9, 6, 4, 5, 0], [4, 2, 0, 4, 0]
JOINED = torch.tensor([1, 1, 2, 4, 2, 4, 2, 2, 2, 1])
DYNAMIC = torch.export.Dim.DYNAMIC


def losses(x, targets, steps, lengths):
    scores = x.log_softmax(2)
    reduced = [
        F.ctc_loss(scores, targets, steps, lengths, reduction=reduction, zero_infinity=zero)
        for reduction, zero in itertools.product(("none", "mean", "sum"), (False, True))
    ]
    return [
        *reduced,
        F.ctc_loss(scores, JOINED, STEPS, LENGTHS, blank=3, reduction="none"),
        F.ctc_loss(scores[:, 0].double(), targets[0], (9,), (4,), reduction="none"),
        torch.ops.aten._ctc_loss(scores, TARGETS, STEPS, LENGTHS, 0, True)[0],
    ]


def operands(time=9):
    return torch.randn(time, 5, 5), TARGETS, torch.tensor(STEPS), torch.tensor(LENGTHS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shapes = ({0: DYNAMIC}, None, None, None)
    with package.exporting_ctc():
        return export(losses, operands(), tmp_path_factory.mktemp("ctc") / "m.pt2", False, shapes)


def test_losses_at_any_length(path):
    long = (*operands(700)[:2], torch.tensor([700, 350, 4, 6, 0]), torch.tensor([4, 2, 0, 4, 1]))
    for case in (operands(), long):
        assert_all_close(run_model(path, case), run_eager(losses, case), 1e-5)


@pytest.mark.parametrize(("place", "words"), [(2, "an input length"), (3, "a target length")])
def test_a_length_out_of_range_stops_the_run(path, tmp_path, place, words):
    case = list(operands())
    case[place] = case[place] + 1
    assert_says(taper("run", path, *save_inputs(case, tmp_path), status=1), words)


@pytest.mark.full(seconds=5)
def test_the_interpreter_and_a_written_file_agree(path, tmp_path):
    case = operands()
    taper("verify", path, *save_inputs(case, tmp_path))
    written = torch.export.load(rewritten(path)).module()
    assert_all_close(run_eager(written, case), run_eager(losses, case), 1e-6)


@pytest.mark.full(seconds=15)
def test_a_gpu_agrees(path, tmp_path):
    case, out = operands(), tmp_path / "out.npz"
    inputs = save_inputs(case, tmp_path)
    taper("run", path, *inputs, "-o", out, "--device", "opencl", env=environment_for("opencl"))
    assert_all_close(list(np.load(out).values()), run_eager(losses, case), 1e-5)


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gain = nn.Linear(3, 5), nn.Parameter(torch.full((5,), 1.2))

    def forward(self, x, targets, steps, lengths):
        # PyTorch's gradient is not the plain derivative, which shows after the log_softmax.
        scores = self.head(x).log_softmax(2).transpose(0, 1) * self.gain
        return F.ctc_loss(scores, targets, steps, lengths, zero_infinity=True)


def test_training_follows_eager(tmp_path):
    model = Transcriber()
    batches = [
        (torch.randn(5, time, 3), TARGETS, torch.tensor([time, 7, 4, 5, 0]), torch.tensor(LENGTHS))
        for time in (9, 40, 23)
    ]
    options = {"loss": "output", "optimizer": "sgd", "lr": 0.1}
    package.train(copy.deepcopy(model), batches, tmp_path / "w.safetensors", **options)
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for case in batches:
        optimizer.zero_grad()
        model(*case).backward()
        optimizer.step()
    for name, actual in load_file(tmp_path / "w.safetensors").items():
        expected = model.state_dict()[name]
        assert_close(actual, expected, what=name)
        assert not torch.equal(expected, before[name])
