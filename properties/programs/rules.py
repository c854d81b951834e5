"""Openings that put the transforms' rules to work, a few at a time and straight on the inputs.

There the values are exact, so that a tie is certain, and no other op can hide a wrong rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from accy.ir import SCALAR_OPS, Type, f32, i32
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.positional import Node
from accy.tracing import apply
from properties.programs import calls, elementwise, loops, movement, sums
from properties.programs.grower import Grower
from properties.programs.openings import Opening

_Grow: TypeAlias = Callable[[Grower, Node], Node | None]

_AT_A_TIME = 4


def _scalar(name: str, grower: Grower, x: Node) -> Node:
    x = x if x.format in SCALAR_OPS[name].formats else x.astype(f32)
    others = [grower.builder.input(x.format, x.shape) for _ in range(SCALAR_OPS[name].arity - 1)]
    return apply(name, abs(x) + 0.5 if name in elementwise.FOR_POSITIVES else x, *others)


def _reduce(op: Combiner, grower: Grower, x: Node) -> Node:
    init = grower.source(Type(x.format)) if grower.chance(0.3) else identity(op, x.format)
    return grower.builder.reduce(x, op, init, grower.axes(x.rank, grower.between(1, 2)))


def _strays(grower: Grower, extent: int) -> Node:
    """Indices that repeat, and of which some are past either end."""
    return grower.builder.input(i32, (7,)) * 3 % (extent + 4) - 2


def _gather(grower: Grower, x: Node) -> Node:
    axis = grower.between(0, x.rank - 1)
    return grower.builder.gather(x, _strays(grower, x.shape[axis]), axis)


def _scatter(op: Combiner | Literal["replace"], grower: Grower, x: Node) -> Node:
    indices = _strays(grower, x.shape[0])
    updates = grower.builder.input(x.format, (*indices.shape, *x.shape[1:]))
    return grower.builder.scatter(x, indices, updates, op=op)


def _branch(grower: Grower, x: Node) -> Node:
    """Members of a batch go different ways, to results that differ."""
    flag = grower.builder.reduce(x, "add", 0, tuple(range(x.rank))) > 0
    chosen: Node = grower.builder.cond(flag, lambda: x * x, lambda: -x)
    return chosen


def _saturate(grower: Grower, x: Node) -> Node:
    return (x * 200).astype("f8e4m3", saturate=True).astype(x.format)


def _fan(grower: Grower, grows: Sequence[_Grow]) -> Node:
    """Each of `grows` on an input of its own. Equal sides let a wrong axis through."""
    results = []
    for grow in grows:
        shape = grower.pick(((3, 3), (2, 5), (4, 3), (3, 2, 3)))
        x = grower.builder.input(grower.recipe.formats[0], shape)
        with grower.only(x):
            made = grow(grower, x)
        results.append(x if made is None else made)
    grower.tensors += results[:-1]
    return results[-1]


_SMOOTH = [row for row in SCALAR_OPS.values() if f32 in row.formats and not row.predicate]
_COMBINERS: tuple[Combiner, ...] = ("add", "mul", "maximum", "minimum")
_OF_SCALARS: list[_Grow] = [partial(_scalar, row.name) for row in _SMOOTH]
_OF_TENSORS: list[_Grow] = [
    *(partial(_reduce, op) for op in _COMBINERS),
    partial(_scatter, "replace"),
    *(partial(_scatter, op) for op in _COMBINERS[:3]),
    *(_gather, _saturate, elementwise.select, elementwise.stop_gradient),
    *(movement.transpose, movement.reshape, movement.broadcast, movement.strided_slice),
    *(movement.reverse, movement.pad, movement.concatenate, movement.dynamic_window),
    *(sums.cumsum, sums.dot, loops.scan, loops.cond),
    *(loops.iterate, calls.custom_call, elementwise.bitcast, sums.dot),
    # A `while` turns `grad` into `jvp` for all that share its program.
    *(loops.while_loop, loops.rotate, _branch, loops.scan),
]


def _fans(grows: Sequence[_Grow]) -> list[Callable[[Grower], Node]]:
    starts = range(0, len(grows), _AT_A_TIME)
    return [partial(_fan, grows=grows[start : start + _AT_A_TIME]) for start in starts]


# A gradient goes through the forward rules too. Elementwise ops share one batching rule.
RULES = (
    *(
        Opening(fan, 0, transforms=(("grad",),), fixed_share=0)
        for fan in _fans(_OF_TENSORS) + _fans(_OF_SCALARS)
    ),
    *(Opening(fan, 0, transforms=(("vmap",),)) for fan in _fans(_OF_TENSORS)),
)
