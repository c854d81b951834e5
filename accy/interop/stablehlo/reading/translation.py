"""Walking a module's functions, and adding each op's rule to a trace. Calls are inlined."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from accy import limits
from accy.interop.stablehlo.checks import TOLERANCES
from accy.interop.stablehlo.reading.rules import RULES
from accy.interop.stablehlo.syntax import MlirBlock, Site, Statement, Write, unsupported
from accy.ir import AccyError, Var, flatten, require
from accy.tensor import regions
from accy.tensor.positional import Node
from accy.tracing import Trace

_CALLS = ("func.call", "stablehlo.composite")
CHECKS = {f"stablehlo.custom_call @{name}": name for name in TOLERANCES}
KNOWN = frozenset({*RULES, *_CALLS, *CHECKS})


@dataclass
class Translation:
    """`checks` are the `check.*` calls with their operands, and `literals` the module's constants.

    Those that are `inputs` were returned by a function without arguments. If it `widens`, long
    reductions of narrow floats accumulate in f32.
    """

    trace: Trace
    function: Callable[[str], MlirBlock]
    widens: bool
    checks: list[tuple[Statement, list[Node]]] = field(default_factory=list)
    literals: set[Var] = field(default_factory=set)
    inputs: set[Var] = field(default_factory=set)
    _writes: dict[Var, Write] = field(default_factory=dict)
    _sizes: dict[str, tuple[int, int]] = field(default_factory=dict)

    def enter(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        self._measure(self.function(name), [name], 0)
        return self._run(self.function(name), ChainMap(), arguments)

    def _measure(self, block: MlirBlock, callers: list[str], depth: int) -> tuple[int, int]:
        """How many ops a block has once it is inlined, and how deep. Too many are refused early."""
        count, height = 0, 0
        for statement in block.statements:
            try:
                limits.check("levels of calls and regions", depth, limits.NESTING)
                parts = [self._measure(each, callers, depth + 1) for each in statement.regions]
                if statement.name in _CALLS:
                    parts.append(self._measure_call(statement, callers, depth + 1))
                count += 1 + sum(size for size, _ in parts)
                height = max([height, *(levels + 1 for _, levels in parts)])
                limits.check("ops", count, limits.OPS)
                limits.check("levels of calls and regions", height, limits.NESTING)
            except AccyError as error:
                raise error.at(statement.source) from None
        return count, height

    def _measure_call(self, call: Statement, callers: list[str], depth: int) -> tuple[int, int]:
        callee = call.attrs["callee"]
        if callee in callers:
            raise unsupported(f"{call.name} is not supported in a recursion")
        if callee not in self._sizes:
            self._sizes[callee] = self._measure(self.function(callee), [*callers, callee], depth)
        return self._sizes[callee]

    def _run(
        self, block: MlirBlock, outer: ChainMap[Hashable, Any], given: Sequence[Any]
    ) -> list[Any]:
        values = outer.new_child(dict(zip(block.params, given, strict=True)))
        for statement in block.statements:
            try:
                with self.trace.at(statement.source):
                    results = self._apply(statement, values)
            except AccyError as error:
                raise error.at(statement.source) from None
            values.update(zip(statement.results, results, strict=True))
        return [values[key] for key in block.returns]

    def _apply(self, statement: Statement, values: ChainMap[Hashable, Any]) -> Sequence[Any]:
        operands = [values[key] for key in statement.operands]
        if statement.name in _CALLS:
            returned = self._run(self.function(statement.attrs["callee"]), ChainMap(), operands)
            if not operands:
                self.inputs.update(x.var for x in flatten(returned)[0])
            return returned
        try:
            if statement.name in CHECKS:
                return self._check(statement, operands)
            bodies = [partial(self._run, region, values) for region in statement.regions]
            if not statement.results:  # nothing will run them, yet a check there must not be lost
                for body in bodies:
                    regions.build([], body)
                return []
            types = list(statement.results.values())
            site = Site(statement.attrs, types, bodies, self._writes, self.widens)
            made = RULES[statement.name](site, *operands)
            results = [made] if isinstance(made, Node) else made
            found, declared = [x.type for x in flatten(results)[0]], flatten(types)[0]
            if found != declared:
                raise unsupported(f"it gives {found}, but declares {declared}")
        except AccyError as error:
            if error.source not in (None, statement.source):
                raise
            message = f"{statement.name}: {error.message}"
            raise AccyError(error.kind, message, statement.source) from None
        if statement.name.endswith(".constant"):
            self.literals.add(results[0].var)
        return results

    def _check(self, statement: Statement, operands: list[Any]) -> Sequence[Any]:
        if len(self.trace.scopes) > 1:
            raise unsupported("it is not supported inside a region")
        types = [x.type for x in operands if isinstance(x, Node)]
        fits = len(operands) == len(types) == 2 and types[0] == types[1] and not statement.results
        require(fits, "bad_operand", "it takes two tensors of one type, and gives nothing")
        if statement.attrs.get("min_ulp_difference"):
            raise unsupported("min_ulp_difference is not supported")
        self.checks.append((statement, operands))
        return []
