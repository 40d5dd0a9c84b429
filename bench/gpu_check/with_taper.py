"""Checks and times one case with the taper command. PyTorch only exports, and gives the answer."""

import ast
import ctypes
import json
import os
import subprocess
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import networks

TAPER = Path(__file__).with_name("taper")
TOLERANCES = {
    "fp32": 1e-4,
    "fp16": 1e-2,
    "half": 1e-3,
}  # relative L2, from float32 eager on the CPU
LOSS_TOLERANCE = 1e-2  # from taper on the CPU: some activations land on a neighbouring code
KINDS = {torch.float16: "<f2", torch.float32: "<f4", torch.int64: "<i8"}
CHECKED_STEPS, TIMED_STEPS, SHOWN_KERNELS = 3, 30, 5


def npy_bytes(tensor: Tensor) -> bytes:
    """Without NumPy, which PyTorch does not need."""
    kind = KINDS[tensor.dtype]
    head = repr({"descr": kind, "fortran_order": False, "shape": tuple(tensor.shape)}).ljust(117)
    tensor = tensor.contiguous()
    data = ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())
    return b"\x93NUMPY\x01\x00\x76\x00" + head.encode() + b"\n" + data


def read_output(path: Path) -> Tensor:
    data = zipfile.ZipFile(path).read("out0.npy")
    start = 10 + int.from_bytes(data[8:10], "little")
    head = ast.literal_eval(data[10:start].decode())
    dtype = next(dtype for dtype, kind in KINDS.items() if kind == head["descr"])
    return torch.frombuffer(bytearray(data[start:]), dtype=dtype).reshape(head["shape"]).float()


def run(*words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (TAPER, *words)]
    print("$", *command, flush=True)
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    print(result.stderr, flush=True)
    return result


def run_json(*words: object, **variables: str) -> dict[str, Any]:
    result = run(*words, "--json", "--quiet", **variables)
    if result.returncode:
        raise RuntimeError(result.stderr.strip() or f"taper ended with {result.returncode}")
    return json.loads(result.stdout)


def costliest(launches: list[dict[str, Any]]) -> list[str]:
    """Launches of one kernel count together."""
    by_kernel: dict[int, list[dict[str, Any]]] = {}
    for launch in launches:
        by_kernel.setdefault(launch["kernel"], []).append(launch)
    rows = [(sum(each["ms"] for each in group), group) for group in by_kernel.values()]
    rows.sort(key=lambda row: -row[0])
    return [
        f"{ms:.3f} ms in {len(group)} x {group[0]['summary']} ({group[0]['schedule']})"
        for ms, group in rows[:SHOWN_KERNELS]
    ]


class Case:
    """What inference and QAT share."""

    def __init__(self, options: Namespace, name: str, precision: str) -> None:
        self.options, self.name, self.precision = options, name, precision
        self.folder = options.work / name
        self.path = self.folder / "model.pt2"
        self.flags = ["--target", options.target]
        self.flags += ["--autocast", precision] if precision in ("fp16", "tf32") else []
        self.model, self.inputs = networks.make(name, options.small)
        self.folder.mkdir(exist_ok=True)

    def keep(self, ending: str, text: str) -> None:
        (self.options.output / f"{self.name}-{self.precision}{ending}").write_text(text)

    def keep_profile(self, launches: list[dict[str, Any]]) -> list[str]:
        self.keep("-profile.json", json.dumps(launches, indent=1))
        return costliest(launches)


class Inference(Case):
    def prepare(self) -> dict[str, Any]:
        if not self.path.exists():
            torch.export.save(torch.export.export(self.model, self.inputs), self.path)
        self.words: list[object] = [self.path]
        for index, tensor in enumerate(self.inputs):
            path = self.folder / f"input{index}.npy"
            path.write_bytes(npy_bytes(tensor))
            self.words.append(path)
        self.words += self.flags
        with torch.no_grad():
            wide = (x.float() if x.is_floating_point() else x for x in self.inputs)
            self.expected = self.model.float()(*wide)
        error = self.error()
        if self.error() != error:
            raise RuntimeError("two runs give different answers, which suggests a race")
        return {"error": error}

    def error(self, **variables: str) -> float:
        run_json("run", *self.words, "-o", self.folder / "output.npz", **variables)
        actual = read_output(self.folder / "output.npz")
        error = float((actual - self.expected).norm() / self.expected.norm())
        if not error <= TOLERANCES[self.precision]:
            raise RuntimeError(f"its output differs from eager's by {error:.2g}")
        return error

    def diagnose(self) -> str:
        self.keep("-source.txt", run("inspect", self.path, *self.flags, "--stage", "source").stdout)
        try:
            self.error(TAPER_GPU_CAUTIOUS="1")
        except RuntimeError as error:
            verified = run("verify", *self.words, "--quiet", TAPER_GPU_CAUTIOUS="1")
            return f"One launch at a time: {error}\n{verified.stdout}{verified.stderr}"
        return "One launch at a time it is right: suspect the graph, shared buffers or a race."

    def time(self) -> dict[str, Any]:
        report = run_json("bench", *self.words, "--seconds", self.options.seconds, "--profile")
        return {
            "ms": report["median_ms"],
            "device_ms": report["device_ms"],
            "launches": len(report["launches"]),
            "costliest": self.keep_profile(report["launches"]),
        }


class Qat(Case):
    def quantize(self, steps: int, *flags: object, **variables: str) -> dict[str, Any]:
        """The norms and the observers move throughout, as they do in the peers' steps."""
        batch, log = len(self.inputs[0]), self.folder / "log.jsonl"
        report = run_json(
            *("quantize", self.path, "--data", self.folder / "data.npz", "--log", log),
            *("-o", self.folder / "int8.pt2", "--steps", steps, "--batch", batch, "--no-shuffle"),
            *("--optimizer", "sgd", "--lr", 0.01, "--schedule", "constant", "--no-check"),
            *("--freeze-norms-after", steps + 1, "--freeze-observers-after", steps + 1, *flags),
            **variables,
        )
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        return report | {"losses": [line["loss"] for line in lines if "lr" in line]}

    def prepare(self) -> dict[str, Any]:
        torch.export.save(torch.export.export(self.model, self.inputs[:1]), self.path)
        with zipfile.ZipFile(self.folder / "data.npz", "w") as data:
            for name, tensor in zip("xy", self.inputs, strict=True):
                data.writestr(f"{name}.npy", npy_bytes(tensor))
        actual = self.quantize(CHECKED_STEPS, *self.flags)["losses"]
        try:
            expected = self.quantize(CHECKED_STEPS)["losses"]
        except RuntimeError as problem:
            return {"remark": f"its losses are {actual}, unchecked since on the CPU: {problem}"}
        error = max(abs(a - b) / b for a, b in zip(actual, expected, strict=True))
        if not error <= LOSS_TOLERANCE:
            raise RuntimeError(f"its losses are {actual}, and the CPU's {expected}")
        return {"error": error}

    def diagnose(self) -> str:
        try:
            report = self.quantize(CHECKED_STEPS, *self.flags, TAPER_GPU_CAUTIOUS="1")
        except RuntimeError as error:
            return f"One launch at a time: {error}"
        return f"One launch at a time, its losses are {report['losses']}."

    def time(self) -> dict[str, Any]:
        steps = CHECKED_STEPS if self.options.small else TIMED_STEPS
        launches = self.quantize(CHECKED_STEPS, *self.flags, "--profile")["launches"]
        return {
            "ms": self.quantize(steps, *self.flags)["step_ms"],
            "launches": len(launches),
            "costliest": self.keep_profile(launches),
        }
