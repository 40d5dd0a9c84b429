"""Calls whose results nothing needs are no reason to refuse a model, unless they write."""

import pytest
import torch

from archives import Archive
from helpers import assert_all_close, export, run_model, taper


@torch.library.custom_op("taper_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_unused_calls_that_taper_lacks(tmp_path):
    def function(x):
        torch.rand([])  # as wav2vec2 draws for its layer drop
        torch.empty_like(x).uniform_().mul_(3)
        (torch.randn_like(x) @ x.mT).to(torch.float64).sum()
        torch.fft.rfft(x).tanh().abs()
        with torch.no_grad():
            torch.linalg.svdvals(x)
            y = x * 2
        return y + 1

    x = torch.randn(3, 4)
    path = export(function, x, tmp_path / "model.pt2")
    assert {"rand", "uniform_", "randn_like", "fft_rfft"} <= Archive(path).operators()
    assert_all_close(run_model(path, x), [x * 2 + 1])


WRITES = {
    "igamma_": lambda y: y[0].igamma_(y[1]),
    "tanh_": lambda y: torch.view_as_complex(y).tanh_(),
    "poisson": lambda y: y[1].add_(torch.poisson(torch.ones(2))),
    "double_": double_,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_call_that_writes_is_not_dead(tmp_path, name):
    def function(x):
        y = x + 1
        WRITES[name](y)
        return y

    path = export(function, torch.randn(3, 2), tmp_path / "model.pt2")
    assert name in taper("bench", path, status=1).stderr
