"""What a rule is given, and the helpers that rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from accy.ir import Format, Shape, Type
from accy.tensor.positional import Node, reshape

# It takes a `Call` and then the schema's arguments, with a `Node` for each tensor. Its results are
# converted to the call's result types, so it may leave them in a wider format.
Rule: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Call:
    """The result types that PyTorch gives this call. `apply` runs another ATen op on nodes."""

    types: Sequence[Any]
    apply: Callable[..., Node]

    @property
    def type(self) -> Type:
        first: Type = self.types[0]
        return first

    @property
    def format(self) -> Format:
        return self.type.format

    @property
    def shape(self) -> Shape:
        return self.type.shape


def along(x: Node, dim: int) -> tuple[Node, int]:
    """`x` and the axis that `dim` names. PyTorch lets a scalar stand for a vector of one."""
    return reshape(x, x.shape or (1,)), dim % max(x.rank, 1)


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    """A window's parameter for each spatial axis, where one value may stand for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed
