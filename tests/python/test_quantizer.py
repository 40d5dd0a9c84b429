"""What the quantizer does to each kind of layer, how its observers move, and what it refuses."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from helpers import both_forms, export, run_model, taper, taper_json
from quantizing import (
    Quantizer,
    Residual,
    TaperError,
    Trainer,
    activation_grids,
    batches,
    calibrated,
    convolve,
    decibels,
    operator_of,
)
from training import save_arrays


class Branches(nn.Module):
    """A gate, a concatenation, both pools, and an addition that no convolution can take in."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.gate = convolve(3, 4, 3), convolve(3, 4, 1), nn.Conv2d(8, 8, 1)
        self.classes = nn.Linear(8 * 2 * 2, 5)

    def forward(self, x):
        x = torch.cat([nn.functional.silu(self.left(x)), 3 * self.right(x)], 1)
        x = nn.functional.max_pool2d(x, 2)
        x = x + x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return self.classes(nn.functional.avg_pool2d(x, 2).flatten(1))


def readers_of_codes(converted):
    users = (
        user
        for node in converted.program.graph.nodes
        if operator_of(node) == "dequantize_per_tensor"
        for user in node.users
    )
    return set(map(operator_of, users))


@both_forms
@pytest.mark.parametrize(("preset", "dtype"), [("x86", torch.uint8), ("xnnpack", torch.int8)])
def test_operators_without_weights_read_codes(tmp_path, preset, dtype, decomposed):
    module, x = Branches().eval(), torch.randn(4, 3, 8, 8)
    quantizer = calibrated(module, x, tmp_path, decomposed, preset=preset)
    assert quantizer.notes() == []
    converted = quantizer.save()
    assert readers_of_codes(converted) >= {"cat", "max_pool2d", "mul", "add", "avg_pool2d"}
    nodes = list(converted.program.graph.nodes)
    assert {n.args[5] for n in nodes if operator_of(n) == "quantize_per_tensor"} == {dtype}
    (cat,) = (node for node in nodes if operator_of(node) == "cat")
    assert len({piece.args[1:3] for piece in cat.args[0]}) == 1
    assert (operator_of(nodes[-1].args[0][0]) == "dequantize_per_tensor") == (preset == "xnnpack")
    assert decibels(converted.module(x), module(x)) > 28
    assert decibels(torch.tensor(run_model(converted.path, x)[0]), converted.module(x)) > 40


@both_forms
def test_a_transformer_keeps_its_residual_stream_in_float(tmp_path, decomposed):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu").eval()
    x = torch.randn(2, 5, 16)
    quantizer = calibrated(module, x, tmp_path, decomposed)
    assert any("activations" in note for note in quantizer.notes())
    converted = quantizer.save()
    assert len(converted.codes()) == converted.operators["quantize_per_tensor"] == 4
    assert "add" not in readers_of_codes(converted)
    assert decibels(converted.module(x), module(x)) > 35


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.scores = nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 50)
        self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True, proj_size=8)
        self.gru = nn.GRU(16, 16, batch_first=True)
        self.scores.weight = self.words.weight

    def forward(self, tokens):
        return self.scores(self.gru(self.lstm(self.words(tokens))[0])[0])


@pytest.mark.parametrize(("bits", "least"), [(8, 35), (4, 12)])
def test_weights_alone_need_no_data(tmp_path, bits, least):
    module, tokens = Language().eval(), torch.randint(50, (2, 6))
    path = export(module, tokens, tmp_path / "model.pt2")
    converted = Quantizer(path, weights_only=True, weight_bits=bits).save()
    assert len(converted.codes()) == 1 + 2 * 3 + 2, "the tied table is stored once"
    assert not [x for x in converted.tensors.values() if x.dim() == 2 and x.is_floating_point()]
    assert not converted.operators["quantize_per_tensor"]
    assert least < decibels(converted.module(tokens), module(tokens)) < least + 20
    assert (
        decibels(torch.tensor(run_model(converted.path, tokens)[0]), converted.module(tokens)) > 80
    )
    assert sum("weights alone" in note for note in Quantizer(path, method="plain").notes()) == 4


