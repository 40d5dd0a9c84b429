"""Whether a command under Slurm takes itself for one of several ranks. No Slurm is needed: a shell
plays the task, with the variables, session and process group that slurmstepd gives one."""

import os
import shlex
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from helpers import TAPER, export

STEP = {"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4", "SLURM_PTY_PORT": "40000"}
TASK = "export SLURM_TASK_PID=$$;"
# With job control, a shell starts commands as an interactive one does.
PROMPT = f"{TASK} set -m;"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """A command line. Its MPI support is missing, and so it refuses to be a rank."""
    folder = tmp_path_factory.mktemp("launchers")
    x = torch.randn(4, 3)
    model = export(nn.Linear(3, 2), x, folder / "model.pt2")
    np.savez(folder / "data.npz", x=x.numpy(), y=np.arange(4) % 2)
    words = TAPER, "train", model, "--data", folder / "data.npz"
    return shlex.join(map(str, (*words, "-o", folder / "out.pt2")))


@pytest.mark.parametrize(
    ("script", "copies"),
    [
        pytest.param(f"{PROMPT} TRAIN", 1, id="typed at srun --pty bash"),
        pytest.param(f"{PROMPT} sh -c 'TRAIN; exit $?'", 1, id="a script typed there"),
        pytest.param(f"{PROMPT} OMPI_COMM_WORLD_SIZE=2 TRAIN", 2, id="mpirun typed there"),
        pytest.param(f"{PROMPT} MPI_LOCALNRANKS=3 PMI_SIZE=3 TRAIN", 3, id="mpiexec typed there"),
        pytest.param(f"{PROMPT} sh -c '{TASK} exec TRAIN'", 4, id="srun typed there"),
        pytest.param(f"{PROMPT} sh -c '{TASK} timeout 600 TRAIN; exit $?'", 4, id="of a script"),
        pytest.param(f"{TASK} exec TRAIN", 4, id="srun --pty taper"),
        pytest.param(f"{TASK} TRAIN", 4, id="srun --pty script"),
    ],
)
def test_copies_are_counted(train, script, copies):
    result = subprocess.run(
        ["bash", "-c", script.replace("TRAIN", train) + "; exit $?"],
        env=os.environ | STEP | {"TAPER_MPI": "./missing.so"},
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    assert result.returncode == (copies > 1), result.stderr
    assert (f"one of {copies} copies" in result.stderr) == (copies > 1)
