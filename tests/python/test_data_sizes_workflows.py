"""Sizes from data in written files, quantization, training and the other workflows."""

import warnings

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
import torchvision
from PIL import Image
from torch import nn
from torch.export.pt2_archive._package import package_pt2
from torch.nn import functional

import taper as package
from helpers import (
    assert_all_close,
    export,
    rewritten,
    run_eager,
    run_model,
    save_inputs,
    taper,
    taper_json,
    tensors_in,
)
from objectives import BATCH, SAMPLES, assert_trains_as_eager, save, save_data
from taper._backend import compile_graph
from test_data_sizes import Experts, branches, by_numbers, checked, distinct, masks
from training import ANY_BATCH, assert_says, evaluate

# ---- Writing ----


def bounds_of(path):
    """Of the outputs, as the C API gives them for the example."""
    report = taper_json("inspect", path)
    sizes = {size["name"]: size["example"] for size in report["dynamic"]}
    return [
        [eval(str(extent), {"div": int.__floordiv__}, sizes) for extent in output["shape"]]
        for output in report["outputs"]
    ]


def assert_written(function, cases, folder, dynamic_shapes=None):
    source = export(function, cases[0], folder / "model.pt2", dynamic_shapes=dynamic_shapes)
    path = rewritten(source)
    assert bounds_of(path) == bounds_of(source)
    module = torch.export.load(path).module()
    for case in cases:
        expected = run_eager(function, case)
        assert_all_close(run_eager(module, case), expected, what="PyTorch's output")
        assert_all_close(run_model(path, case), expected)
    return path


def some_none_and_all(*shape):
    x = torch.randn(*shape)
    return x, -x.abs(), x.abs()


def joined(x):
    rows = torch.cat([x[x[:, i] > 0] for i in range(3)])
    return rows * 2, rows[1:], rows.sum(0)


def test_a_written_file_has_its_counts_and_their_bounds(tmp_path):
    cases = (*some_none_and_all(6, 3), torch.randn(20, 3))
    assert_written(joined, cases, tmp_path, ANY_BATCH)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(masks, (12, 5), marks=pytest.mark.full(seconds=10)),
        pytest.param(distinct, (11, 3), marks=pytest.mark.full(seconds=10)),
        pytest.param(branches, (7, 4), marks=pytest.mark.full(seconds=6)),
    ],
)
def test_written_selections(tmp_path, function, shape):
    def tensors(x):
        return tensors_in(function(x))

    assert_written(tensors, (*some_none_and_all(*shape), torch.eye(*shape) - 0.5), tmp_path)


@pytest.mark.full(seconds=8)
def test_written_sizes_from_item(tmp_path):
    x = torch.randn(6, 2)
    numbers = [2, 4, 5], [0, 6, -2], [6, 0, 9]
    assert_written(by_numbers, [(x, torch.tensor(each)) for each in numbers], tmp_path)


def test_a_written_file_keeps_its_checks(tmp_path):
    path = rewritten(export(checked, torch.zeros(6), tmp_path / "model.pt2"))
    with pytest.raises(RuntimeError, match="past its bound"):
        torch.export.load(path).module()(torch.ones(6))
    result = taper("run", path, *save_inputs(torch.ones(6), tmp_path), status=1)
    assert_says(result, "bound")


# ---- Quantization ----


class Detector(nn.Module):
    """A box and a score for each of 36 places, and those with good scores, best first."""

    def __init__(self, has_head=False):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 5, 1))
        self.head = nn.Linear(4, 4) if has_head else None

    def forward(self, x):
        places = self.body(x)[0].flatten(1).t()
        scores = places[:, 4].sigmoid()
        keep = (scores > scores.mean()) & (x[0, 0, 0, 0] > -1)
        scores, order = scores[keep].sort(descending=True)
        boxes = places[keep][order, :4]
        boxes = self.head(boxes) if self.head else boxes
        return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:].exp()], 1), scores


def quantize(module, x, folder, *flags, rows=1, status=0, dynamic_shapes=None):
    path = export(module.eval(), x[:rows], folder / "model.pt2", dynamic_shapes=dynamic_shapes)
    data, output = save_data(folder / "data.npz", {"x": x}), folder / "int8.pt2"
    arguments = "quantize", path, "--data", data, "-o", output, *flags
    return taper(*arguments, status=status) if status else taper_json(*arguments)


def layers_of(report):
    return {(layer["name"], layer["kind"]): layer for layer in report["layers"]}


def assert_pytorch_agrees(path, *cases):
    module = torch.export.load(path).module()
    for x in cases:
        assert_all_close(run_model(path, x), run_eager(module, x), 2e-2)


