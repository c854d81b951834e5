"""Scalar ops, one lane at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from accy.backends.ptx.writer import Lanes, Row, Writer, bank, memory_type, value_type
from accy.ir import Format, Op, i1, u32

_LaneRule: TypeAlias = Callable[..., str]

# A rounding mode is always written: without one, the assembler may fuse a product and a sum.
MODES = {"nearest_even": "rn", "toward_zero": "rz", "down": "rm", "up": "rp"}
_WHOLE = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "round_even": "rni"}
_EXTREMES = {"fmin": "min", "fmax": "max", "minimum": "min", "maximum": "max"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ESTIMATES = {"div": "div.full", "exp2": "ex2.approx", "log2": "lg2.approx"}


def wrap(out: Writer, format: Format, x: str) -> str:
    """The low bits of `x`, extended as a register of `format` holds them."""
    if format.bits >= 32:
        return x
    return out.compute("b32", f"cvt.{value_type(format)}.{memory_type(format)}", x)


def as_integer(out: Writer, predicate: str) -> str:
    return out.select("b32", predicate, 1, 0)


def as_predicate(out: Writer, x: str) -> str:
    return out.test("ne", "u32", x, 0)


def _unsigned(out: Writer, format: Format, x: str) -> str:
    return wrap(out, format.unsigned, x) if format.is_signed else x


def _typed(out: Writer, opcode: str, format: Format, *operands: object) -> str:
    return out.compute(bank(format), f"{opcode}.{value_type(format)}", *operands)


def _bitwise(out: Writer, opcode: str, format: Format, *operands: object) -> str:
    return out.compute(bank(format), f"{opcode}.{bank(format)}", *operands)


def _rounded(out: Writer, op: Op, format: Format, *operands: str) -> str:
    flush = ".ftz" * op.attrs["flush"]
    return _typed(out, f"{op.name}.{MODES[op.attrs['rounding']]}{flush}", format, *operands)


def _whole(out: Writer, op: Op, format: Format, x: str) -> str:
    return _typed(out, f"cvt.{_WHOLE[op.name]}.{format}", format, x)


def _extreme(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    keeps_nan = format.is_float and op.name in ("minimum", "maximum")
    return _typed(out, _EXTREMES[op.name] + ".NaN" * keeps_nan, format, a, b)


def _compare(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    comparison = "neu" if format.is_float and op.name == "ne" else op.name
    return out.test(comparison, value_type(format), a, b)


def _compare_unsigned(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    # Extending two values by their sign keeps their unsigned order.
    return out.test(op.name.removeprefix("u"), value_type(format.unsigned), a, b)


def _isnan(out: Writer, op: Op, format: Format, x: str) -> str:
    return out.test("nan", value_type(format), x, x)


def _estimate(out: Writer, op: Op, format: Format, *operands: str) -> str:
    function = op.attrs["function"]
    flush = ".ftz" * (op.attrs["flush"] and function != "tanh")
    return _typed(out, _ESTIMATES.get(function, f"{function}.approx") + flush, format, *operands)


def _wrapping(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    return wrap(out, format, _typed(out, "mul.lo" if op.name == "mul" else op.name, format, a, b))


def _signed_unary(out: Writer, op: Op, format: Format, x: str) -> str:
    if op.name == "abs" and not format.is_signed:
        return x
    return wrap(out, format, _typed(out, op.name, format.signed, x))


def _divide(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    """The ISA leaves negative operands and a zero divisor to the machine."""
    type, registers = value_type(format), bank(format)
    if format.is_signed:
        magnitudes = [_typed(out, "abs", format, x) for x in (a, b)]
        size = _typed(out, op.name, format.unsigned, *magnitudes)
        sign = _bitwise(out, "xor", format, a, b) if op.name == "div" else a
        negative = out.test("lt", type, sign, 0)
        result = out.select(registers, negative, _typed(out, "neg", format, size), size)
    else:
        result = _typed(out, op.name, format, a, b)
    if not out.integers.get(op.operands[1]):
        by_zero = out.test("eq", type, b, 0)
        result = out.select(registers, by_zero, -1 if op.name == "div" else a, result)
    return wrap(out, format, result)


def _shift(out: Writer, op: Op, format: Format, x: str, amount: str) -> str:
    if format.bits == 64:
        amount = out.compute("b32", "cvt.u32.u64", out.compute("b64", "min.u64", amount, 64))
    if op.name == "shl":
        return wrap(out, format, _bitwise(out, "shl", format, x, amount))
    if op.name == "shr" or not format.is_signed:
        return _typed(out, "shr", format, x, amount)
    return wrap(out, format, _typed(out, "shr", format.unsigned, _unsigned(out, format, x), amount))


def _high_product(out: Writer, op: Op, format: Format, a: str, b: str) -> str:
    if format.bits >= 32:
        return _typed(out, "mul.hi", format.unsigned, a, b)
    product = _typed(out, "mul.lo", u32, _unsigned(out, format, a), _unsigned(out, format, b))
    return wrap(out, format, _typed(out, "shr", u32, product, format.bits))


def _logic(out: Writer, op: Op, format: Format, *operands: str) -> str:
    result = _bitwise(out, op.name, format, *operands)
    return wrap(out, format, result) if op.name == "not" and format.kind == "unsigned" else result


def _count_bits(out: Writer, op: Op, format: Format, x: str) -> str:
    opcode = "popc" if op.name == "popcount" else "clz"
    count = out.compute("b32", f"{opcode}.{bank(format)}", _unsigned(out, format, x))
    if format.bits == 64:
        return out.compute("b64", "cvt.u64.u32", count)
    if opcode == "clz" and format.bits < 32:
        return _typed(out, "sub", u32, count, 32 - format.bits)
    return count


def _select(out: Writer, op: Op, format: Format, predicate: str, a: str, b: str) -> str:
    if format is not i1:
        return out.select(bank(format), predicate, a, b)
    return as_predicate(out, out.select("b32", predicate, as_integer(out, a), as_integer(out, b)))


def _on_flags(out: Writer, op: Op, format: Format, *operands: str) -> str:
    """Predicates have no order, so they are compared as 0 and 1."""
    result = _ON_INTEGERS[op.name](out, op, u32, *(as_integer(out, x) for x in operands))
    return result if op.name in _COMPARISONS else as_predicate(out, result)


def _rows(names: Iterable[str], rule: _LaneRule) -> dict[str, _LaneRule]:
    return dict.fromkeys(names, rule)


_ON_ANY: dict[str, _LaneRule] = {
    **_rows(_EXTREMES, _extreme),
    **_rows(_COMPARISONS, _compare),
    "select": _select,
}
_ON_FLOATS: dict[str, _LaneRule] = {
    **_ON_ANY,
    **_rows(("add", "sub", "mul", "div", "sqrt", "fma"), _rounded),
    **_rows(_WHOLE, _whole),
    "isnan": _isnan,
    "estimate": _estimate,
}
_LOGIC: dict[str, _LaneRule] = _rows(("and", "or", "xor", "not"), _logic)
_ON_INTEGERS: dict[str, _LaneRule] = {
    **_ON_ANY,
    **_LOGIC,
    **_rows(("add", "sub", "mul"), _wrapping),
    **_rows(("neg", "abs"), _signed_unary),
    **_rows(("div", "rem"), _divide),
    **_rows(("ult", "ule", "ugt", "uge"), _compare_unsigned),
    **_rows(("shl", "shr", "ushr"), _shift),
    **_rows(("popcount", "clz"), _count_bits),
    "umulhi": _high_product,
}
_ON_FLAGS: dict[str, _LaneRule] = {**_rows(_ON_ANY, _on_flags), **_LOGIC, "select": _select}
_RULES = {"bool": _ON_FLAGS, "signed": _ON_INTEGERS, "unsigned": _ON_INTEGERS, "float": _ON_FLOATS}


def _elementwise(out: Writer, op: Op) -> Lanes:
    format = op.operands[-1].format
    rule = _RULES[format.kind][op.name]
    operands = [out.lanes(var) for var in op.operands]
    return [rule(out, op, format, *lane) for lane in zip(*operands, strict=True)]


ROWS: dict[str, Row] = dict.fromkeys((*_ON_FLOATS, *_ON_INTEGERS), _elementwise)
