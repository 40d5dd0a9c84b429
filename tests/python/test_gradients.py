"""Gradients and whole training steps against PyTorch's autograd and optimizers."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from helpers import assert_close, both_forms, export, randomize_norms, taper
from respell import respell

F = functional


def train(folder, path, x, y, *flags):
    """The state after `taper train` on the samples in order."""
    np.savez(folder / "data.npz", x=x.numpy(), y=y.numpy())
    output = folder / "out.safetensors"
    taper("train", path, "--data", folder / "data.npz", "-o", output, "--no-shuffle", *flags)
    return load_file(output)


def of_wide(function):
    return lambda x: function(3 * x)


def of_positive(function):
    return lambda x: function(x.exp())


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale


def write_through_view(x):
    x = x * 2
    x[:, 1] = x[:, 0] - x[:, 2]
    x[0].mul_(3)
    return x


INDEX = torch.tensor([2, 0, 2, 1])
MATRIX, PICTURE, SEQUENCE = [(3, 5)], [(2, 4, 6, 8)], [(2, 2, 5, 4)] * 3
UNARY = """abs neg exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid square
    reciprocal lgamma sinc frac"""
ACTIVATIONS = """relu relu6 gelu silu mish elu selu celu leaky_relu softplus softsign hardtanh
    hardsigmoid hardswish logsigmoid tanhshrink softshrink hardshrink glu"""
POSITIVE = "sqrt rsqrt log log2 log10 log1p"
BINARY = "add sub mul div maximum minimum atan2 hypot fmod remainder copysign logaddexp"
ALONG = "sum mean prod amax amin var std logsumexp cumsum cumprod softmax log_softmax"

# Each is a function and the shapes of the parameters that it is given.
FAMILIES = {
    "elementwise": {
        **{name: (getattr(torch, name), MATRIX) for name in UNARY.split()},
        **{name: (of_wide(getattr(F, name)), [(3, 6)]) for name in ACTIVATIONS.split()},
        **{name: (of_positive(getattr(torch, name)), MATRIX) for name in POSITIVE.split()},
        **{name: (getattr(torch, name), [(3, 5), (5,)]) for name in BINARY.split()},
        "floor": (lambda x: x.floor() * x, MATRIX),  # alone it has no slope, and is refused
        "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), MATRIX),
        "inverses": (lambda x: x.tanh().asin() * x.tanh().acos() + (x / 9).atanh(), MATRIX),
        "pow": (lambda x, y: x.exp() ** y + y**3 + 2**x, MATRIX * 2),
        "clamp": (lambda x: x.clamp(-0.3, 0.6), MATRIX),
        "tie": (lambda x: torch.maximum(x, x.flip(0)), MATRIX),
        "where": (lambda x, y: torch.where(x > 0, x * y, y), MATRIX * 2),
        "prelu": (F.prelu, [(3, 5), (5,)]),
    },
    "rows": {
        **{name: (partial(getattr(torch, name), dim=1), [(3, 5, 2)]) for name in ALONG.split()},
        "max": (lambda x: x.max(1).values + x.max(), MATRIX),
        "sort": (lambda x: x.sort(1).values[:, :2] * x.topk(2).values, MATRIX),
        "norm": (lambda x: x.norm(dim=1, keepdim=True) + F.normalize(x), MATRIX),
        "layer_norm": (lambda x, w, b: F.layer_norm(x, (5,), w, b), [(3, 5), (5,), (5,)]),
        "rms_norm": (lambda x, w: F.rms_norm(x, (5,), w, 1e-3), [(3, 5), (5,)]),
        "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [*PICTURE, (4,), (4,)]),
        "instance_norm": (F.instance_norm, PICTURE),
    },
    "movement": {
        "views": (lambda x: x.permute(2, 0, 3, 1).reshape(12, -1)[1::3, 2:9].T, PICTURE),
        "joins": (lambda x, y: torch.cat([x, torch.stack(y.unbind(0)[::-1])], 1), MATRIX * 2),
        "expand": (lambda x: x[:, None].expand(3, 4, 5).repeat(1, 2, 1).roll(2, 1), MATRIX),
        "pads": (lambda x: F.pad(F.pad(x, (1, 2, 0, -1)), (2, 1, 1, 1), "reflect"), PICTURE),
        "unfold": (lambda x: F.unfold(x, 3, stride=2, padding=1), PICTURE),
        "index": (lambda x: x[INDEX] * x.index_select(1, INDEX).sum(), MATRIX),
        "index_add": (lambda x, y: x.index_add(0, INDEX, y), [(3, 5), (4, 5)]),
        "triangle": (lambda x: x.triu(1) + x.diagonal()[:, None], MATRIX),
        "embedding": (lambda w: F.embedding(INDEX, w, padding_idx=1), MATRIX),
        "bilinear": (lambda x: F.interpolate(x, (9, 5), mode="bilinear"), PICTURE),
        "nearest": (lambda x: F.pixel_shuffle(F.interpolate(x, scale_factor=2), 2), PICTURE),
        "write": (write_through_view, MATRIX),
    },
    "layers": {
        "linear": (F.linear, [(2, 3, 5), (7, 5), (7,)]),
        "matmul": (torch.matmul, [(2, 1, 3, 5), (4, 5, 6)]),
        "einsum": (lambda x, y: torch.einsum("abc,cb->ba", x, y), [(2, 3, 5), (5, 3)]),
        "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 3, 2), [(2, 3, 11), (5, 3, 4)]),
        "conv2d": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, 1, 2), [*PICTURE, (6, 2, 3, 3), (6,)]),
        "conv3d": (F.conv3d, [(1, 2, 3, 4, 5), (3, 2, 2, 2, 3)]),
        "depthwise": (lambda x, w: F.conv2d(x, w, None, 1, 2, 1, 4), [*PICTURE, (4, 1, 5, 5)]),
        "transposed": (
            lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
            [*PICTURE, (4, 3, 3, 3)],
        ),
        "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), PICTURE),
        "max_pool_ties": (lambda x: F.max_pool2d(x - x.detach(), 3, 2, 1), PICTURE),
        "adaptive": (
            lambda x: F.adaptive_avg_pool2d(x, (4, 3)) + F.adaptive_max_pool2d(x, 1),
            PICTURE,
        ),
        **{
            f"avg_pool_{pad}_{counts}": (
                lambda x, pad=pad, counts=counts: F.avg_pool2d(x, 3, 2, pad, True, counts),
                PICTURE,
            )
            for pad in (0, 1)
            for counts in (False, True)
        },
        "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), SEQUENCE),
        "attention_bias": (F.scaled_dot_product_attention, [*SEQUENCE, (5, 5)]),
    },
    "stopped": {
        "detach": (lambda x: x * x.detach().exp(), MATRIX),
        "no_grad": (without_gradient, MATRIX),
        "cond": (lambda x: torch.cond(x.sum() < 99, torch.sin, lambda x: x.log(), (x,)), MATRIX),
    },
}
# Decomposition leaves nothing of detach() or no_grad() in the file.
NOT_DECOMPOSED = {"detach", "no_grad", "max_pool_ties"}


class Cases(nn.Module):
    """Every case's result, side by side in one row."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [function for function, _ in cases.values()]
        self.operands = nn.ModuleDict(
            {
                f"of_{name}": nn.ParameterList(torch.randn(s, dtype=torch.float64) for s in shapes)
                for name, (_, shapes) in cases.items()
            }
        )

    def forward(self, x):
        pairs = zip(self.functions, self.operands.values(), strict=True)
        return x + torch.cat([function(*operands).flatten() for function, operands in pairs])


