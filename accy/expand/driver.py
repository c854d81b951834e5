"""The walk over a kernel. What an expansion emits is itself expanded, down to the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from accy.expand.core import is_core
from accy.expand.rules import expansion
from accy.ir import OPS, Kernel, Op, Region, Target, Var, infer
from accy.tracing import Trace
from accy.tracing.trace import Scope


def expand(kernel: Kernel, target: Target, is_native: Callable[[Op, Target], bool]) -> Kernel:
    """`kernel` with only core ops and those that `is_native` claims."""
    expander = _Expander(target, is_native)
    if all(map(expander.keeps, kernel.body.walk())):
        return kernel
    with expander:
        return replace(kernel, body=expander.copy(kernel.body))


class _Expander(Trace):
    """A trace that expands ops as they arrive, and builds each pure one once.

    The kernel's own ops are valid already, so they are taken over with their values, unchecked.
    """

    def __init__(self, target: Target, is_native: Callable[[Op, Target], bool]) -> None:
        super().__init__("kernel", by_user=False)
        self._target = target
        self._is_native = is_native
        self._replacements: dict[Var, Var] = {}
        self._built: dict[object, tuple[Scope, tuple[Var, ...]]] = {}

    def keeps(self, op: Op) -> bool:
        return is_core(op) or (not op.attrs.get("approx") and self._is_native(op, self._target))

    def check(self, vars: Sequence[Var]) -> None:
        pass

    def copy(self, region: Region) -> Region:
        """`region`, expanded into the innermost scope."""
        for op in region.ops:
            operands = self._replaced(op.operands)
            if op.regions or operands != op.operands:
                regions = tuple(map(self._copy_inner, op.regions))
                op = Op(op.name, operands, op.results, op.attrs, regions, op.source)
            if self.keeps(op):
                self._append(op, self.scopes[-1])
            elif op.name != "prefetch":
                with self.at(op.source):
                    self._replacements[op.result] = expansion(self, op, self._target).var
        return Region(region.params, tuple(self.scopes[-1].ops), self._replaced(region.yields))

    def emit(
        self, name: str, /, *operands: Var, regions: Sequence[Region] = (), **attrs: Any
    ) -> tuple[Var, ...]:
        key = name, operands, *attrs.items()
        if (built := self._built.get(key)) and built[0].is_open:
            return built[1]
        types, complete = infer(name, self.dialect, [v.type for v in operands], attrs, regions)
        op = Op(name, operands, tuple(map(Var, types)), complete, tuple(regions), self._source)
        scope = self.scopes[0 if name == "constant" else -1]
        if self.keeps(op):
            self._append(op, scope)
            results = op.results
        else:
            results = (expansion(self, op, self._target).var,)
        if OPS[name].pure:
            self._built[key] = scope, results
        return results

    def _append(self, op: Op, scope: Scope) -> None:
        scope.ops.append(op)
        self.producers.update(dict.fromkeys(op.results, op))

    def _copy_inner(self, region: Region) -> Region:
        with self.scope():
            return self.copy(region)

    def _replaced(self, vars: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(map(self._replacements.get, vars, vars))