@pytest.mark.full(seconds=10)
def test_weights_alone_can_be_trained(tmp_path):
    module, tokens = Language(), torch.randint(50, (2, 6))
    path = export(module, tokens, tmp_path / "model.pt2")
    options = {"weights_only": True, "weight_bits": 4, "freeze_observers_after": 10}
    trainer = Trainer(Quantizer(path, **options), optimizer="adamw", loss="cross-entropy")
    losses = [trainer.step(tokens, tokens) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    deployed = nn.functional.cross_entropy(trainer.save().module(tokens).mT, tokens)
    assert trainer.step(tokens, tokens, rate=0) == pytest.approx(deployed.item(), rel=1e-4)


def test_one_scale_for_a_whole_weight(tmp_path):
    module, x = Residual().eval(), batches(1)[0][0]
    converted = calibrated(module, x, tmp_path, per_tensor=True).save()
    assert len(converted.codes()) == 4 and not converted.operators["dequantize_per_channel"]
    assert decibels(converted.module(x), module(x)) > 28


def test_a_computed_weight(tmp_path):
    module, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), torch.randn(2, 3, 9)
    converted = calibrated(module, x, tmp_path).save()
    assert [x.dtype for x in converted.tensors.values() if x.dim() == 3] == [torch.int8]
    assert decibels(converted.module(x), module(x)) > 35


def test_skipped_layers_stay_in_float_with_their_norms_folded(tmp_path):
    module, x = Residual().eval(), batches(1)[0][0]
    quantizer = calibrated(module, x, tmp_path, skip="stem,cl*")
    assert [note.split("'")[1] for note in quantizer.notes() if "skip" in note] == [
        "stem.0",
        "classes",
    ]
    converted = quantizer.save()
    assert len(converted.codes()) == 2 and not converted.has_norm()
    assert decibels(converted.module(x), module(x)) > 35


def test_batches_of_other_sizes(tmp_path):
    path = export(nn.Linear(3, 2), torch.randn(1, 5, 3), tmp_path / "model.pt2")
    quantizer = Quantizer(path, observer="min-max", resize=True)
    quantizer.calibrate(torch.full((1, 5, 3), -1.0), torch.full((3, 5, 3), 254.0))
    assert activation_grids(quantizer.save().module) == [(1, 1)]


def moved_between(before, after, word):
    return any(not torch.equal(before[key], after[key]) for key in before if word in key)


@pytest.mark.parametrize(("norms", "observers"), [(1, 2), (2, 1)])
def test_the_two_freezes_are_independent(tmp_path, norms, observers):
    data = batches(3)
    freezes = {"freeze_norms_after": norms, "freeze_observers_after": observers}
    options = {"observer": "moving-average", **freezes}
    trainer = Trainer(calibrated(Residual(), 2 * data[0][0], tmp_path, **options))
    for step, (x, y) in enumerate(data):
        before = trainer.state()
        trainer.step(x, y)
        after = trainer.state()
        assert moved_between(before, after, "running_") == (step < norms)
        assert moved_between(before, after, "observer_") == (step < observers)
        assert moved_between(before, after, "stem.1.weight")


def test_training_resumes_to_the_same_bits(tmp_path):
    module, data = Residual(), batches(4)
    options = {"observer": "moving-average", "freeze_norms_after": 3, "freeze_observers_after": 3}
    unbroken = Trainer(calibrated(module, data[0][0], tmp_path, **options))
    for step, (x, y) in enumerate(data):
        unbroken.step(x, y)
        if step == 1:
            unbroken.write("trainer_checkpoint", "half.checkpoint")
    resumed = Trainer(calibrated(module, data[1][0], tmp_path, **options))
    resumed.write("trainer_resume", "half.checkpoint")
    for x, y in data[2:]:
        resumed.step(x, y)
    torch.testing.assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)
    other = Trainer(calibrated(module, data[0][0], tmp_path, weight_bits=4, **options))
    with pytest.raises(TaperError, match="weight_bits '8'"):
        other.write("trainer_resume", "half.checkpoint")


