"""torchvision's operators, the sorts around them, and whole detectors, against eager PyTorch."""

import runpy
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import ops

from helpers import (
    ROOT,
    assert_all_close,
    assert_close,
    assert_matches_eager,
    export,
    relative_error,
    rewritten,
    run_eager,
    run_model,
    runnable_targets,
    save_inputs,
    taper,
)
from test_gradients import Cases, train

ANY = torch.export.Dim.DYNAMIC
NAN, INF = float("nan"), float("inf")
every_target = pytest.mark.parametrize(
    "everywhere", [False, pytest.param(True, marks=pytest.mark.full(seconds=12))]
)


def targets(everywhere):
    return runnable_targets() if everywhere else (None,)


def random_boxes(count, extent=40, side=16):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * side], 1)


def sorts(x, whole):
    close = 1 + x.double() * 2.0**-48  # they differ only in the bits that a first pass leaves
    rows = (x, x.round(), close, whole, whole >> 58, whole.abs() >> 55)
    orders = [row.argsort(stable=True, descending=down) for row in rows for down in (False, True)]
    return (
        orders[::2],
        [order[:, :45] for order in orders[1::2]],
        x.neg().argsort(stable=True)[:, :300],
    )


def keys(length):
    x, whole = torch.randn(3, length), torch.randint(-(2**63), 2**63 - 1, (3, length))
    x[1] = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-42, -1])[whole[1] % 8]
    x[2] = (torch.arange(length) - length // 2).abs()
    x[0, ::17] += 9 * (length > 1000)  # a sample of these misleads a top-k
    whole[0, :2] = torch.tensor([2**63 - 1, -(2**63)])
    return x, whole


@every_target
def test_sorts_are_stable_on_any_keys(everywhere):
    assert_matches_eager(
        sorts,
        keys(700),
        dynamic_shapes=({1: torch.export.Dim.AUTO},) * 2,
        other_inputs=[keys(301), keys(5000)],
        targets=targets(everywhere),
    )


def suppressions(boxes, scores):
    found = scores > 0
    boxes, scores = boxes[found], scores[found]
    keeps = [ops.nms(boxes, scores, threshold) for threshold in (0.1, 0.5, -1.0)]
    return keeps, keeps[1][:5], ops.nms(boxes.double(), scores.double(), 0.1)


def scenes(count=300):
    boxes, scores = random_boxes(count), torch.rand(count)
    # Whole numbers give overlaps of just 1/2 and 1/10, and these scores have ties.
    coarse = (boxes / 4).round(), (scores * 8).ceil()
    odd = boxes.clone()
    odd.view(-1)[torch.randperm(4 * count)[:60]] = torch.tensor([NAN, INF, -INF, 0.0]).repeat(15)
    lone = torch.arange(count) == 7
    return [(boxes, scores), coarse, (odd, scores), (boxes, lone.float()), (boxes, -scores)]


@every_target
def test_nms(everywhere):
    first, *others = scenes()
    assert_matches_eager(suppressions, first, other_inputs=others, targets=targets(everywhere))


@pytest.mark.full(seconds=6)
def test_batched_nms_decomposed_and_interpreted(tmp_path):
    def by_class(boxes, scores, classes):
        return ops.batched_nms(boxes, scores, classes, 0.1)

    inputs = (*scenes()[1], torch.randint(4, (300,)))
    path = export(by_class, inputs, tmp_path / "model.pt2", decomposed=True)
    assert_all_close(run_model(path, inputs), run_eager(by_class, inputs))
    taper("verify", path, *save_inputs(inputs, tmp_path))


def regions(count=9):
    """Some lie partly or wholly outside a picture of 26 by 34, and some are turned inside out."""
    boxes = random_boxes(count, 36, 30) - 6
    boxes[:4] = torch.tensor([[-40, 2, -9, 8], [9, 20, 3, 9], [1, 3, 1, 3], [-5, -3, 61, 47]])
    return torch.cat([torch.randint(2, (count, 1)), boxes], 1)


def pools(x, rois):
    rois = rois[rois[:, 0] >= 0]
    return (
        ops.roi_align(x, rois, (3, 2), 0.5, 2),
        ops.roi_align(x, rois, (2, 3), 0.5, aligned=True),
        torch.ops.torchvision.roi_pool(x, rois, 0.5, 3, 2),
    )


@every_target
def test_roi_align_and_roi_pool(everywhere):
    x = torch.randn(2, 19, 13, 17)
    others = [(x.round(), regions().round()), (x, -torch.ones(9, 5))]
    assert_matches_eager(pools, (x, regions()), other_inputs=others, targets=targets(everywhere))


@pytest.mark.full(seconds=10)
def test_regions_of_any_picture():
    def more_pools(x, rois):
        return (
            ops.roi_align(x, rois, 1),
            ops.roi_align(x, rois, 7, 0.25),
            ops.roi_align(x, [rois[:, 1:]], 2, 0.5, 3, aligned=True),
            ops.roi_pool(x, rois, 1),
        )

    assert_matches_eager(
        more_pools,
        (torch.randn(2, 5, 13, 17), regions()),
        decomposed=True,
        dynamic_shapes=({2: ANY, 3: ANY}, {0: ANY}),
        other_inputs=[
            (torch.randn(2, 5, 90, 70), regions(200)),
            (torch.randn(2, 5, 2, 2), regions()),
        ],
    )


@pytest.mark.full(seconds=4)
def test_roi_pool_passes_over_nan():
    x = torch.tensor([NAN, NAN, NAN, -INF, -INF, 1, INF])[torch.randint(7, (2, 3, 13, 17))]
    assert_matches_eager(
        lambda x, rois: torch.ops.torchvision.roi_pool(x, rois, 0.5, 5, 6), (x, regions())
    )


def deformations(x, offsets, mask, weight, bias):
    plain = offsets[:, :12, :, :8]
    return (
        ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (3, 1), (1, 2), mask),
        ops.deform_conv2d(x[:, :6], plain, weight),
    )


