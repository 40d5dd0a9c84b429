"""The search for a plan at its edges. PyTorch runs the written files."""

import zlib

import pytest
import safetensors.numpy
import torch
from torch import nn

from helpers import taper, taper_json
from quantizing import Converted, decibels
from test_quantize_check import prepare
from training import assert_says


@pytest.mark.parametrize("preset", ["x86", "xnnpack"])
def test_a_bound_that_one_rounded_layer_keeps_is_not_refused(tmp_path, preset):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 12)), torch.randn(64, 12)
    module[0].weight.data[:, 0] *= 8
    job = prepare(tmp_path, module, x)
    command = *job.command, "--preset", preset
    alone = *command, "--no-check", *(["--weights-only"] if preset == "x86" else [])
    best = max(taper_json(*alone, "--skip", name)["output_snr_db"] for name in "02")
    taper(*command, "--min-snr", best - 0.05)
    assert decibels(Converted(job.out).module(x), module(x)) > best - 0.05
    assert_says(taper(*command, "--min-snr", best + 1, status=1), "all in float")


def test_a_plan_that_does_not_fit_is_blamed_on_the_checkpoint(tmp_path):
    job = prepare(tmp_path, nn.Linear(4, 3), torch.randn(8, 4))
    stored = tmp_path / "stored"
    command = *job.command, "--steps", 1, "--no-check", "--checkpoint", stored
    taper(*command)
    with safetensors.safe_open(stored, "numpy") as file:
        metadata = file.metadata()
    tensors, plan = safetensors.numpy.load_file(stored), metadata["plan"]
    for wrong in (plan + ".", plan[:-1], "?" + plan[1:], "f "):
        new, old = (zlib.crc32(f"plan\0{text}".encode()) for text in (wrong, plan))
        checksum = str((int(metadata["checksum"]) + new - old) % 2**32)
        safetensors.numpy.save_file(
            tensors, stored, metadata | {"plan": wrong, "checksum": checksum}
        )
        assert_says(taper(*command, "--resume", status=1), "the checkpoint's plan")
