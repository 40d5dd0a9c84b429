"""Groups and KV caches. PyTorch runs the written files, and the float module is the oracle."""

import pytest
import torch
from torch import nn

import taper as package
from helpers import assert_close, export, run_model, save_inputs, taper, taper_json
from language_models import eager_logits, in_steps, small_model, some_tokens
from quantizing import Converted, Quantizer, TaperError, Trainer, decibels
from ranks import mpirun_json
from test_quantize_accuracy import Right, alike
from test_quantize_check import Net, prepare
from training import save_arrays

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")

WORDS = 8192  # the fewest that make a language model


def perceptron(dtype=torch.float32):
    """Its weights lie both ways, and a few of their columns are far larger than the rest."""
    module = nn.Sequential(nn.Linear(96, 64), nn.GELU(), Right(64, 40))
    with torch.no_grad():
        module[0].weight[:, :4] *= 8
    return module.eval().to(dtype), alike(256, 96).to(dtype)


def quantized(folder, module, x, **options):
    path = export(module, x, folder / "model.pt2")
    return Quantizer(path, **options).calibrate(x).save()


def test_groups_are_the_default_at_4_bits_and_gain_on_channels(tmp_path):
    module, x = perceptron()
    plain = decibels(
        quantized(tmp_path, module, x, weight_bits=4, group_size=0).module(x), module(x)
    )
    converted = quantized(tmp_path, module, x, weight_bits=4)
    assert decibels(converted.module(x), module(x)) > plain + 1
    assert decibels(torch.tensor(run_model(converted.path, x)[0]), converted.module(x)) > 50
    stored = sum(tensor.nbytes for name, tensor in converted.tensors.items() if "bias" not in name)
    assert stored <= (96 * 64 + 64 * 40) * 4.5 / 8 + 64
    assert "float" not in taper("inspect", converted.path, "--stage", "kernels").stderr


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"weight_bits": 8, "group_size": 16}),
        (torch.float32, {"weight_bits": 4, "group_size": 8, "weights_only": True}),
        (torch.bfloat16, {"weight_bits": 4}),
    ],
)
def test_other_groups(tmp_path, dtype, options):
    module, x = perceptron(dtype)
    path = export(module, x, tmp_path / "model.pt2")
    package.quantize(path, x, tmp_path / "out.pt2", check=False, **options)
    converted = Converted(tmp_path / "out.pt2")
    shapes = {codes.shape[1] for codes in converted.codes().values()}
    assert shapes == {options.get("group_size", 32)}
    theirs = converted.module(x).float()
    assert decibels(theirs, module(x).float()) > (38 if options["weight_bits"] == 8 else 20)
    ours = package.load(converted.path)(x).float()
    assert decibels(ours, theirs) > (50 if dtype == torch.float32 else 35)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--group-size", 12), "a multiple of 8"),
        (("--group-size", 32, "--per-tensor"), "not with --per-tensor"),
        (("--group-size", 32, "--preset", "xnnpack"), "the x86 --preset"),
        (("--kv-bits", 4), "16|8|32"),
    ],
)
def test_wrong_usage(tmp_path, flags, words):
    result = taper(
        "quantize", "m.pt2", "--weights-only", "-o", tmp_path / "o.pt2", *flags, status=2
    )
    assert words in result.stderr


def test_training_starts_from_the_groups_and_deploys_what_it_trained(tmp_path):
    module, x = perceptron()
    quantizer = Quantizer(export(module, x, tmp_path / "model.pt2"), weight_bits=4).calibrate(x)
    calibrated = quantizer.save()
    codes, before = calibrated.codes(), calibrated.module(x).detach()
    assert any(
        (tensor < 0).any() for name, tensor in calibrated.tensors.items() if "scales" in name
    )
    trainer, y = Trainer(quantizer, loss="mse", optimizer="adamw"), module(x).detach().flip(1)
    first = trainer.step(x, y, rate=0)
    assert first == pytest.approx(nn.functional.mse_loss(before, y).item(), rel=2e-3)
    assert all(torch.equal(own, codes[name]) for name, own in trainer.save().codes().items())
    for _ in range(60):
        trainer.step(x, y, rate=3e-3)
    trainer.step(x, y, rate=0)
    last = trainer.step(x, y, rate=0)
    assert last < first / 2
    deployed = nn.functional.mse_loss(trainer.save().module(x), y).item()
    assert deployed == pytest.approx(last, rel=0.05)


def test_a_checkpoint_of_another_group_size_is_refused_by_name(tmp_path):
    module, x = perceptron()
    path = export(module, x, tmp_path / "model.pt2")
    usual, short = (
        Trainer(Quantizer(path, weight_bits=4, **options).calibrate(x), loss="mse")
        for options in ({}, {"group_size": 16})
    )
    for writer, reader, stored in ((usual, short, "default"), (short, usual, "16")):
        writer.write("trainer_checkpoint", "run.checkpoint")
        with pytest.raises(TaperError, match=f"trained with group_size '{stored}'"):
            reader.write("trainer_resume", "run.checkpoint")


