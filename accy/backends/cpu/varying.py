"""Finds the values that may differ between neighbouring threads of one row of a block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from accy.ir import BufferType, Kernel, Op, Var, reachable


def find_varying(kernel: Kernel) -> set[Var]:
    """The values that depend on the thread's x, its scratch memory or an atomic."""
    starts: list[Var] = []
    flows: dict[Var, list[Var]] = {}
    for op in kernel.body.walk():
        if _varies_by_itself(op):
            starts += op.results
        for source, targets in _flows(op):
            flows.setdefault(source, []).extend(targets)
    return reachable(starts, flows.get)


def is_scratch(buffer: Var) -> bool:
    return isinstance(buffer.type, BufferType) and buffer.type.space == "scratch"


def _varies_by_itself(op: Op) -> bool:
    if op.name == "thread_id":
        return bool(op.attrs["axis"] == "x")
    return op.name == "atomic" or (op.name == "load" and is_scratch(op.operands[0]))


def _flows(op: Op) -> Iterator[tuple[Var, Sequence[Var]]]:
    """Values, each with those that vary if it does."""
    if op.name == "if":
        yield op.operands[0], op.results
        for region in op.regions:
            yield from zip(op.operands[1:], zip(region.params), strict=True)
            yield from zip(region.yields, zip(op.results), strict=True)
    elif op.name == "for":
        (body,), (lower, upper, step, *initial) = op.regions, op.operands
        counter, *carries = body.params
        yield from ((bound, [counter]) for bound in (lower, step))
        yield from _carried([lower, upper, step], initial, body.yields, carries, op.results)
    elif op.name == "while":
        test, body = op.regions
        places = test.params, body.params, op.results
        yield from _carried(test.yields, op.operands, body.yields, *places)
    else:
        yield from ((operand, op.results) for operand in op.operands)


def _carried(
    exits: Sequence[Var], initial: Sequence[Var], following: Sequence[Var], *places: Sequence[Var]
) -> Iterator[tuple[Var, Sequence[Var]]]:
    """A carry varies in all its `places` if what it is given does, or if the loop's exit does."""
    for first, later, *carry in zip(initial, following, *places, strict=True):
        yield from ((source, carry) for source in (first, later, *exits))
