"""`taper inspect --input-shapes`."""

import pytest
import torch
from torch import nn

from helpers import export, taper, taper_json
from training import assert_says

DYNAMIC = torch.export.Dim.DYNAMIC


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 6), nn.Linear(6, 3)

    def forward(self, x, tokens):
        return self.head(self.words(tokens) + x[:, None])


def save(path, rows, length, dynamic_shapes=None):
    inputs = torch.randn(rows, 6), torch.randint(9, (rows, length))
    return export(Scorer(), inputs, path, dynamic_shapes=dynamic_shapes)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A dynamic export, a static one at the same sizes, and one at the sizes that are asked for."""
    folder = tmp_path_factory.mktemp("models")
    return (
        save(folder / "dynamic.pt2", 4, 5, ({0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC})),
        save(folder / "static.pt2", 4, 7),
        save(folder / "wanted.pt2", 2, 7),
    )


SHAPES = "--input-shapes", "[2,6],[2,7]"


def test_the_report_is_that_of_an_export_at_those_sizes(files):
    dynamic, static, wanted = files
    expected = taper_json("inspect", wanted)
    for report in (
        taper_json("inspect", dynamic, *SHAPES),
        taper_json("inspect", static, *SHAPES, "--resize"),
    ):
        for key in ("inputs", "outputs", "layers"):
            assert report[key] == expected[key], key
    assert taper_json("inspect", dynamic)["layers"] != expected["layers"]


def test_and_so_are_the_stages(files):
    dynamic, _, wanted = files
    graph = taper("inspect", dynamic, "--stage", "graph", *SHAPES).stdout
    assert "f32[2, 7, 3]" in graph and "symbol" not in graph
    kernels = "--stage", "kernels"
    assert taper_json("inspect", dynamic, *kernels, *SHAPES) == taper_json(
        "inspect", wanted, *kernels
    )


@pytest.mark.parametrize(
    ("index", "shapes", "status", "words"),
    [
        (0, "[2,6]", 1, "1 input was given"),
        (0, "[2,6],[2,7],[1]", 1, "3 inputs were given"),
        (0, "[2,5],[2,7]", 1, "float32[2, 5]"),
        (0, "[2,6],[3,7]", 1, "int64[3, 7]"),
        (0, "[2,6],[]", 1, "int64[]"),
        (1, "[2,6],[2,7]", 1, "--resize"),
        (0, "2x6", 2, "'2x6'"),
        (0, "[2,-6],[2,7]", 2, "'[2,-6],[2,7]'"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(files, index, shapes, status, words):
    result = taper("inspect", files[index], "--input-shapes", shapes, status=status)
    assert_says(result, "--input-shapes", words)
