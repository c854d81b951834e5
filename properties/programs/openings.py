"""How a program starts: from any tensor, or aimed at a schedule that chance would seldom reach."""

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
from properties.programs import lures, movement, sums
from properties.programs.grower import Grower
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
class Opening:
    """At most `most_steps` follow it.

    Its program is also granted one of `freedoms`, goes through one chain of `transforms`, and has
    inputs of one kind from each of `kinds`.
    """

    start: Callable[[Grower], Node]
    most_steps: int
    kinds: _Kinds = _EVERY_SORT
    freedoms: tuple[str, ...] = ("strict",)
    transforms: _Chains = ((),)
    fixed_share: float = 0.3  # of the inputs, which a transform leaves alone


def _input(grower: Grower, *shape: int, format: Format | None = None) -> Node:
    return grower.builder.input(format or grower.recipe.formats[0], shape)


def _number(grower: Grower) -> Format:
    format = grower.recipe.formats[0]
    return i32 if format is i1 else format


def _around(grower: Grower, *thresholds: int) -> int:
    return grower.pick(thresholds) + grower.pick((-1, 0, 1, 1, 3))


def _either_way(grower: Grower, rows: int, length: int) -> tuple[Shape, int]:
    """A shape of so many rows, which lie along memory or across it; and their axis."""
    if rows == 1:
        return (length,), 0
    return ((rows, length), 1) if grower.chance(0.65) else ((length, rows), 0)


def _any_tensor(grower: Grower) -> Node:
    return _input(grower, *grower.shape(grower.pick((0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4))))


