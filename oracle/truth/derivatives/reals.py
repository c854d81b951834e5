"""A program over the real numbers, which is where it has derivatives.

The enclosures here hold the real result, and also that of any execution in f64. So those of a
right derivative program hold the chain rule's product at the values that the dual numbers met.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from accy.ir import Array, Constant, Format, Op, Program, Region, Type, Var, as_format, f64
from accy.ir.graph_ops import identity
from oracle.truth.derivatives.duals import run_duals
from oracle.truth.enclosure import Enclosure
from oracle.truth.evaluation import evaluate_within
from oracle.truth.latitude import TolerancePolicy

_PLAIN = {"rounding": "nearest_even", "approx": False, "flush": False}


def over_reals(program: Program, inputs: Sequence[Array]) -> list[Enclosure]:
    """Encloses each output as if no arithmetic rounded. Floats come back in f64."""
    return evaluate_within(_in_f64(program), _widened(inputs), TolerancePolicy(is_real=True))


def true_tangents(
    program: Program, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Enclosure]:
    """Encloses each output's tangent, in f64. One that does not exist may be anything."""
    results = run_duals(_in_f64(program), _widened(primals), tangents)
    with np.errstate(all="ignore"):
        return [around(x.tangent, x.error) for x in results]


def around(middle: Array, radius: Array) -> Enclosure:
    """All f64 values that near to `middle`; or anything, where either is not finite."""
    lo, hi = np.nextafter(middle - radius, -np.inf), np.nextafter(middle + radius, np.inf)
    between = Enclosure.between(np.asarray(lo), np.asarray(hi))
    return between.or_unknown(np.asarray(~np.isfinite(lo) | ~np.isfinite(hi)))


def _widened(arrays: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        return [x.astype(_wide(as_format(x.dtype)).dtype) for x in arrays]


def _wide(format: Format) -> Format:
    return f64 if format.is_float else format


def _in_f64(program: Program) -> Program:
    return Program.of(program.name, _Widener().region(program.body))


class _Widener:
    """Copies a region with f64 for every float. Ops that are about a format still go through it."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.vars: dict[Var, Var] = {}
        self.constants: dict[Var, Constant] = {}

    def region(self, region: Region) -> Region:
        params = self._define(region.params)
        for op in region.ops:
            self._copy(op)
        return Region(params, tuple(self.ops), tuple(self.vars[var] for var in region.yields))

    def _define(self, vars: Sequence[Var]) -> tuple[Var, ...]:
        self.vars.update({var: Var(Type(_wide(var.format), var.shape)) for var in vars})
        return tuple(self.vars[var] for var in vars)

    def _convert(self, x: Var, to: Format) -> Var:
        if x.format is to:
            return x
        attrs = {"to": to, "rounding": "nearest_even", "saturate": False}
        self.ops.append(Op("convert", (x,), (Var(Type(to, x.shape)),), attrs))
        return self.ops[-1].result

    def _copy(self, op: Op) -> None:
        operands = [self.vars[var] for var in op.operands]
        if op.name == "constant":
            self.constants[op.result] = op.attrs["value"]
        if op.name in ("bitcast", "tf32_round"):
            operands = [self._convert(operands[0], op.operands[0].format)]
        if op.name in ("constant", "bitcast", "tf32_round") or op.attrs.get("saturate"):
            self.ops.append(replace(op, operands=tuple(operands)))
            self.vars[op.result] = self._convert(op.result, _wide(op.result.format))
            return
        if op.name == "reduce" and self._starts_from_identity(op):
            operands[1] = Var(Type(f64))
            self.ops.append(Op("constant", (), (operands[1],), {"value": _identity(op, f64)}))
        attrs = {name: _PLAIN.get(name, value) for name, value in op.attrs.items()}
        results = self._define(op.results)
        if "to" in attrs:
            attrs["to"] = results[0].format
        if "type" in attrs:
            attrs["type"] = results[0].type
        regions = tuple(_Widener().region(each) for each in op.regions)
        self.ops.append(Op(op.name, tuple(operands), results, attrs, regions, op.source))

    def _starts_from_identity(self, op: Op) -> bool:
        """In a format with no infinity, the identity of an extreme is a number, but no element."""
        init, format = self.constants.get(op.operands[1]), op.result.format
        return format.is_float and init == _identity(op, format)


def _identity(reduce: Op, format: Format) -> Constant:
    return Constant.full(Type(format), identity(reduce.attrs["op"], format))
