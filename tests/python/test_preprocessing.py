"""Pictures are cropped and normalized as the user or the file says, and never by a guess."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from helpers import assert_close, export, run_model, taper
from training import (
    ANY_BATCH,
    IMAGENET,
    assert_says,
    convolutional,
    evaluate,
    save_arrays,
    save_pictures,
    train,
)


def prepared(path, resize, crop, mean, std):
    steps = transforms.Resize(resize), transforms.CenterCrop(crop), transforms.ToTensor()
    return transforms.Compose([*steps, transforms.Normalize(mean, std)])(Image.open(path))


def output_of(model, pictures, folder, *flags):
    taper("run", model, *pictures, "-o", folder / "out.npz", *flags)
    return np.load(folder / "out.npz")["out0"]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A classifier whose file says nothing of its pictures."""
    path = tmp_path_factory.mktemp("bare") / "model.pt2"
    return export(convolutional().eval(), torch.randn(2, 3, 14, 14), path, dynamic_shapes=ANY_BATCH)


@pytest.mark.parametrize(("side", "resize"), [(224, 256), (299, 342)])
def test_imagenet_is_torchvisions_resize_crop_and_normalize(side, resize, tmp_path):
    model = export(lambda x: x.clone(), torch.randn(1, 3, side, side), tmp_path / "model.pt2")
    random, paths = np.random.default_rng(0), []
    for size in [(375, 500), (501, 333), (side, side), (resize, resize), (40, 57)]:
        paths.append(tmp_path / f"{len(paths)}.png")
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(paths[-1])
    for flags, recipe in [
        ((), (resize, side, *IMAGENET)),
        (("--mean", 0.5, "--std", 0.5), (resize, side, 0.5, 0.5)),
        (("--crop", side / (side + 8)), (side + 8, side, *IMAGENET)),
        (("--crop", 1), (side, side, *IMAGENET)),
    ]:
        found = output_of(model, paths, tmp_path, "--preprocess", "imagenet", *flags)
        assert_close(found, torch.stack([prepared(path, *recipe) for path in paths]), 1e-6)


def test_every_command_stops_where_nothing_says_how_to_normalize(bare, tmp_path):
    folder, out = save_pictures(tmp_path / "pictures"), tmp_path / "out.pt2"
    commands = [(name, bare, folder / "red/0.png") for name in ("run", "bench", "verify", "tune")]
    commands += [(name, bare, "--data", folder, "-o", out) for name in ("train", "quantize")]
    for command in [*commands, ("eval", bare, "--data", folder)]:
        for half in [(), ("--mean", 0.5)]:
            result = taper(*command, *half, status=1)
            assert_says(result, "--preprocess imagenet", "--mean and --std")
    assert not out.exists()


def test_the_options_are_refused_for_arrays(bare, tmp_path):
    x = np.zeros((2, 3, 14, 14), np.float32)
    np.save(tmp_path / "x.npy", x)
    data = save_arrays(tmp_path / "data.npz", x=x, y=[0, 1])
    for flag in [("--mean", 0.5), ("--preprocess", "imagenet"), ("--crop", 0.5)]:
        for command in [("run", bare, tmp_path / "x.npy"), ("eval", bare, "--data", data)]:
            assert_says(taper(*command, *flag, status=1), f"{flag[0]} applies to pictures")
    assert_says(taper("run", bare, "--crop", 224, status=2), "a share of the side")


@pytest.mark.parametrize("command", ["train", "quantize"])
def test_a_written_file_stores_what_it_was_made_with(command, bare, tmp_path):
    folder, out = save_pictures(tmp_path / "pictures"), tmp_path / "out.pt2"
    flags = ("--preprocess", "imagenet", "--std", 0.5)
    taper(command, bare, "--data", folder, "-o", out, *flags)
    paths = sorted(folder.glob("red/*"))
    x = torch.stack([prepared(path, 16, 14, IMAGENET[0], 0.5) for path in paths])
    assert_close(output_of(out, paths, tmp_path), run_model(out, x)[0], 1e-6)
    assert evaluate(out, folder)["loss"] == evaluate(out, folder, *flags)["loss"]
    assert evaluate(out, folder)["loss"] != evaluate(out, folder, "--crop", 1)["loss"]


def test_resuming_needs_the_same_crop(bare, tmp_path):
    folder, out = save_pictures(tmp_path / "pictures"), tmp_path / "out.pt2"
    flags = ("--preprocess", "imagenet", "--checkpoint", tmp_path / "state")
    train(bare, folder, out, *flags)
    result = train(bare, folder, out, *flags, "--crop", 1, "--epochs", 2, "--resume", status=1)
    assert_says(result, "centre_crop '0.875', and this run has '1'")
