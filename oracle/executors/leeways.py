"""Results that the specifications of several other compilers leave open."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from accy.ir import Array, Format, Op
from oracle.truth.enclosure import Enclosure, bits_of, ordinal
from oracle.truth.latitude import Leeway


def nan_bits(words: str, *formats: Format) -> Leeway:
    """A NaN in one of `formats` must stay a NaN, but may change its sign and payload."""

    def widen(op: Op, result: Enclosure, *operands: Enclosure) -> Enclosure:
        if result.format not in formats:
            return result
        return replace(result, exact_nan=np.broadcast_to(False, result.shape))

    return Leeway(words, widen)


def _signalled(op: Op, power: Enclosure, *operands: Enclosure) -> Enclosure:
    """IEEE 754's `pow`, unlike C's, has no exceptions for a signalling NaN."""
    quiet = 1 << (power.format.fraction_bits - 1)
    a, b = (x.is_nan & (bits_of(x.lo) & quiet == 0) for x in operands)
    return replace(power, may_be_nan=power.may_be_nan | a | b)


def _without_init(op: Op, total: Enclosure, *operands: Enclosure) -> Enclosure:
    """If a sum need not start from its init of +0, negative zeros may sum to -0."""
    if not total.format.is_float or op.attrs.get("op", "add") != "add":
        return total
    is_open = (bits_of(total.lo) == 0) & (_positive_terms(op, *operands) == 0)
    if not is_open.any():
        return total
    return replace(total, lo=np.where(is_open, np.negative(total.lo), total.lo))


def _positive_terms(op: Op, a: Enclosure, b: Enclosure) -> Array:
    """How many terms of each sum surely have no sign bit. An init of +0 is not among them."""
    if op.name == "reduce":
        return np.asarray((ordinal(a.lo) >= 0).sum(op.attrs["axes"]) + (ordinal(b.lo) > 0))
    positive = np.matmul(ordinal(a.lo) >= 0, ordinal(b.lo) >= 0, dtype=np.float32)
    return np.asarray(positive + np.matmul(ordinal(a.hi) < 0, ordinal(b.hi) < 0, dtype=np.float32))


SIGNALLED_POWER = Leeway("a power of a signalling NaN", _signalled)
SUM_OF_ZEROS = Leeway("the sign of a sum of zeros", _without_init)
