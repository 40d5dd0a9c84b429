"""`taper train` and `taper eval` against the same loop in PyTorch, and what they print."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler
from torchvision import datasets, transforms

from helpers import TAPER, assert_close, export, randomize_norms, taper, taper_json
from training import (
    ANY_BATCH,
    assert_says,
    convolutional,
    evaluate,
    export_convolutional,
    export_perceptron,
    perceptron,
    read_log,
    samples,
    save_arrays,
    save_pictures,
    save_samples,
    train,
)

IN_ORDER = ("--batch", 8, "--no-shuffle")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return export_convolutional(tmp_path_factory.mktemp("seer"))


@pytest.fixture
def data(tmp_path):
    return save_samples(tmp_path / "data.npz")


def train_eagerly(module, optimizer, x, y, batch, epochs, loss=cross_entropy, **options):
    """Returns each step's loss and rate."""
    history = []
    for _ in range(epochs):
        for inputs, labels in zip(*(torch.tensor(a).split(batch) for a in (x, y)), strict=True):
            optimizer.zero_grad()
            value = loss(module(inputs), labels)
            value.backward()
            if "clip" in options:
                nn.utils.clip_grad_norm_(module.parameters(), options["clip"])
            history.append((value.item(), optimizer.param_groups[0]["lr"]))
            optimizer.step()
            if "scheduler" in options:
                options["scheduler"].step()
    return history


def assert_same_state(path, module):
    written = torch.export.load(path).state_dict
    assert written.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        assert_close(written[name], tensor, what=name)


def test_the_defaults_are_pytorchs_and_the_short_batch_is_trained(model, data, tmp_path):
    out, log = tmp_path / "out.pt2", tmp_path / "log.jsonl"
    flags = ("--epochs", 2, "--log", log, "--val", data, "--json")
    result = json.loads(train(model, data, out, *IN_ORDER, *flags).stdout)
    module, (x, y) = perceptron(), samples()
    history = train_eagerly(module, torch.optim.AdamW(module.parameters()), x, y, 8, 2)
    assert_same_state(out, module)

    lines = read_log(log)
    places = [(1, 1), (2, 1), (3, 1), (3, 1), (4, 2), (5, 2), (6, 2), (6, 2)]
    assert [(line["step"], line["epoch"]) for line in lines] == places
    losses = [loss for loss, _ in history]
    assert [line["loss"] for line in lines if "lr" in line] == pytest.approx(losses, rel=1e-5)
    scores = module(torch.tensor(x))
    expected = {
        "train_loss": np.average(losses[3:], weights=[8, 8, 6]),
        "val_loss": cross_entropy(scores, torch.tensor(y)).item(),
        "val_accuracy": np.mean(scores.argmax(1).numpy() == y),
    }
    assert lines[-1] == pytest.approx({"step": 6, "epoch": 2} | expected, rel=1e-5)
    assert [result[key] for key in ("loss", "val_loss", "val_accuracy")] == [
        lines[-1][key] for key in expected
    ]
    assert (result["steps"], result["epochs"], result["batch"]) == (6, 2, 8)
    assert result["step_ms"] > 0 and result["samples_per_s"] > 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "log.jsonl", "out.pt2"]


def test_a_cosine_schedule_with_warm_up_clipping_and_smoothing(model, data, tmp_path):
    flags = "--optimizer sgd --lr 0.5 --momentum 0.8 --weight-decay 0.01 --schedule cosine "
    flags += "--warmup 4 --clip 0.3 --label-smoothing 0.1 --steps 12"
    train(model, data, tmp_path / "out.pt2", *IN_ORDER, *flags.split(), "--log", tmp_path / "log")
    module = perceptron()
    optimizer = torch.optim.SGD(module.parameters(), 0.5, 0.8, weight_decay=0.01)
    phases = [
        lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 8),
    ]
    options = {"scheduler": lr_scheduler.SequentialLR(optimizer, phases, [4]), "clip": 0.3}
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    history = train_eagerly(module, optimizer, *samples(), 8, 4, loss, **options)
    rates = [line["lr"] for line in read_log(tmp_path / "log") if "lr" in line]
    assert rates == pytest.approx([rate for _, rate in history], rel=1e-12)
    assert_same_state(tmp_path / "out.pt2", module)


