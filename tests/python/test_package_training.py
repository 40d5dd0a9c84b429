"""taper.train and taper.quantize, against PyTorch's loop."""

import copy
import runpy
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import taper
from helpers import ROOT, assert_close, export, relative_error, run_eager
from training import ANY_BATCH, convolutional, perceptron

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    target = tmp_path_factory.mktemp("package") / "perceptron.pt2"
    return export(perceptron(), torch.randn(8, 6), target, dynamic_shapes=ANY_BATCH)


@pytest.fixture
def xy():
    x = torch.randn(24, 6)
    return x, x[:, :3].argmax(1)


def loader(*columns, batch=8):
    return DataLoader(TensorDataset(*columns), batch)


def train_eagerly(module, batches, loss=nn.functional.cross_entropy):
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for *inputs, labels in batches:
        optimizer.zero_grad()
        losses.append(loss(module(*inputs), labels))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def test_a_module_and_a_loader_train_as_in_pytorch(xy, tmp_path):
    module, seen = perceptron(), []
    report = taper.train(
        module,
        loader(*xy),
        tmp_path / "out.safetensors",
        epochs=2,
        optimizer="sgd",
        lr=0.1,
        on_step=lambda *step: seen.append(step),
    )
    assert seen == list(enumerate(report.losses, 1))
    assert report.losses == pytest.approx(train_eagerly(module, [*loader(*xy)] * 2), rel=1e-4)
    weights = safetensors.torch.load_file(tmp_path / "out.safetensors")
    for name, expected in module.state_dict().items():
        assert_close(weights[name], expected, what=name)


def test_every_form_of_data_trains_alike(path, xy, tmp_path):
    x, y = xy
    np.savez(tmp_path / "data.npz", x=x.double(), y=y.int())
    in_order = {"batch": 8, "shuffle": False}
    expected = train_eagerly(perceptron(), loader(x, y))
    for data, options in (
        ((x, y), in_order),
        ((x.double().numpy(), y.to(torch.uint8).numpy()), in_order),
        (np.load(tmp_path / "data.npz"), in_order),
        (iter(loader(x, y)), {}),
        ([{"input": a, "labels": b} for a, b in loader(x, y)], {}),
        ([((a,), b) for a, b in loader(x, y)], {}),
    ):
        report = taper.train(path, data, tmp_path / "out.pt2", optimizer="sgd", lr=0.1, **options)
        assert report.losses == pytest.approx(expected, rel=1e-4)


def test_arrays_are_shuffled_by_the_seed(path, xy, tmp_path):
    def losses(seed):
        return taper.train(path, xy, tmp_path / "o.pt2", batch=8, epochs=2, lr=0, seed=seed).losses

    first = losses(1)
    assert first == losses(1) != losses(2) and first[:3] != first[3:]
    whole = nn.functional.cross_entropy(perceptron()(xy[0]), xy[1]).item()
    assert np.mean(first[3:]) == pytest.approx(whole, rel=1e-4)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 1)

    def forward(self, left, right, labels=None):
        assert labels is None
        return self.layer(left - 2 * right)


def test_inputs_by_name_and_real_labels(tmp_path):
    module, left, right, y = Pair(), torch.randn(8, 6), torch.randn(8, 6), torch.randn(8, 1)
    data = [{"right": right, "labels": y.double(), "left": left}]
    report = taper.train(module, data, tmp_path / "out.pt2", steps=3, optimizer="sgd", lr=0.1)
    expected = train_eagerly(module, [(left, right, y)] * 3, nn.functional.mse_loss)
    assert report.losses == pytest.approx(expected, rel=1e-4)
    trained = taper.load(tmp_path / "out.pt2")
    assert_close(trained(right=right[:3], left=left[:3]), module(left[:3], right[:3]))
    reloaded = torch.export.load(tmp_path / "out.pt2").module()
    assert_close(reloaded(left=left, right=right), module(left, right))


def test_what_is_left_out_is_told(path, xy, tmp_path):
    module, (x, y) = nn.Sequential(nn.BatchNorm1d(6)), xy
    with pytest.warns(taper.Note, match="leaves out its last batch, of 1 sample"):
        assert len(taper.train(module, (x[:9], y[:9]), tmp_path / "o.pt2", batch=8).losses) == 1
    with pytest.warns(taper.Note, match="ran out after 3 steps"):
        taper.train(path, iter(loader(x, y)), tmp_path / "o.pt2", steps=5, optimizer="sgd")


def test_a_fault_in_the_last_batch_is_no_reason_to_leave_it_out(path, xy, tmp_path):
    x, y = xy[0][:11].clone(), xy[1][:11].clone()
    y[10] = 99
    with pytest.raises(taper.Error, match="99"):
        taper.train(path, (x, y), tmp_path / "o.pt2", batch=8, shuffle=False)
    x[10] = torch.nan
    with pytest.raises(taper.Error, match="NaN"):
        taper.train(path, (x, y % 2), tmp_path / "o.pt2", batch=8, shuffle=False)
    assert not (tmp_path / "o.pt2").exists()


def test_arrays_that_no_input_takes_are_told(path, xy, tmp_path):
    x, y = xy
    with pytest.warns(taper.Note, match="no input for 'mask'"):
        taper.train(path, {"x": x, "mask": x, "y": y}, tmp_path / "o.pt2", batch=8)


