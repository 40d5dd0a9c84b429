"""Times taper and its peers in turns, on the same weights, inputs and number of threads."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from cases import ARCHITECTURES, AVERAGED_CASES, CASES, USUAL_CASES, prepare
from chart import plot
from common import (
    INT8_TOLERANCE,
    TAPER,
    TOLERANCE,
    RunError,
    Table,
    input_files,
    make_parser,
    print_report,
    require_agreement,
    run,
    save_results,
)
from peers import PEERS, settings_of

# Without these, glibc returns large tensors to the kernel, and a peer faults them in on every run.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}

# What holds oneDNN, and so OpenVINO, and PyTorch's own kernels and MKL to AVX2. ONNX Runtime has no
# such switch, and Inductor compiles for the machine in hand.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
AVX2_PEERS = ("eager", "openvino")
TITLES = {
    "eager": "Eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}


class Contestant(ABC):
    """One runtime with one setting, on one case."""

    def __init__(self, name: str, setting: str, folder: Path, options: argparse.Namespace) -> None:
        self.name, self.setting, self.folder = name, setting, folder
        self.threads: int = options.threads
        self.avx2: bool = options.avx2
        self.times_ms: list[float] = []
        self.error: float | None = None
        self.failure: str | None = None

    @abstractmethod
    def start(self, cleanup: ExitStack) -> np.ndarray:
        """Gets ready to be timed, and returns the model's output."""

    @abstractmethod
    def median_ms(self, seconds: float) -> float: ...

    def check(self, cleanup: ExitStack, tolerance: float) -> None:
        self.error = require_agreement(self.start(cleanup), self.folder, tolerance)

    def take_turn(self, seconds: float) -> None:
        self.times_ms.append(self.median_ms(seconds))

    def attempt(self, step: Callable[..., object], *arguments: Any) -> None:
        if self.failure is None:
            try:
                step(*arguments)
            except RunError as error:
                self.failure = str(error)

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"runtime": self.name, "setting": self.setting}
        if self.failure is not None:
            return result | {"failure": self.failure}
        median = statistics.median(self.times_ms)
        return result | {"median_ms": median, "rounds_ms": self.times_ms, "error": self.error}


class Taper(Contestant):
    """Its setting names the file, such as model or int8."""

    def command(self, verb: str, *flags: object) -> str:
        files = (self.folder / f"{self.setting}.pt2", *input_files(self.folder))
        target = ("--target", "x86-64-v3") if self.avx2 else ()
        return run(TAPER, verb, *files, "--threads", self.threads, *target, *flags)

    def start(self, cleanup: ExitStack) -> np.ndarray:
        if self.setting == "int8":
            data, model = self.folder / "calibration.npz", self.folder / "model.pt2"
            run(
                TAPER,
                "quantize",
                model,
                "--data",
                data,
                "-o",
                self.folder / "int8.pt2",
                "--no-check",
            )
        output = self.folder / "output-taper.npz"
        self.command("run", "-o", output)
        return np.load(output)["out0"]

    def median_ms(self, seconds: float) -> float:
        return json.loads(self.command("bench", "--json", "--seconds", seconds))["median_ms"]


