"""A file that is written from the graph trains, resizes and autocasts as its source does."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.nn import functional

import test_training_writes as writes
from archives import Archive
from helpers import assert_close, export, run_model, taper, taper_json
from test_training_writes import BATCH, WIDTH, Around, SideBySide, assert_trains_as_eager
from training import assert_says, save_arrays, train

FREEZE_BEFORE = ("--freeze", "0", "--freeze", "1.first")


def behind_a_norm(model):
    """A norm in training mode, so that the source's program will not do."""
    return nn.Sequential(nn.BatchNorm1d(WIDTH), model)


def written_from(folder, model, x, *flags):
    """Trains at a rate of 0, and gives the module the buffers that the step left."""
    source, written = export(model, x, folder / "model.pt2"), folder / "written.pt2"
    y = torch.randn(taper_json("inspect", source)["outputs"][0]["shape"])
    data = save_arrays(folder / "first.npz", x=x, y=y)
    train(source, data, written, "--lr", 0, "--loss", "mse", *flags)
    assert Archive(written).program != Archive(source).program
    model.load_state_dict(torch.export.load(written).state_dict)
    return written


def with_ties(h):
    return torch.stack([h, h.detach()], 2)


def special_gradients():
    functions = {
        "detached": lambda m, h: h * h.detach(),
        "straight": lambda m, h: h + (h.round() - h).detach(),
        "first_maximum": lambda m, h: with_ties(h).max(2).values,
        "shared_maximum": lambda m, h: with_ties(h).amax(2),
        "first_in_a_pool": lambda m, h: functional.adaptive_max_pool1d(with_ties(h), 1)[..., 0],
        "similarity": lambda m, h: functional.cosine_similarity(h, h.flip(1))[:, None] * h,
        "clamped": lambda m, h: h.clamp(-0.2, 0.3),
    }
    table = nn.Embedding(WIDTH, WIDTH, padding_idx=0, scale_grad_by_freq=True)
    return SideBySide(
        {name: Around(function) for name, function in functions.items()}
        | {"tokenized": Around(writes.tokenized, table=table)}
    )


@pytest.mark.parametrize("make", [special_gradients, writes.writers])
def test_gradients_take_the_same_paths(make, tmp_path):
    model, x = behind_a_norm(make()), torch.randn(2 * BATCH, WIDTH)
    written = written_from(tmp_path, model, x[:BATCH].clone())

    start = copy.deepcopy(model.state_dict())
    loaded = torch.export.load(written).module()
    outputs = [module(x[:BATCH]) for module in (loaded, model.eval())]
    assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            assert_close(loaded.get_parameter(name).grad, parameter.grad, what=name)
    for name, value in model.state_dict().items():
        assert_close(loaded.state_dict()[name], value, what=name)

    model.zero_grad()
    model.load_state_dict(start)
    assert_trains_as_eager(tmp_path, written, model.train(), x)


def test_fake_quantization_still_passes_gradients(tmp_path):
    model = behind_a_norm(writes.through(FusedMovingAvgObsFakeQuantize()))
    x = torch.randn(BATCH, WIDTH)
    model(x / 2 + x.sign())  # so that the observer has a range
    assert_trains_as_eager(tmp_path, written_from(tmp_path, model, x), model, x)


@pytest.mark.parametrize("name", ["function_beside_a_path", "reversal", "spike_beside_a_path"])
def test_a_lost_gradient_is_still_refused(name, tmp_path):
    model, _, words = writes.REFUSED[name]
    x = torch.randn(BATCH, WIDTH)
    written = written_from(tmp_path, behind_a_norm(model), x, *FREEZE_BEFORE)
    result = train(written, tmp_path / "first.npz", tmp_path / "again.pt2", status=1)
    assert_says(result, *(word.replace("'middle", "'1.middle") for word in words))


def test_a_region_without_autocast_stays_one(tmp_path):
    def function(m, h):
        with torch.autocast("cpu", enabled=False):
            return m.exact(h)

    model = behind_a_norm(Around(function, exact=nn.Linear(WIDTH, WIDTH)))
    x = torch.randn(BATCH, WIDTH)
    written = written_from(tmp_path, model, x)
    assert "higher_order.wrap_with_autocast" in Archive(written).operators()
    assert_close(torch.export.load(written).module()(x), model.eval()(x))
    assert_says(taper("inspect", written, "--autocast", "bf16", "--stage", "kernels"), "1.exact")


class Recurrent(nn.Module):
    def __init__(self, layer, narrow=False):
        super().__init__()
        self.rnn = layer(WIDTH, 4, 2, batch_first=True, bidirectional=True, dropout=0.1)
        self.narrow = narrow

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.narrow):
            steps, state = self.rnn(x)
        last = state[0] if isinstance(state, tuple) else state
        return torch.cat([steps[:, -1], last[-1], last[-2]], 1).float()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_an_rnn_still_takes_another_length(layer, tmp_path):
    model, longer = Recurrent(layer), torch.randn(2, 9, WIDTH)
    written = written_from(tmp_path, model, torch.randn(3, 5, WIDTH))
    assert_close(run_model(written, longer, "--resize")[0], model.eval()(longer))


def test_an_rnn_still_multiplies_in_16_bits(tmp_path, monkeypatch):
    model, x = Recurrent(nn.LSTM, narrow=True), torch.randn(3, 5, WIDTH)
    written = written_from(tmp_path, model, x)
    assert_close(
        run_model(written, x)[0], run_model(tmp_path / "model.pt2", x, "--mode", "eval")[0]
    )
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its bf16 needs AVX-512
    assert_close(torch.export.load(written).module()(x), model.eval()(x), 0.02)
