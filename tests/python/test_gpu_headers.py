"""taper's hand-written prototypes and constants, against the vendors' headers and libraries."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gpus import CUDA, HIP_HEADERS, TOOLCHAINS, require_file
from helpers import ROOT, taper_json

TABLES = Path("device") / "vendor"
CUDA_HEADERS = CUDA / "include", CUDA / "targets" / "x86_64-linux" / "include"
HEADERS = {
    "CUDA": CUDA_HEADERS,
    "HIP": (HIP_HEADERS,),
    "NCCL": (*CUDA_HEADERS, TOOLCHAINS / "include", Path("/usr/include")),
    "OPENCL": (Path("/usr/include"),),
}
MAIN_HEADER = {"CUDA": "cuda.h", "HIP": "hip/hiprtc.h", "NCCL": "nccl.h", "OPENCL": "CL/cl.h"}


def run_compiler(vendor, sources, *flags):
    require_file(*(folder / MAIN_HEADER[vendor] for folder in HEADERS[vendor]))
    folders = [f"-I{folder}" for folder in (sources, *HEADERS[vendor])]
    source = ROOT / "tests" / "gpu" / "check_headers.c"
    command = ["cc", *flags, f"-DCHECK_{vendor}", *folders, source]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("vendor", HEADERS)
def test_the_tables_agree_with_the_header(vendor):
    result = run_compiler(vendor, ROOT / "src", "-fsyntax-only")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("vendor", "table", "right", "wrong"),
    [
        ("CUDA", "streams.def", "ATTRIBUTE_MAJOR, 75", "ATTRIBUTE_MAJOR, 76"),
        ("CUDA", "compilers.def", "int flag_count", "size_t flag_count"),
        ("HIP", "streams.def", "float *milliseconds", "double *milliseconds"),
        ("HIP", "streams.def", "PROPERTY_ARCHITECTURE, 396", "PROPERTY_ARCHITECTURE, 400"),
        ("NCCL", "nccl.def", "bytes[128]", "bytes[64]"),
        ("OPENCL", "opencl.def", "uint64_t properties", "unsigned properties"),
    ],
)
def test_a_wrong_row_is_found(vendor, table, right, wrong, tmp_path):
    shutil.copytree(ROOT / "src" / TABLES, tmp_path / TABLES)
    path = tmp_path / TABLES / table
    path.write_text(path.read_text().replace(right, wrong))
    assert "static assertion failed" in run_compiler(vendor, tmp_path, "-fsyntax-only").stderr


def test_cuda_is_called_by_its_current_names():
    """cuda.h renames a call whose ABI changed, and the old name still links."""
    macros = run_compiler("CUDA", ROOT / "src", "-E", "-dM").stdout
    renamed = set(re.findall(r"^#define (cu\w+) ", macros, re.M))
    used = set(re.findall(r"\bcu[A-Z]\w+", (ROOT / "src" / TABLES / "streams.def").read_text()))
    assert "cuMemAlloc" in renamed
    assert used & renamed <= {"cuEventElapsedTime"}  # whose _v2 is the same, and needs CUDA 12.8


def test_the_real_hip_runtime_has_every_call():
    require_file(TOOLCHAINS / "lib" / "libamdhip64.so.6")
    devices = taper_json("devices", env={"TAPER_GPU_LIBRARIES": TOOLCHAINS / "lib"})["devices"]
    row = next(device for device in devices if device["target"] == "gfx942")
    assert row["compiler_problem"] is None
    assert row["available"] or re.search("hipInit says|the driver has only", row["reason"])
