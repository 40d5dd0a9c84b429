"""The plain method against torchao's. One flipped rounding sets off many more, so only the
primitives can agree to the bit, and a step's gradient only where no value lies on a tie."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

from helpers import export, relative_error
from quantizing import Quantizer, Residual, Trainer, activation_grids, batches, operator_of

PRESETS = ["x86", pytest.param("xnnpack", marks=pytest.mark.full(seconds=20))]
EPSILON = 2**-12


def prepared(module, x, preset, trains):
    if preset == "x86":
        config = x86.get_default_x86_inductor_quantization_config(is_qat=trains)
        quantizer = x86.X86InductorQuantizer().set_global(config)
    else:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=trains)
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    graph = torch.export.export(copy.deepcopy(module), (x,)).module()
    return (prepare_qat_pt2e if trains else prepare_pt2e)(graph, quantizer)


def layers_of(module):
    """Each layer's codes, scales and bias."""

    def value(node):
        owner, _, name = node.target.rpartition(".")
        return getattr(module.get_submodule(owner), name).detach()

    layers = [node for node in module.graph.nodes if operator_of(node) in ("conv2d", "linear")]
    return [list(map(value, (*layer.args[1].args[:2], layer.args[2]))) for layer in layers]


def joined(tensors, names):
    return torch.cat([tensors[name].detach().flatten() for name in names])