@pytest.mark.full(seconds=10)
@pytest.mark.parametrize("preset", ["x86", "xnnpack"])
def test_a_detector_is_judged_by_what_comes_before_its_selection(tmp_path, preset):
    x = torch.randn(64, 3, 8, 8)
    x[:2, 0, 0, 0] = torch.tensor([-5.0, 1])
    report = quantize(Detector(), x, tmp_path, "--preset", preset)
    layers = layers_of(report)
    assert {kind for (_, kind), layer in layers.items() if not layer["reason"]} == {"conv"}
    assert "what is behind" in report["least_snr_of"]
    assert run_model(tmp_path / "int8.pt2", x[:1])[0].shape == (0, 4)
    assert_pytorch_agrees(tmp_path / "int8.pt2", x[:1], x[1:2])


@pytest.mark.full(seconds=5)
def test_samples_in_which_nothing_is_found_are_refused(tmp_path):
    x = torch.randn(16, 3, 8, 8)
    x[:, 0, 0, 0] = -5
    assert "finds nothing in the 16 samples" in quantize(Detector(), x, tmp_path, status=1).stderr
    assert not (tmp_path / "int8.pt2").exists()


@pytest.mark.full(seconds=20)
def test_a_head_on_selected_rows_is_quantized_and_judged(tmp_path):
    model, x = Detector(has_head=True), torch.randn(64, 3, 8, 8)
    head = layers_of(quantize(model, x, tmp_path))["head", "linear"]
    assert not head["reason"]
    assert head["output_snr_db"] > 25
    # Only the head is spoilt, by one scale for weights of unlike sizes.
    model.head.weight.data[:2] *= 1e-3
    model.head.bias.data.zero_()
    flags = "--method", "plain", "--per-tensor"
    assert_says(quantize(model, x, tmp_path, *flags, status=1), "loses too much", "'head'")


class TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.proposals = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 5, 1)
        self.head = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
        self.register_buffer("anchors", 8 * torch.rand(64, 2))

    def forward(self, x):
        features = self.body(x).relu()
        places = self.proposals(features)[0].flatten(1).t()
        corners, scores = self.anchors + places[:, :2], places[:, 4].sigmoid()
        keep = (scores > scores.mean()) & (x[0, 0, 0, 0] > -1)
        boxes = torch.cat([corners, corners + 2 * places[:, 2:4].exp()], 1)[keep]
        boxes = boxes[torchvision.ops.nms(boxes, scores[keep], 0.5)[:10]]
        return self.head(torchvision.ops.roi_align(features, [boxes], 4, sampling_ratio=2))


@pytest.mark.full(seconds=15)
def test_a_second_stage_is_measured_on_the_float_models_proposals(tmp_path):
    x = torch.randn(64, 3, 8, 8)
    x[:2, 0, 0, 0] = torch.tensor([-5.0, 1])
    layers = layers_of(quantize(TwoStages(), x, tmp_path))
    assert layers["head.0", "conv"]["input"]["bits"] == 8
    assert layers["head.0", "conv"]["output_snr_db"] > 30
    assert_pytorch_agrees(tmp_path / "int8.pt2", x[:1], x[1:2])


class BranchingHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        rows = self.first(x)[x[:, 0] > 1]
        return torch.cond(
            rows.shape[0] > 1,
            lambda rows: self.second(rows.squeeze(0)).sum(0),  # which one row would break
            lambda rows: rows.new_zeros(4),
            (rows,),
        )


@pytest.mark.full(seconds=6)
def test_calibration_computes_no_branch_that_is_not_taken(tmp_path):
    x = torch.randn(128, 16)
    first, second = quantize(BranchingHead(), x, tmp_path, rows=8)["layers"]
    assert first["reason"] is None
    assert "lies in a branch" in second["reason"]
    assert_pytorch_agrees(tmp_path / "int8.pt2", x[:8] + 1, 2 * torch.eye(8, 16))


@pytest.mark.full(seconds=20)
def test_experts_are_quantized_even_if_one_gets_no_rows(tmp_path):
    model, x = Experts(), torch.randn(256, 24)
    model.router.bias.data[3] = -50
    options = {"rows": 8, "dynamic_shapes": ANY_BATCH}
    layers = layers_of(quantize(model, x, tmp_path, "--skip", "router", **options))
    for index in range(4):
        layer = layers[f"experts.{index}.0", "linear"]
        assert layer["weight"]["bits"] == 8
        assert (layer["input"] is None) == (index == 3)
        assert index == 3 or layer["output_snr_db"] > 30
    assert "add" not in {kind for _, kind in layers}
    assert_all_close(run_model(tmp_path / "int8.pt2", x), run_eager(model, x), 3e-2)
    assert_pytorch_agrees(tmp_path / "int8.pt2", x)
    result = quantize(model, x, tmp_path, "--method", "plain", status=1, **options)
    assert_says(result, "experts.3.0", "no sample selects any rows")


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)

    def forward(self, x):
        return branches(torch.cat([x[:, :3], self.layer(x)[:, :1]], 1))


