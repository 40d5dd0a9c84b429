"""Runs exported samples with `taper run`, and gives each sample a verdict."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import torch

from conformance.backward import BackwardSuite
from conformance.samples import in_batches, is_uninitialized, read_expected
from helpers import to_numpy

# An element passes if its error is at most relative * |expected| + absolute * scale, where the
# scale is the median of the expected magnitudes, and at least 1. Many of a gradient's elements are
# zeros that no sum went into, so its median leaves zeros out.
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
# Casts to integers, whose result for a NaN or a number out of range depends on the processor.
CASTS = {"byte", "char", "short", "int", "long"}

# What the headline figure leaves out, along with every sample whose result depends on the seed.
OTHER_NAMESPACES = ("linalg.", "special.", "signal.", "sparse.", "masked.")
DATA_DEPENDENT = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}

FAULTS = ("wrong", "failed")
REFUSAL = re.compile(r"unsupported operator|is not supported|are not supported|--mode")
# taper trains no model whose gradients are all zero, as those of floor are.
NO_SLOPE = "nothing to train"
PAST_BOUND = "and its bound is"
NOT_FINITE = "holds a NaN or an infinity"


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


def difference(actual, expected, dtype, sample_dtype, compare_values=True, is_gradient=False):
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
        sizes = np.abs(expected[finite & (expected != 0) if is_gradient else finite])
        scale = max(1.0, np.median(sizes)) if sizes.size else 1.0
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


def run_file(suite, folder, flags):
    with tempfile.TemporaryDirectory() as scratch:
        return suite.run(folder, Path(scratch), flags)


def differences(suite, results, outputs, random=False):
    options = not (random or is_uninitialized(suite.name)), isinstance(suite, BackwardSuite)
    faults = [
        difference(output, array, dtype, suite.dtype, *options)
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


def casts_what_fits(suite, number, results, outputs):
    """Whether the elements are right that the result's dtype can hold."""
    (expected, dtype), x = results[0], suite.samples[number].tensors[0].double().numpy()
    fits = (x > np.iinfo(dtype).min - 1) & (x < np.iinfo(dtype).max + 1)
    return not differences(suite, results, [np.where(fits, outputs[0], expected)])


def matches_float64(suite, number, results, outputs):
    """Whether the outputs pass against eager's for the same inputs in float64."""
    exact = suite.samples[number].run_in_float64()
    rounded = [
        (to_numpy(y.to(getattr(torch, dtype))), dtype)
        for y, (_, dtype) in zip(exact, results, strict=True)
    ]
    return not differences(suite, rounded, outputs)


def matches_where_defined(suite, results, gradients):
    """Whether the gradients are right wherever eager's are not NaN, as zero times infinity is."""
    pairs = zip(gradients, results, strict=True)
    return not differences(suite, results, [np.where(np.isnan(y), y, g) for g, (y, _) in pairs])


def excuse_gradients(suite, number, results, gradients):
    """How gradients that are not eager's are right all the same, or None."""
    if matches_where_defined(suite, results, gradients):
        return "where eager's gradient is not NaN"
    exact = [g.numpy() for g in suite.samples[number].differentiate_in_float64()]
    for gradient, (narrow, _), wide in zip(gradients, results, exact, strict=True):
        if differences(suite, [(narrow, suite.dtype)], [gradient]):
            with np.errstate(invalid="ignore"):
                error, eagers = (np.abs(g - wide).max() for g in (gradient, narrow))
            if not error <= 2 * eagers:
                return None
    return "within twice eager's own error against float64"


def excuse_results(suite, number, results, outputs):
    """The same for results."""
    if suite.name in AXIS_ARGUMENT and picks_equal_values(suite, number, results, outputs):
        return "by naming another of several equal elements"
    if suite.name in CASTS and casts_what_fits(suite, number, results, outputs):
        return "for the numbers that the integer can hold"
    if suite.dtype in HALVES and matches_float64(suite, number, results, outputs):
        return "against eager in float64"
    return None


