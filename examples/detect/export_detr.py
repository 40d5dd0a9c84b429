"""Exports DETR from a picture's bytes to its boxes, with what detect.c and calibration need."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import DetrForObjectDetection


class Detector(torch.nn.Module):
    """Takes RGB bytes [1, height, width, 3]. A box's sides are fractions of the picture's."""

    def __init__(self, detr: Any, threshold: float) -> None:
        super().__init__()
        self.detr, self.threshold = detr, threshold
        self.mean = torch.nn.Buffer(255 * torch.tensor([0.485, 0.456, 0.406]))
        self.std = torch.nn.Buffer(255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries = self.detr(((picture - self.mean) / self.std).permute(0, 3, 1, 2))
        scores, labels = queries.logits[0].softmax(-1)[:, :-1].max(-1)  # the last is "no object"
        centres, sizes = queries.pred_boxes[0].split(2, -1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        (found,) = torch.where(scores > self.threshold)
        return boxes[found], scores[found], labels[found]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for what it writes")
parser.add_argument("pictures", type=Path, nargs="+", help="to calibrate on")
parser.add_argument("--size", type=int, default=320, help="of the square that a picture becomes")
parser.add_argument("--threshold", type=float, default=0.7, help="the score that a box must pass")
options = parser.parse_args()

square = (options.size, options.size)
resized = [Image.open(file).convert("RGB").resize(square) for file in options.pictures]
pictures = np.stack([np.asarray(picture) for picture in resized])
detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
model = Detector(detr, options.threshold).eval()
program = torch.export.export(model, (torch.from_numpy(pictures[:1].copy()),))

options.folder.mkdir(parents=True, exist_ok=True)
torch.export.save(program, options.folder / "float.pt2")
np.savez(options.folder / "calibration.npz", picture=pictures)
names = [detr.config.id2label[label] for label in range(detr.config.num_labels)]
(options.folder / "labels.txt").write_text("\n".join(names) + "\n")
