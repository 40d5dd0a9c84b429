"""How time and memory grow with attention's length, a model's depth, its nodes and its bytes."""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cases import save_case
from common import (
    CACHE,
    TAPER,
    RunError,
    input_files,
    make_parser,
    peak_bytes,
    print_table,
    require_agreement,
    run,
    save_results,
    seconds_of,
)

HEADS, HEAD_SIZE = 4, 64


class Attention(nn.Module):
    def __init__(self, written_out: bool) -> None:
        super().__init__()
        self.written_out = written_out

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.written_out:
            return (query @ key.transpose(-1, -2) / HEAD_SIZE**0.5).softmax(-1) @ value
        return nn.functional.scaled_dot_product_attention(query, key, value)


def checked_command(
    name: str, model: nn.Module, inputs: tuple[Tensor, ...], threads: int
) -> tuple[object, ...]:
    """Exports a model, and returns a `taper run` that has been seen to give eager's output."""
    folder = CACHE / "scaling" / name
    save_case(folder, model.eval(), inputs)
    command = (TAPER, "run", folder / "model.pt2", *input_files(folder), "--threads", threads)
    run(*command, "-o", folder / "output.npz")
    require_agreement(np.load(folder / "output.npz")["out0"], folder)
    return command


def attention_memory(options: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    rows = [["Attention", "length", "peak MB", "operands and result, MB", "score matrix, MB"]]
    for form in ("one operator", "written out"):
        for length in options.lengths:
            inputs = tuple(torch.randn(3, 1, HEADS, length, HEAD_SIZE))
            model = Attention(written_out=form == "written out")
            peak = peak_bytes(*checked_command("attention", model, inputs, options.threads))
            results.append({"form": form, "length": length, "peak_bytes": peak})
            sizes = (peak, 4 * inputs[0].nbytes, HEADS * length**2 * inputs[0].itemsize)
            rows.append([form, str(length), *(f"{size / 1e6:.1f}" for size in sizes)])
    print_table(rows)
    return results


def compile_time(options: argparse.Namespace) -> list[dict[str, Any]]:
    """The model is narrow, so that compiling outweighs loading and running."""
    results = []
    rows = [["Transformer layers", "empty cache, s", "filled cache, s"]]
    width = HEADS * 16
    for layers in options.layers:
        model = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, HEADS, 4 * width) for _ in range(layers))
        )
        command = checked_command("layers", model, (torch.randn(32, 1, width),), options.threads)
        cold, warm = [], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory(dir=CACHE) as cache:
                cold.append(seconds_of(*command, cache=Path(cache)))
                warm.append(seconds_of(*command, cache=Path(cache)))
        cold_s, warm_s = statistics.median(cold), statistics.median(warm)
        results.append({"layers": layers, "cold_s": cold_s, "warm_s": warm_s})
        rows.append([str(layers), f"{cold_s:.3f}", f"{warm_s:.3f}"])
    print_table(rows)
    return results


class Block(nn.Linear):
    """Ten calls, of which one is a product."""

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x).tanh().view(-1, 2, 4).transpose(1, 2).softmax(-1).flatten(1)
        return (x + y * 0.1).sin().clamp(-0.9, 0.9)


def cost_of(command: tuple[object, ...], rounds: int) -> dict[str, float]:
    """Of a whole process, with a filled cache."""
    seconds = statistics.median(seconds_of(*command) for _ in range(rounds))
    return {"seconds": seconds, "peak_bytes": peak_bytes(*command)}


def graph_size(options: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    rows = [["Nodes", "a run, s", "peak MB"]]
    for nodes in options.nodes:
        model = nn.Sequential(*(Block(8, 8) for _ in range(nodes // 10)))
        command = checked_command(f"nodes-{nodes}", model, (torch.randn(4, 8),), options.threads)
        cost = cost_of(command, options.rounds)
        results.append({"nodes": nodes} | cost)
        rows.append([str(nodes), f"{cost['seconds']:.3f}", f"{cost['peak_bytes'] / 1e6:.0f}"])
    print_table(rows)
    return results


def file_size(options: argparse.Namespace) -> list[dict[str, Any]]:
    """The last layers of a file over 4 GB lie where only zip64 can point."""
    results = []
    rows = [["File, MB", "a run, s", "peak MB"]]
    width = 4096
    for gigabytes in options.gigabytes:
        layers = round(gigabytes * 1e9 / (4 * width**2))
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        for weight in model.parameters():
            weight.data *= 3**0.5  # so that the values keep their size
        command = checked_command("file", model, (torch.randn(1, width),), options.threads)
        del model
        size = (CACHE / "scaling/file/model.pt2").stat().st_size
        cost = cost_of(command, options.rounds)
        shutil.rmtree(CACHE / "scaling/file")
        results.append({"file_bytes": size} | cost)
        rows.append(
            [f"{size / 1e6:.0f}", f"{cost['seconds']:.2f}", f"{cost['peak_bytes'] / 1e6:.0f}"]
        )
    print_table(rows)
    return results


PARTS = {
    "attention": attention_memory,
    "compile": compile_time,
    "nodes": graph_size,
    "file": file_size,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 5120])
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--nodes", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.47, 4.7])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    torch.manual_seed(0)
    results = {part: PARTS[part](options) for part in options.parts}
    save_results(options, "scaling", results)


if __name__ == "__main__":
    try:
        main()
    except RunError as error:
        sys.exit(str(error))
