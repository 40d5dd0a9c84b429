"""What a model asserts of its values stops a run, wherever the model is run."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.nn import functional

import taper as package
from gpus import environment_for
from helpers import (
    assert_all_close,
    both_forms,
    export,
    rewritten,
    run_eager,
    run_model,
    save_inputs,
    taper,
)
from libraries import Folder
from training import assert_says, save_arrays, train

HOSTILE = 'not "*/ %s\\ small'


class Gate(nn.Module):
    def forward(self, x):
        torch._assert_async((x < 10).all(), HOSTILE)
        least = x.min().long().item()
        torch._check(least >= -5)
        return x


def gated():
    torch.manual_seed(0)
    return nn.Sequential(Gate(), nn.Linear(3, 2))


def with_value(value, rows=4):
    x = torch.rand(rows, 3)
    x[-1, 1] = value
    return x


def refusal(path, x, *flags, command="run", **options):
    return taper(command, path, *save_inputs(x, path.parent), *flags, status=1, **options)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return export(gated(), with_value(1), tmp_path_factory.mktemp("gated") / "gated.pt2")


@both_forms
def test_a_failure_names_the_layer_and_the_message(decomposed, tmp_path):
    x = with_value(9)
    path = export(gated(), x, tmp_path / "model.pt2", decomposed)
    assert_all_close(run_model(path, x), run_eager(gated(), x))
    assert_says(refusal(path, with_value(10)), "layer '0'", "assertion", HOSTILE)
    assert_says(refusal(path, with_value(-6)), "assertion", ">= -5")
    assert_says(refusal(path, with_value(10), command="verify"), HOSTILE)


@pytest.mark.parametrize("device", ["cuda", "opencl"])
def test_on_a_gpu(path, device):
    x, flags, env = with_value(1), ("--device", device), environment_for(device)
    taper("verify", path, *save_inputs(x, path.parent), *flags, env=env)
    assert_says(refusal(path, with_value(11), *flags, env=env), "layer '0'", HOSTILE)


def test_in_a_library_and_in_python(path, tmp_path):
    x, folder = with_value(1), Folder(path, tmp_path / "out")
    for source in (path, folder.path):
        model = package.load(source)
        with pytest.raises(package.Error, match="layer '0': an assertion failed: not"):
            model(with_value(11))
        assert_all_close([model(x)], run_eager(gated(), x))


def test_made_up_inputs_are_not_held_to_them(tmp_path):
    def function(x):
        torch._assert_async((x > 5).all())
        return x.log()

    taper("bench", export(function, torch.full((3,), 6.0), tmp_path / "model.pt2"), "--runs", 1)


def test_at_another_batch(path):
    x = with_value(1, rows=7)
    assert_all_close(run_model(path, x, "--resize"), run_eager(gated(), x))
    assert_says(refusal(path, with_value(11, rows=7), "--resize"), HOSTILE)


def test_in_training_and_in_written_files(path, tmp_path):
    labels = torch.arange(10).numpy() % 2
    good = save_arrays(tmp_path / "good.npz", x=with_value(1, 10).numpy(), y=labels)
    bad = save_arrays(tmp_path / "bad.npz", x=with_value(11, 10).numpy(), y=labels)
    trained, quantized = tmp_path / "trained.pt2", tmp_path / "quantized.pt2"
    assert_says(train(path, bad, trained, "--no-shuffle", status=1), HOSTILE)
    train(path, good, trained)
    taper("quantize", path, "--data", good, "-o", quantized)
    for written in (trained, quantized, rewritten(path)):
        module = torch.export.load(written).module()
        assert_all_close(run_model(written, x := with_value(1)), run_eager(module, x), 0.02)
        assert_says(refusal(written, with_value(11)), "layer '0'", HOSTILE)
        with pytest.raises(RuntimeError, match="small"):
            module(with_value(11))


def test_only_the_branch_that_is_taken_asserts(tmp_path):
    def root(x):
        torch._assert_async((x > 0).all(), "no root")
        return x.sqrt()

    def function(x):
        return torch.cond(x.sum() > 0, root, torch.neg, (x,))

    path = export(function, torch.rand(3), tmp_path / "model.pt2")
    for source in (path, rewritten(path)):
        for x in (torch.rand(3), -torch.rand(3)):
            assert_all_close(run_model(source, x), [x.abs() ** (0.5 if x.sum() > 0 else 1)])
        assert_says(refusal(source, torch.tensor([5.0, -1, 0])), "no root")


def test_a_numbers_range(tmp_path):
    def function(x):
        count = x.sum().item()
        torch.sym_constrain_range(count, min=1, max=4)
        return functional.one_hot(x, 3) * count

    x = torch.tensor([1, 2])
    path = export(function, x, tmp_path / "model.pt2")
    assert_all_close(run_model(path, x), [function(x)])
    for values in ([0, 0], [2, 3]):
        refusal(path, torch.tensor(values))
