"""--autocast in inference, and the autocast regions of a file."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from archives import Archive
from helpers import (
    Function,
    assert_all_close,
    assert_close,
    both_forms,
    export,
    randomize_norms,
    relative_error,
    run_eager,
    run_model,
    runnable_targets,
    save_inputs,
    taper,
    taper_json,
    tensors_in,
)
from respell import respell
from test_pretrained import PICTURES, load

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
GATES = {"bf16": 5e-3, "fp16": 1e-3}
each_dtype = pytest.mark.parametrize("name", DTYPES)


def rounded(x, name):
    return x.to(DTYPES[name]).to(x.dtype)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def layer_dtypes(path, *flags):
    layers = taper_json("inspect", path, *flags)["layers"]
    return {layer["name"]: layer["dtype"] for layer in layers}


def output_dtypes(path, *flags):
    return [output["dtype"] for output in taper_json("inspect", path, *flags)["outputs"]]


@each_dtype
def test_operands_round_to_nearest_even_on_every_target(name, tmp_path):
    """Both a weight and an input meet the identity, so each result is one rounded value."""
    info = torch.finfo(DTYPES[name])
    ties = [1 + info.eps * odd / 2 for odd in (1, 3)]
    least = info.smallest_normal * info.eps
    values = torch.tensor([*ties, ties[0] + 2**-23, -ties[1], info.max, 0.1])
    if name == "fp16":  # bf16's subnormals are float32's, which its dot instructions take as zero
        values = torch.cat([values, least * torch.tensor([1, 0.5, 1.5, 1023])])
    specials = torch.tensor([np.nan, np.inf, -np.inf, torch.finfo(torch.float32).max])
    layer = nn.Linear(len(values), len(values), bias=False)
    layer.weight.data = torch.diag(values)
    model = Both(layer)
    inputs = torch.eye(len(values)), torch.diag(values), functional.pad(specials[:, None], (0, 3))
    path = export(model, inputs, tmp_path / "model.pt2")
    exact = torch.diag(rounded(values, name))
    for target in runnable_targets():
        actual = run_model(path, inputs, "--autocast", name, "--target", target)
        assert_all_close(actual, [exact, exact, rounded(specials, name)[:, None].expand(4, 4)], 0)


class Both(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, identity, x, specials):
        return self.layer(identity), x @ identity, specials @ torch.ones(4, 4)


@pytest.fixture(scope="module")
def long_memory(tmp_path_factory):
    """An LSTM that hardly forgets, so that errors in its cell state would pile up."""
    torch.manual_seed(0)
    model = nn.LSTM(32, 64).eval()
    with torch.no_grad():
        model.bias_hh_l0[64:128] += 6
        model.weight_hh_l0 *= 0.1
    folder = tmp_path_factory.mktemp("long_memory")
    path = export(model, torch.randn(32, 8, 32), folder / "generic.pt2")
    vendors = [respell(path, folder / f"{op}.pt2", op) for op in ("_cudnn_rnn", "miopen_rnn")]
    return model.double(), path, vendors


@each_dtype
@pytest.mark.parametrize("length", [32, 256, 2048])
def test_long_memory_lstm(long_memory, name, length):
    model, path, vendors = long_memory
    x = torch.randn(length, 8, 32)
    actual = run_model(path, x, "--autocast", name, "--resize")
    error = relative_error(actual[0][-8:], run_eager(model, x.double())[0][-8:])
    assert GATES[name] / 20 < error <= GATES[name]
    for vendor in vendors:
        assert_all_close(run_model(vendor, x, "--autocast", name, "--resize"), actual, 0)


class NormedCells(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.lstm = nn.LSTM(12, 20, bias=bias, bidirectional=True, proj_size=9)
        self.gru = nn.GRU(12, 20, 2, bias=bias)
        self.cell = nn.LSTMCell(12, 20, bias=bias)
        self.plain = nn.RNN(12, 20, bias=bias)

    def forward(self, x, h, c):
        x = self.norm(x)
        lstm, cell = self.lstm(x, (h[..., :9], c)), self.cell(x[0], (h[0], c[0]))
        return lstm, self.gru(x, h), cell, self.plain(x, h[:1])


@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm_into_every_cell(bias, tmp_path):
    model = randomize_norms(NormedCells(bias)).eval()
    inputs = torch.randn(5, 3, 12), torch.randn(2, 3, 20), torch.randn(2, 3, 20)
    path, expected = export(model, inputs, tmp_path / "model.pt2"), run_eager(model, inputs)
    for name, dtype in DTYPES.items():
        actual = run_model(path, inputs, "--autocast", name)
        assert_all_close(actual, expected, GATES[name])
        assert all(
            relative_error(*pair) > GATES[name] / 50 for pair in zip(actual, expected, strict=True)
        )
        cells = dict.fromkeys(["lstm", "gru", "cell", "plain"], name_of(dtype))
        assert (
            layer_dtypes(path, "--autocast", name).items() >= (cells | {"norm": "float32"}).items()
        )


@each_dtype
def test_a_norm_is_folded_in_float32_and_then_cast(name, tmp_path):
    conv, norm = nn.Conv2d(3, 8, 3, padding=1), randomize_norms(nn.BatchNorm2d(8))
    model, x = nn.Sequential(conv, norm).eval(), torch.randn(2, 3, 7, 7)
    folded = nn.utils.fuse_conv_bn_eval(conv, norm)
    expected = functional.conv2d(
        rounded(x, name), rounded(folded.weight, name), folded.bias, padding=1
    )
    (actual,) = run_model(export(model, x, tmp_path / "model.pt2"), x, "--autocast", name)
    assert_close(actual, expected, GATES[name] / 50)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(512, 64)
        self.conv = nn.Conv1d(64, 64, 3, padding=1)
        self.lstm = nn.LSTM(64, 64, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        self.head = nn.Linear(64, 512, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens).mT).relu().mT
        return self.head(self.encoder(self.lstm(x)[0]))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Reader().eval(), tmp_path_factory.mktemp("reader") / "model.pt2"
    return model, export(model, torch.randint(512, (2, 9)), path)


def test_weights_take_half_the_memory(reader):
    def weight_bytes(*flags):
        return taper_json("bench", reader[1], "--runs", 1, *flags)["weight_bytes"]

    assert weight_bytes("--autocast", "bf16") <= 0.52 * weight_bytes()


def test_verify_and_inspect(reader, tmp_path):
    model, path = reader
    tokens = torch.randint(512, (2, 9))
    assert_all_close(run_model(path, tokens, "--autocast", "bf16"), run_eager(model, tokens), 1e-2)
    report = taper_json("verify", path, *save_inputs(tokens, tmp_path), "--autocast", "bf16")
    assert report["agrees"]
    assert report["outputs"][0]["relative_l2"] > 1e-4
    dtypes = layer_dtypes(path, "--autocast", "fp16")
    assert {dtypes[key] for key in ("embedding", "conv", "lstm", "head")} == {"float16"}
    assert dtypes["encoder.norm1"] == "float32"
    assert set(layer_dtypes(path).values()) == {"float32"}
    assert output_dtypes(path, "--autocast", "fp16") == ["float32"]
    assert "operands=f16" in taper("inspect", path, "--stage", "graph", "--autocast", "fp16").stdout
    assert "bf16|fp16" in taper("run", path, "--autocast", "half", status=2).stderr


def test_verify_names_the_layer_that_overflows(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].bias.data.fill_(1e5)
    path = export(model, torch.randn(2, 4), tmp_path / "model.pt2")
    assert taper_json("verify", path, "--autocast", "fp16", status=1)["layer"] == "1"
    assert taper_json("verify", path, "--autocast", "bf16")["agrees"]


class Exact(nn.Module):
    """Products that 16 bits would spoil: one that the model protects, and a rotary embedding's."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 3, 1), randomize_norms(nn.BatchNorm1d(3))

    def forward(self, x, positions):
        with torch.autocast("cpu", enabled=False):
            protected = self.norm(self.conv(x)) @ x.mT
        return protected, (positions[..., None].float() @ x[:, :1]).cos(), x @ x.mT


