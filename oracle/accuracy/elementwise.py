"""The true value and the error of each elementwise op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from accy.ir import APPROX_BOUNDS, SCALAR_OPS, Array, Format, Op, f32, f64, i1
from accy.ir.freedoms import Bound
from oracle.accuracy import choices
from oracle.accuracy.noise import Simulation, rounded, rounding_error, unit_roundoff
from oracle.accuracy.values import Cause, Value, each_run, in_one_dtype, moved, union
from oracle.truth.enclosure import Enclosure
from oracle.truth.exact.scalar import TF32
from oracle.truth.latitude import TolerancePolicy
from oracle.truth.scalar_ops import elementwise, floats
from oracle.truth.scalar_ops.estimates import ESTIMATES
from oracle.truth.scalar_ops.rounding import wide_dtype

COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
EXTREMES: dict[str, np.ufunc] = {
    "minimum": np.minimum,
    "maximum": np.maximum,
    "fmin": np.fmin,
    "fmax": np.fmax,
}
STEPS = ("floor", "ceil", "trunc", "round", "round_even")

_EXACT: dict[str, Callable[..., Array]] = {
    "neg": np.negative,
    "abs": np.abs,
    "isnan": np.isnan,
    "copysign": np.copysign,
    "rem": np.fmod,
}
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": lambda x: ESTIMATES["erf"](x.reshape(-1)).reshape(x.shape),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "pow": np.power,
    "atan2": np.arctan2,
}

# The errors of the functions in f32. Those in f64 are as many of its own ULP.
_FOUR_ULP = Bound(relative=2.0**-21)
_BOUNDS = {
    **APPROX_BOUNDS,
    # Libraries compute it as 1 less a product, which leaves an absolute error near zero.
    "erf": Bound(relative=2.0**-22, absolute=2.0**-22),
    "tanh": Bound(relative=2.0**-21, absolute=2.0**-23),
}
# PTX promises only 2^-11 for `tanh.approx`, which would hide the difference between the two GELUs.
# So that bound needs the freedom `approx`. This one covers what the instruction is reported to do.
_GPU_TANH = Bound(relative=2.0**-16, absolute=2.0**-23)


def _on_integers(op: Op, *operands: Value) -> Value:
    """The interval reference is exact on points, so it serves for whatever gives an integer."""

    def apply(*arrays: Array) -> Array:
        arrays = tuple(np.broadcast_arrays(*arrays))
        points = (Enclosure.of(x.reshape(-1)) for x in arrays)
        return elementwise.apply(op.name, op.attrs, TolerancePolicy(), *points).lo.reshape(
            arrays[0].shape
        )

    return each_run(apply, *operands)


def _select(predicate: Value, if_true: Value, if_false: Value) -> Value:
    result = each_run(np.where, predicate, *in_one_dtype(if_true, if_false))
    held_in = if_true.held_in if if_true.held_in is if_false.held_in else None
    result = replace(result, is_stored=if_true.is_stored and if_false.is_stored, held_in=held_in)
    if if_true.undecided is not None or if_false.undecided is not None:
        either = predicate.varies() & (if_true.mask | if_false.mask)
        result = result.or_undecided(np.where(predicate.true, if_true.mask, if_false.mask) | either)
    return result.or_undecided(predicate.undecided)


def _bitcast(op: Op, simulation: Simulation, x: Value) -> Value:
    source, to = op.operands[0].format, op.result.format
    result = x.map(lambda each: each.astype(source.dtype).view(to.dtype))
    result = Value(result.true, result.runs, is_stored=True)
    if x.is_stored and not x.runs and x.true.dtype == source.dtype:
        return result
    unknown = x.varies()
    if source.is_float:
        true = x.widened(source).true
        unknown = unknown | np.isnan(true) | (true == 0)
    return replace(result, runs=()).or_undecided(unknown, Cause(op, "bits"))


def _to_integer(op: Op, simulation: Simulation, x: Value) -> Value:
    x = simulation.operand(x, op.operands[0].format)
    if op.result.format is i1:
        return choices.compare(simulation, np.not_equal, x, Value(np.zeros_like(x.true)))
    whole = choices.step(simulation, np.trunc, x)
    # The runs show both of two candidates, but they may not show all of many.
    many = x.sigma() * choices.MARGIN > 0.5 if whole.runs else None
    result = _on_integers(op, whole.map(lambda each: each.astype(np.float64)))
    return result.or_undecided(many, Cause(op, "choice"))


def _convert(op: Op, simulation: Simulation, x: Value) -> Value:
    source, to = op.operands[0].format, op.result.format
    if not to.is_float:
        return _to_integer(op, simulation, x) if source.is_float else _on_integers(op, x)
    keeps_infinities = to.has_infinity or not source.has_infinity
    if to.holds(source) and keeps_infinities and not op.attrs["saturate"]:
        if "flush" in simulation.policy:
            x = simulation.operand(x, source)
        return replace(x, held_in=x.held_in or (source if source.is_narrow else None))
    wide = simulation.operand(x, source) if source.is_float else x.widened(to)
    if op.attrs["saturate"]:
        wide = wide.map(lambda each: np.clip(each, to.min, to.max))
    elif not to.has_infinity:
        wide = wide.map(lambda each: np.where(np.isinf(each), np.nan, each))
    if not source.is_float and to is not f64 and source.bits == 64:
        wide = x.widened(f64)
    result = wide if x.held_in is to else _rounded_once(op, simulation, wide)
    if op.attrs["saturate"]:
        result = result.map(lambda each: np.clip(each, to.min, to.max))
        clipped = np.where(np.isnan(result.run(0)), wide.run(0), result.run(0))
        result = replace(result, runs=(clipped, *result.runs[1:]) if result.runs else ())
    if source is f64:
        # What underflows in f64 too has done so in every run.
        result = result.map(lambda each: _below_infinity(each, each).astype(wide_dtype(to)))
    return replace(result.widened(to), is_stored=False)


def _below_infinity(result: Array, *operands: Array) -> Array:
    """A true value that is past even the wide type stays finite, so that only runs overflow."""
    limit = 2.0**400
    beyond = np.abs(result) > limit
    if not beyond.any():
        return result
    for x in operands:
        beyond = beyond & np.isfinite(x)
    return np.where(beyond, np.copysign(limit, result), result)


def _rounded_once(
    op: Op,
    simulation: Simulation,
    exact: Value,
    slack: Array | None = None,
    is_whole: Array | bool = True,
) -> Value:
    """`slack` is further noise, from which only exact results that are `is_whole` are free."""
    format = op.result.format
    if not simulation.runs:
        return exact
    width = rounding_error(exact.true, format)
    is_directed = op.attrs.get("rounding", "nearest_even") != "nearest_even"
    bias = np.copysign(width, exact.true) if is_directed else None
    if slack is not None:
        width = np.maximum(width, slack)
    if not exact.runs and not simulation.policy.extra_ulps(op.name, format):
        fits = (rounded(exact.true, format) == exact.true) & is_whole | ~np.isfinite(exact.true)
        if fits.all():
            return replace(exact, is_stored=False, held_in=format if format.is_narrow else None)
        width = np.where(fits, 0, width)
    return simulation.result(op, exact, 2 * width if is_directed else width, bias)


def _working_format(format: Format) -> Format:
    return f64 if format is f64 else f32


def _arithmetic(op: Op, simulation: Simulation, *operands: Value) -> Value:
    exact = each_run(_ARITHMETIC[op.name], *operands)
    if op.name == "mul" or not simulation.runs:
        return _rounded_once(op, simulation, exact)
    *factors, b = (x.true for x in operands)
    a = factors[0] * factors[1] if op.name == "fma" else factors[0]
    # Another stable formula may round the terms before they cancel, as `a*c - b*c` does for
    # `(a - b)*c`. Whole numbers are masks, counts and positions, which every formula keeps exact.
    size = np.maximum(np.abs(a), np.abs(b))
    slack = rounding_error(size, _working_format(op.result.format))
    is_whole: Array | bool = False
    if not exact.runs:
        is_kept = (np.abs(exact.true - a) == np.abs(b)) & ((exact.true != b) | (a == 0))
        is_whole = (np.rint(a) == a) & (np.rint(b) == b) & is_kept | (a == 0) | (b == 0)
    return _rounded_once(op, simulation, exact, slack, is_whole)


def _bound(op: Op, simulation: Simulation) -> Bound:
    if op.name == "tanh" and op.result.format is not f64:
        is_granted = "approx" in simulation.policy or op.attrs["approx"]
        return APPROX_BOUNDS["tanh"] if is_granted else _GPU_TANH
    return _BOUNDS.get(op.name, _FOUR_ULP)


def _function(op: Op, simulation: Simulation, *operands: Value) -> Value:
    format, function = op.result.format, _FUNCTIONS[op.name]
    exact = each_run(function, *operands)
    x = operands[0].true
    if op.name in ("exp", "exp2", "expm1", "pow") and np.isinf(exact.true).any():
        exact = each_run(lambda *xs: _within_range(function(*xs), *xs), *operands)
    if not simulation.runs:
        return exact
    if op.name == "div" and not exact.runs and (np.abs(np.frexp(operands[1].true)[0]) == 0.5).all():
        return _rounded_once(op, simulation, exact)
    bound, size = _bound(op, simulation), np.abs(exact.true)
    relative: Array | float = bound.relative
    if bound.relative_growth:
        relative = relative + bound.relative_growth * np.minimum(np.abs(x), 2.0**10)
    if op.name == "pow":
        # A GPU computes it as exp2(y * log2(x)).
        growth = np.nan_to_num(np.abs(np.log(size)), posinf=0)
        relative = relative + 2.0**-22 * growth
    width = relative * size
    if bound.absolute > 2.0**-100:
        width = width + (bound.absolute + bound.absolute_growth * np.abs(x)) * (size > 0)
    width = width * (unit_roundoff(_working_format(format)) / unit_roundoff(f32))
    own = rounding_error(exact.true, format)
    if op.attrs["rounding"] != "nearest_even" or (op.name == "div" and format.is_narrow):
        # A division may multiply by a rounded reciprocal, whose error many elements share.
        own = 1.5 * own
        bias = np.copysign(np.maximum(width, own) / 3, exact.true)
    else:
        bias = np.copysign(width / 4, exact.true)
    return simulation.result(op, exact, np.maximum(width, own), bias)


def _within_range(result: Array, *operands: Array) -> Array:
    """An overflow of the wide type itself becomes a large number, so that only runs overflow."""
    overflows = np.isinf(result) & (operands[0] != 0)
    for x in operands:
        overflows = overflows & np.isfinite(x)
    return np.where(overflows, np.copysign(np.sqrt(np.finfo(result.dtype).max), result), result)


def _near(x: Value, distance: Array) -> Array:
    """Where the error of `x` may cover that `distance` to a pole, a jump or its domain's end."""
    if not x.runs:
        return np.zeros(distance.shape, bool)
    # Past an overflow the runs themselves show what happens.
    sigma = x.sigma()
    return np.asarray(np.abs(distance) <= choices.MARGIN * np.where(np.isinf(sigma), 0, sigma))


