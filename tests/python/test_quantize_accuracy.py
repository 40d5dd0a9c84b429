"""The default method: rounding, balance, scales for tokens, and widening to the bound. PyTorch runs
the written files, and the float module is the oracle."""

import copy
import zipfile

import pytest
import torch
from torch import nn

import taper as package
from helpers import export, run_model, taper, taper_json
from quantizing import Converted, Quantizer, Residual, TaperError, Trainer, batches, decibels
from ranks import mpirun_json
from test_quantize_check import (
    Net,
    choice,
    detector,
    masked,
    narrow_choices,
    offsets,
    prepare,
    second_head,
    sound,
)
from test_quantizer import Language
from training import ANY_BATCH, assert_says, save_arrays

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")


def quantized(folder, module, x, **options):
    path = export(module.eval(), x, folder / "model.pt2")
    return Quantizer(path, **options).calibrate(x).save()


def assert_runs_alike(converted, x, least=50):
    ours = torch.tensor(run_model(converted.path, x)[0]).float()
    assert decibels(ours, converted.module(x).float()) > least


def alike(*shape):
    """Channels that mostly say the same, as a trained network's do; and not about zero."""
    mix = torch.randn(shape[1], 3)
    return torch.einsum("ck,nk...->nc...", mix, torch.randn(shape[0], 3, *shape[2:])) + 1


