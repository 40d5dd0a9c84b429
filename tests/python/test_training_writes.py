"""Training models that write to their own tensors, and models whose gradient an export has lost."""

import zlib

import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import taper as package
from helpers import assert_close, both_forms, export, randomize_norms, run_model, taper, taper_json
from test_gradients import train
from training import assert_says, evaluate, save_arrays
from training import train as train_command

BATCH, WIDTH = 4, 6
SGD = ("--optimizer", "sgd", "--lr", 0.1, "--batch", BATCH)


class Around(nn.Module):
    """A function between two linear layers. It is given the module, which holds the parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


class SideBySide(nn.ModuleDict):
    def forward(self, x):
        return torch.cat([module(x).flatten(1) for module in self.values()], 1)


def assert_trains_as_eager(folder, path, model, x, *flags, accumulate=1, decay=0.0):
    shape = taper_json("inspect", path)["outputs"][0]["shape"]
    y = torch.randn(len(x), *shape[1:])
    flags += ("--accumulate", accumulate, "--weight-decay", decay)
    state = train(folder, path, x, y, *SGD, *flags)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=decay)
    for index, (batch, labels) in enumerate(zip(x.split(BATCH), y.split(BATCH), strict=True)):
        (functional.mse_loss(model(batch), labels) / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    for name, value in model.state_dict().items():
        assert_close(state[name], value, 2e-5, name)


def bounded(m, h):
    with torch.no_grad():
        m.gain.clamp_(0.9, 1.1)
        m.last.weight[:2].mul_(0.5)
        m.idle.add_(1)
    return h * m.gain


def rounded_in_place(m, h):
    with torch.no_grad():
        h[:, 1:].mul_(4).floor_().div_(4)
    h.detach()[:, 0].clamp_(max=0)
    return h


def centered(m, h):
    with torch.no_grad():
        center = m.center.lerp_(h.mean(0), 0.5)
    return h - center


def vector_quantized(m, h):
    """A codebook of moving averages."""
    chosen = functional.one_hot(torch.cdist(h, m.codes).argmin(1), len(m.codes)).float()
    codes = chosen @ m.codes
    with torch.no_grad():
        m.counts.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
        m.sums.mul_(0.9).add_(chosen.t() @ h, alpha=0.1)
        m.codes.copy_(m.sums / m.counts[:, None])
    return h + (codes - h).detach()


def taught(m, h):
    with torch.no_grad():
        m.teacher.weight.lerp_(m.last.weight, 0.25)
        target = m.norm(m.teacher(h))
    return h * target


def writers():
    codes = torch.randn(3, WIDTH)
    codebook = {"codes": codes, "sums": codes.clone(), "counts": torch.ones(3)}
    gain, idle = nn.Parameter(torch.rand(WIDTH) + 0.5), nn.Parameter(torch.zeros(2))
    return SideBySide(
        {
            "spectral": parametrizations.spectral_norm(nn.Linear(WIDTH, 3)),
            "old_spectral": nn.utils.spectral_norm(nn.Linear(WIDTH, 3)),
            "weight_norm": parametrizations.weight_norm(nn.Linear(WIDTH, 3)),
            "old_weight_norm": nn.utils.weight_norm(nn.Linear(WIDTH, 3)),
            "bounded": Around(bounded, gain=gain, idle=idle),
            "rounded": Around(rounded_in_place),
            "centered": Around(centered, center=nn.Buffer(torch.zeros(WIDTH))),
            "codebook": Around(vector_quantized, **{k: nn.Buffer(v) for k, v in codebook.items()}),
            "taught": Around(taught, teacher=nn.Linear(WIDTH, WIDTH), norm=nn.BatchNorm1d(WIDTH)),
            "twice": Around(lambda m, h: m.norm(h) * m.norm(h), norm=nn.BatchNorm1d(WIDTH)),
            "number": Around(lambda m, h: h * h.mean().item()),
        }
    )


@pytest.mark.parametrize("accumulate", [1, 2])
def test_writes_without_gradients(accumulate, tmp_path):
    model, x = writers(), torch.randn(4 * BATCH, WIDTH)
    path = export(model, x[:BATCH].clone(), tmp_path / "model.pt2")
    assert_trains_as_eager(tmp_path, path, model, x, accumulate=accumulate, decay=0.1)


def spectral_norms():
    """Of both kinds, with vectors that are far off."""
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
    model = nn.Sequential(
        parametrizations.spectral_norm(layers[0]),
        nn.utils.spectral_norm(layers[1], n_power_iterations=2),
    )
    layers[0].parametrizations.weight.original.data.normal_()
    return model


def test_spectral_norm_iterates_only_in_train_mode(tmp_path):
    """Also in the file that training writes, and when that is trained again."""
    model, x = spectral_norms(), torch.randn(BATCH, WIDTH)
    path, written = export(model, x, tmp_path / "model.pt2"), tmp_path / "out.pt2"
    assert_close(run_model(path, x, "--mode", "eval")[0], model.eval()(x))
    data = save_arrays(tmp_path / "first.npz", x=x.numpy(), y=x.numpy())
    train_command(path, data, written, *SGD)
    functional.mse_loss(model.train()(x), x).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    assert_close(torch.export.load(written).module()(x), model.eval()(x))
    assert_close(run_model(written, x)[0], model(x))
    assert_trains_as_eager(tmp_path, written, model.train(), x)


def test_spectral_norm_iterates_at_another_batch_than_the_exports(tmp_path):
    model, x = spectral_norms(), torch.randn(2 * BATCH + 2, WIDTH)
    path = export(model, x[:BATCH], tmp_path / "model.pt2")
    assert_trains_as_eager(tmp_path, path, model, x)


def test_a_decomposed_spectral_norm_follows_the_mode(tmp_path):
    norms, x = spectral_norms(), torch.randn(BATCH, WIDTH)
    model = Around(lambda m, h: m.norms(m.norms(h)), norms=norms)
    path = export(model, x[:2], tmp_path / "model.pt2", decomposed=True)
    with pytest.raises(package.Error, match="--mode eval"):
        package.load(path)
    for mode in ("eval", "exported"):
        loaded = package.load(path, mode=mode, resize=True, input_shapes=[x.shape])
        for _ in range(2):
            assert_close(loaded(x), model.train(mode == "exported")(x))
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=x.numpy())
    assert_says(train_command(path, data, tmp_path / "out.pt2", status=1), "run_decompositions()")


def test_quantizing_leaves_out_what_only_training_computes(tmp_path):
    model, x = (
        through(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
        torch.randn(8, WIDTH),
    )
    path, output = export(model, x, tmp_path / "model.pt2"), tmp_path / "int8.pt2"
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=x.numpy())
    taper("quantize", path, "--data", data, "--steps", 1, "--lr", 0, "--no-check", "-o", output)
    assert_close(run_model(output, x)[0], model.eval()(x), 0.05)


def test_a_written_parameter_of_16_bits_keeps_small_updates(tmp_path):
    class Bounded(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([1.0, 8.0], dtype=torch.bfloat16))

        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(max=4)
            return x + self.weight

    x, y = torch.zeros(64, 2), torch.tensor([2.0, 4.0]).repeat(64, 1)
    path = export(Bounded(), x[:1].clone(), tmp_path / "model.pt2")
    state = train(tmp_path, path, x, y, "--optimizer", "sgd", "--lr", 0.001, "--batch", 1)
    assert state["weight"].tolist() == [1.0625, 4.0]  # 2 - 0.999 ** 64, rounded


def test_a_checkpoint_may_lack_what_training_once_left_alone(tmp_path):
    def function(m, h):
        return m.norm(bounded(m, h).view(-1, 2, 3)).flatten(1)

    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    parts = {name: nn.Parameter(torch.ones(WIDTH)) for name in ("gain", "idle")}
    x, stored = torch.randn(BATCH, WIDTH), tmp_path / "state"
    path = export(Around(function, norm=norm, **parts), x, tmp_path / "model.pt2")
    flags = ("--batch", BATCH, "--checkpoint", stored)
    train(tmp_path, path, x, x, *flags)
    with safetensors.safe_open(stored, "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    for name in [name for name in tensors if "moment/gain" in name or "/norm." in name]:
        part = zlib.crc32(name.encode() + b"\0" + tensors.pop(name).tobytes())
        metadata["checksum"] = str((int(metadata["checksum"]) - part) % 2**32)
    assert len(names) - len(tensors) == 5
    safetensors.numpy.save_file(tensors, stored, metadata)
    train(tmp_path, path, x, x, *flags, "--epochs", 2, "--resume")
    assert safetensors.numpy.load_file(stored)["count/updates"] == 2


def test_two_results_of_a_region_still_share_memory(tmp_path):
    def function(x):
        with torch.no_grad():
            whole = x * 2
            row = whole[0]
        row.add_(1)
        return whole

    x = torch.randn(2, 3)
    assert_close(run_model(export(function, x, tmp_path / "model.pt2"), x)[0], function(x))


@both_forms
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_instance_norm_keeps_running_statistics(training, decomposed, tmp_path):
    norm = nn.InstanceNorm1d(3, affine=True, momentum=0.3, track_running_stats=True)
    model = randomize_norms(nn.Sequential(nn.Conv1d(3, 3, 1), norm)).train(training)
    x = torch.randn(2 * BATCH, 3, 5) + 2
    path = export(model, x[:BATCH].clone(), tmp_path / "model.pt2", decomposed)
    data = save_arrays(tmp_path / "test.npz", x=x.numpy(), y=x.numpy())
    expected = functional.mse_loss(model.eval()(x), x).item()
    assert evaluate(path, data, "--batch", BATCH)["loss"] == pytest.approx(expected, rel=1e-4)
    train_command(path, data, tmp_path / "written.pt2", *SGD, "--lr", 0, "--no-shuffle")
    for batch in x.split(BATCH):
        model.train()(batch)
    assert_trains_as_eager(tmp_path, tmp_path / "written.pt2", model, x)


def test_an_instance_norm_in_eval_mode_among_layers_that_train_stays_frozen(tmp_path):
    norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True).eval()
    model, x = randomize_norms(nn.Sequential(nn.BatchNorm1d(3), norm)), torch.randn(BATCH, 3, 5)
    assert_trains_as_eager(tmp_path, export(model, x, tmp_path / "model.pt2"), model, x)


def statistics(training, view):
    def function(m, h):
        return functional.batch_norm(h, view(m.mean), view(m.variance), training=training)

    mean, variance = nn.Buffer(torch.zeros(2 * WIDTH)), nn.Buffer(torch.ones(2 * WIDTH))
    return Around(function, mean=mean, variance=variance).train(training)


def test_a_batch_norm_updates_no_buffer_through_a_copy(tmp_path):
    model, x = statistics(True, lambda s: s[:WIDTH].clone()), torch.randn(BATCH, WIDTH)
    assert_trains_as_eager(tmp_path, export(model, x, tmp_path / "model.pt2"), model, x)


def function_of(forward, backward):
    """An autograd.Function. Its frame must be named as those of real ones are."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient)

    return Custom


