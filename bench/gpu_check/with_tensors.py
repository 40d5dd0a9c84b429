#!/usr/bin/env python3
"""Checks the Python package and torch.compile's back end on torch's own GPU tensors and streams,
against eager PyTorch, and times a call. Where torch has no GPU, the tensors are in host memory.
It also makes taper's calls of NCCL or RCCL, as the only rank."""

import argparse
import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent / "python"))

import taper
from taper._backend import compile_graph

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
WIDTH, SECONDS_FOR_NCCL = 64, 15
ROWS = {0: torch.export.Dim("rows")}


def brought_by_torch(name: str) -> list[Path]:
    """A bare machine has no other libraries."""
    packages = Path(torch.__file__).parents[1]
    return [*packages.glob(f"nvidia/*/lib/{name}"), *packages.glob(f"torch/lib/{name}")]


def start_nccl_check(device: str) -> subprocess.Popen[str]:
    folders = [str(path.parent) for path in brought_by_torch("lib[nr]ccl.so*")]
    search = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    return subprocess.Popen(
        [Path(__file__).resolve().with_name("check_nccl"), device],
        env={
            "NCCL_DEBUG": "WARN",
            "NCCL_SOCKET_IFNAME": "lo",
            **os.environ,
            "LD_LIBRARY_PATH": search,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=PLACE)


def perceptron(layers: int) -> nn.Module:
    parts = [part for _ in range(layers) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*parts).eval().to(PLACE)


def assert_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def on_new_stream() -> contextlib.AbstractContextManager[Any]:
    if not HAS_GPU:
        return contextlib.nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def late(values: torch.Tensor) -> torch.Tensor:
    """A copy that the current stream makes only after 20 ms or so."""
    copy = torch.full_like(values, torch.nan)
    if HAS_GPU:
        torch.cuda._sleep(40_000_000)
    return copy.copy_(values)


def finish() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


class Checks:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device, self.is_small = options.device, options.small
        self.module = perceptron(2)
        self.model = self.load(self.module, random(8, WIDTH), dynamic=True)

    def load(self, module: nn.Module, *inputs: torch.Tensor, dynamic: bool = False) -> taper.Model:
        shapes = [ROWS] * len(inputs) if dynamic else None
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        return taper.load(program, device=self.device)

    def microseconds(self, call: Callable[[], object]) -> str:
        count = 2 if self.is_small else 300
        for _ in range(3):
            call()
        finish()
        start = time.perf_counter()
        for _ in range(count):
            call()
        queued = time.perf_counter()
        finish()
        host, whole = (1e6 * (end - start) / count for end in (queued, time.perf_counter()))
        return f"{whole:.0f} us ({host:.0f} on the host)"

    def streams(self) -> None:
        list(map(self.model, [random(8, WIDTH), random(8, WIDTH)]))  # so that no memory grows later
        for context in (contextlib.nullcontext, on_new_stream, on_new_stream):
            x = random(8, WIDTH)
            with context():
                for _ in range(3):
                    actual = self.model(late(x))
                    is_going = not HAS_GPU or not torch.cuda.current_stream().query()
                    assert_close(actual, self.module(x))
                assert is_going, "the call waited for its run"

    def layouts(self) -> None:
        model = self.model.clone()
        shifted = random(8 * WIDTH + 1)[1:].view(8, WIDTH)
        with on_new_stream():
            for x in (shifted, random(WIDTH, 8).t(), random(8, WIDTH).double(), random(0, WIDTH)):
                assert_close(model(x), self.module(x.float()))
            x, output = random(8, WIDTH), random(8, WIDTH)
            assert_close(model(x.cpu()), self.module(x).cpu())
            for each in (self.model.clone(), model):
                each.run_into([output.zero_()], x)
                assert_close(output, self.module(x))

    def state_and_faults(self) -> str:
        class Tally(nn.Module):
            total: torch.Tensor

            def __init__(self) -> None:
                super().__init__()
                self.register_buffer("total", torch.zeros(4, device=PLACE))

            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return self.total.add_(x.mul_(2)) + 0

        class LookUp(nn.Embedding):
            def forward(self, rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
                return x.add_(super().forward(rows)) + 0

        tally = self.load(Tally(), random(4))
        first, second = torch.ones(4, device=PLACE), torch.ones(4, device=PLACE)
        list(map(tally, [first.clone(), second.clone()]))  # as in `streams`
        tally.reset()
        with on_new_stream():
            tally(late(first))
        with on_new_stream():
            assert_close(tally(second), torch.full_like(first, 4))
            assert_close(second, first * 2)
        module = LookUp(5, 4).to(PLACE)
        rows, x = torch.tensor([4, 0], device=PLACE), random(2, 4)
        model, before = self.load(module, rows, x.clone()), x.clone()
        with on_new_stream():
            try:
                model(rows + 1, x)
                raise AssertionError("a bad index went unreported")
            except taper.Error as error:
                assert "index 5 is out of range" in str(error), error
            assert_close(x, before)
            assert_close(model(rows.cpu(), x), module(rows, before))
            assert_close(x, before)
            return f"a call that looks for a fault {self.microseconds(lambda: model(rows, x))}"

    def shapes(self) -> str:
        inputs = [random(rows, WIDTH) for rows in range(24, 0, -1)]
        for x in inputs + inputs[-8:] * 2:
            assert_close(self.model(x), self.module(x))
        few, many = itertools.cycle(inputs[-8:]), itertools.cycle(inputs)
        return (
            f"a call {self.microseconds(lambda: self.model(inputs[-1]))}, "
            f"among 8 shapes {self.microseconds(lambda: self.model(next(few)))}, "
            f"among 24 {self.microseconds(lambda: self.model(next(many)))}, "
            f"eager {self.microseconds(lambda: self.module(inputs[-1]))}"
        )

    def wide_indices(self) -> None:
        class Flip(nn.Module):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x.flip(0) + 1

        def codes(rows: int) -> torch.Tensor:
            return torch.randint(100, (rows, 1024), dtype=torch.uint8, device=PLACE)

        model = self.load(Flip(), codes(8), dynamic=True)
        for rows in (8, 9) if self.is_small else (8, (1 << 20) - 1, (3 << 20) + 3, 8):
            x = codes(rows)
            actual = model(x)
            for start in range(0, rows, 1 << 19):
                part = x[start : start + (1 << 19)]
                assert torch.equal(actual[rows - start - len(part) : rows - start], Flip()(part))

    def torch_compile(self) -> str:
        module, times = perceptron(2 if self.is_small else 8), []
        for freezing in (False, True):
            options: Any = {"freezing": freezing} | ({} if HAS_GPU else {"device": self.device})
            torch.compiler.reset()
            fast = torch.compile(module, backend=compile_graph, options=options)
            with on_new_stream():
                for changes in (False, False, True, False):
                    x = random(8, WIDTH)
                    if changes:
                        next(module.parameters()).data.mul_(0.5)
                    assert_close(fast(late(x)), module(x))
                times.append(self.microseconds(lambda: fast(x)))  # noqa: B023
            finish()
        return f"a call {times[0]}, frozen {times[1]}, eager {self.microseconds(lambda: module(x))}"


def passes(check: Callable[[], str | None]) -> bool:
    start = time.monotonic()
    try:
        remark, passed = check(), True
        finish()
    except Exception:
        remark, passed = traceback.format_exc(-4), False
    verdict = f"{'ok' if passed else 'FAILED'} in {time.monotonic() - start:.1f} s"
    print(f"{check.__name__}: {verdict}{f'; {remark}' if remark else ''}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="hip" if torch.version.hip else "cuda")
    parser.add_argument("--small", action="store_true", help="no large tensors, and few runs")
    options = parser.parse_args()
    for path in brought_by_torch("libnvrtc.so.*"):
        ctypes.CDLL(str(path))
    beside = start_nccl_check(options.device)

    def nccl() -> None:
        try:
            output = beside.communicate(timeout=SECONDS_FOR_NCCL)[0]
        finally:
            beside.kill()
        assert beside.returncode == 0, output[-2000:]

    torch.manual_seed(0)
    warnings.filterwarnings("error", "a graph runs in eager|.* are not frozen", taper.Note)
    print(f"taper on {options.device}, with the tensors of PyTorch {torch.__version__} on {PLACE}")
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ.setdefault("TAPER_CACHE", cache)
        checks = Checks(options)
        each = nccl, checks.streams, checks.layouts, checks.state_and_faults, checks.shapes
        results = [passes(check) for check in (*each, checks.wide_indices, checks.torch_compile)]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
