"""Generated tile kernels. Each block writes only its own cells, and every loop is counted.

Each value that nothing else uses is folded into a digest, which the block stores when the region
ends. As in thread kernels, a NaN's bits never reach an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

import accy
from accy import tile as t
from accy.ir import COMBINERS, INTEGERS, SCALAR_OPS, Format, Program, Shape, Type, Var, i32, u32
from accy.ir.tile_ops import ACCUMULATORS
from accy.tile.definition import is_tile
from properties import values
from properties.choices import Chooser, mostly
from properties.generation import seeds
from properties.kernels import arithmetic
from properties.kernels.writer import FORMAT_SETS, HASH_MULTIPLIER, word_of
from properties.launches import Launch

_MOST_DEPTH = 2
_LARGEST = 1024
_TABLE_SIZE = 37
_GRIDS = ((1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1), (1, 2, 2))


@dataclass(frozen=True)
class TileRecipe:
    """What Hypothesis draws. `seed` decides the rest."""

    grid: tuple[int, int, int]
    cell: int
    formats: tuple[Format, ...]
    size: int
    statements: tuple[tuple[Callable[[_TileWriter], None], float], ...]
    seed: int


class _TileWriter(Chooser):
    """Adds random statements to the tile kernel that is being traced."""

    def __init__(self, recipe: TileRecipe, digests: t.Pointer, *memory: Any) -> None:
        super().__init__(recipe.seed)
        self.recipe = recipe
        formats, count = recipe.formats, len(recipe.formats)
        self.own: dict[Format, t.Cells] = dict(zip(formats, memory[:count], strict=True))
        self.tables: dict[Format, t.Pointer] = dict(zip(formats, memory[count:], strict=True))
        x, y, z = (t.block_id(axis) for axis in ("x", "y", "z"))
        self.rank = (z * t.grid_size("y") + y) * t.grid_size("x") + x
        self.values: list[t.Tile] = []
        self._digest = digests + self.rank
        self._used: set[Var] = set()
        self._depth, self._room = 0, recipe.size

    def statements(self, count: int) -> None:
        barred = (_branch, _counted_loop, _open_loop) if self._depth >= _MOST_DEPTH else ()
        allowed = [each for each in self.recipe.statements if each[0] not in barred]
        for _ in range(count):
            if self._room > 0:
                self._room -= 1
                self.weighted(*zip(*allowed, strict=True))(self)

    @contextmanager
    def region(self, *given: t.Tile) -> Iterator[None]:
        """The inside of a branch or loop, which starts with some statements."""
        outer, self.values = self.values, [*self.values, *given]
        self._depth += 1
        self.statements(self.between(1, 3))
        yield
        self.digest(self.values[len(outer) :])
        self._depth -= 1
        self.values = outer

    def digest(self, candidates: Sequence[t.Tile]) -> None:
        unused = [word_of(x) for x in candidates if x.var not in self._used]
        if unused:
            total = self._digest.load()
            for words in unused:
                weights = t.iota(u32, words.type.size).reshape(words.shape) * 2 + 1
                total = total * HASH_MULTIPLIER + (words * weights).sum()
            self._digest.store(total)

    def keep(self, *made: t.Tile) -> None:
        self.values += made

    def format(self) -> Format:
        return self.pick(self.recipe.formats)

    def shape(self, size: int | None = None) -> Shape:
        """Mostly that of a value at hand, or else `size` elements on up to three axes."""
        if size is None and self.values and self.chance(0.6):
            return self.recent(self.values).shape
        bits = (size or self.pick((1, 4, 32, self.recipe.cell, self.recipe.cell))).bit_length() - 1
        cuts = sorted(self.between(0, bits) for _ in range(self.between(0, 2)))
        shape = tuple(1 << (b - a) for a, b in zip((0, *cuts), (*cuts, bits), strict=True))
        return () if not bits and self.chance(0.7) else shape

    def type(self) -> Type:
        return Type(self.format(), self.shape())

    def value(self, type: Type) -> t.Tile:
        """A value of `type`: mostly a recent one, or else read from memory."""
        fitting = [x for x in self.values if (x.format, x.type.size) == (type.format, type.size)]
        if fitting and self.chance(0.85):
            found = self.recent(fitting)
            if self.chance(0.7):
                self._used.add(found.var)
            return found.reshape(type.shape)
        if type.size <= 128 and self.chance(0.15):
            return t.constant(self.array(self.pick((values.ordinary, values.at_edges)), type))
        format = type.format if type.format in self.tables else self.format()
        places = self.tables[format] + self.below(_TABLE_SIZE, type.shape)
        return places.load().astype(type.format)

    def below(self, limit: int, shape: Shape = ()) -> t.Tile:
        """Scattered i32 values from 0 to `limit - 1`."""
        places = t.iota(u32, math.prod(shape)).reshape(shape) + self.rank.astype(u32)
        return (((places + self.between(0, 99)) * HASH_MULTIPLIER >> 16) % limit).astype(i32)

    def flag(self, shape: Shape = ()) -> t.Tile:
        if self.chance(0.4):
            return word_of(self.value(Type(self.format(), shape))) % 3 != 0
        return self.below(3, shape) != 0

    def array_tile(self) -> t.Tile:
        """A value with at least one axis."""
        type = self.type()
        return self.value(replace(type, shape=type.shape or (self.recipe.cell,)))

    def combiner(self, format: Format) -> Any:
        return self.pick([name for name in COMBINERS if format in SCALAR_OPS[name].formats])

    def hints(self) -> dict[str, int] | None:
        gpus = self.shuffled(("sm_86", "sm_90", "sm_100"))[: self.between(1, 2)]
        return {gpu: self.between(1, 10) for gpu in gpus} if self.chance(0.2) else None


def _rearrange(writer: _TileWriter) -> None:
    x = writer.array_tile()
    rank, has_room = len(x.shape), 2 * x.type.size <= _LARGEST
    match writer.pick(("permute", "extract", *("cat", "broadcast") * has_room)):
        case "permute":
            made = x.permute(writer.shuffled(range(rank)))
        case "extract":
            shape = [extent >> writer.between(0, extent.bit_length() - 1) for extent in x.shape]
            counts = [whole // part for whole, part in zip(x.shape, shape, strict=True)]
            # A traced index may be out of range, on either side.
            index: list[Any] = [
                writer.pick((writer.between(0, n - 1), writer.below(n + 2) - 1)) for n in counts
            ]
            made = x.extract(index, shape)
        case "cat":
            made = t.cat(x, writer.value(x.type), writer.between(0, rank - 1))
        case _:
            at = writer.between(0, rank)
            before, after = x.shape[:at], x.shape[at:]
            made = x.reshape(*before, 1, *after).broadcast(*before, 2, *after)
    writer.keep(made)


def _reduce(writer: _TileWriter) -> None:
    x = writer.array_tile()
    axes = writer.shuffled(range(len(x.shape)))[: writer.between(1, 2)]
    writer.keep(x.reduce(writer.combiner(x.format), axes, keepdims=writer.chance(0.3)))


def _scan(writer: _TileWriter) -> None:
    x = writer.array_tile()
    axis = writer.between(0, len(x.shape) - 1)
    writer.keep(x.scan(writer.combiner(x.format), axis, reverse=writer.chance(0.4)))


def _matmul(writer: _TileWriter) -> None:
    format = writer.pick([f for f in writer.recipe.formats if f in ACCUMULATORS] or [accy.f16])
    rows, depth, columns = (writer.pick((1, 2, 8, 16)) for _ in range(3))
    batch = (2,) * writer.chance(0.2)
    a, b = (writer.value(Type(format, (*batch, *s))) for s in ((rows, depth), (depth, columns)))
    start = writer.value(Type(ACCUMULATORS[format], (*batch, rows, columns)))
    writer.keep(t.matmul(a, b, start) if writer.chance(0.5) else a @ b)


def _own_cell(writer: _TileWriter) -> None:
    format, shape = writer.format(), (writer.recipe.cell,)
    options: dict[str, Any] = {"latency": writer.hints()}
    if writer.chance(0.4):
        options["mask"] = writer.flag(shape)
    value = writer.value(Type(format, shape))
    if writer.chance(0.6):
        writer.own[format].store(value, writer.rank, **options)
    else:
        writer.keep(writer.own[format].load(writer.rank, other=value, **options))


def _through_scratch(writer: _TileWriter) -> None:
    """Elements change threads on the way, so the order of the accesses matters."""
    x = writer.value(writer.type())
    size = x.type.size
    start = t.scratch(x.format, size + 3, align=writer.pick((8, 16, 64))) + writer.between(0, 3)
    places = t.iota(i32, size).reshape(x.shape)
    (start + places).store(x)
    if writer.chance(0.5):
        (start + (size - 1 - places)).store(writer.value(x.type), mask=writer.flag(x.shape))
    writer.keep((start + writer.below(size, writer.shape())).load())


def _from_global(writer: _TileWriter) -> None:
    size, shape = writer.pick((1, 5, 8, 130)), writer.shape()
    contents = writer.array(values.full_precision, Type(writer.format(), (size,)))
    table = t.module_global(f"table_{writer.between(0, 2**32)}", contents)
    places = writer.below(size + 2, shape)
    writer.keep((table + places).load(mask=places < size, other=1, latency=writer.hints()))


def _check(writer: _TileWriter) -> None:
    t.assert_(writer.below(5, writer.shape()) < 5, "a remainder is too large")


def _branch(writer: _TileWriter) -> None:
    types = [writer.type() for _ in range(writer.between(0, 2))]

    def side() -> list[t.Tile]:
        with writer.region():
            return list(map(writer.value, types))

    writer.keep(*t.cond(writer.flag(), side, side))


def _carries(writer: _TileWriter) -> list[t.Tile]:
    type = writer.type()
    return [writer.value(writer.pick((type, writer.type()))) for _ in range(writer.between(0, 2))]


def _counted_loop(writer: _TileWriter) -> None:
    format, step = writer.pick(INTEGERS), writer.between(1, 3)
    lower = writer.pick((0, int(format.max) - 7, int(format.min)))
    upper = writer.below(8).astype(format) + lower
    stride: Any = writer.pick((step, step, writer.below(3).astype(format)))

    def body(counter: t.Tile, carries: list[t.Tile]) -> list[t.Tile]:
        with writer.region(counter, *carries):
            return [writer.value(each.type) for each in carries]

    writer.keep(*t.for_loop(lower, upper, stride, _carries(writer), body))


def _open_loop(writer: _TileWriter) -> None:
    def body(state: tuple[t.Tile, list[t.Tile]]) -> tuple[t.Tile, list[t.Tile]]:
        fuel, carries = state
        t.break_if(fuel <= 0, state)
        with writer.region(*carries):
            following = [writer.value(each.type) for each in carries]
            if writer.chance(0.5):
                t.break_if(writer.flag() & (fuel == 2), (fuel, following))
            return fuel - 1, following

    fuel, carries = t.loop(body, (writer.below(4), _carries(writer)))
    writer.keep(fuel, *carries)


_ALWAYS = (arithmetic.scalar_op, 8), (arithmetic.convert, 2), (_own_cell, 2)
_OPTIONAL = (
    *((arithmetic.bitcast, 0.5), (arithmetic.select, 1), (_rearrange, 4), (_reduce, 2)),
    *((_scan, 1), (_matmul, 1), (_through_scratch, 1), (_from_global, 0.5), (_check, 0.3)),
    *((_branch, 1), (_counted_loop, 1), (_open_loop, 1)),
)

recipes = st.builds(
    TileRecipe,
    grid=st.sampled_from(_GRIDS),
    cell=st.sampled_from((1, 2, 8, 16, 32, 64, 64, 128, 256, 512)),
    formats=FORMAT_SETS,
    size=st.sampled_from(range(3, 11)),
    statements=mostly(_ALWAYS, _OPTIONAL),
    seed=seeds,
)


def launch(recipe: TileRecipe) -> Launch:
    chooser, blocks = Chooser(recipe.seed + 1), math.prod(recipe.grid)
    # The last cell is often cut short.
    length = blocks * recipe.cell - chooser.between(0, recipe.cell - 1) * chooser.chance(0.6)
    scalar = Type(chooser.pick(recipe.formats))

    def body(digest: t.Pointer, scalar: t.Tile, *memory: Any) -> None:
        writer = _TileWriter(recipe, digest, *memory)
        writer.keep(scalar)
        writer.statements(recipe.size)
        writer.digest(writer.values)

    own = [t.cells(f, recipe.cell, shape=chooser.pick((None, [length]))) for f in recipe.formats]
    tables = [t.pointer(format, read_only=True) for format in recipe.formats]
    kernel = t.define(t.pointer(u32), scalar, *own, *tables, name=f"tile_{recipe.seed:016x}")(body)
    buffers = [Type(f, (size,)) for size in (length, _TABLE_SIZE) for f in recipe.formats]
    args: list[Any] = [np.zeros(blocks, u32.dtype), scalar, *buffers]
    return Launch(kernel, grid=recipe.grid, args=args, outputs=[0, *range(2, 2 + len(own))])


def is_repeatable(function: Program | Launch) -> bool:
    """Whether it is a launch of a tile kernel that leaves no order of roundings open."""
    kernel = function.kernel if isinstance(function, Launch) else None
    return is_tile(kernel) and not any(
        (op.name == "matmul" or op.attrs.get("op") in ("add", "mul")) and op.result.format.is_float
        for op in kernel.traced.body.walk()
    )
