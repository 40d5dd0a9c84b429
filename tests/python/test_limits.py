"""Past a limit comes a clear refusal, in a small address space. Wild values stay in bounds."""

import io
import resource
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from archives import PROGRAM, Archive
from helpers import ROOT, TAPER, export, save_inputs, taper


def refusal(*arguments, megabytes=256):
    """The message of a command that must fail, under `ulimit -v`."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))

    result = subprocess.run(
        [TAPER, *map(str, arguments)], capture_output=True, text=True, preexec_fn=limit, timeout=120
    )
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return export(nn.Linear(3, 2), torch.ones(4, 3), tmp_path_factory.mktemp("linear") / "a.pt2")


def argument(archive, operator, name):
    node = next(node for node in archive.graph["nodes"] if operator in node["target"])
    return next(item["arg"] for item in node["inputs"] if item["name"] == name)


def forget_sizes(archive):
    """Or a changed argument would be refused merely for not giving the recorded sizes."""
    for node in archive.graph["nodes"]:
        for output in node["outputs"]:
            meta = archive.graph["tensor_values"].get(output.get("as_tensor", {}).get("name"), {})
            meta["sizes"] = [{"as_expr": {"expr_str": ""}}] * len(meta.get("sizes", []))


def test_nesting(linear, tmp_path):
    archive = Archive(linear)
    archive.members[PROGRAM] = b"[" * 1_000_000
    message = refusal("inspect", archive.save(tmp_path / "deep.pt2"))
    assert "deep.pt2" in message and "more than 200 deep" in message


def test_values(linear, tmp_path):
    archive = Archive(linear)
    archive.members[PROGRAM] = b"[" + b"0," * 2**25 + b"0]"
    path = archive.save(tmp_path / "many.pt2", zipfile.ZIP_DEFLATED)
    assert "more than 33554432 values" in refusal("inspect", path)


def test_a_small_file_that_unpacks_to_a_huge_one(tmp_path):
    path = tmp_path / "bomb.pt2"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr(f"model/{PROGRAM}", b"{}")
        file.writestr("model/padding", np.random.default_rng(0).bytes(3 << 20))
        file.getinfo(f"model/{PROGRAM}").file_size = 2 << 30
    assert "unpacks to 2147483648 bytes, and the limit is" in refusal("inspect", path)


def test_nor_can_two_layers_of_zip_unpack_further(tmp_path):
    def zipped(members):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
            for name, data in members.items():
                file.writestr(name, data)
        return buffer.getvalue()

    archive = Archive(ROOT / "tests/fixtures/torch-2.8.pt2")
    archive.members["data/weights/model.pt"] = zipped({"model/data.pkl": bytes(64 << 20)})
    path = archive.save(tmp_path / "nested.pt2", zipfile.ZIP_DEFLATED)
    assert "claims more bytes than the file can hold" in refusal("inspect", path)


def test_names(linear, tmp_path):
    archive = Archive(linear)
    archive.weights["w" * 5000] = archive.weights["weight"]
    assert "longer than 4096 bytes" in refusal("inspect", archive.save(tmp_path / "long.pt2"))


def test_an_extra_file_cannot_name_a_place_outside(linear, tmp_path):
    archive, out = Archive(linear), tmp_path / "out.pt2"
    archive.members |= {"extra/../../outside": b"", "extra/kept..txt": b""}
    result = taper("quantize", archive.save(tmp_path / "a.pt2"), "--weights-only", "-o", out)
    assert "outside its folder" in result.stderr
    assert [name for name in Archive(out).members if ".." in name] == ["extra/kept..txt"]


def test_a_stored_std_of_zero(tmp_path):
    demo = ROOT / "examples/fashion"
    archive = Archive(demo / "model.pt2")
    pictures = {"width": 28, "height": 28, "mean": [0], "std": [0]}
    archive.members["extra/taper.json"] = {"version": 1, "pictures": pictures}
    path = archive.save(tmp_path / "model.pt2")
    assert "not above zero" in refusal("run", path, next(demo.glob("*.png")))


def test_rank(tmp_path):
    path = export(lambda x: x.view([1] * 13), torch.ones(1), tmp_path / "model.pt2")
    assert "more than 12 dimensions" in refusal("run", path, *save_inputs(torch.ones(1), tmp_path))


def test_nodes(tmp_path):
    archive = Archive(export(lambda x: x.diff(2).diff(2), torch.ones(9), tmp_path / "model.pt2"))
    archive.graph["tensor_values"]["inputs_0"]["sizes"] = [{"as_int": 2**21}]
    argument(archive, "diff", "n")["as_int"] = 1000  # of three nodes each
    first = archive.graph["nodes"][0]
    again = first | {"inputs": [{"name": "self", "arg": first["outputs"][0]}, first["inputs"][1]]}
    archive.graph["nodes"][1:1] = [again] * 800
    forget_sizes(archive)
    message = refusal("inspect", archive.save(tmp_path / "many.pt2"), megabytes=3072)
    assert "more than 2097152 nodes" in message


def test_elements(tmp_path):
    x = torch.ones(1, 1)
    archive = Archive(export(lambda x: x.expand(5, 5)[3, 3].exp(), x, tmp_path / "model.pt2"))
    argument(archive, "expand", "size")["as_ints"] = [2**25, 2**25]
    assert "2^48 elements" in refusal("inspect", archive.save(tmp_path / "huge.pt2"))


def test_elements_of_a_tensor_that_is_never_stored(tmp_path):
    """Its size depends on the input's, and an index into it would overflow."""

    def corner(x):
        return x.expand([x.shape[0]] * 4)[-1, -1, -1] + 1

    sizes = [{0: torch.export.Dim.DYNAMIC}]
    path = export(corner, torch.ones(3), tmp_path / "model.pt2", dynamic_shapes=sizes)
    taper("run", path, *save_inputs(torch.ones(4000), tmp_path))
    for size, words in [(5000, "2^48 elements in a tensor, but s0 = 5000"), (70_000, "64 bits")]:
        assert words in refusal(
            "run", path, *save_inputs(torch.ones(size), tmp_path), "--threads", 1
        )


