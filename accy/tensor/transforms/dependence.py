"""Which values of a region depend on which. An op's results all depend on all of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import TypeAlias

from accy.ir import Op, Region, Var

Flags: TypeAlias = Sequence[bool]
# The results of an op that its operands can affect.
Affected: TypeAlias = Callable[[Op], Iterable[Var]]


def all_results(op: Op) -> Iterable[Var]:
    return op.results


def downstream(region: Region, params: Flags, affected: Affected) -> list[bool]:
    """Which yields the flagged parameters reach."""
    reached = set(compress(region.params, params))
    for op in region.ops:
        if not reached.isdisjoint(op.operands):
            reached.update(affected(op))
    return [var in reached for var in region.yields]


def upstream(region: Region, yields: Flags, affected: Affected) -> set[Var]:
    """The values that reach the flagged yields."""
    reaching = set(compress(region.yields, yields))
    for op in reversed(region.ops):
        if not reaching.isdisjoint(affected(op)):
            reaching.update(op.operands)
    return reaching


def fixed_point(flags: Flags, carries: int, once: Callable[[Flags], Flags]) -> tuple[Flags, Flags]:
    """Propagate flags through a loop's body until no more carries are flagged.

    `once` maps the flags of one side to those of the other. The carries come first on both.
    """
    while True:
        other = once(flags)
        carried = either(flags[:carries], other[:carries])
        if carried == list(flags[:carries]):
            return flags, [*carried, *other[carries:]]
        flags = [*carried, *flags[carries:]]


def either(first: Flags, second: Flags) -> list[bool]:
    return [a or b for a, b in zip(first, second, strict=True)]
