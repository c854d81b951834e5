"""Every derivative rule against the reference's dual numbers, and vmap against a loop."""

import itertools

import numpy as np
import pytest

import accy
from accy.ir import OPS, SCALAR_OPS
from accy.tensor import as_function
from accy.tensor.transforms import batching, cotangents, forward, tangents
from tests.accy.tensor.support import middles, op_names, true_results
from tests.accy.tensor.transforms.cases import CASES, NARROWED
from tests.oracle.truth.support import differentiate, gradient

GRAPH_OPS = {name for name, row in OPS.items() if "graph" in row.dialects}
SOURCES = {"constant", "iota"}
FORWARD_ONLY = {"while", "while_counted"}


def is_double(x):
    return x.format is accy.f64


SMOOTH = [
    case
    for case in CASES
    if any(map(is_double, case.program.inputs)) and any(map(is_double, case.program.outputs))
]
REVERSIBLE = [case for case in SMOOTH if case.name not in FORWARD_ONLY]


def assert_close(actual, expected):
    # Both sides round in f64, each in its own order.
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12, equal_nan=False)


def tensors(case, arrays=None):
    pairs = zip(case.arrays if arrays is None else arrays, case.program.inputs, strict=True)
    return [x if x is None else accy.tensor(x, *port.axis_names) for x, port in pairs]


def floats_of(case):
    return tuple(i for i, port in enumerate(case.program.inputs) if is_double(port))


def choices(positions):
    """Each position alone, and all together."""
    return dict.fromkeys([*((each,) for each in positions), tuple(positions)])


def directions(case, moving):
    random = case.random
    return [
        np.asarray(random.normal(size=x.shape)) if i in moving else None
        for i, x in enumerate(case.arrays)
    ]


def weighted(case):
    """A scalar function in which every float output counts, and counts differently."""
    function = as_function(case.program)

    def loss(*args):
        random, total = case.random, accy.full(accy.f64, 0)
        for y in filter(is_double, function(*args)):
            total += (y * accy.constant(np.asarray(random.normal(size=y.shape)), *y.axes)).sum()
        return total

    return loss


def test_every_op_has_a_case():
    assert {name for case in CASES for name in op_names(case.program)} == GRAPH_OPS


def test_every_op_has_a_batching_rule():
    assert {*batching.BATCHED, *batching.COMPOUND} >= GRAPH_OPS - SOURCES


def test_every_op_that_gives_floats_has_a_derivative_or_is_flat():
    discrete = {
        name
        for name, row in SCALAR_OPS.items()
        if row.predicate or not any(format.is_float for format in row.formats)
    }
    assert {*tangents.TANGENTS, *forward.COMPOUND, *tangents.FLAT} == GRAPH_OPS - SOURCES - discrete


def test_every_transpose_is_reached_by_a_case(monkeypatch):
    reached = set()
    for name, rule in list(cotangents.COTANGENTS.items()):
        watched = lambda ct, use, rule=rule: reached.add(use.op.name) or rule(ct, use)  # noqa: E731
        monkeypatch.setitem(cotangents.COTANGENTS, name, watched)
    for case in [*REVERSIBLE, NARROWED]:
        accy.trace(accy.grad(weighted(case), floats_of(case)), *tensors(case))
    assert reached == set(cotangents.COTANGENTS)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_jvp_agrees_with_dual_numbers(case):
    function = as_function(case.program)
    for moving in choices(floats_of(case)):
        nudges = directions(case, moving)
        found = true_results(
            lambda xs, ts: accy.jvp(function, xs, ts), tensors(case), tensors(case, nudges)
        )
        values, slopes = differentiate(case.program, case.arrays, nudges)
        for i, port in enumerate(case.program.outputs):
            assert_close(found[0][i], values[i])
            assert_close(found[1][i], slopes[i] if is_double(port) else np.zeros(port.shape))


@pytest.mark.parametrize("case", REVERSIBLE, ids=str)
def test_grad_agrees_with_dual_numbers(case):
    loss = weighted(case)
    program = accy.trace(loss, *tensors(case))
    expected = {i: gradient(program, case.arrays, i) for i in floats_of(case)}
    for wrt in choices(floats_of(case)):
        value, gradients = true_results(accy.value_and_grad(loss, wrt), *tensors(case))
        assert_close(value, middles(program, case.arrays)[0])
        for position, found in zip(wrt, gradients, strict=True):
            assert_close(found, expected[position])


