"""seeds.py FOLDER writes the first inputs of the fuzz targets whose formats come from Python."""

import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized operators
from PIL import Image
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

from conformance.samples import Suite, operators, silence
from helpers import ROOT, export

MOST_BYTES = 20_000


def without_metadata(value):
    if isinstance(value, dict):
        return {k: without_metadata(v) for k, v in value.items() if k != "metadata"}
    return [without_metadata(item) for item in value] if isinstance(value, list) else value


def program_of(path):
    """The JSON alone. Parameters become inputs, and results lose their recorded sizes, so that a
    changed argument is not refused merely for changing them."""
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("models/model.json"))
        module = without_metadata(json.loads(archive.read(name))["graph_module"])
        root = json.loads(archive.read(name))
    graph = module["graph"]
    module["signature"]["input_specs"] = [{"user_input": {"arg": arg}} for arg in graph["inputs"]]
    module["module_call_graph"] = []
    inputs = {arg.get("as_tensor", {}).get("name") for arg in graph["inputs"]}
    for name, meta in graph["tensor_values"].items():
        if name not in inputs:
            meta["sizes"] = [{"as_expr": {"expr_str": ""}}] * len(meta["sizes"])
        del meta["requires_grad"], meta["layout"]
    kept = {key: root[key] for key in ("range_constraints", "guards_code")}
    return json.dumps({"graph_module": module} | kept, separators=(",", ":"))


def written_through_views(x):
    y = x.clone()
    y.t()[1:, ::2].mul_(2)
    y.view(-1).as_strided((2, 2), (3, 1), 1).add_(1)
    return y.diagonal().fill_(3), y


def quantized(x, w):
    ops = torch.ops.quantized_decomposed
    codes = ops.quantize_per_tensor(x, 0.1, 3, 0, 255, torch.uint8)
    x = ops.dequantize_per_tensor(codes, 0.1, 3, 0, 255, torch.uint8)
    w = ops.dequantize_per_tensor(w, 0.1, 0, -127, 127, torch.int8)
    return ops.quantize_per_tensor(torch.conv2d(x, w).relu(), 0.1, 0, 0, 255, torch.uint8)


def autocast(x):
    with torch.autocast("cpu"):
        return x @ x


def exports(scratch):
    x = torch.randn(4, 4)
    models = {
        "views": (written_through_views, x),
        "quantized": (quantized, (x.expand(1, 2, 4, 4), torch.ones(3, 2, 2, 2, dtype=torch.int8))),
        "autocast": (autocast, x),
        "cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x),
        "lstm": (torch.nn.LSTM(4, 3, bidirectional=True, proj_size=2), x[None]),
        "gru": (torch.nn.GRU(4, 3, 2), x[None]),
    }
    for name, (model, inputs) in models.items():
        yield name, export(model, inputs, scratch)
    for index, name in enumerate(operators()):
        suite = Suite(name, form="plain" if index % 3 else "dynamic")
        if suite.samples:
            suite.folder.mkdir(parents=True, exist_ok=True)
            if folder := suite.export([len(suite.samples) * 2 // 3]):
                yield name, folder / "model.pt2"


def write_archives(folder):
    for path in (ROOT / "tests/fixtures").glob("*.pt2"):
        shutil.copy(path, folder / "archive")
    with silence():
        for name, path in exports(folder / "scratch.pt2"):
            if len(text := program_of(path)) < MOST_BYTES:
                (folder / "archive" / name).write_text(text)


def write_arrays(folder):
    values = np.arange(12).reshape(3, 4)
    arrays = {
        "plain": values.astype("<f4"),
        "turned": np.asfortranarray(values.astype(">i2")),
        "scalar": np.array(True),
    }
    for name, array in arrays.items():
        np.save(folder / "numpy" / name, array)
    np.savez(folder / "numpy/stored", **arrays)
    np.savez_compressed(folder / "numpy/compressed", **arrays)
    tensors = {"x": torch.ones(2, 3, dtype=torch.bfloat16), "y": torch.arange(3)}
    safetensors.torch.save_file(tensors, folder / "safetensors/two", {"format": "pt"})
    saved = io.BytesIO()
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    quantize_(layers, Int8DynamicActivationInt8WeightConfig())
    torch.save(layers.state_dict(keep_vars=True), saved)
    (folder / "pickle/state").write_bytes(zipfile.ZipFile(saved).read("archive/data.pkl"))


def write_pictures(folder):
    picture = Image.fromarray(np.arange(9 * 7 * 3, dtype=np.uint8).reshape(9, 7, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    for mode in ("RGB", "L", "CMYK"):
        picture.convert(mode).save(
            folder / f"picture/{mode}.jpg", exif=exif, progressive=mode == "L"
        )
    for mode in ("RGBA", "P", "1"):
        picture.convert(mode).save(folder / f"picture/{mode}.png", exif=exif)
    for mode in ("RGBA", "P", "L", "1"):
        for ending in ("webp", "gif", "bmp"):
            picture.convert(mode).save(folder / f"picture/{mode}.{ending}")
        picture.convert(mode).save(folder / f"picture/{mode}.tif", compression="tiff_lzw")
    for mode in ("RGB", "L", "1"):
        picture.convert(mode).save(folder / f"picture/{mode}.pnm")


if __name__ == "__main__":
    for write in (write_arrays, write_pictures, write_archives):
        write(Path(sys.argv[1]))
