"""NumPy's functions on `Value`s, with NumPy's own results: the same types and the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from accy.arithmetic import Lanes, fused_multiply_add
from accy.ir import WARP
from fakegpu.emulator.native.externals import ELEMENTARY
from fakegpu.emulator.native.values import Untraceable, Value, is_narrow

_COMPARISONS = {
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}
_FRACTION_BITS, _BIAS = 52, 1023
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _type_of(x: Any) -> Any:
    return type(x) if type(x) in (int, float) else np.dtype(getattr(x, "dtype", bool))


def _cast(operands: tuple[Any, ...], dtypes: list[Any]) -> list[Value]:
    values = [each for each in operands if isinstance(each, Value)]
    builder, lanes = values[0].builder, max(each.lanes for each in values)
    return [builder.cast(x, dtype, lanes) for x, dtype in zip(operands, dtypes, strict=True)]


def _ufunc(ufunc: np.ufunc, function: Callable[..., Lanes]) -> None:
    """`function` gets its operands in the types of NumPy's loop, but a narrow float as f32."""

    def typed(*operands: Any) -> Lanes:
        dtypes = ufunc.resolve_dtypes((*map(_type_of, operands), *[None] * ufunc.nout))
        given, result = list(dtypes[: ufunc.nin]), dtypes[ufunc.nin]
        if ufunc in _COMPARISONS and type(b := operands[1]) is int and given[0].kind in "iu":
            given[1] = given[0]
            if not np.iinfo(given[0]).min <= b <= np.iinfo(given[0]).max:
                return operands[0].builder.constant(ufunc(0, b), bool, operands[0].lanes)
        if len(set(given)) > 1 and ufunc is not np.ldexp:
            raise Untraceable(f"{ufunc.__name__} of two types")
        values = [x.astype(np.float32) if is_narrow(x.dtype) else x for x in _cast(operands, given)]
        found = function(*values)
        return found.astype(result) if ufunc.nout == 1 else found

    FUNCTIONS[ufunc] = typed


def _where(condition: Any, a: Any, b: Any) -> Value:
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in (a, b)))
    flags, x, y = _cast((condition, a, b), [bool, dtype, dtype])
    return x.builder.emit(f"select {flags.typed}, {x.typed}, {y.typed}", dtype, x.lanes)


