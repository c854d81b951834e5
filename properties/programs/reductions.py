"""Steps that combine many elements: reductions, scans and matmuls, alone and as in networks."""

from __future__ import annotations

import math

import accy
from accy.ir import Format, Type, f64, i1, i64, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.axes import numbered
from accy.tensor.named import named, plain
from accy.tensor.positional import Node
from properties.programs.generator import ProgramGenerator, Step

_MOST_PRODUCTS_PER_ELEMENT = 32
_MOST_NARROW_TERMS = 16
_MOST_FREE_FACTORS = 17


def _accumulator(gen: ProgramGenerator, x: Node) -> Format | None:
    """Mostly the default. Else a wider one, or for a short sum a narrow float's own."""
    if x.format is i1 or gen.chance(0.9):
        return None
    if x.format.is_narrow and x.type.size <= _MOST_NARROW_TERMS:
        return x.format
    return f64 if x.format.is_float else i64


def near_one(x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """Factors near ±1, since a long product of others overflows or underflows in some order."""
    count = math.prod(x.shape[axis] for axis in axes)
    if op != "mul" or not x.format.is_float or count <= _MOST_FREE_FACTORS:
        return x
    return accy.copysign(1 + x * (1 / count), x)


def _reduced(gen: ProgramGenerator, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    init = gen.tensor(Type(x.format)) if gen.chance(0.2) else identity(op, x.format)
    x = near_one(x, op, axes)
    return gen.builder.reduce(x, op, init, axes, accumulate=_accumulator(gen, x))


def some_axes(gen: ProgramGenerator, x: Node) -> tuple[int, ...]:
    if gen.chance(0.4):
        return (x.rank - 1,)
    return gen.axes(x.rank, gen.pick((1, 1, 2, x.rank)))


def across(gen: ProgramGenerator, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """A reduction of `x`, repeated to the shape of `x`."""
    reduced = gen.builder.reduce(near_one(x, op, axes), op, identity(op, x.format), axes)
    return gen.spread(reduced, x.shape, other_axes(x.rank, axes))


def _reduce(gen: ProgramGenerator, x: Node) -> Node | None:
    return _reduced(gen, x, gen.combiner(x.format), some_axes(gen, x)) if x.rank else None


def masked(gen: ProgramGenerator, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """`x` with some whole rows, or some elements, set to what `op` ignores."""
    kept = other_axes(x.rank, axes) if gen.chance(0.7) else tuple(range(x.rank))
    flags = gen.tensor(Type(i1, tuple(x.shape[axis] for axis in kept)))
    return accy.select(gen.spread(flags, x.shape, kept), x, identity(op, x.format))


def _reduce_masked(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank:
        return None
    op, axes = gen.combiner(x.format), some_axes(gen, x)
    return _reduced(gen, masked(gen, x, op, axes), op, axes)


def _centre(gen: ProgramGenerator, x: Node) -> Node | None:
    """Uses a tensor both before and after its reduction."""
    if not x.rank or x.format is i1:
        return None
    return x - across(gen, x, gen.combiner(x.format), some_axes(gen, x))


def _softmax(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank or not x.format.is_float:
        return None
    axes = some_axes(gen, x)
    powers = gen.keep(accy.exp(x - across(gen, x, "maximum", axes)))
    return powers / across(gen, powers, "add", axes)


def _normalize(gen: ProgramGenerator, x: Node) -> Node | None:
    """As a layer norm or an RMS norm does."""
    if not x.rank or not x.format.is_float:
        return None
    axes = some_axes(gen, x)
    if x.type.size and gen.chance(0.5):
        x = x - across(gen, x, "add", axes) / math.prod(x.shape[axis] for axis in axes)
    scale = accy.rsqrt(across(gen, x * x, "add", axes) + 1)
    return x * scale * gen.tensor(x.type)


def _first_extreme(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank or not x.type.size:
        return None
    tensor, axis = named(x, numbered(x.rank)), str(gen.between(0, x.rank - 1))
    with x.trace:
        return plain(tensor.argmax(axis) if gen.chance(0.5) else tensor.argmin(axis))


def cumsum(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank or x.format is i1:
        return None
    axis = gen.between(0, x.rank - 1)
    return gen.builder.cumsum(x, axis, accumulate=_accumulator(gen, x))


def dot(gen: ProgramGenerator, x: Node) -> Node | None:
    """Contracts any axes of `x` with another tensor, whose axes are in any order."""
    if not x.rank or x.format is i1:
        return None
    own = (x.rank - 1, *range(x.rank - 1)) if gen.chance(0.5) else gen.axes(x.rank, x.rank)
    summed = min(x.rank, gen.pick((1, 1, 1, 2)))
    paired = own[: summed + gen.pick((0, 0, 1))]
    added = gen.shape(gen.pick((0, 1, 1, 1, 2)))
    extents = (*(x.shape[axis] for axis in paired), *added)
    result = (*(x.shape[axis] for axis in own[summed:]), *added)
    most_products = _MOST_PRODUCTS_PER_ELEMENT * gen.most_elements
    is_quick = x.type.size * math.prod(added) <= most_products
    if not (is_quick and gen.fits(extents) and gen.fits(result)):
        return None
    order = gen.axes(len(extents), len(extents))
    other = gen.tensor(Type(x.format, tuple(extents[axis] for axis in order)))
    sides = [(x, paired), (other, tuple(map(order.index, range(len(paired)))))]
    (a, a_axes), (b, b_axes) = sides if gen.chance(0.7) else sides[::-1]
    contracting, batch = (a_axes[:summed], b_axes[:summed]), (a_axes[summed:], b_axes[summed:])
    return gen.builder.dot_general(a, b, contracting, batch, accumulate=_accumulator(gen, x))


STEPS = (
    Step(_reduce, 2.2),
    Step(_reduce_masked, 0.4),
    Step(_centre, 1),
    Step(_softmax, 0.5),
    Step(_normalize, 0.4),
    Step(_first_extreme, 0.2),
    Step(cumsum, 0.8),
    Step(dot, 2.5),
)
