"""Symbolic indices: sums of multiples of bounded atoms.

Fusion uses them to see which element a consumer needs. Schedules use them to see whether lanes
are adjacent in memory, and whether an access can leave its buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from accy.ir import Shape, Var
from accy.kernel import Value

_serials = itertools.count()


@dataclass(frozen=True)
class Axis:
    """A loop of a fused group, before a schedule has mapped it to blocks, threads or lanes."""

    number: int
    extent: int


@dataclass(frozen=True, eq=False)
class Scalar:
    """A kernel's scalar."""

    value: Value
    extent: int
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True)
class Lane:
    """The place of each lane in a vector."""

    extent: int


@dataclass(frozen=True)
class Quotient:
    index: Index
    divisor: int

    @property
    def extent(self) -> int:
        return self.index.high // self.divisor + 1


@dataclass(frozen=True)
class Remainder:
    index: Index
    extent: int


@dataclass(frozen=True)
class Gathered:
    """An element of an integer tensor, clamped."""

    var: Var
    point: Point
    extent: int


# Every atom lies in range(atom.extent).
Atom: TypeAlias = Axis | Scalar | Lane | Quotient | Remainder | Gathered


class Index:
    """`constant` plus each atom times its coefficient. It lies from `low` to `high`, inclusive."""

    __slots__ = ("_hash", "constant", "depth", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.constant = constant
        self.terms: dict[Atom, int] = {}
        self.low = self.high = constant
        self.depth = 0
        for atom, n in terms.items() if terms else ():
            if n and (last := atom.extent - 1) > 0:
                self.terms[atom] = n
                if n > 0:
                    self.high += n * last
                else:
                    self.low += n * last
                for index in _inside(atom):
                    self.depth = max(self.depth, 1 + index.depth)
        self._hash = hash((constant, frozenset(self.terms.items())))

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(0, {atom: 1})

    def __repr__(self) -> str:
        return " + ".join([*(f"{n}*{atom}" for atom, n in self.terms.items()), str(self.constant)])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index) or self._hash != other._hash:
            return False
        return (self.constant, self.terms) == (other.constant, other.terms)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, n in other.terms.items():
            terms[atom] = terms.get(atom, 0) + n
        return _rejoined(Index(self.constant + other.constant, terms))

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index(self.constant * factor, {a: n * factor for a, n in self.terms.items()})

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole, rest
        # (11*i + j) % 10 is i + j, if that is under 10. Sliding windows are made this way.
        least = Index(rest.constant, {atom: n % divisor for atom, n in rest.terms.items()})
        if least.within(divisor):
            return whole + Index(0, {atom: n // divisor for atom, n in rest.terms.items()}), least
        # (16*i + lane) % 64 is 16*(i % 4) + lane, which keeps the lanes adjacent.
        for factor in sorted({math.gcd(n, divisor) for n in rest.terms.values()} - {1})[::-1]:
            coarse, fine = rest._split(factor)
            if fine.high < factor:
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        return whole + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that this is `whole * divisor + rest` and `rest` is >= 0."""
        rest = Index(self.constant, {a: n for a, n in self.terms.items() if n % divisor})
        shift = rest.low // divisor
        whole = {a: n // divisor for a, n in self.terms.items() if not n % divisor}
        return Index(shift, whole), rest - shift * divisor

    @property
    def is_linear(self) -> bool:
        """Whether this is a sum of multiples of axes."""
        return all(isinstance(atom, Axis) for atom in self.terms)

    @property
    def overlaps(self) -> bool:
        """Whether its atoms have more values together than it has, as in sliding windows."""
        return math.prod(atom.extent for atom in self.terms) > self.high - self.low + 1

    def in_lane(self, number: int) -> int | None:
        """The value in one lane, or None if that depends on anything but the lane."""
        total = self.constant
        for atom, n in self.terms.items():
            if isinstance(atom, Lane):
                total += n * number
                continue
            inner = atom.index.in_lane(number) if isinstance(atom, Quotient | Remainder) else None
            if inner is None:
                return None
            total += n * (
                inner // atom.divisor if isinstance(atom, Quotient) else inner % atom.extent
            )
        return total

    def at(self, place: Mapping[Axis, Index]) -> Index:
        """This linear index, with an index put in for each axis. Other axes are at 0."""
        terms = (index * self.terms.get(axis, 0) for axis, index in place.items())
        return sum(terms, Index(self.constant))

    def within(self, extent: int) -> bool:
        return self.low >= 0 and self.high < extent

    @property
    def reach(self) -> int:
        """The greatest magnitude of this index, or of any that it is computed from."""
        return max(-self.low, self.high, *(index.reach for index in self._nested()))

    def is_multiple(self, factor: int) -> bool:
        for atom, n in self.terms.items():
            # `n * (x % d)` differs from `n * x` by a multiple of `n * d`.
            if n % factor and isinstance(atom, Remainder) and n * atom.extent % factor == 0:
                return (self + (atom.index - Index.of(atom)) * n).is_multiple(factor)
        return all(n % factor == 0 for n in (self.constant, *self.terms.values()))

    def _nested(self) -> Iterator[Index]:
        return (index for atom in self.terms for index in _inside(atom))

    def atoms(self) -> Iterator[Atom]:
        """The atoms at any depth."""
        for atom in self.terms:
            yield atom
            for index in _inside(atom):
                yield from index.atoms()

    def stride(self, atom: Atom) -> int | None:
        """How much this grows with `atom`, or None if that is not a constant."""
        is_nested = any(atom in index.atoms() for index in self._nested())
        return None if is_nested else self.terms.get(atom, 0)

    @property
    def lane(self) -> Lane | None:
        """What makes this a vector, if it is one."""
        return next((atom for atom in self.atoms() if isinstance(atom, Lane)), None)


Point: TypeAlias = tuple[Index, ...]


def _inside(atom: Atom) -> Point:
    """The indices that `atom` is computed from."""
    if isinstance(atom, (Quotient, Remainder)):
        return (atom.index,)
    return atom.point if isinstance(atom, Gathered) else ()


def _rejoined(index: Index) -> Index:
    """`index` with `d * (x // d) + x % d` turned back into `x`."""
    for atom, n in index.terms.items():
        if isinstance(atom, Remainder):
            quotient = Quotient(atom.index, atom.extent)
            if index.terms.get(quotient) == n * atom.extent:
                others = {a: m for a, m in index.terms.items() if a not in (atom, quotient)}
                return Index(index.constant, others) + atom.index * n
    return index


def known(value: Value, extent: int) -> Index:
    """The index that a kernel's scalar holds, on the promise that it is in `range(extent)`."""
    return Index.of(Scalar(value, extent))


def lanes(count: int) -> Index:
    """0, 1, 2... across a vector. One lane is a scalar."""
    return Index.of(Lane(count))


def ravel(point: Sequence[Index], shape: Sequence[int]) -> Index:
    """The place of `point` in C order."""
    offset = Index()
    for coordinate, extent in zip(point, shape, strict=True):
        offset = offset * extent + coordinate
    return offset


def unravel(offset: Index, shape: Shape) -> Point:
    """The point at a place in C order. An offset past the end overflows the slowest axis."""
    if max(shape, default=1) <= 1:
        return (Index(),) * len(shape)
    slowest = next(axis for axis, extent in enumerate(shape) if extent > 1)
    point = [Index()] * len(shape)
    for axis in range(len(shape) - 1, slowest, -1):
        offset, point[axis] = divmod(offset, shape[axis])
    point[slowest] = offset
    return tuple(point)