def step(module, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(module(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("preset", ["x86", "xnnpack"])
def test_calibration_folds_and_rounds_to_the_same_bits(tmp_path, preset):
    module, data = Residual().eval(), [x for x, _ in batches(5)]
    theirs = prepared(module, data[0], preset, trains=False)
    for x in data:
        theirs(x)
    theirs = convert_pt2e(theirs)
    path = export(module, data[0], tmp_path / "model.pt2")
    ours = Quantizer(path, preset=preset, method="plain").calibrate(*data).save().module
    assert len(layers_of(ours)) == 4
    torch.testing.assert_close(layers_of(ours), layers_of(theirs), rtol=0, atol=0)


OBSERVERS = {
    "min-max": pt2e.MinMaxObserver,
    "moving-average": pt2e.MovingAverageMinMaxObserver,
    "histogram": pt2e.HistogramObserver,
}


def observed(path, name, data):
    """The input's scale and zero point: ours, and then torchao's."""
    observer = OBSERVERS[name](eps=EPSILON, dtype=torch.uint8)
    for x in data:
        observer(x)
    quantizer = Quantizer(path, observer=name, method="plain")
    (ours,) = activation_grids(quantizer.calibrate(*data).save().module)
    return ours, tuple(value.item() for value in observer.calculate_qparams())


@pytest.mark.parametrize("name", ["min-max", "moving-average"])
def test_observers_give_the_same_bits(tmp_path, name):
    path = export(nn.Linear(37, 2), torch.randn(3, 37), tmp_path / "model.pt2")
    for spread, center in ((1, 0), (30, -200), (0.5, 4), (1e-3, 0), (7, 1)):
        ours, theirs = observed(path, name, torch.randn(9, 3, 37) * spread + center)
        assert ours == theirs


def test_the_histogram_chooses_the_same_range(tmp_path):
    """torchao sums in float32, so its search now and then stops elsewhere."""
    path = export(nn.Linear(500, 2), torch.randn(100, 500), tmp_path / "model.pt2")
    same = 0
    for power in (1, 2, 3):
        for shaped in (lambda x: x, torch.relu):
            data = shaped(torch.randn(3, 100, 500) ** power) * torch.tensor([[[1]], [[2]], [[1]]])
            ours, theirs = observed(path, "histogram", data)
            same += ours == pytest.approx(theirs, rel=1e-6)
    assert same >= 5


def watch_ties(module):
    """A list that gets, for each tensor that is rounded, how near it comes to a tie, in steps."""
    margins = []

    def hook(rounder, inputs, _):
        x, scale = inputs[0].detach().double(), rounder.scale.double()
        steps = x / scale.view(-1, *[1] * (x.ndim - 1))
        margins.append(((steps - steps.floor()) - 0.5).abs().min().item())

    for part in module.modules():
        if isinstance(part, pt2e.FakeQuantizeBase):
            part.register_forward_hook(hook)
    return margins


@pytest.mark.parametrize("preset", PRESETS)
def test_one_step_from_equal_state(tmp_path, preset):
    """Every batch must agree, but for those in which torchao itself finds a value so near a tie
    that the order of a float32 sum would decide its code."""
    module, data = Residual().train(), batches(30, rows=2)
    path = export(module, data[0][0], tmp_path / "model.pt2")
    theirs = prepared(module, data[0][0], preset, trains=True)
    start, names = copy.deepcopy(theirs.state_dict()), dict(module.named_parameters())
    margins, errors = watch_ties(theirs), []
    for x, y in data:
        theirs.load_state_dict(start)
        margins.clear()
        step(theirs, torch.optim.SGD(theirs.parameters(), lr=0), x, y)
        if min(margins) < 1e-4:
            continue
        gradient = joined({name: p.grad for name, p in theirs.named_parameters()}, names)
        ours = Trainer(Quantizer(path, preset=preset, like_torchao=True))
        ours.step(x, y, rate=1)
        errors.append(
            relative_error(joined(names, names) - joined(ours.weights(), names), gradient)
        )
    assert len(errors) >= 8 and max(errors) < 1e-3, errors


def test_five_steps_without_rounding(tmp_path):
    """test_quantizer.c shows that, without its rounding, taper's step is its float one."""
    module, data = Residual().train(), batches(5)
    ours = Trainer(export(module, data[0][0], tmp_path / "model.pt2"))
    theirs = prepared(module, data[0][0], "x86", trains=True)
    theirs.apply(pt2e.disable_fake_quant)
    optimizer, names = torch.optim.SGD(theirs.parameters(), 0.1), dict(module.named_parameters())
    for x, y in data:
        before = joined(ours.weights(), names)
        assert ours.step(x, y, 0.1) == pytest.approx(step(theirs, optimizer, x, y), abs=1e-5)
        gradient = joined({name: p.grad for name, p in theirs.named_parameters()}, names)
        assert relative_error((before - joined(ours.weights(), names)) / 0.1, gradient) < 1e-4


def freeze_norms(module):
    for node in module.graph.nodes:
        if operator_of(node) == "batch_norm":
            node.update_arg(5, False)
    module.recompile()


@pytest.mark.parametrize("preset", PRESETS)
def test_forty_steps_with_both_freezes(tmp_path, preset):
    module, data = Residual().train(), batches(40, rows=32)
    path = export(module, data[0][0], tmp_path / "model.pt2")
    freezes = {"freeze_norms_after": 20, "freeze_observers_after": 30}
    ours = Trainer(Quantizer(path, preset=preset, like_torchao=True, **freezes), momentum=0.9)
    theirs = prepared(module, data[0][0], preset, trains=True)
    optimizer = torch.optim.SGD(theirs.parameters(), 1e-3, momentum=0.9)
    for number, (x, y) in enumerate(data):
        if number == 20:
            freeze_norms(theirs)
        if number == 30:
            theirs.apply(pt2e.disable_observer)
        assert ours.step(x, y, 1e-3) == pytest.approx(step(theirs, optimizer, x, y), abs=5e-2)
    statistics = [name for name in module.state_dict() if "running" in name]
    for names in (dict(module.named_parameters()), statistics):
        assert (
            relative_error(joined(ours.weights(), names), joined(theirs.state_dict(), names)) < 1e-3
        )
    # What convert_pt2e would ask each observer, without its half minute of pattern matching.
    observers = (m for m in theirs.modules() if type(m) is pt2e.MovingAverageMinMaxObserver)
    scales = [observer.calculate_qparams()[0].item() for observer in observers]
    found = [scale for scale, _ in activation_grids(ours.save().module)]
    np.testing.assert_allclose(found, scales, rtol=1e-2)
