"""Libraries cross-compiled for AArch64, under QEMU. `make test-aarch64` runs taper itself there."""

import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from helpers import (
    assert_all_close,
    export,
    randomize_norms,
    relative_error,
    run_eager,
    run_model,
    taper,
)
from installing import run
from libraries import CROSS_GCC, Folder, emulated
from quantizing import Converted

pytestmark = pytest.mark.skipif(platform.machine() == "aarch64", reason="all tests run on it here")

WITH_I8MM, WITH_DOTS, WITHOUT_DOTS = "max", "neoverse-n1", "cortex-a53"
CLANG = {"TAPER_CC": "clang --target=aarch64-linux-gnu"}


def cross_compiled(model, tmp_path, env=None):
    return Folder(model, tmp_path / "arm", "--target", "aarch64", env=env).link(compiler=CROSS_GCC)


def mobilenet(whole):
    """With statistics that fit its activations, which would otherwise fade to nothing."""
    blocks = None if whole else [[1, 16, 1, 1], [3, 16, 1, 1]]
    module = torchvision.models.MobileNetV2(10, inverted_residual_setting=blocks)
    side = 224 if whole else 18
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        randomize_norms(module)(torch.randn(2, 3, side, side))
    return module.eval(), torch.randn(1, 3, side, side)


@pytest.mark.full(seconds=15)
def test_float_mobilenet_v2(tmp_path):
    module, x = mobilenet(whole=True)
    folder = cross_compiled(export(module, x, tmp_path / "model.pt2"), tmp_path)
    assert_all_close(folder.drive(x, through=emulated(WITHOUT_DOTS))[1], run_eager(module, x))


@pytest.mark.parametrize(
    ("whole", "env"),
    [
        pytest.param(False, None, id="two-blocks"),
        pytest.param(False, CLANG, id="two-blocks-clang", marks=pytest.mark.full(seconds=15)),
        pytest.param(True, None, id="whole", marks=pytest.mark.full(seconds=15)),
    ],
)
def test_int8_mobilenet_v2(tmp_path, whole, env):
    module, x = mobilenet(whole)
    model, quantized = export(module, x, tmp_path / "model.pt2"), tmp_path / "int8.pt2"
    np.savez(tmp_path / "data.npz", x=torch.cat([x, -x]))
    taper("quantize", model, "--data", tmp_path / "data.npz", "-o", quantized, "--no-check")
    folder = cross_compiled(quantized, tmp_path, env)
    assert folder.report["targets"] == ["aarch64-dotprod", "aarch64"]
    listing = run("aarch64-linux-gnu-objdump", "-d", folder.path / "libmodel.so")
    assert "\tsdot\t" in listing
    assert "\tsadalp\t" in listing

    dots, fast = folder.drive(x, through=emulated(WITH_DOTS))
    plain, slow = folder.drive(x, through=emulated(WITHOUT_DOTS))
    assert (dots, plain) == ("aarch64-dotprod", "aarch64")
    np.testing.assert_array_equal(fast, slow)
    # The sums are exact, and the rest rounds alike wherever multiply-adds are fused.
    np.testing.assert_array_equal(fast, run_model(quantized, x))
    assert 0 < relative_error(fast, run_eager(module, x)) < 1
    said = folder.drive(x, "target", dots, through=emulated(WITHOUT_DOTS), status=1)
    assert "needs NEON with dot products" in said


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        pytest.param(None, (), id="gcc"),
        pytest.param(CLANG, (), id="clang", marks=pytest.mark.full(seconds=6)),
        pytest.param(None, ("--group-size", 8), id="short", marks=pytest.mark.full(seconds=6)),
        pytest.param(None, ("--weights-only",), id="floats", marks=pytest.mark.full(seconds=6)),
    ],
)
def test_packed_groups(tmp_path, env, flags):
    module, x = nn.Linear(96, 20).eval(), torch.randn(7, 96)
    model, quantized = export(module, x, tmp_path / "model.pt2"), tmp_path / "int4.pt2"
    np.savez(tmp_path / "data.npz", x=x)
    options = "--data", tmp_path / "data.npz", "--weight-bits", 4, "--no-check", *flags
    taper("quantize", model, "-o", quantized, *options)
    folder, expected = cross_compiled(quantized, tmp_path, env), Converted(quantized).module(x)
    for processor in (WITH_DOTS, WITHOUT_DOTS):
        assert_all_close(folder.drive(x, through=emulated(processor))[1], [expected])


