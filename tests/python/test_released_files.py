"""What a release stored opens whole. The fixtures' README says how each file was made."""

import platform
import shutil

import numpy as np
import pytest
import torch

import taper as package
from helpers import ROOT, assert_close, run_model, taper_json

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


def test_a_tuning_database_is_found(files):
    model, tuning = files / "source.pt2", ("--tuning", files / "tuning.db")
    for subject in ((files / "input.npy",), ("--data", files / "data.npz", "--batch", 8)):
        assert taper_json("tune", model, *subject, *tuning, *FLAGS)["was_tuned"]
    assert_gives(files, model, "tuned", "--mode", "eval", *tuning)


def test_a_compiled_folder_runs(files):
    assert_gives(files, files / "library", "trained")
    output = package.load(files / "library")(np.load(files / "input.npy"))
    assert_close(output, np.load(files / "expected.npz")["trained"], 1e-6)
