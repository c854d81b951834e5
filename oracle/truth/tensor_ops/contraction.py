"""The freedom `contract`: an addition may take a product unrounded, however it was moved."""

from __future__ import annotations

from dataclasses import replace

from accy.ir import Op
from oracle.truth.enclosure import hull
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import elementwise
from oracle.truth.scalar_ops.ordering import negate
from oracle.truth.values import Value


def _negated(x: Value) -> Value:
    return Value(negate(x.enclosure), x.product and (negate(x.product[0]), x.product[1]))


def contract(op: Op, policy: TolerancePolicy, result: Value, *operands: Value) -> Value:
    """An elementwise op's `result`, widened by what fusing allows, or marked as a product."""
    first, last = operands[0], operands[-1]
    if op.name == "bitcast":
        return replace(result, factors=first.factors)
    if not op.result.format.is_float or op.attrs.get("rounding", "nearest_even") != "nearest_even":
        return result
    match op.name:
        case "mul":
            return replace(result, factors=(first.enclosure, last.enclosure))
        case "div" if "reciprocal" in policy:
            inverse = elementwise.reciprocal(last.enclosure, policy)
            return replace(result, factors=(first.enclosure, inverse))
        case "neg":
            return replace(result, factors=_negated(first).factors)
        case "convert" if op.result.format is first.enclosure.format and not op.attrs["saturate"]:
            return replace(result, factors=first.factors)
        case "add" | "sub":
            last = _negated(last) if op.name == "sub" else last
            allowed = result.enclosure
            for term, addend in ((first, last), (last, first)):
                if term.product:
                    fused = *term.product, addend.enclosure
                    allowed = hull(allowed, elementwise.apply("fma", op.attrs, policy, *fused))
            return replace(result, enclosure=allowed)
    return result
