"""The command line's contract: its commands, flags, JSON keys and exit statuses."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from helpers import (
    ROOT,
    TAPER,
    assert_close,
    export,
    randomize_norms,
    run_eager,
    run_model,
    runnable_targets,
    taper,
    taper_json,
)

MANUAL = "".join((ROOT / "docs" / page).read_text() for page in ("cli.md", "options.md"))
COMMANDS = ["run", "bench", "inspect", "verify", "devices"]
LAUNCH_KEYS = {"kernel", "layer", "summary", "schedule", "flops", "bytes"}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 6)

    def forward(self, picture):
        scores = self.fc(self.norm(self.conv(picture)).relu().mean((2, 3)))
        return {"scores": scores, "best": scores.argmax(1)}


class Sample:
    """A classifier with a dynamic batch, an input for it, and eager's outputs."""

    def __init__(self, folder):
        torch.manual_seed(0)
        self.module = randomize_norms(Classifier()).eval()
        self.x = torch.randn(3, 3, 10, 10)
        batch = {0: torch.export.Dim("batch", max=32)}
        self.model = export(self.module, self.x[:2], folder / "model.pt2", dynamic_shapes=(batch,))
        self.input = folder / "x.npy"
        np.save(self.input, self.x.numpy())
        self.scores, self.best = run_eager(self.module, self.x)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"))


def assert_keys(record, expected):
    """A key may be added to the contract and the manual, but none may go."""
    keys = set(expected.split() if isinstance(expected, str) else expected)
    assert set(record) == keys
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


def test_run_writes_the_outputs_in_order(sample, tmp_path):
    result = taper("run", sample.model, sample.input, "-o", tmp_path / "out.npz")
    assert "out0  float32[3, 6]" in result.stdout and "out1  int64[3]" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]
    with np.load(tmp_path / "out.npz") as arrays:
        assert list(arrays) == ["out0", "out1"]
        assert_close(arrays["out0"], sample.scores)
        assert_close(arrays["out1"], sample.best)


def test_run_summarizes_and_ranks(sample, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("".join(f'name "{index}"\n' for index in range(6)))
    report = taper_json("run", sample.model, sample.input, "--top", 2, "--labels", labels)
    assert_keys(report, "outputs top")
    first = report["outputs"][0]
    assert_keys(first, "name dtype shape min max mean nans infinities")
    assert (first["name"], first["dtype"], first["shape"]) == ("out0", "float32", [3, 6])
    statistics = [sample.scores.min(), sample.scores.max(), sample.scores.mean()]
    assert [first["min"], first["max"], first["mean"]] == pytest.approx(statistics, abs=1e-5)
    probabilities, indices = torch.from_numpy(sample.scores).softmax(1).topk(2)
    for row, expected, order in zip(report["top"], probabilities, indices.tolist(), strict=True):
        assert_keys(row, "file classes")
        assert_keys(row["classes"][0], "index label probability score")
        assert [each["index"] for each in row["classes"]] == order
        assert [each["label"] for each in row["classes"]] == [f'name "{i}"' for i in order]
        assert [each["probability"] for each in row["classes"]] == pytest.approx(expected, 1e-4)


def test_json_has_no_nan(tmp_path):
    x = torch.tensor([float("nan"), float("inf"), -float("inf")])
    np.save(tmp_path / "x.npy", x.numpy())
    model = export(lambda x: x + 1, x, tmp_path / "model.pt2")
    (output,) = taper_json("run", model, tmp_path / "x.npy")["outputs"]
    assert [output[key] for key in ("min", "max", "mean")] == [None] * 3
    assert (output["nans"], output["infinities"]) == (1, 2)


def test_targets_threads_and_devices(sample):
    choices = [("--target", target) for target in runnable_targets()]
    for flags in (*choices, ("--threads", 1), ("--threads=3",), ("--device", "cpu")):
        assert_close(run_model(sample.model, sample.x, *flags)[0], sample.scores)


def test_a_model_exported_for_training_runs_in_eval_mode(tmp_path):
    module = randomize_norms(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)))
    x = torch.randn(8, 4)
    model = export(module.train(), x, tmp_path / "model.pt2")
    assert_close(run_model(model, x, "--mode", "eval")[0], run_eager(module.eval(), x)[0])
    assert re.search("^note: .*eval mode", taper("verify", model).stderr, re.M)
    assert taper("verify", model, "--quiet").stderr == ""


