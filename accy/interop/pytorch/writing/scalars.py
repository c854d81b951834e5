"""Constants and elementwise ops, with guards where PyTorch raises an error or defines no result."""

import math
from functools import partial

import numpy as np

from accy.interop.pytorch.writing.code import Code, Rule, dtype, is_storage_only, literal, number_of
from accy.ir import Constant, Format, Op, Type, f8e4m3, i1

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_METHODS = (
    "abs ceil cos erf exp exp2 expm1 floor isnan log log1p log2 rsqrt sin sqrt tan tanh trunc"
)
_MOST_INLINE = 16


def _constant(code: Code, op: Op) -> str:
    value: Constant = op.attrs["value"]
    format, number = value.type.format, number_of(value)
    if number is not None and not is_storage_only(format):
        return code.full(op.result, number)
    array = np.frombuffer(value.data, format.dtype)
    with np.errstate(invalid="ignore"):
        is_plain = not is_storage_only(format) and (not format.is_float or np.isfinite(array).all())
    held = format if is_plain else format.signed
    items = array.view(held.dtype).reshape(() if value.is_uniform else value.type.shape).tolist()
    text = f"torch.tensor({items}, dtype={dtype(held)})" + f".view({dtype(format)})" * (
        not is_plain
    )
    if value.is_uniform:
        return f"{text}.expand({code.shape(value.type.shape)})"
    if array.size <= _MOST_INLINE:
        return text
    code.constants.append(f"c{len(code.constants)} = {text}")
    return f"c{len(code.constants) - 1}"


def _pair(code: Code, op: Op) -> tuple[str, str]:
    """The last two operands. At most one is a Python number, since the other gives the dtype."""
    a, b = op.operands[-2:]
    return code.scalar(a) if code.scalar(b) == code[b] else code[a], code.scalar(b)


def _operator(code: Code, op: Op, *_: str) -> str:
    a, b = _pair(code, op)
    a = f"({a})" if op.name == "pow" and a.startswith("-") else a
    return f"{a} {_OPERATORS[op.name]} {b}"


def _method(name: str, code: Code, op: Op, x: str, *others: str) -> str:
    return f"{x}.{name}({', '.join(others)})"


def _with_scalar(name: str, code: Code, op: Op, x: str, _: str) -> str:
    return f"{x}.{name}({code.scalar(op.operands[1])})"


def _divide(code: Code, op: Op, x: str, y: str) -> str:
    """Among integers, a zero divisor is an error and MIN / -1 may trap. MIN / 1 is right."""
    format, divisor = op.result.format, op.operands[1]
    if format.is_float:
        return _operator(code, op) if op.name == "div" else _with_scalar("fmod", code, op, x, y)
    call = '{}.div({}, rounding_mode="trunc")' if op.name == "div" else "{}.fmod({})"
    if code.number(divisor) not in (None, 0, -1):
        return call.format(x, code.scalar(divisor))
    is_open = (
        f"({y} == 0) | ({x} == {format.min}) & ({y} == -1)" if format.is_signed else f"{y} == 0"
    )
    safe = code.let(f"torch.where({is_open}, 1, {y})")
    by_zero = x if op.name == "rem" else -1 if format.is_signed else format.max
    return f"torch.where({y} == 0, {by_zero}, {call.format(x, safe)})"


def _shift(code: Code, op: Op, x: str, amount: str) -> str:
    format, fixed = op.result.format, code.number(op.operands[1])
    last, is_inside = format.bits - 1, ""
    if fixed is not None and 0 <= fixed <= last:
        amount = str(fixed)
    else:
        is_inside = code.let(f"({amount} >= 0) & ({amount} <= {last})")
        amount = code.let(f"torch.where({is_inside}, {amount}, {last})")
    shifted = f"{x} {'<<' if op.name == 'shl' else '>>'} {amount}"
    if op.name == "ushr" and format.is_signed:
        # Each copy of the sign bit that was shifted in is cleared.
        shifted = f"({shifted}) ^ (({x} & {format.min}) >> {amount} << 1)"
    keeps_sign = op.name == "shr" and format.is_signed
    return f"torch.where({is_inside}, {shifted}, 0)" if is_inside and not keeps_sign else shifted


def _extreme(code: Code, op: Op, a: str, b: str) -> str:
    format = op.result.format
    if op.name in ("minimum", "maximum") and format is not i1:
        for x, bound in (a, code.number(op.operands[1])), (b, code.number(op.operands[0])):
            if str(bound) in ("0", "0.0") and op.name == "maximum":
                return f"{x}.relu()"
            if bound is not None and not math.isnan(bound):
                return f"{x}.clamp({'min' if op.name == 'maximum' else 'max'}={literal(bound)})"
    return f"torch.{op.name}({a}, {b})"


def _round(code: Code, op: Op, x: str) -> str:
    whole = code.let(f"{x}.trunc()")
    return f"torch.where(({x} - {whole}).abs() >= 0.5, {whole} + {x}.sign(), {whole})"


def _select(code: Code, op: Op, predicate: str, *_: str) -> str:
    return "torch.where({}, {}, {})".format(predicate, *_pair(code, op))


def _convert(code: Code, op: Op, x: str) -> str:
    source: Format = op.operands[0].format
    to: Format = op.attrs["to"]
    if source.is_float and to.is_integer:
        # As in C++, a NaN or a value out of range has no defined result.
        x = code.let(f"{x}.float()") if source.is_narrow else x
        low, high = code.let(f"{x} <= {float(to.min)}"), code.let(f"{x} >= {float(to.max + 1)}")
        inside = code.let(f"{x}.masked_fill({low} | {high} | {x}.isnan(), 0).to({dtype(to)})")
        return f"{inside}.masked_fill({low}, {to.min}).masked_fill({high}, {to.max})"
    converted = f"{x}.to({dtype(to)})"
    if op.attrs["saturate"] and to is not f8e4m3:  # which always saturates
        return f"{converted}.clamp({to.min}, {to.max})"
    return converted


def _iota(code: Code, op: Op) -> str:
    type: Type = op.attrs["type"]
    axis = op.attrs["axis"]
    positions = f"torch.arange({code.size(type.shape[axis])}).to({dtype(type.format)})"
    if type.rank == 1:
        return positions
    index = ", ".join(":" if at == axis else "None" for at in range(type.rank))
    return f"{positions}[{index}].expand({code.shape(type.shape)})"


RULES: dict[str, Rule] = {
    **dict.fromkeys(_OPERATORS, _operator),
    **{name: partial(_method, name) for name in (*_METHODS.split(), "atan2", "copysign")},
    **dict.fromkeys(("div", "rem"), _divide),
    **dict.fromkeys(("shl", "shr", "ushr"), _shift),
    **dict.fromkeys(("minimum", "maximum", "fmin", "fmax"), _extreme),
    "bitcast": lambda code, op, x: f"{x}.view({dtype(op.result.format)})",
    "constant": _constant,
    "convert": _convert,
    "iota": _iota,
    "neg": lambda code, op, x: f"-{x}",
    "not": lambda code, op, x: f"~{x}",
    "round": _round,
    "round_even": partial(_method, "round"),
    "select": _select,
}
