"""Ops that Tile IR lacks, or defines less fully than the contract, rewritten as ops that it has.

A scalar op is expanded once, on scalars, as for any back end. That is then laid over whole tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from accy.expand import exact, expand
from accy.ir import (
    ELEMENTWISE,
    TARGETS,
    Constant,
    Format,
    Kernel,
    Op,
    Region,
    Target,
    TileRecord,
    Type,
    Var,
    bf16,
    f16,
    f32,
    f64,
    i1,
    i8,
    i32,
)
from accy.ir.nodes import Attrs
from accy.kernel import Value
from accy.tile.values import Tile
from accy.tracing import Trace, apply, copy_op, inline, prune, rewrite, share
from accy.tracing import elementwise as ops
from accy.tracing.elementwise import select

_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "fma")
_EXTREMES = ("minimum", "maximum", "fmin", "fmax")


def legalize(record: TileRecord) -> TileRecord:
    """`record` with only ops that one instruction of Tile IR does, for every input."""
    return prune(share(rewrite(prune(record), _rule)))


def _rule(trace: Trace, op: Op) -> Sequence[Var] | None:
    if op.name in ELEMENTWISE:
        # Freedoms allow, and never require.
        attrs = Attrs({k: v for k, v in op.attrs.items() if k not in ("approx", "flush")})
        recipe = _recipe(op.name, tuple(var.format for var in op.operands), attrs)
        return _over_tiles(trace, recipe, op.operands, op.result.shape)
    return _STRUCTURAL[op.name](trace, op) if op.name in _STRUCTURAL else None


@functools.cache
def _recipe(name: str, formats: tuple[Format, ...], attrs: Attrs) -> Region:
    with Trace("kernel", by_user=False) as trace:
        params = [trace.parameter(Type(format)) for format in formats]
        scalar = Kernel(name, trace.finish(trace.emit(name, *params, **attrs)), frozenset(), ())
    return prune(rewrite(expand(scalar, TARGETS["sm_90"], _is_native), _complete)).body


def _is_native(op: Op, target: Target) -> bool:
    """Tile IR's conversions to fp8, and its elementary functions, promise less than ours."""
    source = op.operands[0].format
    if op.name == "convert":
        is_plain = op.attrs["rounding"] == "nearest_even" and not op.attrs["saturate"]
        to = op.result.format
        return is_plain and (
            (source.is_narrow and to is f32) or (source is f32 and to in (f16, bf16))
        )
    return source in (f32, f64) and op.name in (*_ROUNDED, *_EXTREMES)


def _over_tiles(
    trace: Trace, recipe: Region, arguments: Sequence[Var], shape: tuple[int, ...]
) -> list[Var]:
    """An expansion is written to branch or loop on if any lane needs it to."""
    vars: dict[Var, Var] = {}

    def anywhere(flags: Var) -> Var:
        return Tile(trace, flags).any().var if shape else flags

    def lay(region: Region, is_test: bool, *params: Var) -> list[Var]:
        vars.update(zip(region.params, params, strict=True))
        for op in region.ops:
            operands, attrs = [vars[var] for var in op.operands], dict(op.attrs)
            regions: list[Region] = []
            if op.name == "constant":
                attrs["value"] = replace(attrs["value"], type=Type(op.result.format, shape))
            elif op.name == "if":
                operands[0] = anywhere(operands[0])
            for inner in op.regions:
                body = functools.partial(lay, inner, op.name == "while" and not regions)
                regions.append(trace.region([Type(x.format, shape) for x in inner.params], body))
            results = trace.emit(op.name, *operands, regions=regions, **attrs)
            vars.update(zip(op.results, results, strict=True))
        return [anywhere(vars[var]) if is_test else vars[var] for var in region.yields]

    return lay(recipe, False, *arguments)


def _complete(trace: Trace, op: Op) -> Sequence[Var] | None:
    """Expand the core ops that Tile IR lacks."""
    if op.name not in ELEMENTWISE:
        return None
    operands = [Value(trace, var) for var in op.operands]
    format = operands[-1].format
    if op.name == "convert":
        return [_convert(operands[0], op.result.format).var]
    rules = _ON_FLOATS if format.is_float else _ON_INTEGERS if format.is_integer else _ON_FLAGS
    return [rules[op.name](*operands).var] if op.name in rules else None


def _convert(x: Value, to: Format) -> Value:
    if to is i1:
        return x != 0
    if x.format is i1:
        return select(x, x.full(1, to), x.full(0, to))
    if not (x.format.is_float and to.is_integer):
        return x.astype(to)
    # Out of range, Tile IR's result is undefined.
    is_low, is_high = x < to.min, x >= to.max + 1
    inside = select((x >= to.min) & (x < to.max + 1), x, 0).astype(to)
    return select(is_high, to.max, select(is_low, to.min, inside))


def _trunc(x: Value) -> Value:
    return select(x < 0, ops.ceil(x), ops.floor(x))


def _round_even(x: Value) -> Value:
    size, shifter = exact.absolute(x), 2.0**x.format.fraction_bits
    rounded = select(size < shifter, size + shifter - shifter, size)
    bits = x.format.unsigned
    return (rounded.bitcast(bits) | (x.bitcast(bits) ^ size.bitcast(bits))).bitcast(x.format)


