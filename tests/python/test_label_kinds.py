"""Labels that the default loss would misread: a causal model's own tokens, and probabilities."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import taper as package
from helpers import assert_close, export, taper
from training import ANY_BATCH, assert_says, evaluate, perceptron, save_arrays, train


def language_model():
    return nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))


def assert_trains_as_eager(folder, model, x, y, loss, eager_loss, smoothing):
    """One step, through the command and the package, and the loss that eval gives before it."""
    path = export(copy.deepcopy(model), x, folder / "m.pt2", dynamic_shapes=ANY_BATCH)
    data = save_arrays(folder / "data.npz", x=x, y=y)
    flags = ("--loss", loss, "--label-smoothing", smoothing)
    expected = eager_loss(model(x))
    score = evaluate(path, data, *flags, "--batch", 4)
    assert score["loss"] == pytest.approx(expected.item(), 1e-5)
    train(path, data, folder / "command.pt2", *flags, "--optimizer", "sgd", "--lr", 1)
    options = {"loss": loss, "label_smoothing": smoothing, "optimizer": "sgd", "lr": 1}
    report = package.train(path, (x, y), folder / "package.pt2", **options)
    assert report.losses == pytest.approx([expected.item()], 1e-5)
    expected.backward()
    for door in ("command", "package"):
        written = torch.export.load(folder / f"{door}.pt2").state_dict
        for name, parameter in model.named_parameters():
            assert_close(parameter - written[name], parameter.grad, what=name)
    return score


def assert_stops(folder, model, x, y, *words):
    path = export(model, x, folder / "m.pt2")
    data = save_arrays(folder / "data.npz", x=x, y=y)
    assert_says(train(path, data, folder / "t.pt2", status=1), "data.npz", *words)
    assert_says(taper("eval", path, "--data", data, status=1), *words)
    with pytest.raises(package.Error, match=words[0].split()[-1]):
        package.train(path, (x, y), folder / "t.pt2")
    assert not (folder / "t.pt2").exists()
    return path, data


def padded_text():
    tokens = torch.randint(0, 7, (6, 9))
    labels = tokens.clone()
    labels[::2, 6:] = labels[1, :2] = -100
    return tokens, labels


def test_labels_that_are_the_tokens_stop(tmp_path):
    words = ("--loss next-token", "--loss cross-entropy")
    path, data = assert_stops(tmp_path, language_model(), *padded_text(), *words)
    train(path, data, tmp_path / "copier.pt2", "--loss", "cross-entropy")


def test_labels_that_are_already_shifted_or_masked_need_no_flag(tmp_path):
    text = torch.randint(1, 7, (6, 9))
    path = export(language_model(), text[:, 1:], tmp_path / "m.pt2")
    hidden = torch.rand(6, 8) < 0.3
    masked = (text[:, 1:].masked_fill(hidden, 0), text[:, 1:].masked_fill(~hidden, -100))
    for x, y in ((text[:, :-1], text[:, 1:]), masked):
        assert evaluate(path, save_arrays(tmp_path / "data.npz", x=x, y=y))["samples"] == 6


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_next_token_shifts_them(tmp_path, smoothing):
    model, (tokens, labels) = language_model(), padded_text()
    following = labels[:, 1:]

    def loss(scores):
        return F.cross_entropy(scores[:, :-1].mT, following, label_smoothing=smoothing)

    score = assert_trains_as_eager(tmp_path, model, tokens, labels, "next-token", loss, smoothing)
    right = model(tokens)[:, :-1].argmax(2) == following
    assert score["accuracy"] == pytest.approx(right[following >= 0].double().mean().item())


@pytest.mark.parametrize("kind", ["one-hot", "soft"])
def test_probabilities_stop(tmp_path, kind):
    x, y = torch.randn(6, 6), torch.randn(6, 3).softmax(1)
    y = y if kind == "soft" else F.one_hot(y.argmax(1), 3).float()
    model = perceptron()
    path, data = assert_stops(tmp_path, model, x, y, "--loss cross-entropy", "--loss mse")
    loss = evaluate(path, data, "--loss", "mse")["loss"]
    assert loss == pytest.approx(F.mse_loss(model(x), y).item(), 1e-5)


@pytest.mark.parametrize(("shape", "smoothing"), [((6, 6), 0), ((6, 6, 2, 5), 0.2)])
def test_cross_entropy_takes_them(tmp_path, shape, smoothing):
    model, x = perceptron() if len(shape) == 2 else nn.Conv2d(6, 3, 1), torch.randn(shape)
    y = torch.randn(6, 3, *shape[2:]).softmax(1)

    def loss(scores):
        return F.cross_entropy(scores, y, label_smoothing=smoothing)

    score = assert_trains_as_eager(tmp_path, model, x, y, "cross-entropy", loss, smoothing)
    right = model(x).argmax(1) == y.argmax(1)
    assert score["accuracy"] == pytest.approx(right.double().mean().item())


def test_soft_labels_and_classes_may_take_turns(tmp_path):
    """As where only some batches are mixed up."""
    model, x = perceptron(), torch.randn(4, 6)
    hard, soft = torch.randint(3, (4,)), torch.randn(4, 3).softmax(1)
    batches = [(x, hard), (x, soft), (x, hard)]
    path = export(model, x, tmp_path / "m.pt2")
    report = package.train(path, batches, tmp_path / "t.pt2", loss="cross-entropy", lr=0)
    assert report.losses == pytest.approx(
        [F.cross_entropy(model(x), y).item() for _, y in batches], 1e-5
    )


def test_it_takes_no_other_floats(tmp_path):
    x, y = torch.randn(6, 6), torch.randn(6, 3).softmax(1)
    y[4] *= 2
    path = export(perceptron(), x, tmp_path / "m.pt2")
    data = save_arrays(tmp_path / "data.npz", x=x, y=y)
    result = train(path, data, tmp_path / "t.pt2", "--loss", "cross-entropy", status=1)
    assert_says(result, "sample 4", "add up to 1", "mse")
    with pytest.raises(package.Error, match="add up to 1"):
        package.train(path, (x, y), tmp_path / "t.pt2", loss="cross-entropy")
