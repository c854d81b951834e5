"""Row pipelines: a team runs a row's reductions in turn, and then writes what depends on them.

In the "row" schedule a team's members lie along the row. Where it is the rows that are adjacent
in memory, or they are very short, the "column" schedule gives each lane or thread its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from accy import kernel as k
from accy.ir import WARP, Op, Var
from accy.ir.graph_ops import identity
from accy.kernel import Buffer, Value
from accy.schedules.codegen.loops import across_lanes, ceil_div, power_of_two
from accy.schedules.codegen.teams import (
    SHORT_FOR_LANES,
    Lanes,
    RowPerLane,
    StackedWarps,
    Team,
    Warps,
    own_rows,
    rows_in_turn,
)
from accy.schedules.codegen.writer import Scheduled, Writer
from accy.schedules.cpu import columns
from accy.schedules.gpu.sectors import gpu_width, largest_head
from accy.schedules.group import Group, Place, offset_of, size, spread
from accy.schedules.indexing.access import EXPENSIVE, cost, reduced_point
from accy.schedules.indexing.addressing import Mask, both, widen
from accy.schedules.indexing.index import Point, lanes
from accy.schedules.portable.flat import GPU_THREADS
from accy.tracing import apply
from accy.tracing.elementwise import select

# A row shorter than the first would idle most of a warp. From the second on, warps share a column.
_SHORT_FOR_WARPS, _LONG_COLUMN = 16, 32
_WORTH_SWEEPING = 16
_MOST_KEPT_BYTES = 256 * 1024


def _by_column(group: Group, short: int) -> bool:
    if size(group.rows) == 1:
        return False
    if group.windows and group.columns and not group.has_small_windows:
        taps = size(group.split(group.rows)[1])
        if taps < min(SHORT_FOR_LANES, group.columns[-1].extent):
            return False  # a result for each tap, as in the gradient of a depthwise kernel
    rows_are_adjacent = group.adjacent_bytes(group.rows) > group.adjacent_bytes(group.columns)
    return rows_are_adjacent or group.has_small_windows or _row_length(group) < short


def _row_length(group: Group) -> int:
    return max(size(group.columns), size(group.domain) // size(group.rows))


def cpu(writer: Writer) -> Scheduled:
    group, length = writer.group, _row_length(writer.group)
    if _by_column(group, SHORT_FOR_LANES):
        sweeps = (
            length >= _WORTH_SWEEPING and columns.is_wide(writer) and not group.has_small_windows
        )
        return columns.cpu(writer) if sweeps else _columns(writer)
    with rows_in_turn(writer, group.rows, length) as (place, blocks):
        _pipeline(writer, Lanes.along(writer, length), place, None)
    return writer.finish("row", blocks)


def _columns(writer: Writer) -> Scheduled:
    group = writer.group
    with own_rows(writer, group.rows, _row_length(group)) as rows:
        _pipeline(writer, RowPerLane(writer, rows.width), rows.place, rows.mask)
    return writer.finish("column", rows.blocks, rows.threads)


def _stacked(writer: Writer) -> Scheduled:
    group, thread = writer.group, writer.thread(GPU_THREADS)
    count = size(group.rows)
    most = min(16 // group.widest, power_of_two(ceil_div(count, WARP)))
    aligned = min(gpu_width(group, group.rows), most)
    width = aligned if aligned > 1 else most
    blocks = ceil_div(count, WARP * width)
    (warp, lane), first = divmod(thread, WARP), writer.block(blocks) * WARP * width
    if aligned == width:
        own = lane * width + lanes(width)
    else:
        # A warp's turns lie eight columns apart, so in f32 one rotation suits them all.
        start = spread(first, group.rows) | spread(warp, group.columns)
        head = largest_head(group, group.rows[-1], start)
        own = (lanes(width) * WARP + lane + head) % (WARP * width)
    mask = writer.address.guard(first + own, count)
    _pipeline(writer, StackedWarps(writer, thread, own), spread(first + own, group.rows), mask)
    return writer.finish("column", blocks, GPU_THREADS)


def gpu(writer: Writer) -> Scheduled:
    group = writer.group
    if _by_column(group, _SHORT_FOR_WARPS):
        is_long = _row_length(group) >= _LONG_COLUMN and not group.has_small_windows
        return _stacked(writer) if is_long else _columns(writer)
    rows = size(group.rows)
    team = min(max(power_of_two(ceil_div(_row_length(group), 8)), WARP), GPU_THREADS)
    teams = min(GPU_THREADS // team, rows)
    blocks = ceil_div(rows, teams)
    thread = writer.thread(team * teams)
    row = writer.block(blocks) * teams + thread // team
    # A team past the last row does an earlier one again, and stores nothing.
    place, mask = spread(row % rows, group.rows), writer.address.inside(row, rows)
    _pipeline(writer, Warps(writer, place, thread, team), place, mask)
    return writer.finish("row", blocks, team * teams)


def _pipeline(writer: Writer, team: Team, row: Place, mask: Mask) -> None:
    reduce_row(writer, team, row, [*writer.outputs])
    for along, outputs in writer.outputs_by_columns().items():
        if along:
            team.fold(along, None, partial(_write, writer, row, mask, outputs))
        else:
            writer.write(row, both(mask, team.leader()), outputs)


def reduce_row(writer: Writer, team: Team, row: Place, wanted: Sequence[Var]) -> None:
    """Give the results of one row's reductions. The caller will then compute `wanted`."""
    reductions = writer.group.ops("reduce")
    for position, op in enumerate(reductions):
        later = [*(each.operands[0] for each in reductions[position + 1 :]), *wanted]
        kept = _worth_keeping(writer, op, later) if isinstance(team, Lanes) else {}
        writer.elements.give(op.result, _reduce(writer, team, op, row, kept))
        for var, buffer in kept.items():
            writer.elements.give(var, partial(_recall, writer, var, buffer))


