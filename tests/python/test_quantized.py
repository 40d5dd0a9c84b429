"""The operators of converted and QAT-prepared models, which must round exactly as eager does."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from helpers import (
    assert_all_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    taper_json,
)
from quantizing import Residual, decibels
from test_torchao_parity import prepared

OPS = torch.ops.quantized_decomposed


@both_forms
def test_quantize_and_dequantize(decomposed):
    def function(x, scales, zero_points):
        results = []
        for limits in ((-128, 127, torch.int8), (0, 15, torch.uint8)):
            for ops, parameters in (
                ((OPS.quantize_per_tensor, OPS.dequantize_per_tensor), (0.03, 3)),
                ((OPS.quantize_per_tensor, OPS.dequantize_per_tensor), (scales[0], zero_points[0])),
                ((OPS.quantize_per_channel, OPS.dequantize_per_channel), (scales, zero_points, 1)),
            ):
                codes = ops[0](x, *parameters, *limits)
                results += [codes, ops[1](codes, *parameters, *limits)]
        return results

    x = torch.cat([3 * torch.randn(2, 3, 37), 0.25 * torch.arange(-55.0, 56).view(1, 3, 37)])
    inputs = x, torch.tensor([0.5, 0.011, 0.3]), torch.tensor([3, 0, 9])
    assert_matches_eager(function, inputs, decomposed=decomposed, tolerance=0)


class Observed(nn.Module):
    """Returns its state too, after seeing the input twice."""

    def __init__(self, channels, observes, quantizes, symmetric):
        super().__init__()
        self.settings = (0.25, -128, 127, 0, channels > 1, symmetric)
        self.observes, self.quantizes = (
            nn.Buffer(torch.tensor([x])) for x in (observes, quantizes)
        )
        self.low = nn.Buffer(torch.full((channels,), torch.inf if observes else -1.0))
        self.high = nn.Buffer(torch.full((channels,), -torch.inf if observes else 2.0))
        self.scale = nn.Buffer(torch.ones(channels))
        self.zero_point = nn.Buffer(torch.zeros(channels, dtype=torch.int32))

    def forward(self, x):
        state = self.low, self.high, self.scale, self.zero_point
        results = [
            torch.fused_moving_avg_obs_fake_quant(
                y, self.observes, self.quantizes, *state, *self.settings
            )
            for y in (x, 2 * x)
        ]
        return *results, *(tensor.clone() for tensor in state)


@pytest.mark.parametrize(
    ("channels", "observes", "quantizes", "symmetric", "decomposed"),
    [
        (1, 1, 1, False, False),
        (6, 1, 1, False, True),
        (6, 1, 1, True, False),
        (1, 0, 1, True, True),
        (6, 1, 0, False, False),
    ],
)
def test_observer(tmp_path, channels, observes, quantizes, symmetric, decomposed):
    x = torch.randn(6, 37)
    x[1], x[2], x[3], x[4] = x[1].abs(), -x[2].abs(), 0, x[4] * 1e-4
    path = export(
        Observed(channels, observes, quantizes, symmetric), x, tmp_path / "a.pt2", decomposed
    )
    expected = run_eager(Observed(channels, observes, quantizes, symmetric), x)
    assert_all_close(run_model(path, x), expected, 1e-6)


@pytest.mark.parametrize(
    ("preset", "trains", "decomposed"),
    [
        ("x86", False, False),
        ("xnnpack", False, False),
        pytest.param("x86", True, True, marks=pytest.mark.full(seconds=24)),
        pytest.param("xnnpack", True, False, marks=pytest.mark.full(seconds=24)),
        pytest.param("xnnpack", False, True, marks=pytest.mark.full(seconds=24)),
    ],
)
def test_a_model_that_torchao_converted_runs_in_integers(tmp_path, preset, trains, decomposed):
    x = torch.randn(
        64, 3, 5, 7
    )  # the mean of an even number of codes often lies midway between two
    module = prepared(Residual().train(trains), x, preset, trains)
    module(x)
    converted = convert_pt2e(module)
    path = export(converted, x, tmp_path / "model.pt2", decomposed)
    # One code in the wrong place costs less than this, and a wrong scale or zero point far more.
    assert decibels(torch.tensor(run_model(path, x)[0]), converted(x)) > 55
    products = {}
    for target in ("x86-64-v4-vnni", "x86-64-v3"):
        launches = taper_json("inspect", path, "--stage", "kernels", "--target", target)["launches"]
        products[target] = [each["summary"] for each in launches if "contract" in each["summary"]]
    # Without VNNI the codes are rounded in the same launches, and stored wider.
    assert ["round_within" in summary for summary in products["x86-64-v3"][:3]] == [True] * 3
    assert [" u8[" in summary for summary in products["x86-64-v4-vnni"]] == [
        True,
        True,
        True,
        False,
    ]
