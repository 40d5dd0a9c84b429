"""The command's inputs: arrays, pictures and labels, and sizes besides the example's."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision.transforms import functional as transforms

from helpers import (
    ROOT,
    assert_all_close,
    assert_close,
    assert_matches_eager,
    both_forms,
    export,
    randomize_norms,
    run_eager,
    run_model,
    save_inputs,
    taper,
    taper_json,
)

DEMO = ROOT / "examples" / "fashion"


def first_output(folder, *arguments):
    """The first output, and the notes."""
    result = taper("run", *arguments, "-o", folder / "out.npz")
    return np.load(folder / "out.npz")["out0"], result.stderr


class Difference(nn.Module):
    def forward(self, left, right):
        return left - right


def test_arrays_by_order_and_by_name(tmp_path):
    left, right = torch.randn(3, 4), torch.randn(3, 4)
    model = export(Difference(), (left, right), tmp_path / "model.pt2")
    np.savez(tmp_path / "named.npz", right=right, left=left)
    np.savez_compressed(tmp_path / "ordered.npz", left, right)
    save_file({"right": right, "left": left, "spare": left + 1}, tmp_path / "named.safetensors")
    np.save(tmp_path / "columns.npy", np.asfortranarray(left))
    np.save(tmp_path / "big-endian.npy", right.numpy().astype(">f4"))
    for names in ("named.npz", "ordered.npz", "columns.npy big-endian.npy", "named.safetensors"):
        output, notes = first_output(tmp_path, model, *(tmp_path / name for name in names.split()))
        assert_close(output, left - right, 0, names)
    assert "no input for 'spare'" in notes


def test_bfloat16_goes_in_as_safetensors_and_out_as_float32(tmp_path):
    x = torch.randn(5).bfloat16()
    save_file({"anything": x}, tmp_path / "x.safetensors")
    model = export(lambda x: -x, x, tmp_path / "model.pt2")
    output, notes = first_output(tmp_path, model, tmp_path / "x.safetensors")
    assert_close(output, -x, 0)
    assert "written as float32" in notes


def noise(path, width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def fitted(path, size, mode="RGB"):
    """As torchvision's Resize and CenterCrop give it."""
    picture = transforms.resize(Image.open(path).convert(mode), size)
    return transforms.pil_to_tensor(transforms.center_crop(picture, size))


def test_pictures_are_prepared_as_torchvision_does(tmp_path):
    model = export(lambda x: x.clone(), torch.randn(1, 3, 16, 16), tmp_path / "model.pt2")
    paths = [noise(tmp_path / "wide.png", 53, 31), noise(tmp_path / "tall.jpg", 9, 14)]
    pixels = torch.stack([fitted(path, 16) for path in paths]) / 255
    output, _ = first_output(tmp_path, model, *paths, "--mean", "0.1,0.2,0.3", "--std", 2)
    assert_close(output, transforms.normalize(pixels, [0.1, 0.2, 0.3], [2]), 1e-6)


def test_grey_bytes_with_channels_last_in_a_fixed_batch(tmp_path):
    example = torch.zeros(2, 8, 8, 1, dtype=torch.uint8)
    model = export(lambda x: x.clone(), example, tmp_path / "model.pt2")
    paths = [noise(tmp_path / f"{seed}.png", 20, 12, seed) for seed in range(3)]
    expected = torch.stack([fitted(path, 8, "L") for path in paths]).permute(0, 2, 3, 1)
    assert_close(first_output(tmp_path, model, *paths)[0], expected)


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_demo_names_its_pictures(tmp_path, encoding, ending):
    labels = tmp_path / "labels.txt"
    labels.write_bytes(ending.join((DEMO / "labels.txt").read_text().split()).encode(encoding))
    pictures = sorted(DEMO.glob("*.png"))
    flags = ("--mean", 0, "--std", 1, "--labels", labels)
    rows = taper_json("run", DEMO / "model.pt2", *pictures, *flags)["top"]
    assert [(row["file"], row["classes"][0]["label"], len(row["classes"])) for row in rows] == [
        (str(picture), picture.stem, 5) for picture in pictures
    ]


