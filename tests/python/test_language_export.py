"""taper.export, against the models that it was given."""

import json
import zipfile

import pytest
import torch

import taper
from helpers import assert_close
from language_models import (
    CAUSAL,
    PAIRS,
    eager_logits,
    in_steps,
    small_model,
    some_source,
    some_tokens,
)

CONTEXT = 24
STEPS = [7, 1, 1, 4, 1, 10]  # which fill it


def quick_or_full(kinds, quick):
    slow = pytest.mark.full(seconds=8)
    return [kind if kind in quick else pytest.param(kind, marks=slow) for kind in kinds]


def weight_table(path, name):
    with zipfile.ZipFile(path) as archive:
        (member,) = (n for n in archive.namelist() if n.endswith(f"/{name}_weights_config.json"))
        entries = json.loads(archive.read(member))["config"]
    return {name: entry["path_name"] for name, entry in entries.items()}


@pytest.mark.parametrize("kind", quick_or_full(CAUSAL, quick=["mistral"]))
def test_a_causal_model_gives_eagers_logits_in_steps_of_any_length(kind, tmp_path):
    model, tokens, path = small_model(kind).train(), some_tokens(CONTEXT), tmp_path / "model.pt2"
    taper.export(model, path, context=CONTEXT)
    assert model.training and list(tmp_path.iterdir()) == [path]
    expected, decoder = eager_logits(model.eval(), tokens), taper.load(path)
    assert decoder.inputs == (taper.Port("tokens", "int64", (1, None)),)
    logits, places = in_steps(decoder, tokens, STEPS)
    assert_close(logits, expected[:, places])
    with pytest.raises(taper.Error):
        decoder(tokens[:, :1])
    decoder.reset()
    assert_close(decoder(tokens), expected[:, -1])


@pytest.mark.full(seconds=8)
def test_all_logits_and_tied_embeddings(tmp_path):
    model, tokens, path = small_model("llama"), some_tokens(9), tmp_path / "model.pt2"
    taper.export(model, path, context=CONTEXT, all_logits=True)
    decoder = taper.load(path)
    logits = torch.cat([decoder(part) for part in tokens.split([5, 1, 3], dim=1)], dim=1)
    assert_close(logits, eager_logits(model, tokens))
    table = weight_table(path, "model")
    assert table["model.lm_head.weight"] == table["model.model.embed_tokens.weight"]


@pytest.mark.full(seconds=12)
@pytest.mark.parametrize("kind", PAIRS)
def test_an_encoder_starts_its_decoder_afresh(kind, tmp_path):
    model, path = small_model(kind), tmp_path / "model.pt2"
    taper.export(model, path, context=CONTEXT)
    models = taper.load_all(path)
    assert list(models) == ["encoder", "decoder"]
    for length in (CONTEXT, 5, 1):
        source, tokens = some_source(kind, length), some_tokens(CONTEXT)
        models["encoder"](source)
        logits, places = in_steps(models["decoder"], tokens, STEPS)
        assert_close(logits, eager_logits(model, tokens, source)[:, places])
    encoder, decoder = weight_table(path, "encoder"), weight_table(path, "decoder")
    assert all(decoder[name] == payload for name, payload in encoder.items())
    graph = taper.inspect(path, model_name="decoder", stage="graph").text
    queries, keys = ("EncDecAttention.q", "EncDecAttention.k")
    if kind != "t5":
        queries, keys = ("encoder_attn.q_proj", "encoder_attn.k_proj")
    assert queries in graph and keys not in graph, "only the encoder computes those keys"


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("mamba", {"hidden_size": 8, "num_hidden_layers": 1, "vocab_size": 26}, "keys and values"),
        pytest.param(
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "data-dependent",
            marks=pytest.mark.full(seconds=2),
        ),
    ],
)
def test_a_model_that_needs_more_than_a_fixed_cache_is_refused(kind, changes, cause, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("as it was")
    with pytest.raises(taper.UnsupportedError, match=f"cannot be exported with a cache.*{cause}"):
        taper.export(small_model(kind, **changes), path, context=CONTEXT)
    assert path.read_text() == "as it was" and list(tmp_path.iterdir()) == [path]


@pytest.mark.full(seconds=3)
def test_a_model_that_counts_in_python_is_refused(tmp_path):
    model, calls = small_model("llama", num_hidden_layers=1), []

    def scale(module, inputs, output):
        calls.append(None)
        return output * len(calls)

    model.lm_head.register_forward_hook(scale)
    with pytest.raises(taper.UnsupportedError, match="other logits"):
        taper.export(model, tmp_path / "model.pt2", context=CONTEXT)
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    model, path = small_model("gpt2", n_positions=16), tmp_path / "model.pt2"
    with pytest.raises(TypeError, match="transformers model that generates text, got Linear"):
        taper.export(torch.nn.Linear(2, 2), path)
    with pytest.raises(TypeError, match="got GPT2Model"):
        taper.export(model.transformer, path)
    with pytest.raises(ValueError, match="17 tokens, but the model has 16 positions"):
        taper.export(model, path, context=17)
    with pytest.raises(ValueError, match="at least 2"):
        taper.export(model, path, context=0)
    with pytest.raises(ValueError, match="are for an encoder"):
        taper.export(model, path, example=torch.zeros(1))
    with pytest.raises(ValueError, match="needs an `example`"):
        taper.export(small_model("whisper"), path, frontend=torch.nn.Identity())
