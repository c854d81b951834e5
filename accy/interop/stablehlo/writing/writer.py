"""A trace that turns each of our ops into StableHLO's as it arrives.

So a rule may use any of our ops, with the contract's meaning, beside the `native` ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from accy.ir import Constant, Op, Region, Type, Var, infer
from accy.ir.nodes import Attrs
from accy.tensor import regions
from accy.tensor.positional import Node, emit_all, nodes, vars_of
from accy.tracing import Trace, current_trace

# It takes the op, for its attributes, regions and result types; and then the operands.
Rule: TypeAlias = Callable[..., Node | Sequence[Node]]


class Writer(Trace):
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        super().__init__("graph", by_user=False)
        self._rules = rules

    def check(self, vars: Sequence[Var]) -> None:
        """The program was checked when it was built."""

    def emit(
        self, name: str, /, *operands: Var, regions: Sequence[Region] = (), **attrs: Any
    ) -> tuple[Var, ...]:
        types, complete = infer(name, self.dialect, [x.type for x in operands], attrs, regions)
        op = Op(name, operands, tuple(map(Var, types)), complete, tuple(regions))
        if name == "constant":
            self.scopes[-1].ops.append(op)
            results = op.results
        elif all(0 in var.shape for var in op.results):
            empties = (Constant.full(Type(var.format, var.shape), 0) for var in op.results)
            return tuple(self.emit("constant", value=value)[0] for value in empties)
        else:
            made = self._rules[name](op, *nodes(operands))
            results = tuple(vars_of([made] if isinstance(made, Node) else made))
        for var in results:  # so that rules can tell a constant, however it was spread
            self.producers.setdefault(var, op)
        return results


def native_all(
    name: str, types: Sequence[Type], *operands: Node, bodies: Sequence[Region] = (), **attrs: str
) -> list[Node]:
    """Add StableHLO's own op. Its attributes are MLIR text."""
    qualified = name if "." in name else f"stablehlo.{name}"
    results = tuple(map(Var, types))
    op = Op(qualified, tuple(vars_of(operands)), results, Attrs(attrs), tuple(bodies))
    current_trace("graph").scopes[-1].ops.append(op)
    return nodes(results)


def native(name: str, like: Op | Node, *operands: Node, **attrs: Any) -> Node:
    """Add a StableHLO op with one result, whose type is that of `like` or of its result."""
    var = like.result if isinstance(like, Op) else like.var
    return native_all(name, [regions.type_of(var)], *operands, **attrs)[0]


def write(region: Region, arguments: Sequence[Node]) -> list[Node]:
    """What `region` yields. Unlike `regions.run`, it leaves inner regions to their op's rule."""
    return regions.interpret(
        region,
        arguments,
        lambda x: x,
        lambda op, operands: emit_all(op.name, *operands, regions=op.regions, **op.attrs),
    )
