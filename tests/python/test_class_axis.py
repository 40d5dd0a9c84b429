"""Where a sequence is as long as there are classes, labels fit two axes and the file decides."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import taper as package
from helpers import both_forms, export, taper
from training import assert_says, evaluate, save_arrays

SIZE = 5


class Head(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(SIZE, SIZE, 3, padding=1), nn.Linear(SIZE, SIZE)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


HEADS = {
    "conv": (lambda m, x: m.conv(x).relu() * 2, 1),
    "transposed conv": (lambda m, x: m.conv(x).transpose(1, 2), 2),
    "linear": (lambda m, x: 3 * m.linear(m.conv(x)), 2),
    "transposed linear": (lambda m, x: m.linear(x).permute(0, 2, 1), 1),
    "weight first": (lambda m, x: m.linear.weight @ x, 1),
    "softmax": (lambda m, x: (m.linear(x) @ x).log_softmax(1), 1),
}


def save_data(folder):
    x, y = torch.randn(4, SIZE, SIZE), torch.randint(SIZE, (4, SIZE))
    return x, y, save_arrays(folder / "data.npz", x=x, y=y)


@both_forms
@pytest.mark.parametrize("name", HEADS)
def test_the_last_layer_tells(name, decomposed, tmp_path):
    (compute, axis), (x, y, data) = HEADS[name], save_data(tmp_path)
    module = Head(compute)
    model = export(module, x, tmp_path / "model.pt2", decomposed)
    expected = pytest.approx(F.cross_entropy(module(x).movedim(axis, 1), y).item(), 1e-5)
    assert evaluate(model, data)["loss"] == expected
    if name == "conv":
        assert package.train(model, (x, y), tmp_path / "out.pt2").losses == [expected]
        soft = F.one_hot(y, SIZE).movedim(2, 1).float()
        data = save_arrays(tmp_path / "soft.npz", x=x, y=soft)
        assert evaluate(model, data, "--loss", "cross-entropy")["loss"] == expected


def test_a_dynamic_length_tells_and_otherwise_it_stops(tmp_path):
    module, (x, y, data) = (
        Head(lambda m, x: (m.linear.bias * x.mT).mT.sin() @ (x.mT @ x)),
        save_data(tmp_path),
    )
    static = export(module, x, tmp_path / "static.pt2")
    assert_says(taper("eval", static, "--data", data, status=1), "either could be the classes'")
    with pytest.raises(package.Error, match="length dynamic"):
        package.train(static, np.load(data), tmp_path / "out.pt2")
    length = ({2: torch.export.Dim.DYNAMIC},)
    dynamic = export(module, torch.randn(4, SIZE, 7), tmp_path / "dynamic.pt2", False, length)
    expected = F.cross_entropy(module(x), y).item()
    assert evaluate(dynamic, data)["loss"] == pytest.approx(expected, 1e-5)
