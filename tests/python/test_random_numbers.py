"""Random numbers: their distributions, independence and repeatability, through every door."""

import math

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from safetensors.torch import load_file
from torch import nn

import taper as package
from gpus import environment_for
from helpers import assert_all_close, export, rewritten, run_model, save_inputs, taper
from ranks import mpirun
from training import ANY_BATCH, assert_says, save_samples, train

COUNT = 20_000
WEIGHTS = torch.tensor([0, 1, 5, 0, 2, 0.5, 0])
# Each takes zeros, and gives as many independent draws.
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float64),
    "rand_half": lambda x: torch.rand_like(x.half()),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_wide": lambda x: torch.randint(2**63 - 1, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 100_000, dtype=torch.int32),
    "random_": lambda x: x.byte().random_(),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(3, 0.5),
    "normal": lambda x: torch.normal(x + 1, x + 2),
    "log_normal_": lambda x: x.clone().log_normal_(),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "bernoulli": lambda x: torch.bernoulli(x + 0.2),
    "bernoulli_": lambda x: x.bool().bernoulli_(0.7),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, len(x), replacement=True),
    "multinomial_one": lambda x: torch.multinomial(x[:, None] + WEIGHTS, 1)[:, 0],
    "multinomial_second": lambda x: torch.multinomial(x[:, None] + WEIGHTS, 3)[:, 1],
}


def draw_all(x):
    return [draw(x) for draw in DRAWS.values()]


def distance(a, b):
    """Kolmogorov and Smirnov's, between two samples."""
    a, b = np.sort(a.astype(np.float64)), np.sort(b.astype(np.float64))
    points = np.concatenate([a, b])
    return np.abs(
        a.searchsorted(points, "right") / len(a) - b.searchsorted(points, "right") / len(b)
    ).max()


def assert_like_eager(outputs):
    for name, actual, expected in zip(DRAWS, outputs, draw_all(torch.zeros(COUNT)), strict=True):
        actual, expected = np.asarray(actual), expected.numpy()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert distance(actual, expected) < 2.5 * math.sqrt(2 / COUNT), name  # p = 1e-5
        if len(np.unique(expected)) < 10:
            assert set(actual) == set(expected), name


@pytest.fixture(scope="module")
def drawer(tmp_path_factory):
    path = tmp_path_factory.mktemp("drawer") / "m.pt2"
    return export(draw_all, torch.zeros(COUNT), path)


def test_distributions_are_eagers_and_independent(drawer):
    model, x = package.load(drawer), torch.zeros(COUNT)
    first, second = model(x), model(x)
    assert_like_eager(first)
    # Between call sites, between runs, and between neighbours.
    rows = [y.double() for y in (*first, *second, *(y.roll(1) for y in first))]
    ranks = torch.stack([torch.searchsorted(y.sort().values, y).double() for y in rows])
    assert (torch.corrcoef(ranks) - torch.eye(len(rows))).abs().max() < 5 / math.sqrt(COUNT)
    assert first[list(DRAWS).index("rand_half")].max() < 1


@pytest.mark.full(seconds=10)
def test_a_decomposed_file_draws_the_same_distributions(tmp_path):
    x = torch.zeros(COUNT)
    assert_like_eager(run_model(export(draw_all, x, tmp_path / "m.pt2", decomposed=True), x))


def test_a_written_file_draws_in_pytorch(drawer):
    assert_like_eager(torch.export.load(rewritten(drawer)).module()(torch.zeros(COUNT)))


def shuffle(x):
    return torch.randperm(x.shape[0]), torch.randn_like(x), torch.randint(x.shape[0], (9,))


@pytest.fixture(scope="module")
def shuffler(tmp_path_factory):
    path = tmp_path_factory.mktemp("shuffler") / "m.pt2"
    return export(shuffle, torch.zeros(5), path, dynamic_shapes=ANY_BATCH)


def test_every_permutation_is_as_likely(shuffler):
    model = package.load(shuffler)
    assert model(torch.zeros(1000))[0].sort().values.tolist() == list(range(1000))
    runs = [model(torch.zeros(4)) for _ in range(2400)]
    _, counts = torch.stack([run[0] for run in runs]).unique(dim=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 100) ** 2 / 100).sum() < 64  # chi-squared, at p = 1e-5
    assert torch.cat([run[2] for run in runs]).unique().tolist() == [0, 1, 2, 3]


def test_the_seed_decides(shuffler, tmp_path):
    x = torch.zeros(300)
    model = package.load(shuffler, seed=7)
    first, second = model(x), model(x)
    assert not torch.equal(first[1], second[1])
    model.reset()
    assert_all_close(model(x), first, 0)
    assert_all_close(run_model(shuffler, x, "--seed", 7), first, 0)
    assert not np.array_equal(run_model(shuffler, x, "--seed", 8)[1], first[1])
    taper("verify", shuffler)

    taper("compile", shuffler, "-o", tmp_path / "library", "--seed", 7)
    library = package.load(tmp_path / "library")
    assert_all_close([*library(x), *library(x)], [*first, *second], 0)
    library.reset()
    assert_all_close(library(x), first, 0)
    with pytest.raises(package.Error, match="compiled already, with --seed 7"):
        package.load(tmp_path / "library", seed=8)


@pytest.mark.full(seconds=10)
def test_a_gpu_draws_what_a_cpu_does(shuffler, tmp_path):
    x, out = torch.zeros(300), tmp_path / "out.npz"
    inputs = save_inputs(x, tmp_path)
    taper("run", shuffler, *inputs, "-o", out, "--device", "opencl", env=environment_for("opencl"))
    assert_all_close(list(np.load(out).values()), run_model(shuffler, x))