def test_what_stays_in_float32_is_noted(tmp_path):
    model = Exact().eval()
    example = torch.randn(2, 3, 5), torch.randint(1000, (2, 7))
    inputs = torch.randn(3, 3, 5), torch.randint(1000, (3, 7))
    path = export(model, example, tmp_path / "model.pt2")
    actual = run_model(path, inputs, "--autocast", "bf16", "--resize")
    expected = run_eager(model, inputs)
    assert_all_close(actual[:2], expected[:2])
    assert_close(actual[2], rounded(inputs[0], "bf16") @ rounded(inputs[0], "bf16").mT)
    notes = taper("inspect", path, "--autocast", "bf16").stderr
    assert "turns autocast off" in notes
    assert "outer product" in notes


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.other = nn.Linear(8, 8), nn.Linear(8, 8)
        self.conv, self.norm = nn.Conv1d(2, 2, 3), randomize_norms(nn.LayerNorm(8))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.linear(x)
            with torch.autocast("cpu", enabled=False):
                wide = self.linear(y.float())
                with torch.autocast("cpu", torch.float16):
                    half = self.other(wide)
            attended = functional.scaled_dot_product_attention(y, x, x)
            narrow = self.linear(wide), self.conv(x), self.norm(y), y.softmax(-1), y.sum(), attended
            widened = y.prod(-1), functional.mse_loss(y, x), torch.cat([y, x]), y + x
        return wide, half, narrow, widened, self.linear(x)


