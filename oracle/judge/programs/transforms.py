"""Check 5: a transformed program against its source. The reference runs both; no executor does.

Two enclosures of a value must overlap. For `vmap` they are the batch's and a member's. For a
derivative they are the program's over the real numbers, and that of the dual numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from accy.ir import Array, Port, Program, Shape, Type, f32, f64
from oracle.judge.outcomes import Fault, FaultError, Outcome, blaming
from oracle.truth import Enclosure, evaluate, is_conclusive
from oracle.truth.derivatives.reals import around, over_reals, true_tangents
from oracle.truth.enclosure import meet
from oracle.truth.scalar_ops.rounding import unit_roundoff
from properties import choose_inputs, values
from properties.transforms import Derivation, Transform
from reports.model import Verdict

_WHAT = "the transformed program"
_UNDECIDED = "some elements have no derivative, or too wide a range"
_MEMBER_KINDS = ("small_integers", "scaled", "random", "sparse")


@dataclass(frozen=True, eq=False)
class _Claim:
    """What the transformed program gives for `subject`, and what its source says."""

    cause: str
    subject: str
    given: Enclosure
    true: Enclosure

    @property
    def is_wrong(self) -> bool:
        return not meet(self.given, self.true).all()

    @property
    def is_decided(self) -> bool:
        return bool((_is_narrow(self.given) & _is_narrow(self.true)).all())

    def fault(self, stage: str) -> Fault:
        at = tuple(map(int, np.argwhere(~meet(self.given, self.true))[0]))
        detail = (
            f"{self.subject}{f' at {list(at)}' if at else ''} is {_shown(self.given, at)} "
            f"in {_WHAT}, but {_shown(self.true, at)} by its source."
        )
        return Fault("wrong_transform", stage, self.cause, _WHAT, detail)


_Claims: TypeAlias = Iterator[_Claim]


def check(derivation: Derivation, inputs: Sequence[Array]) -> Outcome:
    """One verdict, at these inputs of the source. Any other inputs are chosen here."""
    name = derivation.transform.name
    if not derivation.is_defined:
        return Outcome.skipped(1, f"{name} does not apply")
    try:
        with blaming(name, "transforming"):
            program = derivation.program
    except FaultError as error:
        return Outcome.failed(1, error.fault)
    types = [Type(port.format, port.shape) for port in program.outputs]
    if types != derivation.output_types:
        detail = f"It gives {types}, but must give {derivation.output_types}."
        return Outcome.failed(1, Fault("wrong_transform", name, "wrong shape", _WHAT, detail))
    is_decided = True
    with np.errstate(all="ignore"):
        for claim in _CLAIMS[name](derivation, program, inputs):
            if claim.is_wrong:
                faults = _forward_faults(derivation, inputs) or [claim.fault(name)]
                return Outcome.failed(1, *faults)
            is_decided &= claim.is_decided
    return Outcome([Verdict.PASSED if is_decided else Verdict.INCONCLUSIVE], reason=_UNDECIDED)


def _forward_faults(derivation: Derivation, inputs: Sequence[Array]) -> Sequence[Fault]:
    """A gradient is forward mode and then a transposition, so a wrong `jvp` comes first."""
    if derivation.transform.name != "grad":
        return ()
    forward = Derivation(derivation.source, Transform("jvp", derivation.transform.fixed))
    return check(forward, inputs).faults


def _is_narrow(x: Enclosure) -> Array:
    """A derivative of zero has no scale of its own, so it takes that of the tangents, near 1."""
    is_near_zero = x.format is f64 and np.maximum(-x.lo, x.hi) < unit_roundoff(f32)
    return np.asarray(is_conclusive(x) | is_near_zero)


def _shown(x: Enclosure, at: tuple[int, ...]) -> str:
    if x.format is f64 and x.lo[at] == -x.hi[at] and _is_narrow(x)[at]:
        return "0"
    lo, hi = (
        f"{end[at].item():.9g}" if x.format.is_float else str(end[at]) for end in (x.lo, x.hi)
    )
    return lo if lo == hi else f"from {lo} to {hi}"


def _directions(ports: Sequence[Port]) -> list[Array]:
    """Tangents or weights. None is zero, and few are alike, so that errors do not cancel."""
    rng = np.random.default_rng(0)
    return [
        values.full_precision(rng, port.format, math.prod(port.shape)).reshape(port.shape)
        for port in ports
    ]


def _vmap(derivation: Derivation, program: Program, inputs: Sequence[Array]) -> _Claims:
    source, varying = derivation.source.with_math("strict"), derivation.varying
    members = [inputs]
    for seed in range(1, derivation.transform.size):
        kind = _MEMBER_KINDS[seed % len(_MEMBER_KINDS)]
        others = choose_inputs(source, seed=seed, kinds=[kind])[0].arrays
        members.append([others[i] if i in varying else x for i, x in enumerate(inputs)])
    stacked = [
        np.stack([member[i] for member in members]) if i in varying else x
        for i, x in enumerate(inputs)
    ]
    batches = evaluate(program.with_math("strict"), stacked)
    for number, member in enumerate(members):
        alone = evaluate(source, member)
        for port, batch, true in zip(source.outputs, batches, alone, strict=True):
            given = batch.map(itemgetter((number, ...)))
            yield _Claim("wrong batching", f"Member {number} of {port.name}", given, true)


def _jvp(derivation: Derivation, program: Program, inputs: Sequence[Array]) -> _Claims:
    source, varying = derivation.source, derivation.varying
    tangents = dict(zip(varying, _directions([source.inputs[i] for i in varying]), strict=True))
    results = over_reals(program, [*inputs, *tangents.values()])
    for port, value, true in zip(source.outputs, results, over_reals(source, inputs), strict=False):
        yield _Claim("wrong value beside a derivative", port.name, value, true)
    truths = true_tangents(source, inputs, [tangents.get(i) for i in range(len(inputs))])
    for position, tangent in zip(derivation.float_outputs, results[len(truths) :], strict=True):
        subject = f"The tangent of {source.outputs[position].name}"
        # Zero times an infinite slope is NaN in a program, and zero in dual numbers.
        given = tangent.or_unknown(tangent.may_be_nan)
        yield _Claim("wrong derivative", subject, given, truths[position])


def _grad(derivation: Derivation, program: Program, inputs: Sequence[Array]) -> _Claims:
    """A gradient times a direction is the weights times the tangents along that direction."""
    source, weighted = derivation.source, derivation.float_outputs
    weights = _directions([source.outputs[position] for position in weighted])

    def along(position: int, gradient: Enclosure, direction: Array, subject: str) -> _Claim:
        tangents = [direction if i == position else None for i in range(len(inputs))]
        truths = true_tangents(source, inputs, tangents)
        true = _inner([truths[i] for i in weighted], weights)
        return _Claim("wrong derivative", subject, _inner([gradient], [direction]), true)

    gradients = over_reals(program, [*inputs, *weights])
    for position, gradient in zip(derivation.varying, gradients, strict=True):
        port = source.inputs[position]
        subject = f"The gradient in {port.name}"
        # One wide element would hide what is wrong with the others.
        is_narrow = _is_narrow(gradient) & np.isfinite(gradient.hi - gradient.lo)
        direction = np.where(is_narrow, np.random.default_rng(0).uniform(1, 2, port.shape), 0)
        if not is_narrow.all():
            anything = Enclosure.unknown(gradient.format, ())
            yield _Claim("", subject, anything, anything)  # which leaves the verdict inconclusive
        claim = along(position, gradient, direction, f"{subject}, along a random direction,")
        if claim.is_wrong:
            yield _narrowed(partial(along, position, gradient), direction, subject)
        yield claim


def _narrowed(along: Callable[[Array, str], _Claim], direction: Array, subject: str) -> _Claim:
    """From a direction along which a gradient is wrong, by halves to one of its elements."""
    places, shape = np.argwhere(direction), direction.shape
    while len(places) > 1:
        first, second = np.array_split(places, 2)
        places = first if along(_ones_at(first, shape), subject).is_wrong else second
    at = f" at {places[0].tolist()}" if shape else ""
    return along(_ones_at(places, shape), subject + at)


def _ones_at(places: Array, shape: Shape) -> Array:
    direction = np.zeros(shape)
    direction[tuple(places.T)] = 1
    return direction


def _inner(xs: Sequence[Enclosure], factors: Sequence[Array]) -> Enclosure:
    """The sum of all products. Where a factor is zero, the other does not matter."""
    lo, hi, factor = (
        np.concatenate([part.ravel().astype(np.float64) for part in parts])
        for parts in ([x.lo for x in xs], [x.hi for x in xs], factors)
    )
    lo, hi, factor = lo[factor != 0], hi[factor != 0], factor[factor != 0]
    wide = np.finfo(np.float64)
    rounding = (factor.size + 4) * (wide.eps * np.maximum(-lo, hi) @ np.abs(factor) + wide.tiny)
    return around((lo / 2 + hi / 2) @ factor, (hi - lo) @ np.abs(factor) / 2 + rounding)


_CLAIMS = {"vmap": _vmap, "jvp": _jvp, "grad": _grad}
