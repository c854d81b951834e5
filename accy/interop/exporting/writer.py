"""A trace that turns each of our ops into another format's as it arrives.

So a rule may use any of our ops, with the contract's meaning, beside the `foreign` ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from accy import limits
from accy.ir import AccyError, Constant, Op, Program, Region, Type, Var, infer
from accy.ir.nodes import Attrs
from accy.tensor import regions
from accy.tensor.positional import Node, emit_all, nodes, vars_of
from accy.tracing import Trace, current_trace, prune

# It takes the op, for its attributes, regions and result types; and then the operands.
Rule: TypeAlias = Callable[..., Node | Sequence[Node]]


class Writer(Trace):
    """If it `spreads`, a long constant of one repeated value is a broadcast of that value."""

    def __init__(self, rules: Mapping[str, Rule], spreads: bool) -> None:
        super().__init__("graph", by_user=False)
        self._rules = rules
        self._spreads = spreads

    def check(self, vars: Sequence[Var]) -> None:
        """The program was checked when it was built."""

    def emit(
        self, name: str, /, *operands: Var, regions: Sequence[Region] = (), **attrs: Any
    ) -> tuple[Var, ...]:
        types, complete = infer(name, self.dialect, [x.type for x in operands], attrs, regions)
        op = Op(name, operands, tuple(map(Var, types)), complete, tuple(regions))
        if name == "constant" and not (self._spreads and _is_long_splat(complete["value"])):
            self.scopes[-1].ops.append(op)
            results = op.results
        elif name == "constant":
            scalar = Constant(Type(op.result.format), complete["value"].data)
            results = self.emit("broadcast", *self.emit(name, value=scalar), shape=op.result.shape)
        elif all(0 in var.shape for var in op.results):
            empties = (Constant.full(Type(var.format, var.shape), 0) for var in op.results)
            return tuple(self.emit("constant", value=value)[0] for value in empties)
        else:
            made = self._rules[name](op, *nodes(operands))
            results = tuple(vars_of([made] if isinstance(made, Node) else made))
        # Rules see the ops that were asked for, so they can tell a constant or a composition.
        self.producers.update((var, op) for var in results if var not in operands)
        return results


def _is_long_splat(value: Constant) -> bool:
    """Lists of axes and extents are short, and must stay constants for shape inference."""
    return value.is_uniform and value.type.size > 2 * limits.RANK


def foreign(
    name: str,
    types: Sequence[Type],
    operands: Sequence[Node],
    bodies: Sequence[Region],
    attrs: Mapping[str, Any],
) -> list[Node]:
    """Add an op of the other format."""
    results = tuple(map(Var, types))
    op = Op(name, tuple(vars_of(operands)), results, Attrs(attrs), tuple(bodies))
    current_trace("graph").scopes[-1].ops.append(op)
    return nodes(results)


def write(region: Region, arguments: Sequence[Node]) -> list[Node]:
    """What `region` yields. Unlike `regions.run`, it leaves inner regions to their op's rule."""
    return regions.interpret(
        region,
        arguments,
        lambda x: x,
        lambda op, operands: emit_all(op.name, *operands, regions=op.regions, **op.attrs),
    )


def translate(
    program: Program, rules: Mapping[str, Rule], language: str, *, spreads: bool = False
) -> Program:
    """`program` with only constants and the ops of `language` in its body."""
    if not isinstance(program, Program):
        raise AccyError(
            "bad_operand", f"a {type(program).__name__} is not a program. Use accy.trace first."
        )
    body = prune(program).body
    for op in body.walk():
        if reason := inexpressible(language, op):
            raise AccyError("unsupported", reason, op.source)
    with Writer(rules, spreads) as writer:
        params = nodes(writer.parameter(var.type) for var in body.params)
        written = writer.finish(vars_of(write(body, params)))
    return prune(replace(program, body=written))


def inexpressible(language: str, op: Op) -> str:
    """The reason why `language` cannot express `op`, or an empty string if it can."""
    if op.name == "custom_call":
        return f"{language} cannot hold the kernel of a custom_call"
    if (rounding := op.attrs.get("rounding", "nearest_even")) != "nearest_even":
        return f"{language} has no directed rounding, which {op.name} needs for {rounding=!s}"
    return ""
