"""What `taper train` writes is the model in eval mode, for a CPU, with the new state."""

import io
import json
import os
import shutil
import struct
import subprocess
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torchvision import ops

import layouts
import test_training_exports as training
from archives import Archive
from helpers import (
    TAPER,
    assert_all_close,
    both_forms,
    export,
    in_both_forms,
    randomize_norms,
    run_model,
    taper,
)
from respell import VENDORS, Call, respell
from round_trips import round_trip, train_a_step
from test_spellings import EVAL_SPELLINGS, TRAINING_SPELLINGS, CallsNorm, Everything
from training import save_arrays

FREEZE_NARROW = ("--freeze", "narrow")  # the fixtures' one bfloat16 parameter


def arguments_of(path, operator, name):
    """The value of one argument in each call of an operator."""
    archive = Archive(path)
    calls = [Call(archive.graph, node) for node in archive.graph["nodes"]]
    return [call.value(name) for call in calls if call.operator == operator]


class UnusualNorms(nn.Module):
    """One is used twice, one keeps no statistics, and one is frozen."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 3)
        self.twice, self.frozen = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
        self.untracked = nn.BatchNorm1d(4, track_running_stats=False)
        self.instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, x):
        x = self.frozen(self.twice(self.twice(self.conv(x)).relu()))
        return self.instance(self.untracked(x) + x)


class ViewsAfterDropout(nn.Linear):
    """In training both results are contiguous, so the trace has no copy before either view."""

    def forward(self, x):
        y = functional.dropout(super().forward(x)[:, :, ::2, :4], 0.1, self.training)
        heads = y.contiguous().view(len(x), -1).view(len(x), 5, 2, 4).transpose(1, 2)
        rate = 0.1 * self.training
        y = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=rate)
        return y.contiguous().view(len(x), -1)


LAYERS = {
    "convolutional": training.convolutional,
    "transformer": training.transformer,
    "recurrent": training.recurrent,
    "shifted_windows": training.shifted_windows,
    "unusual_norms": lambda: (UnusualNorms(), torch.randn(3, 3, 7)),
    "views": lambda: (ViewsAfterDropout(3, 6), torch.randn(2, 5, 4, 3)),
}
QUICK = [
    ("transformer", "decomposed"),
    ("recurrent", "plain"),
    ("unusual_norms", "plain"),
    ("unusual_norms", "decomposed"),
    ("views", "plain"),
]


@in_both_forms(LAYERS, QUICK, seconds=lambda name: 4)
def test_a_training_export_is_written_in_eval_mode(tmp_path, name, decomposed):
    model, x = LAYERS[name]()
    source = export(randomize_norms(model).train(), x, tmp_path / "model.pt2", decomposed)
    written = round_trip(source, model, x)
    assert "exported for training" not in taper("inspect", written).stderr


def test_layers_within_a_subgraph(tmp_path):
    class FrozenBody(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                x = self[1](self[0](self[0](x)))
            return self[2](x)

    model = randomize_norms(FrozenBody(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)))
    x = torch.randn(3, 4)
    source = export(model, x, tmp_path / "model.pt2")
    assert "higher_order.wrap_with_set_grad_enabled" in Archive(source).operators()
    round_trip(source, model, x)


@both_forms
def test_constants_survive_for_more_training(tmp_path, decomposed):
    model = nn.Sequential(
        nn.Linear(4, 6),
        nn.BatchNorm1d(6, eps=0.02, momentum=0.3),
        nn.Dropout(0.25),
        ops.StochasticDepth(0.125, "row"),
        nn.Linear(6, 3),
    )
    x = torch.randn(16, 4)
    source = export(model, x, tmp_path / "model.pt2", decomposed)
    written = tmp_path / "written.pt2"
    train_a_step(source, written, model, x, "--lr", 0)
    assert arguments_of(written, "batch_norm", "eps") == [0.02]
    assert arguments_of(written, "batch_norm", "momentum") == [0.3]
    assert arguments_of(written, "dropout", "p") == [0.25, 0.125]

    # The same seed takes the same step from either file.
    parameters = []
    for path in (source, written):
        train_a_step(path, tmp_path / "again.safetensors", model, x, "--lr", 0.01)
        state = safetensors.torch.load_file(tmp_path / "again.safetensors")
        parameters.append([state[name] for name, _ in model.named_parameters()])
    assert_all_close(*parameters)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    torch.manual_seed(0)
    model, x = randomize_norms(Everything()), torch.randn(2, 3, 7, 6)
    folder = tmp_path_factory.mktemp("everything")
    paths = {mode: export(model.train(mode), x, folder / f"{mode}.pt2") for mode in (True, False)}
    return paths, model, x


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full(seconds=5))


@pytest.mark.parametrize(
    ("spelling", "trains"),
    [(vendor, True) for vendor in VENDORS]
    + [slow(name, False) for name in [*VENDORS, *EVAL_SPELLINGS]]
    + [slow(name, True) for name in TRAINING_SPELLINGS],
)
def test_vendor_spellings(everything, tmp_path, spelling, trains):
    paths, model, x = everything
    written = round_trip(respell(paths[trains], tmp_path / "model.pt2", spelling), model, x)
    rates = arguments_of(written, "lstm", "dropout") + arguments_of(written, "dropout", "p")
    assert [rate for rate in rates if rate] == [0.1]
    assert "cuda" not in json.dumps([Archive(written).program, Archive(written).weights])


@pytest.mark.parametrize("operator", ["cudnn_convolution_add_relu", "miopen_convolution_relu"])
def test_convolution_with_its_relu(tmp_path, operator):
    class Fused(nn.Conv2d):
        def forward(self, x, z):
            return (super().forward(x) + ("add" in operator) * 0.5 * z).relu()

    model, inputs = Fused(3, 4, 3, padding=1), (torch.randn(2, 3, 5, 5), torch.randn(2, 4, 5, 5))
    archive = Archive(export(model, inputs, tmp_path / "model.pt2"))
    call = Call(archive.graph, archive.graph["nodes"][0])
    call.given["self"] = call.given["input"]
    given = {"stride": [1, 1], "dilation": [1, 1], "groups": 1, "z": archive.graph["inputs"][3]}
    outputs = archive.graph["outputs"]
    archive.graph["nodes"] = [call.spelled(operator, outputs=outputs, alpha=0.5, **given)]
    round_trip(archive.save(tmp_path / "model.pt2"), model, inputs)


def test_autocast_moves_to_the_cpu(tmp_path):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                y = self[0](x)
            with torch.autocast("xpu", torch.bfloat16, enabled=False):
                return self[1](x), y

    model, x = Mixed(nn.Linear(1, 2, bias=False), nn.Linear(1, 2)), torch.randn(2, 1)
    archive = Archive(
        respell(export(model, x, tmp_path / "cpu.pt2"), tmp_path / "gpu.pt2", "cudnn")
    )
    for item in archive.objects():
        if "as_string" in item:
            item["as_string"] = {"cpu": "cuda", "xpu": "cpu"}[item["as_string"]]
    round_trip(archive.save(tmp_path / "gpu.pt2"), model, x)


def test_batch_statistics_as_outputs_are_refused_before_training(tmp_path):
    class ReturnsMean(CallsNorm):
        def forward(self, x):
            tensors = x, self.weight, self.bias, self.running_mean, self.running_var
            return self.operator(*tensors, True, 0.1, 1e-5)[:2]

    model = nn.Sequential(ReturnsMean(torch.ops.aten.native_batch_norm, []))
    x = torch.randn(2, 3, 4, 5)
    source = export(model, x, tmp_path / "model.pt2")
    result = train_a_step(source, tmp_path / "written.pt2", model, x, status=1)
    assert (
        "model.pt2: it cannot be written back: the model uses a result of layer '0'"
        in result.stderr
    )
    assert "loss" not in result.stderr


@pytest.mark.parametrize(
    "source", sorted(layouts.FIXTURES.glob("torch-*.pt2")), ids=lambda p: p.stem
)
def test_every_layout(tmp_path, source):
    model = layouts.Model()
    written = round_trip(
        shutil.copy(source, tmp_path / "model.pt2"), model, layouts.example(3), *FREEZE_NARROW
    )
    program = torch.export.load(written)
    state = program.state_dict
    assert state["tied.weight"].data_ptr() == state["first.weight"].data_ptr()
    assert state["conv.weight"].stride() == model.conv.weight.stride()
    assert {"keep", "order"} <= set(program.constants)

    def refuse(word):
        raise AssertionError(f"a bare {word} is not JSON")

    with zipfile.ZipFile(written) as file:
        assert file.testzip() is None
        json.loads(file.read("model/models/model.json"), parse_constant=refuse)


@pytest.mark.parametrize("version", ["2.6", "2.14"])
def test_safetensors_fit_the_module(tmp_path, version):
    model, x = layouts.Model(), layouts.example(3)
    source = shutil.copy(layouts.FIXTURES / f"torch-{version}.pt2", tmp_path / "model.pt2")
    for name in ("written.pt2", "written.safetensors"):
        train_a_step(source, tmp_path / name, model, x, *FREEZE_NARROW)
    state = safetensors.torch.load_file(tmp_path / "written.safetensors")
    model.load_state_dict(state, strict=True)
    expected = torch.export.load(tmp_path / "written.pt2").state_dict
    assert all(torch.equal(state[name], value) for name, value in expected.items())


def test_a_pickle_says_which_parameters_are_frozen(tmp_path):
    model, pickled = layouts.Model(), io.BytesIO()
    model.narrow.requires_grad_(False)
    torch.save(dict(model.state_dict(keep_vars=True)), pickled)
    source = tmp_path / "model.pt2"
    with (
        zipfile.ZipFile(layouts.FIXTURES / "torch-2.6.pt2") as old,
        zipfile.ZipFile(source, "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, pickled.getvalue() if "state_dict" in name else old.read(name))
    state = torch.export.load(round_trip(source, model, layouts.example(3))).state_dict
    assert state["conv.bias"].requires_grad and not state["narrow"].requires_grad


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.norm, self.drop, self.unused = nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.rand(6), requires_grad=False)

    def forward(self, tokens, extra):
        x = self.embedding(tokens) * self.gain + extra["shift"][:, None]
        x = self.drop(self.norm(x.transpose(1, 2))).transpose(1, 2)
        return {"scores": self.head(x), "rest": (x.mean(1), [x.amax((1, 2))])}


def structured_inputs(batch, length):
    return torch.randint(11, (batch, length)), {"shift": torch.randn(batch, 6)}


def ranges_of_inputs(program):
    """For each dynamic dimension, its range and the first dimension that has the same symbol."""
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    symbols = [s.node.expr for x in inputs for s in x.shape if isinstance(s, torch.SymInt)]
    return [(str(program.range_constraints[s]), symbols.index(s)) for s in symbols]


@pytest.mark.parametrize("form", ["plain", "decomposed", "miopen"])
def test_structure_and_dynamic_dimensions(tmp_path, form):
    model, inputs = randomize_norms(Structured()), structured_inputs(3, 5)
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=20)
    shapes = ({0: batch, 1: length}, {"shift": {0: batch}})
    source = export(model, inputs, tmp_path / "model.pt2", form == "decomposed", shapes)
    before = torch.export.load(source)
    if form in VENDORS:
        respell(source, source, form)
    written = round_trip(source, model, inputs, other_inputs=[structured_inputs(7, 2)])
    program = torch.export.load(written)
    state = program.state_dict
    assert ranges_of_inputs(program) == ranges_of_inputs(before)
    assert list(state) == list(before.state_dict)
    assert program.graph_signature.input_specs == before.graph_signature.input_specs
    assert program.call_spec == before.call_spec
    assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
    assert torch.equal(state["gain"], model.gain)
    assert [name for name, _ in model.named_parameters() if not state[name].requires_grad] == [
        "gain"
    ]


@both_forms
def test_it_is_an_ordinary_program_to_the_rest_of_pytorch(tmp_path, decomposed):
    model, x = training.convolutional()
    source = export(model, x, tmp_path / "model.pt2", decomposed)
    program = torch.export.load(round_trip(source, model, x))
    expected = [program.module()(x)]
    assert torch.equal(program.example_inputs[0][0], x)
    assert_all_close([program.run_decompositions().module()(x)], expected)
    assert_all_close([torch.export.unflatten(program)(x)], expected)
    torch.export.save(program, tmp_path / "saved.pt2")
    assert_all_close([torch.export.load(tmp_path / "saved.pt2").module()(x)], expected)


def test_a_program_that_needs_no_change_is_kept(tmp_path):
    model, x = training.convolutional()
    source = export(model.eval(), x, tmp_path / "model.pt2")
    assert Archive(round_trip(source, model, x)).program == Archive(source).program


class Keywords(nn.Module):
    """A module is called twice, with another between, and a weight is channels-last."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout2d())
        self.middle = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.offset = nn.Buffer(torch.randn(3, 1, 1), persistent=False)
        self.table, self.idle = torch.randn(4), nn.Buffer(torch.arange(3))

    def forward(self, x, *, shift, factor=2):
        y = self.block(self.middle(self.block(x) + self.offset)) * self.table
        return y * factor + shift, None


