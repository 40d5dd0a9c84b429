"""torch.compile(model, backend="taper") against eager. tests/python/packages.py has torch find the
backend by its name, in an installed package."""

import copy
import tomllib
import warnings
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import taper
from helpers import ROOT, assert_all_close, assert_close, randomize_norms, tensors_in
from training import convolutional, perceptron

GROUP = "torch_dynamo_backends"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BACKEND = EntryPoint("taper", PROJECT["entry-points"][GROUP]["taper"], GROUP).load()


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """How many models taper compiled and how many runs it made. An unexpected note is an error."""
    counted = {"program_create": 0, "instance_run": 0}
    for name in counted:

        def counting(*arguments, name=name, function=getattr(taper._native, name)):  # noqa: B008
            counted[name] += 1
            return function(*arguments)

        monkeypatch.setattr(taper._native, name, counting)
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", taper.Note)
        yield counted


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=BACKEND, dynamic=dynamic, options=options)


def assert_same(function, fast, *inputs):
    assert_all_close(tensors_in(fast(*inputs)), tensors_in(function(*inputs)))


def test_sizes_become_dynamic_and_then_need_no_compilation(counts):
    model = randomize_norms(convolutional()).eval()
    fast = compiled(model)
    with pytest.warns(taper.Note, match="batch norm runs as a multiply and add"):
        for rows in (2, 3, 4, 7):
            assert_same(model, fast, torch.randn(rows, 3, 8, 8))
    assert counts == {"program_create": 2, "instance_run": 4}


def test_graph_breaks_and_branches_on_values(counts):
    def function(x):
        y, rows = x.sin(), x.shape[0] * 2
        return y.cos() * rows if y.sum() > 0 else y - rows

    fast = compiled(function, dynamic=True)
    for x in (torch.rand(3, 2), -torch.rand(4, 2), torch.rand(5, 2)):
        assert_same(function, fast, x)
    assert counts["instance_run"] == 6


def test_python_numbers_that_change(counts):
    def function(x, count, scale):
        return x[:count] * scale

    fast, x = compiled(function), torch.randn(8)
    for count, scale in ((2, 0.5), (3, 0.5), (4, 0.5), (4, 1.5), (4, 2.5), (3, 0.5)):
        assert_same(function, fast, x, count, scale)
    assert counts["instance_run"] == 6


def test_a_number_that_keeps_changing_ends_in_eager(counts, monkeypatch):
    monkeypatch.setattr("taper._backend.MOST_VARIANTS", 1)
    fast, x = compiled(lambda x, count: x + count, dynamic=True), torch.randn(3)
    with pytest.warns(taper.Note, match="other sets of constants"):
        for count in range(2, 6):
            assert_close(fast(x, count), x + count)
    assert counts["program_create"] == 1


@pytest.mark.parametrize("freezing", [False, True])
def test_parameters_that_change(counts, freezing):
    model, x = perceptron(), torch.randn(4, 6)
    fast = compiled(model, freezing=freezing)
    changes = [
        lambda: None,
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[2], "bias", nn.Parameter(torch.randn(3))),
        lambda: setattr(model[0].bias, "data", torch.randn(8)),
        torch.optim.SGD(model[2].parameters(), lr=1, fused=True).step,
        # torch keeps no count of these.
        lambda: model[2].weight.data[1, 2].add_(1),
        lambda: model[0].weight.detach().numpy().fill(0.5),
        lambda: model[0].weight.detach().numpy().fill(0.25),
        lambda: model[2].weight.data_ptr(),
    ]
    model[2].weight.grad = torch.ones_like(model[2].weight)
    for change in changes:
        change()
        assert_same(model, fast, x)
    assert counts == {"program_create": 8 if freezing else 1, "instance_run": len(changes)}


def test_freezing_follows_a_batch_norms_statistics(counts):
    model, x = convolutional().eval(), torch.randn(4, 3, 8, 8)
    fast = compiled(model, freezing=True)
    assert_same(model, fast, x)
    model.train()(x + 3)
    assert_same(model.eval(), fast, x)
    assert counts["instance_run"] == 2


def test_weights_that_numpy_shares_are_not_frozen(counts):
    model, x = perceptron(), torch.randn(4, 6)
    fast, bias = compiled(model, freezing=True), model[2].bias.detach().numpy()
    with pytest.warns(taper.Note, match="not frozen"):
        assert_same(model, fast, x)
    bias += 1
    assert_same(model, fast, x)
    assert counts == {"program_create": 1, "instance_run": 2}


@pytest.mark.parametrize("scalars", [False, True])
def test_assertions_are_checked(counts, scalars):
    def function(x):
        torch._assert_async((x < 5).all(), "too large")
        torch._check(x.min().long().item() >= 0)
        return x * 2

    fast = compiled(function)
    with torch._dynamo.config.patch(capture_scalar_outputs=scalars):
        assert_same(function, fast, torch.rand(3))
        assert counts["instance_run"]
        with pytest.raises(RuntimeError, match="too large"):
            fast(torch.full((3,), 6.0))
        with pytest.raises(RuntimeError):
            fast(torch.full((3,), -2.0))


