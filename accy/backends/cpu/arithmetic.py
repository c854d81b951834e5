"""LLVM for the ops that only compute: a rule for each, on scalars and vectors alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from accy.backends.cpu.builder import Builder, Value, constant, from_bits, poison, spell
from accy.ir import Constant, CpuTarget, Format, Op, Target, Type, f16, f32, f64, i1, i32

_Rule = Callable[..., Value]


def is_native(op: Op, target: Target) -> bool:
    """Whether an op outside the core is emitted as it is, with the contract's bits."""
    format = op.operands[0].format
    if op.name == "prefetch":
        return True
    if op.name == "fma_pairs":
        return isinstance(target, CpuTarget) and target.has_fma_pairs and op.result.shape == (16,)
    if op.name == "atomic":
        return format.is_integer or (op.attrs["kind"] == "add" and not format.is_narrow)
    if op.name == "convert":
        plain = op.attrs["rounding"] == "nearest_even" and not op.attrs["saturate"]
        return plain and {format, op.result.format} == {f16, f32}
    exact = ("neg", "abs", "copysign", "isnan", "minimum", "maximum", "fmin", "fmax")
    return op.name in exact and format in (f32, f64)


def compute(b: Builder, name: str, attrs: Mapping[str, Any], operands: list[Value]) -> Value:
    """The result of one of the ops in `RULES`."""
    return RULES[name](b, *operands, **{key: attrs[key] for key in attrs.keys() & _OPTIONS})


def _arithmetic(opcode: str, b: Builder, x: Value, y: Value) -> Value:
    return b.binary(f"f{opcode}" if x.format.is_float else opcode, x, y)


def _intrinsic(name: str, b: Builder, *operands: Value) -> Value:
    return b.intrinsic(name, *operands)


def _neg(b: Builder, x: Value) -> Value:
    if x.format.is_float:
        return b.emit(f"fneg {x}", x.format, x.shape)
    return b.binary("sub", x.full(0), x)


def _abs(b: Builder, x: Value) -> Value:
    if x.format.is_float:
        return b.intrinsic("fabs", x)
    return b.intrinsic("abs", x, constant(i1, False)) if x.format.is_signed else x


def sign_of(format: Format) -> str:
    """The letter that tells LLVM how to read an integer."""
    return "s" if format.is_signed else "u"


def _divide(opcode: str, b: Builder, x: Value, y: Value) -> Value:
    if x.format.is_float:
        return b.binary("fdiv", x, y)
    all_ones = from_bits(x.format, (1 << x.format.bits) - 1, x.shape)
    if y.bits not in (None, 0, all_ones.bits):
        return b.binary(sign_of(x.format) + opcode, x, y)
    # LLVM leaves both cases undefined. Dividing by one gives the contract's answer for MIN / -1.
    undefined = is_zero = b.compare("eq", y, 0)
    if x.format.is_signed:
        overflows = b.binary("and", b.compare("eq", x, x.format.min), b.compare("eq", y, -1))
        undefined = b.binary("or", is_zero, overflows)
    divisor = b.select(undefined, y.full(1), y)
    if x.shape and x.format.bits <= 32:
        # No processor here divides integer vectors, and an f64 quotient truncates to the same.
        sign = sign_of(x.format)
        exact = b.binary("fdiv", *(b.cast(f"{sign}itofp", each, f64) for each in (x, divisor)))
        result = b.cast(f"fpto{sign}i", exact, x.format)
        if opcode == "rem":
            result = b.binary("sub", x, b.binary("mul", result, divisor))
    else:
        result = b.binary(sign_of(x.format) + opcode, x, divisor)
    return b.select(is_zero, all_ones if opcode == "div" else x, result)


def _shift(opcode: str, b: Builder, x: Value, amount: Value) -> Value:
    width = x.format.bits
    if opcode == "ashr" and not x.format.is_signed:
        opcode = "lshr"
    if amount.bits is not None and amount.bits < width:
        return b.binary(opcode, x, amount)
    if opcode == "ashr":
        return b.binary(opcode, x, b.intrinsic("umin", amount, amount.full(width - 1)))
    return b.select(b.compare("ult", amount, width), b.binary(opcode, x, amount), x.full(0))


def _umulhi(b: Builder, x: Value, y: Value) -> Value:
    width = x.format.bits
    # No format is 128 bits wide, so these temporaries are spelled by hand.
    wide = x.type.replace(f"i{width}", f"i{2 * width}")
    amount = f"splat (i{2 * width} {width})" if x.shape else width
    left, right = (b.emit(f"zext {each} to {wide}", x.format).name for each in (x, y))
    product = b.emit(f"mul {wide} {left}, {right}", x.format)
    high = b.emit(f"lshr {wide} {product.name}, {amount}", x.format)
    return b.emit(f"trunc {wide} {high.name} to {x.type}", x.format, x.shape)


def _compare(relation: str, b: Builder, x: Value, y: Value) -> Value:
    if x.format.is_float:
        return b.compare("une" if relation == "ne" else f"o{relation}", x, y)
    return b.compare(relation if relation in ("eq", "ne") else sign_of(x.format) + relation, x, y)


def _compare_unsigned(condition: str, b: Builder, x: Value, y: Value) -> Value:
    return b.compare(condition, x, y)


def _is_plain_number(x: Value) -> bool:
    """Whether `x` is a constant that is neither a zero nor a NaN."""
    if x.bits is None:
        return False
    infinity = Constant.full(Type(x.format), math.inf).bits
    return 0 < x.bits & ((1 << (x.format.bits - 1)) - 1) <= infinity


