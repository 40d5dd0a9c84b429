"""Gradients at the points where an operator's formula has a kink, a tie or a pole."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import both_forms, export
from test_gradients import train

F = functional
KINKS = [-6.0, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20]
FAR = [-200.0, -90, -30, 30, 90, 200]
ROWS = [[0.0, 0, 0, 0], [2, 2, 2, 2], [1, 0, -3, 2], [1, 0, -3, 2]]
SIGNS = torch.tensor([1.0, -1, 1, -1])
SEEN = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]]).bool()
TIED = [[1.0, 2, 2, 0], [2, 2, -1, -1], [0, 2, 0, 0], [1, -1, 1, 2]]
BAGS = torch.tensor([[0, 1, 1], [3, 2, 1]])
TARGETS = torch.tensor([2, 0, 2, 1])
ACTIVATIONS = """relu gelu silu mish elu selu celu leaky_relu softplus softsign logsigmoid
    tanhshrink hardshrink sigmoid tanh"""
BOUNDED = "relu6 hardtanh hardsigmoid hardswish softshrink"


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, SEEN)


def sample_at(points):
    picture, grid = torch.arange(25.0).sin().view(1, 1, 5, 5), points.view(1, 1, 4, 2)
    return F.grid_sample(picture, grid, align_corners=True)


def each(loss, *others, **options):
    return lambda x: loss(x, *others, reduction="none", **options)


# Each is a function and the value of the parameter that it is given.
CASES = {
    **{name: (getattr(F, name), KINKS + FAR) for name in f"{ACTIVATIONS} {BOUNDED}".split()},
    "abs": (torch.abs, KINKS),
    "sinc": (torch.sinc, KINKS),
    "clamp": (lambda x: x.clamp(0, 1) + x.clamp(min=-1) + x.clamp_max(3), KINKS),
    "clamp_by_tensors": (lambda x: x.clamp(x.flip(0)) + x.clamp(None, x.roll(1, 0)), ROWS),
    "powers": (lambda x: x**2 + x**0 + x**4 + x.abs() ** 1.5 + x.relu() ** 0.3, KINKS[:-1]),
    "logaddexp": (lambda x: x.logaddexp(torch.zeros_like(x)) + x.logaddexp(-x), KINKS + FAR),
    "logsumexp": (lambda x: x.masked_fill(~SEEN, -torch.inf)[1:].logsumexp(1), ROWS),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), ROWS),
    "softmax": (lambda x: x.masked_fill(~SEEN, -torch.inf)[1:].softmax(1), ROWS),
    "attention_to_nothing": (attend, ROWS),
    **{f"norm_{p}".replace(".", "_"): (lambda x, p=p: x.norm(p, 1), ROWS) for p in (0.5, 1, 2, 3)},
    "normalize": (lambda x: F.normalize(x, eps=0.1), ROWS),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.flip(0), eps=0.1), ROWS),
    "cdist": (lambda x: torch.cdist(x, x), ROWS),
    "pdist": (F.pdist, ROWS),
    "pairwise_distance": (lambda x: F.pairwise_distance(x, x, eps=0), ROWS),
    "renorm": (lambda x: x.renorm(2, 0, 3.9), ROWS),
    "spread": (lambda x: x.std(1) + x.var(1), ROWS),
    "layer_norm": (lambda x: F.layer_norm(x, (4,), eps=0.1), ROWS),
    "logits_loss": (each(F.binary_cross_entropy_with_logits, torch.full((16,), 0.2)), KINKS + FAR),
    "saturated_loss": (lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).float()), FAR),
    "soft_margin": (each(F.soft_margin_loss, SIGNS.expand(4, 4)), ROWS),
    "ranking": (lambda x: F.margin_ranking_loss(x[2], x[3], SIGNS), ROWS),
    "hinge": (each(F.hinge_embedding_loss, -SIGNS.expand(4, 4)), ROWS),
    "smooth_l1": (each(F.smooth_l1_loss, torch.zeros(10)), KINKS),
    "huber": (each(F.huber_loss, torch.zeros(10), delta=3), KINKS),
    "bounds_that_meet": (lambda x: x.clamp(x.T, x.flip(0)), TIED),
    "filled_twice": (lambda x: x.index_fill(0, TARGETS, x[3, 0]), TIED),
    "pixel_centres": (sample_at, [-1.0, -0.5, 0, 0.5, 1, 0, -0.5, 0.5]),
    "first_of_equals": (lambda x: x.max(1).values + 3 * x.min(0).values, TIED),
    "shared_by_equals": (lambda x: x.amax(1) + 3 * x.amin(0) + 5 * x.max(), TIED),
    "extreme_of_constant": (lambda x: x.maximum(torch.zeros(1)) + torch.ones(10).minimum(x), KINKS),
    "extreme_of_numbers": (lambda x: x.fmax(x.T) + 3 * x.fmin(x.flip(0)), TIED),
    "medians": (lambda x: x.median(1).values + 3 * x.median() + 5 * x.nanmedian(), TIED),
    "running_extremes": (lambda x: x.cummax(1).values + 3 * x.cummin(0).values, TIED),
    **{
        f"adaptive_max_{size}": (lambda x, size=size: F.adaptive_max_pool2d(x[None], size), TIED)
        for size in (1, 2, 3)
    },
    **{
        f"scatter_max_{keeps}": (
            lambda x, keeps=keeps: x.scatter_reduce(
                0, TARGETS.expand(4, 4).T, x.flip(1), "amax", include_self=keeps
            ),
            TIED,
        )
        for keeps in (False, True)
    },
    "bag_of_equals": (lambda x: F.embedding_bag(BAGS, x, mode="max"), TIED),
    "by_frequency": (lambda x: F.embedding(BAGS, x, 3, scale_grad_by_freq=True), TIED),
    "greatest_gap": (lambda x: torch.cdist(x, x.flip(0), torch.inf), TIED),
    "short_cosine": (lambda x: F.cosine_similarity(x, x.flip(0), eps=3.1), TIED),
    "xlogy": (lambda x: x.xlogy(x.T + 3), TIED),
    "erfinv": (torch.erfinv, [-0.5, 0, 0.9]),
    "logit_at_bounds": (lambda x: x.logit(0.25), [0, 0.25, 0.5, 0.75, 1]),
    "nearly_saturated": (lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones(2)), [-30.0, -9]),
}
# Decomposition turns these into clamps and minima, which have other slopes at a bound.
NOT_DECOMPOSED = {"hardsigmoid", "hardswish", "logsigmoid", "logits_loss"}
# It also drops the gradient formulas that these have of their own.
NOT_DECOMPOSED |= {
    "pixel_centres",
    "filled_twice",
    "bounds_that_meet",
    "short_cosine",
    "xlogy",
    "nearly_saturated",
}


class Points(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.functions = [function for function, _ in cases.values()]
        self.points = nn.ParameterDict(
            [(f"of_{name}", torch.tensor(value)) for name, (_, value) in cases.items()]
        )

    def forward(self, x):
        pairs = zip(self.functions, self.points.values(), strict=True)
        return x + torch.cat([function(point).flatten() for function, point in pairs])


def assert_same_gradients(folder, model, decomposed=False):
    x = torch.zeros(1, 1)
    path = export(model, x, folder / "model.pt2", decomposed)
    output = model(x)
    y = output.detach() + 1 + torch.rand_like(output)
    F.mse_loss(output, y).backward()
    rate = 2.0**16
    state = train(folder, path, x, y, "--steps=1", "--batch=1", "--optimizer=sgd", "--lr", rate)
    wrong = []
    for name, parameter in model.named_parameters():
        gradient = (parameter.detach() - state[name]) / rate
        if not torch.allclose(gradient, parameter.grad, 1e-4, 1e-7):
            wrong.append(f"{name}: {gradient.tolist()} is not {parameter.grad.tolist()}")
    assert not wrong, "\n".join(wrong)


@both_forms
def test_kinks_ties_and_poles(decomposed, tmp_path):
    skipped = NOT_DECOMPOSED if decomposed else ()
    cases = {name: case for name, case in CASES.items() if name not in skipped}
    assert_same_gradients(tmp_path, Points(cases), decomposed)


def test_a_bare_root_is_infinitely_steep_at_zero(tmp_path):
    model, x = Points({"root": (torch.sqrt, [0.0, 1.0])}), torch.zeros(1, 1)
    assert torch.autograd.grad(model(x).sum(), [*model.parameters()])[0][0].isinf()
    path = export(model, x, tmp_path / "model.pt2")
    with pytest.raises(AssertionError, match="of_root' holds a NaN or an infinity"):
        train(tmp_path, path, x, torch.full((1, 2), 3.0), "--steps=1", "--batch=1")


class Rounded(nn.Module):
    def __init__(self, weight, low, high):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.observes, self.quantizes = (nn.Buffer(torch.tensor([on])) for on in (0, 1))
        self.low, self.high, self.scale = (nn.Buffer(torch.tensor([x])) for x in (low, high, 1.0))
        self.zero_point = nn.Buffer(torch.zeros(1, dtype=torch.int32))

    def forward(self, x):
        state = self.observes, self.quantizes, self.low, self.high, self.scale, self.zero_point
        return x + torch.fused_moving_avg_obs_fake_quant(self.weight, *state, 0.1, 0, 15, 0)


@both_forms
def test_fake_quantization_passes_gradients_within_its_range(decomposed, tmp_path):
    assert_same_gradients(tmp_path, Rounded(2 * torch.randn(40), -1.0, 2.0), decomposed)


@pytest.mark.parametrize(("low", "high"), [(-3.0, 12.0), (-4.0, 11.0), (0.0, 15.0)])
def test_fake_quantization_decides_at_the_last_tie(low, high, tmp_path):
    ties = torch.tensor([low - 0.5, high + 0.5])
    near = torch.cat([ties, ties.nextafter(ties - 1), ties.nextafter(ties + 1)])
    assert_same_gradients(tmp_path, Rounded(near, low, high), False)


# PyTorch has a formula of its own for the gradient of each, where taper has a composition.
COMPOSITES = {
    "bag_sum": lambda x: F.embedding_bag(BAGS, x, mode="sum", padding_idx=1),
    "bag_mean": lambda x: F.embedding_bag(BAGS, x, mode="mean", padding_idx=1),
    "bag_max": lambda x: F.embedding_bag(BAGS, x, mode="max", padding_idx=1),
    "grid_sample": lambda x: F.grid_sample(x[None, None], x.view(1, 2, 4, 2), align_corners=False),
    "bicubic": lambda x: F.interpolate(x[None, None], (5, 3), mode="bicubic", antialias=True),
    "unpool": lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
    "response_norm": lambda x: F.local_response_norm(x[None], 3, 1.0),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1].exp(), 0),
    "scatter_mean": lambda x: x.scatter_reduce(0, TARGETS.expand(4, 4).T, x.exp(), "mean"),
    "scatter_max": lambda x: x.scatter_reduce(0, TARGETS.expand(4, 4).T, x.sin(), "amax"),
    "masked_scatter": lambda x: x.masked_scatter(SEEN, x.exp()),
    "order": lambda x: x.median(1).values + x.quantile(0.4, 0) + x.cummax(0).values,
    "erfinv": lambda x: (x / 4).erfinv(),
    "digamma": lambda x: x.exp().digamma() + x.digamma(),
    "logit": lambda x: x.logit(0.1),
    "numbers": lambda x: torch.fmax(x, x.T.exp()).lerp(x.nan_to_num(), x.sigmoid()),
    "entropy": lambda x: torch.special.entr(x.exp()) + torch.special.ndtr(x),
    "cross_entropy": lambda x: F.cross_entropy(x, TARGETS, label_smoothing=0.1, ignore_index=1),
    "kl_div": lambda x: F.kl_div(x.log_softmax(1), x.T.softmax(1), reduction="batchmean"),
    "margin": lambda x: F.multi_margin_loss(x, TARGETS) + F.triplet_margin_loss(x, x.T, -x),
}


@pytest.mark.full(seconds=15)
def test_composite_operators(tmp_path):
    cases = {name: (case, torch.randn(4, 4).tolist()) for name, case in COMPOSITES.items()}
    assert_same_gradients(tmp_path, Points(cases))
