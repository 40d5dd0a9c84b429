"""`make test-fashion`: taper trains a small CNN from scratch, and PyTorch judges the file."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

from helpers import export, taper
from training import ANY_BATCH, evaluate, save_arrays

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_split(split):
    def read(name, header_bytes):
        data = gzip.decompress((FOLDER / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    pictures = read("images-idx3", 16).reshape(-1, 1, 28, 28)
    return {"x": pictures.astype(np.float32) / 255, "y": read("labels-idx1", 8)}


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def test_a_small_cnn_reaches_90_percent(tmp_path):
    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)]
    module = nn.Sequential(block(1, 16), block(16, 32), *head)
    model, out = tmp_path / "model.pt2", tmp_path / "trained.pt2"
    export(module, torch.zeros(2, 1, 28, 28), model, dynamic_shapes=ANY_BATCH)
    data = save_arrays(tmp_path / "train.npz", **read_split("train"))
    flags = ("--epochs", 4, "--batch", 64, "--lr", 0.005, "--schedule", "cosine", "--warmup", 100)
    print(taper("train", model, "--data", data, "-o", out, *flags).stdout)

    test, trained = read_split("t10k"), torch.export.load(out).module()
    with torch.no_grad():
        scores = torch.cat([trained(x) for x in torch.tensor(test["x"]).split(500)])
    accuracy = np.mean(scores.argmax(1).numpy() == test["y"])
    print(f"test accuracy, judged by PyTorch: {accuracy:.2%}")
    assert accuracy >= 0.9
    ours = evaluate(out, save_arrays(tmp_path / "test.npz", **test))["accuracy"]
    assert abs(ours - accuracy) <= 2 / len(scores), "only a near tie may fall the other way"
