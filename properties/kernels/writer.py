"""The state of a kernel that is being generated: what is in scope, and which threads are here.

Every value that nothing else uses is folded into the thread's digest when its region ends, so
the outputs depend on all that is computed. A NaN's bits never reach an integer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TypeVar

from hypothesis import strategies as st

import accy
from accy import kernel as k
from accy.ir import (
    FORMATS,
    WARP,
    Array,
    Constant,
    Dim3,
    Format,
    Shape,
    Type,
    Var,
    f32,
    i1,
    i32,
    u32,
)
from accy.ir.kernel_ops import AtomicKind
from accy.kernel.values import emit, thread_rank
from properties import values
from properties.choices import Chooser

V = TypeVar("V", bound=k.Value)

HASH_MULTIPLIER = 0x9E3779B1
FORMAT_SETS = st.tuples(*[st.sampled_from((*FORMATS.values(), f32, f32, i32))] * 3).map(
    lambda formats: tuple(dict.fromkeys(formats))
)
_MOST_DEPTH = 3


class Team(IntEnum):
    """The threads that are sure to be at the same place, or to hold the same value."""

    THREAD = 0
    WARP = 1
    BLOCK = 2


@dataclass(frozen=True)
class Statement:
    """Something to write, which a whole `team` must reach."""

    write: Callable[[Writer], None]
    weight: float
    team: Team = Team.THREAD
    nests: bool = False


@dataclass(frozen=True)
class Recipe:
    """What Hypothesis draws. `seed` decides the rest."""

    grid: Dim3
    block: Dim3
    formats: tuple[Format, ...]
    lanes: int
    size: int
    statements: tuple[Statement, ...]
    seed: int

    @property
    def threads(self) -> int:
        """The threads of one block."""
        return math.prod(self.block)

    @property
    def all_threads(self) -> int:
        return math.prod(self.grid) * self.threads

    @property
    def cells(self) -> int:
        """How many elements of a writable buffer each thread owns."""
        return max(4, 1 << (self.lanes - 1).bit_length())


@dataclass(frozen=True)
class Window:
    """`size` initialised elements from `base` on, which a thread can use without a race."""

    buffer: k.Buffer
    size: int
    base: k.Value | int = 0
    is_writable: bool = False
    is_aligned: bool = True


@dataclass(frozen=True)
class Tally:
    """Elements that many threads update with one kind of atomic, whose order does not matter."""

    buffer: k.Buffer
    size: int
    kind: AtomicKind


@dataclass
class Scope:
    """What a region can use. `agreed` holds u32 values, each with the team that shares it."""

    team: Team = Team.BLOCK
    depth: int = 0
    in_loop: bool = False
    values: list[k.Value] = field(default_factory=list)
    agreed: list[tuple[Team, k.Value]] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)


class Writer(Chooser):
    """Adds random statements to the kernel that is being traced."""

    def __init__(self, recipe: Recipe, digests: k.Buffer) -> None:
        super().__init__(recipe.seed)
        self.recipe = recipe
        self.scope = Scope()
        self.shared_bytes = 0
        self.rank = thread_rank()
        x, y, z = (k.block_id(axis) for axis in ("x", "y", "z"))
        self.block_rank = (z * k.grid_size("y") + y) * k.grid_size("x") + x
        self.global_rank = self.block_rank * recipe.threads + self.rank
        self.scope.agreed += [(Team.BLOCK, self.block_rank), (Team.WARP, self.rank // WARP)]
        self._digests = digests
        self._used: set[Var] = set()
        self._room = recipe.size

    def statements(self, count: int) -> None:
        """Write up to `count` statements, as far as the recipe's size allows."""
        scope = self.scope
        allowed = [
            each
            for each in self.recipe.statements
            if each.team <= scope.team and not (each.nests and scope.depth >= _MOST_DEPTH)
        ]
        for _ in range(count):
            if self._room > 0:
                self._room -= 1
                self.weighted(allowed, [each.weight for each in allowed]).write(self)

    @contextmanager
    def region(self, team: Team = Team.BLOCK, *, is_loop: bool = False) -> Iterator[None]:
        """The inside of a branch or loop that `team` enters together."""
        outer = self.scope
        self.scope = replace(
            outer,
            team=min(team, outer.team),
            depth=outer.depth + 1,
            in_loop=outer.in_loop or is_loop,
            values=list(outer.values),
            agreed=list(outer.agreed),
            windows=list(outer.windows),
            tallies=list(outer.tallies),
        )
        yield
        self.digest(self.scope.values[len(outer.values) :])
        self.scope = outer

    def digest(self, candidates: Sequence[k.Value]) -> None:
        """Make the thread's digest depend on those of `candidates` that nothing has used."""
        unused = [value for value in candidates if value.var not in self._used]
        if unused:
            total = self._digests[self.global_rank]
            for words in map(word_of, unused):
                for word in words if words.shape else [words]:
                    total = total * HASH_MULTIPLIER + word
            self._digests[self.global_rank] = total

    def keep(self, *made: k.Value) -> None:
        self.scope.values += made

    def format(self) -> Format:
        return self.pick(self.recipe.formats)

    def shape(self) -> Shape:
        return (self.recipe.lanes,) if self.recipe.lanes and self.chance(0.25) else ()

    def type(self) -> Type:
        return Type(self.format(), self.shape())

    def value(self, type: Type) -> k.Value:
        """A value of `type`: mostly a recent one, or else made from what is at hand."""
        fitting = [value for value in self.scope.values if value.type == type]
        if fitting and self.chance(0.85):
            return self._use(self.recent(fitting))
        if self.chance(0.2):
            return self.constant(type)
        tables = [each for each in self.scope.windows if each.buffer.format is type.format]
        if tables:
            return self._read(self.pick(tables), type.shape)
        if type.shape:
            return self._read(self.pick(self.scope.windows), type.shape).astype(type.format)
        source = self._use(self.recent([each for each in self.scope.values if not each.shape]))
        return (word_of(source) + self.rank).astype(type.format)

    def _use(self, value: k.Value) -> k.Value:
        # A use can hide most bits, as a comparison does, so some values are digested anyway.
        if self.chance(0.7):
            self._used.add(value.var)
        return value

    def _read(self, window: Window, shape: Shape) -> k.Value:
        lanes = shape[0] if shape else None
        starts = window.size - math.prod(shape) + 1
        index = (self.global_rank + self.between(0, 9)) % starts + window.base
        return window.buffer.load(index, lanes=lanes)

    def constant(self, type: Type) -> k.Value:
        recipe = self.pick((values.ordinary, values.small_integers, values.at_edges))
        return emit("constant", value=Constant.of(self.array(recipe, type)))

    def below(self, limit: int, shape: Shape = (), team: Team = Team.THREAD) -> k.Value:
        """A u32 from 0 to `limit - 1`, on which `team` agrees."""
        if shape:
            spread = k.constant(u32, [self.between(0, limit) for _ in range(shape[0])])
            return (spread + self.below(limit)) % limit
        if team is Team.THREAD:
            seed = self.value(Type(u32)) + self.global_rank
        else:
            seed = self.recent([value for sharers, value in self.scope.agreed if sharers >= team])
        return ((seed + self.between(0, 99)) * HASH_MULTIPLIER >> 16) % limit

    def flag(self, shape: Shape = (), team: Team = Team.THREAD) -> k.Value:
        """A predicate that is seldom the same everywhere, but on which `team` agrees."""
        if team is Team.THREAD and self.chance(0.25):
            return self.value(Type(i1, shape))
        if team is Team.THREAD and not shape and self.chance(0.4):
            return self.rank < self.between(1, self.recipe.threads)
        return self.below(self.between(2, 4), shape, team) != 0

    def team(self) -> Team:
        """A team to branch or loop together; a larger one than is here would gain nothing."""
        return min(self.scope.team, self.pick((Team.THREAD, *Team)))

    def shared(self, format: Format, size: int, align: int = 16) -> k.Buffer:
        """New shared memory, static or dynamic."""
        if self.chance(0.6):
            return k.shared(format, size, align=align)
        offset = self.shared_bytes + -self.shared_bytes % align
        self.shared_bytes = offset + size * format.nbytes
        return k.dynamic_shared(format, offset)

    def contents(self, format: Format, size: int) -> Array:
        return self.array(values.full_precision, Type(format, (size,)))


def without_nan(value: V) -> V:
    """`value` with a number in place of a NaN, whose sign and payload are free."""
    return accy.select(accy.isnan(value), 7, value) if value.format.is_float else value


def word_of(value: V) -> V:
    """A u32 for each lane, which depends on all of its bits."""
    bits = without_nan(value).bitcast(value.format.unsigned) if value.format.is_float else value
    return (bits + (bits >> 32) * 3 if bits.format.bits == 64 else bits).astype(u32)
