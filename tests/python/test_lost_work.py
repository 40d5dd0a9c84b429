"""A closed terminal, a forgotten flag, a full log or a damaged picture costs no training."""

import json
import os
import pty
import resource
import signal
import subprocess

import pytest
import safetensors
from PIL import Image

from helpers import TAPER
from training import (
    assert_says,
    export_convolutional,
    export_perceptron,
    read_log,
    save_pictures,
    save_samples,
    train,
)

STEPS = ("--steps", 3000)  # their log is more than a pipe holds


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return export_convolutional(tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_samples(tmp_path_factory.mktemp("data") / "data.npz", 24)


@pytest.fixture(scope="module")
def unbroken(model, data):
    train(model, data, data.with_name("unbroken.pt2"), *STEPS)
    return data.with_name("unbroken.pt2").read_bytes()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.pt2"


def command_line(model, data, out, *flags):
    return list(
        map(str, [TAPER, "train", model, "--data", data, "-o", out, "--threads", 2, *flags])
    )


def started(model, data, out, *flags, stderr=subprocess.DEVNULL, **options):
    """A run that has made some steps, and is held back by its log, which is a pipe."""
    command = command_line(model, data, out, *STEPS, *flags, "--log", "/dev/stdout")
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, **options)
    assert all(process.stdout.readline() for _ in range(20))
    return process


def status_after(process, number):
    process.send_signal(number)
    process.communicate()
    return process.returncode


def hang_ups(action):
    return lambda: signal.signal(signal.SIGHUP, action)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGXCPU, signal.SIGUSR1])
def test_a_signal_after_the_terminal_has_closed(number, model, data, out, unbroken):
    ours, theirs = pty.openpty()
    process = started(model, data, out, stderr=theirs, preexec_fn=hang_ups(signal.SIG_DFL))
    os.close(theirs)
    os.close(ours)
    assert status_after(process, number) == 1 and not out.exists()
    assert_says(train(model, data, out, *STEPS, "--resume"), "resuming after step")
    assert out.read_bytes() == unbroken


def test_under_nohup_training_goes_on(model, data, out, unbroken):
    process = started(model, data, out, preexec_fn=hang_ups(signal.SIG_IGN))
    assert status_after(process, signal.SIGHUP) == 0 and out.read_bytes() == unbroken


def test_an_unfinished_run_is_never_overwritten(model, data, out, unbroken, tmp_path):
    checkpoint, log = tmp_path / "out.pt2.checkpoint", tmp_path / "log"
    status_after(started(model, data, out), signal.SIGTERM)
    first = checkpoint.read_bytes()
    log.write_text("the earlier run's")
    for _ in range(2):
        result = train(model, data, out, *STEPS, "--log", log, status=1)
        assert_says(result, checkpoint, "--resume", "--restart")
    assert checkpoint.read_bytes() == first and log.read_text() == "the earlier run's"

    status_after(started(model, data, out, "--restart", "--seed", 1), signal.SIGTERM)
    second = checkpoint.read_bytes()
    for flags in [("--restart",), (), ()]:  # finished runs' checkpoints do not pile up
        train(model, data, out, "--checkpoint", checkpoint, *flags)
    aside = sorted(tmp_path.glob("*.old*"))
    assert len(aside) == 3 and [path.read_bytes() for path in aside[:2]] == [first, second]
    train(model, data, out, *STEPS, "--checkpoint", aside[0], "--resume")
    assert out.read_bytes() == unbroken


def test_a_run_whose_model_was_not_written_is_unfinished(model, data, out, tmp_path):
    flags = ("--checkpoint", tmp_path / "state")
    train(model, data, "/dev/full", *flags, status=1)
    assert_says(train(model, data, out, *flags, status=1), "--resume")


def test_training_outlives_its_log_and_its_terminal(model, data, out, unbroken):
    result = train(model, data, out, *STEPS, "--log", "/dev/full", "--quiet")
    assert result.stderr.count("No space left") == 1 and out.read_bytes() == unbroken
    out.unlink()
    process = started(model, data, out, stderr=subprocess.STDOUT)
    process.stdout.close()
    process.wait()
    assert out.read_bytes() == unbroken


