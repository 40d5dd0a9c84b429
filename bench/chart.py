"""The chart of compare.py's results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from common import processor

COLOURS = {
    "taper": "#d95f02",
    "eager": "#c6c6c6",
    "inductor": "#8c96a3",
    "onnxruntime": "#6baed6",
    "openvino": "#2b6ca3",
}


def plot(results: list[dict[str, Any]], runtimes: list[str], threads: int, path: Path) -> None:
    """A group of bars for each case: speed as a multiple of the fastest peer's."""
    figure = Figure(figsize=(max(7, 1.8 * len(results)), 4), layout="constrained")
    axes = figure.subplots()
    width = 0.85 / len(runtimes)
    for column, runtime in enumerate(runtimes):
        speeds = []
        for result in results:
            times = result["best_ms"]
            peers = [time for name, time in times.items() if name != "taper"]
            speeds.append(min(peers or times.values()) / times[runtime] if runtime in times else 0)
        offset = (column - (len(runtimes) - 1) / 2) * width
        places = [index + offset for index in range(len(results))]
        bars = axes.bar(places, speeds, width, label=runtime, color=COLOURS[runtime])
        axes.bar_label(bars, [f"{speed:.2f}" if speed else "n/a" for speed in speeds], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.5, zorder=0)
    axes.set_xticks(range(len(results)), [f"{r['title']}\nbatch {r['batch']}" for r in results])
    axes.set_ylabel("speed over the fastest peer's")
    axes.set_title(f"{threads} threads, {processor()} (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(runtimes), frameon=False)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")
