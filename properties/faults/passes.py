"""Faults in the passes over graphs, plans and kernels."""

from __future__ import annotations

from collections.abc import Sequence

from accy.ir import Op, Var, i1
from accy.tracing import Trace, Value
from properties.faults.planting import Edit, Kind, PlantedFault


def _is_constant(trace: Trace, var: Var, number: float) -> bool:
    value = trace.constant(var)
    return value is not None and value.data == var.format.dtype.type(number).tobytes()


def _before_conversions(trace: Trace, op: Op) -> Var | None:
    """What was converted twice, if `op` is the second conversion."""
    inner = trace.producer(op.operands[0], "convert") if op.name == "convert" else None
    return inner.operands[0] if inner else None


def _times_zero(trace: Trace, op: Op) -> Sequence[Var] | None:
    return op.operands[1:] if op.name == "mul" and _is_constant(trace, op.operands[1], 0) else None


def _plus_zero(trace: Trace, op: Op) -> Sequence[Var] | None:
    return op.operands[:1] if op.name == "add" and _is_constant(trace, op.operands[1], 0) else None


def _equals_itself(trace: Trace, op: Op) -> Sequence[Var] | None:
    is_reflexive = op.name == "eq" and op.operands[0] is op.operands[1]
    return [Value(trace, op.operands[0]).full(True, i1).var] if is_reflexive else None


def _round_trip(trace: Trace, op: Op) -> Sequence[Var] | None:
    x = _before_conversions(trace, op)
    is_round_trip = x and x.format is op.result.format and op.operands[0].format.is_float
    return [x] if x and is_round_trip and x.format.is_float else None


def _straight_to_flag(trace: Trace, op: Op) -> Sequence[Var] | None:
    x = _before_conversions(trace, op)
    return [Value(trace, x).astype(i1).var] if x and op.result.format is i1 else None


FAULTS = (
    PlantedFault("times-zero", "simplify", Kind.UNSOUND_REWRITE, _times_zero),
    PlantedFault("plus-zero", "simplify", Kind.SIGNED_ZERO, _plus_zero),
    PlantedFault("equals-itself", "simplify", Kind.UNSOUND_REWRITE, _equals_itself),
    PlantedFault("cast-pair-removed", "simplify", Kind.CAST_PAIR, _round_trip),
    PlantedFault("casts-to-flag-merged", "simplify", Kind.UNSOUND_REWRITE, _straight_to_flag),
    PlantedFault(
        "reversal-taken-for-whole-slice",
        "simplify",
        Kind.UNSOUND_REWRITE,
        Edit("passes.simplify:_slice", ' and not any(op.attrs["starts"])', ""),
    ),
    PlantedFault(
        "transposes-merged-backwards",
        "simplify",
        Kind.UNSOUND_REWRITE,
        Edit(
            "passes.simplify:_transpose",
            'inner.attrs["order"][axis] for axis in order',
            'order[axis] for axis in inner.attrs["order"]',
        ),
    ),
    PlantedFault(
        "empty-reduction-is-zero",
        "simplify",
        Kind.REDUCTION_INIT,
        Edit(
            "passes.simplify:_fill",
            'trace.emit("broadcast", value, shape=op.result.shape)',
            "[zeros(trace, op.result)]",
        ),
    ),
    PlantedFault(
        "folded-to-nearest",
        "fold",
        Kind.TIE_OR_MODE,
        Edit(
            "passes.fold:_folded",
            "arrays, op.attrs",
            'arrays, {k: v for k, v in op.attrs.items() if k != "rounding"}',
        ),
    ),
    PlantedFault(
        "twins-ignore-attributes",
        "share",
        Kind.UNSOUND_REWRITE,
        Edit(
            "tracing.rewrite:share",
            "op.operands, op.attrs",
            "op.operands, op.result.type if op.operands else op.attrs",
        ),
    ),
    PlantedFault(
        "twins-ignore-order",
        "share",
        Kind.UNSOUND_REWRITE,
        Edit(
            "tracing.rewrite:share",
            "op.name, op.operands,",
            "op.name, tuple(sorted(op.operands, key=id)),",
        ),
    ),
    PlantedFault(
        "always-widened",
        "widen",
        Kind.EXCESS_PRECISION,
        Edit("passes.freedoms:widen", '"excess" in program.math', "True"),
    ),
    PlantedFault(
        "init-in-every-piece",
        "split",
        Kind.REDUCTION_INIT,
        Edit("passes.split:_reduce", "x, neutral, op=op", "x, init, op=op"),
    ),
    PlantedFault(
        "last-piece-padded-with-zeros",
        "split",
        Kind.VECTOR_TAIL,
        Edit(
            "passes.split:_reduce",
            "x.shape[longest]), neutral)",
            "x.shape[longest]), _constant(x, 0))",
        ),
    ),
    PlantedFault(
        "thin-product-widened-late",
        "split",
        Kind.DOUBLE_ROUNDING,
        Edit(
            "passes.split:_matvec",
            "left.astype(op.result.format) * right.astype(",
            "(left * right).astype(",
        ),
    ),
    PlantedFault(
        "packed-strip-right-aligned",
        "split",
        Kind.VECTOR_TAIL,
        Edit("passes.pack:_packed", ": columns.shape[-1]]", "-columns.shape[-1] :]"),
    ),
    PlantedFault(
        "groups-granted-contraction",
        "fuse",
        Kind.CONTRACTION,
        Edit("passes.fuse:fuse", "program.math", 'program.math | {"contract"}'),
    ),
    PlantedFault(
        "written-over-own-input",
        "reuse",
        Kind.EARLY_REUSE,
        Edit("passes.reuse:reuse", "< first", "<= first"),
    ),
    PlantedFault(
        "reused-between-trips",
        "reuse",
        Kind.EARLY_REUSE,
        Edit("passes.reuse:_live_ranges", "in loops:", "in ():"),
    ),
    PlantedFault(
        "always-contracted",
        "spend",
        Kind.CONTRACTION,
        Edit("passes.freedoms:spend", '"contract" in math', "True"),
    ),
    PlantedFault(
        "always-by-reciprocal",
        "spend",
        Kind.UNSOUND_REWRITE,
        Edit("passes.freedoms:spend", '"reciprocal" in math', "True"),
    ),
    PlantedFault(
        "always-flushed",
        "spend",
        Kind.FLUSH,
        Edit("passes.freedoms:spend", '"flush" in math and ', ""),
        device="emu",
    ),
    PlantedFault(
        "contracted-difference-flipped",
        "spend",
        Kind.OTHER,
        Edit("passes.freedoms:_contract", " if is_left else (-a, c)", ""),
    ),
)
