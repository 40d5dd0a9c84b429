"""Quantizing all the models of an archive together."""

import zipfile

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.export.pt2_archive._package import load_pt2, package_pt2

import taper as package
from helpers import assert_close, taper, taper_json
from language_models import eager_logits, in_steps, small_model, some_source, some_tokens
from training import assert_says

ROWS = ({0: torch.export.Dim.DYNAMIC},)
CLOSE = 0.05  # for int8


def layers(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs)).eval()


def packaged(path, shapes=ROWS, **models):
    programs = {
        name: torch.export.export(module, (example,), dynamic_shapes=shapes)
        for name, (module, example) in models.items()
    }
    package_pt2(path, exported_programs=programs)
    return path


def in_pytorch(path):
    return {name: each.module() for name, each in load_pt2(path).exported_programs.items()}


class Amplified(nn.Module):
    """Its outputs are far beyond the range of the data."""

    def __init__(self):
        super().__init__()
        self.layers = layers(16, 16)

    def forward(self, input):
        return 100 * self.layers(input)


@torch.no_grad()
def test_a_model_is_calibrated_on_the_output_of_the_one_before(tmp_path):
    front, back, x = Amplified(), layers(16, 5), torch.randn(64, 16)
    path, output = (
        packaged(tmp_path / "m.pt2", front=(front, x), back=(back, x)),
        tmp_path / "q.pt2",
    )
    np.savez(tmp_path / "data.npz", input=x)
    result = taper("quantize", path, "--data", tmp_path / "data.npz", "-o", output)
    assert_says(result, "the input 'input' of 'back' is the output 'front.")
    assert "front.layers.0" in result.stdout and "back.2" in result.stdout
    for models in (package.load_all(output), in_pytorch(output)):
        assert list(models) == ["front", "back"]
        assert_close(models["back"](models["front"](x[:7])), back(front(x[:7])), CLOSE)
    for name in ("front", "back"):
        graph = package.inspect(output, model_name=name, stage="graph").text
        assert "dequantize" in graph and "seam" not in graph


@pytest.mark.full(seconds=6)
@torch.no_grad()
def test_an_array_for_one_model_comes_before_an_output(tmp_path):
    front, back, x = Amplified(), layers(16, 5), torch.randn(64, 16)
    path, output = (
        packaged(tmp_path / "m.pt2", front=(front, x), back=(back, x)),
        tmp_path / "q.pt2",
    )
    batches = ({"input": part, "back.input": part / 50} for part in x.split(16))
    report = package.quantize(path, batches, output)
    assert report["calibration_samples"] == 64
    # Scales for the front's outputs would round all of these to zero.
    found, bias = package.load(output, model_name="back")(x / 50), back(0 * x)
    assert_close(found - bias, back(x / 50) - bias, 0.1)


class Remembering(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.memory = shared, nn.Buffer(torch.zeros(1, 256))


class Writer(Remembering):
    def forward(self, x):
        self.memory.copy_(30 * self.shared(x))


class Reader(Remembering):
    def forward(self, step):
        self.memory.add_(step)
        return self.shared(self.memory)


@torch.no_grad()
def test_models_share_their_state_and_a_weight_is_stored_once(tmp_path):
    shared, (x, step) = nn.Linear(256, 256), torch.randn(2, 32, 256)
    models = {"writer": (Writer(shared), x[:1]), "reader": (Reader(shared), step[:1])}
    path, output = packaged(tmp_path / "m.pt2", shapes=None, **models), tmp_path / "q.pt2"
    np.savez(tmp_path / "data.npz", x=x, step=step)
    taper("quantize", path, "--data", tmp_path / "data.npz", "-o", output)
    sizes = [m.file_size for m in zipfile.ZipFile(output).infolist() if "/weights/" in m.filename]
    assert [size for size in sizes if size >= 256 * 256] == [256 * 256]
    quantized = package.load_all(output)
    quantized["writer"](x[:1])
    for count in (1, 2):
        expected = shared(30 * shared(x[:1]) + count * step[:1])
        assert_close(quantized["reader"](step[:1]), expected, CLOSE)


@pytest.mark.full(seconds=4)
@torch.no_grad()
def test_without_data_each_model_keeps_its_own_weights(tmp_path):
    first, second, x = layers(16, 16), layers(16, 16), torch.randn(4, 16)
    path = packaged(tmp_path / "m.pt2", model=(first, x), other=(second, x))
    output = tmp_path / "q.pt2"
    taper("quantize", path, "--weights-only", "-o", output)
    assert list(in_pytorch(output)) == ["model"]
    taper("quantize", path, "--weights-only", "--all-models", "-o", output)
    models = in_pytorch(output)
    assert_close(models["model"](x[:3]), first(x[:3]), CLOSE)
    assert_close(models["other"](x), second(x), CLOSE)


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers(16, 16)

    def forward(self, input):
        return self.layers(input)[:, ::2]


def test_refusals(tmp_path):
    x, data, output = torch.randn(4, 10, 16), tmp_path / "data.npz", tmp_path / "q.pt2"
    np.savez(data, input=x)
    lengths = ({1: torch.export.Dim.AUTO},)
    path = packaged(tmp_path / "m.pt2", lengths, front=(Halving(), x), back=(layers(16, 5), x))
    command = ("quantize", path, "--data", data, "-o", output)
    assert_says(taper(*command, "--steps", 3, status=1), "cannot be trained together", "--model")
    assert_says(taper(*command, status=1), "m.pt2", "'back'", "dimension 1 of its input 'input'")
    np.savez(data, other=x, another=x)
    path = packaged(path, None, front=(layers(16, 3), x), back=(layers(16, 5), x))
    assert_says(taper(*command, status=1), "data.npz", "'input'", "'another'")
    assert not output.exists()


@pytest.mark.full(seconds=30)
@pytest.mark.parametrize("kind", ["whisper", "t5"])
def test_a_decoder_is_calibrated_on_what_its_encoder_gives(kind, tmp_path):
    model, path, output = small_model(kind), tmp_path / "m.pt2", tmp_path / "q.pt2"
    package.export(model, path, context=64)
    np.savez(tmp_path / "data.npz", source=some_source(kind, rows=32), tokens=some_tokens(12, 32))
    report = taper_json("quantize", path, "--data", tmp_path / "data.npz", "-o", output)
    assert {layer["name"].partition(".")[0] for layer in report["layers"]} == {"encoder", "decoder"}
    models = package.load_all(output)
    for length in (9, 4):
        source, tokens = some_source(kind, length), some_tokens(10)
        models["encoder"](source)
        logits, places = in_steps(models["decoder"], tokens, [4, 1, 1, 4])
        assert_close(logits, eager_logits(model, tokens, source)[:, places], 0.1)
    cache = load_pt2(output).exported_programs["decoder"].state_dict["keys_0"]
    assert cache.shape == (1, 4, 64, 8) and cache.dtype == torch.float16 and not cache.any()
    blank = [m for m in zipfile.ZipFile(output).infolist() if m.file_size == cache.nbytes]
    assert sum(member.compress_size < 100 for member in blank) >= 4, "an empty cache takes no room"
