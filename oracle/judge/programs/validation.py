"""Translation validation of the graph passes, one rewrite at a time.

Kernels are judged against the graph after the passes, so this is what ties them to the user's own
program when its enclosures are too wide to do so end to end.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from accy.ir import Array, Op, Program, Region, f32
from accy.passes.fuse import Fused
from accy.tracing import prune, rewrite
from accy.tracing.rewrite import recording
from oracle.executors.device import DeviceExecutor
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.causes import Model, explain
from oracle.judge.diagnosis.mismatches import Label, Scene, composed_of, describe
from oracle.judge.diagnosis.stages import context_of, joined
from oracle.judge.diagnosis.variants import keep_wide
from oracle.judge.outcomes import Fault, FaultError
from oracle.judge.programs.rewrites import Rewrite, rewrites
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure, evaluate, regions
from oracle.truth.enclosure import meet
from oracle.truth.stepwise import alone
from properties import values
from reports.model import Verdict

# The trips of a `while` on which its body's rewrites are checked.
_MOST_TRIPS = 256


@dataclass(frozen=True, eq=False)
class Pass:
    """The stage `name` made these `rewrites` in the regions of `graph`."""

    name: str
    graph: Program
    rewrites: Mapping[Region, Sequence[Rewrite]]


@dataclass(frozen=True)
class History:
    """The passes that changed a program, and the groups that they led to, if any."""

    program: Program
    passes: Sequence[Pass]
    fused: Fused | None


# A program's sets of inputs come one after another, so each executor keeps only its latest.
_HISTORIES: weakref.WeakKeyDictionary[DeviceExecutor, History] = weakref.WeakKeyDictionary()


def history(executor: DeviceExecutor, program: Program) -> History:
    if executor not in _HISTORIES or _HISTORIES[executor].program is not program:
        _HISTORIES[executor] = _history(executor, program)
    return _HISTORIES[executor]


def _history(executor: DeviceExecutor, program: Program) -> History:
    passes, value, graph = [], program, program
    fused = None
    for name, stage in executor.pipeline.stages:
        with recording() as successors:
            value = stage(value, context_of(executor))
            if not isinstance(value, Program | Fused):
                break
            fused = value if isinstance(value, Fused) else None
            before, graph = prune(graph), joined(value) if isinstance(value, Fused) else value
        if found := rewrites(before, graph, successors):
            passes.append(Pass(name, before, found))
    return History(program, passes, fused)


def validate(step: Pass, inputs: Sequence[Array], tolerance: Tolerance) -> Verdict | Fault:
    """Check a pass's rewrites, within `tolerance`, on the values of one legal execution."""
    run = _Execution(step, tolerance)
    try:
        run.region(step.graph.body, inputs, needs_yields=False)
    except FaultError as error:
        return error.fault
    return Verdict.PASSED if run.is_conclusive else Verdict.INCONCLUSIVE


