"""The elementary functions on wide floats, to within a few units of their last place.

Operands in f64 must be values of f32. Special values are exact, and a finite, nonzero result
stays finite and nonzero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import mpmath
import numpy as np

from accy.ir import Array
from oracle.truth.exact.elementary import as_fraction

_ERF_NODES_PER_UNIT = 256
_ERF_LIMIT = 6.5


def _far(x: Array) -> int:
    """Two to this power is past the range of the operand's format, and inside that of its type."""
    return 300 if x.dtype == np.float64 else 1500


def _exponential(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(np.where(np.isinf(x), x, np.clip(x, -_far(x), _far(x))))


def _lookup(table: Array, index: Array) -> Array:
    """The columns at `index`. A sweep's block mostly needs just one."""
    return table[:, index[:1] if index.size and index.min() == index.max() else index]


@cache
def _half_turns() -> Array:
    """For each f32 exponent, three parts of 1/π, less what could only add whole turns.

    A product with either of the first two is exact.
    """
    with mpmath.workprec(400):
        inverse = as_fraction(1 / mpmath.pi)
    columns = []
    for field in range(256):
        unit = Fraction(2) ** (max(field, 1) - 150)
        rest = unit * inverse % 2
        low, lowest = rest % Fraction(1, 2**27), rest % Fraction(1, 2**55)
        columns.append([float(part / unit) for part in (rest - low, low - lowest, lowest)])
    return np.array(columns).T.copy()


def _sine(x: Array, half_turns: float) -> Array:
    """sin(|x| + π·half_turns). The C library takes ten times as long over a large argument."""
    x = np.abs(x)
    exponent_field = (x.astype(np.float32).view(np.int32) >> 23) & 255
    first, second, third = _lookup(_half_turns(), exponent_field)
    turns = x * first + half_turns
    whole = np.rint(turns)
    sine = np.sin(np.pi * ((turns - whole) + x * second + x * third))
    return np.asarray(sine * (1 - 2 * (whole.astype(np.int32) & 1)))


def _sin(x: Array) -> Array:
    return np.asarray(_sine(x, 0) * np.copysign(1, x) if x.dtype == np.float64 else np.sin(x))


def _cos(x: Array) -> Array:
    return _sine(x, 0.5) if x.dtype == np.float64 else np.asarray(np.cos(x))


@cache
def _erf_series(dtype: np.dtype[Any]) -> Array:
    """Taylor coefficients at evenly spaced nodes. The derivatives are Hermite functions."""
    nodes = np.arange(_ERF_LIMIT * _ERF_NODES_PER_UNIT + 1, dtype=dtype) / _ERF_NODES_PER_UNIT
    with mpmath.workprec(128):
        values = [*map(mpmath.erf, nodes.astype(float).tolist()), 2 / mpmath.sqrt(mpmath.pi)]
        parts = np.array([(float(value), float(value - float(value))) for value in values], dtype)
    *heights, slope = parts.sum(axis=1)
    rows, before, derivative = [np.array(heights)], 0 * nodes, slope * np.exp(-nodes * nodes)
    for order in range(1, 7 if dtype == np.float64 else 10):
        rows.append(derivative / math.factorial(order))
        before, derivative = derivative, -2 * (nodes * derivative + (order - 1) * before)
    return np.array(rows)


def _erf(x: Array) -> Array:
    scaled = np.minimum(np.abs(x), _ERF_LIMIT) * _ERF_NODES_PER_UNIT
    node = np.rint(scaled)
    offset = (scaled - node) / _ERF_NODES_PER_UNIT
    *rest, total = _lookup(_erf_series(x.dtype), np.fmax(node, 0).astype(np.intp))
    for coefficient in reversed(rest):
        total = total * offset + coefficient
    return np.asarray(np.copysign(total, x))


def is_ordinary(x: Array) -> Array:
    return np.asarray(np.isfinite(x) & (x != 0))


def _pow(x: Array, y: Array) -> Array:
    limit = np.ldexp(x.dtype.type(1), _far(x))
    magnitude = np.power(np.abs(x), y)
    ordinary = is_ordinary(x) & np.isfinite(y)
    magnitude = np.where(ordinary, np.clip(magnitude, 1 / limit, limit), magnitude)
    # Some libraries give NaN for these when the other operand is a signalling NaN.
    magnitude = np.where((x == 1) | (y == 0), 1, magnitude)
    odd = (np.floor(y) == y) & (np.floor(y / 2) != y / 2)
    signed = np.where(odd, np.copysign(magnitude, x), magnitude)
    return np.where(np.isfinite(x) & (x < 0) & (np.floor(y) != y), np.nan, signed)


ESTIMATES: dict[str, Callable[..., Array]] = {
    "exp": _exponential(np.exp),
    "exp2": _exponential(np.exp2),
    "expm1": _exponential(np.expm1),
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": _erf,
    "sin": _sin,
    "cos": _cos,
    "tan": np.tan,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": _pow,
    "atan2": np.arctan2,
}