def _divide(name: str, x: Value, y: Value) -> Value:
    """A zero divisor, and the least integer over -1, are undefined in Tile IR."""
    is_undefined = y == 0
    if x.format.is_signed:
        is_undefined |= (x == x.format.min) & (y == -1)
    usual: Value = apply(name, x, select(is_undefined, 1, y))
    return select(y == 0, x if name == "rem" else ~x.full(0), usual)


def _shift(name: str, x: Value, amount: Value) -> Value:
    """Tile IR does not say what a shift by the width or more gives."""
    known, last = x.trace.constant(amount.var), x.format.bits - 1
    if known and known.bits <= last:
        return apply(name, x, amount)
    is_far = ops.ugt(amount, last)
    shifted: Value = apply(name, x, select(is_far, last, amount))
    return shifted if name == "shr" and x.format.is_signed else select(is_far, 0, shifted)


def _popcount(x: Value) -> Value:
    """Neighbouring fields are summed into fields of twice the width."""
    counts, width = x.bitcast(x.format.unsigned), 1
    while width < x.format.bits:
        mask = int(counts.format.max) // ((1 << width) + 1)
        counts = (counts & mask) + (counts >> width & mask)
        width *= 2
    return counts.bitcast(x.format)


def _clz(x: Value) -> Value:
    for step in range((x.format.bits - 1).bit_length()):
        x |= ops.ushr(x, 1 << step)
    return _popcount(~x)


_ON_FLOATS: dict[str, Callable[..., Value]] = {"trunc": _trunc, "round_even": _round_even}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    **{name: functools.partial(_shift, name) for name in ("shl", "shr", "ushr")},
    "abs": lambda x: abs(x) if x.format.is_signed else x,
    "popcount": _popcount,
    "clz": _clz,
}
_ON_FLAGS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("minimum", "fmin"), ops.and_),
    **dict.fromkeys(("maximum", "fmax"), ops.or_),
}


def _converted(trace: Trace, var: Var, to: Format) -> Var:
    if var.format is to:
        return var
    attrs = Attrs(to=to, rounding="nearest_even", saturate=False)
    return _over_tiles(trace, _recipe("convert", (var.format,), attrs), [var], var.shape)[0]


def _known(trace: Trace, var: Var) -> Any:
    known = trace.constant(var)
    return known.array.item() if known else None


def _for(trace: Trace, op: Op) -> Sequence[Var] | None:
    """Tile IR's step must be positive, and its counter could wrap. So trips are counted instead."""
    lower, upper, step = (Tile(trace, var) for var in op.operands[:3])
    end, stride, format = _known(trace, upper.var), _known(trace, step.var), lower.format
    if stride == 1 or (None not in (end, stride) and stride > 0 and end + stride <= format.max):
        return None
    runs = (lower < upper) & (step > 0)
    span, each = (x.bitcast(format.unsigned) for x in (upper - lower - 1, select(runs, step, 1)))
    trips = select(runs, span // each + 1, 0)

    def trip(number: Var, *carries: Var) -> list[Var]:
        counter = lower + Tile(trace, number).bitcast(format) * step
        return inline(trace, op.regions[0], [counter.var, *carries])

    body = trace.region([trips.type, *(var.type for var in op.results)], trip)
    bounds = trips.full(0), trips, trips.full(1)
    return trace.emit("for", *(x.var for x in bounds), *op.operands[3:], regions=[body])


def _iota(trace: Trace, op: Op) -> Sequence[Var]:
    shape, axis = op.result.shape, op.attrs["axis"]
    (row,) = trace.emit("iota", type=Type(i32, (shape[axis],)), axis=0)
    row = _converted(trace, row, op.result.format)
    return [row] if row.shape == shape else trace.emit("broadcast", row, shape=shape, axes=(axis,))


def _subtile(trace: Trace, op: Op) -> Sequence[Var]:
    x, *indices = op.operands
    clamped = []
    for index, whole, part in zip(indices, x.shape, op.result.shape, strict=True):
        count, place = whole // part, Tile(trace, index)
        is_inside = _known(trace, index) in range(count)
        clamped.append(index if is_inside else ops.minimum(ops.maximum(place, 0), count - 1).var)
    return trace.emit("subtile", x, *clamped, **op.attrs)


def _matmul(trace: Trace, op: Op) -> Sequence[Var]:
    """Tensor cores sum fp8 products in fewer bits than f32 has."""
    *factors, total = op.operands
    if factors[0].format.is_float and factors[0].format.bits == 8:
        factors = [_converted(trace, var, f16) for var in factors]
    return trace.emit("matmul", *factors, total)


def _constant(trace: Trace, op: Op) -> Sequence[Var]:
    """A table of flags is kept as bytes, as it is in memory."""
    contents = op.attrs["value"]
    if contents.is_uniform or op.result.format is not i1:
        return copy_op(trace, op)
    (numbers,) = trace.emit("constant", value=Constant(Type(i8, op.result.shape), contents.data))
    return [_converted(trace, numbers, i1)]


_STRUCTURAL: dict[str, Callable[[Trace, Op], Sequence[Var] | None]] = {
    "for": _for,
    "iota": _iota,
    "subtile": _subtile,
    "matmul": _matmul,
    "constant": _constant,
}
