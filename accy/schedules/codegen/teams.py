"""Teams: the lanes or threads that work on a row together, and how they share out its columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from accy import kernel as k
from accy.ir import WARP, GpuTarget
from accy.kernel import Value
from accy.schedules.codegen.loops import (
    across_lanes,
    across_warp,
    ceil_div,
    fold,
    fold_vectors,
    power_of_two,
    repeat,
    round_up,
)
from accy.schedules.codegen.writer import Writer
from accy.schedules.gpu.sectors import can_align, gpu_lanes, gpu_width, largest_head
from accy.schedules.group import Axes, Place, size, spread
from accy.schedules.indexing.addressing import Mask
from accy.schedules.indexing.index import Index, Lane, known, lanes
from accy.schedules.portable.flat import GPU_THREADS, cpu_block_elements
from accy.tracing import apply
from accy.tracing.elementwise import minimum

Visit: TypeAlias = Callable[[Place, Mask, Any], Any]

# Shorter rows would leave most of a CPU's lanes idle, so each lane takes one of its own.
SHORT_FOR_LANES = 8
# Values of an unrolled row stay in registers from one pass over it to the next.
_GPU_UNROLL = 8
_UNROLLED_TAPS, _SHORTEST_RUN, _ENOUGH_BANDS = 9, 4, 16
# In a shorter row, the two ends would be too large a part.
_WORTH_ROTATING = 128


class Team(Protocol):
    def lane(self, columns: Axes) -> Lane | None:
        """The lanes of a member's partial results."""

    def fold(self, columns: Axes, init: Any, visit: Visit) -> Any:
        """Fold `visit` over this member's share of `columns`. Its mask is off past their end."""

    def combine(self, op: str, partial: Value) -> Value:
        """Combine the members' partial results, and give each the whole."""

    def leader(self) -> Mask:
        """A mask that is true for exactly one member."""


