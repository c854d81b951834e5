"""`convert` and `bitcast`. Those that reach this far are in the core, or `is_native`."""

from __future__ import annotations

from accy.backends.ptx.scalars import MODES, as_integer, wrap
from accy.backends.ptx.writer import Lanes, Row, Writer, bank, braces, memory_type, value_type
from accy.ir import Format, Op, bf16, f16, f32, f64, i1, u32


def _convert(out: Writer, op: Op) -> Lanes:
    (source,) = op.operands
    return [_convert_lane(out, op, source.format, x) for x in out.lanes(source)]


def _convert_lane(out: Writer, op: Op, format: Format, x: str) -> str:
    to, saturate = op.result.format, op.attrs["saturate"]
    if format is i1:
        format, x = u32, as_integer(out, x)
    elif format.is_narrow:
        format, x = f32, _widen(out, format, x)
    if to is i1:
        zero = out.copy(bank(format), 0)
        return out.test("neu" if format.is_float else "ne", value_type(format), x, zero)
    if to.is_integer:
        return _truncate(out, format, to, x) if format.is_float else _resize(out, format, to, x)
    if to is format:
        return x
    if to.bits == 8:
        pair = out.compute("b16", f"cvt.rn.satfinite.{_pair_type(to)}.f32", out.copy("b32", 0), x)
        return out.compute("b32", "cvt.u32.u16", pair)
    mode = "" if to.holds(format) else f".{MODES[op.attrs['rounding']]}"
    return out.compute(bank(to), f"cvt{mode}{'.satfinite' * saturate}.{to}.{value_type(format)}", x)


def _pair_type(format: Format) -> str:
    return f"{format.name.removeprefix('f8')}x2"


def _widen(out: Writer, format: Format, x: str) -> str:
    """A narrow float as an f32."""
    if format is bf16:
        return out.copy("b32", braces([out.copy("b16", 0), x]))
    if format is not f16:
        pair = out.compute("b16", "cvt.u16.u32", x)
        halves = out.compute("b32", f"cvt.rn.f16x2.{_pair_type(format)}", pair)
        x = out.compute("b16", "cvt.u16.u32", halves)
    return out.compute("b32", "cvt.f32.f16", x)


def _truncate(out: Writer, format: Format, to: Format, x: str) -> str:
    result = out.compute(bank(to), f"cvt.rzi.{memory_type(to)}.{format}", x)
    if format is not f64 and to.bits < 64:
        return result
    # In these cases `cvt` turns a NaN into the top bit, not into 0.
    return out.select(bank(to), out.test("nan", format.name, x, x), 0, result)


def _resize(out: Writer, format: Format, to: Format, x: str) -> str:
    if bank(format) != bank(to):
        x = out.compute(bank(to), f"cvt.{value_type(to)}.{value_type(format)}", x)
    return x if to.holds(format) else wrap(out, to, x)


def _bitcast(out: Writer, op: Op) -> Lanes:
    (source,) = op.operands
    format, to = source.format, op.result.format
    if to.bits >= 32 or memory_type(format) == memory_type(to):
        return out.values[source]
    # A lane that is still packed has no sign or register type yet.
    return [
        _move_bits(out, to, lane) if isinstance(lane, str) else lane for lane in out.values[source]
    ]


def _move_bits(out: Writer, to: Format, x: str) -> str:
    return out.compute("b16", "cvt.u16.u32", x) if bank(to) == "b16" else wrap(out, to, x)


ROWS: dict[str, Row] = {"convert": _convert, "bitcast": _bitcast}