def _near_zero(x: Value) -> Array:
    """Also where `x` is a zero of unknown sign."""
    return np.asarray(_near(x, x.true) | ((x.true == 0) & (not x.is_stored)))


def _singular(name: str, *operands: Value) -> Array | None:
    """Where errors have no typical size, so that a few runs say nothing of the next."""
    x, y = operands[0], operands[-1]
    match name:
        case "div" | "rsqrt":
            return _near_zero(y)
        case "log" | "log2":
            return _near(x, x.true)
        case "sqrt":
            return np.asarray(_near(x, x.true) & x.varies())
        case "log1p":
            return _near(x, x.true + 1)
        case "tan":
            return _near(x, np.cos(x.true))
        case "copysign":
            return np.asarray(_near_zero(y) | (np.isnan(y.true) & (not y.is_stored)))
        case "atan2":
            return np.asarray(_near_zero(x) & ((y.true < 0) | _near_zero(y)) | _both_zero(x, y))
        case "pow":
            is_polynomial = (y.true >= 0) & (np.rint(y.true) == y.true) & ~y.varies()
            at_zero = _near_zero(x) & ((y.true <= 0) | x.varies() | _near(y, y.true))
            at_one = _near(x, np.abs(x.true) - 1) & ~np.isfinite(y.true)
            return np.asarray(~is_polynomial & (at_zero | at_one | (x.true < 0) & y.varies()))
        case "rem" if x.runs or y.runs:
            rest = np.abs(np.fmod(x.true, y.true))
            sigma = x.sigma() + y.sigma() * (1 + np.abs(x.true / y.true))
            is_clear = np.minimum(rest, np.abs(y.true) - rest) > choices.MARGIN * sigma
            return np.asarray((sigma > 0) & ~is_clear)
    return None


