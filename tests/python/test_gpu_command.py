"""What the command says and writes for a GPU, whether or not there is one."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

from gpus import OPENCL, STAND_IN, require_compiler
from helpers import TAPER, taper, taper_json
from training import assert_says, export_perceptron

NO_LIBRARIES = {"TAPER_GPU_LIBRARIES": "/no/folder"}
ELF_MACHINES = {"cubin": 190, "co": 224}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


def rows_of(env):
    return {row["target"]: row for row in taper_json("devices", env=env)["devices"]}


def test_devices_says_what_is_there_and_why_the_rest_is_not():
    env = STAND_IN | {"STAND_IN_MEMORY": 3 << 30}
    rows = rows_of(env)
    assert (rows["sm_90"]["name"], rows["sm_90"]["memory_bytes"]) == ("Stand-in sm_90", 3 << 30)
    assert [rows[name]["wave_width"] for name in ("sm_90", "gfx942", "gfx1100")] == [32, 64, 32]
    assert rows["gfx90a"]["available"] and rows["gfx90a"]["driver"] == "HIP 6.3"
    assert "only Stand-in sm_90 (sm_90), Stand-in sm_80" in rows["sm_89"]["reason"]
    assert "libOpenCL.so.1" in rows["opencl"]["reason"]
    text = taper("devices", env=env).stdout
    assert "yes: Stand-in gfx942, 108 units, 3 GiB" in text
    assert text.count(rows["sm_89"]["reason"]) == 1
    assert "NVRTC (libnvrtc.so.13)" in rows_of(NO_LIBRARIES)["sm_80"]["compiler_problem"]


def test_opencl_on_a_processor_is_never_silent(model):
    row = rows_of(OPENCL)["opencl"]
    result = taper("verify", model, "--device", "opencl", env=OPENCL)
    assert ("processor and no GPU" in result.stderr) == row["is_processor"]


@pytest.mark.parametrize(
    ("target", "words"), [("sm_90", "threadIdx"), ("gfx942", "amdgcn"), ("opencl", "__kernel")]
)
def test_source_needs_no_driver_and_no_compiler(model, target, words):
    source = taper("inspect", model, "--stage", "source", "--target", target, env=NO_LIBRARIES)
    assert words in source.stdout and "#define KERNEL kernel_0" in source.stdout


@pytest.mark.parametrize(
    ("target", "source", "binary"), [("sm_90", "cu", "cubin"), ("gfx942", "hip", "co")]
)
def test_binaries_need_no_gpu(model, target, source, binary, tmp_path):
    flags = "inspect", model, "--stage", "binary", "--target", target, "-o", tmp_path / "out"
    assert_says(taper(*flags, env=NO_LIBRARIES, status=1), "rtc.so")
    assert not (tmp_path / "out").exists()
    taper(*flags, env=require_compiler(target))
    assert "KERNEL" in (tmp_path / "out" / f"kernels.{source}").read_text()
    image = (tmp_path / "out" / f"kernels.{binary}").read_bytes()
    assert struct.unpack_from("<4s14xH", image) == (b"\x7fELF", ELF_MACHINES[binary])
    assert b"kernel_0" in image


def test_bench_times_by_the_devices_events(model):
    report = taper_json("bench", model, "--device", "hip", "--runs", 3, "--profile", env=STAND_IN)
    assert (report["device"], report["target"]) == ("hip", "gfx942")
    assert 0 < report["device_ms"] <= report["median_ms"]
    assert all(launch["ms"] > 0 for launch in report["launches"])


@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        (["--target", "gfx803"], STAND_IN, 2, ["unknown target 'gfx803'", "gfx942"]),
        (["--device", "cuda", "--target", "gfx942"], STAND_IN, 2, ["'cuda' has no target"]),
        (["--target", "sm_86"], STAND_IN, 1, ["sm_86", "only Stand-in sm_90"]),
        (["--device", "cuda"], STAND_IN | {"STAND_IN_GPUS": "sm_75"}, 1, ["no target for", "75"]),
        (["--device", "hip"], STAND_IN | {"STAND_IN_GPUS": ""}, 1, ["hipErrorNoDevice"]),
        (["--device", "hip"], STAND_IN | {"STAND_IN_MEMORY": 300}, 1, ["out of device memory"]),
        (["--device", "opencl"], OPENCL | {"OCL_ICD_VENDORS": "/no/folder"}, 1, ["no device"]),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(model, flags, env, status, words):
    result = taper("bench", model, *flags, env=env, status=status)
    assert_says(result, *words)
    assert not result.stdout


def test_a_driver_without_its_compiler_runs_only_what_is_cached(model, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(f"{STAND_IN['TAPER_GPU_LIBRARIES']}/libcuda.so.1")
    cache = {"TAPER_CACHE": tmp_path / "cache"}
    alone = cache | {"TAPER_GPU_LIBRARIES": tmp_path}
    assert_says(taper("verify", model, "--device", "cuda", env=alone, status=1), "NVRTC")
    taper("verify", model, "--device", "cuda", env=cache | STAND_IN)
    taper("verify", model, "--device", "cuda", env=alone)


def test_a_cautious_run_waits_for_each_launch(model, tmp_path):
    env = STAND_IN | {"TAPER_GPU_CAUTIOUS": 1, "STAND_IN_LOG": tmp_path / "log"}
    taper("verify", model, "--device", "cuda", env=env)
    log = (tmp_path / "log").read_text()
    assert log.count("call launch\n") == log.count("call launch\ncall synchronize\nkernel ") > 0
    assert "capture" not in log


def run_gpu_check(folder, env, *flags):
    """From a copy of the folder."""
    moved = shutil.copytree(TAPER.with_name("gpu-check"), folder / "moved", symlinks=True)
    assert sum(path.stat().st_size for path in moved.rglob("*")) < 40e6
    libraries = subprocess.check_output(
        ["ldd", moved / "taper", moved / "check_kernels"], text=True
    )
    outside = {
        line.split()[0]
        for line in libraries.splitlines()
        if " => " in line and str(moved) not in line
    }
    assert outside <= {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0"}
    command = [sys.executable, moved / "check.py", "--small", "--parts", "--jobs", "1", *flags]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    return result, json.loads((folder / "gpu-check-results" / "results.json").read_text())


def test_the_gpu_check_passes_on_opencl(tmp_path):
    flags = "--device opencl --kinds elementwise --models lstm --runtimes taper eager"
    result, summary = run_gpu_check(tmp_path, OPENCL, *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert summary["kernels"] == {"elementwise": None}
    times = summary["models"]["small lstm, fp16"]
    assert times["taper"]["device_ms"] > 0 and times["eager"]["ms"] > 0


@pytest.mark.full(seconds=20)
def test_the_check_of_language_models_passes_on_the_stand_in(tmp_path):
    script = TAPER.with_name("gpu-check") / "llama.py"
    command = [sys.executable, script, "--target", "sm_90", "--small", "--output", tmp_path]
    result = subprocess.run(command, env=os.environ | STAND_IN, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for length, schedule in ((1, "groups"), (12, "tile")):
        launches = json.loads((tmp_path / f"language-small-{length}.json").read_text())["launches"]
        layers = [
            each
            for each in launches
            if "over [2, 16]" in each["summary"] and "s0" in each["summary"]
        ]
        assert {each["schedule"].split()[0] for each in layers if each["ms"]} == {schedule}


def test_the_gpu_check_tells_what_failed(tmp_path):
    """The stand-in's compiler is made to spoil tanh."""
    wrapper = tmp_path / "bin" / "clang"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("clang")} -Dtanhf=sinhf "$@"\n')
    wrapper.chmod(0o755)
    env = STAND_IN | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    env["TAPER_CACHE"] = str(tmp_path / "cache")
    flags = "--device cuda --kinds elementwise rnn --models lstm --runtimes taper"
    result, _ = run_gpu_check(tmp_path, env, *flags.split())
    assert result.returncode == 1, result.stdout + result.stderr
    words = (
        "1 of 2 kinds",
        "./check_kernels sm_80 rnn",
        "differs from eager",
        "layer 'lstm'",
    )
    assert [each for each in words if each not in result.stdout] == [], result.stdout
    assert "KERNEL" in (tmp_path / "gpu-check-results" / "lstm-fp32-source.txt").read_text()
    assert "= rnn(" in (tmp_path / "gpu-check-results" / "kernels-rnn.log").read_text()