class Right(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x @ self.weight


LAYERS = {
    "linear": (lambda: nn.Linear(200, 30), (200,)),
    "no bias, and from the right": (lambda: Right(40, 9), (40,)),
    "in blocks": (lambda: nn.Linear(1600, 3), (1600,)),
    "groups, strided": (lambda: nn.Conv2d(24, 8, (3, 2), (2, 1), 1, (1, 2), groups=2), (24, 9, 7)),
    "1-d": (lambda: nn.Conv1d(16, 5, 3, bias=False), (16, 300)),
    "3-d": (lambda: nn.Conv3d(12, 4, 2, padding=1), (12, 3, 4, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gptq_beats_the_nearest_codes_on_other_samples(tmp_path, name):
    make, shape = LAYERS[name]
    module, (x, other) = make(), alike(512, *shape).chunk(2)
    options = {"weights_only": True, "weight_bits": 4}
    converted = quantized(tmp_path, module, x, **options)
    gained = decibels(converted.module(other), module(other))
    assert_runs_alike(converted, x, 90)
    plain = Quantizer(tmp_path / "model.pt2", method="plain", **options).save()
    assert gained > decibels(plain.module(other), module(other)) + 6


@pytest.mark.parametrize("group_size", [0, 32])
def test_the_bias_and_the_scale_keep_a_layers_mean_and_gain(tmp_path, group_size):
    module, x = nn.Linear(64, 8), torch.randn(4096, 64) + 3
    options = {"weights_only": True, "weight_bits": 4, "group_size": group_size}
    found = quantized(tmp_path, module, x, **options).module(x).detach()
    exact = module(x).detach()
    assert (found - exact).mean(0).abs().max() < 1e-4 < (found - exact).std(0).min()
    found, exact = found - found.mean(0), exact - exact.mean(0)
    assert ((found * exact).sum(0) / exact.square().sum(0)).tolist() == pytest.approx([1] * 8, 1e-3)


def test_a_searched_range_gives_up_an_outlier(tmp_path):
    module, tokens = nn.Embedding(9, 501), torch.arange(9)
    module.weight.data[:, 0] = 6
    path = export(module, tokens, tmp_path / "model.pt2")
    found = [
        decibels(
            Quantizer(path, weights_only=True, weight_bits=4, method=method).save().module(tokens),
            module(tokens),
        )
        for method in ("best", "plain")
    ]
    assert found[0] > found[1] + 1.5


def test_four_bits_take_half_a_byte(tmp_path):
    module, x = nn.Sequential(nn.Linear(7, 5), nn.ReLU(), nn.Linear(5, 4)), torch.randn(64, 7)
    converted = quantized(tmp_path, module, x, weight_bits=4)
    stored = [value.numel() for value in converted.tensors.values() if value.dtype == torch.int8]
    assert stored == [18, 10] and decibels(converted.module(x), module(x)) > 18
    assert [codes.shape for codes in converted.codes().values()] == [(5, 7), (4, 5)]
    assert_runs_alike(converted, x)
    assert "runs in float" not in taper("bench", converted.path, "--runs", 1).stderr


def lopsided(activation):
    """A depthwise block whose channels are up to 300 times apart."""
    first, second = nn.Conv2d(3, 12, 1), nn.Conv2d(12, 12, 3, groups=12)
    factors = torch.logspace(0, 2.5, 12)
    first.weight.data *= factors.view(-1, 1, 1, 1)
    second.weight.data /= factors.view(-1, 1, 1, 1)
    return nn.Sequential(first, activation, second), torch.randn(32, 3, 10, 10)


@pytest.mark.parametrize(
    ("activation", "preset", "products"),
    [(nn.ReLU(), "x86", 0), (nn.ReLU(), "xnnpack", 0), (nn.Hardswish(), "x86", 1)],
)
def test_channels_are_balanced(tmp_path, activation, preset, products):
    """Behind a ReLU it costs nothing, as the layer before takes it in."""
    module, x = lopsided(activation)
    converted, other = quantized(tmp_path, module, x, preset=preset), torch.randn_like(x)
    assert converted.operators["mul"] == products
    assert decibels(converted.module(other), module(other)) > 30
    assert_runs_alike(converted, x)
    plain = quantized(tmp_path, module, x, preset=preset, method="plain")
    assert decibels(plain.module(other), module(other)) < 20


def test_a_balanced_tensor_keeps_its_value_for_other_readers(tmp_path):
    (first, relu, second), x = lopsided(nn.ReLU())

    def forward(net, x):
        h = relu(net.first(x))
        return net.last(net.second(h) + h[..., 1:-1, 1:-1] / 300), h

    module = Net(forward, first=first, second=second, last=nn.Conv2d(12, 2, 1))
    for found, exact in zip(quantized(tmp_path, module, x).module(x), module(x), strict=True):
        assert decibels(found, exact) > 30


def test_each_token_gets_a_scale_of_its_own(tmp_path):
    module = nn.Linear(32, 8, bias=False)
    x = torch.randn(4, 9, 32) * torch.logspace(-2, 1, 9)[:, None]
    converted, other = quantized(tmp_path, module, x), x * 50
    other[0, 0] = 0
    found, exact = converted.module(other), module(other)
    assert min(decibels(found[1:, i], exact[1:, i]) for i in range(9)) > 35
    assert not found[0, 0].any()
    assert_runs_alike(converted, other)
    kernels = taper("inspect", converted.path, "--stage", "kernels")
    assert "runs in float" not in kernels.stderr


def test_tables_and_rnns_are_quantized_beside_activations(tmp_path):
    module, tokens = Language(), torch.randint(50, (8, 6))
    converted = quantized(tmp_path, module, tokens)
    assert len(converted.codes()) == 1 + 2 * 3 + 2, "the tied table is stored once"
    assert not [x for x in converted.tensors.values() if x.dim() == 2 and x.is_floating_point()]
    assert converted.operators["quantize_per_tensor"] == 1
    assert decibels(converted.module(tokens), module(tokens)) > 30
    assert_runs_alike(converted, tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_of_16_bits(tmp_path, dtype):
    def forward(net, x):
        return net.classes(net.read(net.body(x).flatten(2).mT)).mean(1)

    body = nn.Sequential(Residual().stem, *lopsided(nn.Hardswish())[0])
    body[1] = nn.Conv2d(8, 12, 1)
    module = Net(forward, body=body, read=nn.Linear(12, 16), classes=nn.Linear(16, 4)).eval()
    exact, x = copy.deepcopy(module), torch.randn(64, 3, 6, 6)
    job = prepare(tmp_path, exact, x)
    export(module.to(dtype), x[:2].to(dtype), job.model, dynamic_shapes=ANY_BATCH)
    for flags in ((), ("--steps", 2)):
        taper(*job.command, *flags, "--no-mixed-precision")
        converted = Converted(job.out)
        assert len(converted.codes()) == 5 and not converted.has_norm()
        for run in (converted.module, package.load(job.out)):
            found = run(x.to(dtype))
            assert found.dtype == dtype and decibels(found.float(), exact(x)) > 28


def leaves(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


@pytest.mark.parametrize("case", [detector, second_head, choice, offsets, masked])
def test_what_the_plain_method_ruins_is_kept(tmp_path, case):
    module, x, preset, *_ = case()
    job = prepare(tmp_path, module, x)
    assert taper_json(*job.command, "--preset", preset)["least_snr_db"] > 22
    for found, exact in zip(leaves(Converted(job.out).module(x)), leaves(module(x)), strict=True):
        if exact.is_floating_point():
            is_small = exact.abs() < 5  # as scores are, beside boxes or a mask
            assert decibels(found, exact) > 22
            assert is_small.float().mean() < 0.1 or decibels(found[is_small], exact[is_small]) > 22
        else:
            assert (found == exact).float().mean() > 0.9


def test_coordinates_stay_in_float(tmp_path):
    def forward(net, x):
        place = net.flow(x) * net.gate(x).sigmoid()
        return net.last(x.gather(3, (place + net.base).long().clamp(0, 299).expand_as(x)))

    convolutions = {name: nn.Conv2d(2, 1, 1) for name in ("flow", "gate", "last")}
    module = Net(forward, **convolutions, base=torch.arange(300.0))
    path = export(module, torch.randn(2, 2, 1, 300), tmp_path / "model.pt2")
    assert any("mul" in note and "coordinates" in note for note in Quantizer(path).notes())


def sensitive(culprit, count=9):
    """Orthogonal layers. In one, two nearly equal inputs are subtracted, which no scale helps."""
    module = nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(count)))
    for layer in module:
        nn.init.orthogonal_(layer.weight)
    mix = nn.init.orthogonal_(torch.empty(24, 24))
    stretch = mix @ torch.diag(torch.tensor([200.0] + [1] * 23)) @ mix.T
    module[culprit - 1].weight.data = stretch @ module[culprit - 1].weight.data
    module[culprit].weight.data = module[culprit].weight.data @ stretch.inverse()
    return module, torch.randn(200, 24)


def widened(report):
    return [layer["name"] for layer in report["layers"] if layer["widened"]]


def test_the_fewest_layers_are_widened_and_the_report_says_why(tmp_path):
    module, x = sensitive(5)
    job = prepare(tmp_path, module, x)
    page = tmp_path / "page.html"
    report = taper_json(*job.command, "--report", page)
    assert "5" in widened(report) and set(widened(report)) <= {"4", "5"}
    first, *_, last = report["plans"]
    assert first["least_snr_db"] < 12 < 22 < last["least_snr_db"] and last["chosen"]
    assert first["integer_work"] > last["integer_work"] > 0.7
    other = torch.randn_like(x)
    found, exact = Converted(job.out).module(other), module(other)
    assert decibels(found, exact) > 22
    cosine = torch.cosine_similarity(found, exact).mean().item()
    assert report["output_cosine"] == pytest.approx(cosine, abs=1e-3)
    assert "Plans tried" in page.read_text() and "would alone leave" in page.read_text()
    assert "would alone leave an SNR" in taper(*job.command).stdout
    assert not widened(taper_json(*job.command, "--no-check"))
    assert not widened(taper_json(*job.command, "--min-snr", 0))
    assert_says(taper(*job.command, "--no-mixed-precision", "--min-snr", 20, status=1), "--skip")


def test_a_tighter_bound_widens_more_until_nothing_is_left(tmp_path):
    module, x = sound(200)
    job = prepare(tmp_path, nn.Sequential(module, nn.Tanh(), nn.Linear(3, 40)), x)
    sizes = []
    for bound in (10, 35, 50):
        report = taper_json(*job.command, "--weight-bits", 4, "--min-snr", bound)
        assert report["least_snr_db"] >= bound
        sizes.append(report["quantized"]["weight_bytes"])
    assert sizes == sorted(set(sizes))
    job.out.unlink()
    assert_says(taper(*job.command, "--min-snr", 120, status=1), "all in float", "--no-check")
    assert not job.out.exists()


def test_the_aim_does_not_cost_the_size(tmp_path):
    """Only float weights would meet it, since the output is a small difference of two layers'."""

    def forward(net, x):
        return net.left(x) - net.right(x)

    module = Net(forward, left=nn.Linear(64, 64), right=nn.Linear(64, 64))
    module.right.load_state_dict(module.left.state_dict())
    module.right.weight.data += 0.003 * torch.randn(64, 64)
    report = taper_json(*prepare(tmp_path, module, torch.randn(200, 64)).command)
    assert 10 < report["least_snr_db"] < 22
    assert all(layer["weight"] for layer in report["layers"] if layer["kind"] == "linear")


def test_accuracy_is_widened_to_its_bound(tmp_path):
    module, x, y = narrow_choices(120)
    job = prepare(tmp_path, module, x, y)
    report = taper_json(*job.command, "--max-drop", 3)
    assert widened(report) and (Converted(job.out).module(x).argmax(1) != y).sum() <= 3


def test_a_single_hard_sample_is_not_missed(tmp_path):
    """It alone overflows a range, and is far too rare to be among a few that are taken blindly."""
    module = nn.Sequential(nn.Linear(8, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.Linear(4096, 2))
    x = torch.randn(40, 8)
    job = prepare(tmp_path, module, x)
    val = torch.randn(900, 8)
    val[777] *= 300
    flags = "--val", save_arrays(tmp_path / "val.npz", x=val)
    assert taper_json(*job.command, *flags)["least_snr_db"] > 22


def test_the_library_widens_too(tmp_path):
    module, x = sensitive(3, count=5)
    path = export(module, x, tmp_path / "model.pt2")
    assert decibels(Quantizer(path, check=True).calibrate(x).save().module(x), module(x)) > 22
    with pytest.raises(TaperError, match="loses too much"):
        Quantizer(path, check=True, mixed_precision=False, min_snr=20).calibrate(x).save()


def test_ranks_add_up_their_statistics_and_choose_alike(tmp_path):
    module, x = sensitive(2, count=4)
    job = prepare(tmp_path, module, x)
    results = []
    for count in (1, 3):
        report = mpirun_json(count, *job.command, "--batch", 16)
        results.append((widened(report), Converted(job.out).codes()))
    assert results[0][0] == results[1][0] != []
    for name, codes in results[0][1].items():
        assert (codes == results[1][1][name]).float().mean() > 0.98


# ---- Training ----


@pytest.mark.parametrize("bits", [8, 4])
def test_training_starts_from_calibrations_model(tmp_path, bits):
    def forward(net, x):
        return net.read(net.body(x).flatten(2).mT * torch.logspace(-1, 1, 16)[:, None])

    body = nn.Sequential(Residual().stem, nn.ReLU(), nn.Conv2d(8, 3, 1), *lopsided(nn.SiLU())[0])
    module, x = Net(forward, body=body, read=nn.Linear(12, 4)).eval(), torch.randn(16, 3, 6, 6)
    path = export(module, x, tmp_path / "model.pt2")
    quantizer = Quantizer(path, weight_bits=bits, freeze_norms_after=0).calibrate(x)
    calibrated = quantizer.save()
    expected = calibrated.module(x).detach()
    trainer = Trainer(quantizer, loss="mse")
    noise = (expected - module(x)).square().mean().item()
    assert trainer.step(x, expected, rate=0) < 0.02 * noise
    torch.testing.assert_close(trainer.save().codes(), calibrated.codes(), rtol=0, atol=0)


def test_the_gradient_of_a_range_is_lsqs(tmp_path):
    module, x = nn.Linear(16, 3, bias=False), torch.randn(64, 16)
    path = export(module, x, tmp_path / "model.pt2")
    trainer = Trainer(Quantizer(path).calibrate(x / 2), loss="mse")
    before, y = trainer.state(), torch.randn(64, 3)
    assert not any("balance" in name for name in before)
    (codes,), scales = trainer.save().codes().values(), trainer.save().tensors["weight_scales"]
    trainer.step(x, y, rate=1)
    low, high = (before[f"observer_{end}/weight.input"] for end in ("low", "high"))
    stretch = torch.ones(1, requires_grad=True)
    step = (high - low) / 255
    rounded = torch._fake_quantize_learnable_per_tensor_affine(
        x, step * stretch, -(low / step).round().view(1), 0, 255
    )
    nn.functional.mse_loss(rounded @ (codes * scales[:, None]).T, y).backward()
    moved = 1 - trainer.state()["observer_stretch/weight.input"]
    assert moved.item() == pytest.approx(stretch.grad.item(), rel=1e-3)


def test_a_weight_between_two_codes_does_not_flip_at_every_step(tmp_path):
    """The target lies between codes 3 and 4, so the gradient always points across the border."""
    module = nn.Linear(2, 1, bias=False)
    module.weight.data = torch.tensor([[7.0, 3]])
    x, y = torch.tensor([[0.0, 1]]), torch.tensor([[3.5]])
    path = export(module, x, tmp_path / "model.pt2")
    flips = {}
    for method in ("best", "plain"):
        options = {"weights_only": True, "weight_bits": 4, "freeze_observers_after": 0}
        trainer = Trainer(Quantizer(path, method=method, **options), loss="mse")
        goal = y if method == "best" else y * 7 / 7.5
        values = []
        for _ in range(60):
            trainer.step(x, goal, rate=0.05)
            state = trainer.state()
            values.append(round(state["model/weight"][0, 1].item(), 4))
        rises = torch.tensor(values).diff() > 0
        flips[method] = (rises[1:] != rises[:-1]).sum().item()
    assert 1 <= flips["best"] <= 5 < 30 < flips["plain"]


def test_a_checkpoint_brings_its_own_plan(tmp_path):
    module, data = Residual(), batches(4)
    path = export(module, data[0][0], tmp_path / "model.pt2")
    uneven = data[0][0] * torch.tensor([100, 1, 1]).view(3, 1, 1)
    unbroken = Trainer(Quantizer(path, weight_bits=4).calibrate(data[0][0]))
    resumed = Trainer(Quantizer(path, weight_bits=4, check=True, min_snr=45).calibrate(uneven))
    assert resumed.state().keys() != unbroken.state().keys()
    for step, (x, y) in enumerate(data):
        unbroken.step(x, y)
        if step == 1:
            unbroken.write("trainer_checkpoint", "half.checkpoint")
            resumed.write("trainer_resume", "half.checkpoint")
        if step > 1:
            resumed.step(x, y)
    torch.testing.assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)
    plain = Trainer(Quantizer(path, weight_bits=4, method="plain").calibrate(uneven))
    with pytest.raises(TaperError, match="method 'best'"):
        plain.write("trainer_resume", "half.checkpoint")


def test_a_deep_networks_text_is_deflated(tmp_path):
    module, x = sensitive(1, count=40)
    converted = quantized(tmp_path, module, x)
    text = zipfile.ZipFile(converted.path).getinfo("model/models/model.json")
    assert text.compress_size < text.file_size / 8
    assert package.load(converted.path)(x).shape == x.shape
