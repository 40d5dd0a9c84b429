"""Small cases of faults that other compilers have shipped."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import (
    assert_all_close,
    assert_close,
    assert_matches_eager,
    both_forms,
    export,
    run_eager,
    run_model,
    runnable_targets,
    save_inputs,
    taper,
)

INF, NAN = float("inf"), float("nan")
WIDEST_TILE = 64  # four vectors of sixteen lanes


@pytest.fixture
def outputs_of(tmp_path):
    """taper's outputs, where the right ones are known without eager."""

    def run(module, *inputs, decomposed=False):
        return run_model(export(module, inputs, tmp_path / "model.pt2", decomposed), inputs)

    return run


def error_of(path, inputs):
    return taper("run", path, *save_inputs(inputs, path.parent), status=1).stderr


@both_forms
def test_nan_propagates(decomposed):
    x = torch.randn(5, 37)
    x[0, 0] = x[1, 18] = x[2, 36] = x[3, 5] = x[3, 30] = NAN

    def function(x):
        return (
            *(x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), *x.max(1), *x.min(1), x.max()),
            *(x.amax(0), x.relu(), x.clamp(0, 6), torch.maximum(x, x.flip(1))),
            functional.max_pool1d(x[None], 37),
            functional.max_pool2d(x[None, :, None], (1, 3), 1),
        )

    assert_matches_eager(function, x, decomposed=decomposed, targets=runnable_targets())


def test_algebraic_shortcuts_change_nothing(outputs_of):
    x = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.5, 1e-30, 3e38, 0.1, 70000.0, 2049.0])

    def function(x):
        return (
            *(x * 0, 0 * x, x - x, x / x, x + 0, x - 0, 0 - x, 0 / x, x * 1, x * -1, x + -x),
            *(x == x, x != x, x <= x, ~(x < 1), x**0, x * 2 / 2, (x + 1) - 1, (x + 1e8) - 1e8),
            *(x.abs().neg(), (x * x).sqrt().isinf(), x.sqrt().square().isnan()),
            *(x.exp().log().isinf(), torch.where(x > 0, x, 0), x * torch.zeros_like(x)),
            *(x.half().float(), x.bfloat16().float(), x.double().float(), x.bool().float()),
            x[5:7].int().float(),
        )

    pairs = zip(outputs_of(function, x), run_eager(function, x), strict=True)
    for index, (actual, expected) in enumerate(pairs):
        assert_close(actual, expected, 0, f"output {index}")
        zeros = expected == 0
        assert (np.signbit(actual[zeros]) == np.signbit(expected[zeros])).all(), f"output {index}"


