"""Two ranks train on each kind of objective, and keep the best model, as one process does."""

import functools

import pytest
import torch
from torch import nn

from helpers import assert_close, taper_json
from objectives import assert_same_job, linear, save, save_data, save_job, train_job
from ranks import mpirun_json

full = pytest.mark.full(seconds=10)
SGD = ("--optimizer", "sgd", "--lr", 0.05, "--momentum", 0.9)
ROUNDING = 2e-5
two_ranks = functools.partial(mpirun_json, 2)


def assert_like_one_process(*job):
    shared, alone = train_job(two_ranks, *job), train_job(taper_json, *job)
    assert shared[0]["ranks"] == 2
    assert_same_job(shared, alone, ROUNDING)
    return shared, alone


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("module", ()),
        ("teacher and class weights", ()),
        pytest.param("class weights", ("--label-smoothing", 0.1), marks=full),
        pytest.param("class weights", ("--accumulate", 2), marks=full),
        pytest.param("teacher", ("--temperature", 3, "--teacher-weight", 0.8), marks=full),
        pytest.param("teacher and no labels", (), marks=full),
        pytest.param("teacher and class weights", ("--teacher-weight", 1), marks=full),
        pytest.param("teacher and class weights", ("--accumulate", 2), marks=full),
        pytest.param("module and teacher", ("--accumulate", 2, "--clip", 0.3), marks=full),
        pytest.param(
            "module", ("--param-group", "loss/*:lr=0.2", "--decay", "weights"), marks=full
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(map(str, value[::2])),
)
def test_an_objective(kind, more, tmp_path):
    """Shards of 4 + 3, and a last batch of 3."""
    model, data, flags = save_job(tmp_path, kind, 17)
    flags += "--batch", 7, "--epochs", 2, "--val", data
    (_, weights, _), _ = assert_like_one_process(model, data, *SGD, *flags, *more)
    assert "module" not in kind or weights["log_variance"][1] != 0


@full
@pytest.mark.parametrize("kind", ["module", "teacher and class weights"])
def test_a_last_batch_that_leaves_a_rank_idle(kind, tmp_path):
    model, data, flags = save_job(tmp_path, kind, 15)
    assert_like_one_process(model, data, *SGD, *flags, "--batch", 7, "--epochs", 2, "--val", data)


class Spread(nn.Module):
    """It is no mean over the rows, so shards have another loss than their batch."""

    def __init__(self):
        super().__init__()
        self.wanted = nn.Parameter(torch.tensor(1.0))

    def forward(self, scores):
        return (scores.std(0) - self.wanted).square().sum()


@full
def test_each_rank_takes_a_modules_loss_of_its_own_rows(tmp_path):
    model, loss, x = linear(), Spread(), torch.randn(14, 6)
    path, data = save(model, [x], tmp_path / "m.pt2"), save_data(tmp_path / "d.npz", {"x": x})
    flags = "--loss", save(loss, [model(x)], tmp_path / "loss.pt2"), "--batch", 7, "--no-shuffle"
    flags += "--save-loss", tmp_path / "loss.safetensors"
    _, weights, log = train_job(two_ranks, path, data, *SGD, *flags)
    optimizer = torch.optim.SGD([*model.parameters(), loss.wanted], 0.05, 0.9)
    for batch, line in zip(x.split(7), log[:2], strict=True):
        optimizer.zero_grad()
        mean = sum(len(shard) * loss(model(shard)) for shard in batch.split(4)) / 7
        assert line["loss"] == pytest.approx(mean.item(), rel=ROUNDING)
        mean.backward()
        optimizer.step()
    for name, expected in (model.state_dict() | loss.state_dict()).items():
        assert_close(weights[name], expected, ROUNDING, name)


@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        ("module", "loss"),
        pytest.param("module", "mae", marks=full),
        pytest.param("class weights", "accuracy", marks=full),
        pytest.param("teacher and no labels", "teacher_agreement", marks=full),
    ],
)
def test_the_ranks_stop_together_and_keep_the_best(kind, metric, tmp_path):
    """There is little to learn, so validation on other samples soon gets no better."""
    (tmp_path / "other").mkdir()
    _, held_out, _ = save_job(tmp_path / "other", kind, 17)
    model, data, flags = save_job(tmp_path, kind, 17)
    flags += "--batch", 7, "--epochs", 40, "--val", held_out, "--metric", metric
    flags += "--keep-best", "--patience", 3, "--val-every", 2
    (shared, _, _), (alone, _, _) = assert_like_one_process(model, data, *SGD, *flags)
    assert shared["stopped_early"] and shared["best_step"] == alone["best_step"] < shared["steps"]
    assert shared["val_loss"] == pytest.approx(alone["val_loss"], rel=ROUNDING)
