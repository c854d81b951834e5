"""Steps that invite a rewrite which would change some bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import accy
from accy.ir import FLOATS, FORMATS, INTEGERS, Type, i1, i32
from accy.tensor.positional import Node
from accy.tracing import apply
from properties.ops.operands import inviting
from properties.programs.grower import Grower, Step

_MOST_IDENTITY_SIDE = 65

_OF_NUMBERS: tuple[Callable[[Node], Node], ...] = (
    lambda x: x * 0,
    lambda x: x + 0,
    lambda x: 0 - x,
    lambda x: x - x,
    lambda x: x == x,
    lambda x: apply("div", x, x),
    lambda x: apply("div", x, 41),
    lambda x: (x + 3) - 3,
    lambda x: (x + 100) + 3,
    lambda x: x + 1 > x,
    lambda x: ~(x < 1),
    lambda x: accy.select(x > 1, x, 1),
    lambda x: x * x < 0,
    lambda x: x.astype(i32).astype(i1),
)
_OF_FLOATS: tuple[Callable[[Node], Node], ...] = (
    lambda x: accy.log(accy.exp(x)),
    lambda x: accy.sqrt(x * x),
    lambda x: 1 / (1 / x),
    lambda x: accy.pow(x, 0.5),
    lambda x: accy.pow(x, 5),
)


def _identity(grower: Grower, x: Node) -> Node | None:
    """What is true of real numbers, but not of the format's."""
    if x.format is i1:
        return None
    return grower.pick((*_OF_NUMBERS, *(_OF_FLOATS if x.format.is_float else ())))(x)


def identities(x: Node) -> list[Node]:
    """All of those that any format of numbers has."""
    return [lure(x) for lure in _OF_NUMBERS]


def _with_constant(grower: Grower, x: Node) -> Node | None:
    if x.format is i1:
        return None
    name = grower.pick(("add", "sub", "mul", "mul", "div", "div", "rem", "minimum", "maximum"))
    operands = x, grower.pick(inviting(x.format))
    return apply(name, *(operands if grower.chance(0.8) else operands[::-1]))


def _cast_chain(grower: Grower, x: Node) -> Node:
    """Through a narrower format and back, or on to a third."""
    narrower = [each for each in FORMATS.values() if 1 < each.bits < x.format.bits]
    alike = [each for each in narrower if each.is_float == x.format.is_float]
    through = grower.pick(alike if alike and grower.chance(0.8) else (*FLOATS, *INTEGERS))
    return x.astype(through).astype(x.format if grower.chance(0.7) else grower.format())


def _product_then_sum(grower: Grower, x: Node) -> Node | None:
    """Fusing it skips a rounding; keeping it wider skips an overflow or a wrap."""
    if x.format is i1:
        return None
    factor = grower.tensor(x.type)
    if grower.chance(0.3):
        wider = [each for each in FORMATS.values() if each.holds(x.format)]
        return (x * factor).astype(grower.pick(wider))
    # Where it may be fused, this sum is its own rounding error, and any value of it is as good.
    if grower.chance(0.4) and grower.recipe.math.isdisjoint({"contract", "excess"}):
        return x * factor + -x * factor
    return apply(grower.pick(("add", "sub")), *grower.shuffled([x * factor, grower.tensor(x.type)]))


def _identity_matrix(grower: Grower, x: Node) -> Node | None:
    if not x.rank or x.format is i1 or x.shape[-1] > _MOST_IDENTITY_SIDE:
        return None
    eye = grower.builder.constant(np.eye(x.shape[-1]).astype(x.format.dtype))
    return grower.builder.dot_general(x, eye, ((x.rank - 1,), (0,)))


def _near_twins(grower: Grower, x: Node) -> Node:
    """Two ops that differ only in an attribute, in the order of operands, or in a zero's sign."""
    other = grower.partner(x)
    pairs: list[Callable[[], tuple[Node, Node]]] = [lambda: (x < other, other < x)]
    if x.format.is_float:
        pairs += [
            lambda: (x * 0.0, x * -0.0),
            lambda: (x - other, other - x),
            lambda: (x * other, apply("mul", x, other, rounding="up")),
        ]
    if x.rank:
        fill = grower.tensor(Type(x.format))
        none, one = (0,) * x.rank, (1, *[0] * (x.rank - 1))
        pad = grower.builder.pad
        pairs += [lambda: (pad(x, fill, one, none), pad(x, fill, none, one))]
    first, second = grower.pick(pairs)()
    grower.tensors.append(first)
    return second


STEPS = (
    Step(_identity, 1.2),
    Step(_with_constant, 1),
    Step(_cast_chain, 0.8),
    Step(_product_then_sum, 1),
    Step(_identity_matrix, 0.15),
    Step(_near_twins, 0.4),
)