def _both_zero(x: Value, y: Value) -> Array:
    return np.asarray((x.true == 0) & _near_zero(y))


def _on_floats(op: Op, simulation: Simulation, is_compared: bool, *operands: Value) -> Value:
    name, format = op.name, op.operands[0].format
    xs = [simulation.operand(x, format) for x in operands]
    if name in COMPARISONS:
        return choices.compare(simulation, COMPARISONS[name], *xs)
    if name in EXTREMES:
        return choices.extreme_of_two(simulation, EXTREMES[name], is_compared, *xs)
    if name in STEPS:
        return choices.step(simulation, floats.EXACT[name], *xs)
    if name in _ARITHMETIC:
        return _arithmetic(op, simulation, *xs)
    if name == "tf32_round":
        exact = each_run(np.asarray, *xs)
        width = 1.5 * rounding_error(exact.true, TF32)
        if not simulation.runs:
            return exact
        as_written = floats.tf32_round(exact.run(0).reshape(-1)).reshape(exact.true.shape)
        result = simulation.result(op, exact, width)
        return replace(result, runs=(as_written, *result.runs[1:]))
    result = each_run(_EXACT[name], *xs) if name in _EXACT else _function(op, simulation, *xs)
    if name == "rem":
        result = simulation.flushed(result, format)
    if not simulation.runs:
        return result
    return result.or_undecided(_singular(name, *xs), Cause(op, "singular"))


