"""Reductions along and across memory, and running sums."""

from __future__ import annotations

import accy
from accy.ir import Format, f16, f32, f64, i32, i64, u8
from accy.ir.graph_ops import Combiner
from accy.tensor.positional import Node
from properties.thresholds.rows import (
    ALL,
    AVX512,
    CPU,
    GPU,
    LARGE,
    LARGE_CPU,
    LARGE_GPU,
    NEON,
    Builder,
    row,
)


def _reduce(
    b: Builder,
    *shape: int,
    axes: tuple[int, ...] = (1,),
    op: Combiner = "add",
    format: Format = f32,
) -> Node:
    return b.reduce(b.x(*shape, format=format), op, 1, axes)


def _centred(b: Builder, *shape: int, axes: tuple[int, ...] = (1,), passes: int = 1) -> Node:
    x = b.x(*shape, format=i32)
    for _ in range(passes):
        x = x - b.across(x, *axes)
    return x


def _softmax(b: Builder, *shape: int, axis: int = 1, format: Format = f32) -> Node:
    powers = accy.exp(b.x(*shape, format=format))
    return powers / b.across(powers, axis, op="maximum")


def _row_statistic(b: Builder, rows: int, length: int, width: int) -> Node:
    """A result for each row, which outputs of another width use."""
    sums = accy.sqrt(abs(b.total(b.x(rows, length), 1)))
    return b.broadcast_in_dim(sums, (rows, width), (0,)) + b.x(rows, width)


def _channels(b: Builder, batch: int, pixels: int, channels: int) -> list[Node]:
    """Sums over the pixels of a few channels, and a short sum that every pixel uses."""
    images = b.transpose(b.x(batch, pixels, channels) + 1, (0, 2, 1))
    shift = b.broadcast(b.total(b.x(3, channels), 0), (batch * pixels, channels))
    return [b.total(images, 0, 2), b.x(batch * pixels, channels) + shift]


def _two_layouts(b: Builder, rows: int, length: int) -> Node:
    """Rows of two buffers, which start at different alignments."""
    return b.total(
        b.x(rows, length) * b.slice(b.x(rows, length + 2), (0, 1), (rows, length + 1)), 1
    )


def _cumsum(b: Builder, *shape: int, axis: int = 0, format: Format = f32) -> Node:
    return b.cumsum(b.x(*shape, format=format), axis)


def _cumsum_reshaped(b: Builder, rows: int, length: int) -> Node:
    return b.reshape(b.cumsum(b.x(1, rows * length), 1), (rows, length)) + 1


def _transposed_sum(b: Builder, *shape: int) -> Node:
    return b.total(b.transpose(b.x(*shape) + 1, (1, 0, 2)), 0, 2)


def _gathered_rows(b: Builder, rows: int, length: int) -> Node:
    return b.total(b.gather(b.x(5, length), b.x(rows, format=i32)), 1)


def _repeated_sums(b: Builder, rows: int, length: int) -> Node:
    """A reduction over nothing, in a kernel that has rows."""
    return b.broadcast_in_dim(b.reduce(b.x(rows, 1), "add", 1, (1,)), (rows, length), (0,))


def _kept_row(b: Builder, length: int) -> list[Node]:
    """An expensive value that two reductions need."""
    x = b.x(64, length, format=i64) // 2
    return [b.total(x, 1), b.total(x, 1, op="maximum")]


def _repeated_rows(b: Builder, rows: int, length: int) -> Node:
    """Rows whose elements are adjacent in no buffer."""
    return b.total(b.broadcast_in_dim(b.x(rows), (rows, length), (0,)), 1)


ROWS = (
    row(_reduce, ALL, 5, 3, op="maximum"),
    row(_reduce, ALL, 1, 1),
    row(_reduce, ALL, 19, 37, format=u8, op="minimum"),
    row(_reduce, ALL, 3, 1030, format=f16),
    row(_reduce, ALL, 2, 4100),
    row(_reduce, ALL, 3, 5, 9, axes=(0, 2)),
    row(_reduce, ALL, 9, 3, 2, axes=(0, 2)),
    row(_reduce, ALL, 5, 7, 2),
    row(_reduce, ALL, 35, 131, axes=(0,)),
    row(_reduce, ALL, 34, 132, axes=(0,), format=f64),
    row(_reduce, GPU, 520, 3, axes=(0,)),
    row(_reduce, LARGE, 2, 33_001),
    row(_reduce, LARGE, 33_001, 3, axes=(0,)),
    row(_reduce, LARGE_CPU, 70, 33_000, axes=(0,), format=u8),
    row(_reduce, LARGE_CPU, 1100, 1000, axes=(0,)),
    row(_reduce, LARGE_CPU, 130, 8200, axes=(0,)),
    row(_reduce, LARGE_CPU, 190, 2, 190, axes=(0, 2)),
    row(_reduce, LARGE_GPU, 2, 66_000, axes=(0,)),
    row(_reduce, LARGE_GPU, 520, 3200, axes=(0,), format=u8),
    row(_centred, ALL, 3, 9, passes=7),
    row(_centred, ALL, 17, 70, axes=(0,), passes=2),
    row(_centred, CPU, 4, 5, 70, axes=(0, 1)),
    row(_centred, LARGE_CPU, 2, 33_000),
    row(_softmax, ALL, 3, 21),
    row(_softmax, CPU, 17, 67, axis=0),
    row(_softmax, LARGE_CPU, 66_000, axis=0),
    row(_row_statistic, ALL, 3, 9, 20),
    row(_channels, LARGE_CPU, 2, 1100, 3),
    row(_two_layouts, GPU, 2, 131),
    row(_cumsum, ALL, 5),
    row(_cumsum, ALL, 2, 37, axis=1, format=u8),
    row(_cumsum, ALL, 35, 3),
    row(_cumsum, GPU, 34, 260),
    row(_cumsum, GPU, 2, 600, axis=1),
    row(_cumsum, ALL, 8300, format=i32),
    row(_cumsum_reshaped, ALL, 3, 4),
    row(_centred, CPU, 2, 1100, axes=(0,)),
    row(_centred, LARGE_CPU, 2100, 3, axes=(0,)),
    row(_transposed_sum, LARGE_CPU, 3, 2, 1100),
    row(_reduce, LARGE_CPU, 260, 4090, axes=(0,)),
    row(_reduce, LARGE_CPU, 4, 17, 4200),
    row(_reduce, LARGE_CPU, 8_400_000, axes=(0,), format=u8),
    row(_reduce, LARGE_CPU, 4, 5, 5, 5, 5, 5, 5, axes=(0, 1, 2, 3, 4, 5, 6)),
    row(_reduce, AVX512, 2, 300, format=u8, op="minimum"),
    row(_reduce, GPU, 33, 8, axes=(0,)),
    row(_reduce, ALL, 9, 1),
    row(_repeated_sums, ALL, 3, 9),
    row(_gathered_rows, GPU, 3, 131),
    row(_kept_row, LARGE_CPU, 33_000),
    row(_cumsum, ALL, 1, 40, axis=1),
    row(_cumsum, NEON, 9),
    row(_reduce, CPU, 9, 3, 2, axes=(0, 2), format=u8, op="maximum"),
    row(_cumsum, AVX512, 37, format=u8),
    row(_repeated_rows, GPU, 1, 131),
    row(_cumsum, LARGE_GPU, 35 * 4096, format=i32),  # looks back over more tiles than a warp reads
)