def test_zero_weights_do_not_hide_infinities():
    linear = nn.Linear(5, 3)
    nn.init.zeros_(linear.weight)
    x = torch.ones(2, 5)
    x[0, 2] = INF
    assert_matches_eager(linear, x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_floor_division(outputs_of, dtype):
    least = torch.iinfo(dtype).min
    a, b = torch.tensor([[-7, 7, -7, least], [2, -2, -2, -1]], dtype=dtype)
    quotient, remainder = outputs_of(lambda a, b: (a // b, a % b), a.clone(), b.clone())
    assert_close(quotient, torch.tensor([-4, -4, 3, least], dtype=dtype))
    assert_close(remainder, torch.tensor([1, -1, -1, 0], dtype=dtype))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_is_an_error(tmp_path, divide):
    inputs = torch.tensor([1, 2, 3]), torch.tensor([1, 0, 1])
    assert "zero" in error_of(export(divide, inputs, tmp_path / "model.pt2"), inputs)


@both_forms
def test_overwriting_with_own_reverse_or_transpose(outputs_of, decomposed):
    def function(x):
        flipped, transposed, shifted = x + 1, x + 2, x + 3
        flipped.copy_(flipped.flip(0, 1))
        transposed.copy_(transposed.t().clone())
        shifted[1:] = shifted[:-1].clone()
        return flipped, transposed, shifted

    x = torch.randn(37, 37)
    expected = [(x + 1).flip(0, 1), (x + 2).t(), torch.cat([x[:1], x[:-1]]) + 3]
    assert_all_close(outputs_of(function, x, decomposed=decomposed), expected, 0)


@both_forms
def test_overwriting_a_buffer_with_its_own_transpose(decomposed, outputs_of):
    class Turn(nn.Module):
        def __init__(self, state):
            super().__init__()
            self.register_buffer("state", state.clone())

        def forward(self, x):
            self.state.copy_(self.state.t().flip(0))
            return self.state + x

    state, x = torch.randn(37, 37), torch.randn(37)
    actual = outputs_of(Turn(state), x, decomposed=decomposed)
    assert_all_close(actual, [state.t().flip(0) + x], 0)


@both_forms
def test_average_pool_with_ceil_mode(decomposed):
    def function(x):
        return [
            functional.avg_pool2d(x, 3, 2, padding, ceil_mode=True, count_include_pad=include)
            for padding in (0, 1)
            for include in (False, True)
        ]

    assert_matches_eager(function, torch.randn(2, 3, 6, 8), decomposed=decomposed)


@both_forms
@pytest.mark.parametrize("row", [50_000 + torch.arange(8.0), torch.full((8,), 50_000.1)])
def test_variance_far_from_zero(outputs_of, row, decomposed):
    def function(x):
        return (
            functional.layer_norm(x, (8,)),
            functional.group_norm(x[None], 3),
            functional.batch_norm(x.t(), None, None, training=True),
            x.var(1),
            x.std(1, correction=0),
        )

    x = row.repeat(3, 1)
    expected = [output.astype(np.float32) for output in run_eager(function, x.double())]
    assert_all_close(outputs_of(function, x, decomposed=decomposed), expected)


@both_forms
@pytest.mark.parametrize("additive", [False, True])
def test_fully_masked_query_gives_zeros(outputs_of, additive, decomposed):
    mask = torch.rand(37, 37) > 0.3
    mask[4] = False
    mask[5, :-1], mask[5, -1] = False, True
    if additive:
        mask = torch.where(mask, 0, -INF)
    inputs = (*(torch.randn(1, 2, 37, 16) for _ in range(3)), mask)
    (actual,) = outputs_of(functional.scaled_dot_product_attention, *inputs, decomposed=decomposed)
    assert not actual[:, :, 4].any()
    assert_close(actual, functional.scaled_dot_product_attention(*inputs))


def test_softmax_of_all_minus_infinity_gives_nan():
    """Also where it is the middle of attention written out."""

    def function(query, key, value, mask):
        return mask.softmax(-1), (query @ key.mT + mask).softmax(-1) @ value

    mask = torch.zeros(37, 37)
    mask[4] = -INF
    inputs = (*(torch.randn(1, 2, 37, 16) for _ in range(3)), mask)
    assert np.isnan(run_eager(function, inputs)[1][:, :, 4]).all()
    assert_matches_eager(function, inputs)


@both_forms
def test_huge_logits_stay_finite(decomposed):
    def function(query, key, value):
        return (
            (query * 1e14).softmax(-1),
            (query * 1e14).log_softmax(-1),
            (query @ key.mT * 1e14).softmax(-1) @ value,
            functional.scaled_dot_product_attention(query, key, value, scale=1e14),
        )

    inputs = [torch.randn(1, 2, 37, 16) for _ in range(3)]
    assert all(np.isfinite(output).all() for output in run_eager(function, inputs))
    assert_matches_eager(function, inputs, decomposed=decomposed, targets=runnable_targets())


def test_sum_over_the_middle_of_a_permuted_tensor():
    def function(x):
        return [x.permute(order).sum(1) for order in ((2, 1, 0), (1, 0, 2), (0, 2, 1), (2, 0, 1))]

    assert_matches_eager(function, torch.randn(35, 5, 35), targets=runnable_targets())


def along_each_axis(x, y):
    return (
        x.permute(2, 1, 0).sum(1),
        x.sum(0),
        x.sum(2),
        x.softmax(2),
        x.relu(),
        y @ y.t(),
        y.t() @ y,
    )


@pytest.mark.parametrize(
    "extents",
    [(0, 1, 7, 17), pytest.param(range(WIDEST_TILE + 2), marks=pytest.mark.full(seconds=25))],
    ids=["some", "all"],
)
def test_every_fixed_extent(extents):
    for n in extents:
        inputs = torch.randn(n, 5, n), torch.randn(n, 19)
        assert_matches_eager(along_each_axis, inputs, targets=runnable_targets())


def test_every_dynamic_extent():
    n = torch.export.Dim("n")
    cases = [(torch.randn(n, 5, n), torch.randn(n, 19)) for n in range(1, WIDEST_TILE + 2)]
    assert_matches_eager(
        along_each_axis,
        cases[34],
        dynamic_shapes=({0: n, 2: n}, {0: n}),
        other_inputs=cases,
        targets=runnable_targets(),
    )


@both_forms
def test_dtype_argument_of_a_reduction(decomposed):
    """The sums are beyond float16."""

    def function(x):
        return x.mean(1, dtype=torch.float32), x.sum(1, dtype=torch.float32), x.mean(1)

    x = (60_000 * torch.rand(3, 1000)).half()
    assert_matches_eager(function, x, decomposed=decomposed)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_zero_points_of_either_width(outputs_of, dtype):
    import torch.ao.quantization.fx._decomposed  # registers the operator

    class Dequantize(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scales", torch.tensor([0.5, 0.25, 2.0]))
            self.register_buffer("zero_points", torch.tensor([3, -5, 100], dtype=dtype))

        def forward(self, codes):
            return torch.ops.quantized_decomposed.dequantize_per_channel(
                codes, self.scales, self.zero_points, 0, -128, 127, torch.int8
            )

    model, codes = Dequantize(), torch.randint(-128, 128, (3, 37), dtype=torch.int8)
    expected = (codes.float() - model.zero_points[:, None]) * model.scales[:, None]
    assert_all_close(outputs_of(model, codes), [expected], 0)


@both_forms
def test_final_state_of_a_bidirectional_lstm_feeds_where(decomposed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(5, 7, num_layers=2, bidirectional=True)

        def forward(self, x):
            _, (h, c) = self.lstm(x)
            return torch.where(h > 0, h, c)

    assert_matches_eager(Model(), torch.randn(3, 2, 5), decomposed=decomposed)


class Gather(nn.Module):
    def forward(self, indices):
        return torch.arange(10.0).gather(0, indices)


@pytest.mark.parametrize("layer", [nn.Embedding(10, 4), Gather()], ids=["embedding", "gather"])
def test_index_out_of_range_names_the_layer(tmp_path, layer):
    model = nn.Sequential()
    model.add_module("lookup", layer)
    good = torch.tensor([0, 9, 3])
    path = export(model, good, tmp_path / "model.pt2")
    assert_all_close(run_model(path, good), run_eager(model, good))
    for index in (10, -1, 2**32 + 1, -(2**63)):
        assert "lookup" in error_of(path, torch.tensor([0, index, 3]))
