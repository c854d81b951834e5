"""Why an output is wrong. A cause is named only if simulating it gives the observed values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from accy.ir import FREEDOMS, SCALAR_OPS, AccyError, Array, Kernel, Op, Program, Var
from accy.tracing import Rule, Trace, rewrite
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis import variants
from oracle.judge.diagnosis.provenance import loop_controls
from oracle.judge.outcomes import FaultError
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure
from oracle.truth.enclosure import bits_of, is_nan
from reports.findings import Cause

FREEDOM_CAUSES = {"flush": Cause.FLUSH, "contract": Cause.CONTRACTION, "excess": Cause.EXCESS}
_ROUNDING_OPS = ("convert", *(name for name, row in SCALAR_OPS.items() if row.rounds))
_ANY_ROUNDING = Tolerance(frozenset(FREEDOM_CAUSES), dict.fromkeys(_ROUNDING_OPS, 1))


@dataclass(frozen=True)
class Model:
    """What says how an output should be: a graph by the reference, or a kernel on the interpreter.

    `predict` gives the output's enclosure for `function`, or for a variant of it. `nearby` gives
    one that holds the output however each op rounds.
    """

    function: Program | Kernel
    predict: Callable[[Any], Enclosure]
    nearby: Callable[[], Enclosure] | None = None

    @staticmethod
    def of(graph: Program, inputs: Sequence[Array], tolerance: Tolerance) -> Model:
        """For a graph of one output."""
        granted = graph.with_math(graph.math | tolerance.freedoms)
        return Model(
            granted,
            lambda variant: tolerance.evaluate(variant, inputs)[0],
            lambda: (tolerance | _ANY_ROUNDING).evaluate(graph, inputs)[0],
        )


@dataclass(frozen=True)
class Explanation:
    """`allowed_by` are freedoms that together would have allowed the result, whatever its cause."""

    cause: Cause
    allowed_by: tuple[str, ...] = ()
    detail: str = ""


def explain(
    wrong: Comparison, model: Model | None, mirrored: Callable[[], Comparison] | None = None
) -> Explanation:
    """`model` gave what `wrong` expects. `mirrored` runs again with every input reversed."""
    tail = _tail(wrong.judgement.failed)
    only_tail = _tail_in_words(tail, wrong.observed.shape[-1]) if tail else ""
    if _is_unwritten(wrong):
        return Explanation(Cause.UNWRITTEN, detail=only_tail)
    cause = _by_variant(wrong, model) if model else None
    if cause is Cause.ROUNDING and _by_inspection(wrong) is Cause.SIGN_OF_ZERO:
        # Rounding down gives -0 for an exact zero sum, but that alone shows no rounding.
        cause = None
    freedoms = _allowing(wrong, model, cause) if model else ()
    if model and not cause:
        cause = _by_freedom(wrong, model, freedoms)
    if not cause and tail and _stays_in_tail(wrong, tail, mirrored):
        return Explanation(Cause.TAIL, freedoms, only_tail)
    return Explanation(cause or _by_inspection(wrong), freedoms)


def _is_unwritten(wrong: Comparison) -> bool:
    if wrong.before is None or wrong.expected.format.bits == 1:
        return False
    if _by_inspection(wrong) is Cause.SIGN_OF_ZERO:
        # A buffer of zeros looks the same whether or not the wrong zero was stored in it.
        return False
    failed = wrong.judgement.failed
    before = np.broadcast_to(wrong.before, failed.shape)[failed]
    return bool((bits_of(wrong.observed[failed]) == bits_of(before)).all())


def _by_variant(wrong: Comparison, model: Model) -> Cause | None:
    """The first variant that allows every element, and settles those that were wrong."""
    # Most variants only round differently, and one evaluation may rule them all out.
    is_near = model.nearby is None or not Comparison(model.nearby(), wrong.observed).failed
    # A loop whose counter no longer wraps, say, would never end.
    spared = loop_controls(model.function.body)
    # What is granted is no fault. Its variant would only seem to fit, by having wider enclosures.
    granted = {FREEDOM_CAUSES.get(freedom) for freedom in model.function.math}
    for cause, rule in variants.rules(model.function, is_near):
        if cause in granted:
            continue
        # A variant may be ill-typed, or lead a kernel out of bounds.
        with suppress(AccyError):
            applied = _Counting(rule, spared)
            variant = rewrite(model.function, applied)
            if applied.count:
                found = Comparison(model.predict(variant), wrong.observed)
                if not found.failed and found.judgement.passed[wrong.judgement.failed].all():
                    return cause
    return None


@dataclass
class _Counting:
    """`rule`, on all ops but those that give `spared` values. It counts those that it changes."""

    rule: Rule
    spared: set[Var]
    count: int = 0

    def __call__(self, trace: Trace, op: Op) -> Sequence[Var] | None:
        results = self.rule(trace, op) if self.spared.isdisjoint(op.results) else None
        self.count += results is not None
        return results


def _granted(wrong: Comparison, model: Model, freedoms: Sequence[str]) -> Comparison:
    freer = model.function.with_math({*model.function.math, *freedoms})
    return Comparison(model.predict(freer), wrong.observed)


def _allowing(wrong: Comparison, model: Model, cause: Cause | None) -> tuple[str, ...]:
    """A minimal set of freedoms that allows the result."""
    if isinstance(model.function, Kernel):
        return tuple(name for name, its in FREEDOM_CAUSES.items() if its is cause)
    needed = [name for name in FREEDOMS if name not in model.function.math]
    with suppress(AccyError):
        if needed and not _granted(wrong, model, needed).failed:
            for name in sorted(needed, key=partial(_plausibility, cause)):
                rest = [other for other in needed if other != name]
                needed = needed if _granted(wrong, model, rest).failed else rest
            return tuple(needed)
    return ()


def _plausibility(cause: Cause | None, freedom: str) -> tuple[bool, bool]:
    """A sort key. `approx` allows so much that it would hide a more specific one."""
    return FREEDOM_CAUSES.get(freedom, "") == cause, freedom != "approx"


def _by_freedom(wrong: Comparison, model: Model, freedoms: Sequence[str]) -> Cause | None:
    """A freedom taken at only some ops: each wrong element is then an end of what it allows."""
    if len(freedoms) != 1 or freedoms[0] not in FREEDOM_CAUSES:
        return None
    allowed, bits = _granted(wrong, model, freedoms).expected, bits_of(wrong.observed)
    is_end = (bits == bits_of(allowed.lo)) | (bits == bits_of(allowed.hi)) | is_nan(wrong.observed)
    return FREEDOM_CAUSES[freedoms[0]] if is_end[wrong.judgement.failed].all() else None


def _tail(failed: Array) -> int:
    """The length of the shortest partial vector that ends each row and holds all failures; or 0."""
    if not failed.ndim:
        return 0
    extent = failed.shape[-1]
    tails = sorted({extent % width for width in variants.WIDTHS if width < extent} - {0})
    return next((tail for tail in tails if not failed[..., :-tail].any()), 0)


def _tail_in_words(tail: int, extent: int) -> str:
    last = f"among the last {tail:,}" if tail > 1 else "the last"
    return f"Every wrong element is {last} of {extent:,} in a row."


def _stays_in_tail(wrong: Comparison, tail: int, mirrored: Callable[[], Comparison] | None) -> bool:
    """Whether the errors depend on their position in the row, rather than on the values there."""
    in_tail = wrong.judgement.failed[..., -tail:]
    if in_tail.size > 1 and in_tail.all():
        return True
    if mirrored is None or 2 * tail > wrong.observed.shape[-1]:
        return False
    try:
        return not mirrored().judgement.failed[..., :-tail].any()
    except (FaultError, AccyError):
        return False


def _by_inspection(wrong: Comparison) -> Cause:
    """A cause that is evident from the wrong elements alone, without running anything."""
    failed, format = wrong.judgement.failed, wrong.expected.format
    if not format.is_float:
        return Cause.UNKNOWN
    observed, lo = wrong.observed[failed], wrong.expected.lo[failed]
    with np.errstate(invalid="ignore"):
        is_zero, size = observed.astype(np.float64) == 0, abs(lo.astype(np.float64))
    causes = {
        Cause.NAN_BITS: is_nan(lo) & is_nan(observed),
        Cause.LOST_NAN: is_nan(lo),
        Cause.UNEXPECTED_NAN: is_nan(observed),
        Cause.SIGN_OF_ZERO: is_zero & (size == 0),
        Cause.FLUSH: is_zero & (size < 2.0**format.min_exponent),
    }
    return next((cause for cause, fits in causes.items() if fits.all()), Cause.UNKNOWN)
