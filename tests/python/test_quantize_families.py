"""Whole architectures, calibrated and then judged by PyTorch from the file."""

import pytest
import torch
import transformers
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from helpers import export, in_both_forms, run_model, tensors_in
from quantizing import Quantizer, calibrated, decibels
from test_torchao_parity import prepared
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


@in_both_forms(NETWORKS, quick=[("squeezenet1_1", "plain")])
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
    if not worst > 15:  # Some random networks amplify rounding, torchao's too. 6 dB is one bit.
        peer = prepared(module, x, "x86", trains=False)
        peer(x)
        assert worst > decibels(tensors_in(convert_pt2e(peer)(x))[0], expected) - 6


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


@pytest.mark.full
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
