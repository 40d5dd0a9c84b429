"""`taper compile`: the folder, its library from C and C++, and taper's own opening of it."""

import ctypes
import json
import platform
import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from helpers import (
    ROOT,
    TAPER,
    assert_all_close,
    export,
    randomize_norms,
    run_eager,
    run_model,
    runnable_targets,
    save_inputs,
    taper,
    taper_json,
)
from installing import STRICT, run
from libraries import Folder

DEMO = ROOT / "examples" / "fashion"
INVALID, UNSUPPORTED, IO = 1, 2, 3
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets")


class Everything(nn.Module):
    """A lookup that can fail, a loop, a parallel loop, a branch, state and two dynamic sizes."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.cell = nn.GRU(8, 8, batch_first=True)
        self.register_buffer("total", torch.ones(8))

    def forward(self, tokens, gain):
        x = self.cell(self.table(tokens))[0].unsqueeze(1)
        x = nn.functional.scaled_dot_product_attention(x, x, x)[:, 0]
        x = torch.cond(gain.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,))
        self.total.add_(gain)
        return x * self.total, torch.cat([tokens, tokens])[1:]


def tokens_and_gain(batch, gain):
    return torch.randint(20, (batch, 5)), torch.full((8,), gain)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    torch.manual_seed(0)
    module = Everything().eval()
    sizes = ({0: Dim("batch", max=50)}, None)
    model = export(module, tokens_and_gain(3, 1.0), folder / "model.pt2", dynamic_shapes=sizes)
    return module, model, Folder(model, folder / "made" / "here", "--weights", "file")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(1296, 64)
    module, x = randomize_norms(nn.Sequential(*layers)).eval(), torch.randn(2, 3, 11, 11)
    return module, export(module, x, folder / "model.pt2"), x


@pytest.fixture(scope="module")
def several(small, tmp_path_factory):
    """For the best target here and a lesser one, given in the wrong order."""
    targets = runnable_targets()
    flags = ("--target", targets[-2], "--target", targets[0], "--target", targets[-2])
    return Folder(small[1], tmp_path_factory.mktemp("several"), *flags).link()


def pointers(*arrays):
    return (ctypes.c_void_p * len(arrays))(*(None if a is None else a.ctypes.data for a in arrays))


class Library:
    """model.h through ctypes."""

    def __init__(self, folder):
        self.c = ctypes.CDLL(str(folder / "libmodel.so"))
        self.c.model_last_error.restype = ctypes.c_char_p
        self.c.model_instance_output_shape.restype = ctypes.POINTER(ctypes.c_int64)

    def load(self, *options):
        program = ctypes.c_void_p(1)
        words = (ctypes.c_char_p * (len(options) + 1))(*(str(word).encode() for word in options))
        return self.c.model_program_create(words, ctypes.byref(program)), program

    def start(self, *options):
        status, program = self.load(*options)
        instance = ctypes.c_void_p()
        assert status == self.c.model_instance_create(program, ctypes.byref(instance)) == 0
        self.c.model_program_free(program)  # the instance keeps it
        return instance

    def bind(self, instance, *shapes):
        arrays = [None if shape is None else np.int64(shape) for shape in shapes]
        return self.c.model_instance_bind(instance, pointers(*arrays))

    def call(self, instance, tokens, gain):
        assert self.bind(instance, tokens.shape, None) == 0
        outputs = [
            np.empty(self.c.model_instance_output_shape(instance, index)[:rank], dtype)
            for index, (rank, dtype) in enumerate([(3, np.float32), (2, np.int64)])
        ]
        arrays = pointers(tokens.numpy(), gain.numpy()), pointers(*outputs)
        return self.c.model_instance_run(instance, *arrays) or outputs

    def error(self):
        return self.c.model_last_error().decode()


def test_sizes_branches_and_state_follow_eager(everything):
    module, _, folder = everything
    library = Library(folder.path)
    instance, other = library.start("threads", 3), library.start()
    module.total.fill_(1)
    for batch, gain in ((3, 1.0), (1, -0.5), (50, 2.0), (2, -1.0)):
        inputs = tokens_and_gain(batch, gain)
        assert_all_close(library.call(instance, *inputs), run_eager(module, inputs))
    module.total.fill_(1)
    first = run_eager(module, inputs)
    assert_all_close(library.call(other, *inputs), first)
    assert library.c.model_instance_reset(instance) == 0
    assert_all_close(library.call(instance, *inputs), first)
    for each in (instance, other, None):
        library.c.model_instance_free(each)


def test_mistakes_are_errors_and_the_instance_goes_on(everything):
    library = Library(everything[2].path)
    for options, words in (
        (("thread", 2), "unknown option 'thread'"),
        (("threads", 0), "from 1 to 1024"),
        (("threads",), "has no value"),
        (("target", "sm_90"), "not compiled for the target 'sm_90'"),
    ):
        status, program = library.load(*options)
        assert (status, program.value) == (INVALID, None)
        assert words in library.error()
    instance = library.start()
    tokens, gain = tokens_and_gain(3, 1.0)
    assert library.call(instance, tokens + 20, gain) == INVALID
    assert re.search(r"layer 'table': index \d+ is out of range", library.error())

    x, ids, gains = np.empty((3, 5, 8), np.float32), np.empty((5, 5), np.int64), gain.numpy()
    for inputs, outputs, words in (
        ((None, gains), (x, ids), "input 'tokens' is NULL"),
        ((ids, gains), (x, ids), "overlaps"),
        ((tokens.numpy(), gains.view(np.uint8)[1:]), (x, ids), "not aligned"),
    ):
        assert library.c.model_instance_run(instance, pointers(*inputs), pointers(*outputs))
        assert words in library.error()
    assert library.bind(instance, (51, 5), None) == INVALID
    assert "must be int64[s0, 5] with s0 from 0 to 50, but is int64[51, 5]" in library.error()
    arrays = pointers(tokens.numpy(), gains), pointers(x, ids)
    assert library.c.model_instance_run(instance, *arrays) == INVALID
    assert len(library.call(instance, tokens, gain)) == 2


def test_the_wrong_weights_are_refused(everything, tmp_path):
    library, wrong = Library(everything[2].path), tmp_path / "wrong"
    weights = (everything[2].path / "model.weights").read_bytes()
    assert library.load("weights", wrong)[0] == IO
    assert str(wrong) in library.error()
    for damaged in (weights[:-1], weights[:-45] + b"x" + weights[-44:]):
        wrong.write_bytes(damaged)
        assert library.load("weights", wrong)[0] == INVALID
        assert "not the" in library.error()


def test_taper_opens_the_folder_with_no_compiler(everything, tmp_path):
    _, model, folder = everything
    moved = folder.copied(tmp_path / "moved").path
    inputs = tokens_and_gain(7, -1.0)
    bare = {"PATH": tmp_path, "TAPER_CC": "none", "TAPER_CACHE": tmp_path / "cache"}
    taper("run", moved, *save_inputs(inputs, tmp_path), "-o", tmp_path / "out.npz", env=bare)
    for index, expected in enumerate(run_model(model, inputs)):
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[f"out{index}"], expected)
    report = taper_json("bench", moved, "--runs", 2, env=bare)
    assert (report["target"], report["kernels_compiled"]) == (runnable_targets()[0], 0)
    assert report["median_ms"] > 0
    assert report["weight_bytes"] > 0

    wrong = save_inputs(tokens_and_gain(51, 1.0), tmp_path)
    assert "s0 from 0 to 50" in taper("run", moved, *wrong, status=1).stderr
    for words, *command in (
        ("needs the .pt2", "verify", moved),
        ("needs the .pt2", "compile", moved, "-o", tmp_path / "again"),
        ("needs the .pt2", "bench", moved, "--profile"),
        ("compiled already", "bench", moved, "--autocast", "bf16"),
        ("compiled already", "bench", moved, "--static"),
        ("and not for generic", "bench", moved, "--target", "generic"),
    ):
        assert words in taper(*command, status=1).stderr


def test_a_damaged_or_later_folder_is_refused(everything, tmp_path):
    folder = everything[2].copied(tmp_path / "copy").path
    text = (folder / "model.json").read_text()
    assert json.loads(text)["version"] == 1
    for old, new, words in (
        ('"version": 1', '"version": 3', "later release"),
        ('"name": "model"', '"name": "../model"', "not a library's name"),
        ('["s0", 5, 8]', '["2*s0", 5, 8]', "does not match"),
        ('"float32"', '"float64"', "does not match"),
        ('"targets"', "", "damaged"),
    ):
        assert old in text
        (folder / "model.json").write_text(text.replace(old, new))
        assert words in taper("bench", folder, status=1).stderr
    (folder / "model.json").write_text(text)
    (folder / "libmodel.so").write_bytes((folder / "libmodel.so").read_bytes()[:20000])
    assert "cut short" in taper("bench", folder, status=1).stderr


def test_the_libraries_need_little_and_export_only_the_header(several):
    declared = re.findall(r"MODEL_API .*?(model_\w+)\(", (several.path / "model.h").read_text())
    for flag, name in (("-D", "libmodel.so"), ("-g", "libmodel.a")):
        listing = run("nm", flag, "--defined-only", several.path / name)
        assert set(re.findall(r"^\w+ \w (\S+)$", listing, re.M)) == set(declared)
    needed = re.findall(r"NEEDED.*\[(.*?)[.-]", run("readelf", "-d", several.path / "libmodel.so"))
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libpthread", "ld"}


def test_each_target_gives_taper_runs_bits(small, several):
    module, model, x = small
    best, lesser = runnable_targets()[0], runnable_targets()[-2]
    assert several.report["targets"] == list(dict.fromkeys([best, lesser]))
    for options, target in (((), best), (("target", lesser), lesser)):
        chosen, outputs = several.drive(x, *options)
        assert chosen == target
        np.testing.assert_array_equal(outputs, run_model(model, x, "--target", target))
        assert_all_close(outputs, run_eager(module, x))
    stored = sum(tensor.nbytes for tensor in module.state_dict().values())
    assert several.report["weight_bytes"] < 1.01 * stored  # once, for all targets
    assert all(several.report["packed_at_load"])


def prepares_nothing(folder, target):
    return ".prepare = {NULL}" in (folder.path / "src" / target / "tables.c").read_text()


def test_a_load_maps_prepacked_weights_unless_they_are_much_larger(tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 1), nn.BatchNorm2d(64)
    module, x = randomize_norms(nn.Sequential(*layers)).eval(), torch.randn(1, 32, 32, 32)
    model = export(module, x, tmp_path / "model.pt2")
    plain = sum(tensor.nbytes for tensor in module.state_dict().values())
    folder = Folder(model, tmp_path / "winograd", "--weights", "file")
    assert folder.report["weight_bytes"] < 1.01 * plain
    left = folder.report["packed_at_load"][0]
    assert 2 * module[0].weight.nbytes < left
    assert left <= folder.manifest["targets"][0]["weight_bytes"] - module[2].weight.nbytes
    np.testing.assert_array_equal(run_model(folder.path, x), run_model(model, x))
    assert_all_close(run_model(folder.path, x), run_eager(module, x))


@pytest.mark.full(seconds=8)
def test_prepack_all_stores_the_weights_for_each_target(small, tmp_path):
    _, model, x = small
    targets = runnable_targets()[0], runnable_targets()[-1]
    flags = "--target", targets[0], "--target", targets[1], "--prepack-all"
    folder = Folder(model, tmp_path, *flags).link()
    assert folder.report["packed_at_load"] == [0, 0]
    for target in targets:
        assert prepares_nothing(folder, target)
        outputs = folder.drive(x, "target", target)[1]
        np.testing.assert_array_equal(outputs, run_model(model, x, "--target", target))


@pytest.mark.full(seconds=5)
def test_a_compiler_whose_code_does_not_load_here_leaves_the_packing_to_a_load(small, tmp_path):
    _, model, x = small
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *-shared*whole.o*) ;; *-shared*) exit 1 ;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    env = {"TAPER_CC": compiler, "TAPER_CACHE": tmp_path / "cache"}
    said = taper("compile", model, "-o", tmp_path / "out", env=env).stdout
    assert "since its code does not run here" in said
    np.testing.assert_array_equal(run_model(tmp_path / "out", x), run_model(model, x))


@on_x86
def test_an_older_processor_gets_its_target_or_an_error(small, several):
    module, _, x = small
    older = ("qemu-x86_64", "-cpu", "qemu64")
    target, outputs = several.drive(x, through=older)
    assert target == "x86-64"
    assert_all_close(outputs, run_eager(module, x))
    said = several.drive(x, "target", runnable_targets()[0], through=older, status=1)
    assert "this processor cannot run the library" in said


def test_concurrent_instances_are_clean_under_thread_sanitizer(everything, tmp_path):
    module, _, folder = everything
    built = folder.copied(tmp_path / "copy")
    run("make", "-B", "-C", built.path, "CC=gcc", "CFLAGS=-fsanitize=thread -g", "libmodel.a")
    assert "__tsan_read" in run("nm", built.path / "libmodel.a")
    inputs = tokens_and_gain(3, 1.0)
    built.link("-fsanitize=thread", compiler=("gcc",))
    unrandomized = ("setarch", platform.machine(), "-R")  # as older sanitizers need
    _, outputs = built.drive(inputs, "threads", 2, callers=4, through=unrandomized)
    module.total.fill_(1)
    assert_all_close(outputs, run_eager(module, inputs))


BOTH = """
#include "first.h"
#include "model.h"
#include <cstdio>
#include <vector>