@both_forms
def test_regions_have_eagers_dtypes_and_values(decomposed, tmp_path):
    model, x = Regions().eval(), torch.randn(3, 2, 8)
    path = export(model, x, tmp_path / "model.pt2", decomposed)
    assert output_dtypes(path) == [name_of(tensor.dtype) for tensor in tensors_in(model(x))]
    actual, expected = run_model(path, x), run_eager(model, x)
    assert_all_close(actual, expected, 2**-6)
    assert_close(actual[-1], expected[-1])


def test_regions_are_the_same_plain_and_decomposed(tmp_path):
    model, x = Regions().eval(), torch.randn(3, 2, 8)
    paths = [export(model, x, tmp_path / f"{form}.pt2", form) for form in (False, True)]
    assert_all_close(run_model(paths[0], x), run_model(paths[1], x), 0)


def test_a_region_follows_cudas_policy(tmp_path, monkeypatch):
    """Traced on fake tensors, which need no GPU. CUDA widens much that the CPU leaves narrow."""

    def after(y, x):
        wide = y.softmax(-1), functional.layer_norm(y, (8,)), y.sum(), y.exp(), y.cumsum(0), y**2
        return *wide, torch.addcmul(x, y, y)

    def function(x, weight):
        with torch.autocast("cuda"):
            y = functional.linear(x, weight)
            with torch.autocast("cuda", enabled=False):
                exact = x @ weight
            return y.relu(), exact, *after(y, x)

    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with FakeTensorMode():
        fakes = torch.empty(3, 8, device="cuda"), torch.empty(8, 8, device="cuda")
        dtypes = [name_of(tensor.dtype) for tensor in function(*fakes)]
        program = torch.export.export(Function(function), fakes)
    program.example_inputs = None
    torch.export.save(program, path := tmp_path / "model.pt2")
    assert output_dtypes(path) == dtypes == ["float16"] + 8 * ["float32"]
    x, weight = torch.randn(3, 8), torch.randint(-2, 3, (8, 8)).float()  # so the sums are exact
    y = rounded(functional.linear(rounded(x, "fp16"), weight), "fp16")
    assert_all_close(
        run_model(path, (x, weight)), [y.relu().half(), x @ weight, *after(y, x)], 1e-5
    )


class InRegion(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_in_a_region_is_as_under_the_flag(kind, tmp_path):
    """The file records float32 for these, which must not hide the region."""
    layer, x = kind(8, 16).eval(), torch.randn(20, 2, 8)
    inside = run_model(export(InRegion(layer), x, tmp_path / "inside.pt2"), x)
    flagged = run_model(export(layer, x, tmp_path / "bare.pt2"), x, "--autocast", "bf16")
    assert_all_close(inside, flagged, 0)
    elsewhere = Archive(tmp_path / "inside.pt2")
    for item in elsewhere.objects():
        if item.get("as_string") == "cpu":
            item["as_string"] = "cuda"
    assert_all_close(run_model(elsewhere.save(tmp_path / "cuda.pt2"), x), run_eager(layer, x))


def published(name):
    if name != "resnet50":
        model, inputs = load(name, decomposed=False)
        return model.eval(), inputs(64)
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(f for f in PICTURES.rglob("*") if f.suffix.lower() in (".jpg", ".png"))[:4]
    return model, torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet50", "minilm", "gpt2"])
def test_no_further_from_float32_than_pytorch(name, tmp_path):
    model, inputs = published(name)
    exact = run_eager(model, inputs)[0]
    with torch.autocast("cpu", torch.bfloat16):
        theirs = relative_error(run_eager(model, inputs)[0], exact)
    path = export(model, inputs, tmp_path / "model.pt2")
    ours = relative_error(run_model(path, inputs, "--autocast", "bf16")[0], exact)
    print(f"{name}: taper {ours:.2g}, PyTorch {theirs:.2g}")
    path.unlink()
    assert 1e-4 < ours <= theirs
