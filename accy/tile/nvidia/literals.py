"""Numbers, strings and symbols, spelled as MLIR spells them."""

from __future__ import annotations

import math
import re
from decimal import ROUND_HALF_UP, Context, Decimal

import numpy as np

from accy.ir import AccyError, Constant, Format, i1

_MOST_SPELLED_OUT = 100
_MOST_ZEROS = 3
_NAMES = {"f8e4m3": "f8E4M3FN", "f8e5m2": "f8E5M2"}


def format_name(format: Format) -> str:
    return _NAMES.get(format.name, format.signed.name if format.is_integer else format.name)


def string(text: str) -> str:
    def spelled(byte: int) -> str:
        is_plain = 0x20 <= byte < 0x7F and byte != ord('"')
        return chr(byte).replace("\\", "\\\\") if is_plain else f"\\{byte:02X}"

    return f'"{"".join(map(spelled, text.encode(errors="replace")))}"'


def symbol(name: str) -> str:
    return f"@{name if re.fullmatch(r'[A-Za-z_][A-Za-z0-9_$.]*', name) else string(name)}"


def contents(constant: Constant) -> str:
    format = constant.type.format

    def nested(bits: list[int] | int) -> str:
        if isinstance(bits, list):
            return f"[{', '.join(map(nested, bits))}]"
        return number(format, bits)

    if constant.is_uniform:
        spelled = number(format, constant.bits)
    elif constant.type.size > _MOST_SPELLED_OUT:
        spelled = f'"0x{constant.data.hex().upper()}"'
    else:
        spelled = nested(constant.array.view(format.unsigned.dtype).tolist())
    return f"<{format_name(format)}: {spelled}>"


def attribute(scalar: Constant) -> str:
    """A scalar in a list. Its type follows, unless its spelling implies it."""
    format = scalar.type.format
    spelled = number(format, scalar.bits)
    is_implied = format_name(format) in ("i1", "i64", "f64") and not spelled.startswith("0x")
    return spelled if is_implied else f"{spelled} : {format_name(format)}"


def number(format: Format, bits: int) -> str:
    if format is i1:
        return "true" if bits else "false"
    stored = format.unsigned.dtype.type(bits)
    if format.is_integer:
        return str(stored.view(format.signed.dtype))
    with np.errstate(invalid="ignore"):
        exact = float(stored.view(format.dtype).astype(np.float64))
    spelled = _float(format, bits, exact) if math.isfinite(exact) else ""
    return spelled if "." in spelled else f"0x{bits:0{format.bits // 4}X}"


def _float(format: Format, bits: int, exact: float) -> str:
    """Six digits if they give the same bits back, and else as many as any such float needs."""
    sign = "-" * (bits >> format.bits - 1)
    digits, power = _digits(abs(exact), 6) if exact else ("0", 0)
    short = f"{sign}{digits[0]}.{digits[1:]:0<6}e{power + len(digits) - 1:+03}"
    try:
        if format.encode(float(short)) == bits:
            return short
    except AccyError:  # six digits rounded it past the largest float
        pass
    precision = 2 + (format.fraction_bits + 1) * 59 // 196
    digits, power = _digits(abs(exact), precision)
    leading = power + len(digits) - 1
    if power > _MOST_ZEROS or leading >= precision or -leading > _MOST_ZEROS:
        return f"{sign}{digits[0]}.{digits[1:] or 0}E{leading:+}"
    return f"{sign}{Decimal(f'{digits}e{power}'):f}"


def _digits(magnitude: float, precision: int) -> tuple[str, int]:
    """Digits and a power of ten. LLVM cuts digits off by a rough count first, and then rounds."""
    top, bottom = magnitude.as_integer_ratio()
    power = 1 - bottom.bit_length()
    whole = top * 5**-power
    cut = max(0, whole.bit_length() - (precision * 196 + 58) // 59) * 59 // 196
    _, digits, exponent = Context(precision, ROUND_HALF_UP).normalize(whole // 10**cut).as_tuple()
    return "".join(map(str, digits)), power + cut + int(exponent)
