"""Values that are likely to expose faults, in every format. A recipe fills a flat array."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from accy.ir import FLOATS, INTEGERS, Array, Format, Shape, f32, i1
from properties.generation import generators

Recipe: TypeAlias = Callable[[Generator, Format, int], Array]

# Where elementary functions change branch, overflow or underflow, in one format or another.
_LANDMARKS = (
    *(math.pi / 4, math.pi / 2, math.pi, math.e, math.log(2), math.sqrt(0.5), 1 / 3, 0.1),
    *(4, 5, 9, 10, 19, 41, 87.5, 88.75, 104, 127, 128, 149, 150, 709.75, 745.25, 1024, 1075),
    *(4097, 2.0**27, 2.0**60),
)


def from_bits(format: Format, bits: Any) -> Array:
    """The values whose bit patterns are the low bits of these integers."""
    low = np.asarray(bits).astype(np.uint64) & np.uint64((1 << format.bits) - 1)
    return np.asarray(low).astype(format.unsigned.dtype).view(format.dtype)


def to_bits(array: Array) -> Array:
    return array.view(f"u{array.dtype.itemsize}").astype(np.uint64)


def cast(format: Format, numbers: Any) -> Array:
    """Numbers, near enough, in `format`. Floats stay finite, and integers wrap."""
    if format.is_float:
        return np.asarray(np.clip(np.asarray(numbers, float), format.min, format.max), format.dtype)
    return from_bits(format, np.asarray(numbers).astype(np.int64))


def nudged(format: Format, values: Array, steps: Any) -> Array:
    """The values that lie `steps` bit patterns further on."""
    return from_bits(format, to_bits(values) + np.asarray(steps).astype(np.uint64))


def negated(format: Format, values: Array) -> Array:
    bits = to_bits(values)
    return from_bits(format, bits ^ _sign_bit(format) if format.is_float else ~bits + np.uint64(1))


def every_value(format: Format) -> Array:
    """Every bit pattern of a format of at most 16 bits."""
    return from_bits(format, np.arange(1 << format.bits))


def cross(columns: Sequence[Array]) -> list[Array]:
    """Arrays that hold, position by position, every combination of the columns' values."""
    return [grid.ravel() for grid in np.meshgrid(*columns, indexing="ij")]


@functools.cache
def specials(format: Format) -> Array:
    """The few values that most faults need: zeros, ones, range ends, infinities and NaNs."""
    if not format.is_float:
        least, most = int(format.min), int(format.max)
        shifts = format.bits - 1, format.bits
        return _distinct(format, [0, 1, -1, 2, least, least + 1, most, *shifts])
    normal, sign = 1 << format.fraction_bits, 1 << (format.bits - 1)
    largest = format.encode(format.max)
    magnitudes = [0, 1, normal - 1, normal, format.encode(1), largest, largest + 1, sign - 1]
    return _distinct(format, [bits | each for bits in magnitudes for each in (0, sign)])


@functools.cache
def edges(format: Format) -> Array:
    """The specials, and the values around which some op or conversion changes its behaviour."""
    patterns = _float_edges(format) if format.is_float else _integer_edges(format)
    return _distinct(format, to_bits(specials(format)).tolist() + patterns)


