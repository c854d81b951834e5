"""Rewriting a graph so that it computes only some elements of its results, in small pieces."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from accy.ir import ELEMENTWISE, Constant, Op, Region, Shape, Type, Var, i64, other_axes
from accy.ir.graph_ops import identity
from oracle.truth.tensor_ops.movement import MOVES

# The positions that are wanted along each axis. The elements are all their combinations.
Positions: TypeAlias = range | tuple[int, ...]
Selection: TypeAlias = tuple[Positions, ...]
# A rule yields the parts of other values that it needs, and is sent a variable for each.
_Rule: TypeAlias = Generator[tuple[Var, Selection], Var, Var]

# A value is computed whole if nothing that it needs has more elements than this.
SMALL = 1 << 21
# A larger reduction is done in chunks of so many elements, which stay in the cache.
_CHUNK = 1 << 16
# Each chunk computes its operands again, so chained reductions multiply the ops. Past this many,
# the remaining values are computed whole.
_MOST_OPS = 1 << 17
# A longer sum of exponentials has only about so many chunks evaluated in every run.
_SIMULATED_CHUNKS = 64
_VIEWS = ("stop_gradient", "broadcast", "transpose", "slice", "reshape", "constant", "iota")


def whole(shape: Shape) -> Selection:
    return tuple(map(range, shape))


def extents(selection: Selection) -> Shape:
    return tuple(map(len, selection))


def stored_values(body: Region) -> set[Var]:
    """Inputs and constants, and copies of them. The runs share these, so they cost little."""
    found = set(body.params)
    for op in body.ops:
        widens = op.name == "convert" and op.result.format.holds(op.operands[0].format)
        copies = widens or op.name in (*MOVES, "gather", "constant", "iota")
        if copies and found.issuperset(op.operands):
            found.add(op.result)
    return found


def _small_values(body: Region) -> set[Var]:
    stored, found = stored_values(body), set(body.params)
    for op in body.ops:
        is_free = op.name in _VIEWS and op.result in stored
        fits = is_free or all(math.prod(var.shape) <= SMALL for var in op.results)
        reads_much = op.name == "reduce" and math.prod(op.operands[0].shape) > SMALL
        if fits and not reads_much and found.issuperset(op.operands):
            found.update(op.results)
    return found


def _matching_axes(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes of two shapes of one size that hold the same elements."""
    i = j = 0
    while i < len(before) or j < len(after):
        start = i, j
        i, j = min(i + 1, len(before)), min(j + 1, len(after))
        while (left := math.prod(before[start[0] : i])) != (
            right := math.prod(after[start[1] : j])
        ):
            i, j = (i + 1, j) if left < right else (i, j + 1)
        yield slice(start[0], i), slice(start[1], j)


def _as_positions(indices: Any) -> Positions:
    first, count = int(indices[0]), len(indices)
    is_run = np.array_equal(indices, np.arange(first, first + count))
    return range(first, first + count) if is_run else tuple(indices.tolist())


def _only_true(op: Op, chunk: Var) -> Op:
    """`op`, marked to need no runs if it is arithmetic on a whole chunk, which nothing reuses."""
    is_own = op.name in ELEMENTWISE and op.result.shape == chunk.shape
    if (is_own and 4 * math.prod(chunk.shape) > _CHUNK) or chunk in op.operands:
        return replace(op, attrs={**op.attrs, "only_true": True})
    return op


