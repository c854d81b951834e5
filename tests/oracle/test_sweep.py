"""A sweep covers what it says, and finds a fault wherever it is."""

from dataclasses import replace

import numpy as np
import pytest

import accy
from accy.expand import rules
from oracle import sweep as sweeping
from oracle.sweep import sweep


@pytest.fixture
def plant(monkeypatch):
    """Adds a step to the bits of an op's result, where a condition on its operand holds."""

    def planted(op, condition, step):
        right = rules.PLAIN[op]

        def wrong(x):
            bits = right(x).bitcast(accy.u32)
            return accy.select(condition(x), bits + step, bits).bitcast(accy.f32)

        monkeypatch.setitem(rules.PLAIN, op, wrong)

    sweeping._runner.cache_clear()
    yield planted
    sweeping._runner.cache_clear()


def test_a_small_format_is_swept_whole(device):
    found = sweep("exp", "f8e4m3", device=device.name)
    assert (found.count, found.is_exhaustive, found.failures) == (256, True, 0)
    assert 0.4 < found.worst.ulps < 0.51
    assert str(found).startswith("PASS  exp f8e4m3: 0 failures in all 256 inputs")


@pytest.mark.parametrize("op", ["add", "pow", "lt"])
def test_two_small_operands_are_swept_in_every_pair(op):
    found = sweep(op, accy.f8e5m2)
    assert (found.count, found.is_exhaustive, found.ok) == (65_536, True, True)


@pytest.mark.parametrize(
    ("op", "format", "options"),
    [
        ("fma", "f64", {"rounding": "down"}),
        ("atan2", "f64", {}),
        ("shl", "i64", {}),
        ("sin", "f32", {"math": "approx"}),
    ],
)
def test_samples_are_judged_by_the_contract(op, format, options):
    found = sweep(op, format, samples=1001, **options)
    assert (found.count, found.is_exhaustive, found.ok) == (1001, False, True)


def test_an_approximation_is_measured_from_the_true_result():
    found = sweep("tanh", "f32", samples=5000, math="fast")
    assert found.ok
    assert 1 < found.worst.ulps < 2**13


def test_one_wrong_result_is_found_and_named(plant):
    plant("exp2", lambda x: x == 3, 1 << 13)
    found = sweep("exp2", "f16")
    assert not found.ok
    assert found.failures == 1
    assert found.first_failure == found.worst
    assert (found.worst.operands, found.worst.ulps) == ((3,), 1)
    assert "1.0000 ULP at 0x1.8p+1, which gives 0x1.004p+3" in str(found)


@pytest.mark.parametrize(("low", "high", "failures"), [(20.01, 20.01, 1), (20, 20.5, 1 << 18)])
def test_a_fault_is_found_where_a_function_is_flat(plant, low, high, failures):
    plant("tanh", lambda x: (x >= low) & (x <= high), 1)
    job = sweeping._Job("tanh", accy.f32, "nearest_even", frozenset(), "cpu", 1 << 32, True, 0)
    assert sweeping._step(job, int(np.float32(20).view(np.uint32))).failures == failures


def test_processes_change_nothing_and_progress_reaches_the_total():
    seen = []
    alone = sweep("log", "f32", samples=600_000)
    shared = sweep("log", "f32", samples=600_000, processes=2, progress=lambda *at: seen.append(at))
    assert replace(shared, cpu_seconds=0) == replace(alone, cpu_seconds=0)
    assert len(seen) > 1
    assert seen == sorted(seen)
    assert seen[-1] == (600_000, 600_000)


@pytest.mark.parametrize(
    ("op", "format", "options", "kind"),
    [
        ("cosh", "f32", {}, "unknown_op"),
        ("exp", "f24", {}, "unsupported_dtype"),
        ("exp", "i32", {}, "bad_format"),
        ("exp", "f32", {"rounding": "down"}, "bad_attribute"),
        ("add", "f32", {"rounding": "sideways"}, "bad_attribute"),
        ("exp", "f32", {"samples": 0}, "bad_number"),
        ("exp", "f32", {"processes": 0}, "bad_number"),
        ("exp", "f32", {"seed": -1}, "bad_number"),
        ("exp", "f32", {"math": "quick"}, "unknown_freedom"),
        ("exp", "f32", {"device": "abacus"}, "no_device"),
        ("exp", "f32", {"device": "abacus", "processes": 2}, "no_device"),
    ],
)
def test_bad_requests_are_refused(op, format, options, kind):
    with pytest.raises(accy.AccyError) as refusal:
        sweep(op, format, **options)
    assert refusal.value.kind == kind


def test_an_op_goes_by_its_public_name_too():
    assert sweep("not_", "u8").ok
