"""The SSA structure that graphs, kernels and tile kernels share. It never changes once built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from accy.errors import Source
from accy.ir.formats import Format
from accy.ir.types import BufferType, Shape, Type

T = TypeVar("T")
Dialect: TypeAlias = Literal["graph", "kernel", "tile"]


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    """An SSA value, compared by identity."""

    type: Type | BufferType

    @property
    def format(self) -> Format:
        return self.type.format

    @property
    def shape(self) -> Shape:
        return self.type.shape if isinstance(self.type, Type) else ()

    @property
    def size(self) -> int:
        return self.type.size if isinstance(self.type, Type) else 1


class Attrs(dict[str, Any]):
    """An op's attributes: a dict that cannot be changed, and so can be hashed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("an op's attributes cannot be changed")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Attrs, (dict(self),)


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One operation. `attrs` holds every attribute of its table row, defaults included."""

    name: str
    operands: tuple[Var, ...]
    results: tuple[Var, ...]
    attrs: Mapping[str, Any]
    regions: tuple[Region, ...] = ()
    source: Source | None = None

    @property
    def result(self) -> Var:
        (result,) = self.results
        return result


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    """Ops in order, with the values that they receive and yield.

    A graph's regions see only their own parameters. Others see the values around them too.
    """

    params: tuple[Var, ...]
    ops: tuple[Op, ...]
    yields: tuple[Var, ...]

    def walk(self) -> Iterator[Op]:
        """Every op at any depth, each before those inside it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def producers(self, *, nested: bool = False) -> dict[Var, Op]:
        """The op that gives each value. Those in the ops' own regions count only if `nested`."""
        return {var: op for op in (self.walk() if nested else self.ops) for var in op.results}

    def captures(self) -> tuple[Var, ...]:
        """The values from outside that are used at any depth, in order of first use."""
        defined = set(self.params)
        used: list[Var] = []
        for op in self.ops:
            used += op.operands
            for region in op.regions:
                used += region.captures()
            defined.update(op.results)
        return tuple(var for var in dict.fromkeys((*used, *self.yields)) if var not in defined)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T] | None]) -> set[T]:
    """`starts`, and all that following `neighbours` leads to. That may be a dict's `get`."""
    found, pending = set[T](), list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += neighbours(item) or ()
    return found