def test_accumulated_batches_make_one_larger_batch(model, tmp_path):
    x, y = samples(30)
    y[[0, 1, 2, 9, 24, 25, 26, 27, 28, 29]] = -1  # so that batches weigh differently, or nothing
    y[23] = 1
    data, out = save_arrays(tmp_path / "data.npz", x=x, y=y), tmp_path / "out.safetensors"
    flags = ("--accumulate", 2, "--epochs", 2, "--optimizer", "sgd", "--lr", 0.5, "--json")
    result = train(model, data, out, *IN_ORDER, *flags, "--ignore-index", -1)
    assert json.loads(result.stdout)["steps"] == 4
    module, trained = perceptron(), perceptron()
    loss = nn.CrossEntropyLoss(ignore_index=-1)
    train_eagerly(module, torch.optim.SGD(module.parameters(), 0.5), x, y, 16, 2, loss)
    trained.load_state_dict(safetensors.torch.load_file(out), strict=True)
    for actual, expected in zip(trained.parameters(), module.parameters(), strict=True):
        assert_close(actual, expected)


def test_float_targets_mean_regression_and_frozen_layers_stay(tmp_path):
    module, (x, _) = perceptron(1), samples()
    path = export(module, torch.randn(8, 6), tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "data.npz", x=x.astype(np.float64), y=x.sum(1, np.float64))
    result = train(path, data, tmp_path / "out.pt2", *IN_ORDER, "--freeze", "0", "--lr", 0.1)
    assert_says(result, "the loss is mse", "'x' is float64[22, 6], and is read as float32")
    y = x.sum(1, keepdims=True)
    train_eagerly(module, torch.optim.AdamW(module[2].parameters(), 0.1), x, y, 8, 1, mse_loss)
    assert_same_state(tmp_path / "out.pt2", module)
    score = evaluate(tmp_path / "out.pt2", data, "--batch", 8)
    expected = mse_loss(module(torch.tensor(x)), torch.tensor(y)).item()
    assert (score["loss"], score["accuracy"]) == (pytest.approx(expected, rel=1e-5), None)


def test_the_seed_alone_decides_the_order_and_each_epoch_has_every_sample(model, data, tmp_path):
    def losses(seed):
        flags = ("--batch", 1, "--epochs", 2, "--lr", 0, "--seed", seed)
        train(model, data, tmp_path / "out.pt2", *flags, "--log", tmp_path / "log")
        return [line["loss"] for line in read_log(tmp_path / "log") if "lr" in line]

    x, y = map(torch.tensor, samples())
    expected = cross_entropy(perceptron()(x), y, reduction="none").tolist()
    first = losses(1)
    assert first == losses(1) != losses(2) and first[:22] != first[22:]
    assert sorted(first[:22]) == sorted(first[22:]) == pytest.approx(sorted(expected), rel=1e-5)


def test_every_way_to_store_the_same_samples_scores_the_same(model, tmp_path):
    x, y = samples()
    scores = perceptron()(torch.tensor(x))
    expected = cross_entropy(scores, torch.tensor(y)).item()
    writers = [np.savez, np.savez_compressed, lambda f, **a: f.write(safetensors.numpy.save(a))]
    dtypes = ("u1", "i1", "u2", "i4", "u4", "u8")
    cases = [(write, x, y.astype(dtype)) for write in writers for dtype in dtypes]
    cases += [(np.savez, x, y[:, None]), (np.savez, np.asfortranarray(x), y)]
    cases += [(np.savez, x.astype(">f4"), y.astype(">u2"))]
    for write, inputs, labels in cases:
        with (tmp_path / "data").open("wb") as file:
            write(file, x=inputs, y=labels)
        score = evaluate(model, tmp_path / "data", "--batch", 8)
        assert score["loss"] == pytest.approx(expected, rel=1e-5)
        assert (score["samples"], score["accuracy"]) == (22, np.mean(scores.argmax(1).numpy() == y))
    data = save_arrays(tmp_path / "more.npz", input=x, y=y, names=np.array(["a", "b"]))
    assert_says(taper("eval", model, "--data", data), "no input for 'names'")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(40000, 4), nn.Linear(4, 5)
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, tokens, mask):
        return self.head(self.lstm(self.embed(tokens) * mask[..., None])[0])


