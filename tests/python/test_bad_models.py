"""Files that are no exported program, damaged ones, and ones that taper cannot run."""

import copy
import random
import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import layouts
from archives import PROGRAM, Archive
from helpers import export, save_inputs, taper

X = torch.ones(2, 4)


def small_model():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU()).eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "given.pt2"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return export(small_model(), X, tmp_path_factory.mktemp("sound") / "model.pt2")


def refusal(path, inputs=X):
    """The one line with which `taper run` fails."""
    result = taper("run", path, *save_inputs(inputs, path.parent), status=1)
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert path.name in result.stderr
    return result.stderr


def write_onnx(path):
    """A ModelProto's first fields: ir_version 10, and the producer's name."""
    path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x042.13")


def write_aot_package(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("model/archive_format", "pt2")
        file.writestr("model/data/aotinductor/model/c7.wrapper.so", b"\x7fELF")


def write_safetensors(path):
    from safetensors.torch import save_file

    save_file(small_model().state_dict(), path)


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, x=X.numpy())


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda path: torch.save(small_model().state_dict(), path), "state_dict"),
        (lambda path: torch.save(small_model(), path), "module written by torch.save"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "state_dict"),
        (lambda path: torch.jit.trace(small_model(), X).save(str(path)), "TorchScript"),
        (write_onnx, "ONNX"),
        (write_aot_package, "AOTInductor"),
        (write_safetensors, "safetensors"),
        (write_npz, ".npz"),
        (lambda path: path.write_text("<html>Not found</html>"), "no zip archive"),
    ],
)
def test_another_kind_of_file_says_how_to_export(path, write, kind):
    write(path)
    message = refusal(path)
    assert kind in message
    assert "torch.export.save(torch.export.export(" in message


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "a folder"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs"),
    ],
)
def test_no_model_at_all(path, write, cause):
    write(path)
    assert cause in refusal(path)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_cut_short(path, sound, share):
    data = sound.read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    assert "damaged" in refusal(path)


def test_a_flipped_bit_in_a_weight(path, sound):
    data = bytearray(sound.read_bytes())
    data[data.index(Archive(sound).members["data/weights/weight_0"]) + 5] ^= 1
    path.write_bytes(data)
    assert "weight '0.weight'" in refusal(path)


def meta_of_weight(archive):
    return archive.weights["0.weight"]["tensor_meta"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: a.members.pop(PROGRAM), ["damaged", PROGRAM]),
        (lambda a: a.members.update({PROGRAM: b'{"graph_'}), ["damaged", "not JSON"]),
        (lambda a: a.members.pop("data/weights/weight_0"), ["'0.weight'", "no member"]),
        (lambda a: a.members.update({"data/weights/weight_0": b"1234"}), ["'0.weight'", "48"]),
        (lambda a: a.members.update({"data/weights/weight_0": b""}), ["'0.weight'", "fake"]),
        (lambda a: a.members.update(byteorder=b"big"), ["big-endian"]),
        (lambda a: a.weights.pop("0.bias"), ["'0.bias'", "no values"]),
        (lambda a: a.weights["0.bias"].update(use_pickle=True), ["'0.bias'", "cannot be opened"]),
        (lambda a: meta_of_weight(a).update(storage_offset={"as_int": 1}), ["'0.weight'", "52"]),
        (lambda a: meta_of_weight(a).update(storage_offset={"as_int": -1}), ["negative"]),
        (lambda a: meta_of_weight(a).update(dtype=9), ["'0.weight'", "complex32"]),
        (lambda a: meta_of_weight(a)["sizes"][1].update(as_int=3), ["layer '0'", "linear"]),
        (lambda a: a.program["schema_version"].update(major=9), ["version 9"]),
        (lambda a: a.graph["nodes"].reverse(), ["layer '1'", "before it is computed"]),
        (lambda a: a.graph["tensor_values"]["relu"].update(dtype=8), ["layer '1'", "float64"]),
    ],
)
def test_damage_is_named(path, sound, change, words):
    archive = Archive(sound)
    change(archive)
    message = refusal(archive.save(path))
    assert all(word in message for word in words), message


@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.full)])
def test_random_damage_to_the_json_never_crashes(path, rounds):
    rng, statuses = random.Random(0), set()
    values = [None, True, -1, 0, 1, 2, 13, 2**31, 2**63 - 1, -(2**63), 0.5, "", "x", [], {}]
    for _ in range(rounds):
        archive = Archive(layouts.FIXTURES / "torch-2.14.pt2")
        objects = [item for item in archive.objects() if item]
        item = rng.choice(objects)
        key = rng.choice(list(item))
        others = [other[key] for other in objects if key in other]
        if isinstance(item[key], list) and item[key] and rng.random() < 0.7:
            item, key, others = item[key], rng.randrange(len(item[key])), values
        item[key] = copy.deepcopy(rng.choice(rng.choice([values, others])))
        result = taper("inspect", archive.save(path), "--stage", "graph", status=None)
        assert result.returncode in (0, 1) and "internal" not in result.stderr, result.stderr
        statuses.add(result.returncode)
    assert statuses == {0, 1}


def test_all_unsupported_operators_are_listed_at_once(path):
    class Calls(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    model = nn.Sequential()
    model.add_module("spectrum", Calls(lambda x: torch.fft.fft(x).tanh().abs()))
    model.add_module("sound", nn.Linear(4, 4))
    model.add_module("solver", Calls(lambda x: torch.linalg.pinv(torch.linalg.pinv(x))))
    model.add_module("thinner", Calls(lambda x: x.to_sparse().to_dense()))
    message = refusal(export(model, X, path))
    assert "aten.tanh.default (in layer 'spectrum'" in message
    assert re.search(r"aten.linalg_pinv.\w+ \(2 uses, first in layer 'solver'\)", message)
    assert "aten.to_sparse.default (in layer 'thinner'" in message
    assert "'sound'" not in message


def test_an_argument_that_taper_does_not_know_is_not_ignored(path, sound):
    archive = Archive(sound)
    archive.graph["nodes"][1]["inputs"].append({"name": "slope", "arg": {"as_float": 0.5}})
    assert "layer '1': its argument 'slope' is not supported" in refusal(archive.save(path))
