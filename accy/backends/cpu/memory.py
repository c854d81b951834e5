"""LLVM for loads, stores and atomics.

Buffers may alias and masked lanes may point anywhere, so nothing is `noalias` or `inbounds`.
"""

from __future__ import annotations

from collections.abc import Sequence

from accy.backends.cpu.abi import CACHE_LINE
from accy.backends.cpu.builder import Builder, Value, Values, constant, mangle, spell
from accy.ir import Format, Kernel, Op, Shape, Var, i1, i32, i64, u8

_ORDERS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def _stored(format: Format) -> Format:
    return u8 if format is i1 else format


def address(b: Builder, buffer: Value, index: Value) -> Value:
    """A pointer to an element, or one for each lane of `index`."""
    # LLVM extends an index by its sign, and gathers twice as many lanes from 32-bit ones.
    index = b.resize(index, i32 if index.shape and i32.holds(index.format) else i64)
    text = f"getelementptr {spell(_stored(buffer.format))}, {buffer}, {index}"
    return b.emit(text, buffer.format, index.shape, is_pointer=True)


def find_lookups(kernel: Kernel) -> dict[Op, Sequence[Var]]:
    """The loads at a start plus an offset from a table, with those two.

    Added to the pointer one at a time, the start leaves the loop and the offset costs nothing.
    """
    makers = kernel.body.producers(nested=True)

    def is_made_by(var: Var, name: str) -> bool:
        return var.format is i64 and not var.shape and var in makers and makers[var].name == name

    loads = (op for op in kernel.body.walk() if op.name == "load")
    sums = {
        op: makers[op.operands[1]].operands for op in loads if is_made_by(op.operands[1], "add")
    }
    return {op: parts for op, parts in sums.items() if is_made_by(parts[1], "load")}


def _masked_name(verb: str, pointer: Value, shape: Shape) -> str:
    pointers = f"v{shape[0]}p0" if pointer.shape else "p0"
    return f"masked.{verb}.{mangle(_stored(pointer.format), shape)}.{pointers}"


def load(
    b: Builder,
    buffer: Value,
    index: Value,
    mask: Value | None = None,
    other: Value | None = None,
    *,
    shape: Shape = (),
) -> Value:
    format = _stored(buffer.format)
    pointer = address(b, buffer, index)
    fallback = constant(format, 0, shape) if other is None else other
    fallback = b.resize(fallback, u8) if buffer.format is i1 else fallback

    def masked(flags: Value) -> Values:
        name = _masked_name("gather" if pointer.shape else "load", pointer, shape)
        arguments = pointer, constant(i32, format.nbytes), flags, fallback
        return [b.emit(b.call_text(fallback.type, name, arguments), format, shape)]

    def whole() -> Values:
        if pointer.shape:
            return masked(constant(i1, True, shape))
        return [b.emit(f"load {fallback.type}, {pointer}, align {format.nbytes}", format, shape)]

    if mask is None or mask.bits == 1:
        (loaded,) = whole()
    elif not mask.shape:
        (loaded,) = b.branch(mask, whole, lambda: [fallback])
    elif pointer.shape or b.target.masks_natively(format):
        (loaded,) = masked(mask)
    else:
        (loaded,) = b.branch(b.all(mask), whole, lambda: masked(mask), is_likely=True)
    return b.compare("ne", loaded, 0) if buffer.format is i1 else loaded


def prefetch(b: Builder, buffer: Value, index: Value, lanes: int, ahead: Value) -> None:
    """Fetch what lies `ahead` bytes past these lanes. No address can make that fault."""
    far = b.offset(address(b, buffer, index), ahead)
    for line in range(0, lanes * buffer.format.nbytes, CACHE_LINE):
        fetch_line(b, b.offset(far, line), level=1)


def fetch_line(b: Builder, pointer: Value, level: int) -> None:
    """Start to bring a line into the cache of this level."""
    to_read, locality, data = (constant(i32, number) for number in (0, 4 - level, 1))
    b.perform(b.call_text("void", "prefetch.p0", (pointer, to_read, locality, data)))


def _opaque(b: Builder, mask: Value) -> Value:
    """`mask`, hidden from LLVM 22. If it finds that an AVX-512 store which narrows its lanes has
    only one enabled, it stores that lane at its old width, over the elements after it."""
    one = b.emit('call i32 asm "", "=r,0"(i32 1) memory(none)', i32)
    return b.both(mask, b.splat(b.compare("ne", one, 0), mask.shape))


def store(b: Builder, buffer: Value, index: Value, value: Value, mask: Value | None = None) -> None:
    pointer = address(b, buffer, index)
    value = b.resize(value, u8) if value.format is i1 else value
    alignment = value.format.nbytes

    def masked(flags: Value) -> Values:
        may_narrow = value.format.is_integer or value.format.is_narrow
        if b.target.has_mask_registers and may_narrow and not pointer.shape:
            flags = _opaque(b, flags)
        name = _masked_name("scatter" if pointer.shape else "store", pointer, value.shape)
        b.perform(b.call_text("void", name, (value, pointer, constant(i32, alignment), flags)))
        return ()

    def whole() -> Values:
        if pointer.shape:
            return masked(constant(i1, True, value.shape))
        b.perform(f"store {value}, {pointer}, align {alignment}")
        return ()

    if mask is None or mask.bits == 1:
        whole()
    elif not mask.shape:
        b.branch(mask, whole)
    elif pointer.shape or b.target.has_mask_registers:
        masked(mask)
    else:  # AVX2 has a masked store, but it is many times slower on AMD's processors
        b.branch(b.all(mask), whole, lambda: masked(mask), is_likely=True)


def atomic(
    b: Builder,
    buffer: Value,
    index: Value,
    value: Value,
    expected: Value | None = None,
    *,
    kind: str,
    order: str,
) -> Value:
    pointer, format, ordering = address(b, buffer, index), buffer.format, _ORDERS[order]
    if expected is not None:
        old, new = (b.bitcast(each, format.unsigned) for each in (expected, value))
        on_failure = "acquire" if order in ("acquire", "acq_rel") else "monotonic"
        pair = b.emit(f"cmpxchg {pointer}, {old}, {new} {ordering} {on_failure}", format)
        held = b.emit(f"extractvalue {{{old.type}, i1}} {pair.name}, 0", old.format)
        return b.bitcast(held, format)
    operation = {"exchange": "xchg", "add": "fadd" if format.is_float else "add"}.get(kind, kind)
    if kind in ("min", "max") and not format.is_signed:
        operation = f"u{kind}"
    return b.emit(f"atomicrmw {operation} {pointer}, {value} {ordering}", format)


def atomic_load(b: Builder, buffer: Value, index: Value, *, order: str) -> Value:
    pointer, format = address(b, buffer, index), buffer.format
    text = f"load atomic {spell(format)}, {pointer} {_ORDERS[order]}, align {format.nbytes}"
    return b.emit(text, format)