def test_inputs_by_name_and_a_label_for_each_token(tmp_path):
    module, tokens, mask = Tagger(), torch.randint(40000, (10, 7)), torch.rand(10, 7) < 0.8
    y = torch.randint(5, (10, 7)).masked_fill(~mask, -100)
    path = export(module, (tokens[:4], mask[:4]), tmp_path / "model.pt2")
    arrays = {"mask": mask.numpy(), "y": y.numpy(), "tokens": tokens.numpy().astype(np.uint16)}
    data = save_arrays(tmp_path / "data.npz", **arrays)
    scores = module(tokens, mask)
    score = evaluate(path, data, "--batch", 4, "--label-smoothing", 0.2)
    expected = cross_entropy(scores.mT, y, label_smoothing=0.2).item()
    assert score["loss"] == pytest.approx(expected, rel=1e-5)
    assert score["accuracy"] == (scores.argmax(2) == y).sum().item() / mask.sum().item()


@pytest.mark.parametrize("kind", ["lstm", "attention", "dynamic attention"])
def test_a_model_whose_first_axis_is_time_is_refused(kind, tmp_path):
    module = nn.TransformerEncoderLayer(4, 2, 8) if kind != "lstm" else nn.LSTM(4, 4)
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    path = tmp_path / "model.pt2"
    export(module, torch.randn(7, 2, 4), path, dynamic_shapes=sizes if "dynamic" in kind else None)
    x = np.zeros((14, 7, 4), np.float32)
    data = save_arrays(tmp_path / "data.npz", x=x, y=np.zeros((14, 7), np.int64))
    assert_says(train(path, data, tmp_path / "out.pt2", status=1), "batch_first=True")


def test_a_label_for_each_pixel(tmp_path):
    module, x, y = nn.Conv2d(2, 4, 1), torch.randn(5, 2, 3, 4), torch.randint(4, (5, 3, 4))
    path = export(module, x[:2], tmp_path / "model.pt2", dynamic_shapes=ANY_BATCH)
    score = evaluate(path, save_arrays(tmp_path / "d.npz", x=x, y=y[:, None]), "--batch", 2)
    assert score["loss"] == pytest.approx(cross_entropy(module(x), y).item(), rel=1e-5)
    assert score["accuracy"] == (module(x).argmax(1) == y).sum().item() / y.numel()


def test_a_last_batch_that_cannot_be_trained_is_left_out_with_the_reason(tmp_path):
    module = nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3))
    path = export(module, torch.randn(8, 6), tmp_path / "model.pt2", dynamic_shapes=ANY_BATCH)
    data = save_samples(tmp_path / "data.npz", 17)
    result = train(path, data, tmp_path / "out.pt2", *IN_ORDER, "--epochs", 2)
    assert_says(result, "leaves out its last batch, of 1 sample,", "layer '1'")
    x, y = samples(17)
    train_eagerly(module, torch.optim.AdamW(module.parameters()), x[:16], y[:16], 8, 2)
    assert_same_state(tmp_path / "out.pt2", module)


