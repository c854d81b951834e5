"""One scalar op alone in a kernel. A probe tells which op of a larger kernel is at fault."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from accy import kernel as k
from accy.ir import ELEMENTWISE, OPS, SCALAR_OPS, Array, Format, Op, Program, Type, f32
from accy.ir.nodes import Attrs
from accy.kernel.values import emit
from accy.tracing import Trace
from oracle.executors.device import DeviceExecutor
from oracle.judge.comparison import Comparison
from oracle.judge.diagnosis.causes import Model, explain
from oracle.judge.diagnosis.stages import lowered
from oracle.judge.outcomes import FaultError, blaming
from oracle.judge.tolerance import Tolerance
from properties import Launch, choose_inputs
from reports.findings import Cause

_BLOCK = 64
_COUNTS = {"edges": 1024, "random": 256, "scaled": 256, "huge": 256, "tiny": 256}
# Expansions are made of conversions and simpler ops, so those are suspected first.
_ORDER = ("bitcast", "select", "convert", *SCALAR_OPS)
# Such ops tend to share their code, so if both fail, it is one fault.
_TWINS = {"maximum": "minimum", "fmax": "fmin", "cos": "sin", "ceil": "floor", "sub": "add"}


@dataclass(frozen=True)
class Probe:
    name: str
    formats: tuple[Format, ...]
    attrs: Attrs

    @staticmethod
    def of(op: Op) -> Probe:
        return Probe(op.name, tuple(var.format for var in op.operands), Attrs(op.attrs))

    @property
    def is_elementary(self) -> bool:
        return self.name in SCALAR_OPS and SCALAR_OPS[self.name].elementary

    def program(self, count: int) -> Program:
        with Trace("graph", by_user=False) as trace:
            params = [trace.parameter(Type(format, (count,))) for format in self.formats]
            body = trace.finish(trace.emit(self.name, *params, **self.attrs))
        return Program.of(self.name, body)


# It only loads and stores. If that fails then every probe does, and says nothing of its op.
COPY = Probe("bitcast", (f32,), Attrs(to=f32))

_KNOWN: weakref.WeakKeyDictionary[DeviceExecutor, dict[Probe, Cause | None]]
_KNOWN = weakref.WeakKeyDictionary()


def is_probed(op: Op) -> bool:
    """Whether the reference can judge `op` in isolation."""
    is_relaxed = op.attrs.get("approx") or op.attrs.get("flush")
    return op.name in ELEMENTWISE and "graph" in OPS[op.name].dialects and not is_relaxed


def first_failing(executor: DeviceExecutor, ops: Iterable[Op]) -> tuple[Probe, Cause] | None:
    """Probes have a fixed order and fixed inputs, so every program gives the same answer."""
    known = _KNOWN.setdefault(executor, {})
    probes = {probe for op in ops if is_probed(op) for probe in _probes(op)}

    def fails(probe: Probe) -> Cause | None:
        if probe not in known:
            known[probe] = failure(executor, probe, _operands(probe))
        return known[probe]

    for probe in (COPY, *sorted(probes, key=lambda each: (_ORDER.index(each.name), repr(each)))):
        if cause := fails(probe):
            twin = replace(probe, name=_TWINS.get(probe.name, probe.name))
            return twin if fails(twin) else probe, cause
    return None


def failure(executor: DeviceExecutor, probe: Probe, operands: Sequence[Array]) -> Cause | None:
    """How the executor's last stages get `probe` wrong on these operands, if they do."""
    count = -(-operands[0].size // _BLOCK) * _BLOCK
    inputs = [np.resize(x, count) for x in operands]
    program = probe.program(count)
    model = Model.of(program, inputs, Tolerance())
    out = np.zeros(count, program.outputs[0].format.dtype)
    try:
        with blaming("", "a probe"):

            @k.define(*map(k.buffer, (program.outputs[0].format, *probe.formats)), name="probe")
            def kernel(out: k.Buffer, *xs: k.Buffer) -> None:
                i = k.global_id()
                out[i] = emit(probe.name, *(x[i] for x in xs), **probe.attrs)

            launch = Launch(kernel, grid=count // _BLOCK, block=_BLOCK, args=[out, *inputs])
            code = lowered(executor, launch).lowered
            assert code is not None
            executor.device.run(code, grid=launch.grid, block=_BLOCK, args=launch.args)
    except FaultError:
        return Cause.UNKNOWN
    found = Comparison(model.predict(program), out)
    return explain(found, model).cause if found.failed else None


def _probes(op: Op) -> Iterator[Probe]:
    """The op, and the conversions by which a narrow float is computed as f32."""
    yield Probe.of(op)
    if op.name in ("bitcast", "select"):
        return
    for format in {var.format for var in (*op.operands, op.result) if var.format.is_narrow}:
        for source, to in ((format, f32), (f32, format)):
            yield Probe("convert", (source,), Attrs(to=to, rounding="nearest_even", saturate=False))


def _operands(probe: Probe) -> list[Array]:
    sets = [choose_inputs(probe.program(n), kinds=[kind])[0].arrays for kind, n in _COUNTS.items()]
    return [np.concatenate(parts) for parts in zip(*sets, strict=True)]
