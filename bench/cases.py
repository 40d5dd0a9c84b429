"""The benchmark's models. Each is a module that takes tensors and returns one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from common import CACHE, writing


class Transformer(nn.Module):
    """A model of the transformers library, reduced to its first output."""

    def __init__(self, kind: str, name: str) -> None:
        import transformers

        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


class Lstm(nn.Module):
    def __init__(self, inputs: int = 256, hidden: int = 512) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, num_layers=2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


class SequenceClassifier(nn.Module):
    """A linear layer on the mean of a sequence model's outputs."""

    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, classes)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(self.body(*inputs).mean(1))


def resnet(depth: int) -> nn.Module:
    import timm

    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True)


def random_vision(name: str) -> nn.Module:
    """Random weights, with the norms' statistics measured so that activations do not vanish."""
    import torchvision

    model = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.bias, 0, 1)
    with torch.no_grad():
        model(*pictures(2))
    return model


def pictures(batch: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


def tokens(batch: int) -> tuple[Tensor, ...]:
    return torch.randint(1000, 30000, (batch, 128)), torch.ones(batch, 128, dtype=torch.int64)


@dataclass(frozen=True)
class Case:
    title: str
    model: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[Tensor, ...]]
    batch: int = 1
    has_attention: bool = False
    int8: bool = False  # each runtime quantizes it with its own tool, on the same samples


CASES = {
    "resnet18": Case("ResNet-18", lambda: resnet(18), pictures),
    "resnet50": Case("ResNet-50", lambda: resnet(50), pictures),
    "mobilenet_v2": Case("MobileNetV2", lambda: random_vision("mobilenet_v2"), pictures),
    "minilm": Case(
        "MiniLM-L6, 128 tokens",
        lambda: Transformer("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        tokens,
        has_attention=True,
    ),
    "vit": Case(
        "ViT-B/16",
        lambda: Transformer("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        pictures,
        has_attention=True,
    ),
    "lstm": Case("LSTM 2x512, 128 steps", Lstm, lambda batch: (torch.randn(batch, 128, 256),), 8),
}
CASES |= {
    f"{name}-int8": replace(CASES[name], title=f"{CASES[name].title}, int8", int8=True)
    for name in ("resnet18", "resnet50", "mobilenet_v2", "minilm")
}
CALIBRATION_SAMPLES = 16
USUAL_CASES = list(CASES)
# The geometric mean keeps to these, so that one release's can be compared with another's.
AVERAGED_CASES = [name for name in USUAL_CASES if name != "minilm-int8"]

# Other kinds of block: squeeze-and-excite, groups, dense concatenation and shifted windows.
ARCHITECTURES = {
    "efficientnet_b0": "EfficientNet-B0",
    "mobilenet_v3_large": "MobileNetV3-Large",
    "regnet_y_400mf": "RegNetY-400MF",
    "densenet121": "DenseNet-121",
    "convnext_tiny": "ConvNeXt-T",
    "swin_t": "Swin-T",
}
CASES |= {
    name: Case(title, partial(random_vision, name), pictures)
    for name, title in (ARCHITECTURES | {"resnext50_32x4d": "ResNeXt-50"}).items()
}
CASES["big_lstm"] = Case(
    "LSTM 2x1024, 64 steps",
    partial(Lstm, 1024, 1024),
    lambda batch: (torch.randn(batch, 64, 1024),),
)


def save_case(
    folder: Path, model: nn.Module, inputs: tuple[Tensor, ...], calibration: tuple[Tensor, ...] = ()
) -> None:
    """Writes model.pt2, input0.npy and so on, and last of all eager's output, expected.npy."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, tensor in enumerate(inputs):
        np.save(folder / f"input{index}.npy", tensor.numpy())
    program = torch.export.export(model, inputs)
    torch.export.save(program, folder / "model.pt2")
    if calibration:
        named = zip(program.graph_signature.user_inputs, calibration, strict=True)
        arrays = {str(name): tensor.numpy() for name, tensor in named}
        np.savez(folder / "calibration.npz", allow_pickle=False, **arrays)
    with torch.no_grad(), writing(folder / "expected.npy") as draft:
        np.save(draft, model(*inputs).numpy())


def prepare(name: str, batch: int) -> Path:
    """The folder of a case's files, with the module itself as module.pt. Made on first use."""
    folder = CACHE / f"torch-{torch.__version__}" / f"{name}-batch{batch}"
    if not (folder / "expected.npy").exists():
        torch.manual_seed(0)
        model = CASES[name].model().eval().requires_grad_(False)
        with writing(folder / "module.pt") as draft:
            torch.save(model, draft)
        inputs = CASES[name].inputs(batch)
        count = max(CALIBRATION_SAMPLES // batch, 1) if CASES[name].int8 else 0
        batches = [CASES[name].inputs(batch) for _ in range(count)]
        save_case(folder, model, inputs, tuple(map(torch.cat, zip(*batches, strict=True))))
    return folder
