"""Whole models and training on OpenCL and on the stand-ins for CUDA and HIP, against the CPU."""

import random
import re

import pytest
import torch
import torchvision
import transformers
from safetensors.torch import load_file
from torch import nn

from conformance.judge import FAULTS, is_ordinary, judge
from conformance.samples import Suite, operators
from gpus import environment_for
from helpers import (
    assert_all_close,
    assert_close,
    assert_matches_eager,
    export,
    randomize_norms,
    relative_error,
    run_eager,
    run_model,
    taper,
    taper_json,
)
from objectives import assert_same_job, save_job, train_job
from quantizing import Residual, calibrated
from respell import respell
from training import ANY_BATCH, Recurrent, perceptron, read_log, save_arrays, save_samples, train

DEVICES = ("opencl", "cuda", "hip")
OTHER_TARGETS = ("sm_80", "gfx90a", "gfx1100")
DYNAMIC = torch.export.Dim.DYNAMIC


def full_on(name):
    """PoCL compiles too slowly to take turns in a quick run."""
    return pytest.mark.full if name == "opencl" else pytest.mark.full(seconds=8)


def on_gpus(*quick):
    """Parametrizes `gpu`. Only those in `quick` run without --full."""
    cases = [
        pytest.param(name, marks=() if name in quick else full_on(name))
        for name in DEVICES + OTHER_TARGETS
    ]
    return pytest.mark.parametrize("gpu", cases, indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    """The flags that pick it."""
    for name, value in environment_for(request.param).items():
        monkeypatch.setenv(name, value)
    return "--device" if request.param in DEVICES else "--target", request.param


@on_gpus("opencl")
def test_operator_samples(gpu):
    names = [name for name in operators() if is_ordinary(name)]
    verdicts = [
        verdict
        for name in random.Random(gpu[1]).sample(names, 10)
        for verdict in judge(Suite(name, "float32"), 2, 0, gpu)
    ]
    assert not [verdict for verdict in verdicts if verdict.outcome in FAULTS]
    assert sum(verdict.outcome == "right" for verdict in verdicts) >= 10


@on_gpus("opencl")
def test_resnet18(gpu):
    model = randomize_norms(torchvision.models.resnet18(num_classes=10))
    assert_matches_eager(model, torch.randn(1, 3, 32, 32), *gpu)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True)

    def forward(self, words):
        return self.layer(self.words(words), src_key_padding_mask=words == 0)


@on_gpus("opencl", "cuda")
def test_a_transformer_of_any_length(gpu):
    first, *others = (torch.randint(50, (2, length)) for length in (9, 3, 70))
    model = randomize_norms(Transformer())
    assert_matches_eager(model, first, *gpu, dynamic_shapes=[{1: DYNAMIC}], other_inputs=others)


def recurrent():
    return Recurrent(nn.LSTM(16, 32, 2, batch_first=True), 32).eval()


@on_gpus("opencl")
def test_an_lstm(gpu):
    assert_matches_eager(recurrent(), torch.randn(3, 7, 16), *gpu)


@on_gpus("opencl", "hip")
def test_only_the_branch_that_is_taken_runs(gpu):
    def either(x, index):
        return torch.cond(x.sum() > 0, lambda: x[index] * 2, lambda: x[:2].cos())

    x = torch.rand(5, 3)
    wild = -x, torch.tensor([1, 99])
    assert_matches_eager(either, (x, torch.tensor([4, 0])), *gpu, other_inputs=[wild])


def compiled_source(monkeypatch, folder):
    """Has the stand-in compile afresh, and returns the file in which it will log the source."""
    monkeypatch.setenv("TAPER_CACHE", str(folder / "cache"))
    monkeypatch.setenv("STAND_IN_LOG", str(folder / "log"))
    return folder / "log"


def assert_matrix_instructions(log, gpu, dtype):
    if gpu[1] != "opencl":
        calls = re.findall(r"^ +matrix_\d+x\d+x\d+_(\w+)\(", log.read_text(), re.M)
        assert calls and set(calls) <= set(dtype.split()), calls


@on_gpus(*DEVICES)
def test_an_int8_model(gpu, tmp_path, monkeypatch):
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
    model = randomize_norms(nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 16))).eval()
    x = torch.randn(4, 16, 8, 8)
    path = calibrated(model, x, tmp_path).save().path
    expected = run_model(path, x)
    log = compiled_source(monkeypatch, tmp_path)
    assert_all_close(run_model(path, x, *gpu), expected)
    assert_matrix_instructions(log, gpu, "i8 u8")


@on_gpus("cuda", "hip")
@pytest.mark.parametrize(("autocast", "dtype"), [("fp16", "f16"), ("bf16", "bf16")])
def test_an_autocast_lstm(gpu, autocast, dtype, tmp_path, monkeypatch):
    model, x = recurrent(), torch.randn(16, 7, 16)
    path = respell(export(model, x, tmp_path / "plain.pt2"), tmp_path / "miopen.pt2", "miopen")
    [expected], [exact] = run_model(path, x, "--autocast", autocast), run_eager(model, x)
    log = compiled_source(monkeypatch, tmp_path)
    [actual] = run_model(path, x, "--autocast", autocast, *gpu)
    # Another order of summation rounds a few states the other way, which is little beside all.
    assert relative_error(actual, expected) < relative_error(exact, expected) / 4
    assert_matrix_instructions(log, gpu, dtype)


