"""A tiled matrix product and a row softmax, with launches for `accy check examples/tiles.py`."""

import math

import accy
import oracle
from accy import f32
from accy import tile as t

ROWS, DEPTH, COLUMNS = 40, 50, 70


@t.define(
    t.cells(f32, 32, 16, shape=(ROWS, DEPTH), read_only=True),
    t.cells(f32, 16, 32, shape=(DEPTH, COLUMNS), read_only=True),
    t.cells(f32, 32, 32, shape=(ROWS, COLUMNS)),
)
def matmul(a, b, out):
    row, column = t.block_id("x"), t.block_id("y")

    def add_product(i, total):
        return t.matmul(a.load(row, i), b.load(i, column), total)

    out.store(t.for_loop(0, a.count(1), 1, t.full(f32, 0, 32, 32), add_product))


@t.define(*[t.cells(f32, 4, 128, shape=(None, COLUMNS))] * 2)
def softmax(x, out):
    rows = x.load(other=-math.inf)
    e = accy.exp(rows - rows.max(1, keepdims=True))
    out.store(e / e.sum(1, keepdims=True))


def launches():
    a, b = accy.spec(f32, row=ROWS, depth=DEPTH), accy.spec(f32, depth=DEPTH, col=COLUMNS)
    matrix = accy.spec(f32, row=ROWS, col=COLUMNS)

    def row_softmax(x):
        e = accy.exp(x - x.max("col"))
        return e / e.sum("col")

    product = accy.trace(lambda a, b: a.contract(b, "depth"), a, b)
    yield oracle.Launch(matmul, grid=(2, 3), args=[a, b, matrix], outputs=[2], reference=product)
    normalized = accy.trace(row_softmax, matrix)
    yield oracle.Launch(softmax, grid=10, args=[matrix, matrix], outputs=[1], reference=normalized)


matmul_launch, softmax_launch = launches()