def test_layouts_are_eagers_in_inference_mode_too(counts):
    def function(x):
        return x.relu(), (x.mT @ x).permute(2, 0, 1)

    with torch.inference_mode():
        x = torch.randn(4, 3, 2).permute(2, 0, 1)
        assert_same(function, compiled(function), x)
        assert [y.stride() for y in compiled(function)(x)] == [y.stride() for y in function(x)]
    assert counts["instance_run"] == 2


def test_attention_without_dropout_is_not_taken_for_random(counts, monkeypatch):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with pytest.warns(taper.Note, match=r"set_fastpath_enabled\(False\)"):
        compiled(model)(torch.randn(2, 5, 8))
    torch.compiler.reset()
    monkeypatch.setattr("torch.backends.mha._is_fastpath_enabled", False)
    assert_same(model, compiled(model), torch.randn(2, 5, 8))
    assert counts["instance_run"] == 1


def test_a_bad_index_and_a_bad_option_raise():
    fast = compiled(nn.Embedding(4, 2))
    with pytest.raises(taper.Error, match="out of range"):
        fast(torch.tensor([1, 4]))
    with pytest.raises(Exception, match="unknown option 'thread'"):
        compiled(lambda x: x + 1, thread=1)(torch.ones(1))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total[1:] += x.sum()
        return x + self.total


def writes_in_a_block(x):
    with torch.enable_grad():
        x[0].mul_(2)
    return x + 1


def returns_two_views(x):
    y = x + 1
    return y, y[0]


REFUSED = {
    "batch norm": (lambda: nn.BatchNorm1d(4), "train mode"),
    "instance norm": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "train mode"),
    "dropout": (nn.Dropout, "train mode"),
    "random": (lambda: lambda x: x + torch.rand_like(x), "random"),
    "buffer": (Remembering, "writes to an input or a buffer"),
    "input": (lambda: lambda x: x.relu_() + 1, "writes to"),
    "data": (lambda: lambda x: x.data.relu_() + 1, "(writes to|export failed)"),
    "block": (lambda: writes_in_a_block, "writes to"),
    "view": (lambda: lambda x: (x[0], x + 1), "returns a view"),
    "two views": (lambda: returns_two_views, "returns a view"),
    "strided": (lambda: lambda x: x.as_strided((2,), (2,)) + 1, "lies in memory"),
    "functorch": (lambda: torch.func.grad(lambda x: (x * x).sum()), "export failed"),
    "operator": (lambda: lambda x: torch.linalg.svdvals(x), "svdvals"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_taper_would_get_wrong_runs_in_eager_with_a_note(counts, name):
    make, reason = REFUSED[name]
    function, x = make(), torch.randn(3, 4)
    results = []
    with pytest.warns(taper.Note, match=f"runs in eager PyTorch(?s:.*){reason}"):
        for run in (copy.deepcopy(function), compiled(function)):
            torch.manual_seed(1)
            given = x.clone()
            state = run.buffers() if isinstance(run, nn.Module) else ()
            results.append(tensors_in([run(given), run(given), given, list(state)]))
    assert_all_close(*results, tolerance=0)
    assert counts["instance_run"] == 0


def test_gradients_autocast_and_a_switch_of_mode_are_left_to_eager(counts):
    def switches(x):
        torch.set_grad_enabled(True)
        return x + 1

    model, x = perceptron(), torch.randn(4, 6)
    with torch.enable_grad(), pytest.warns(taper.Note, match="gradients are needed"):
        compiled(model)(x).sum().backward()
    assert_close(model[2].bias.grad, torch.full((3,), 4.0))
    with torch.autocast("cpu"), pytest.warns(taper.Note, match="autocast"):
        assert torch.equal(compiled(model)(x), model(x))
    with forward_ad.dual_level(), pytest.warns(taper.Note, match="forward-mode"):
        doubled = compiled(lambda x: 2 * x)(forward_ad.make_dual(x, x))
        assert_close(forward_ad.unpack_dual(doubled).tangent, 2 * x)
    with pytest.warns(taper.Note):  # the export does not show the region's dtype
        assert compiled(torch.autocast("cpu")(lambda x: x @ x.T))(x).dtype == torch.bfloat16
    with torch.no_grad(), pytest.warns(taper.Note, match="modes switched"):
        compiled(switches)(x)
        assert torch.is_grad_enabled()
    assert counts["instance_run"] == 0


@pytest.mark.full
@pytest.mark.parametrize("freezing", [False, True])
def test_real_models(counts, freezing):
    import torchvision
    import transformers

    warnings.filterwarnings("ignore", ".*batch norm runs as a multiply and add")
    resnet = randomize_norms(torchvision.models.resnet18()).eval()
    assert_same(resnet, compiled(resnet, freezing=freezing), torch.randn(2, 3, 64, 64))
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    bert = transformers.BertModel(config).eval()
    fast = compiled(bert, freezing=freezing)
    for length in (5, 9, 12):
        assert_same(bert, fast, torch.randint(50, (2, length)))
    assert counts == {"program_create": 3, "instance_run": 4}


def test_a_weight_that_moves_or_is_laid_out_anew_is_followed():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(model)
    for change in (torch.clone, torch.t, torch.t, torch.neg):
        model.weight.data = change(model.weight.data)
        assert_same(model, fast, x)