@pytest.mark.full(seconds=15)
def test_several_models_each_keep_their_own_counts(tmp_path):
    models, x = {"first": Uneven().eval(), "second": Uneven().eval()}, torch.randn(64, 16)
    programs = {name: torch.export.export(model, (x[:8],)) for name, model in models.items()}
    package_pt2(tmp_path / "both.pt2", exported_programs=programs)
    data, output = save_data(tmp_path / "data.npz", {"x": x}), tmp_path / "int8.pt2"
    taper("quantize", tmp_path / "both.pt2", "--data", data, "-o", output)
    for name, model in models.items():
        for case in (x[:8].abs(), torch.eye(8, 16) - 0.5):
            assert_all_close(run_model(output, case, "--model", name), run_eager(model, case), 0.1)


@pytest.mark.full
def test_wide_experts_are_calibrated_a_few_at_a_time(tmp_path):
    model, x = Experts(width=64), torch.randn(256, 64)
    model.experts = nn.ModuleList(
        nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 64)) for _ in range(4)
    )
    model = nn.Sequential(nn.Linear(64, 64), model, nn.Linear(64, 64))
    flags = "--group-size", 32, "--skip", "0", "--skip", "1.router"
    quantize(model, x, tmp_path, *flags, rows=8, dynamic_shapes=ANY_BATCH)
    assert_all_close(run_model(tmp_path / "int8.pt2", x), run_eager(model, x), 3e-2)


@pytest.mark.full(seconds=25)
def test_quantization_aware_training_with_empty_selections(tmp_path):
    model, x = Experts(), torch.randn(64, 24)
    flags = "--method", "plain", "--steps", 12, "--batch", 2, "--no-check", "--skip", "router"
    layers = layers_of(quantize(model, x, tmp_path, *flags, rows=8, dynamic_shapes=ANY_BATCH))
    for index in range(4):  # The average extremes of a row or two of normal values
        coding = layers[f"experts.{index}.0", "linear"]["input"]
        assert -4 < coding["min"] < -1
        assert 1 < coding["max"] < 4


# ---- Training ----


def test_experts_train(tmp_path):
    model = Experts(count=3, width=6)
    model.router.bias.data[2] = -50
    arrays = {"x": torch.randn(SAMPLES, 6), "y": torch.randn(SAMPLES, 6)}
    path = save(model, [arrays["x"][:BATCH]], tmp_path / "model.pt2")
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: functional.mse_loss(model(b["x"]), b["y"])
    )


class Positives(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.second(self.first(x).tanh()[x[:, 0] > 0])


class OfPositives(nn.Module):
    def forward(self, rows):
        return rows[rows[:, 0] < rows[:, 1] + 1].square().sum() + rows.sum()


def with_an_empty_batch():
    """And then one that has a single row to select."""
    x = torch.randn(SAMPLES, 6)
    x[BATCH : 3 * BATCH - 1, 0] = -1
    x[3 * BATCH - 1, 0] = 1
    return x


@pytest.mark.full(seconds=8)
def test_a_loss_module_takes_selected_rows_and_selects(tmp_path):
    model, loss, arrays = Positives(), OfPositives(), {"x": with_an_empty_batch()}
    path = save(model, [arrays["x"][:BATCH]], tmp_path / "model.pt2")
    any_rows = ({0: torch.export.Dim("rows", min=0)},)
    module = export(loss, torch.randn(4, 3), tmp_path / "loss.pt2", dynamic_shapes=any_rows)
    data = save_data(tmp_path / "all.npz", arrays)
    expected = np.mean([loss(model(x)).item() for x in arrays["x"].split(BATCH)])
    score = evaluate(path, data, "--loss", module, "--batch", BATCH)
    assert score["loss"] == pytest.approx(expected, rel=1e-5)
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: loss(model(b["x"])), "--loss", module
    )


class Branching(Positives):
    """Gives its own loss."""

    def forward(self, x):
        rows = self.first(x).tanh()[x[:, 0] > 0]
        best = torch.cond(
            rows.shape[0] > 1,
            lambda rows: rows.squeeze(0).square().sum(0),  # which one row would break
            lambda rows: rows.sum(0),
            (rows,),
        )
        return self.second(best).square().sum()


