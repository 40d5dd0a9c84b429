"""Keeping the best model, stopping early, and parameter groups."""

import copy

import pytest
import torch
from torch import nn

from helpers import taper, taper_json
from objectives import (
    BATCH,
    SAMPLES,
    assert_state,
    batches_of,
    linear,
    save,
    save_data,
    step_losses,
    train_eagerly,
)
from training import assert_says, evaluate, read_log, train


@pytest.fixture
def overfits(tmp_path):
    """A command whose validation gets better and then worse; and its files."""

    def noisy(count, noise):
        x = torch.randn(count, 6)
        return {"x": x, "y": (x[:, :3] + noise * torch.randn(count, 3)).argmax(1)}

    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
    path = save(model, [torch.randn(4, 6)], tmp_path / "model.pt2")
    data, val = (
        save_data(tmp_path / f"{name}.npz", noisy(*size))
        for name, size in (("data", (32, 1)), ("val", (200, 0)))
    )
    out, log = tmp_path / "out.pt2", tmp_path / "log.jsonl"
    flags = "--data", data, "--val", val, "-o", out, "--log", log, "--batch", 8, "--lr", 0.02
    return (path, *flags), val, out, log


def validations(log):
    return [line for line in read_log(log) if "val_loss" in line]


@pytest.mark.parametrize(("metric", "choose"), [("loss", min), ("accuracy", max)])
def test_the_best_model_is_written(overfits, metric, choose):
    arguments, val, out, log = overfits
    report = taper_json("train", *arguments, "--epochs", 20, "--keep-best", "--metric", metric)
    best = choose(validations(log), key=lambda line: line[f"val_{metric}"])
    assert report["best_step"] == best["step"] < report["steps"] == 80
    assert report["val_loss"] == best["val_loss"] and not report["stopped_early"]
    assert evaluate(out, val)["loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    kept = out.read_bytes()
    taper("train", *arguments, "--steps", best["step"])
    assert out.read_bytes() == kept


def test_patience_ends_the_run(overfits):
    arguments, val, out, log = overfits
    report = taper_json("train", *arguments, "--epochs", 50, "--patience", 4, "--val-every", 3)
    lines = validations(log)
    assert [line["step"] for line in lines[:5]] == [3, 4, 6, 8, 9]
    assert min(lines, key=lambda line: line["val_loss"]) is lines[-5]
    assert report["stopped_early"] and report["steps"] == lines[-1]["step"] < 200
    assert evaluate(out, val)["loss"] == pytest.approx(lines[-1]["val_loss"], rel=1e-5)


def test_a_checkpoint_has_both_the_best_weights_and_the_latest(overfits, tmp_path):
    arguments, _, out, log = overfits
    command = "train", *arguments, "--keep-best"
    report = taper_json(*command, "--epochs", 20)
    unbroken, named = (out.read_bytes(), read_log(log)), ("--checkpoint", tmp_path / "checkpoint")
    assert taper_json(*command, *named, "--epochs", 15)["best_step"] == report["best_step"] < 60
    again = taper_json(*command, *named, "--epochs", 20, "--resume")
    assert (out.read_bytes(), read_log(log)) == unbroken
    assert again["val_accuracy"] == report["val_accuracy"]
    other = taper(*command, *named, "--epochs", 21, "--resume", "--metric", "accuracy", status=1)
    assert_says(other, "best_by 'loss on")


def test_the_best_quantized_model_is_written(overfits):
    arguments, _, _, log = overfits
    report = taper_json(
        "quantize", *arguments, "--epochs", 20, "--keep-best", "--schedule", "constant"
    )
    best = min(validations(log), key=lambda line: line["val_loss"])
    assert report["best_step"] == best["step"] < 80
    assert report["quantized"]["loss"] == pytest.approx(best["val_loss"], rel=0.02)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = linear(6, 8), nn.LayerNorm((2, 4)), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.norm(self.body(x).view(-1, 2, 4)).flatten(1))


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_groups_have_their_own_rate_and_decay(tmp_path, kind):
    model, arrays = Normed(), {"x": torch.randn(SAMPLES, 6), "y": torch.randint(3, (SAMPLES,))}
    nn.init.normal_(model.norm.bias)
    path, data = (
        save(model, [arrays["x"]], tmp_path / "m.pt2"),
        save_data(tmp_path / "d.npz", arrays),
    )
    out, log = tmp_path / "out.safetensors", tmp_path / "log.jsonl"
    flags = ["--optimizer", kind, "--lr", 0.02, "--weight-decay", 0.5, "--decay", "weights"]
    for group in ("head:lr=0.1", "body.0.*:weight_decay=2:lr=0.005", "body:weight_decay=0.1"):
        flags += "--param-group", group
    train(
        path,
        data,
        out,
        "--batch",
        BATCH,
        "--no-shuffle",
        "--schedule",
        "cosine",
        "--log",
        log,
        *flags,
    )

    def group_of(name, parameter):
        rate, decay = {"head": (0.1, 0.5), "body.0": (0.005, 2), "body.2": (0.02, 0.1)}.get(
            name.rpartition(".")[0], (0.02, 0)
        )
        return {"params": [parameter], "lr": rate, "weight_decay": 0 if "bias" in name else decay}

    before = copy.deepcopy(model.state_dict())
    groups = [group_of(*named) for named in model.named_parameters()]
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind](groups)
    schedule, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5), []
    for batch in batches_of(arrays):
        loss = nn.functional.cross_entropy
        expected += train_eagerly(
            lambda b, loss=loss: loss(model(b["x"]), b["y"]), [batch], optimizer
        )
        schedule.step()
    assert step_losses(log) == pytest.approx(expected, rel=1e-4)
    assert_state(out, model, before)


def test_wrong_groups_and_wrong_validation_are_refused(overfits):
    (path, _, data, *_), _, out, _ = overfits
    for flags, status, words in [
        (("--param-group", "fc:lr=1"), 1, "matches the pattern 'fc' of a group"),
        (("--param-group", "0"), 2, ":lr=X or :weight_decay=Y"),
        (("--param-group", "0:momentum=1"), 2, ":lr=X or :weight_decay=Y"),
        (("--param-group", "0:lr=1", "--lr", 0), 2, "with --freeze"),
        (("--keep-best",), 2, "--keep-best goes with --val"),
        (("--patience", 2), 2, "--patience goes with --val"),
    ]:
        assert_says(train(path, data, out, *flags, status=status), words)
    assert not out.exists()
    assert (
        taper_json("train", path, "--data", data, "-o", out, "--batch", 5, "--drop-last")["steps"]
        == 6
    )
