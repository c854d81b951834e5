"""Derives the constants of the elementary functions: `python -m accy.expand.derive`.

It rewrites `coefficients.py`. A polynomial is the weighted least-squares fit at Chebyshev nodes,
reweighted until it is nearly minimax. Its coefficients are rounded one at a time, lowest first,
and the rest are fitted again to make up for each rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import mpmath

from accy.ir import Format, f32, f64

Real: TypeAlias = Any
Table: TypeAlias = dict[str, tuple[float, ...] | tuple[int, ...]]

mp = mpmath.MPContext()
mp.prec = 256

_NODES_PER_TERM = 4
_REWEIGHTINGS = 6

# Where a function changes formula, and the size from which its result rounds to 1.
_TANH_SPLIT = 1.0
_ERF_SPLIT = 0.875
_ERF_END = {f32: 3.9375, f64: 5.9375}


@dataclass(frozen=True)
class _Fit:
    """A polynomial for `function`. An error in it, times `weight`, is the error that matters."""

    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    low: Real
    high: Real
    terms: int


def _rounded(x: Real, format: Format) -> float:
    with mp.workprec(format.fraction_bits + 1):
        return float(+x)


def _parts(x: Real, format: Format, count: int) -> tuple[float, ...]:
    """Floats of falling size that sum to `x`."""
    first = _rounded(x, format)
    return (first, *_parts(x - first, format, count - 1)) if count > 1 else (first,)


def _orthogonalised(columns: list[list[Real]]) -> list[list[Real]]:
    """Each column, less its projection on those after it, at unit length."""
    basis, _ = mp.qr(mp.matrix(columns[::-1]).T, mode="skinny")
    return list(basis.T.tolist()[::-1])


def _fitted(fit: _Fit, format: Format) -> tuple[float, ...]:
    count = _NODES_PER_TERM * fit.terms
    middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * count)) for i in range(count)]
    values, weights = list(map(fit.function, nodes)), list(map(fit.weight, nodes))
    emphasis = [mp.one] * count
    for _ in range(_REWEIGHTINGS):
        scales = [weight * mp.sqrt(e) for weight, e in zip(weights, emphasis, strict=True)]
        rest = [scale * value for scale, value in zip(scales, values, strict=True)]
        columns = [[s * x**n for s, x in zip(scales, nodes, strict=True)] for n in range(fit.terms)]
        coefficients = []
        for column, unit in zip(columns, _orthogonalised(columns), strict=True):
            coefficients.append(_rounded(mp.fdot(rest, unit) / mp.fdot(column, unit), format))
            rest = [a - coefficients[-1] * b for a, b in zip(rest, column, strict=True)]
        # Lawson's rule: a node's emphasis grows with its error.
        emphasis = [abs(error) * mp.sqrt(e) for error, e in zip(rest, emphasis, strict=True)]
    return tuple(coefficients)


def _of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda z: function(mp.sqrt(z))


def _even(
    function: Callable[[Real], Real], weight: Callable[[Real], Real], end: Real, terms: int
) -> _Fit:
    """A polynomial in x² for an even function, up to |x| = `end`."""
    return _Fit(_of_square(function), _of_square(weight), 0, mp.mpf(end) ** 2, terms)


def _fits(format: Format) -> dict[str, _Fit]:
    def terms(single: int, double: int) -> int:
        return single if format is f32 else double

    def erfc_exponent(t: Real) -> Real:
        return mp.log(mp.erfc(_ERF_SPLIT + t) / mp.erfc(_ERF_SPLIT), 2) / t

    # The reduced arguments overshoot a little, since the quotients that make them are rounded.
    reach, octant, third = mp.ln2 / 2 * 1.001, mp.pi / 4 * 1.005, mp.mpf(1.001) / 3
    fits = {
        "exp": _Fit(
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
            -reach,
            reach,
            terms(5, 10),
        ),
        "expm1": _Fit(
            lambda r: (mp.expm1(r) - r - r**2 / 2) / r**3,
            lambda r: r**2,
            -reach,
            reach,
            terms(5, 10),
        ),
        "exp2": _Fit(lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, terms(6, 11)),
        "log": _Fit(
            lambda f: (mp.log1p(f) - f + f**2 / 2) / f**3,
            lambda f: f**3 / mp.log1p(f),
            -third,
            third,
            terms(8, 20),
        ),
        "atanh": _even(
            lambda s: (mp.atanh(s) - s - s**3 / 3 - s**5 / 5) / s**7,
            lambda s: s**6,
            0.2,
            terms(3, 8),
        ),
        "tanh": _even(
            lambda x: (mp.tanh(x) - x) / x**3,
            lambda x: x**3 / mp.tanh(x),
            _TANH_SPLIT,
            terms(7, 16),
        ),
        "tanh_exp": _Fit(
            lambda r: mp.expm1(2 * r) / r,
            lambda r: abs(r) / mp.exp(2 * r),
            -reach / 2,
            reach / 2,
            terms(6, 11),
        ),
        "erf": _even(
            lambda x: mp.erf(x) / x - 1, lambda x: x / mp.erf(x), _ERF_SPLIT, terms(6, 12)
        ),
        "erfc": _Fit(
            erfc_exponent,
            lambda t: t * mp.erfc(_ERF_SPLIT + t),
            0,
            _ERF_END[format] - _ERF_SPLIT,
            terms(7, 18),
        ),
        "sin": _even(lambda x: (mp.sin(x) - x) / x**3, lambda x: x**2, octant, terms(4, 7)),
        "cos": _even(
            lambda x: (mp.cos(x) - 1 + x**2 / 2) / x**4, lambda x: x**4, octant, terms(3, 6)
        ),
        "atan": _even(lambda x: (mp.atan(x) - x) / x**3, lambda x: x**2, 0.5, terms(6, 13)),
    }
    if format is f32:
        fits["rough_exp"] = _Fit(
            lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), -reach, reach, 5
        )
        fits["rough_sin"] = _even(lambda t: mp.sinpi(2 * t) / t, lambda t: t, 0.25, 5)
    return fits


def _two_over_pi_words(format: Format) -> tuple[int, ...]:
    """A word of zeros, then the fraction of 2/π as far as the largest float needs it."""
    width = format.bits
    count = (format.bias - format.fraction_bits - 2 + width) // width + 4
    with mp.workprec(width * (count + 1)):
        digits = int(mp.floor(mp.ldexp(2 / mp.pi, width * (count - 1))))
    return tuple(digits >> (width * place) & (2**width - 1) for place in reversed(range(count)))


def _rough_tanh() -> Table:
    """The Padé approximant of tanh(x)/x in x², of degree 3 over 3."""
    series = [4**n * (4**n - 1) * mp.bernoulli(2 * n) / mp.factorial(2 * n) for n in range(1, 8)]
    top, bottom = ([_rounded(c, f32) for c in side] for side in mp.pade(series, 3, 3))
    return {"rough_tanh_top": tuple(top), "rough_tanh_bottom": tuple(bottom)}


def table(format: Format) -> Table:
    return {
        "ln2": _parts(mp.ln2, format, 2),
        "log2e": _parts(1 / mp.ln2, format, 2),
        "half_pi": _parts(mp.pi / 2, format, 3),
        "third": _parts(mp.one / 3, format, 2),
        "fifth": _parts(mp.one / 5, format, 2),
        "tanh_split": (_TANH_SPLIT,),
        "erf_split": (_ERF_SPLIT, _ERF_END[format], _rounded(mp.erfc(_ERF_SPLIT), format)),
        **{name: _fitted(fit, format) for name, fit in _fits(format).items()},
        **(_rough_tanh() if format is f32 else {}),
    }


def _block(opening: str, rows: list[str], closing: str) -> list[str]:
    return [opening, *(f"    {row}" for row in rows), closing]


def _entry(key: str, numbers: list[str]) -> list[str]:
    if len(numbers) == 1:
        return [f"{key}: ({numbers[0]},),"]
    return _block(f"{key}: (", [f"{number}," for number in numbers], "),")


def source() -> str:
    """The text of `coefficients.py`."""
    floats, words = [], []
    for format in (f32, f64):
        rows = table(format).items()
        entries = [line for name, row in rows for line in _entry(f'"{name}"', [*map(repr, row)])]
        floats += _block(f"{format}: {{", entries, "},")
        words += _entry(format.name, [f"0x{word:X}" for word in _two_over_pi_words(format)])
    lines = [
        '"""Constants of the elementary functions. Generated by `python -m accy.expand.derive`."""',
        "",
        "from accy.ir import Format, f32, f64",
        "",
        *_block("CONSTANTS: dict[Format, dict[str, tuple[float, ...]]] = {", floats, "}"),
        *_block("TWO_OVER_PI: dict[Format, tuple[int, ...]] = {", words, "}"),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("coefficients.py").write_text(source(), encoding="utf-8")