def _write(
    writer: Writer, row: Place, row_mask: Mask, outputs: list[Var], at: Place, mask: Mask, _: None
) -> None:
    writer.write({**row, **at}, both(row_mask, mask), outputs)


def _reduce(writer: Writer, team: Team, op: Op, row: Place, kept: Mapping[Var, Buffer]) -> Value:
    """One row's result of a reduction. The pass also stores each of `kept` in its buffer."""
    group, elements = writer.group, writer.elements
    (x, init), combiner = op.operands, op.attrs["op"]
    result_point = group.point(op.result, row)

    def visit(column: Place, mask: Mask, so_far: Value) -> Value:
        value = elements.at(x, reduced_point(op, result_point, [column[a] for a in group.columns]))
        for var, buffer in kept.items():
            element = elements.at(var, group.point(var, {**row, **column}))
            writer.address.store(buffer, offset_of(column, group.columns), element, mask)
        if not so_far.shape:  # a GPU thread has one partial result, however wide its vectors
            value = across_lanes(combiner, widen(value, offset_of(column, group.columns).lane))
        combined: Value = apply(combiner, so_far, value)
        return combined if mask is None else select(mask, combined, so_far)

    with writer.trace.at(op.source):
        neutral = k.constant(x.format, identity(combiner, x.format))
        share = team.fold(group.columns, widen(neutral, team.lane(group.columns)), visit)
        return apply(combiner, elements.at(init, ()), team.combine(combiner, share))


def _worth_keeping(writer: Writer, op: Op, later: Sequence[Var]) -> dict[Var, Buffer]:
    """Scratch rows for the expensive values that this pass computes and a later one needs."""
    group, length = writer.group, size(writer.group.columns)
    whole_row = {*group.rows, *group.columns}
    shared = _cone(writer, op.operands[:1]) & _cone(writer, later)
    chosen = [
        var
        for var, producer in group.producers.items()
        if var in shared
        and cost(producer) >= EXPENSIVE
        and set(group.layouts.get(var, ())) == whole_row
    ]
    if not group.columns or length * sum(var.format.nbytes for var in chosen) > _MOST_KEPT_BYTES:
        return {}
    return {var: k.scratch(var.format, length, name="row", align=64) for var in chosen}


def _cone(writer: Writer, roots: Iterable[Var]) -> set[Var]:
    """The values that a pass would compute for `roots`."""
    needed = set(roots)
    for op in reversed(writer.group.graph.body.ops):
        is_computed = op.name != "reduce" and op.results[0] not in writer.elements.given
        if is_computed and not needed.isdisjoint(op.results):
            needed.update(op.operands)
    return needed - writer.elements.given.keys()


def _recall(writer: Writer, var: Var, buffer: Buffer, point: Point) -> Value:
    group = writer.group
    offset = offset_of(group.place(var, point), group.columns)
    return writer.address.load(buffer, offset, writer.address.guard(offset, size(group.columns)))
