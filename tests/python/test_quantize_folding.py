"""Batch norms under quantization: every spelling fuses, and no fault of other tools comes back."""

import copy

import pytest
import torch
from torch import nn

from helpers import assert_close, both_forms, export, randomize_norms, run_model, taper
from quantizing import (
    Quantizer,
    Residual,
    Trainer,
    batches,
    calibrated,
    convolve,
    decibels,
)
from respell import respell

# Rounding to 8 bits in a few layers leaves some 35 dB, and a wrong fold next to none.
FAITHFUL = 28


class Net(nn.Module):
    """The layers by name, and a function of the module and its input."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        randomize_norms(self)

    def forward(self, x):
        return self.function(self, x)


def chain(*layers):
    return randomize_norms(nn.Sequential(*layers))


def assert_faithful(converted, module, x):
    assert not converted.has_norm()
    actual, expected = converted.module(x), copy.deepcopy(module).eval()(x)
    for pair in zip(
        *(y if isinstance(y, tuple) else (y,) for y in (actual, expected)), strict=True
    ):
        assert decibels(*pair) > FAITHFUL


def quantize_faithfully(module, x, folder, decomposed=False, **options):
    quantizer = calibrated(module, x, folder, decomposed, **options)
    assert not [note for note in quantizer.notes() if "batch_norm" in note]
    converted = quantizer.save()
    assert_faithful(converted, module, x)
    return converted


@both_forms
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_every_spelling_trains_to_the_same_codes(tmp_path, training, decomposed):
    module, data = Residual().train(training), batches(3)
    plain = export(module, data[0][0], tmp_path / "cpu.pt2", decomposed)
    vendors = [respell(plain, tmp_path / f"{name}.pt2", name) for name in ("cudnn", "miopen")]
    results = []
    for path in (plain, *vendors):
        quantizer = Quantizer(path, observer="moving-average").calibrate(data[0][0])
        assert not [note for note in quantizer.notes() if "avg_pool" not in note]
        trainer = Trainer(quantizer)
        for x, y in data:
            trainer.step(x, y)
        module.load_state_dict(trainer.weights())
        converted = trainer.save()
        assert_faithful(converted, module, data[0][0])
        assert len(converted.codes()) == 4
        results.append(converted.tensors)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_constants_survive_training_and_saving_by_turns(tmp_path):
    norm = nn.BatchNorm1d(16, eps=0.02, momentum=0.3)
    module = chain(nn.Linear(8, 16), norm, nn.Dropout(0.1))
    with torch.no_grad():
        module[0].weight *= 0.05
        norm.running_var *= 0.001
        norm.running_mean.copy_(module[0].bias)
    x = torch.randn(512, 8)
    trainer = Trainer(calibrated(module, x, tmp_path), loss="mse")
    for _ in range(2):
        loss = trainer.step(x, torch.zeros(512, 16), rate=0)
        kept = module.train()[:2](x)
        assert loss == pytest.approx(kept.square().mean().item() / (1 - 0.1), rel=0.03)
        assert_close(trainer.weights()["1.running_var"], norm.running_var, 1e-2)
        assert_faithful(trainer.save(), module, x)


def test_a_block_that_is_called_twice_is_folded_once(tmp_path):
    module = Net(lambda m, x: (m.block(x[:, :3]), m.block(x[:, 3:])), block=convolve(3, 4, 3))
    converted = quantize_faithfully(module.eval(), torch.randn(2, 6, 5, 5), tmp_path)
    assert len(converted.codes()) == 1 and converted.operators["conv2d"] == 2


def test_a_bias_is_counted_once(tmp_path):
    module = chain(convolve(3, 4, 3, bias=True), convolve(4, 4, 1))
    with torch.no_grad():
        module[0][0].bias += 5
        module[0][1].running_mean += 5
    x = torch.randn(4, 3, 6, 6)
    quantize_faithfully(module, x, tmp_path)
    trainer = Trainer(calibrated(module, x, tmp_path), loss="mse")
    trainer.step(x, module(x).detach(), rate=0)
    for name in ("0.1.running_mean", "1.1.running_mean"):
        assert_close(trainer.weights()[name], module.state_dict()[name], 1e-2)
    assert_faithful(trainer.save(), module, x)


@pytest.mark.parametrize(
    "like_torchao", [False, pytest.param(True, marks=pytest.mark.full(seconds=15))]
)
def test_a_gamma_of_zero(tmp_path, like_torchao):
    module, x, y = chain(convolve(3, 4, 3)), torch.randn(4, 3, 6, 6), torch.randn(4, 4, 6, 6)
    norm = module[0][1]
    norm.weight.data = torch.tensor([1, 0, -0.5, 1e-12])
    trainer = Trainer(calibrated(module, x, tmp_path, like_torchao=like_torchao), loss="mse")
    loss = nn.functional.mse_loss(module(x), y)
    assert trainer.step(x, y, rate=0) == pytest.approx(loss.item(), rel=1e-2)
    assert (trainer.save().module(x)[:, 1] == norm.bias[1]).all()
    trainer.step(x, y, rate=1)
    loss.backward()
    for name, parameter in module.named_parameters():
        assert_close(parameter - trainer.weights()[name], parameter.grad, 0.25, name)
    assert (trainer.weights()["0.1.weight"][[1, 3]].abs() > 1e-4).all(), "they can leave zero"


GEOMETRIES = {
    "transposed": (lambda: nn.ConvTranspose2d(6, 6, 3, 2), (6, 4, 4)),
    "transposed in groups": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 4, 4)),
    "transposed depthwise": (lambda: nn.ConvTranspose2d(6, 6, 2, 2, groups=6), (6, 4, 4)),
    "uneven": (lambda: nn.Conv2d(4, 6, 3, (2, 1), (0, 2), (1, 2)), (4, 7, 7)),
    "same": (lambda: nn.Conv2d(4, 6, 2, padding="same", groups=2), (4, 5, 5)),
    "reflected": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (4, 5, 5)),
    "1-d": (lambda: nn.Conv1d(4, 6, 3), (4, 9)),
    "3-d": (lambda: nn.Conv3d(2, 6, 2), (2, 3, 3, 3)),
    "linear": (lambda: nn.Linear(6, 6), (6,)),
}


def with_norm(name):
    """Gammas far apart, so that scales along the wrong axis lose the small channels."""
    make, shape = GEOMETRIES[name]
    norm = {1: nn.BatchNorm1d, 2: nn.BatchNorm1d, 3: nn.BatchNorm2d, 4: nn.BatchNorm3d}[len(shape)]
    module = chain(make(), norm(6))
    module[1].weight.data *= torch.tensor([100, 1, 100, -100, 1, 100])
    module[1].bias.data *= module[1].weight.data
    return module, torch.randn(8, *shape)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_each_geometry_is_folded(tmp_path, name):
    module, x = with_norm(name)
    converted = quantize_faithfully(module.eval(), x, tmp_path, decomposed=name == "linear")
    (codes,) = converted.codes().values()
    assert codes.shape == module[0].weight.shape
    ours = torch.tensor(run_model(converted.path, x)[0])
    assert decibels(ours, converted.module(x)) > 90
    assert min(decibels(ours[:, c], module(x)[:, c]) for c in range(6)) > 30


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("transposed in groups", "linear")
        else pytest.param(name, marks=pytest.mark.full(seconds=15))
        for name in GEOMETRIES
    ],
)
def test_what_is_trained_is_what_is_deployed(tmp_path, name):
    """At 4 bits, where another scale or another fold would show at once."""
    module, x = with_norm(name)
    freezes = {"freeze_norms_after": 0, "freeze_observers_after": 0}
    trainer = Trainer(calibrated(module, x, tmp_path, weight_bits=4, **freezes), loss="mse")
    trainer.step(x, torch.randn_like(module(x)), rate=1e-5)
    converted = trainer.save()
    assert max(codes.abs().max() for codes in converted.codes().values()) <= 8
    deployed = converted.module(x).detach()
    assert trainer.step(x, deployed, rate=0) < 1e-10 * deployed.square().mean()


@both_forms
def test_a_train_mode_export_writes_no_buffer(tmp_path, decomposed):
    module = chain(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.5)).train()
    converted = quantize_faithfully(module, torch.randn(4, 3, 9), tmp_path, decomposed)
    assert not converted.program.graph_signature.buffers_to_mutate
    assert not [name for name in converted.tensors if "num_batches" in name]
    assert not [name for name in converted.operators if name.endswith("_") or "dropout" in name]


def test_a_raw_result_that_is_used_again_is_untouched(tmp_path):
    x = torch.randn(2, 3, 6, 6)
    layers = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4)}
    module = Net(lambda m, x: m.norm(y := m.conv(x)) + y, **layers).eval()
    quantizer = calibrated(module, x, tmp_path)
    assert "'norm'" in quantizer.notes()[0] and "also used elsewhere" in quantizer.notes()[0]
    assert_faithful(quantizer.save(), module, x)
    module = Net(lambda m, x: ((y := m.conv(x)).relu(), y), conv=layers["conv"])
    for preset in ("x86", "xnnpack"):
        quantize_faithfully(module, x, tmp_path, preset=preset)


@pytest.mark.parametrize(
    "activation", [nn.ReLU, pytest.param(nn.SiLU, marks=pytest.mark.full(seconds=15))]
)
def test_working_in_place_changes_nothing(tmp_path, activation):
    def block(m, x):
        y = m.second(x := m.activation(m.first(x)))
        return m.last(m.activation(y.add_(x) if m.activation.inplace else y + x))

    layers = {"first": convolve(3, 8, 3), "second": convolve(8, 8, 3), "last": convolve(8, 4, 1)}
    module, x, results = Net(block, **layers).eval(), torch.randn(2, 3, 6, 6), []
    for inplace in (False, True):
        module.activation = activation(inplace)
        converted = quantize_faithfully(module, x, tmp_path)
        assert converted.operators["quantize_per_tensor"] == 3
        kernels = taper("inspect", converted.path, "--stage", "source").stdout
        results.append((kernels, run_model(converted.path, x)[0].tolist()))
    assert results[0] == results[1]


def test_a_tiny_filter_keeps_its_bias(tmp_path):
    module, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 6, 6)
    module.weight.data[1] *= 1e-8
    module.bias.data[1] = 3
    converted = quantize_faithfully(module, x, tmp_path)
    for y in (converted.module(x).detach().numpy(), run_model(converted.path, x)[0]):
        assert y[:, 1] == pytest.approx(3, abs=1e-5)


def test_small_weights_keep_all_their_bits(tmp_path):
    """As in a first layer that reads pixels up to 255."""
    module, x = nn.Conv2d(3, 8, 7, bias=False), 255 * torch.rand(2, 3, 12, 12)
    module.weight.data /= 255
    converted = calibrated(module, x, tmp_path).save()
    assert_close(run_model(converted.path, x)[0], module(x), 0.02)


def test_ties_round_to_even_in_training_and_after(tmp_path):
    """The range from -1.5 to 126 has the scale 0.5 and the zero point 3."""
    module, x = nn.Linear(1, 1, bias=False), torch.tensor([[0.25], [0.75], [1.25], [-0.25]])
    module.weight.data[:] = 127.5
    path = export(module, x, tmp_path / "model.pt2")
    quantizer = Quantizer(path, observer="min-max", method="plain").calibrate(
        torch.tensor([[-1.5], [126], [0], [0]])
    )
    expected = (torch.tensor([[3], [5], [5], [3]]) - 3) * 0.5 * 127
    converted = quantizer.save()
    assert torch.equal(converted.module(x), expected)
    assert run_model(converted.path, x)[0].tolist() == expected.tolist()
    assert Trainer(quantizer, loss="mse").step(x, expected, rate=0) == 0
