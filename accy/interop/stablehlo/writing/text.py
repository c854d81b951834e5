"""MLIR's spelling of types, values and ops. Ops are in the generic form, which never changes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from accy.interop.stablehlo.syntax import format_name
from accy.ir import Constant, Op, Program, Region, Var, i1


def array(numbers: Iterable[int]) -> str:
    listed = _joined(numbers)
    return f"array<i64: {listed}>" if listed else "array<i64>"


def record(kind: str, **fields: int | Iterable[int]) -> str:
    """One of StableHLO's attributes of dimension numbers."""
    spelled = (f"{key} = {x if isinstance(x, int) else list(x)}" for key, x in fields.items())
    return f"#stablehlo.{kind}<{_joined(spelled)}>"


def module(program: Program) -> str:
    """For a program of constants and of StableHLO's ops, whose attributes are text already."""
    count, body = itertools.count(), program.body
    names: dict[Var, str] = defaultdict(lambda: f"%{next(count)}")
    names.update((var, f"%arg{at}") for at, var in enumerate(body.params))
    params = (
        f"{names[var]}: {_type(var)} {{jax.arg_info = {_string(port.name)}}}"
        for var, port in zip(body.params, program.inputs, strict=True)
    )
    lines = (
        f"module @{_string(program.name or 'program')} {{",
        f"  func.func public @main({_joined(params)}) -> ({types_of(body.yields)}) {{",
        *(f"    {line}" for line in _block(body, names, "func.return")),
        "  }",
        "}",
    )
    return "\n".join(lines) + "\n"


def _block(region: Region, names: dict[Var, str], end: str) -> Iterator[str]:
    for op in region.ops:
        yield from _op(op, names)
    yield f'"{end}"({_joined(names[x] for x in region.yields)}) : ({types_of(region.yields)}) -> ()'


def _op(op: Op, names: dict[Var, str]) -> Iterator[str]:
    results = _joined(names[var] for var in op.results)
    if op.name == "constant":
        value = _dense(op.attrs["value"])
        yield f"{results} = stablehlo.constant dense<{value}> : {_type(op.result)}"
        return
    line = f'{results} = "{op.name}"({_joined(names[var] for var in op.operands)})'
    for at, region in enumerate(op.regions):
        yield "}, {" if at else f"{line} ({{"
        if region.params:
            yield f"^body({_joined(f'{names[var]}: {_type(var)}' for var in region.params)}):"
        yield from (f"  {inner}" for inner in _block(region, names, "stablehlo.return"))
        line = "})"
    if op.attrs:
        line += f" {{{_joined(f'{key} = {value}' for key, value in op.attrs.items())}}}"
    returned = types_of(op.results) if len(op.results) == 1 else f"({types_of(op.results)})"
    yield f"{line} : ({types_of(op.operands)}) -> {returned}"


def _dense(value: Constant) -> str:
    format = value.type.format
    if value.type.size == 0:
        return ""
    if format is i1:  # whose packing in hexadecimal differs between versions of MLIR
        return str(bool(value.bits) if value.is_uniform else value.array.tolist()).lower()
    if not value.is_uniform:
        return f'"0x{value.data.hex().upper()}"'
    number = value.array.flat[0]
    if not format.is_float:
        return str(number)
    with np.errstate(invalid="ignore"):
        number = float(number)
    if not math.isfinite(number):
        return f"0x{value.bits:X}"
    digits, mark, exponent = repr(number).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{mark}{exponent}"


def _string(text: str) -> str:
    plain = set(range(ord(" "), ord("~") + 1)) - set(b'"\\')
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:02X}" for byte in data) + '"'


def _type(var: Var) -> str:
    return f"tensor<{''.join(f'{extent}x' for extent in var.shape)}{format_name(var.format)}>"


def types_of(vars: Iterable[Var]) -> str:
    return _joined(map(_type, vars))


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
