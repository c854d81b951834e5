"""Turns each granted freedom into explicit ops, so that back ends need not know of freedoms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from accy.ir import APPROX_BOUNDS, SCALAR_OPS, GpuTarget, Kernel, Op, Program, Target, Var, f32
from accy.tracing import Trace, Value, apply, prune, rewrite

_FLUSHED = frozenset({"add", "sub", "mul", "div", "sqrt", "fma"})


def _is_plain(op: Op) -> bool:
    """Whether `op` is float arithmetic that rounds to nearest."""
    is_arithmetic = op.name in SCALAR_OPS and op.attrs.get("rounding") == "nearest_even"
    return is_arithmetic and op.result.format.is_float


def widen(program: Program) -> Program:
    """Under `excess`, chains of narrow arithmetic run in f32, and narrow only where they end."""
    wide: dict[Var, Value] = {}

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if not (_is_plain(op) and op.result.format.is_narrow):
            return None
        operands = [wide[v] if v in wide else Value(trace, v).astype(f32) for v in op.operands]
        result: Value = apply(op.name, *operands)
        narrowed = result.astype(op.result.format).var
        wide[narrowed] = result
        return [narrowed]

    return prune(rewrite(program, rule)) if "excess" in program.math else program


def spend(kernel: Kernel, target: Target) -> Kernel:
    """Apply `reciprocal`, `contract`, `approx` and `flush` where they make `kernel` faster."""
    math = kernel.math
    if "reciprocal" in math:
        kernel = rewrite(kernel, _by_reciprocal)
    if "contract" in math:
        kernel = prune(_contract(kernel))
    # A CPU gains nothing from flushing unless the whole process does.
    flushes = "flush" in math and isinstance(target, GpuTarget)

    def relax(trace: Trace, op: Op) -> Sequence[Var] | None:
        if not (_is_plain(op) and op.result.format is f32):
            return None
        approx = op.attrs["approx"] or ("approx" in math and op.name in APPROX_BOUNDS)
        flush = op.attrs["flush"] or (flushes and op.name in _FLUSHED)
        return trace.emit(op.name, *op.operands, approx=approx, flush=flush)

    if flushes or "approx" in math:
        kernel = rewrite(kernel, relax)
    return replace(kernel, math=frozenset()) if math else kernel


def _by_reciprocal(trace: Trace, op: Op) -> Sequence[Var] | None:
    """Multiply by the reciprocal, if the divisor is constant or the same in every lane."""
    if op.name != "div" or not _is_plain(op) or op.result.format.is_narrow:
        return None
    if not (maker := trace.producer(op.operands[1], "constant", "splat")):
        return None
    x, y = (Value(trace, var) for var in op.operands)
    if maker.name == "splat":
        return [(x * y.emit("splat", 1 / Value(trace, maker.operands[0]), **maker.attrs)).var]
    return [(x * (1 / y)).var]


def _contract(kernel: Kernel) -> Kernel:
    """A product that feeds only one sum is fused into it."""
    uses = Counter(var for op in kernel.body.walk() for var in op.operands)
    lone_products: set[Var] = set()

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if not _is_plain(op) or op.result.format.is_narrow:
            return None
        if op.name == "mul" and uses[op.result] == 1:
            product = trace.emit("mul", *op.operands, **op.attrs)
            lone_products.update(product)
            return product
        if op.name not in ("add", "sub") or lone_products.isdisjoint(op.operands):
            return None
        is_left = op.operands[0] in lone_products
        product_var, other = op.operands if is_left else op.operands[::-1]
        a, b, c = (Value(trace, var) for var in (*trace.producers[product_var].operands, other))
        if op.name == "sub":
            a, c = (a, -c) if is_left else (-a, c)
        fused: Value = apply("fma", a, b, c)
        return [fused.var]

    return rewrite(kernel, rule)
