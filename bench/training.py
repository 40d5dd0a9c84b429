"""Times a training step in taper, eager PyTorch and torch.compile, in turns, with peak memory;
and a step of quantization-aware training in taper and torchao."""

import argparse
import json
import statistics
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cases import CASES, SequenceClassifier
from common import (
    CACHE,
    TAPER,
    RunError,
    Table,
    make_parser,
    print_report,
    run,
    save_results,
    writing,
)

NAMES = ["resnet18", "mobilenet_v2", "minilm", "lstm", "resnet18_qat", "mobilenet_v2_qat"]
PEERS = {"eager": "Eager", "compile": "`torch.compile`", "torchao": "torchao"}
BATCHES = 2
RATE, MOMENTUM, WEIGHT_DECAY = 0.001, 0.9, 0.0001
# Where no dropout makes it random, the first loss must be this near eager's.
TOLERANCE = 1e-3
# Without these, glibc returns large tensors to the kernel, and a peer faults them in on every step.
KEEP_MEMORY = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"]


def prepare(name: str, batch: int) -> Path:
    """The folder with module.pt, its train-mode export model.pt2, and data.npz."""
    folder = CACHE / f"torch-{torch.__version__}" / f"{name}-training-batch{batch}"
    if (folder / "data.npz").exists():
        return folder
    torch.manual_seed(0)
    model, inputs = CASES[name].model().eval(), CASES[name].inputs(BATCHES * batch)
    example = tuple(tensor[:batch].clone() for tensor in inputs)
    with torch.no_grad():
        output = model(*example)
    if output.dim() == 3:
        model = SequenceClassifier(model, output.shape[-1], 10)
    with writing(folder / "module.pt") as partial:
        torch.save(model.train(), partial)
    program = torch.export.export(model, example)
    torch.export.save(program, folder / "model.pt2")
    names = map(str, program.graph_signature.user_inputs)
    arrays: dict[str, Any] = {key: x.numpy() for key, x in zip(names, inputs, strict=True)}
    with writing(folder / "data.npz") as partial:
        np.savez(partial, **arrays, y=torch.randint(10, (BATCHES * batch,)).numpy())
    return folder


def turn_of_taper(folder: Path, options: argparse.Namespace, quantizes: bool) -> dict[str, Any]:
    log = folder / "log.jsonl"
    count = options.warm_up + options.steps
    if quantizes:  # without the freezes, which make steps cheaper
        command = ["quantize", "-o", folder / "int8.pt2", "--schedule", "constant", "--no-check"]
        command += ["--freeze-norms-after", count, "--freeze-observers-after", count]
    else:
        command = ["train", "-o", folder / "trained.safetensors"]
    command += [folder / "model.pt2", "--data", folder / "data.npz"]
    command += ["--log", log, "--json", "--no-shuffle"]
    settings = ["--optimizer", "sgd", "--lr", RATE, "--momentum", MOMENTUM]
    settings += ["--weight-decay", WEIGHT_DECAY, "--threads", options.threads]
    steps = ["--batch", options.batch, "--steps", count]
    result = json.loads(run(TAPER, *command, *settings, *steps))
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if "ms" in line]
    return {
        "times_ms": [line["ms"] for line in lines],
        "first_loss": lines[0]["loss"],
        "peak_bytes": result["peak_resident_bytes"],
    }