@dataclass(frozen=True)
class RowPerLane:
    """Each of `width` lanes has a row to itself."""

    writer: Writer
    width: int

    def lane(self, columns: Axes) -> Lane | None:
        return lanes(self.width).lane

    def fold(self, columns: Axes, init: Any, visit: Visit) -> Any:
        def step(column: Index, carry: Any) -> Any:
            return visit(spread(column, columns), None, carry)

        format, group = self.writer.format, self.writer.group
        if not group.has_small_windows:
            return fold(format, size(columns), init, step)
        # Unrolled, the taps of a window share their masks and most of their addresses.
        inner = columns if size(columns) <= _UNROLLED_TAPS else columns[-1:]

        def run(outer: Index, carry: Any) -> Any:
            def tap(index: Index, carry: Any) -> Any:
                return step(outer * size(inner) + index, carry)

            return fold(format, size(inner), carry, tap, unroll=_UNROLLED_TAPS)

        return fold(format, size(columns) // size(inner), init, run)

    def combine(self, op: str, partial: Value) -> Value:
        return partial

    def leader(self) -> Mask:
        return None


@dataclass(frozen=True)
class Lanes:
    """A CPU's vector lanes share a row."""

    writer: Writer
    width: int

    @staticmethod
    def along(writer: Writer, length: int) -> Lanes:
        # Several registers of accumulators hide the latency of the combining op.
        registers = 4 if length >= 256 else 1
        outer, inner = writer.group.split(writer.group.columns)
        if outer and size(inner) >= _SHORTEST_RUN:
            length = size(inner)  # wider vectors would have to gather from several runs
        return Lanes(writer, min(writer.vector_width(registers), power_of_two(length)))

    def lane(self, columns: Axes) -> Lane | None:
        return lanes(self.width).lane

    def fold(self, columns: Axes, init: Any, visit: Visit) -> Any:
        format, (outer, inner) = self.writer.format, self.writer.group.split(columns)
        if 2 * size(inner) < self.width:
            outer, inner = (), columns

        def run(index: Index, carry: Any) -> Any:
            def step(column: Index, mask: Mask, carry: Any) -> Any:
                return visit(spread(index, outer) | spread(column, inner), mask, carry)

            return fold_vectors(format, size(inner), self.width, carry, step)

        return fold(format, size(outer), init, run)

    def combine(self, op: str, partial: Value) -> Value:
        return across_lanes(op, partial)

    def leader(self) -> Mask:
        return None


@dataclass(frozen=True)
class Warps:
    """Whole warps, `threads` in all, share `row`. `thread` counts through the block."""

    writer: Writer
    row: Place
    thread: Index
    threads: int

    def lane(self, columns: Axes) -> Lane | None:
        return None

    def fold(self, columns: Axes, init: Any, visit: Visit) -> Any:
        group, count = self.writer.group, size(columns)
        most = min(gpu_lanes(group), 1 << ceil_div(count, self.threads).bit_length() - 1)
        width = min(gpu_width(group, columns), most)
        if width < most and count >= _WORTH_ROTATING and can_align(group, columns, most):
            return self._fold_rotated(columns, most, init, visit)
        return self._fold_vectors(columns, Index(), count // width, width, init, visit)

    def _fold_rotated(self, columns: Axes, width: int, init: Any, visit: Visit) -> Any:
        """Read vectors from the row's first 32-byte-aligned address, then the ends as scalars."""
        address, count = self.writer.address, size(columns)
        head = largest_head(self.writer.group, columns[-1], self.row)
        vectors = (count - head.high) // width
        carry = self._fold_vectors(columns, head, vectors, width, init, visit)

        def step(position: Value, carry: Any) -> Any:
            return visit(spread((known(position, count) + head) % count, columns), None, carry)

        first = address.value(self.thread % self.threads + vectors * width)
        return k.for_loop(first, count, self.threads, carry, step)

    def _fold_vectors(
        self, columns: Axes, first: Index, count: int, width: int, init: Any, visit: Visit
    ) -> Any:
        def step(trip: Index, carry: Any) -> Any:
            vector = trip * self.threads + self.thread % self.threads
            # Threads past the end wrap around, so that no load needs a guard for each lane.
            column = first + vector % count * width + lanes(width)
            return visit(spread(column, columns), self.writer.address.inside(vector, count), carry)

        trips = ceil_div(count, self.threads)
        return fold(self.writer.format, trips, init, step, unroll=max(_GPU_UNROLL // width, 4))

    def combine(self, op: str, partial: Value) -> Value:
        result, warps = across_warp(op, partial), self.threads // WARP
        if warps == 1:
            return result
        address = self.writer.address
        partials = k.shared(result.format, (self.thread.high + 1) // WARP, name="partials")
        warp, lane = divmod(self.thread, WARP)
        address.store(partials, warp, result, address.inside(lane, 1))
        k.barrier()
        first = self.thread // self.threads * warps
        return across_lanes(op, address.load(partials, first + lanes(warps)))

    def leader(self) -> Mask:
        return self.writer.address.inside(self.thread % self.threads, 1)


@dataclass(frozen=True)
class StackedWarps:
    """The warps of a block split the columns. Each thread holds the rows in `own`.

    `thread` counts through the block. Each warp has all the rows, but in an order of its own.
    """

    writer: Writer
    thread: Index
    own: Index

    @property
    def _warps(self) -> int:
        return (self.thread.high + 1) // WARP

    def lane(self, columns: Axes) -> Lane | None:
        return self.own.lane

    def fold(self, columns: Axes, init: Any, visit: Visit) -> Any:
        def step(trip: Index, carry: Any) -> Any:
            column = trip * self._warps + self.thread // WARP
            mask = self.writer.address.inside(column, size(columns))
            return visit(spread(column, columns), mask, carry)

        return fold(self.writer.format, ceil_div(size(columns), self._warps), init, step)

    def combine(self, op: str, partial: Value) -> Value:
        address, stride = self.writer.address, self.own.high + 1
        partials = k.shared(partial.format, self._warps * stride, name="partials")
        address.store(partials, self.thread // WARP * stride + self.own, partial)
        k.barrier()
        shares = (address.load(partials, self.own + warp * stride) for warp in range(self._warps))
        return functools.reduce(functools.partial(apply, op), shares)

    def leader(self) -> Mask:
        return self.writer.address.inside(self.thread // WARP, 1)


@dataclass(frozen=True)
class OwnRows:
    """The rows that a thread has, one in each of `width` lanes, and the launch that covers all."""

    place: Place
    mask: Mask
    width: int
    blocks: int
    threads: int


@contextmanager
def own_rows(writer: Writer, rows: Axes, length: int) -> Iterator[OwnRows]:
    """Run the block with a row of `length` elements for each CPU lane or GPU thread."""
    address, count = writer.address, size(rows)
    if isinstance(writer.target, GpuTarget):
        threads = min(GPU_THREADS // 2, round_up(count, WARP))
        blocks = ceil_div(count, threads)
        row = address.value(writer.block(blocks) * threads + writer.thread(threads))
        with k.when(row < count):
            yield OwnRows(spread(known(row, count), rows), None, 1, blocks, threads)
        return
    outer, inner = writer.group.split(rows)
    # Across the ends of short runs, every tap of a window would be a gather.
    if (4 if writer.group.has_small_windows else 2) * size(inner) < writer.vector_width():
        outer, inner = (), rows
    # A window's taps and their masks need registers too.
    registers = writer.target.vector_registers // 8 if writer.group.has_small_windows else 4
    width = min(writer.vector_width(registers), power_of_two(size(inner)))
    if writer.group.has_small_windows and size(outer) >= _ENOUGH_BANDS:
        # A band's vectors share their windows' addresses and masks, so few lanes need be idle.
        while width > writer.vector_width() and -size(inner) % width > size(inner) // 6:
            width //= 2
        with (
            _in_turn(writer, size(outer), size(inner) * length) as (band, blocks),
            repeat(writer.format, ceil_div(size(inner), width)) as piece,
        ):
            row_in_band = piece * width + lanes(width)
            place = spread(band, outer) | spread(row_in_band, inner)
            yield OwnRows(place, address.inside(row_in_band, size(inner)), width, blocks, 1)
        return
    across = ceil_div(size(inner), width)
    with _in_turn(writer, size(outer) * across, width * length) as (vector, blocks):
        band, piece = divmod(vector, across)
        row_in_band = piece * width + lanes(width)
        place = spread(band, outer) | spread(row_in_band, inner)
        yield OwnRows(place, address.inside(row_in_band, size(inner)), width, blocks, 1)


@contextmanager
def rows_in_turn(writer: Writer, rows: Axes, length: int) -> Iterator[tuple[Place, int]]:
    """Run the block for each of a CPU block's rows. It is also given the number of blocks."""
    with _in_turn(writer, size(rows), length) as (row, blocks):
        yield spread(row, rows), blocks


@contextmanager
def _in_turn(writer: Writer, jobs: int, elements_each: int) -> Iterator[tuple[Index, int]]:
    each = min(
        ceil_div(cpu_block_elements(writer.group, jobs * elements_each), elements_each), jobs
    )
    blocks = ceil_div(jobs, each)
    first = writer.address.value(writer.block(blocks) * each)
    with k.loop(first, minimum(first + each, jobs)) as job:
        yield known(job, jobs), blocks