def test_kv_bits_says_when_it_finds_no_cache(tmp_path):
    job = prepare(tmp_path, *perceptron())
    assert "--kv-bits changes nothing" in taper(*job.command, "--kv-bits", 8).stderr


def test_verify_explains_codes_that_round_the_other_way(tmp_path):
    module, x = nn.Sequential(nn.RMSNorm(96), nn.Linear(96, 8)), torch.randint(127, (64, 96)) + 0.5
    x[:, ::32] = 127  # so that the others lie halfway between two codes
    path = quantized(tmp_path, module.eval(), x, weight_bits=4).path
    result = taper("verify", path, *save_inputs(x, tmp_path), status=1)
    assert "up to 1 apart. A value near a tie" in result.stderr


def deep_and_wide():
    """Its Hessians are more than are kept at once."""

    def forward(net, x):
        for up, down in zip(net.ups, net.downs, strict=True):
            x = x + down(up(x).relu())
        return x

    ups = nn.ModuleList(nn.Linear(32, 1536) for _ in range(6))
    downs = nn.ModuleList(nn.Linear(1536, 32) for _ in range(6))
    return Net(forward, ups=ups, downs=downs).eval(), alike(90, 32)


def test_a_few_layers_at_a_time_give_what_one_pass_does(tmp_path):
    module, x = deep_and_wide()
    job = prepare(tmp_path, module, x)
    taper(*job.command, "--weight-bits", 4, "--no-check", "--batch", 64)
    ours = Converted(job.out).module(x)
    whole = Quantizer(job.model, weight_bits=4).calibrate(*x.split(64)).save().module(x)
    assert decibels(ours, module(x)) == pytest.approx(decibels(whole, module(x)), abs=1)
    nearest = Quantizer(job.model, weight_bits=4, weights_only=True).save().module(x)
    assert decibels(ours, module(x)) > decibels(nearest, module(x)) + 3


@pytest.mark.full(seconds=15)
def test_ranks_go_through_the_layers_together(tmp_path):
    job = prepare(tmp_path, *deep_and_wide())
    codes = []
    for count in (1, 2):
        mpirun_json(count, *job.command, "--weight-bits", 4, "--no-check", "--batch", 32)
        codes.append(Converted(job.out).codes())
    assert all((own == codes[1][name]).float().mean() > 0.95 for name, own in codes[0].items())


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    torch.manual_seed(0)
    model = small_model("llama", hidden_size=64, vocab_size=WORDS, initializer_range=0.15)
    package.export(model, folder / "model.pt2", context=40)
    data = save_arrays(folder / "data.npz", tokens=torch.randint(1, WORDS, (24, 32)))
    return model, folder / "model.pt2", data


@pytest.mark.parametrize("bits", [pytest.param(16, marks=pytest.mark.full(seconds=8)), 8])
def test_a_narrow_cache_in_both_runtimes(language, tmp_path, bits):
    model, path, data = language
    flags = ("--kv-bits", 8) if bits == 8 else ()
    result = taper("quantize", path, "--data", data, "-o", tmp_path / "out.pt2", *flags)
    assert "changes nothing" not in result.stderr
    converted, decoder = Converted(tmp_path / "out.pt2"), package.load(tmp_path / "out.pt2")
    assert converted.tensors["keys_0"].dtype == {16: torch.float16, 8: torch.int8}[bits]
    tokens, steps = some_tokens(40), [9, 1, 1, 27]
    ours, places = in_steps(decoder, tokens[:, :38], steps)
    assert_close(ours, eager_logits(model, tokens)[:, places], 0.06)
    with torch.no_grad():
        assert_close(ours, in_steps(converted.module, tokens[:, :38], steps)[0], 0.03)
    with pytest.raises(package.Error, match="the KV cache is full, as it holds 40 tokens"):
        decoder(tokens[:, :3])
    assert_close(decoder(tokens[:, 38:]), eager_logits(model, tokens)[:, -1], 0.06)


def test_the_weights_that_add_most_divergence_get_8_bits(language, tmp_path):
    _, path, data = language
    command = "quantize", path, "--data", data, "-o", tmp_path / "out.pt2", "--weight-bits", 4
    narrow = taper_json(*command, "--no-check")
    report = taper_json(*command)
    assert report["divergence"] < 0.7 * narrow["divergence"]
    assert any("divergence" in (layer["widened"] or "") for layer in report["layers"])
    tables = [name for name in Converted(tmp_path / "out.pt2").tensors if name.endswith("_codes")]
    assert len(tables) == 2 * 7 + 1, "the head's weight is the embedding's"
