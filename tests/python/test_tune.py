"""`taper tune`. No test depends on which candidate is really the faster."""

import re
import signal
import subprocess
import time
import zlib

import numpy as np
import pytest
import torch
from torch import nn

from helpers import TAPER, assert_all_close, export, run_eager, run_model, taper, taper_json

ROCM_KNOBS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
STAND_INS = {"TAPER_GPU_LIBRARIES": TAPER.with_name("stand-in")}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)
    ).eval()
    x = torch.randn(4, 16, 10, 10)
    return export(module, x, tmp_path_factory.mktemp("net") / "net.pt2"), x, run_eager(module, x)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    path = tmp_path_factory.mktemp("linear") / "linear.pt2"
    return export(nn.Linear(128, 64), torch.randn(60, 128), path)


def rewrite_entries(database, change):
    """Applies `change` to each entry's text, and seals it again."""
    heading, *lines = database.read_text().splitlines()
    bodies = [change(line.rpartition(" ")[0]) for line in lines]
    sealed = [f"{body} {zlib.crc32(body.encode()):08x}" for body in bodies]
    database.write_text("\n".join([heading, *sealed, ""]))


def with_tiles_of_one_row(entry):
    """A layer's own knobs stay, since they decide which kernels there are."""
    return entry.removesuffix("-") + ("" if entry.endswith("-") else ",") + "tile_rows=1"


def is_tuned_product(launch):
    return "contract" in launch and "only for huge values" not in launch


def finish(path, *flags):
    """Cuts each search short. Kernels have none yet if a layer's winner was discarded."""
    for _ in range(10):
        rewrite_entries(flags[-1], lambda entry: entry.replace(" begun ", " finished "))
        if taper_json("tune", path, "--seconds", 0.001, *flags)["was_tuned"]:
            return


def compiler_that(folder, command):
    """Variables for a compiler that first runs `command` on its source, "$file"."""
    script = folder / "cc"
    script.write_text(
        f'#!/bin/sh\nfor file; do case $file in *.c) {command};; esac; done\nexec cc "$@"\n'
    )
    script.chmod(0o755)
    return {"TAPER_CC": script, "TAPER_CACHE": folder / "cache"}


@pytest.mark.parametrize(
    ("target", "rocm_knobs"),
    [
        ("gfx90a", ROCM_KNOBS),
        ("gfx942", ROCM_KNOBS),
        ("gfx1100", {"waves_per_eu"}),
        ("sm_90", set()),
        ("opencl", set()),
        ("x86-64-v3", set()),
    ],
)
def test_each_target_lists_its_own_knobs(target, rocm_knobs):
    names = {knob["name"] for knob in taper_json("tune", "--list", "--target", target)["knobs"]}
    assert names & ROCM_KNOBS == rocm_knobs
    is_cpu = target.startswith("x86")
    assert ("prefetch" in names, "stages" in names) == (is_cpu, not is_cpu)
    table = taper("tune", "--list", "--target", target).stdout
    assert {line.split()[0] for line in table.splitlines()[1:]} == names


def test_tuning_is_done_once_and_then_used(net, tmp_path):
    path, x, expected = net
    flags = "--tuning", tmp_path / "tuning"
    first = taper_json("tune", path, "--seconds", 2, *flags)
    assert first["measured"] > 0
    assert first["failed"] == first["wrong"] == 0
    assert any("contract" in row["summary"] and row["after_ms"] > 0 for row in first["kernels"])
    assert_all_close(run_model(path, x, *flags), expected)

    finish(path, *flags)
    nothing = {"TAPER_CC": "false", "TAPER_CACHE": tmp_path / "empty"}
    second = taper_json("tune", path, *flags, env=nothing)
    assert second["was_tuned"]
    assert second["measured"] == 0

    rewrite_entries(flags[1], with_tiles_of_one_row)
    launches = taper("inspect", path, "--stage", "kernels", *flags).stdout.splitlines()
    assert all("tile 1x" in launch for launch in launches if is_tuned_product(launch))
    assert "tile 1x" not in next(
        launch
        for launch in taper("inspect", path, "--stage", "kernels").stdout.splitlines()
        if "contract" in launch
    )
    assert_all_close(run_model(path, x, *flags), expected)
    taper("compile", path, "-o", tmp_path / "library", *flags)
    shipped = "".join(file.read_text() for file in (tmp_path / "library").rglob("kernels*.c"))
    tuned = taper("inspect", path, "--stage", "source", *flags).stdout
    kernels = re.findall(r"^void KERNEL.*?^}$", tuned, re.M | re.S)
    assert kernels
    assert all(kernel in shipped for kernel in kernels)

    rewrite_entries(flags[1], lambda entry: entry.replace(" 1 finished", " 0 finished"))
    with flags[1].open("a") as file:
        file.write("half a line")
    notes = taper("bench", path, "--runs", 1, *flags).stderr
    assert "stale" in notes
    assert "1 damaged line" in notes


def test_what_the_time_left_untried_is_tried_next(tmp_path):
    """A round takes twelve layers, and there is time for no second one."""
    widths = range(64, 80)
    layers = [nn.Linear(width, width + 1) for width in widths]
    path = export(nn.Sequential(*layers), torch.randn(64, 64), tmp_path / "model.pt2")
    database = tmp_path / "tuning"
    flags = "--seconds", 0.001, "--threads", 1, "--tuning", database

    def entries():
        return {line.split()[2]: line.split()[4] for line in database.read_text().splitlines()[1:]}

    assert taper_json("tune", path, *flags)["out_of_time"]
    first = entries()
    assert "begun" in first.values()
    second = taper_json("tune", path, *flags)
    assert second["measured"] > 0
    assert len(entries()) >= len(first) + len(widths) - 12


