"""Every format of picture gives Pillow's pixels, and none in a class folder is left out."""

import io
import json
import os
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import datasets, transforms

from helpers import export, taper
from training import (
    ANY_BATCH,
    IMAGENET,
    assert_says,
    convolutional,
    evaluate,
    export_convolutional,
    save_pictures,
    train,
)

SIDE = 21  # odd, so that rows are padded


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    example = torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8)
    return export(lambda x: x.clone(), example, tmp_path_factory.mktemp("identity") / "model.pt2")


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return export_convolutional(tmp_path_factory.mktemp("seer"))


def noise(mode="RGB", seed=0, side=SIDE):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 4), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def saved(picture, format, **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def turned(way):
    exif = Image.Exif()
    exif[0x0112] = way
    return exif


def netpbm(kind, white, channels=1):
    samples = np.random.default_rng(0).integers(0, white + 1, SIDE * SIDE * channels)
    head = f"P{kind}\n# a comment\n{SIDE}  {SIDE}\n{white if kind != 1 else ''}\n".encode()
    if kind <= 3:
        return head + " ".join(map(str, samples)).encode() + b"\n"
    return head + samples.astype(">u2" if white > 255 else "u1").tobytes()


def top_down_bmp():
    whole = saved(noise(), "bmp")
    return whole[:22] + struct.pack("<i", -SIDE) + whole[26:]


def small_frame_gif():
    whole = saved(noise("P", side=SIDE - 4), "gif", transparency=3)
    return whole[:6] + struct.pack("<HH", SIDE, SIDE) + whole[10:]


def raw_tiff(channels, dtype, extra=None):
    """What Pillow does not write: 16-bit colour, and colours that are multiplied by their alpha."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, np.iinfo(dtype).max, (SIDE, SIDE, channels)).astype(dtype)
    if extra == 1:
        pixels[..., :3] = pixels[..., :3] * (pixels[..., 3:] / 255)
    tags = {256: SIDE, 257: SIDE, 258: 8 * pixels.itemsize, 259: 1, 262: 2, 273: 8, 277: channels}
    tags |= {279: pixels.nbytes} | ({} if extra is None else {338: extra})
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    head = struct.pack("<2sHI", b"II", 42, 8 + pixels.nbytes)
    return head + pixels.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


def bmp_of_16_bits():
    rows = np.random.default_rng(0).integers(0, 1 << 15, (SIDE, SIDE + 1)).astype("<u2").tobytes()
    head = struct.pack("<2sI4xI", b"BM", 54 + len(rows), 54)
    return head + struct.pack("<IiiHH24x", 40, SIDE, SIDE, 1, 16) + rows


def files():
    frames = {"save_all": True, "append_images": [noise(seed=1)]}
    made = {
        "lossy.webp": saved(noise(), "webp"),
        "lossy-alpha.webp": saved(noise("RGBA"), "webp"),
        "alpha.webp": saved(noise("RGBA"), "webp", lossless=True, exact=True),
        "turned.webp": saved(noise(), "webp", exif=turned(6)),
        "big.tif": saved(noise(), "tiff", big_tiff=True),
        "fax.tif": saved(noise("1"), "tiff", compression="group4"),
        "deep.tif": raw_tiff(3, np.uint16),
        "multiplied.tif": raw_tiff(4, np.uint8, 1),
        "padded.tif": raw_tiff(4, np.uint8, 0),
        "high-colour.bmp": bmp_of_16_bits(),
        "plain.gif": saved(noise("P"), "gif", interlace=False),
        "transparent.gif": saved(noise("P"), "gif", transparency=5, comment="x" * 300),
        "small-frame.gif": small_frame_gif(),
        "top-down.bmp": top_down_bmp(),
        "inks.jpg": saved(noise("CMYK"), "jpeg"),
        "text.pbm": netpbm(1, 1),
        "text.pgm": netpbm(2, 15),
        "text.ppm": netpbm(3, 255, 3),
        "100.pgm": netpbm(5, 100),
        "deep.ppm": netpbm(6, 1023, 3),
    }
    made |= {f"frames.{kind}": saved(noise(), kind, **frames) for kind in ("gif", "webp", "tiff")}
    for kind, modes in {
        "bmp": ("1", "L", "P", "RGB", "RGBA"),
        "gif": ("1", "L", "P"),
        "ppm": ("1", "L", "RGB"),
        "tiff": ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK"),
    }.items():
        made |= {f"{mode}.{kind}": saved(noise(mode), kind) for mode in modes}
    for way in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"):
        made[f"{way}.tif"] = saved(noise(), "tiff", compression=way)
    return made | {
        f"turned-{way}.tif": saved(noise(), "tiff", exif=turned(way)) for way in range(2, 9)
    }


FILES = files()


def pixels_of(model, path):
    taper("run", model, path, "-o", path.with_name("out.npz"))
    return np.load(path.with_name("out.npz"))["out0"][0]


@pytest.mark.parametrize("name", FILES)
def test_the_pixels_are_pillows(name, identity, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name]))).convert("RGB")
    rounding = name in ("CMYK.tiff", "deep.tif", "high-colour.bmp")  # the libraries' own
    np.testing.assert_allclose(pixels_of(identity, tmp_path / name), expected, atol=int(rounding))


@pytest.mark.parametrize(
    "name",
    ["lossy.webp", "RGB.tiff", "tiff_lzw.tif", "plain.gif", "RGB.bmp", "RGB.ppm", "text.pgm"],
)
def test_a_picture_that_is_cut_short_is_refused(name, identity, tmp_path):
    for share in (0.02, 0.5, 0.85):
        (tmp_path / name).write_bytes(FILES[name][: int(share * len(FILES[name]))])
        result = taper("run", identity, tmp_path / name, "--quiet", status=1)
        assert_says(result, name, "cannot be read")
        assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("ending", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled_unless_that_leaves_nothing(ending, identity, tmp_path):
    grey, path = np.array(noise("L")).astype(np.uint16), tmp_path / f"deep.{ending}"
    Image.fromarray(grey * 257).save(path)
    np.testing.assert_array_equal(pixels_of(identity, path), np.dstack([grey] * 3))
    Image.fromarray(grey * 15).save(path)
    assert_says(taper("run", identity, path, status=1), path, "at most 12 bits")


def test_a_tiff_of_floats_is_refused(identity, tmp_path):
    noise("F").save(tmp_path / "floats.tif")
    assert_says(taper("run", identity, tmp_path / "floats.tif", status=1), "give them as arrays")


def test_a_folder_of_every_format_is_read_as_torchvision_reads_it(tmp_path):
    module = convolutional(2).eval()
    model = export(
        module, torch.randn(2, 3, 8, 8), tmp_path / "model.pt2", dynamic_shapes=ANY_BATCH
    )
    names = ["0.webp", "1.BMP", "2.tif", "3.tiff", "4.gif", "5.ppm", "6.pgm", "7.jfif", ".8.png"]
    for index, name in enumerate(names):
        folder = tmp_path / "data" / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        noise("L" if name == "6.pgm" else "RGB", index).save(folder / name)
    steps = transforms.Resize(9), transforms.CenterCrop(8), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(*IMAGENET)])
    pictures = datasets.ImageFolder(tmp_path / "data", prepare, is_valid_file=lambda _: True)
    x, y = next(iter(torch.utils.data.DataLoader(pictures, 100)))
    score = evaluate(model, tmp_path / "data", "--preprocess", "imagenet")
    assert score["samples"] == len(names)
    assert score["loss"] == pytest.approx(nn.functional.cross_entropy(module(x), y).item(), 1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("IMG_1.HEIC", "convert it to JPEG"),
        ("download", "not named like one"),
        ("1.jpg~", "move it"),
    ],
)
def test_no_picture_is_left_out_of_its_class(name, words, seer, tmp_path):
    folder = save_pictures(tmp_path / "data")
    (folder / "red" / "notes.txt").write_text("BMW, P1 and II* are no pictures")
    assert evaluate(seer, folder)["samples"] == 18
    (folder / "red" / name).write_bytes(saved(noise(), "jpeg"))
    assert_says(taper("eval", seer, "--data", folder, status=1), name, words)


@pytest.mark.parametrize(
    "splits", [("train", "val"), ("Train", "Validation", "extra"), ("seg_train", "seg_test")]
)
def test_splits_are_not_taken_for_classes(splits, seer, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out.pt2"
    for split in splits:
        save_pictures(data / split, count=1)
    for command in [
        ("train", "--classes", len(splits), "-o", out),
        ("quantize", "-o", out),
        ("eval",),
    ]:
        result = taper(*command, seer, "--data", data, status=1)
        assert_says(result, f"--data {data / splits[0]} ", f"--val {data / splits[1]}")


def test_classes_may_be_named_like_splits(seer, tmp_path):
    for index, names in enumerate([("bus", "test tube", "train"), ("a train", "b train", "train")]):
        folder = save_pictures(tmp_path / str(index), names, 1)
        assert evaluate(seer, folder)["classes"] == list(names)


@pytest.mark.parametrize(("on_disk", "in_file"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_composed(on_disk, in_file, seer, tmp_path):
    names, labels, out = ["crème", "한글", "Äpfel"], tmp_path / "labels.txt", tmp_path / "out.pt2"
    labels.write_text("0\n1\n2\n")
    expected = evaluate(seer, save_pictures(tmp_path / "plain", "012"), "--labels", labels)["loss"]
    folder = save_pictures(tmp_path / "data", [unicodedata.normalize(on_disk, n) for n in names])
    labels.write_text(unicodedata.normalize(in_file, "\n".join(names)))
    assert evaluate(seer, folder, "--labels", labels)["loss"] == pytest.approx(expected, 1e-6)
    other = save_pictures(tmp_path / "other", [unicodedata.normalize(in_file, n) for n in names])
    result = json.loads(train(seer, folder, out, "--val", other, "--json").stdout)
    assert evaluate(out, folder)["loss"] == pytest.approx(result["val_loss"], 1e-5)


def test_a_folder_named_in_latin_1_is_told_so(seer, tmp_path):
    folder = save_pictures(tmp_path / "data", ["a", "b", os.fsdecode("café".encode("latin-1"))])
    (tmp_path / "labels.txt").write_text("a\nb\ncafé\n")
    for flags in [(), ("--labels", tmp_path / "labels.txt")]:
        result = taper("eval", seer, "--data", folder, *flags, status=1)
        assert_says(result, "'caf\\xe9' is not UTF-8", "Latin-1")
