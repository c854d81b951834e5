"""Fusion: which ops share a kernel.

Ops are visited from the last to the first, so each knows exactly which of its elements every
consumer needs. It joins a consumer that can compute those cheaply, and else starts a group.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from accy.ir import ELEMENTWISE, Freedoms, Op, Program, Region, Target, Var
from accy.passes.chain import chain
from accy.passes.drafts import Draft
from accy.passes.fold import FOLD_LIMIT
from accy.schedules import Group, can_attend
from accy.schedules.access import EXPENSIVE, SOURCES, VIEWS, cost
from accy.schedules.group import Axes, Kind, extents, size
from accy.schedules.index import Point

_MOST_COST = 600
_MOST_OPS = 600
_MOST_BUFFERS = 96
_MOST_POINTS = 4
# Each pass over a row computes the cheap values of those before it again.
_MOST_REDUCTIONS = 6
_MOST_INDEX_DEPTH = 6
# To try every earlier draft would take quadratic time.
_MOST_SIBLINGS = 32
# A flat group that costs less than this may be done again for each tile of attention's scores.
_SCALING = 2 * EXPENSIVE
# A row is one team's work, so a few very long ones would leave the processor idle.
LONG_ROW, ENOUGH_ROWS = 32_768, 64


@dataclass(frozen=True)
class Whole:
    """An op that runs as it is: a loop or branch with fused `bodies`, a call, or a constant."""

    op: Op
    bodies: tuple[Fused, ...] = ()

    def __str__(self) -> str:
        return "".join([f"# {self.op.name}\n", *(indent(str(b), "    ") for b in self.bodies)])


@dataclass(frozen=True)
class Fused:
    """A program as groups and whole ops, in the order in which they run."""

    program: Program
    nodes: tuple[Group | Whole, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.nodes))


def fuse(program: Program, target: Target) -> Fused:
    fuser = _Fuser(program.body, program.math, target)
    for op in reversed(program.body.ops):
        fuser.place(op)
    fuser.join_attention()
    return Fused(program, fuser.finish())


class _Fuser:
    def __init__(self, region: Region, math: Freedoms, target: Target) -> None:
        self.order = {op: position for position, op in enumerate(region.ops)}
        self.target = target
        self.math = math
        self.params = set(region.params)
        self.totals = _totals_of_weights(region)
        self.statistics = _row_statistics(region)
        self.users: dict[Var, dict[Draft, None]] = defaultdict(dict)
        # For a value that must be in memory, the lowest level that may write it.
        self.stored: dict[Var, int] = dict.fromkeys(region.yields, 0)
        self.levels: dict[int, list[Draft | Whole]] = defaultdict(list)

    def finish(self) -> tuple[Group | Whole, ...]:
        nodes = [node for level in sorted(self.levels) for node in self.levels[level]][::-1]
        return tuple(n.finish(self.math, self.order) if isinstance(n, Draft) else n for n in nodes)

    def place(self, op: Op) -> None:
        """Give `op` to the earliest draft that uses it, or start one that runs before them all."""
        users = list(dict.fromkeys(user for var in op.results for user in self.users[var]))
        if self._is_free(op):
            for user in [user for user in users if _can_take(user, op)]:
                self._give(op, user)
                users.remove(user)
        floors = [self.stored[var] for var in op.results if var in self.stored]
        if not users and not floors:
            return
        first = max(users, key=lambda user: user.level, default=None)
        floors += [user.level + 1 for user in users if user is not first]
        floor = max(floors, default=0)
        can_join = first and floor <= first.level and self._gains(first, op)
        if first and can_join and (not floors or _can_store(first, op)):
            self._give(op, first, stores=True)
        else:
            self._start(op, max(floor, first.level + 1 if first else 0))

    def join_attention(self) -> None:
        """Merge each product with the row pipeline and the product that feed nothing but it."""
        drafts = [n for level in self.levels.values() for n in level if isinstance(n, Draft)]
        writers = {var: draft for draft in drafts for var in draft.outputs}

        def feeders(draft: Draft, kind: Kind, into: set[Draft]) -> list[Draft]:
            """The drafts of `kind` that `draft` reads, and that nothing outside `into` does."""
            found = dict.fromkeys(writers[var] for var in draft.needs if var in writers)
            return [d for d in found if d.kind == kind and self._only_feeds(d, into)]

        for last in drafts:
            if last.kind != "matrix" or last not in self.levels[last.level]:
                continue
            rows = feeders(last, "reduce", {last})[:1]
            scores = rows and feeders(rows[0], "matrix", {*rows, last})[:1]
            if scores:
                scalings = [d for d in feeders(scores[0], "flat", {*scores}) if d.cost < _SCALING]
                self._merge(last, [*rows, *scores, *scalings])

    def _only_feeds(self, draft: Draft, into: set[Draft]) -> bool:
        is_unmerged = draft in self.levels[draft.level]
        return is_unmerged and all(
            var not in self.stored and self.users[var].keys() <= into for var in draft.outputs
        )

    def _merge(self, last: Draft, earlier: Sequence[Draft]) -> None:
        joined = chain(last, earlier, self.order)
        if joined and can_attend(joined.finish(self.math, self.order), self.target):
            for draft in (last, *earlier):
                self.levels[draft.level].remove(draft)
            self.levels[joined.level].append(joined)

    def _gains(self, draft: Draft, op: Op) -> bool:
        """Whether `draft` can take `op`, and is better for it."""
        if op in self.totals and draft.shape != op.result.shape:
            return False  # a reduction here would keep the product out
        return _can_take(draft, op) and (op in self.statistics or not _is_repeated(draft, op))

    def _is_free(self, op: Op) -> bool:
        """Whether every consumer may as well compute `op` again."""
        if op.name == "convert":
            return op.operands[0] in self.params and cost(op) < EXPENSIVE
        return op.name in VIEWS or op.name in ("constant", "iota")

    def _give(self, op: Op, draft: Draft, *, stores: bool = False) -> None:
        for var in op.results:
            self.users[var].pop(draft, None)
            if stores and (self.users[var] or var in self.stored):
                draft.outputs[var] = None
        draft.take(op)
        for var in op.operands:
            self.users[var][draft] = None

    def _start(self, op: Op, level: int) -> None:
        if op.name == "scatter":
            self._start_scatter(op, level)
        elif op.name in ("scan", "while", "if", "custom_call") or _is_data(op):
            bodies = tuple(
                fuse(Program.of(op.name, body, self.math), self.target) for body in op.regions
            )
            self.levels[level].append(Whole(op, bodies))
            self._store(op.operands, level + 1)
        else:
            draft = self._sibling(op, level)
            self._give(op, draft, stores=True)

    def _sibling(self, op: Op, level: int) -> Draft:
        """A draft at `level` that needs `op` at its own point, and can compute and store it."""
        var = op.results[0]
        for draft in self.levels[level][-_MOST_SIBLINGS:]:
            if isinstance(draft, Draft) and draft.shape == var.shape and op not in draft.ops:
                draft.need([(var, draft.own_point())])
                if _can_take(draft, op) and _can_store(draft, op):
                    return draft
                del draft.needs[var]
        draft = Draft(level, var.shape)
        draft.need([(var, draft.own_point())])
        self.levels[level].append(draft)
        return draft

    def _start_scatter(self, op: Op, level: int) -> None:
        x, updates, *indices = op.operands
        draft = Draft(level, updates.shape)
        draft.kind, draft.ops[op], draft.outputs[op.result] = "scatter", None, None
        point = draft.own_point()
        draft.need([(updates, point), *((ids, point[: len(ids.shape)]) for ids in indices)])
        self.levels[level].append(draft)
        self._store([x], level + 1)
        for var in (updates, *indices):
            self.users[var][draft] = None

    def _store(self, vars: Sequence[Var], level: int) -> None:
        for var in vars:
            self.stored[var] = max(self.stored.get(var, 0), level)


def _totals_of_weights(region: Region) -> set[Op]:
    """The reductions of exponentials that are also a factor of a product."""
    origins: dict[Var, Var] = {}
    for op in region.ops:
        if op.name == "exp":
            origins[op.result] = op.result
        elif (op.name in VIEWS or op.name == "convert") and op.operands[0] in origins:
            origins[op.result] = origins[op.operands[0]]
    factors = [var for op in region.ops if op.name == "dot" for var in op.operands]
    weights = {origins[var] for var in factors if var in origins}
    return {
        op for op in region.ops if op.name == "reduce" and origins.get(op.operands[0]) in weights
    }


def _row_statistics(region: Region) -> set[Op]:
    """What follows from reductions along memory. A row pipeline computes it once for each row."""
    makers: dict[Var, Op] = {}
    for op in region.ops:
        is_of_rows = op.name == "reduce" and len(op.operands[0].shape) - 1 in op.attrs["axes"]
        if is_of_rows or (op.name in ELEMENTWISE and not makers.keys().isdisjoint(op.operands)):
            makers[op.result] = op
    return set(makers.values())


def _is_data(op: Op) -> bool:
    """Whether `op` is a constant that is better stored with the plan than written by a kernel."""
    if op.name != "constant":
        return False
    return not op.attrs["value"].is_uniform or math.prod(op.result.shape) <= FOLD_LIMIT


def _can_store(draft: Draft, op: Op) -> bool:
    """Whether the draft's loops visit each element of `op` once, in an order fit for writing."""
    layout = draft.layout(op)
    if layout is None or draft.kind == "scatter":
        return False
    if op.name == "reduce":
        return True
    if draft.kind != "reduce":
        return layout == draft.domain
    columns = tuple(axis for axis in layout if axis not in draft.rows)
    own_columns = tuple(axis for axis in draft.domain if axis not in draft.rows)
    return set(draft.rows) <= set(layout) and columns in ((), draft.columns, own_columns)


