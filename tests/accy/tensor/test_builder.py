"""The positional builder's ops, on every device."""

import numpy as np
import pytest

import accy
from tests.accy.tensor.support import op_names

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
IDS = np.array([2, 0, 2], np.int32)


def built(body, *arrays):
    b = accy.Builder()
    return b.finish(body(b, *(b.input(x.dtype, x.shape) for x in arrays)))


OPS = {
    "scalar ops": (lambda b, x, i: accy.maximum(x * 2, b.full("f32", 5)), np.maximum(GRID * 2, 5)),
    "constant": (lambda b, x, i: b.constant([0.1], "f64"), [0.1]),
    "iota": (lambda b, x, i: b.iota("u8", (2, 2), 1), [[0, 1], [0, 1]]),
    "broadcast": (
        lambda b, x, i: b.broadcast(b.reshape(i, (3, 1)), (2, 3, 2)),
        [[[2, 2], [0, 0], [2, 2]]] * 2,
    ),
    "broadcast_in_dim": (lambda b, x, i: b.broadcast_in_dim(x, (4, 1, 3), (2, 0)), GRID.T[:, None]),
    "transpose": (lambda b, x, i: b.transpose(x, (1, 0)), GRID.T),
    "slice": (lambda b, x, i: b.slice(x, (1, 0), (3, 4), (1, 3)), GRID[1:, ::3]),
    "pad": (lambda b, x, i: b.pad(i, 9, [1], [0], [1]), [9, 2, 9, 0, 9, 2]),
    "reverse": (lambda b, x, i: b.reverse(x, [0, 1]), GRID[::-1, ::-1]),
    "concatenate": (lambda b, x, i: b.concatenate([x, -x], 1), np.hstack([GRID, -GRID])),
    "gather": (lambda b, x, i: b.gather(x, [i, i + 1], [0, 1]), [11, 1, 11]),
    "scatter": (lambda b, x, i: b.scatter(i + 1, i, i + 3, op="mul"), [3 * 3, 1, 3 * 5 * 5]),
    "reduce": (lambda b, x, i: b.reduce(x, "add", 5, [0]), GRID.sum(0) + 5),
    "cumsum": (lambda b, x, i: b.cumsum(x, 1), GRID.cumsum(1)),
    "dot_general": (lambda b, x, i: b.dot_general(x, x, ([0], [0]), ([1], [1])), (GRID**2).sum(0)),
    "iterate": (lambda b, x, i: b.iterate(lambda c: (c + 2, c < 1), i, max_steps=5), [4, 4, 4]),
    "scan": (lambda b, x, i: b.scan(lambda c, y: (c + y, c), 0, i)[1], [0, 2, 2]),
    "while_loop": (lambda b, x, i: b.while_loop(lambda c: c < 9, lambda c: c * 2, 1), 16),
    "cond": (lambda b, x, i: b.cond(b.reduce(i, "add", 0, [0]) > 4, lambda: i, lambda: -i), -IDS),
}


@pytest.mark.parametrize("name", OPS)
def test_op(device, name):
    body, expected = OPS[name]
    found = accy.compile(built(body, GRID, IDS), device=device)(GRID, IDS)
    assert found.tolist() == np.asarray(expected).tolist()


@pytest.mark.parametrize("format", [accy.i8, accy.u64], ids=str)
def test_dynamic_slices_clamp_their_starts(device, format):
    def body(b, x, row, col):
        block = b.dynamic_slice(x, [row, col], [2, 2])
        return block, b.dynamic_update(x, -block, [row, col])

    scalar = format.dtype.type
    executable = accy.compile(built(body, GRID, scalar(0), scalar(0)), device=device)
    for starts, (row, col) in [((1, 1), (1, 1)), ((format.min, format.max), (0, 2))]:
        block, updated = executable(GRID, *map(scalar, starts))
        expected = GRID.copy()
        expected[row : row + 2, col : col + 2] *= -1
        assert block.tolist() == GRID[row : row + 2, col : col + 2].tolist()
        assert updated.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("shape_mismatch", lambda b, x: x + b.transpose(x, [1, 0])),
        ("shape_mismatch", lambda b, x: b.broadcast(x, [4, 3])),
        ("shape_mismatch", lambda b, x: b.slice(x, [0, 0], [4, 4])),
        ("shape_mismatch", lambda b, x: b.dynamic_slice(x, [0, 0], [1, 5])),
        ("shape_mismatch", lambda b, x: b.dot_general(x, x, ([0], [1]))),
        ("unknown_axis", lambda b, x: b.reduce(x, "add", 0, [2])),
        ("repeated_axis", lambda b, x: b.reverse(x, [0, 0])),
        ("foreign_value", lambda b, x: b.reshape(accy.Builder().input("f32"), ())),
        ("bad_operand", lambda b, x: b.reshape(GRID, [12])),
        ("bad_operand", lambda b, x: b.gather(x, [0])),
    ],
)
def test_mistakes_are_refused(kind, mistake):
    with pytest.raises(accy.AccyError) as caught:
        built(mistake, GRID)
    assert (caught.value.kind, caught.value.source.file) == (kind, __file__)


def test_a_refused_step_leaves_the_builder_as_it_was():
    b = accy.Builder()
    x = b.input(accy.f16, [4])
    with pytest.raises(accy.AccyError):
        b.reduce(x, "xor", 1, [0])
    with pytest.raises(accy.AccyError):
        b.finish(2.0, axes=[["row"]])
    assert op_names(b.finish(-x)) == ["neg"]


def test_a_finished_builder_takes_no_more():
    b = accy.Builder()
    b.finish(b.input(accy.f32))
    with pytest.raises(accy.AccyError, match="finished"):
        b.input(accy.f32)


def test_named_ports_give_the_program_that_tracing_does():
    b = accy.Builder()
    x = b.input(accy.f32, [3, 4], name="x", axes=["row", "col"])
    program = b.finish(b.reduce(x, "add", 0, [1]), axes=[["row"]])
    assert program == accy.trace(lambda x: x.sum("col"), accy.spec(accy.f32, row=3, col=4))
