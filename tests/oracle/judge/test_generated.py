import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from oracle.judge.inputs.generated import generate, input_kinds, is_informative

ROW, SCALAR = accy.spec(accy.f32, n=40), accy.spec(accy.f32)


@pytest.fixture(autouse=True)
def _no_reducing(monkeypatch):
    monkeypatch.setattr("oracle.library.shrink", lambda finding, *_: finding)


@pytest.mark.parametrize("seed", range(3))
def test_each_float_input_gets_each_non_finite_value_alone_and_where_it_is_read(seed):
    specs = ROW, SCALAR, accy.spec(accy.i32, n=3)
    program = accy.trace(lambda x, a, i: (x.slice(n=slice(2)).sum() * a, i), *specs)
    seen = set()
    for kind in input_kinds(program):
        x, a, _ = generate(program, kind, seed)
        read = np.append(x[:2], a)
        if (~np.isfinite(np.append(x, a))).sum() == (~np.isfinite(read)).sum() == 1:
            at = int(np.isfinite(read).argmin())
            seen.add(("a" if at == 2 else "x", str(read[at])))
            assert not is_informative(kind)
    assert seen == {(name, value) for name in "xa" for value in ("nan", "inf", "-inf")}


@pytest.mark.parametrize("seed", range(6))
def test_a_sum_that_skips_nans_never_passes(seed):
    program = accy.trace(lambda x, y: x.sum() + y.sum(), ROW, ROW)
    report = oracle.check(program, subject=lambda x, y: x.sum() + np.nansum(y), seed=seed)
    assert "lost NaN" in [each.cause for each in report.findings]


def test_the_right_sum_passes():
    assert oracle.check(accy.trace(lambda x: x.sum(), ROW), subject=np.sum).ok


TABLE = accy.spec(accy.f32, row=6, col=4)


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (lambda x: x.slice(row=slice(1, 6, 2)).sum("col"), np.s_[1::2]),
        (lambda x: accy.exp(x).sum("row").slice(col=slice(3)), np.s_[:, :3]),
        (lambda x: x.contract(x.rename(row="r"), "col").slice(row=slice(2), r=slice(3)), np.s_[:3]),
        (lambda x: accy.select(accy.iota(accy.i32, "row", row=6) < 4, x, 0).sum(), np.s_[:4]),
        (lambda x: x.gather(accy.iota(accy.i32, "i", i=2) * 5, "row"), np.s_[::5]),
    ],
)
def test_nans_fill_the_elements_that_a_program_does_not_read(function, read):
    expected = np.ones((6, 4), bool)
    expected[read] = False
    (x,) = generate(accy.trace(function, TABLE), "unread_nan", 0)
    assert (np.isnan(x) == expected).all()


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("guards", [False, True])
def test_padding_times_a_zero_weight_is_found(size, as_function, guards):
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=1)
    def first(out, x):
        # A weight of zero hides all but a NaN or an infinity.
        out[0] = x[0] if guards else x[0] - abs(x[size - 1] * 0)

    spec = accy.spec(accy.f32, n=size)
    program = accy.trace(lambda x: x.slice(n=slice(1)), spec)
    reference = (lambda out, x: x[:1]) if as_function else program
    launch = oracle.Launch(first, args=[np.ones(1, "f4"), spec], outputs=[0], reference=reference)
    inputs = generate(launch, "unread_nan", 0)
    assert np.isnan(inputs[0][1:]).all()
    report = oracle.check(launch, on="interp", inputs=inputs)
    assert [each.cause for each in report.findings] == ([] if guards else ["unexpected NaN"])