@pytest.fixture(scope="module")
def sequence_model(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), nn.Softmax(1)).eval()
    length = {1: torch.export.Dim("length", min=2, max=40)}
    path = tmp_path_factory.mktemp("sequence") / "model.pt2"
    return module, export(module, torch.randn(2, 7, 8), path, dynamic_shapes=(length,))


def test_twenty_lengths_cost_one_compilation(sequence_model, tmp_path):
    module, model = sequence_model
    env = {"TAPER_CACHE": tmp_path / "cache"}
    for length in (*range(1, 20), 40):
        x = torch.randn(2, length, 8)
        taper("run", model, *save_inputs(x, tmp_path), "-o", tmp_path / "out.npz", env=env)
        assert_close(np.load(tmp_path / "out.npz")["out0"], run_eager(module, x)[0])
        env["TAPER_CC"] = "/no/compiler"
    error = taper("run", model, *save_inputs(torch.randn(2, 41, 8), tmp_path), status=1).stderr
    assert "from 1 to 40, but is float32[2, 41, 8]" in error


def test_static_compiles_for_the_given_sizes(sequence_model, tmp_path):
    module, model = sequence_model
    for length in (1, 13):
        x = torch.randn(2, length, 8)
        assert_all_close(run_model(model, x, "--static"), run_eager(module, x))
    bench = ("bench", model, *save_inputs(x, tmp_path), "--runs", 1, "--static", "--profile")
    launches = taper_json(*bench)["launches"]
    assert max(launch["flops"] for launch in launches) >= 2 * (2 * 13) * 8 * 24
    source = ("inspect", model, "--stage", "source")
    assert taper(*source, "--static").stdout != taper(*source).stdout


class LastStep(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.fc = kind(5, 8, num_layers=2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.fc(self.rnn(x)[0][:, -1])


RELAXED = {
    "cnn": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 2)),
        (3, 5, 5),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (6, 8)),
}


@both_forms
@pytest.mark.parametrize(("exported", "given"), [(1, 3), (2, 1), (4, 6)])
@pytest.mark.parametrize("name", RELAXED)
def test_another_batch(name, exported, given, decomposed):
    module, row = RELAXED[name]()
    x, other = torch.randn(exported, *row), torch.randn(given, *row)
    assert_matches_eager(
        randomize_norms(module), x, "--resize", decomposed=decomposed, other_inputs=[other]
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_another_rnn_length_and_batch(kind, tmp_path):
    module = LastStep(kind).eval()
    model = export(module, torch.randn(2, 4, 5), tmp_path / "model.pt2")
    for shape in ((2, 1, 5), (3, 9, 5)):
        x = torch.randn(shape)
        output, notes = first_output(tmp_path, model, *save_inputs(x, tmp_path), "--resize")
        assert_close(output, run_eager(module, x)[0])
    assert "exported as 2 and runs as 3" in notes and "exported as 4 and runs as 9" in notes


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Offsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        return x + self.offsets


@both_forms
@pytest.mark.parametrize(
    ("make", "exported"),
    [(Centre, 1), (Centre, 2), (Offsets, 2), (lambda: nn.Softmax(0), 1)],
    ids=["mean of one", "mean", "weight", "softmax of one"],
)
def test_the_layer_that_pins_the_batch_is_named(make, exported, decomposed, tmp_path):
    module = nn.Sequential(nn.Linear(4, 4), make(), nn.ReLU())
    model = export(module, torch.randn(exported, 4), tmp_path / "model.pt2", decomposed)
    error = taper("run", model, *save_inputs(torch.randn(3, 4), tmp_path), status=1).stderr
    assert "layer '1' pins dimension 0" in error and "{0: torch.export.Dim.DYNAMIC}" in error
