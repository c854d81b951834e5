"""A fusion candidate: a group of ops that grows from its outputs back towards its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from accy.ir import Freedoms, Op, Program, Region, Shape, Var
from accy.schedules.group import Axes, Group, Kind, extents
from accy.schedules.indexing.access import SOURCES, Element, cost, reduced_point, reshaped
from accy.schedules.indexing.index import Axis, Index, Point, ravel

# Axes of the domain are numbered from 0; those of inner loops from these.
_COLUMNS, _TERMS = 100, 200


class Candidate:
    """The ops that a kernel has taken so far, and the elements that they need of other values.

    Candidates of a higher `level` run earlier, and those of one level do not depend on each other.
    """

    def __init__(self, level: int, shape: Shape) -> None:
        self.level = level
        self.shape = shape
        self.kind: Kind = "flat"
        self.domain = _axes(shape, 0)
        self.rows: Axes = ()
        self.columns: Axes = ()
        self.ops: dict[Op, None] = {}
        self.outputs: dict[Var, None] = {}
        self.needs: dict[Var, dict[Point, None]] = {}
        self.layouts: dict[Var, Axes] = {}
        self.cost = 0
        self.transposed: tuple[Op, ...] = ()
        # Where the last matmul is needed, and the loop over its terms.
        self.anchor_point: Point = ()
        self.terms = Axis(_TERMS, 0)
        self._coordinates: list[tuple[Var, Index]] = []

    def need(self, elements: Iterable[Element]) -> None:
        for var, point in elements:
            self.needs.setdefault(var, {})[point] = None

    def own_point(self) -> Point:
        """The element of the output that one iteration of the loops computes."""
        return reshaped(tuple(map(Index.of, self.domain)), extents(self.domain), self.shape)

    def points(self, op: Op) -> list[Point]:
        return list(dict.fromkeys(p for var in op.results for p in self.needs.get(var, ())))

    def layout(self, op: Op) -> Axes | None:
        """The loops that visit each element of the op's results exactly once, or None."""
        points, shape = self.points(op), op.results[0].shape
        if len(points) != 1:
            return None
        offset, covered, layout = ravel(points[0], shape), 1, []
        for atom, step in sorted(offset.terms.items(), key=lambda term: term[1]):
            if not isinstance(atom, Axis) or step != covered:
                return None
            covered *= atom.extent
            layout.append(atom)
        is_exact = covered == math.prod(shape) and not offset.constant
        return tuple(reversed(layout)) if is_exact else None

    def has_terms(self, point: Point) -> bool:
        """Whether `point` depends on a matmul's inner loop, so that many tiles compute it."""
        atoms = (atom for index in point for atom in index.atoms())
        return any(isinstance(atom, Axis) and atom.number >= _TERMS for atom in atoms)

    def columns_for(self, op: Op, rows: Axes) -> Axes:
        """The loops of a reduction: those of the output's own columns, where they match."""
        reduced = _axes([op.operands[0].shape[axis] for axis in sorted(op.attrs["axes"])], _COLUMNS)
        own = tuple(axis for axis in self.domain if axis not in rows)
        return own if extents(own) == extents(reduced) else reduced

    def take(self, op: Op) -> None:
        """Compute `op` here, at the points where it is needed."""
        points, layout = self.points(op), self.layout(op)
        self.ops[op] = None
        self.cost += cost(op) * len(points)
        for var in op.results:
            self.needs.pop(var, None)
            if layout is not None:
                self.layouts[var] = layout
        for point in points:
            self.need(self._sources(op, point))
        if op.name in ("iota", "pad", "concatenate"):
            self._note_coordinates(op, points)

    def _sources(self, op: Op, point: Point) -> list[Element]:
        if op.name in SOURCES:
            return SOURCES[op.name](op, point)
        if op.name == "reduce":
            if self.kind == "flat":
                self.kind = "reduce"
            if not self.columns:
                self.rows = tuple(axis for axis in self.domain if axis in self.layouts[op.result])
                self.columns = self.columns_for(op, self.rows)
            along = reduced_point(op, point, [Index.of(axis) for axis in self.columns])
            return [(op.operands[0], along), (op.operands[1], ())]
        if op.name == "dot":
            (a, b), (*batch, row, column) = op.operands, point
            if self.anchor_point:
                self.kind, term = "attention", Index.of(Axis(_TERMS + 1, a.shape[-1]))
            else:
                self.anchor_point, self.terms = point, Axis(_TERMS, a.shape[-1])
                self.kind, term = "matrix", Index.of(self.terms)
            return [(a, (*batch, row, term)), (b, (*batch, term, column))]
        if op.name == "cumsum":
            self.kind = "scan"
            return [(op.operands[0], point)]
        raise AssertionError(f"{op.name} cannot be fused")

    def _note_coordinates(self, op: Op, points: Sequence[Point]) -> None:
        """Record the coordinates that an op computes with, so that loops keep those axes apart."""
        if op.name == "pad":
            margins = zip(op.attrs["low"], op.attrs["high"], op.attrs["interior"], strict=True)
            axes = [axis for axis, margin in enumerate(margins) if any(margin)]
        else:
            axes = [op.attrs["axis"]]
        self._coordinates += [(op.result, point[axis]) for point in points for axis in axes]

    def finish(self, freedoms: Freedoms, order: Mapping[Op, int]) -> Group:
        ops = sorted(self.ops, key=order.__getitem__)
        inputs = dict.fromkeys(var for op in ops for var in op.operands if var in self.needs)
        if self.kind == "scatter":
            inputs = {ops[-1].operands[0]: None, **inputs}
        reads = [(v, ravel(p, v.shape)) for v, points in self.needs.items() for p in points]
        layouts = [(var, self.layouts[var]) for var in self.outputs if var in self.layouts]
        writes = [(v, ravel(tuple(map(Index.of, axes)), extents(axes))) for v, axes in layouts]
        outputs = tuple(var for op in ops for var in op.results if var in self.outputs)
        graph = Program.of(_name(ops), Region(tuple(inputs), tuple(ops), outputs), freedoms)
        accesses = (*reads, *writes, *self._coordinates)
        return Group(
            graph,
            self.kind,
            self.domain,
            self.layouts,
            accesses,
            self.rows,
            self.columns,
            self.transposed,
        )


def _axes(shape: Sequence[int], first: int) -> Axes:
    return tuple(Axis(first + i, extent) for i, extent in enumerate(shape) if extent > 1)


def _name(ops: Sequence[Op]) -> str:
    """Name a kernel after its three most significant ops."""
    ranked = sorted(ops, key=lambda op: (op.name in SOURCES, -cost(op)))
    return "_".join(list(dict.fromkeys(op.name for op in ranked))[:3])
