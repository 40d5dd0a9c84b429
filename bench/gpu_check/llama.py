#!/usr/bin/env python3
"""Checks and times 4-bit language models on a GPU. A Llama with random weights is quantized there
and on the CPU, and its logits are held to the float model's and to the CPU's. A wider one, whose
weights outgrow the GPU's cache, is only timed."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from check import use_pytorchs_libraries
from processes import FOLDER, describe_end, run
from with_taper import costliest


class Shape(NamedTuple):
    width: int
    inner: int
    heads: int
    cached_heads: int
    layers: int
    words: int
    prompt: int


SMALL = Shape(64, 128, 2, 1, layers=1, words=96, prompt=12)
NARROW = Shape(576, 1536, 9, 3, layers=4, words=8192, prompt=128)  # SmolLM2-135M's layers
WIDE = Shape(2048, 8192, 32, 8, layers=2, words=16384, prompt=128)  # Llama 3.2 1B's
STEPS = (1, 1, 3, 1, 6)  # tokens in each call after the prompt
TIMING_SECONDS = 10
# The two files' errors may differ by so much. Two devices round some activations to neighbouring
# 8-bit codes, which must matter much less than the 4-bit weights do.
FILES_TOLERANCE, DEVICES_TOLERANCE = 0.2, 0.25  # both as shares of the CPU's error


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()


class Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, inner, self.head = shape.width, shape.inner, shape.width // shape.heads
        cached = self.head * shape.cached_heads
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(width, outputs, bias=False)
            for outputs in (width, cached, cached, width, inner, inner)
        )
        self.down = nn.Linear(inner, width, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        for name in ("keys", "values"):
            cache = torch.zeros(1, shape.cached_heads, 2 * shape.prompt, self.head)
            self.register_buffer(name, cache)

    def forward(self, x: Tensor, places: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        h = self.first_norm(x)
        q, k, v = (
            part(h).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for part in (self.q, self.k, self.v)
        )
        keys = self.keys.index_copy_(2, places, rotated(k, angles))
        values = self.values.index_copy_(2, places, v)
        h = F.scaled_dot_product_attention(rotated(q, angles), keys, values, mask, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    filled: Tensor
    rates: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.context, head = 2 * shape.prompt, shape.width // shape.heads
        self.table = nn.Embedding(shape.words, shape.width)
        nn.init.normal_(self.table.weight, std=shape.width**-0.5)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.register_buffer("filled", torch.tensor(0))
        self.register_buffer("rates", (1e4 ** -(torch.arange(0, head, 2) / head)).repeat(2))

    def forward(self, tokens: Tensor) -> Tensor:
        places = self.filled + torch.arange(tokens.shape[1])
        self.filled.add_(tokens.shape[1])
        mask = torch.arange(self.context) <= places[:, None]
        x, angles = self.table(tokens), places[:, None] * self.rates
        for layer in self.layers:
            x = layer(x, places, angles, mask)
        return F.linear(self.norm(x), self.table.weight)[:, -1]


def distance(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Relative L2, for each call."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


class Case:
    """A model's files."""

    def __init__(self, options: argparse.Namespace, name: str, shape: Shape, rows: int) -> None:
        self.options, self.name, self.shape = options, name, shape
        self.folder = options.work / name
        self.folder.mkdir()
        self.model = Llama(shape).eval()
        self.lengths = [shape.prompt, *STEPS]
        self.tokens = torch.randint(shape.words, (1, sum(self.lengths)))
        np.save(self.folder / "tokens.npy", self.tokens.numpy())
        calibration = torch.randint(shape.words, (rows, shape.prompt))
        np.savez(self.folder / "data.npz", tokens=calibration.numpy())
        length = torch.export.Dim("length", min=1, max=self.model.context)
        example = self.tokens[:, : shape.prompt // 4].clone()
        program = torch.export.export(self.model, (example,), dynamic_shapes=({1: length},))
        torch.export.save(program, self.folder / "float.pt2")

    def call(self, *words: object) -> str:
        status, output = run(self.options.deadline, *words)
        if status:
            failure = TimeoutError if time.monotonic() >= self.options.deadline else RuntimeError
            raise failure(f"{' '.join(map(str, words))}: {describe_end(status)}\n{output[-2000:]}")
        return output

    def taper(self, *words: object) -> dict[str, Any]:
        output = self.call(FOLDER / "taper", *words, "--json", "--quiet")
        return json.JSONDecoder().raw_decode(output[output.index('{"') :])[0]

    def quantize(self, target: str | None) -> Path:
        """On the CPU if there is no target. Random weights would fail the quantizer's check."""
        path, start = self.folder / f"int4-{target or 'cpu'}.pt2", time.monotonic()
        flags = ["--weight-bits", 4, "--no-mixed-precision", "--no-check", "-o", path]
        flags += ["--target", target] if target else []
        self.taper(
            "quantize", self.folder / "float.pt2", "--data", self.folder / "data.npz", *flags
        )
        print(
            f"{self.name}: quantized on {target or 'the CPU'} in {time.monotonic() - start:.1f} s"
        )
        return path

    def decode(self, path: Path, *target: str) -> np.ndarray:
        logits = path.with_suffix(f".{len(target)}.npy")
        files = path, self.folder / "tokens.npy", logits
        lengths = ",".join(map(str, self.lengths))
        self.call(sys.executable, "-B", FOLDER / "decode.py", *files, lengths, *target)
        return np.load(logits)

    @torch.no_grad()
    def float_logits(self) -> np.ndarray:
        return torch.cat([self.model(part) for part in self.tokens.split(self.lengths, 1)]).numpy()

    def time(self, path: Path, bandwidth: float | None) -> None:
        for length in (self.shape.prompt, 1):
            tokens = self.folder / "timed.npy"
            np.save(tokens, self.tokens[:, :length].numpy())
            flags = "--target", self.options.target, "--runs", 1 if self.options.small else 100
            report = self.taper("bench", path, tokens, *flags, "--profile")
            (self.options.output / f"language-{self.name}-{length}.json").write_text(
                json.dumps(report, indent=1)
            )
            ms, launches = report["device_ms"], [each for each in report["launches"] if each["ms"]]
            megabytes = report["weight_bytes"] / 1e6
            rate = megabytes / ms
            share = f", {rate / bandwidth:.0%} of the bandwidth" if bandwidth else ""
            print(
                f"{self.name}, {length} at a time: {ms:.3f} ms on the device in {len(launches)} "
                f"launches; {megabytes:.1f} MB of weights at {rate:.0f} GB/s{share}"
            )
            print("\n".join(f"    {line}" for line in costliest(launches)))


def measure_bandwidth() -> float | None:
    """GB/s at which PyTorch sums a large tensor."""
    if not torch.cuda.is_available():
        return None
    x, rates = torch.zeros(1 << 28, device="cuda"), []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        x.sum()
        end.record()
        end.synchronize()
        rates.append(x.nbytes / start.elapsed_time(end) / 1e6)
    print(f"PyTorch reads the GPU's memory at {max(rates):.0f} GB/s")
    return max(rates)


def compare(exact: np.ndarray, on_cpu: np.ndarray, on_gpu: np.ndarray, of_gpu: np.ndarray) -> bool:
    """The first two quantized ones are of the CPU's file. The GPU's file ran on the CPU."""
    error, other = distance(on_cpu, exact).mean(), distance(of_gpu, exact).mean()
    apart = distance(on_gpu, on_cpu)
    files_agree = bool(abs(other - error) <= FILES_TOLERANCE * error)
    devices_agree = bool(apart.max() <= DEVICES_TOLERANCE * error)
    print(
        f"{'ok' if files_agree else 'FAILED'}: from the float model, the CPU's file is "
        f"{error:.4f} and the GPU's {other:.4f}\n"
        f"{'ok' if devices_agree else 'FAILED'}: from the CPU's logits, the GPU's are "
        f"{apart[0]:.1e} for the prompt, and up to {apart[1:].max():.1e} in decoding"
    )
    return files_agree and devices_agree


def passes(step: Callable[[], bool | None], may_be_late: bool = False) -> bool:
    try:
        return step() is not False
    except TimeoutError as error:
        print(f"{'Left out' if may_be_late else 'FAILED'}: {error}")
        return may_be_late
    except RuntimeError as error:
        print(f"FAILED: {error}")
        return False


def check(options: argparse.Namespace, pool: ThreadPoolExecutor) -> bool:
    target = options.target
    case = Case(options, *(("small", SMALL, 2) if options.small else ("narrow", NARROW, 16)))
    of_cpu, of_gpu = pool.submit(case.quantize, None), pool.submit(case.quantize, target)
    logits = [
        pool.submit(lambda: case.decode(of_cpu.result())),
        pool.submit(lambda: case.decode(of_cpu.result(), target)),
        pool.submit(lambda: case.decode(of_gpu.result())),
    ]
    wide = None if options.small else Case(options, "wide", WIDE, 4)
    of_wide = pool.submit(wide.quantize, target) if wide else None
    passed = passes(lambda: compare(case.float_logits(), *(each.result() for each in logits)))
    # Nothing else may use the GPU while a model is timed, but time must be left for that.
    wait([of_wide] if of_wide else [], options.deadline - time.monotonic() - TIMING_SECONDS)
    if of_wide and not of_wide.done():
        print("The wide model is still being quantized, which may slow the next")
    bandwidth = measure_bandwidth()
    passed &= passes(lambda: case.time(of_cpu.result(), bandwidth))
    if wide and of_wide:
        passed &= passes(lambda: wide.time(of_wide.result(), bandwidth), may_be_late=True)
    return passed


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True, help="one that 'taper devices' lists")
    parser.add_argument("--small", action="store_true", help="one tiny model")
    parser.add_argument("--limit", type=float, help="seconds for it all (36, or 300 if small)")
    parser.add_argument("--output", type=Path, default="gpu-check-results", help="a folder")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    options.deadline = start + (options.limit or (300 if options.small else 36))
    use_pytorchs_libraries()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as work, ThreadPoolExecutor(6) as pool:
        options.work = Path(work)
        os.environ.setdefault("TAPER_CACHE", f"{work}/cache")
        passed = check(options, pool)
    print(f"{'Passed' if passed else 'Failed'} in {time.monotonic() - start:.0f} s.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
