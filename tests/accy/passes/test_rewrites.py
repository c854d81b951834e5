import itertools

import numpy as np
import pytest

import accy
from accy.ir import other_axes
from accy.passes.pipeline import DEFAULT, Context
from tests.accy.programs import assert_right, compiled_right, floats, product

SPECIALS = np.array([np.inf, -np.inf, np.nan, 0.0, -0.0, 1.5, 41, 65520], np.float32)


def op_names(executable):
    return [op.name for launch in executable.kernels for op in launch.kernel.body.walk()]


def bits(array):
    return np.where(np.isnan(array), np.float32(np.nan), array).view(np.uint32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 0,
        lambda x: x + 0,
        lambda x: x - x,
        lambda x: x / 41,
        lambda x: x == x,
        lambda x: accy.log(accy.exp(x)),
        lambda x: x.astype(accy.f16).astype(accy.f32),
        lambda x: x * x + x,
    ],
)
def test_strict_math_keeps_what_algebra_would_drop(device, fn):
    program = accy.trace(fn, floats(i=8))
    executable = accy.compile(program, device)
    (launch,) = executable.kernels
    assert [op.name for op in launch.graph.body.ops] == [op.name for op in program.body.ops]
    assert "fma" not in op_names(executable)


@pytest.mark.parametrize("is_left", [True, False])
def test_a_constant_identity_matrix_multiplies_like_any_other(device, is_left):
    eye, x = np.eye(8, dtype=np.float32), np.stack([np.roll(SPECIALS, i) for i in range(8)])
    x[:3], x[:, :3] = np.where(np.isfinite(x[:3]), x[:3], -0.0), np.nan_to_num(x[:, :3])
    left, right = floats(m=8, k=8), floats(k=8, n=8)
    given = accy.compile(accy.trace(product, left, right), device)
    if is_left:
        fixed, expected = (
            accy.trace(lambda b: product(accy.constant(eye, "m", "k"), b), right),
            given(eye, x),
        )
    else:
        fixed, expected = (
            accy.trace(lambda a: product(a, accy.constant(eye, "k", "n")), left),
            given(x, eye),
        )
    assert np.isnan(expected).sum() > np.isnan(x).sum()
    np.testing.assert_array_equal(bits(accy.compile(fixed, device)(x)), bits(expected))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.broadcast(copy=3),
        lambda x: x.broadcast(copy=3).merge("i", "copy", into="all"),
        lambda x: (x + 1).broadcast(copy=3).merge("copy", "i", into="all"),
    ],
)
def test_a_returned_broadcast_is_really_written(device, fn):
    executable = compiled_right(device, fn, floats(i=8))
    result = executable(SPECIALS)
    assert result.flags.c_contiguous
    assert result.flags.writeable
    assert len(executable.kernels) == 1


@pytest.mark.parametrize(("count", "kernels"), [(16_384, 0), (16_385, 1)])
def test_constants_fold_up_to_the_limit(device, count, kernels):
    program = accy.trace(lambda: (accy.full(accy.f32, 2) + 1).broadcast(i=count))
    executable = accy.compile(program, device)
    assert len(executable.kernels) == kernels
    np.testing.assert_array_equal(executable(), np.full(count, 3, np.float32))


