"""What draws, what keeps statistics and what is left alone while a model trains."""

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional
from torchvision.ops import StochasticDepth

from helpers import assert_close, both_forms, export, randomize_norms
from test_gradients import train
from training import assert_says, save_arrays, save_samples
from training import train as train_command

SAMPLES = 48
ONE_STEP = ("--steps", 1, "--optimizer", "sgd", "--lr", 1)


class Attend(nn.Module):
    """Each element attends to itself alone."""

    def forward(self, x):
        x = x.flatten(1)[:, :, None, None]
        y = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return y.view(-1, 4, 2, 2)


# Each layer, and the axes of [samples, channels, rows, columns] along which it draws anew.
DRAWS = [
    (StochasticDepth(0.5, "row"), 1),
    (StochasticDepth(0.5, "row"), 1),
    (DropPath(0.5), 1),
    (nn.Dropout2d(0.5), 2),
    (nn.Dropout(0.5), 4),
    (nn.Dropout(0.5, inplace=True), 4),
    (Attend(), 4),
]


class Draws(nn.Module):
    """Each sample picks a row of weights, which moves where the layers kept it."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(SAMPLES, 16) for _ in DRAWS)
        self.layers = nn.ModuleList(layer for layer, _ in DRAWS)

    def forward(self, x):
        pairs = zip(self.layers, self.weights, strict=True)
        return torch.cat([layer((x @ weight).view(-1, 4, 2, 2)) for layer, weight in pairs], 1)


def assert_draws(state, draws):
    masks = [state[f"weights.{i}"].view(SAMPLES, 4, 2, 2) != 0 for i in range(len(draws))]
    for mask, (layer, axes) in zip(masks, draws, strict=True):
        varies = [not torch.equal(mask, mask.roll(1, axis)) for axis in range(4)]
        assert varies == [axis < axes for axis in range(4)], layer
        assert 0.25 < mask.float().mean() < 0.75, layer
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)


@both_forms
@pytest.mark.parametrize("exported", [1, 2])
def test_each_sample_draws_at_another_batch(exported, decomposed, tmp_path):
    x, y = torch.eye(SAMPLES), torch.ones(SAMPLES, 4 * len(DRAWS), 2, 2)
    path = export(Draws(), x[:exported].clone(), tmp_path / "model.pt2", decomposed)
    state = train(tmp_path, path, x, y, *ONE_STEP, "--batch", SAMPLES, "--resize")
    assert_draws(state, DRAWS)


def test_a_written_model_draws_for_each_sample_again(tmp_path):
    x, y = torch.eye(SAMPLES), torch.ones(SAMPLES, 4 * len(DRAWS), 2, 2)
    path, written = export(Draws(), x[:1].clone(), tmp_path / "model.pt2"), tmp_path / "written.pt2"
    train_command(path, save_arrays(tmp_path / "first.npz", x=x, y=y), written, "--lr", 0)
    state = train(tmp_path, written, x, y, *ONE_STEP, "--batch", SAMPLES, "--resize")
    assert_draws(state, DRAWS)


def add_to_half(x):
    x[:500] += 1
    return x


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_dropout_that_is_then_written_to_drops_once(training, tmp_path):
    class Overwriting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.ones(1000) for _ in range(3))
            self.drops = nn.ModuleList(nn.Dropout(0.5, inplace=i == 1) for i in range(3))

        def forward(self, x):
            parts = zip(
                (torch.relu_, torch.relu_, add_to_half), self.drops, self.weights, strict=True
            )
            return x + torch.cat([write(drop(weight * 1)) for write, drop, weight in parts])

    x, y = torch.zeros(1, 1), torch.full((1, 3000), 1502.0)
    path = export(Overwriting().train(training), x, tmp_path / "model.pt2")
    for name, weight in train(tmp_path, path, x, y, *ONE_STEP, "--batch", 1).items():
        moved = weight[weight != 1]
        assert 430 < len(moved) < 570, name
        assert_close(moved, torch.full_like(moved, 3), 1e-3, name)


def assert_one_step(folder, path, model, x):
    y = torch.randn(x.shape)
    state = train(folder, path, x, y, *ONE_STEP, "--batch", len(x), "--resize")
    functional.mse_loss(model(x), y).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    for name, value in model.state_dict().items():
        assert_close(state[name], value, 1e-5, name)


@both_forms
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_batch_norm_exported_for_one_sample(training, decomposed, tmp_path):
    model = randomize_norms(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))).train(training)
    path = export(model, torch.randn(1, 3, 4), tmp_path / "model.pt2", decomposed)
    assert_one_step(tmp_path, path, model.train(), torch.randn(5, 3, 4))


def test_a_batch_norm_without_running_statistics(tmp_path):
    model = randomize_norms(nn.BatchNorm1d(3, track_running_stats=False))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    path = export(model, torch.randn(2, 3, 4), tmp_path / "model.pt2", dynamic_shapes=shapes)
    assert_one_step(tmp_path, path, model, torch.randn(5, 3, 4))


def test_what_will_not_change_is_named(tmp_path):
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.spare = nn.Linear(6, 3), nn.Linear(6, 3)

        def forward(self, x):
            return self.head(x), self.spare(x)

    path = export(Idle().eval(), torch.randn(4, 6), tmp_path / "model.pt2")
    result = train_command(path, save_samples(tmp_path / "data.npz", 8), tmp_path / "out.pt2")
    assert_says(result, "no gradient reaches 2 parameters", "'spare.weight'")


class Mixed(nn.Module):
    """A frozen stem, and a head that trains."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, x):
        y = self.stem(x).view(-1, 1, 4, 2)
        y = functional.scaled_dot_product_attention(y, y, y, dropout_p=0.3 * self.training)
        return self.head(y.flatten(1))