@pytest.mark.full(seconds=3)
def test_values_that_eager_rejects_stop_the_run(tmp_path):
    def sample(chances, weights, spreads):
        return chances.bernoulli(), weights.multinomial(1), torch.normal(0.0, spreads)

    good = [torch.ones(2) for _ in range(3)]
    path = export(sample, good, tmp_path / "m.pt2")
    for place, value, words in [
        (0, 1.5, "not between 0 and 1"),
        (1, 0.0, "add up to 0"),
        (1, math.nan, "negative, infinite or NaN"),
        (2, -1.0, "deviation is negative"),
    ]:
        inputs = [*good[:place], torch.full((2,), value), *good[place + 1 :]]
        assert_says(taper("run", path, *save_inputs(inputs, tmp_path), status=1), words)


@pytest.mark.full(seconds=3)
def test_a_draw_that_counts_as_dropout_is_still_one_draw(tmp_path):
    def twice(x):
        draw = torch.empty_like(x).bernoulli_(0.5)
        return x * (draw / 0.5), x * (draw / 0.5)

    def beside_its_quotient(x):
        draw = torch.empty_like(x).bernoulli_(0.5)
        return x * (draw / 0.5), draw

    x = torch.ones(100)
    first, second = run_model(export(twice, x, tmp_path / "a.pt2"), x, "--mode", "exported")
    assert set(first) == {0, 2}
    np.testing.assert_array_equal(first, second)
    path = export(beside_its_quotient, x, tmp_path / "b.pt2")
    assert_says(taper("bench", path, status=1), "aten.bernoulli", "nothing else may read it")


@pytest.mark.full(seconds=4)
def test_each_row_of_a_resized_single_sample_draws_its_own(tmp_path):
    table, mixing = torch.arange(1000.0), torch.randn(3, 3)

    def generate(x):
        step = torch.randint(1000, (len(x), 1))
        return x + step, x + table[step], x + torch.randn(x.shape) @ mixing

    def deep(x):
        noise = torch.randn(x.shape)
        for _ in range(220):
            noise = noise.sin()
        return x + noise

    one, many = torch.zeros(1, 3), torch.zeros(20, 3)
    steps, looked_up, mixed = run_model(export(generate, one, tmp_path / "a.pt2"), many, "--resize")
    np.testing.assert_array_equal(looked_up, steps)
    assert len(set(mixed[:, 0])) == len(many)
    path = export(deep, one, tmp_path / "b.pt2")
    assert_says(
        taper("run", path, *save_inputs(many, tmp_path), "--resize", status=1), "fixed size"
    )


class Variational(nn.Module):
    """It keeps the noise of its last two batches."""

    def __init__(self, remembers=False):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 16), nn.Linear(8, 3)
        self.seen = nn.Buffer(torch.zeros(2, 8)) if remembers else None

    def forward(self, x):
        mean, spread = self.encode(x).chunk(2, 1)
        noise = torch.randn(mean.shape) + torch.rand_like(mean)
        if self.seen is not None:
            self.seen.copy_(torch.stack([self.seen[1], noise[0]]))
        return self.decode(mean + noise * spread.exp())


def test_each_step_draws_anew_and_a_checkpoint_goes_on(tmp_path):
    model = export(Variational(remembers=True), torch.randn(4, 6), tmp_path / "m.pt2")
    data = save_samples(tmp_path / "x.npz", 24)

    def trained(name, *flags):
        train(model, data, tmp_path / f"{name}.safetensors", "--batch", 4, *flags)
        return load_file(tmp_path / f"{name}.safetensors")

    whole = trained("whole", "--steps", 5)
    assert (whole["seen"][0] != whole["seen"][1]).all()
    assert (trained("other", "--steps", 5, "--seed", 1)["seen"] != whole["seen"]).all()
    flags = ("--checkpoint", tmp_path / "state")
    trained("part", "--steps", 2, *flags)
    resumed = trained("part", "--steps", 5, "--resume", *flags)
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


@pytest.mark.full(seconds=10)
def test_each_rank_draws_its_own_rows_of_the_whole_batch(tmp_path):
    model = export(Variational(), torch.randn(3, 6), tmp_path / "m.pt2")
    flags = ("--data", save_samples(tmp_path / "x.npz", 10), "--batch", 5, "--resize")
    flags += ("--optimizer", "sgd", "--lr", 0.1, "--threads", 1)
    for count in (1, 2):
        mpirun(count, "train", model, *flags, "-o", tmp_path / f"{count}.safetensors")
    alone, shared = (list(load_file(tmp_path / f"{n}.safetensors").values()) for n in (1, 2))
    assert_all_close(shared, alone, 2e-5)


@pytest.mark.full(seconds=10)
def test_a_quantized_model_is_checked_on_the_same_draws(tmp_path):
    x = torch.randn(64, 6)
    path = export(Variational().eval(), x[:8], tmp_path / "m.pt2", dynamic_shapes=ANY_BATCH)
    np.savez(tmp_path / "x.npz", x=x.numpy())
    taper("quantize", path, "--data", tmp_path / "x.npz", "-o", tmp_path / "q.pt2")
    assert "dequantize" in taper("inspect", tmp_path / "q.pt2", "--stage", "graph").stdout
    assert_all_close(run_model(tmp_path / "q.pt2", x), run_model(path, x), 0.05)
    loaded = torch.export.load(tmp_path / "q.pt2").module()
    assert not torch.equal(loaded(x), loaded(x))
