#!/usr/bin/env python3
"""Checks every kind of kernel on this machine's GPU against taper's interpreter, then checks and
times four models beside eager PyTorch and torch.compile. It needs PyTorch, and no network."""

import argparse
import importlib.util
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from networks import TITLES, precisions_of
from processes import FOLDER, Worker, describe_end, run

RUNTIMES = {"taper": "taper", "eager": "eager", "compile": "torch.compile", "torchao": "torchao"}
PARTS = {"tensors": "Tensors on the GPU, and NCCL", "language": "A language model"}
SEEDS, SHOWN_LINES, SHOWN_COLUMNS = 24, 12, 240
PREPARING, TIMING, ENDING = (
    0.55,
    0.75,
    0.97,
)  # the shares of the time limit by which each must be over


def usual_runtimes() -> list[str]:
    return [name for name in RUNTIMES if name != "torchao" or importlib.util.find_spec(name)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "hip", "opencl"], help="the first that runs")
    parser.add_argument("--small", action="store_true", help="tiny models, and few random layers")
    parser.add_argument("--kinds", nargs="*", help="of kernel; ./check_kernels lists them")
    parser.add_argument("--models", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument("--runtimes", nargs="*", choices=RUNTIMES, default=usual_runtimes())
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=list(PARTS), help="of the rest"
    )
    parser.add_argument("--limit", type=float, default=480, help="seconds for it all (480)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--output", type=Path, default="gpu-check-results", help="a folder")
    return parser.parse_args()