def _compute(op: Op, simulation: Simulation, is_compared: bool, *operands: Value) -> Value:
    if op.name == "select":
        return _select(*operands)
    if op.name == "bitcast":
        result = _bitcast(op, simulation, *operands)
    elif op.name == "convert":
        result = _convert(op, simulation, *operands)
    elif op.operands[0].format.is_float:
        result = _on_floats(op, simulation, is_compared, *operands)
        if op.result.format.is_narrow:
            result = replace(result, held_in=op.result.format)
    elif SCALAR_OPS[op.name].predicate:
        result = choices.compare(simulation, COMPARISONS[op.name], *operands)
    else:
        result = _on_integers(op, *operands)
    return result.or_undecided(union(x.undecided for x in operands))


def _without_repeats(x: Value) -> Value:
    """`x` with one element along each axis that was broadcast, which saves most of the work."""
    arrays = [x.true, *x.runs, *([] if x.undecided is None else [x.undecided])]
    if 0 not in x.true.strides:
        return x
    repeats = (not any(each.strides[axis] for each in arrays) for axis in range(x.true.ndim))
    index = (*(slice(1) if is_repeated else slice(None) for is_repeated in repeats), ...)
    return moved(lambda each: each[index], x)


def apply(op: Op, simulation: Simulation, is_compared: bool, *operands: Value) -> Value:
    """`is_compared` says that the result leads to a choice. Operands may need broadcasting."""
    shape = np.broadcast_shapes(*(x.true.shape for x in operands))
    result = _compute(op, simulation, is_compared, *map(_without_repeats, operands))
    if result.true.shape == shape:
        return result
    return moved(lambda x: np.broadcast_to(x, shape), result)