def test_a_changed_program_keeps_its_modules_and_keywords(tmp_path):
    model, x, shift = randomize_norms(Keywords()), torch.randn(2, 3, 4, 4), torch.randn(2, 1, 1, 1)
    source, written = tmp_path / "model.pt2", tmp_path / "written.pt2"
    keywords = {"shift": shift, "factor": 3}
    before = torch.export.export(model, (x,), keywords)
    torch.export.save(before, source, extra_files={"licence": "free"})
    data = save_arrays(tmp_path / "data.npz", x=x, shift=shift, y=x)
    taper("train", source, "--data", data, "-o", written, "--loss", "mse")
    program = torch.export.load(written)
    model.eval().load_state_dict(program.state_dict)
    assert list(program.state_dict) == list(torch.export.load(source).state_dict)
    assert program.constants.keys() == before.constants.keys()
    assert program.state_dict["middle.weight"].stride() == model.middle.weight.stride()
    assert extra_files_of(written) == {"licence": "free"}
    nested = torch.export.unflatten(program)
    assert nested.state_dict().keys() == model.state_dict().keys()
    for module in (program.module(), nested):
        torch.testing.assert_close(module(x, **keywords), model(x, **keywords))


def small(folder, **extra_files):
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    program = torch.export.export(model, (x,))
    torch.export.save(program, folder / "model.pt2", extra_files=extra_files)
    return folder / "model.pt2", model, x


