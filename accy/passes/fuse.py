"""Fusion: which ops share a kernel.

Ops are visited from the last to the first, so each knows exactly which of its elements every
consumer needs. It joins a consumer that can compute those cheaply, and else starts a group.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from accy.ir import ELEMENTWISE, CpuTarget, Freedoms, Op, Program, Region, Target, Var
from accy.passes.fold import FOLD_LIMIT
from accy.passes.fuse_attention import merge_attention
from accy.passes.fusion_candidates import Candidate
from accy.passes.windows import arranged_results, find_windows
from accy.schedules import Group, can_schedule_attention
from accy.schedules.group import Axes, Kind, extents, size
from accy.schedules.indexing.access import EXPENSIVE, SOURCES, VIEWS, cost
from accy.schedules.indexing.index import Point, ravel

_MOST_COST = 600
_MOST_OPS = 600
_MOST_BUFFERS = 96  # each is a parameter of the kernel
_MOST_POINTS = 4  # a fused op is computed once for each point at which it is needed
_MANY_REPEATS = 16  # an expensive op that would run this often is stored instead
_FEW_CHANNELS, _MANY_PIXELS = 1024, 2048
_MANY_PANELS = 512  # in columns
_LARGE_SWAP = 2**14  # in elements
# Each pass over a row computes the cheap values of those before it again.
_MOST_REDUCTIONS = 6
_MOST_INDEX_DEPTH = 6
# To try every earlier candidate would take quadratic time.
_MOST_SIBLINGS = 32
# A flat group that costs less than this may be done again for each tile of attention's scores.
_SCALING = 2 * EXPENSIVE
# A row is one team's work, so a few very long ones would leave the processor idle.
LONG_ROW, ENOUGH_ROWS = 32_768, 64


@dataclass(frozen=True)
class Unfused:
    """An op that runs as it is: a loop or branch with fused `bodies`, a call, or a constant."""

    op: Op
    bodies: tuple[Fused, ...] = ()

    def __str__(self) -> str:
        return "".join([f"# {self.op.name}\n", *(indent(str(b), "    ") for b in self.bodies)])


@dataclass(frozen=True)
class Fused:
    """A program as groups and whole ops, in the order in which they run."""

    program: Program
    nodes: tuple[Group | Unfused, ...]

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
        self.windows = find_windows(region)
        self.arranged = arranged_results(region)
        self.head_swaps = _head_swaps(region) if isinstance(target, CpuTarget) else set()
        self.users: dict[Var, dict[Candidate, None]] = defaultdict(dict)
        # For a value that must be in memory, the lowest level that may write it.
        self.stored: dict[Var, int] = dict.fromkeys(region.yields, 0)
        self.levels: dict[int, list[Candidate | Unfused]] = defaultdict(list)

    def finish(self) -> tuple[Group | Unfused, ...]:
        nodes = [node for level in sorted(self.levels) for node in self.levels[level]][::-1]
        return tuple(
            n.finish(self.math, self.order) if isinstance(n, Candidate) else n for n in nodes
        )

    def place(self, op: Op) -> None:
        """Add `op` to the earliest candidate that uses it, or start one that runs earlier."""
        users = list(dict.fromkeys(user for var in op.results for user in self.users[var]))
        if self._is_free(op):
            for user in [
                u for u in users if _can_take(u, op) and not self._is_better_stored(u, op)
            ]:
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
        """Merge each matmul, reductions, matmul sequence whose intermediates have no other use."""
        groups = [n for level in self.levels.values() for n in level if isinstance(n, Candidate)]
        writers = {var: group for group in groups for var in group.outputs}

        def feeders(group: Candidate, kind: Kind, into: set[Candidate]) -> list[Candidate]:
            """The producers of `group` that are of `kind` and feed only `into`."""
            found = dict.fromkeys(writers[var] for var in group.needs if var in writers)
            return [d for d in found if d.kind == kind and self._only_feeds(d, into)]

        for last in groups:
            if last.kind != "matrix" or last not in self.levels[last.level]:
                continue
            rows = feeders(last, "reduce", {last})[:1]
            scores = rows and feeders(rows[0], "matrix", {*rows, last})[:1]
            if scores:
                scalings = [d for d in feeders(scores[0], "flat", {*scores}) if d.cost < _SCALING]
                self._merge(last, [*rows, *scores, *scalings])

    def _only_feeds(self, group: Candidate, into: set[Candidate]) -> bool:
        is_unmerged = group in self.levels[group.level]
        return is_unmerged and all(
            var not in self.stored and self.users[var].keys() <= into for var in group.outputs
        )

    def _merge(self, last: Candidate, earlier: Sequence[Candidate]) -> None:
        joined = merge_attention(last, earlier, self.order)
        if joined and can_schedule_attention(joined.finish(self.math, self.order), self.target):
            for group in (last, *earlier):
                self.levels[group.level].remove(group)
            self.levels[joined.level].append(joined)

    def _gains(self, group: Candidate, op: Op) -> bool:
        """Whether fusing `op` into `group` is both legal and profitable."""
        if op in self.totals and group.shape != op.result.shape:
            return False  # a reduction here would keep the matmul out
        if op in self.arranged and not (group.kind == "flat" and group.layout(op) == group.domain):
            return False
        if isinstance(self.target, CpuTarget) and _is_costly_for_scatter(group):
            return False
        if isinstance(self.target, CpuTarget) and _is_reread_by_panels(group, op):
            return False
        if self._is_better_stored(group, op):
            return False
        return _can_take(group, op) and (op in self.statistics or not _is_repeated(group, op))

    def _is_better_stored(self, group: Candidate, op: Op) -> bool:
        is_of_images = op.name == "transpose" and op.result not in self.windows
        return self._scrambles(group, op) or (is_of_images and _crosses_channels(group, op))

    def _scrambles(self, group: Candidate, op: Op) -> bool:
        """Whether `group` would read merged heads, whose rows a CPU would have to gather.

        Stored in their new order, they cost nothing more if the kernel that computes them does it.
        """
        return op in self.head_swaps and any(point[-1].depth for point in group.points(op))

    def _is_free(self, op: Op) -> bool:
        """Whether `op` is so cheap that every consumer can recompute it."""
        if op in self.arranged:
            return False
        if op.name == "convert":
            return op.operands[0] in self.params and cost(op) < EXPENSIVE
        return op.name in VIEWS or op.name in ("constant", "iota")

    def _give(self, op: Op, group: Candidate, *, stores: bool = False) -> None:
        for var in op.results:
            self.users[var].pop(group, None)
            if stores and (self.users[var] or var in self.stored):
                group.outputs[var] = None
        group.take(op)
        for var in op.operands:
            self.users[var][group] = None

    def _start(self, op: Op, level: int) -> None:
        if op.name == "scatter":
            self._start_scatter(op, level)
        elif op.name in ("scan", "while", "if", "custom_call") or _is_data(op):
            bodies = tuple(
                fuse(Program.of(op.name, body, self.math), self.target) for body in op.regions
            )
            self.levels[level].append(Unfused(op, bodies))
            self._store(op.operands, level + 1)
        else:
            group = self._sibling(op, level)
            self._give(op, group, stores=True)

    def _sibling(self, op: Op, level: int) -> Candidate:
        """A candidate at `level` that needs `op` at its own point, and can compute and store it."""
        var = op.results[0]
        # A kernel has room for one convolution, so their results do not share.
        for group in [] if op in self.arranged else self.levels[level][-_MOST_SIBLINGS:]:
            if isinstance(group, Candidate) and group.shape == var.shape and op not in group.ops:
                group.need([(var, group.own_point())])
                if _can_take(group, op) and _can_store(group, op):
                    return group
                del group.needs[var]
        group = Candidate(level, var.shape)
        group.need([(var, group.own_point())])
        self.levels[level].append(group)
        return group

    def _start_scatter(self, op: Op, level: int) -> None:
        x, updates, *indices = op.operands
        group = Candidate(level, updates.shape)
        group.kind, group.ops[op], group.outputs[op.result] = "scatter", None, None
        point = group.own_point()
        group.need([(updates, point), *((ids, point[: len(ids.shape)]) for ids in indices)])
        self.levels[level].append(group)
        self._store([x], level + 1)
        for var in (updates, *indices):
            self.users[var][group] = None

    def _store(self, vars: Sequence[Var], level: int) -> None:
        for var in vars:
            self.stored[var] = max(self.stored.get(var, 0), level)


def _totals_of_weights(region: Region) -> set[Op]:
    """The reductions of exponentials that are also an operand of a matmul."""
    origins: dict[Var, Var] = {}
    for op in region.ops:
        if op.name == "exp":
            origins[op.result] = op.result
        elif (op.name in VIEWS or op.name == "convert") and op.operands[0] in origins:
            origins[op.result] = origins[op.operands[0]]
    operands = [var for op in region.ops if op.name == "dot" for var in op.operands]
    weights = {origins[var] for var in operands if var in origins}
    return {
        op for op in region.ops if op.name == "reduce" and origins.get(op.operands[0]) in weights
    }


def _crosses_channels(group: Candidate, op: Op) -> bool:
    """Whether a transpose makes a sum over the pixels of a few channels read across them.

    One block would then do all the channels, or else each block would read all the memory.
    """
    pixels, order = size(group.columns), op.attrs["order"]
    is_few = len(group.columns) > 1 and size(group.rows) < ENOUGH_ROWS and pixels > _MANY_PIXELS
    if not is_few or op.result.size != size(group.rows) * pixels:
        return False
    last = order.index(len(order) - 1)
    return last < len(order) - 1 and any(
        point[last].terms.keys() & set(group.rows) for point in group.points(op)
    )


def _is_costly_for_scatter(group: Candidate) -> bool:
    """Whether a scatter has enough to compute already: a CPU does that without vectors."""
    return group.kind == "scatter" and group.cost >= EXPENSIVE and size(group.domain) > LONG_ROW


def _head_swaps(region: Region) -> set[Op]:
    """The large transposes of computed values that exchange the two axes before the last."""
    computed: set[Var] = set()
    swaps = set()
    for op in region.ops:
        is_computed = not computed.isdisjoint(op.operands)
        keeps_it = is_computed and op.name in ("reshape", "concatenate")
        if op.name == "dot" or op.name in ELEMENTWISE or keeps_it:
            computed.add(op.result)
        elif op.name == "transpose" and is_computed and op.result.size >= _LARGE_SWAP:
            rank = len(op.result.shape)
            if op.attrs["order"] == (*range(rank - 3), rank - 2, rank - 3, rank - 1):
                swaps.add(op)
    return swaps


def _row_statistics(region: Region) -> set[Op]:
    """The ops that depend on a reduction along memory. They run once for each row."""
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
    return not op.attrs["value"].is_uniform or op.result.size <= FOLD_LIMIT


def _can_store(group: Candidate, op: Op) -> bool:
    """Whether the loops visit each element of `op` once, in an order that suits a store."""
    layout = group.layout(op)
    if layout is None or group.kind == "scatter":
        return False
    if op.name == "reduce":
        return True
    if group.kind != "reduce":
        return layout == group.domain
    columns = tuple(axis for axis in layout if axis not in group.rows)
    own_columns = tuple(axis for axis in group.domain if axis not in group.rows)
    return set(group.rows) <= set(layout) and columns in ((), group.columns, own_columns)


def _can_take(group: Candidate, op: Op) -> bool:
    if group.kind == "scatter" and next(iter(group.ops)).operands[0] in op.results:
        return False  # what a scatter updates is one of its inputs
    if op.name == "constant":
        return bool(op.attrs["value"].is_uniform)
    points = group.points(op)
    buffers = len(group.needs) + len(group.outputs) + len(op.operands) + len(op.results)
    if buffers > _MOST_BUFFERS or len(group.ops) > _MOST_OPS or group.cost > _MOST_COST:
        return False
    if op.name in SOURCES:
        return _is_worth_computing(group, op, points)
    layout = group.layout(op) if op.name in ("reduce", "dot", "cumsum") else None
    if layout is None:
        return False
    if op.name == "reduce":
        return _fits_rows(group, op, layout)
    if op.name == "cumsum" and extents(layout) != tuple(n for n in op.result.shape if n > 1):
        return False
    in_order = set(layout) == set(group.domain) and layout[-1:] == group.domain[-1:]
    return group.kind == "flat" and in_order


def _is_worth_computing(group: Candidate, op: Op, points: Sequence[Point]) -> bool:
    if max((index.depth for point in points for index in point), default=0) > _MOST_INDEX_DEPTH:
        return False
    if cost(op) == 0 or op.name == "iota":
        return len(points) <= 4 * _MOST_POINTS
    if any(map(group.has_terms, points)):
        is_plain = ravel(points[0], op.results[0].shape).stride(group.terms) is not None
        return op.name in ("convert", "mul") and len(points) == 1 and is_plain
    if group.kind == "reduce" and any(index.overlaps for point in points for index in point):
        return op.name in ("convert", "pad") and len(points) <= _MOST_POINTS  # once for each window
    if len(points) > _MOST_POINTS and _are_taps(points):
        return cost(op) < EXPENSIVE and len(points) <= 4 * _MOST_POINTS
    return len(points) <= (_MOST_POINTS if cost(op) < EXPENSIVE else 1)


def _are_taps(points: Sequence[Point]) -> bool:
    """Whether their fixed indices tell the points apart, so that no element is computed twice."""
    fixed = [
        at
        for at, indices in enumerate(zip(*points, strict=True))
        if not any(i.terms for i in indices)
    ]
    return len({tuple(point[at] for at in fixed) for point in points}) == len(points)


def _is_repeated(group: Candidate, op: Op) -> bool:
    """Whether fusing would repeat an expensive op often, in a loop that it cannot leave."""
    if op.name not in SOURCES or cost(op) < EXPENSIVE:
        return False
    atoms = {atom for index in group.points(op)[0] for atom in index.atoms()}
    repeats = size([axis for axis in group.rows or group.domain if axis not in atoms])
    return repeats >= _MANY_REPEATS and not atoms.isdisjoint(group.domain[-1:] + group.columns[-1:])


def _is_reread_by_panels(group: Candidate, op: Op) -> bool:
    """Whether `op` is a factor of a matmul so wide that a CPU would pack it many times."""
    if op.name != "mul" or not group.has_terms(point := group.points(op)[0]):
        return False
    atoms = {atom for index in point for atom in index.atoms()}
    return size([axis for axis in group.domain if axis not in atoms]) >= _MANY_PANELS


def _fits_rows(group: Candidate, op: Op, layout: Axes) -> bool:
    rows = tuple(axis for axis in group.domain if axis in layout)
    if len(rows) != len(layout):
        return False
    if group.kind == "reduce":
        has_room = sum(each.name == "reduce" for each in group.ops) < _MOST_REDUCTIONS
        return has_room and rows == group.rows and group.columns_for(op, rows) == group.columns
    length = size(group.domain) // size(rows)
    is_serial = size(rows) < ENOUGH_ROWS and length > LONG_ROW
    if rows[-1:] == group.domain[-1:] and size(rows) <= _FEW_CHANNELS and length > _MANY_PIXELS:
        # A few channels make one block, which a short sum is no reason to put a whole batch in.
        is_serial |= op.operands[0].size * _MANY_REPEATS <= size(group.domain)
    return group.kind == "flat" and not is_serial