@both_forms
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_autograd(family, decomposed, tmp_path):
    torch.manual_seed(0)
    skipped = NOT_DECOMPOSED if decomposed else ()
    model = Cases({name: case for name, case in FAMILIES[family].items() if name not in skipped})
    x = torch.zeros(1, 1, dtype=torch.float64)
    y = torch.randn_like(model(x))
    path = export(model, x, tmp_path / "model.pt2", decomposed)
    F.mse_loss(model(x), y).backward()
    state = train(tmp_path, path, x, y, "--steps", 1, "--batch", 1, "--optimizer", "sgd", "--lr", 1)
    for name, parameter in model.named_parameters():
        tolerance = 1e-7 if "hardsigmoid" in name else 1e-9  # PyTorch's 1/6 is a float32 there
        assert_close(parameter.detach() - state[name], parameter.grad, tolerance, name)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16, eps=0.02, momentum=0.3),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(
            nn.Conv2d(16, 40, 1, bias=False),
            nn.BatchNorm2d(40),
            nn.ReLU6(),
            nn.Conv2d(40, 40, 3, padding=1, groups=40),
            nn.SiLU(),
            nn.Conv2d(40, 16, 3, padding=1),
        )
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))

    @staticmethod
    def data(count):
        return torch.randn(count, 3, 18, 18), torch.randint(5, (count,))


