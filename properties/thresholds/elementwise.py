"""Flat kernels, transposes, gathers and scatters."""

from __future__ import annotations

from typing import Literal

import accy
from accy.ir import Format, f16, f32, f64, i32, u8
from accy.ir.graph_ops import Combiner
from accy.tensor.positional import Node
from properties.thresholds.rows import ALL, AVX512, CPU, GPU, LARGE_CPU, NEON, Builder, row


def _costly(x: Node) -> Node:
    return accy.tanh(accy.tanh(accy.tanh(accy.tanh(x))))


def _flat(b: Builder, count: int, format: Format = f32, is_costly: bool = False) -> Node:
    x = b.x(count, format=format)
    return _costly(x) if is_costly else x * 3 + 1


def _by_rows(b: Builder, rows: int, length: int, format: Format = f32) -> Node:
    by_row = b.broadcast_in_dim(b.x(rows, format=format), (rows, length), (0,))
    return b.x(rows, length, format=format) + by_row


def _outer(b: Builder, rows: int, length: int) -> list[Node]:
    """An expensive op along either axis, which the other repeats."""
    shape = rows, length
    along = [b.broadcast_in_dim(accy.exp(b.x(shape[axis])), shape, (axis,)) for axis in (0, 1)]
    return [along[0] * along[1]]


def _strided(b: Builder, count: int, step: int, format: Format = f32) -> list[Node]:
    x = b.x(count * step, format=format)
    return [b.slice(x, (0,), x.shape, (step,)), b.reverse(b.x(count + 1), (0,))]


def _transposed(
    b: Builder, *shape: int, format: Format = f32, inputs: int = 1, is_costly: bool = False
) -> Node:
    x, *others = (b.swap(b.x(*shape, format=format)) for _ in range(inputs))
    return _costly(x) if is_costly else sum(others, x)


def _padded(b: Builder, rows: int, length: int, interior: int = 0) -> Node:
    return b.pad(b.x(rows, length), 7, (1, 2), (0, 3), (0, interior))


def _far_indices(b: Builder, step: int) -> Node:
    """An index past 2^32, under a pad that discards it."""
    spaced = b.pad(b.x(2), 5, (0,), (step,))
    picked = b.slice(spaced, (1,), spaced.shape, (step,))
    return b.pad(picked, 7, (0,), (step,))


def _gather(b: Builder, rows: int, length: int, count: int, format: Format = i32) -> Node:
    return b.gather(b.x(rows, length), b.x(count, format=format))


def _scatter(
    b: Builder,
    rows: int,
    count: int,
    *window: int,
    op: Literal["replace", Combiner] = "add",
    format: Format = f32,
    index: Format = i32,
) -> Node:
    x, updates = (b.x(n, *window, format=format) for n in (rows, count))
    return b.scatter(x, b.x(count, format=index), updates, op=op)


def _costly_scatter(b: Builder, count: int) -> Node:
    updates = (b.x(count, format=i32) + 9) // 3
    return b.scatter(b.x(5, format=i32) + 1, b.x(count, format=i32), updates, op="add")


def _iterate(b: Builder, *shape: int, most: int = 4) -> Node:
    last: Node = b.iterate(lambda x: (x + 1, x < 2), b.x(*shape), max_steps=most)
    return last


def _repeated(b: Builder, count: int, times: int) -> Node:
    return b.reshape(b.broadcast_in_dim(b.x(count), (count, times), (0,)), (count * times,))


def _tiled(b: Builder, count: int) -> Node:
    """A slice of a repeated tensor, as a window is, but one whose index is not linear."""
    repeated = b.reshape(b.broadcast_in_dim(b.x(count), (3, count), (1,)), (3 * count,))
    return b.slice(repeated, (2,), (3 * count - 1,)) + 1


def _scatter_one(b: Builder) -> Node:
    return b.scatter(b.x(5, 3), b.x(1, format=i32), b.x(1, 3))


def _inside_the_padding(b: Builder, rows: int) -> Node:
    """A slice of a padded tensor, which has none of the padding."""
    return b.slice(b.pad(b.x(rows, 16), 7, (1, 0), (1, 0)), (1, 0), (rows + 1, 16))


ROWS = (
    row(_flat, ALL, 1),
    row(_flat, ALL, 4101, format=u8),
    row(_flat, ALL, 4101, is_costly=True),
    row(_flat, LARGE_CPU, 140_001),
    row(_by_rows, ALL, 9, 3),
    row(_by_rows, ALL, 17, 259),
    row(_by_rows, GPU, 130, 33),
    row(_outer, ALL, 17, 18),
    row(_outer, CPU, 3, 4),
    row(_strided, CPU, 37, 3),
    row(_strided, CPU, 9, 19),
    row(_transposed, ALL, 2, 17, 35),
    row(_transposed, ALL, 32, 48, format=f16),
    row(_transposed, GPU, 20, 24, is_costly=True),
    row(_transposed, GPU, 67, 131),
    row(_transposed, GPU, 35, 37, format=f64, inputs=5),
    row(_transposed, LARGE_CPU, 1030, 530),
    row(_padded, ALL, 3, 37),
    row(_padded, ALL, 2, 9, interior=2),
    row(_far_indices, ALL, 66_000),
    row(_gather, ALL, 5, 3, 9),
    row(_gather, ALL, 300, 1, 9, format=u8),
    row(_scatter, ALL, 5, 300),
    row(_scatter, ALL, 300, 7, 9, op="replace", index=u8),
    row(_scatter, ALL, 3, 7, op="maximum", format=f16),
    row(_costly_scatter, CPU, 9),
    row(_costly_scatter, LARGE_CPU, 33_000),
    row(_iterate, ALL, 2, 9),
    row(_iterate, ALL, most=2**31),
    row(_repeated, CPU, 13, 2),
    row(_strided, AVX512, 70, 3, format=u8),
    row(_transposed, AVX512, 17, 70, format=u8),
    row(_transposed, CPU, 400, 17),
    row(_transposed, CPU, 17, 400),
    row(_transposed, GPU, 20, 18),
    row(_transposed, GPU, 18, 20),
    row(_flat, LARGE_CPU, 8_400_000, format=u8),
    row(_scatter, GPU, 5, 9, 3),
    row(_scatter_one, ALL),
    row(_by_rows, CPU, 3, 2, format=u8),
    row(_transposed, NEON, 16, 16),
    row(_gather, GPU, 5, 259, 17),
    row(_padded, AVX512, 3, 37),
    row(_padded, AVX512, 2, 9, interior=2),
    row(_inside_the_padding, AVX512, 3),
    row(_scatter, GPU, 3, 9, op="maximum"),
    row(_scatter, GPU, 3, 9, op="minimum", format=i32),
    row(_tiled, ALL, 9),
)
