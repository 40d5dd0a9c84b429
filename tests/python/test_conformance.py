"""A seeded slice of the conformance run; `make conformance` is the whole."""

import random

import numpy as np
import pytest

from conformance.backward import BackwardSuite
from conformance.judge import FAULTS, difference, is_ordinary, judge
from conformance.samples import Suite, operators

OPERATORS_PER_CASE = 12
SAMPLES_PER_OPERATOR = 4
CASES = [
    *[("float32", "plain")] * 4,
    ("float32", "decomposed"),
    ("float32", "dynamic"),
    *[(dtype, "plain") for dtype in ("float64", "float16", "bfloat16", "int64", "uint8", "bool")],
]


@pytest.mark.parametrize(("seed", "dtype", "form"), [(i, *case) for i, case in enumerate(CASES)])
def test_slice(seed, dtype, form):
    names = [name for name in operators() if is_ordinary(name) and Suite(name, dtype).takes_dtype]
    verdicts = [
        verdict
        for name in random.Random(seed).sample(names, OPERATORS_PER_CASE)
        for verdict in judge(Suite(name, dtype, form), SAMPLES_PER_OPERATOR, seed)
        if verdict.outcome != "unexportable" and not verdict.random
    ]
    assert not [verdict for verdict in verdicts if verdict.outcome in FAULTS]
    right = sum(verdict.outcome == "right" for verdict in verdicts)
    assert right > max(0.6 * len(verdicts), OPERATORS_PER_CASE)


@pytest.mark.parametrize("ties", [False, True])
def test_backward_slice(ties):
    names = [name for name, op in operators().items() if is_ordinary(name) and op.supports_autograd]
    names.remove("grid_sampler_3d")  # its samples have millions of elements
    verdicts = [
        verdict
        for name in random.Random(ties).sample(names, OPERATORS_PER_CASE)
        for verdict in judge(BackwardSuite(name, ties=ties), SAMPLES_PER_OPERATOR)
    ]
    assert not [verdict for verdict in verdicts if verdict.outcome in FAULTS]
    assert sum(verdict.outcome == "right" for verdict in verdicts) > OPERATORS_PER_CASE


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