def test_folded_moves_agree_with_the_reference():
    b = accy.Builder()
    x = b.constant(np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    x = b.pad(b.reverse(b.transpose(x, (2, 0, 1)), (0,)), -0.0, (1, 0, 2), (0, 1, 0), (0, 2, 1))
    x = b.broadcast_in_dim(b.slice(x, (1, 0, 0), (5, 5, 7), (2, 1, 3)), (3, 2, 2, 5), (2, 3, 0))
    executable = accy.compile(b.finish(accy.exp(b.reshape(b.concatenate([x, x], 1), (120,)))))
    assert not executable.kernels
    assert_right(executable)


def test_a_view_of_a_view_is_merged_in_the_right_order():
    # With equal extents, a wrong order still has the right shape.
    array, b = np.arange(8, dtype=np.float32).reshape(2, 2, 2), accy.Builder()
    x, orders = b.input(accy.f32, array.shape), list(itertools.permutations(range(3)))
    views, expected = [], []
    for first, second in itertools.product(orders, repeat=2):
        views.append(b.transpose(b.transpose(x, first), second))
        expected.append(array.transpose(first).transpose(second))
    for first, second in itertools.product(range(4), range(5)):
        inner = b.broadcast_in_dim(x, (2,) * 4, other_axes(4, [first]))
        views.append(b.broadcast_in_dim(inner, (2,) * 5, other_axes(5, [second])))
        expected.append(np.stack([np.stack([array] * 2, first)] * 2, second))
    results = accy.compile(b.finish(views), "interp")(array)
    assert [each.tolist() for each in results] == [each.tolist() for each in expected]


def test_an_input_and_a_constant_need_no_kernel(device):
    program = accy.trace(lambda x: (x, accy.constant(SPECIALS, "i"), x), floats(i=8))
    executable, given = accy.compile(program, device), SPECIALS[::-1].copy()
    first, constant, second = executable(given)
    assert not executable.kernels
    assert [first.tobytes(), second.tobytes()] == [given.tobytes()] * 2
    assert not np.shares_memory(first, given)
    constant[:] = 0
    assert executable(given)[1].tobytes() == SPECIALS.tobytes()


def test_twins_are_computed_once_and_dead_code_not_at_all():
    b = accy.Builder()
    x = b.input(accy.f32, (8,))
    accy.sin(x)
    (launch,) = accy.compile(b.finish(accy.exp(x) + accy.exp(x))).kernels
    assert [op.name for op in launch.graph.body.ops] == ["exp", "add"]


def test_a_scan_drops_the_carries_and_stacks_that_nothing_reads(device):
    def last(x, xs):
        def body(carry, row):
            return (carry[0] + row, accy.sin(carry[1])), accy.cos(row)

        return accy.scan(body, (x, x), xs, axis="time")[0][0]

    executable = compiled_right(device, last, floats(i=8), floats(time=3, i=8))
    assert not {"sin", "cos"} & set(op_names(executable))


def test_contract_fuses_a_product_into_its_sum(device):
    specs = [floats(i=40)] * 3
    executable = compiled_right(device, lambda a, b, c: c - a * b, *specs, math={"contract"})
    a = np.full(40, 4097, np.float32)
    np.testing.assert_array_equal(executable(a, a, a * a), np.full(40, -1, np.float32))


def test_contract_leaves_a_half_accumulator_alone(device):
    specs = accy.spec(accy.f16, m=4, k=9), accy.spec(accy.f16, k=9, n=4)

    def halves(a, b):
        return a.contract(b, "k", accumulate=accy.f16)

    assert "fma" not in op_names(compiled_right(device, halves, *specs, math="fast"))


def test_reciprocal_multiplies_by_a_constant_divisor(device):
    executable = accy.compile(
        accy.trace(lambda x: x / 41, floats(i=8)), device, math={"reciprocal"}
    )
    np.testing.assert_array_equal(executable(SPECIALS), SPECIALS * (1 / np.float32(41)))


def test_excess_keeps_a_narrow_intermediate_wide(device):
    program, x = accy.trace(lambda x: x * x / x, accy.spec(accy.f16)), np.float16(256)
    assert accy.compile(program, device)(x) == np.inf
    assert accy.compile(program, device, math={"excess"})(x) == 256
    assert_right(accy.compile(program, device, math={"excess"}))


@pytest.mark.parametrize(("math", "text"), [("approx", "ex2.approx"), ("flush", ".ftz")])
def test_ptx_takes_only_the_freedoms_that_it_is_given(math, text):
    program = accy.trace(lambda x: accy.exp(x) * x, floats(i=8))
    assert text in accy.compile(program, target="sm_90", math={math}).kernels[0].code
    assert text not in accy.compile(program, target="sm_90").kernels[0].code


def test_each_stage_runs_and_prints_alone():
    device = accy.device("cpu")
    context, value = Context(device.target, device.backend), accy.trace(accy.exp, floats(i=8))
    for name in DEFAULT:
        value = DEFAULT[name](value, context)
        assert "exp" in str(value)
    assert "define" in value.launches[0].code


def test_replacing_a_stage_leaves_the_default_pipeline_alone():
    program = accy.trace(lambda x: x + 1, floats(i=8))
    other = accy.trace(lambda x: x - 1, floats(i=8))
    planted = DEFAULT.replace("fold", lambda program, context: other)
    x = np.zeros(8, np.float32)
    assert accy.compile(program, pipeline=planted)(x)[0] == -1
    assert accy.compile(program)(x)[0] == 1
    with pytest.raises(accy.AccyError, match="'polish' is not a stage"):
        DEFAULT["polish"]