class Report:
    """Prints, and keeps what it printed."""

    def __init__(self, folder: Path) -> None:
        self.file = (folder / "report.txt").open("w", buffering=1)

    def say(self, text: str = "") -> None:
        print(text, flush=True)
        print(text, file=self.file)

    def quote(self, text: str) -> None:
        lines = text.strip().splitlines()
        for line in lines[:SHOWN_LINES] + ["..."] * (len(lines) > SHOWN_LINES):
            self.say(f"    {line[:SHOWN_COLUMNS]}")

    def table(self, rows: list[list[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.say("  ".join(map(str.ljust, row, widths)).rstrip())


def use_pytorchs_libraries() -> None:
    """A bare machine has no NVRTC, hiprtc or NCCL but those that PyTorch brought."""
    packages = Path(torch.__file__).parents[1]
    patterns: tuple[str, ...] = (
        "nvidia/*/lib/libnvrtc.so*",
        "torch/lib/libnvrtc.so*",
        "torch/lib/libhiprtc.so*",
    )
    patterns += ("nvidia/*/lib/libnccl.so*",)
    found = [path for pattern in patterns for path in packages.glob(pattern)]
    found += packages.parents[1].glob("libnvrtc.so*")  # of conda
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *(str(p.parent) for p in found)]
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(filter(None, folders)))


def find_gpu(report: Report, wanted: str | None, deadline: float) -> dict[str, Any] | None:
    report.say(f"Python {platform.python_version()}, {' '.join(platform.libc_ver())}")
    peer = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    report.say(f"PyTorch {torch.__version__} (CUDA {torch.version.cuda}) runs on {peer}")
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.total,memory.used,mig.mode.current"
        report.say(run(deadline, "nvidia-smi", query, "--format=csv,noheader")[1].strip())
    status, output = run(deadline, FOLDER / "taper", "devices", "--json")
    if status:
        report.say(f"taper devices failed: {describe_end(status)}\n{output}")
        return None
    rows = json.JSONDecoder().raw_decode(output[output.index('{"') :])[0]["devices"]
    rows = [row for row in rows if "wave_width" in row and wanted in (None, row["device"])]
    for row in rows:
        is_fallback = row.get("is_processor") and not wanted and torch.cuda.is_available()
        if row["available"] and row["compiler"] and not is_fallback:
            report.say(
                f"taper runs on {row['name']} ({row['target']}, {row['units']} units, "
                f"{row['driver']}); compiler: {row['compiler']}"
            )
            return row
    report.say("taper finds no GPU that it can use:")
    reasons = (row[key] for row in rows for key in ("reason", "compiler_problem") if row[key])
    report.quote("\n".join(dict.fromkeys(reasons)))
    return None


def check_kind(options: argparse.Namespace, kind: str, deadline: float) -> str | None:
    """What went wrong, if anything. A process of its own, since a fault spoils a context."""
    words = "check_kernels", options.target, kind, 2 if options.small else SEEDS
    status, output = run(deadline, FOLDER / "check_kernels", *words[1:])
    if not status:
        return None
    (options.output / f"kernels-{kind}.log").write_text(output)
    seeds = re.findall(r"seed (\d+) on ", output)
    again = f"TAPER_SEEDS={seeds[0]} " if seeds else ""
    what = f"seeds {', '.join(seeds)} fail" if seeds else describe_end(status)
    first = re.split(r"\n(?=failed: )", re.sub(r"^\[[= ].*\n", "", output, flags=re.M))[0]
    return f"{what}. Again: {again}./{' '.join(map(str, words))}\n{first}"


def check_part(report: Report, options: argparse.Namespace, part: str, deadline: float) -> bool:
    """Each of these times something, and so runs alone."""
    small = ["--small"] * options.small
    words = {
        "tensors": [sys.executable, FOLDER / "with_tensors.py", "--device", options.device, *small],
        "language": [
            sys.executable,
            FOLDER / "llama.py",
            "--target",
            options.target,
            *small,
            "--output",
            options.output,
        ],
    }[part]
    if options.device == "opencl" and part != "language":
        return True
    status, output = run(deadline, *words)
    (options.output / f"{part}.log").write_text(output)
    report.say(f"{PARTS[part]}: {describe_end(status) if status else 'passed'}")
    report.quote(output)
    return not status


def workers_for(options: argparse.Namespace) -> list[Worker]:
    """torch.compile is slow to start, so each of its cases has a process."""
    workers = []
    for runtime in options.runtimes:
        for name in options.models:
            precisions = precisions_of(name)
            if runtime != "taper" and name == "qat":
                precisions = ["tf32"]  # as PyTorch's convolutions are by default
            if (runtime == "torchao" and name != "qat") or (
                runtime == "compile" and "half" in precisions
            ):
                continue
            groups = [[each] for each in precisions] if runtime == "compile" else [precisions]
            workers += [Worker(options, runtime, name, group) for group in groups]
    return workers


Results = dict[str, dict[str, dict[str, Any]]]  # by case, and then by runtime


def show_times(report: Report, options: argparse.Namespace, results: Results) -> None:
    def cell(result: dict[str, Any]) -> str:
        times = [f"{result[key]:.3f}" for key in ("ms", "device_ms") if key in result]
        return " / ".join(times) or "failed"

    rows = [["", *(RUNTIMES[runtime] for runtime in options.runtimes), "launches", "error"]]
    for case, by_runtime in results.items():
        ours = by_runtime.get("taper", {})
        error = f"{ours['error']:.1e}" if "error" in ours else "-"
        cells = [cell(by_runtime[name]) if name in by_runtime else "-" for name in options.runtimes]
        rows.append([case, *cells, str(ours.get("launches", "-")), error])
    report.say("\nMedian ms, from host memory to host memory / on the device by its events")
    report.table(rows)
    report.say("taper's fp32 is exact float32, while PyTorch's convolutions and RNNs use TF32.")
    report.say("torch.compile leaves an LSTM to eager.")


def show_details(report: Report, results: Results) -> None:
    for case, by_runtime in results.items():
        if "costliest" in by_runtime.get("taper", {}):
            report.say(f"{case}: taper's costliest kernels, launched one by one")
            report.quote("\n".join(by_runtime["taper"]["costliest"]))
    for case, by_runtime in results.items():
        for runtime, result in by_runtime.items():
            words = [result[key] for key in ("failure", "diagnosis", "remark") if key in result]
            if words:
                report.say(f"{case} in {RUNTIMES[runtime]}:")
                report.quote("\n".join(words))


def check(report: Report, options: argparse.Namespace, start: float) -> bool:
    prepared_by, timed_by = (start + share * options.limit for share in (PREPARING, TIMING))
    gpu = find_gpu(report, options.device, prepared_by)
    if not gpu:
        return False
    options.target, options.seconds = gpu["target"], 0.1 if options.small else 0.3
    options.device = gpu["device"]
    kinds = options.kinds
    if kinds is None:
        kinds = run(prepared_by, FOLDER / "check_kernels")[1].split()
    workers = workers_for(options)
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            outcomes = {kind: pool.submit(check_kind, options, kind, prepared_by) for kind in kinds}
            list(pool.map(lambda worker: worker.prepare(prepared_by), workers))
        failures = {kind: text for kind, each in outcomes.items() if (text := each.result())}
        report.say(f"All is compiled and checked after {time.monotonic() - start:.0f} s; timing")
        for worker in workers:
            worker.time(timed_by)
    finally:
        for worker in workers:
            worker.end()

    results: Results = {}
    for worker in workers:
        title = f"small {worker.name}" if options.small else TITLES[worker.name]
        for precision, result in worker.results.items():
            results.setdefault(f"{title}, {precision}", {})[worker.runtime] = result
    summary = {"gpu": gpu, "kernels": dict.fromkeys(kinds) | failures, "models": results}
    (options.output / "results.json").write_text(json.dumps(summary, indent=1))

    show_details(report, results)
    for index, (kind, text) in enumerate(failures.items()):
        report.say(f"Kernels of the kind {kind}:")
        report.quote(text if index < 3 else "\n".join(text.splitlines()[:2]))
    if results:
        show_times(report, options, results)
    if gpu["is_processor"]:
        report.say("The device is this machine's processor, so these times say nothing of a GPU.")
    report.say(f"\n{len(kinds) - len(failures)} of {len(kinds)} kinds of kernel agree.")
    wrong = [case for case, each in results.items() if "failure" in each.get("taper", {})]
    ended_by = start + ENDING * options.limit
    wrong += [part for part in options.parts if not check_part(report, options, part, ended_by)]
    if failures or wrong:
        report.say(f"FAILED: {'; '.join([*failures, *wrong])}")
    return not (failures or wrong)


def main() -> int:
    start = time.monotonic()
    options = parse_arguments()
    options.output = options.output.resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    report = Report(options.output)
    use_pytorchs_libraries()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as work:
        options.work = Path(work)
        os.environ.setdefault("TAPER_CACHE", f"{work}/cache")
        os.environ.setdefault("OMP_NUM_THREADS", str(min(options.jobs, 4)))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(options.jobs, 4)))
        passed = check(report, options, start)
    report.say(f"{'Passed' if passed else 'Failed'} in {time.monotonic() - start:.0f} s.")
    report.say(f"Logs, profiles and the source of what failed are in {options.output}")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
