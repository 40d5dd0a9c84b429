"""A model that was exported without eval() runs as if it had been, and says so."""

import pytest
import torch
from torch import nn
from torchvision import models, ops

from helpers import (
    assert_all_close,
    both_forms,
    export,
    randomize_norms,
    run_eager,
    run_model,
    save_inputs,
    taper,
)


def convolutional():
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8, eps=0.02),
        nn.Dropout2d(0.2),
        ops.StochasticDepth(0.3, "row"),
        ops.StochasticDepth(0.1, "batch"),
        nn.Flatten(),
        nn.Dropout(0.4, inplace=True),
        nn.Linear(32, 5),
        nn.BatchNorm1d(5, affine=False),
    )
    return layers, torch.randn(2, 3, 4, 4)


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), torch.randn(2, 5, 16)


def recurrent():
    return nn.Sequential(nn.Dropout(), nn.GRU(4, 5, num_layers=2, dropout=0.3)), torch.randn(
        2, 3, 4
    )


def shifted_windows():
    """Its mask is built by writes through slices."""
    block = models.swin_transformer.SwinTransformerBlock(
        8, 2, [4, 4], [2, 2], dropout=0.1, attention_dropout=0.1, stochastic_depth_prob=0.1
    )
    nn.init.normal_(block.attn.relative_position_bias_table)
    return block, torch.randn(2, 7, 8, 8)


@both_forms
@pytest.mark.parametrize("make", [convolutional, transformer, recurrent, shifted_windows])
def test_runs_in_eval_mode(tmp_path, make, decomposed):
    model, x = make()
    expected = run_eager(randomize_norms(model).eval(), x)
    path = export(model.train(), x, tmp_path / "model.pt2", decomposed)
    assert_all_close(run_model(path, x, "--mode", "eval"), expected)
    assert "--mode" in taper("run", path, *save_inputs(x, tmp_path), status=1).stderr
    assert "update" not in taper("inspect", path, "--stage", "graph").stdout


def test_other_random_numbers_are_drawn_in_eval_mode_too(tmp_path):
    def noisy(x):
        return torch.dropout(x, 0.5, True) + torch.empty(500).bernoulli_(0.3)

    x = torch.ones(500)
    path = export(noisy, x, tmp_path / "model.pt2")
    assert set(run_model(path, x, "--mode", "eval")[0]) == {1, 2}
    result = taper("run", path, *save_inputs(x, tmp_path), "--mode", "eval")
    assert "draws random numbers in eval mode too" in result.stderr
