"""Export a module, run the file with the built command, and compare with eager PyTorch."""

import copy
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

ROOT = Path(__file__).resolve().parents[2]
TAPER = Path(os.environ.get("TAPER", ROOT / "build" / "taper")).resolve()
TOLERANCE = 1e-4

both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["plain", "decomposed"])


def in_both_forms(names, quick, seconds=lambda name: None):
    """Parametrizes `name` and `decomposed`. Only the pairs in `quick` run without --full."""
    cases = [
        pytest.param(
            name,
            form == "decomposed",
            id=f"{name}-{form}",
            marks=() if (name, form) in quick else pytest.mark.full(seconds=seconds(name)),
        )
        for name in names
        for form in ("plain", "decomposed")
    ]
    assert all(name in names for name, _ in quick)
    return pytest.mark.parametrize(("name", "decomposed"), cases)


def taper(*args, status=0, env=None, timeout=1200):
    """Runs the command and checks its exit status (None takes any). `env` adds variables."""
    command = [str(TAPER), *map(str, args)]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        timeout=timeout,
    )
    assert status is None or result.returncode == status, (
        f"{' '.join(command)} exited with {result.returncode}\n{result.stderr}"
    )
    return result


def taper_json(*args, **options):
    return json.loads(taper(*args, "--json", **options).stdout)


@functools.cache
def runnable_targets():
    """The CPU targets whose code this machine runs."""
    devices = taper_json("devices")["devices"]
    targets = [d["target"] for d in devices if d["device"] == "cpu" and d["available"]]
    assert targets
    return targets


def as_tuple(inputs):
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Function(torch.nn.Module):
    """A plain function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_module(module):
    return module if isinstance(module, torch.nn.Module) else Function(module)


def export(module, inputs, path, decomposed=False, dynamic_shapes=None):
    """Saves a module (or a function), in the mode that it is in, and returns the path."""
    if dynamic_shapes is not None and not isinstance(module, torch.nn.Module):
        dynamic_shapes = (tuple(dynamic_shapes),)
    program = torch.export.export(
        as_module(module), copy.deepcopy(as_tuple(inputs)), dynamic_shapes=dynamic_shapes
    )
    if decomposed:
        program = program.run_decompositions()
    torch.export.save(program, path)
    return Path(path)


def rewritten(path):
    """Has taper write the model operator by operator, as it writes a quantized one."""
    target = Path(path).with_suffix(".rewritten.pt2")
    result = subprocess.run([TAPER.with_name("rewrite"), path, target], capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return target


def to_numpy(tensor):
    """NumPy has no bfloat16, so that comes out as float32."""
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def save_inputs(inputs, folder):
    """Writes a .npy file for each tensor or array, and returns their paths."""
    leaves = pytree.tree_leaves(as_tuple(inputs))
    arrays = [to_numpy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | np.ndarray)]
    paths = [Path(folder) / f"in{index}.npy" for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return paths


def run_model(path, inputs, *flags):
    """The outputs of `taper run`, as a list of arrays."""
    if "TAPER_TEST_TARGET" in os.environ and not {"--device", "--target"} & set(flags):
        flags = (*flags, "--target", os.environ["TAPER_TEST_TARGET"])
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.npz"
        taper("run", path, *save_inputs(inputs, folder), "-o", output, *flags)
        with np.load(output) as arrays:
            return [arrays[f"out{index}"] for index in range(len(arrays))]


def run_eager(module, inputs):
    """Eager's outputs, as a list of arrays. The inputs are not written to."""
    with torch.no_grad():
        outputs = module(*copy.deepcopy(as_tuple(inputs)))
    return [to_numpy(tensor) for tensor in tensors_in(outputs)]


def relative_error(actual, expected):
    """The L2 norm of the difference over that of `expected`; absolute where that is zero."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm((actual - expected).ravel()) / (np.linalg.norm(expected.ravel()) or 1.0)


def assert_close(actual, expected, tolerance=TOLERANCE, what="output"):
    """Equal dtype, shape, integers, NaNs and infinities; other values within relative L2."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite, err_msg=f"{what}: what is finite")
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=what)
    error = relative_error(actual[finite], expected[finite])
    assert error <= tolerance, f"{what}: relative L2 error {error:.3g}"


def assert_all_close(actual, expected, tolerance=TOLERANCE, what="output"):
    assert len(actual) == len(expected) > 0, what
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"{what} {index}")


def assert_same_in_pytorch(path, source, cases, tolerance):
    """For each case that the source file takes, the first being its example."""
    for case in cases:
        try:
            expected = run_eager(torch.export.load(source).module(), case)
        except AssertionError:  # PyTorch keeps to the example's sizes where taper need not
            assert case is not cases[0]
            continue
        actual = run_eager(torch.export.load(path).module(), case)
        assert_all_close(actual, expected, tolerance, "PyTorch's output")


def assert_matches_eager(
    module,
    inputs,
    *flags,
    decomposed=False,
    dynamic_shapes=None,
    other_inputs=(),
    targets=(None,),
    tolerance=TOLERANCE,
):
    """Exports a module (put in eval mode) or a function on `inputs`, then compares `taper run`
    with eager on those and on each of `other_inputs`, for each target. Failing keeps the files."""
    if isinstance(module, torch.nn.Module):
        module.eval()
    folder = Path(tempfile.mkdtemp(prefix="taper-test-"))
    path = export(module, inputs, folder / "model.pt2", decomposed, dynamic_shapes)
    if os.environ.get("TAPER_TEST_REWRITTEN"):
        source, path = path, rewritten(path)
        assert_same_in_pytorch(path, source, (inputs, *other_inputs), tolerance)
    for case in (inputs, *other_inputs):
        print("Comparing", path, *save_inputs(case, folder))
        expected = run_eager(module, case)
        for target in targets:
            actual = run_model(path, case, *flags, *(("--target", target) if target else ()))
            assert_all_close(actual, expected, tolerance, f"{target or 'default'} output")
    shutil.rmtree(folder)


def randomize_norms(module):
    """Gives each norm random statistics, gamma and beta: the defaults hide folding faults."""
    with torch.no_grad():
        for layer in module.modules():
            if "Norm" not in type(layer).__name__:
                continue
            for name, low, high in (
                ("weight", 0.5, 1.5),
                ("bias", -0.5, 0.5),
                ("running_mean", -0.5, 0.5),
                ("running_var", 0.5, 1.5),
            ):
                tensor = getattr(layer, name, None)
                if isinstance(tensor, torch.Tensor):
                    tensor.uniform_(low, high)
    return module
