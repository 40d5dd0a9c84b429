"""ResNet-50 as a standalone library: its size beyond the weights, the time from the start of a
process to its first result, and its speed beside `taper bench`. The files are in the page cache."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from cases import prepare
from common import (
    TAPER,
    RunError,
    Table,
    input_files,
    make_parser,
    print_report,
    require_agreement,
    run,
    save_results,
)

CALLER = Path(__file__).with_name("standalone_caller.c")
PLACES = ("embedded", "file")
# A virtual machine may hand its free memory back to the host by then, and be slow to get it again.
IDLE_SECONDS = 3


def build(case: Path, place: str, threads: int) -> tuple[Path, int]:
    """The folder, with the caller in it; and the stripped library's bytes beyond the weights."""
    folder = case / f"standalone-{place}"
    flags = ("--weights", place, "--threads", threads, "--json")
    written = json.loads(run(TAPER, "compile", case / "model.pt2", "-o", folder, *flags))
    library = folder / "libmodel.so"
    run("strip", library)
    run("cc", "-O2", "-I", folder, CALLER, library, f"-Wl,-rpath,{folder}", "-o", folder / "caller")
    embedded = written["weight_bytes"] if place == "embedded" else 0
    return folder, library.stat().st_size - embedded


def call(case: Path, folder: Path, seconds: float) -> tuple[float, float]:
    """Seconds to the first result, and the median run in milliseconds."""
    start = time.monotonic()
    first, median_ms = run(
        folder / "caller", case / "input.raw", folder / "output", seconds
    ).split()
    require_agreement(np.fromfile(folder / "output", np.float32)[None], case)
    return float(first) - start, float(median_ms)


def report(record: dict[str, Any]) -> list[Table | str]:
    medians = {name: statistics.median(times) for name, times in record["run_ms"].items()}
    starts = ["First result, s", "After idling, s"]
    rows = [["ResNet-50", "KB beyond the weights", *starts, "Time over `taper bench`'s"]]
    rows += [
        [
            f"`--weights {place}`",
            f"{record['bytes'][place] / 1e3:.0f}",
            f"{statistics.median(record['first_s'][place]):.3f}",
            f"{statistics.median(record['first_after_idling_s'][place]):.3f}",
            f"{medians[place] / medians['bench']:.2f}",
        ]
        for place in PLACES
    ]
    return [rows]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of runs in each round")
    options = parser.parse_args()

    case = prepare("resnet50", 1)
    (source,) = input_files(case)
    np.load(source).tofile(case / "input.raw")
    built = {place: build(case, place, options.threads) for place in PLACES}
    flags = ("--threads", options.threads, "--seconds", options.seconds, "--json")
    first_s: dict[str, list[float]] = {place: [] for place in PLACES}
    idle_s: dict[str, list[float]] = {place: [] for place in PLACES}
    run_ms: dict[str, list[float]] = {name: [] for name in ("bench", *PLACES)}
    for _ in range(options.rounds):
        timed = json.loads(run(TAPER, "bench", case / "model.pt2", source, *flags))
        run_ms["bench"].append(timed["median_ms"])
        for place, (folder, _) in built.items():
            time.sleep(IDLE_SECONDS)
            idle_s[place].append(call(case, folder, 0)[0])
            first, median_ms = call(case, folder, options.seconds)
            first_s[place].append(first)
            run_ms[place].append(median_ms)

    sizes = {place: size for place, (_, size) in built.items()}
    record = {"bytes": sizes, "first_s": first_s, "first_after_idling_s": idle_s, "run_ms": run_ms}
    print_report(report(record))
    save_results(options, "standalone", record)


if __name__ == "__main__":
    try:
        main()
    except RunError as error:
        sys.exit(str(error))
