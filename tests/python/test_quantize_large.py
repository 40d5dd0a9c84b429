"""A model of 256 MiB or more is checked and timed a segment at a time, with the same findings."""

import pytest
import torch
from torch import nn

import taper as package
from helpers import export, taper_json
from language_models import eager_logits, small_model
from quantizing import Converted, decibels, operator_of
from test_quantize_check import Net
from test_quantize_groups import WORDS
from training import save_arrays


def results_of_layers(module, x):
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(x)
    return [interpreter.env[n] for n in module.graph.nodes if operator_of(n).startswith("linear")]


@pytest.mark.filterwarnings("ignore:No complete tensor")
@torch.no_grad()
def test_the_float_model_is_never_whole_in_memory(tmp_path):
    """The tables are large only in a program. An output of the first layer crosses the cuts."""

    def forward(net, x):
        early = y = net.first(x)
        for table, layer in zip(net.tables, net.layers, strict=True):
            y = y + layer(y + table(x.argmax(1))).flip(1)
        return y, early

    torch.manual_seed(0)
    rows = [torch.randn(1, 64).expand(1 << 18, 64) for _ in range(4)]
    tables = nn.ModuleList(map(nn.Embedding.from_pretrained, rows))
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in rows)
    module = Net(forward, first=nn.Linear(8, 64), tables=tables, layers=layers).eval()
    x = torch.randn(12, 8)
    model, out = export(module, x[:4].clone(), tmp_path / "model.pt2"), tmp_path / "out.pt2"
    flags = "--val", save_arrays(tmp_path / "data.npz", x=x), "--weights-only", "--method", "plain"
    report = taper_json("quantize", model, "-o", out, "--skip", "tables*", *flags)
    assert report["peak_resident_bytes"] < 1.6 * sum(row.nbytes for row in rows), "once, as skipped"

    both = Converted(out).module, torch.export.load(model).module()
    rounded, exact = (
        [
            torch.cat(parts)
            for parts in zip(*(results_of_layers(side, part) for part in x.split(4)), strict=True)
        ]
        for side in both
    )
    outputs = [torch.cat([side(part)[0] for part in x.split(4)]) for side in both]
    assert report["output_snr_db"] == pytest.approx(decibels(*outputs), abs=0.01)
    assert report["least_snr_db"] == pytest.approx(
        min(decibels(*outputs), decibels(rounded[0], exact[0])), abs=0.01
    )
    found = [layer["output_snr_db"] for layer in report["layers"] if layer["kind"] == "linear"]
    assert found == pytest.approx(list(map(decibels, rounded, exact)), abs=0.01)


@pytest.mark.full(seconds=25)
def test_a_language_models_divergence_is_eagers(tmp_path):
    """Only its cache makes it large."""
    torch.manual_seed(0)
    context, tokens = 1 << 16, torch.randint(1, WORDS, (2, 32))
    sizes = {"hidden_size": 64, "head_dim": 64, "num_key_value_heads": 4, "vocab_size": WORDS}
    model = small_model("llama", max_position_embeddings=context, initializer_range=0.25, **sizes)
    package.export(model, tmp_path / "model.pt2", context=context, all_logits=True)
    flags = "--data", save_arrays(tmp_path / "data.npz", tokens=tokens), "--weight-bits", 4
    report = taper_json("quantize", tmp_path / "model.pt2", "-o", tmp_path / "out.pt2", *flags)
    assert any("divergence" in (layer["widened"] or "") for layer in report["layers"])
    decoder, logits = package.load(tmp_path / "out.pt2"), []
    for row in tokens.split(1):
        decoder.reset()
        logits.append(decoder(row))
    found, exact = torch.cat(logits).log_softmax(-1), eager_logits(model, tokens).log_softmax(-1)
    divergence = (exact.exp() * (exact - found)).sum(-1).mean().item()
    assert report["divergence"] == pytest.approx(divergence, rel=0.01)
