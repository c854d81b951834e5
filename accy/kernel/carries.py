"""Loop-carried values. A Python number takes the format of the first value it is combined with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from accy.ir import Format, Region, Type, Var, flatten
from accy.kernel.values import Value, as_value
from accy.tracing import Trace, natural_format
from accy.tracing.trace import Scope


class Carries:
    """The types of a loop's carries. A Python number's is None until its format is known."""

    def __init__(self, trace: Trace, init: object) -> None:
        self.trace = trace
        self.leaves, self.tree = flatten(init)
        self.types = [leaf.type if isinstance(leaf, Value) else None for leaf in self.leaves]
        self._entered: dict[Scope, list[Value]] = {}

    def settle(self, position: int, format: Format | None = None) -> Type:
        """The type of a carry. One that has none yet takes `format`, or its number's own."""
        type = self.types[position] or Type(format or natural_format([self.leaves[position]]))
        self.types[position] = type
        return type

    def settled(self) -> list[Type]:
        return [self.settle(position) for position in range(len(self.leaves))]

    def enter(self, scope: Scope) -> Any:
        """The carry, as the user's function for one of the loop's regions receives it."""
        self._entered[scope] = [_Carry(self, i, scope) for i in range(len(self.leaves))]
        return self.tree.build(self._entered[scope])

    def finish(self, scope: Scope, yields: Sequence[Var], *counter: Var) -> Region:
        params = *counter, *(carry.var for carry in self._entered[scope])
        return replace(scope.finish(yields), params=params)

    def initial(self) -> list[Var]:
        pairs = zip(self.leaves, self.settled(), strict=True)
        return [as_value(leaf, type.format).var for leaf, type in pairs]


class _Carry(Value):
    """It becomes a parameter of its region when something first needs its format."""

    def __init__(self, carries: Carries, position: int, scope: Scope) -> None:
        self.trace = carries.trace
        self._carries, self._position, self._scope = carries, position, scope

    @cached_property
    def var(self) -> Var:  # type: ignore[override]
        return self.trace.parameter(self._carries.settle(self._position), self._scope)

    @property
    def _is_number(self) -> bool:
        return self._carries.types[self._position] is None

    def _meet(self, others: Sequence[object]) -> None:
        for other in others:
            if isinstance(other, Value) and not (isinstance(other, _Carry) and other._is_number):
                self._carries.settle(self._position, other.format)

    def like(self, var: Var) -> Any:
        return Value(self.trace, var)
