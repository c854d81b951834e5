"""Data movement, indexing, loops and custom calls."""

import numpy as np
import pytest

from accy import kernel as k
from accy.ir import AccyError, Type, f16, f32, i32, register_custom_call
from oracle.truth import Enclosure, evaluate, is_conclusive, regions
from tests.oracle.truth.support import allows, build, differentiate, enclose, is_exactly, one_op

single = np.float32
GRID = np.arange(6, dtype=single).reshape(2, 3)


def ids(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("broadcast", [GRID], {"shape": (3, 1, 2), "axes": (2, 0)}, [[[0, 3]], [[1, 4]], [[2, 5]]]),
        ("transpose", [GRID], {"order": (1, 0)}, [[0, 3], [1, 4], [2, 5]]),
        ("reshape", [GRID], {"shape": (3, 2)}, [[0, 1], [2, 3], [4, 5]]),
        ("slice", [GRID], {"starts": (1, 2), "steps": (1, -2), "shape": (1, 2)}, [[5, 3]]),
        ("slice", [GRID], {"starts": (9, 0), "steps": (1, 1), "shape": (0, 1)}, np.zeros((0, 1))),
        (
            "pad",
            [GRID[0], single(9)],
            {"low": (1,), "high": (2,), "interior": (1,)},
            [9, 0, 9, 1, 9, 2, 9, 9],
        ),
        ("pad", [GRID[0, :0], single(9)], {"low": (1,), "high": (1,), "interior": (3,)}, [9, 9]),
        ("concatenate", [GRID, GRID[:, :1]], {"axis": 1}, [[0, 1, 2, 0], [3, 4, 5, 3]]),
        ("iota", [], {"type": Type(f16, (2, 3)), "axis": 0}, [[0, 0, 0], [1, 1, 1]]),
        ("gather", [GRID, ids(-1, 7, 1)], {"axes": (1,)}, [[0, 3], [2, 5], [1, 4]]),
        ("gather", [GRID, np.uint64(2**64 - 1), np.int8(-3)], {"axes": (1, 0)}, 2),
        ("scatter", [GRID[0], GRID[1], ids(1, 1, -1)], {"axes": (0,)}, [0, 4, 2]),
        ("scatter", [GRID, GRID[:, 2], np.int32(0)], {"axes": (1,)}, [[2, 1, 2], [5, 4, 5]]),
        ("scatter", [GRID[0], GRID[1], ids(1, 1, 3)], {"axes": (0,), "op": "add"}, [0, 8, 2]),
        ("scatter", [GRID[0], GRID[1], ids(0, 0, 2)], {"axes": (0,), "op": "maximum"}, [4, 1, 5]),
        ("scatter", [ids(2, 3), ids(5, 7), ids(1, 1)], {"axes": (0,), "op": "mul"}, [2, 105]),
        ("scatter", [GRID[0, :0], GRID[1], ids(0, 0, 0)], {"axes": (0,), "op": "add"}, []),
        ("reduce", [GRID, single(5)], {"op": "add", "axes": (1, 0)}, 20),
        ("reduce", [GRID[:0], single(5)], {"op": "add", "axes": (1,)}, []),
        ("reduce", [GRID > 0, np.True_], {"op": "and", "axes": (1,)}, [False, True]),
        ("cumsum", [GRID], {"axis": 1}, [[0, 1, 3], [3, 7, 12]]),
        ("cumsum", [GRID[:, :0]], {"axis": 1}, np.zeros((2, 0))),
        ("dot", [GRID[:, None], GRID[:, :, None]], {"to": f32}, [[[5]], [[50]]]),
    ],
)
def test_tensor_ops_in_enclosures_and_in_dual_numbers(name, inputs, attrs, expected):
    program = build(lambda op, *xs: op(name, *xs, **attrs), *inputs)
    (found,) = evaluate(program, inputs)
    assert found.shape == np.shape(expected)
    assert is_exactly(found, expected)
    np.testing.assert_array_equal(
        differentiate(program, inputs, [None] * len(inputs))[0][0], expected
    )


def test_scatter_add_may_flush_only_where_it_adds():
    x = single([1e-40, 1e-40])
    found = one_op("scatter", x, x[:1], ids(0), axes=(0,), op="add")
    assert allows(found, [0, 1e-40])
    assert not allows(found, [0, 0])