@pytest.mark.full(seconds=8)
def test_a_branch_on_an_empty_selection_trains(tmp_path):
    model, arrays = Branching(), {"x": with_an_empty_batch()}
    path = save(model, [arrays["x"][:BATCH]], tmp_path / "model.pt2")
    assert_trains_as_eager(
        tmp_path, model, path, arrays, lambda b: model(b["x"]), "--loss", "output"
    )


class Dropping(Positives):
    def forward(self, x):
        rows = functional.dropout(self.first(x)[x[:, 0] > 0], 0.2, self.training)
        return self.second(rows).square().sum()


@pytest.mark.full(seconds=5)
def test_a_model_that_was_exported_for_training_is_written_back(tmp_path):
    x, output = with_an_empty_batch(), tmp_path / "out.pt2"
    path = save(Dropping(), [x[:BATCH]], tmp_path / "model.pt2")
    data = save_data(tmp_path / "data.npz", {"x": x})
    taper("train", path, "--data", data, "--loss", "output", "--batch", BATCH, "-o", output)
    module = torch.export.load(output).module()
    for case in (x, -x.abs()):
        assert_all_close(run_model(output, case), run_eager(module, case))


def test_what_cannot_be_paired_or_resized_is_refused(tmp_path):
    path = export(Positives(), torch.randn(4, 6), tmp_path / "model.pt2")
    data = save_data(tmp_path / "data.npz", {"x": torch.ones(8, 6), "y": torch.ones(8, 3)})
    for command in (("eval",), ("train", "-o", tmp_path / "out.pt2")):
        result = taper(*command, path, "--data", data, status=1)
        assert_says(result, "output 0 depends on data")
    result = taper("run", path, *save_inputs(torch.ones(8, 6), tmp_path), "--resize", status=1)
    assert_says(result, "pins dimension 0")


# ---- The others ----


class Columns(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([True, False, True, True]))

    def forward(self, x):
        return x[:, self.mask] * 2


def test_a_count_that_no_row_bears_on_allows_another_batch(tmp_path):
    path, x = export(Columns(), torch.randn(3, 4), tmp_path / "model.pt2"), torch.randn(7, 4)
    assert_all_close(run_model(path, x, "--resize"), run_eager(Columns(), x))


@pytest.mark.full(seconds=15)
def test_a_detector_runs_on_a_picture_and_is_timed_and_tuned(tmp_path):
    path = export(Detector().eval(), torch.randn(1, 3, 8, 8), tmp_path / "model.pt2")
    pixels = np.random.default_rng(0).integers(128, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    run = "run", path, tmp_path / "a.png", "--preprocess", "imagenet"
    report = taper_json(*run)
    assert "top" not in report
    assert 0 < report["outputs"][0]["shape"][0] < 36
    assert_says(taper(*run, "--top", 2, status=1), "depends on data")
    result = taper("bench", path, "--runs", 3, "--profile", "--static")
    assert_says(result, "where sizes depend on data")
    cache = {"TAPER_CACHE": tmp_path / "cache"}
    tuned = taper_json("tune", path, "--seconds", 4, env=cache)
    assert tuned["measured"] > tuned["wrong"] == tuned["failed"] == 0


@pytest.mark.full(seconds=4)
def test_autocast_reaches_selected_rows(tmp_path):
    model, x = Positives(), with_an_empty_batch()
    path = export(model, x, tmp_path / "model.pt2")
    assert_all_close(run_model(path, x, "--autocast", "bf16"), run_eager(model, x), 2e-2)
    assert run_model(path, -x.abs(), "--autocast", "bf16")[0].shape == (0, 3)
    assert "bf16" in taper("inspect", path, "--autocast", "bf16", "--stage", "source").stdout


@pytest.mark.full(seconds=4)
def test_verify_names_the_comparison_that_selects_otherwise(tmp_path):
    def positive(x):
        y = x @ x.t()
        return y[y > 0.3]

    x = torch.randn(200, 64)
    path = export(positive, x, tmp_path / "model.pt2")
    result = taper("verify", path, *save_inputs(x, tmp_path), "--autocast", "bf16", status=1)
    assert_says(result, "first strays", "lt bool")


@pytest.mark.full(seconds=8)
def test_torch_compile_is_right_or_falls_back():
    def function(x, repeats):
        return x[x[:, 0] > 0] * 2, x.repeat_interleave(repeats, 0) + 1

    torch.compiler.reset()
    fast = torch.compile(function, backend=compile_graph, fullgraph=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", package.Note)
        for x in some_none_and_all(3, 2):
            case = x, torch.tensor([2, 0, 1])
            assert_all_close(fast(*case), function(*case))
        case = x, torch.tensor([70_000, 0, 1])
        with pytest.warns(package.Note, match="runs in eager"):
            assert_all_close(fast(*case), function(*case))
