"""Fits the polynomials of src/codegen/prelude/functions.h, and prints them highest power first."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Function = Callable[[Array], Array]

erf: Function = np.vectorize(math.erf)
erfc: Function = np.vectorize(math.erfc)


def fit(name: str, target: Function, weight: Function, span: tuple[float, float], n: int) -> None:
    """Lawson's iteration: least squares, reweighted until the weighted error is level."""
    low, high = span
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)
    powers, wanted = np.vander(x, n) * weight(x)[:, None], target(x) * weight(x)
    emphasis = np.ones_like(x)
    for _ in range(300):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(powers * root[:, None], wanted * root, rcond=None)[0]
        error = np.abs(powers @ coefficients - wanted)
        emphasis *= error / np.mean(emphasis * error)
    print(f"{name}: error {error.max():.1e}:", ", ".join(f"{c:.9g}f" for c in coefficients))


def tail(x: Array) -> Array:
    """Of the normal distribution."""
    return erfc(x / math.sqrt(2)) / 2


def tail_weight(x: Array) -> Array:
    return x * tail(x) * math.log(2) * np.maximum(x, 1)


def main() -> None:
    root = np.sqrt
    fit("exp", lambda r: (np.expm1(r) - r) / r**2, lambda r: r**2 / np.exp(r), (-0.35, 0.35), 5)
    fit("log", lambda z: (2 * np.arctanh(root(z)) / root(z) - 2) / z, lambda z: z, (0, 0.0295), 3)
    fit("tanh", lambda z: (np.tanh(root(z)) / root(z) - 1) / z, lambda z: z, (0, 0.3907), 5)
    fit("erf near 0", lambda z: erf(root(z)) / root(z) - 1, np.ones_like, (0, 1), 7)
    fit("erf beyond 1", lambda x: np.log(erfc(x)), erfc, (1, 4), 7)
    fit("gelu's tail", lambda x: (np.log2(tail(x)) + 1) / x, tail_weight, (0, 6), 8)
    fit("gelu's 2^r", lambda r: (2**r - 1) / r, lambda r: np.abs(r) / 2**r, (-0.5, 0.5), 5)


if __name__ == "__main__":
    main()