class Pinned(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.zeros(4, 3).cumsum(0)


def test_a_pinned_batch_becomes_the_default(data, tmp_path):
    module, (x, y) = Pinned(6, 3), map(torch.tensor, samples())
    path = export(module, x[:4], tmp_path / "model.pt2")
    result = train(path, data, tmp_path / "out.pt2", "--val", data, "--lr", 0, "--json")
    assert_says(result, "6 steps over 22 samples in batches of 4")
    expected = cross_entropy(nn.Linear.forward(module, x), y).item()
    assert json.loads(result.stdout)["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_folder_is_read_as_torchvision_reads_it(tmp_path):
    module = randomize_norms(convolutional()).eval()
    path = export(module, torch.randn(4, 3, 8, 8), tmp_path / "model.pt2")
    folder = save_pictures(tmp_path / "pictures")
    (folder / "red" / "deeper").mkdir()
    (folder / "red" / "0.png").rename(folder / "red" / "deeper" / "0.PNG")
    for name in ("red/notes.txt", "red/.DS_Store"):
        (folder / name).write_text("no picture")
    steps = [transforms.Resize(9), transforms.CenterCrop(8), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    pictures = datasets.ImageFolder(folder, transforms.Compose(steps))
    x, y = next(iter(torch.utils.data.DataLoader(pictures, 100)))
    flags = ("--batch", 4, "--preprocess", "imagenet")
    result = taper("eval", path, "--data", folder, *flags, "--json")
    assert_says(result, "0 = blue (6)  1 = green (6)  2 = red (6)", "notes.txt")
    assert "DS_Store" not in result.stderr
    score = json.loads(result.stdout)
    assert score["loss"] == pytest.approx(cross_entropy(module(x), y).item(), rel=1e-5)
    assert score["classes"] == pictures.classes

    (tmp_path / "labels.txt").write_text("red\nblue\ngreen\n")
    score = evaluate(path, folder, *flags, "--labels", tmp_path / "labels.txt")
    assert score["loss"] == pytest.approx(cross_entropy(module(x), (y + 1) % 3).item(), rel=1e-5)


def test_new_classes_are_learned_and_run_knows_their_names_and_scaling(tmp_path):
    path, out = export_convolutional(tmp_path, 10), tmp_path / "out.pt2"
    folder, unseen = save_pictures(tmp_path / "a"), save_pictures(tmp_path / "b", ["red"], seed=1)
    flags = ("--classes", 3, "--epochs", 40, "--lr", 0.03, "--mean", 0.5, "--std", "0.2,0.3,0.4")
    result = train(path, folder, out, *flags, "--val", unseen, "--json")
    assert_says(result, "2 = red (6)")
    assert json.loads(result.stdout)["val_accuracy"] == 1
    assert evaluate(out, unseen)["loss"] == pytest.approx(json.loads(result.stdout)["val_loss"])

    picture = unseen / "red" / "0.png"
    best = taper_json("run", out, picture)["top"][0]["classes"][0]
    steps = [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()]
    x = transforms.Compose([*steps, transforms.Normalize(0.5, (0.2, 0.3, 0.4))])(
        Image.open(picture)
    )
    scores = torch.export.load(out).module()(torch.stack([x, x]))
    assert (best["label"], best["score"]) == ("red", pytest.approx(scores[0, 2].item(), rel=1e-4))


class FromPixels(nn.Linear):
    def forward(self, pixels):
        return super().forward(pixels.float().mean((1, 2)) / 255)


def test_a_model_that_takes_pixels_with_their_channels_last(tmp_path):
    pixels = torch.zeros(18, 6, 5, 3, dtype=torch.uint8)
    path, out = export(FromPixels(3, 3), pixels, tmp_path / "model.pt2"), tmp_path / "out.pt2"
    folder = save_pictures(tmp_path / "pictures")
    assert_says(train(path, folder, out, "--epochs", 30, "--lr", 0.1), "5x6 RGB, as pixels")
    assert evaluate(out, folder)["accuracy"] == 1


def test_augmentation_follows_the_seed_and_can_be_turned_off(seer, tmp_path):
    folder = save_pictures(tmp_path / "pictures")

    def trained(*flags):
        train(seer, folder, tmp_path / "out.safetensors", "--batch", 9, "--no-shuffle", *flags)
        return (tmp_path / "out.safetensors").read_bytes()

    results = [trained(), trained("--no-flip"), trained("--no-augment"), trained("--seed", 1)]
    assert len(set(results)) == 4 and trained() == results[0]


def test_data_larger_than_the_memory_used(tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Flatten(), nn.Linear(2, 2))
    path = export(module, torch.randn(4, 1, 16384), tmp_path / "model.pt2")
    arrays = {"x": np.zeros((2048, 1, 16384), np.float32), "y": np.arange(2048) % 2}
    safetensors.numpy.save_file(arrays, tmp_path / "data.safetensors")
    for data in (save_arrays(tmp_path / "data.npz", **arrays), tmp_path / "data.safetensors"):
        result = json.loads(train(path, data, tmp_path / "out.pt2", "--json", "--resize").stdout)
        assert result["steps"] == 64 and result["peak_resident_bytes"] < arrays["x"].nbytes / 4


def test_a_profile_lists_the_launches_of_a_step(model, data, tmp_path):
    flags = ("--batch", 8, "--profile")
    launches = json.loads(train(model, data, tmp_path / "o", *flags, "--json").stdout)["launches"]
    assert sum(launch["share"] for launch in launches) == pytest.approx(1)
    assert {"0", "2"} <= {launch["layer"] for launch in launches}
    assert "GFLOP/s" in train(model, data, tmp_path / "o", *flags).stdout


def test_a_terminal_gets_a_bar_and_quiet_gets_nothing(model, data, tmp_path):
    ours, theirs = pty.openpty()
    command = [TAPER, "train", model, "--data", data, "-o", tmp_path / "out.pt2", "--batch", "8"]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    bar = shown[shown.index("\r[#") :]
    assert all(
        words in bar for words in ("step 1/3  loss", "samples/s", " left", "\033[Kepoch 1/1")
    )
    assert "\r" not in train(model, data, tmp_path / "out.pt2").stderr
    assert train(model, data, tmp_path / "out.pt2", "--quiet").stderr == ""
