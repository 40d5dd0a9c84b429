"""A static export goes at its own sizes, unless the user allows others."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import taper as package
from helpers import assert_close, export, run_eager, run_model, save_inputs, taper
from training import assert_says, evaluate, perceptron, save_arrays, train

SGD = ("--optimizer", "sgd", "--lr", 0.1, "--no-shuffle")


class Around(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def counting():
    return Around(nn.Linear(6, 3), lambda layer, x: layer(x) * len(x)).eval()


def refusal(path, x, *flags):
    return taper("run", path, *save_inputs(x, path.parent), *flags, status=1)


def labelled(folder, count):
    x, y = torch.randn(count, 6), torch.randint(0, 3, (count,))
    return x, y, save_arrays(folder / "data.npz", x=x, y=y)


def train_in_eager(model, x, y, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows, labels in zip(x.split(batch), y.split(batch), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(rows), labels).backward()
        optimizer.step()


def assert_has_state(path, model):
    written = torch.export.load(path).state_dict
    for name, value in model.state_dict().items():
        assert_close(written[name], value, what=name)


def test_another_batch_is_refused_by_every_door(tmp_path):
    path, x = export(counting(), torch.randn(2, 6), tmp_path / "m.pt2"), torch.randn(5, 6)
    assert_says(refusal(path, x), "--resize", "len(x)", "float32[2, 6]")
    assert_says(refusal(path, x[:1]), "--resize")
    _, y, data = labelled(tmp_path, 5)
    for batch in (1, 5):
        assert_says(taper("eval", path, "--data", data, "--batch", batch, status=1), "--resize")
        assert_says(train(path, data, tmp_path / "t.pt2", "--batch", batch, status=1), "--resize")
    for call in (
        lambda: package.load(path)(x),
        lambda: package.load(path, input_shapes=[(5, 6)]),
        lambda: package.train(path, (x, y), tmp_path / "t.pt2", batch=5),
        lambda: package.train(path, [(x[:1], y[:1])], tmp_path / "t.pt2"),
        lambda: package.quantize(path, [x], tmp_path / "t.pt2"),
    ):
        with pytest.raises(package.Error, match="option resize"):
            call()
    assert not (tmp_path / "t.pt2").exists()


@pytest.mark.filterwarnings("ignore:.*was exported as")
def test_it_is_taken_when_asked(tmp_path):
    model, x = perceptron().eval(), torch.randn(5, 6)
    path = export(model, x[:2], tmp_path / "m.pt2")
    assert_close(run_model(path, x, "--resize")[0], model(x))
    loaded = package.load(path, resize=True)
    for rows in (5, 2, 1, 5):
        assert_close(loaded.clone()(x[:rows]), model(x[:rows]))


def test_a_data_set_goes_at_the_exported_batch(tmp_path):
    model = counting()
    path = export(model, torch.randn(2, 6), tmp_path / "m.pt2")
    x, y, data = labelled(tmp_path, 40)
    scores = torch.cat([model(rows) for rows in x.split(2)])
    assert evaluate(path, data)["loss"] == pytest.approx(F.cross_entropy(scores, y).item(), 1e-5)
    train(path, data, tmp_path / "command.pt2", *SGD)
    package.train(path, (x, y), tmp_path / "package.pt2", optimizer="sgd", lr=0.1, shuffle=False)
    train_in_eager(model, x, y, 2)
    assert_has_state(tmp_path / "command.pt2", model)
    assert_has_state(tmp_path / "package.pt2", model)


@pytest.mark.filterwarnings("ignore:.*was exported as")
@pytest.mark.parametrize("count", [11, 3])
def test_a_short_last_batch_is_trained_and_counted(tmp_path, count):
    layers = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))
    model = Around(layers, lambda layer, x: layer(x) / (4 if count > 4 else 5))
    path = export(model, torch.randn(4, 6), tmp_path / "m.pt2")
    x, y, data = labelled(tmp_path, count)
    score = evaluate(path, data)
    assert score["samples"] == count
    assert score["loss"] == pytest.approx(F.cross_entropy(model.eval()(x), y).item(), 1e-5)
    train(path, data, tmp_path / "command.pt2", *SGD)
    package.train(path, (x, y), tmp_path / "package.pt2", optimizer="sgd", lr=0.1, shuffle=False)
    train_in_eager(model.train(), x, y, 4)
    assert_has_state(tmp_path / "command.pt2", model)
    assert_has_state(tmp_path / "package.pt2", model)


def test_a_later_output_may_sum_up_the_batch(tmp_path):
    """As an auxiliary loss does. A norm that only it reads still moves."""
    layers = nn.ModuleList([nn.Linear(6, 3), nn.BatchNorm1d(6)])
    model = Around(layers, lambda both, x: (both[0](x), both[1](x).square().mean()))
    path = export(model, torch.randn(4, 6), tmp_path / "m.pt2")
    x, y, data = labelled(tmp_path, 11)
    score = evaluate(path, data)
    assert score["samples"] == 11
    assert score["loss"] == pytest.approx(F.cross_entropy(model.eval()(x)[0], y).item(), 1e-5)
    train(path, data, tmp_path / "t.pt2", *SGD)
    model.function = lambda both, x: (both[0](x), both[1](x))[0]
    train_in_eager(model.train(), x, y, 4)
    assert_has_state(tmp_path / "t.pt2", model)


@pytest.mark.parametrize("count", [3, 4])
def test_few_samples_allow_no_other_length(tmp_path, count):
    model = Around(nn.GRU(3, 2, batch_first=True), lambda gru, x: gru(x)[0][:, -1] * x.shape[1])
    path = export(model, torch.randn(4, 5, 3), tmp_path / "m.pt2")
    data = torch.randn(count, 9, 3), torch.randn(count, 2)
    with pytest.raises(package.Error, match="option resize"):
        package.train(path, data, tmp_path / "t.pt2")


@pytest.mark.filterwarnings("ignore::taper.Note")
def test_a_module_that_counts_its_rows_gets_no_short_batch(tmp_path):
    x, y, _ = labelled(tmp_path, 7)
    viewing = Around(nn.Linear(6, 3), lambda layer, x: layer(x.view(len(x), 6)))
    for model, count in ((counting(), 4), (viewing, 7)):
        options = {"batch": 4, "optimizer": "sgd", "lr": 0.1, "shuffle": False}
        package.train(model, (x, y), tmp_path / "t.pt2", **options)
        train_in_eager(model, x[:count], y[:count], 4)
        assert_has_state(tmp_path / "t.pt2", model)


def test_copies_fill_a_batch_only_where_they_change_nothing(tmp_path):
    x, y, data = labelled(tmp_path, 10)
    offsets = torch.randn(4, 3)
    by_place = Around(nn.Linear(6, 3), lambda layer, x: layer(x) + offsets[: len(x)])
    centred = Around(nn.Linear(6, 3), lambda layer, x: layer(x - x.mean(0)))
    for model, count in ((by_place, 10), (centred, 8)):
        score = evaluate(export(model, x[:4], tmp_path / "m.pt2"), data)
        scores = torch.cat([model(rows) for rows in x[:count].split(4)])
        assert score["samples"] == count
        assert score["loss"] == pytest.approx(F.cross_entropy(scores, y[:count]).item(), 1e-5)
    assert_says(taper("eval", tmp_path / "m.pt2", "--data", data), "last batch, of 2, is left out")
    result = train(tmp_path / "m.pt2", data, tmp_path / "t.pt2")
    assert_says(result, "leaves out its last batch, of 2", "works across that dimension")
    few = save_arrays(tmp_path / "few.npz", x=x[:3], y=y[:3])
    assert_says(taper("eval", tmp_path / "m.pt2", "--data", few, status=1), "3 samples")


STEPS = {
    "counted from the front": (lambda steps: steps[3], False),
    "sliced from the front": (lambda steps: steps[3:], False),
    "one of its pieces": (lambda steps: steps.unbind(0)[3], False),
    "the last": (lambda steps: steps[-1], True),
    "sliced from the end": (lambda steps: steps[-1:], True),
}


@pytest.mark.parametrize("name", STEPS)
def test_only_a_step_counted_from_the_end_follows_the_length(tmp_path, name):
    pick, follows = STEPS[name]
    model, x = Around(nn.GRU(3, 5), lambda gru, x: pick(gru(x)[0])).eval(), torch.randn(9, 2, 3)
    path = export(model, x[:4], tmp_path / "m.pt2")
    assert ("--resize" in refusal(path, x).stderr) == follows
    if follows:
        assert_close(run_model(path, x, "--resize")[0], model(x))
    else:
        assert_says(refusal(path, x, "--resize"), "pins dimension 0")


VIEWS = {
    "returned": (lambda layer, x, n: x.view(n, -1), False),
    "summed": (lambda layer, x, n: x.view(n, -1).softmax(1).sum(1, keepdim=True), False),
    "rows of a linear layer": (lambda layer, x, n: layer(x.view(n, -1, 6)), False),
    "features of one": (lambda layer, x, n: layer(x[:, 0].relu().view(n, -1).tanh()), True),
    "joined, and then features": (
        lambda layer, x, n: layer(torch.cat([x[:, 0, :2], x[:, :, :2].reshape(n, -1)], 1)),
        True,
    ),
    "the -1 is the batch": (lambda layer, x, n: x.view(-1, 12), True),
    "flattened": (lambda layer, x, n: x.flatten(1), True),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_resized_only_if_it_can_mean_one_thing(tmp_path, name, batch):
    view, is_plain = VIEWS[name]
    model, x = (
        Around(nn.Linear(6, 4), lambda layer, x: view(layer, x, len(x))),
        torch.randn(5, 2, 6),
    )
    path = export(model, x[:batch], tmp_path / "m.pt2")
    if is_plain:
        assert_close(run_model(path, x, "--resize")[0], run_eager(model, x)[0])
    else:
        assert_says(refusal(path, x, "--resize"), "-1 may take that size")


def test_copies_of_a_picture_do_not_reach_its_result(tmp_path):
    Image.fromarray(np.zeros((4, 4, 3), np.uint8)).save(tmp_path / "a.png")
    path = export(lambda x: (x - x.mean(0)).flatten(1), torch.randn(2, 3, 4, 4), tmp_path / "m.pt2")
    result = taper("run", path, tmp_path / "a.png", "--preprocess", "imagenet", status=1)
    assert_says(result, "give a multiple of 2")