def rounded_to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TwoProducts(nn.Module):
    def forward(self, x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return x @ w, exact


@on_gpus("cuda")
def test_tf32_rounds_to_nearest_and_only_where_it_may(gpu, tmp_path):
    x, w = torch.randn(32, 64), torch.randn(64, 48)
    path = export(TwoProducts(), (x, w), tmp_path / "model.pt2")
    assert_all_close(run_model(path, (x, w), *gpu), [x @ w, x @ w], 1e-6)
    has_tf32 = gpu[1] in ("cuda", "sm_80")
    first = rounded_to_tf32(x) @ rounded_to_tf32(w) if has_tf32 else x @ w
    assert_all_close(run_model(path, (x, w), *gpu, "--autocast", "tf32"), [first, x @ w], 1e-6)
    said = taper("inspect", path, *gpu, "--autocast", "tf32", "--stage", "kernels").stderr
    assert ("has no TF32" in said) != has_tf32


@on_gpus("cuda")
def test_a_transformer_layer_takes_few_launches(gpu, tmp_path):
    """Q, K and V share one, and so do a norm's statistics and both widths of its result."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, return_dict=False)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    path = export(model, torch.randint(100, (1, 16)), tmp_path / "model.pt2")
    launches = taper_json("inspect", path, *gpu, "--autocast", "fp16", "--stage", "kernels")
    layers = [each["layer"] for each in launches["launches"] if not each["prepares"]]
    assert sum("layer.1." in layer for layer in layers) == 7


def assert_same_log(actual, expected, tolerance):
    assert len(actual) == len(expected) > 0
    for line, other in zip(actual, expected, strict=True):
        assert line == pytest.approx(other, rel=tolerance)


@on_gpus("cuda", "hip")
def test_qat_steps_on_a_miopen_file(gpu, tmp_path):
    x = torch.randn(8, 3, 6, 6)
    plain = export(Residual().train(), x[:4], tmp_path / "plain.pt2", dynamic_shapes=ANY_BATCH)
    path = respell(plain, tmp_path / "miopen.pt2", "miopen")
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=torch.randint(4, (8,)).numpy())
    flags = ["--data", data, "--val", data, "--steps", 3, "--batch", 4, "--optimizer", "sgd"]
    flags += ["--lr", 0.05, "--freeze-norms-after", 3, "--freeze-observers-after", 3]
    results = []
    for name, device in (("cpu", ()), ("gpu", gpu)):
        output, log = tmp_path / f"{name}.pt2", tmp_path / f"{name}.log"
        taper("quantize", path, "-o", output, "--log", log, "--no-check", *flags, *device)
        results.append((read_log(log), run_model(output, x)))
    (expected_log, expected), (actual_log, actual) = results
    assert_same_log(actual_log, expected_log, 1e-3)
    assert_all_close(actual, expected, 1e-2)  # an activation that lands on another code shows


@on_gpus("cuda", "opencl")
def test_training_accumulates_validates_and_resumes(gpu, tmp_path):
    """An epoch has a short batch, so three programs share the weights on the device."""
    path = export(perceptron(), torch.randn(4, 6), tmp_path / "model.pt2")
    data = save_samples(tmp_path / "data.npz")
    flags = ["--batch", 8, "--resize", "--accumulate", 2, "--val", data, "--clip", 1, "--lr", 0.05]

    def trained(name, *more):
        output = tmp_path / f"{name}.safetensors"
        train(path, data, output, "--log", tmp_path / f"{name}.log", *flags, *more)
        return load_file(output)

    expected, actual = trained("cpu", "--epochs", 2), trained("gpu", "--epochs", 2, *gpu)
    assert_same_log(read_log(tmp_path / "gpu.log"), read_log(tmp_path / "cpu.log"), 1e-4)
    checkpoint = "--checkpoint", tmp_path / "checkpoint"
    trained("resumed", "--epochs", 1, *checkpoint, *gpu)
    resumed = trained("resumed", "--epochs", 2, "--resume", *checkpoint, *gpu)
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, what=name)
        assert torch.equal(resumed[name], actual[name]), name


@on_gpus("opencl")
@pytest.mark.parametrize("kind", ["module", "teacher and class weights"])
def test_training_on_an_objective_and_keeping_the_best(gpu, kind, tmp_path):
    """The best weights are not the last, which the device holds."""
    (tmp_path / "other").mkdir()
    _, held_out, _ = save_job(tmp_path / "other", kind, 8)
    model, data, flags = save_job(tmp_path, kind, 16)
    flags += "--batch", 8, "--epochs", 6, "--optimizer", "sgd", "--lr", 0.2, "--momentum", 0.9
    flags += "--val", held_out, "--keep-best"
    expected = train_job(taper_json, model, data, *flags)
    actual = train_job(taper_json, model, data, *flags, *gpu)
    assert_same_job(actual, expected, 1e-4)
    assert actual[0]["best_step"] == expected[0]["best_step"] < 12


@on_gpus("hip")
def test_float16_training_skips_the_steps_that_overflow(gpu, tmp_path):
    model, x = recurrent().half().train(), torch.randn(16, 5, 16).half()
    path = export(model, x, tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=torch.randn(16, 3).numpy() * 30)
    flags = "--steps", 8, "--batch", 16, "--optimizer", "sgd", "--lr", 0.01
    for name, device in (("cpu", ()), ("gpu", gpu)):
        output = tmp_path / f"{name}.safetensors"
        result = train(path, data, output, "--log", tmp_path / f"{name}.log", *flags, *device)
        assert "is skipped" in result.stderr
    assert_same_log(read_log(tmp_path / "gpu.log"), read_log(tmp_path / "cpu.log"), 1e-3)
    actual, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("gpu", "cpu"))
    assert not torch.equal(expected["head.bias"], model.head.bias)
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, 1e-3, name)