def test_grad_through_narrow_formats_agrees_with_dual_numbers():
    function = as_function(NARROWED.program)
    found = true_results(accy.grad(lambda *xs: function(*xs)[0], (0, 1)), *tensors(NARROWED))
    for position, slopes in enumerate(found):
        assert_close(slopes, gradient(NARROWED.program, NARROWED.arrays, position))


@pytest.mark.parametrize("case", REVERSIBLE, ids=str)
def test_second_derivatives_agree_with_dual_numbers_of_the_gradient(case):
    wrt = floats_of(case)
    first, nudges = accy.grad(weighted(case), wrt), directions(case, wrt)
    along = tensors(case, nudges)
    _, expected = differentiate(accy.trace(first, *tensors(case)), case.arrays, nudges)
    found = true_results(lambda *xs: accy.jvp(first, xs, along)[1], *tensors(case))
    for actual, slope in zip(found, expected, strict=True):
        assert_close(actual, slope)

    def by_grad(*xs):
        return sum((g * along[i]).sum() for i, g in zip(wrt, first(*xs), strict=True))

    def by_jvp(*xs):
        return accy.jvp(weighted(case), xs, along)[1]

    for inner in (by_grad, by_jvp):
        program = accy.trace(inner, *tensors(case))
        found = true_results(accy.grad(inner, wrt), *tensors(case))
        slope = sum((g * nudges[i] * (i + 1)).sum() for i, g in zip(wrt, found, strict=True))
        scaled = [x if x is None else x * (i + 1) for i, x in enumerate(nudges)]
        assert_close(slope, differentiate(program, case.arrays, scaled)[1][0])


def members(x):
    """Three different values of `x`'s type."""
    if x.dtype == bool:
        return np.stack([x, ~x, x])
    steps = [0, 1, 3] if x.dtype.kind in "iu" else [0, 0.5, 2]
    return np.stack([x + x.dtype.type(step) for step in steps])


def assert_maps_as_a_loop(function, case, chosen):
    program, shared = accy.trace(function, *tensors(case)), tensors(case)
    batches = {i: members(case.arrays[i]) for i in chosen}
    # The batch is the last axis, to see that it is found by name.
    args = [
        accy.tensor(np.moveaxis(batches[i], 0, -1), *x.axes, "batch") if i in chosen else x
        for i, x in enumerate(shared)
    ]
    found = true_results(accy.vmap(function, "batch"), *args)
    for member in range(3):
        arrays = [
            np.asarray(batches[i][member]) if i in chosen else x for i, x in enumerate(case.arrays)
        ]
        for actual, expected in zip(found, middles(program, arrays), strict=True):
            assert_close(actual[member], expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap_agrees_with_a_loop(case):
    positions = range(len(case.arrays))
    for count in positions:
        for chosen in itertools.combinations(positions, count + 1):
            assert_maps_as_a_loop(as_function(case.program), case, chosen)


COMPOSED = [case for case in REVERSIBLE if case.name not in SCALAR_OPS]


@pytest.mark.parametrize("case", COMPOSED, ids=str)
def test_vmap_and_grad_compose_in_either_order(case):
    wrt, loss = floats_of(case), weighted(case)
    assert_maps_as_a_loop(accy.grad(loss, wrt), case, range(len(case.arrays)))

    args = [accy.tensor(members(x.numpy()), "batch", *x.axes) for x in tensors(case)]
    inside = true_results(accy.vmap(accy.grad(loss, wrt), "batch"), *args)
    outside = true_results(accy.grad(lambda *xs: accy.vmap(loss, "batch")(*xs).sum(), wrt), *args)
    for actual, expected in zip(outside, inside, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_empty_batch_gives_empty_results(case):
    specs = [accy.spec(port.format, {"batch": 0, **port.axes}) for port in case.program.inputs]
    program = accy.trace(accy.vmap(as_function(case.program), "batch"), *specs)
    assert [port.shape for port in program.outputs] == [(0, *p.shape) for p in case.program.outputs]


LOOPS = [case for case in REVERSIBLE if any(op.regions for op in case.program.body.ops)]


@pytest.mark.parametrize("case", LOOPS, ids=str)
def test_gradients_of_loops_and_branches_run_on_every_device(run, case):
    loss, wrt = weighted(case), floats_of(case)
    program = accy.trace(loss, *tensors(case))
    for position, found in zip(wrt, run(accy.grad(loss, wrt), *tensors(case)), strict=True):
        assert_close(found.numpy(), gradient(program, case.arrays, position))
