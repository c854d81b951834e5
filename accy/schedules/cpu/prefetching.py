"""What a CPU's kernel asks of memory ahead of time, where the processor would not foresee it."""

from __future__ import annotations

from typing import NamedTuple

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


class Share(NamedTuple):
    """Of the `lines` × `depth` words from `corner` on, which will be packed next, what the tile
    numbered `turn` of `turns` fetches."""

    x: Operand
    corner: Point
    lines: int
    depth: int
    turn: Index
    turns: int

    def _memory(self) -> tuple[Buffer, Index, int, int] | None:
        """The buffer, the corner's offset, and the strides of the lines and of the terms."""
        x, (first_line, first) = self.x, self.corner
        line, term, elements = Axis(0, x.lines), Axis(1, x.terms), x.writer.elements
        origin = elements.origin(x.var, x.point(Index.of(line), Index.of(term)))
        if origin is None or not is_worth_it(origin[0]):
            return None
        across, along = origin[1].stride(line), origin[1].stride(term)
        if across is None or along is None:
            return None
        moved = (first_line - Index.of(line)) * across + (first - Index.of(term)) * along
        return elements.inputs[origin[0]], origin[1] + moved, across, along

    def fetch_before_tile(self) -> None:
        """Where each term has its own cache lines, ask for each only once. A tile that walked
        down the terms would miss the TLB at every word."""
        if (memory := self._memory()) is None or memory[2] != 1:
            return
        buffer, start, _, along = memory
        together = _LINE // buffer.format.nbytes
        requests = ceil_div(self.lines - 1, together) + 1  # they may start anywhere in a line
        share = ceil_div(self.depth * requests, self.turns)
        with repeat(self.x.writer.format, share) as at:
            term, piece = divmod(self.turn * share + at, requests)
            fetch(self.x.writer, buffer, start + term * along + piece * together, 1)

    def fetch_with_word(self, word: Index) -> None:
        """Otherwise, follow a few of the lines as the tile goes along its own."""
        if (memory := self._memory()) is None or memory[2] == 1:
            return
        buffer, start, across, along = memory
        share = min(ceil_div(self.lines, self.turns), _MOST_FOR_A_WORD)
        for i in range(share):
            line = (self.turn * share + i) % self.lines
            fetch(self.x.writer, buffer, start + line * across + word * along, 1)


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
