"""Holding an output against its enclosure, and describing what lies outside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from accy.ir import Array, Program, Shape
from oracle.judge.outcomes import Fault
from oracle.judge.provenance import Index, cell, cone, origins, reindex
from oracle.truth import Enclosure, Judgement, judge
from oracle.truth.enclosure import bits_of, is_nan
from reports.findings import Element, Mismatch, Operand
from reports.model import Verdict

_MOST_OPERANDS = 6
_MOST_OPS_NAMED = 2
_UNWRITTEN = "unwritten output"


class Label(NamedTuple):
    """What a report calls an array, and the shape in which it gives indices."""

    name: str
    shape: Shape


@dataclass(frozen=True)
class Scene:
    """Where outputs were computed: `graph`, if that is known, on `inputs`, in `what`."""

    what: str
    graph: Program | None
    inputs: Sequence[Array]
    input_labels: Sequence[Label]
    output_labels: Sequence[Label]


@dataclass(frozen=True, eq=False)
class Comparison:
    """An observed output and what it may be. `before` is what its buffer held to begin with."""

    expected: Enclosure
    observed: Array
    before: Array | None = None

    @cached_property
    def judgement(self) -> Judgement:
        return judge(self.expected, self.observed)

    @cached_property
    def verdict(self) -> Verdict:
        if self.judgement.failed.any():
            return Verdict.FAILED
        return Verdict.INCONCLUSIVE if self.judgement.inconclusive.any() else Verdict.PASSED

    @property
    def failed(self) -> bool:
        return self.verdict is Verdict.FAILED

    def fault(self, scene: Scene, output: int, stage: str, detail: str = "") -> Fault:
        """The fault that the first wrong element shows."""
        cause = self._cause()
        what = scene.what if cause == _UNWRITTEN else _what(scene, output)
        return Fault("wrong_value", stage, cause, what, detail, self._mismatch(scene, output))

    def _mismatch(self, scene: Scene, output: int) -> Mismatch:
        failed, expected = self.judgement.failed, self.expected
        index = tuple(map(int, np.unravel_index(failed.argmax(), failed.shape)))
        is_any_nan = expected.is_nan[index] and not expected.exact_nan[index]
        ends = Element.at(expected.lo, index), Element.at(expected.hi, index)
        distance = float(self.judgement.distance[index])
        label = scene.output_labels[output]
        return Mismatch(
            output=label.name,
            index=reindex(index, failed.shape, label.shape),
            operands=tuple(_operands(scene, output, index, failed.shape)[:_MOST_OPERANDS]),
            expected=None if is_any_nan else ends,
            may_be_nan=bool(expected.may_be_nan[index] and not expected.exact_nan[index]),
            observed=Element.at(self.observed, index),
            ulps=int(distance) if math.isfinite(distance) else None,
            count=int(failed.sum()),
            total=failed.size,
        )

    def _cause(self) -> str:
        """The first plain cause that fits every wrong element."""
        failed, format = self.judgement.failed, self.expected.format
        observed, lo = self.observed[failed], self.expected.lo[failed]
        causes = {}
        if self.before is not None and format.bits > 1:
            before = np.broadcast_to(self.before, failed.shape)[failed]
            causes[_UNWRITTEN] = bits_of(observed) == bits_of(before)
        if format.is_float:
            with np.errstate(invalid="ignore"):
                is_zero, size = observed.astype(np.float64) == 0, abs(lo.astype(np.float64))
            causes["NaN's bits changed"] = is_nan(lo) & is_nan(observed)
            causes["lost NaN"] = is_nan(lo)
            causes["unexpected NaN"] = is_nan(observed)
            causes["sign of zero"] = is_zero & (size == 0)
            causes["subnormal flushed to zero"] = is_zero & (size < 2.0**format.min_exponent)
        return next((cause for cause, fits in causes.items() if fits.all()), "wrong value")


def _what(scene: Scene, output: int) -> str:
    """The ops behind an output if they are few, and else the kernel or the program."""
    ops = cone(scene.graph, output) if scene.graph else []
    named = [cell(op) for op in ops if op.name not in ("constant", "broadcast", "reshape")]
    return " then ".join(map(str, named)) if 0 < len(named) <= _MOST_OPS_NAMED else scene.what


def _operands(scene: Scene, output: int, index: Index, shape: Shape) -> list[Operand]:
    """The inputs and constants behind an element. With no graph, those at the same index."""
    given = list(zip(scene.input_labels, scene.inputs, strict=True))
    if scene.graph is None:
        return [
            Operand(label.name, at, Element.at(array, at), among_others=bool(at))
            for label, array in given
            if array.size
            for at in [index if array.shape == shape else (0,) * array.ndim]
        ]
    body, found = scene.graph.body, origins(scene.graph, output, index)
    operands = []
    for var, (label, array) in zip(body.params, given, strict=True):
        if var in found:
            at, among_others = found[var]
            place = reindex(at, array.shape, label.shape)
            operands.append(Operand(label.name, place, Element.at(array, at), among_others))
    for op in body.ops:
        if op.name == "constant" and op.result in found:
            value, (at, among_others) = op.attrs["value"], found[op.result]
            place, among_others = ((), False) if value.is_uniform else (at, among_others)
            operands.append(Operand("constant", place, Element.at(value.array, at), among_others))
    return list(dict.fromkeys(operands))
