"""Arguments that are more than tensors to read: Python numbers, and inputs that a model writes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import taper as package
from gpus import environment_for
from helpers import assert_all_close, assert_close, both_forms, export, rewritten, run_model, taper
from libraries import Folder
from training import assert_says, save_arrays, train


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x, scale, shift, mask, *, how):
        y = self.linear(x) * scale + shift
        return y.relu() if how == "relu" and mask is None else y


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    model, x, shift = Scaled().requires_grad_(False), torch.randn(4, 3), torch.randn(4, 2)
    path = tmp_path_factory.mktemp("scaled") / "scaled.pt2"
    torch.export.save(torch.export.export(model, (x, 0.1, shift, None), {"how": "relu"}), path)
    return path, x, shift, model(x, 0.1, shift, None, how="relu")


def test_the_command_takes_a_fixed_argument_only_at_its_value(scaled, tmp_path):
    path, x, shift, expected = scaled
    given, out = tmp_path / "given.npz", tmp_path / "out.npz"
    for source in (path, Folder(path, tmp_path / "folder").path):
        for same in (0.1, np.float32(0.1)):
            save_arrays(given, x=x, shift=shift, scale=same)
            assert taper("run", source, given, "-o", out).stderr == ""
            assert_close(np.load(out)["out0"], expected)
        for other, words in [({"scale": 0.2}, "'scale' at 0.1"), ({"mask": x}, "'mask' at None")]:
            save_arrays(given, x=x, shift=shift, **other)
            assert_says(taper("run", source, given, status=1), words)
    save_arrays(given, x=x, shift=shift, scale=[0.1, 0.1, 0.3, 0.1], y=[0, 1, 0, 1])
    assert_says(train(path, given, tmp_path / "out.pt2", status=1), "'scale' at 0.1")


def test_python_takes_a_fixed_argument_only_at_its_value(scaled, tmp_path):
    path, x, shift, expected = scaled
    model = package.load(path)
    assert_close(model(x, shift), expected)
    assert_close(model(x, 0.1, shift, None, how="relu"), expected)
    assert_close(model(x, 0.1, shift=shift), expected)
    assert_close(model(x, shift, scale=0.1), expected)
    for other in ({"scale": 1}, {"mask": x}, {"how": "tanh"}):
        with pytest.raises(ValueError, match=f"fixed the argument '{next(iter(other))}'"):
            model(x, shift, **other)
    with pytest.raises(ValueError, match=r"'scale' at 0\.1"):
        model(x, 0.5, shift, None)
    with pytest.raises(TypeError, match="the model takes"):
        model(x, shift, size=3)
    batch = {"x": x, "shift": shift, "scale": 0.5, "y": torch.tensor([0, 1, 0, 1])}
    with pytest.raises(ValueError, match=r"'scale' at 0\.1"):
        package.train(path, [batch], tmp_path / "out.pt2")


class Counted(nn.Module):
    def forward(self, x, n):
        assert n != 4
        return x[:n] * n, x[n] + torch.arange(n + 1).sum()


@both_forms
def test_a_dynamic_int_is_used(decomposed, tmp_path):
    model, x = Counted(), torch.randn(9, 2)
    path = export(model, (x, 3), tmp_path / "model.pt2", decomposed, [None, Dim.AUTO])
    written = rewritten(path)
    assert_all_close(torch.export.load(written).module()(x, 5), model(x, 5))
    for source in (path, written, Folder(path, tmp_path / "folder").path):
        assert_all_close(run_model(source, (x, np.array(6))), model(x, 6))
        loaded = package.load(source)
        assert_all_close(loaded(x, 2), model(x, 2))
        assert_all_close(loaded(x, n=np.int32(7)), model(x, 7))
        for n in (4, 9):
            with pytest.raises(package.Error, match="must"):
                loaded(x, n)
        with pytest.raises(ValueError, match="negative"):
            loaded(x, -1)
    given = save_arrays(tmp_path / "given.npz", x=x, n=2.5)
    assert_says(taper("run", path, given, status=1), "'n' is a Python int")


def append(x, cache, place, total):
    before = total.clone()
    cache.index_copy_(0, place, x)
    total.copy_(cache.sum(0))
    x /= 2
    return cache.sum() + x, before


def appended(call, wrap=torch.clone):
    """Each output of three calls, and each input after them."""
    torch.manual_seed(0)
    cache, total, seen = wrap(torch.zeros(3, 4)), wrap(torch.ones(4)), []
    for step in range(3):
        x = wrap(torch.randn(1, 4))
        seen += [*call(x, cache, wrap(torch.tensor([step])), total), x]
    return [*seen, cache, total]


def export_append(folder, decomposed=False):
    inputs = (torch.randn(1, 4), torch.zeros(3, 4), torch.tensor([0]), torch.ones(4))
    return export(append, inputs, folder / "model.pt2", decomposed), inputs


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@both_forms
def test_the_caller_sees_what_a_model_writes_to_its_inputs(decomposed, tmp_path):
    path, inputs = export_append(tmp_path, decomposed)
    expected, written = appended(append), rewritten(path)
    assert_all_close(appended(torch.export.load(written).module()), expected)
    for source in (path, written, Folder(path, tmp_path / "folder").path):
        model = package.load(source)
        assert [port.is_written for port in model.inputs] == [True, True, False, True]
        for wrap in (torch.clone, strided, torch.Tensor.numpy, lambda x: strided(x).numpy()):
            assert_all_close(appended(model, wrap), expected)
    x, cache, place, total = (tensor.numpy() for tensor in inputs)
    with pytest.raises(package.Error, match="overlaps"):
        model(cache[:1], cache, place, total)
    with pytest.raises(package.Error, match="float64"):
        model(x, cache.astype(float), place, total)
    cache.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        model(x, cache, place, total)


def test_a_gpu_writes_to_inputs_too(tmp_path, monkeypatch):
    for name, value in environment_for("cuda").items():
        monkeypatch.setenv(name, value)
    model = package.load(export_append(tmp_path)[0], device="cuda")
    assert_all_close(appended(model), appended(append))
