"""A large model's prepared weights come from the cache, and are never stale."""

import fcntl
import os
import resource
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import taper as package
from helpers import TAPER, assert_close, export, taper_json

SIDE = 2912  # a layer of just over 32 MiB
X = torch.linspace(-1, 1, SIDE)[None]


class Counting(nn.Linear):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(SIDE, SIDE)
        self.calls = nn.Buffer(torch.ones(()))
        self.requires_grad_(False)

    def forward(self, x):
        return super().forward(x) * self.calls.add_(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two models that differ only in their weights, each with its first result."""
    folder = tmp_path_factory.mktemp("warm")
    yield [(export(Counting(n), X, folder / f"{n}.pt2"), Counting(n)(X)) for n in range(2)]
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cache(root, monkeypatch):
    """The folder of weights, in a cache whose kernels last from test to test."""
    monkeypatch.setenv("TAPER_CACHE", str(root))
    yield root / "weights"
    shutil.rmtree(root / "weights", ignore_errors=True)


def entries(cache):
    return sorted(cache.glob("*"))


def is_mapped(cache):
    return str(cache) in Path("/proc/self/maps").read_text()


def starts_warm(cache, path, expected, **options):
    model = package.load(path, threads=2, **options)
    assert_close(model(X), expected)
    return is_mapped(cache)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_second_start_maps_the_weights_and_reads_none(saved, cache):
    path, expected = saved[0]
    assert not starts_warm(cache, path, expected)
    before = bytes_read()
    model = package.load(path, threads=2)
    assert bytes_read() - before < 1 << 20
    assert is_mapped(cache)
    entries(cache)[0].unlink()  # as eviction does
    assert_close(model(X), expected)
    assert_close(model(X), expected * 1.5)
    model.reset()
    assert_close(model(X), expected)
    del model
    assert not is_mapped(cache)


def resident_bytes(cache):
    after = Path("/proc/self/smaps").read_text().partition(str(cache))[2]
    return 1024 * int(after.partition("Rss:")[2].split()[0])


def test_the_weights_for_huge_values_stay_out_of_memory_until_one_comes(cache, tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(512, 512, 3).requires_grad_(False), torch.randn(1, 512, 26, 26)
    path = export(layer, x, tmp_path / "conv.pt2")
    package.load(path, threads=2)
    model = package.load(path, threads=2)
    assert_close(model(x), layer(x))
    assert resident_bytes(cache) < entries(cache)[0].stat().st_size - layer.weight.nbytes / 2
    entries(cache)[0].unlink()
    x[0, 0, 0, 0] = 1e30
    assert_close(model(x)[..., 1:], layer(x)[..., 1:])
    path.unlink()


def test_a_file_that_was_overwritten_is_prepared_again(saved, cache, tmp_path):
    path = tmp_path / "model.pt2"
    for source, expected in saved:
        shutil.copyfile(source, path)
        os.utime(path, (0, 0))
        assert [starts_warm(cache, path, expected) for _ in range(2)] == [False, True]
    path.unlink()


@pytest.mark.parametrize("options", [{"autocast": "bf16"}, {"target": "x86-64"}], ids=str)
def test_other_options_do_not_get_these_weights(options, saved, cache):
    path, expected = saved[0]
    starts_warm(cache, path, expected)
    if options.get("target") and os.uname().machine != "x86_64":
        pytest.skip("needs x86-64")
    model = package.load(path, threads=2, **options)
    assert not is_mapped(cache)
    assert_close(model(X), expected, 0.01 if "autocast" in options else 1e-4)


def flip_a_bit(path):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, 20_000_000)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), 20_000_000)


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: os.truncate(path, 1 << 20), lambda path: path.chmod(0o666)],
    ids=["flipped", "truncated", "exposed"],
)
def test_a_damaged_entry_is_replaced(damage, saved, cache):
    starts_warm(cache, *saved[0])
    damage(entries(cache)[0])
    assert [starts_warm(cache, *saved[0]) for _ in range(2)] == [False, True]


def test_an_entry_under_anothers_name_is_not_used(saved, cache):
    for model in saved:
        starts_warm(cache, *model)
    older, newer = sorted(entries(cache), key=os.path.getmtime)
    newer.replace(older)
    assert not starts_warm(cache, *saved[0])


def test_the_least_recently_used_make_room(saved, cache, tmp_path):
    first, second = saved
    third = (shutil.copy(first[0], tmp_path / "copy.pt2"), first[1])
    order = [first, second, first, third, first, second]
    warm = [starts_warm(cache, *model, cache_limit=70) for model in order]
    assert warm == [False, False, True, False, True, False]
    assert len(entries(cache)) == 2
    third[0].unlink()


def test_without_room_it_says_so_and_runs(saved, cache):
    with pytest.warns(package.Note, match="take 33 MiB, and the option cache_limit is 10"):
        starts_warm(cache, *saved[0], cache_limit=10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30 << 20, limits[1]))
    try:
        with pytest.warns(package.Note, match="may not write so large a file"):
            starts_warm(cache, *saved[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not entries(cache)
    assert not list(cache.parent.glob("taper-work-*"))


def test_it_does_not_wait_for_another_writer(saved, cache):
    cache.mkdir(0o700)
    folder = os.open(cache, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    starts_warm(cache, *saved[0])
    os.close(folder)
    assert not entries(cache)


def test_processes_that_start_at_once_leave_one_entry(saved, cache):
    bench = ["bench", saved[0][0], "--runs", "1", "--threads", "1"]
    started = [subprocess.Popen([TAPER, *bench], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in started] == [0, 0]
    assert len(entries(cache)) == 1
    assert taper_json(*bench)["weights_mapped"]


def test_what_would_never_be_used_again_is_not_kept(saved, cache, tmp_path):
    with warnings.catch_warnings(action="error"):
        starts_warm(cache, *saved[0], cache_limit=0)
    assert_close(package.load(torch.export.export(Counting(0), (X,)), threads=2)(X), saved[0][1])
    package.load(export(torch.nn.Linear(SIDE, 4).eval(), X, tmp_path / "small.pt2"))
    package.evaluate(saved[0][0], (X, X), loss="mse", threads=2)
    assert not entries(cache)


def test_several_models_have_one_entry_with_one_copy(saved, cache, tmp_path):
    path, rows = tmp_path / "both.pt2", {"one": X, "many": X.repeat(9, 1)}
    programs = {name: torch.export.export(Counting(0), (x,)) for name, x in rows.items()}
    package_pt2(path, exported_programs=programs)
    for is_warm in (False, True):
        before = bytes_read()
        methods = package.load_all(path, threads=2)
        assert (bytes_read() - before < 1 << 20) == is_mapped(cache) == is_warm
        assert_close(methods["one"](X), saved[0][1])
        assert_close(methods["many"](rows["many"]), saved[0][1].repeat(9, 1) * 1.5)
    assert [entry.stat().st_size >> 20 for entry in entries(cache)] == [32]
    path.unlink()
