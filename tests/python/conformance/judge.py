"""Runs exported samples with `taper run`, and gives each sample a verdict."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import torch

from conformance.samples import in_batches, is_uninitialized, read_expected
from helpers import taper, to_numpy

# An element passes if its error is at most relative * |expected| + absolute * scale, where the
# scale is the median of the expected magnitudes, and at least 1.
TOLERANCES = {
    "float64": (1e-7, 1e-8),
    "float32": (1e-4, 1e-5),
    "float16": (4e-3, 4e-3),
    "bfloat16": (3e-2, 3e-2),
}

# Some of eager's kernels round each step to these, and stray further from the exact result.
HALVES = ("float16", "bfloat16")
# These do not define which of several equal elements they name: the place of their `dim`.
AXIS_ARGUMENT = {"topk": 1, "kthvalue": 1, "mode": 0}

# What the headline figure leaves out, along with every sample whose result depends on the seed.
OTHER_NAMESPACES = ("linalg.", "fft.", "special.", "signal.", "sparse.", "masked.")
DATA_DEPENDENT = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}

FAULTS = ("wrong", "failed")
REFUSAL = re.compile(r"unsupported operator|is not supported|are not supported")
EVAL_MODE = "runs in eval mode"


@dataclass
class Verdict:
    """`outcome` is right, wrong, failed (an error that is no refusal), refused or unexportable."""

    operator: str
    number: int
    outcome: str
    random: bool = False
    detail: str = ""


def is_ordinary(name):
    return name not in DATA_DEPENDENT and not name.startswith(OTHER_NAMESPACES)


def difference(actual, expected, dtype, sample_dtype, compare_values=True):
    """What is wrong with one result, or None."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not compare_values:
        return None
    good = actual == expected
    if dtype in TOLERANCES:
        relative, absolute = max(TOLERANCES[dtype], TOLERANCES.get(sample_dtype, (0, 0)))
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        scale = max(1.0, np.median(np.abs(expected[finite]))) if finite.any() else 1.0
        with np.errstate(invalid="ignore", over="ignore"):
            close = np.abs(actual - expected) <= relative * np.abs(expected) + absolute * scale
        good = good | (finite & close) | (np.isnan(actual) & np.isnan(expected))
    if np.all(good):
        return None
    first = np.unravel_index(np.argmin(good), np.shape(good))
    return (
        f"{np.size(good) - np.count_nonzero(good)} of {np.size(good)} elements differ; "
        f"{list(map(int, first))} is {actual[first]}, not {expected[first]}"
    )


def run_file(folder, flags):
    """The finished process, and its outputs if it succeeded."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "out.npz"
        inputs = folder.glob("inputs.safetensors")
        process = taper("run", folder / "model.pt2", *inputs, "-o", path, *flags, status=None)
        if process.returncode:
            return process, None
        with np.load(path) as arrays:
            return process, [arrays[f"out{index}"] for index in range(len(arrays))]


def differences(suite, results, outputs):
    faults = [
        difference(output, array, dtype, suite.dtype, not is_uninitialized(suite.name))
        for output, (array, dtype) in zip(outputs, results, strict=True)
    ]
    return "; ".join(f"result {index}: {fault}" for index, fault in enumerate(faults) if fault)


def picks_equal_values(suite, number, results, outputs):
    """Whether the values are right, and the indices name distinct elements that hold them."""
    if differences(suite, results[:1], outputs[:1]) or outputs[1].shape != results[1][0].shape:
        return False
    x, args, kwargs = suite.samples[number].arguments()
    place = AXIS_ARGUMENT[suite.name]
    axis = args[place] if len(args) > place else kwargs.get("dim", -1)
    values, index = (y if y.ndim == x.dim() else np.expand_dims(y, axis) for y in outputs)
    picked = np.take_along_axis(to_numpy(x), index, axis)
    distinct = np.diff(np.sort(index, axis), axis=axis).all()
    return distinct and np.array_equal(picked, values, equal_nan=True)


def matches_float64(suite, number, results, outputs):
    """Whether the outputs pass against eager's for the same inputs in float64."""
    exact = suite.samples[number].run_in_float64()
    rounded = [
        (to_numpy(y.to(getattr(torch, dtype))), dtype)
        for y, (_, dtype) in zip(exact, results, strict=True)
    ]
    return not differences(suite, rounded, outputs)


def compare(suite, number, expected, outputs):
    """Takes one sample's outputs from the iterator, and gives its outcome and a detail."""
    if expected.results is None:
        return "wrong", "a complex or sparse result was not refused"
    own = [next(outputs) for _ in expected.results]
    fault = differences(suite, expected.results, own)
    if not fault:
        return "right", ""
    if suite.name in AXIS_ARGUMENT and picks_equal_values(suite, number, expected.results, own):
        return "right", "by naming another of several equal elements"
    if suite.dtype in HALVES and matches_float64(suite, number, expected.results, own):
        return "right", "against eager in float64"
    return "wrong", f"{expected.call}: {fault}"


def refuses_all(message, count):
    """Whether one operator is refused as often as there are samples. Taking each sample for refused
    then saves an export apiece, and can only understate what taper accepts."""
    return any(int(uses) >= count for uses in re.findall(r"\((\d+) uses", message))


def judge_file(suite, numbers, random, flags):
    """One sample that cannot be exported or run stops its whole file, so then each goes alone."""
    folder = suite.export(numbers)
    process, outputs = run_file(folder, flags) if folder else (None, None)
    message = process.stderr.strip().replace(f"{folder / 'model.pt2'}: ", "") if folder else ""
    refused = folder and process.returncode == 1 and REFUSAL.search(message)
    if refused and (len(numbers) == 1 or refuses_all(message, len(numbers))):
        return [Verdict(suite.name, number, "refused", random, message) for number in numbers]
    if len(numbers) > 1 and (outputs is None or EVAL_MODE in message):
        return [verdict for n in numbers for verdict in judge_file(suite, [n], random, flags)]
    if not folder:
        return [Verdict(suite.name, numbers[0], "unexportable", random)]
    if outputs is None:
        detail = f"exit status {process.returncode}: {message}\n    {folder}"
        return [Verdict(suite.name, numbers[0], "failed", random, detail)]
    if EVAL_MODE in message:  # it computes something else than eager does, and says so
        return [Verdict(suite.name, numbers[0], "refused", random, "exported for training")]
    verdicts, outputs = [], iter(outputs)
    for number, expected in zip(numbers, read_expected(folder), strict=True):
        outcome, detail = compare(suite, number, expected, outputs)
        detail += f"\n    {folder}" if outcome == "wrong" else ""
        verdicts.append(Verdict(suite.name, number, outcome, random, detail))
    return verdicts


def judge(suite, limit=None, seed=0, flags=()):
    """A verdict for each sample, or for a seeded choice of at most `limit` of each kind."""

    def choose(numbers):
        count = min(len(numbers), limit or len(numbers))
        return sorted(Random(f"{seed} {suite.name}").sample(numbers, count))

    return [
        verdict
        for kind, numbers in suite.plan().items()
        for batch in in_batches(choose(numbers))
        for verdict in judge_file(suite, batch, kind == "random", flags)
    ]
