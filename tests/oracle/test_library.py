"""The library's arguments, and launches wherever it takes a program."""

import json

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k

SPEC = accy.spec(accy.f32, row=2, col=4)
X = np.arange(8, dtype=np.float32).reshape(2, 4)
SCALED = accy.trace(lambda x, by: x * by, accy.spec(accy.f32, n=8), accy.spec(accy.f32))


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.scalar(accy.f32))
def scale(out, x, by):
    i = k.thread_id("x")
    out[i] = x[i] * by


def launch(reference):
    args = [np.zeros_like(X), SPEC, 3]
    return oracle.Launch(scale, grid=1, block=8, args=args, outputs=[0], reference=reference)


@pytest.mark.parametrize("reference", [None, SCALED, lambda out, x, by: x * by])
def test_a_launch_has_a_reference_and_results_conform_to_it(reference):
    (allowed,) = oracle.reference(launch(reference), X)
    assert allowed.lo.tolist() == allowed.hi.tolist() == (3 * X).tolist()
    oracle.assert_conforms(3 * X, launch(reference), X)
    with pytest.raises(AssertionError, match=r"out\[0, 1\]"):
        oracle.assert_conforms(2 * X, launch(reference), X)


def test_a_subject_for_a_launch_gets_generated_inputs_if_the_reference_is_a_program():
    assert oracle.check(launch(SCALED), subject=lambda x: x * 3).ok
    with pytest.raises(accy.AccyError, match="needs inputs="):
        oracle.check(launch(None), subject=lambda x: x * 3)


def test_a_launch_whose_result_depends_on_the_order_of_atomics_needs_a_reference():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32))
    def total(out, x):
        k.atomic("add", out, 0, x[k.thread_id("x")])

    summing = oracle.Launch(total, grid=1, block=8, args=[np.zeros(1, np.float32), SPEC])
    with pytest.raises(accy.AccyError, match="needs a reference="):
        oracle.reference(summing, X / 7)


def test_a_seed_may_be_one_of_numpys_integers(tmp_path):
    program = accy.trace(lambda x: -x, SPEC)
    assert oracle.check(program, subject=np.negative, seed=np.int64(3), out=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["seed"] == 3


def test_ulps_must_name_their_ops():
    with pytest.raises(accy.AccyError, match="ulps is by op"):
        oracle.check(SCALED, subject=np.multiply, ulps=3)


@pytest.mark.parametrize(
    "use",
    [oracle.reference, lambda program, *inputs: oracle.check(program, inputs=inputs, on="interp")],
    ids=["reference", "check"],
)
def test_a_reference_that_runs_out_of_memory_says_so(monkeypatch, use):
    monkeypatch.setattr("oracle.truth.regions.run", lambda *_: np.empty(2**62, np.uint8))
    with pytest.raises(accy.AccyError, match="there is no room") as caught:
        use(SCALED, X.ravel(), np.float32(2))
    assert caught.value.kind == "out_of_memory"


def test_a_finding_is_shown_on_ordinary_inputs_if_those_fail_too():
    program = accy.trace(lambda x: x + 1, accy.spec(accy.f32, n=8))
    (finding,) = oracle.check(program, subject=lambda x: x + 2).findings
    assert finding.occurrences > 1
    assert finding.origin.endswith(" on scaled inputs")
