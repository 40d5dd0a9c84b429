"""The pretrained models that accuracy.py quantizes, their samples, and the folders of both."""

import hashlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common import CACHE, writing

Arrays = dict[str, np.ndarray]
Kind = Literal["classifier", "embedder", "detector"]

PACKAGES = ("torch", "torchao", "timm", "transformers", "onnxruntime", "openvino", "nncf")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PARAGRAPHS, TOKENS = 256, 64
DETR_SIDE, DETR_CALIBRATED, DETR_JUDGED = 448, 64, 32
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 10


@dataclass(frozen=True)
class Samples:
    """The inputs by name. Only the judged ones have labels."""

    calibration: Arrays
    judged: Arrays
    labels: np.ndarray | None = None


class Embedder(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(MINILM)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return nn.functional.normalize((states * mask).sum(1) / mask.sum(1))


class Detector(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.detr = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self.detr(x)
        return output.logits, output.pred_boxes


def classifier(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True)


def read_pictures(files: list[Path], side: int) -> Arrays:
    """Normalized as all of these models expect. They are crops already, and are not cut again."""
    pictures = [
        Image.open(file).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
        for file in files
    ]
    pixels = np.stack([np.asarray(picture, np.float32) for picture in pictures]) / 255
    pixels = (pixels - np.array(IMAGENET_MEAN, np.float32)) / np.array(IMAGENET_STD, np.float32)
    return {"x": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))}


def classifier_samples(files: list[Path]) -> Samples:
    labels = np.array([int(file.name.partition("_")[0]) for file in files[1::2]])
    return Samples(read_pictures(files[0::2], 224), read_pictures(files[1::2], 224), labels)


def detector_samples(files: list[Path]) -> Samples:
    def spread(half: list[Path], count: int) -> Arrays:
        indices = np.unique(np.linspace(0, len(half) - 1, count, dtype=int))
        return read_pictures([half[index] for index in indices], DETR_SIDE)

    return Samples(spread(files[0::2], DETR_CALIBRATED), spread(files[1::2], DETR_JUDGED))


def text_samples(_: list[Path]) -> Samples:
    """Calibrates on licences and judges on Python's manual, so the two have little in common."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def encode(texts: list[str]) -> Arrays:
        split = [paragraph.split() for text in texts for paragraph in text.split("\n\n")]
        paragraphs = sorted({" ".join(words) for words in split if len(words) > 12})
        chosen = random.Random(0).sample(paragraphs, PARAGRAPHS)
        tokens = tokenizer(chosen, padding="max_length", truncation=True, max_length=TOKENS)
        return {name: np.array(tokens[name]) for name in ("input_ids", "attention_mask")}

    licences = [path.read_text() for path in Path("/usr/share/common-licenses").iterdir()]
    return Samples(encode(licences), encode(list(topics.values())))


@dataclass(frozen=True)
class Subject:
    title: str
    kind: Kind
    model: Callable[[], nn.Module]
    samples: Callable[[list[Path]], Samples]
    has_attention: bool = False
    weight_bits: int = 8

    def load(self) -> nn.Module:
        return self.model().eval().requires_grad_(False)

    def export(self, module: nn.Module, arrays: Arrays) -> torch.export.ExportedProgram:
        """With a dynamic batch, and for text a dynamic length."""
        example = next(batches(arrays, 2))
        axes = (0, 1) if self.kind == "embedder" else (0,)
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in example)
        return torch.export.export(module, example, dynamic_shapes=shapes)


def from_timm(title: str, name: str, has_attention: bool = False) -> Subject:
    model = partial(classifier, name)
    return Subject(title, "classifier", model, classifier_samples, has_attention)


RESNET = from_timm("ResNet-18", "resnet18.a1_in1k")
SUBJECTS = {
    "resnet18": RESNET,
    "mobilenet_v2": from_timm("MobileNetV2", "mobilenetv2_100.ra_in1k"),
    "mobilenet_v3": from_timm("MobileNetV3-Small", "mobilenetv3_small_100.lamb_in1k"),
    "efficientnet_b0": from_timm("EfficientNet-B0", "efficientnet_b0.ra_in1k"),
    "deit": from_timm("DeiT-Tiny", "deit_tiny_patch16_224.fb_in1k", has_attention=True),
    "resnet18-4bit": replace(RESNET, title="ResNet-18, 4 bits", weight_bits=4),
    "minilm": Subject("MiniLM-L6", "embedder", Embedder, text_samples, has_attention=True),
    "detr": Subject("DETR", "detector", Detector, detector_samples, has_attention=True),
}


def batches(arrays: Arrays, size: int = BATCH) -> Iterator[tuple[Tensor, ...]]:
    """Copies, since a saved export would hold all the storage that its example is a view of."""
    for start in range(0, len(next(iter(arrays.values()))), size):
        yield tuple(torch.tensor(array[start : start + size]) for array in arrays.values())


def outputs_of(model: Callable[..., object], arrays: Arrays, size: int = BATCH) -> list[np.ndarray]:
    """Each output, for all the samples."""
    with torch.no_grad():
        results = [model(*inputs) for inputs in batches(arrays, size)]
    rows = [result if isinstance(result, tuple | list) else (result,) for result in results]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def save_arrays(path: Path, arrays: Arrays) -> None:
    with writing(path) as draft:
        np.savez(draft, allow_pickle=False, **arrays)


def save_outputs(path: Path, outputs: list[np.ndarray]) -> None:
    save_arrays(path, {f"out{index}": output for index, output in enumerate(outputs)})


def load_outputs(path: Path) -> list[np.ndarray]:
    return list(np.load(path).values())


def versions() -> dict[str, str]:
    return {package: metadata.version(package) for package in PACKAGES}


def prepare(name: str, samples: Samples) -> Path:
    """The folder of model.pt2, calibration.npz, judged.npz, one sample to time (input0.npy and so
    on) and the float outputs, expected.npz. Other samples or packages get another folder."""
    digest = hashlib.sha256(repr(versions()).encode())
    for array in (*samples.calibration.values(), *samples.judged.values()):
        digest.update(array.data)
    folder = CACHE / "accuracy" / f"{name}-{digest.hexdigest()[:12]}"
    if not (folder / "expected.npz").exists():
        save_arrays(folder / "calibration.npz", samples.calibration)
        save_arrays(folder / "judged.npz", samples.judged)
        for index, array in enumerate(samples.judged.values()):
            np.save(folder / f"input{index}.npy", array[:1])
        subject = SUBJECTS[name]
        model = subject.load()
        torch.export.save(subject.export(model, samples.calibration), folder / "model.pt2")
        save_outputs(folder / "expected.npz", outputs_of(model, samples.judged))
    return folder
