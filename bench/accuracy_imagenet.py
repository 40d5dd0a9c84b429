"""Calibrates pretrained ResNets with taper and with torchao on every fifth picture of a folder, and
has PyTorch judge both on the rest. Fails if taper's logits are the noisier, or its file too large.

Each picture's name begins with its ImageNet class's index, as in 002_shark.jpg.
"""

import argparse
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor

import torchao_peer
from common import CACHE, TAPER, print_table, run, writing

BATCH = 10
LARGEST_SHARE = 0.3  # of the float file's size


def cached(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    if not path.exists():
        with writing(path) as partial:
            np.save(partial, compute().numpy())
    return torch.tensor(np.load(path))


def decibels(logits: Tensor, exact: Tensor) -> float:
    return float(20 * torch.log10(exact.double().norm() / (logits - exact).double().norm()))


def percent(a: Tensor, b: Tensor) -> str:
    return f"{(a == b).double().mean():.2%}"


def measure(name: str, files: list[Path]) -> tuple[list[list[str]], bool]:
    """The model's rows of the table, and whether it meets both targets."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    folder = CACHE / "accuracy" / f"{name}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pictures = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    labels = torch.tensor([int(file.name.partition("_")[0]) for file in files])
    calibrates = torch.arange(len(files)) % 5 == 0
    calibration, labels = pictures[calibrates], labels[~calibrates]
    judge = functools.partial(torchao_peer.logits_of, batches=pictures[~calibrates].split(BATCH))

    source, target, data = folder / "float.pt2", folder / "int8.pt2", folder / "calibration.npz"
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(
        torch.export.export(model, (calibration[:2].clone(),), dynamic_shapes=shapes), source
    )
    np.savez(data, x=calibration.numpy())
    flags = "--calibration-samples", len(calibration), "--no-check"  # as torchao has it
    run(
        TAPER,
        "quantize",
        source,
        "--data",
        data,
        "-o",
        target,
        "--report",
        folder / "report.html",
        *flags,
    )

    exact = cached(folder / "float.npy", lambda: judge(model))
    theirs = cached(
        folder / "torchao.npy",
        lambda: judge(torchao_peer.calibrated(model, list(calibration.split(BATCH)))),
    )
    ours = judge(torch.export.load(target).module())
    share = target.stat().st_size / source.stat().st_size
    rows = [[name, "float", percent(exact.argmax(1), labels), "", "", ""]]
    for who, logits, size in (("torchao", theirs, ""), ("taper", ours, f"{share:.3f}")):
        top = logits.argmax(1)
        scores = percent(top, labels), percent(top, exact.argmax(1))
        rows.append(["", who, *scores, f"{decibels(logits, exact):.2f}", size])
    return rows, decibels(ours, exact) >= decibels(theirs, exact) and share <= LARGEST_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    options = parser.parse_args()
    files = sorted(options.pictures.glob("*.jpg"))
    if not files:
        parser.error(f"{options.pictures} has no .jpg pictures")
    results = {name: measure(name, files) for name in options.models}
    heading = ["Model", "By", "Top-1", "Agreement with float", "Logit SNR, dB", "File over float's"]
    print_table([heading, *(row for rows, _ in results.values() for row in rows)])
    missed = [name for name, (_, meets) in results.items() if not meets]
    sys.exit(f"missed a target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
