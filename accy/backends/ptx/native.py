"""Which ops outside the core have an instruction that gives the contract's bits.

`neg`, `abs` and `copysign` do not: the instructions need not keep a NaN's payload. Nor does
`tf32_round`, since the ISA leaves the layout of a tf32 to the machine.
"""

from __future__ import annotations

from accy.ir import Format, GpuTarget, Op, Target, bf16, f16, f32, f64

_ARITHMETIC = ("add", "sub", "mul", "fma")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan")
_WHOLE = ("floor", "ceil", "trunc", "round_even")

# The first architecture that has each op in each format.
_SINCE: dict[Format, dict[str, int]] = {
    f16: {
        **dict.fromkeys((*_ARITHMETIC, *_COMPARISONS, *_WHOLE), 75),
        **dict.fromkeys(("fmin", "fmax", "minimum", "maximum"), 80),
    },
    bf16: {
        **dict.fromkeys((*_ARITHMETIC, *_COMPARISONS, *_WHOLE), 90),
        **dict.fromkeys(("fma", "fmin", "fmax", "minimum", "maximum"), 80),
    },
    f32: {
        **dict.fromkeys((*_ARITHMETIC, "div", "sqrt", "isnan", "fmin", "fmax"), 75),
        **dict.fromkeys(("minimum", "maximum"), 80),
    },
    f64: dict.fromkeys((*_ARITHMETIC, "div", "sqrt", "isnan", "fmin", "fmax"), 75),
}
_ATOMICS_SINCE = {
    ("add", f16): 75,
    ("add", bf16): 90,
    **{(kind, format): 75 for kind in ("add", "exchange") for format in (f32, f64)},
}
_NEVER = 1000


def is_native(op: Op, target: Target) -> bool:
    return isinstance(target, GpuTarget) and target.sm >= _since(op)


def _since(op: Op) -> int:
    if op.name == "load_matrix":
        return 75
    if op.name == "atomic":
        return _ATOMICS_SINCE.get((op.attrs["kind"], op.result.format), _NEVER)
    if not op.operands:
        return _NEVER
    format = op.operands[0].format
    rounding = op.attrs.get("rounding", "nearest_even")
    if op.name == "convert":
        decodes = 90 if format.is_float and format.bits == 8 else 75
        encodes = _encodes_since(format, op.result.format, rounding, op.attrs["saturate"])
        return max(decodes, encodes)
    if op.attrs.get("approx") or (format.is_narrow and rounding != "nearest_even"):
        return _NEVER
    return _SINCE.get(format, {}).get(op.name, _NEVER)


def _encodes_since(source: Format, to: Format, rounding: str, saturate: bool) -> int:
    """A narrow float is widened to f32 first, which is exact."""
    from_f32 = source.is_float and source is not f64
    # These are all the modes that the ISA lists for `.satfinite`, and for bf16 before sm_90.
    plain = from_f32 and rounding in ("nearest_even", "toward_zero")
    if to.is_float and to.bits == 8:
        return 90 if saturate and from_f32 and rounding == "nearest_even" else _NEVER
    if saturate:
        return 90 if plain and to.is_narrow else _NEVER
    if to is bf16:
        return 80 if plain else 90
    return 75