class Peer(Contestant):
    """A process of its own, stopped outside its turns so that its threads cannot spin."""

    def start(self, cleanup: ExitStack) -> np.ndarray:
        script = Path(__file__).with_name("peers.py")
        self.log = self.folder / f"{self.name}-{self.setting}.log"
        limits = {"OMP_NUM_THREADS": str(self.threads)} | (AVX2_ONLY if self.avx2 else {})
        self.process = subprocess.Popen(
            [sys.executable, script, self.name, self.setting, self.folder, str(self.threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=cleanup.enter_context(self.log.open("w")),
            text=True,
            env=os.environ | KEEP_MEMORY | limits,
        )
        cleanup.callback(self.process.wait)
        cleanup.callback(self.process.kill)
        return np.load(self.answer()["output"])

    def answer(self) -> dict[str, Any]:
        assert self.process.stdout
        answer = json.loads(self.process.stdout.readline() or '{"failure": "its process ended"}')
        if "failure" in answer:
            self.process.wait()
            raise RunError(f"{answer['failure'].splitlines()[0]} (see {self.log})")
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def median_ms(self, seconds: float) -> float:
        self.process.send_signal(signal.SIGCONT)
        print(seconds, file=self.process.stdin, flush=True)
        return self.answer()["median_ms"]


def take_turns(name: str, contestants: Sequence[Contestant], options: argparse.Namespace) -> None:
    for turn in range(options.rounds):
        print(f"{name}: round {turn + 1} of {options.rounds}", file=sys.stderr)
        first = turn % len(contestants)
        for contestant in (*contestants[first:], *contestants[:first]):
            contestant.attempt(contestant.take_turn, options.seconds)


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    case = CASES[name]
    batch = options.batch or case.batch
    folder = prepare(name, batch)
    file, tolerance = ("int8", INT8_TOLERANCE) if case.int8 else ("model", TOLERANCE)
    contestants: list[Contestant] = [Taper("taper", file, folder, options)]
    for peer in options.peers:
        for setting in settings_of(peer, case.has_attention, case.int8):
            contestants.append(Peer(peer, setting, folder, options))

    with ExitStack() as cleanup:
        for contestant in contestants:
            print(f"{name}: loading {contestant.name} ({contestant.setting})", file=sys.stderr)
            contestant.attempt(contestant.check, cleanup, tolerance)
        take_turns(name, contestants, options)

    runs = [contestant.result() for contestant in contestants]
    best_ms: dict[str, float] = {}
    for result in sorted(runs, key=lambda result: -result.get("median_ms", 0)):
        if "median_ms" in result:
            best_ms[result["runtime"]] = result["median_ms"]
    return {"case": name, "title": case.title, "batch": batch, "best_ms": best_ms, "runs": runs}


def fastest_runs(result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """taper's and the fastest peer's, if both were timed."""
    timed = [entry for entry in result["runs"] if "median_ms" in entry]
    timed.sort(key=lambda entry: (entry["runtime"] != "taper", entry["median_ms"]))
    return (timed[0], timed[1]) if len(timed) > 1 and timed[0]["runtime"] == "taper" else None


def speed_up(result: dict[str, Any]) -> float | None:
    pair = fastest_runs(result)
    return pair[1]["median_ms"] / pair[0]["median_ms"] if pair else None


def errors_text(result: dict[str, Any]) -> str:
    pair = fastest_runs(result) if CASES[result["case"]].int8 else None
    return ", ".join(f"{entry['error']:.3f}" for entry in pair or ())


def table_of(results: list[dict[str, Any]]) -> Table:
    tried = {entry["runtime"] for result in results for entry in result["runs"]}
    peers = [peer for peer in PEERS if peer in tried]
    rows = [["Median ms", "Batch", "taper", *map(TITLES.__getitem__, peers), "Speed-up"]]
    for result in results:
        cells = {entry["runtime"]: "failed" for entry in result["runs"]}
        cells |= {runtime: f"{ms:.2f}" for runtime, ms in result["best_ms"].items()}
        row = [result["title"], str(result["batch"])]
        row += [cells.get(runtime, "") for runtime in ("taper", *peers)]
        rows.append([*row, f"{ratio:.2f}" if (ratio := speed_up(result)) else ""])
    errors = ["Errors", *map(errors_text, results)]
    if any(errors[1:]):
        return [[*row, error] for row, error in zip(rows, errors, strict=True)]
    return rows


def notes_on(results: list[dict[str, Any]]) -> str:
    notes = ["The speed-up is over the fastest peer."]
    timed = [(result, ratio) for result in results if (ratio := speed_up(result))]
    if ratios := [ratio for result, ratio in timed if result["case"] in AVERAGED_CASES]:
        others = [result["title"] for result, _ in timed if result["case"] not in AVERAGED_CASES]
        without = f", without {' and '.join(others)}" if others else ""
        notes.append(f"Its geometric mean is {statistics.geometric_mean(ratios):.2f}{without}.")
    if any(map(errors_text, results)):
        notes.append("The errors are taper's and that peer's, from float, in relative L2 norm.")
    return " ".join(notes)


def first_table(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [result for result in results if result["case"] not in ARCHITECTURES]


def report(record: dict[str, Any]) -> list[Table | str]:
    parts: list[Table | str] = []
    if first := first_table(record["cases"]):
        parts += [table_of(first), notes_on(first)]
    if second := [result for result in record["cases"] if result not in first]:
        parts += ["Other architectures, with random weights:", table_of(second)]
    return parts


def print_failures(results: list[dict[str, Any]]) -> None:
    for result in results:
        for entry in result["runs"]:
            if "failure" in entry:
                print("{}: {runtime} ({setting}): {failure}".format(result["case"], **entry))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*USUAL_CASES, *ARCHITECTURES])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", type=int, help="default: 8 for the LSTM, else 1")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one turn")
    parser.add_argument("--avx2", action="store_true", help="hold all to AVX2, without VNNI")
    options = parser.parse_args()
    options.peers = [peer for peer in options.peers if peer in AVX2_PEERS or not options.avx2]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to leave no stopped process

    results = [measure(name, options) for name in options.cases]
    print_report(report({"cases": results}))
    print_failures(results)
    packages = {"torch", *options.peers} - {"eager", "inductor"}
    versions = {package: metadata.version(package) for package in sorted(packages)}
    save_results(options, "compare", {"versions": versions, "cases": results})
    drawn = first_table(results) or results
    plot(drawn, ["taper", *options.peers], options.threads, options.output / "compare.png")
    sys.exit(any("taper" not in result["best_ms"] for result in results))


if __name__ == "__main__":
    main()
