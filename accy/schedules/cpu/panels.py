"""How a CPU multiplies: the shape of a tile of sums in registers, and operands packed to suit it.

A panel holds *words*. A word is one term, or two bf16 terms where the target has `fma_pairs`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from accy import kernel as k
from accy.ir import CpuTarget, Format, Op, bf16, f32, u16, u32
from accy.kernel import Buffer, Value
from accy.schedules.codegen.loops import (
    across_lanes,
    ceil_div,
    power_of_two,
    repeat,
    round_up,
    transpose_square,
)
from accy.schedules.codegen.writer import Writer
from accy.schedules.indexing.addressing import widen
from accy.schedules.indexing.index import Axis, Index, known, lanes
from accy.schedules.portable.matmul import Operand
from accy.tracing.elementwise import minimum, select

# The left operand's word for a row of the slab and a place in the step.
Left: TypeAlias = Callable[[Index, Index], Value]

# Sums of products of bf16 at least this large are multiples of 2^-124, so are never subnormal.
_LEAST_SAFE_OPERAND = 2.0**-55
_PRODUCTS_WORTH_PAIRING = 2**18


def tile_shape(target: CpuTarget, format: Format, m: int, n: int) -> tuple[int, int, int]:
    """The `width`, `vectors` and `height` of the best tile for `m` × `n` sums."""
    width = min(target.vector_bytes // max(format.nbytes, 4), power_of_two(n))
    if format.is_narrow:  # each step expands into many ops
        return width, 1, min(4, m)

    def shape(vectors: int) -> tuple[int, int]:
        # One register for each vector of the right operand, and one for the left's word.
        most = min((target.vector_registers - vectors - 1) // vectors, 12)
        return vectors, ceil_div(m, ceil_div(m, most))

    def cost(option: tuple[int, int]) -> float:
        """The multiplications in the padded tiles, weighted by the loads that each needs."""
        vectors, height = option
        padded = round_up(m, height) * round_up(n, vectors * width)
        return padded * (4 + 1 / vectors + 2 / height)

    return width, *min(map(shape, range(1, target.vector_registers // 8 + 2)), key=cost)


@dataclass(frozen=True)
class Tile:
    """`height` rows of `vectors` registers, each with `width` sums.

    If words are pairs, `least` holds for each lane the least nonzero magnitude packed so far.
    """

    writer: Writer
    format: Format
    width: int
    vectors: int
    height: int
    least: Buffer | None

    @staticmethod
    def of(writer: Writer, op: Op, m: int, n: int, *, pairs: bool = True) -> Tile:
        target, format = writer.target, op.result.format
        assert isinstance(target, CpuTarget)
        width, vectors, height = tile_shape(target, format, m, n)
        a = op.operands[0]
        is_large = pairs and op.result.size * a.shape[-1] >= _PRODUCTS_WORTH_PAIRING
        least = None
        can_pair = target.has_fma_pairs and a.format is bf16 and format is f32 and width == 16
        # With one band of rows, nothing that is packed would be read twice.
        if can_pair and is_large and m > height:
            least = k.scratch(u16, 2 * width, name="least", align=64)
            least.store(0, k.splat(k.constant(u16, u16.max), 2 * width))
        return Tile(writer, format, width, vectors, height, least)

    @property
    def span(self) -> int:
        return self.vectors * self.width

    @property
    def word(self) -> Format:
        return u32 if self.least else self.format

    def words(self, terms: int) -> int:
        return ceil_div(terms, 2 if self.least else 1)

    def read(self, operand: Operand, line: Index, word: Index) -> Value:
        """A vector of an operand's words, along whichever of `line` and `word` has lanes."""
        lane = line.lane or word.lane
        if self.least is None:
            return widen(operand.at(line, word).astype(self.format), lane)
        assert lane

        def bits(term: Index) -> Value:
            value = widen(operand.at(line, term), term.lane or lane).bitcast(u16)
            is_term = self.writer.address.inside(term, operand.terms)
            return value if is_term is None else select(is_term, value, 0)

        count = 2 * lane.extent
        if word.lane:
            halves = bits((word - Index.of(lane)) * 2 + lanes(count))
        else:
            zipped = [i // 2 + i % 2 * lane.extent for i in range(count)]
            halves = k.permute(bits(word * 2), zipped, bits(word * 2 + 1))
        # The shift drops the sign, and the subtraction makes zero the greatest.
        self.least.store(0, minimum(self.least.load(0, lanes=count), (halves << 1) - 1))
        low, high = (k.permute(halves, range(half, count, 2)).astype(u32) for half in (0, 1))
        return low | high << 16

    @property
    def columns(self) -> list[Index]:
        return [lanes(self.width) + start for start in range(0, self.span, self.width)]

    @property
    def is_safe(self) -> Value:
        """Whether no sum of the pairs packed so far can be subnormal."""
        assert self.least
        least = across_lanes("minimum", self.least.load(0, lanes=2 * self.width))
        is_safe: Value = least >= 2 * bf16.encode(_LEAST_SAFE_OPERAND) - 1
        return is_safe


@dataclass(frozen=True)
class Right:
    """Strips of the right operand, each a tile wide, with `depth` words in order."""

    buffer: Buffer
    span: int
    depth: int

    def offset(self, strip: Index, word: Index) -> Index:
        return (strip * self.depth + word) * self.span

    def row(self, tile: Tile, strip: Index, word: Index) -> list[Value]:
        """The vectors that each row of a tile multiplies by one of its words."""
        start = self.offset(strip, word)
        return [tile.writer.address.load(self.buffer, start + column) for column in tile.columns]


@dataclass(frozen=True)
class UnpackedRight:
    """The right operand where it lies: `depth` words from `first` on, from the strip `leftmost`."""

    b: Operand
    leftmost: Index
    first: Index
    depth: int

    def row(self, tile: Tile, strip: Index, word: Index) -> list[Value]:
        b, address = self.b, tile.writer.address
        strip = known(address.value(self.leftmost + strip), ceil_div(b.lines, tile.span))
        term = known(address.value(self.first + word), b.terms)
        return [tile.read(b, strip * tile.span + column, term) for column in tile.columns]


def lies_in_strips(tile: Tile, b: Operand) -> bool:
    """Whether memory holds each strip of the right operand in one run, as a panel would."""
    strip, term = Axis(0, ceil_div(b.lines, tile.span)), Axis(1, b.terms)
    column = Axis(2, tile.span)
    point = b.point(Index.of(strip) * tile.span + Index.of(column), Index.of(term))
    origin = tile.writer.elements.origin(b.var, point)
    return origin is not None and (origin[1].stride(term), origin[1].stride(column)) == (
        tile.span,
        1,
    )


def pack_right(tile: Tile, b: Operand, left: Index, first: Index, strips: int, depth: int) -> Right:
    """`depth` words from `first` on, of the columns from `left` on."""
    writer, width = tile.writer, tile.width
    is_transposed = b.runs_along_terms and width > 1
    depth = round_up(depth, width) if is_transposed else depth
    buffer = k.scratch(tile.word, strips * depth * tile.span, name="right", align=64)
    right = Right(buffer, tile.span, depth)
    if not is_transposed:
        with repeat(writer.format, depth) as word, repeat(writer.format, strips) as strip:
            for column in tile.columns:
                value = tile.read(b, left + strip * tile.span + column, first + word)
                writer.address.store(buffer, right.offset(strip, word) + column, value)
        return right
    with (
        repeat(writer.format, strips) as strip,
        repeat(writer.format, tile.vectors) as vector,
        repeat(writer.format, depth // width) as square,
    ):
        corner = right.offset(strip, square * width) + vector * width + lanes(width)
        with repeat(writer.format, width) as line:
            column = left + strip * tile.span + vector * width + line
            value = tile.read(b, column, first + square * width + lanes(width))
            writer.address.store(buffer, corner + line * tile.span, value)
        lines = [corner + line * tile.span for line in range(width)]
        transposed = transpose_square([writer.address.load(buffer, line) for line in lines])
        for offset, value in zip(lines, transposed, strict=True):
            writer.address.store(buffer, offset, value)
    return right


def slab_rows(tile: Tile, a: Operand, m: int) -> int:
    """The fewest rows of the left operand that can be read well together."""
    whole_vectors = math.lcm(tile.height, tile.width)
    return tile.height if a.runs_along_terms else min(whole_vectors, round_up(m, tile.height))


def is_read_in_place(tile: Tile, a: Operand) -> bool:
    """Whether the left operand's rows lie in memory just as a panel would hold them."""
    origin = tile.writer.elements.origin(a.var, a.point(Index(), Index()))
    return origin is not None and a.var.format is tile.word and a.runs_along_terms


def read_left(tile: Tile, a: Operand, top: Index, first: Index, rows: int, depth: int) -> Left:
    """`depth` words from `first` on, of the rows from `top` on. Those past the end are anything."""
    address = tile.writer.address
    if not is_read_in_place(tile, a):
        return pack_left(tile, a, top, first, rows, depth)

    def word(row: Index, word: Index) -> Value:
        line = known(minimum(address.value(top + row), a.lines - 1), a.lines)
        return a.at(line, known(address.value(first + word), a.terms))

    return word


def pack_left(
    tile: Tile,
    a: Operand,
    top: Index,
    first: Index,
    rows: int,
    depth: int,
    before_row: Callable[[Index], None] | None = None,
) -> Left:
    """Pack in the order that is quicker to read, or row by row if there is a `before_row`."""
    writer, by_term = tile.writer, before_row is not None or a.runs_along_terms
    lines, length = (rows, depth) if by_term else (depth, rows)
    width = tile.width if tile.least else min(writer.vector_width(), power_of_two(length))
    # An odd number of vectors to a line spreads the lines over the cache's sets.
    stride = (ceil_div(length, width) | 1) * width
    buffer = k.scratch(tile.word, lines * stride, name="left", align=64)
    with repeat(writer.format, lines) as line:
        if before_row:
            before_row(line)
        with repeat(writer.format, ceil_div(length, width)) as vector:
            along = vector * width + lanes(width)
            row, word = (line, along) if by_term else (along, line)
            value = tile.read(a, top + row, first + word)
            writer.address.store(buffer, line * stride + along, value)
    if by_term:
        return lambda row, word: writer.address.load(buffer, row * stride + word)
    return lambda row, word: writer.address.load(buffer, word * stride + row)
