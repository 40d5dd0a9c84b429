"""Several ranks under mpirun give what one process does on the same batches."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from safetensors.torch import load_file
from torch import nn

from helpers import assert_close, export, randomize_norms
from ranks import mpirun, mpirun_json
from training import (
    ANY_BATCH,
    Recurrent,
    assert_says,
    export_convolutional,
    export_perceptron,
    read_log,
    save_arrays,
    save_pictures,
    save_samples,
)

full = pytest.mark.full(seconds=10)
SGD = ("--optimizer", "sgd", "--lr", 0.05, "--momentum", 0.9)
ROUNDING = 2e-5


def save_images(path, count, size=8, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, 3, size, size), np.float32)
    return save_arrays(
        path,
        x=x * random.uniform(0.5, 2, (count, 1, 1, 1)).astype(np.float32) + 1,
        y=random.integers(0, 3, count),
    )


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    """With a batch norm and dropout."""
    return export_convolutional(tmp_path_factory.mktemp("seer"))


def trained(count, model, data, *flags):
    """The report, the weights and the log."""
    out, log = (data.parent / f"{count}.{suffix}" for suffix in ("safetensors", "jsonl"))
    report = mpirun_json(count, "train", model, "--data", data, "-o", out, "--log", log, *flags)
    assert report["ranks"] == count
    return report, load_file(out), read_log(log)


def assert_same_tensors(actual, expected, tolerance=ROUNDING):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_close(actual[name].numpy(), tensor.numpy(), tolerance, name)


def assert_like_one_process(counts, model, data, *flags, tolerance=ROUNDING):
    _, weights, log = trained(1, model, data, *flags)
    for count in counts:
        report, shared_weights, shared_log = trained(count, model, data, *flags)
        assert shared_log == [pytest.approx(line, rel=tolerance) for line in log]
        assert_same_tensors(shared_weights, weights, tolerance)
    return report


def test_two_and_three_ranks_match_one_process(seer, tmp_path):
    """Shards of 4 + 3 and of 3 + 2 + 2, and a last batch of 3 that leaves ranks with nothing."""
    data, held_out = (
        save_images(tmp_path / "x.npz", 17),
        save_images(tmp_path / "v.npz", 11, seed=1),
    )
    flags = ("--batch", 7, "--epochs", 2, "--sync-bn", "--clip", 0.3, "--val", held_out)
    assert_like_one_process((2, 3), seer, data, *SGD, *flags)


@full
def test_pictures_are_augmented_alike(seer, tmp_path):
    data = save_pictures(tmp_path / "pictures", count=5)
    assert_like_one_process((3,), seer, data, *SGD, "--batch", 7, "--epochs", 2, "--sync-bn")


def test_each_label_weighs_the_same_in_a_model_of_several_buckets(tmp_path):
    """The first shard's labels are all ignored, and a step has two batches."""
    model = nn.Sequential(nn.Linear(6, 1100), nn.Tanh(), nn.Linear(1100, 1000), nn.Linear(1000, 3))
    path = export(model, torch.randn(4, 6), tmp_path / "wide.pt2")
    x, y = torch.randn(12, 6), torch.tensor([-100, -100, 1, 2, 0, -100, 1, 1, 0, 2, 2, -100])
    data = save_arrays(tmp_path / "x.npz", x=x.numpy(), y=y.numpy())
    flags = ("--batch", 4, "--accumulate", 2, "--no-shuffle", "--profile")
    report, weights, _ = trained(2, path, data, *SGD, *flags)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for rows in (slice(0, 8), slice(8, 12)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    assert_same_tensors(weights, model.state_dict())
    assert report["exchanged_bytes"] == 4 * (sum(p.numel() for p in model.parameters()) + 1)

    # The first bucket is on its way while the first layer's gradient is found.
    summaries = [launch["summary"] for launch in report["launches"]]
    starts = [i for i, text in enumerate(summaries) if text.startswith("exchange")]
    first_wait = next(i for i, text in enumerate(summaries) if text.startswith("await"))
    assert len(starts) == 3
    assert starts[-1] < first_wait
    assert any("contract" in text for text in summaries[starts[1] : starts[2]])


class Counting(nn.Module):
    """Writes buffers of its own."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.register_buffer("usual", torch.zeros(6))
        self.register_buffer("most", torch.zeros((), dtype=torch.int64))
        self.register_buffer("queue", torch.zeros(2, 6))
        self.register_buffer("seen", torch.zeros(6, dtype=torch.bool))

    def forward(self, x):
        self.usual.copy_(0.5 * self.usual + 0.5 * x.mean(0))
        self.most.copy_(torch.maximum(self.most, (100 * x).max().long()) - (2**60 + 1))
        self.queue.copy_(x[:2])
        self.seen.copy_(x[0] > 0)
        return self.head(self.norm(x))


def test_written_buffers_and_unshared_statistics_are_the_first_ranks(tmp_path):
    """As DistributedDataParallel broadcasts them."""
    model = Counting()
    path = export(model, torch.randn(4, 6), tmp_path / "model.pt2", dynamic_shapes=ANY_BATCH)
    x, y = torch.randn(7, 6), torch.randint(3, (7,))
    data, out = (
        save_arrays(tmp_path / "x.npz", x=x.numpy(), y=y.numpy()),
        tmp_path / "o.safetensors",
    )
    result = mpirun(2, "train", path, "--data", data, "-o", out, "--no-shuffle", *SGD)
    assert_says(result, "--sync-bn uses the whole batch's")

    first, second = x.split([4, 3])
    logits = model(first)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    nn.functional.cross_entropy(torch.cat([logits, model(second)]), y).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    written = load_file(out)
    assert_same_tensors(written, model.state_dict() | buffers)
    assert written["most"] == buffers["most"]


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.drop(x.transpose(0, 1)).mean(0))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.layer(x).mean(1))


def stacked_lstm():
    return Recurrent(nn.LSTM(6, 5, 2, dropout=0.3, batch_first=True), 5)


@pytest.mark.parametrize(
    "make",
    [TimeFirst, pytest.param(Attending, marks=full), pytest.param(stacked_lstm, marks=full)],
)
def test_dropout_follows_the_samples_along_any_axis(make, tmp_path):
    model = export(make().train(), torch.randn(3, 4, 6), tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "x.npz", x=torch.randn(10, 4, 6).numpy(), y=np.arange(10) % 3)
    assert_like_one_process((3,), model, data, *SGD, "--batch", 5, "--resize")


def test_an_overflow_on_one_rank_skips_the_batch_on_all(tmp_path):
    model = export_perceptron(tmp_path)
    x, y = torch.randn(16, 6).numpy(), torch.randn(16, 3).numpy() / 100
    y[7] = 1000  # in rank 1's shard
    data = save_arrays(tmp_path / "x.npz", x=x / 10, y=y)
    flags = ("--batch", 4, "--no-shuffle", "--autocast", "fp16")
    report = assert_like_one_process((2,), model, data, *SGD, *flags, tolerance=1e-3)
    assert (report["skipped_batches"], report["loss_scale"]) == (1, 2**15)


def test_a_checkpoint_resumes_at_another_count(tmp_path):
    model, data = export_perceptron(tmp_path), save_samples(tmp_path / "x.npz", 24)
    _, expected, _ = trained(1, model, data, "--batch", 6, "--steps", 9)
    flags = ("--batch", 6, "--checkpoint", tmp_path / "state")
    trained(2, model, data, *flags, "--steps", 3)
    trained(3, model, data, *flags, "--steps", 6, "--resume")
    _, weights, _ = trained(1, model, data, *flags, "--steps", 9, "--resume")
    assert_same_tensors(weights, expected)


def test_eval_is_sharded(seer, tmp_path):
    data = save_images(tmp_path / "x.npz", 11, seed=1)
    one, three = (mpirun_json(n, "eval", seer, "--data", data, "--batch", 7) for n in (1, 3))
    assert (three["samples"], three["accuracy"]) == (11, one["accuracy"])
    assert three["loss"] == pytest.approx(one["loss"], rel=1e-6)


def quantized(count, model, data, *flags):
    out = data.parent / f"int8-{count}.pt2"
    return mpirun_json(count, "quantize", model, "--data", data, "-o", out, *flags), out


@pytest.mark.parametrize("observer", ["histogram", pytest.param("moving-average", marks=full)])
def test_calibration_writes_the_same_file(observer, tmp_path):
    """Five batches, the last of them short, for three ranks."""
    model, data = export_perceptron(tmp_path), save_samples(tmp_path / "x.npz", 27)
    flags = ("--batch", 6, "--observer", observer)
    (one, expected), (three, actual) = (quantized(n, model, data, *flags) for n in (1, 3))
    assert actual.read_bytes() == expected.read_bytes()
    for side in ("float", "quantized"):
        for key in ("loss", "accuracy"):
            assert three[side][key] == pytest.approx(one[side][key], rel=1e-6)


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (2, ()),
        pytest.param(3, ("--method", "plain"), marks=full),
        pytest.param(3, (), marks=full),
        pytest.param(3, ("--scale-formula", "torchao"), marks=full),
        pytest.param(2, ("--observer", "min-max", "--weight-bits", 4), marks=full),
    ],
)
def test_qat_matches_one_process(count, flags, tmp_path):
    """That every rank ends with the same integers, the command itself checks before it writes."""
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(16, 3))
    randomize_norms(module)
    model = export(module.train(), torch.randn(4, 3, 4, 4), tmp_path / "model.pt2")
    data = save_images(tmp_path / "x.npz", 12, size=4)
    states, codes = [], []
    for ranks in (1, count):
        state = tmp_path / f"state{ranks}"
        steps = ("--steps", 6, "--batch", 6, "--sync-bn", "--checkpoint", state)
        _, out = quantized(ranks, model, data, *SGD, *steps, *flags, "--no-check", "--resize")
        states.append(load_file(state))
        weights = torch.export.load(out).state_dict
        codes.append({name: w for name, w in weights.items() if w.dtype == torch.int8})
    assert any(name.startswith("observer_") for name in states[0])
    # A range's gradient is a sum of rounding errors, which nearly cancel.
    sums = [{name: s.pop(name) for name in list(s) if "/stretch/" in name} for s in states]
    assert_same_tensors(sums[1], sums[0], 1e-3)
    assert_same_tensors(states[1], states[0])
    assert len(codes[0]) == 2
    assert_same_tensors(codes[1], codes[0], 0)