def test_a_search_that_ends_is_not_repeated(tmp_path):
    path = export(nn.ReLU(), torch.randn(64, 64), tmp_path / "model.pt2")
    flags = "--seconds", 600, "--tuning", tmp_path / "tuning"
    assert not taper_json("tune", path, *flags)["out_of_time"]
    assert taper_json("tune", path, *flags)["was_tuned"]


def test_a_database_that_is_missing_or_something_else_is_an_error(net, tmp_path):
    path = net[0]
    assert "none" in taper("bench", path, "--tuning", tmp_path / "none", status=1).stderr
    before = path.read_bytes()
    assert "not a tuning database" in taper("tune", path, "--tuning", path, status=1).stderr
    assert path.read_bytes() == before


def test_a_slow_default_loses(linear, tmp_path):
    """The compiler makes every kernel with the default's tile sleep."""
    default = re.search(
        r"tile (\d+)x", taper("inspect", linear, "--stage", "kernels").stdout.split("contract")[1]
    )
    pause = "{ int usleep(unsigned); usleep(2000); }"
    env = compiler_that(tmp_path, f'sed -i "s/.*= tile \\* {default[1]};/& {pause}/" "$file"')
    result = taper_json("tune", linear, "--seconds", 4, "--threads", 1, env=env)
    assert result["after_ms"] < result["before_ms"] / 2
    assert any(row["knobs"] for row in result["kernels"])
    assert result["database"] == str(tmp_path / "cache" / "tuning")
    assert (
        taper_json("bench", linear, "--runs", 1, "--threads", 1, env=env)["kernels_compiled"] == 0
    )


@pytest.mark.parametrize(
    ("command", "count"),
    [("exit 1", "failed"), ('sed -i "s/= vfma_f32(v/= vfma_f32(-v/" "$file"', "wrong")],
)
def test_bad_candidates_are_dropped_and_counted(linear, tmp_path, command, count):
    taper("bench", linear, "--runs", 1, env=compiler_that(tmp_path, "true"))
    result = taper_json("tune", linear, "--seconds", 1, env=compiler_that(tmp_path, command))
    assert result[count] > 0
    assert result["measured"] == 0
    assert not any(row["knobs"] for row in result["kernels"])


def test_ctrl_c_keeps_the_search_open(net, tmp_path):
    database = tmp_path / "tuning"
    command = [TAPER, "tune", net[0], "--tuning", database]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not database.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "what was found is kept" in process.communicate()[1]
    assert process.returncode == 1
    assert " finished " not in database.read_text()
    assert not taper_json("tune", net[0], "--seconds", 0.1, "--tuning", database)["was_tuned"]


def test_train_uses_a_tuned_step(net, tmp_path):
    data, database = tmp_path / "data.npz", tmp_path / "tuning"
    np.savez(data, x=net[1].numpy(), y=np.arange(4))
    flags = "--data", data, "--batch", 4, "--tuning", database
    result = taper_json("tune", net[0], "--seconds", 3, *flags)
    assert result["failed"] == result["wrong"] == 0
    finish(net[0], *flags)
    rewrite_entries(database, with_tiles_of_one_row)
    report = taper_json(
        "train", net[0], "--steps", 2, "--profile", "-o", tmp_path / "o.pt2", *flags
    )
    products = [launch for launch in report["launches"] if is_tuned_product(str(launch))]
    assert len(products) >= 5
    assert all(launch["schedule"].startswith("tile 1x") for launch in products)


def test_on_opencl(linear, tmp_path):
    flags = "--device", "opencl", "--tuning", tmp_path / "tuning"
    result = taper_json("tune", linear, "--seconds", 8, *flags)
    assert result["measured"] > 0
    assert result["failed"] == result["wrong"] == 0
    finish(linear, *flags)
    assert taper_json("tune", linear, *flags)["was_tuned"]
    taper("verify", linear, *flags)


def launched_sources(log):
    sources = dict(re.findall(r"#define KERNEL (\w+)\n(.*?)#undef KERNEL", log, re.DOTALL))
    return [sources[name] for name in set(re.findall(r"^kernel (\w+) ", log, re.MULTILINE))]


@pytest.mark.parametrize(
    "target", ["gfx942", pytest.param("gfx90a", marks=pytest.mark.full(seconds=9))]
)
def test_rocm_knobs_reach_the_kernels_that_are_launched(linear, tmp_path, target):
    env = STAND_INS | {
        "STAND_IN_GPUS": target,
        "STAND_IN_LOG": tmp_path / "log",
        "TAPER_CACHE": tmp_path / "cache",
    }
    flags = "--device", "hip", "--autocast", "bf16", "--seconds", 10, "--again"
    patterns = {
        "waves_per_eu": r"work_group_size\(1, \d+\)\)\) (\S*waves_per_eu\(\d+\))?",
        "matrix_instr_nonkdim": r"matrix_(\d+)x",
        "kpack": r"matrix_.*\n *(matrix_|\})",
    }
    for _ in range(4):  # a busy machine may need longer
        result = taper_json("tune", linear, *flags, env=env)
        assert result["failed"] == result["wrong"] == 0
        sources = [s for s in launched_sources(env["STAND_IN_LOG"].read_text()) if "matrix_" in s]
        seen = {knob: {re.search(p, s)[1] for s in sources} for knob, p in patterns.items()}
        if all(len(values) > 1 for values in seen.values()):
            return
    pytest.fail(f"the launched kernels differ only so: {seen}")
