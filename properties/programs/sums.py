"""Steps that combine many elements: reductions, scans and products, alone and as in networks."""

from __future__ import annotations

import math

import accy
from accy.ir import Format, Type, f64, i1, i64, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.axes import numbered
from accy.tensor.named import named, plain
from accy.tensor.positional import Node
from properties.programs.grower import Grower, Step

_MOST_PRODUCTS_PER_ELEMENT = 32
_MOST_NARROW_TERMS = 16
_MOST_FREE_FACTORS = 17


def _accumulator(grower: Grower, x: Node) -> Format | None:
    """Mostly the default. Else a wider one, or for a short sum a narrow float's own."""
    if x.format is i1 or grower.chance(0.9):
        return None
    if x.format.is_narrow and x.type.size <= _MOST_NARROW_TERMS:
        return x.format
    return f64 if x.format.is_float else i64


def tamed(x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """Factors near ±1 for a long product. Of others, some order overflows and some underflows."""
    count = math.prod(x.shape[axis] for axis in axes)
    if op != "mul" or not x.format.is_float or count <= _MOST_FREE_FACTORS:
        return x
    return accy.copysign(1 + x * (1 / count), x)


def _reduced(grower: Grower, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    init = grower.tensor(Type(x.format)) if grower.chance(0.2) else identity(op, x.format)
    x = tamed(x, op, axes)
    return grower.builder.reduce(x, op, init, axes, accumulate=_accumulator(grower, x))


def _some_axes(grower: Grower, x: Node) -> tuple[int, ...]:
    if grower.chance(0.4):
        return (x.rank - 1,)
    return grower.axes(x.rank, grower.pick((1, 1, 2, x.rank)))


def across(grower: Grower, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """A reduction of `x`, repeated to the shape of `x`."""
    reduced = grower.builder.reduce(tamed(x, op, axes), op, identity(op, x.format), axes)
    return grower.spread(reduced, x.shape, other_axes(x.rank, axes))


def _reduce(grower: Grower, x: Node) -> Node | None:
    return _reduced(grower, x, grower.combiner(x.format), _some_axes(grower, x)) if x.rank else None


def masked(grower: Grower, x: Node, op: Combiner, axes: tuple[int, ...]) -> Node:
    """`x` with some whole rows, or some elements, set to what `op` ignores."""
    kept = other_axes(x.rank, axes) if grower.chance(0.7) else tuple(range(x.rank))
    flags = grower.tensor(Type(i1, tuple(x.shape[axis] for axis in kept)))
    return accy.select(grower.spread(flags, x.shape, kept), x, identity(op, x.format))


def _reduce_masked(grower: Grower, x: Node) -> Node | None:
    if not x.rank:
        return None
    op, axes = grower.combiner(x.format), _some_axes(grower, x)
    return _reduced(grower, masked(grower, x, op, axes), op, axes)


def _centre(grower: Grower, x: Node) -> Node | None:
    """Uses a tensor both before and after its reduction."""
    if not x.rank or x.format is i1:
        return None
    return x - across(grower, x, grower.combiner(x.format), _some_axes(grower, x))


def _softmax(grower: Grower, x: Node) -> Node | None:
    if not x.rank or not x.format.is_float:
        return None
    axes = _some_axes(grower, x)
    powers = grower.keep(accy.exp(x - across(grower, x, "maximum", axes)))
    return powers / across(grower, powers, "add", axes)


def _normalize(grower: Grower, x: Node) -> Node | None:
    if not x.rank or not x.format.is_float:
        return None
    scale = accy.rsqrt(across(grower, x * x, "add", _some_axes(grower, x)) + 1)
    return x * scale * grower.tensor(x.type)


def _first_extreme(grower: Grower, x: Node) -> Node | None:
    if not x.rank or not x.type.size:
        return None
    tensor, axis = named(x, numbered(x.rank)), str(grower.between(0, x.rank - 1))
    with x.trace:
        return plain(tensor.argmax(axis) if grower.chance(0.5) else tensor.argmin(axis))


def cumsum(grower: Grower, x: Node) -> Node | None:
    if not x.rank or x.format is i1:
        return None
    axis = grower.between(0, x.rank - 1)
    return grower.builder.cumsum(x, axis, accumulate=_accumulator(grower, x))


def dot(grower: Grower, x: Node) -> Node | None:
    """Contracts any axes of `x` with another tensor, whose axes are in any order."""
    if not x.rank or x.format is i1:
        return None
    own = (x.rank - 1, *range(x.rank - 1)) if grower.chance(0.5) else grower.axes(x.rank, x.rank)
    summed = min(x.rank, grower.pick((1, 1, 1, 2)))
    paired = own[: summed + grower.pick((0, 0, 1))]
    added = grower.shape(grower.pick((0, 1, 1, 1, 2)))
    extents = (*(x.shape[axis] for axis in paired), *added)
    result = (*(x.shape[axis] for axis in own[summed:]), *added)
    most_products = _MOST_PRODUCTS_PER_ELEMENT * grower.most_elements
    is_quick = x.type.size * math.prod(added) <= most_products
    if not (is_quick and grower.fits(extents) and grower.fits(result)):
        return None
    order = grower.axes(len(extents), len(extents))
    other = grower.tensor(Type(x.format, tuple(extents[axis] for axis in order)))
    sides = [(x, paired), (other, tuple(map(order.index, range(len(paired)))))]
    (a, a_axes), (b, b_axes) = sides if grower.chance(0.7) else sides[::-1]
    contracting, batch = (a_axes[:summed], b_axes[:summed]), (a_axes[summed:], b_axes[summed:])
    return grower.builder.dot_general(a, b, contracting, batch, accumulate=_accumulator(grower, x))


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
