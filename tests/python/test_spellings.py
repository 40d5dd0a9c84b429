"""One meaning, one op: each vendor's name for a layer gives the same graph and the same kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from archives import Archive
from helpers import (
    assert_all_close,
    assert_matches_eager,
    export,
    randomize_norms,
    run_eager,
    run_model,
    taper,
)
from respell import VENDORS, Call, respell

aten = torch.ops.aten


class Everything(nn.Module):
    """No two of its strides, paddings or constants are alike, so a mix-up shows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
            nn.BatchNorm2d(8, eps=0.02, momentum=0.3),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
            nn.BatchNorm2d(8),
            nn.ConvTranspose2d(8, 6, 3, (3, 2), padding=(1, 0), output_padding=(2, 1), groups=2),
        )
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, dropout=0.1)
        self.projected = nn.LSTM(10, 7, proj_size=4, bias=False)
        self.gru = nn.GRU(4, 6, 2)
        self.tanh = nn.RNN(6, 5, bias=False, batch_first=True)
        self.relu = nn.RNN(5, 4, nonlinearity="relu", bidirectional=True)
        self.mask = nn.Buffer(torch.randn(2, 2, 9, 9))

    def forward(self, x):
        x, states = self.layers(x).mean(3).transpose(1, 2), []
        for layer in (self.lstm, self.projected, self.gru, self.tanh, self.relu):
            x, state = layer(x)
            states.append(state)
        x = x.unflatten(2, (2, 4)).transpose(1, 2)
        x = functional.scaled_dot_product_attention(x, 2 * x, x, is_causal=True)
        return functional.scaled_dot_product_attention(x, x, x + 1, self.mask, scale=3.0), states


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The CPU's files by whether they train, the input, and eager's outputs in eval mode."""
    torch.manual_seed(0)
    model, x = randomize_norms(Everything()), torch.randn(2, 3, 7, 6)
    folder = tmp_path_factory.mktemp("spellings")
    paths = {mode: export(model.train(mode), x, folder / f"{mode}.pt2") for mode in (True, False)}
    return paths, x, run_eager(model, x)


def listing(path, stage):
    return taper("inspect", path, "--stage", stage).stdout


BATCH_NORMS = [
    "native_batch_norm",
    "_native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
]
EVAL_SPELLINGS = [
    *BATCH_NORMS,
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "_cudnn_rnn",
    "miopen_rnn",
    "convolution",
    "_convolution",
    "convolution_overrideable",
    "mkldnn_convolution",
    "cudnn_convolution",
    "cudnn_convolution_transpose",
    "miopen_convolution",
    "miopen_depthwise_convolution",
    "miopen_convolution_transpose",
    "_scaled_dot_product_attention_math",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
]
TRAINING_SPELLINGS = [*BATCH_NORMS, "_batch_norm_with_update", "_cudnn_rnn", "miopen_rnn"]


@pytest.mark.parametrize(
    ("operator", "training"),
    [(name, False) for name in EVAL_SPELLINGS] + [(name, True) for name in TRAINING_SPELLINGS],
)
def test_same_graph(original, tmp_path, operator, training):
    source = original[0][training]
    respelled = respell(source, tmp_path / "model.pt2", operator)
    assert operator in Archive(respelled).operators()
    assert listing(respelled, "graph") == listing(source, "graph")


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("vendor", VENDORS)
def test_same_kernels_and_results(original, tmp_path, vendor, training):
    paths, x, expected = original
    respelled = respell(paths[training], tmp_path / "model.pt2", vendor)
    archive = Archive(respelled)
    assert archive.operators() >= set(VENDORS[vendor])
    storages = {entry["path_name"] for name, entry in archive.weights.items() if "lstm" in name}
    assert len(storages) == 1
    assert_all_close(run_model(respelled, x, "--mode", "eval"), expected)
    for stage in ("kernels", "source"):
        assert listing(respelled, stage) == listing(paths[False], stage) != ""


class CallsNorm(nn.BatchNorm2d):
    def __init__(self, operator, flags):
        super().__init__(3, eps=0.02, momentum=0.3)
        self.operator, self.flags = operator, flags

    def forward(self, x):
        tensors = x, self.weight, self.bias, self.running_mean, self.running_var
        return self.operator(*tensors, *self.flags, self.momentum, self.eps)[0]


@pytest.mark.parametrize(
    ("operator", "flags", "functional_form"),
    [
        (aten._native_batch_norm_legit, [True], "_native_batch_norm_legit_functional"),
        (aten._batch_norm_with_update, [], "_batch_norm_with_update_functional"),
    ],
)
def test_functional_batch_norm(tmp_path, operator, flags, functional_form):
    """It returns its new statistics, where the others write them."""
    x, paths = torch.randn(2, 3, 4, 5), [tmp_path / "plain.pt2", tmp_path / "functional.pt2"]
    program = torch.export.export(CallsNorm(operator, flags), (x,))
    torch.export.save(program, paths[0])
    torch.export.save(program.run_decompositions({}), paths[1])
    assert functional_form in Archive(paths[1]).operators()
    assert listing(paths[1], "graph") == listing(paths[0], "graph")


@pytest.mark.parametrize("vendor", ["cudnn", "miopen"])
@pytest.mark.parametrize("adds", [False, True])
def test_convolution_with_its_relu(tmp_path, vendor, adds):
    """PyTorch cannot trace these without a GPU, so the node is a respelled conv2d."""

    def convolve(x, weight, bias, z):
        return functional.conv2d(x, weight, bias, (2, 1), (0, 2), (1, 2))

    inputs = [torch.randn(shape) for shape in ((2, 3, 7, 6), (4, 3, 3, 3), (4,), (2, 4, 3, 6))]
    archive = Archive(export(convolve, inputs, tmp_path / "model.pt2"))
    call = Call(archive.graph, archive.graph["nodes"][0])
    call.given["self"] = call.given["input"]
    operator = f"{vendor}_convolution_{'add_' * adds}relu"
    archive.graph["nodes"] = [
        call.spelled(operator, groups=1, z=archive.graph["inputs"][3], alpha=0.5)
    ]
    expected = (convolve(*inputs) + adds * 0.5 * inputs[3]).relu()
    assert_all_close(run_model(archive.save(tmp_path / "model.pt2"), inputs), [expected])


@pytest.mark.parametrize(("biases", "reverse"), [(True, False), (False, True)])
def test_mkldnn_rnn_layer(biases, reverse):
    def function(x, h, c, *weights):
        settings = (reverse, [], 2, 5, 1, biases, False, True, False)
        return aten.mkldnn_rnn_layer(x, *weights, h, c, *settings)[:3]

    weights = [torch.randn(20, 4), torch.randn(20, 5)]
    weights += [torch.randn(20) if biases else torch.zeros_like(weight) for weight in weights]
    assert_matches_eager(function, (torch.randn(6, 3, 4), *torch.randn(2, 3, 5).unbind(), *weights))


def test_attention_kernels_of_the_cpu():
    """The math kernel adds even a bool mask, which the public function would have converted."""

    def function(query, key, value, mask):
        inputs = query, key, value
        return (
            aten._scaled_dot_product_attention_math(*inputs, mask)[0],
            aten._scaled_dot_product_attention_math(*inputs, mask > 0)[0],
            aten._scaled_dot_product_attention_math(*inputs, is_causal=True, scale=0.3)[0],
            aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask)[0],
            aten._scaled_dot_product_flash_attention_for_cpu(*inputs, is_causal=True)[0],
        )

    inputs = [torch.randn(2, 3, length, 8) for length in (5, 7, 7)]
    assert_matches_eager(function, (*inputs, torch.randn(5, 7)))