ROUND = function_of(torch.round, lambda gradient: gradient)
REVERSE = function_of(lambda x: x, torch.neg)
DOUBLE = function_of(lambda x: x * 2, lambda gradient: gradient * 2)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function.apply(x)


class Plain(Apply):
    def forward(self, x):
        return self.function(x)


class Inheriting(Plain):
    def forward(self, x):
        return super().forward(x) * 2


def through(layer):
    return Around(lambda m, h: m.middle(h), middle=layer)


def written_through_detach(h):
    h.detach().mul_(2)
    return h


def detached_before_a_write(h):
    detached = h.detach()
    return h.mul_(2) + detached


STRAIGHT = "x + (f(x) - x).detach()"
CODES = torch.randn(5, WIDTH)
STEPS = {
    "spike": lambda h: (h > 0).float() * 2 - 1,
    "choice": lambda h: torch.where(h > 0, 1.0, -1.0),
    "cast": lambda h: (h * 4).int().to(h.dtype),
    "quotient": lambda h: h // 0.25,
}
# Each is a model, how it is exported, and what the message says.
REFUSED = {
    "rounding": (through(Plain(torch.round)), {}, ("'middle'", "'first.", STRAIGHT, "--freeze")),
    "sign": (through(Plain(torch.sign)), {}, ("'middle'", STRAIGHT)),
    "spike": (through(Plain(lambda h: (h > 0).float())), {}, ("'middle'", "comparison", STRAIGHT)),
    "codes": (through(Plain(lambda h: CODES[(h @ CODES.T).argmax(1)])), {}, ("index", STRAIGHT)),
    "function_beside_a_path": (
        Around(lambda m, h: h + m.middle(h), middle=Apply(ROUND)),
        {},
        ("'middle'", "autograd.Function", STRAIGHT),
    ),
    **{
        f"{name}_beside_a_path": (
            Around(lambda m, h: h + m.middle(h), middle=Apply(function_of(step, torch.clone))),
            {},
            ("'middle'", "autograd.Function", ".detach()"),
        )
        for name, step in STEPS.items()
    },
    "apply_by_another_name": (
        Around(lambda m, h: h + m.middle(h), middle=Plain(ROUND.apply)),
        {},
        ("'middle'", "autograd.Function"),
    ),
    "reversal": (through(Apply(REVERSE)), {}, ("'middle'", "returns its input")),
    "decomposed_reversal": (through(Apply(REVERSE)), {"decomposed": True}, ("returns its input",)),
    "strict": (through(Apply(DOUBLE)), {"strict": True}, ("strict=False",)),
    "checkpoint": (
        Around(lambda m, h: checkpoint(torch.tanh, h, use_reentrant=True)),
        {},
        ("use_reentrant=False",),
    ),
    "decomposed_region": (Around(rounded_in_place), {"decomposed": True}, ("run_decompositions",)),
    "decomposed_write": (
        through(Plain(written_through_detach)),
        {"decomposed": True},
        ("run_decompositions",),
    ),
    "decomposed_view": (
        through(Plain(detached_before_a_write)),
        {"decomposed": True},
        ("run_decompositions",),
    ),
    "spectral_norm": (
        through(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))).eval(),
        {},
        ("power iteration", "model.train()"),
    ),
    "momentum": (through(nn.BatchNorm1d(WIDTH, momentum=None)).eval(), {}, ("--freeze-norms",)),
    "statistics_read_again": (
        Around(lambda m, h: m.norm(h) + m.norm.running_mean, norm=nn.BatchNorm1d(WIDTH)),
        {},
        ("'norm.running_mean'", "--freeze-norms"),
    ),
    "statistics_of_an_unused_call": (
        Around(lambda m, h: [m.norm(h * 2), m.norm(h)][1], norm=nn.BatchNorm1d(WIDTH)),
        {},
        ("'norm'", "only moves its statistics"),
    ),
    "statistics_in_a_view": (statistics(True, lambda s: s[:WIDTH]), {}, ("--freeze-norms",)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_trained_as_in_eager_is_refused(name, tmp_path):
    model, how, words = REFUSED[name]
    x = torch.randn(BATCH, WIDTH)
    program = torch.export.export(model, (x,), strict=how.get("strict", False))
    program = program.run_decompositions() if how.get("decomposed") else program
    path, output = tmp_path / "model.pt2", tmp_path / "out.pt2"
    torch.export.save(program, path)
    data = save_arrays(tmp_path / "data.npz", x=x.numpy(), y=x.numpy())
    assert_says(train_command(path, data, output, *SGD, status=1), *words)
    assert not output.exists()


def routed(m, h):
    return torch.where(m.router(h).argmax(1, keepdim=True) == 0, h, -h)


def tokenized(m, h):
    with torch.no_grad():
        tokens = h.argmax(1)
    return m.table(tokens)


def test_ordinary_flat_paths_are_not_refused(tmp_path):
    model = SideBySide(
        {
            "straight": through(Plain(lambda h: h + (h.round() - h).detach())),
            "detached": through(Plain(lambda h: h.detach().round())),
            "fraction": through(Plain(lambda h: h - h.floor())),
            "mask": Around(lambda m, h: h * (m.gate(h) > 0), gate=nn.Linear(WIDTH, WIDTH)),
            "routed": Around(routed, router=nn.Linear(WIDTH, 2)),
            "tokenized": Around(tokenized, table=nn.Embedding(WIDTH, WIDTH)),
            "frozen": through(Plain(torch.round)),
            "true_backward": through(Apply(DOUBLE)),
            "made_on_the_spot": through(Plain(lambda h: Plain(lambda x: x - x.floor())(h))),
            "inherited": through(Inheriting(lambda h: h - h.floor())),
            "mask_in_a_function": through(
                Apply(function_of(lambda h: (h > -1e9).float() * h, torch.clone))
            ),
            "checkpoint": Around(lambda m, h: checkpoint(torch.tanh, h, use_reentrant=False)),
        }
    )
    x = torch.randn(2 * BATCH, WIDTH)
    path = export(model, x[:BATCH].clone(), tmp_path / "model.pt2")
    assert_trains_as_eager(tmp_path, path, model, x, "--freeze", "frozen.first")


def test_a_decomposed_export_keeps_its_detach(tmp_path):
    def scaled(m, h):
        with torch.no_grad():
            scale = m.rates.cos()
        return (h + (h.round() - h).detach()) * h.detach() * scale

    model, x = Around(scaled, rates=nn.Buffer(torch.randn(WIDTH))), torch.randn(BATCH, WIDTH)
    assert_trains_as_eager(tmp_path, export(model, x, tmp_path / "model.pt2", True), model, x)
