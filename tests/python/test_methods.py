"""An archive's models run together, with one state and one copy of their common weights."""

import copy
import json
import multiprocessing
import os
import pickle
import struct
import zlib
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import taper as package
from gpus import environment_for
from helpers import ROOT, assert_all_close, assert_close, run_model, taper, taper_json
from installing import STRICT, run
from libraries import Folder
from training import assert_says

WIDTH, TOKENS, CONTEXT = 96, 40, 24


class Translator(nn.Module):
    """`encode` writes what the others only read, and they go on with each other's cache."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.source, self.key, self.query = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.embed.weight
        self.memory = nn.Buffer(torch.zeros(5, WIDTH))
        self.keys = nn.Buffer(torch.zeros(CONTEXT, WIDTH))
        self.length = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def encode(self, tokens):
        self.memory.copy_(self.source(self.embed(tokens)))

    def decode(self, tokens):
        x = self.embed(tokens)
        places = self.length + torch.arange(tokens.shape[0])
        self.keys.index_copy_(0, places, self.key(x))
        self.length += tokens.shape[0]
        query = self.query(x) / WIDTH
        scores = (query @ self.keys.T).masked_fill(torch.arange(CONTEXT) > places[:, None], -1e9)
        x = scores.softmax(-1) @ self.keys + (query @ self.memory.T).softmax(-1) @ self.memory
        return self.head(x)


class Calling(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def exported(model, function, example, **options):
    return torch.export.export(Calling(copy.deepcopy(model), function), (example,), **options)


def packaged(path, **programs):
    package_pt2(path, exported_programs=programs)
    return path


def tokens(count, step=7):
    return torch.arange(1, count + 1) * step % TOKENS


@pytest.fixture(scope="module")
def translator():
    torch.manual_seed(0)
    return Translator().requires_grad_(False)


@pytest.fixture(scope="module")
def archive(translator, tmp_path_factory):
    lengths = ({0: torch.export.Dim("length", max=CONTEXT)},)
    return packaged(
        tmp_path_factory.mktemp("methods") / "translator.pt2",
        encode=exported(translator, Translator.encode, tokens(5)),
        prefill=exported(translator, Translator.decode, tokens(12), dynamic_shapes=lengths),
        decode=exported(translator, Translator.decode, tokens(1)),
    )


@pytest.fixture(scope="module")
def folder(archive):
    return Folder(archive, archive.with_name("folder"), "--threads", 2)


def assert_translates(methods, translator, step=7):
    eager = copy.deepcopy(translator)
    eager.encode(tokens(5, step))
    assert methods["encode"](tokens(5, step)) == ()
    for name, count in [("prefill", 4), ("decode", 1), ("prefill", 15), ("decode", 1)]:
        assert_close(methods[name](tokens(count, step)), eager.decode(tokens(count, step)))


@pytest.mark.parametrize("compiled", [False, True], ids=["archive", "folder"])
def test_each_goes_on_with_the_state_that_the_others_left(compiled, translator, archive, request):
    methods = package.load_all(
        request.getfixturevalue("folder").path if compiled else archive, threads=2
    )
    assert list(methods) == ["encode", "prefill", "decode"]
    assert [method.inputs[0].shape for method in methods.values()] == [(5,), (None,), (1,)]
    assert_translates(methods, translator)
    assert_translates(methods.clone(), translator, step=3)
    methods.reset()
    first = copy.deepcopy(translator).decode(tokens(1))
    assert_close(methods["decode"](tokens(1)), first)
    with pytest.raises(TypeError, match="load_all"):
        pickle.dumps(methods)


def translate_twice(archive, translator, target):
    methods = package.load_all(archive, target=target)
    assert_translates(methods, translator)
    methods.reset()
    assert_translates(methods, translator, step=3)


@pytest.mark.full(seconds=15)
@pytest.mark.parametrize("target", ["opencl", "sm_80", "gfx90a"])
def test_so_they_do_on_a_gpu(target, translator, archive, monkeypatch):
    for name, value in environment_for(target).items():
        monkeypatch.setenv(name, value)
    # A process opens its drivers only once.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(translate_twice, archive, translator, target).result()


def test_a_forked_child_has_them_too(archive):
    methods = package.load_all(archive, threads=2)
    if not (child := os.fork()):
        os._exit(methods["decode"](tokens(1).numpy()).shape[1])
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == TOKENS


def test_a_folder_stores_and_prepares_common_weights_once(translator, archive, folder):
    tensors = (*translator.parameters(), *translator.buffers())
    own = sum(tensor.nbytes for tensor in tensors if tensor.any())  # zeros are not stored
    assert folder.report["packed_at_load"] == [0]
    prepacked = folder.manifest["targets"][0]["weight_bytes"]
    assert own <= folder.report["weight_bytes"] < min(prepacked + 1024, 1.25 * own)
    alone = {
        name: taper_json("bench", archive, "--model", name, "--runs", 1)["weight_bytes"]
        for name in ("encode", "prefill")
    }
    assert folder.manifest["targets"][0]["weight_bytes"] < sum(alone.values())
    assert folder.manifest["version"] == 2
    assert folder.report["methods"] == [method["name"] for method in folder.manifest["methods"]]


def test_one_method_of_a_folder_runs_by_its_name(translator, folder):
    expected = copy.deepcopy(translator).decode(tokens(3))
    assert_all_close(run_model(folder.path, tokens(3), "--model", "prefill"), [expected])
    assert_says(taper("run", folder.path, status=1), "'encode', 'prefill', 'decode'", "--model")


CALLER = r"""
#include "model.h"
#include <stdio.h>

