"""Whole architectures, calibrated and then judged by PyTorch from the file."""

import copy

import pytest
import torch
import transformers
from torch import nn

from helpers import export, in_both_forms, run_model, tensors_in
from quantizing import Quantizer, calibrated, decibels
from test_vision import make_model, make_picture

NETWORKS = [
    "squeezenet1_1",
    "resnet18",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "shufflenet_v2_x0_5",
    "regnet_y_400mf",
    "googlenet",
    "densenet121",
    "convnext_tiny",
    "lraspp_mobilenet_v3_large",
]


@torch.no_grad()
def with_noise_alone(module, x):
    """The least SNR of the float network, if its layers' inputs have noise like 8 bits' rounding.

    A random network with batch norms is chaotic: a norm takes away the mean that a ReLU has made,
    which is signal, and scales up what is left, with the noise. That costs 1.7 dB a time, and
    ShuffleNet has no residual sums to dilute it, so its 40 dB end as 9."""

    def disturb(_, inputs):
        (x,) = inputs
        step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255
        return x + step * (torch.rand_like(x) - 0.5) * (x != 0)

    noisy = copy.deepcopy(module)
    for layer in noisy.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_pre_hook(disturb)
    exact = tensors_in(module(x))[0]
    return min(decibels(tensors_in(noisy(x))[0], exact) for _ in range(8))


@in_both_forms(NETWORKS, quick=[("squeezenet1_1", "plain")], seconds=lambda name: 15)
def test_every_layer_of_a_network_is_quantized(tmp_path, name, decomposed):
    x = make_picture(64)
    module = make_model(name, x)
    converted = calibrated(module, x, tmp_path, decomposed).save()
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    auxiliary = 6 * (name == "googlenet")  # which only training uses
    assert len(converted.codes()) == len(layers) - auxiliary and not converted.has_norm()
    expected = tensors_in(module(x))[0]
    theirs, ours = tensors_in(converted.module(x))[0], torch.tensor(run_model(converted.path, x)[0])
    worst = min(decibels(theirs, expected), decibels(ours, expected))
    assert worst > 15 or worst > with_noise_alone(module, x) - 3


SMALL = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


class Hidden(nn.Module):
    def __init__(self, kind):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            kind, **SMALL, intermediate_size=64, use_cache=False
        )
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


@pytest.mark.full(seconds=20)
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_a_transformer_of_any_length(tmp_path, kind):
    module, tokens = Hidden(kind).eval(), torch.randint(100, (2, 24))
    length = ({1: torch.export.Dim.DYNAMIC},)
    path = export(module, tokens[:, :8].clone(), tmp_path / "model.pt2", dynamic_shapes=length)
    for quantizer in (Quantizer(path).calibrate(tokens), Quantizer(path, weights_only=True)):
        assert not [note for note in quantizer.notes() if "linear stays" in note]
        converted = quantizer.save()
        assert decibels(converted.module(tokens), module(tokens)) > 30
    assert not [x for x in converted.tensors.values() if x.dim() == 2 and x.is_floating_point()]
