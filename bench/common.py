"""What the benchmarks share: their folders, their flags, and how they run and report."""

import argparse
import json
import os
import platform
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TAPER = Path(os.environ.get("TAPER", ROOT / "build" / "taper")).resolve()
CACHE = Path(os.environ.get("TAPER_BENCH_CACHE", ROOT / "build" / "bench")).resolve()
TOLERANCE = 1e-4
INT8_TOLERANCE = 0.25  # only to catch a broken model; the results give each one's error

Table = list[list[str]]  # the first row is the heading


class RunError(Exception):
    """A runtime could not do what was asked of it."""


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="times to repeat each measurement")
    parser.add_argument("--output", type=Path, default=CACHE, help="the folder for the results")
    return parser


def run(*command: object, cache: Path = CACHE / "taper") -> str:
    """A command's standard output. `cache` is taper's cache of kernels."""
    environment = {**os.environ, "TAPER_CACHE": str(cache)}
    try:
        result = subprocess.run(
            [str(word) for word in command], capture_output=True, text=True, env=environment
        )
    except OSError as error:
        raise RunError(str(error)) from error
    if result.returncode != 0:
        raise RunError(result.stderr.strip() or f"exit status {result.returncode}")
    return result.stdout


def seconds_of(*command: object, **options: Path) -> float:
    start = time.perf_counter()
    run(*command, **options)
    return time.perf_counter() - start


def output_and_peak_bytes(*command: object, **options: Path) -> tuple[str, int]:
    """Peak resident memory. GNU time starts it: a child of ours would inherit our own peak."""
    report = CACHE / f"peak-{os.getpid()}"
    try:
        output = run("/usr/bin/time", "-f", "%M", "-o", report, *command, **options)
        return output, int(report.read_text()) * 1024
    finally:
        report.unlink(missing_ok=True)


def peak_bytes(*command: object) -> int:
    return output_and_peak_bytes(*command)[1]


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` once written, so that the cache holds no half file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{path.name}")
    yield partial
    partial.rename(path)


def input_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("input*.npy"))


def require_agreement(output: np.ndarray, folder: Path, tolerance: float = TOLERANCE) -> float:
    """The relative L2 distance from eager's output for the case in `folder`, if it is small."""
    expected = np.load(folder / "expected.npy").astype(np.float64)
    if output.shape != expected.shape:
        raise RunError(f"its output has shape {output.shape}, not {expected.shape}")
    error = float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
    if not error <= tolerance:
        raise RunError(f"its output differs from eager's by {error:.2g}")
    return error


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{markdown(rows)}\n")


def print_report(parts: Sequence[Table | str]) -> None:
    print(f"\n{report_text(parts)}\n")


def report_text(parts: Sequence[Table | str]) -> str:
    """Tables and paragraphs, as Markdown."""
    return "\n\n".join(part if isinstance(part, str) else markdown(part) for part in parts)


def save_results(options: argparse.Namespace, name: str, results: dict[str, Any]) -> None:
    path = options.output / f"{name}.json"
    setting = {"processor": processor(), "threads": options.threads, "rounds": options.rounds}
    with writing(path) as partial:
        partial.write_text(json.dumps(setting | results, indent=1) + "\n")
    print(f"{processor()}, {options.threads} threads. Wrote {path}")
