"""Published models: pretrained ones, which download on first use, and small random ones."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.export import Dim

from helpers import (
    ROOT,
    assert_close,
    assert_matches_eager,
    export,
    in_both_forms,
    randomize_norms,
    run_eager,
    run_model,
)

PICTURES = Path(os.environ.get("TAPER_TEST_PICTURES", ROOT / "examples" / "fashion"))


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.full)])
def test_resnet_gives_eagers_top_class(name, tmp_path):
    import timm

    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    example = torch.zeros(2, 3, 224, 224)
    path = export(model, example, tmp_path / "model.pt2", dynamic_shapes=({0: Dim.DYNAMIC},))
    files = sorted(f for f in PICTURES.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    assert files, f"no pictures in {PICTURES}"
    for start in range(0, len(files), 20):
        pictures = [Image.open(file).convert("RGB") for file in files[start : start + 20]]
        batch = torch.stack([transform(picture) for picture in pictures])
        (actual,), (expected,) = run_model(path, batch), run_eager(model, batch)
        np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))
        assert_close(actual, expected)


class Positional(torch.nn.Module):
    """Takes a transformers model's inputs in order, and returns the tensors among its outputs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        outputs = self.model(**dict(zip(self.names, inputs, strict=True)))
        return [output for output in outputs.values() if isinstance(output, torch.Tensor)]


def pretrained(kind, name):
    def load(transformers):
        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)

    return load


def small(kind, **sizes):
    def build(transformers):
        model_class = getattr(transformers, kind)
        return randomize_norms(
            model_class(model_class.config_class(initializer_range=0.1, **sizes))
        )

    return build


def tokens(length):
    return torch.randint(100, 1000, (2, length))


def text(length):
    """Two sequences, the second one padded."""
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[1, length - length // 3 :] = 0
    return {"input_ids": tokens(length), "attention_mask": mask}


def text_to_text(length):
    return text(length) | {"decoder_input_ids": tokens(length // 2 + 2)}


def speech_to_text(length):
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens(length)[:1]}


def picture(size):
    return lambda length: {"pixel_values": torch.randn(1, 3, size, size)}


MODELS = {
    "minilm": (pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), text),
    "bert": (pretrained("AutoModel", "google-bert/bert-base-uncased"), text),
    "gpt2": (pretrained("AutoModelForCausalLM", "openai-community/gpt2"), text),
    "t5": (pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"), text_to_text),
    "vit": (
        pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        picture(224),
    ),
    "whisper": (pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"), speech_to_text),
    "llama": (
        small(
            "LlamaForCausalLM",
            vocab_size=1000,
            hidden_size=96,
            intermediate_size=200,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
        ),
        text,
    ),
    "swin": (
        small(
            "SwinForImageClassification",
            image_size=64,
            window_size=4,
            embed_dim=24,
            depths=[2, 2],
            num_heads=[2, 4],
            num_labels=10,
        ),
        picture(64),
    ),
    "convnext": (
        small(
            "ConvNextForImageClassification",
            num_stages=3,
            hidden_sizes=[24, 40, 72],
            depths=[1, 2, 1],
            layer_scale_init_value=0.5,
            num_labels=10,
        ),
        picture(64),
    ),
}
SEQUENCES = ("input_ids", "attention_mask", "decoder_input_ids")


def load(name, decomposed):
    """A model, and a function from a length to its inputs."""
    import transformers

    make_model, make_inputs = MODELS[name]
    model = make_model(transformers)
    model.config.use_cache = False
    if decomposed and name == "gpt2":  # PyTorch fails to decompose its default attention
        model.set_attn_implementation("eager")
    for key, parameter in model.named_parameters():
        if "relative_position_bias_table" in key:  # Swin's starts as zeros, which hide its indices
            torch.nn.init.normal_(parameter)
    return Positional(model, list(make_inputs(8))), lambda length: (*make_inputs(length).values(),)


@in_both_forms(MODELS, quick=[("llama", "decomposed"), ("swin", "plain"), ("convnext", "plain")])
def test_matches_eager(name, decomposed):
    model, inputs = load(name, decomposed)
    assert_matches_eager(model, inputs(19), decomposed=decomposed)


@in_both_forms(
    [name for name, (_, inputs) in MODELS.items() if "pixel_values" not in inputs(8)],
    quick=[("minilm", "plain"), ("llama", "plain")],
)
def test_dynamic_length(name, decomposed):
    model, inputs = load(name, decomposed)
    shapes = tuple({1: Dim.DYNAMIC} if key in SEQUENCES else None for key in model.names)
    assert_matches_eager(
        model,
        inputs(19),
        decomposed=decomposed,
        dynamic_shapes=(shapes,),
        other_inputs=[inputs(length) for length in (1, 32, 77)],
    )