def _compare(name: str, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a.instruction(f"fcmp {'ou'[name == 'ne']}{name}", b, dtype=bool)
    sign = "" if name in ("eq", "ne") else "su"[a.dtype.kind != "i"]
    return a.instruction(f"icmp {sign}{name}", b, dtype=bool)


def _bits(x: Value) -> Lanes:
    return x.view(f"u{x.itemsize}")


def _arithmetic(name: str, a: Value, b: Value) -> Value:
    """Which NaN it gives is open here, as it is in NumPy."""
    if a.dtype.kind == "b":
        return a.instruction("and" if name == "mul" else "or", b)
    return a.instruction(f"f{name}" if a.dtype.kind == "f" else name, b)


@fused_multiply_add.register
def _fma(a: Value, b: Any, c: Any) -> Value:
    x, y, z = _cast((a, b, c), [a.dtype] * 3)
    return x.intrinsic("fma", y, z)


def _quotient(a: Lanes, b: Lanes) -> Lanes:
    """Truncated, and 0 if `b` is. Processors divide vectors only of floats."""
    negates = (b == -1) & (a.dtype.kind == "i")
    safe: Lanes = np.where((b == 0) | negates, 1, b)
    if a.itemsize < 8:
        wide = a.astype(np.float64).instruction("fdiv", safe.astype(np.float64))
        quotient = wide.astype(a.dtype)
    else:
        quotient = a.instruction(f"{'su'[a.dtype.kind != 'i']}div", safe)
    return np.where(b == 0, 0, np.where(negates, -a, quotient))


def _fmod(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.kind == "f":
        raise Untraceable("the remainder of floats")
    return np.where(b == 0, 0, a - _quotient(a, b) * b)


def _floor_divide(a: Lanes, b: Lanes) -> Lanes:
    return _quotient(a, b) - ((_fmod(a, b) != 0) & ((a < 0) != (b < 0)))


def _shift(is_left: bool, a: Value, amount: Value) -> Lanes:
    last = 8 * a.itemsize - 1
    name = "shl" if is_left else "ashr" if a.dtype.kind == "i" else "lshr"
    shifted = a.instruction(name, np.minimum(_bits(amount), last))
    return shifted if name == "ashr" else np.where(_bits(amount) > last, 0, shifted)


def _extreme(wins: np.ufunc, a: Lanes, b: Lanes) -> Lanes:
    return np.where(wins(a, b) | (a != a) if a.dtype.kind == "f" else wins(a, b), a, b)


def _power_of_two(exponent: Lanes) -> Lanes:
    return ((exponent.astype(np.int64) + _BIAS) << _FRACTION_BITS).view(np.float64)


def _ldexp(x: Lanes, exponent: Lanes) -> Lanes:
    """A far exponent is taken in steps, of which only the last can round."""
    if x.dtype != np.float64:
        raise Untraceable("ldexp of f32")
    builder, least, exponent = x.builder, 1 - _BIAS, exponent.astype(np.int32)
    result = builder.variable(x * _power_of_two(exponent))
    with builder.when(((exponent < least) | (exponent > _BIAS)).is_any(), is_rare=True):
        for _ in range(2):
            down = np.where(exponent < least, np.int32(least + _FRACTION_BITS + 1), 0)
            step = np.where(exponent > _BIAS, _BIAS, down)
            x, exponent = x * _power_of_two(step), exponent - step
        result.set(x * _power_of_two(exponent.clip(least, _BIAS)))
    return result.get()


def _frexp(x: Lanes) -> tuple[Lanes, Lanes]:
    if x.dtype != np.float64:
        raise Untraceable("frexp of f32")
    is_tiny, is_ordinary = abs(x) < 2.0 ** (1 - _BIAS), np.isfinite(x) & (x != 0)
    normal: Lanes = np.where(is_tiny, x * 2.0**64, x)
    bits = normal.view(np.int64)
    exponent = (bits >> _FRACTION_BITS & 2 * _BIAS + 1) - (_BIAS - 1)
    fraction = (bits - (exponent << _FRACTION_BITS)).view(np.float64)
    exponent = np.where(is_tiny, exponent - 64, exponent).astype(np.int32)
    return np.where(is_ordinary, fraction, x), np.where(is_ordinary, exponent, 0)


def _nextafter(x: Lanes, toward: Lanes) -> Lanes:
    stepped: Lanes = np.where((x < toward) == (x > 0), _bits(x) + 1, _bits(x) - 1)
    least = np.copysign(np.finfo(x.dtype).smallest_subnormal, toward)
    moved = np.where(x == 0, least, stepped.view(x.dtype))
    return np.where((x < toward) | (x > toward), moved, np.where(x == toward, toward, x + toward))


def _elementary(ufunc: np.ufunc, x: Value) -> Value:
    if x.dtype != np.float64:
        raise Untraceable(f"{ufunc.__name__} of f32")
    builder, x = x.builder, x.spread(WARP)
    operand, result, words = (builder.scratch(size) for size in (8 * x.lanes, 8 * x.lanes, 40))
    builder.store(operand, x)
    for i, word in enumerate([operand, result, x.lanes, 8, 8]):
        builder.store(words + 8 * i, builder.cast(word, np.int64))
    data = builder.external(f"{ufunc.__name__} data")
    builder.call(builder.external(ufunc.__name__), words, words + 16, words + 24, data)
    return builder.load(result, np.float64, x.lanes)


def _sign_bit(x: Value) -> Any:
    return _bits(x).dtype.type(1 << 8 * x.itemsize - 1)


def _negative(x: Lanes) -> Lanes:
    return (_bits(x) ^ _sign_bit(x)).view(x.dtype) if x.dtype.kind == "f" else 0 - x


def _absolute(x: Lanes) -> Lanes:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else np.where(x < 0, -x, x)


def _instruction(name: str) -> Callable[..., Lanes]:
    return lambda a, b: a.instruction(name, b)


def _intrinsic(name: str) -> Callable[..., Lanes]:
    return lambda x, *others: x.intrinsic(name, *others)


_UFUNCS: dict[np.ufunc, Callable[..., Lanes]] = {
    **{ufunc: functools.partial(_compare, name) for ufunc, name in _COMPARISONS.items()},
    **{x: functools.partial(_elementary, x) for x in ELEMENTARY},
    np.add: functools.partial(_arithmetic, "add"),
    np.subtract: functools.partial(_arithmetic, "sub"),
    np.multiply: functools.partial(_arithmetic, "mul"),
    np.divide: functools.partial(_arithmetic, "div"),
    np.sqrt: _intrinsic("sqrt"),
    np.reciprocal: lambda x: 1 / x,
    np.floor_divide: _floor_divide,
    np.fmod: _fmod,
    np.remainder: lambda a, b: np.where(b == 0, 0, a - _floor_divide(a, b) * b),
    np.negative: _negative,
    np.absolute: _absolute,
    np.sign: lambda x: np.where(x > 0, 1, np.where(x < 0, -1, np.where(x == 0, 0, x))),
    np.bitwise_and: _instruction("and"),
    np.bitwise_or: _instruction("or"),
    np.bitwise_xor: _instruction("xor"),
    np.invert: lambda x: x ^ ~x.dtype.type(0),
    np.left_shift: functools.partial(_shift, True),
    np.right_shift: functools.partial(_shift, False),
    np.bitwise_count: lambda x: abs(x).intrinsic("ctpop"),
    np.minimum: functools.partial(_extreme, np.less),
    np.maximum: functools.partial(_extreme, np.greater),
    np.floor: _intrinsic("floor"),
    np.ceil: _intrinsic("ceil"),
    np.trunc: _intrinsic("trunc"),
    np.rint: _intrinsic("roundeven"),
    np.copysign: _intrinsic("copysign"),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.signbit: lambda x: _bits(x) & _sign_bit(x) != 0,
    np.frexp: _frexp,
    np.ldexp: _ldexp,
    np.nextafter: _nextafter,
}
for each in _UFUNCS.items():
    _ufunc(*each)
FUNCTIONS.update({np.where: _where, np.clip: Value.clip, np.count_nonzero: Value.any})
