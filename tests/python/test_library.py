"""The installed libraries and header, used as a program would; and the examples that use them."""

import json
import re
import sys

import pytest
import torch

from helpers import ROOT, TAPER, taper
from installing import DEMO, Installation, run
from ranks import finish, start


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", TAPER.parent, "--prefix", prefix)
    return Installation(prefix)


def scores_for_zeros(batch):
    return torch.export.load(DEMO).module()(torch.zeros(batch, 1, 28, 28))[0].tolist()


def test_the_libraries_export_the_headers_functions_and_nothing_else(installed):
    header = (ROOT / "include/taper.h").read_text()
    declared = set(re.findall(r"TAPER_API .*?(taper_\w+)\(", header))
    for names in re.findall(r"TAPER_API taper_workflow_function (.*?);", header):
        declared |= set(names.split(", "))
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


def test_cmake_finds_both_libraries(installed, tmp_path):
    shared, static = installed.build_with_cmake(ROOT / "examples" / "run.c", tmp_path)
    assert "[libtaper.so.1]" in run("readelf", "-d", shared)
    assert "libtaper" not in run("readelf", "-d", static)
    for program in (shared, static):
        values = run(program, DEMO).partition("]")[2].split()
        assert list(map(float, values)) == pytest.approx(scores_for_zeros(2)[:4], abs=1e-4)


def test_the_installed_command_finds_its_mpi_module(installed):
    command = [installed.prefix / "bin" / "taper", "train", "--help"]
    assert finish(start([command] * 2)).stdout.count("Usage:") == 1


JOIN = """
#include <stdio.h>
#include <taper.h>
int main(void) {
    int rank, count;
    taper_status status = taper_ranks_join(&rank, &count);
    printf("%d of %d%s\\n", rank, count, taper_last_error());
    return status;
}
"""

JOIN_AND_UNLOAD = """
import _ctypes, ctypes, os, sys
library, rank, count = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.c_int()
assert library.taper_ranks_join(ctypes.byref(rank), ctypes.byref(count)) == 0
_ctypes.dlclose(library._handle)
os.write(1, b"%d of %d\\n" % (rank.value, count.value))
"""


def test_the_libraries_find_their_mpi_module(installed, tmp_path):
    source = tmp_path / "join.c"
    source.write_text(JOIN)
    shared = installed.link(source, tmp_path / "shared")
    static = installed.link(source, installed.prefix / "bin" / "static", static=True)
    built = [sys.executable, "-c", JOIN_AND_UNLOAD, TAPER.parent / "libtaper.so"]
    assert run(shared) == "0 of 1\n"
    lines = finish(start([[shared], [static], built])).stdout.splitlines()
    assert sorted(lines) == ["0 of 3", "1 of 3", "2 of 3"]


def flags_by_command():
    commands = re.findall(r"^  ([a-z]+) ", taper("--help").stdout, re.M)
    assert {"run", "train", "devices"} <= set(commands)
    helps = {command: taper(command, "--help").stdout for command in commands}
    return {name: re.findall(r"^  .{4}(--[\w-]+)", text, re.M) for name, text in helps.items()}


def test_the_man_page_has_every_command_and_flag(installed):
    page = installed.prefix / "share/man/man1/taper.1"
    assert run("sh", "-c", 'groff -man -ww -z "$0" 2>&1', page) == ""
    text = run("groff", "-man", "-Tascii", "-P-cbou", page)
    sections = dict(re.findall(r"^   taper (\w+)(.*?)(?=^ {,3}\S)", text, re.M | re.S))
    for command, flags in flags_by_command().items():
        assert (
            re.findall(r"^ {7}(?:-\w, )?(--[\w-]+)", sections[command], re.M)[-len(flags) :]
            == flags
        )


def test_completion_in_bash(installed):
    script = installed.prefix / "share/bash-completion/completions/taper"
    complete = """compopt() { echo FILES; }; . "$0"; COMP_WORDS=(taper "$@") COMP_CWORD=$#
                  _taper; echo "${COMPREPLY[@]}\""""

    def offers(*words):
        return run("bash", "-c", complete, script, *words).split()

    expected = flags_by_command()
    assert offers("") == list(expected)
    assert {command: offers(command, "--") for command in expected} == expected
    assert offers("train", "--optimizer", "") == ["sgd", "adamw"]
    assert offers("inspect", "--stage", "=", "s") == ["source"]
    assert offers("run", "") == offers("train", "-o", "") == ["FILES"]
    assert offers("run", "--threads", "") == offers("devices", "") == []


# Types each argument and a tab into an interactive shell, and prints the line that results.
ZSH_TYPIST = r"""
zmodload zsh/zpty
zpty shell zsh -f -i
zpty -w shell "fpath=($0 \$fpath); autoload compinit; compinit -u -D; bindkey -e; PS1="
zpty -w shell 'show() { print -r -- "<""<$BUFFER>"">"; BUFFER= }; zle -N show; bindkey "^T" show'
for line; do
    zpty -n -w shell "$line"$'\t\C-t'
    zpty -r shell seen '*>>*'
    print -r -- ${${seen##*<<}%%>>*}
done
"""


def test_completion_in_zsh(installed, tmp_path):
    (tmp_path / "model.pt2").touch()
    lines = {
        "taper quan": "taper quantize",
        "taper train --optimi": "taper train --optimizer",
        "taper train --optimizer ad": "taper train --optimizer adamw",
        "taper run mo": "taper run model.pt2",
    }
    folder = installed.prefix / "share/zsh/site-functions"
    typed = run("zsh", "-fc", ZSH_TYPIST, folder, *lines, cwd=tmp_path, timeout=120)
    assert [line.strip() for line in typed.splitlines()] == list(lines.values())


def test_the_example_that_trains(installed, tmp_path):
    program = installed.link(ROOT / "examples" / "train.c", tmp_path / "train")
    assert run(program, DEMO, tmp_path / "stripes.pt2").startswith("step 1: loss")
    upright = (torch.arange(28) // 3 % 2).float().expand(1, 28, 28)
    scores = torch.export.load(tmp_path / "stripes.pt2").module()(
        torch.stack([upright, upright.mT])
    )
    assert scores.softmax(1).diagonal().min() > 0.9 and scores.shape == (2, 2)


def test_the_manuals_programs(installed, tmp_path):
    sources = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / "c-api.md").read_text(), re.S)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = []
    for source in sources:
        (tmp_path / "manual.c").write_text(source)
        program = installed.link(tmp_path / "manual.c", tmp_path / "manual")
        printed.append(run(program, cwd=tmp_path))
    score, report = printed
    assert float(score) == pytest.approx(scores_for_zeros(1)[0], abs=1e-4)
    assert json.loads(report)["steps"] == 6 and (tmp_path / "tuned.pt2").exists()