DEFORMED = [(2, 12, 8, 9), (2, 36, 6, 9), (2, 18, 6, 9), (4, 6, 3, 2), (4,)]


@every_target
def test_deform_conv2d(everywhere):
    x, offsets, *rest = (torch.randn(shape) for shape in DEFORMED)
    others = [(x, (offsets * 5).round(), *rest), (x, offsets * INF, *rest)]
    assert_matches_eager(
        deformations, (x, offsets * 2, *rest), other_inputs=others, targets=targets(everywhere)
    )


@pytest.mark.full
def test_gradients(tmp_path):
    rois, picture = regions().double(), [(2, 3, 13, 17)]
    boxes = random_boxes(20).double()

    def from_zero_offsets(x, offsets, *rest):
        return deformations(x, offsets - offsets.detach(), *rest)[0]

    cases = {
        "fixed": (lambda x: ops.roi_align(x, rois, (3, 2), 0.5, 2), picture),
        "adaptive": (lambda x: ops.roi_align(x, rois, (2, 3), 0.5, aligned=True), picture),
        "pool": (lambda x: ops.roi_pool(x, rois, (3, 2), 0.5), picture),
        "ties": (lambda x: ops.roi_pool(x - x.detach(), rois, 2, 0.5), picture),
        "deformed": (lambda *operands: deformations(*operands)[0], DEFORMED),
        "whole": (from_zero_offsets, DEFORMED),
        "kept": (lambda scores: scores[ops.nms(boxes, scores, 0.1)].square().sum(), [(20,)]),
    }
    model, x = Cases(cases), torch.zeros(1, 1, dtype=torch.float64)
    y = torch.randn_like(model(x))
    path = export(model, x, tmp_path / "model.pt2")
    nn.functional.mse_loss(model(x), y).backward()
    state = train(tmp_path, path, x, y, "--steps", 1, "--batch", 1, "--optimizer", "sgd", "--lr", 1)
    for name, parameter in model.named_parameters():
        assert_close(parameter.detach() - state[name], parameter.grad, 1e-9, name)


@pytest.mark.full(seconds=15)
def test_a_written_file_runs_in_pytorch_and_in_taper(tmp_path):
    def everything(boxes, scores, x, rois, *deformed):
        return suppressions(boxes, scores)[0][0], pools(x, rois), deformations(*deformed)[0]

    rest = (torch.randn(2, 3, 13, 17), regions(), *(torch.randn(shape) for shape in DEFORMED))
    cases = [(*scene, *rest) for scene in scenes(40)]
    source = export(everything, cases[0], tmp_path / "model.pt2")
    path = rewritten(source)
    written = torch.export.load(path).module()
    for case in cases:
        assert_all_close(run_eager(written, case), run_eager(everything, case))
        assert_all_close(run_model(path, case), run_eager(everything, case))


class TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 1, 3, 2)
        self.classes = nn.Linear(64, 5)
        self.anchors = nn.Buffer(random_boxes(25, 14, 10))

    def forward(self, picture):
        features = self.stem(picture).relu()
        keep = ops.nms(self.anchors, self.head(features).flatten(), 0.1)
        pooled = ops.roi_align(features, [self.anchors[keep]], 2, 0.5, 2)
        return self.anchors[keep], self.classes(pooled.flatten(1))


@pytest.mark.full(seconds=15)
def test_a_quantized_detector_runs_in_pytorch_too(tmp_path):
    import torch.ao.quantization.fx._decomposed

    pictures, output = torch.randn(32, 3, 24, 24), tmp_path / "int8.pt2"
    path = export(TwoStages(), pictures[:1].clone(), tmp_path / "model.pt2")
    np.savez(tmp_path / "data.npz", picture=pictures.numpy())
    taper("quantize", path, "--data", tmp_path / "data.npz", "-o", output)
    assert "quantize(" in taper("inspect", output, "--stage", "graph").stdout
    expected = run_eager(torch.export.load(output).module(), pictures[:1])
    assert_all_close(run_model(output, pictures[:1]), expected, 0.01)


