"""examples/generate and examples/transcribe."""

import importlib
import runpy
import wave

import numpy as np
import pytest
import torch
import transformers

import taper
from helpers import ROOT, assert_close
from installing import run
from language_models import eager_logits, small_model

GENERATE = ROOT / "examples" / "generate"


@pytest.fixture(scope="module")
def exporter():
    return runpy.run_path(GENERATE / "export.py")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "transcribe")
    return importlib.import_module


def generator_of(model, context, folder):
    library, program = folder / "library", folder / "generate"
    taper.export(model, folder / "model.pt2", context=context)
    taper.compile(folder / "model.pt2", library)
    sources = (GENERATE / "generate.c", library / "libmodel.a")
    run(
        "cc",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I",
        library,
        *sources,
        "-lm",
        "-pthread",
        "-o",
        program,
    )
    return program


def greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(eager_logits(model, torch.tensor([tokens]))[0, -1].argmax().item())
    return tokens


@pytest.mark.parametrize(
    "kind", ["llama", pytest.param("gpt2", marks=pytest.mark.full(seconds=10))]
)
def test_a_standalone_library_generates_what_eager_does(kind, exporter, tmp_path):
    model, vocabulary = small_model(kind, tie_word_embeddings=False), tmp_path / "vocabulary.txt"
    letters = "abcdefghijklmnopqrstuvwxyz"
    exporter["save_vocabulary"]([letter.encode() for letter in letters], vocabulary)
    generate, prompts = generator_of(model, 24, tmp_path), ["decoder", "b", "decoder"]
    expected = [
        "".join(letters[token] for token in greedy(model, map(letters.index, prompt), 16))
        for prompt in prompts
    ]
    assert len(set(expected[0][7:])) > 3, "a text that repeats itself would hide a stale cache"
    assert run(generate, vocabulary, 16, *prompts).split() == expected
    assert "generate: " in run(generate, vocabulary, 30, "b", status=1)


@pytest.mark.full
def test_distilgpt2_generates_what_eager_does(exporter, tmp_path):
    name, prompts = "distilbert/distilgpt2", ["The capital of France is", "Once upon a time"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    vocabulary = tmp_path / "vocabulary.txt"
    exporter["save_vocabulary"](exporter["vocabulary_of"](tokenizer), vocabulary)
    texts = [tokenizer.decode(greedy(model, tokenizer.encode(prompt), 20)) for prompt in prompts]
    printed = run(generator_of(model, 64, tmp_path), vocabulary, 20, *prompts)
    assert printed == "".join(f"{text}\n" for text in texts)


def test_the_spectrogram_is_transformers(example):
    extractor, audio = transformers.WhisperFeatureExtractor(chunk_length=1), torch.randn(1, 16000)
    audio *= torch.linspace(0, 1, 16000) ** 8  # so that the floor matters
    expected = extractor(audio[0].numpy(), sampling_rate=16000, return_tensors="pt")
    assert_close(example("export_whisper").LogMel(extractor)(audio), expected.input_features)


def save_wav(path, samples, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return path


def test_a_recording_is_cut_into_mono_windows(example, tmp_path):
    windows_of, stereo = example("transcribe").windows_of, np.tile([4096, 12288], (31 * 16000, 1))
    first, second = windows_of(save_wav(tmp_path / "long.wav", stereo))
    assert first.dtype == np.float32 and first.shape == second.shape == (1, 480000)
    assert (first == 0.25).all() and (second[0, :16000] == 0.25).all() and second.sum() == 4000
    with pytest.raises(SystemExit, match=r"fast\.wav: it must have 16-bit samples at 16 kHz"):
        list(windows_of(save_wav(tmp_path / "fast.wav", stereo[:9], rate=44100)))
