"""Steps that would trigger an unsound rewrite, if the compiler had one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import accy
from accy.ir import FLOATS, FORMATS, INTEGERS, Type, i1, i32
from accy.tensor.positional import Node
from accy.tracing import apply
from properties.ops.operands import special_constants
from properties.programs.generator import ProgramGenerator, Step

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


def _identity(gen: ProgramGenerator, x: Node) -> Node | None:
    """An expression that simplifies over the real numbers, but not in the format."""
    if x.format is i1:
        return None
    return gen.pick((*_OF_NUMBERS, *(_OF_FLOATS if x.format.is_float else ())))(x)


def identities(x: Node) -> list[Node]:
    """Every such expression that applies to both integers and floats."""
    return [trigger(x) for trigger in _OF_NUMBERS]


def _with_constant(gen: ProgramGenerator, x: Node) -> Node | None:
    if x.format is i1:
        return None
    name = gen.pick(("add", "sub", "mul", "mul", "div", "div", "rem", "minimum", "maximum"))
    operands = x, gen.pick(special_constants(x.format))
    return apply(name, *(operands if gen.chance(0.8) else operands[::-1]))


def _cast_chain(gen: ProgramGenerator, x: Node) -> Node:
    """Through a narrower format and back, or on to a third."""
    narrower = [each for each in FORMATS.values() if 1 < each.bits < x.format.bits]
    alike = [each for each in narrower if each.is_float == x.format.is_float]
    through = gen.pick(alike if alike and gen.chance(0.8) else (*FLOATS, *INTEGERS))
    return x.astype(through).astype(x.format if gen.chance(0.7) else gen.format())


def _product_then_sum(gen: ProgramGenerator, x: Node) -> Node | None:
    """Fusing it skips a rounding; keeping it wider skips an overflow or a wrap."""
    if x.format is i1:
        return None
    factor = gen.tensor(x.type)
    if gen.chance(0.3):
        wider = [each for each in FORMATS.values() if each.holds(x.format)]
        return (x * factor).astype(gen.pick(wider))
    # Where it may be fused, this sum is its own rounding error, and any value of it is as good.
    if gen.chance(0.4) and gen.recipe.math.isdisjoint({"contract", "excess"}):
        return x * factor + -x * factor
    return apply(gen.pick(("add", "sub")), *gen.shuffled([x * factor, gen.tensor(x.type)]))


def _identity_matrix(gen: ProgramGenerator, x: Node) -> Node | None:
    if not x.rank or x.format is i1 or x.shape[-1] > _MOST_IDENTITY_SIDE:
        return None
    eye = gen.builder.constant(np.eye(x.shape[-1]).astype(x.format.dtype))
    return gen.builder.dot_general(x, eye, ((x.rank - 1,), (0,)))


def _near_twins(gen: ProgramGenerator, x: Node) -> Node:
    """Two ops that differ only in an attribute, in the order of operands, or in a zero's sign."""
    other = gen.partner(x)
    pairs: list[Callable[[], tuple[Node, Node]]] = [lambda: (x < other, other < x)]
    if x.format.is_float:
        pairs += [
            lambda: (x * 0.0, x * -0.0),
            lambda: (x - other, other - x),
            lambda: (x * other, apply("mul", x, other, rounding="up")),
        ]
    if x.rank:
        fill = gen.tensor(Type(x.format))
        none, one = (0,) * x.rank, (1, *[0] * (x.rank - 1))
        pad = gen.builder.pad
        pairs += [lambda: (pad(x, fill, one, none), pad(x, fill, none, one))]
    first, second = gen.pick(pairs)()
    gen.tensors.append(first)
    return second


STEPS = (
    Step(_identity, 1.2),
    Step(_with_constant, 1),
    Step(_cast_chain, 0.8),
    Step(_product_then_sum, 1),
    Step(_identity_matrix, 0.15),
    Step(_near_twins, 0.4),
)
