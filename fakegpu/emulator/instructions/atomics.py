"""Atomics, fences and asynchronous copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.arithmetic import Lanes, flush, scalar_function
from accy.sanitizer import Access, Memory, Window, merge, require_initialized
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.execution.spaces import Piece
from fakegpu.emulator.instructions.forms import halves
from fakegpu.emulator.instructions.loads_stores import (
    SCOPES,
    Order,
    each_piece,
    elements,
    require_writable,
    take_hints,
    write_only,
)
from fakegpu.emulator.instructions.operands import (
    INTEGERS,
    PAIRS,
    Modifiers,
    Operands,
    Row,
    format_of,
)
from fakegpu.emulator.instructions.operations import Copy, Group, Operation
from fakegpu.emulator.parsing.syntax import Literal, Negated, Operand, Register

_HALVES = ("f16", "bf16", "f16x2", "bf16x2")
_WORDS = ("b32", "b64")
_ACQUIRING = ("acquire", "acq_rel")
_TYPES = {
    "add": ("u32", "s32", "u64", "f32", "f64", *_HALVES),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64")),
    **dict.fromkeys(("and", "or", "xor", "exch"), _WORDS),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    "cas": ("b16", *_WORDS),
}
UPDATES: dict[str, Any] = {
    "exch": "exchange",
    "inc": lambda held, limit: np.where(held >= limit, 0, held + 1),
    "dec": lambda held, limit: np.where((held == 0) | (held > limit), limit, held - 1),
}
# A sum of f32 values that are all zero or at least this large is never subnormal.
_TINY = 2.0**-100


def _operation(modifiers: Modifiers) -> tuple[str, str, int]:
    """The name of an atomic's update, its type, and the length of its vectors."""
    names = [each for each in _TYPES if modifiers.name == "atom" or each not in ("exch", "cas")]
    name = modifiers.need(*names)
    count = modifiers.vector_length() if name in ("add", "min", "max") else 1
    in_vectors = (*_HALVES, "f32") if name == "add" else _HALVES
    type = modifiers.need(*(_TYPES[name] if count == 1 else in_vectors))
    if type in _HALVES:
        modifiers.need("noftz")
    if count * format_of(type).nbytes > 16:
        raise malformed(f"{modifiers.opcode} would move more than 16 bytes")
    return name, type, count


