"""Who prints and writes under mpirun, what is refused, and how a job ends when a rank does."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file

from helpers import TAPER, export, taper, taper_json
from ranks import each, finish, messages, module_is_installed, mpirun, start
from training import (
    ANY_BATCH,
    assert_says,
    export_perceptron,
    perceptron,
    samples,
    save_arrays,
    save_pictures,
    save_samples,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(tmp_path):
    return save_samples(tmp_path / "data.npz", 24)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


def training(model, data, out, *flags):
    return ["train", model, "--data", data, "-o", out, "--batch", 6, *flags]


def test_rank_0_alone_prints_and_writes(model, data, tmp_path):
    commands = []
    for name in "ab":
        folder = tmp_path / name
        folder.mkdir()
        files = ("--log", folder / "log", "--checkpoint", folder / "state")
        commands.append(training(model, data, folder / "out.pt2", *files))
    result = each(*commands)
    assert sorted(os.listdir(tmp_path / "a")) == ["log", "out.pt2", "state"]
    assert os.listdir(tmp_path / "b") == []
    assert (result.stdout.count("wrote"), result.stderr.count("epoch 1/1")) == (1, 1)
    cores = taper_json(*training(model, data, tmp_path / "alone.pt2"))["threads"]
    assert_says(result, f"rank 0 has {max(cores // 2, 1)} thread")


def test_ranks_compile_a_kernel_once(model, data, out, tmp_path):
    """Three ranks with equal shards start the compiler as often as one process does."""
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\necho "$@" >> "$CALLS"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    calls = []
    for count in (1, 3):
        log = tmp_path / f"calls{count}"
        env = {"TAPER_CC": compiler, "CALLS": log, "TAPER_CACHE": tmp_path / f"cache{count}"}
        mpirun(count, *training(model, data, out, "--batch", 2 * count, "--threads", 1), env=env)
        calls.append(log.read_text().count("unit0.c"))
    assert calls == [1, 1]


def test_ranks_that_differ_are_refused(model, data, out, tmp_path):
    changed = perceptron()
    changed[0].bias.data[0] += 1
    other_model = export(changed, torch.randn(4, 6), tmp_path / "other.pt2")
    other_data = save_samples(tmp_path / "other.npz", 24, seed=1)
    for second, words in (
        (training(other_model, data, out, "--lr", 1), "differ in their models"),
        (training(model, other_data, out, "--lr", 1), "differ in their data"),
        (training(model, data, out, "--lr", 2), "has '--lr 1' where rank 1 has '--lr 2'"),
    ):
        (message,) = messages(each(training(model, data, out, "--lr", 1), second, status=1))
        assert words in message
    assert not out.exists()


def test_ranks_that_hold_other_bits_are_refused(model, data, out, tmp_path):
    commands = []
    for steps in (1, 2):
        command = training(model, data, out, "--checkpoint", tmp_path / f"state{steps}")
        taper(*command, "--steps", steps, "--threads", 1)
        commands.append([*command, "--steps", 4, "--resume"])
    (message,) = messages(each(*commands, status=1))
    assert "the ranks differ in their checkpoints" in message


@pytest.mark.full(seconds=15)
def test_a_short_batch_that_one_rank_cannot_train_is_left_out_by_all(out, tmp_path):
    """Its three samples would go as two and one, and a batch norm needs two."""
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 3))
    model = export(layers, torch.randn(4, 6), tmp_path / "model.pt2")
    data = save_samples(tmp_path / "data.npz", 11)
    command = training(model, data, out, "--batch", 4, "--checkpoint", tmp_path / "state")
    assert_says(mpirun(2, *command), "leaves out its last batch, of 3 samples", "2 steps")
    assert_says(taper(*command, "--epochs", 2, "--resume", status=1), "the same number of ranks")


def test_wrong_usage_is_told_once(model, data, out):
    right, wrong = training(model, data, out), training(model, data, out, "--epoks", 1)
    for commands in ((wrong, wrong), (wrong, right), (right, wrong)):
        result = each(*commands, status=2)
        (message,) = messages(result)
        assert "did you mean '--epochs'" in message and result.stderr.count("Try 'taper") == 1
        assert message.startswith("taper: rank 1 on ") == (commands[0] is right)
    (message,) = messages(mpirun(2, "trian", status=2))
    assert "'trian'" in message


@pytest.mark.skipif(module_is_installed(), reason="any copy of the command finds that module")
@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_without_mpi_support_copies_are_refused(variable, model, data, out, tmp_path):
    bare = shutil.copy(TAPER, tmp_path)
    for count, switch, status in ((2, "", 1), (2, "off", 0), (1, "", 0)):
        command = ["env", f"{variable}={count}", f"TAPER_MPI={switch}", bare]
        result = subprocess.run(
            [*command, *map(str, training(model, data, out))], capture_output=True, text=True
        )
        assert (result.returncode, out.exists()) == (status, not status), result.stderr
        assert ("has no MPI support" in result.stderr) == bool(status)
        out.unlink(missing_ok=True)


def test_a_module_that_cannot_be_loaded_is_refused(model, data, out):
    result = mpirun(2, *training(model, data, out), env={"TAPER_MPI": data}, status=1)
    assert_says(result, "its MPI support cannot be loaded", data)
    assert not out.exists()


def test_other_commands_may_not_write_over_each_other(model, tmp_path):
    env = {"SLURM_STEP_NUM_TASKS": 4}
    result = taper("compile", model, "-o", tmp_path / "library", env=env, status=1)
    assert_says(result, "one of 4 copies", "TAPER_MPI=off")
    taper("inspect", model, env=env)


def test_a_nan_in_another_rank_s_shard_is_named(model, out, tmp_path):
    x, y = samples(24)
    x[17, 2] = float("nan")
    data = save_arrays(tmp_path / "nan.npz", x=x, y=y)
    flags = ("--no-shuffle", "--checkpoint-every", 1)
    result = mpirun(2, *training(model, data, out, *flags), status=1)
    assert len(messages(result)) == 1
    assert_says(result, "the loss is NaN", "sample 17 of 'x'", "holds step 2")


def test_a_rank_that_fails_ends_the_job_after_a_checkpoint(out, tmp_path):
    layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))
    seer = export(layers, torch.randn(4, 3, 4, 4), tmp_path / "seer.pt2", dynamic_shapes=ANY_BATCH)
    pictures = save_pictures(tmp_path / "pictures")
    last = pictures / "red" / "4.png"
    whole = last.read_bytes()
    last.write_bytes(whole[:60] + whole[-60:])  # only decoding finds a hole
    command = training(seer, pictures, out, "--no-shuffle", "--mean", 0, "--std", 1)
    result = mpirun(2, *command, status=1)
    (message,) = messages(result)
    assert message.startswith("taper: rank 1 on ")
    assert_says(result, last, "holds step 2")
    last.write_bytes(whole)
    assert_says(mpirun(2, *command, "--resume"), "resuming after step 2")


@pytest.mark.parametrize(
    ("rank", "number"),
    [
        (1, signal.SIGKILL),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.full(seconds=15)),
        (1, signal.SIGTERM),
    ],
)
def test_a_signal_to_one_rank_ends_the_job(rank, number, model, data, out, tmp_path):
    state = tmp_path / "state"
    command = training(model, data, out, "--checkpoint", state, "--checkpoint-every", 1)
    telling = ["sh", "-c", 'echo $$ > "$0$OMPI_COMM_WORLD_RANK"; exec "$@"', tmp_path / "pid"]
    job = start([[*telling, TAPER, *command, "--steps", 10**8, "--quiet"]] * 2)
    while not state.exists() and job.poll() is None:
        time.sleep(0.01)
    os.kill(int((tmp_path / f"pid{rank}").read_text()), number)
    result = finish(job, None)
    killed = number == signal.SIGKILL
    assert_says(result, *([f"rank {rank}", "signal 9"] if killed else ["stopped by a signal"]))

    done = int(load_file(state)["count/updates"])
    assert_says(taper(*command, "--resume", "--steps", done + 1), f"resuming after step {done}")
