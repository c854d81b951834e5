import numpy as np
import pytest

import accy
from tests.accy.programs import (
    assert_right,
    compiled_right,
    floats,
    layer_norm,
    product,
    schedules,
    softmax,
)

MATRIX = floats(row=5, col=37)
ROWS = floats(row=3, col=1024)


def two_carries(x, y):
    return accy.iterate(lambda c: ((c[1], c[0] + c[1]), c[1] < 9), (x, y), max_steps=6)


ONE_KERNEL = {
    "arithmetic": (lambda a, b, c: accy.tanh(a * b + c), MATRIX, MATRIX, MATRIX),
    "convert and add": (lambda a, b: a.astype(accy.f32) + b, accy.spec(accy.i32, col=37), MATRIX),
    "compare and select": (lambda a, b: accy.select(a < b, a, b), MATRIX, MATRIX),
    "computed gather": (
        lambda table, ids: table.gather(ids * 2 + 1, "row") * 3 + 1,
        MATRIX,
        accy.spec(accy.i32, token=9),
    ),
    "softmax": (softmax, ROWS),
    "softmax down columns": (lambda x: softmax(x, "row"), floats(row=19, col=70)),
    "layer norm": (layer_norm, ROWS, floats(col=1024), floats(col=1024)),
    "layer norm with its scale first": (
        lambda x, scale: scale * ((c := x - x.mean("col")) / accy.sqrt((c * c).mean("col"))),
        ROWS,
        floats(col=1024),
    ),
    "returned statistic that reads an input": (
        lambda a, bias: (m := a.max("col") + bias, a - m - a.min("col")),
        MATRIX,
        floats(row=5),
    ),
    "iterate": (two_carries, MATRIX, MATRIX),
    "cumsum": (lambda x: x.cumsum("col"), MATRIX),
    "narrow cumsum": (lambda x: x.cumsum("col"), accy.spec(accy.f16, row=5, col=37)),
    "product": (product, floats(m=9, k=20), floats(k=20, n=7)),
    "product and epilogue": (
        lambda a, b, bias: accy.maximum(product(a, b) + bias, 0),
        floats(m=9, k=20),
        floats(k=20, n=7),
        floats(n=7),
    ),
    "product used transposed": (
        lambda a, b, bias: bias + product(a, b),
        floats(m=9, k=20),
        floats(k=20, n=7),
        floats(n=7),
    ),
    "sibling outputs": (lambda a, b: (a + b, a * b, a < b), MATRIX, MATRIX),
    "returned intermediate": (lambda a: (e := accy.exp(a), e + 1), MATRIX),
    "returned statistic": (lambda a: (m := a.max("col"), a - m), MATRIX),
    "sibling reductions": (lambda a: (a.max("col"), a.sum("col")), MATRIX),
    "views of views": (
        lambda a: a.transpose("col", "row").merge("col", "row", into="i").slice(i=slice(3, 99, 2)),
        MATRIX,
    ),
    "stencil": (lambda a: (b := a * a).slice(col=slice(1, 37)) - b.slice(col=slice(0, 36)), MATRIX),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(device, name):
    assert len(compiled_right(device, *ONE_KERNEL[name]).kernels) == 1


MOVES = {
    "broadcast": lambda b, x, i: b.broadcast(x, (2, 5, 37)),
    "broadcast_in_dim": lambda b, x, i: b.broadcast_in_dim(x, (37, 2, 5), (2, 0)),
    "reshape": lambda b, x, i: b.reshape(x, (37, 5)),
    "transpose": lambda b, x, i: b.transpose(x, (1, 0)),
    "slice": lambda b, x, i: b.slice(x, (1, 2), (5, 36), (2, 3)),
    "pad": lambda b, x, i: b.pad(x, i.astype(accy.f32), (1, 0), (2, 3), (0, 2)),
    "reverse": lambda b, x, i: b.reverse(x, (0, 1)),
    "concatenate": lambda b, x, i: b.concatenate([x, x, x], 1),
    "dynamic slice": lambda b, x, i: b.dynamic_slice(x, (i, i), (2, 20)),
    "dynamic update": lambda b, x, i: b.dynamic_update(x, b.slice(x, (0, 0), (2, 9)), (i, i)),
    "gather": lambda b, x, i: b.gather(x, i, 1),
    "scatter": lambda b, x, i: b.scatter(x, i, b.full(accy.f32, 7, (37,)), 0),
}


@pytest.mark.parametrize("name", MOVES)
def test_each_move_is_one_kernel(device, name):
    b = accy.Builder()
    moved = MOVES[name](b, b.input(accy.f32, (5, 37)), b.input(accy.i32, ()))
    executable = accy.compile(b.finish(moved), device)
    assert len(executable.kernels) == 1
    assert_right(executable, ("random", "small_integers", "edges"))


def test_an_expensive_value_is_not_computed_again_for_every_row():
    program = accy.trace(lambda x, b: x + accy.exp(b), floats(row=512, col=512), floats(col=512))
    assert [launch.name for launch in accy.compile(program).kernels] == ["exp", "add_broadcast"]


def test_a_sum_of_everything_does_not_serialise_its_consumer(device):
    executable = compiled_right(device, lambda x: x - x.sum(), floats(i=70_001))
    assert schedules(executable) == ["row", "row", "flat"]


def test_a_gather_by_indices_that_are_the_same_in_every_lane(device):
    def gather(table, i):
        return table.gather(i.broadcast(token=20), "row")

    compiled_right(device, gather, floats(row=9), accy.spec(accy.i32))


def test_what_a_scatter_updates_may_also_be_in_its_updates(device):
    def scatter(ids, updates):
        ones = accy.full(accy.f32, 1, i=5)
        return ones.scatter(ids, ones + updates, "i")

    executable = compiled_right(device, scatter, accy.spec(accy.i32, i=5), floats(i=5))
    for launch in executable.kernels:
        assert accy.parse(str(launch.graph)) == launch.graph


def test_a_chain_of_selects_that_use_each_value_twice_stays_linear():
    def chain(x):
        for step in range(200):
            x = accy.select(x < step, x + 1, x - 1)
        return x

    program = accy.trace(chain, accy.spec(accy.i32, i=100))
    executable = accy.compile(program)
    assert sum(1 for each in executable.kernels for _ in each.kernel.body.walk()) < 4000
    assert_right(executable, ("small_integers",))


def test_a_chain_of_stencils_does_not_grow_exponentially():
    def blur(x):
        for _ in range(40):
            x = x.slice(i=slice(1, None)) + x.slice(i=slice(0, -1))
        return x

    executable = accy.compile(accy.trace(blur, accy.spec(accy.i32, i=64)))
    assert sum(1 for each in executable.kernels for _ in each.kernel.body.walk()) < 4000
    assert_right(executable, ("small_integers",))


def test_five_thousand_ops_compile_without_recursion():
    def chain(x):
        for step in range(1250):
            x = (x ^ step) * 3
        return x

    program = accy.trace(chain, accy.spec(accy.i32, i=20))
    assert len(program.body.ops) >= 5000
    assert_right(accy.compile(program), ("random",))


def test_more_operands_than_a_kernel_has_parameters(device):
    parts = [np.full(2, i, np.float32) for i in range(300)]
    program = accy.trace(lambda xs: accy.concatenate(xs, "i"), [floats(i=2)] * 300)
    np.testing.assert_array_equal(accy.compile(program, device)(parts), np.concatenate(parts))
