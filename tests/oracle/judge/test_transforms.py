"""Check 5 passes right transforms, and fails each kind of wrong rule."""

from unittest import mock

import numpy as np
import pytest

import accy
from accy.ir import SCALAR_OPS, bf16, f8e4m3, f16, f32, f64, i32
from accy.tensor.indexing import scatter
from accy.tensor.positional import full
from accy.tensor.transforms import batching
from accy.tensor.transforms.cotangents import COTANGENTS
from accy.tensor.transforms.derivatives import DERIVATIVES
from accy.tensor.transforms.tangents import TANGENTS
from accy.tracing import apply
from oracle.judge.programs.transforms import check
from properties import SUITES
from properties.transforms import Derivation, Transform
from reports.model import Verdict

X = [0.375, 0.5, 0.75]


def outcome(name, fn, *arrays, format=f32, fixed=()):
    arrays = [x if isinstance(x, np.ndarray) else np.array(x, format.dtype) for x in arrays]
    specs = [accy.spec(x.dtype, i=x.size) for x in arrays]
    return check(Derivation(accy.trace(fn, *specs), Transform(name, fixed, size=3)), arrays)


def fault(*args, **options):
    (found,) = outcome(*args, **options).faults
    return found


@pytest.mark.parametrize("name", DERIVATIVES)
def test_each_slope_passes_but_not_if_it_is_off_by_one_part_in_a_thousand(name):
    operands = [X, [0.25, 0.625, 2], [1, 2, 3]][: SCALAR_OPS[name].arity]

    def fn(*xs):
        return apply(name, *xs)

    def off(slope):
        return lambda *args: slope(*args) * 1.001

    assert outcome("jvp", fn, *operands).verdict is Verdict.PASSED
    with mock.patch.dict(DERIVATIVES, {name: tuple(map(off, DERIVATIVES[name]))}):
        assert fault("jvp", fn, *operands).stage == "jvp"


@pytest.mark.parametrize("format", [f8e4m3, bf16, f16, f32, f64])
def test_a_rounded_constant_in_a_rule_is_no_fault(format):
    found = outcome("grad", lambda x: accy.exp2(x) + accy.erf(x), X, format=format)
    assert not found.faults


def test_a_tie_that_is_not_shared_is_the_fault_of_forward_mode():
    def largest(x):
        return (x * 2).max("i")

    def whole_shares(op, y, xs, rule=TANGENTS["reduce"]):
        return rule(op, y, xs) * (1 if op.attrs["op"] == "add" else 2)

    assert outcome("grad", largest, [1, 3, 3]).verdict is Verdict.PASSED
    with mock.patch.dict(TANGENTS, reduce=whole_shares):
        found = fault("grad", largest, [1, 3, 3])
    assert (found.stage, found.cause) == ("jvp", "wrong derivative")


def test_the_lowest_value_of_a_format_without_infinity_keeps_its_gradient():
    found = outcome("grad", lambda x: x.max("i"), [-448, -448], format=f8e4m3)
    assert found.verdict is Verdict.PASSED


def test_a_gradient_that_forgets_clamping_is_found():
    def dropping(ct, use):
        table, ids = use.op.operands[0], use.known(1)
        return scatter(full(table.format, 0, table.shape), [ids], ct, (0,), "add")

    def lookup(x, ids):
        return x.gather(ids.rename(i="j"), "i")

    ids = np.array([0, 7], i32.dtype)
    assert outcome("grad", lookup, X, ids).verdict is Verdict.PASSED
    with mock.patch.dict(COTANGENTS, gather=dropping):
        found = fault("grad", lookup, X, ids)
    assert found.stage == "grad"
    assert found.detail.startswith("The gradient in x at [2] is 0 in the transformed program, but")


def test_a_batch_that_is_summed_along_the_wrong_axis_is_found():
    def running(x, y):
        return x.cumsum("i") + y

    assert outcome("vmap", running, X, X, fixed=("y",)).verdict is Verdict.PASSED
    with mock.patch.dict(batching.BATCHED, cumsum=batching.BATCHED["neg"]):
        found = fault("vmap", running, X, X, fixed=("y",))
    assert (found.stage, found.cause) == ("vmap", "wrong batching")


def test_a_transform_whose_result_has_the_wrong_shape_is_a_fault_and_no_crash():
    def halved(fn, axis, vmap=accy.vmap):
        return lambda *xs: [y.slice(i=slice(0, 2)) for y in vmap(fn, axis)(*xs)]

    with mock.patch.object(accy, "vmap", halved):
        found = fault("vmap", accy.exp, X)
    assert (found.kind, found.stage, found.cause) == ("wrong_transform", "vmap", "wrong shape")


def test_a_rule_that_raises_is_a_fault_of_its_transform():
    with mock.patch.dict(DERIVATIVES, exp=(lambda *args: 1 // 0,)):
        found = fault("grad", accy.exp, X)
    assert (found.kind, found.stage) == ("exception", "grad")


def test_where_there_is_no_derivative_nothing_is_decided():
    assert outcome("grad", accy.sqrt, [0, 1]).verdict is Verdict.INCONCLUSIVE


def test_a_zero_tangent_times_an_infinite_slope_is_no_fault():
    assert not outcome("jvp", lambda x: accy.sqrt(accy.select(x < 0, x, 0)), X).faults


def test_generated_transforms_have_no_fault_and_most_are_decided():
    verdicts = [
        check(derivation, derivation.source_inputs(inputs.arrays)).verdict
        for batch in range(16)
        for case in SUITES["programs"].cases(0, batch)
        for derivation in case.derivations
        for inputs in case.inputs[:2]
    ]
    assert Verdict.FAILED not in verdicts
    assert verdicts.count(Verdict.PASSED) > len(verdicts) * 0.75