class Transformer(nn.Module):
    """Its head is tied to its embedding, and a quarter of its labels are ignored."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(30, 32, padding_idx=0)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.qkv, self.mix = nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 30)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens)
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(self.norms[1](x))) / 8

    @staticmethod
    def data(count):
        labels = torch.randint(30, (count, 11))
        return torch.randint(30, (count, 11)), labels.where(torch.rand(count, 11) > 0.25, -100)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 20, 2, batch_first=True, bidirectional=True)
        self.projected = nn.LSTM(40, 12, batch_first=True, proj_size=7)
        self.gru, self.rnn = nn.GRU(7, 9, batch_first=True), nn.RNN(9, 8, batch_first=True)
        self.head = nn.Linear(20, 4)

    def forward(self, x):
        x, (_, cell) = self.projected(self.lstm(x)[0])
        return self.head(torch.cat([self.rnn(self.gru(x)[0])[0][:, -1], cell[0]], 1))

    @staticmethod
    def data(count):
        return torch.randn(count, 9, 6), torch.randint(4, (count,))


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.002, "weight_decay": 0.05}),
}


def assert_steps_match(folder, path, model, optimizer, *flags, batch=8, clip=None, smoothing=0.0):
    """Five steps, the last on a short batch. The model is trained in the mode that it is in."""
    x, y = model.data(5 * batch - 3)
    make, settings = OPTIMIZERS[optimizer]
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    flags += ("--epochs", 1, "--batch", 8, "--resize", "--optimizer", optimizer)
    state = train(folder, path, x, y, *flags)
    before, stepper = copy.deepcopy(model.state_dict()), make(model.parameters(), **settings)
    for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
        stepper.zero_grad()
        logits = model(inputs).flatten(0, -2)
        F.cross_entropy(logits, labels.flatten(), label_smoothing=smoothing).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        stepper.step()
    assert state.keys() == before.keys()
    for name, value in model.state_dict().items():
        assert_close(state[name], value, 1e-5, name)
        assert_close(state[name] - before[name], value - before[name], 1e-3, f"change in {name}")


def exported(kind, folder, training=True, **options):
    torch.manual_seed(0)
    model = randomize_norms(kind()).train(training)
    return export(model, kind.data(2)[0], folder / "model.pt2", **options), model.train()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", [Cnn, Transformer, Recurrent])
def test_five_steps(kind, optimizer, tmp_path):
    assert_steps_match(tmp_path, *exported(kind, tmp_path), optimizer)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
def test_five_steps_in_a_vendors_spelling(vendor, optimizer, tmp_path):
    path, model = exported(Cnn, tmp_path)
    respell(path, tmp_path / "respelled.pt2", vendor)
    assert_steps_match(tmp_path, tmp_path / "respelled.pt2", model, optimizer)


@both_forms
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_either_mode_and_a_dynamic_batch(training, decomposed, tmp_path):
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    path, model = exported(Cnn, tmp_path, training, decomposed=decomposed, dynamic_shapes=dynamic)
    assert_steps_match(tmp_path, path, model, "sgd")


def test_a_norm_left_in_eval_mode_and_frozen_parameters(tmp_path):
    torch.manual_seed(0)
    model = randomize_norms(Cnn())
    model.block[1].eval()
    model.stem[0].requires_grad_(False)
    path = export(model, Cnn.data(2)[0], tmp_path / "model.pt2")
    model.block[3].requires_grad_(False)
    model.head.bias.requires_grad_(False)
    assert_steps_match(tmp_path, path, model, "adamw", "--freeze", "block.3", "--freeze", "h*.bias")


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_frozen_norms(training, tmp_path):
    path, model = exported(Cnn, tmp_path, training)
    assert_steps_match(tmp_path, path, model.eval(), "sgd", "--freeze-norms")


def test_clipping_and_smoothing(tmp_path):
    flags = ("--clip", 0.05, "--label-smoothing", 0.1)
    path, model = exported(Transformer, tmp_path)
    assert_steps_match(tmp_path, path, model, "sgd", *flags, clip=0.05, smoothing=0.1)


def test_accumulated_batches_count_as_one(tmp_path):
    path, model = exported(Transformer, tmp_path)
    assert_steps_match(tmp_path, path, model, "adamw", "--accumulate", 2, batch=16)


def test_a_norm_called_twice_and_far_from_zero(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        def forward(self, x):
            return self.norm(x) + self.norm(x / 2)

    x = 50_000 + torch.arange(2400.0).remainder(8).reshape(4, 2, 300)
    x[:, 1] = 50_000.1
    model, y = randomize_norms(Twice()), torch.randn(x.shape)
    path = export(model, x, tmp_path / "model.pt2")
    state = train(tmp_path, path, x, y, "--steps", 1, "--batch", 4, "--optimizer", "sgd", "--lr", 1)
    F.mse_loss(model.double()(x.double()), y.double()).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    for name, value in model.float().state_dict().items():
        assert_close(state[name], value, 1e-5, name)


@both_forms
def test_dropout_keeps_its_rate_and_follows_the_seed(decomposed, tmp_path):
    """A weight moves only if its feature and its sample's path were both kept."""
    from torchvision.ops import StochasticDepth

    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(400, 50))
            self.drop = nn.Sequential(nn.Dropout(0.2), StochasticDepth(0.4, "row"))

        def forward(self, x):
            return x + self.drop(self.weight).flatten()

    x, y = torch.zeros(1, 1), torch.full((1, 20_000), 10_000.0)
    path = export(Dropping(), x, tmp_path / "model.pt2", decomposed)
    flags = ("--steps", 1, "--batch", 1, "--optimizer", "sgd", "--lr", 1)
    first, again, other = (
        train(tmp_path, path, x, y, *flags, "--seed", s)["weight"] for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    rows = first[first.any(1)]
    assert abs(len(rows) / 400 - 0.6) < 0.1 and abs(rows.bool().float().mean() - 0.8) < 0.02
    assert_close(rows[rows != 0].unique(), torch.tensor([1 / 0.8 / 0.6]), 1e-6)


def test_an_eval_export_says_what_it_has_lost(tmp_path):
    path, _ = exported(Cnn, tmp_path, training=False)
    x, y = Cnn.data(8)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    flags = ("--data", tmp_path / "data.npz", "-o", tmp_path / "out.pt2")
    assert "stochastic depth" in taper("train", path, *flags).stderr
