"""The peers, and the process that runs one of them on one case.

Usage: peers.py PEER SETTING FOLDER THREADS. It saves its output and answers with a line of JSON;
after that, it answers each line of input, a number of seconds, with its median time over that long.
The SETTING of ONNX Runtime or OpenVINO may also name a model in FOLDER, to be run as it is.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from common import input_files, writing

Runner = Callable[[], Any]
WARM_UP_RUNS = 3


def load_arrays(folder: Path) -> list[np.ndarray]:
    return [np.load(path) for path in input_files(folder)]


def load_module(folder: Path, threads: int, channels_last: bool = False) -> tuple[Any, Any]:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = torch.load(folder / "module.pt", weights_only=False)
    inputs = tuple(map(torch.from_numpy, load_arrays(folder)))
    if channels_last and inputs[0].dim() == 4:
        module = module.to(memory_format=torch.channels_last)
        inputs = (inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:])
    return module, inputs


def onnx_file(folder: Path, threads: int, opset: int) -> Path:
    path = folder / f"opset{opset}.onnx"
    if not path.exists():
        import torch

        module, inputs = load_module(folder, threads)
        with writing(path) as partial:
            torch.onnx.export(module, inputs, partial, opset_version=opset, external_data=False)
    return path


def calibration_batches(folder: Path) -> list[tuple[np.ndarray, ...]]:
    batch = len(load_arrays(folder)[0])
    inputs = np.load(folder / "calibration.npz").values()
    return list(zip(*(np.split(x, len(x) // batch) for x in inputs), strict=True))


def quantized_onnx_file(folder: Path, threads: int, form: str) -> Path:
    """By ONNX Runtime's own tool, with the dtypes that it recommends for VNNI."""
    path = folder / f"int8-{form}.onnx"
    if not path.exists():
        import onnx
        from onnxruntime import quantization as tool

        source = onnx_file(folder, threads, 20)
        names = [entry.name for entry in onnx.load(source).graph.input]
        feeds = (dict(zip(names, batch, strict=True)) for batch in calibration_batches(folder))
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        with writing(path) as partial:
            tool.quant_pre_process(source, partial, skip_symbolic_shape=True)
            options = {"per_channel": True, "weight_type": tool.QuantType.QInt8}
            if form.startswith("dynamic"):
                # Without VNNI its sums saturate, unless the weights have 7 bits.
                options |= {"reduce_range": form == "dynamic-7bit"}
                tool.quantize_dynamic(partial, partial, ["MatMul", "Gather"], **options)
            else:
                layout = tool.QuantFormat.QDQ if form == "qdq" else tool.QuantFormat.QOperator
                options |= {"quant_format": layout, "activation_type": tool.QuantType.QUInt8}
                tool.quantize_static(partial, partial, reader, **options)
    return path


def eager(folder: Path, threads: int, setting: str) -> Runner:
    import torch

    module, inputs = load_module(folder, threads, channels_last=setting == "channels-last")
    return torch.inference_mode()(lambda: module(*inputs))


def inductor(folder: Path, threads: int, setting: str) -> Runner:
    """Ahead of time, which is Inductor with the C++ wrapper, no guards, and a file to keep."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    import torch
    from torch._inductor import aoti_compile_and_package, aoti_load_package, config

    module, inputs = load_module(folder, threads, channels_last=True)
    path = folder / f"inductor-{setting}-threads{threads}.pt2"
    if not path.exists():
        options: dict[str, Any] = {"freezing": True, "max_autotune": setting == "max-autotune"}
        with writing(path) as partial, config.patch(options):
            program = torch.export.export(module, inputs)
            aoti_compile_and_package(program, package_path=str(partial), inductor_configs=options)
    loader = aoti_load_package(str(path)).loader
    return lambda: loader.run(list(inputs))[0]


def onnxruntime_session(path: Path, threads: int) -> Any:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime(folder: Path, threads: int, setting: str) -> Runner:
    if setting.endswith(".onnx"):
        path = folder / setting
    elif setting.startswith("opset"):
        path = onnx_file(folder, threads, int(setting.removeprefix("opset")))
    else:
        path = quantized_onnx_file(folder, threads, setting)
    session = onnxruntime_session(path, threads)
    names = [entry.name for entry in session.get_inputs()]
    feed = dict(zip(names, load_arrays(folder), strict=True))
    return lambda: session.run(None, feed)[0]


def openvino_request(path: Path, threads: int) -> Any:
    import openvino as ov

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others get
        "INFERENCE_PRECISION_HINT": "f32",  # it takes bf16 where the processor has it
    }
    return ov.Core().compile_model(path, "CPU", options).create_infer_request()


def openvino(folder: Path, threads: int, setting: str) -> Runner:
    import openvino as ov

    arrays = load_arrays(folder)
    if setting.endswith(".xml"):
        path = folder / setting
    elif setting == "from-onnx":
        path = onnx_file(folder, threads, 20)
    elif setting == "from-qdq":
        path = quantized_onnx_file(folder, threads, "qdq")
    else:
        path = folder / f"openvino-{ov.__version__.partition('-')[0]}" / "model.xml"
        if not path.exists():
            module, inputs = load_module(folder, threads)
            shapes = [list(array.shape) for array in arrays]
            model = ov.convert_model(module, example_input=inputs, input=shapes)
            if setting.startswith("nncf"):
                import nncf

                kind = nncf.ModelType.TRANSFORMER if setting == "nncf-transformer" else None
                samples = nncf.Dataset(calibration_batches(folder))
                model = nncf.quantize(model, samples, model_type=kind)
            with writing(path.parent) as partial:
                ov.save_model(model, partial / path.name, compress_to_fp16=False)
    request = openvino_request(path, threads)
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


PEERS = {"eager": eager, "inductor": inductor, "onnxruntime": onnxruntime, "openvino": openvino}


def settings_of(peer: str, has_attention: bool, int8: bool) -> list[str]:
    """Every setting is timed, and a peer's fastest stands for it."""
    if int8 and has_attention:  # what each one's manual advises for transformers
        advised = {"onnxruntime": ["dynamic", "dynamic-7bit"], "openvino": ["nncf-transformer"]}
        return advised.get(peer, [])
    if int8:
        return {"onnxruntime": ["qdq", "qoperator"], "openvino": ["nncf", "from-qdq"]}.get(peer, [])
    return {
        "eager": ["channels-last"],
        "inductor": ["freezing", "max-autotune"],
        # Opset 23 has attention as one operator.
        "onnxruntime": ["opset20", "opset23"] if has_attention else ["opset20"],
        "openvino": ["from-onnx", "from-torch"],
    }[peer]


def median_ms(runner: Runner, seconds: float) -> float:
    for _ in range(WARM_UP_RUNS):
        runner()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        runner()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def turn_telemetry_off() -> None:
    # These would report usage to their makers. OpenVINO falls back to a stub if this import fails.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["NNCF_CI"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def serve(peer: str, setting: str, folder: Path, threads: int) -> None:
    turn_telemetry_off()

    # The libraries print, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        runner = PEERS[peer](folder, threads, setting)
        output = folder / f"output-{peer}-{setting}.npy"
        np.save(output, np.asarray(runner()))
    except Exception as error:
        print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=answers)
        raise
    print(json.dumps({"output": str(output)}), file=answers)
    for line in sys.stdin:
        print(json.dumps({"median_ms": median_ms(runner, float(line))}), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
