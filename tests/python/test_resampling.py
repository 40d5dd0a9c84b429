"""interpolate and grid_sample where rounding decides: sizes, nearest pixels and large pictures."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from conformance.judge import difference
from helpers import assert_all_close, export, rewritten, run_eager, run_model

F = functional


def assert_each_element_matches(folder, function, *cases, dynamic=None):
    path = export(function, cases[0], folder / "model.pt2", dynamic_shapes=dynamic)
    for case in cases:
        pairs = zip(run_model(path, case), run_eager(function, case), strict=True)
        faults = [difference(*pair, "float32", "float32") for pair in pairs]
        assert not any(faults), (case[0].shape, faults)


@pytest.mark.parametrize("recomputes", [False, True])
def test_any_factor_of_a_dynamic_length(recomputes, tmp_path):
    """In float64, 90 * 0.7 is under 63, 100 * 0.29 under 29 and 100 * 1.15 under 115."""

    def scale(x):
        return [
            F.interpolate(x, scale_factor=k, mode="linear", recompute_scale_factor=recomputes)
            for k in (0.3, 0.7, 0.29, 1.15, 1 / 3, 2**0.5, 1.02)
        ]

    lengths = [23, 7, 10, 89, 90, 91, 100, 170, 180, 190, 200, 330, 640, 720, 44100]
    cases = [(torch.randn(1, 1, length),) for length in lengths]
    assert_each_element_matches(tmp_path, scale, *cases, dynamic=[{2: Dim.AUTO}])


def test_factors_that_may_keep_or_double_a_size(tmp_path):
    def scale(x):
        modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
        modes += [{"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic")]
        return [F.interpolate(x, scale_factor=(1.05, 2.05), **mode) for mode in modes]

    sizes = [(30, 25), (9, 11), (19, 21), (19, 53), (19, 54), (103, 10), (104, 10), (9, 200)]
    cases = [(torch.randn(1, 2, *size),) for size in sizes]
    assert_each_element_matches(tmp_path, scale, *cases, dynamic=[{2: Dim.AUTO, 3: Dim.AUTO}])


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="without fused multiply-adds, PyTorch itself rounds positions otherwise",
)
def test_wide_pictures(tmp_path):
    def resample(x, grid):
        return [
            *(
                F.interpolate(x, (3, width), mode=mode, antialias=smooths)
                for width in (1111, 5003)
                for mode in ("bilinear", "bicubic")
                for smooths in (False, True)
            ),
            *(
                F.grid_sample(x, grid[..., :2], mode, padding, align_corners=False)
                for mode in ("bilinear", "bicubic", "nearest")
                for padding in ("zeros", "reflection")
            ),
            F.grid_sample(x[None], grid[None], padding_mode="reflection", align_corners=False),
        ]

    case = 5 * torch.randn(1, 1, 3, 3001), 3 * torch.rand(1, 2, 1000, 3) - 1.5
    assert_each_element_matches(tmp_path, resample, case)


def test_a_scaled_size_in_later_layers_and_in_a_written_file(tmp_path):
    model = nn.Sequential(
        nn.Upsample(scale_factor=0.7, mode="bilinear"),
        nn.Conv2d(2, 3, 3, 2),
        nn.Upsample(scale_factor=1.15),
    )
    sizes = [{2: Dim.AUTO, 3: Dim.AUTO}]
    path = export(model, torch.randn(1, 2, 20, 24), tmp_path / "model.pt2", dynamic_shapes=sizes)
    written, x = rewritten(path), torch.randn(1, 2, 90, 288)
    expected = run_eager(model, x)
    assert_all_close(run_model(path, x), expected)
    assert_all_close(run_model(written, x), expected)
    assert_all_close(run_eager(torch.export.load(written).module(), x), expected)
