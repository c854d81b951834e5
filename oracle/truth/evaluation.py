"""The enclosures of a whole program's outputs, through its branches and loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from accy.host.float_mode import in_default_mode
from accy.ir import Array, Math, Op, Program, Region, Var, as_freedoms
from oracle.truth import regions
from oracle.truth.enclosure import Enclosure, choose, hull
from oracle.truth.latitude import Leeway, OpenCases, TolerancePolicy
from oracle.truth.scalar_ops.estimates import ESTIMATES
from oracle.truth.tensor_ops import tensors
from oracle.truth.values import Value, combine, moved


def _run(region: Region, policy: TolerancePolicy, arguments: Sequence[Value]) -> list[Value]:
    return regions.run(region, arguments, lambda op, *xs: _apply(op, policy, *xs))


def _apply(op: Op, policy: TolerancePolicy, *operands: Value) -> Sequence[Value]:
    found = RULES[op.name](op, policy, *operands)
    results = found if isinstance(found, Sequence) else [found]
    if op.name in policy.open_cases:
        case, given = policy.open_cases[op.name], [x.enclosure for x in operands]
        if isinstance(case, Leeway):
            return [replace(x, enclosure=case.widen(op, x.enclosure, *given)) for x in results]
        if np.any(is_open := case(op, *given)):
            allowed = (x.enclosure for x in results)
            return [Value(x.or_unknown(np.broadcast_to(is_open, x.shape))) for x in allowed]
    return results


def _unknown(var: Var) -> Value:
    return Value(Enclosure.unknown(var.format, var.shape))


def _if(op: Op, policy: TolerancePolicy, predicate: Value, *operands: Value) -> list[Value]:
    taken = predicate.enclosure.hi, ~predicate.enclosure.lo
    outcomes = [
        _run(branch, policy, operands) for branch, may in zip(op.regions, taken, strict=True) if may
    ]
    if len(outcomes) == 1:
        return outcomes[0]
    return [combine(hull, *pair) for pair in zip(*outcomes, strict=True)]


def _while(op: Op, policy: TolerancePolicy, *carries: Value) -> list[Value]:
    test, body = op.regions
    state = list(carries)
    for _ in range(regions.MAX_TRIPS + 1):
        go_on = _run(test, policy, state)[0].enclosure
        if not go_on.hi:
            return state
        if not go_on.lo:
            # A value that the body only hands on does not depend on the number of trips.
            return [
                x if out is param else _unknown(out)
                for x, param, out in zip(state, body.params, body.yields, strict=True)
            ]
        state = _run(body, policy, state)
    raise regions.endless(op)


def _scan(op: Op, policy: TolerancePolicy, *operands: Value) -> list[Value]:
    return regions.scan(op, operands, partial(_run, op.regions[0], policy), moved, _unknown)


def _iterate(op: Op, policy: TolerancePolicy, *operands: Value) -> list[Value]:
    """The body is elementwise, so it runs on whole tensors."""
    carries, shape = op.attrs["carries"], op.results[0].shape
    state, fixed = [x.enclosure for x in operands[:carries]], operands[carries:]
    running, undecided = np.ones(shape, bool), np.zeros(shape, bool)
    for steps_left in reversed(range(op.attrs["max_steps"])):
        yields = _run(op.regions[0], policy, [*map(Value, state), *fixed])
        *stepped, go_on = (x.enclosure for x in yields)
        state = [choose(running, new, old) for new, old in zip(stepped, state, strict=True)]
        if steps_left:
            undecided |= running & (go_on.lo != go_on.hi)
        running &= go_on.lo
        if not running.any():
            break
    return [Value(x.or_unknown(undecided)) for x in state]


RULES: dict[str, tensors.Rule] = {
    **tensors.RULES,
    "if": _if,
    "while": _while,
    "scan": _scan,
    "iterate": _iterate,
}


@in_default_mode
def evaluate(
    program: Program,
    inputs: Sequence[Array | Enclosure],
    *,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
    open_cases: OpenCases | None = None,
) -> list[Enclosure]:
    """What each output may be, under the program's own freedoms and those in `allow`.

    `ulps` lets each op that it names be so many ULP from its true result.
    """
    policy = TolerancePolicy(
        program.math | as_freedoms(allow), ulps or {}, open_cases=open_cases or {}
    )
    return evaluate_within(program, inputs, policy)


def evaluate_within(
    program: Program, inputs: Sequence[Array | Enclosure], policy: TolerancePolicy
) -> list[Enclosure]:
    arguments = [x if isinstance(x, Enclosure) else Enclosure.of(np.asarray(x)) for x in inputs]
    regions.check_inputs(program, [x.lo for x in arguments])
    body = program.body
    stored: dict[Var, Value] = {}

    def apply(op: Op, *operands: Value) -> Sequence[Value]:
        if "excess" in policy and not policy.is_real and _is_stored(op, body):
            (stored[op.result],) = _apply(op, replace(policy, is_stored=True), *operands)
        return _apply(op, policy, *operands)

    with np.errstate(all="ignore"):
        values = regions.run(body, [*map(Value, arguments)], apply)
    return [stored.get(var, x).enclosure for var, x in zip(body.yields, values, strict=True)]


def _is_stored(op: Op, body: Region) -> bool:
    """Whether `op` rounds just once, and to a narrow output."""
    is_single = op.name in ("add", "sub", "mul", "fma", "sqrt", "convert", *ESTIMATES)
    return is_single and op.result.format.is_narrow and op.result in body.yields
