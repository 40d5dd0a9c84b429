"""The Python package with arrays on a GPU, which the stand-in driver holds."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import taper
from gpus import STAND_IN
from helpers import TAPER, assert_close
from taper import _model

CUDA = 2


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL(f"{STAND_IN['TAPER_GPU_LIBRARIES']}/libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, name, *arguments):
        words = (ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments)
        assert getattr(self.library, name)(*words) == 0

    def make(self, name, argument):
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), argument)
        return made.value


class DeviceArray:
    """As CuPy's is. Its values arrive on the stream that the consumer names."""

    def __init__(self, driver, values, number=0):
        self.driver, self.values, self.number = driver, np.array(values), number
        self.shape, self.streams = self.values.shape, []
        self.address = driver.make("cuMemAlloc_v2", self.values.nbytes)

    def __dlpack_device__(self):
        return CUDA, self.number

    def __dlpack__(self, stream=None):
        if not self.streams:
            host, size = self.values.ctypes.data, self.values.nbytes
            self.driver.call("cuMemcpyHtoDAsync_v2", self.address, host, size, stream)
        self.streams.append(stream)
        capsule = self.values.__dlpack__()
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_void_p.from_address(tensor).value = self.address
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule

    def get(self):
        """On a stream of its own, so it sees only what has ended."""
        result, stream = np.empty_like(self.values), self.driver.make("cuStreamCreate", 1)
        self.driver.call(
            "cuMemcpyDtoHAsync_v2", result.ctypes.data, self.address, result.nbytes, stream
        )
        self.driver.call("cuStreamSynchronize", stream)
        return torch.from_numpy(result)


class Accumulate(torch.nn.Module):
    def forward(self, total, x):
        return total.add_(x).sin()


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Accumulate(), (torch.ones(2, 3), torch.ones(2, 3)))


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setenv("TAPER_GPU_LIBRARIES", STAND_IN["TAPER_GPU_LIBRARIES"])
    return Driver()


@pytest.mark.parametrize("is_torchs", [False, True])
def test_device_arrays_go_in_and_out(program, driver, monkeypatch, is_torchs):
    stream = driver.make("cuStreamCreate", 1) if is_torchs else None
    monkeypatch.setattr(_model, "current_stream", lambda gpu: stream)
    model, x = taper.load(program, device="cuda"), torch.randn(2, 3)
    total, given, output = (DeviceArray(driver, x.numpy()) for _ in range(3))
    model.run_into([output], total, x=given)
    assert_close(output.get(), (2 * x).sin())
    assert_close(model(total, x.double()), (3 * x).sin())
    assert_close(total.get(), 3 * x)
    assert given.streams == output.streams == [stream]


def test_an_array_on_another_device_is_refused(program, driver):
    x = np.ones((2, 3), np.float32)
    with pytest.raises(taper.Error, match=r"'x': it is on cuda:0, .* for the device cuda:1"):
        taper.load(program, device="cuda:1")(x, DeviceArray(driver, x))
    with pytest.raises(taper.Error, match="'x': it is on cuda:0, not kDLCPU"):
        taper.load(program)(x, DeviceArray(driver, x))
    with pytest.raises(taper.UnsupportedError, match="no GPU number 2, since the driver has 2"):
        taper.load(program, device="cuda:2")


def test_run_into_takes_only_outputs_that_it_can_fill(program):
    model, x, output = taper.load(program), torch.randn(2, 3), torch.empty(2, 3)
    for each in (output, output.numpy()):
        output.zero_()
        model.run_into([each], x.clone(), x)
        assert_close(output, (2 * x).sin())
    for each in (torch.empty(3, 2).t(), np.empty((3, 2), np.float32).T):
        with pytest.raises(ValueError, match="output number 0 is not dense"):
            model.run_into([each], x.clone(), x)
    with pytest.raises(taper.Error, match=r"expected float32\[2, 3\]"):
        model.run_into([torch.empty(6)], x.clone(), x)
    with pytest.raises(TypeError, match="a list of 1 arrays"):
        model.run_into(output, x.clone(), x)


@pytest.mark.full(seconds=20)
def test_the_check_of_tensors_passes_on_the_stand_in(tmp_path):
    script = TAPER.with_name("gpu-check") / "with_tensors.py"
    result = subprocess.run(
        [sys.executable, script, "--small"],
        env=os.environ | STAND_IN,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
