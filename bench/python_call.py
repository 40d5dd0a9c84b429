"""What Python adds to a run: the time of a call through the package, less that of the same run in
`taper bench`, on models so small that little else is left."""

import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from common import CACHE, TAPER, make_parser, print_table, run, save_results, writing

sys.path.insert(0, str(TAPER.parent / "python"))
import taper

CALLS = 20000


class Several(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Sequence[torch.Tensor]:
        return a * b, b + c


def microseconds(model: taper.Model, inputs: Sequence[Any]) -> float:
    """The median of single calls, as `taper bench` takes it. It includes reading the clock."""
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        model(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    options = make_parser(__doc__).parse_args()
    os.environ["TAPER_CACHE"] = str(CACHE / "taper")
    cases = {"1 input, 1 output": (torch.nn.Linear(8, 8), 1), "3 inputs, 2 outputs": (Several(), 3)}
    results = {}
    for name, (module, count) in cases.items():
        tensors = tuple(torch.randn(2, 8) for _ in range(count))
        path = CACHE / f"python-call-{count}.pt2"
        with writing(path) as partial:
            torch.export.save(torch.export.export(module, tensors), partial)
        model = taper.load(path, threads=options.threads)
        bench = (TAPER, "bench", path, "--runs", CALLS, "--threads", options.threads, "--json")
        rounds = [
            (
                json.loads(run(*bench))["median_ms"] * 1e3,
                microseconds(model, [tensor.numpy() for tensor in tensors]),
                microseconds(model, tensors),
            )
            for _ in range(options.rounds)
        ]
        alone, numpy, with_torch = map(statistics.median, zip(*rounds, strict=True))
        results[name] = {"run": alone, "numpy": numpy - alone, "torch": with_torch - alone}
    rows = [[name, *(f"{us:.1f}" for us in times.values())] for name, times in results.items()]
    print_table([["Median µs", "The run", "Added with NumPy", "Added with torch"], *rows])
    save_results(options, "python_call", {"median_us": results})


if __name__ == "__main__":
    main()
