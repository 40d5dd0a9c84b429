#!/usr/bin/env python3
"""Times layers of many shapes under many tiles, to measure the rates of the GPU's cost model.
It prints how far each default schedule is from the fastest that was tried."""

import argparse
import json
import math
import subprocess
from pathlib import Path
from typing import Any

Layer = tuple[str, str]  # a title, and a graph as text


def operand(number: int, kind: str, dtype: str, shape: list[int], order: list[int]) -> str:
    """Three nodes, of which the last is the operand."""
    wide = "i32" if dtype in ("u8", "i8") else "f32"
    return (
        f'%{number} = {kind} "x{number}" {dtype}{shape}\n'
        f"%{number + 1} = permute(%{number}) order={order}\n"
        f"%{number + 2} = cast(%{number + 1}) dtype={wide}\n"
    )


def operands(dtype: str, x: list[int], x_order: list[int], w: list[int], w_order: list[int]) -> str:
    first = operand(0, "input", "u8" if dtype == "i8" else dtype, x, x_order)
    return first + operand(3, "weight", dtype, w, w_order)


def linear(dtype: str, rows: int, depth: int, columns: int) -> Layer:
    text = operands(dtype, [rows, depth], [0, 1], [columns, depth], [1, 0])
    text += f"%6 = matmul(%2, %5)\n%7 = cast(%6) dtype={dtype}\n"
    return f"{dtype} {rows} x {depth} x {columns}", text


def convolution(
    dtype: str, batch: int, side: int, inputs: int, outputs: int, size: int = 3
) -> Layer:
    stride, pad = 1 + size // 7, [size // 2] * 2
    x, w = [batch, side, side, inputs], [outputs, inputs, size, size]
    text = operands(dtype, x, [0, 3, 1, 2], w, [0, 1, 2, 3])
    text += f"%6 = conv(%2, %5) stride={[stride] * 2} before={pad} after={pad}\n"
    text += f"%7 = permute(%6) order=[0, 2, 3, 1]\n%8 = cast(%7) dtype={dtype}\n"
    return f"{dtype} convolution of {x} to {outputs}", text


def weight_gradient(batch: int, side: int, channels: int) -> Layer:
    x = [batch, side, side, channels]
    text = operands("f32", x, [0, 3, 1, 2], [channels, channels, 3, 3], [0, 1, 2, 3])
    text += operand(6, "input", "f32", x, [0, 3, 1, 2])
    text += "%9 = correlate(%2, %5, %8) before=[1, 1] after=[1, 1]\n"
    return f"f32 weight gradient of {x}", text


def lstm(batch: int, width: int, flag: str = "") -> Layer:
    text = f'%0 = input "x" f32[2, {batch}, 8]\n%1 = input "h" f32[{batch}, {width}]\n'
    text += f'%2 = weight "a" f32[{4 * width}, 8]\n%3 = weight "b" f32[{4 * width}, {width}]\n'
    text += f"%4 = rnn(%0, %1, %1, %2, %3, _, _, _) cell=lstm {flag}\n"
    return f"LSTM step {batch} x {width} {flag}", text


def layers() -> tuple[list[Layer], list[Layer]]:
    """Those that are exact, and those for TF32."""
    stages = [(56, 64), (28, 128), (14, 256), (7, 512)]
    products = [(side * side, c * a, c * (5 - a)) for side, c in stages for a in (1, 4)]
    products += [(128, 768, 768), (128, 768, 3072), (128, 3072, 768), (1, 2048, 1000)]
    products += [(512, 1024, 1024), (8192, 384, 1536), (4096, 4096, 4096)]
    exact = [linear("f16", *sizes) for sizes in products]
    exact += [convolution("f16", 1, side, c, c) for side, c in stages]
    exact += [convolution("f16", 1, 224, 3, 64, 7), convolution("f16", 32, 28, 128, 128)]
    exact += [linear("i8", 128, 768, 3072), linear("i8", 4096, 1024, 1024)]
    exact += [linear("f32", *sizes) for sizes in products[1:11:3]]
    exact += [convolution("f32", batch, 14, 256, 256) for batch in (1, 32)]
    exact += [weight_gradient(32, 28, 128), lstm(8, 512), lstm(8, 512, "operands=f16")]
    rounded = [convolution("f32", 32, side, c, c) for side, c in stages[::3]]
    rounded += [weight_gradient(32, side, c) for side, c in stages[::3]]
    return exact, [*rounded, convolution("f32", 32, 224, 3, 64, 7), linear("f32", 128, 768, 3072)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--samples", type=int, default=40, help="schedules for each layer (40)")
    parser.add_argument("--output", type=Path, default="rates.jsonl", help="for every timing")
    options = parser.parse_args()
    exact, rounded = layers()
    words = [Path(__file__).with_name("time_tiles"), options.target, str(options.samples)]
    words += [*(text for _, text in exact), "--tf32", *(text for _, text in rounded)]
    with options.output.open("w") as output:
        subprocess.run(words, stdout=output, check=True)
    timings: dict[int, list[dict[str, Any]]] = {}
    for line in map(json.loads, options.output.read_text().splitlines()):
        timings.setdefault(line["graph"], []).append(line)
    titles = [title for title, _ in exact] + [f"{title}, TF32" for title, _ in rounded]
    logs = []
    for index, (usual, *others) in timings.items():
        best = min([usual, *others], key=lambda line: line["us"])
        logs.append(math.log(usual["us"] / best["us"]))
        print(f"{titles[index]}: {usual['us']:.1f} us, and {best['us']:.1f} by {best['schedule']}")
    print(f"The defaults take {math.exp(sum(logs) / len(logs)):.3f} times as long as the fastest.")


if __name__ == "__main__":
    main()
