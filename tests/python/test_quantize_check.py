"""No ruined model is written: by the command, the C API or the package. PyTorch is the oracle."""

import json
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import taper as package
from helpers import TAPER, export, relative_error, taper, taper_json
from quantizing import Converted, Quantizer, TaperError, Trainer, decibels
from ranks import mpirun, mpirun_json
from training import ANY_BATCH, assert_says, evaluate, save_arrays

pytestmark = pytest.mark.filterwarnings("ignore::taper.Note")
PLAIN = {"method": "plain"}


class Net(nn.Module):
    """A function of its layers and one input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def prepare(folder, module, x, y=None, rows=None):
    """With `rows`, the export is static."""
    shapes = None if rows else ANY_BATCH
    model = export(module.eval(), x[: rows or 2].clone(), folder / "m.pt2", dynamic_shapes=shapes)
    data = save_arrays(folder / "data.npz", x=x, **({} if y is None else {"y": y}))
    out = folder / "out.pt2"
    command = "quantize", model, "--data", data, "-o", out
    return SimpleNamespace(model=model, data=data, out=out, command=command)


def prepare_plainly(*arguments, **options):
    """The default method would mend these models, and leave nothing to refuse."""
    job = prepare(*arguments, **options)
    job.command += "--method", "plain"
    return job


def refusal(job, *flags):
    result = taper(*job.command, *flags, status=1)
    assert not job.out.exists() and not list(job.out.parent.glob("*.tmp")) and not result.stdout
    assert_says(result, "nothing is written", "--skip", "--no-check")
    return result


def costliest(text):
    return re.search(r"cost most \(.*?\): '(.*?)'", text)[1]


def table(rows=64, outputs=3):
    """One column is in the tens of thousands, and matters no more than the others."""
    module = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))
    module[0].weight.data[:, 0] /= 3e4
    return module, torch.randn(rows, 6) * torch.tensor([3e4, 1, 1, 1, 1, 1])


def sound(rows=64, outputs=3):
    module = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, outputs))
    return module, torch.randn(rows, 6)


def test_a_table_with_a_huge_column_is_refused_and_the_advice_mends_it(tmp_path):
    module, x = table()
    job = prepare_plainly(tmp_path, module, x)
    assert costliest(refusal(job).stderr) == "0"
    job.out.write_text("an older file")
    taper(*job.command, "--report", tmp_path / "page.html", status=1)
    assert job.out.read_text() == "an older file" and not (tmp_path / "page.html").exists()

    report = taper_json(*job.command, "--no-check")
    assert decibels(Converted(job.out).module(x), module(x)) < 10 and "SNR" in report["warning"]
    assert taper_json(*job.command, "--skip", "0")["warning"] is None
    assert decibels(Converted(job.out).module(x), module(x)) > 30


def detector():
    def forward(net, x):
        return torch.cat([net.boxes(x).sigmoid() * 640, net.scores(x).sigmoid()], 1)

    module = Net(forward, boxes=nn.Linear(6, 4), scores=nn.Linear(6, 40))
    return module, torch.randn(64, 6), "xnnpack", "output 0 at 4 to 43 along axis 1", "cat"


def second_head():
    head, x = table()
    module = Net(lambda net, x: (net.first(x), net.second(x)), first=nn.Linear(6, 2), second=head)
    return module, x, "x86", "output 1", "second.0"


def choice():
    head, x = table(outputs=5)
    return (
        Net(lambda net, x: net.head(x).argmax(1), head=head),
        x,
        "x86",
        "behind output 0",
        "head.0",
    )


def offsets():
    """The outputs' means differ, and are most of their power."""
    module, x = table()
    module[2].bias.data += torch.tensor([20, 30, 45])
    return module, x, "x86", "less its mean", "0"


def masked():
    def forward(net, x):
        return net.scores(x) + -1e4 * (x > 0.5)

    return (
        Net(forward, scores=nn.Linear(6, 6)),
        torch.randn(64, 6),
        "xnnpack",
        "size is under",
        "add",
    )


@pytest.mark.parametrize("case", [detector, second_head, choice, offsets, masked])
def test_every_output_and_every_part_is_judged(case, tmp_path):
    module, x, preset, words, layer = case()
    job = prepare_plainly(tmp_path, module, x)
    result = refusal(job, "--preset", preset)
    assert_says(result, words)
    assert costliest(result.stderr) == layer
    taper(*job.command, "--preset", preset, "--skip", layer)


