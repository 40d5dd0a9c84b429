"""Fine-tunes a pretrained network on your pictures, with a focal loss for classes of unequal size.

pip install timm
python examples/fine_tune.py TRAIN VAL tuned.pt2    # each has a folder of pictures for each class
"""

import argparse
from pathlib import Path

import timm
import torch
from torch.nn import functional

import taper

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("train", type=Path)
parser.add_argument("val", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's")
parser.add_argument("--size", type=int, default=224, help="of the pictures' sides")
parser.add_argument("--epochs", type=int, default=8)
options = parser.parse_args()


def focal_loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy in which the pictures that are already right count for little."""
    surprise = functional.cross_entropy(scores, labels, reduction="none")
    return ((1 - torch.exp(-surprise)) ** 2 * surprise).mean()


torch.manual_seed(0)
classes = sum(path.is_dir() for path in options.train.iterdir())
model = timm.create_model(options.model, pretrained=True, num_classes=classes)
report = taper.train(
    model,
    options.train,
    options.output,
    example=(torch.zeros(2, 3, options.size, options.size), torch.zeros(2, dtype=torch.int64)),
    mean=model.pretrained_cfg["mean"],
    std=model.pretrained_cfg["std"],
    loss=focal_loss,
    epochs=options.epochs,
    batch=16,
    lr=2e-4,
    param_groups={model.pretrained_cfg["classifier"]: {"lr": 5e-3}},  # the new layer learns faster
    decay="weights",
    freeze_norms=True,  # a few pictures would spoil their statistics
    val=options.val,
    metric="accuracy",
    keep_best=True,
    progress=True,
)
print(report)
