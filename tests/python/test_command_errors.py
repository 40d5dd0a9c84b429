"""Bad input gets status 1 and one message that names the file and the cause. Names stay text."""

import json
import random
import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from helpers import ROOT, assert_close, export, run_eager, save_inputs, taper, taper_json

DEMO = ROOT / "examples" / "fashion"


def assert_fails(arguments, *words, env=None):
    result = taper(*arguments, "--quiet", status=1, env=env)
    first, *rest = result.stderr.splitlines()
    assert first.startswith("taper: ") and all(line.startswith("  ") for line in rest)
    assert [word for word in map(str, words) if word not in result.stderr] == [], result.stderr
    assert result.stdout == ""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 3))
    return export(module, torch.randn(2, 4), tmp_path_factory.mktemp("linear") / "model.pt2")


@pytest.fixture
def x(tmp_path):
    return save_inputs(torch.randn(2, 4), tmp_path)[0]


def save_package(path):
    """The members by which an AOTInductor package is known; making a real one takes a minute."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
        archive.writestr("model/data/aotinductor/model/abc.wrapper.so", b"\x7fELF")


MISTAKES = {
    "state_dict": lambda path: torch.save(nn.Linear(4, 3).state_dict(), path),
    "pickle": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "TorchScript": lambda path: torch.jit.trace(nn.Linear(4, 3), torch.randn(4)).save(path),
    "ONNX": lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x062.13.0\x3a\x00"),
    "AOTInductor": save_package,
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_another_kind_of_model_is_named_with_how_to_export(kind, tmp_path, x):
    path = tmp_path / "mistake.pt2"
    MISTAKES[kind](path)
    for arguments in (("run", path, x), ("inspect", path)):
        assert_fails(arguments, path, kind, "torch.export.save")


def test_a_model_that_cannot_be_read(model, tmp_path, x):
    path = tmp_path / "model.pt2"
    assert_fails(("run", path, x, "--json"), path, "No such file")
    assert_fails(("run", tmp_path, x), tmp_path)
    path.touch()
    assert_fails(("run", path, x), path, "empty")
    path.write_bytes(model.read_bytes()[:-200])
    assert_fails(("run", path, x), path, "damaged")


def test_a_flipped_bit_in_a_weight_is_found(model, tmp_path, x):
    data = bytearray(model.read_bytes())
    weight = torch.export.load(model).state_dict["0.weight"].detach().numpy().tobytes()
    data[data.index(weight) + 5] ^= 1
    path = tmp_path / "model.pt2"
    path.write_bytes(data)
    assert_fails(("run", path, x), path, "0.weight", "damaged")


def test_random_damage_gives_an_error_or_the_same_answer(model, tmp_path, x):
    expected, path = taper("run", model, x).stdout, tmp_path / "model.pt2"
    generator = random.Random(0)
    for _ in range(100):
        data = bytearray(model.read_bytes())
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        path.write_bytes(data)
        result = taper("run", path, x, status=None)
        assert (result.returncode, result.stdout) in ((0, expected), (1, ""))
        assert result.returncode == 0 or str(path) in result.stderr


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((2, 4), int), ["it is int64[2, 4], and the input 'input' is float32[2, 4]"]),
        (np.zeros(4, np.float32), ["must be float32[2, 4], but is float32[4]"]),
        (np.zeros((2, 5), np.float32), ["but is float32[2, 5]", "layer '0' pins dimension 1"]),
        (np.zeros((0, 4), np.float32), ["but is float32[0, 4]"]),
        (np.zeros((2, 4), np.complex64), ["'<c8'"]),
        (np.array([{}]), ["pickled"]),
    ],
    ids=["dtype", "rank", "extent", "empty", "complex", "objects"],
)
def test_a_wrong_array(model, tmp_path, array, words):
    np.save(tmp_path / "wrong.npy", array)
    for command in ("run", "bench", "verify"):
        assert_fails((command, model, tmp_path / "wrong.npy"), model, "wrong.npy", *words)


def test_wrong_files(model, tmp_path, x):
    assert_fails(("run", model), "takes 1 input ('input' float32[2, 4]), and 0 files")
    assert_fails(("run", model, x, x), "2 files were given")
    assert_fails(("run", model, tmp_path / "none.npy"), "none.npy", "No such file")
    assert_fails(("run", model, DEMO / "labels.txt"), "labels.txt", "not a .npy")
    assert_fails(("run", model, DEMO / "coat.png"), "coat.png", "cannot be float32[2, 4]")
    assert_fails(("run", model, x, "--labels", DEMO / "labels.txt"), "10 labels", "3 classes")
    np.savez(tmp_path / "named.npz", a=np.zeros(1), b=np.zeros(1))
    assert_fails(("run", model, tmp_path / "named.npz"), "named.npz", "'input'", "'a', 'b'")
    x.write_bytes(x.read_bytes()[:-1])
    assert_fails(("run", model, x), x, "cut short")
    (tmp_path / "half.png").write_bytes((DEMO / "coat.png").read_bytes()[:200])
    pictures = (DEMO / "coat.png", tmp_path / "half.png", "--mean", 0, "--std", 1)
    assert_fails(("run", DEMO / "model.pt2", *pictures), "half.png")


def test_a_failure_spares_the_output_file(model, tmp_path, x):
    before = x.read_bytes()
    assert_fails(("run", model, x, "-o", x), "would overwrite")
    assert_fails(("run", model, "-o", x), "takes 1 input")
    assert_fails(("run", model, x, "-o", tmp_path / "none" / "out.npz"), "out.npz", "No such file")
    assert x.read_bytes() == before and list(tmp_path.iterdir()) == [x]


def test_no_c_compiler(model, tmp_path, x):
    env = {"TAPER_CACHE": tmp_path / "cache", "PATH": tmp_path, "CC": "", "TAPER_CC": ""}
    assert_fails(("run", model, x), model, "no C compiler", "apt install gcc", env=env)
    assert_fails(("run", model, x), "CC is 'tcc'", env=env | {"CC": "tcc"})
    assert_fails(("run", model, x), "failed with status 1", env=env | {"TAPER_CC": "/bin/false"})
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []


def test_a_device_that_is_not_here(model, x):
    env = {"TAPER_GPU_LIBRARIES": "/no/folder"}
    assert_fails(("run", model, x, "--device", "cuda"), "'cuda'", "libcuda.so.1", env=env)
    assert_fails(("run", model, x, "--device", "opencl"), "libOpenCL.so.1", env=env)
    assert_fails(("run", model, x, "--target", "gfx942"), "gfx942", "the HIP runtime", env=env)
    absent = next(each for each in taper_json("devices")["devices"] if not each["available"])
    assert_fails(("run", model, x, "--target", absent["target"]), absent["reason"])


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x) + torch.linalg.eigvalsh(x)


def test_unsupported_operators_are_all_listed(tmp_path):
    module = nn.Sequential(nn.ReLU(), Spectrum())
    path = export(module, torch.randn(3, 3), tmp_path / "model.pt2")
    assert_fails(("bench", path), path, "2 unsupported", "svdvals", "eigvalsh", "layer '1'")
    missing = taper_json("inspect", path)["unsupported"]
    assert [set(each) for each in missing] == [{"name", "uses", "layer", "reason"}] * 2
    assert [(each["uses"], each["layer"]) for each in missing] == [(1, "1")] * 2


class Marked(nn.Module):
    """Its layers, weights and input all have MARK in their names."""

    def __init__(self):
        super().__init__()
        self.MARK_table, self.MARK_fc = nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, MARK_input):
        return self.MARK_fc(self.MARK_table(MARK_input))


def renamed(source, path, name):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            data = old.read(member)
            if member.endswith(".json"):
                data = data.replace(b"MARK", json.dumps(name)[1:-1].encode())
            new.writestr(member, data)
    return path


@pytest.mark.parametrize(
    "name",
    [
        'MARK*/\n#error "x"\n/*\\',
        "MARK$(touch made)`touch made`",
        "MARK/../../made",
        "MARK\x1b[2J%s%n",
    ],
    ids=["source", "shell", "path", "terminal"],
)
def test_names_from_a_model_stay_text(name, tmp_path, monkeypatch):
    module, indices = Marked(), torch.tensor([4, 0])
    plain = export(module, indices, tmp_path / "plain.pt2")
    path = renamed(plain, tmp_path / "model.pt2", name)
    assert f"{name}_fc" in [layer["name"] for layer in taper_json("inspect", path)["layers"]]
    source = taper("inspect", path, "--stage", "source").stdout
    assert source == taper("inspect", plain, "--stage", "source").stdout and "MARK" not in source

    work = tmp_path / "a" / "b" / "work"
    work.mkdir(parents=True)
    monkeypatch.chdir(work)
    env = {"TAPER_CACHE": work / "cache"}
    taper("run", path, *save_inputs(indices, work), "-o", "out.npz", env=env)
    assert_close(np.load("out.npz")["out0"], run_eager(module, indices)[0])
    results = [
        taper("run", path, *save_inputs(indices + 1, work), status=1, env=env),
        taper("bench", path, "--runs", 1, "--profile", env=env),
        taper("inspect", path),
        *(taper("inspect", path, "--stage", stage) for stage in ("graph", "kernels")),
    ]
    for text in (result.stdout + result.stderr for result in results):
        assert "MARK" in text and not re.search(r"\x1b|^#error", text, re.M)
    assert [each for each in tmp_path.rglob("*") if re.search("MARK|made", each.name)] == []
