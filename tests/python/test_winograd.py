"""3x3 convolutions give PyTorch's infinities and NaNs, though Winograd's method alone would not."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import export, run_eager, run_model, taper


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("winograd")
    torch.manual_seed(0)
    module = nn.Conv2d(16, 16, 3, padding=1)
    path = export(module, torch.randn(1, 16, 32, 32), folder / "model.pt2")
    assert "only for huge values" in taper("inspect", path, "--stage", "kernels").stdout
    taper("compile", path, "-o", folder / "library")
    return module, (path, folder / "library")


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38, -1e9, -1e6])
def test_one_unusual_input_reaches_only_its_own_outputs(value, doors):
    module, paths = doors
    x = torch.randn(1, 16, 32, 32)
    x[0, 3, 10, 13] = value
    (expected,) = run_eager(module, x)
    for path in paths:
        (actual,) = run_model(path, x)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
