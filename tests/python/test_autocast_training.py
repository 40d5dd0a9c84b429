"""Training in mixed precision: gradients, loss scaling, master weights and checkpoints."""

import copy
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from helpers import assert_all_close, export, relative_error, run_model, taper
from respell import respell
from training import (
    Recurrent,
    assert_says,
    export_perceptron,
    read_log,
    samples,
    save_arrays,
    save_samples,
    train,
)

SGD = ("--optimizer", "sgd", "--no-shuffle")


def trained(model, data, *flags):
    """The state dict after training, and the command's report."""
    out = data.with_name("out.safetensors")
    report = json.loads(train(model, data, out, "--json", *flags).stdout)
    return safetensors.torch.load(out.read_bytes()), report


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in actual if not actual[key].equal(expected[key])] == []


def long_memory():
    lstm = nn.LSTM(8, 16, batch_first=True, proj_size=12)
    lstm.bias_hh_l0.data[16:32] += 6
    lstm.weight_hh_l0.data *= 0.1
    return Recurrent(lstm, 12)


def pooled():
    """Nothing here has a kink that rounding could cross but the pool, whose gradient compares."""
    first = [nn.Conv1d(200, 6, 3, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.MaxPool1d(3)]
    return nn.Sequential(*first, nn.Conv1d(6, 3, 2), nn.Flatten())


MODELS = {
    "lstm": long_memory,
    "gru": lambda: Recurrent(nn.GRU(8, 16, batch_first=True, bidirectional=True), 32),
    "pooled": pooled,
}


def gradient_errors(module, state, x, y):
    """Of one step at a learning rate of 1, against float64."""
    exact = copy.deepcopy(module).double()
    functional.cross_entropy(exact(x.double()), y).backward()
    return [
        relative_error((value - state[key]).detach(), value.grad)
        for key, value in exact.named_parameters()
    ]


@pytest.mark.parametrize("kind", MODELS)
def test_gradients(kind, tmp_path):
    module, x, y = MODELS[kind](), torch.randn(4, 200, 8), torch.randint(3, (4,))
    model, data = (
        export(module, x, tmp_path / "model.pt2"),
        save_arrays(tmp_path / "data.npz", x=x, y=y),
    )
    for name, gate in (("bf16", 1.6e-2), ("fp16", 2e-3)):
        flags = (*SGD, "--lr", 1, "--autocast", name)
        state, report = trained(model, data, *flags)
        assert report["skipped_batches"] == 0
        assert {value.dtype for value in state.values()} <= {torch.float32, torch.int64}
        assert gate / 50 < max(gradient_errors(module, state, x, y)) <= gate
        for vendor in ("_cudnn_rnn", "miopen_rnn") if kind == "gru" else ():
            respelled = respell(model, tmp_path / "vendor.pt2", vendor)
            assert_same_state(trained(respelled, data, *flags)[0], state)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 2))
    return export(module, torch.randn(8, 6), tmp_path_factory.mktemp("regressor") / "model.pt2")


@pytest.mark.parametrize(
    ("column", "value", "scale", "extra"),
    [
        ("y", 1e6, 2**15, ()),
        ("x", 1e6, 2**16, ()),
        ("y", 1e6, 2**15, ("--clip", 0.1)),
    ],
    ids=["gradient", "forward", "clipped"],
)
def test_an_overflow_is_skipped_without_harm(regressor, tmp_path, column, value, scale, extra):
    """The run ends where one ends that never met the batch: weights, moments and statistics."""
    clean = {"x": samples(24)[0], "y": np.zeros((24, 2), np.float32)}
    spoiled = {key: np.insert(array, 8, array[:8], axis=0) for key, array in clean.items()}
    spoiled[column][11, 0] = value
    flags = ("--batch", 8, "--no-shuffle", "--autocast", "fp16", *extra)
    expected, report = trained(regressor, save_arrays(tmp_path / "clean.npz", **clean), *flags)
    assert (report["skipped_batches"], report["loss_scale"]) == (0, 2**16)
    data = save_arrays(tmp_path / "spoiled.npz", **spoiled)
    actual, report = trained(regressor, data, *flags)
    assert (report["skipped_batches"], report["loss_scale"]) == (1, scale)
    assert np.isfinite(report["loss"])
    assert_all_close(list(actual.values()), [expected[key] for key in actual], 1e-6)
    result = train(regressor, data, tmp_path / "out.pt2", *flags)
    assert_says(result, "is skipped")
    assert "1 of 4 batches skipped" in result.stdout


