"""What a release stored opens whole. The fixtures' README says how each file was made."""

import math
import platform
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import taper as package
from helpers import ROOT, assert_close, run_model, taper, taper_json
from quantizing import Quantizer, Trainer
from training import assert_says

FLAGS = ("--threads", 1, "--target", "x86-64")

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they were made for x86-64")


@pytest.fixture
def files(tmp_path):
    """A copy, since resuming and tuning write."""
    return shutil.copytree(ROOT / "tests" / "fixtures" / "release-0.1.0", tmp_path / "files")


def assert_gives(files, model, name, *flags):
    output = run_model(model, np.load(files / "input.npy"), *FLAGS, *flags)[0]
    assert_close(output, np.load(files / "expected.npz")[name], 1e-6, name)


@pytest.mark.parametrize("name", ["trained", "int8"])
def test_a_written_model_runs(files, name):
    assert_gives(files, files / f"{name}.pt2", name)


def test_a_written_model_trains_on(files):
    flags = ("--data", files / "data.npz", "--lr", 0, "--freeze-norms", *FLAGS)
    taper_json("train", files / "trained.pt2", "-o", files / "again.pt2", *flags)
    assert_gives(files, files / "again.pt2", "trained")


def test_a_checkpoint_resumes(files):
    report = taper_json(
        *("train", files / "source.pt2", "--data", files / "data.npz", "--batch", 8, "--steps", 9),
        *("--checkpoint", files / "step4.checkpoint", "--resume", "-o", files / "resumed.pt2"),
        *FLAGS,
    )
    expected = np.load(files / "expected.npz")
    assert report["loss"] == pytest.approx(expected["resumed_loss"], 1e-6)
    state = torch.export.load(files / "resumed.pt2").state_dict
    assert len(state) == 9
    for name, value in state.items():
        assert_close(value, expected[f"resumed_state/{name}"], 1e-5, name)
    assert_gives(files, files / "resumed.pt2", "resumed")


def batch_at(files, number):
    data = np.load(files / "data.npz")
    return [torch.from_numpy(data[name]).split(8)[number % 3] for name in "xy"]


def resuming(files, command, checkpoint, steps, output):
    """The command that takes a trainer's batches."""
    return (
        *(command, files / "source.pt2", "--data", files / "data.npz", "-o", output, *FLAGS),
        *("--batch", 8, "--no-shuffle", "--lr", 0.01, "--steps", steps),
        *("--checkpoint", files / f"{checkpoint}.checkpoint", "--resume"),
    )


@pytest.mark.parametrize(
    ("checkpoint", "name", "each"), [("trainer4", "float", 1), ("accumulating4", "accumulating", 3)]
)
def test_a_trainers_checkpoint_resumes(files, checkpoint, name, each):
    trainer = Trainer(files / "source.pt2", optimizer="adamw", target="x86-64", accumulate=each > 1)
    trainer.resume(files / f"{checkpoint}.checkpoint")
    for number in range(4, 9):
        (trainer.accumulate if (number + 1) % each else trainer.step)(*batch_at(files, number))
    output = files / "resumed.safetensors"
    taper(*resuming(files, "train", checkpoint, 9 // each, output), "--accumulate", each)
    expected = np.load(files / "expected_trainers.npz")
    for state in (trainer.weights(), load_file(output)):
        assert len(state) == 9
        for key, value in state.items():
            assert_close(value, expected[f"{name}/{key}"], 1e-5, key)


def assert_quantized_as_released(files, model):
    output = run_model(model, np.load(files / "input.npy"), *FLAGS)[0]
    assert_close(output, np.load(files / "expected_trainers.npz")["quantized"], 1e-5)


def test_a_quantizing_trainers_checkpoint_resumes(files):
    options = {"observer": "moving-average", "freeze_norms_after": 6, "freeze_observers_after": 6}
    quantizer = Quantizer(files / "source.pt2", target="x86-64", **options)
    quantizer.calibrate(batch_at(files, 0)[0])
    trainer = Trainer(quantizer, optimizer="adamw", weight_decay=0, target="x86-64")
    trainer.resume(files / "quantizing4.checkpoint")
    for step in range(4, 9):
        trainer.step(*batch_at(files, step), 0.01 * (1 + math.cos(math.pi * step / 9)) / 2)
    assert_quantized_as_released(files, trainer.write("trainer_save", "resumed.pt2"))


@pytest.mark.parametrize("checkpoint", ["quantizing4", "quantizing9"])
def test_the_command_takes_it_for_a_run_of_the_same_length(files, checkpoint):
    output = files / "resumed.pt2"
    longer = taper(*resuming(files, "quantize", checkpoint, 12, output), status=1)
    assert_says(longer, "freeze_norms_after '6', and this run has '8'")
    assert taper_json(*resuming(files, "quantize", checkpoint, 9, output))["steps"] == 9
    assert_quantized_as_released(files, output)


def test_a_tuning_database_is_found(files):
    model, tuning = files / "source.pt2", ("--tuning", files / "tuning.db")
    for subject in ((files / "input.npy",), ("--data", files / "data.npz", "--batch", 8)):
        assert taper_json("tune", model, *subject, *tuning, *FLAGS)["was_tuned"]
    assert_gives(files, model, "tuned", "--mode", "eval", *tuning)


def test_a_compiled_folder_runs(files):
    assert_gives(files, files / "library", "trained")
    output = package.load(files / "library")(np.load(files / "input.npy"))
    assert_close(output, np.load(files / "expected.npz")["trained"], 1e-6)
