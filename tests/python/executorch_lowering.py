"""`make test-executorch`: ExecuTorch lowers what `taper quantize` writes, and runs it."""

import re
import runpy

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchvision.models.resnet import BasicBlock, ResNet

from helpers import ROOT, export, randomize_norms, relative_error, run_eager, taper
from quantizing import Residual
from training import ANY_BATCH, save_arrays

MODELS = {
    "small": (Residual, (3, 6, 6)),
    "depthwise": (runpy.run_path(ROOT / "examples/fashion/train.py")["Classifier"], (1, 28, 28)),
    "resnet": (lambda: ResNet(BasicBlock, [1, 1, 1, 1], 10), (3, 64, 64)),
}


def quantized(folder, name, *flags, dynamic_shapes=None):
    make, shape = MODELS[name]
    x, model, out = torch.randn(16, *shape), folder / "model.pt2", folder / "int8.pt2"
    export(randomize_norms(make()).eval(), x[:2].clone(), model, dynamic_shapes=dynamic_shapes)
    data = save_arrays(folder / "data.npz", x=x.numpy())
    taper("quantize", model, "--data", data, "-o", out, "--no-check", *flags)
    return torch.export.load(out), x[:2].clone()


def calls_outside_delegates(lowered):
    nodes = lowered.exported_program().graph.nodes
    return [node.target.__name__ for node in nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    ("name", "flags", "shapes"),
    [
        ("depthwise", (), None),
        ("small", ("--per-tensor",), ({0: torch.export.Dim("batch", max=16)},)),
        ("resnet", (), None),
    ],
)
def test_xnnpack_takes_every_layer(tmp_path, name, flags, shapes):
    program, x = quantized(tmp_path, name, "--preset", "xnnpack", *flags, dynamic_shapes=shapes)
    (expected,) = run_eager(program.module(), x)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    outside = calls_outside_delegates(lowered)
    if shapes:  # XNNPACK takes no reshape to a size that is computed
        assert not [call for call in outside if re.search("conv|linear|mm|per_channel", call)]
    else:
        assert outside == ["executorch_call_delegate", "getitem"]
    file = lowered.to_executorch().buffer
    assert len(file) < 1.2 * (tmp_path / "int8.pt2").stat().st_size, "the weights are still int8"
    (actual,) = Runtime.get().load_program(file).load_method("forward").execute([x])
    # XNNPACK rounds each bias to an integer, which moves some codes by one.
    assert relative_error(actual, expected) < 0.03


def test_the_default_preset_lowers_to_the_edge_dialect(tmp_path):
    program, x = quantized(tmp_path, "small", dynamic_shapes=ANY_BATCH)
    (expected,) = run_eager(program.module(), x)
    (actual,) = run_eager(to_edge_transform_and_lower(program).exported_program().module(), x)
    assert relative_error(actual, expected) < 1e-4