int main() {
    first_program *a;
    first_instance *one;
    model_program *b;
    model_instance *other;
    if (first_program_create(nullptr, &a) || first_instance_create(a, &one) ||
        model_program_create(nullptr, &b) || model_instance_create(b, &other))
        return 1;
    float x[3] = {1, 2, 3}, y[3] = {10, 20, 30}, sum[3];
    const void *inputs[FIRST_INPUT_COUNT];
    inputs[FIRST_IN_%s] = x;
    inputs[FIRST_IN_%s] = y;
    void *outputs[] = {sum};
    std::vector<float> picture(2 * 3 * 11 * 11), scores(2 * 64);
    const void *pictures[] = {picture.data()};
    void *results[] = {scores.data()};
    if (first_instance_run(one, inputs, outputs) || model_instance_run(other, pictures, results))
        return 1;
    std::printf("%%g %%.9g %%s", sum[2], scores[0], first_input(0)->name);
}
"""
ODD_NAME = 'a*/"??/\\\n%s$ports é'


def test_two_models_link_into_one_program_and_names_stay_text(small, several, tmp_path):
    class Sum(nn.Module):
        def forward(self, odd_one, odd_two):
            return odd_one + 2 * odd_two

    plain = export(Sum(), (torch.zeros(3), torch.zeros(3)), tmp_path / "plain.pt2")
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            for old, new in ((b'"odd_one"', ODD_NAME), (b'"odd_two"', ODD_NAME.upper())):
                data = data.replace(old, json.dumps(new).encode()) if ".json" in name else data
            target.writestr(name, data)
    first = Folder(tmp_path / "odd.pt2", tmp_path / "first", "--name", "first").path
    assert (first / "libmodel.so").resolve().name == "libfirst.so"
    places = re.findall(r"FIRST_IN_(\w+) =", (first / "first.h").read_text())
    (tmp_path / "both.cc").write_text(BOTH % tuple(places))
    expected = run_eager(small[0], torch.zeros(2, 3, 11, 11))[0][0, 0]
    for kind in ("a", "so"):
        libraries = first / f"libfirst.{kind}", several.path / f"libmodel.{kind}"
        folders = "-I", several.path, "-I", first, f"-Wl,-rpath,{several.path}:{first}"
        run("c++", *STRICT, tmp_path / "both.cc", *libraries, *folders, "-o", tmp_path / "both")
        total, score, name = run(tmp_path / "both").split(" ", 2)
        assert (total, name) == ("63", ODD_NAME.replace("\n", "\\x0a"))
        assert float(score) == pytest.approx(expected, abs=1e-5)


def test_the_example_builds_and_finds_the_weights_beside_it(everything, tmp_path):
    folder = everything[2].copied(tmp_path / "a folder").path
    said = run("make", "-C", folder, "example", "CFLAGS=-std=c99 " + " ".join(STRICT))
    assert "src/" not in said  # the library is not built again
    assert f"ran as {runnable_targets()[0]}" in run(folder / "example", cwd="/")
    (folder / "model.weights").unlink()
    assert "a folder/model.weights: cannot open" in run(folder / "example", status=1)


def test_state_of_zeros_is_not_stored(tmp_path):
    class Sums(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.zeros(100_000))

        def forward(self, x):
            return self.sums.add_(x).sum()

    x, library = torch.ones(1), tmp_path / "library"
    taper("compile", export(Sums(), x, tmp_path / "a.pt2"), "-o", library, "--weights", "file")
    assert (library / "model.weights").stat().st_size < 1000
    assert run_model(library, x) == [100_000]


def test_four_bit_weights_are_stored_packed(small, tmp_path):
    _, model, x = small
    np.savez(tmp_path / "data.npz", x=torch.randn(8, 3, 11, 11))
    quantized = tmp_path / "int4.pt2"
    taper(
        "quantize",
        model,
        "--data",
        tmp_path / "data.npz",
        "--weight-bits",
        4,
        "-o",
        quantized,
        "--no-check",
    )
    folder = Folder(quantized, tmp_path / "out")
    assert folder.report["weight_bytes"] < 0.55 * 1296 * 64
    np.testing.assert_array_equal(run_model(folder.path, x), run_model(quantized, x))


def test_autocast_and_clang(small, tmp_path):
    _, model, x = small
    folder = Folder(model, tmp_path, "--autocast", "bf16", env={"TAPER_CC": "clang"})
    assert "clang" in run("readelf", "-p", ".comment", folder.path / "libmodel.so")
    assert folder.report["packed_at_load"] == [0]
    assert prepares_nothing(folder, runnable_targets()[0])
    assert folder.report["weight_bytes"] < 0.55 * small[0][-1].weight.nbytes
    outputs = run_model(folder.path, x)
    np.testing.assert_array_equal(outputs, run_model(model, x, "--autocast", "bf16"))
    assert not np.array_equal(outputs, run_model(model, x))


def test_only_what_taper_wrote_is_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    out, x = tmp_path / "out", torch.ones(2)
    model = export(lambda x: x + 1, x, out / "model.pt2")
    (out / "Makefile").write_text("mine")
    assert "did not write it" in taper("compile", model, "-o", out, status=1).stderr
    assert {path.name for path in out.iterdir()} == {"Makefile", "model.pt2"}
    (out / "Makefile").unlink()

    taper("compile", model, "-o", out, "--weights", "file")
    (out / "src/app.c").write_text("mine")
    assert "src/app.c exists" in taper("compile", model, "-o", out, status=1).stderr
    (out / "src/app.c").unlink()
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    taper("compile", model, "-o", out, status=1, env={"TAPER_CC": "false"})
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    taper("compile", model, "-o", tmp_path / "a" / "b", status=1, env={"TAPER_CC": "false"})
    assert not (tmp_path / "a").exists()

    # A process that holds the first library gets the second from the same path.
    api = ctypes.CDLL(str(TAPER.with_name("libtaper.so")))

    def load():
        handle, program = ctypes.c_void_p(), ctypes.c_void_p()
        assert api.taper_model_load(bytes(out), ctypes.byref(handle)) == 0
        assert api.taper_trainer_create(handle, None, ctypes.byref(program)) == INVALID
        return api.taper_program_create(handle, None, ctypes.byref(program))

    assert load() == 0
    other = export(lambda x: (x, x * 3), x, tmp_path / "other.pt2")
    files = Folder(other, out).report["files"]
    assert {path.name for path in out.iterdir()} == {*files, "model.pt2"}
    assert load() == 0
    assert_all_close(run_model(out, x), [x, x * 3])


def test_wrong_usage(tmp_path):
    for status, words, *flags in (
        (2, "-o is needed"),
        (2, "cannot start C names", "-o", tmp_path, "--name", "my-model"),
        (2, "is taken", "-o", tmp_path, "--name", "taper"),
        (2, "unknown target", "-o", tmp_path, "--target", "arm"),
        (1, "differ in kind", "-o", tmp_path, "--target", "aarch64", "--target", "x86-64"),
        (1, "for CPU targets", "-o", tmp_path, "--target", "sm_90"),
    ):
        assert words in taper("compile", DEMO / "model.pt2", *flags, status=status).stderr
    assert not list(tmp_path.iterdir())