def test_bench(sample):
    report = taper_json("bench", sample.model, sample.input, "--runs", 7, "--threads", 1)
    assert_keys(
        report,
        "median_ms min_ms p90_ms runs threads device target load_ms compile_ms prepare_ms "
        "kernels_compiled kernels_reused weights_mapped weight_bytes arena_bytes "
        "peak_resident_bytes",
    )
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert (report["runs"], report["threads"], report["device"]) == (7, 1, "cpu")
    assert 4 * 8 * 27 <= report["weight_bytes"] < report["peak_resident_bytes"]
    result = taper("bench", sample.model, "--seconds", 0)
    assert result.stdout.startswith("median") and "made-up" in result.stderr


def test_bench_profiles_each_launch(sample):
    launches = taper_json("bench", sample.model, "--runs", 3, "--profile")["launches"]
    assert_keys(
        launches[0], LAUNCH_KEYS | {"ms", "share", "gflop_per_s", "gb_per_s", "share_of_limit"}
    )
    assert sum(launch["share"] for launch in launches) == pytest.approx(1)
    assert max(launch["flops"] for launch in launches) >= 2 * (2 * 8 * 8 * 8) * 27
    other = ("bench", sample.model, sample.input, "--runs", 1, "--profile")
    assert {launch["gflop_per_s"] for launch in taper_json(*other)["launches"]} == {None}
    assert max(launch["gflop_per_s"] for launch in taper_json(*other, "--static")["launches"]) > 0
    assert "GFLOP/s" in taper("bench", sample.model, "--runs", 1, "--profile").stdout


def test_inspect(sample):
    report = taper_json("inspect", sample.model, env={"TAPER_CC": "/no/compiler"})
    assert_keys(
        report, "producer inputs outputs dynamic parameters weight_bytes layers unsupported"
    )
    assert report["inputs"] == [{"name": "picture", "dtype": "float32", "shape": ["s0", 3, 10, 10]}]
    assert report["outputs"][1] == {"name": "out1", "dtype": "int64", "shape": ["s0"]}
    assert report["dynamic"] == [{"name": "s0", "min": 0, "max": 32, "example": 2}]
    assert report["parameters"] == sum(each.numel() for each in sample.module.parameters())
    assert_keys(report["layers"][0], "name dtype shape ops")
    assert {"conv", "norm", "fc"} <= {layer["name"] for layer in report["layers"]}
    assert report["unsupported"] == []
    assert "picture  float32[s0, 3, 10, 10]" in taper("inspect", sample.model).stdout


def test_inspect_stages_need_no_compiler_and_no_such_processor(sample):
    def stage(name, *flags):
        arguments = ("inspect", sample.model, "--stage", name, "--target", "aarch64", *flags)
        return taper(*arguments, env={"TAPER_CC": "/no/compiler"}).stdout

    for name, words in (("graph", "conv("), ("loops", "for task in"), ("source", "KERNEL")):
        assert words in stage(name)
        assert json.loads(stage(name, "--json")) == {name: stage(name)}
    launches = json.loads(stage("kernels", "--json"))["launches"]
    assert_keys(launches[0], LAUNCH_KEYS | {"prepares"})
    assert len(stage("kernels").splitlines()) == sum(not each["prepares"] for each in launches)


def test_inspect_binary(sample, tmp_path):
    folder = tmp_path / "new folder"
    files = taper_json("inspect", sample.model, "--stage", "binary", "-o", folder)["files"]
    assert_keys(files[0], "path bytes")
    assert {file["path"]: file["bytes"] for file in files} == {
        str(path): path.stat().st_size for path in folder.iterdir()
    }
    assert (folder / "kernels.so").read_bytes().startswith(b"\x7fELF")
    source = taper("inspect", sample.model, "--stage", "source").stdout
    assert (folder / "kernels.c").read_text() == source


def test_verify_agrees(sample):
    report = taper_json("verify", sample.model, sample.input)
    assert_keys(report, "agrees outputs layer op")
    assert (report["agrees"], report["layer"], report["op"]) == (True, None, None)
    assert_keys(report["outputs"][0], "name agrees relative_l2 max_error tolerance unmatched")
    assert [output["tolerance"] for output in report["outputs"]] == [1e-4, 0]
    assert taper("verify", sample.model).stdout.count("agrees") == 2


def test_verify_names_the_first_layer_that_differs(tmp_path):
    """With no tolerance, that is the first to round: the interpreter sums in double."""
    module = nn.Sequential(nn.ReLU(), nn.Linear(512, 64, bias=False), nn.ReLU(), nn.Linear(64, 8))
    model = export(module, torch.randn(4, 512), tmp_path / "model.pt2")
    result = taper("verify", model, "--tolerance", 0, "--json", status=1)
    report = json.loads(result.stdout)
    assert (report["agrees"], report["layer"], report["op"]) == (False, "1", "matmul")
    assert "model.pt2: layer '1': the compiled model first differs" in result.stderr


