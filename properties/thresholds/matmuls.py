"""Matmuls, in every way that a CPU or a GPU blocks, packs and prefetches them."""

from __future__ import annotations

import accy
from accy.ir import Format, bf16, f16, f32, f64, i8, i32
from accy.tensor.positional import Node
from properties.thresholds.rows import (
    ALL,
    AVX512,
    CPU,
    GPU,
    LARGE_CPU,
    LARGE_GPU,
    NEON,
    SM_75,
    Builder,
    row,
)


def _operand(b: Builder, form: str, format: Format, *shape: int) -> Node:
    *batch, rows, columns = shape
    match form:
        case "plain":
            return b.x(*shape, format=format)
        case "transposed":
            return b.swap(b.x(*batch, columns, rows, format=format))
        case "constant":
            return b.weights(*shape, format=format)
        case "transposed constant":
            return b.swap(b.weights(*batch, columns, rows, format=format))
        case "uniform":
            return b.full(format, 2, shape)
        case "scaled":
            return b.x(*shape, format=format) * 2
        case "tiny":  # the product of two is subnormal in f32
            return b.x(*shape, format=format) * 2.0**-64
        case "scaled transposed":
            return b.swap(b.x(*batch, columns, rows, format=format)) * 2
        case "converted":
            return b.x(*shape, format=i8).astype(format)
        case "strided":
            wide = b.x(*batch, rows, 2 * columns, format=format)
            return b.slice(wide, [0] * wide.rank, wide.shape, [1] * (wide.rank - 1) + [2])
        case "gathered":
            return b.gather(b.x(5, columns, format=format), b.x(*batch, rows, format=i32))
        case "repeated":
            picked = b.gather(b.x(5, format=format), b.x(rows, format=i32))
            return b.broadcast_in_dim(picked, shape, (len(batch),))
        case "scrambled":
            return b.reshape(b.swap(b.x(*shape, format=format)), shape)
        case "heads" | "narrow heads":  # side by side
            each = 112 if form == "heads" else 3
            heads = b.transpose(b.x(-(-columns // each), rows, each, format=format), (1, 0, 2))
            return b.slice(b.reshape(heads, (rows, heads.type.size // rows)), (0, 0), shape)
    raise AssertionError(form)


def _matmul(
    b: Builder,
    *extents: int,
    left: str = "plain",
    right: str = "plain",
    format: Format = f32,
    accumulate: Format | None = None,
    then: str = "",
) -> Node:
    """The extents are any batch, the rows, the terms and the columns."""
    *batch, m, terms, n = extents
    x, y = _operand(b, left, format, *batch, m, terms), _operand(b, right, format, *batch, terms, n)
    product = b.matmul(x, y, accumulate)
    if then == "add":
        return product + b.input(product.format, product.shape)
    if then == "widen":
        return product.astype(f64)
    if then == "bias":
        return accy.maximum(product + b.broadcast(b.x(n, format=product.format), product.shape), 0)
    return b.swap(product) if then == "transpose" else product


def _merged_terms(b: Builder, m: int, outer: int, inner: int, n: int, format: Format = f32) -> Node:
    """A matmul over two axes, which may go in pieces."""
    x, y = b.x(outer, m, inner, format=format), b.x(outer, inner, n, format=format)
    return b.dot_general(x, y, ((0, 2), (0, 1)), accumulate=format)


def _merged_heads(b: Builder, heads: int, m: int, depth: int, n: int) -> Node:
    swapped = b.transpose(b.x(heads, m, depth) + 1, (1, 0, 2))
    return b.matmul(b.reshape(swapped, (m, heads * depth)), b.x(heads * depth, n))


def _batch_last(b: Builder, batch: int, m: int, terms: int, n: int) -> list[Node]:
    """Results whose axes are used in another order."""
    products = [b.matmul(b.x(batch, m, terms), b.x(batch, terms, n)) for _ in range(2)]
    return [b.transpose(products[0], (1, 0, 2)), b.transpose(products[1], (1, 2, 0))]


ROWS = (
    row(_matmul, ALL, 5, 7, 3),
    row(_matmul, ALL, 2, 13, 9, 35, left="transposed", right="transposed", then="bias"),
    row(_matmul, ALL, 35, 20, 18, format=f16, then="transpose"),
    row(_matmul, ALL, 9, 5, 7, format=f16, accumulate=f16),
    row(_matmul, ALL, 14, 6, 9, format=f64, left="scaled", right="strided"),
    row(_matmul, ALL, 9, 12, 8, format=i8, left="gathered", right="transposed"),
    row(_matmul, ALL, 6, 9, 1),
    row(_matmul, ALL, 6, 1, 9),
    row(_matmul, ALL, 2, 1, 9, 6),
    row(_batch_last, ALL, 2, 3, 4, 5),
    row(_merged_heads, CPU, 2, 5, 4, 6),
    row(_merged_heads, LARGE_CPU, 4, 130, 33, 9),
    row(_merged_terms, ALL, 3, 2, 5, 4),
    row(_merged_terms, LARGE_CPU, 3, 6, 1500, 5),
    row(_merged_terms, LARGE_CPU, 260, 2, 4100, 255),
    row(_merged_terms, LARGE_GPU, 3, 6, 350, 5),
    # A few rows, with both operands along their terms.
    row(_matmul, CPU, 3, 261, 7, right="transposed"),
    row(_matmul, LARGE_CPU, 1, 600, 1100, right="transposed"),
    row(_matmul, LARGE_CPU, 300, 300, 1),
    row(_matmul, LARGE_CPU, 2, 31, 300, 270, right="transposed", format=f64),
    row(_matmul, LARGE_CPU, 2, 260, 1300, right="scaled transposed", format=bf16),
    # One band of rows.
    row(_matmul, CPU, 2, 19, 100),
    row(_matmul, LARGE_CPU, 1, 520, 530),
    row(_matmul, LARGE_CPU, 2, 20, 4200, right="converted"),
    row(_matmul, LARGE_CPU, 2, 300, 470, right="constant"),
    # The left operand in place.
    row(_matmul, CPU, 30, 9, 70, right="transposed"),
    row(_matmul, LARGE_CPU, 50, 131, 140, right="constant", then="bias"),
    row(_matmul, LARGE_CPU, 2, 40, 150, 130, right="transposed constant", format=f16),
    row(_matmul, LARGE_CPU, 20, 130, 130, right="uniform"),
    row(_matmul, LARGE_CPU, 40, 4200, 70),
    row(_matmul, LARGE_CPU, 45, 300, 470, right="transposed"),
    row(_matmul, LARGE_CPU, 260, 260, 520, right="transposed"),
    row(_matmul, LARGE_CPU, 70, 300, 470, right="heads"),
    row(_matmul, LARGE_CPU, 1100, 9, 130, then="add"),
    row(_matmul, LARGE_CPU, 700, 200, 12),
    row(_matmul, LARGE_CPU, 20, 3, 3000),
    # Both operands packed.
    row(_matmul, CPU, 37, 11, 21, left="transposed"),
    row(_matmul, LARGE_CPU, 330, 420, 40, left="transposed"),
    row(_matmul, LARGE_CPU, 50, 2900, 210, left="scaled"),
    row(_matmul, LARGE_CPU, 130, 2100, 90, format=f16),
    row(_matmul, LARGE_CPU, 30, 300, 700, left="converted", right="constant"),
    row(_matmul, CPU, 14, 3, 520, left="scaled"),
    row(_matmul, AVX512, 62, 67, 66, format=bf16),
    row(_matmul, AVX512, 64, 64, 64, format=bf16, left="transposed", right="transposed"),
    # A GPU's tiles.
    row(_matmul, GPU, 40, 72, 40, format=bf16, left="transposed", right="transposed"),
    row(_matmul, GPU, 20, 33, 34, math="tf32"),
    row(_matmul, GPU, 17, 9, 7, format=f16, accumulate=f32, right="scaled"),
    row(_matmul, SM_75, 20, 40, 12, format=f16),
    row(_matmul, LARGE_GPU, 128, 97, 3, 113),
    row(_matmul, LARGE_GPU, 128, 97, 2, 49, format=f16),
    row(_merged_terms, LARGE_CPU, 3, 2, 5200, 5),
    row(_matmul, ALL, 7, 6, 19, left="scrambled", then="widen"),
    row(_matmul, LARGE_CPU, 1, 257, 260, right="narrow heads"),
    row(_matmul, CPU, 3, 260, 5, right="transposed", format=i8, accumulate=i8),
    row(_matmul, NEON, 2, 257, 5, right="transposed", format=f64),
    row(_matmul, CPU, 3, 5, 9, format=f16, accumulate=f16),
    row(_matmul, LARGE_CPU, 47, 784, 280, left="transposed", right="converted"),
    row(_matmul, LARGE_CPU, 3, 7364, 30, left="transposed", right="transposed", format=f64),
    row(_matmul, LARGE_CPU, 25, 17_760, 5, left="strided", right="heads"),
    row(_matmul, LARGE_CPU, 18, 3957, 29, left="transposed", format=f64),
    row(_matmul, LARGE_CPU, 54, 3672, 14, left="transposed", right="heads"),
    row(_matmul, LARGE_CPU, 2, 3138, 271, left="transposed", right="transposed"),
    row(_matmul, LARGE_CPU, 12, 19_617, 11, left="transposed"),
    row(_matmul, LARGE_CPU, 12, 13_000, 28, left="transposed", right="transposed", format=f64),
    row(_matmul, LARGE_CPU, 12, 7100, 50, left="transposed", right="transposed", format=f64),
    row(_matmul, LARGE_CPU, 12, 26_000, 14, left="transposed", right="transposed", format=f64),
    row(_matmul, AVX512, 2, 257, 5, right="transposed"),
    row(_matmul, AVX512, 4, 255, 260, format=bf16),
    row(_matmul, GPU, 5, 8, 32, format=f16),
    row(_matmul, GPU, 5, 6, 4, left="scaled", format=i8, accumulate=i8),
    row(_matmul, ALL, 5, 6, 4, left="repeated", right="converted"),
    row(_matmul, ALL, 2, 4, 3, 5, then="transpose"),
    row(_matmul, CPU, 6, 3, 40, format=f16, accumulate=f16),
    row(_matmul, LARGE_CPU, 200, 300, 470, right="transposed"),
    row(_matmul, AVX512, 64, 64, 64, format=bf16, accumulate=f32, left="tiny", right="tiny"),
)
