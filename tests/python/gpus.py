"""Where tests find a GPU or a vendor's tools: OpenCL, the stand-in drivers, the real compilers."""

import os
import shutil
from pathlib import Path

import pytest

from helpers import ROOT, TAPER

# As scripts/gpu_toolchains.sh lays them out.
TOOLCHAINS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "taper-gpu"
HIP_HEADERS = TOOLCHAINS.with_name("taper-gpu-headers") / "usr" / "include"
_system_cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
CUDA = _system_cuda if (_system_cuda / "include" / "nvrtc.h").exists() else TOOLCHAINS

STAND_IN = {"TAPER_GPU_LIBRARIES": str(TAPER.with_name("stand-in"))}
REAL_COMPILERS = {"TAPER_GPU_LIBRARIES": "", "ROCM_PATH": str(TOOLCHAINS), "CUDA_HOME": str(CUDA)}
# Left to itself PoCL builds a kernel once more for the size of its first launch.
OPENCL = {
    "TAPER_GPU_LIBRARIES": "",
    "POCL_CACHE_DIR": str(ROOT / "build" / "pocl-cache"),
    "POCL_WORK_GROUP_SPECIALIZATION": "0",
}


def environment_for(name):
    """The variables with which a device or a target runs here."""
    return OPENCL if name == "opencl" else STAND_IN


def require(found, what):
    """Skips the test if a tool is missing, unless TAPER_TEST_NO_SKIP says that it must not be."""
    if not found:
        reason = f"{what} is missing; `scripts/install.sh gpu` installs what it can"
        (pytest.fail if os.environ.get("TAPER_TEST_NO_SKIP") else pytest.skip)(reason)
    return found


def require_file(*candidates):
    return require(next((path for path in candidates if path.exists()), None), candidates[0])


def require_program(*names):
    path = f"{TOOLCHAINS / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return require(next(filter(None, (shutil.which(n, path=path) for n in names)), None), names[0])


def require_compiler(target):
    """Returns the variables with which taper finds the real NVRTC or hiprtc."""
    if target.startswith("gfx"):
        require_file(TOOLCHAINS / "lib" / "libhiprtc.so.6")
    else:
        require_file(CUDA / "lib" / "libnvrtc.so", CUDA / "lib64" / "libnvrtc.so")
    return REAL_COMPILERS
