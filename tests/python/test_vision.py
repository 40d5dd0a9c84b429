"""Every convolutional classifier and segmentation model of torchvision, on every target."""

import inspect
import re

import torch
from torch import nn
from torchvision import models

from helpers import (
    TOLERANCE,
    assert_matches_eager,
    in_both_forms,
    randomize_norms,
    relative_error,
    run_eager,
    runnable_targets,
)

CLASSIFIERS = [
    name
    for name in models.list_models(models)
    if "Attention" not in inspect.getsource(inspect.getmodule(models.get_model_builder(name)))
]
SEGMENTERS = models.list_models(models.segmentation)
QUICK = [
    ("resnet18", "decomposed"),
    ("shufflenet_v2_x0_5", "plain"),
    ("squeezenet1_1", "plain"),
    ("lraspp_mobilenet_v3_large", "plain"),
]


def make_picture(size):
    """Noise with a colour cast and coarse patches, which global pooling cannot average away."""
    patches = nn.functional.interpolate(torch.randn(1, 3, 3, 3), size)
    return torch.randn(1, 3, size, size) + patches + torch.randn(1, 3, 1, 1)


def unit_output(layer, inputs, output):
    spread = output.square().mean().sqrt()
    layer.weight /= spread
    if layer.bias is not None:
        layer.bias.uniform_(-0.2, 0.2)
    return layer.forward(*inputs)


def fit_statistics(norm, inputs):
    """Takes out a third of each channel's mean. With none, a deep random network forgets
    its input; with all, it is chaotic, and eager's own rounding grows past the tolerance."""
    norm.running_mean.mul_(0.2).add_(inputs[0].mean((0, 2, 3)) / 3)
    norm.running_var *= inputs[0].square().mean()


@torch.no_grad()
def make_model(name, picture):
    """Random weights, scaled layer by layer so that activations neither vanish nor explode."""
    options = {"weights_backbone": None} if name in SEGMENTERS else {}
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": False}  # or they warn that the default will change
    model = randomize_norms(models.get_model(name, **options)).eval()
    hooks = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            if layer.bias is not None:
                layer.bias.zero_()
            hooks.append(layer.register_forward_hook(unit_output))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.bias *= 0.4
            hooks.append(layer.register_forward_pre_hook(fit_statistics))
        elif hasattr(layer, "layer_scale"):
            layer.layer_scale.uniform_(0.1, 0.5)
        elif hasattr(layer, "stochastic_depth") and getattr(layer, "use_res_connect", False):
            layer.block[-1][1].weight *= 0.3  # EfficientNet's many SiLUs would amplify rounding
    model(picture)
    for hook in hooks:
        hook.remove()
    return model


def seconds(name):
    is_large = re.search(
        r"(16|32|128)gf|_b[4-7]|v2_[lm]|convnext_[bl]|vgg|1[056][12]|201|wide", name
    )
    return None if is_large else 15


@in_both_forms(CLASSIFIERS + SEGMENTERS, QUICK, seconds)
def test_matches_eager(name, decomposed, pytestconfig):
    size = pytestconfig.getoption("--picture-size")
    if name == "inception_v3":
        size += 299 - 224  # it is made for pictures that much larger
    picture, other = make_picture(size), make_picture(size)
    model = make_model(name, picture)
    dependence = relative_error(run_eager(model, other)[0], run_eager(model, picture)[0])
    assert dependence > 100 * TOLERANCE, "the model all but ignores its input"
    assert_matches_eager(model, picture, decomposed=decomposed, targets=runnable_targets())