def test_an_undecided_address_spoils_only_what_depends_on_it():
    where = Enclosure.between(ids(0, 2, 5), ids(1, 2, 9))
    assert one_op("gather", GRID[0], where, axes=(0,)).is_point.tolist() == [False, True, True]
    assert one_op("scatter", GRID[0], GRID[1], where, axes=(0,)).is_point.tolist() == [
        False,
        False,
        True,
    ]


def region(op, like, body):
    return op.trace.region([x if isinstance(x, Type) else x.type for x in like], body)


@pytest.mark.parametrize(
    ("length", "reverse", "carry", "stacked"),
    [(3, False, 123, [0, 1, 12]), (3, True, 321, [32, 3, 0]), (0, False, 0, [])],
)
def test_scan_carries_slices_and_stacks(length, reverse, carry, stacked):
    def body(op, start, xs, base):
        step = region(op, [start] * 3, lambda c, x, base: [op("fma", c, base, x), c])
        return op(
            "scan",
            start,
            xs,
            base,
            length=length,
            carries=1,
            sliced=1,
            reverse=reverse,
            regions=[step],
        )

    last, ys = enclose(body, single(0), single([1, 2, 3])[:length], single(10))
    assert is_exactly(last, carry)
    assert is_exactly(ys, stacked)


def doubling(op, x, limit):
    test = region(op, [x, limit], lambda x, limit: [op("lt", x, limit)])
    step = region(op, [x, limit], lambda x, limit: [op("add", x, x), limit])
    return op("while", x, limit, regions=[test, step])


def test_while_runs_until_its_test_fails():
    assert is_exactly(enclose(doubling, single(3), single(20))[0], 24)


def test_an_undecided_exit_is_inconclusive():
    x, limit = enclose(
        doubling, Enclosure.between(np.array(single(2)), np.array(single(3))), single(20)
    )
    assert not is_conclusive(x)
    assert is_exactly(limit, 20)


def test_an_endless_loop_is_an_error(monkeypatch):
    monkeypatch.setattr(regions, "MAX_TRIPS", 10)
    with pytest.raises(AccyError, match="has not ended"):
        enclose(doubling, single(0), single(1))


@pytest.mark.parametrize(("flag", "lo", "hi"), [((1, 1), 3, 3), ((0, 0), -3, -3), ((0, 1), -3, 3)])
def test_if_takes_every_branch_that_it_may(flag, lo, hi):
    def body(op, flag, x):
        return op(
            "if",
            flag,
            x,
            regions=[region(op, [x], lambda x: [x]), region(op, [x], lambda x: [op("neg", x)])],
        )

    found = enclose(body, Enclosure.between(*(np.array(end, bool) for end in flag)), single(3))
    assert (found.lo, found.hi) == (lo, hi)


def test_iterate_is_a_do_while_for_each_element():
    def body(op, x):
        def step(x):
            x = op("add", x, op.constant(single(1)))
            return [x, op("lt", x, op.constant(single(5)))]

        return op("iterate", x, max_steps=10, carries=1, regions=[region(op, [Type(f32)], step)])

    assert is_exactly(enclose(body, single([0, 3.5, 4.5, 7, -100])), [5, 5.5, 5.5, 8, -90])
    found = enclose(body, Enclosure.between(single([0, 0]), single([0, 1.5])))
    assert is_conclusive(found).tolist() == [True, False]


def calling(target, reference):
    @k.define(k.buffer(f32), k.buffer(f32), grid=1, block=1)
    def cube(x, out):
        out[0] = x[0] * x[0] * x[0]

    register_custom_call(target, 1, cube, reference=reference)
    return build(
        lambda op, x: op("custom_call", x, target=target, version=1, results=(x.type,)), single([0])
    )


def test_a_custom_call_means_what_its_reference_computes():
    program = calling("reference.cube", lambda x: x**3)
    assert is_exactly(evaluate(program, [single([2])])[0], 8)
    assert differentiate(program, [single([2])], [single([1])])[1][0] == pytest.approx(12, rel=1e-9)
    # The step of the differences is then infinite, which must not reach the value.
    assert differentiate(program, [single([np.inf])], [single([1])])[0][0] == np.inf


def test_a_custom_call_with_no_reference_is_inconclusive():
    assert not is_conclusive(evaluate(calling("reference.none", None), [single([2])])[0])


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        ([], "bad_arity"),
        ([GRID.T], "shape_mismatch"),
        ([GRID.astype(i32.dtype)], "format_mismatch"),
    ],
)
def test_wrong_inputs_are_refused(inputs, kind):
    with pytest.raises(AccyError) as error:
        evaluate(build(lambda op, x: x, GRID), inputs)
    assert error.value.kind == kind
