"""Quantizes pretrained models with taper's default flags and with its peers, on the same unlabelled
samples, then judges and times each on other samples. Fails if taper misses a target.

PICTURES holds 224x224 crops whose names begin with their ImageNet class's index, as in
002_shark.jpg. Every other one calibrates. The peers' results are kept, so that a later run repeats
only taper's part and the timings; delete a peer's .json file to have it try again.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # the operators of a quantized file

from accuracy_models import SUBJECTS, load_outputs, outputs_of, prepare, versions
from accuracy_peers import METHODS, methods_for
from accuracy_report import Row, Rows, missed_targets, print_tables
from accuracy_scores import scores
from common import TAPER, RunError, make_parser, output_and_peak_bytes, run, save_results
from compare import Contestant, Peer, Taper, take_turns


def by_taper(name: str, folder: Path, threads: int) -> Row:
    """Writes taper.pt2, with no kernels in the cache, as on a user's first run."""
    source, target = folder / "model.pt2", folder / "taper.pt2"
    command: list[object] = [TAPER, "quantize", source, "--data", folder / "calibration.npz"]
    command += ["-o", target, "--threads", threads, "--json"]
    if SUBJECTS[name].weight_bits != 8:
        command += ["--weight-bits", SUBJECTS[name].weight_bits]
    target.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as kernels:
        start = time.perf_counter()
        output, peak = output_and_peak_bytes(*command, cache=Path(kernels))
        seconds = time.perf_counter() - start
    (folder / "taper.json").write_text(output)
    plan = next(plan for plan in json.loads(output)["plans"] if plan["chosen"])
    return {
        "file_share": target.stat().st_size / source.stat().st_size,
        "integer_work": plan["integer_work"],
        "widened": plan["widened"],
        "quantize_seconds": seconds,
        "quantize_gb": peak / 1e9,
    }


def run_in_pytorch(path: Path, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return outputs_of(torch.export.load(path).module(), inputs)
    except Exception as error:
        raise RunError(f"PyTorch cannot run {path}: {type(error).__name__}: {error}") from error


def by_peer(method: str, name: str, folder: Path, threads: int) -> Row:
    record = folder / f"{method}.json"
    if not record.exists():
        print(f"{name}: quantizing with {method}", file=sys.stderr)
        script = Path(__file__).with_name("accuracy_peers.py")
        try:
            run(sys.executable, script, method, name, folder, threads)
        except RunError as error:
            return {"failure": f"its process ended: {str(error).splitlines()[-1]}"}
    return json.loads(record.read_text())


def add_times(
    name: str, rows: Rows, timed: dict[str, Contestant], options: argparse.Namespace
) -> None:
    with ExitStack() as cleanup:
        for contestant in timed.values():
            if isinstance(contestant, Peer):
                contestant.attempt(contestant.start, cleanup)
        take_turns(name, list(timed.values()), options)
    for who, contestant in timed.items():
        result = contestant.result()
        rows[who] |= {k: result[k] for k in ("median_ms", "rounds_ms", "failure") if k in result}
        if "median_ms" in result and "median_ms" in rows["float"]:
            rows[who]["speed"] = rows["float"]["median_ms"] / result["median_ms"]


def measure(name: str, files: list[Path], options: argparse.Namespace) -> Rows:
    subject = SUBJECTS[name]
    samples = subject.samples(files)
    folder = prepare(name, samples)
    expected = load_outputs(folder / "expected.npz")

    def judge(outputs: list[np.ndarray]) -> Row:
        return scores(subject.kind, outputs, expected, samples.labels)

    rows = {"float": judge(expected)}
    timed: dict[str, Contestant] = {"float": Taper("taper", "model", folder, options)}
    print(f"{name}: quantizing with taper", file=sys.stderr)
    try:
        rows["taper"] = by_taper(name, folder, options.threads)
        rows["taper"] |= judge(run_in_pytorch(folder / "taper.pt2", samples.judged))
        timed["taper"] = Taper("taper", "taper", folder, options)
    except RunError as error:
        rows["taper"] = {"failure": str(error)}
    for key in methods_for(subject):
        method = METHODS[key]
        row = rows[method.title] = by_peer(key, name, folder, options.threads)
        if "failure" not in row:
            row |= judge(load_outputs(folder / f"{key}.npz"))
            if method.runtime:
                timed[method.title] = Peer(method.runtime, row["file"], folder, options)
    add_times(name, rows, timed, options)
    return rows


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("pictures", type=Path, metavar="PICTURES")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one turn")
    parser.set_defaults(rounds=3, avx2=False)
    options = parser.parse_args()
    files = sorted(options.pictures.glob("*.jpg"))
    if len(files) < 4:
        parser.error(f"{options.pictures} has too few .jpg pictures")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, to leave no stopped process
    torch.set_num_threads(options.threads)

    results = {name: measure(name, files, options) for name in options.models}
    print_tables(results)
    missed = [
        f"{SUBJECTS[name].title}: {miss}"
        for name, rows in results.items()
        for miss in missed_targets(name, rows)
    ]
    save_results(options, "accuracy", {"versions": versions(), "models": results, "missed": missed})
    sys.exit("\n  ".join(["Missed targets:", *missed]) if missed else 0)


if __name__ == "__main__":
    main()
