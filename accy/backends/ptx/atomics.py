"""Atomics, fences and the block's barrier.

An atomic's `order` is defined as a device fence beside it. PTX's own `.acquire` and `.release`
order less than that, so the atomics are relaxed and the fences are written out.
"""

from __future__ import annotations

from accy.backends.ptx.memory import addresses, space
from accy.backends.ptx.scalars import wrap
from accy.backends.ptx.writer import Lanes, Row, Writer, bank, memory_type, value_type
from accy.ir import Format, Op, Region

_SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}
_ACQUIRES = ("acquire", "acq_rel")
_RELEASES = ("release", "acq_rel")


def find_reductions(body: Region) -> set[Op]:
    """The atomics that can be `red`, which gives no result and which no fence acquires through."""
    ops = list(body.walk())
    used = {var for op in ops for var in op.operands}
    used.update(var for op in ops for region in op.regions for var in region.yields)
    found: set[Op] = set()

    def visit(region: Region, fence_follows: bool) -> None:
        for op in reversed(region.ops):
            has_fence = _has_fence(op)
            for inner in op.regions:
                visit(inner, fence_follows or (has_fence and op.name != "if"))
            if _has_red_form(op) and op.result not in used and not fence_follows:
                found.add(op)
            fence_follows |= has_fence

    if any(op.name == "atomic" for op in ops):
        visit(body, fence_follows=False)
    return found


def _has_red_form(op: Op) -> bool:
    combines = op.name == "atomic" and op.attrs["kind"] not in ("exchange", "cas")
    return combines and op.attrs["order"] not in _ACQUIRES


def _has_fence(op: Op) -> bool:
    is_fence = op.name == "fence" or op.attrs.get("order", "relaxed") != "relaxed"
    return is_fence or any(_has_fence(inner) for region in op.regions for inner in region.ops)


def _operation(kind: str, format: Format) -> str:
    if kind == "add" and format.is_float:
        return f"add{'.noftz' * format.is_narrow}.{format}"
    if kind in ("add", "min", "max"):
        return f"{kind}.{value_type(format.unsigned if kind == 'add' else format)}"
    return f"{'exch' if kind == 'exchange' else kind}.b{format.bits}"


def _fence_if(out: Writer, op: Op, orders: tuple[str, ...]) -> None:
    if op.attrs["order"] in orders:
        out.emit("fence.acq_rel.gpu")


def _atomic(out: Writer, op: Op) -> Lanes | None:
    buffer, index, *given = op.operands
    format = buffer.format
    (address,) = addresses(out, buffer, index)
    operands = [out.scalar(var) for var in reversed(given)]  # `cas` takes the expected value first
    is_short = format.is_integer and format.bits == 16
    if is_short:
        operands = [out.compute("b16", "cvt.u16.u32", x) for x in operands]
    suffix = f"relaxed.gpu.{space(buffer)}.{_operation(op.attrs['kind'], format)}"
    _fence_if(out, op, _RELEASES)
    if op in out.reductions:
        out.emit(f"red.{suffix}", address, *operands)
        return None
    before = out.compute(f"b{format.bits}", f"atom.{suffix}", address, *operands)
    _fence_if(out, op, _ACQUIRES)
    return [wrap(out, format, before) if is_short else before]


def _atomic_load(out: Writer, op: Op) -> Lanes:
    buffer, index = op.operands
    opcode = f"ld.relaxed.gpu.{space(buffer)}.{memory_type(buffer.format)}"
    value = out.compute(bank(buffer.format), opcode, *addresses(out, buffer, index))
    _fence_if(out, op, _ACQUIRES)
    return [value]


ROWS: dict[str, Row] = {
    "atomic": _atomic,
    "atomic_load": _atomic_load,
    "fence": lambda out, op: out.emit(f"fence.sc.{_SCOPES[op.attrs['scope']]}"),
    "barrier": lambda out, op: out.emit("bar.sync", 0),
}