def _atomic(modifiers: Modifiers, operands: Operands) -> Step:
    has_result = modifiers.name == "atom"
    semantics = modifiers.take("relaxed", "release", *(_ACQUIRING if has_result else ()))
    scope = modifiers.take(*SCOPES) or "gpu"
    space = modifiers.space("global", "shared", "shared::cluster")
    take_hints(modifiers, operands)
    name, type, count = _operation(modifiers)
    element, nbytes = format_of(PAIRS.get(type, type)), count * format_of(type).nbytes
    given = operands.exactly(2 + has_result + (name == "cas"))
    address, *_, source = given[1:] if has_result else given
    compared = [operands.source(given[-2], type)] if name == "cas" else []
    inputs = [operands.source(x, type) for x in operands.vector(source, count)]
    to = operands.vector(given[0], count) if has_result else ()
    results = [operands.destination(each, type) for each in to]
    # In the programming guide's last-block reduction, no fence follows the counter's update.
    is_ticket = (
        has_result and operands.around.policy.counters_acquire and _counts(name, type, source)
    )
    order = Order(semantics or ("acquire" if is_ticket else None), scope)
    kind = (
        scalar_function(f"f{name}", element)
        if element.is_narrow and name != "add"
        else UPDATES.get(name, name)
    )

    def update(frame: Frame, who: Access, piece: Piece) -> None:
        """Each element of a vector or a pair is updated by itself."""
        require_writable(who, piece)
        if piece.space == "local":
            raise who.fault("out_of_bounds", who.lanes[0], "makes an atomic access to local memory")
        memory = piece.region.memory.view(element.dtype)
        index = memory.index_of(who, piece.offsets, nbytes // element.nbytes)
        values = [each.read(frame) for each in inputs]
        values = [x for each in values for x in halves(each, type)] if type in PAIRS else values
        expected = compared[0].read(frame) if compared else None
        taint = frame.taint_of(*(each.key for each in (*inputs, *compared)))
        order.before(frame)
        found = []
        for i, value in enumerate(values):
            at = index + i if i else index
            flushes = type == "f32" and piece.space == "global" and _could_flush(memory, at, value)
            arguments = flushing_add if flushes else kind, at, value, expected, taint
            if has_result:
                found.append(memory.atomic(who, *arguments, is_ticket))
            else:
                write_only(who, memory.atomic, *arguments)
            order.confine(who, piece, memory, at, is_update=True)
        if type in PAIRS:
            found = [
                (np.stack([low, high], axis=1).view(np.uint32)[:, 0], merge(first, second))
                for (low, first), (high, second) in zip(found[::2], found[1::2], strict=True)
            ]
        for result, each in zip(results, found, strict=True):
            frame.write(result, *each)
        order.after(frame)

    return each_piece(operands, address, space, update, nbytes)


def _counts(name: str, type: str, amount: Operand) -> bool:
    """Whether an update steps a counter. To add zero is only to poll."""
    return name in ("inc", "dec") or (name == "add" and type in INTEGERS and amount != Literal(0))


def _could_flush(memory: Memory, index: Lanes, value: Lanes) -> bool:
    storage = memory.allocation.storage
    if isinstance(storage, Window):  # whose pages are not in order
        return True
    data = storage.data.view(np.float32)
    terms = (value, data.take(index, mode="clip")) if data.size else ()
    return any(((x != 0) & (abs(x) < _TINY)).any() for x in terms)


def flushing_add(held: Lanes, value: Lanes) -> Lanes:
    return flush(flush(held) + flush(value))


def _fence(modifiers: Modifiers, operands: Operands) -> Step:
    semantics = None
    if modifiers.name == "membar":
        scope = modifiers.need("cta", "gl", "sys").replace("gl", "gpu")
    else:
        semantics = modifiers.take("sc", "acq_rel", "acquire", "release")
        scope = modifiers.need(*SCOPES)
        # This narrows a fence to shared memory, but it is taken to order all accesses.
        modifiers.take("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    modifiers.finish()
    operands.exactly(0)
    # A fence orders nothing without an atomic.
    operands.operation = Operation("nothing")
    sides = {"acquire": semantics != "release", "release": semantics != "acquire"}
    return lambda frame: frame.context.batch.fence(frame.lanes, SCOPES[scope], **sides)


def _copy(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("async")
    kind = modifiers.need("ca", "cg", "commit_group", "wait_group", "wait_all")
    if kind in ("ca", "cg"):
        modifiers.need("shared", "shared::cta")
        modifiers.need("global")
        take_hints(modifiers, operands)
        return _start_copy(operands, sizes=(16,) if kind == "cg" else (4, 8, 16))
    given = operands.exactly(1 if kind == "wait_group" else 0)
    pending = operands.integer(given[0]) if given else 0
    group = Group("copies", kind != "wait_group", None if kind == "commit_group" else pending)
    operands.operation = Operation(group)

    def step(frame: Frame) -> None:
        if kind != "wait_group":
            frame.context.copies.commit(frame.lanes)
        if kind != "commit_group":
            frame.context.copies.wait(frame.lanes, pending)

    return step


def _start_copy(operands: Operands, sizes: tuple[int, ...]) -> Step:
    to, source, size, *partial = operands.exactly(3, 4)
    nbytes, site = operands.integer(size), operands.site
    if nbytes not in sizes:
        raise malformed(f"{operands.opcode} cannot move {nbytes} bytes")
    pointer = operands.pointer(to, "shared")
    last = partial[0] if partial else Literal(nbytes)
    is_flag = isinstance(last, Negated) or (isinstance(last, Register) and last.bits == 1)
    wanted = operands.source(last, "pred" if is_flag else "u32")

    def sizes_of(frame: Frame) -> Lanes:
        """A predicate there says to read nothing."""
        return ~wanted.read(frame) * np.uint32(nbytes) if is_flag else wanted.read(frame)

    def copy(frame: Frame, who: Access, origin: Piece) -> None:
        taken = np.broadcast_to(sizes_of(frame), frame.lanes.shape)
        require_initialized(who, frame.taint_of(wanted.key), "branches on")
        if (taken > nbytes).any():
            lane, most = who.first(taken > nbytes, taken)
            raise who.fault("out_of_bounds", lane, f"copies {most} bytes into {nbytes}")
        unit = min(nbytes, 8, origin.region.itemsize or 4)
        unit = 1 if (taken % unit).any() else unit
        memory, index, count = elements(who, origin, unit, nbytes // unit)
        for piece in frame.context.spaces.pieces(who, "shared", pointer.read(frame, site)):
            at, part = piece.rows, piece.part_of(who)
            destination = piece.region.memory.view(memory.dtype)
            start = destination.index_of(part, piece.offsets, count)
            read_from = index[at] if index.ndim else index
            copies = frame.context.copies
            copies.start(part, destination, start, memory, read_from, count, taken[at] // unit)

    start = each_piece(operands, source, "global", copy, 0)
    origin = operands.pointer(source, "global")
    operands.operation = Operation(Copy(nbytes), [wanted])

    def step(frame: Frame) -> None:
        start(frame)
        if frame.context.counts:
            at = operands.instruction
            frame.count(at, "global", origin.read(frame, site), nbytes, sizes_of(frame))
            frame.count(at, "shared", pointer.read(frame, site), nbytes)

    return step


ROWS: dict[str, Row] = {
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
    "cp": _copy,
}
