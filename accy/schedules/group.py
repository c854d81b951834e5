"""A fused group: the ops of one kernel, and the loops that they need."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from accy.ir import Op, Program, Var
from accy.schedules.indexing.access import SOURCES, VIEWS, Element, cost, reshaped
from accy.schedules.indexing.index import Axis, Index, Point, ravel, unravel

T = TypeVar("T")
Axes: TypeAlias = tuple[Axis, ...]
Place: TypeAlias = Mapping[Axis, Index]
Kind: TypeAlias = Literal["flat", "transpose", "reduce", "matrix", "attention", "scan", "scatter"]

SMALL_WINDOW, _SHORT_RUN = 49, 7


@dataclass(frozen=True, eq=False)
class Group:
    """`graph`, with a loop over `domain` that visits each element of its first output once.

    Each value in `layouts` is needed at just one element on each visit: its C-order offset is
    that of the layout's axes. Every output, reduction, matmul and scan has one. Reductions have
    a result for each of `rows`, and loop over `columns`. `accesses` are the memory offsets,
    and the coordinates that ops such as `pad` compute with.
    A matmul in attention is `transposed` if it has a column, not a row, for each row of weights.
    """

    graph: Program
    kind: Kind
    domain: Axes
    layouts: Mapping[Var, Axes]
    accesses: tuple[tuple[Var, Index], ...]
    rows: Axes = ()
    columns: Axes = ()
    transposed: tuple[Op, ...] = ()

    def ops(self, name: str) -> list[Op]:
        return [op for op in self.graph.body.ops if op.name == name]

    @cached_property
    def producers(self) -> dict[Var, Op]:
        return self.graph.body.producers()

    def sources(self, var: Var, point: Point) -> list[Element]:
        """The elements that an element of `var` is computed from."""
        op = self.producers[var]
        if var not in self.windows:
            return SOURCES[op.name](op, point)
        source, indices = self.windows[var]
        place = {
            Axis(*axis): index for axis, index in zip(enumerate(var.shape), point, strict=True)
        }
        return [(source, tuple(index.at(place) for index in indices))]

    @cached_property
    def windows(self) -> dict[Var, Element]:
        """Slices that slide over what is several views away, and their linear indices into it.

        Taken one at a time, those views would wrap the lanes past a row's end into other rows.
        """
        found = {}
        for last in self.ops("slice"):
            var = last.result
            point = tuple(Index.of(Axis(*axis)) for axis in enumerate(var.shape))
            while (op := self.producers.get(var)) and op.name in VIEWS:
                ((var, point),) = SOURCES[op.name](op, point)
                if op.name == "broadcast":
                    if all(index.is_linear for index in point):
                        found[last.result] = var, point
                    break
        return found

    @cached_property
    def cost(self) -> int:
        return sum(map(cost, self.graph.body.ops))

    @cached_property
    def _vars(self) -> tuple[Var, ...]:
        body = self.graph.body
        return *body.params, *(var for op in body.walk() for var in op.results)

    @cached_property
    def widest(self) -> int:
        """The bytes in the widest element; a narrow float is computed as f32."""
        return max(4 if var.format.is_narrow else var.format.nbytes for var in self._vars)

    @property
    def reach(self) -> int:
        """The largest size or index. Under a pad, an index may go far outside its tensor."""
        sizes = [var.size for var in self._vars]
        return max(sizes + [index.reach for _, index in self.accesses])

    def orient(self, matmul: Op, row: T, column: T) -> tuple[T, T]:
        """`row` and `column`, exchanged if `matmul` is transposed."""
        return (column, row) if matmul in self.transposed else (row, column)

    def point(self, var: Var, place: Place) -> Point:
        """The element of `var` that is needed at `place`."""
        layout = self.layouts[var]
        return reshaped(tuple(place[axis] for axis in layout), extents(layout), var.shape)

    def place(self, var: Var, point: Point) -> dict[Axis, Index]:
        """Where `point` of `var` is needed."""
        layout = self.layouts[var]
        return dict(zip(layout, reshaped(point, var.shape, extents(layout)), strict=True))

    def split(self, axes: Axes) -> tuple[Axes, Axes]:
        """`axes`, cut before the longest tail that every access walks as if it were one axis."""
        cut = max(len(axes) - 1, 0)
        while cut and all(_continues(i, axes[cut - 1], axes[cut]) for _, i in self.accesses):
            cut -= 1
        return axes[:cut], axes[cut:]

    @cached_property
    def memory_accesses(self) -> list[tuple[Var, Index]]:
        """The offsets into inputs and outputs."""
        stored = {*self.graph.body.params, *self.graph.body.yields}
        return [(var, offset) for var, offset in self.accesses if var in stored]

    @cached_property
    def has_small_windows(self) -> bool:
        """Whether each result reduces a few elements that lie in short runs, as pooling does."""
        if size(self.domain) > size(self.rows) or not 1 < size(self.columns) <= SMALL_WINDOW:
            return False
        outer, inner = self.split(self.columns)
        return bool(outer) and size(inner) <= _SHORT_RUN and size(self.rows) > size(self.columns)

    def runs(self, along: Axis) -> list[tuple[Var, Index]]:
        """The accesses to memory whose elements are adjacent along an axis."""
        return [(var, offset) for var, offset in self.memory_accesses if offset.stride(along) == 1]

    def adjacent_bytes(self, axes: Axes) -> int:
        """The size of the buffers whose elements are adjacent along the last of `axes`."""
        runs = self.runs(axes[-1]) if axes else []
        return sum(buffer_bytes(var) for var, _ in runs)

    def __str__(self) -> str:
        return f"# {self.kind} over {list(extents(self.domain))}\n{self.graph}"


def _continues(offset: Index, outer: Axis, inner: Axis) -> bool:
    step = offset.stride(inner)
    return step is not None and offset.stride(outer) == step * inner.extent


def buffer_bytes(var: Var) -> int:
    return var.size * var.format.nbytes


def extents(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def size(axes: Sequence[Axis]) -> int:
    return math.prod(extents(axes))


def spread(offset: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The place at `offset`, in a loop over `axes` in C order."""
    return dict(zip(axes, unravel(offset, extents(axes)), strict=True))


def offset_of(place: Place, axes: Sequence[Axis]) -> Index:
    return ravel([place[axis] for axis in axes], extents(axes))