def test_validating_moves_no_observer(tmp_path):
    (x, y), (other, labels) = batches(2, rows=8)
    path = export(Residual(), x[:4], tmp_path / "model.pt2")
    data = save_arrays(tmp_path / "train.npz", x=x, y=y)
    far_off = save_arrays(tmp_path / "other.npz", x=100 * other, y=labels)
    states = []
    for flags in ((), ("--val", far_off)):
        kept = tmp_path / f"{len(flags)}.checkpoint"
        steps = (
            "--batch",
            4,
            "--epochs",
            2,
            "--freeze-norms-after",
            9,
            "--freeze-observers-after",
            9,
        )
        taper(
            "quantize",
            path,
            "--data",
            data,
            "-o",
            tmp_path / "int8.pt2",
            "--checkpoint",
            kept,
            "--no-mixed-precision",
            *steps,
            *flags,
        )
        states.append(load_file(kept))
    assert any("observer_" in name for name in states[0])
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("freeze", [1, 2])
def test_a_profile_is_of_the_last_steps(tmp_path, freeze):
    x, y = batches(1)[0]
    path, data = (
        export(Residual(), x, tmp_path / "model.pt2"),
        save_arrays(tmp_path / "a.npz", x=x, y=y),
    )
    freezes = "--freeze-norms-after", freeze, "--freeze-observers-after", freeze
    flags = "-o", tmp_path / "int8.pt2", "--steps", 2, "--profile", *freezes
    report = taper_json("quantize", path, "--data", data, *flags)
    assert sum(launch["ms"] for launch in report["launches"]) > 0


def test_useless_calibration_is_an_error(tmp_path):
    x = torch.randn(4, 6)
    quantizer = Quantizer(export(nn.Sequential(nn.Linear(6, 3)), x, tmp_path / "model.pt2"))
    for action in (quantizer.save, lambda: Trainer(quantizer)):
        with pytest.raises(TaperError, match="no data has reached layer '0'"):
            action()
    for place in range(x.numel()):
        spoiled = x.flatten().index_fill(0, torch.tensor(place), (torch.nan, torch.inf)[place % 2])
        with pytest.raises(TaperError, match="a NaN or an infinity to layer '0'"):
            quantizer.calibrate(spoiled.view_as(x))
    with pytest.raises(TaperError, match="only zeros"):
        quantizer.calibrate(torch.zeros_like(x)).save()
    assert not (tmp_path / "int8.pt2").exists()
    quantizer.calibrate(x).save()
    Trainer(quantizer)
    for action in (quantizer.save, lambda: quantizer.calibrate(x), lambda: Trainer(quantizer)):
        with pytest.raises(TaperError, match="gone to a trainer"):
            action()


def test_models_and_options_that_are_refused(tmp_path):
    x = torch.randn(4, 6)

    def refused(module, words, example=x, **options):
        with pytest.raises(TaperError, match=words):
            Quantizer(export(module, example, tmp_path / "model.pt2"), **options).save()

    refused(nn.Sequential(nn.ReLU(), nn.LayerNorm(6)), "nothing to quantize")
    refused(nn.Linear(6, 3).double(), "nothing to quantize.*float64", x.double())
    module = nn.Sequential(nn.Linear(6, 3))
    refused(module, "nothing to quantize.*to skip", skip="*")
    refused(module, "no layer's name matches the pattern 'fc'", skip="fc")
    refused(module, "expected 8 or 4", weight_bits=5)
    refused(module, "expected histogram, min-max or moving-average", observer="mean")
    with pytest.raises(TaperError, match="quantized already"):
        Quantizer(calibrated(module, x, tmp_path).save().path)
    module[0].weight.data[2, 5] = torch.nan
    refused(module, "layer '0' has a NaN", weights_only=True)


def test_an_infinity_that_is_meant_stays_in_float(tmp_path):
    pad = nn.ConstantPad2d(1, -torch.inf)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), pad, nn.MaxPool2d(3), nn.Conv2d(4, 2, 1)).eval()
    x = torch.randn(4, 3, 4, 4)
    path = export(model, x, tmp_path / "model.pt2")
    with pytest.raises(TaperError, match=r"infinity to layer '2'.*--skip"):
        Quantizer(path, method="plain").calibrate(x)
    Quantizer(path, skip="2", method="plain").calibrate(x).save()
    assert decibels(Quantizer(path).calibrate(x).save().module(x), model(x)) > 30
