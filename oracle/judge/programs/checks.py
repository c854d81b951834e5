"""Holding results against a StableHLO file's own `check.*` calls.

A check fails only if no result that the contract allows would pass it. So a recorded value may
differ from ours while both lie in the enclosure.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from accy.interop.stablehlo.checks import Check
from accy.ir import Array, Constant, Type, as_format
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.causes import Explanation
from oracle.judge.diagnosis.mismatches import Scene, describe
from oracle.judge.outcomes import Fault, Outcome
from oracle.truth.enclosure import Enclosure, hull, is_nan, ordinal
from oracle.truth.verdicts import is_conclusive, ulp_distance
from reports.findings import Cause
from reports.model import Verdict

STAGE = "the file's own check"


def apply_checks(
    checks: Sequence[Check], truth: Sequence[Enclosure], outcome: Outcome, scene: Scene
) -> Outcome:
    """`outcome` with each check that fails. A close match settles an inconclusive output."""
    if outcome.faults or not checks:
        return outcome
    outputs = list(outcome.outputs.values())
    verdicts, faults = list(outcome.verdicts), []
    for check in checks:
        at, other = check.output, check.expected
        expected = other.array if isinstance(other, Constant) else outputs[other]
        allowed = Enclosure.of(expected) if isinstance(other, Constant) else truth[other]
        is_met = _passes(check, outputs[at], expected)
        best = _nearest(truth[at], expected)
        is_wrong = ~is_met & ~_passes(check, best, _nearest(allowed, best))
        if is_wrong.any():
            shown = Enclosure.of(np.where(is_wrong, expected, outputs[at]))
            faults.append(_fault(check, Comparison(shown, outputs[at]), scene))
            verdicts[at] = Verdict.FAILED
        elif is_met.all() and verdicts[at] is Verdict.INCONCLUSIVE and isinstance(other, Constant):
            # An absolute tolerance says nothing of values that are smaller than it.
            is_near = is_conclusive(hull(allowed, Enclosure.of(outputs[at]))).all()
            verdicts[at] = Verdict.PASSED if is_near else Verdict.INCONCLUSIVE
    return replace(outcome, verdicts=verdicts, faults=faults)


def _nearest(allowed: Enclosure, x: Array) -> Array:
    """The allowed value that is closest to `x`."""
    clamped = np.where(ordinal(x) > ordinal(allowed.hi), allowed.hi, x)
    clamped = np.where(ordinal(x) < ordinal(allowed.lo), allowed.lo, clamped)
    is_kept = is_nan(x) & allowed.may_be_nan
    return np.where(is_kept, x, np.where(allowed.is_nan, allowed.lo, clamped))


def _passes(check: Check, a: Array, b: Array) -> Array:
    """Equal values always pass, and so do two NaNs. Only finite floats can be close."""
    if not as_format(a.dtype).is_float:
        return np.asarray(a == b)
    with np.errstate(all="ignore"):
        x, y = a.astype(np.float64), b.astype(np.float64)
        # To a check, the two zeros are one value and not two steps.
        steps = ulp_distance(a, b) - (np.signbit(x) != np.signbit(y))
        is_close = (abs(x - y) if check.is_absolute else steps) <= check.tolerance
    return np.asarray(
        (x == y) | (is_nan(a) & is_nan(b)) | (is_close & np.isfinite(x) & np.isfinite(y))
    )


def _fault(check: Check, wrong: Comparison, scene: Scene) -> Fault:
    site = f"{check.name} at {check.place}"
    remark = f"{site} fails, and would for any result that is allowed."
    fault = describe(wrong, scene, check.output, Explanation(Cause.UNKNOWN), remark)
    return replace(fault, stage=STAGE, cause=f"{check.name} fails", site=site)


def as_settings(checks: Sequence[Check]) -> list[dict[str, Any]]:
    """As JSON values, for a saved case."""

    def plain(value: Constant | int) -> Any:
        if isinstance(value, int):
            return value
        return [value.type.format.name, list(value.type.shape), value.data.hex()]

    return [{**vars(check), "expected": plain(check.expected)} for check in checks]


def from_settings(saved: Sequence[Mapping[str, Any]]) -> tuple[Check, ...]:
    def restored(value: Any) -> Constant | int:
        if isinstance(value, int):
            return value
        format, shape, data = value
        return Constant(Type(as_format(format), tuple(shape)), bytes.fromhex(data))

    return tuple(Check(**{**each, "expected": restored(each["expected"])}) for each in saved)