def _can_take(draft: Draft, op: Op) -> bool:
    if draft.kind == "scatter" and next(iter(draft.ops)).operands[0] in op.results:
        return False  # what a scatter updates is one of its inputs
    if op.name == "constant":
        return bool(op.attrs["value"].is_uniform)
    points = draft.points(op)
    buffers = len(draft.needs) + len(draft.outputs) + len(op.operands) + len(op.results)
    if buffers > _MOST_BUFFERS or len(draft.ops) > _MOST_OPS or draft.cost > _MOST_COST:
        return False
    if op.name in SOURCES:
        return _is_worth_computing(draft, op, points)
    layout = draft.layout(op) if op.name in ("reduce", "dot", "cumsum") else None
    if layout is None:
        return False
    if op.name == "reduce":
        return _fits_rows(draft, op, layout)
    if op.name == "cumsum" and extents(layout) != tuple(n for n in op.result.shape if n > 1):
        return False
    in_order = set(layout) == set(draft.domain) and layout[-1:] == draft.domain[-1:]
    return draft.kind == "flat" and in_order


def _is_worth_computing(draft: Draft, op: Op, points: Sequence[Point]) -> bool:
    if max((index.depth for point in points for index in point), default=0) > _MOST_INDEX_DEPTH:
        return False
    if cost(op) == 0 or op.name == "iota":
        return len(points) <= 4 * _MOST_POINTS
    if any(map(draft.has_terms, points)):
        return op.name in ("convert", "mul") and len(points) == 1
    return len(points) <= (_MOST_POINTS if cost(op) < EXPENSIVE else 1)


def _is_repeated(draft: Draft, op: Op) -> bool:
    """Whether an expensive op is repeated often, and varies in the innermost loop, so must stay."""
    if op.name not in SOURCES or cost(op) < EXPENSIVE:
        return False
    atoms = {atom for index in draft.points(op)[0] for atom in index.atoms()}
    repeats = size([axis for axis in draft.rows or draft.domain if axis not in atoms])
    return repeats >= 16 and not atoms.isdisjoint(draft.domain[-1:] + draft.columns[-1:])


def _fits_rows(draft: Draft, op: Op, layout: Axes) -> bool:
    rows = tuple(axis for axis in draft.domain if axis in layout)
    if len(rows) != len(layout):
        return False
    if draft.kind == "reduce":
        has_room = sum(each.name == "reduce" for each in draft.ops) < _MOST_REDUCTIONS
        return has_room and rows == draft.rows and draft.columns_for(op, rows) == draft.columns
    is_serial = size(rows) < ENOUGH_ROWS and size(draft.domain) // size(rows) > LONG_ROW
    return draft.kind == "flat" and not is_serial