def _wide(grower: Grower) -> Node:
    """Enough elements for several blocks, and for vectors on a GPU."""
    rows, size = grower.pick((1, 1, 2, 3, 8, 33, 64)), _around(grower, 4100, 4200, 4608)
    x = _input(grower, *_either_way(grower, rows, -(-size // rows))[0])
    grower.most_elements = 2 * x.type.size
    return x


def _crossed(grower: Grower) -> Node:
    """A transpose with sides long enough to be turned in tiles."""
    sides = [_around(grower, 17, 32, 32, 64, 128), _around(grower, 17, 32, 48)]
    x = _input(grower, *grower.pick(((), (), (2,))), *grower.shuffled(sides))
    grower.most_elements = max(grower.most_elements, x.type.size)
    turned = grower.builder.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
    return accy.maximum(turned, grower.source(turned.type)) if grower.chance(0.6) else turned


def _long_rows(grower: Grower, lengths: Shape) -> Node:
    """Rows that take several warps or, at the longest, are reduced in pieces."""
    length = _around(grower, *lengths)
    rows = grower.pick((1, 1, 2) if length > 4000 else (1, 2, 3, 5, 9))
    shape, axis = _either_way(grower, rows, length)
    x = _input(grower, *shape, format=_number(grower))
    if grower.chance(0.3):
        x = accy.exp(x) if x.format.is_float and length < 5000 else x + 1
    op = grower.combiner(x.format)
    init = 5 if grower.chance(0.3) else identity(op, x.format)
    reduced = grower.builder.reduce(sums.tamed(x, op, (axis,)), op, init, (axis,))
    if length < 5000 and grower.chance(0.3):
        return x - grower.spread(grower.keep(reduced), shape, other_axes(x.rank, [axis]))
    return reduced


def _extremes(grower: Grower, lengths: Shape) -> Node:
    """The ends of long rows: with one NaN among many numbers, and with nothing but infinities.

    Beside them is a count, which is exact at any length, from an `init` that must enter once.
    """
    builder, format = grower.builder, grower.pick((f32, f32, f32, f16, bf16, f64))
    length = _around(grower, *lengths)
    shape, axis = _either_way(grower, 2 if length > 4000 else grower.pick((2, 3, 5)), length)
    x = _input(grower, *shape, format=format)
    is_odd_one = builder.iota(i32, shape, axis) == grower.between(0, length - 1)
    first, second = grower.shuffled(_EXTREMES)
    with_nan = accy.select(is_odd_one & (x > 0), math.nan, x)
    grower.tensors.append(builder.reduce(with_nan, first, identity(first, format), (axis,)))
    grower.tensors.append(builder.reduce((x > 0).astype(i32), "add", 5, (axis,)))
    rows = sums.masked(grower, x, second, (axis,))
    return builder.reduce(rows, second, identity(second, format), (axis,))


def _long_scan(grower: Grower, lengths: Shape) -> Node:
    """Running sums over several warps or, at the longest, over blocks that look back."""
    length = _around(grower, *lengths)
    shape, axis = _either_way(grower, grower.pick((1, 1, 2) if length > 8000 else (1, 3)), length)
    return grower.builder.cumsum(_input(grower, *shape, format=_number(grower)), axis)


def _product(grower: Grower) -> Node:
    """A product of more than one tile, or of more steps than there are stages of copies."""
    format = grower.pick((f32, f32, f16, bf16, _number(grower)))
    sides = (4, 8, 16), (8, 16, 32), (32, 64, 64, 128)
    m, n, terms = grower.shuffled([_around(grower, *each) for each in sides])
    (a_shape, a_axis), (b_shape, b_axis) = (_either_way(grower, side, terms) for side in (m, n))
    a, b = _input(grower, *a_shape, format=format), _input(grower, *b_shape, format=format)
    grower.most_elements = max(grower.most_elements, m * n)
    return grower.builder.dot_general(a, b, ((a_axis,), (b_axis,)))


def _attention(grower: Grower, lengths: Shape) -> Node:
    """In its usual spellings, with rows that fit shared memory or go a chunk at a time."""
    builder, format = grower.builder, grower.pick((f32, f32, f32, f32, f16, bf16, f64))
    batch = grower.pick(((), (), (), (2,)))
    queries, depth, width = grower.shuffled(
        [grower.pick(each) for each in ((2, 3, 4), (3, 5, 8), (8, 17, 33))]
    )
    keys = _around(grower, *lengths)
    q, k, v = (
        _input(grower, *batch, *shape, format=format)
        for shape in ((queries, depth), (keys, depth), (keys, width))
    )
    row, column, shared = len(batch), len(batch) + 1, (range(len(batch)),) * 2
    scores = builder.dot_general(q, k, ((column,), (column,)), shared) * 0.25
    if grower.chance(0.3):
        rows, columns = (builder.iota(i32, scores.shape, axis) for axis in (row, column))
        is_seen = columns <= rows if grower.chance(0.5) else columns >= keys - 1 - rows
        scores = accy.select(is_seen, scores, -math.inf)
    powers = accy.exp(scores - sums.across(grower, scores, "maximum", (column,)))
    if grower.chance(0.7):
        weights = powers / sums.across(grower, powers, "add", (column,))
        return builder.dot_general(weights, v, ((column,), (row,)), shared)
    mixed = builder.dot_general(powers, v, ((column,), (row,)), shared)
    totals = builder.reduce(powers, "add", 0, (column,))
    return mixed / grower.spread(totals, mixed.shape, range(column))


def _relay(grower: Grower) -> Node:
    """Kernels in a row with results of one size, so that buffers are used again.

    Each reads its input in another order than it writes.
    """
    side = grower.pick((3, 5, 8, 17, 33))
    return _relayed(grower, _input(grower, side, side, format=_number(grower)))


def _recurrence(grower: Grower) -> Node:
    """A loop of several kernels. Only the first reads a result from outside, on every trip."""
    builder, format, side = grower.builder, _number(grower), grower.between(2, 4)
    weights = builder.cumsum(_input(grower, side, side, format=format), 0)

    def step(state: Node, row: Node) -> tuple[Node, Node]:
        state = accy.minimum(_relayed(grower, state + weights), 3) - row
        return state, state

    init, xs = (_input(grower, *rows, side, side, format=format) for rows in ((), (3,)))
    states: Node = builder.scan(step, init, xs, reverse=grower.chance(0.5))[1]
    return states


def _relayed(grower: Grower, x: Node) -> Node:
    for _ in range(3):
        moved = grower.pick((movement.transpose, movement.reverse))(grower, x)
        x = grower.builder.cumsum(moved, grower.between(0, 1))
    return x


def _far(grower: Grower) -> Node:
    """A few rows from past where a 16-bit offset wraps. Wider ones are too costly to reach."""
    rows, stride = grower.pick(((70, 1024), (263, 257), (2200, 31)))
    x = _input(grower, rows, stride)
    if grower.chance(0.5):
        return grower.builder.slice(x, (rows - 2, 0), (rows, stride))
    return grower.builder.gather(x, rows - 1 - (_input(grower, 3, format=i32) & 3))


def _tempting(grower: Grower) -> Node:
    """Every false identity, and each view taken twice: chance would leave some out of a run."""
    format = grower.pick((f32, f32, f16, f64, _number(grower)))
    x = _input(grower, _around(grower, 32, 64), format=format)
    grower.tensors += lures.identities(x)
    grower.tensors += movement.views_of_views(grower, _input(grower, 3, 3, 3, format=format))
    return x


def _collisions(grower: Grower) -> Node:
    """Many updates to few places."""
    format, count = _number(grower), _around(grower, 8, 32, 256)
    rest = grower.pick(((), (), (3,)))
    x, updates = (_input(grower, n, *rest, format=format) for n in (grower.between(1, 5), count))
    indices = _input(grower, count, format=i32)
    if grower.chance(0.25):
        return grower.builder.scatter(x, indices, updates)
    return grower.builder.scatter(x, indices, updates, op=grower.combiner(format))


_SINGLE: _Chains = (("grad",), ("jvp",), ("vmap",))
_COMPOSED: _Chains = (
    *(("grad", "vmap"), ("vmap", "grad"), ("grad", "jvp"), ("grad", "grad")),
    *(("jvp", "vmap"), ("vmap", "vmap"), ("jvp", "grad")),
)
ANY = Opening(_any_tensor, 9, transforms=(*[()] * 32, *_SINGLE * 4, *_COMPOSED))
_USUAL = (
    Opening(_wide, 5),
    Opening(_crossed, 4),
    Opening(partial(_long_rows, lengths=(256, 512, 1024, 2048, 4096)), 3, _FOR_LONG_SUMS),
    Opening(_collisions, 4),
)
# Batches take these in turn, so that a short run has all of them.
AIMED = (
    *_USUAL,
    Opening(partial(_long_rows, lengths=(32_770,)), 2, _FOR_LONG_SUMS),
    Opening(_product, 3, _FOR_COSTLY, freedoms=("strict", "strict", "tf32")),
    Opening(partial(_long_scan, lengths=(32, 128, 512, 1024)), 3),
    Opening(_relay, 2),
    Opening(partial(_extremes, lengths=(512, 1024)), 1),
    Opening(partial(_attention, lengths=(8, 32, 64, 160)), 1, _FOR_COSTLY),
    *_USUAL,
    Opening(partial(_long_scan, lengths=(8194, 12_288)), 1, _FOR_LONG_SUMS),
    Opening(_far, 3),
    Opening(partial(_extremes, lengths=(32_770,)), 0, _FOR_COSTLY),
    Opening(_recurrence, 1, _FOR_COSTLY),
    Opening(_product, 3, _FOR_COSTLY),
    Opening(_tempting, 0),
    *_USUAL[1:],
    Opening(partial(_attention, lengths=(162, 192)), 1, _FOR_COSTLY, freedoms=("rescale",)),
)
