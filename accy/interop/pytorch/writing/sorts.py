"""Sorting networks as `sort`. One is recognised by building it again, for each known order."""

import itertools
from collections.abc import Callable

from accy.interop.lowerings import sorting
from accy.interop.lowerings.elementwise import in_total_order
from accy.interop.pytorch.writing.code import Code, dtype
from accy.ir import Op, Program
from accy.tensor.positional import Node, nodes
from accy.tensor.regions import type_of
from accy.tracing import Trace

_Order = Callable[[list[Node], list[Node]], Node]


def ascending(first: list[Node], second: list[Node]) -> Node:
    """PyTorch's order, in which NaN is the greatest value."""
    a, b = first[0], second[0]
    return (a < b) | ((b != b) & (a == a))


def descending(first: list[Node], second: list[Node]) -> Node:
    return ascending(second, first)


# Each order, whether it descends, and whether it is IEEE's total order.
_ORDERS: tuple[tuple[_Order, bool, bool], ...] = (
    (ascending, False, False),
    (descending, True, False),
    (lambda a, b: in_total_order(a[0]) < in_total_order(b[0]), False, True),
    (lambda a, b: in_total_order(a[0]) > in_total_order(b[0]), True, True),
)


def network(op: Op) -> tuple[bytes, int, bool, bool] | None:
    """If the scan `op` has a sort's body: its masks and axis, and its order's flags."""
    count = op.attrs["carries"] - 1
    xs = op.operands[:count]
    if count < 1 or len(op.operands) != count + 2 or len({x.shape for x in xs}) != 1:
        return None
    body = Program.of("body", op.regions[0])
    for axis, (order, *flags) in itertools.product(range(len(xs[0].shape)), _ORDERS):
        with Trace("graph", by_user=False) as trace:
            first, *_ = sorting.sort(nodes(trace.parameter(type_of(x)) for x in xs), axis, order)
            loop = trace.producer(first.var, "scan")
            masks = loop and trace.constant(loop.operands[-1])
        if loop and masks and Program.of("body", loop.regions[0]) == body:
            return masks.data, axis, flags[0], flags[1]
    return None


def sort(code: Code, op: Op, *operands: str) -> str | None:
    if op.attrs["reverse"] or not (found := network(op)):
        return None
    expected, axis, descends, is_total = found
    iota, masks = code.producer(op.operands[-2], "iota"), code.producer(op.operands[-1], "constant")
    if not (
        iota and iota.attrs["axis"] == axis and masks and masks.attrs["value"].data == expected
    ):
        return None
    keys, format = operands[0], op.operands[0].format
    results = [code[var] for var in op.results[:-1]]
    if is_total and format.is_float:
        bits = code.let(f"{keys}.view({dtype(format.signed)})")
        keys = code.let(f"torch.where({bits} < 0, {bits} ^ {format.signed.max}, {bits})")
    ordered = code.let(f"{keys}.sort(dim={axis}, descending={descends}, stable=True)")
    for result, x in zip(results, operands, strict=False):
        moved = f"{ordered}.values" if x == keys else f"{x}.gather({axis}, {ordered}.indices)"
        code.add(f"{result} = {moved}")
    return f"{ordered}.indices.to({dtype(op.results[-1].format)})"
