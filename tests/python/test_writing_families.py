"""Real architectures survive a round trip, as they are and with another number of classes."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

from helpers import export, in_both_forms, randomize_norms
from round_trips import assert_acts_as, assert_sound_metas, round_trip, train_a_step


def from_torchvision(name, size=32, **options):
    def make(classes):
        model = models.get_model(name, num_classes=classes, **options)
        return model, torch.randn(2, 3, size, size)

    return make


def from_timm(name, size=32, **options):
    def make(classes):
        model = timm.create_model(name, num_classes=classes, drop_rate=0.1, **options)
        return model, torch.randn(2, 3, size, size)

    return make


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


def from_transformers(kind, task, **options):
    def make(classes):
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 24, "vocab_size": 30, "num_labels": classes}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes | options)
        model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
        return Logits(model), torch.randint(1, 30, (2, 6))

    return make


class Tagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, dropout=0.2)
        self.head = nn.Linear(10, classes)

    def forward(self, tokens):
        steps, state = self.lstm(self.embedding(tokens))
        return self.head(steps).log_softmax(-1), state


SEGMENTER = {"weights_backbone": None}
FAMILIES = {
    "resnet18": from_torchvision("resnet18"),
    "mobilenet_v2": from_torchvision("mobilenet_v2", width_mult=0.25),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "efficientnet": from_torchvision("efficientnet_b0"),
    "densenet": from_torchvision("densenet121"),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1", 48),
    "regnet": from_torchvision("regnet_y_400mf"),
    "convnext": from_torchvision("convnext_tiny"),
    "swin": from_torchvision("swin_t"),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", **SEGMENTER),
    "deeplab": from_torchvision("deeplabv3_mobilenet_v3_large", aux_loss=True, **SEGMENTER),
    "timm_resnet": from_timm("test_resnet", drop_path_rate=0.2),
    "timm_efficientnet": from_timm("test_efficientnet", drop_path_rate=0.2),
    "timm_convnext": from_timm("test_convnext", drop_path_rate=0.2),
    "timm_nfnet": from_timm("test_nfnet", drop_path_rate=0.2),
    "timm_vit": from_timm("test_vit", img_size=32, drop_path_rate=0.2, attn_drop_rate=0.1),
    "bert": from_transformers("bert", "SequenceClassification"),
    "gpt2": from_transformers("gpt2", "TokenClassification", attn_implementation="eager"),
    "llama": from_transformers("llama", "TokenClassification", attention_dropout=0.1),
    "tagger": lambda classes: (Tagger(classes), torch.randint(20, (2, 4))),
}


def exported(folder, name, trains, decomposed):
    """The plain form has a dynamic batch."""
    model, x = FAMILIES[name](7)
    shapes = None if decomposed or name == "tagger" else ({0: torch.export.Dim.DYNAMIC},)
    randomize_norms(model).train(trains)
    source = export(model, x, folder / "model.pt2", decomposed, shapes)
    return source, model, x, [torch.cat([x, x[:1].flip(-1)])] if shapes else []


@in_both_forms(
    FAMILIES, [("timm_resnet", "plain"), ("bert", "decomposed")], seconds=lambda name: 12
)
def test_from_a_training_export(tmp_path, name, decomposed):
    source, model, x, others = exported(tmp_path, name, True, decomposed)
    round_trip(source, model, x, other_inputs=others)


@in_both_forms(FAMILIES, [("tagger", "plain")], seconds=lambda name: 12)
def test_from_an_eval_export_with_new_classes(tmp_path, name, decomposed):
    source, _, x, others = exported(tmp_path, name, False, decomposed)
    model, written = FAMILIES[name](3)[0], tmp_path / "written.pt2"
    train_a_step(source, written, model, x, "--classes", 3)
    assert_sound_metas(assert_acts_as(written, model, x, *others), x)


@pytest.mark.full
def test_auxiliary_heads_that_the_export_does_not_use(tmp_path):
    old, new = (models.googlenet(num_classes=count, init_weights=False) for count in (7, 3))
    x = torch.randn(2, 3, 64, 64)
    source = export(old.eval(), x, tmp_path / "model.pt2")
    train_a_step(source, tmp_path / "written.pt2", new, x, "--classes", 3)
    assert_acts_as(tmp_path / "written.pt2", new, x)
