"""The installed libraries and header, used as a program would; and the examples that use them."""

import importlib.util
import os
import re
import subprocess

import pytest
import torch
import transformers

from helpers import ROOT, TAPER

DEMO = ROOT / "examples" / "fashion" / "model.pt2"
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")


def run(*command, status=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", **options
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


class Installation:
    def __init__(self, prefix):
        run("cmake", "--install", TAPER.parent, "--prefix", prefix)
        (self.libraries,) = (path.parent for path in prefix.rglob("libtaper.a"))

    def link(self, source, program, *, static=False, compiler=("cc", "-std=c11")):
        env = os.environ | {"PKG_CONFIG_PATH": str(self.libraries / "pkgconfig")}
        flags = run("pkg-config", "--cflags", "--libs", "taper", *["--static"] * static, env=env)
        flags = flags.replace("-ltaper", "-l:libtaper.a") if static else flags
        search = [] if static else [f"-Wl,-rpath,{self.libraries}"]
        run(*compiler, *STRICT, source, "-o", program, *flags.split(), *search)
        return program


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("prefix"))


def scores_for_zeros(batch):
    return torch.export.load(DEMO).module()(torch.zeros(batch, 1, 28, 28))[0].tolist()


def test_the_libraries_export_the_headers_functions_and_nothing_else(installed):
    declared = set(
        re.findall(r"TAPER_API .*?(taper_\w+)\(", (ROOT / "include/taper.h").read_text())
    )
    for flag, name in (("-D", "libtaper.so"), ("-g", "libtaper.a")):
        listing = run("nm", flag, "--defined-only", installed.libraries / name)
        assert set(re.findall(r"^\w+ \w (\S+)$", listing, re.M)) == declared


@pytest.mark.parametrize(
    "how",
    [{}, {"static": True}, {"compiler": ("c++", "-x", "c++")}],
    ids=["shared", "static", "c++"],
)
def test_the_example_that_runs_any_model(installed, tmp_path, how):
    program = installed.link(ROOT / "examples" / "run.c", tmp_path / "run", **how)
    shape, _, values = run(program, DEMO).partition("]")
    assert shape == "output 0: [2, 10"
    assert list(map(float, values.split())) == pytest.approx(scores_for_zeros(2)[:4], abs=1e-4)
    assert "none.pt2" in run(program, tmp_path / "none.pt2", status=1)


def test_the_example_that_trains(installed, tmp_path):
    program = installed.link(ROOT / "examples" / "train.c", tmp_path / "train")
    assert run(program, DEMO, tmp_path / "stripes.pt2").startswith("step 1: loss")
    upright = (torch.arange(28) // 3 % 2).float().expand(1, 28, 28)
    scores = torch.export.load(tmp_path / "stripes.pt2").module()(
        torch.stack([upright, upright.mT])
    )
    assert scores.softmax(1).diagonal().min() > 0.9 and scores.shape == (2, 2)


def test_the_manuals_program(installed, tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / "c-api.md").read_text(), re.S)
    (tmp_path / "first.c").write_text(source)
    program = installed.link(tmp_path / "first.c", tmp_path / "first")
    assert float(run(program, cwd=ROOT)) == pytest.approx(scores_for_zeros(1)[0], abs=1e-4)


@pytest.fixture(scope="module")
def generate(installed, tmp_path_factory):
    source = ROOT / "examples" / "generate" / "generate.c"
    return installed.link(source, tmp_path_factory.mktemp("generate") / "generate")


@pytest.fixture(scope="module")
def exporter():
    spec = importlib.util.spec_from_file_location("export", ROOT / "examples/generate/export.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def greedy(model, tokens, count):
    """With no cache: each step reads the whole text again."""
    tokens = list(tokens)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens


SMALL = {"vocab_size": 26, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.5}
DECODERS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, **SMALL),
    "llama": lambda: transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **SMALL,
    ),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_static_cache_generates_what_eager_does(name, exporter, generate, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(DECODERS[name]()).eval()
    letters = "abcdefghijklmnopqrstuvwxyz"
    files = (tmp_path / "model.pt2", tmp_path / "vocabulary.txt")
    exporter.export_decoder(model, 24, files[0])
    exporter.save_vocabulary([letter.encode() for letter in letters], files[1])
    prompts = ["decoder", "a", "decoder"]
    expected = [
        "".join(letters[token] for token in greedy(model, map(letters.index, prompt), 16))
        for prompt in prompts
    ]
    assert len(set(expected[0][7:])) > 3, "a text that repeats itself would hide a stale cache"
    assert run(generate, *files, 16, *prompts).split() == expected
    assert "out of range" in run(generate, *files, 30, "a", status=1)


@pytest.mark.full
def test_distilgpt2_generates_what_eager_does(exporter, generate, tmp_path):
    name, prompts = "distilbert/distilgpt2", ["The capital of France is", "Once upon a time"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    files = (tmp_path / "model.pt2", tmp_path / "vocabulary.txt")
    exporter.export_decoder(model, 64, files[0])
    exporter.save_vocabulary(exporter.vocabulary_of(tokenizer), files[1])
    texts = [tokenizer.decode(greedy(model, tokenizer.encode(prompt), 20)) for prompt in prompts]
    assert run(generate, *files, 20, *prompts) == "".join(f"{text}\n" for text in texts)
