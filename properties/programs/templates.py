"""Program templates. Most start with an op that random generation would seldom reach."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import accy
from accy.ir import Format, Shape, bf16, f16, f32, f64, i1, i32, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.positional import Node
from properties.inputs import INPUT_KINDS
from properties.programs import movement, reductions, rewrite_triggers, windows
from properties.programs.generator import ProgramGenerator
from properties.transforms import Name

_Kinds: TypeAlias = tuple[tuple[str, ...], ...]
_Chains: TypeAlias = tuple[tuple[Name, ...], ...]

_SCALED, _EXACT, _SPECIAL = ("scaled",), ("small_integers",), ("one_special", "edges")
_OTHER = tuple(kind for kind in INPUT_KINDS if kind not in _SCALED + _EXACT + _SPECIAL)
_EVERY_SORT = (_SCALED, _EXACT, _SPECIAL, _OTHER)
_FOR_COSTLY = (_SCALED, _EXACT, _SPECIAL + _OTHER)
# A long sum of both signs cancels, and leaves a bound that is as large as its value.
_FOR_LONG_SUMS = (("positive", "sparse"), _EXACT, _SPECIAL + _OTHER)
_EXTREMES: tuple[Combiner, ...] = ("maximum", "minimum")


@dataclass(frozen=True)
class Template:
    """How a program starts. At most `most_steps` random steps follow `start`.

    Its program is also granted one of `freedoms`, goes through one chain of `transforms`, and has
    inputs of one kind from each of `kinds`.
    """

    start: Callable[[ProgramGenerator], Node]
    most_steps: int
    kinds: _Kinds = _EVERY_SORT
    freedoms: tuple[str, ...] = ("strict",)
    transforms: _Chains = ((),)
    fixed_share: float = 0.3  # of the inputs, which a transform leaves alone


def _input(gen: ProgramGenerator, *shape: int, format: Format | None = None) -> Node:
    return gen.builder.input(format or gen.recipe.formats[0], shape)


def _number(gen: ProgramGenerator) -> Format:
    format = gen.recipe.formats[0]
    return i32 if format is i1 else format


def _around(gen: ProgramGenerator, *thresholds: int) -> int:
    return gen.pick(thresholds) + gen.pick((-1, 0, 1, 1, 3))


def _either_way(gen: ProgramGenerator, rows: int, length: int) -> tuple[Shape, int]:
    """A shape of so many rows, which lie along memory or across it; and their axis."""
    if rows == 1:
        return (length,), 0
    return ((rows, length), 1) if gen.chance(0.65) else ((length, rows), 0)


def _any_tensor(gen: ProgramGenerator) -> Node:
    return _input(gen, *gen.shape(gen.pick((0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4))))


def _wide(gen: ProgramGenerator) -> Node:
    """Enough elements for several blocks, and for vectors on a GPU."""
    rows, size = gen.pick((1, 1, 2, 3, 8, 33, 64)), _around(gen, 4100, 4200, 4608)
    x = _input(gen, *_either_way(gen, rows, -(-size // rows))[0])
    gen.most_elements = 2 * x.type.size
    return x


def _transposed(gen: ProgramGenerator) -> Node:
    """A transpose that is large enough for the tiled schedule."""
    sides = [_around(gen, 17, 32, 32, 64, 128), _around(gen, 17, 32, 48)]
    x = _input(gen, *gen.pick(((), (), (2,))), *gen.shuffled(sides))
    gen.most_elements = max(gen.most_elements, x.type.size)
    transposed = gen.builder.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
    return accy.maximum(transposed, gen.source(transposed.type)) if gen.chance(0.6) else transposed


def _long_rows(gen: ProgramGenerator, lengths: Shape) -> Node:
    """Rows that take several warps or, at the longest, are reduced in pieces."""
    length = _around(gen, *lengths)
    rows = gen.pick((1, 1, 2) if length > 4000 else (1, 2, 3, 5, 9))
    shape, axis = _either_way(gen, rows, length)
    x = _input(gen, *shape, format=_number(gen))
    if gen.chance(0.3):
        x = accy.exp(x) if x.format.is_float and length < 5000 else x + 1
    op = gen.combiner(x.format)
    init = 5 if gen.chance(0.3) else identity(op, x.format)
    reduced = gen.builder.reduce(reductions.near_one(x, op, (axis,)), op, init, (axis,))
    if length < 5000 and gen.chance(0.3):
        return x - gen.spread(gen.keep(reduced), shape, other_axes(x.rank, [axis]))
    return reduced


def _extremes(gen: ProgramGenerator, lengths: Shape) -> Node:
    """Maxima and minima of long rows: with one NaN among numbers, and with only infinities.

    Beside them is a count, which is exact at any length, from an `init` that must enter once.
    """
    builder, format = gen.builder, gen.pick((f32, f32, f32, f16, bf16, f64))
    length = _around(gen, *lengths)
    shape, axis = _either_way(gen, 2 if length > 4000 else gen.pick((2, 3, 5)), length)
    x = _input(gen, *shape, format=format)
    is_odd_one = builder.iota(i32, shape, axis) == gen.between(0, length - 1)
    first, second = gen.shuffled(_EXTREMES)
    with_nan = accy.select(is_odd_one & (x > 0), math.nan, x)
    gen.tensors.append(builder.reduce(with_nan, first, identity(first, format), (axis,)))
    gen.tensors.append(builder.reduce((x > 0).astype(i32), "add", 5, (axis,)))
    rows = reductions.masked(gen, x, second, (axis,))
    return builder.reduce(rows, second, identity(second, format), (axis,))


def _long_scan(gen: ProgramGenerator, lengths: Shape) -> Node:
    """Running sums over several warps or, at the longest, over blocks that look back."""
    length = _around(gen, *lengths)
    shape, axis = _either_way(gen, gen.pick((1, 1, 2) if length > 8000 else (1, 3)), length)
    return gen.builder.cumsum(_input(gen, *shape, format=_number(gen)), axis)


def _matmul(gen: ProgramGenerator) -> Node:
    """A matmul of more than one tile, or of more steps than there are stages of copies."""
    format = gen.pick((f32, f32, f16, bf16, _number(gen)))
    sides = (4, 8, 16), (8, 16, 32), (32, 64, 64, 128)
    m, n, terms = gen.shuffled([_around(gen, *each) for each in sides])
    (a_shape, a_axis), (b_shape, b_axis) = (_either_way(gen, side, terms) for side in (m, n))
    a, b = _input(gen, *a_shape, format=format), _input(gen, *b_shape, format=format)
    gen.most_elements = max(gen.most_elements, m * n)
    return gen.builder.dot_general(a, b, ((a_axis,), (b_axis,)))


def _attention(gen: ProgramGenerator, lengths: Shape) -> Node:
    """In its usual spellings, with rows that fit shared memory or go a chunk at a time."""
    builder, format = gen.builder, gen.pick((f32, f32, f32, f32, f16, bf16, f64))
    batch = gen.pick(((), (), (), (2,)))
    queries, depth, width = gen.shuffled(
        [gen.pick(each) for each in ((2, 3, 4), (3, 5, 8), (8, 17, 33))]
    )
    keys = _around(gen, *lengths)
    q, k, v = (
        _input(gen, *batch, *shape, format=format)
        for shape in ((queries, depth), (keys, depth), (keys, width))
    )
    row, column, shared = len(batch), len(batch) + 1, (range(len(batch)),) * 2
    scores = builder.dot_general(q, k, ((column,), (column,)), shared) * 0.25
    if gen.chance(0.3):
        rows, columns = (builder.iota(i32, scores.shape, axis) for axis in (row, column))
        is_seen = columns <= rows if gen.chance(0.5) else columns >= keys - 1 - rows
        scores = accy.select(is_seen, scores, -math.inf)
    powers = accy.exp(scores - reductions.across(gen, scores, "maximum", (column,)))
    if gen.chance(0.7):
        weights = powers / reductions.across(gen, powers, "add", (column,))
        return builder.dot_general(weights, v, ((column,), (row,)), shared)
    mixed = builder.dot_general(powers, v, ((column,), (row,)), shared)
    totals = builder.reduce(powers, "add", 0, (column,))
    return mixed / gen.spread(totals, mixed.shape, range(column))


def _kernel_chain(gen: ProgramGenerator) -> Node:
    """Kernels in a row with results of one size, so that buffers are used again.

    Each reads its input in another order than it writes.
    """
    side = gen.pick((3, 5, 8, 17, 33))
    return _chained(gen, _input(gen, side, side, format=_number(gen)))


def _recurrence(gen: ProgramGenerator) -> Node:
    """A loop of several kernels. Only the first reads a result from outside, on every trip."""
    builder, format, side = gen.builder, _number(gen), gen.between(2, 4)
    weights = builder.cumsum(_input(gen, side, side, format=format), 0)

    def step(state: Node, row: Node) -> tuple[Node, Node]:
        state = accy.minimum(_chained(gen, state + weights), 3) - row
        return state, state

    init, xs = (_input(gen, *rows, side, side, format=format) for rows in ((), (3,)))
    states: Node = builder.scan(step, init, xs, reverse=gen.chance(0.5))[1]
    return states


def _chained(gen: ProgramGenerator, x: Node) -> Node:
    for _ in range(3):
        moved = gen.pick((movement.transpose, movement.reverse))(gen, x)
        x = gen.builder.cumsum(moved, gen.between(0, 1))
    return x


def _large_offsets(gen: ProgramGenerator) -> Node:
    """Read a few rows at offsets above 16 bits. Wider offsets are too costly to test."""
    rows, stride = gen.pick(((70, 1024), (263, 257), (2200, 31)))
    x = _input(gen, rows, stride)
    if gen.chance(0.5):
        return gen.builder.slice(x, (rows - 2, 0), (rows, stride))
    return gen.builder.gather(x, rows - 1 - (_input(gen, 3, format=i32) & 3))


def _rewrite_triggers(gen: ProgramGenerator) -> Node:
    """Every false identity and each view of a view, so that no run misses one."""
    format = gen.pick((f32, f32, f16, f64, _number(gen)))
    x = _input(gen, _around(gen, 32, 64), format=format)
    gen.tensors += rewrite_triggers.identities(x)
    gen.tensors += movement.views_of_views(gen, _input(gen, 3, 3, 3, format=format))
    return x


def _collisions(gen: ProgramGenerator) -> Node:
    """Many updates to few places."""
    format, count = _number(gen), _around(gen, 8, 32, 256)
    rest = gen.pick(((), (), (3,)))
    x, updates = (_input(gen, n, *rest, format=format) for n in (gen.between(1, 5), count))
    indices = _input(gen, count, format=i32)
    if gen.chance(0.25):
        return gen.builder.scatter(x, indices, updates)
    return gen.builder.scatter(x, indices, updates, op=gen.combiner(format))


_SINGLE: _Chains = (("grad",), ("jvp",), ("vmap",))
_COMPOSED: _Chains = (
    *(("grad", "vmap"), ("vmap", "grad"), ("grad", "jvp"), ("grad", "grad")),
    *(("jvp", "vmap"), ("vmap", "vmap"), ("jvp", "grad")),
)
ANY = Template(_any_tensor, 9, transforms=(*[()] * 32, *_SINGLE * 4, *_COMPOSED))
_USUAL = (
    Template(_wide, 5),
    Template(_transposed, 4),
    Template(partial(_long_rows, lengths=(256, 512, 1024, 2048, 4096)), 3, _FOR_LONG_SUMS),
    Template(_collisions, 4),
)
# Batches take these in turn, so that a short run has all of them.
AIMED = (
    *_USUAL,
    Template(partial(_long_rows, lengths=(32_770,)), 2, _FOR_LONG_SUMS),
    Template(_matmul, 3, _FOR_COSTLY, freedoms=("strict", "strict", "tf32")),
    Template(partial(_long_scan, lengths=(32, 128, 512, 1024)), 3),
    Template(_kernel_chain, 2),
    Template(partial(_extremes, lengths=(512, 1024)), 1),
    Template(partial(_attention, lengths=(8, 32, 64, 160)), 1, _FOR_COSTLY),
    *_USUAL,
    Template(partial(_long_scan, lengths=(8194, 12_288)), 1, _FOR_LONG_SUMS),
    Template(_large_offsets, 3),
    Template(partial(_extremes, lengths=(32_770,)), 0, _FOR_COSTLY),
    Template(_recurrence, 1, _FOR_COSTLY),
    Template(_matmul, 3, _FOR_COSTLY),
    Template(_rewrite_triggers, 0),
    *_USUAL[1:],
    Template(partial(_attention, lengths=(162, 192)), 1, _FOR_COSTLY, freedoms=("rescale",)),
    Template(windows.convolutions, 2, _FOR_COSTLY),
    Template(windows.small_windows, 2, _FOR_COSTLY, transforms=((), (), ("grad",))),
    Template(windows.kernel_gradient, 0, _FOR_LONG_SUMS[:2]),
)
