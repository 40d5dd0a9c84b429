"""A file that was exported for training runs only once its mode is chosen."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import taper as package
from helpers import assert_close, both_forms, export, randomize_norms, run_model, save_inputs, taper
from training import ANY_BATCH, assert_says, evaluate, save_arrays


class MonteCarlo(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.25, training=True)


def normalized():
    return randomize_norms(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))


@pytest.mark.parametrize("make", [normalized, lambda: MonteCarlo().eval()], ids=["norm", "dropout"])
def test_every_door_stops_until_the_mode_is_chosen(tmp_path, make):
    x = torch.randn(4, 6)
    path = export(make(), x, tmp_path / "m.pt2")
    assert_says(taper("run", path, *save_inputs(x, tmp_path), status=1), "m.pt2", "--mode eval")
    assert_says(taper("compile", path, "-o", tmp_path / "library", status=1), "--mode exported")
    assert not (tmp_path / "library").exists()
    with pytest.raises(package.Error, match="option mode"):
        package.load(path)


def test_a_file_that_is_the_same_in_both_modes_needs_no_choice(tmp_path):
    model, x = nn.Sequential(nn.Linear(6, 3), nn.Dropout(0), nn.LayerNorm(3)), torch.randn(4, 6)
    assert_close(run_model(export(model, x, tmp_path / "m.pt2"), x)[0], model(x))


@both_forms
@pytest.mark.filterwarnings("error::UserWarning:taper")
def test_norms_use_the_statistics_of_the_mode(tmp_path, decomposed):
    model, x, y = normalized(), torch.randn(8, 6), torch.randint(0, 3, (8,))
    path = export(copy.deepcopy(model), x[:4], tmp_path / "m.pt2", decomposed, ANY_BATCH)
    data = save_arrays(tmp_path / "data.npz", x=x, y=y)
    for mode in ("eval", "exported"):
        expected = model.train(mode == "exported")(x)
        assert_close(run_model(path, x, "--mode", mode)[0], expected)
        assert_close(package.load(path, mode=mode)(x), expected)
        loss = evaluate(path, data, "--mode", mode)["loss"]
        assert loss == pytest.approx(F.cross_entropy(expected, y).item(), 1e-5)
        taper("verify", path, "--mode", mode)
    taper("run", path, *save_inputs(x[:1], tmp_path), "--mode", "exported", status=1)


def test_monte_carlo_dropout_draws_anew_in_each_run(tmp_path):
    x = torch.ones(100, 200)
    path = export(MonteCarlo().eval(), x, tmp_path / "m.pt2")
    assert_close(run_model(path, x, "--mode", "eval")[0], x)
    model = package.load(path, mode="exported", seed=7)
    draws = torch.stack([model(x) for _ in range(40)])
    assert_close(draws.unique(), torch.tensor([0, 4 / 3]))
    dropped = (draws == 0).flatten(1).double()
    assert (dropped.mean(1) - 0.25).abs().max() < 0.015
    assert (torch.corrcoef(dropped) - torch.eye(40)).abs().max() < 0.035

    model.reset()
    assert torch.equal(model(x), draws[0])
    flags = ("--mode", "exported", "--seed")
    np.testing.assert_array_equal(run_model(path, x, *flags, 7)[0], draws[0])
    assert not np.array_equal(run_model(path, x, *flags, 8)[0], draws[0])
    taper("compile", path, "-o", tmp_path / "library", *flags, 7)
    library = package.load(tmp_path / "library")
    assert torch.equal(torch.stack([library(x), library(x)]), draws[:2])
    for options, kept in (({"mode": "eval"}, "--mode exported"), ({"seed": 8}, "--seed 7")):
        with pytest.raises(package.Error, match=f"compiled already, with {kept}"):
            package.load(tmp_path / "library", **options)


@pytest.mark.parametrize(("mode", "status"), [("eval", 0), ("exported", 1)])
def test_copies_fill_a_folders_batch_only_where_they_change_nothing(tmp_path, mode, status):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten())
    path, folder = export(model, torch.randn(2, 3, 4, 4), tmp_path / "m.pt2"), tmp_path / "library"
    taper("compile", path, "-o", folder, "--mode", mode)
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    result = taper("run", folder, tmp_path / "a.png", "--preprocess", "imagenet", status=status)
    assert ("give a multiple of 2" in result.stderr) == bool(status)


def test_attention_keeps_its_dropout(tmp_path):
    q = torch.zeros(1, 1, 64, 4)
    values = torch.eye(64)[None, None]
    path = export(
        lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5),
        (q, values),
        tmp_path / "m.pt2",
    )
    weights = run_model(path, (q, values), "--mode", "exported")[0]
    assert_close(np.unique(weights), np.float32([0, 2 / 64]))
    assert abs((weights == 0).mean() - 0.5) < 0.04