def test_a_log_that_runs_out_of_room_has_only_whole_lines(model, data, out, unbroken, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = command_line(model, data, out, *STEPS, "--log", tmp_path / "log")
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert result.returncode == 0 and out.read_bytes() == unbroken
    assert_says(result, "File too large", "training goes on")
    assert 500 < len(read_log(tmp_path / "log")) < 3000


def test_pictures_that_are_cut_short_are_all_named_before_the_first_step(seer, out, tmp_path):
    folder, val = save_pictures(tmp_path / "train"), save_pictures(tmp_path / "val")
    cut = [folder / "red" / name for name in ("4.png", "5.jpg", "6.webp", "7.bmp", "8.gif")]
    for path in cut[2:]:
        Image.open(cut[0]).save(path)
    for path in [*cut, val / "red/1.jpg"]:
        path.write_bytes(path.read_bytes()[:-30])
    (folder / "red/9.jpg").write_text("<html>Not found</html>")
    for sound in ("blue/0.png", "blue/1.jpg"):
        (folder / sound).write_bytes((folder / sound).read_bytes() + b"a phone's own data")
    flags = ("--batch", 4, "--no-shuffle", "--val", val, "--log", tmp_path / "log")
    assert_says(train(seer, folder, out, *flags, status=1), "6 damaged pictures", *cut, "9.jpg")
    assert_says(train(seer, folder, out, *flags, "--steps", 1, status=1), val / "red/1.jpg")
    assert not (tmp_path / "log").exists()
    train(seer, folder, out, *flags[:3], "--steps", 1)  # which reads none of them


def damage_within(path):
    whole = path.read_bytes()
    path.write_bytes(whole[:60] + whole[-12:])


@pytest.mark.parametrize("batch", [4, 3, 17])
def test_a_damaged_picture_may_be_deleted(batch, seer, out, tmp_path):
    """The last picture goes, so the run must be one that never had it."""
    folder = save_pictures(tmp_path / "pictures")
    damaged = (folder / "red/4.png").rename(folder / "red/9.png")
    damage_within(damaged)
    flags = ("--batch", batch, "--epochs", 3, "--no-shuffle", "--freeze-norms")
    assert_says(train(seer, folder, out, *flags, status=1), damaged, "--resume")
    damaged.unlink()
    assert_says(train(seer, folder, out, *flags, "--resume"), "1 of the checkpoint's pictures")
    train(seer, folder, tmp_path / "clean.pt2", *flags)
    assert out.read_bytes() == (tmp_path / "clean.pt2").read_bytes()


def test_deleting_pictures_excuses_no_other_change(seer, out, tmp_path):
    folder, state = save_pictures(tmp_path / "pictures", count=7), tmp_path / "state"
    damage_within(folder / "red/4.png")
    flags = ("--batch", 4, "--epochs", 2, "--no-shuffle", "--schedule", "cosine")
    flags += ("--checkpoint", state, "--json")
    train(seer, folder, out, *flags, status=1)
    (folder / "red/4.png").unlink()
    flags += ("--resume",)
    assert_says(train(seer, folder, out, *flags, "--epochs", 3, status=1), "steps '12'")
    for source, target in [("blue/0.png", "green/00.png"), ("blue/0.png", "blue/00.png")]:
        (folder / source).rename(folder / target)
        assert_says(train(seer, folder, out, *flags, status=1), "other data")
        (folder / target).rename(folder / source)
    (folder / "blue/0.png").unlink()
    assert json.loads(train(seer, folder, out, *flags).stdout)["steps"] == 10
    with safetensors.safe_open(state, "numpy") as checkpoint:
        assert checkpoint.metadata()["batches_done"] == "10"
    for path in sorted(folder.glob("green/*"))[:3]:
        path.unlink()
    assert_says(train(seer, folder, out, *flags, status=1), "other data")
