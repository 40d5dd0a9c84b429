"""Files as people really save them give what clean ones do, or a message that names the cause."""

import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from archives import Archive
from helpers import assert_all_close, export, run_eager, run_model, save_inputs, taper, taper_json


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    """Gives back a 12x12 picture's pixels."""
    example = torch.zeros(1, 3, 12, 12)
    return export(lambda x: x.clone(), example, tmp_path_factory.mktemp("identity") / "model.pt2")


def output_of(model, path, *flags):
    taper("run", model, path, "-o", path.parent / "out.npz", *flags)
    return np.load(path.parent / "out.npz")["out0"]


def values():
    return np.random.default_rng(0).normal(size=(1, 3, 12, 12)).astype(np.float32)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_arrays_in_any_order_and_format(identity, tmp_path, version):
    x = values()
    for array in (x, np.asfortranarray(x), x.astype(">f4"), np.asfortranarray(x.astype(">f4"))):
        with (tmp_path / "x.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        np.testing.assert_array_equal(output_of(identity, tmp_path / "x.npy"), x)


def test_compressed_arrays(identity, tmp_path):
    np.savez_compressed(tmp_path / "x.npz", np.asfortranarray(values()))
    np.testing.assert_array_equal(output_of(identity, tmp_path / "x.npz"), values())


def picture():
    rows, columns = np.mgrid[:12, :12]
    return Image.fromarray(np.dstack([rows * 20, columns * 20, rows * columns]).astype(np.uint8))


def pixels_of(model, path):
    return (output_of(model, path, "--mean", 0, "--std", 1)[0].transpose(1, 2, 0) * 255).round()


def turned(way):
    exif = Image.Exif()
    exif[0x0112] = way
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("grey.jpg", "L", {}),
        ("cmyk.jpeg", "CMYK", {}),
        ("progressive.JPG", "RGB", {"progressive": True}),
        *((f"turned-{way}.jpg", "RGB", {"exif": turned(way)}) for way in (3, 6, 7, 8)),
        ("turned.png", "RGB", {"exif": turned(6)}),
        ("alpha.png", "RGBA", {}),
        ("grey-alpha.png", "LA", {}),
        ("palette.png", "P", {"transparency": 0}),
        ("one-bit.png", "1", {}),
        ("really-a-png.jpg", "RGB", {"format": "png"}),
    ],
)
def test_pictures_are_read_as_pillow_shows_them(identity, tmp_path, name, mode, options):
    picture().convert(mode).save(tmp_path / name, **options)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / name)).convert("RGB")
    np.testing.assert_array_equal(pixels_of(identity, tmp_path / name), expected)


def test_a_16_bit_picture_is_scaled_and_not_clipped(identity, tmp_path):
    grey = np.array(picture().convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(pixels_of(identity, tmp_path / "deep.png"), np.dstack([grey] * 3))


def test_a_model_zipped_again_by_a_file_manager(identity, tmp_path):
    again = tmp_path / "again.pt2"
    with zipfile.ZipFile(identity) as old, zipfile.ZipFile(again, "w", zipfile.ZIP_DEFLATED) as new:
        new.mkdir("model")
        for name in reversed(old.namelist()):
            new.writestr(f"__MACOSX/{name.replace('/', '/._')}", b"\0\5\26\7")
            new.writestr(name, old.read(name))
        new.writestr("model/.DS_Store", b"\0\0\0\1Bud1")
    np.save(tmp_path / "x.npy", values())
    np.testing.assert_array_equal(output_of(again, tmp_path / "x.npy"), values())


def test_the_whole_job_among_spaces_accents_and_stray_files(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 2, 12), nn.Flatten())
    source = export(module, torch.randn(4, 3, 12, 12), tmp_path / "model.pt2")

    def job(home, classes, endings, labels):
        for turn, name in enumerate(classes):
            (home / "data" / name).mkdir(parents=True, exist_ok=True)
            for index, ending in enumerate(endings):
                path = home / "data" / name / f"{name} {index}{ending}"
                picture().rotate(90 * turn + index).save(path, "jpeg")
        (home / "labels.txt").write_bytes(labels)
        model, out = shutil.copy(source, home / f"{home.name}.pt2"), home / f"{home.name} int8.pt2"
        env = {"TAPER_CACHE": home / "cache"}
        flags = "--data", home / "data", "--labels", home / "labels.txt", "--batch", 4
        flags += "--preprocess", "imagenet"
        taper("quantize", model, *flags, "-o", out, "--report", home / "report.html", env=env)
        return taper_json("eval", out, *flags, env=env)

    odd = tmp_path / "mes données (1) 'été' $HOME"
    (odd / "data/é b/.ipynb_checkpoints").mkdir(parents=True)
    for name in ("README.md", ".DS_Store", "é b/Thumbs.db", "é b/._é b 0.JPG", "é b/desktop.ini"):
        (odd / "data" / name).write_text("no picture")
    clean = job(tmp_path / "clean", ["a", "b"], [".jpg"] * 2, b"b\na\n")
    score = job(odd, ["é a", "é b"], [".JPG", ".jpeg"], "é b\r\né a\r\n".encode("utf-8-sig"))
    assert (score["loss"], score["samples"]) == (clean["loss"], 4)
    assert score["classes"] == ["é b", "é a"]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_weights_in_one_flat_buffer_are_read_and_checked(tmp_path, compression):
    module, x = nn.Sequential(*(nn.Linear(50, 50) for _ in range(4))), torch.randn(2, 50)
    nn.utils.vector_to_parameters(torch.randn(4 * 2550) / 7, module.parameters())
    module[1].weight.data = module[1].weight.data.t()
    archive = Archive(export(module, x, tmp_path / "model.pt2"))
    (name,) = {f"data/weights/{entry['path_name']}" for entry in archive.weights.values()}
    path = archive.save(tmp_path / "again.pt2", compression)
    assert_all_close(run_model(path, x), run_eager(module, x))
    with zipfile.ZipFile(path) as file:
        checksum = file.getinfo(f"model/{name}").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(checksum, bytes(4)))
    assert "CRC" in taper("run", path, *save_inputs(x, tmp_path), status=1).stderr