class Slicer:
    """Collects the ops that give the parts of values that `part` is asked for."""

    def __init__(self, body: Region) -> None:
        self._body, self._small = body, _small_values(body)
        self._producers = body.producers()
        self._scopes: list[dict[tuple[Var, Selection], Var]] = [
            {(var, whole(var.shape)): var for var in body.params}
        ]
        self.ops: list[Op] = []

    def finish(self, results: Sequence[Var]) -> Region:
        return Region(self._body.params, tuple(self.ops), tuple(results))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Large parts that are computed within are not reused outside, so they are freed soon."""
        self._scopes.append({})
        yield
        self._scopes.pop()

    def part(self, var: Var, selection: Selection) -> Var:
        """A graph may be deeper than Python's stack, so the rules are run from a list."""
        pending: list[tuple[tuple[Var, Selection], _Rule]] = []
        wanted: tuple[Var, Selection] | None = var, selection
        answer: Any = None
        while True:
            if wanted is not None:
                answer = next((scope[wanted] for scope in self._scopes if wanted in scope), None)
                if answer is None:
                    pending.append((wanted, self._compute(*wanted)))
            if not pending:
                assert isinstance(answer, Var)
                return answer
            key, rule = pending[-1]
            try:
                wanted = rule.send(answer)
            except StopIteration as done:
                pending.pop()
                wanted, answer = None, done.value
                is_cheap = 4 * math.prod(answer.shape) <= _CHUNK or answer.shape == key[0].shape
                self._scopes[0 if is_cheap else -1][key] = answer

    def _emit(self, like: Op, shape: Shape, /, *operands: Var, **attrs: Any) -> Var:
        result = Var(Type(like.result.format, shape))
        changed = {**like.attrs, **attrs}
        self.ops.append(replace(like, operands=operands, results=(result,), attrs=changed))
        return result

    def _move(self, name: str, shape: Shape, /, *operands: Var, **attrs: Any) -> Var:
        result = Var(Type(operands[0].format, shape))
        self.ops.append(Op(name, operands, (result,), attrs))
        return result

    def _constant(self, value: Constant) -> Var:
        self.ops.append(Op("constant", (), (Var(value.type),), {"value": value}))
        return self.ops[-1].result

    def _reshaped(self, x: Var, shape: Shape) -> Var:
        return x if x.shape == shape else self._move("reshape", shape, x, shape=shape)

    def _pick(self, x: Var, selection: Selection) -> Var:
        runs = [
            p if isinstance(p, range) else range(n) for p, n in zip(selection, x.shape, strict=True)
        ]
        if tuple(runs) != whole(x.shape):
            starts, steps = tuple(p.start for p in runs), tuple(p.step for p in runs)
            shape = extents(tuple(runs))
            x = self._move("slice", shape, x, starts=starts, steps=steps, shape=shape)
        listed = [axis for axis, p in enumerate(selection) if isinstance(p, tuple)]
        for axis in sorted(listed, key=lambda axis: len(selection[axis]) / x.shape[axis]):
            ids = Constant(
                Type(i64, (len(selection[axis]),)), np.array(selection[axis], i64.dtype).tobytes()
            )
            rest = tuple(x.shape[other] for other in other_axes(len(x.shape), [axis]))
            x = self._move("gather", (*ids.type.shape, *rest), x, self._constant(ids), axes=(axis,))
            order = (*range(1, axis + 1), 0, *range(axis + 1, len(x.shape)))
            x = self._move("transpose", tuple(x.shape[i] for i in order), x, order=order)
        return x

    def _compute(self, var: Var, selection: Selection) -> _Rule:
        op, is_whole = self._producers.get(var), selection == whole(var.shape)
        rule = None
        if op and var not in self._small and 0 not in var.shape and len(self.ops) < _MOST_OPS:
            rule = self._rule(op, selection)
        if rule is not None:
            return (yield from rule)
        if not is_whole or op is None:
            return self._pick((yield var, whole(var.shape)), selection)
        operands = []
        for x in op.operands:
            operands.append((yield x, whole(x.shape)))
        self.ops.append(replace(op, operands=tuple(operands)))
        self._scopes[0].update({(x, whole(x.shape)): x for x in op.results})
        return var

    def _rule(self, op: Op, selection: Selection) -> _Rule | None:
        attrs, shape = op.attrs, extents(selection)
        if any(0 in x.shape for x in op.operands):
            return None
        if op.name in ELEMENTWISE or op.name == "stop_gradient":
            return self._like(op, selection, [selection] * len(op.operands))
        match op.name:
            case "broadcast":
                needed = tuple(selection[axis] for axis in attrs["axes"])
                return self._like(op, selection, [needed], shape=shape)
            case "transpose":
                needed = tuple(selection[attrs["order"].index(i)] for i in range(len(shape)))
                return self._like(op, selection, [needed])
            case "dot":
                k = range(op.operands[0].shape[-1])
                factors = [(*selection[:-1], k), (*selection[:-2], k, selection[-1])]
                return self._like(op, selection, factors)
            case "gather":
                table, *indices = op.operands
                rank = len(indices[0].shape)
                rest = iter(selection[rank:])
                needed = tuple(
                    range(n) if axis in attrs["axes"] else next(rest)
                    for axis, n in enumerate(table.shape)
                )
                return self._like(op, selection, [needed, *[selection[:rank]] * len(indices)])
            case "slice":
                return self._slice(op, selection)
            case "reshape":
                return self._reshape(op, selection)
            case "reduce":
                return self._reduce(op, selection)
            case "cumsum" | "concatenate":
                return self._along(op, selection, [attrs["axis"]])
            case "pad":
                padding = zip(attrs["low"], attrs["high"], attrs["interior"], strict=True)
                return self._along(
                    op, selection, [i for i, each in enumerate(padding) if any(each)]
                )
        return None

    def _like(
        self, op: Op, selection: Selection, needs: Sequence[Selection], **attrs: Any
    ) -> _Rule:
        operands = []
        for x, needed in zip(op.operands, needs, strict=True):
            operands.append((yield x, needed))
        return self._emit(op, extents(selection), *operands, **attrs)

    def _along(self, op: Op, selection: Selection, axes: Sequence[int]) -> _Rule:
        """An op that needs all of `axes`, and keeps the positions along the others."""

        def with_axes(x: Var) -> Selection:
            return tuple(range(n) if i in axes else selection[i] for i, n in enumerate(x.shape))

        result = yield from self._like(op, with_axes(op.result), list(map(with_axes, op.operands)))
        rest = (p if i in axes else range(len(p)) for i, p in enumerate(selection))
        return self._pick(result, tuple(rest))

    def _slice(self, op: Op, selection: Selection) -> _Rule:
        needed = (
            range(start + p.start * step, start + p.stop * step, p.step * step)
            if isinstance(p, range)
            else tuple(start + i * step for i in p)
            for p, start, step in zip(selection, op.attrs["starts"], op.attrs["steps"], strict=True)
        )
        return (yield op.operands[0], tuple(needed))

    def _reshape(self, op: Op, selection: Selection) -> _Rule:
        """Ask for the least box that covers the elements, then pick those from it."""
        before, after = op.operands[0].shape, op.result.shape
        needed: list[Positions] = []
        picks: list[Positions] = []
        sizes = []
        for source, target in _matching_axes(before, after):
            wanted = selection[target]
            is_whole = extents(wanted) == after[target]
            if is_whole or before[source] == after[target]:
                needed += whole(before[source]) if is_whole else wanted
                sizes.append(math.prod(extents(wanted)))
                picks.append(range(sizes[-1]))
                continue
            flat = np.ravel_multi_index(np.ix_(*map(np.asarray, wanted)), after[target]).ravel()
            found = [
                np.unique(i, return_inverse=True) for i in np.unravel_index(flat, before[source])
            ]
            box = [len(distinct) for distinct, _ in found]
            needed += (_as_positions(distinct) for distinct, _ in found)
            sizes.append(math.prod(box))
            picks.append(_as_positions(np.ravel_multi_index([place for _, place in found], box)))
        x = yield op.operands[0], tuple(needed)
        picked = self._pick(self._reshaped(x, tuple(sizes)), tuple(picks))
        return self._reshaped(picked, extents(selection))

    def _reduce(self, op: Op, selection: Selection) -> _Rule:
        (x, first), axes, shape = op.operands, op.attrs["axes"], extents(selection)
        kept = other_axes(len(x.shape), axes)
        needed = tuple(
            selection[kept.index(axis)] if axis in kept else range(n)
            for axis, n in enumerate(x.shape)
        )
        sizes, terms = extents(needed), math.prod(x.shape[axis] for axis in axes)
        if math.prod(sizes) <= SMALL // 2 or terms == 1:
            return (yield from self._like(op, selection, [needed, ()]))
        init = yield first, ()
        rows = [axis for axis in kept if sizes[axis] > 1]
        splits_rows = bool(rows) and terms <= SMALL // 2
        axis = max(rows if splits_rows else axes, key=sizes.__getitem__)
        step = max(_CHUNK * sizes[axis] // math.prod(sizes), 1)
        start = self._constant(Constant.full(Type(x.format), identity(op.attrs["op"], x.format)))
        starts, source = range(0, sizes[axis], step), self._producers.get(x)
        is_positive_sum = op.attrs["op"] == "add" and source and source.name in ("exp", "exp2")
        period = max(len(starts) // _SIMULATED_CHUNKS, 1) if is_positive_sum else 1
        parts: list[Var] = []
        for number, at in enumerate(starts):
            chunk = (*needed[:axis], needed[axis][at : at + step], *needed[axis + 1 :])
            with self.scope():
                if splits_rows:
                    parts.append((yield op.result, tuple(chunk[i] for i in kept)))
                    continue
                known = len(self.ops)
                terms_of_chunk = yield x, chunk
                total = self._reshaped(self._emit(op, shape, terms_of_chunk, start), (1, *shape))
                if since := number % period:
                    self.ops[known:] = (
                        _only_true(each, terms_of_chunk) for each in self.ops[known:]
                    )
                    total = self._move("errs_like", total.shape, total, parts[-since])
                parts.append(total)
        if splits_rows:
            return self._move("concatenate", shape, *parts, axis=kept.index(axis))
        stacked = self._move("concatenate", (len(parts), *shape), *parts, axis=0)
        return self._emit(op, shape, stacked, init, axes=(0,), terms=terms)
