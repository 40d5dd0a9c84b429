"""A kill while tuning or writing leaves each file as it was, or complete, and the next run clears
up. Other tests kill the compiler and the trainer."""

import signal
import subprocess
import time

import numpy as np
import torch
from torch import nn

from helpers import TAPER, export, save_inputs, taper, taper_json


def kill_when(condition, *arguments):
    command = [TAPER, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not condition() and process.poll() is None:
            time.sleep(0.0002)
        process.kill()
    return process.returncode == -signal.SIGKILL


def test_while_tuning(tmp_path):
    module = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 24, 3), nn.Conv2d(24, 8, 1))
    model = export(module, torch.randn(2, 8, 20, 20), tmp_path / "model.pt2")
    database = tmp_path / "tuning"

    def has_entry():
        return database.exists() and len(database.read_text().splitlines()) > 1

    assert kill_when(has_entry, "tune", model, "--tuning", database)
    assert has_entry()
    assert "damaged" not in taper("bench", model, "--runs", 1, "--tuning", database).stderr
    assert taper_json("tune", model, "--seconds", 0.1, "--tuning", database)["wrong"] == 0


def test_while_writing(tmp_path):
    x = torch.randn(2, 2048)
    model = export(nn.Linear(2048, 2048), x, tmp_path / "model.pt2")
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=np.arange(2))
    out = tmp_path / "out.pt2"
    command = "train", model, "--data", tmp_path / "data.npz", "--batch", 2, "-o", out
    taper(*command)
    whole = out.read_bytes()
    for _ in range(20):  # the moment is short, and may be missed
        out.write_bytes(b"before")
        kill_when(lambda: any(tmp_path.glob("out.pt2.taper-*.tmp")), *command)
        assert out.read_bytes() in (b"before", whole)
        if any(tmp_path.glob("out.pt2.taper-*.tmp")):
            break
    assert out.read_bytes() == b"before"
    taper(*command)
    assert out.read_bytes() == whole
    assert not any(tmp_path.glob("*.tmp"))
    taper("run", out, *save_inputs(x, tmp_path))


def test_while_writing_a_library(tmp_path):
    model = export(nn.Linear(4, 4), torch.randn(2, 4), tmp_path / "model.pt2")
    folder = tmp_path / "library"
    command = "compile", model, "-o", folder
    assert kill_when(lambda: any(folder.glob(".taper-work-*/model.h")), *command)
    assert any(folder.glob(".taper-work-*"))
    subprocess.run([TAPER, *command], check=True, umask=0o002, capture_output=True)
    assert not any(folder.glob(".*"))
    modes = {path: path.stat().st_mode & 0o777 for path in folder.rglob("*")}
    assert modes[folder / "model.h"] == 0o664
    assert {path: mode for path, mode in modes.items() if mode not in (0o664, 0o775)} == {}
