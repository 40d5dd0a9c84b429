"""The archive's layouts, and the ways in which it stores weights, inputs and outputs."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import layouts
from archives import PROGRAM, Archive
from helpers import (
    assert_all_close,
    assert_matches_eager,
    export,
    run_eager,
    run_model,
    taper,
    taper_json,
)

VERSIONS = ["2.6", "2.7", "2.8", "2.9", "2.14"]
PICKLED_WEIGHTS = {"2.6": "serialized_state_dict.pt", "2.8": "data/weights/model.pt"}


def fixture_of(version):
    return layouts.FIXTURES / f"torch-{version}.pt2"


def assert_is_the_model(path):
    x = layouts.example(3)
    assert_all_close(run_model(path, x), run_eager(layouts.Model().eval(), x))


@pytest.mark.parametrize("version", VERSIONS)
def test_each_versions_layout(version):
    assert f"torch {version}." in taper("inspect", fixture_of(version)).stdout
    assert_is_the_model(fixture_of(version))


def test_the_installed_versions_layout(tmp_path):
    assert_is_the_model(export(layouts.Model().eval(), layouts.example(3), tmp_path / "a.pt2"))


def rezipped(data, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return result.getvalue()


@pytest.mark.parametrize("version", ["2.6", "2.8", "2.9"])
def test_zipped_again_with_compression(tmp_path, version):
    path = tmp_path / "model.pt2"
    path.write_bytes(rezipped(fixture_of(version).read_bytes(), compression=zipfile.ZIP_DEFLATED))
    assert_is_the_model(path)


def test_only_what_pytorch_requires(tmp_path):
    """As another program might write it: any top folder, and no optional key."""
    archive = Archive(fixture_of("2.14"))
    for key in ("torch_version", "guards_code"):
        del archive.program[key]
    del archive.members["byteorder"]
    for item in archive.objects():
        item.pop("kind", None)
        item.pop("forward_arg_names", None)
        if "target" in item:
            item.update(metadata={}, from_a_later_version=1)
    assert_is_the_model(archive.save(tmp_path / "model.pt2", folder="any name"))


def with_pickle(version, change, path):
    """The fixture, with change(its pickle of weights) in that pickle's place."""

    def inner(name, data):
        return change(data) if name.endswith("data.pkl") else data

    def outer(name, data):
        return rezipped(data, inner) if name.endswith(PICKLED_WEIGHTS[version]) else data

    path.write_bytes(rezipped(fixture_of(version).read_bytes(), outer))
    return path


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("version", PICKLED_WEIGHTS)
def test_a_pickle_runs_nothing(tmp_path, version, protocol):
    marker = tmp_path / "marker"

    class Opens:
        def __reduce__(self):
            return open, (str(marker), "w")

    data = pickle.dumps({"conv.weight": Opens()}, protocol)
    path = with_pickle(version, lambda _: data, tmp_path / "model.pt2")
    assert "io.open', and taper reads only plain tensors" in taper("inspect", path, status=1).stderr
    assert not marker.exists()


def test_a_damaged_pickle_never_crashes(tmp_path):
    rng, statuses = np.random.default_rng(0), []

    def damage(data):
        data = bytearray(data)
        data[rng.integers(len(data))] = rng.integers(256)
        return bytes(data[: rng.integers(len(data))] if rng.random() < 0.2 else data)

    for _ in range(100):
        result = taper("inspect", with_pickle("2.8", damage, tmp_path / "model.pt2"), status=None)
        assert "internal" not in result.stderr
        statuses.append(result.returncode)
    assert set(statuses) == {0, 1}


def test_weights_are_views_of_their_storage():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            storage = torch.randn(40)
            self.matrix = nn.Parameter(storage[4:16].view(4, 3).t())
            self.spaced = nn.Parameter(storage[8:16:2])
            self.repeated = nn.Buffer(torch.randn(1).expand(4))
            self.empty = nn.Buffer(torch.zeros(0, 4))
            self.scalar = nn.Buffer(torch.tensor(3, dtype=torch.int8))

        def forward(self, x):
            y = (x + self.matrix) * self.spaced + self.repeated - self.scalar
            return torch.cat([y, self.empty]) + torch.tensor([1.0, 2.0, 3.0, 4.0])

    assert_matches_eager(Model(), torch.randn(4))


def test_extreme_literals():
    def function(x, n):
        filled = [x.masked_fill(x > 0, value) for value in (torch.inf, -torch.inf, torch.nan)]
        return *filled, n + (2**62 + 1), n.clamp(min=-(2**63)), x.double() * 1e-310 * 1e300

    assert_matches_eager(function, (torch.randn(9), torch.arange(3)))


def test_structured_inputs_and_outputs(tmp_path):
    class Model(nn.Module):
        def forward(self, pair, factor, unused, nothing=None, *, named):
            total = pair[0] * factor + pair[1] - named["bias"]
            return {"total": total, "more": (pair[0], None, total, 7)}

    a, b, bias, unused = torch.randn(4, 3).clone().unbind()
    arguments = ([a.clone(), b.clone()], 2.5, unused.clone(), None)
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(Model(), arguments, {"named": {"bias": bias}}), path)
    names = [port["name"] for port in taper_json("inspect", path)["inputs"]]
    assert names == ["pair.0", "pair.1", "unused", "named.bias"]
    assert "'factor' is fixed at 2.5" in taper("inspect", path).stdout
    total = a * 2.5 + b - bias
    assert_all_close(run_model(path, (a, b, unused, bias)), [total, a, total, torch.tensor(7)])


def test_fixtures_hold_no_paths():
    for version in VERSIONS:
        with zipfile.ZipFile(fixture_of(version)) as file:
            (name,) = (n for n in file.namelist() if n.endswith((PROGRAM, "program.json")))
            assert b"stack_trace" not in file.read(name)