@both_forms
def test_a_written_file_trains_as_its_source_does(decomposed, tmp_path):
    model, x = randomize_norms(Mixed()), torch.randn(8, 6)
    model.stem.eval()
    model.head[0].momentum = 0  # so that writing the file changes no value
    data = save_samples(tmp_path / "data.npz", 8)
    paths = [export(model, x, tmp_path / "source.pt2", decomposed)]
    for name in ("once.pt2", "twice.pt2"):
        train_command(paths[-1], data, tmp_path / name, "--lr", 0, "--batch", 8)
        paths.append(tmp_path / name)
    written = torch.export.load(paths[-1])
    assert_close(written.module()(x), model.eval()(x))
    torch.export.save(written, paths[-1])
    states = []
    for path in paths:
        result = train_command(path, data, tmp_path / "out.pt2", *ONE_STEP, "--batch", 8)
        assert "eval mode" not in result.stderr
        states.append(torch.export.load(tmp_path / "out.pt2").state_dict)
    assert torch.equal(states[0]["stem.1.running_mean"], model.stem[1].running_mean)
    for state in states[1:]:
        for name, value in states[0].items():
            if value.is_floating_point():
                assert_close(state[name], value, what=name)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 3, batch_first=True)

    def forward(self, x):
        return self.gru(x[:, None])[0][:, 0]


@pytest.mark.parametrize("make", [lambda: nn.Dropout(0.0), Recurrent], ids=["dropout", "rnn"])
def test_a_layer_that_drops_nothing_still_shows_that_the_others_are_frozen(make, tmp_path):
    frozen = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5)).eval()
    model, x = randomize_norms(nn.Sequential(nn.Linear(6, 3), frozen, make())), torch.randn(8, 6)
    y = torch.randint(0, 3, (8,))
    path, data = export(model, x, tmp_path / "0.pt2"), save_arrays(tmp_path / "d.npz", x=x, y=y)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for name in ("1.pt2", "2.pt2"):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        assert "eval mode" not in train_command(path, data, tmp_path / name, *ONE_STEP).stderr
        path = tmp_path / name
        for key, value in torch.export.load(path).state_dict.items():
            assert_close(value, model.state_dict()[key], what=key)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(3, 3), StochasticDepth(0.5, "row"))

    def forward(self, x):
        return x + self.branch(x)


class SelfAttention(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.layer, self.need_weights = nn.MultiheadAttention(3, 1, 0.5), need_weights

    def forward(self, x):
        return self.layer(x[None], x[None], x[None], need_weights=self.need_weights)[0][0]


@pytest.mark.parametrize(
    ("make", "decomposed", "is_noted"),
    [
        (lambda: nn.Sequential(nn.LayerNorm(3), nn.ReLU()), False, False),
        (nn.Dropout, False, True),
        (nn.AlphaDropout, True, True),
        (lambda: nn.BatchNorm1d(3), False, True),
        (Residual, False, True),
        (lambda: SelfAttention(False), False, True),
        (lambda: SelfAttention(True), False, True),
    ],
    ids=["plain", "dropout", "decomposed", "norm", "depth", "attention", "attention's weights"],
)
def test_eval_mode_is_noted_only_where_it_may_matter(make, decomposed, is_noted, tmp_path):
    model = nn.Sequential(nn.Linear(6, 3), make()).eval()
    path = export(model, torch.randn(4, 6), tmp_path / "model.pt2", decomposed)
    data = save_samples(tmp_path / "data.npz", 7)  # so that the last batch is resized
    result = train_command(path, data, tmp_path / "out.pt2")
    assert ("exported in eval mode" in result.stderr) == is_noted
