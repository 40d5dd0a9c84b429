"""Times taper against itself, in turns: under autocast, or after tuning."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from cases import CASES, USUAL_CASES, prepare
from common import TAPER, input_files, make_parser, print_table, run, save_results

FLOAT_CASES = [name for name in USUAL_CASES if not CASES[name].int8]
Flags = tuple[object, ...]


def model_arguments(name: str, threads: int) -> Flags:
    folder = prepare(name, CASES[name].batch)
    model = folder / "model.pt2"
    if CASES[name].int8:
        data, model, source = folder / "calibration.npz", folder / "int8.pt2", model
        run(TAPER, "quantize", source, "--data", data, "-o", model, "--no-check")
    return (model, *input_files(folder), "--threads", threads, "--json")


def time_variants(
    arguments: Flags, variants: dict[str, Flags], options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    reports: dict[str, list[dict[str, Any]]] = {variant: [] for variant in variants}
    for _ in range(options.rounds):
        for variant, flags in variants.items():
            output = run(TAPER, "bench", *arguments, *flags, "--seconds", options.seconds)
            reports[variant].append(json.loads(output))
    return {
        variant: {
            key: statistics.median(report[key] for report in rounds)
            for key in ("median_ms", "weight_bytes")
        }
        for variant, rounds in reports.items()
    }


def autocast_row(name: str, options: argparse.Namespace) -> dict[str, Any]:
    variants: dict[str, Flags] = {"fp32": ()}
    variants |= {dtype: ("--autocast", dtype) for dtype in ("bf16", "fp16")}
    return time_variants(model_arguments(name, options.threads), variants, options)


def tuning_row(name: str, options: argparse.Namespace) -> dict[str, Any]:
    arguments = model_arguments(name, options.threads)
    with tempfile.TemporaryDirectory() as folder:
        tuned = ("--tuning", Path(folder) / "tuning")
        run(TAPER, "tune", *arguments, *tuned, "--seconds", options.tune_seconds)
        return time_variants(arguments, {"default": (), "tuned": tuned}, options)


def report(results: dict[str, dict[str, Any]]) -> None:
    first, *others = next(iter(results.values()))
    rows = [["Median ms (speed-up; share of the weights' memory)", first, *others]]
    for name, row in results.items():
        base = row[first]
        cells = [
            f"{row[other]['median_ms']:.2f} ({base['median_ms'] / row[other]['median_ms']:.2f}x; "
            f"{row[other]['weight_bytes'] / base['weight_bytes']:.2f})"
            for other in others
        ]
        rows.append([CASES[name].title, f"{base['median_ms']:.2f}", *cells])
    print_table(rows)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("kind", choices=("autocast", "tuning"))
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of one turn")
    parser.add_argument("--tune-seconds", type=float, default=60)
    options = parser.parse_args()
    is_autocast = options.kind == "autocast"
    results = {}
    for name in options.cases or ([*FLOAT_CASES, "big_lstm"] if is_autocast else USUAL_CASES):
        print(name, file=sys.stderr)
        results[name] = (autocast_row if is_autocast else tuning_row)(name, options)
    report(results)
    save_results(options, options.kind, {"cases": results})


if __name__ == "__main__":
    main()