def test_the_costliest_layers_are_found_among_many(tmp_path):
    """As in a depthwise net, or a language model: a few channels are far larger than the rest."""
    module = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(13)))
    for layer in module:
        nn.init.orthogonal_(layer.weight)
    for index, factor in ((4, 400), (10, 40)):
        module[index - 1].weight.data[0] *= factor
        module[index].weight.data[:, 0] /= factor
    result = refusal(prepare_plainly(tmp_path, module, torch.randn(64, 8)))
    assert re.findall(r"'(\d+)' \(", result.stderr)[:2] == ["4", "10"]


def test_small_probabilities_and_faint_features_are_no_parts(tmp_path):
    def forward(net, x):
        return (8 * net.scores(x) + net.rarity).softmax(1), (net.features(x) - 1).relu()

    rarity = torch.tensor([0, 0, 0, 0, -20.0])
    module = Net(forward, scores=nn.Linear(6, 5), features=nn.Linear(6, 256), rarity=rarity)
    report = taper_json(*prepare(tmp_path, module, torch.randn(24, 6)).command)
    assert report["least_snr_db"] > 20


def test_a_score_that_is_small_by_chance_is_no_part(tmp_path):
    module, x = sound(1, outputs=10)
    module[2].bias.data[3] -= module(x)[0, 3].item() + 1e-4
    assert taper_json(*prepare(tmp_path, module, x, rows=1).command)["least_snr_db"] > 30


def test_it_is_judged_on_samples_that_calibration_did_not_see(tmp_path):
    module, x = sound(200)
    job = prepare_plainly(tmp_path, module, x)
    report = taper_json(*job.command)
    keys = "calibration_samples", "compared_samples", "held_out"
    assert [report[key] for key in keys] == [150, 50, True]
    assert "which it was not calibrated on" in taper(*job.command).stdout
    job.out.unlink()
    # Ranges from one small sample suit that sample, and clip the others.
    x *= 0.01
    x[::7] *= 200
    save_arrays(job.data, x=x)
    assert_says(refusal(job, "--calibration-samples", 1), "on 199 samples")
    with pytest.raises(package.Error, match="nothing is written"):
        package.quantize(
            job.model, x[1:], job.out, calibration_samples=4, batch=4, shuffle=False, **PLAIN
        )
    quantizer = Quantizer(job.model, check=True, **PLAIN).calibrate(x[1:5])
    quantizer.save()
    with pytest.raises(TaperError, match="on 195 samples"):
        quantizer.validate(x[5:]).save()


def narrow_choices(rows):
    """The scores keep a high SNR, but two classes are so close that rounding swaps them."""
    module, x = sound(rows)
    module[2].weight.data[1] = module[2].weight.data[0] + 1e-3 * torch.randn(16)
    module[2].bias.data[1] -= (module(x)[:, 1] - module(x)[:, 0]).mean().item()
    module[2].bias.data[2] = -2
    return module, x, module(x).argmax(1)


def test_the_bounds(tmp_path):
    job = prepare_plainly(tmp_path, *narrow_choices(120))
    report = taper_json(*job.command, "--no-check")
    drop = 100 * (report["float"]["accuracy"] - report["quantized"]["accuracy"])
    assert drop > 10 and report["least_snr_db"] > 30
    job.out.unlink()
    assert_says(refusal(job), "accuracy falls from 100.00%", "--max-drop")
    assert_says(refusal(job, "--max-drop", drop - 0.1), "accuracy falls")
    loose = "--max-drop", drop + 0.1
    assert_says(refusal(job, *loose, "--min-snr", report["least_snr_db"] + 0.1), "--min-snr")
    taper(*job.command, *loose, "--min-snr", report["least_snr_db"] - 0.1)
    assert_says(taper(*job.command, *loose, "--no-check", status=2), "--no-check turns off")
    save_arrays(job.data, x=np.load(job.data)["x"])
    assert_says(taper(*job.command, *loose, status=1), "--max-drop", "labels")


