"""Trains on one rank and on several, each of one thread, in turns. The one rank takes the same
global batches, and also batches of one shard's size."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from cases import CASES
from common import TAPER, make_parser, print_table, run, save_results
from training import MOMENTUM, RATE, TOLERANCE, prepare

TARGET = 1.7  # for two ranks on ResNet-18
# This machine alone, through shared memory.
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "plm", "isolated"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"]
MPIRUN += ["--allow-run-as-root"] if os.geteuid() == 0 else []


def turn(
    folder: Path, options: argparse.Namespace, ranks: int, batch: int, sync_bn: bool
) -> dict[str, Any]:
    log = folder / "ranks.jsonl"
    command = [
        "train",
        folder / "model.pt2",
        "--data",
        folder / "data.npz",
        *["--sync-bn"] * sync_bn,
    ]
    command += ["-o", folder / "trained.safetensors", "--log", log, "--json", "--no-shuffle"]
    command += ["--resize"]  # the export fixed the whole batch, and a rank takes a part
    settings = ["--optimizer", "sgd", "--lr", RATE, "--momentum", MOMENTUM]
    settings += ["--threads", options.threads, "--batch", batch]
    steps = options.warm_up + options.steps
    result = json.loads(run(*MPIRUN, "-n", ranks, TAPER, *command, *settings, "--steps", steps))
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if "ms" in line]
    return {
        "step_ms": statistics.median(line["ms"] for line in lines[options.warm_up :]),
        "first_loss": lines[0]["loss"],
        "exchanged_bytes": result["exchanged_bytes"],
    }


def measure(options: argparse.Namespace) -> list[dict[str, Any]]:
    folder = prepare(options.case, options.batch)
    ranks, batch = options.ranks, options.batch
    setups = [
        (1, batch, False),
        (1, -(-batch // ranks), False),
        (ranks, batch, False),
        (ranks, batch, True),
    ]
    turns: list[list[dict[str, Any]]] = [[] for _ in setups]
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for place in range(len(setups)):
            which = (number + place) % len(setups)
            turns[which].append(turn(folder, options, *setups[which]))
    return [
        {
            "ranks": setup[0],
            "batch": setup[1],
            "sync_bn": setup[2],
            "step_ms": statistics.median(each["step_ms"] for each in done),
            "rounds_ms": [each["step_ms"] for each in done],
            "first_loss": done[0]["first_loss"],
            "exchanged_bytes": done[0]["exchanged_bytes"],
        }
        for setup, done in zip(setups, turns, strict=True)
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(rounds=3, threads=1)
    parser.add_argument("--case", choices=CASES, default="resnet18")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=32, help="of all ranks together")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a turn")
    parser.add_argument("--warm-up", type=int, default=2, help="steps before those")
    options = parser.parse_args()
    alone, _, shared, synced = runs = measure(options)
    rows = [
        [
            CASES[options.case].title,
            "batch",
            "ms a step",
            "samples/s",
            "over the first",
            "bytes exchanged",
        ]
    ]
    for each in runs:
        name = f"{each['ranks']} rank" + "s" * (each["ranks"] > 1) + ", --sync-bn" * each["sync_bn"]
        speeds = [f"{each['step_ms']:.0f}", f"{1e3 * each['batch'] / each['step_ms']:.1f}"]
        gain = alone["step_ms"] / each["step_ms"] * each["batch"] / options.batch
        rows.append(
            [name, str(each["batch"]), *speeds, f"{gain:.2f}x", f"{each['exchanged_bytes']:,}"]
        )
    print_table(rows)
    setting = {"versions": {"torch": torch.__version__}, "batch": options.batch}
    save_results(options, "data_parallel", setting | {"case": options.case, "runs": runs})
    if not abs(synced["first_loss"] - alone["first_loss"]) <= TOLERANCE * alone["first_loss"]:
        sys.exit(f"the first loss is {synced['first_loss']}, and {alone['first_loss']} on one rank")
    has_target = (options.case, options.ranks, options.threads) == ("resnet18", 2, 1)
    if has_target and alone["step_ms"] < TARGET * shared["step_ms"]:
        sys.exit(f"two ranks are less than {TARGET} times as fast as one")


if __name__ == "__main__":
    main()
