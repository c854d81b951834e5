"""The core: the ops that every back end must implement, on scalars and on vectors."""

from __future__ import annotations

from accy.ir import SCALAR_OPS, Op

# Ops that stand for one instruction of one kind of processor, and for several or none elsewhere.
COMPOSITE = frozenset({"fma_pairs", "load_matrix", "prefetch"})

_ON_FLOATS = frozenset(
    {"add", "sub", "mul", "div", "sqrt", "fma", "floor", "ceil", "trunc", "round_even"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)


def is_core(op: Op) -> bool:
    """Whether `op` is in the core, with the contract's meaning for every input.

    - All that only moves or steers values, in every format: constants, `select`, `bitcast`,
      vector ops, memory, control flow and warp ops.
    - Every scalar op on integers and `i1`.
    - On f32 and f64, to nearest even: arithmetic, `sqrt`, `fma`, comparisons and whole-number
      roundings but `round`.
    - Conversions among `i1`, integers, f32 and f64, to nearest even and without `saturate`.
    - Of the atomics, "cas" in every format, and the others on 32- and 64-bit integers.
    """
    if op.name == "atomic":
        format = op.result.format
        return op.attrs["kind"] == "cas" or (format.is_integer and format.bits >= 32)
    if op.name not in SCALAR_OPS and op.name != "convert":
        return op.name not in COMPOSITE
    options = op.attrs
    if options.get("rounding", "nearest_even") != "nearest_even":
        return False
    if options.get("approx") or options.get("flush") or options.get("saturate"):
        return False
    if any(var.format.is_narrow for var in (*op.operands, op.result)):
        return False
    return op.name == "convert" or op.name in _ON_FLOATS or not op.operands[0].format.is_float
