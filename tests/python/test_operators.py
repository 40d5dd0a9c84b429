"""What PyTorch's own samples leave out: other operators, other sizes, aliases, ties and errors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import assert_matches_eager, both_forms, export, save_inputs, taper

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")


@both_forms
def test_layers_without_samples(decomposed):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2))
            self.fold = nn.Fold((5, 6), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2))
            self.unfold = nn.Unfold((2, 3), dilation=(2, 1), padding=1, stride=(1, 2))

        def forward(self, x, flat, solid):
            return (
                self.normed(x),
                self.fold(self.unfold(x)),
                self.fold(self.unfold(x[0])),
                F.affine_grid(flat, (2, 4, 3, 5), align_corners=False),
                F.affine_grid(solid, (2, 4, 2, 3, 5), align_corners=True),
                F.interpolate(x, (2, 11), mode="bicubic", antialias=True),
                F.interpolate(x, (3, 4), mode="bilinear", antialias=True, align_corners=True),
                F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
                torch.hann_window(7) + torch.blackman_window(7, periodic=False),
                torch.hamming_window(6, False, 0.6, 0.4) + torch.bartlett_window(6),
                torch.hann_window(1),
                x[0, 0].T.repeat(2, 1).fill_diagonal_(7, wrap=True),
            )

    inputs = torch.randn(2, 4, 5, 6), torch.randn(2, 2, 3), torch.randn(2, 3, 4)
    assert_matches_eager(Layers(), inputs, decomposed=decomposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_backward(transposed):
    x = torch.randn(2, 4, 8, 9)
    weight = torch.randn((4, 3, 3, 2) if transposed else (6, 2, 3, 2))
    options = [2, 3], [1, 0], [1, 2], transposed, [transposed, 0], 2
    gradient = torch.randn_like(aten.convolution(x, weight, None, *options))
    assert_matches_eager(
        lambda *tensors: aten.convolution_backward(*tensors, [6], *options, [True] * 3),
        (gradient, x, weight),
    )


def test_other_gradients():
    def gradients(x, gradient, weight, index):
        _, mean, rstd = aten.native_layer_norm(x, [7, 6], weight, weight, 1e-5)
        layer = aten.native_layer_norm_backward(
            gradient, x, [7, 6], mean, rstd, weight, weight, [True] * 3
        )
        gamma = weight[0, :4].clone()
        _, mean, rstd = aten.native_group_norm(x, gamma, None, 2, 4, 42, 2, 1e-5)
        group = aten.native_group_norm_backward(
            gradient, x, mean, rstd, gamma, 2, 4, 42, 2, [True] * 3
        )
        part = gradient[..., :4, :4]
        return (
            *layer,
            *group,
            aten.avg_pool2d_backward(part, x, [3, 3], [2, 2], [1, 1], True, False, None),
            aten.avg_pool2d_backward(part, x, [3, 3], [2, 2], [1, 1], True, True, None),
            aten._adaptive_avg_pool2d_backward(part, x),
            aten.embedding_dense_backward(gradient[0], index, 5, 1, True),
            aten._log_softmax_backward_data(gradient, x, 1, torch.float32),
        )

    inputs = torch.randn(2, 4, 7, 6), torch.randn(2, 4, 7, 6), torch.randn(7, 6)
    assert_matches_eager(gradients, (*inputs, torch.randint(5, (4, 7))))


def test_other_sizes_than_the_example():
    def composites(x, y):
        rows, columns = x.shape
        ordered = x.sort(1).values
        return (
            torch.einsum("ij,kj,k->i", x, y, y[:, 0]),
            *x.topk(2),
            *x.median(1),
            *x.cummax(0),
            *x.tensor_split([1, 2], 1),
            *torch.meshgrid(x[0], y[:, 0], indexing="xy"),
            x.logcumsumexp(1),
            x.quantile(0.3, 1),
            torch.searchsorted(ordered, y),
            x.diagonal(1),
            torch.diag_embed(x, -1),
            torch.eye(rows, columns),
            torch.cdist(x, y),
            F.pdist(x),
            x.diff(n=2),
            x.repeat_interleave(2, 0),
            x.scatter_reduce(1, y.argsort(1) // 2, y, "mean"),
            x.masked_scatter(y > 0, y),
            F.cross_entropy(x, y.argmax(1), label_smoothing=0.1),
            F.unfold(x[None, None], 2),
        )

    def inputs(*shape):
        return torch.randn(shape), torch.randn(shape)

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    others = [inputs(3, 4), inputs(9, 5), inputs(4, 70)]
    assert_matches_eager(composites, inputs(5, 7), dynamic_shapes=[sizes] * 2, other_inputs=others)


@both_forms
def test_views_share_memory(decomposed):
    def writes(x):
        a, b, square = x[0].clone(), x[1, :2].clone(), x.clone()
        views = (
            *torch.meshgrid(a, b, indexing="ij"),
            *torch.broadcast_tensors(a, b[:, None]),
            *torch.atleast_2d(a, b),
            square.movedim(0, 1),
            square.diagonal(-1),
        )
        a.add_(1)
        views[5].mul_(3)
        square.diagonal().zero_()
        square.tensor_split([1, 3], 1)[1].neg_()
        return [view + 0 for view in (*views, b, square)]

    assert_matches_eager(writes, torch.randn(4, 4), decomposed=decomposed)


def test_rows_with_nan_infinity_and_ties():
    def rows(x):
        return (
            *x.sort(stable=True, descending=True),
            *x.median(1),
            *x.nanmedian(1),
            *x.cummax(1),
            *x.cummin(1),
            x.topk(3).values,
            x.logsumexp(1),
            x.logcumsumexp(1),
            x.nanmean(1),
            x.norm(INF, 1),
            torch.bucketize(x, torch.tensor([-1.0, 2, 2, 900])),
            x.nan_to_num(posinf=9, neginf=-9),
        )

    x = [[2, 2, -1, 2, -1], [1, NAN, 3, NAN, 0], [-INF] * 5, [1, INF, INF, 0, -INF]]
    assert_matches_eager(rows, torch.tensor([*x, [-900, -899, 0, 900, 1]]))


def test_truncated_linspace_picks_the_same_indices():
    def indices(x):
        return [torch.linspace(0, last, 16).long() + x for last in range(15, 400, 15)]

    assert_matches_eager(indices, torch.tensor(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: F.one_hot(index, 3),
        lambda x, index: F.cross_entropy(x, index),
        lambda x, index: x.scatter(1, index[:, None], 1.0),
        lambda x, index: x.index_add(0, index, x),
        lambda x, index: F.embedding_bag(index[None], x),
    ],
)
def test_an_index_out_of_range_is_an_error(function, tmp_path):
    x = torch.randn(3, 3)
    model = export(function, (x, torch.tensor([0, 1, 2])), tmp_path / "model.pt2")
    inputs = save_inputs((x, torch.tensor([0, 3, 2])), tmp_path)
    assert "out of range" in taper("run", model, *inputs, status=1).stderr


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (lambda x: torch.fft.rfft(x).tanh().abs(), "tanh", "complex numbers"),
        (lambda x: x.to_sparse().to_dense(), "to_sparse", "sparse tensors"),
        (lambda x: torch.poisson(x.abs()), "poisson", "its distribution"),
        (lambda x: torch.linalg.matrix_norm(x, 2), "linalg_matrix_norm", "singular values"),
    ],
)
def test_a_refusal_names_the_operator_and_the_reason(function, name, reason, tmp_path):
    x = torch.randn(3, 3)
    model = export(function, x, tmp_path / "model.pt2")
    message = taper("run", model, *save_inputs(x, tmp_path), status=1).stderr
    assert f"aten.{name}." in message
    assert reason in message


def test_values_that_eager_rejects_stop_the_run(tmp_path):
    def checked(x, target, share, lengths, repeats, classes, values):
        return (
            F.binary_cross_entropy(x, target),
            x.quantile(share, interpolation="lower"),
            torch.segment_reduce(x, "sum", lengths=lengths),
            x.repeat_interleave(repeats, output_size=3),
            F.multilabel_margin_loss(x, classes),
            values.histogram(3).hist,
        )

    good = [[0.5, 1.0], [0.0, 1.0], [0.5], [1, 1], [1, 2], [1, -1], [0.0, 2.0]]
    inputs = [torch.tensor(values) for values in good]
    assert_matches_eager(checked, inputs)
    path = export(checked, inputs, tmp_path / "model.pt2")
    for place, values, message in [
        (0, [1.5, 0.5], "between 0 and 1"),
        (1, [torch.nan, 1.0], "between 0 and 1"),
        (2, [1.1], "a quantile must be"),
        (3, [3, -1], "a count is negative"),
        (4, [1, 1], "do not add up"),
        (5, [-1, 2], "a class or -1"),
        (6, [0.0, torch.nan], "must be finite"),
    ]:
        bad = [*inputs[:place], torch.tensor(values), *inputs[place + 1 :]]
        with pytest.raises(RuntimeError):
            checked(*bad)
        assert message in taper("run", path, *save_inputs(bad, tmp_path), status=1).stderr
