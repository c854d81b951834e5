"""Templates that test the transforms' rules, a few at a time and directly on the inputs.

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
from properties.programs import calls, elementwise, loops, movement, reductions
from properties.programs.generator import ProgramGenerator
from properties.programs.templates import Template

_Apply: TypeAlias = Callable[[ProgramGenerator, Node], Node | None]

_AT_A_TIME = 4


def _scalar(name: str, gen: ProgramGenerator, x: Node) -> Node:
    x = x if x.format in SCALAR_OPS[name].formats else x.astype(f32)
    others = [gen.builder.input(x.format, x.shape) for _ in range(SCALAR_OPS[name].arity - 1)]
    return apply(name, abs(x) + 0.5 if name in elementwise.FOR_POSITIVES else x, *others)


def _reduce(op: Combiner, gen: ProgramGenerator, x: Node) -> Node:
    init = gen.source(Type(x.format)) if gen.chance(0.3) else identity(op, x.format)
    return gen.builder.reduce(x, op, init, gen.axes(x.rank, gen.between(1, 2)))


def _out_of_range_indices(gen: ProgramGenerator, extent: int) -> Node:
    """Indices that repeat, and of which some are past either end."""
    return gen.builder.input(i32, (7,)) * 3 % (extent + 4) - 2


def _gather(gen: ProgramGenerator, x: Node) -> Node:
    axis = gen.between(0, x.rank - 1)
    return gen.builder.gather(x, _out_of_range_indices(gen, x.shape[axis]), axis)


def _scatter(op: Combiner | Literal["replace"], gen: ProgramGenerator, x: Node) -> Node:
    indices = _out_of_range_indices(gen, x.shape[0])
    updates = gen.builder.input(x.format, (*indices.shape, *x.shape[1:]))
    return gen.builder.scatter(x, indices, updates, op=op)


def _branch(gen: ProgramGenerator, x: Node) -> Node:
    """Members of a batch go different ways, to results that differ."""
    flag = gen.builder.reduce(x, "add", 0, tuple(range(x.rank))) > 0
    chosen: Node = gen.builder.cond(flag, lambda: x * x, lambda: -x)
    return chosen


def _saturate(gen: ProgramGenerator, x: Node) -> Node:
    return (x * 200).astype("f8e4m3", saturate=True).astype(x.format)


def _side_by_side(gen: ProgramGenerator, steps: Sequence[_Apply]) -> Node:
    """Apply each of `steps` to its own input. A square shape could hide a wrong axis."""
    results = []
    for grow in steps:
        shape = gen.pick(((3, 3), (2, 5), (4, 3), (3, 2, 3)))
        x = gen.builder.input(gen.recipe.formats[0], shape)
        with gen.only(x):
            made = grow(gen, x)
        results.append(x if made is None else made)
    gen.tensors += results[:-1]
    return results[-1]


_SMOOTH = [row for row in SCALAR_OPS.values() if f32 in row.formats and not row.predicate]
_COMBINERS: tuple[Combiner, ...] = ("add", "mul", "maximum", "minimum")
_OF_SCALARS: list[_Apply] = [partial(_scalar, row.name) for row in _SMOOTH]
_OF_TENSORS: list[_Apply] = [
    *(partial(_reduce, op) for op in _COMBINERS),
    partial(_scatter, "replace"),
    *(partial(_scatter, op) for op in _COMBINERS[:3]),
    *(_gather, _saturate, elementwise.select, elementwise.stop_gradient),
    *(movement.transpose, movement.reshape, movement.broadcast, movement.strided_slice),
    *(movement.reverse, movement.pad, movement.concatenate, movement.dynamic_window),
    *(reductions.cumsum, reductions.dot, loops.scan, loops.cond),
    *(loops.iterate, calls.custom_call, elementwise.bitcast, reductions.dot),
    # A `while` turns `grad` into `jvp` for all that share its program.
    *(loops.while_loop, loops.rotate, _branch, loops.scan),
]


def _in_groups(steps: Sequence[_Apply]) -> list[Callable[[ProgramGenerator], Node]]:
    starts = range(0, len(steps), _AT_A_TIME)
    return [partial(_side_by_side, steps=steps[start : start + _AT_A_TIME]) for start in starts]


# A gradient goes through the forward rules too. Elementwise ops share one batching rule.
RULES = (
    *(
        Template(start, 0, transforms=(("grad",),), fixed_share=0)
        for start in _in_groups(_OF_TENSORS) + _in_groups(_OF_SCALARS)
    ),
    *(Template(start, 0, transforms=(("vmap",),)) for start in _in_groups(_OF_TENSORS)),
)
