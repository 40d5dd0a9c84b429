"""300 steps of quantization-aware training on the demo's depthwise net, by taper and by torchao,
judged by PyTorch on Fashion-MNIST's test set. taper also trains 4 bits with no labels, with and
without mixed precision. Fails if taper ends over 0.3 points below float."""

import argparse
import json
import os
import runpy
import statistics
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import torchao_peer
from common import CACHE, ROOT, TAPER, Table, print_report, run, save_results, writing

MODEL = ROOT / "examples" / "fashion" / "model.pt2"
RECIPE = runpy.run_path(str(MODEL.with_name("train.py")))
FOLDER = CACHE / "accuracy" / "fashion"
STEPS, BATCH, SEEDS = 300, 64, (0, 1, 2)
RATE = 1e-4  # taper's default, which torchao gets too
MOST_POINTS_LOST = 0.3

Split = tuple[Tensor, Tensor]


def read_split(folder: Path, name: str) -> Split:
    pictures, labels = RECIPE["read_split"](folder, name)
    return pictures / 255, labels


def accuracy(model: nn.Module, test: Split) -> float:
    logits = torchao_peer.logits_of(model, test[0].split(100))
    return 100 * float((logits.argmax(1) == test[1]).double().mean())


def by_taper(data: str, seed: int, test: Split, *flags: object) -> tuple[float, int]:
    """The accuracy, and how many layers were widened."""
    target = FOLDER / "taper.pt2"
    flags += ("--steps", STEPS, "--batch", BATCH, "--seed", seed, "--json")
    report = json.loads(
        run(TAPER, "quantize", MODEL, "--data", FOLDER / data, "-o", target, *flags)
    )
    widened = sum(layer["widened"] is not None for layer in report["layers"])
    return accuracy(torch.export.load(target).module(), test), widened


def by_torchao(bits: int, seed: int, train: Split, test: Split) -> float:
    path = FOLDER / f"torchao{bits}-{seed}.txt"
    if not path.exists():
        model = RECIPE["Classifier"]()
        model.load_state_dict(torch.export.load(MODEL).state_dict)
        torch.manual_seed(seed)
        chosen = torch.randperm(len(train[1]))[: STEPS * BATCH].view(STEPS, BATCH)
        batches = [(train[0][rows], train[1][rows]) for rows in chosen]
        with writing(path) as partial:
            result = accuracy(torchao_peer.trained(model, batches, bits, RATE), test)
            partial.write_text(str(result))
    return float(path.read_text())


def misses(record: dict[str, Any]) -> list[str]:
    return [
        f"{row['bits']} bits by {row['by']}"
        for row in record["rows"]
        if row["by"] != "torchao"
        and statistics.mean(row["scores"]) < record["float"] - MOST_POINTS_LOST
    ]


def report(record: dict[str, Any]) -> list[Table | str]:
    exact = record["float"]
    rows = [["Weights", "By", "Top-1 of each seed, %", "Mean against float", "Layers widened"]]
    for row in record["rows"]:
        scores = ", ".join(f"{score:.2f}" for score in row["scores"])
        change = f"{statistics.mean(row['scores']) - exact:+.2f}"
        widened = ", ".join(map(str, row["widened"]))
        rows.append([f"{row['bits']} bits", row["by"], scores, change, widened])
    missed = "; ".join(misses(record))
    verdict = f"**The target is missed** at {missed}." if missed else "taper meets the target."
    return [rows, f"The float model's top-1 is {exact:.2f}%. {verdict}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.set_defaults(output=CACHE, threads=len(os.sched_getaffinity(0)), rounds=len(SEEDS))
    options = parser.parse_args()
    train, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    with writing(FOLDER / "train.npz") as partial:
        np.savez(partial, x=train[0].numpy(), y=train[1].numpy())
    with writing(FOLDER / "unlabelled.npz") as partial:
        np.savez(partial, x=train[0].numpy())

    rows = []

    def add_taper(bits: int, who: str, data: str, *flags: str) -> None:
        runs = [by_taper(data, seed, test, "--weight-bits", bits, *flags) for seed in SEEDS]
        scores, widened = zip(*runs, strict=True)
        rows.append({"bits": bits, "by": who, "scores": scores, "widened": widened})

    for bits in (8, 4):
        # Unchecked, so that it is training that is measured, however it ends.
        add_taper(bits, "taper", "train.npz", "--no-check")
        scores = [by_torchao(bits, seed, train, test) for seed in SEEDS]
        rows.append({"bits": bits, "by": "torchao", "scores": scores, "widened": []})
    add_taper(4, "taper, no labels", "unlabelled.npz")
    add_taper(4, "taper, no labels or widening", "unlabelled.npz", "--no-mixed-precision")
    versions = {package: metadata.version(package) for package in ("torch", "torchao")}
    exact = accuracy(torch.export.load(MODEL).module(), test)
    record = {"versions": versions, "float": exact, "rows": rows}
    print_report(report(record))
    save_results(options, "accuracy_fashion", record)
    sys.exit(bool(misses(record)))


if __name__ == "__main__":
    main()
