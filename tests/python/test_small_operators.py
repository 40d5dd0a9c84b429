"""Factorizations, solvers and special functions, on the inputs that PyTorch's samples lack."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import linalg, nn

from helpers import (
    assert_close,
    assert_matches_eager,
    export,
    run_eager,
    run_model,
    save_inputs,
    taper,
)
from training import ANY_BATCH, assert_says, save_arrays


def factorize(a):
    definite = a @ a.mT + torch.eye(3)
    return linalg.inv(a), *linalg.qr(a), *linalg.slogdet(a), linalg.cholesky(definite)


@pytest.mark.full(seconds=6)
def test_matrices_at_any_batch():
    triangular = torch.randn(7, 3, 3).triu() + 3 * torch.eye(3)
    others = [triangular, triangular.flip(1)]
    assert_matches_eager(
        factorize, torch.randn(2, 3, 3), dynamic_shapes=ANY_BATCH, other_inputs=others
    )


@pytest.mark.full(seconds=3)
def test_a_matrix_without_a_factorization_stops_the_run(tmp_path):
    good, singular = torch.eye(2), torch.ones(2, 2)
    model = export(
        lambda a, b: (linalg.inv(a), linalg.cholesky(b)), (good, good + 1), tmp_path / "m.pt2"
    )
    for case, words in [((singular, good), "singular"), ((good, singular), "positive definite")]:
        assert_says(taper("run", model, *save_inputs(case, tmp_path), status=1), words)


def test_a_large_matrix_is_refused(tmp_path):
    model = export(linalg.inv, torch.eye(65), tmp_path / "m.pt2")
    result = taper("run", model, *save_inputs(torch.eye(65), tmp_path), status=1)
    assert_says(result, "linalg_inv", "order above 64")


class Degenerate(nn.Module):
    """Matrices at which the factorizations skip a step."""

    def __init__(self):
        super().__init__()
        self.singular = nn.Parameter(torch.tensor([[0.0, 1, 2], [0, 3, 1], [0, 1, 5]]))
        self.triangular = nn.Parameter(torch.tensor([[2.0, 1, 2], [0, 3, 1]]))

    def forward(self, x):
        q, r = linalg.qr(self.triangular)
        return (x * r).sum() + (x[:, :2] * q).sum() + linalg.det(self.singular)


@pytest.mark.full(seconds=6)
def test_gradients_where_a_step_is_skipped(tmp_path):
    model, x, out = Degenerate(), torch.randn(2, 3), tmp_path / "w.safetensors"
    path, data = export(model, x, tmp_path / "m.pt2"), save_arrays(tmp_path / "x.npz", x=x)
    flags = ("--loss=output", "--batch=2", "--steps=1", "--optimizer=sgd", "--lr=1", "--no-shuffle")
    taper("train", path, "--data", data, "-o", out, *flags)
    model(x).backward()
    assert_close(model.triangular - load_file(out)["triangular"], model.triangular.grad)
    cofactors = torch.tensor([[14.0, 0, 0], [-3, 0, 0], [-5, 0, 0]])
    assert_close(model.singular - load_file(out)["singular"], cofactors)


@pytest.mark.full(seconds=5)
def test_special_functions_over_their_range(tmp_path):
    def functions(x):
        special = torch.special
        bessel = [f(x) for f in (special.i0, special.i0e, special.i1, special.i1e)]
        return *bessel, *(torch.polygamma(order, x) for order in (2, 3, 12))

    x = torch.cat([torch.randn(300, dtype=torch.float64) * scale for scale in (0.1, 5, 20, 150)])
    outputs = run_model(export(functions, x, tmp_path / "m.pt2"), x)
    for actual, expected in zip(outputs, functions(x), strict=True):
        torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-9, atol=0)


@pytest.mark.full(seconds=3)
def test_nextafter_is_exact(tmp_path):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def neighbours(x):
        rows = [row.to(dtype) for row, dtype in zip(x, dtypes, strict=True)]
        return [torch.nextafter(row[:, None], row) for row in rows]

    def edges(info):
        sizes = [info.tiny * k for k in (0, info.eps, 0.5, 1, 1.1, 2, 2.1, 4)]
        sizes += [1, 1.9, info.max, torch.inf]
        return [*sizes, *(-size for size in sizes), torch.nan]

    case = torch.tensor([edges(torch.finfo(dtype)) for dtype in dtypes], dtype=torch.float64)
    path, expected = export(neighbours, case, tmp_path / "m.pt2"), run_eager(neighbours, case)
    for actual, wanted in zip(run_model(path, case), expected, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.full(seconds=3)
def test_fractional_pools_place_their_windows_as_eager():
    def pool(x, samples):
        flat = {"return_indices": True, "_random_samples": samples[..., :2]}
        return (
            F.fractional_max_pool2d(x[:, :, 0], (2, 3), (5, 4), **flat),
            F.fractional_max_pool2d(x[0, :, 0], 2, (1, 7), **flat),
            F.fractional_max_pool3d(x, (2, 3, 2), (3, 4, 5), None, True, samples),
        )

    assert_matches_eager(pool, (torch.randn(2, 3, 8, 11, 13), torch.rand(2, 3, 3)))