int main(void) {
    static int64_t tokens[20] = {7, 14, 21, 28, 35};
    static float scores[20][40];
    const void *inputs[MODEL_DECODE_INPUT_COUNT] = {[MODEL_DECODE_IN_X] = tokens};
    void *outputs[MODEL_DECODE_OUTPUT_COUNT] = {scores};
    model_program *program;
    model_instance *it;
    if (model_program_create(NULL, &program) || model_instance_create(program, &it) ||
        !model_instance_select(it, MODEL_METHOD_COUNT) || model_method_name(MODEL_METHOD_COUNT) ||
        model_instance_run(it, inputs, NULL) || model_instance_select(it, MODEL_METHOD_PREFILL) ||
        model_instance_bind(it, (const int64_t *[]){(int64_t[]){20}}) ||
        model_instance_run(it, inputs, outputs) || model_instance_select(it, MODEL_METHOD_DECODE) ||
        model_instance_run(it, inputs, outputs))
        return puts(model_last_error());
    printf("%s", model_method_name(MODEL_METHOD_DECODE));
    for (int i = 0; i < model_method_output(MODEL_METHOD_DECODE, 0)->shape[1]; i++)
        printf(" %.9g", scores[0][i]);
    return 0;
}
"""


def test_a_c_program_selects_the_methods_of_a_library(translator, folder, tmp_path):
    (tmp_path / "main.c").write_text(CALLER)
    sources = (tmp_path / "main.c", folder.path / "libmodel.a", "-lm", "-pthread")
    run("cc", *STRICT, "-I", folder.path, *sources, "-o", tmp_path / "main")
    name, *scores = run(tmp_path / "main").split()
    eager = copy.deepcopy(translator)
    eager.encode(tokens(5))
    eager.decode(torch.cat([tokens(5), torch.zeros(15, dtype=torch.int64)]))
    assert name == "decode"
    assert_close(torch.tensor([list(map(float, scores))]), eager.decode(tokens(1)))


X = torch.arange(4.0)


def holder(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def adding(module, name="total"):
    return exported(module, lambda model, x: getattr(model, name).add_(x) * 1, X)


def reading(module, *names):
    def read(model, x):
        return x * sum(getattr(model, name).sum() for name in names or ["total"])

    return exported(module, read, X)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (torch.zeros(5), r"is float32\[4\] in the model 'add', and float32\[5\] in 'read'"),
        (torch.zeros(4, dtype=torch.int32), r"and int32\[4\] in 'read'"),
        (torch.ones(4), "starts with other values in the model 'read' than in 'add'"),
    ],
)
def test_state_that_they_disagree_about_is_refused(other, words, tmp_path):
    programs = {"add": adding(holder(total=torch.zeros(4))), "read": reading(holder(total=other))}
    path = packaged(tmp_path / "m.pt2", **programs)
    with pytest.raises(package.Error, match=rf"m.pt2: the buffer 'model.total' .*{words}"):
        package.load_all(path)
    assert_says(taper("compile", path, "-o", tmp_path / "out", status=1), "'model.total'")


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_state_goes_by_any_of_its_names(tmp_path):
    total = torch.zeros(4)
    add = adding(holder(first=total, second=total), "first")
    strided = holder(second=torch.zeros(8)[::2])
    methods = package.load_all(
        packaged(tmp_path / "a.pt2", read=reading(strided, "second"), add=add)
    )
    methods["add"](X)
    assert_close(methods["read"](X), X * 6)
    apart = reading(holder(first=torch.zeros(4), second=torch.zeros(4)), "first", "second")
    with pytest.raises(package.Error, match="are two in the model 'read', and one tensor"):
        package.load_all(packaged(tmp_path / "b.pt2", add=add, read=apart))
    viewing = reading(holder(first=total, part=total[:2]), "part")
    with pytest.raises(package.Error, match=r"shares memory with 'model\.part'"):
        package.load_all(packaged(tmp_path / "c.pt2", add=add, read=viewing))


def test_state_under_two_names_is_two_with_a_note(tmp_path):
    programs = {name: adding(holder(**{name: torch.zeros(4)}), name) for name in ("a", "b")}
    with pytest.warns(package.Note, match="shares no state"):
        methods = package.load_all(packaged(tmp_path / "m.pt2", **programs))
    methods["a"](X)
    assert_close(methods["b"](X), X)


def test_weights_that_none_writes_may_differ_under_one_name(tmp_path):
    programs = {f"by{n}": reading(holder(total=torch.full((4,), n / 4))) for n in (2, 3)}
    methods = package.load_all(packaged(tmp_path / "m.pt2", **programs))
    assert_all_close([methods["by2"](X), methods["by3"](X)], [X * 2, X * 3])


def test_weights_with_one_checksum_are_not_taken_for_equal(tmp_path):
    # Any bytes that end with their own CRC-32 have the same one.
    starts = [struct.pack("<i", n) for n in (1, 2)]
    pairs = [struct.unpack("<2i", data + struct.pack("<I", zlib.crc32(data))) for data in starts]
    a, b = (reading(holder(total=torch.tensor(pair, dtype=torch.int32))) for pair in pairs)
    with pytest.raises(package.Error, match="differ, though the archive gives them one checksum"):
        package.load_all(packaged(tmp_path / "m.pt2", a=a, b=b))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"mode": "exported"}, "only in eval mode"), ({"resize": True}, "are for one model")],
)
def test_options_for_one_model_are_refused(options, words):
    with pytest.raises(package.Error, match=words):
        package.load_all(ROOT / "tests" / "fixtures" / "methods.pt2", **options)


@pytest.mark.full(seconds=5)
def test_the_model_that_pytorch_loads_is_compiled_alone_unless_all_are_asked_for(tmp_path):
    module = holder(total=torch.zeros(4))
    path = packaged(tmp_path / "m.pt2", count=adding(module), model=reading(module))
    assert taper_json("compile", path, "-o", tmp_path / "one")["methods"] == ["model"]
    assert json.loads((tmp_path / "one" / "model.json").read_text())["version"] == 1
    taper("compile", path, "-o", tmp_path / "all", "--all-models", "--name", "pair", "--static")
    methods = package.load_all(tmp_path / "all")
    methods["count"](X)
    assert_close(methods["model"](X), X * 6)
    assert_close(package.load(tmp_path / "all")(X), X * 0)