def test_a_norm_that_was_put_in_eval_mode_stays_in_it(xy, tmp_path):
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4).eval())
    taper.train(module, xy, tmp_path / "o.safetensors", batch=8)
    state = safetensors.torch.load_file(tmp_path / "o.safetensors")
    assert not state["1.running_mean"].any() and state["1.bias"].any()


def test_wrong_requests_write_nothing(path, xy, tmp_path):
    x, y = xy
    output, once = tmp_path / "out.pt2", lambda: (batch for batch in loader(x, y))
    for function, data, options, kind, message in (
        (taper.train, x, {}, taper.Error, "no labels"),
        (taper.train, (x, y[:5]), {}, taper.Error, "has 24 samples, and 'arr_1' has 5"),
        (taper.train, (x, x, y), {}, taper.Error, "it has 3 items"),
        (taper.train, {"z": x, "y": y}, {}, taper.Error, "no array for the input 'input'"),
        (taper.train, [], {}, ValueError, "empty"),
        (taper.train, "data.npz", {}, taper.Error, "data.npz"),
        (taper.train, (x.long(), y), {"batch": 8}, taper.Error, "input 'input'"),
        (taper.train, (x, y + 5), {"batch": 8, "optimizer": "sgd"}, taper.Error, "label"),
        (taper.train, xy, {"epochs": 1, "steps": 1}, taper.Error, "not both"),
        (taper.train, xy, {"epochs": 0}, taper.Error, "above 0"),
        (taper.train, xy, {"optimizer": "adam"}, taper.Error, "sgd or adamw"),
        (taper.train, loader(x, y), {"batch": 4}, taper.Error, "go with arrays"),
        (taper.train, once(), {"epochs": 2}, taper.Error, "only once"),
        (taper.train, once(), {"schedule": "cosine"}, taper.Error, "needs steps"),
        (taper.quantize, x, {"lr": 0.1}, taper.Error, "give epochs or steps"),
        (taper.train, xy, {"weight_bits": 4}, TypeError, "goes with taper.quantize"),
        (taper.train, xy, {"mode": "eval"}, TypeError, "goes with taper.load"),
        (taper.quantize, x, {"mode": "exported"}, TypeError, "goes with taper.load"),
        (taper.quantize, None, {}, taper.Error, "data is needed"),
        (taper.quantize, x * torch.nan, {"batch": 8}, taper.Error, "NaN"),
        (taper.quantize, once(), {"steps": 2}, taper.Error, "no batch left"),
    ):
        with pytest.raises(kind, match=message):
            function(path, data, output, **options)
    with pytest.raises(taper.Error, match=r"none/out\.pt2"):
        taper.train(path, xy, tmp_path / "none" / "out.pt2")
    assert not list(tmp_path.iterdir())


def test_a_module_is_calibrated_in_eval_mode_and_left_as_it_was(tmp_path):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + (100 if self.training else 0)

    module, x = Branching(*perceptron()), torch.randn(64, 6)
    module[1].eval()
    before = copy.deepcopy(module)
    with pytest.warns(taper.Note, match="layer '2'.*stays in float"):
        report = taper.quantize(module, loader(x, x), tmp_path / "out.pt2", skip=["2"])
    assert report.losses == []
    assert [part.training for part in module.modules()] == [True, True, False, True]
    (expected,) = run_eager(before.eval(), x)
    assert 1e-4 < relative_error(taper.load(tmp_path / "out.pt2")(x), expected) < 0.03


@pytest.mark.full(seconds=15)
def test_quantization_aware_training_of_a_module_with_batch_norm(tmp_path):
    y = torch.arange(96) % 3
    x = torch.randn(96, 3, 8, 8) + nn.functional.one_hot(y)[..., None, None]
    taper.quantize(convolutional(), loader(x, y, batch=16), tmp_path / "o.pt2", epochs=10, lr=0.05)
    assert (taper.load(tmp_path / "o.pt2")(x).argmax(1) == y).float().mean() > 0.9
    assert (tmp_path / "o.pt2").read_bytes().count(b"decomposed.dequantize_per_channel") == 2


def test_weights_alone_need_no_data(path, xy, tmp_path):
    taper.quantize(torch.export.load(path), None, tmp_path / "out.pt2", weights_only=True)
    (expected,) = run_eager(perceptron(), xy[0])
    assert 1e-4 < relative_error(taper.load(tmp_path / "out.pt2")(xy[0]), expected) < 0.02


def test_the_example_that_quantizes_a_pretrained_resnet(tmp_path, monkeypatch, capsys):
    script, output = ROOT / "examples" / "quantize_resnet.py", tmp_path / "int8.pt2"
    monkeypatch.setattr(sys, "argv", [str(script), str(script.with_name("fashion")), str(output)])
    runpy.run_path(str(script), run_name="__main__")
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert 1e-4 < float(printed["relative error of the scores"]) < 0.1
    assert 11e6 < output.stat().st_size < 13e6  # a byte for each of 11.7 million weights


def test_a_batch_whose_labels_are_all_ignored_is_as_in_eager(path, xy, tmp_path):
    x, y = xy
    y[8:16] = -100
    module, output = perceptron(), tmp_path / "out.safetensors"
    report = taper.train(path, loader(x, y), output, optimizer="sgd", lr=0.1)
    assert report.losses == pytest.approx(train_eagerly(module, loader(x, y)), 1e-5, nan_ok=True)
    for name, value in safetensors.torch.load_file(output).items():
        assert_close(value, module.state_dict()[name], 1e-5, name)
