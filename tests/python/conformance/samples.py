"""Exports the samples of PyTorch's op_db, many to a file, and caches them with eager's results."""

import contextlib
import copy
import functools
import hashlib
import json
import logging
import os
import pickle
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch.utils import _pytree as pytree

from helpers import taper

SAMPLES_PER_FILE = 32
# A sample that draws random numbers is fixed only if this many seeds all give one result.
SEEDS_TRIED = 64
# Raise it when a change here makes what is cached stale.
CACHE_VERSION = 2
CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    / "taper-conformance"
    / f"{torch.__version__}-{CACHE_VERSION}"
)


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


@contextlib.contextmanager
def silence():
    """Export is loud about each sample that it cannot take."""
    logging.disable(logging.CRITICAL)
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


class Sample:
    """One call of an operator, as a function of the tensors among its arguments."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, tuple(sample.args), dict(sample.kwargs))
        )
        self.tensors = [leaf.detach() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def arguments(self, tensors=None):
        tensors = iter(self.tensors if tensors is None else tensors)
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def __call__(self, tensors):
        first, args, kwargs = self.arguments(tensors)
        results = pytree.tree_leaves(self.op.op(first, *args, **kwargs))
        return [result for result in results if isinstance(result, torch.Tensor)]

    def run_eager(self, seed):
        torch.manual_seed(seed)
        # op_db wraps random operators so that they seed themselves, which would hide their draws.
        with torch.no_grad(), mock.patch("torch.manual_seed"), mock.patch("torch.set_rng_state"):
            return self(copy.deepcopy(self.tensors))

    def run_in_float64(self):
        with torch.no_grad(), silence():
            return self([x.double() if x.is_floating_point() else x.clone() for x in self.tensors])

    def describe(self):
        def brief(leaf):
            if isinstance(leaf, torch.Tensor):
                return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
            return leaf

        call = pytree.tree_unflatten([brief(leaf) for leaf in self.leaves], self.structure)
        return str(call).replace("'", "")


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, x):
        tensors = iter(x)
        return [
            y for sample in self.samples for y in sample([next(tensors) for _ in sample.tensors])
        ]


def is_plain(tensor):
    """Whether a file of inputs or outputs can hold it."""
    return tensor.layout == torch.strided and not tensor.is_meta


def as_real(tensor):
    """A complex tensor as pairs of its parts."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_pairs(array):
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array


@dataclass
class Expected:
    call: str
    results: list | None  # arrays, each with its dtype's name; None if they cannot be written


def expected_of(sample):
    results = sample.run_eager(seed=0)
    if not all(map(is_plain, results + sample.tensors)):
        return Expected(sample.describe(), None)
    results = list(map(as_real, results))
    arrays = [(y.float() if y.dtype == torch.bfloat16 else y).numpy().copy() for y in results]
    dtypes = [str(y.dtype).removeprefix("torch.") for y in results]
    return Expected(sample.describe(), list(zip(arrays, dtypes, strict=True)))


def is_uninitialized(name):
    return "empty" in name or name.startswith("resize_")


@dataclass
class Suite:
    """The samples of one entry of op_db in one dtype."""

    name: str
    dtype: str = "float32"
    form: str = "plain"  # or "decomposed", or "dynamic" for every size that export can leave open
    extreme: bool = False  # PyTorch's longer list, with NaNs, infinities and mixed dtypes

    @property
    def folder(self):
        # Most operators have no longer list.
        is_longer = self.extreme and operators()[self.name].reference_inputs_func is not None
        return CACHE / f"{self.dtype}-{self.form}{'-extreme' * is_longer}" / self.name

    @property
    def takes_dtype(self):
        return getattr(torch, self.dtype) in operators()[self.name].supported_dtypes("cpu")

    @functools.cached_property
    def samples(self):
        if not self.takes_dtype:
            return []
        op, dtype = operators()[self.name], getattr(torch, self.dtype)
        torch.manual_seed(0)
        with silence():
            inputs = op.reference_inputs if self.extreme else op.sample_inputs
            return [Sample(op, sample) for sample in inputs("cpu", dtype)]

    def kind_of(self, sample):
        """ "fixed" or "random"; None if eager fails on it or returns no tensor."""
        try:
            first = sample.run_eager(seed=0)
        except Exception:
            return None
        if not first:
            return None
        draws = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
        same = is_uninitialized(self.name) or all(
            not is_plain(a) or bool(((a == b) | (a != a)).all())
            for seed in range(1, SEEDS_TRIED if draws else 2)
            for a, b in zip(first, sample.run_eager(seed), strict=True)
        )
        return "fixed" if same else "random"

    def by_kind(self, numbers):
        with silence():
            kinds = {number: self.kind_of(self.samples[number]) for number in numbers}
        self.folder.mkdir(parents=True, exist_ok=True)
        return {kind: [n for n in numbers if kinds[n] == kind] for kind in ("fixed", "random")}

    def plan(self):
        """All the samples' numbers by kind."""
        path = self.folder / "plan.json"
        if not path.exists():
            plan = self.by_kind(range(len(self.samples)))
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(plan))
            partial.rename(path)
        return json.loads(path.read_text())

    def export(self, numbers):
        """A folder with model.pt2, its inputs and what is expected; None if export fails."""
        digest = hashlib.sha256(str(numbers).encode()).hexdigest()[:8]
        folder = self.folder / (f"{numbers[0]}" if len(numbers) == 1 else f"{numbers[0]}-{digest}")
        if not folder.exists():
            partial = Path(tempfile.mkdtemp(dir=self.folder))
            with silence():
                self.write([self.samples[number] for number in numbers], partial)
            try:
                partial.rename(folder)
            except OSError:  # another process was first
                shutil.rmtree(partial)
        return None if (folder / "failure.txt").exists() else folder

    def write(self, samples, folder):
        tensors = [tensor for sample in samples for tensor in sample.tensors]
        try:
            inputs = [copy.deepcopy(tensor) for tensor in tensors]
            sizes = [[torch.export.Dim.AUTO] * x.dim() for x in inputs]
            program = torch.export.export(
                Batch(samples),
                (inputs,),
                dynamic_shapes=[sizes] if self.form == "dynamic" and inputs else None,
            )
            if self.form == "decomposed":
                program = program.run_decompositions()
            program.example_inputs = None
            torch.export.save(program, folder / "model.pt2")
        except Exception as error:
            (folder / "failure.txt").write_text(f"{type(error).__name__}: {error}"[:2000])
            return
        if tensors and all(map(is_plain, tensors)):
            dense = [as_real(x).clone(memory_format=torch.contiguous_format) for x in tensors]
            named = {f"x.{index}": tensor for index, tensor in enumerate(dense)}
            safetensors.torch.save_file(named, folder / "inputs.safetensors")
        (folder / "expected.pickle").write_bytes(pickle.dumps(list(map(expected_of, samples))))

    def run(self, folder, scratch, flags):
        """The finished process, and its outputs if it succeeded."""
        path = scratch / "out.npz"
        inputs = folder.glob("inputs.safetensors")
        process = taper("run", folder / "model.pt2", *inputs, "-o", path, *flags, status=None)
        if process.returncode:
            return process, None
        with np.load(path) as arrays:
            return process, [as_pairs(arrays[f"out{index}"]) for index in range(len(arrays))]


def read_expected(folder):
    return pickle.loads((folder / "expected.pickle").read_bytes())


def in_batches(numbers):
    return [numbers[i : i + SAMPLES_PER_FILE] for i in range(0, len(numbers), SAMPLES_PER_FILE)]
