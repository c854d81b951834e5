"""Recognising a softmax that may be computed online, a chunk of its row at a time."""

from __future__ import annotations

from dataclasses import dataclass

from accy.ir import Op, Var, f32, f64
from accy.schedules.group import Group
from accy.schedules.indexing.access import VIEWS


@dataclass(frozen=True)
class Softmax:
    """`peak` and `total` reduce a row. The weights are `exp(x - peak)`, perhaps over `total`."""

    peak: Op
    total: Op | None
    is_normalised: bool


def find_softmax(group: Group, matmul: Op) -> Softmax | None:
    """The softmax that gives the weights of `matmul`, if all reductions are part of it."""
    weights, _ = group.orient(matmul, *matmul.operands)
    if matmul.result.format not in (f32, f64):
        return None  # its sums cannot be scaled down afterwards

    def maker(var: Var, name: str) -> Op | None:
        op = group.producers.get(var)
        while op and op.name in VIEWS:
            op = group.producers.get(op.operands[0])
        is_plain = op and op.attrs.get("rounding", "nearest_even") == "nearest_even"
        return op if op and is_plain and op.name == name else None

    def divisor(factor: Var) -> Var | None:
        reciprocal = maker(factor, "div")
        is_of_constant = reciprocal and maker(reciprocal.operands[0], "constant")
        return reciprocal.operands[1] if reciprocal and is_of_constant else None

    if narrowing := maker(weights, "convert"):
        weights = narrowing.operands[0]
    numerator, denominator = weights, None
    if quotient := maker(weights, "div"):
        numerator, denominator = quotient.operands
    elif scaled := maker(weights, "mul"):
        a, b = scaled.operands
        numerator, denominator = (a, divisor(b)) if divisor(b) else (b, divisor(a))
        if denominator is None:
            return None
    exp = maker(numerator, "exp")
    shifted = exp and maker(exp.operands[0], "sub")
    peak = shifted and maker(shifted.operands[1], "reduce")
    if not (shifted and peak and peak.attrs["op"] == "maximum") or peak.result.format.is_narrow:
        return None
    totals = [op for op in group.ops("reduce") if op is not peak]
    if peak.operands[0] is not shifted.operands[0] or len(totals) > 1:
        return None
    total = totals[0] if totals else None
    if total and (total.attrs["op"] != "add" or maker(total.operands[0], "exp") is not exp):
        return None
    if denominator and (total is None or maker(denominator, "reduce") is not total):
        return None
    return Softmax(peak, total, is_normalised=denominator is not None)
