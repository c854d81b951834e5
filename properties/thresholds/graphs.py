"""Programs for the passes: rewrites, folding, freedoms, the limits of fusion, and plans."""

from __future__ import annotations

import accy
from accy.ir import Format, f16, f32, i1, i32, u32
from accy.tensor.positional import Node
from properties.programs import calls
from properties.thresholds.rows import ALL, CPU, LARGE_CPU, Builder, row


def _views_of_views(b: Builder) -> list[Node]:
    x, cube = b.x(2, 6), b.x(2, 3, 4)
    repeated = b.broadcast_in_dim(x, (2, 3, 6), (0, 2))
    return [
        b.reshape(b.reshape(x, (12,)), (3, 4)),
        b.reshape(b.reshape(x, (12,)), (2, 6)),
        b.transpose(b.transpose(cube, (1, 0, 2)), (0, 2, 1)),
        b.swap(b.swap(x)),
        b.broadcast_in_dim(repeated, (2, 2, 3, 6), (1, 2, 3)),
        x.bitcast(i32).bitcast(u32),
        x.bitcast(i32).bitcast(f32),
        b.stop_gradient(x),
    ]


def _idle_ops(b: Builder) -> list[Node]:
    """Ops that do nothing, which a builder's own methods would leave out."""
    x, fill, none, flags = b.x(3, 1), b.x(), b.x(0, 1), b.x(3, 1, format=i1)
    zeros = (0, 0)
    return [
        *b.emit("broadcast", x, shape=x.shape, axes=(0, 1)),
        *b.emit("slice", x, starts=zeros, steps=(1, 1), shape=x.shape),
        *b.emit("pad", x, fill, low=zeros, high=zeros, interior=zeros),
        *b.emit("concatenate", none, x, axis=0),
        *b.emit("cumsum", x, axis=1),
        accy.select(flags, x, x),
        accy.select(flags, x, -x),
        *(accy.select(b.full(i1, flag, x.shape), x, -x) for flag in (True, False)),
    ]


def _empty(b: Builder) -> list[Node]:
    x, none = b.x(3, 2), b.x(0, 2)
    return [
        none + 1,
        b.reduce(none, "add", 5, (0,)),
        b.pad(none, 5, (1, 0), (1, 0)),
        b.matmul(b.swap(none), none),
        b.scatter(x, b.x(0, format=i32), none),
        *b.scan(lambda carry, each: (carry + each, each), b.x(2), none),
    ]


def _constants(b: Builder, count: int) -> list[Node]:
    small, same = b.weights(2, 3), b.full(f32, 3, (2, 3))
    return [
        b.swap(small) * 2,
        b.swap(same) + 1,
        b.broadcast_in_dim(small, (2, 2, 3), (0, 2)),
        b.pad(b.slice(small, (0, 1), (2, 3)), 7, (1, 0), (0, 1), (0, 1)),
        b.concatenate([small, same], 0),
        b.weights(count) + 1,
        b.full(f32, 2, (count + 1,)),
        b.iota(i32, (3, 2), 1),
    ]


def _freedoms(b: Builder, format: Format = f32) -> list[Node]:
    x, y, z = (b.x(2, 9, format=format) for _ in range(3))
    shared, by_row = x * z, b.broadcast_in_dim(b.x(2, format=format), x.shape, (0,))
    return [x * y + z, z - y * y, x * x - z, shared + y, shared - y, x / 3, x / y, x / by_row]


def _long_chain(b: Builder, length: int, is_costly: bool = False) -> Node:
    x = b.x(3, 3, format=i32)
    for step in range(length):
        x = (x * 5 + step) // 3 if is_costly else b.reverse(x, (step % 2,))
    return x


def _many_inputs(b: Builder, count: int) -> list[Node]:
    first, *others = (b.x(2) for _ in range(count))
    return [sum(others, first), b.concatenate(others[:35], 0)]


def _shifts(b: Builder, count: int, is_costly: bool = False, are_rows: bool = False) -> Node:
    """A value that is needed at `count` places for each result."""
    x = b.x(count, 3, format=i32) if are_rows else b.x(count + 2, format=i32)
    x = x // 2 if is_costly else x + 1
    starts = [(at, 0) if are_rows else (at,) for at in range(count)]
    ends = [(at + 1, 3) if are_rows else (at + 3,) for at in range(count)]
    first, *others = (b.slice(x, *bounds) for bounds in zip(starts, ends, strict=True))
    return sum(others, first)


