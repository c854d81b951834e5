"""A StableHLO module as plain data, so that only `reading.mlir` needs jaxlib."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from accy.ir import AccyError, Format, Source, Type, Var
from accy.tensor.positional import Node

# A tensor's type, or a tuple's.
Nested: TypeAlias = "Type | tuple[Nested, ...]"
# A region or a function: it adds its ops to the trace, and gives what it returns.
Body: TypeAlias = Callable[[Sequence[Any]], list[Any]]
# It takes the op's site, and then the operands.
Rule: TypeAlias = Callable[..., Node | Sequence[Any]]

_FLOAT8 = {"f8e4m3": "f8E4M3FN", "f8e5m2": "f8E5M2"}
# The name of a statement that stands for its one region, applied to its operands.
FORMULA = "formula"


@dataclass(frozen=True)
class Statement:
    """One op. A custom call is named by its target, and a call names its `callee`."""

    name: str
    operands: tuple[Hashable, ...]
    results: Mapping[Hashable, Nested]
    attrs: Mapping[str, Any]
    regions: tuple[MlirBlock, ...]
    source: Source | None


@dataclass(frozen=True)
class MlirBlock:
    params: Mapping[Hashable, Nested]
    statements: tuple[Statement, ...]
    returns: tuple[Hashable, ...]


class Write(NamedTuple):
    """An update that replaces the row of `target` at the clamped index `start` with `row`."""

    target: Var
    start: Var
    row: Var


@dataclass(frozen=True)
class Site:
    """An op's attributes, result types and regions. `writes` is shared by all ops.

    If it `widens`, a long reduction of narrow floats accumulates in f32.
    """

    attrs: Mapping[str, Any]
    types: Sequence[Any]
    bodies: Sequence[Body]
    writes: dict[Var, Write]
    widens: bool

    @property
    def type(self) -> Type:
        """The type of the first result."""
        first: Type = self.types[0]
        return first

    def __getitem__(self, key: str) -> Any:
        return self.attrs[key]


def format_name(format: Format) -> str:
    """The format's name in MLIR."""
    return _FLOAT8.get(format.name, format.name.replace("u", "ui"))


def unsupported(reason: str, source: Source | None = None) -> AccyError:
    return AccyError("unsupported", reason, source)
