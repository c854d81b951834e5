"""`assert` and `print`, as calls to the driver's system functions. Text is stored as bytes."""

from __future__ import annotations

from collections.abc import Sequence

from accy import limits
from accy.backends.ptx.symbols import identifier
from accy.backends.ptx.writer import Row, Writer, braces, value_type
from accy.ir import AccyError, Op, Source, Var
from accy.ir.kernel_ops import PRINTF_FLOATS

_PROTOTYPES = {
    "vprintf": ".extern .func (.param .b32 status) vprintf(.param .b64 text, .param .b64 values);",
    "__assertfail": ".extern .func __assertfail(.param .b64 message, .param .b64 file, "
    ".param .b32 line, .param .b64 function, .param .b64 character_size);",
}


def _string(out: Writer, text: str) -> str:
    """The generic address of `text` as a C string."""
    data = text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"
    declarations = out.module.declarations
    symbol = identifier("text", str(len(declarations)) + "_")
    declarations.append(f".global .align 1 .b8 {symbol}[{len(data)}] = {braces(data)};")
    return out.compute("b64", "cvta.global.u64", out.compute("b64", "mov.u64", symbol))


def _call(out: Writer, function: str, arguments: Sequence[tuple[str, str]], returns: bool) -> None:
    if _PROTOTYPES[function] not in out.module.declarations:
        out.module.declarations.append(_PROTOTYPES[function])
    names = [f"$argument{i}" for i in range(len(arguments))]
    out.lines.append("\t{")
    for name, (type, register) in zip(names, arguments, strict=True):
        out.emit(f".param .{type}", name)
        out.emit(f"st.param.{type}", f"[{name}]", register)
    if returns:
        out.emit(".param .b32", "$status")
    out.emit("call", *["($status)"] * returns, function, f"({', '.join(names)})")
    out.lines.append("\t}")


def _assert(out: Writer, op: Op) -> None:
    holds = out.label("holds")
    out.emit("bra", holds, guard=out.scalar(op.operands[0]))
    source = op.source or Source("", 0)
    arguments = [
        ("b64", _string(out, op.attrs["message"])),
        ("b64", _string(out, source.file)),
        ("b32", out.copy("b32", source.line)),
        ("b64", _string(out, out.name)),
        ("b64", out.copy("b64", 1)),
    ]
    _call(out, "__assertfail", arguments, returns=False)
    out.place(holds)


def _eight_bytes(out: Writer, var: Var) -> str:
    type, x = value_type(var.format), out.scalar(var)
    return x if var.format.bits == 64 else out.compute("b64", f"cvt.{type[0]}64.{type}", x)


def _print(out: Writer, op: Op) -> None:
    if len(op.operands) > limits.PRINTED_VALUES:
        message = f"a GPU prints at most {limits.PRINTED_VALUES} values in a line"
        raise AccyError("unsupported", message)
    symbol = identifier("printed", f"local{len(out.declarations)}")
    out.declarations.append(f".local .align 8 .b64 {symbol}[{max(1, len(op.operands))}];")
    values = out.compute("b64", "mov.u64", symbol)
    text, *pieces = (piece.replace("%", "%%") for piece in op.attrs["pieces"])
    for i, (var, piece) in enumerate(zip(op.operands, pieces, strict=True)):
        out.emit("st.local.b64", f"[{values}+{8 * i}]", _eight_bytes(out, var))
        text += PRINTF_FLOATS.get(var.format, "%lld" if var.format.is_signed else "%llu") + piece
    pointers = _string(out, text + "\n"), out.compute("b64", "cvta.local.u64", values)
    _call(out, "vprintf", [("b64", pointer) for pointer in pointers], returns=True)


ROWS: dict[str, Row] = {"assert": _assert, "print": _print}
