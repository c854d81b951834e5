"""Named axes: the spec of a tensor, and the checks on names and extents."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from accy.ir import AccyError, Format, FormatLike, Shape, Type, as_format
from accy.ir.table import check_type
from accy.tracing import step

T = TypeVar("T")
Names: TypeAlias = tuple[str, ...]
Extents: TypeAlias = Mapping[str, int]


@dataclass(frozen=True, repr=False)
class Spec:
    """A tensor without its contents."""

    format: Format
    axis_names: Names
    shape: Shape

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.shape, strict=True))

    @property
    def type(self) -> Type:
        return Type(self.format, self.shape)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={extent}" for name, extent in self.axes.items())
        return f"{self.format}[{axes}]"


@step
def spec(format: FormatLike, axes: Extents | None = None, /, **extents: int) -> Spec:
    """A format and ordered axes, as in `spec(accy.f32, row=4, col=8)`."""
    given = keywords(axes, extents)
    made = Spec(as_format(format), distinct(given), integers(given.values(), "an extent"))
    check_type(made.type, "graph")
    return made


def keywords(mapping: Mapping[str, T] | None, named: Mapping[str, T]) -> dict[str, T]:
    """Axes that were given as a mapping, as keywords, or as both."""
    if mapping is None:
        return dict(named)
    if not isinstance(mapping, Mapping):
        raise AccyError("bad_axis", f"give axes as keywords or a mapping, not as {mapping!r}")
    distinct([*mapping, *named])
    return {**mapping, **named}


def integers(values: Iterable[Any], what: str) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise AccyError("bad_shape", f"{values!r} is not a sequence of integers")
    items = tuple(values)
    for value in items:
        if not isinstance(value, numbers.Integral):
            raise AccyError("bad_shape", f"{what} must be a Python int, not {value!r}")
    return tuple(map(int, items))


def distinct(names: Iterable[str]) -> Names:
    given = tuple(names)
    for position, name in enumerate(given):
        if not isinstance(name, str) or not name:
            raise AccyError(
                "bad_axis", f'{name!r} is not the name of an axis. Write strings: "row", "col".'
            )
        if name.startswith("#"):
            raise AccyError(
                "reserved_axis",
                f"names that start with # are reserved for transforms. Leave it off {name!r}.",
            )
        if name in given[:position]:
            raise AccyError("repeated_axis", f"axis {name!r} appears twice. Name each axis once.")
    return given


def numbered(rank: int) -> Names:
    """The names of axes that have only positions."""
    return tuple(map(str, range(rank)))


def positions(names: Sequence[str], wanted: Iterable[str]) -> tuple[int, ...]:
    """Where each of `wanted` stands among `names`."""
    chosen = distinct(wanted)
    for name in chosen:
        if name not in names:
            known = f"Use one of: {', '.join(map(repr, names))}." if names else "This is a scalar."
            raise AccyError("unknown_axis", f"there is no axis {name!r}. {known}")
    return tuple(map(names.index, chosen))


def stacked_names(axis: str, names: Names) -> Names:
    if axis in names:
        raise AccyError(
            "repeated_axis",
            f"a result already has the axis {axis!r} that results are stacked along. "
            f'Rename it: y.rename({axis}="other").',
        )
    return axis, *names


def without(axes: Extents, names: Sequence[str]) -> dict[str, int]:
    return {name: extent for name, extent in axes.items() if name not in names}


def union(op: str, operands: Iterable[Extents]) -> dict[str, int]:
    """The axes of all the operands of `op`, in order of first appearance."""
    joined: dict[str, int] = {}
    for axes in operands:
        for name, extent in axes.items():
            if joined.setdefault(name, extent) != extent:
                raise AccyError(
                    "extent_mismatch",
                    f"axis {name!r} has extent {joined[name]} in one operand of {op} and {extent} "
                    "in another. If they are different axes, rename one: "
                    f'y.rename({name}="other").',
                )
    return joined
