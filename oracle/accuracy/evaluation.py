"""Evaluating a whole graph, through its branches, loops and custom calls, in all runs at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from accy.ir import ELEMENTWISE, Array, Op, Program, Region, Type, Var, as_format, f32
from oracle.accuracy import choices, elementwise, idioms, matmul, sums, ties
from oracle.accuracy.noise import Simulation, rounding_error
from oracle.accuracy.noise import unit_roundoff as roundoff
from oracle.accuracy.policy import Policy
from oracle.accuracy.values import Cause, Value, moved, union
from oracle.truth import regions
from oracle.truth.tensor_ops import movement
from oracle.truth.tensor_ops.tensors import call_reference

# The growth of the error is followed on so many elements of each value.
_WATCHED = 64


def _stored(x: Array) -> Value:
    format = as_format(x.dtype)
    return Value(x, is_stored=True, held_in=format if format.is_narrow else None)


def _unknown(var: Var, cause: Cause | None = None) -> Value:
    zeros = Value(np.zeros(var.shape, var.format.dtype))
    return zeros.or_undecided(np.asarray(True), cause)


def _is_open(predicate: Value) -> Array:
    return np.asarray(predicate.mask | predicate.varies())


def _relative_error(x: Value) -> float:
    """The median over a few elements, in one run."""
    size = x.true.size
    at = np.arange(min(size, _WATCHED)) * 2654435761 % max(size, 1)
    true, run = x.true.flat[at], x.runs[-1].flat[at]
    errors = np.abs(run - true) / np.maximum(np.abs(true), np.abs(run))
    errors = np.sort(errors[errors > 0])
    return float(errors[errors.size // 2]) if errors.size else 0.0


def _with_history(op: Op, result: Value, operands: Sequence[Value]) -> Value:
    """Note in `result` what it depends on, and which op so far has lost the most precision."""
    formats = (x.narrow_input for x in (result, *operands) if x.narrow_input)
    losses = [x.loss for x in (result, *operands) if x.loss]
    error = max((x.relative_error for x in (result, *operands)), default=0.0)
    if result.runs and op.name not in movement.MOVES and result.true.dtype.kind == "f":
        before, error = max(error, roundoff(f32)), _relative_error(result.widened(f32))
        losses.append(Cause(op, "growth", error / before))
    choice = next((x.choice for x in (result, *operands) if x.choice), None)
    if not choice and result.runs and result.true.dtype.kind in "biu" and result.varies().any():
        choice = op
    doubts = sorted((*operands, result), key=lambda x: x.undecided is None)
    return replace(
        result,
        narrow_input=max(formats, key=lambda each: each.fraction_bits, default=None),
        doubt=next((x.doubt for x in doubts if x.doubt), None),
        loss=max(losses, key=lambda cause: cause.growth, default=None),
        relative_error=error,
        choice=choice,
    )


class Evaluator:
    """Gives the `Value` of each of a graph's results."""

    def __init__(self, body: Region, simulation: Simulation) -> None:
        self._body, self._simulation = body, simulation
        self._compared, self._scores = idioms.lead_to_choices(body), idioms.scaled_scores(body)
        self._softmax_sums = idioms.softmax_sums(body) if simulation.runs else {}
        # For each subtraction in a softmax, the maxima that it last subtracted.
        self._maxima: dict[Op, Array | None] = dict.fromkeys(self._softmax_sums.values())

    @cached_property
    def _without_runs(self) -> Evaluator:
        return Evaluator(self._body, Simulation(Policy(), 0, runs=0))

    def evaluate(self, inputs: Sequence[Array]) -> list[Value]:
        arguments = [replace(x, narrow_input=x.held_in) for x in map(_stored, inputs)]
        with np.errstate(all="ignore"):
            return self._run(self._body, arguments)

    def _run(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        return regions.run(region, arguments, self._apply)

    def _apply(self, op: Op, *operands: Value) -> list[Value]:
        if op.attrs.get("only_true"):
            bare = (replace(x, runs=()) for x in operands)
            found = self._without_runs.rule(op, *bare)
            return [found] if isinstance(found, Value) else found
        found = self.rule(op, *operands)
        results = [found] if isinstance(found, Value) else found
        if not self._simulation.runs:
            return results
        return [_with_history(op, result, operands) for result in results]

    def rule(self, op: Op, *operands: Value) -> Value | list[Value]:
        simulation = self._simulation
        if op.name in movement.MOVES:
            return moved(partial(movement.MOVES[op.name], **op.attrs), *operands)
        if op in self._maxima:
            self._maxima[op] = operands[1].true
        if op.name in ELEMENTWISE:
            return elementwise.apply(op, simulation, op in self._compared, *operands)
        match op.name:
            case "constant":
                return self._constant(op)
            case "iota":
                attrs = {"to": op.result.format, "rounding": "nearest_even", "saturate": False}
                source = Var(Type(as_format(np.int64), op.result.shape))
                convert = replace(op, name="convert", operands=(source,), attrs=attrs)
                return self.rule(convert, _stored(movement.positions(**op.attrs)))
            case "gather":
                return self._gather(op, *operands)
            case "scatter":
                return sums.scatter(op, simulation, *operands)
            case "reduce":
                total = sums.reduce(op, simulation, op in self._compared, *operands)
                maxima = self._maxima[self._softmax_sums[op]] if op in self._softmax_sums else None
                return total if maxima is None else sums.as_logarithm(op, simulation, total, maxima)
            case "errs_like":
                return sums.errs_like(simulation, *operands)
            case "cumsum":
                return sums.cumsum(op, simulation, *operands)
            case "dot":
                return matmul.dot(op, simulation, op in self._scores, *operands)
            case "custom_call":
                return self._custom_call(op, *operands)
            case "if":
                return self._if(op, *operands)
            case "while":
                return self._while(op, *operands)
            case "scan":
                return self._scan(op, *operands)
            case "iterate":
                return self._iterate(op, *operands)
        raise NotImplementedError(f"the accuracy model has no rule for {op.name}")

    def _constant(self, op: Op) -> Value:
        constant, format = op.attrs["value"], op.result.format
        exact = _stored(constant.array)
        if not (format.is_float and constant.is_uniform and self._simulation.runs):
            return exact
        number = _stored(np.frombuffer(constant.data, format.dtype).reshape(())).widened(format)
        leading = math.ldexp(math.frexp(number.true)[0], format.fraction_bits // 2 + 1)
        if not np.isfinite(number.true) or number.true % 1 == 0 or leading % 1 == 0:
            return exact
        # It stands for a number such as 1/sqrt(2), which another formula rounds differently.
        runs = self._simulation.noisy_runs(number, rounding_error(number.true, format))
        noisy = self._simulation.flushed(replace(number, runs=tuple(runs)), format)
        return moved(lambda x: np.broadcast_to(x, op.result.shape), noisy)

    def _gather(self, op: Op, table: Value, *indices: Value) -> Value:
        ids = [x.true for x in indices]
        picked = moved(lambda x: movement.gather(x, ids, op.attrs["axes"]), table)
        is_open = union(map(_is_open, indices))
        assert is_open is not None
        spread = is_open.reshape(is_open.shape + (1,) * (picked.true.ndim - is_open.ndim))
        return picked.or_undecided(spread, Cause(op, "choice"))

    def _custom_call(self, op: Op, *operands: Value) -> list[Value]:
        formats = [var.format for var in op.operands]

        def call(*arrays: Array) -> list[Array] | None:
            pairs = zip(arrays, formats, strict=True)
            return call_reference(op, [np.asarray(x).astype(format.dtype) for x, format in pairs])

        true = call(*(x.true for x in operands))
        if true is None:
            return [_unknown(var, Cause(op, "no_reference")) for var in op.results]
        # The reference may jump anywhere, so it is tried at the ends of each operand's margin.
        xs = [
            choices.pushed(self._simulation, x, x.sigma()) if format.is_float and x.runs else x
            for x, format in zip(operands, formats, strict=True)
        ]
        count = max((len(x.runs) for x in xs), default=0)
        runs = [call(*(x.run(number) for x in xs)) or true for number in range(count)]
        undecided = union(np.asarray(x.mask.any()) for x in operands)
        results = []
        for var, first, *rest in zip(op.results, true, *runs, strict=True):
            x = Value(first, tuple(rest)).widened(var.format)
            if not var.format.is_float:
                x = x.map(partial(np.asarray, dtype=var.format.dtype))
            elif self._simulation.runs:
                width = 3 * rounding_error(x.true, var.format)
                x = self._simulation.result(replace(op, results=(var,)), x, width)
            results.append(x.or_undecided(undecided))
        return results

    def _if(self, op: Op, predicate: Value, *operands: Value) -> list[Value]:
        results = self._run(op.regions[0 if predicate.true else 1], operands)
        return [x.or_undecided(_is_open(predicate), Cause(op, "choice")) for x in results]

    def _while(self, op: Op, *carries: Value) -> list[Value]:
        test, body = op.regions
        state = list(carries)
        for _ in range(regions.MAX_TRIPS + 1):
            (go_on,) = self._run(test, state)
            if _is_open(go_on):
                # A value that the body only hands on does not depend on the number of trips.
                return [
                    x if out is param else _unknown(out, Cause(op, "choice"))
                    for x, param, out in zip(state, body.params, body.yields, strict=True)
                ]
            if not go_on.true:
                return state
            state = self._run(body, state)
        raise regions.endless(op)

    def _scan(self, op: Op, *operands: Value) -> list[Value]:
        def stack(move: partial[Array], *parts: Value) -> Value:
            return _with_history(replace(op, name="concatenate"), moved(move, *parts), parts)

        results = regions.scan(op, operands, partial(self._run, op.regions[0]), stack, _unknown)
        if (axes := op.attrs["unstable_along"]) and len(results) == 2:
            keys, order = results
            return [keys, order.or_undecided(ties.are_tied(keys.true, axes[0]), Cause(op, "tie"))]
        return results

    def _iterate(self, op: Op, *operands: Value) -> list[Value]:
        """The body is elementwise, so it runs on whole tensors."""
        carries, shape = op.attrs["carries"], op.results[0].shape
        state, fixed = list(operands[:carries]), operands[carries:]
        running, undecided = np.ones(shape, bool), np.zeros(shape, bool)
        for steps_left in reversed(range(op.attrs["max_steps"])):
            *stepped, go_on = self._run(op.regions[0], [*state, *fixed])
            advance: Callable[..., Any] = partial(np.where, running)
            state = [
                _with_history(replace(op, name="concatenate"), moved(advance, *pair), pair)
                for pair in zip(stepped, state, strict=True)
            ]
            if steps_left:
                undecided = undecided | (running & _is_open(go_on))
            running = running & go_on.true & ~undecided
            if not running.any():
                break
        return [x.or_undecided(np.asarray(undecided), Cause(op, "choice")) for x in state]


def true_values(program: Program, wanted: Sequence[Var], inputs: Sequence[Array]) -> list[Array]:
    """Of some values inside `program`, with no estimate of their errors."""
    needed, kept = set(wanted), []
    for op in reversed(program.body.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands, *(region.captures() for region in op.regions))
            kept.append(op)
    body = Region(program.body.params, tuple(reversed(kept)), tuple(wanted))
    return [x.true for x in Evaluator(body, Simulation(Policy(), 0, runs=0)).evaluate(inputs)]