def test_a_drop_that_chance_explains_passes(tmp_path):
    module, x, y = narrow_choices(120)
    job = prepare_plainly(tmp_path, module, x, y)
    taper(*job.command, "--no-check")
    is_right = Converted(job.out).module(x).argmax(1) == y
    few = torch.cat([is_right.nonzero()[:18, 0], (~is_right).nonzero()[:2, 0]])
    val = save_arrays(tmp_path / "val.npz", x=x[few], y=y[few])
    assert taper_json(*job.command, "--val", val)["quantized"]["accuracy"] == 0.9


def test_a_close_fit_to_real_targets_must_stay_close(tmp_path):
    """The huge column explains most of the output, but not all."""
    module, x = nn.Linear(6, 1), torch.randn(64, 6) * torch.tensor([400, 1, 1, 1, 1, 1])
    module.weight.data = torch.tensor([[0.0094, 0.3, 0.3, -0.3, 0.3, -0.3]])
    job = prepare_plainly(tmp_path, module, x, module(x).detach() + 0.02 * torch.randn(64, 1))
    assert_says(refusal(job), "mean squared error rises")
    assert taper_json(*job.command, "--min-snr", 10)["output_snr_db"] < 20


def test_a_language_model_is_judged_by_its_predictions(tmp_path):
    """Its scores keep a fair SNR, but are so sharp that the noise moves the likeliest words."""
    module = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 8192, bias=False))
    module[1].weight.data *= 20
    tokens = torch.randint(50, (8, 5))
    job = prepare_plainly(tmp_path, module, tokens)
    flags = "--weights-only", "--weight-bits", 4
    said = re.search(r"KL divergence of its predictions is ([\d.]+)", refusal(job, *flags).stderr)
    assert taper_json(*job.command, *flags, "--min-snr", 10)["least_snr_db"] > 15
    exact, rounded = (net(tokens).log_softmax(2) for net in (module, Converted(job.out).module))
    divergence = (exact.exp() * (exact - rounded)).sum(2).mean().item()
    assert float(said[1]) == pytest.approx(divergence, abs=0.01)
    taper(*job.command, "--weights-only")


def test_without_data_weights_must_be_sound_and_of_8_bits(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    module[2].weight.data *= 1e-4  # under half of XNNPACK's least scale
    job = prepare(tmp_path, module, torch.randn(40, 8))
    job.command = "quantize", job.model, "--weights-only", "-o", job.out
    assert_says(refusal(job, "--preset", "xnnpack"), "in 1 layer: '2'")
    assert_says(taper(*job.command, "--weight-bits", 4, status=1), "--data", "--no-check")
    with pytest.raises(package.Error, match="only data can tell"):
        package.quantize(job.model, None, job.out, weights_only=True, weight_bits=4)
    assert not job.out.exists()
    taper(*job.command)
    taper(*job.command, "--preset", "xnnpack", "--skip", 2)
    taper(*job.command, "--weight-bits", 4, "--no-check")


def test_4_bit_weights_are_judged_by_data(tmp_path):
    module, x = sound()
    job = prepare_plainly(tmp_path, module, x)
    flags = "--weights-only", "--weight-bits", 4
    taper(*job.command, *flags)
    module[0].weight.data[:, 0] *= 50  # which takes all the codes
    x[:, 0] /= 50
    job = prepare_plainly(tmp_path, module, x)
    job.out.unlink()
    assert costliest(refusal(job, *flags).stderr) == "0"
    with pytest.raises(package.Error, match="'0'"):
        package.quantize(job.model, x, job.out, weights_only=True, weight_bits=4, **PLAIN)


def test_the_library_and_the_package_have_the_same_judge(tmp_path):
    module, x = table()
    job = prepare_plainly(tmp_path, module, x)
    with pytest.raises(TaperError, match="check=false") as refused:
        Quantizer(job.model, check=True, **PLAIN).calibrate(x).save()
    assert costliest(str(refused.value)) == "0"
    with pytest.raises(package.Error, match="min_snr"):
        package.quantize(module, iter(x.split(16)), job.out, **PLAIN)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "m.pt2"]
    package.quantize(job.model, x, job.out, check=False, **PLAIN)
    package.quantize(job.model, x, job.out, min_snr=0, **PLAIN)

    module, x, y = narrow_choices(120)
    job = prepare_plainly(tmp_path, module, x)
    with pytest.raises(package.Error, match="accuracy falls"):
        package.quantize(job.model, (x, y), job.out, **PLAIN)
    package.quantize(job.model, (x, y), job.out, max_drop=60, **PLAIN)
    with pytest.raises(TaperError, match="out of range"):
        Quantizer(job.model, check=True, **PLAIN).validate(x, y + 3)


