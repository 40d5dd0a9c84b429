"""LSTM, GRU and plain RNN layers, and their cells."""

import functools

import pytest
import torch
from torch import nn
from torch.export import Dim

from helpers import (
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    runnable_targets,
    taper,
)

LAYERS = {
    "lstm": functools.partial(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "lstm-projected": functools.partial(nn.LSTM, num_layers=2, proj_size=3, bidirectional=True),
    "lstm-unbiased": functools.partial(nn.LSTM, bias=False, proj_size=4),
    "gru": functools.partial(nn.GRU, num_layers=3, bidirectional=True, dropout=0.5),
    "gru-unbiased": functools.partial(nn.GRU, bias=False, batch_first=True),
    "tanh": functools.partial(nn.RNN, num_layers=2),
    "relu": functools.partial(nn.RNN, nonlinearity="relu", bidirectional=True, bias=False),
}


class Twice(nn.Module):
    """Runs a layer from zeros, and then from the state that it reached."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        first = self.layer(x)
        return first, self.layer(x, first if isinstance(self.layer, nn.RNNCellBase) else first[1])


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    assert_matches_eager(Twice(LAYERS[name](5, 19)), torch.randn(4, 3, 5))


@pytest.mark.parametrize("batch", [6, 7, 8, 9])
def test_batches_that_share_out_the_registers_differently(batch):
    assert_matches_eager(nn.LSTM(5, 19), torch.randn(3, batch, 5), targets=runnable_targets())


@pytest.mark.parametrize("name", ["lstm-projected", "gru-unbiased"])
def test_unbatched_input(name):
    assert_matches_eager(Twice(LAYERS[name](5, 7)), torch.randn(4, 5))


@both_forms
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell(cell, decomposed):
    assert_matches_eager(Twice(cell(5, 7)), torch.randn(3, 5), decomposed=decomposed)


@pytest.mark.parametrize("name", ["lstm", "gru-unbiased"])
def test_dynamic_batch_and_length(name):
    assert_matches_eager(
        Twice(LAYERS[name](5, 7)),
        torch.randn(3, 6, 5),
        "--resize",  # the export fixes an RNN's length
        dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.AUTO}],
        other_inputs=[torch.randn(1, 6, 5), torch.randn(18, 6, 5), torch.randn(3, 9, 5)],
    )


@pytest.mark.parametrize("name", ["lstm", "gru-unbiased", "tanh"])
def test_an_unrolled_layer_runs_with_a_note(tmp_path, name):
    model, x = nn.Sequential(LAYERS[name](5, 7)).eval(), torch.randn(2, 3, 5)
    path = export(model, x, tmp_path / "unrolled.pt2", decomposed=True)
    assert_all_close(run_model(path, x), run_eager(model, x))
    assert taper("inspect", path).stderr.count("layer '0': decomposition has unrolled") == 1
    assert "unrolled" not in taper("inspect", export(model, x, tmp_path / "whole.pt2")).stderr


def test_the_graph_does_not_grow_with_the_length(tmp_path):
    model, sizes = nn.LSTM(5, 7, 2).eval(), set()
    for length in (2, 40):
        path = export(model, torch.randn(length, 3, 5), tmp_path / "model.pt2")
        graph = taper("inspect", path, "--stage", "graph").stdout
        assert graph.count(" rnn(") == 2
        sizes.add(graph.count("\n"))
    assert len(sizes) == 1
