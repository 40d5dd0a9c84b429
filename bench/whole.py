"""Whole models, from a picture or a waveform to the final answer, in taper and in ONNX Runtime.
It fails if taper's answer is not eager PyTorch's."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import CACHE, TAPER, TOLERANCE, Table, make_parser, print_report, save_results, writing

CASES = {
    "SSDLite": "whole_detectors.ssdlite",
    "Faster R-CNN": "whole_detectors.faster_rcnn",
    "Log-mel and Whisper's encoder": "whole_audio.log_mel_whisper",
    "wav2vec2 and CTC decoding": "whole_audio.wav2vec2_ctc",
    "Mixture of experts": "whole_experts.mixture",
}
CALLS_A_TURN = 5

Record = dict[str, Any]
Runtime = Callable[[list[np.ndarray]], Sequence[np.ndarray]]


def prepare(maker: str, folder: Path) -> None:
    """Writes the case for both runtimes, with its inputs and eager's answer."""
    import torch
    from torch.utils._pytree import tree_leaves

    source, name = maker.split(".")
    module, inputs = getattr(importlib.import_module(source), name)()
    with torch.no_grad():
        answer = tree_leaves(module(*inputs))
    with writing(folder / "model.pt2") as partial:
        torch.export.save(torch.export.export(module, inputs), partial)
    with writing(folder / "model.onnx") as partial:
        twin = module.for_onnx() if hasattr(module, "for_onnx") else module
        torch.onnx.export(twin, inputs, partial, dynamo=False, opset_version=20)
    np.savez(folder / "inputs.npz", *(x.numpy() for x in inputs))
    np.savez(folder / "answer.npz", *(y.numpy() for y in answer))


def in_taper(folder: Path, threads: int) -> Runtime:
    sys.path.insert(0, str(TAPER.parent / "python"))
    model = importlib.import_module("taper").load(folder / "model.pt2", threads=threads)

    def call(inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        result = model(*inputs)
        return [result] if isinstance(result, np.ndarray) else list(result)

    return call


def in_onnx_runtime(folder: Path, threads: int) -> Runtime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


def in_order_of(answer: list[np.ndarray], found: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Two detections whose scores differ by a rounding may change places."""
    (boxes, _, labels), (own_boxes, _, own_labels) = answer, found
    apart = np.abs(own_boxes - boxes[:, None]).max(2) + (own_labels != labels[:, None])
    return [array[apart.argmin(1)] for array in found]


def agrees(found: Sequence[np.ndarray], answer: list[np.ndarray]) -> bool:
    if [array.shape for array in found] != [array.shape for array in answer]:
        return False
    found = in_order_of(answer, found) if len(answer) > 1 else found
    pairs = zip(found, answer, strict=True)
    return all(np.linalg.norm(a - b) <= TOLERANCE * np.linalg.norm(b) for a, b in pairs)


def measure(maker: str, threads: int, rounds: int) -> Record:
    folder = CACHE / "whole" / maker
    if not (folder / "answer.npz").exists():
        prepare(maker, folder)
    inputs = list(np.load(folder / "inputs.npz").values())
    answer = list(np.load(folder / "answer.npz").values())
    runtimes = {"taper": in_taper(folder, threads), "peer": in_onnx_runtime(folder, threads)}
    record: Record = {
        name: {"agrees": agrees(call(inputs), answer), "ms": []} for name, call in runtimes.items()
    }
    for _ in range(rounds):
        for name, call in runtimes.items():
            time.sleep(0.2)  # until the threads of the one before have stopped spinning
            for _ in range(CALLS_A_TURN):
                start = time.perf_counter()
                call(inputs)
                record[name]["ms"].append(1e3 * (time.perf_counter() - start))
    return record


def report(record: Record) -> list[Table | str]:
    rows = [["Median ms", "taper", "ONNX Runtime", "Speed-up", "With eager's answer"]]
    for name, case in record["cases"].items():
        own, peer = (statistics.median(case[runtime]["ms"]) for runtime in ("taper", "peer"))
        right = [label for label, row in case.items() if row["agrees"]]
        who = "both" if len(right) == len(case) else " ".join(right) or "neither"
        rows.append([name, f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}x", who])
    return [rows]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    os.environ["TAPER_CACHE"] = str(CACHE / "taper")
    cases = {name: measure(CASES[name], options.threads, options.rounds) for name in options.cases}
    versions = {"onnxruntime": importlib.import_module("onnxruntime").__version__}
    record = {"cases": cases, "versions": versions}
    print_report(report(record))
    save_results(options, "whole", record)
    sys.exit(not all(case["taper"]["agrees"] for case in cases.values()))


if __name__ == "__main__":
    main()
