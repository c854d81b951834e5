"""The freedom `rescale`: the bound on online softmax.

A weight is `exp(x - m)` in f32 or f64, where `m` is a maximum of n values. Online, it is `exp` of
`x` less a running maximum, times a correction `exp(old - new)` for each later rise of that maximum.
The bound allows r = min(n, ceil(n / 4) + 8) corrections, each with the error of one `exp` and one
product. The differences add up to `x - m`, so their roundings cost what that one's would:

    relative error = exp((r + 1)·(e + u) + (2u + g)·|x - m|) - 1
    absolute error = 4·(r + 1) subnormals, or least normals under `flush`

Here u is the unit roundoff, and `exp` errs by e + g·|x|: 2u, or its bound under `approx`.

A weight may then be multiplied, divided and converted, to tf32 too. Each such step may happen at
another scale, or after the sum, so a conversion counts as any error of one rounding, and a product
or a quotient as that of a reciprocal and a product.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from accy.ir import APPROX_BOUNDS, Format, Op, f32, f64
from oracle.truth.enclosure import hull
from oracle.truth.intervals import Span
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import floats
from oracle.truth.scalar_ops.rounding import unit_roundoff
from oracle.truth.tensor_ops.sums import underflow_step
from oracle.truth.values import Value

# Below this argument a weight has underflowed, and only its absolute error counts.
_DEEPEST = 750


def _online(weight: Span, shifted: Value, format: Format, policy: TolerancePolicy) -> Span:
    length, roundoff = shifted.shifted_by_maximum_of, unit_roundoff(format)
    steps = min(length, -(-length // 4) + 8) + 1
    each, growth = 3 * roundoff, 2 * roundoff
    if "approx" in policy and format is f32:
        each += APPROX_BOUNDS["exp"].relative
        growth += APPROX_BOUNDS["exp"].relative_growth
    x = Span.of(shifted.enclosure)
    relative = np.expm1(steps * each + growth * np.minimum(x.magnitude, _DEEPEST))
    absolute = np.where(x.hi == -np.inf, 0, 4 * steps * underflow_step(format, policy))
    padded = weight.padded(relative, absolute)
    return weight.hull(Span(np.maximum(padded.lo, 0), padded.hi, weight.may_be_nan))


def _one_rounding(format: Format) -> float:
    return unit_roundoff(format) * (1 + 2.0**-10) + 2.0**-52


def _within(relative: float, exact: Span, format: Format, policy: TolerancePolicy) -> Span:
    absolute = np.where(exact.magnitude == 0, 0, underflow_step(format, policy))
    return exact.padded(relative, absolute)


def rounded_at_any_scale(weight: Span, format: Format, policy: TolerancePolicy) -> Span:
    return _within(_one_rounding(format), weight, format, policy)


def _scaled(op: Op, policy: TolerancePolicy, *operands: Value) -> Span:
    format, spans = op.result.format, [Span.of(x.as_weight()) for x in operands]
    if op.name == "convert":
        is_exact = format.holds(operands[0].enclosure.format)
        return spans[0] if is_exact else rounded_at_any_scale(spans[0], format, policy)
    relative = _one_rounding(format)
    approximate = "approx" in policy and format is f32
    relative += 2 * (APPROX_BOUNDS["div"].relative + relative) if approximate else relative
    return _within(relative, floats.span(op.name, f64, "nearest_even", *spans), format, policy)


def rescale(op: Op, policy: TolerancePolicy, result: Value, *operands: Value) -> Value:
    """An elementwise op's `result`, marked as a step of softmax, and widened if it is a weight."""
    first, last, format = operands[0], operands[-1], op.result.format
    if not format.is_float:
        return result
    if op.name == "sub":
        return replace(result, shifted_by_maximum_of=last.maximum_of)
    is_weighted = first.weight or (last.weight and op.name == "mul")
    if op.name == "exp" and first.shifted_by_maximum_of and not format.is_narrow:
        weight = _online(Span.of(result.enclosure), first, format, policy)
    elif op.name in ("mul", "div", "convert") and is_weighted:
        weight = _scaled(op, policy, *operands)
    elif op.name in ("convert", "maximum", "fmax"):
        return replace(
            result,
            maximum_of=max(first.maximum_of, last.maximum_of),
            shifted_by_maximum_of=first.shifted_by_maximum_of,
        )
    else:
        return result
    stored = hull(result.enclosure, weight.rounded(format).enclosure(format))
    return replace(result, enclosure=stored, weight=weight.enclosure(f64))