def _integer_edges(format: Format) -> list[int]:
    # Past 2^(p+1), an integer is a tie or worse when it becomes a float of p fraction bits.
    powers = {each.fraction_bits + 1 for each in FLOATS} | {each.bits for each in INTEGERS}
    powers |= {each.bits - 1 for each in INTEGERS} | {5, 6}
    around = [(1 << power) + step for power in powers if power < format.bits for step in (-1, 0, 1)]
    numbers = [*sorted(around), 13, 464, 465, 65_519, 65_520, int(format.max) - 1, 2**64 // 3]
    return numbers + [-number for number in numbers if format.is_signed]


def _float_edges(format: Format) -> list[int]:
    turning = [0.5, 1, 1.5, 2, 2.5, 3, 2.0**format.fraction_bits, 2.0 ** (format.fraction_bits + 1)]
    turning += [2.0**power for each in INTEGERS for power in (each.bits - 1, each.bits)]
    for each in FLOATS:
        if each.bits < format.bits or each.fraction_bits < format.fraction_bits:
            half_step = 2.0 ** (math.frexp(each.max)[1] - each.fraction_bits - 2)
            turning += [each.max + half_step, 2.0 ** (each.min_exponent - each.fraction_bits - 1)]
    near = [format.encode(x) + step for x in turning if x < format.max for step in (-1, 0, 1)]
    near += [format.encode(x) for x in _LANDMARKS if x < format.max]
    largest, sign = format.encode(format.max), 1 << (format.bits - 1)
    signalling, quiet = min(largest + 2, sign - 1), format.encode(math.nan)
    magnitudes = [bits for bits in (*near, largest - 1, signalling, quiet) if bits >= 0]
    return [bits | each for bits in magnitudes for each in (0, sign)]


def _distinct(format: Format, patterns: Sequence[int]) -> Array:
    kept = dict.fromkeys(bits % (1 << format.bits) for bits in patterns)
    values = from_bits(format, np.array(list(kept), np.uint64))
    values.flags.writeable = False
    return values


def _sign_bit(format: Format) -> np.uint64:
    return np.uint64(1 << (format.bits - 1))


def _words(rng: Generator, count: int) -> Array:
    return rng.integers(0, 2**64, count, dtype=np.uint64)


def _with_signs(rng: Generator, format: Format, values: Array) -> Array:
    if not (format.is_float or format.is_signed):
        return values
    return np.where(rng.random(values.size) < 0.5, values, negated(format, values))


def _in_binades(rng: Generator, format: Format, count: int, low: int, high: int) -> Array:
    """Finite floats with random fractions, and exponent fields from `low` to `high`."""
    first = max(low, 0) << format.fraction_bits
    end = min((high + 1) << format.fraction_bits, format.encode(format.max) + 1)
    return _with_signs(rng, format, from_bits(format, rng.integers(first, end, count)))


def any_bits(rng: Generator, format: Format, count: int) -> Array:
    return from_bits(format, _words(rng, count))


def ordinary(rng: Generator, format: Format, count: int) -> Array:
    """Floats around 1, and integers that are far from wrapping."""
    if format.is_float:
        return cast(format, rng.standard_normal(count))
    most = min(100, int(format.max) // 8 or 1)
    return cast(format, rng.integers(max(-most, int(format.min)), most, count, endpoint=True))


def full_precision(rng: Generator, format: Format, count: int) -> Array:
    """Every digit random: floats within a few binades of 1, and integers of any length."""
    if format.is_float:
        return _in_binades(rng, format, count, format.bias - 5, format.bias + 2)
    shifts = rng.integers(64 - format.bits, 64, count, dtype=np.uint64)
    return _with_signs(rng, format, from_bits(format, _words(rng, count) >> shifts))


def positive_integers(rng: Generator, format: Format, count: int) -> Array:
    return cast(format, rng.integers(1, 4, count))


def small_integers(rng: Generator, format: Format, count: int) -> Array:
    """±1, ±2 and ±3, whose sums and products are exact in any order."""
    return _with_signs(rng, format, positive_integers(rng, format, count))


def huge(rng: Generator, format: Format, count: int) -> Array:
    """Near the ends of the range."""
    if format.is_float:
        return _in_binades(rng, format, count, 2 * format.bias - 2, 2 * format.bias + 1)
    ends = _distinct(format, [int(format.max), int(format.signed.max)])
    near_ends = nudged(format, rng.choice(ends, count), -rng.integers(0, 9, count))
    return _with_signs(rng, format, near_ends)


def tiny(rng: Generator, format: Format, count: int) -> Array:
    """Subnormals of every length, and the least normal values."""
    if not format.is_float:
        return _with_signs(rng, format, cast(format, rng.integers(0, 3, count)))
    lengths = rng.integers(1, format.fraction_bits + 3, count, dtype=np.uint64)
    return _with_signs(rng, format, from_bits(format, _words(rng, count) >> (64 - lengths)))


def cancelling(rng: Generator, format: Format, count: int) -> Array:
    """Pairs of opposite, or nearly opposite, values in a random order."""
    half = full_precision(rng, format, (count + 1) // 2)
    opposite = nudged(format, negated(format, half), rng.choice([-1, 0, 0, 1], half.size))
    return rng.permutation(np.concatenate([half, opposite])[:count])


def midpoints(rng: Generator, format: Format, count: int) -> Array:
    """Ties for rounding to fewer digits, or to a whole number, and their neighbours."""
    if format is i1:
        return any_bits(rng, format, count)
    digits = rng.choice([each.fraction_bits for each in FLOATS], count)
    if format.is_float:
        reach = rng.choice([3, 18, 26, f32.bias + f32.fraction_bits + 2], count)
        exponents = np.clip(rng.integers(-reach, reach), format.min_exponent, format.bias)
        digits = np.where(rng.random(count) < 0.25, exponents, digits)
        length = np.full(count, format.fraction_bits)
        leading = (exponents + format.bias).astype(np.uint64) << np.uint64(format.fraction_bits)
    else:
        length = rng.integers(1, format.bits - format.is_signed, count)
        leading = np.uint64(1) << length.astype(np.uint64)
    half = np.uint64(1) << np.clip(length - digits - 1, 0, length - 1).astype(np.uint64)
    fraction = _words(rng, count) >> (64 - length).astype(np.uint64)
    ties = from_bits(format, leading | (fraction & ~(half - np.uint64(1))) | half)
    return _with_signs(rng, format, nudged(format, ties, rng.integers(-1, 2, count)))


def short(rng: Generator, format: Format, count: int) -> Array:
    """Few digits, so that sums and products land on ties; for integers, shift amounts."""
    if not format.is_float:
        near_width = format.bits * rng.integers(-1, 3, count) + rng.integers(-2, 3, count)
        amounts = np.where(rng.random(count) < 0.5, near_width, rng.integers(0, 66, count))
        return cast(format, amounts)
    digits = rng.integers(1, format.fraction_bits // 2 + 4, count)
    scale = rng.choice([0, 0, 1, 3, -format.fraction_bits, -format.fraction_bits - 1], count)
    magnitudes = np.ldexp(rng.integers(1 << (digits - 1), 1 << digits), scale + 1 - digits)
    return _with_signs(rng, format, cast(format, magnitudes))


def wide(rng: Generator, format: Format, count: int) -> Array:
    """Magnitudes up to where exponentials overflow, and down to where 1 + x is 1."""
    if not format.is_float:
        return any_bits(rng, format, count)
    low = format.bias - format.fraction_bits - 3
    return _in_binades(rng, format, count, low, format.bias + format.exponent_bits)


def nans(rng: Generator, format: Format, count: int) -> Array:
    """NaNs of both signs with random payloads; for integers, the specials."""
    if not format.is_float:
        return rng.choice(specials(format), count)
    first = format.encode(format.max) + 1 + format.has_infinity
    patterns = rng.integers(first, _sign_bit(format), count, dtype=np.uint64)
    return _with_signs(rng, format, from_bits(format, patterns))


def at_edges(rng: Generator, format: Format, count: int) -> Array:
    return rng.choice(edges(format), count)


def mixed(rng: Generator, format: Format, count: int) -> Array:
    """Each element from one of the other recipes."""
    recipes = (any_bits, ordinary, full_precision, huge, tiny, midpoints, short, wide, at_edges)
    share = count // len(recipes) + 1
    parts = [recipe(rng, format, share) for recipe in recipes]
    parts += [nans(rng, format, share // 8 + 1), rng.choice(specials(format), share // 2 + 1)]
    return rng.permutation(np.concatenate(parts))[:count]


RECIPES: tuple[Recipe, ...] = (
    *(any_bits, ordinary, full_precision, positive_integers, small_integers, huge, tiny),
    *(cancelling, midpoints, short, wide, nans, at_edges, mixed),
)


def arrays(format: Format, shape: Shape) -> st.SearchStrategy[Array]:
    """Arrays filled by NumPy from a drawn recipe and seed."""

    def fill(recipe: Recipe, rng: Generator) -> Array:
        return recipe(rng, format, math.prod(shape)).reshape(shape)

    return st.builds(fill, st.sampled_from(RECIPES), generators)
