"""The elementwise functions. They work alike on the values of every language."""

from __future__ import annotations

from accy.ir import Number, Rounding
from accy.tracing.value import V, apply


def add(a: V | Number, b: V | Number, *, rounding: Rounding = "nearest_even") -> V:
    return apply("add", a, b, rounding=rounding)


def sub(a: V | Number, b: V | Number, *, rounding: Rounding = "nearest_even") -> V:
    return apply("sub", a, b, rounding=rounding)


def mul(a: V | Number, b: V | Number, *, rounding: Rounding = "nearest_even") -> V:
    return apply("mul", a, b, rounding=rounding)


def div(a: V | Number, b: V | Number, *, rounding: Rounding = "nearest_even") -> V:
    """On integers it truncates, and a zero divisor gives all ones."""
    return apply("div", a, b, rounding=rounding)


def sqrt(x: V, *, rounding: Rounding = "nearest_even") -> V:
    return apply("sqrt", x, rounding=rounding)


def fma(a: V | Number, b: V | Number, c: V | Number, *, rounding: Rounding = "nearest_even") -> V:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c, rounding=rounding)


def rem(a: V | Number, b: V | Number) -> V:
    """The remainder with the sign of `a`, as C's `%` and `fmod` give it."""
    return apply("rem", a, b)


def neg(x: V) -> V:
    return apply("neg", x)


def abs(x: V) -> V:
    return apply("abs", x)


def copysign(magnitude: V | Number, sign: V | Number) -> V:
    return apply("copysign", magnitude, sign)


def floor(x: V) -> V:
    return apply("floor", x)


def ceil(x: V) -> V:
    return apply("ceil", x)


def trunc(x: V) -> V:
    return apply("trunc", x)


def round(x: V) -> V:
    """To the nearest integer, with halves away from zero."""
    return apply("round", x)


def round_even(x: V) -> V:
    """To the nearest integer, with halves to the even one."""
    return apply("round_even", x)


def fmin(a: V | Number, b: V | Number) -> V:
    """The lesser, ignoring a NaN."""
    return apply("fmin", a, b)


def fmax(a: V | Number, b: V | Number) -> V:
    """The greater, ignoring a NaN."""
    return apply("fmax", a, b)


def minimum(a: V | Number, b: V | Number) -> V:
    """The lesser, or NaN if either is."""
    return apply("minimum", a, b)


def maximum(a: V | Number, b: V | Number) -> V:
    """The greater, or NaN if either is."""
    return apply("maximum", a, b)


def eq(a: V | Number, b: V | Number) -> V:
    return apply("eq", a, b)


def ne(a: V | Number, b: V | Number) -> V:
    return apply("ne", a, b)


def lt(a: V | Number, b: V | Number) -> V:
    return apply("lt", a, b)


def le(a: V | Number, b: V | Number) -> V:
    return apply("le", a, b)


def gt(a: V | Number, b: V | Number) -> V:
    return apply("gt", a, b)


def ge(a: V | Number, b: V | Number) -> V:
    return apply("ge", a, b)


def ult(a: V | Number, b: V | Number) -> V:
    return apply("ult", a, b)


def ule(a: V | Number, b: V | Number) -> V:
    return apply("ule", a, b)


def ugt(a: V | Number, b: V | Number) -> V:
    return apply("ugt", a, b)


def uge(a: V | Number, b: V | Number) -> V:
    return apply("uge", a, b)


def isnan(x: V) -> V:
    return apply("isnan", x)


def select(predicate: V | bool, if_true: V | Number, if_false: V | Number) -> V:
    """Both sides are evaluated. Two Python numbers give f32, i32 or i1."""
    return apply("select", predicate, if_true, if_false)


def tf32_round(x: V) -> V:
    """To 10 fraction bits, with ties away from zero."""
    return apply("tf32_round", x)


def exp(x: V) -> V:
    return apply("exp", x)


def exp2(x: V) -> V:
    return apply("exp2", x)


def expm1(x: V) -> V:
    return apply("expm1", x)


def log(x: V) -> V:
    return apply("log", x)


def log2(x: V) -> V:
    return apply("log2", x)


def log1p(x: V) -> V:
    return apply("log1p", x)


def tanh(x: V) -> V:
    return apply("tanh", x)


def erf(x: V) -> V:
    return apply("erf", x)


def sin(x: V) -> V:
    return apply("sin", x)


def cos(x: V) -> V:
    return apply("cos", x)


def tan(x: V) -> V:
    return apply("tan", x)


def rsqrt(x: V) -> V:
    return apply("rsqrt", x)


def pow(base: V | Number, exponent: V | Number) -> V:
    return apply("pow", base, exponent)


def atan2(y: V | Number, x: V | Number) -> V:
    return apply("atan2", y, x)


def shl(x: V | Number, amount: V | Number) -> V:
    return apply("shl", x, amount)


def shr(x: V | Number, amount: V | Number) -> V:
    """Shifts in the sign of a signed format, and zeros otherwise."""
    return apply("shr", x, amount)


def ushr(x: V | Number, amount: V | Number) -> V:
    """Shifts in zeros."""
    return apply("ushr", x, amount)


def and_(a: V | Number, b: V | Number) -> V:
    return apply("and", a, b)


def or_(a: V | Number, b: V | Number) -> V:
    return apply("or", a, b)


def xor(a: V | Number, b: V | Number) -> V:
    return apply("xor", a, b)


def not_(x: V) -> V:
    return apply("not", x)


def popcount(x: V) -> V:
    return apply("popcount", x)


def clz(x: V) -> V:
    """The number of leading zero bits."""
    return apply("clz", x)


def umulhi(a: V | Number, b: V | Number) -> V:
    """The high half of the product, with both read as unsigned."""
    return apply("umulhi", a, b)
