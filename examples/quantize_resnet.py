"""Quantizes a pretrained ResNet to int8 on a folder of your pictures, and compares it with PyTorch.

pip install timm
python examples/quantize_resnet.py PICTURES resnet18-int8.pt2
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image

import taper

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("pictures", type=Path, help="a few hundred like those that it will see")
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's")
options = parser.parse_args()

files = sorted(
    file for file in options.pictures.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")
)
if not files:
    parser.error(f"there are no pictures in {options.pictures}")

model = timm.create_model(options.model, pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def read(batch: list[Path]) -> torch.Tensor:
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in batch])


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(files, batch_size=16, shuffle=True, collate_fn=read)  # type: ignore[arg-type, var-annotated]
taper.quantize(model, loader, options.output)

pictures = next(iter(loader))
scores = taper.load(options.output)(pictures)
with torch.no_grad():
    expected = model(pictures)
print(f"same class as in float: {(scores.argmax(1) == expected.argmax(1)).sum()} of {len(scores)}")
print(f"relative error of the scores: {(scores - expected).norm() / expected.norm():.3f}")
print(f"megabytes: {options.output.stat().st_size / 1e6:.1f}")
