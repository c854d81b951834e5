"""What a CPU's kernel asks of memory ahead of time, where the processor would not foresee it."""

from __future__ import annotations

from accy.ir import Op, Var
from accy.kernel import Buffer
from accy.schedules.codegen.loops import ceil_div, repeat
from accy.schedules.codegen.writer import Writer
from accy.schedules.cpu.panels import Tile
from accy.schedules.group import buffer_bytes
from accy.schedules.indexing.index import Axis, Index, Point
from accy.schedules.portable.matmul import Operand

_LINE, _PAGE = 64, 4096
_MOST_FOR_A_WORD = 4
# A smaller buffer is probably in the second-level cache already.
_BYTES_WORTH_FETCHING = 2**19


def is_worth_it(var: Var) -> bool:
    return buffer_bytes(var) >= _BYTES_WORTH_FETCHING


def fetch(writer: Writer, buffer: Buffer, start: Index, count: int) -> None:
    for first in range(0, count, _LINE // buffer.format.nbytes):
        writer.trace.emit("prefetch", buffer.var, writer.address.value(start + first).var)


def next_in_strips(
    tile: Tile, b: Operand, corner: Point, depth: int, band: Index, bands: int, word: Index
) -> None:
    """A band's share of what follows the panel at `corner`, of an operand that lies in strips."""
    elements = tile.writer.elements
    origin = elements.origin(b.var, b.point(*corner))
    assert origin
    buffer, share = elements.inputs[origin[0]], ceil_div(tile.span, bands)
    ahead = depth * tile.span if bands > 1 else _PAGE // buffer.format.nbytes
    fetch(tile.writer, buffer, origin[1] + (band * depth + word) * share + ahead, share)


def next_to_pack(
    x: Operand, corner: Point, lines: int, turn: Index, turns: int, word: Index
) -> None:
    """One tile's share of the `lines` from `corner` on, which will be packed next."""
    line, term, elements = Axis(0, x.lines), Axis(1, x.terms), x.writer.elements
    origin = elements.origin(x.var, x.point(Index.of(line), Index.of(term)))
    if origin is None or not is_worth_it(origin[0]):
        return
    (var, offset), (first_line, first) = origin, corner
    across, along = offset.stride(line), offset.stride(term)
    if across is None or along is None:
        return
    # One request serves all the lines in a cache line, and they may start anywhere in one.
    together = _LINE // var.format.nbytes if across == 1 else 1
    requests = ceil_div(lines - 1, together) + 1
    start = offset - Index.of(line) * across - Index.of(term) * along + (first + word) * along
    share = min(ceil_div(requests, turns), _MOST_FOR_A_WORD)
    for i in range(share):
        wanted = first_line + (turn * share + i) % requests * together
        fetch(x.writer, elements.inputs[var], start + wanted * across, 1)


def run(x: Operand, line: Index, term: Index, count: int) -> None:
    """`count` elements that are adjacent in memory, from one of an operand's on."""
    elements = x.writer.elements
    origin = elements.origin(x.var, x.point(line, term))
    if origin and is_worth_it(origin[0]):
        fetch(x.writer, elements.inputs[origin[0]], origin[1], count)


def outputs(tile: Tile, op: Op, corner: Point) -> None:
    """What the epilogue will read and write for the tile at `corner`."""
    writer, (*batch, top, left) = tile.writer, corner
    group, buffers = writer.group, {**writer.elements.inputs, **writer.outputs}
    runs = [
        (var, offset)
        for var, offset in (group.runs(group.domain[-1]) if group.domain else ())
        if offset.terms.keys() == set(group.domain) and is_worth_it(var)
    ]
    if runs:
        with repeat(writer.format, tile.height) as row:
            place = group.place(op.result, (*batch, top + row, left))
            for var, offset in runs[:_MOST_FOR_A_WORD]:
                fetch(writer, buffers[var], offset.at(place), tile.span)
