"""What the tests of `taper train` and `taper eval` share."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

from helpers import export, taper

ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 50), "red": (220, 40, 30)}


def perceptron(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, classes))


def convolutional(classes=3):
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, classes))


class Recurrent(nn.Module):
    def __init__(self, layer, features, classes=3):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(features, classes)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


def export_perceptron(folder, dynamic_shapes=ANY_BATCH, **options):
    path = folder / "perceptron.pt2"
    return export(perceptron(), torch.randn(4, 6), path, dynamic_shapes=dynamic_shapes, **options)


def export_convolutional(folder, classes=3):
    """The file stores a mean and a std, so its pictures need no flags."""
    path, example = folder / f"convolutional{classes}.pt2", (torch.randn(4, 3, 8, 8),)
    program = torch.export.export(convolutional(classes), example, dynamic_shapes=ANY_BATCH)
    pictures = {"width": 8, "height": 8, "mean": IMAGENET[0], "std": IMAGENET[1]}
    metadata = json.dumps({"version": 1, "pictures": pictures})
    torch.export.save(program, path, extra_files={"taper.json": metadata})
    return path


def samples(count=22, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((count, 6), np.float32), random.integers(0, 3, count)


def save_arrays(path, **arrays):
    np.savez(path, **arrays)
    return path


def save_samples(path, count=22, seed=0):
    x, y = samples(count, seed)
    return save_arrays(path, x=x, y=y)


def save_pictures(folder, names=tuple(COLOURS), count=6, seed=0):
    """Noisy pictures of each colour, in several sizes and both formats."""
    random = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            size = (*random.integers(9, 20, 2), 3)
            pixels = COLOURS.get(name, (128, 128, 128)) + random.integers(-30, 30, size)
            suffix = "jpg" if index % 2 else "png"
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.{suffix}")
    return folder


def train(model, data, output, *flags, **options):
    return taper("train", model, "--data", data, "-o", output, "--threads", 2, *flags, **options)


def evaluate(model, data, *flags):
    return json.loads(taper("eval", model, "--data", data, "--json", *flags).stdout)


def read_log(path):
    """Without the times, which differ from run to run."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "ms"} for line in lines]


def assert_says(result, *words):
    assert [word for word in map(str, words) if word not in result.stderr] == [], result.stderr
