"""Forward-mode derivatives of a program by dual numbers, to check transforms with.

Every float is an f64 here, and only a conversion rounds. A tangent of zero stays zero, even
where the slope is infinite. Each tangent comes with a running bound on its error, as against the
chain rule applied exactly to the values that were met.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from accy.ir import SCALAR_OPS, AccyError, Array, Op, Port, Program, Region, Var, as_format, require
from accy.ir.graph_ops import identity
from oracle.truth import regions
from oracle.truth.derivatives.partials import PARTIALS
from oracle.truth.enclosure import Enclosure, masked
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import elementwise
from oracle.truth.scalar_ops.ordering import EXTREMES, extreme
from oracle.truth.scalar_ops.rounding import round_to
from oracle.truth.tensor_ops import groups, movement, tensors
from oracle.truth.values import Value

_STRICT = TolerancePolicy()
# Relative to an operand's size: the step of the differences that a `custom_call` is probed with.
_STEP = 2.0**-10
_EPSILON, _TINY = float(np.finfo(np.float64).eps), float(np.finfo(np.float64).tiny)
# The roundings that a slope is worth. An exponential, as in `erf` and `pow`, magnifies that of its
# argument by up to 745, and NumPy's functions are trusted to 64 of them.
_SLOPE_ROUNDINGS = 2**10


@dataclass(frozen=True, eq=False)
class Dual:
    value: Array
    tangent: Array
    error: Array

    @staticmethod
    def fixed(value: Array) -> Dual:
        wide = value.astype(np.float64) if as_format(value.dtype).is_float else value
        return Dual(wide, np.zeros(value.shape), np.zeros(value.shape))

    @property
    def is_float(self) -> bool:
        return self.value.dtype == np.float64

    def error_after(self, roundings: int) -> Array:
        """The error that its tangent contributes to a result that is rounded so many times."""
        return np.asarray(self.error + roundings * _EPSILON * np.abs(self.tangent))

    def underflow(self) -> Array:
        """The most that its tangent times a slope can lose, if either is tiny."""
        size = np.abs(self.tangent) + self.error
        return np.where(size == 0, 0.0, _TINY * (size + 1))


def _moved(move: Callable[..., Array], *parts: Dual) -> Dual:
    value, tangent = move(*(x.value for x in parts)), move(*(x.tangent for x in parts))
    return Dual(*map(np.asarray, (value, tangent, move(*(x.error for x in parts)))))


def _times(slope: Array | float, tangent: Array) -> Array:
    return np.where((tangent == 0) | (slope == 0), 0.0, slope * tangent)


def _without_derivative(op: Op, *operands: Dual) -> Dual:
    """Any op whose result has no tangent, by its rule for enclosures."""
    exact = [Value(Enclosure.of(x.value)) for x in operands]
    result = tensors.RULES[op.name](op, _STRICT, *exact)
    assert isinstance(result, Value)
    return Dual.fixed(result.enclosure.lo)


def _scalar(op: Op, *operands: Dual) -> Dual:
    values = np.broadcast_arrays(*(x.value for x in operands))
    if op.name in EXTREMES:
        pair = (_moved(partial(np.broadcast_to, shape=values[0].shape), x) for x in operands)
        return _extreme(op.name, groups.PAIRWISE, _moved(groups.PAIRWISE.terms, *pair))
    found = elementwise.apply(op.name, {}, _STRICT, *(Enclosure.of(x.ravel()) for x in values))
    value = np.where(np.isinf(found.hi), found.hi, found.lo).reshape(values[0].shape)
    slopes = PARTIALS[op.name](*values)
    is_smooth = np.all([_is_ordinary(x) for x in (value, *values)], axis=0)
    tangent, error = np.zeros(value.shape), np.zeros(value.shape)
    for slope, x in zip(slopes, operands, strict=True):
        tangent += _times(slope, x.tangent)
        steepness = np.where(is_smooth, np.abs(slope), np.inf)
        error += _times(steepness, x.error_after(_SLOPE_ROUNDINGS)) + x.underflow()
    return Dual(value, tangent, error)


def _is_ordinary(x: Array) -> Array:
    return np.asarray(np.isfinite(x) & ((x == 0) | (np.abs(x) >= _TINY)))


def _convert(op: Op, x: Dual) -> Dual:
    result = _without_derivative(op, x)
    if not result.is_float:
        return result
    clamped = op.attrs["saturate"] and x.is_float and np.abs(x.value) > op.result.format.max
    return Dual(result.value, np.where(clamped, 0.0, x.tangent), x.error)


def _bitcast(op: Op, x: Dual) -> Dual:
    format = op.operands[0].format
    stored = round_to(x.value, format).astype(format.dtype) if x.is_float else x.value
    return Dual.fixed(stored.view(op.result.format.dtype))


def _extreme(
    name: str, grouping: groups.Grouping, terms: Dual, counted: Array | bool = True
) -> Dual:
    value = extreme(name, Enclosure.of(terms.value), grouping.fold).lo
    ties = (terms.value == grouping.spread(value)) & counted
    count = np.maximum(grouping.fold(np.add, ties * 1), 1)
    total, error = (
        grouping.fold(np.add, np.where(ties, part, 0.0))
        for part in (terms.tangent, terms.error_after(ties.size) + terms.underflow())
    )
    return Dual(value, np.asarray(total / count), np.asarray(error))


def _product(grouping: groups.Grouping, terms: Dual) -> Dual:
    fold, zero = grouping.fold, terms.value == 0
    factors, zeros = np.where(zero, 1.0, terms.value), fold(np.add, zero * 1)
    # Beside a zero, only that zero's own tangent counts; beside two, none does.
    counts = grouping.spread(zeros) == zero
    share = fold(np.add, np.where(counts, _times(1 / factors, terms.tangent), 0.0))
    slack = terms.error_after(2 * zero.size) + terms.underflow()
    error = fold(np.add, np.where(counts, _times(1 / np.abs(factors), slack), 0.0))
    stays_ordinary = fold(np.add, np.abs(np.log(np.abs(factors)))) < -np.log(_TINY) / 2
    product = fold(np.multiply, factors)
    error = np.where(stays_ordinary, np.abs(product) * error + _TINY, np.inf)
    return Dual(fold(np.multiply, terms.value), _times(product, share), error)


def _combine(
    op: Op, grouping: groups.Grouping, *operands: Dual, counted: Array | bool = True
) -> Dual:
    name, terms = op.attrs.get("op", "add"), _moved(grouping.terms, *operands)
    if name == "add":
        rounded = replace(terms, error=terms.error_after(terms.value.size))
        result = _moved(partial(grouping.fold, np.add), rounded)
    elif name == "mul":
        result = _product(grouping, terms)
    else:
        result = _extreme(name, grouping, terms, counted)
    return _moved(lambda x: x.reshape(op.result.shape), result)


def _reduce(op: Op, x: Dual, init: Dual) -> Dual:
    grouping = groups.for_reduce(x.value.shape, op.attrs["axes"])
    # An init that is only the op's identity takes no share in a tie.
    shares = (init.value != identity(op.attrs["op"], op.result.format)) | (init.tangent != 0)
    counted = grouping.terms(np.ones(x.value.shape, bool), shares)
    return _combine(op, grouping, x, init, counted=counted)


def _scatter(op: Op, x: Dual, updates: Dual, *indices: Dual) -> Dual:
    places = movement.destinations(x.value.shape, [ids.value for ids in indices], op.attrs["axes"])
    if op.attrs["op"] == "replace":
        return _moved(partial(movement.replace, places=places), x, updates)
    return _combine(op, groups.for_scatter(x.value.size, places), x, updates)


def _gather(op: Op, table: Dual, *indices: Dual) -> Dual:
    ids = [each.value for each in indices]
    return _moved(lambda x: movement.gather(x, ids, op.attrs["axes"]), table)


def _dot(op: Op, a: Dual, b: Dual) -> Dual:
    product_rule = (a.tangent, b.value), (a.value, b.tangent)
    pairs = [(x, y) for x, y in product_rule if x.any() and y.any()]
    terms = a.value.shape[-1] + 2
    error = a.error_after(terms) @ np.abs(b.value) + np.abs(a.value) @ b.error_after(terms)
    tangent = sum((x @ y for x, y in pairs), np.zeros(op.result.shape))
    return Dual(a.value @ b.value, tangent, error + terms * _TINY if pairs else error)


def _custom_call(op: Op, *operands: Dual) -> list[Dual]:
    """By central differences of its reference, and so apart from its registered derivative."""
    size = max((np.abs(x.value).max(initial=1) for x in operands if x.is_float), default=1)
    speed = max((np.abs(x.tangent).max(initial=0) for x in operands), default=0)
    step = _STEP * size / (speed or 1)

    def at(offset: int) -> list[Array]:
        # Not even zero steps are added to the point itself, since a step may be infinite.
        shifted = [
            x.value + offset * step * x.tangent if offset and x.is_float else x.value
            for x in operands
        ]
        results = tensors.call_reference(op, [np.asarray(x) for x in shifted])
        if results is None:
            problem = f"{op.attrs['target']!r} was registered with no reference"
            raise AccyError("no_reference", problem, op.source)
        return results

    # The operands' own errors are taken to pass through it as their tangents do.
    doubt = max((x.error.max(initial=0) for x in operands), default=0) / (speed or 1)

    def differenced(far_down: Array, down: Array, y: Array, up: Array, far_up: Array) -> Dual:
        """Its error is an estimate: what the nearer points alone would change, and rounding."""
        slope = (8.0 * (up - down) - (far_up - far_down)) / (12 * step)
        rounding = _SLOPE_ROUNDINGS * _EPSILON * (size + np.abs(y)) / step
        passed = doubt * (speed + np.abs(slope).max(initial=0) + 1)
        error = np.abs(slope - (up - down) / (2 * step)) + rounding + passed
        return Dual(y.astype(np.float64), np.asarray(slope), np.asarray(error))

    return [
        differenced(*ys) if var.format.is_float else Dual.fixed(ys[2].astype(var.format.dtype))
        for var, *ys in zip(op.results, *map(at, range(-2, 3)), strict=True)
    ]


def _while(op: Op, *carries: Dual) -> list[Dual]:
    (test, body), state = op.regions, list(carries)
    for _ in range(regions.MAX_TRIPS + 1):
        if not _run(test, state)[0].value:
            return state
        state = _run(body, state)
    raise regions.endless(op)


def _scan(op: Op, *operands: Dual) -> list[Dual]:
    def empty(var: Var) -> Dual:
        return Dual.fixed(np.zeros(var.shape, var.format.dtype))

    return regions.scan(op, operands, partial(_run, op.regions[0]), _moved, empty)


def _iterate(op: Op, *operands: Dual) -> list[Dual]:
    state, fixed = list(operands[: op.attrs["carries"]]), operands[op.attrs["carries"] :]
    running = np.ones(op.results[0].shape, bool)
    for _ in range(op.attrs["max_steps"]):
        *stepped, go_on = _run(op.regions[0], [*state, *fixed])
        state = [_moved(masked(running), *pair) for pair in zip(stepped, state, strict=True)]
        running = running & go_on.value
        if not running.any():
            break
    return state


def _on_floats(rule: Callable[..., Dual]) -> Callable[..., Dual]:
    return lambda op, *xs: (rule if op.result.format.is_float else _without_derivative)(op, *xs)


def _move(op: Op, *operands: Dual) -> Dual:
    return _moved(partial(movement.MOVES[op.name], **op.attrs), *operands)


RULES: dict[str, Callable[..., Dual | Sequence[Dual]]] = {
    **{name: _on_floats(_scalar) for name, row in SCALAR_OPS.items() if not row.kernel_only},
    **dict.fromkeys(movement.MOVES, _move),
    "stop_gradient": lambda op, x: Dual.fixed(x.value),
    "constant": _without_derivative,
    "iota": _without_derivative,
    "convert": _convert,
    "bitcast": _bitcast,
    "select": lambda op, mask, *branches: _moved(masked(mask.value), *branches),
    "gather": _gather,
    "scatter": _on_floats(_scatter),
    "reduce": _on_floats(_reduce),
    "cumsum": _on_floats(lambda op, x: _combine(op, groups.for_cumsum(op.attrs["axis"]), x)),
    "dot": _on_floats(_dot),
    "custom_call": _custom_call,
    "if": lambda op, predicate, *xs: _run(op.regions[0 if predicate.value else 1], xs),
    "while": _while,
    "scan": _scan,
    "iterate": _iterate,
}


def _run(region: Region, arguments: Sequence[Dual]) -> list[Dual]:
    return regions.run(region, arguments, lambda op, *operands: RULES[op.name](op, *operands))


def _argument(port: Port, primal: Array, tangent: Array | None) -> Dual:
    x = Dual.fixed(primal)
    if tangent is None or not x.is_float:
        return x
    shape = np.shape(tangent)
    require(shape == port.shape, "shape_mismatch", f"the tangent of {port} has shape {shape}")
    return replace(x, tangent=np.asarray(tangent).astype(np.float64))


def run_duals(
    program: Program, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Dual]:
    primals = [np.asarray(x) for x in primals]
    regions.check_inputs(program, primals)
    regions.check_count(program, tangents)
    with np.errstate(all="ignore"):
        return _run(program.body, list(map(_argument, program.inputs, primals, tangents)))