def test_devices(tmp_path):
    report = taper_json("devices", env={"TAPER_CACHE": tmp_path, "TAPER_CC": "/no/compiler"})
    assert_keys(report, "devices threads compiler compiler_problem cache cache_problem")
    assert_keys(
        report["devices"][0], "device target about available reason default lanes l1_bytes l2_bytes"
    )
    assert [device["available"] for device in report["devices"] if device["default"]] == [True]
    assert (report["cache"], report["cache_problem"]) == (str(tmp_path.resolve()), None)
    assert report["compiler"] is None and "/no/compiler" in report["compiler_problem"]
    assert "the default" in taper("devices").stdout


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"TAPER_CACHE": "a", "XDG_CACHE_HOME": "b", "HOME": "c"}, "a"),
        ({"XDG_CACHE_HOME": "b", "HOME": "c"}, "b/taper"),
        ({"HOME": "c"}, "c/.cache/taper"),
    ],
)
def test_the_place_of_the_cache(tmp_path, variables, folder):
    env = {"TAPER_CACHE": "", "XDG_CACHE_HOME": ""}
    env |= {name: tmp_path / value for name, value in variables.items()}
    assert taper_json("devices", env=env)["cache"] == str(tmp_path.resolve() / folder)


def test_a_copied_cache_serves_new_weights_without_a_compiler(sample, tmp_path):
    first = taper_json("bench", sample.model, "--runs", 1, env={"TAPER_CACHE": tmp_path / "a"})
    assert first["kernels_compiled"] > 0 == first["kernels_reused"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    retrained = randomize_norms(Classifier()).eval()
    batch = {0: torch.export.Dim("batch", max=32)}
    model = export(retrained, sample.x[:2], tmp_path / "model.pt2", dynamic_shapes=(batch,))
    env = {"TAPER_CACHE": tmp_path / "b", "TAPER_CC": "/no/compiler"}
    taper("run", model, sample.input, "-o", tmp_path / "out.npz", env=env)
    assert_close(np.load(tmp_path / "out.npz")["out0"], run_eager(retrained, sample.x)[0])


def test_an_unusable_cache_costs_a_note(sample, tmp_path):
    (tmp_path / "file").touch()
    env = {"TAPER_CACHE": tmp_path / "file", "TMPDIR": tmp_path}
    result = taper("run", sample.model, sample.input, env=env)
    assert "cannot be used" in result.stderr and "out0" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_agrees_with_the_manual(command):
    assert f"\n  {command} " in taper("--help").stdout
    text = taper(command, "--help").stdout
    assert text.startswith(f"Usage: taper {command}")
    flags = set(re.findall(r"--[a-z]+", text))
    common = {"--device", "--target", "--threads"} if command != "devices" else set()
    assert flags >= common | {"--json", "--quiet", "--help"}
    assert [flag for flag in flags if f"`{flag}" not in MANUAL] == []


def test_version():
    assert re.fullmatch(r"taper \d+\.\d+\.\d+\n", taper("--version").stdout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "a command is needed"),
        ("rnu m.pt2", "did you mean 'run'?"),
        ("m.pt2", "taper run m.pt2"),
        ("run", "a model is needed"),
        ("run m.pt2 --thread 2", "did you mean '--threads'?"),
        ("run m.pt2 --threads", "needs a value"),
        ("run m.pt2 --threads 0", "not '0'"),
        ("run m.pt2 --top 2.5", "not '2.5'"),
        ("run m.pt2 --json=yes", "takes no value"),
        ("run m.pt2 --profile", "does not take --profile"),
        ("run m.pt2 --mean 1,2", "one number, or three"),
        ("run m.pt2 --std 0", "above zero"),
        ("run m.pt2 --device abacus", "unknown device"),
        ("run m.pt2 --target z80", "the targets are"),
        ("bench m.pt2 --runs 1 --seconds 1", "not both"),
        ("inspect m.pt2 --stage all", "graph|kernels|loops|source|binary"),
        ("inspect m.pt2 x.npy", "unexpected argument"),
        ("verify m.pt2 --tolerance -1", "not negative"),
    ],
)
def test_wrong_usage_has_status_2(line, words):
    result = taper(*line.split(), status=2)
    assert words in result.stderr and result.stdout == ""


def test_a_result_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        result = subprocess.run([TAPER, "devices"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "cannot write to standard output" in result.stderr
