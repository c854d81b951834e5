"""Describing what lies outside an enclosure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accy.ir import Array, Program, Shape
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.causes import Explanation
from oracle.judge.diagnosis.provenance import Index, cell, cone, origins, reindex
from oracle.judge.outcomes import Fault, lines
from reports import wording
from reports.evidence import Element, Mismatch, Operand, Spread
from reports.findings import Cause

_MOST_OPERANDS = 6
_MOST_OPS_NAMED = 2
_UNREMARKABLE = ("constant", "broadcast", "reshape")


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


def describe(
    wrong: Comparison, scene: Scene, output: int, why: Explanation, remark: str = ""
) -> Fault:
    """Describe the first wrong element as a fault. Its stage is filled in later."""
    return Fault(
        kind="wrong_value",
        stage="",
        cause=why.cause.value,
        what=scene.what if why.cause is Cause.UNWRITTEN else what_computed(scene, output),
        detail=lines(remark, why.detail),
        mismatch=_mismatch(wrong, scene, output),
        allowed_by=why.allowed_by,
    )


def composed_of(noun: str, graph: Program) -> str:
    """As in "a row kernel of exp, reduce and div"."""
    names = dict.fromkeys(op.name for op in graph.body.walk() if op.name not in _UNREMARKABLE)
    return f"{noun} of {wording.some(list(names))}" if names else noun


def _mismatch(wrong: Comparison, scene: Scene, output: int) -> Mismatch:
    failed, expected = wrong.judgement.failed, wrong.expected
    index = tuple(map(int, np.unravel_index(failed.argmax(), failed.shape)))
    is_any_nan = expected.is_nan[index] and not expected.exact_nan[index]
    ends = Element.at(expected.lo, index), Element.at(expected.hi, index)
    distance = float(wrong.judgement.distance[index])
    label = scene.output_labels[output]
    return Mismatch(
        output=label.name,
        index=reindex(index, failed.shape, label.shape),
        operands=tuple(_operands(scene, output, index, failed.shape)[:_MOST_OPERANDS]),
        expected=None if is_any_nan else ends,
        may_be_nan=bool(expected.may_be_nan[index] and not expected.exact_nan[index]),
        observed=Element.at(wrong.observed, index),
        ulps=int(distance) if math.isfinite(distance) else None,
        count=int(failed.sum()),
        total=failed.size,
        spread=Spread.of(*(x.reshape(label.shape) for x in (failed, wrong.judgement.distance))),
    )


def what_computed(scene: Scene, output: int) -> str:
    """The ops behind an output if they are few, and else the kernel or the program."""
    ops = cone(scene.graph, output) if scene.graph else []
    named = [cell(op) for op in ops if op.name not in _UNREMARKABLE]
    return " then ".join(map(str, named)) if 0 < len(named) <= _MOST_OPS_NAMED else scene.what


def _operands(scene: Scene, output: int, index: Index, shape: Shape) -> list[Operand]:
    """The inputs and constants behind an element of an output of that `shape`."""
    given = list(zip(scene.input_labels, scene.inputs, strict=True))
    if scene.graph is None:
        return [_guessed(label, array, index, shape) for label, array in given if array.size]
    body, found = scene.graph.body, origins(scene.graph, scene.inputs, output, index)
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


def _guessed(label: Label, array: Array, index: Index, shape: Shape) -> Operand:
    """With no graph to follow: the element at the output's own index, or else the first."""
    at = index if array.shape == shape else (0,) * array.ndim
    return Operand(label.name, at, Element.at(array, at), among_others=bool(at))
