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
