"""Each way of installing taper gives one that works with the checkout gone. `make test-packages`
runs this; it builds the library three times, and pip downloads NumPy and the build backend."""

import json
import re
import shutil
import site
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import ROOT, assert_close, relative_error
from installing import DEMO, Installation, run
from ranks import finish, start

QUANTIZE_AND_RUN = """
import importlib.metadata, importlib.util, sys, numpy, taper
assert taper.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
assert taper.__version__ == importlib.metadata.version("taper-ml")
x = numpy.load("x.npy")
taper.quantize("model.pt2", x, "package.pt2")
numpy.save("package.npy", taper.load("package.pt2")(x))
"""

COMPILE_BY_NAME = """
import site, sys, warnings
for folder in sys.argv[1:]:
    site.addsitedir(folder)
import torch
warnings.filterwarnings("error", "a graph runs in eager")
model, x = torch.nn.Linear(6, 3), torch.randn(4, 6)
assert "taper" not in sys.modules
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="taper")(x), model(x))
assert sys.modules["taper"].__file__.startswith(sys.prefix)
"""


@pytest.fixture
def checkout(tmp_path):
    """A repository of the working tree's files, for the test to delete."""
    target = tmp_path / "checkout"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Test")):
        run("git", *words, cwd=target)
    return target


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The working folder, with a model and its data, and an empty cache."""
    folder = tmp_path / "job"
    folder.mkdir()
    shutil.copy(DEMO, folder)
    pictures = [np.array(Image.open(path)) for path in sorted(DEMO.parent.glob("*.png"))]
    x = np.stack(pictures)[:, None].astype(np.float32) / 255
    np.save(folder / "x.npy", x)
    np.savez(folder / "data.npz", x=x)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TAPER_CACHE", str(folder / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return folder


@pytest.fixture
def environment(tmp_path):
    """The bin folder of a new virtual environment."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv" / "bin"


def float_scores(x):
    return torch.export.load("model.pt2").module()(torch.as_tensor(x)).detach().numpy()


def assert_quantized(scores):
    expected = float_scores(np.load("x.npy"))
    np.testing.assert_array_equal(scores.argmax(1), expected.argmax(1))
    assert 1e-4 < relative_error(scores, expected) < 0.05


def check_command(command):
    assert json.loads(run(command, "devices", "--json"))["devices"]
    run(command, "quantize", "model.pt2", "--data", "data.npz", "-o", "command.pt2")
    run(command, "run", "command.pt2", "x.npy", "-o", "command.npz")
    assert_quantized(np.load("command.npz")["out0"])


def check_package(environment):
    check_command(environment / "taper")
    if shutil.which("mpicc"):
        assert list(environment.parent.glob("lib/*/site-packages/taper/taper-mpi.so"))
        ranks = start([[environment / "taper", "train", "--help"]] * 2)
        assert finish(ranks).stdout.count("Usage:") == 1
    run(environment / "python", "-c", QUANTIZE_AND_RUN)
    assert_quantized(np.load("package.npy"))


def check_programs(prefix, folder):
    folder.mkdir()
    installed, source = Installation(prefix), ROOT / "examples" / "run.c"
    expected = float_scores(torch.zeros(2, 1, 28, 28))[0, :4]
    for program in (
        installed.link(source, folder / "run"),
        *installed.build_with_cmake(source, folder),
    ):
        values = run(program, "model.pt2").partition("]")[2].split()
        assert_close(np.array(values, np.float32), expected)


def test_a_wheel(checkout, job, environment, tmp_path):
    run(environment / "pip", "wheel", "--no-deps", "-w", tmp_path, checkout)
    shutil.rmtree(checkout)
    (wheel,) = tmp_path.glob("taper_ml-*-cp311-abi3-*.whl")
    assert {"taper/py.typed", "taper/_native.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    run(environment / "pip", "install", wheel)
    check_package(environment)
    run(environment / "python", "-c", COMPILE_BY_NAME, *site.getsitepackages())


def test_pip_installs_from_git(checkout, job, environment):
    run(environment / "pip", "install", "--no-cache-dir", f"git+file://{checkout}")
    shutil.rmtree(checkout)
    check_package(environment)


def test_make_install_and_the_deb(checkout, job, tmp_path):
    run("make", "install", "deb", f"PREFIX={tmp_path / 'prefix'}", cwd=checkout)
    (deb,) = (shutil.copy(path, tmp_path) for path in checkout.glob("build/taper_*.deb"))
    shutil.rmtree(checkout)
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert "c-compiler" in depends and re.search(r"libzip\d", depends)
    run("apt-get", "install", "--simulate", deb)
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    for name, prefix in (("made", tmp_path / "prefix"), ("unpacked", tmp_path / "deb" / "usr")):
        assert (prefix / "share/man/man1/taper.1").exists()
        check_command(prefix / "bin" / "taper")
        check_programs(prefix, tmp_path / name)
