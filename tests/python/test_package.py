"""The Python package in build/python: loading models and calling them."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import helpers
import taper
from helpers import assert_all_close, assert_close, export, run_eager
from installing import run
from training import ANY_BATCH, perceptron

WITH_PACKAGE = os.environ | {"PYTHONPATH": str(Path(taper.__file__).parents[1])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    target = tmp_path_factory.mktemp("package") / "perceptron.pt2"
    return export(perceptron(), torch.randn(4, 6), target, dynamic_shapes=ANY_BATCH)


@pytest.fixture(scope="module")
def model(path):
    return taper.load(path, threads=2)


def expected_for(x):
    return run_eager(perceptron(), torch.tensor(x.tolist()))[0]


def load_module(module, *inputs, **options):
    return taper.load(torch.export.export(module, inputs), **options)


def test_a_model_describes_itself(model):
    assert model.inputs == (taper.Port("input", "float32", (None, 6)),)
    assert repr(model) == "<taper.Model (input: float32[None, 6]) -> (out0: float32[None, 3])>"


def test_outputs_are_of_the_inputs_kind_and_are_the_callers_own(model):
    first, second = torch.randn(5, 6), torch.randn(1, 6).numpy()
    tensor, array = model(first), model(input=second)
    assert type(tensor) is torch.Tensor and type(array) is np.ndarray and array.flags.writeable
    assert_close(tensor, expected_for(first))
    assert_close(array, expected_for(second))


class Foreign:
    """An array of a library that taper does not know."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
        self.tolist = array.tolist


def test_every_layout_is_read_right(model):
    x = torch.randn(6, 12)
    values = x[:, :6].contiguous().numpy()
    for given in (
        x[:, ::2],
        x[:, :6].contiguous().T,
        x.view(12, 6)[3:],
        x[0, :6].expand(4, 6),
        torch._neg_view(x.view(12, 6)),
        values[::-1],
        np.asfortranarray(values),
        values.astype(">f4"),
        np.frombuffer(values.tobytes(), np.float32).reshape(6, 6),  # read-only
        np.frombuffer(b"." + values.tobytes(), np.float32, offset=1).reshape(6, 6),
    ):
        plain = given.resolve_neg() if isinstance(given, torch.Tensor) else given
        assert_close(model(given), expected_for(plain))
    assert_close(model(Foreign(values)), expected_for(values))


def test_dense_arrays_are_not_copied(model, monkeypatch):
    """A write that comes after the inputs are taken, and before the run, shows in the result."""
    real_run = taper._native.instance_run
    for x in (torch.randn(2, 6), torch.randn(2, 6).numpy()):

        def run_after_a_write(*arguments, x=x):
            x[:] = 1
            real_run(*arguments)

        monkeypatch.setattr(taper._native, "instance_run", run_after_a_write)
        assert_close(model(x), expected_for(torch.ones(2, 6)))


class EachDtype(nn.Module):
    def forward(self, *inputs):
        return [~x if x.dtype == torch.bool else x + 1 for x in inputs]


def test_every_dtype_and_rank_0():
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
    inputs = [torch.arange(3).to(getattr(torch, name)) for name in names] + [torch.tensor(2.0)]
    model = load_module(EachDtype(), *inputs)
    assert [port.dtype for port in model.outputs[:-1]] == names
    expected = run_eager(EachDtype(), inputs)
    assert_all_close(model(*inputs), expected)
    assert_all_close(model(*(x.numpy() for x in inputs[:-1]), np.float32(2)), expected)


def test_bfloat16_needs_torch():
    class Narrow(nn.Module):
        def forward(self, x):
            return x.bfloat16()

    model, x = load_module(Narrow(), torch.randn(3)), torch.randn(3)
    assert torch.equal(model(x), x.bfloat16())
    with pytest.raises(TypeError, match="pass torch tensors"):
        model(x.numpy())


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ((np.zeros((2, 6), int),), taper.Error, "perceptron.pt2: input 'input'.*float32"),
        ((np.zeros((2, 7), np.float32),), taper.Error, "input 'input'.*7"),
        ((np.zeros((2, 6), np.complex64),), TypeError, "real numbers"),
        ((np.zeros((2, 6), object),), TypeError, "real numbers"),
        (([[0.0] * 6],), TypeError, "got list"),
        ((torch.zeros(2, 6, requires_grad=True),), TypeError, "no gradient"),
        ((), TypeError, r"takes \(input\), but got 0"),
    ],
)
def test_a_wrong_call_raises_and_leaves_the_model_usable(model, inputs, kind, message):
    with pytest.raises(kind, match=message):
        model(*inputs)
    x = torch.randn(2, 6)
    assert_close(model(x), expected_for(x))


