"""A seeded slice of the conformance run; `make conformance` is the whole."""

import random

import numpy as np
import pytest

from conformance.backward import BackwardSuite
from conformance.judge import FAULTS, difference, is_ordinary, judge
from conformance.samples import Suite, operators

OPERATORS_PER_CASE = 12
SAMPLES_PER_OPERATOR = 4
# A seed, a dtype, a form, and how many of those samples taper accepts. It refuses the rest.
CASES = [
    (0, "float32", "plain", 36),
    (1, "float32", "plain", 36),
    (2, "float32", "plain", 42),
    (3, "float32", "plain", 39),
    (4, "float32", "decomposed", 35),
    (5, "float32", "dynamic", 28),
    (6, "float64", "plain", 32),
    (7, "float16", "plain", 37),
    (8, "bfloat16", "plain", 38),
    (9, "int64", "plain", 45),
    (10, "uint8", "plain", 34),
    (11, "bool", "plain", 40),
]


def assert_right(verdicts, accepted):
    assert not [verdict for verdict in verdicts if verdict.outcome in FAULTS]
    refusals = {
        verdict.operator: verdict.detail for verdict in verdicts if verdict.outcome == "refused"
    }
    right = sum(verdict.outcome == "right" for verdict in verdicts)
    print(f"{right} accepted, and {accepted} recorded")  # pytest -rP shows it
    assert right >= accepted, refusals


def is_drawn_from(name):
    """The transforms have a case of their own."""
    return is_ordinary(name) and not name.startswith("fft.")


@pytest.mark.parametrize(("seed", "dtype", "form", "accepted"), CASES)
def test_slice(seed, dtype, form, accepted):
    names = [name for name in operators() if is_drawn_from(name) and Suite(name, dtype).takes_dtype]
    verdicts = [
        verdict
        for name in random.Random(seed).sample(names, OPERATORS_PER_CASE)
        for verdict in judge(Suite(name, dtype, form), SAMPLES_PER_OPERATOR, seed)
        if verdict.outcome != "unexportable" and not verdict.random
    ]
    assert_right(verdicts, accepted)


@pytest.mark.full(seconds=20)
def test_transforms():
    names = [name for name in operators() if name.startswith("fft.")]
    assert_right([verdict for name in names for verdict in judge(Suite(name), 1)], len(names))


@pytest.mark.parametrize(("ties", "accepted"), [(False, 34), (True, 39)])
def test_backward_slice(ties, accepted):
    names = [
        name for name, op in operators().items() if is_drawn_from(name) and op.supports_autograd
    ]
    names.remove("grid_sampler_3d")  # its samples have millions of elements
    verdicts = [
        verdict
        for name in random.Random(ties).sample(names, OPERATORS_PER_CASE)
        for verdict in judge(BackwardSuite(name, ties=ties), SAMPLES_PER_OPERATOR)
    ]
    assert_right(verdicts, accepted)


@pytest.mark.parametrize(
    "actual",
    [
        np.float32([1, np.nan, np.inf, 1.001]),
        np.float32([1, 0, np.inf, 1]),
        np.float32([1, np.nan, -np.inf, 1]),
        np.float32([np.nan, np.nan, np.inf, 1]),
        np.float32([[1, np.nan, np.inf, 1]]),
        np.float64([1, np.nan, np.inf, 1]),
    ],
)
def test_the_judge_sees_a_difference(actual):
    expected = np.float32([1, np.nan, np.inf, 1])
    assert difference(expected, expected, "float32", "float32") is None
    assert difference(actual, expected, "float32", "float32")