def _deep_index(b: Builder, depth: int) -> Node:
    x = b.x(5, 7)
    for _ in range(depth):
        x = b.reshape(b.swap(x), (5, 7))
    return x


def _shared_values(b: Builder) -> list[Node]:
    """Values that are outputs, and that other kernels need in other orders."""
    x = b.x(4, 4) + 1
    y, z = b.x(4, 9) * 2, b.x(4, 4) - 1
    sums = b.total(y, 1)
    return [x, b.swap(x) * 2, y, sums, sums + 1, b.scatter(z, b.x(4, format=i32), z), b.total(x, 0)]


def _loops(b: Builder) -> list[Node]:
    x, y, stack = b.x(3), b.x(3), b.x(2, 3)
    outside = b.cumsum(x, 0)

    def step(carries: list[Node], each: Node) -> tuple[list[Node], list[Node]]:
        first, second, same, unread = carries
        moved = b.cumsum(b.reverse(b.cumsum(b.reverse(second + outside, (0,)), 0), (0,)), 0)
        return [moved + each + same, first, same, unread + 1], [first, -each]

    (last, *_), (kept, _) = b.scan(step, [x, y, y, x], stack, reverse=True)
    counted = b.while_loop(
        lambda state: state[0] > 0, lambda state: [state[0] - 1, state[1] * 2], [b.x(format=i32), x]
    )
    return [last, kept, counted[1], b.cond(b.x(format=i1), lambda: x + y, lambda: y), x, x]


def _buffers(b: Builder, side: int) -> Node:
    x = b.x(side, side, format=i32)
    for _ in range(4):
        x = b.cumsum(b.reverse(x, (0,)), 0)
    return x


def _custom_call(b: Builder) -> list[Node]:
    x = b.x(calls.LENGTH) + 1
    return list(b.custom_call(calls.TARGET, 1, [x, b.x(calls.LENGTH)], [x, x]))


def _stored_statistics(b: Builder) -> list[Node]:
    """A row kernel with further outputs: its sums, and a vector that every row reads."""
    x, scale = b.x(3, 9), b.x(9) + 1
    sums = b.total(x * b.broadcast(scale, x.shape), 1)
    return [x - b.broadcast_in_dim(sums, x.shape, (0,)), sums, scale]


def _unfused_ops(b: Builder) -> list[Node]:
    x, flag, view = b.x(3) + 1, b.x(format=i1), b.swap(b.x(4, 4))
    early, late = b.cond(flag, lambda: x * 2, lambda: x), b.cond(flag, lambda: x, lambda: -x)
    _, stack = b.scan(lambda carry, each: (carry + each, carry), x, b.x(2, 3))
    return [
        early,
        b.cumsum(late, 0),
        b.total(stack, 0),
        b.scatter(view, b.x(4, format=i32), view, op="add") + 1,
        b.x(5).astype(f16, rounding="up") * 2,
    ]


def _shifted_view(b: Builder, count: int) -> Node:
    x = b.reverse(b.x(count + 2), (0,))
    first, *others = (b.slice(x, (at,), (at + 3,)) for at in range(count))
    return sum(others, first)


ROWS = (
    row(_views_of_views, CPU),
    row(_idle_ops, CPU),
    row(_empty, CPU),
    row(_constants, LARGE_CPU, 16_400),
    row(_freedoms, ALL, math="contract,reciprocal,flush"),
    row(_freedoms, ALL, math="approx"),
    row(_freedoms, CPU, math="excess", format=f16),
    row(_freedoms, CPU, math="contract,reciprocal", format=f16),
    row(_long_chain, CPU, 610),
    row(_long_chain, CPU, 65, is_costly=True),
    row(_many_inputs, CPU, 100),
    row(_shifts, CPU, 2, is_costly=True),
    row(_shifts, CPU, 5),
    row(_shifts, CPU, 5, are_rows=True),
    row(_shifts, CPU, 5, are_rows=True, is_costly=True),
    row(_shifts, CPU, 19, are_rows=True),
    row(_deep_index, CPU, 8),
    row(_shared_values, ALL),
    row(_loops, ALL),
    row(_buffers, CPU, 3),
    row(_custom_call, ALL),
    row(_stored_statistics, ALL),
    row(_unfused_ops, ALL),
    row(_shifted_view, CPU, 19),
)
