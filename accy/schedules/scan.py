"""Schedules for `cumsum`: a row to each lane, a row across the lanes, or a look-back scan."""

from __future__ import annotations

from accy import kernel as k
from accy.ir import WARP, Format, u32
from accy.ir.graph_ops import identity
from accy.kernel import Value
from accy.schedules.addressing import Mask, widen
from accy.schedules.flat import gpu_width
from accy.schedules.group import Place, size, spread
from accy.schedules.index import Index, known, lanes
from accy.schedules.loops import ceil_div, fold, fold_vectors, power_of_two, round_up, where
from accy.schedules.teams import own_rows, rows_in_turn
from accy.schedules.writer import Scheduled, Writer
from accy.tracing.elementwise import select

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
    if not scan.is_along_memory or scan.axis.extent < width:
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
    chain = _Chain(writer, scan.op.result.format, thread, blocks) if pieces > 1 else None
    tile = chain.take_ticket() if chain else writer.block(blocks)
    row_index, piece = divmod(tile, pieces)
    row, width = spread(row_index, scan.rows), min(gpu_width(writer.group, (scan.axis,)), items)

    starts = [(piece * threads + thread) * items + item for item in range(0, items, width)]
    running: list[Value] = []
    for start in starts:
        terms = scan.read(row, start + lanes(width), address.inside(start, length))
        for term in terms if width > 1 else [terms]:
            running.append(running[-1] + term if running else term)
    before, total = _scan_block(scan, thread, running[-1])
    if chain:
        before = chain.look_back(tile, piece, total, scan.neutral()) + before
    for number, start in enumerate(starts):
        sums = [before + own for own in running[number * width :][:width]]
        vector = k.pack(*sums) if width > 1 else sums[0]
        scan.write(row, start + lanes(width), vector, address.inside(start, length))
    return writer.finish("scan", blocks, threads)


def _scan_block(scan: _Scan, thread: Index, value: Value) -> tuple[Value, Value]:
    """The sum of the values of the threads before this one, and of all the block's threads."""
    address, (warp, lane) = scan.writer.address, divmod(thread, WARP)
    warps, inclusive = warp.high + 1, k.warp_scan("add", value)
    in_warp = select(address.value(lane) == 0, scan.neutral(), k.shuffle("up", inclusive, 1))
    totals = k.shared(value.format, warps, name="totals")
    address.store(totals, warp, inclusive, address.value(lane) == WARP - 1)
    k.barrier()

    def step(other: Index, sums: tuple[Value, Value]) -> tuple[Value, Value]:
        before, total = sums
        before = select(address.value(other - warp) == 0, total, before)
        return before, total + address.load(totals, other)

    before, total = fold(scan.writer.format, warps, (scan.neutral(), scan.neutral()), step)
    return before + in_warp, total


class _Chain:
    """The blocks of a row, each publishing its own sum and then the sum of all up to it."""

    def __init__(self, writer: Writer, format: Format, thread: Index, blocks: int) -> None:
        self.writer = writer
        self.blocks = blocks
        self.is_leader = writer.address.inside(thread, 1)
        self.tickets = writer.workspace("tickets", writer.format, 1)
        self.flags = writer.workspace("flags", u32, blocks)
        self.aggregates = writer.workspace("aggregates", format, blocks)
        self.prefixes = writer.workspace("prefixes", format, blocks)

    def take_ticket(self) -> Index:
        """Blocks take tiles in the order in which they start, so none waits for one to come."""
        ticket = k.shared(self.writer.format, 1, name="ticket")
        with where(self.is_leader):
            ticket[0] = k.atomic("add", self.tickets, 0, 1)
        k.barrier()
        return known(ticket[0], self.blocks)

    def look_back(self, tile: Index, piece: Index, total: Value, neutral: Value) -> Value:
        """The sum of the row's earlier tiles. They are added in order, so its bits never vary."""
        own, shared = self.writer.address.value(tile), k.shared(total.format, 1, name="prefix")

        def step_back(state: tuple[Value, Value]) -> tuple[Value, Value]:
            other = select(state[1] == _AGGREGATE, state[0] - 1, state[0])
            return other, k.atomic_load(self.flags, other, order="acquire")

        def earlier() -> Value:
            self.aggregates[own] = total
            k.atomic("exchange", self.flags, own, _AGGREGATE, order="release")
            start = own - 1, k.constant(u32, 0)
            found, _ = k.while_loop(lambda state: state[1] != _PREFIX, step_back, start)
            prefix: Value = k.for_loop(
                found + 1,
                own,
                1,
                self.prefixes[found],
                lambda i, so_far: so_far + self.aggregates[i],
            )
            return prefix

        with where(self.is_leader):
            prefix = k.cond(self.writer.address.value(piece) > 0, earlier, lambda: neutral)
            self.prefixes[own] = prefix + total
            k.atomic("exchange", self.flags, own, _PREFIX, order="release")
            shared[0] = prefix
        k.barrier()
        return shared[0]