def test_an_overflow_stays_out_of_accumulated_sums(model, tmp_path):
    x, y = samples(8)
    flags = ("--batch", 4, "--accumulate", 2, *SGD, "--autocast", "fp16")
    x[4:] = np.float32([1e6, -1e6] * 3)
    expected, _ = trained(model, save_arrays(tmp_path / "one.npz", x=x[:4], y=y[:4]), *flags)
    for order in (slice(None), slice(None, None, -1)):
        actual, report = trained(
            model, save_arrays(tmp_path / "both.npz", x=x[order], y=y[order]), *flags
        )
        assert report["skipped_batches"] == 1
        assert_all_close(list(actual.values()), [expected[key] for key in actual], 1e-6)


@pytest.mark.parametrize("flags", [(), ("--weights-only",), ("--steps", 6, "--batch", 8)])
def test_quantized_layers_stay_as_they_are(model, tmp_path, flags):
    data, out, x = save_samples(tmp_path / "data.npz"), tmp_path / "out.pt2", samples(4)[0]
    taper("quantize", model, "--data", data, "-o", out, *flags, "--autocast", "fp16")
    assert_all_close(run_model(out, x, "--autocast", "bf16"), run_model(out, x), 0)
    assert_all_close(run_model(out, x), run_model(model, x), 0.05)
    assert_says(taper("inspect", out, "--autocast", "bf16"), "2 layers", "it is quantized")


def test_endless_overflow_fails(model, tmp_path):
    x, y = samples()
    data = save_arrays(tmp_path / "data.npz", x=x * np.float32(1e7), y=y)
    result = train(model, data, tmp_path / "out.pt2", "--steps", 40, "--autocast", "fp16", status=1)
    assert_says(result, "step 33", "in a row", "bf16")


def test_scaling_saves_gradients_too_small_for_float16(tmp_path):
    module = nn.Linear(4, 4, bias=False)
    module.weight.data.zero_()
    x, y = torch.eye(4), torch.full((4, 4), 8e-8)
    data = save_arrays(tmp_path / "data.npz", x=x, y=y)
    model = export(module, x, tmp_path / "model.pt2")
    state, _ = trained(model, data, *SGD, "--lr", 1, "--autocast", "fp16")
    assert relative_error(state["weight"], y / 8) < 1e-3


def test_the_scale_doubles_and_survives_a_checkpoint(regressor, tmp_path):
    x, y = samples(8)[0], np.full((8, 2), 40, np.float32)
    data, log = save_arrays(tmp_path / "data.npz", x=x, y=y), tmp_path / "log"
    flags = ("--batch", 8, "--lr", 1e-5, "--log", log, "--checkpoint", tmp_path / "checkpoint")
    flags += ("--autocast", "fp16")
    expected, _ = trained(regressor, data, *flags, "--steps", 2010)
    lines = read_log(log)
    scales = [line["loss_scale"] for line in lines if "lr" in line]
    assert scales[:4] == [2**15, 2**14, 2**13, 2**13]
    assert scales[2001:2004] == [2**13, 2**14, 2**13]
    trained(regressor, data, *flags, "--steps", 1000)
    assert_same_state(trained(regressor, data, *flags, "--steps", 2010, "--resume")[0], expected)
    assert read_log(log) == lines
    other = train(regressor, data, tmp_path / "out.pt2", *flags[:-1], "bf16", "--resume", status=1)
    assert_says(other, "autocast 'fp16'", "'bf16'")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_16_bit_parameters_train_as_float32_masters(dtype, tmp_path):
    """Each update is far below a unit in the last place of most weights."""
    module = Recurrent(nn.LSTM(6, 8, batch_first=True), 8).to(dtype)
    x, y = torch.randn(4, 5, 6).to(dtype), torch.randint(3, (4,))
    data, out = tmp_path / "data.safetensors", tmp_path / "out.pt2"
    safetensors.torch.save_file({"x": x, "y": y}, data)
    rate = torch.finfo(dtype).eps / 8
    flags = (*SGD, "--lr", rate, "--steps", 800, "--val", data)
    train(export(module, x, tmp_path / "model.pt2"), data, out, *flags)
    state, exact = torch.export.load(out).state_dict, copy.deepcopy(module).float()
    optimizer = torch.optim.SGD(exact.parameters(), rate)
    for _ in range(800):
        optimizer.zero_grad()
        functional.cross_entropy(exact(x.float()), y).backward()
        optimizer.step()
    for key, value in exact.state_dict().items():
        moved = relative_error(module.state_dict()[key].float(), value)
        assert state[key].dtype == dtype
        assert (
            relative_error(state[key].detach().float(), value) <= torch.finfo(dtype).eps / 2 < moved
        )