def test_training_that_ends_worse_gives_way_to_its_calibration(tmp_path):
    module, x = sound()
    y = module(x).argmax(1)
    job = prepare(tmp_path, module, x, y)
    taper(*job.command)
    calibrated = job.out.read_bytes()
    flags = "--steps", 2, "--optimizer", "sgd", "--lr", 300
    report = taper_json(*job.command, *flags)
    assert report["kept_calibration"] and "worse than calibration alone" in report["warning"]
    assert job.out.read_bytes() == calibrated
    assert not list(tmp_path.glob("*.checkpoint"))
    assert "--resume --no-check" in taper(*job.command, *flags, "--checkpoint-every", 1).stdout
    unchecked = taper_json(*job.command, *flags, "--resume", "--no-check")
    assert unchecked["quantized"]["loss"] > report["quantized"]["loss"]

    with pytest.warns(package.Note, match="worse than calibration alone"):
        package.quantize(job.model, (x, y), job.out, steps=2, optimizer="sgd", lr=300)
    assert decibels(Converted(job.out).module(x), module(x)) > 30
    trainer = Trainer(Quantizer(job.model, check=True).calibrate(x))
    trainer.step(x, y, 300)
    assert decibels(trainer.save().module(x), module(x)) > 30


@pytest.mark.parametrize("regresses", [False, True])
def test_training_may_move_an_output_towards_its_labels(regresses, tmp_path):
    module, x = sound()
    y = 2 * x[:, :3] if regresses else x[:, :3].argmax(1)
    job = prepare(tmp_path, module, x, y)
    report = taper_json(*job.command, "--steps", 30, "--lr", 0.03)
    assert not report["kept_calibration"] and report["output_snr_db"] < 5
    assert evaluate(job.out, job.data)["loss"] < report["float"]["loss"] / 2


def test_a_refusal_keeps_what_was_trained(tmp_path):
    module, x = table()
    y = module(x).detach()
    job = prepare_plainly(tmp_path, module, x, y)
    flags = "--steps", 2, "--lr", 1e-9
    assert_says(refusal(job, *flags), "out.pt2.checkpoint holds step 2")
    taper(*job.command, *flags, "--resume", "--no-check")
    resumed = job.out.read_bytes()
    taper(*job.command, *flags, "--no-check")
    assert job.out.read_bytes() == resumed

    options = {"steps": 2, "lr": 1e-9, **PLAIN}
    for _ in range(2):
        with pytest.raises(package.Error, match="resume=true"):
            package.quantize(job.model, (x, y), job.out, **options)
    assert (tmp_path / "out.pt2.checkpoint.old").exists()
    assert not package.quantize(
        job.model, (x, y), job.out, resume=True, check=False, **options
    ).losses
    resumed = job.out.read_bytes()
    package.quantize(job.model, (x, y), job.out, check=False, **options)
    assert job.out.read_bytes() == resumed and not list(tmp_path.glob("*.checkpoint"))


def test_ranks_reach_the_verdict_of_one_process(tmp_path):
    module, x, preset, words, layer = detector()
    job = prepare_plainly(tmp_path, module, x[:50])
    flags = "--preset", preset, "--batch", 16
    refused = mpirun(2, *job.command, *flags, status=None)
    assert_says(refused, words)
    assert costliest(refused.stderr) == layer and not job.out.exists()
    one, two = (mpirun_json(count, *job.command, *flags, "--skip", layer) for count in (1, 2))
    assert two["least_snr_db"] == pytest.approx(one["least_snr_db"], abs=1e-3)


def test_a_file_means_success(tmp_path):
    job = prepare(tmp_path, *sound())
    assert_says(taper(*job.command, "--report", "/dev/full", status=1), "/dev/full")
    with open("/dev/full", "w") as full:
        result = subprocess.run([TAPER, *job.command], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1 and b"standard output" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "m.pt2"]