def _extreme(side: str, ignores_nan: bool, b: Builder, x: Value, y: Value) -> Value:
    format = x.format
    if format is i1:
        return b.binary("and" if side == "min" else "or", x, y)
    if format.is_integer:
        return b.intrinsic(sign_of(format) + side, x, y)

    def pick(first: Value, second: Value) -> Value:
        """One x86 instruction: it gives `second` for a NaN on either side, or for two zeros."""
        return b.select(b.compare("olt" if side == "min" else "ogt", first, second), first, second)

    if _is_plain_number(x):
        x, y = y, x
    if _is_plain_number(y):
        return pick(x, y) if ignores_nan else pick(y, x)
    if side == "max" and y.bits == 0 and not ignores_nan:  # ReLU; the sum makes -0 into +0
        return b.binary("fadd", pick(y, x), y)
    if ignores_nan:
        x = b.select(_isnan(b, x), y, x)
        y = b.select(_isnan(b, y), x, y)
    # The two orders differ only for zeros and NaNs. Their `or` keeps a NaN and prefers -0.
    one, other = (b.bitcast(each, format.unsigned) for each in (pick(x, y), pick(y, x)))
    merged = b.binary("or", one, other)
    if side == "max":
        magnitude = b.binary("and", merged, (1 << (format.bits - 1)) - 1)
        merged = b.binary("or", magnitude, b.binary("and", one, other))
    return b.bitcast(merged, format)


def _isnan(b: Builder, x: Value) -> Value:
    return b.compare("uno", x, x)


def _convert(b: Builder, x: Value, *, to: Format) -> Value:
    source = x.format
    if source is to:
        return x
    if to is i1:
        return _compare("ne", b, x, x.full(0))
    if f16 in (source, to):
        return _convert_half(b, x, to)
    if source.is_float and to.is_float:
        return b.cast("fpext" if to is f64 else "fptrunc", x, to)
    if source.is_float:
        return _float_to_integer(b, x, to)
    if to.is_float:
        x = b.resize(x, i32) if source.bits < 32 else x
        return b.cast(f"{sign_of(x.format)}itofp", x, to)
    return b.resize(x, to)


def _convert_half(b: Builder, x: Value, to: Format) -> Value:
    half = spell(f16, x.shape).replace("i16", "half")
    first, second = ("bitcast", "fpext") if to is f32 else ("fptrunc", "bitcast")
    middle = b.emit(f"{first} {x} to {half}", f16)
    return b.emit(f"{second} {half} {middle.name} to {spell(to, x.shape)}", to, x.shape)


def _float_to_integer(b: Builder, x: Value, to: Format) -> Value:
    # `llvm.fptosi.sat` means this too, but x86 runs it one lane at a time.
    wide = i32 if to.bits < 32 else to
    result = b.cast(f"fpto{sign_of(wide)}i", x, wide)
    result = b.select(b.compare("oge", x, to.max + 1), result.full(to.max), result)
    result = b.select(b.compare("ole", x, to.min), result.full(to.min), result)
    return b.resize(b.select(_isnan(b, x), result.full(0), result), to)


def _fma_pairs(b: Builder, x: Value, y: Value, total: Value) -> Value:
    name, pairs = "llvm.x86.avx512bf16.dpbf16ps.512", "<32 x bfloat>"
    b.declarations.add(f"declare {total.type} @{name}({total.type}, {pairs}, {pairs})")
    left, right = (b.emit(f"bitcast {each} to {pairs}", x.format).name for each in (y, x))
    text = f"call {total.type} @{name}({total}, {pairs} {left}, {pairs} {right})"
    return b.emit(text, f32, total.shape)


def _pack(b: Builder, *lanes: Value) -> Value:
    vector = poison(lanes[0].format, (len(lanes),))
    for lane, x in enumerate(lanes):
        vector = b.insert(vector, x, lane)
    return vector


_OPTIONS = frozenset({"to", "lane", "lanes"})

RULES: dict[str, _Rule] = {
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{name: partial(_divide, name) for name in ("div", "rem")},
    **{name: partial(_intrinsic, name) for name in ("sqrt", "fma", "copysign")},
    **{name: partial(_intrinsic, name) for name in ("floor", "ceil", "trunc")},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_compare_unsigned, name) for name in ("ult", "ule", "ugt", "uge")},
    "round_even": partial(_intrinsic, "roundeven"),
    "popcount": partial(_intrinsic, "ctpop"),
    "clz": lambda b, x: b.intrinsic("ctlz", x, constant(i1, False)),
    "neg": _neg,
    "abs": _abs,
    "not": Builder.invert,
    "isnan": _isnan,
    "minimum": partial(_extreme, "min", False),
    "maximum": partial(_extreme, "max", False),
    "fmin": partial(_extreme, "min", True),
    "fmax": partial(_extreme, "max", True),
    "shl": partial(_shift, "shl"),
    "shr": partial(_shift, "ashr"),
    "ushr": partial(_shift, "lshr"),
    "umulhi": _umulhi,
    "fma_pairs": _fma_pairs,
    "convert": _convert,
    "bitcast": Builder.bitcast,
    "select": Builder.select,
    "splat": lambda b, x, *, lanes: b.splat(x, (lanes,)),
    "pack": _pack,
    "extract": Builder.extract,
    "insert": Builder.insert,
    "permute": Builder.permute,
}