class Products(nn.Module):
    """With odd rows, a last panel that is not whole, and depths that 8 does and does not divide."""

    def __init__(self):
        super().__init__()
        self.window, self.odd = nn.Conv1d(16, 12, 3, padding=1), nn.Conv1d(12, 24, 1)
        self.linear = nn.Linear(24, 22)

    def forward(self, x):
        return self.linear(self.odd(self.window(x)).mT)


@pytest.mark.parametrize(
    "env", [None, pytest.param(CLANG, marks=pytest.mark.full(seconds=6))], ids=["gcc", "clang"]
)
def test_i8mm_gives_the_same_integers(tmp_path, env):
    x = torch.randn(1, 16, 13)
    model, quantized = export(Products().eval(), x, tmp_path / "model.pt2"), tmp_path / "int8.pt2"
    np.savez(tmp_path / "data.npz", x=x)
    options = "--data", tmp_path / "data.npz", "--no-check", "--method", "plain"
    taper("quantize", model, "-o", quantized, *options)
    targets = "--target", "aarch64-i8mm", "--target", "aarch64-dotprod"
    folder = Folder(quantized, tmp_path / "arm", *targets, env=env).link(compiler=CROSS_GCC)
    assert "\tsmmla\t" in run("aarch64-linux-gnu-objdump", "-d", folder.path / "libmodel.so")
    for processor, target in ((WITH_I8MM, "aarch64-i8mm"), (WITH_DOTS, "aarch64-dotprod")):
        chosen, outputs = folder.drive(x, through=emulated(processor))
        assert chosen == target
        np.testing.assert_array_equal(outputs, run_model(quantized, x))


@pytest.mark.full(seconds=8)
@pytest.mark.parametrize("env", [None, CLANG], ids=["gcc", "clang"])
def test_bfdot(tmp_path, env):
    """On small whole numbers, whose sums no rounding can change."""
    module, x = nn.Linear(34, 22).eval(), torch.randint(-2, 3, (13, 34)).float()
    for parameter in module.parameters():
        parameter.data = torch.randint(-3, 4, parameter.shape).float()
    flags = "--target", "aarch64-i8mm", "--autocast", "bf16"
    model = export(module, x, tmp_path / "model.pt2")
    folder = Folder(model, tmp_path / "arm", *flags, env=env).link(compiler=CROSS_GCC)
    assert "\tbfdot\t" in run("aarch64-linux-gnu-objdump", "-d", folder.path / "libmodel.so")
    outputs = folder.drive(x, through=emulated(WITH_I8MM))[1]
    np.testing.assert_array_equal(outputs, run_eager(module, x))


class Mixture(nn.Module):
    """An LSTM, and operators that reach each of the prelude's lines for AArch64."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 20, batch_first=True)
        self.depthwise = nn.Conv1d(7, 7, 3, groups=7)

    def forward(self, x, codes):
        y = self.lstm(x)[0]
        return (
            y,
            F.gelu(self.depthwise(y)).softmax(-1),
            (x * 9).round() + x.abs().sqrt() + x.half().float() + x.bfloat16().float(),
            (x * 1000).short().maximum(codes.short()) + codes.to(torch.int8),
            codes.int().clamp(30, 200).to(torch.uint8),
            (x > 0) & (codes > 99),
        )


@pytest.mark.parametrize("env", [None, CLANG], ids=["gcc", "clang"])
def test_an_lstm_and_operators(tmp_path, env):
    module = Mixture().eval()
    inputs = torch.randn(2, 7, 6), torch.randint(256, (2, 7, 6), dtype=torch.uint8)
    folder = cross_compiled(export(module, inputs, tmp_path / "model.pt2"), tmp_path, env)
    assert folder.report["targets"] == ["aarch64"]
    _, outputs = folder.drive(inputs, callers=2, through=emulated(WITHOUT_DOTS))
    assert_all_close(outputs, run_eager(module, inputs))
    assert "which this processor cannot run" in taper("bench", folder.path, status=1).stderr
