"""`make test-fashion`: taper trains small networks from scratch, in float32 and in 16 bits."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers import export, taper, taper_json
from training import ANY_BATCH, Recurrent, evaluate, save_arrays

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


@pytest.mark.parametrize(("kind", "seeds"), [("cnn", 1), ("lstm", 5)])
def test_autocast_ends_within_half_a_point_of_float32(kind, seeds, tmp_path):
    """One run of the LSTM says little: in float32, --lr 0.0050001 moved it by 0.7 points."""
    if kind == "cnn":
        module = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    else:
        module = nn.Sequential(
            nn.Flatten(1, 2), Recurrent(nn.LSTM(28, 64, batch_first=True), 64, 10)
        )
    model = export(module, torch.zeros(50, 1, 28, 28), tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "train.npz", **read_split("train"))
    test = save_arrays(tmp_path / "test.npz", **read_split("t10k"))
    flags = ("--epochs", 2, "--batch", 50, "--lr", 0.005, "--schedule", "cosine", "--warmup", 100)
    flags += ("--data", data, "--val", test, "-o", tmp_path / "out.pt2")
    means = []
    for autocast in ((), ("--autocast", "bf16"), ("--autocast", "fp16")):
        runs = [
            taper_json("train", model, *flags, "--seed", seed, *autocast) for seed in range(seeds)
        ]
        accuracies = [run["val_accuracy"] for run in runs]
        means.append(np.mean(accuracies))
        print(kind, *autocast, f"{means[-1]:.2%}", accuracies)
    assert means[0] > 0.8
    assert means[1:] == pytest.approx(means[:1] * 2, abs=0.005)