def test_a_wrong_model_or_option_raises(path, tmp_path):
    class Singular(nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    with pytest.raises(taper.Error, match=r"none\.pt2"):
        taper.load(tmp_path / "none.pt2")
    with pytest.raises(taper.UnsupportedError, match="svdvals"):
        load_module(Singular(), torch.randn(3, 3))
    with pytest.raises(taper.Error, match="unknown option 'thread'"):
        taper.load(path, thread=2)
    with pytest.raises(TypeError, match=r"weights_only goes with taper\.quantize"):
        taper.load(path, weights_only=True)
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        taper.load(perceptron())


def test_a_compiled_folder_needs_no_compiler(path, tmp_path, monkeypatch):
    helpers.taper("compile", path, "-o", tmp_path / "compiled")
    monkeypatch.setenv("TAPER_CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TAPER_CACHE", str(tmp_path / "empty"))
    model, x = taper.load(tmp_path / "compiled"), torch.randn(5, 6)
    assert model.inputs == (taper.Port("input", "float32", (None, 6)),)
    assert_close(model(x), expected_for(x))


def test_notes_are_warnings_at_the_callers_line():
    module = nn.Sequential(nn.Linear(6, 3), nn.Dropout())
    with pytest.warns(taper.Note, match="runs as 7") as seen:
        model = load_module(
            module, torch.randn(4, 6), input_shapes=[(7, 6)], resize=True, mode="eval"
        )
    assert {note.filename for note in seen if note.category is taper.Note} == {__file__}
    x = torch.randn(7, 6)
    assert_close(model(x), run_eager(module.eval(), x)[0])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(50000))

    def forward(self, x):
        return self.total.add_(x).clone()


def test_threads_take_turns_and_each_clone_has_its_own_state():
    one = torch.ones(1)
    counter = load_module(Counter(), one, threads=1)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: counter(one).unique().item(), range(100)))
    assert sorted(totals) == list(range(1, 101))
    assert counter.clone()(one)[0] == 1 and counter(one)[0] == 101
    counter.reset()
    assert counter(one)[0] == 1


def test_threads_with_different_shapes(model):
    inputs = [torch.randn(rows, 6) for rows in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        assert_all_close(list(pool.map(model, inputs)), list(map(expected_for, inputs)))


def test_other_threads_run_during_a_call(model):
    """With no forced switches, the other thread gets the GIL only if a call gives it up."""
    x, woken, seen = np.zeros((20000, 6), np.float32), threading.Event(), []
    other = threading.Thread(target=lambda: seen.append(woken.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        woken.set()
        assert any(model(x) is not None and seen for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_it_works_without_torch_and_after_a_fork(path):
    script = """if True:
        import os, sys
        sys.modules["torch"] = None
        import numpy, taper
        model, x = taper.load(sys.argv[1], threads=2), numpy.ones((5000, 6), "f4")
        y = model(x)
        if os.fork() == 0:
            sys.exit(0 if (model(x) == y).all() and (model.clone()(x) == y).all() else 1)
        assert os.wait()[1] == 0
        print(*y[0])
    """
    printed = run(sys.executable, "-c", script, path, env=WITH_PACKAGE, timeout=300)
    assert_close(np.array(printed.split(), np.float32), expected_for(torch.ones(6)))


@pytest.mark.parametrize("during", ["compiling", "training"])
def test_ctrl_c_raises_keyboard_interrupt(path, tmp_path, during):
    script = """if True:
        import itertools, sys, numpy, taper
        mark = lambda step, loss: open("begun", "w").close()
        batches = itertools.repeat((numpy.ones((4, 6)), numpy.ones(4, int)))
        taper.train(sys.argv[1], batches, "out.pt2", threads=1, on_step=mark)
    """
    environment = dict(WITH_PACKAGE)
    if during == "compiling":
        (tmp_path / "cc").write_text("#!/bin/sh\ntouch begun\nexec sleep 1000\n")
        (tmp_path / "cc").chmod(0o755)
        environment |= {"TAPER_CC": str(tmp_path / "cc"), "TAPER_CACHE": str(tmp_path / "cache")}
    with subprocess.Popen(
        [sys.executable, "-c", script, path],
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            while not (tmp_path / "begun").exists() and child.poll() is None:
                time.sleep(0.05)
            os.killpg(child.pid, signal.SIGINT)  # as a terminal does
            errors = child.communicate(timeout=120)[1]
        finally:
            child.kill()
    assert "\nKeyboardInterrupt\n" in errors and "taper.Error" not in errors
    kept = during == "training"
    assert ("checkpoint holds step" in errors) == (tmp_path / "out.pt2.checkpoint").exists() == kept
    assert not (tmp_path / "out.pt2").exists()