def turn_of_peer(
    peer: str, folder: Path, options: argparse.Namespace, keep_memory: bool = True
) -> dict[str, Any]:
    settings = {"peer": peer, "threads": options.threads, "batch": options.batch}
    settings |= {"steps": options.warm_up + options.steps}
    settings |= {"sgd": {"lr": RATE, "momentum": MOMENTUM, "weight_decay": WEIGHT_DECAY}}
    variables = [f"OMP_NUM_THREADS={options.threads}", *(KEEP_MEMORY if keep_memory else [])]
    variables += [f"TORCHINDUCTOR_CACHE_DIR={folder / 'inductor'}"]
    script = Path(__file__).with_name("training_peer.py")
    output = run("env", *variables, sys.executable, script, folder, json.dumps(settings))
    return json.loads(output.splitlines()[-1])


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    model, quantizes = name.removesuffix("_qat"), name.endswith("_qat")
    folder = prepare(model, options.batch)
    runtimes = ["taper", *(peer for peer in options.peers if (peer == "torchao") == quantizes)]
    turns: dict[str, list[dict[str, Any]]] = {runtime: [] for runtime in runtimes}
    failures: dict[str, str] = {}
    for turn in range(options.rounds):
        first = turn % len(runtimes)
        for runtime in runtimes[first:] + runtimes[:first]:
            print(f"{name}: round {turn + 1} of {options.rounds}: {runtime}", file=sys.stderr)
            try:
                if runtime == "taper":
                    turns[runtime].append(turn_of_taper(folder, options, quantizes))
                elif runtime not in failures:
                    turns[runtime].append(turn_of_peer(runtime, folder, options))
            except RunError as error:
                failures[runtime] = str(error).splitlines()[-1]

    runs = {}
    for runtime in (runtime for runtime in runtimes if runtime not in failures):
        rounds = [statistics.median(turn["times_ms"][options.warm_up :]) for turn in turns[runtime]]
        # Keeping memory makes a peer faster and larger, so it gets the better of each.
        extra = [] if runtime == "taper" else [turn_of_peer(runtime, folder, options, False)]
        runs[runtime] = {
            "step_ms": statistics.median(rounds),
            "rounds_ms": rounds,
            "first_loss": turns[runtime][0]["first_loss"],
            "peak_bytes": min(turn["peak_bytes"] for turn in turns[runtime] + extra),
        }
    if "taper" in runs and "eager" in runs and not turns["eager"][0]["has_dropout"]:
        ours, theirs = runs["taper"]["first_loss"], runs["eager"]["first_loss"]
        if not abs(ours - theirs) <= TOLERANCE * abs(theirs):
            failures["taper"] = f"its first loss is {ours}, and eager's is {theirs}"
            del runs["taper"]
    title = CASES[model].title + ", QAT" * quantizes
    return {"case": name, "title": title, "runs": runs, "failures": failures}


def report(record: dict[str, Any]) -> list[Table | str]:
    tried = {name for result in record["cases"] for name in (*result["runs"], *result["failures"])}
    peers = [peer for peer in PEERS if peer in tried]
    heading = f"Batch {record['batch']}: median ms (peak MiB)"
    rows = [[heading, "taper", *(PEERS[peer] for peer in peers), "Speed-up"]]
    for result in record["cases"]:
        runs, row = result["runs"], [result["title"]]
        for runtime in ("taper", *peers):
            entry = runs.get(runtime)
            absent = "failed" if runtime in result["failures"] else ""
            row.append(f"{entry['step_ms']:.0f} ({entry['peak_bytes'] >> 20})" if entry else absent)
        fastest = min((runs[peer]["step_ms"] for peer in peers if peer in runs), default=0)
        ours = runs.get("taper")
        rows.append([*row, f"{fastest / ours['step_ms']:.2f}" if ours and fastest else ""])
    return [rows]


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a turn")
    parser.add_argument("--warm-up", type=int, default=2, help="steps before those")
    options = parser.parse_args()
    results = [measure(name, options) for name in options.cases]
    packages = ["torch", "torchao"] if "torchao" in options.peers else ["torch"]
    versions = {package: metadata.version(package) for package in packages}
    record = {"versions": versions, "batch": options.batch, "cases": results}
    print_report(report(record))
    for result in results:
        for runtime, failure in result["failures"].items():
            print(f"{result['case']}: {runtime}: {failure}")
    save_results(options, "training", record)
    sys.exit(any("taper" not in result["runs"] for result in results))


if __name__ == "__main__":
    main()
