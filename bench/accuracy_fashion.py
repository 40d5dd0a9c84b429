"""300 steps of quantization-aware training on the demo's depthwise net, by taper and by torchao,
judged by PyTorch on Fashion-MNIST's test set. Fails if taper ends over 0.3 points below float."""

import argparse
import runpy
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import torchao_peer
from common import CACHE, ROOT, TAPER, print_table, run, writing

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


def by_taper(bits: int, seed: int, test: Split) -> float:
    target = FOLDER / f"int{bits}-{seed}.pt2"
    flags: tuple[object, ...] = (
        "--steps",
        STEPS,
        "--batch",
        BATCH,
        "--weight-bits",
        bits,
        "--seed",
        seed,
    )
    flags += ("--no-check",)  # so that it is training that is measured, however it ends
    run(TAPER, "quantize", MODEL, "--data", FOLDER / "train.npz", "-o", target, *flags)
    return accuracy(torch.export.load(target).module(), test)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    train, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    with writing(FOLDER / "train.npz") as partial:
        np.savez(partial, x=train[0].numpy(), y=train[1].numpy())

    exact = accuracy(torch.export.load(MODEL).module(), test)
    rows = [["Weights", "By", *(f"Seed {seed}" for seed in SEEDS), "Mean", "Against float"]]
    missed = []
    for bits in (8, 4):
        ours = [by_taper(bits, seed, test) for seed in SEEDS]
        theirs = [by_torchao(bits, seed, train, test) for seed in SEEDS]
        for who, scores in (("taper", ours), ("torchao", theirs)):
            mean = statistics.mean(scores)
            cells = [f"{score:.2f}" for score in (*scores, mean)]
            rows.append([f"{bits} bits", who, *cells, f"{mean - exact:+.2f}"])
        if statistics.mean(ours) < exact - MOST_POINTS_LOST:
            missed.append(f"{bits} bits")
    print(f"float: {exact:.2f}%")
    print_table(rows)
    sys.exit(f"missed the target at {' and '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
