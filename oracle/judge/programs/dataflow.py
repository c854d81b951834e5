"""Whether each launch of a run received the values that the graph says, bit for bit.

A kernel can be right on its own inputs while the plan hands it the wrong buffer, reuses one too
early, or makes too few trips of a loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from accy.ir import Array, Op, Program, Var
from accy.passes.fuse import Fused, Unfused
from accy.runtime.executable import Capture, Record
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.causes import explain
from oracle.judge.diagnosis.mismatches import Label, Scene, describe
from oracle.judge.outcomes import Fault
from oracle.judge.tolerance import Tolerance
from oracle.truth import Enclosure, evaluate, regions
from oracle.truth.enclosure import rearrange
from oracle.truth.stepwise import alone
from reports.model import Verdict


def check(fused: Fused, scene: Scene, capture: Capture, tolerance: Tolerance) -> Verdict | Fault:
    """Follow the groups in order, taking each one's results from the launch that computed it."""
    replay = _Replay(capture.launches, tolerance, scene.what)
    try:
        results = replay.run(fused, [Enclosure.of(x) for x in scene.inputs])
        for label, expected, x in zip(scene.output_labels, results, capture.outputs, strict=True):
            replay.require(label, expected, x)
    except _StopError as stop:
        return stop.result
    return Verdict.PASSED if replay.is_complete else Verdict.INCONCLUSIVE


class _StopError(Exception):
    def __init__(self, result: Verdict | Fault) -> None:
        self.result = result


class _Replay:
    def __init__(self, records: Sequence[Record], tolerance: Tolerance, what: str) -> None:
        self.tolerance, self.what = tolerance, what
        self.is_complete = True
        self.pending: dict[Program, list[Record]] = defaultdict(list)
        for record in records:
            self.pending[record.launch.graph].append(record)

    def run(self, fused: Fused, arguments: Sequence[Enclosure]) -> list[Enclosure]:
        body = fused.program.body
        values = dict(zip(body.params, arguments, strict=True))
        for node in fused.nodes:
            if isinstance(node, Unfused):
                operands = [values[var] for var in node.op.operands]
                results = self._whole(node.op, node.bodies, fused.program, operands)
                values.update(zip(node.op.results, results, strict=True))
            else:
                group = node.graph.body
                results = self._launch(node.graph, [values[var] for var in group.params])
                values.update(zip(group.yields, results, strict=True))
        return [values[var] for var in body.yields]

    def require(self, label: Label, expected: Enclosure, observed: Array) -> None:
        if (wrong := Comparison(expected, observed)).failed:
            remark = "Each kernel is right on its own inputs, but the graph has another value here."
            scene = Scene(self.what, None, [], [], [label])
            raise _StopError(describe(wrong, scene, 0, explain(wrong, None), remark))

    def _launch(self, graph: Program, inputs: Sequence[Enclosure]) -> list[Enclosure]:
        def has_inputs(record: Record) -> bool:
            pairs = zip(inputs, record.inputs, strict=True)
            return all(due.lo.tobytes() == x.tobytes() for due, x in pairs)

        if not (pending := self.pending[graph]):
            # Nothing ran for it. The reference may still show that later values are wrong.
            self.is_complete = False
            return evaluate(graph, inputs, allow=self.tolerance.freedoms, ulps=self.tolerance.ulps)
        record = pending.pop(next((at for at, each in enumerate(pending) if has_inputs(each)), 0))
        for port, expected, x in zip(graph.inputs, inputs, record.inputs, strict=True):
            self.require(Label(f"{record.launch.name}.{port.name}", port.shape), expected, x)
        return [Enclosure.of(x) for x in record.outputs]

    def _whole(
        self, op: Op, bodies: Sequence[Fused], within: Program, operands: list[Enclosure]
    ) -> list[Enclosure]:
        match op.name:
            case "constant":
                return [Enclosure.of(op.attrs["value"].array)]
            case "scan":
                return regions.scan(op, operands, partial(self.run, bodies[0]), rearrange, _unknown)
            case "if":
                return self.run(bodies[0 if _is_set(operands[0]) else 1], operands[1:])
            case "while":
                for _ in range(regions.MAX_TRIPS + 1):
                    if not _is_set(self.run(bodies[0], operands)[0]):
                        return operands
                    operands = self.run(bodies[1], operands)
                raise _StopError(Verdict.INCONCLUSIVE)
        return self._launch(alone(op).with_math(within.math), operands)


def _is_set(flag: Enclosure) -> bool:
    if flag.lo != flag.hi:
        raise _StopError(Verdict.INCONCLUSIVE)
    return bool(flag.lo)


def _unknown(var: Var) -> Enclosure:
    return Enclosure.unknown(var.format, var.shape)
