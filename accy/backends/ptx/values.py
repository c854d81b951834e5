"""Constants, ids and vector ops. Rearranging a vector only renames its lanes."""

from __future__ import annotations

from accy.backends.ptx.writer import Lanes, Row, Writer, bank
from accy.ir import Op, i1

_IDS = {"thread_id": "%tid", "block_id": "%ctaid", "block_size": "%ntid", "grid_size": "%nctaid"}


def _constant(out: Writer, op: Op) -> Lanes:
    format, value = op.result.format, op.attrs["value"]
    held = value.array if format.is_integer else value.array.view(format.unsigned.dtype)
    numbers = held.ravel().tolist()
    if not format.is_float and value.is_uniform:
        out.integers[op.result] = numbers[0]

    def register(number: int) -> str:
        if format is i1:
            return out.test("ne", "u32", number, 0)
        if format.is_float or abs(number) >= 2**31:
            return out.copy(bank(format), f"0x{number % 2**format.bits:0{2 * format.nbytes}X}")
        return out.copy(bank(format), number)

    registers = {number: register(number) for number in dict.fromkeys(numbers)}
    return [registers[number] for number in numbers]


def _id(out: Writer, op: Op) -> Lanes:
    return [out.compute("b32", "mov.u32", f"{_IDS[op.name]}.{op.attrs['axis']}")]


def _splat(out: Writer, op: Op) -> Lanes:
    return [*out.values[op.operands[0]]] * int(op.attrs["lanes"])


def _pack(out: Writer, op: Op) -> Lanes:
    return [lane for var in op.operands for lane in out.values[var]]


def _extract(out: Writer, op: Op) -> Lanes:
    return [out.values[op.operands[0]][op.attrs["lane"]]]


def _insert(out: Writer, op: Op) -> Lanes:
    *lanes, inserted = _pack(out, op)
    lanes[op.attrs["lane"]] = inserted
    return lanes


def _permute(out: Writer, op: Op) -> Lanes:
    lanes = _pack(out, op)
    return [lanes[i] for i in op.attrs["lanes"]]


ROWS: dict[str, Row] = {
    **dict.fromkeys(_IDS, _id),
    "constant": _constant,
    "splat": _splat,
    "pack": _pack,
    "extract": _extract,
    "insert": _insert,
    "permute": _permute,
}