def extra_files_of(path):
    found = {"": ""}  # PyTorch takes an empty dictionary for none
    torch.export.load(path, extra_files=found)
    return {name: text for name, text in found.items() if name}


def test_extra_files_are_kept(tmp_path):
    source, model, x = small(tmp_path, licence="Ünïcode", **{"a/b.json": "[]"})
    assert extra_files_of(round_trip(source, model, x)) == {"licence": "Ünïcode", "a/b.json": "[]"}


def test_an_extra_file_that_is_there_twice_is_written_once(tmp_path):
    source, model, x = small(tmp_path, licence="text")
    with zipfile.ZipFile(source, "a") as file, pytest.warns(match="Duplicate name"):
        file.writestr("model/extra/licence", "text")
    assert extra_files_of(round_trip(source, model, x)) == {"licence": "text"}


def assert_stored_members_are_aligned(path):
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        stored = [one for one in archive.infolist() if one.compress_type == zipfile.ZIP_STORED]
        assert stored
        for member in stored:
            file.seek(member.header_offset + 26)  # to the lengths of its name and its extra fields
            rest = sum(struct.unpack("<HH", file.read(4)))
            assert (file.tell() + rest) % 64 == 0, member.filename


def test_weights_are_aligned_and_a_pipe_gets_the_same_bytes(tmp_path):
    model = nn.Sequential(*(nn.Linear(width, width + 1) for width in range(3, 50)))
    source, written = export(model, torch.randn(2, 3), tmp_path / "model.pt2"), tmp_path / "8.pt2"
    command = [TAPER, "quantize", source, "--weights-only", "--no-check", "--quiet", "-o"]
    subprocess.run([*command, written], check=True, env=os.environ | {"TZ": "NZST-12"})
    with zipfile.ZipFile(written) as file:
        assert file.getinfo("model/models/model.json").compress_type == zipfile.ZIP_DEFLATED
    assert_stored_members_are_aligned(written)
    piped = subprocess.run([*command, "/dev/stderr"], check=True, capture_output=True)
    assert piped.stderr == written.read_bytes()


