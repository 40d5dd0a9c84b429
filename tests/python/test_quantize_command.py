"""`taper quantize`: its data, its report, and its failures. PyTorch judges the written files."""

import collections
import html.parser
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from helpers import assert_close, export, run_model, taper, taper_json
from quantizing import Converted, Residual, decibels, operator_of
from training import ANY_BATCH, assert_says, evaluate, save_arrays, save_pictures

Files = collections.namedtuple("Files", "module model x labels data unlabelled")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    torch.manual_seed(0)
    folder, module = tmp_path_factory.mktemp("quantize"), Residual().eval()
    x = torch.randn(70, 3, 6, 6) + 2 * torch.randn(70, 3, 1, 1)
    with torch.no_grad():  # so that every class is chosen, some narrowly
        module.classes.bias -= module(x).mean(0)
        labels = module(x).argmax(1)
    labels[::5] = 0
    return Files(
        module,
        export(module, x[:2].clone(), folder / "model.pt2", dynamic_shapes=ANY_BATCH),
        x,
        labels,
        save_arrays(folder / "data.npz", x=x.numpy(), y=labels.numpy()),
        save_arrays(folder / "x.npz", x=x.numpy()),
    )


def share(a, b):
    return (torch.as_tensor(a) == torch.as_tensor(b)).double().mean().item()


def test_calibration_needs_no_labels_and_reports_the_truth(files, tmp_path):
    out = tmp_path / "int8.pt2"
    report = taper_json("quantize", files.model, "--data", files.unlabelled, "-o", out)
    program = torch.export.load(out)
    exact, logits = files.module(files.x), program.module()(files.x)
    assert decibels(logits, exact) > 25
    assert report["output_snr_db"] == pytest.approx(decibels(logits, exact), abs=0.1)
    (ours,) = run_model(out, files.x)
    assert report["agreement"] == share(ours.argmax(1), exact.argmax(1))
    assert (report["steps"], report["calibration_samples"], report["compared_samples"]) == (
        0,
        70,
        70,
    )
    assert report["float"]["accuracy"] is report["quantized"]["accuracy"] is None
    for side, path in (("float", files.model), ("quantized", out)):
        assert report[side]["file_bytes"] == path.stat().st_size
        assert report[side]["median_ms"] > 0
    state = program.state_dict.values()
    assert report["quantized"]["weight_bytes"] == sum(tensor.nbytes for tensor in state)
    assert {tensor.dtype for tensor in state if tensor.dim() > 1} == {torch.int8}
    assert "batch_norm" not in map(operator_of, program.graph.nodes)

    stem = report["layers"][0]
    first = next(node for node in program.graph.nodes if operator_of(node) == "quantize_per_tensor")
    assert (stem["name"], stem["kind"], stem["fused"]) == ("stem.0", "conv", "batch_norm+relu")
    assert (stem["input"]["scale"], stem["input"]["zero_point"]) == first.args[1:3]
    assert (stem["input"]["dtype"], stem["weight"]["dtype"]) == ("uint8", "int8")


def test_training_has_trains_flags_and_keys(files, tmp_path):
    out, log = tmp_path / "int4.pt2", tmp_path / "log.jsonl"
    val = save_arrays(tmp_path / "val.npz", x=files.x[:35].numpy(), y=files.labels[:35].numpy())
    flags = "--data", files.data, "--val", val, "--epochs", 2, "--batch", 35, "--log", log
    flags += "--optimizer", "sgd", "--lr", 0.01, "--schedule", "constant", "--seed", 3
    trained = taper_json("train", files.model, "-o", out, *flags)
    narrow = "--weight-bits", 4, "--no-mixed-precision"
    report = taper_json("quantize", files.model, "-o", out, *narrow, *flags)
    assert report.keys() > trained.keys()
    assert (report["steps"], report["epochs"], report["batch"]) == (4, 2, 35)
    assert report["step_ms"] > 0
    assert [json.loads(line).get("lr") for line in log.read_text().splitlines()].count(0.01) == 4
    for side, path in (("float", files.model), ("quantized", out)):
        scores = evaluate(path, val, "--batch", 35)
        assert [report[side][key] for key in ("accuracy", "loss")] == [
            scores["accuracy"],
            scores["loss"],
        ]
    assert report["val_accuracy"] == report["quantized"]["accuracy"]
    codes = Converted(out).codes().values()
    assert codes and all(x.min() >= -8 and x.max() <= 7 for x in codes)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["int4.pt2", "log.jsonl", "val.npz"]


def test_folders_of_pictures(files, tmp_path):
    out, classes = tmp_path / "int8.pt2", save_pictures(tmp_path / "classes", tuple("abcd"), 2)

    def quantize(data, *flags):
        flags += ("--mean", 0.25, "--std", 2)
        result = taper("quantize", files.model, "--data", data, "-o", out, "--json", *flags)
        return json.loads(result.stdout), result

    report, _ = quantize(classes / "a")
    assert (report["calibration_samples"], report["float"]["accuracy"]) == (2, None)
    assert_says(taper("run", out, classes / "a/0.png"), "the model's --mean 0.25,0.25,0.25")
    report, _ = quantize(classes)
    assert report["float"]["accuracy"] is not None and report["classes"] == list("abcd")
    shutil.rmtree(classes / "d")
    report, result = quantize(classes)
    assert (report["calibration_samples"], report["float"]["accuracy"]) == (6, None)
    assert_says(result, "accuracy is not measured", "3 class folders")
    flat = "quantize", files.model, "--data", classes / "a", "-o", out, "--steps", 1
    flat += "--preprocess", "imagenet"
    assert_says(taper(*flat), "no labels, so the model learns from its float self")


