"""Weights that keep to short sums, which x86 without VNNI multiplies fastest."""

import pytest
import torch
from torch import nn

from helpers import export, run_model, taper, taper_json
from quantizing import Converted, Quantizer, Trainer, decibels
from test_quantize_check import prepare


def widest_set(codes):
    """The most that one sign adds up to, among every other pair of 16 neighbouring inputs."""
    sets = codes.long().reshape(len(codes), -1, 4, 2, 2, codes[0, 0].numel())
    return max((sign * sets).clamp(min=0).sum((2, 4)).max().item() for sign in (1, -1))


def layers():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(64, 96, 3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 96))
    return module.eval(), torch.randn(96, 64, 4)


def has_short_sums(path):
    source = taper("inspect", path, "--stage", "loops", "--target", "x86-64-v3").stdout
    return "short_sums" in source


def test_weights_keep_to_short_sums_unless_the_full_range_is_asked_for(tmp_path):
    module, x = layers()
    path = export(module, x, tmp_path / "model.pt2")
    for full_range, least_snr in ((True, 36), (False, 31)):
        written = Quantizer(path, full_range=full_range).calibrate(x).save()
        fits = [widest_set(codes) <= 128 for codes in written.codes().values()]
        assert fits == [not full_range] * 2
        assert has_short_sums(written.path) != full_range
        assert decibels(written.module(x), module(x)) > least_snr
    assert decibels(torch.tensor(run_model(written.path, x)[0]), written.module(x)) > 55


@pytest.mark.full(seconds=5)
def test_a_bound_brings_back_the_full_range_before_it_takes_floats(tmp_path):
    job = prepare(tmp_path, *layers())
    narrow, full = (
        taper_json(*job.command, "--no-check", *flags)["output_snr_db"]
        for flags in ((), ("--full-range",))
    )
    report = taper_json(*job.command, "--min-snr", narrow + (full - narrow) / 4)
    reasons = [layer["widened"] for layer in report["layers"] if layer.get("widened")]
    assert reasons
    assert all("short sums" in reason for reason in reasons)
    assert max(map(widest_set, Converted(job.out).codes().values())) > 128


@pytest.mark.full(seconds=6)
def test_training_keeps_to_short_sums_and_deploys_what_it_trained(tmp_path):
    module, x = layers()
    path = export(module, x, tmp_path / "model.pt2")
    quantizer = Quantizer(path, freeze_observers_after=0).calibrate(x)
    before, trainer = quantizer.save().codes(), Trainer(quantizer, loss="mse")
    wanted = 3 * module(x).detach()
    losses = [trainer.step(x, wanted, rate=4) for _ in range(20)]
    written = trainer.save()
    assert losses[-1] < losses[0] / 2
    for name, codes in written.codes().items():
        assert widest_set(codes) <= 128
        assert not torch.equal(codes, before[name])
    assert trainer.step(x, written.module(x).detach(), rate=0) < 1e-4 * losses[-1]
