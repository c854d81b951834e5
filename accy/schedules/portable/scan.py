"""Schedules for `cumsum`: a row to each lane, a row across the lanes, or a look-back scan."""

from __future__ import annotations

from itertools import accumulate

from accy import kernel as k
from accy.ir import WARP, Format, u32
from accy.ir.graph_ops import identity
from accy.kernel import Buffer, Value
from accy.schedules.codegen.loops import ceil_div, fold, fold_vectors, power_of_two, round_up, where
from accy.schedules.codegen.teams import SHORT_FOR_LANES, own_rows, rows_in_turn
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.gpu.sectors import gpu_width
from accy.schedules.group import Place, size, spread
from accy.schedules.indexing.addressing import Mask, widen
from accy.schedules.indexing.index import Index, known, lanes
from accy.tracing.elementwise import clz, maximum, minimum, select

_ITEMS = 16
_THREADS, _MOST_THREADS = 256, 512
_AGGREGATE, _PREFIX = 1, 2  # what a block has published; a flag starts as 0


class _Scan:
    """A group's `cumsum`: the axis that it runs along, and its terms and totals."""

    def __init__(self, writer: Writer) -> None:
        self.writer, group = writer, writer.group
        (self.op,) = group.ops("cumsum")
        before = self.op.result.shape[: self.op.attrs["axis"]]
        self.axis = group.layouts[self.op.result][sum(extent > 1 for extent in before)]
        self.rows = tuple(axis for axis in group.domain if axis != self.axis)
        self.is_along_memory = self.axis == group.domain[-1]

    def neutral(self, width: int = 1) -> Value:
        format = self.op.result.format
        return widen(k.constant(format, identity("add", format)), lanes(width).lane)

    def read(self, row: Place, column: Index, mask: Mask = None) -> Value:
        point = self.writer.group.point(self.op.result, {**row, self.axis: column})
        term = widen(self.writer.elements.at(self.op.operands[0], point), column.lane)
        return term if mask is None else select(mask, term, self.neutral())

    def write(self, row: Place, column: Index, total: Value, mask: Mask) -> None:
        self.writer.elements.give(self.op.result, total)
        self.writer.write({**row, self.axis: column}, mask)


def _serial(scan: _Scan) -> Scheduled:
    writer = scan.writer
    with own_rows(writer, scan.rows, scan.axis.extent) as rows:

        def step(column: Index, total: Value) -> Value:
            total += scan.read(rows.place, column)
            scan.write(rows.place, column, total, rows.mask)
            return total

        fold(writer.format, scan.axis.extent, scan.neutral(rows.width), step)
    return writer.finish("scan", rows.blocks, rows.threads)


def cpu(writer: Writer) -> Scheduled:
    scan, width = _Scan(writer), min(writer.vector_width(), 16)
    if not scan.is_along_memory or scan.axis.extent < min(width, SHORT_FOR_LANES):
        return _serial(scan)
    with rows_in_turn(writer, scan.rows, scan.axis.extent) as (row, blocks):

        def step(column: Index, mask: Mask, before: Value) -> Value:
            sums = scan.read(row, column, mask)
            for bit in range(width.bit_length() - 1):
                shifted = range(width - (1 << bit), 2 * width - (1 << bit))
                sums = k.permute(scan.neutral(width), shifted, sums) + sums
            scan.write(row, column, before + sums, mask)
            return before + k.permute(sums, [width - 1] * width)

        fold_vectors(writer.format, scan.axis.extent, width, scan.neutral(width), step)
    return writer.finish("scan", blocks)


def gpu(writer: Writer) -> Scheduled:
    scan, address = _Scan(writer), writer.address
    length, rows = scan.axis.extent, size(scan.rows)
    if length <= WARP or (not scan.is_along_memory and rows >= _THREADS):
        return _serial(scan)
    items = min(power_of_two(ceil_div(length, WARP)), _ITEMS)
    threads = round_up(ceil_div(length, items), WARP)
    threads = threads if threads <= _MOST_THREADS else _THREADS
    pieces = ceil_div(length, threads * items)
    blocks, thread = rows * pieces, writer.thread(threads)
    chain = _LookBack(writer, scan.op.result.format, thread, blocks) if pieces > 1 else None
    tile = chain.take_ticket() if chain else writer.block(blocks)
    row_index, piece = divmod(tile, pieces)
    row = spread(row_index, scan.rows)
    width = min(gpu_width(writer.group, (scan.axis,), ragged=rows == 1), items)

    # A warp has a stretch of the row, and goes through it with one vector for each thread.
    (warp, lane), neutral = divmod(thread, WARP), scan.neutral()
    first = (piece * threads + warp * WARP) * items + lane * width + lanes(width)
    columns = [first + item * WARP for item in range(0, items, width)]
    vectors = [scan.read(row, column, address.guard(column, length)) for column in columns]
    so_far, sums = neutral, []
    for vector in vectors:
        running = list(accumulate(vector if width > 1 else [vector]))
        inclusive = k.warp_scan("add", running[-1])
        before = so_far + select(address.value(lane) == 0, neutral, k.shuffle("up", inclusive, 1))
        sums.append(before + (k.pack(*running) if width > 1 else running[0]))
        so_far += k.shuffle("index", inclusive, WARP - 1)
    before, total = _scan_block(scan, thread, so_far)
    if chain:
        before = chain.look_back(tile, piece, total, neutral) + before
    for column, own in zip(columns, sums, strict=True):
        scan.write(row, column, before + own, address.guard(column, length))
    return writer.finish("scan", blocks, threads)