def test_weights_alone_with_no_data_and_no_file(tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm = nn.Embedding(50, 16), nn.LSTM(16, 16, batch_first=True)
            self.tags = nn.Linear(16, 5)

        def forward(self, tokens):
            return self.tags(self.lstm(self.words(tokens))[0])

    model = export(Tagger().eval(), torch.randint(50, (2, 4)), tmp_path / "model.pt2")
    report = taper_json("quantize", model, "--weights-only", "-o", "/dev/null")
    assert {layer["kind"] for layer in report["layers"]} == {"embedding", "rnn", "linear"}
    assert all(layer["weight"] and not layer["input"] for layer in report["layers"])
    assert report["quantized"]["weight_bytes"] < report["float"]["weight_bytes"] / 1.5
    assert report["quantized"]["file_bytes"] is report["agreement"] is report["compared_on"] is None


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = collections.Counter(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_each_form_of_the_report_names_what_is_left_out(tmp_path):
    name = "<script>alert('a&b')<!--\""
    layers = {"first": nn.Linear(6, 8), "relu": nn.ReLU(), name: nn.Linear(8, 3)}
    model = export(
        nn.Sequential(collections.OrderedDict(layers)), torch.randn(4, 6), tmp_path / "m"
    )
    model = model.rename(tmp_path / "<img src=x>.pt2")
    data = save_arrays(tmp_path / "<b>.npz", x=torch.randn(6, 6).numpy(), y=np.arange(6) % 3)
    command = "quantize", model, "--data", data, "-o", tmp_path / "<i>.pt2", "--skip", "<script*"
    report = taper_json(*command)
    (left_out,) = report["left_out"]
    assert left_out["name"] == name and "skip" in left_out["reason"]
    table = taper(*command, "--report", tmp_path / "report.html").stdout
    assert left_out["reason"] in table.partition("Left out:")[2]

    page = Page(tmp_path / "report.html")
    assert not page.tags.keys() & {"script", "img", "link", "i"} and page.tags["b"] == 4
    assert not page.attributes & {"src", "href"} and "url(" not in "".join(page.texts)
    assert page.texts.count(name) == 2 and page.tags["circle"] == 3
    assert left_out["reason"].lower() in map(str.lower, map(str.strip, page.texts))
    for text in (f"{report['quantized']['accuracy']:.2%}", "uint8"):
        assert text in page.texts and text in table


def test_failures_leave_no_file(files, tmp_path):
    out, x = tmp_path / "out" / "int8.pt2", files.x.numpy().copy()
    out.parent.mkdir()
    (tmp_path / "pictures").mkdir()
    linked, bare_out = tmp_path / "linked.html", out.with_suffix("")
    linked.symlink_to(files.data)
    x[69, 2, 5, 5] = np.nan
    bare = export(lambda x: x.sin(), files.x, tmp_path / "bare.pt2")
    for model, data, flags, words in (
        (files.model, save_arrays(tmp_path / "nan.npz", x=x), (), ("sample 69", "NaN")),
        (files.model, save_arrays(tmp_path / "empty.npz", x=x[:0]), (), ("no samples",)),
        (files.model, tmp_path / "pictures", (), ("no pictures",)),
        (bare, files.unlabelled, (), ("bare.pt2", "nothing to quantize")),
        (files.model, files.data, ("--steps", 1, "--val", files.unlabelled), ("no labels",)),
        (files.model, files.data, ("--skip", "absent"), ("'absent'",)),
        (files.model, files.data, ("--report", linked), ("--report",)),
        (files.model, files.data, ("--report", bare_out, "-o", bare_out), ("two of the files",)),
        (files.model, files.data, ("--report", tmp_path / "no/page.html"), ("cannot write",)),
    ):
        output = () if "-o" in flags else ("-o", out)
        assert_says(taper("quantize", model, "--data", data, *output, *flags, status=1), *words)
        assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o a.pt2", "--data is needed, unless --weights-only"),
        ("-o a.pt2 --weights-only --steps 1", "--data is needed to train"),
        ("--data d.npz", "-o is needed"),
        ("--data d.npz -o a.safetensors", "must be a .pt2"),
        ("--data d.npz -o a.pt2 --lr 0.1", "--lr goes with training"),
        ("--data d.npz -o a.pt2 --weight-bits 5", "takes 8|4"),
        ("-o a.pt2 --weights-only --observer min-max", "is for activations"),
    ],
)
def test_wrong_usage(flags, words):
    assert_says(taper("quantize", "model.pt2", *flags.split(), status=2), words)


def test_a_residual_model_exported_at_batch_1_takes_other_batches(tmp_path):
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x):
            return self.layer(x) + x

    module, x = Shortcut(), torch.randn(4, 5, 8)
    path = export(module, x[:1], tmp_path / "model.pt2")
    np.savez(tmp_path / "data.npz", x=x.numpy())
    taper(
        "quantize", path, "--data", tmp_path / "data.npz", "-o", tmp_path / "int8.pt2", "--resize"
    )
    assert_close(run_model(tmp_path / "int8.pt2", x, "--resize")[0], module(x), 0.02)