def test_a_model_that_needs_more_memory_than_there_is(tmp_path):
    x = torch.ones(2)
    archive = Archive(export(lambda x: x.repeat(5).cumsum(0).sum(), x, tmp_path / "model.pt2"))
    argument(archive, "repeat", "repeats")["as_ints"] = [2**40]
    forget_sizes(archive)
    command = "run", archive.save(tmp_path / "huge.pt2"), *save_inputs(x, tmp_path), "--threads", 1
    assert "out of memory" in refusal(*command, megabytes=1024)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stride", {"as_ints": [2**62, 2**62]}),
        ("stride", {"as_ints": [7, 1]}),
        ("stride", {"as_ints": [-2, 1]}),
        ("storage_offset", {"as_int": 2**63 - 1}),
        ("storage_offset", {"as_int": -1}),
        ("size", {"as_ints": [2**32, 2**32]}),
        ("size", {"as_ints": [-2, 2]}),
    ],
)
def test_a_view_cannot_reach_outside_its_memory(tmp_path, name, value):
    x = torch.ones(8)
    path = export(lambda x: x.as_strided((2, 2), (2, 1), 1).exp(), x, tmp_path / "model.pt2")
    archive = Archive(path)
    argument(archive, "as_strided", name).update(value)
    forget_sizes(archive)
    result = taper("run", archive.save(path), *save_inputs(x, tmp_path), status=1)
    assert "internal error" not in result.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("strides", [{"as_int": 2**63 - 1}, {"as_int": 1}]),
        ("strides", [{"as_int": 4}, {"as_int": 1}]),
        ("strides", [{"as_int": -3}, {"as_int": 1}]),
        ("storage_offset", {"as_int": 1}),
        ("storage_offset", {"as_int": 2**62}),
    ],
)
def test_nor_can_a_weight(linear, tmp_path, key, value):
    archive = Archive(linear)
    archive.weights["weight"]["tensor_meta"][key] = value
    assert "weight 'weight'" in refusal("inspect", archive.save(tmp_path / "model.pt2"))


@pytest.mark.parametrize("index", [5, -6, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)])
def test_nor_can_an_index(indexers, tmp_path, index):
    files = save_inputs((torch.ones(5, 40), torch.tensor([0] * 20 + [index])), tmp_path)
    for path in indexers:
        assert f"index {index} is out of range" in taper("run", path, *files, status=1).stderr


@pytest.fixture(scope="module")
def indexers(tmp_path_factory):
    functions = [lambda x, i: x[i], lambda x, i: x[i, 0], lambda x, i: x.index_put((i,), x[0] + 1)]
    inputs = torch.ones(5, 40), torch.zeros(21, dtype=torch.int64)
    folder = tmp_path_factory.mktemp("indexers")
    return [export(each, inputs, folder / f"{n}.pt2") for n, each in enumerate(functions)]