@pytest.mark.full
def test_an_archive_over_4_gb(tmp_path):
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.bulk = nn.Buffer(torch.zeros(2**32 + 8, dtype=torch.uint8))
            self.bulk[-1] = 7
            self.layer = nn.Linear(3, 2)
            self.beyond = torch.randn(2)

        def forward(self, x):
            return self.layer(x) + self.beyond

    model, x = Large(), torch.randn(2, 3)
    source = export(model, x, tmp_path / "model.pt2")
    model.bulk = torch.zeros(0)
    written = tmp_path / "written.pt2"
    train_a_step(source, written, model, x)
    source.unlink()
    assert_stored_members_are_aligned(written)
    program, found = torch.export.load(written), run_model(written, x)
    written.unlink()
    assert_all_close(found, [program.module()(x)])
    assert program.state_dict["bulk"][-2:].tolist() == [0, 7]
    assert torch.equal(program.constants["beyond"], model.beyond)


METADATA = {
    "version": 1,
    "pictures": {"width": 30, "height": 10, "mean": [0.25], "std": [0.1]},
    "classes": ['"quoted"', "é"],
}


def test_class_names_and_preprocessing_are_kept(tmp_path):
    source, model, x = small(tmp_path, **{"taper.json": json.dumps(METADATA | {"later": 1})})
    assert json.loads(extra_files_of(round_trip(source, model, x))["taper.json"]) == METADATA


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('{"version": 99, "classes": 0}', 1, "come from a later release of taper"),
        ("{", 1, "model.pt2: extra file 'taper.json': the archive is damaged"),
        (json.dumps(METADATA).replace("[0.1]", "[1, 2]"), 1, "must both have 1 value, or both 3"),
    ],
    ids=["later", "cut", "wrong"],
)
def test_metadata_that_cannot_be_read(tmp_path, text, status, words):
    source = small(tmp_path, **{"taper.json": text})[0]
    result = taper("inspect", source, status=status)
    assert words in result.stdout + result.stderr