def compare(suite, number, expected, outputs, random):
    """Takes one sample's outputs from the iterator, and gives its outcome and a detail."""
    if expected.results is None:
        return "wrong", "a sparse result was not refused"
    own = [next(outputs) for _ in expected.results]
    fault = differences(suite, expected.results, own, random)
    if not fault:
        return "right", "in dtype and shape, since the draws are not eager's" if random else ""
    excuse = excuse_gradients if isinstance(suite, BackwardSuite) else excuse_results
    how = excuse(suite, number, expected.results, own)
    return ("right", how) if how else ("wrong", f"{expected.call}: {fault}")


def is_flat(samples):
    return not any(array.any() for expected in samples for array, _ in expected.results)


def is_finite(expected):
    return all(np.isfinite(array).all() for array, _ in expected.results)


def refuses_all(message, count):
    """Whether one operator is refused as often as there are samples. Taking each sample for refused
    then saves an export apiece, and can only understate what taper accepts."""
    return any(int(uses) >= count for uses in re.findall(r"\((\d+) uses", message))


def denies_its_sample(suite, folder, number):
    """Whether the file asserts what is false, so that PyTorch cannot run it either. The tracer
    bounds masked_select's result by its input's size, though the mask may broadcast that."""
    try:
        torch.export.load(folder / "model.pt2").module()(suite.samples[number].tensors)
    except RuntimeError as error:
        return "Runtime assertion failed" in str(error)
    return False


def judge_file(suite, numbers, random, flags):
    """One sample that cannot be exported or run stops its whole file, so then each goes alone."""
    folder = suite.export(numbers)
    # Without a mode, taper refuses a dropout, whose draws would not be eager's.
    mode = [] if random or isinstance(suite, BackwardSuite) else ["--mode=exported"]
    process, outputs = run_file(suite, folder, [*flags, *mode]) if folder else (None, None)
    message = process.stderr.strip().replace(f"{folder / 'model.pt2'}: ", "") if folder else ""
    stops = folder and process.returncode == 1
    refused = REFUSAL.search(message) and (len(numbers) == 1 or refuses_all(message, len(numbers)))
    if stops and (refused or (NO_SLOPE in message and is_flat(read_expected(folder)))):
        return [Verdict(suite.name, number, "refused", random, message) for number in numbers]
    if len(numbers) > 1 and outputs is None:
        return [verdict for n in numbers for verdict in judge_file(suite, [n], random, flags)]
    if not folder or (
        stops and PAST_BOUND in message and denies_its_sample(suite, folder, numbers[0])
    ):
        return [Verdict(suite.name, numbers[0], "unexportable", random)]
    if stops and NOT_FINITE in message and not is_finite(read_expected(folder)[0]):
        return [Verdict(suite.name, numbers[0], "refused", random, "the gradient is not finite")]
    if outputs is None:
        detail = f"exit status {process.returncode}: {message}\n    {folder}"
        return [Verdict(suite.name, numbers[0], "failed", random, detail)]
    verdicts, outputs = [], iter(outputs)
    for number, expected in zip(numbers, read_expected(folder), strict=True):
        outcome, detail = compare(suite, number, expected, outputs, random)
        detail += f"\n    {folder}" if outcome == "wrong" else ""
        verdicts.append(Verdict(suite.name, number, outcome, random, detail))
    return verdicts


def judge(suite, limit=None, seed=0, flags=(), fraction=None):
    """A verdict for each sample, or for a seeded choice: at most `limit` of each kind, among
    samples that each take part with the probability `fraction`."""

    def choose(numbers):
        count = min(len(numbers), limit or len(numbers))
        return sorted(Random(f"{seed} {suite.name}").sample(numbers, count))

    if fraction is None:
        plan = suite.plan()
    else:
        lots = Random(f"{seed} {suite.name}")
        plan = suite.by_kind([n for n in range(len(suite.samples)) if lots.random() < fraction])
    return [
        verdict
        for kind, numbers in plan.items()
        for batch in in_batches(choose(numbers))
        for verdict in judge_file(suite, batch, kind == "random", flags)
    ]