def _scan_block(scan: _Scan, thread: Index, value: Value) -> tuple[Value, Value]:
    """The sum of the values of the warps before this one, and of all the block's warps."""
    address, (warp, lane) = scan.writer.address, divmod(thread, WARP)
    totals = k.shared(value.format, warp.high + 1, name="totals")
    address.store(totals, warp, value, address.inside(lane, 1))
    k.barrier()

    def step(other: Index, sums: tuple[Value, Value]) -> tuple[Value, Value]:
        before, total = sums
        before = select(address.value(other - warp) == 0, total, before)
        return before, total + address.load(totals, other)

    return fold(scan.writer.format, warp.high + 1, (scan.neutral(), scan.neutral()), step)


class _LookBack:
    """The blocks of a row, each publishing its own sum and then the sum of all up to it."""

    def __init__(self, writer: Writer, format: Format, thread: Index, blocks: int) -> None:
        self.writer = writer
        self.thread = thread
        self.blocks = blocks
        self.is_leader = writer.address.inside(thread, 1)
        self.flags = writer.workspace("flags", u32, blocks + 1)  # the last counts tickets
        self.aggregates = writer.workspace("aggregates", format, blocks)
        self.prefixes = writer.workspace("prefixes", format, blocks)

    def take_ticket(self) -> Index:
        """Blocks take tiles in the order that they start, so none waits for an unstarted one."""
        ticket = k.shared(self.writer.format, 1, name="ticket")
        with where(self.is_leader):
            ticket[0] = k.atomic("add", self.flags, self.blocks, 1).astype(self.writer.format)
        k.barrier()
        return known(ticket[0], self.blocks)

    def look_back(self, tile: Index, piece: Index, total: Value, neutral: Value) -> Value:
        """The sum of the row's earlier tiles, which the first warp finds."""
        address, shared = self.writer.address, k.shared(total.format, 1, name="prefix")
        own = address.value(tile)

        def earlier() -> Value:
            self._publish(self.aggregates, own, total, _AGGREGATE)
            return self._add_up(self._find_prefix(own, own - address.value(piece)), own, neutral)

        with where(address.inside(self.thread, WARP)):
            prefix = k.cond(address.value(piece) > 0, earlier, lambda: neutral)
            self._publish(self.prefixes, own, prefix + total, _PREFIX)
            with where(self.is_leader):
                shared[0] = prefix
        k.barrier()
        return shared[0]

    def _publish(self, sums: Buffer, own: Value, value: Value, flag: int) -> None:
        with where(self.is_leader):
            sums[own] = value
            k.atomic("exchange", self.flags, own, flag, order="release")

    def _find_prefix(self, own: Value, first: Value) -> Value:
        """The last tile before `own` with a prefix. All after it have published an aggregate."""
        lane = self.writer.address.value(self.thread)

        def look(state: tuple[Value, Value]) -> tuple[Value, Value]:
            other = maximum(state[0] - WARP + lane, first)
            flag = k.while_loop(
                lambda flag: flag == 0,
                lambda _: k.atomic_load(self.flags, other, order="acquire"),
                k.constant(u32, 0),
            )
            return state[0] - WARP, k.ballot(flag == _PREFIX)

        start, found = k.while_loop(lambda state: state[1] == 0, look, (own, k.constant(u32, 0)))
        k.warp_barrier()  # any lane may now read what another saw published
        last: Value = start + (WARP - 1) - clz(found).astype(own.format)
        return last

    def _add_up(self, found: Value, own: Value, neutral: Value) -> Value:
        """Lanes fetch the aggregates together, but add them in order, so the bits never vary."""
        lane = self.writer.address.value(self.thread)

        def add(start: Value, so_far: Value) -> Value:
            fetched = self.aggregates.load(start + lane, mask=start + lane < own, other=neutral)
            count = minimum(own - start, WARP).astype(u32)
            total: Value = k.for_loop(
                0, count, 1, so_far, lambda i, x: x + k.shuffle("index", fetched, i)
            )
            return total

        prefix: Value = k.for_loop(found + 1, own, WARP, self.prefixes[found], add)
        return prefix
