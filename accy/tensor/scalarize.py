"""Turns a loop body that was traced on whole tensors into an `iterate` on single elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from accy.ir import ELEMENTWISE, AccyError, Op, Region, Type, Var
from accy.tensor.positional import (
    Node,
    emit,
    emit_all,
    inverse,
    nodes,
    repeated_constant,
    transpose,
    vars_of,
)
from accy.tracing import current_trace, inline

# For each axis of a value, the axis of the carries that it runs along.
_Layout: TypeAlias = tuple[int, ...]


def iterate_lanes(body: Region, carries: Sequence[Node], max_steps: int) -> list[Node]:
    """`body` takes the carries, yields them and whether to go on, and may capture values."""
    trace = current_trace("graph")
    upright = tuple(range(carries[0].rank))
    layouts = dict.fromkeys(body.params, upright)
    varying, fixed = [], []
    for op in body.ops:
        if layouts.keys().isdisjoint(op.operands):
            fixed.append(op)
        else:
            layouts[op.results[0]] = _layout(op, layouts)
            varying.append(op)
    if any(layouts.get(var, upright) != upright for var in body.yields):
        raise _not_elementwise("a transpose")

    # What does not depend on the carry is computed once, and laid out as the carries are.
    uses = [(var, layouts[op.result]) for op in varying for var in op.operands]
    uses += [(var, upright) for var in body.yields]
    needed = [use for use in dict.fromkeys(uses) if use[0] not in layouts]
    hoisted = nodes(inline(trace, Region((), tuple(fixed), tuple(var for var, _ in needed)), []))
    outside = dict(zip(needed, hoisted, strict=True))
    constants = {use: bits for use, x in outside.items() if (bits := repeated_constant(x))}
    operands = {
        use: transpose(outside[use], inverse(use[1])) for use in needed if use not in constants
    }

    def on_elements(*params: Var) -> list[Var]:
        keys = [*((var, upright) for var in body.params), *operands]
        elements = dict(zip(keys, nodes(params), strict=True))
        elements |= {use: emit("constant", value=bits) for use, bits in constants.items()}
        for op in varying:
            layout = layouts[op.result]
            with trace.at(op.source):
                given = [elements[var, layouts.get(var, layout)] for var in op.operands]
                elements[op.result, layout] = _on_element(op, given)
        return vars_of(elements[var, upright] for var in body.yields)

    inputs = [*carries, *operands.values()]
    region = trace.region([Type(x.format) for x in inputs], on_elements)
    return emit_all("iterate", *inputs, regions=[region], max_steps=max_steps, carries=len(carries))


def _layout(op: Op, layouts: dict[Var, _Layout]) -> _Layout:
    layout, *others = {layouts[var] for var in op.operands if var in layouts}
    if op.name == "transpose":
        return tuple(layout[axis] for axis in op.attrs["order"])
    if others:
        raise _not_elementwise("a transpose").at(op.source)
    if op.name not in ELEMENTWISE and op.name != "stop_gradient":
        raise _not_elementwise(op.name).at(op.source)
    return layout


def _not_elementwise(what: str) -> AccyError:
    return AccyError(
        "not_elementwise",
        f"iterate works on each element alone, but the carry goes through {what}. "
        "Give the init all the axes that the body uses, or loop with scan or while_loop.",
    )


def _on_element(op: Op, operands: Sequence[Node]) -> Node:
    match op.name:
        case "transpose":
            return operands[0]
        case "stop_gradient":
            # The body may hold only scalar ops, and no derivative passes through bits.
            return operands[0].bitcast(op.result.format.unsigned).bitcast(op.result.format)
    return emit(op.name, *operands, **op.attrs)
