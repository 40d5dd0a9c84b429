"""Five steps of the command beside five of eager PyTorch, on any objective."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from helpers import assert_close, to_numpy
from training import read_log, train

AUTO = torch.export.Dim.AUTO
STEPS, BATCH = 5, 4
SAMPLES = STEPS * BATCH


def save(module, inputs, path, axes=(0,)):
    """Exports it with those axes of each input dynamic. `inputs` may be a dictionary."""
    named = isinstance(inputs, dict)
    inputs = {k: v.detach().clone() for k, v in inputs.items()} if named else inputs
    tensors = tuple(inputs.values()) if named else tuple(x.detach().clone() for x in inputs)
    shapes = torch.export.ShapesCollection()
    for tensor in tensors:
        shapes[tensor] = {axis: AUTO for axis in axes if axis < tensor.ndim}
    arguments = ((), inputs) if named else (tensors, {})
    torch.export.save(torch.export.export(module, *arguments, dynamic_shapes=shapes), path)
    return path


def save_data(path, arrays):
    np.savez(path, **{name: to_numpy(array) for name, array in arrays.items()})
    return path


def batches_of(arrays, batch=BATCH):
    count = len(next(iter(arrays.values())))
    return [
        {name: array[first : first + batch] for name, array in arrays.items()}
        for first in range(0, count, batch)
    ]


def train_eagerly(loss_of, batches, optimizer):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def step_losses(log):
    return [line["loss"] for line in read_log(log) if "loss" in line]


def assert_state(path, module, before=None):
    """With `before`, it is the changes that are compared, which are small beside the weights."""
    state = safetensors.torch.load_file(path)
    for name, expected in module.state_dict().items():
        if name not in state:  # one of two that are tied
            continue
        start = before[name] if before and expected.is_floating_point() else 0
        assert_close(state[name] - start, expected - start, 1e-3 if before else 1e-4, name)


def assert_trains_as_eager(folder, model, path, arrays, loss_of, *flags, extra=None, batch=BATCH):
    """`loss_of` takes a batch. `extra` is a module whose parameters train too."""
    data, log = save_data(folder / "data.npz", arrays), folder / "log.jsonl"
    sgd = "--optimizer", "sgd", "--lr", 0.1, "--momentum", 0.9
    output = folder / "out.safetensors"
    result = train(path, data, output, "--batch", batch, "--no-shuffle", "--log", log, *sgd, *flags)
    before = copy.deepcopy(model.state_dict())
    parameters = [*model.parameters(), *(extra.parameters() if extra else ())]
    optimizer = torch.optim.SGD(parameters, 0.1, 0.9)
    expected = train_eagerly(loss_of, batches_of(arrays, batch), optimizer)
    assert len(expected) >= STEPS
    assert step_losses(log) == pytest.approx(expected, rel=1e-4)
    assert_state(output, model, before)
    return result


def linear(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class LearntSpread(nn.Module):
    """A Gaussian's negative log-likelihood: a mean over the rows, with a parameter."""

    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.tensor([0.5, 0, -0.5]))

    def forward(self, scores, y):
        return ((scores - y) ** 2 / self.log_variance.exp() + self.log_variance).mean()


def save_job(folder, kind, count):
    """A model, its data, and the flags of one kind of objective."""
    x, labels = torch.randn(count, 6), torch.randint(3, (count,))
    labels[1] = -100
    model, flags = save(linear(), [x[:BATCH]], folder / "model.pt2"), ()
    if "module" in kind:
        labels = torch.randn(count, 3)
        loss = save(LearntSpread(), [labels[:BATCH], labels[:BATCH]], folder / "loss.pt2")
        flags += "--loss", loss, "--save-loss", folder / "loss.safetensors"
    if "teacher" in kind:
        teacher = linear()
        teacher[2].weight.data *= 6
        flags += "--teacher", save(teacher, [x[:BATCH]], folder / "teacher.pt2")
    if "class weights" in kind:
        flags += "--class-weights", "0.2,1,3.5"
    arrays = {"x": x} if "no labels" in kind else {"x": x, "y": labels}
    return model, save_data(folder / "data.npz", arrays), flags


def train_job(run, model, data, *flags):
    """`run` takes the command's arguments, and gives its report. Returns that, the weights of the
    model and of a loss, and the log."""
    out, log = data.with_name("out.safetensors"), data.with_name("log.jsonl")
    report = run("train", model, "--data", data, "-o", out, "--log", log, *flags)
    weights = {}
    for path in list(data.parent.glob("*.safetensors")):
        weights |= safetensors.torch.load(path.read_bytes())
        path.unlink()
    return report, weights, read_log(log)


def assert_same_job(actual, expected, tolerance):
    (_, weights, log), (_, expected_weights, expected_log) = actual, expected
    assert len(log) == len(expected_log) > 0
    for line, other in zip(log, expected_log, strict=True):
        numbers = {key: value for key, value in other.items() if value is not None}
        assert line == other | {k: pytest.approx(v, rel=tolerance) for k, v in numbers.items()}, (
            other
        )
    assert weights.keys() == expected_weights.keys()
    for name, tensor in expected_weights.items():
        assert_close(weights[name], tensor, tolerance, name)