def test_a_last_batch_that_the_model_refuses_stops_no_door(tmp_path):
    """Its one sample would lose its axis."""
    module, x = Net(lambda net, x: net.read(x).squeeze(), read=nn.Linear(4, 1)), torch.randn(33, 4)
    y = torch.randn(33)
    job = prepare(tmp_path, module, x, y)
    taper(*job.command)
    for data in ((x,), (x, y)):
        package.quantize(job.model, data, job.out)
        assert decibels(Converted(job.out).module(x), module(x)) > 30
    x[-1] = torch.nan
    with pytest.raises(package.Error, match="NaN"):
        package.quantize(job.model, (x,), job.out, shuffle=False)


def through(module, x, rows):
    with torch.no_grad():
        return torch.cat([module(batch) for batch in x.split(rows)])


def accumulator():
    def forward(net, x):
        net.total.add_(net.step(x).relu().detach())
        return net.read(net.total)

    return Net(forward, step=nn.Linear(4, 8), read=nn.Linear(8, 3), total=torch.zeros(2, 8))


def test_state_builds_up_through_calibration_and_judging(tmp_path):
    """The last batch is short."""
    module, x = accumulator(), torch.randn(281, 4)
    job = prepare(tmp_path, module, x, rows=2)
    x = torch.cat([x, x[-1:]])
    expected = through(module, x, 2)[:-1]

    def snr_of(path):
        return decibels(through(Converted(path).module, x, 2)[:-1], expected)

    report = taper_json(*job.command)
    assert (
        report["output_snr_db"] == pytest.approx(snr_of(job.out), abs=0.5) and snr_of(job.out) > 30
    )
    package.quantize(job.model, x[:-1], job.out)
    assert snr_of(job.out) > 30
    assert snr_of(Quantizer(job.model, check=True).calibrate(*x[:-1].split(2)).save().path) > 30

    assert taper_json(*job.command, "--state", "reset")["output_snr_db"] > 30 > 3 > snr_of(job.out)
    package.quantize(job.model, x[:-1], job.out, state="reset")
    assert snr_of(job.out) < 3
    job.out.unlink()
    assert (
        costliest(refusal(job, "--calibration-samples", 20, "--no-mixed-precision").stderr)
        == "read"
    )


def test_training_does_not_start_from_the_range_of_an_empty_state(tmp_path):
    def forward(net, x):
        y = net.read(net.last.clone()) + net.step(x)
        net.last.copy_(x)
        return y

    module = Net(forward, step=nn.Linear(4, 3), read=nn.Linear(4, 3), last=torch.zeros(8, 4))
    x = torch.rand(64, 4)
    job = prepare(tmp_path, module, x, torch.randint(3, (64,)), rows=8)
    taper(*job.command, "--steps", 2, "--no-check")
    assert decibels(through(Converted(job.out).module, x, 8), through(module, x, 8)) > 25


@pytest.mark.parametrize("state", ["carry", "reset"])
def test_training_leaves_the_files_own_state(state, tmp_path):
    def forward(net, x):
        y, (hidden, cell) = net.lstm(x, (net.hidden.clone(), net.cell.clone()))
        net.hidden.copy_(hidden.detach())
        net.cell.copy_(cell.detach())
        return net.read(y[:, -1])

    first = {"hidden": torch.randn(1, 2, 8), "cell": torch.randn(1, 2, 8)}
    parts = {"lstm": nn.LSTM(4, 8, batch_first=True), "read": nn.Linear(8, 3)}
    module = Net(forward, **parts, **{name: value.clone() for name, value in first.items()})
    x, y = torch.randn(16, 3, 4), torch.randint(3, (16,))
    job = prepare(tmp_path, module, x, y, rows=2)
    result = taper(*job.command, "--epochs", 2, "--lr", 0.01, "--state", state, "--json")
    assert not json.loads(result.stdout)["kept_calibration"]
    other = tmp_path / "package.pt2"
    package.quantize(job.model, (x, y), other, epochs=2, lr=0.01, state=state, check=False)
    for written in map(Converted, (job.out, other)):
        assert all(torch.equal(written.tensors[name], value) for name, value in first.items())
        assert (
            relative_error(written.tensors["read.bias"].detach(), module.read.bias.detach()) > 0.01
        )
