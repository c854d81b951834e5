"""Regions as labels and branches, and the table of all ops.

Code is laid out in the order of the source, so lanes that part meet again at a later address.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from accy.backends.ptx import atomics, conversions, memory, messages, scalars, values, warps
from accy.backends.ptx.native import is_native
from accy.backends.ptx.writer import Row, Writer, bank, parts, value_type
from accy.expand import is_core
from accy.ir import AccyError, Op, Region, Var


def write_region(out: Writer, region: Region) -> None:
    for op in region.ops:
        if op.name not in ROWS or not (is_core(op) or is_native(op, out.target)):
            form = f"{op.name} on {op.operands[0].format}" if op.operands else op.name
            message = f"PTX has no {form} like this for {out.target.name}; expand it first"
            raise AccyError("unsupported", message, op.source)
        out.locate(op.source)
        try:
            lanes = ROWS[op.name](out, op)
        except AccyError as error:
            raise error.at(op.source) from None
        if lanes is not None:
            out.values[op.result] = lanes


class _Carried:
    """Registers that several paths assign. Pairs of halves stay packed, as `mma` wants them."""

    def __init__(self, out: Writer, vars: Sequence[Var]) -> None:
        self.out = out
        self.banks = ["b32" if _is_packed(var) else bank(var.format) for var in vars]
        counts = [var.size // (2 if _is_packed(var) else 1) for var in vars]
        self.registers = [
            [out.new(each) for _ in range(count)]
            for each, count in zip(self.banks, counts, strict=True)
        ]

    def bind(self, vars: Sequence[Var]) -> None:
        for var, registers in zip(vars, self.registers, strict=True):
            self.out.values[var] = parts(registers, var.format) if _is_packed(var) else registers

    def assign(self, vars: Sequence[Var]) -> None:
        """A parallel move: a register that is both a source and a target is saved first."""
        out = self.out
        targets = {register for registers in self.registers for register in registers}
        moves = []
        for var, each, registers in zip(vars, self.banks, self.registers, strict=True):
            sources = out.pack(out.values[var], var.format) if _is_packed(var) else out.lanes(var)
            for to, source in zip(registers, sources, strict=True):
                if to != source:
                    saved = out.copy(each, source) if source in targets else source
                    moves.append((each, to, saved))
        for each, to, source in moves:
            out.emit(f"mov.{each}", to, source)


def _is_packed(var: Var) -> bool:
    return bank(var.format) == "b16" and bool(var.shape) and var.shape[0] % 2 == 0


@contextmanager
def _own_mask(out: Writer, op: Op) -> Iterator[str | None]:
    """A register with the active lanes inside `op`, if any op inside it needs them.

    PTX's `activemask` says only which lanes happen to run together, so the lanes vote instead.
    """
    outer = out.active_mask
    inside = (each.name for region in op.regions for each in region.walk())
    if outer and "active_mask" in inside:
        out.active_mask = out.copy("b32", outer)
        yield out.active_mask
        out.active_mask = outer
    else:
        yield None


def _narrow(out: Writer, mask: str | None, predicate: str) -> None:
    if mask:
        out.emit("vote.sync.ballot.b32", mask, predicate, mask)


def _if(out: Writer, op: Op) -> None:
    predicate, *operands = op.operands
    results = _Carried(out, op.results)
    first, second = op.regions
    otherwise, end = out.label("else"), out.label("end")

    def branch(region: Region) -> None:
        out.values.update(zip(region.params, [out.values[var] for var in operands], strict=True))
        write_region(out, region)
        results.assign(region.yields)

    outer, taken = out.active_mask, out.scalar(predicate)
    has_else = bool(second.ops or op.results)
    with _own_mask(out, op) as mask:
        _narrow(out, mask, taken)
        out.emit("bra", otherwise if has_else else end, guard=f"!{taken}")
        branch(first)
        if has_else:
            out.emit("bra", end)
            out.place(otherwise)
            if mask:
                out.emit("xor.b32", mask, mask, outer)
            branch(second)
    out.place(end)
    results.bind(op.results)


def _while(out: Writer, op: Op) -> None:
    test, body = op.regions
    carried = _Carried(out, op.operands)
    carried.assign(op.operands)
    for vars in (test.params, body.params, op.results):
        carried.bind(vars)
    again, end = out.label("while"), out.label("end")
    with _own_mask(out, op) as mask:
        out.place(again)
        write_region(out, test)
        goes_on = out.scalar(test.yields[0])
        out.locate(op.source)
        _narrow(out, mask, goes_on)
        out.emit("bra", end, guard=f"!{goes_on}")
        write_region(out, body)
        out.locate(op.source)
        carried.assign(body.yields)
        out.emit("bra", again)
    out.place(end)


def _for(out: Writer, op: Op) -> None:
    (body,) = op.regions
    format, type = op.operands[0].format, value_type(op.operands[0].format)
    lower, upper, step = map(out.scalar, op.operands[:3])
    carried = _Carried(out, op.results)
    carried.assign(op.operands[3:])
    carried.bind(body.params[1:])
    carried.bind(op.results)
    counter = out.copy(bank(format), lower)
    out.values[body.params[0]] = [counter]
    enters = out.test("lt", type, lower, upper)
    if out.integers.get(op.operands[2], 0) <= 0:
        enters = out.compute("pred", "and.pred", enters, out.test("gt", type, step, 0))
    again, end = out.label("for"), out.label("end")
    with _own_mask(out, op) as mask:
        _narrow(out, mask, enters)
        out.emit("bra", end, guard=f"!{enters}")
        out.place(again)
        write_region(out, body)
        out.locate(op.source)
        carried.assign(body.yields)
        goes_on = _advance(out, op, counter, upper, step)
        _narrow(out, mask, goes_on)
        out.emit("bra", again, guard=goes_on)
    out.place(end)


def _advance(out: Writer, op: Op, counter: str, upper: str, step: str) -> str:
    """Step the counter, and say whether another trip follows."""
    format, type = op.operands[0].format, value_type(op.operands[0].format)
    most = [out.integers.get(var, format.max) for var in op.operands[1:3]]
    if sum(most) - 1 <= format.max:
        out.emit(f"add.{type}", counter, counter, step)
        return out.test("lt", type, counter, upper)
    # The sum might wrap, but the distance left is exact as an unsigned number.
    unsigned = value_type(format.unsigned)
    left = out.compute(bank(format), f"sub.{unsigned}", upper, counter)
    out.emit(f"add.{type}", counter, counter, step)
    return out.test("gt", unsigned, left, step)


ROWS: dict[str, Row] = {
    **values.ROWS,
    **scalars.ROWS,
    **conversions.ROWS,
    **memory.ROWS,
    **atomics.ROWS,
    **warps.ROWS,
    **messages.ROWS,
    "if": _if,
    "while": _while,
    "for": _for,
}
