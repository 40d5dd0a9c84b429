"""The metrics that fit each task, against their definitions in PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import export, taper
from objectives import linear, save, save_data
from training import assert_says, evaluate

METRICS = [
    "accuracy",
    "top5",
    "perplexity",
    "mean_iou",
    "teacher_agreement",
    "cosine",
    "mae",
    "rmse",
]


def measured(folder, model, x, y, *flags):
    """In batches of 4 of a static export, so that copies fill up the last."""
    path = export(model.eval(), x[:4], folder / "model.pt2")
    report = evaluate(path, save_data(folder / "data.npz", {"x": x, "y": y}), *flags)
    assert report["samples"] == len(x)
    return {name: report[name] for name in METRICS if report[name] is not None}


def approximately(**metrics):
    return {name: pytest.approx(value.item(), rel=1e-5) for name, value in metrics.items()}


def share(truths):
    return truths.float().mean()


def mean_iou(guesses, truths):
    both, either = (guesses & truths).sum(0), (guesses | truths).sum(0)
    return (both / either)[either > 0].mean()


def test_a_classifier_has_top_1_and_top_5(tmp_path):
    model, x, y = linear(6, 9), torch.randn(43, 6), torch.randint(9, (43,))
    hits = model(x).topk(5).indices == y[:, None]
    expected = approximately(accuracy=share(hits[:, 0]), top5=share(hits.any(1)))
    assert measured(tmp_path, model, x, y) == expected


def test_equal_scores_are_no_hits(tmp_path):
    model, y = nn.Linear(6, 10), torch.arange(10)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    assert measured(tmp_path, model, torch.randn(10, 6), y) == {"accuracy": 0.1, "top5": 0.5}


def test_perplexity_is_neither_smoothed_nor_weighted(tmp_path):
    model, x = nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 4)), torch.randint(4, (11, 7))
    y = x.where(torch.rand(11, 7) < 0.8, -100)
    scores, labels = model(x)[:, :-1].flatten(0, 1), y[:, 1:].flatten()
    expected = approximately(
        accuracy=share((scores.argmax(1) == labels)[labels >= 0]),
        perplexity=functional.cross_entropy(scores, labels).exp(),
    )
    flags = "--loss", "next-token", "--label-smoothing", 0.1, "--class-weights", "1,2,3,4"
    assert measured(tmp_path, model, x, y, *flags) == expected


class Dice(nn.Module):
    def forward(self, scores, mask):
        shares = scores.softmax(1).gather(1, mask.clamp(max=3))
        return 1 - shares.mean()


def test_a_segmentation_has_its_mean_iou(tmp_path):
    model, x, y = nn.Conv2d(2, 4, 1), torch.randn(7, 2, 5, 5), torch.randint(3, (7, 5, 5))
    model.bias.data[3] = -100  # a class that is neither there nor guessed has no IoU
    y[:, 0] = 255
    guesses, labels = model(x).argmax(1)[y < 255], y[y < 255]
    iou = mean_iou(*(functional.one_hot(each, 4) > 0 for each in (guesses, labels)))
    expected = approximately(accuracy=share(guesses == labels), mean_iou=iou)
    assert measured(tmp_path, model, x, y, "--ignore-index", 255) == expected
    loss = "--loss", save(Dice(), [model(x), y[:, None]], tmp_path / "dice.pt2")
    assert measured(tmp_path, model, x, y[:, None], *loss) == {}
    assert measured(tmp_path, model, x, y[:, None], *loss, "--metric", "mean_iou") == expected


def test_several_labels_a_sample(tmp_path):
    model, x, y = linear(6, 4), torch.randn(23, 6), torch.rand(23, 4) < 0.5
    guesses = model(x) > 0
    expected = approximately(accuracy=share(guesses == y), mean_iou=mean_iou(guesses, y))
    assert measured(tmp_path, model, x, y, "--loss", "bce") == expected


@pytest.mark.parametrize("width", [1, 3])
def test_a_regression_has_its_errors(tmp_path, width):
    model, x, y = linear(6, width), torch.randn(23, 6), torch.randn(23, width)
    error = model(x) - y
    expected = approximately(mae=error.abs().mean(), rmse=error.square().mean().sqrt())
    if width > 1:
        expected |= approximately(cosine=functional.cosine_similarity(model(x), y).mean())
    assert measured(tmp_path, model, x, y) == expected


def test_a_metric_that_cannot_be_measured_is_refused(tmp_path):
    x = torch.randn(8, 6)
    path = save(linear(), [x], tmp_path / "model.pt2")
    data = save_data(tmp_path / "data.npz", {"x": x, "y": torch.randn(8, 3)})
    command = "train", path, "--data", data, "-o", tmp_path / "out.pt2", "--metric", "top5"
    assert_says(taper(*command, "--val", data, status=1), "top5 cannot", "loss, cosine, mae, rmse")
    assert_says(taper(*command, status=2), "--metric goes with --val")
