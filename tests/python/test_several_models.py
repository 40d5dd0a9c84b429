"""Archives from package_pt2, which names its models and may hold several."""

import pytest
import torch
from torch.export.pt2_archive._package import package_pt2

import taper as package
from helpers import assert_all_close, assert_close, run_model, taper
from training import assert_says, perceptron, samples, save_samples, train

X = torch.randn(4, 6)


def packaged(path, **classes):
    programs = {name: torch.export.export(perceptron(n), (X,)) for name, n in classes.items()}
    package_pt2(path, exported_programs=programs)
    return path


def test_the_command_lists_them_and_takes_a_name(tmp_path):
    path = packaged(tmp_path / "both.pt2", encoder=3, decoder=5)
    assert_says(taper("inspect", path, status=1), "'encoder', 'decoder'", "--model")
    assert_says(taper("inspect", path, "--model", "head", status=1), "no model 'head'", "'decoder'")
    assert_all_close(run_model(path, X, "--model", "encoder"), [perceptron(3)(X)])
    data, output = save_samples(tmp_path / "data.npz"), tmp_path / "out.pt2"
    train(path, data, output, "--model", "decoder", "--lr", 0)
    assert_close(torch.export.load(output).module()(X), perceptron(5)(X))


def test_python_lists_them_and_takes_a_name(tmp_path):
    path, output = packaged(tmp_path / "both.pt2", encoder=3, decoder=5), tmp_path / "out.pt2"
    with pytest.raises(package.Error, match=r"'encoder', 'decoder'.*model_name"):
        package.load(path)
    assert_close(package.load(path, model_name="decoder")(X), perceptron(5)(X))
    package.train(path, samples(), output, model_name="decoder", lr=0)
    assert_close(package.load(output)(X), perceptron(5)(X))
    package.quantize(path, None, output, model_name="encoder", weights_only=True)
    assert_close(package.load(output)(X), perceptron(3)(X), 0.02)


@pytest.mark.parametrize("classes", [{"only": 5}, {"other": 3, "model": 5}])
def test_no_name_is_needed_for_the_only_one_or_pytorchs_own(classes, tmp_path):
    assert_all_close(run_model(packaged(tmp_path / "m.pt2", **classes), X), [perceptron(5)(X)])
