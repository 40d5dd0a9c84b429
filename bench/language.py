"""Language models quantized by taper and by llama.cpp: their size, fidelity and speed.

Files and their fidelity are kept, and made again only when they or taper change. Speed is measured
in each run, with the engines taking turns under the same C loop.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common import (
    CACHE,
    ROOT,
    TAPER,
    RunError,
    Table,
    make_parser,
    print_report,
    run,
    save_results,
    writing,
)
from language_files import GGUF_TYPES, TAPER_FLAGS, Files, cost_of, llama_home, runner_for

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAGES = ("files", "quality", "speed")
BASELINE = "Q4_0"
PROMPT, DECODED, SHALLOW, DEEP = 128, 64, 16, 1500  # tokens
PROMPTS_A_ROUND = 3
FILLING_STEP = 256

Record = dict[str, Any]


class Runner:
    """A process of engines/runner.c."""

    def __init__(self, process: subprocess.Popen[bytes], width: int) -> None:
        self.process, self.width = process, width

    def feed(self, start: int, count: int, step: int, anew: bool = False) -> np.ndarray:
        """A row for each step."""
        assert self.process.stdin and self.process.stdout
        os.write(self.process.stdin.fileno(), f"{anew:d} {start} {count} {step}\n".encode())
        wanted = -(-count // step) * self.width * 4
        answer = self.process.stdout.read(wanted)
        if len(answer) != wanted:
            raise RunError(f"the runner ended with status {self.process.wait()}")
        return np.frombuffer(answer, np.float32).reshape(-1, self.width)


@contextmanager
def running(files: Files, file: Path, gives: str) -> Iterator[Runner]:
    sizes = files.sizes()
    command = (runner_for(file), file, files.threads, sizes["context"], files.judged(), gives)
    environment = {**os.environ, "TAPER_CACHE": str(CACHE / "taper")}
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, env=environment) as it:
        yield Runner(it, sizes["logits"] if gives == "logits" else 1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def measure_quality(files: Files, file: Path) -> Record:
    """Every row starts from an empty cache, and goes in a token at a time."""
    divergences, losses, float_losses = [], [], []
    rows, reference = files.judged_rows(), files.float_logits()
    with running(files, file, "logits") as runner:
        for index, row in enumerate(rows):
            found = log_softmax(runner.feed(index * len(row), len(row), 1, anew=True))
            wanted = log_softmax(reference[index])
            divergences.append((np.exp(wanted) * (wanted - found)).sum(-1))
            nexts = (np.arange(len(row) - 1), row[1:])
            losses.append(-found[nexts])
            float_losses.append(-wanted[nexts])
    return {
        "kl": float(np.mean(divergences)),
        "perplexity": float(np.exp(np.mean(losses))),
        "float_perplexity": float(np.exp(np.mean(float_losses))),
    }


def quality_of(files: Files, file: Path) -> Record:
    kept = files.folder / f"{file.name}.quality.json"
    sources = [file] if file.suffix == ".gguf" else [file, TAPER]
    key = [f"{source.resolve()} {source.stat().st_mtime_ns}" for source in sources]
    if not kept.exists() or json.loads(kept.read_text())["key"] != key:
        quality = measure_quality(files, file)
        with writing(kept) as partial:
            partial.write_text(json.dumps({"key": key, "quality": quality}))
    return dict(json.loads(kept.read_text())["quality"])


def depth_of(context: int) -> int:
    return min(DEEP, context - 2 * DECODED)


def median_ms(seconds: np.ndarray) -> float:
    return 1e3 * float(np.median(seconds))


def time_case(runner: Runner, case: str, depth: int) -> float:
    if case == "prompt":
        prompts = [runner.feed(0, PROMPT, PROMPT, anew=True) for _ in range(PROMPTS_A_ROUND)]
        return median_ms(np.array(prompts))
    start = SHALLOW if case == "shallow" else depth
    runner.feed(0, start, FILLING_STEP, anew=True)
    return median_ms(runner.feed(start, DECODED, 1))


def measure_speed(files: Files, chosen: dict[str, Path], options: argparse.Namespace) -> Record:
    """For each file and case, the milliseconds of each round."""
    depth = depth_of(files.sizes()["context"])
    times: Record = {kind: {case: [] for case in options.cases} for kind in chosen}
    with ExitStack() as stack:
        runners = {}
        for kind, file in chosen.items():
            runners[kind] = stack.enter_context(running(files, file, "seconds"))
            runners[kind].feed(0, PROMPT + 1, PROMPT, anew=True)  # loads and warms up
        for _ in range(options.rounds):
            for case in options.cases:
                for kind, runner in runners.items():
                    times[kind][case].append(time_case(runner, case, depth))
    return times


def measure_bandwidth(threads: int) -> float:
    """In bytes a second: the best of a few readings of 256 MiB."""
    model = ROOT / "examples" / "fashion" / "model.pt2"
    command = (TAPER, "bench", model, "--runs", 1, "--profile", "--threads", threads, "--json")
    return max(1e9 * float(json.loads(run(*command))["limits"]["gb_per_s"]) for _ in range(3))


def measure(name: str, options: argparse.Namespace) -> Record:
    files = Files(name, options.threads)
    files.exported(), files.calibration()
    chosen = {kind: files.quantized(kind) for kind in options.kinds}
    chosen |= {str(path): path for path in options.quantized}
    rows = {kind: {"bytes": file.stat().st_size, **cost_of(file)} for kind, file in chosen.items()}
    record: Record = {"context": files.sizes()["context"], "files": rows}
    for kind, file in chosen.items() if "quality" in options.only else ():
        rows[kind] |= quality_of(files, file)
    if "speed" in options.only:
        record["ms"] = measure_speed(files, chosen, options)
        record["bandwidth"] = measure_bandwidth(options.threads)
    return record


def label(kind: str) -> str:
    return f"llama.cpp {kind}" if kind in GGUF_TYPES else f"taper {Path(kind).name}"


def quality_table(name: str, rows: Record) -> Table:
    def cell(row: Record, key: str, form: str, unit: float = 1) -> str:
        return format(row[key] / unit, form) if key in row else ""

    heading = [name, "MB", "Mean KL", "Perplexity", "Quantizing, s", "Its peak, MB"]
    judged = [row for row in rows.values() if "kl" in row]
    table = [heading]
    table += [
        ["float32", "", "", cell(row, "float_perplexity", ".2f"), "", ""] for row in judged[:1]
    ]
    for kind, row in rows.items():
        quality = [cell(row, "bytes", ".1f", 1e6), cell(row, "kl", ".4f")]
        cost = [cell(row, "seconds", ".0f"), cell(row, "peak_bytes", ".0f", 1e6)]
        table.append([label(kind), *quality, cell(row, "perplexity", ".2f"), *cost])
    return table


def speed_table(name: str, record: Record) -> Table:
    times = record["ms"]
    titles = {
        "shallow": "A token, ms",
        "deep": f"{depth_of(record['context']):,} deep, ms",
        "prompt": f"{PROMPT}-token prompt, ms",
    }

    def cell(kind: str, case: str) -> str:
        text = f"{statistics.median(times[kind][case]):.2f}"
        if kind == BASELINE or BASELINE not in times:
            return text
        pairs = zip(times[BASELINE][case], times[kind][case], strict=True)
        return f"{text} ({statistics.median(theirs / own for theirs, own in pairs):.2f}x)"

    def share(kind: str) -> str:
        if "shallow" not in times[kind]:
            return ""
        rate = record["files"][kind]["bytes"] / (1e-3 * statistics.median(times[kind]["shallow"]))
        return f"{rate / record['bandwidth']:.0%}"

    cases = list(next(iter(times.values())))
    bandwidth = f"Share of {record['bandwidth'] / 1e9:.0f} GB/s"
    heading = [f"{name}, context {record['context']:,}", *map(titles.__getitem__, cases), bandwidth]
    rows = [[label(kind), *(cell(kind, case) for case in cases), share(kind)] for kind in times]
    return [heading, *rows]


def report(results: Record) -> list[Table | str]:
    parts: list[Table | str] = []
    for path, record in results["models"].items():
        name = Path(path).name
        parts.append(quality_table(name, record["files"]))
        parts += [speed_table(name, record)] if record.get("ms") else []
    return parts


def main() -> None:
    parser = make_parser(__doc__)
    kinds, cases = [*TAPER_FLAGS, *GGUF_TYPES], ["shallow", "deep", "prompt"]
    parser.add_argument("--model", nargs="+", default=[SMOLLM], help="on Hugging Face, or a folder")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="these stages")
    parser.add_argument("--kinds", nargs="*", choices=kinds, default=kinds, help="of file to make")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="to time")
    parser.add_argument(
        "--quantized", nargs="+", type=Path, default=[], help="also measure these .pt2 or .gguf"
    )
    options = parser.parse_args()
    if options.quantized and len(options.model) > 1:
        parser.error("--quantized goes with one model")

    results: Record = {"models": {name: measure(name, options) for name in options.model}}
    if set(options.kinds) & set(GGUF_TYPES):
        results["versions"] = {"the llama.cpp of llama-cpp-python": llama_home().name}
    print_report(report(results))
    save_results(options, "language", results)


if __name__ == "__main__":
    try:
        main()
    except RunError as error:
        sys.exit(str(error))