class _Execution:
    """Runs a graph op by op on single values, so that no interval grows with its depth."""

    def __init__(self, step: Pass, tolerance: Tolerance) -> None:
        self.step, self.tolerance = step, tolerance
        self.is_conclusive = True
        self._seen: set[Region] = set()
        self._names = dict(zip(step.graph.body.params, step.graph.inputs, strict=True))

    def region(
        self, region: Region, arguments: Sequence[Array], *, needs_yields: bool = True
    ) -> list[Array]:
        own = self.step.rewrites.get(region, ())
        # A rewrite of constants is the same on every trip of a loop.
        own = [each for each in own if each.inputs or region not in self._seen]
        self._seen.add(region)
        wanted = [var for each in own for var in each.inputs]
        wanted += [var for op in region.ops if self._has_rewrites(op) for var in op.results]
        yields = region.yields if needs_yields else ()
        needed = prune(Program.of("needed", Region(region.params, region.ops, (*yields, *wanted))))
        # Pruning copies an op that has regions, and the rewrites are listed under the originals.
        kept = {var for op in needed.body.ops for var in op.results}
        ops = tuple(op for op in region.ops if not kept.isdisjoint(op.results))
        found = regions.run(Region(region.params, ops, needed.body.yields), arguments, self._apply)
        known = dict(zip(needed.body.yields, found, strict=True))
        for each in own:
            self._check(each, [known[var] for var in each.inputs])
        return found[: len(yields)]

    def _has_rewrites(self, op: Op) -> bool:
        return any(
            region in self.step.rewrites or any(map(self._has_rewrites, region.ops))
            for region in op.regions
        )

    def _apply(self, op: Op, *operands: Array) -> list[Array]:
        match op.name:
            case "scan":
                results = regions.scan_arrays(op, operands, partial(self.region, op.regions[0]))
            case "if":
                results = self.region(op.regions[0 if operands[0] else 1], operands[1:])
            case "while":
                results = list(operands)
                for _ in range(_MOST_TRIPS):
                    if not self.region(op.regions[0], results)[0]:
                        break
                    results = self.region(op.regions[1], results)
            case _:
                return list(map(_middle, evaluate(alone(op), operands)))
        if op.name != "scan":
            # The device rounds in another way, so it may enter a region that this run did not.
            for region in op.regions:
                if region not in self._seen and self._has_rewrites(op):
                    self.region(region, operands[op.name == "if" :], needs_yields=False)
        return results

    def _check(self, change: Rewrite, inputs: Sequence[Array]) -> None:
        if self._conforms(change, inputs):
            return
        # A long sum has a wide bound on most values, but none on small integers.
        rng = np.random.default_rng(0)
        exact = [
            values.small_integers(rng, var.format, x.size).reshape(x.shape)
            if var.format.is_float
            else x
            for var, x in zip(change.inputs, inputs, strict=True)
        ]
        self.is_conclusive &= self._conforms(change, exact)

    def _conforms(self, change: Rewrite, inputs: Sequence[Array]) -> bool:
        """Whether a rewrite conclusively conforms. It is wrong if the enclosures are disjoint."""
        (allowed,) = self.tolerance.evaluate(change.before, inputs)
        (given,) = evaluate(change.after, inputs)
        observed = _middle(given)
        if not meet(allowed, given).all():
            raise FaultError(self._fault(change, inputs, Comparison(allowed, observed)))
        return any(
            Comparison(each, observed).verdict is Verdict.PASSED
            for each in self._legal(change.before, inputs, allowed)
        )

    def _legal(
        self, graph: Program, inputs: Sequence[Array], allowed: Enclosure
    ) -> Iterator[Enclosure]:
        """Freedoms widen an enclosure, so the narrower ones of single legal choices follow it."""
        yield allowed
        if self.tolerance != Tolerance():
            yield from evaluate(graph, inputs)
        if "excess" in self.tolerance.freedoms:
            yield from evaluate(rewrite(graph, partial(keep_wide, f32, {})), inputs)

    def _fault(self, change: Rewrite, inputs: Sequence[Array], wrong: Comparison) -> Fault:
        before = change.before
        labels = [
            Label(
                self._names[var].name if var in self._names else f"rewrite.{port.name}", port.shape
            )
            for var, port in zip(change.inputs, before.inputs, strict=True)
        ]
        result = Label("rewrite.result", wrong.observed.shape)
        scene = Scene(composed_of("a rewrite", before), before, inputs, labels, [result])
        place = next((f" at {op.source}" for op in before.body.ops[::-1] if op.source), "")
        remark = (
            f"The pass replaces {composed_of('a value', before)}{place} "
            f"by {composed_of('another', change.after)}."
        )
        why = explain(wrong, Model.of(before, inputs, self.tolerance))
        return describe(wrong, scene, 0, why, remark)


def _middle(allowed: Enclosure) -> Array:
    """An allowed value, as near the middle of the enclosure as possible."""
    lo, hi = allowed.lo, allowed.hi
    if lo is hi or not allowed.format.is_float:
        return np.asarray(lo)
    with np.errstate(all="ignore"):
        middle = lo.astype(np.float64) / 2 + hi.astype(np.float64) / 2
        is_inside = np.isfinite(middle) & (lo < middle) & (middle < hi)
        return np.where(is_inside, middle.astype(lo.dtype), lo)
