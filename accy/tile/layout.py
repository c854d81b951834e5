"""How a block's threads hold a tile, and how they pass its elements to each other.

Every extent is a power of two, so each bit of an element's number, in C order, belongs to one
axis. A thread's share is a vector: a *place* is a thread's id, with a lane's number in the bits
above it. A `View` says which bit of the element's number each bit of the place stands for, or None
where places that differ in that bit hold copies. Broadcasting, permuting and reducing only move
or drop such bits.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from accy import kernel as k
from accy.ir import BufferType, Format, Shape, Var, u32
from accy.kernel import Buffer, Value

View: TypeAlias = tuple[int | None, ...]


def log2(count: int) -> int:
    return count.bit_length() - 1


def axis_bits(shape: Shape) -> list[range]:
    """For each axis, the bits of an element's number that count along it."""
    ends = list(itertools.accumulate(map(log2, reversed(shape)), initial=0))
    return list(itertools.starmap(range, itertools.pairwise(ends)))[::-1]


def renumbered(view: View, bits: dict[int, int]) -> View:
    """`view` of another tile, whose bit `bits[i]` is this one's bit `i`. The others are dropped."""
    return tuple(None if bit is None else bits.get(bit) for bit in view)


def pick(value: Value, lanes: Sequence[int]) -> Value:
    """Some lanes of a share. One lane is a scalar."""
    if list(lanes) == list(range(value.type.size)):
        return value
    if not value.shape:
        return k.splat(value, len(lanes))
    return value[lanes[0]] if len(lanes) == 1 else k.permute(value, lanes)


class Access(NamedTuple):
    """`owners` is equal for accesses in which each element is touched by the same one thread."""

    buffer: Var
    writes: bool
    owners: Hashable


class ThreadBlock:
    """The threads of a kernel that is being built, and what they did since the last barrier."""

    def __init__(self, threads: int, parameters: Sequence[Var], formats: Sequence[Format]) -> None:
        self.bits = log2(threads)
        self.thread = k.thread_id()
        self.pending: frozenset[Access] = frozenset()
        self._parameters = set(parameters)
        # Their sizes are known only at the end.
        self._exchanges = {format: k.shared(format, 1, name="exchange") for format in formats}
        self.exchange_sizes = {each.var: 0 for each in self._exchanges.values()}

    def natural(self, size: int) -> View:
        """Element `i` is with thread `i % threads`. A small tile is repeated over the threads."""
        return (*range(log2(size)), *[None] * (self.bits - log2(size)))

    def shape(self, view: View) -> Shape:
        """The shape of a thread's share."""
        return (1 << len(view) - self.bits,) if len(view) > self.bits else ()

    def lane_numbers(self, view: View) -> list[int]:
        """What each lane adds to the number of the thread's first element."""
        numbers = [0]
        for bit in view[self.bits :]:
            numbers += [n if bit is None else n + (1 << bit) for n in numbers]
        return numbers

    def numbers(self, view: View) -> Value:
        """The numbers of the elements that this thread holds."""
        first = self._first_number(view)
        return first + k.constant(u32, self.lane_numbers(view)) if self.shape(view) else first

    def _first_number(self, view: View) -> Value:
        masks: dict[int, int] = defaultdict(int)
        for place, bit in enumerate(view[: self.bits]):
            if bit is not None:
                masks[bit - place] |= 1 << place
        total = None
        for shift, mask in masks.items():
            part = self.thread if mask + 1 == 1 << self.bits else self.thread & mask
            part = part << shift if shift > 0 else part >> -shift if shift else part
            total = part if total is None else total | part
        return k.constant(u32, 0) if total is None else total

    def is_first_copy(self, view: View) -> Value | None:
        """Whether this thread is the one that writes a replicated element; None if all write."""
        copies = sum(1 << place for place, bit in enumerate(view[: self.bits]) if bit is None)
        return (self.thread & copies) == 0 if copies else None

    def barrier(self) -> None:
        k.barrier()
        self.pending = frozenset()

    def order(self, buffer: Var, *, writes: bool, owners: Hashable = None) -> None:
        """Make ready for an access: wait for the earlier ones that it could race with."""
        if any(
            (writes or earlier.writes)
            and self._may_overlap(buffer, earlier.buffer)
            and (owners is None or owners != earlier.owners)
            for earlier in self.pending
        ):
            self.barrier()
        self.pending |= {Access(buffer, writes, owners)}

    def _may_overlap(self, a: Var, b: Var) -> bool:
        """A parameter may be given another's buffer, or a module global's."""
        is_global = all(isinstance(x.type, BufferType) and x.type.space == "global" for x in (a, b))
        could_be_passed = not self._parameters.isdisjoint((a, b))
        return a is b or (is_global and could_be_passed and a.format is b.format)

    def publish(self, *shares: tuple[Value, View]) -> Buffer:
        """Put tiles of one format into shared memory, one after another, for all to read."""
        exchange, start = self._exchanges[shares[0][0].format], 0
        self.order(exchange.var, writes=True)
        for value, view in shares:
            exchange.store(self.numbers(view) + start, value, mask=self.is_first_copy(view))
            start += 1 << sum(bit is not None for bit in view)
        self.exchange_sizes[exchange.var] = max(self.exchange_sizes[exchange.var], start)
        self.order(exchange.var, writes=False)
        return exchange

    def fetch(self, buffer: Buffer, view: View, start: Value | int = 0) -> Value:
        """This thread's share of the tile at `start`. Lanes that hold copies share a load."""
        wanted = self.lane_numbers(view)
        distinct = list(dict.fromkeys(wanted))
        first = self._first_number(view) + start
        loaded = buffer[first + k.constant(u32, distinct) if len(distinct) > 1 else first]
        return pick(loaded, [distinct.index(number) for number in wanted])

    def rearranged(self, value: Value, size: int, view: View) -> Value:
        """The share in `view` of a tile that is held in the natural way."""
        held = self.natural(size)
        if view[: self.bits] == held[: self.bits]:
            return pick(value, [number >> self.bits for number in self.lane_numbers(view)])
        return self.fetch(self.publish((value, held)), view)
