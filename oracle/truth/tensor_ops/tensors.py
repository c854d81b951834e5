"""The enclosure of each graph op that has no region."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from accy.ir import ELEMENTWISE, OPS, AccyError, Array, Format, Op, Shape, f64, find_custom_call, i1
from oracle.truth.enclosure import Enclosure, masked, rearrange
from oracle.truth.intervals import Span
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import elementwise, floats, integers, ordering
from oracle.truth.tensor_ops import groups, matmul, movement, sums
from oracle.truth.tensor_ops.contraction import contract
from oracle.truth.tensor_ops.rescaling import rescale
from oracle.truth.values import Value, combine, moved

Rule: TypeAlias = Callable[..., Value | Sequence[Value]]

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def _elementwise(op: Op, policy: TolerancePolicy, *operands: Value) -> Value:
    shape = np.broadcast_shapes(*(x.enclosure.shape for x in operands))
    flat = [moved(partial(_flat, shape), x) for x in operands]
    if op.name == "select":
        result = combine(partial(ordering.select, flat[0].enclosure), *flat[1:])
    else:
        result = Value(elementwise.apply(op.name, op.attrs, policy, *(x.enclosure for x in flat)))
    if "contract" in policy:
        result = contract(op, policy, result, *flat)
    if "rescale" in policy:
        result = rescale(op, policy, result, *flat)
    return moved(lambda x: x.reshape(shape), result)


def _flat(shape: Shape, x: Array) -> Array:
    return (x if x.shape == shape else np.broadcast_to(x, shape)).reshape(-1)


def _move(op: Op, policy: TolerancePolicy, *operands: Value) -> Value:
    return moved(partial(movement.MOVES[op.name], **op.attrs), *operands)


def _constant(op: Op, policy: TolerancePolicy) -> Value:
    value, format = op.attrs["value"], op.result.format
    exact = Enclosure.of(value.array)
    if policy.is_real and format.is_float and value.is_uniform:
        # It may stand for a number, such as ln 2, that was rounded to the format.
        span = Span.of(exact)
        if (span.lo % 0.5 > 0).any():
            return Value(span.within_ulps(format, 1).enclosure(format))
    return Value(exact)


def _iota(op: Op, policy: TolerancePolicy) -> Value:
    positions = Enclosure.of(movement.positions(**op.attrs).ravel())
    converted = elementwise.convert(positions, policy, to=op.result.format)
    return Value(converted.reshape(op.result.shape))


def _gather(op: Op, policy: TolerancePolicy, table: Value, *indices: Value) -> Value:
    axes, ids = op.attrs["axes"], [x.enclosure for x in indices]
    picked = moved(lambda x: movement.gather(x, [each.lo for each in ids], axes), table)
    extents = [table.enclosure.shape[axis] for axis in axes]
    varies = [
        movement.clamp(x.lo, n) != movement.clamp(x.hi, n)
        for x, n in zip(ids, extents, strict=True)
    ]
    undecided = np.asarray(np.any(varies, axis=0))
    if not undecided.any():
        return picked
    spread = movement.broadcast(undecided, shape=op.result.shape, axes=tuple(range(undecided.ndim)))
    return Value(picked.enclosure.or_unknown(spread))


def _unrounded(x: Value, policy: TolerancePolicy) -> Enclosure:
    """In f64, the values that a sum may take for its terms."""
    format = x.enclosure.format
    span = policy.read(x.enclosure) if x.weight is None else Span.of(x.weight)
    if x.product:
        left, right = (policy.read(factor.map(np.ravel)) for factor in x.product)
        product = floats.span("mul", format, "down", left, right)
        if format is f64:  # any narrower product is exact
            product = product.hull(floats.span("mul", format, "up", left, right))
        span = span.hull(Span.of(product.enclosure(f64).reshape(x.enclosure.shape)))
    return span.enclosure(f64)


def _combine_integers(combiner: str, terms: Enclosure, fold: groups.Fold) -> Enclosure:
    ufunc = _UFUNCS[combiner]
    lo, undecided = fold(ufunc, terms.lo), fold(np.maximum, terms.lo != terms.hi)
    if not undecided.any():
        return Enclosure.of(lo)
    if terms.format is i1:
        return Enclosure.between(lo, fold(ufunc, terms.hi))
    if combiner == "add":
        lo, hi = (fold(ufunc, end.astype(object)) for end in (terms.lo, terms.hi))
        return integers.wrapped(lo, hi, terms.format)
    return Enclosure.of(lo).or_unknown(undecided)


def _combine(
    op: Op, combiner: str, grouping: groups.Grouping, policy: TolerancePolicy, *operands: Value
) -> Enclosure:
    format, fold, terms = op.result.format, grouping.fold, moved(grouping.terms, *operands)
    if combiner in ordering.EXTREMES:
        compared = elementwise.as_compared(terms.enclosure, policy)
        result = ordering.extreme(combiner, compared, fold)
    elif not format.is_float:
        result = _combine_integers(combiner, terms.enclosure, fold)
    elif combiner == "mul":
        span = policy.read(terms.enclosure)
        result = sums.multiply(op.name, span, fold, format, policy).enclosure(format)
    else:
        rounded = not (terms.product or terms.weight)
        span = Span.of(_unrounded(terms, policy))
        result = sums.add(op.name, span, fold, format, policy, rounded=rounded).enclosure(format)
    return result.compact().reshape(op.result.shape)


def _reduce(op: Op, policy: TolerancePolicy, x: Value, init: Value) -> Value:
    shape, axes, combiner = x.enclosure.shape, op.attrs["axes"], op.attrs["op"]
    result = _combine(op, combiner, groups.for_reduce(shape, axes), policy, x, init)
    if 0 in shape:
        return Value(result, moved(lambda a: np.broadcast_to(a, result.shape), init).factors)
    is_maximum = combiner in ("maximum", "fmax") and "rescale" in policy
    return Value(result, maximum_of=math.prod(shape[axis] for axis in axes) if is_maximum else 0)


def _cumsum(op: Op, policy: TolerancePolicy, x: Value) -> Value:
    axis = op.attrs["axis"]
    result = _combine(op, "add", groups.for_cumsum(axis), policy, x)
    return Value(result, x.factors if result.shape[axis] == 1 else None)


def _within_reach(op: Op, ids: Sequence[Enclosure]) -> Array:
    """The places that an update with an undecided index may go to."""
    axes, reach = op.attrs["axes"], np.zeros(op.result.shape, bool)
    undecided = reduce(np.logical_or, (x.lo != x.hi for x in ids))
    for at in map(tuple, np.argwhere(undecided)):
        box = [slice(max(int(x.lo[at]), 0), max(int(x.hi[at]) + 1, 0)) for x in ids]
        np.moveaxis(reach, axes, range(len(axes)))[tuple(box)] = True
    return reach


def _scatter(op: Op, policy: TolerancePolicy, x: Value, updates: Value, *indices: Value) -> Value:
    shape, combiner, ids = op.result.shape, op.attrs["op"], [each.enclosure for each in indices]
    places = movement.destinations(shape, [each.lo for each in ids], op.attrs["axes"])
    if combiner == "replace":
        result = moved(partial(movement.replace, places=places), x, updates)
    else:
        # Float atomics may flush subnormals.
        policy = policy.granting("flush") if combiner == "add" else policy
        size = math.prod(shape)
        combined = _combine(op, combiner, groups.for_scatter(size, places), policy, x, updates)
        updated = np.isin(np.arange(size), places).reshape(shape)
        result = moved(masked(updated), Value(combined), x)
    return Value(result.enclosure.or_unknown(_within_reach(op, ids)), result.factors)


def _dot(op: Op, policy: TolerancePolicy, a: Value, b: Value) -> Value:
    format, to = a.enclosure.format, op.result.format
    if not to.is_float:
        return Value(matmul.of_integers(a.enclosure, b.enclosure, to))
    left, right = matmul.factor(a, policy), matmul.factor(b, policy)
    product = matmul.of_floats(left, right, format, to, policy)
    if a.weight or b.weight:
        # Until it is divided, each weight may be as large as 1.
        terms = np.nan_to_num(right.magnitude if a.weight else left.magnitude, posinf=0)
        total = terms.sum(axis=-2 if a.weight else -1, keepdims=True)
        overflows = np.broadcast_to(2 * total > to.max, op.result.shape)
        product = product.including(overflows, -np.inf, np.inf).or_nan(overflows)
    factors = None
    if "contract" in policy and to is format and a.enclosure.shape[-1] == 1:
        spread = partial(np.broadcast_to, shape=op.result.shape)
        factors = rearrange(spread, a.enclosure), rearrange(spread, b.enclosure)
    return Value(product.enclosure(to).compact(), factors)


def call_reference(op: Op, operands: Sequence[Array]) -> list[Array] | None:
    """The results of a `custom_call`, or None if it was registered with no reference."""
    target = op.attrs["target"]
    reference = find_custom_call(target, op.attrs["version"]).reference
    if reference is None:
        return None
    returned = reference(*(x.copy() for x in operands))
    results = list(map(np.asarray, returned if isinstance(returned, tuple | list) else [returned]))
    found, expected = [x.shape for x in results], [var.shape for var in op.results]
    if found != expected:
        problem = f"the reference of {target!r} gave shapes {found}, not {expected}"
        raise AccyError("shape_mismatch", problem, op.source)
    return results


def _as_result(exact: Array, format: Format) -> Enclosure:
    """A result that was computed more precisely than its format may round either way."""
    flat = exact.ravel()
    if format.is_float:
        result = Span.of(Enclosure.of(flat.astype(np.float64))).outward(format).enclosure(format)
    else:
        result = Enclosure.of(flat.astype(format.dtype))
    return result.compact().reshape(exact.shape)


def _custom_call(op: Op, policy: TolerancePolicy, *operands: Value) -> list[Value]:
    decided = all((x.enclosure.is_point | x.enclosure.is_nan).all() for x in operands)
    results = call_reference(op, [x.enclosure.lo for x in operands]) if decided else None
    if results is None:
        return [Value(Enclosure.unknown(var.format, var.shape)) for var in op.results]
    return [Value(_as_result(x, var.format)) for x, var in zip(results, op.results, strict=True)]


RULES: dict[str, Rule] = {
    **{name: _elementwise for name in ELEMENTWISE if "graph" in OPS[name].dialects},
    **dict.fromkeys(movement.MOVES, _move),
    "constant": _constant,
    "iota": _iota,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "cumsum": _cumsum,
    "dot": _dot,
    "custom_call": _custom_call,
}
