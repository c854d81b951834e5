"""Range reduction: any angle as a number of quarter turns and a remainder of at most about π/4."""

from __future__ import annotations

import math

from accy import kernel as k
from accy.expand import double_word
from accy.expand.coefficients import CONSTANTS, TWO_OVER_PI
from accy.expand.double_word import Pair
from accy.expand.elementary.exponential import nearest_whole
from accy.expand.floats import any_lane, bits, fraction_mask
from accy.ir import f32, f64
from accy.kernel import Value
from accy.tracing.elementwise import fma, select, umulhi

# Below this, three floats hold enough of π/2 for the angles that come closest to its multiples.
_HUGE = {f32: 2.0**15, f64: 2.0**40}
_WINDOW = 3


def quarter_turns(angle: Value) -> tuple[Value, Pair]:
    """For an angle of 0 or more, a word whose low two bits count the turns, and the rest."""
    usual = _subtracted(angle)
    is_huge = (angle >= _HUGE[angle.format]) & (angle < math.inf)

    def mixed() -> tuple[Value, ...]:
        turns, rest = _multiplied(angle)
        return select(is_huge, turns, usual[0]), *double_word.choose(is_huge, rest, usual[1])

    turns, high, low = k.cond(any_lane(is_huge), mixed, lambda: (usual[0], *usual[1]))
    return turns, double_word.ordered_sum(high, low)


def _subtracted(angle: Value) -> tuple[Value, Pair]:
    """Cody and Waite's reduction: take away the multiple of π/2, a part at a time."""
    first, second, third = CONSTANTS[angle.format]["half_pi"]
    n = nearest_whole(angle, 1 / first)
    middle = double_word.exact_product(n.value, angle.full(-second))
    high, low = double_word.exact_sum(fma(n.value, -first, angle), middle.high)
    return n.word, Pair(high, low + fma(n.value, -third, middle.low))


def _multiplied(angle: Value) -> tuple[Value, Pair]:
    """Payne and Hanek's reduction: multiply by only those bits of 2/π that matter modulo 4."""
    format, width = angle.format, angle.format.bits
    mantissa = bits(angle) & fraction_mask(format) | (1 << format.fraction_bits)
    field = bits(angle) >> format.fraction_bits
    first, second, third = _window(field - (format.bias + format.fraction_bits + 2 - width), angle)

    # The two words hold the product with two bits before the point.
    carried = umulhi(mantissa, third)
    lower = mantissa * second + carried
    upper = mantissa * first + umulhi(mantissa, second) + (lower < carried).astype(lower.format)
    turns = (upper + (1 << (width - 3))) >> (width - 2)
    upper = (upper - (turns << (width - 2))).bitcast(format.signed)

    # Half a word converts exactly.
    half = width // 2
    digits = upper >> half, upper & (2**half - 1), lower >> half, lower & (2**half - 1)
    terms = [d.astype(format) * 2.0 ** (2 - half * place) for place, d in enumerate(digits, 1)]
    fraction = double_word.exact_sum(terms[0], terms[1])
    for term in terms[2:]:
        high, low = double_word.exact_sum(fraction.high, term)
        fraction = Pair(high, low + fraction.low)
    return turns, double_word.multiply(fraction, Pair.constant(angle, CONSTANTS[format]["half_pi"]))


def _window(start: Value, like: Value) -> list[Value]:
    """The words of `TWO_OVER_PI` from bit `start` on, picked by selects so that none is loaded."""
    width = like.format.bits
    words = [start.full(word) for word in TWO_OVER_PI[like.format]]
    for place in reversed(range((len(words) - _WINDOW - 1).bit_length())):
        stride = 1 << place
        skips = (start & (stride * width)) != 0
        moved = words[stride:][: stride + _WINDOW]
        picked = [select(skips, far, near) for far, near in zip(moved, words, strict=False)]
        words = picked + words[len(picked) : stride + _WINDOW]
    shift = start & (width - 1)
    return [(words[i] << shift) | (words[i + 1] >> (width - shift)) for i in range(_WINDOW)]
