"""The other quantizers, and the process in which one of them quantizes and runs one model.

Usage: accuracy_peers.py METHOD MODEL FOLDER THREADS. It leaves the judged samples' outputs in
METHOD.npz, and in METHOD.json either the model's file and relative size or why it failed.

ONNX Runtime and OpenVINO get a graph with fixed sizes and a batch of 1, which suits them best.
"""

import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from accuracy_models import SUBJECTS, Arrays, Subject, batches, outputs_of, save_outputs
from common import TOLERANCE, RunError, writing
from peers import onnxruntime_session, openvino_request, turn_telemetry_off

Model = Callable[..., object]


@dataclass(frozen=True)
class Job:
    subject: Subject
    folder: Path
    stem: Path  # of the quantized model's files
    threads: int
    calibration: Arrays
    judged: Arrays

    def single_samples(self) -> list[tuple[np.ndarray, ...]]:
        return [tuple(x.numpy() for x in inputs) for inputs in batches(self.calibration, 1)]

    def require_faithful(self, converted: Model) -> None:
        """So that a conversion's fault is not counted as the quantizer's."""
        few = {name: array[:4] for name, array in self.judged.items()}
        expected = np.load(self.folder / "expected.npz")["out0"][:4]
        distance = np.linalg.norm(outputs_of(converted, few, 1)[0] - expected)
        if not distance <= 10 * TOLERANCE * np.linalg.norm(expected):
            raise RunError("its float model differs from PyTorch's")


@dataclass(frozen=True)
class Quantized:
    file: Path
    file_share: float  # of the float model's file in the same format
    outputs: list[np.ndarray]


def size_of(*paths: Path) -> int:
    return sum(path.stat().st_size for path in paths)


def by_torchao(job: Job, dynamic: bool) -> Quantized:
    import torchao_peer

    source, target = job.folder / "model.pt2", job.stem.with_suffix(".pt2")
    module = job.subject.export(job.subject.load(), job.calibration).module()
    module.graph.eliminate_dead_code()  # its quantizer fails on a layer whose result is unused
    module.recompile()
    samples = list(batches(job.calibration))
    samples = samples[:1] if dynamic else samples  # it then observes only the weights
    converted = torchao_peer.calibrated(module, samples, job.subject.weight_bits, dynamic)
    # A new GraphModule holds only what the graph reads, and so not the old float weights.
    module = torch.fx.GraphModule(converted, converted.graph)
    torch.export.save(job.subject.export(module, job.calibration), target)
    return Quantized(target, size_of(target) / size_of(source), outputs_of(module, job.judged))


def has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


def by_onnxruntime(job: Job, dynamic: bool) -> Quantized:
    from onnxruntime import quantization as tool

    names = list(job.calibration)

    def load(path: Path) -> Model:
        session = onnxruntime_session(path, job.threads)
        return lambda *inputs: session.run(
            None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        )

    source, target = job.folder / "float.onnx", job.stem.with_suffix(".onnx")
    if not source.exists():
        model, example = job.subject.load(), next(batches(job.calibration, 1))
        with writing(source) as draft:
            torch.onnx.export(
                model, example, draft, input_names=names, opset_version=20, external_data=False
            )
    job.require_faithful(load(source))
    tool.quant_pre_process(source, target, skip_symbolic_shape=True)
    # Its manual advises 7-bit weights without VNNI, where its sums of products would saturate.
    options = {"per_channel": True, "reduce_range": not has_vnni()}
    if dynamic:
        tool.quantize_dynamic(target, target, op_types_to_quantize=["MatMul", "Gather"], **options)
    else:
        feeds = (dict(zip(names, inputs, strict=True)) for inputs in job.single_samples())
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        options |= {"quant_format": tool.QuantFormat.QDQ, "activation_type": tool.QuantType.QUInt8}
        tool.quantize_static(target, target, reader, **options)
    outputs = outputs_of(load(target), job.judged, 1)
    return Quantized(target, size_of(target) / size_of(source), outputs)


def by_nncf(job: Job) -> Quantized:
    import nncf
    import openvino as ov

    def load(path: Path) -> Model:
        request = openvino_request(path, job.threads)
        return lambda *inputs: request.infer([x.numpy() for x in inputs]).to_tuple()

    source, target = job.folder / "float.xml", job.stem.with_suffix(".xml")
    example = next(batches(job.calibration, 1))
    shapes = [list(x.shape) for x in example]
    model = ov.convert_model(job.subject.load(), example_input=example, input=shapes)
    ov.save_model(model, source, compress_to_fp16=False)
    job.require_faithful(load(source))
    samples = job.single_samples()
    kind = nncf.ModelType.TRANSFORMER if job.subject.has_attention else None
    model = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples), model_type=kind)
    ov.save_model(model, target, compress_to_fp16=False)
    before, after = (size_of(path, path.with_suffix(".bin")) for path in (source, target))
    return Quantized(target, after / before, outputs_of(load(target), job.judged, 1))


@dataclass(frozen=True)
class Method:
    title: str
    quantize: Callable[[Job], Quantized]
    runtime: str | None  # that times it. torchao's reference graph is not meant to be deployed.


METHODS = {
    "torchao": Method("torchao", partial(by_torchao, dynamic=False), None),
    "torchao-dynamic": Method("torchao, dynamic", partial(by_torchao, dynamic=True), None),
    "ort": Method("ONNX Runtime", partial(by_onnxruntime, dynamic=False), "onnxruntime"),
    "ort-dynamic": Method(
        "ONNX Runtime, dynamic", partial(by_onnxruntime, dynamic=True), "onnxruntime"
    ),
    "nncf": Method("NNCF", by_nncf, "openvino"),
}


def methods_for(subject: Subject) -> list[str]:
    """Transformers also get the dynamic ranges that torchao and ONNX Runtime advise for them."""
    if subject.weight_bits == 4:
        return ["torchao"]
    return list(METHODS) if subject.has_attention else ["torchao", "ort", "nncf"]


def main(method: str, name: str, folder: Path, threads: int) -> None:
    turn_telemetry_off()
    torch.set_num_threads(threads)
    calibration, judged = (dict(np.load(folder / f"{n}.npz")) for n in ("calibration", "judged"))
    job = Job(SUBJECTS[name], folder, folder / method, threads, calibration, judged)
    record: dict[str, object]
    try:
        quantized = METHODS[method].quantize(job)
        save_outputs(folder / f"{method}.npz", quantized.outputs)
        record = {"file": quantized.file.name, "file_share": quantized.file_share}
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        record = {"failure": summary, "traceback": traceback.format_exc()}
    with writing(folder / f"{method}.json") as draft:
        draft.write_text(json.dumps(record))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