@pytest.mark.full(seconds=5)
def test_autocast_keeps_positions_wide(tmp_path):
    class Deformed(nn.Module):
        def __init__(self):
            super().__init__()
            self.offsets, self.conv = nn.Conv2d(8, 18, 3), ops.DeformConv2d(8, 8, 3)

        def forward(self, x):
            return self.conv(x, self.offsets(x))

    model, x = Deformed(), torch.randn(1, 8, 5, 600)
    path = export(model, x, tmp_path / "model.pt2")
    assert (
        relative_error(run_model(path, x, "--autocast", "bf16")[0], run_eager(model, x)[0]) < 0.02
    )


@pytest.mark.full(seconds=5)
def test_refusals(tmp_path):
    def align(x, rois):
        return ops.roi_align(x, rois, 2, 1, 2)

    x, path = torch.randn(2, 3, 5, 5), tmp_path / "model.pt2"
    export(align, (x, regions()), path)
    taper("inspect", path, "--target", "sm_90", "--stage", "source")
    for rois, cause in ((regions() * INF, "not finite"), (regions() + 2, "out of range")):
        assert cause in taper("run", path, *save_inputs((x, rois), tmp_path), status=1).stderr
    export(align, (x.half(), regions().half()), path)
    assert "coordinates of 16 bits" in taper("bench", path, status=1).stderr
    export(lambda boxes, scores: ops.nms(boxes, scores, 0.5), scenes()[0], path)
    result = taper("inspect", path, "--target", "sm_90", "--stage", "source", status=1)
    assert "suppression is not supported on a GPU" in result.stderr


@pytest.mark.full(seconds=4)
def test_a_deep_linear_layer_goes_in_parts(tmp_path):
    model, x = nn.Sequential(nn.Linear(12544, 260), nn.ReLU()), torch.randn(40, 12544)
    path = export(model, x, tmp_path / "model.pt2", dynamic_shapes=({0: ANY},))
    assert "over [896]" in taper("inspect", path, "--stage", "kernels").stdout
    for rows in (x, x[:3]):
        assert_all_close(run_model(path, rows), run_eager(model, rows))


@pytest.mark.full(seconds=8)
def test_the_example_prints_as_many_boxes_as_were_found(tmp_path):
    def bright_pixels(picture):
        (found,) = torch.where(picture[0, :, :, 0].flatten() > 99)
        corners = torch.stack([found % 2, found // 2], 1) / 2
        return torch.cat([corners, corners + 0.5], 1), picture.flatten()[3 * found] / 255, found

    path = export(bright_pixels, torch.zeros(1, 2, 2, 3, dtype=torch.uint8), tmp_path / "model.pt2")
    taper("compile", path, "-o", tmp_path)
    sources = [ROOT / "examples/detect/detect.c", tmp_path / "libmodel.a"]
    flags = ["-Wall", "-Werror", "-I.", "-lm", "-pthread", "-o", "detect"]
    subprocess.run(["cc", *sources, *flags], cwd=tmp_path, check=True)
    (tmp_path / "labels.txt").write_text("first\nsecond\nthird\nfourth\n")
    for level, expected in ((51, "0 found"), (204, "1 found second 0.800 3 0 6 2")):
        picture = np.zeros((4, 6, 3), np.uint8)
        picture[:2, 3:] = level
        (tmp_path / "picture.ppm").write_bytes(b"P6\n6 4\n255\n" + picture.tobytes())
        command = ["./detect", "labels.txt", "picture.ppm"]
        assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == expected.split()


def assert_same_detections(actual, expected):
    """Two boxes whose scores differ by a rounding may change places."""
    assert_close(actual[1], expected[1], what="scores")
    apart = np.abs(actual[0] - expected[0][:, None]).max(2) + (actual[2] != expected[2][:, None])
    order = apart.argmin(1) if len(apart) else []
    assert sorted(order) == list(range(len(apart)))
    assert_all_close([array[order] for array in actual], expected)


@pytest.mark.full
@pytest.mark.parametrize("name", ["ssdlite", "faster_rcnn"])
def test_a_whole_detector_finds_what_torchvisions_own_does(name, tmp_path):
    detectors = runpy.run_path(str(ROOT / "bench" / "whole_detectors.py"))
    model, (example,) = detectors[name]()
    path = export(model, example, tmp_path / "model.pt2")
    counts = []
    for picture in (example, detectors["make_picture"](), model.blank()):
        with torch.no_grad():
            (found,) = model.stock([picture])
        expected = [found[key].numpy() for key in ("boxes", "scores", "labels")]
        assert_same_detections(run_model(path, picture), expected)
        counts.append(len(found["boxes"]))
    assert min(counts[:2]) > 10
    assert counts[2] == 0
