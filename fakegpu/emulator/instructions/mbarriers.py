"""The `mbarrier` instructions, and `cp.async.mbarrier.arrive`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from accy.sanitizer import Access, Memory, require_initialized
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.execution.mbarrier_state import MOST_COUNTED, PHASE_SHIFT, MBarrier, Order
from fakegpu.emulator.execution.spaces import Piece
from fakegpu.emulator.instructions.forms import Form, apply_form
from fakegpu.emulator.instructions.operands import Input, Modifiers, Operands, Row
from fakegpu.emulator.parsing.syntax import Literal, Name, Operand

# For each barrier that some lanes name: it, their access, and their positions in the frame.
_Found = Iterator[tuple[MBarrier, Access, Array]]


def _words(who: Access, piece: Piece) -> tuple[Memory, Lanes]:
    if piece.space != "shared":
        detail = f", but it is in .{piece.space} memory, not .shared."
        raise who.fault("out_of_bounds", who.lanes[0], "uses an mbarrier", detail)
    memory = piece.region.memory.view(np.uint64)
    return memory, memory.index_of(who, piece.offsets)


def barrier_in(frame: Frame, who: Access, piece: Piece) -> MBarrier:
    """The barrier that one lane names."""
    return next(frame.context.mbarriers.find(who, *_words(who, piece)))[0]


def _pieces(
    operands: Operands, address: Operand, space: str | None, *, is_own: bool
) -> Callable[[Frame], Iterator[tuple[Access, Piece]]]:
    pointer, site = operands.pointer(address, space), operands.site

    def pieces(frame: Frame) -> Iterator[tuple[Access, Piece]]:
        who = frame.access(site)
        for piece in frame.context.spaces.pieces(who, space, pointer.read(frame, site)):
            part, owners = piece.part_of(who), piece.region.memory.owners
            if is_own and piece.space == "shared":
                assert owners is not None
                if (is_remote := owners[part.lanes] != who.batch.block_of[part.lanes]).any():
                    action = f"runs {operands.opcode} on another block's mbarrier"
                    detail = ", where it can only arrive, with _ for a result."
                    raise who.fault("out_of_bounds", part.first(is_remote)[0], action, detail)
            yield part, piece

    return pieces


def _barriers(
    operands: Operands, address: Operand, space: str | None, *, is_own: bool
) -> Callable[[Frame], _Found]:
    pieces = _pieces(operands, address, space, is_own=is_own)

    def found(frame: Frame) -> _Found:
        for who, piece in pieces(frame):
            for barrier, at in frame.context.mbarriers.find(who, *_words(who, piece)):
                positions = at if piece.at is None else piece.at[at]
                yield barrier, who._replace(lanes=who.lanes[at]), positions

    return found


def _counts(frame: Frame, operands: Operands, source: Input, least: int) -> Array:
    """A count for each lane."""
    who, counts = frame.access(operands.site), source.read(frame).astype(np.int64)
    require_initialized(who, frame.taint_of(source.key), "gives an mbarrier")
    if (is_bad := (counts < least) | (counts > MOST_COUNTED)).any():
        lane, count = who.first(is_bad, counts)
        detail = f", which is not from {least} to {MOST_COUNTED:,}."
        raise who.fault("divergent_barrier", lane, f"gives an mbarrier the count {count}", detail)
    return np.broadcast_to(counts, frame.lanes.shape)


def _order(modifiers: Modifiers, *others: str) -> Order:
    scope = modifiers.take("cta", "cluster")
    return Order(modifiers.take("relaxed", *others) == "relaxed", scope == "cluster")


def _initialize(modifiers: Modifiers, operands: Operands) -> Step:
    space = modifiers.space("shared")
    address, count = operands.exactly(2)
    pieces, source = _pieces(operands, address, space, is_own=True), operands.source(count, "u32")

    def step(frame: Frame) -> None:
        counts = _counts(frame, operands, source, 1)
        for who, piece in pieces(frame):
            frame.context.mbarriers.create(who, *_words(who, piece), counts[piece.rows])

    return step


def _invalidate(modifiers: Modifiers, operands: Operands) -> Step:
    space = modifiers.space("shared")
    pieces = _pieces(operands, operands.exactly(1)[0], space, is_own=True)

    def step(frame: Frame) -> None:
        for who, piece in pieces(frame):
            frame.context.mbarriers.destroy(who, *_words(who, piece))

    return step


def _transactions(modifiers: Modifiers, operands: Operands, change: Callable[..., None]) -> Step:
    _order(modifiers)
    space = modifiers.space("shared", "shared::cluster")
    address, count = operands.exactly(2)
    found, source = _barriers(operands, address, space, is_own=False), operands.source(count, "u32")

    def step(frame: Frame) -> None:
        counts = _counts(frame, operands, source, 0)
        for barrier, who, at in found(frame):
            change(barrier, who, int(counts[at].sum()))

    return step


def _arrive(modifiers: Modifiers, operands: Operands, drops: bool) -> Step:
    kind, order = modifiers.take("expect_tx", "noComplete"), _order(modifiers, "release")
    space = modifiers.space("shared", "shared::cluster")
    to, address, *given = operands.exactly(*((3,) if kind else (2, 3)))
    has_result = not (isinstance(to, Name) and to.text == "_")
    if has_result and space == "shared::cluster":
        raise malformed(f"{operands.opcode} has no result; write _ for it")
    result = operands.destination(to, "b64")
    found = _barriers(operands, address, space, is_own=has_result)
    count, nbytes = (Literal(1), *given) if kind == "expect_tx" else (*given, Literal(1))[:1] * 2
    sources = operands.source(count, "u32"), operands.source(nbytes, "u32")

    def step(frame: Frame) -> None:
        counts = _counts(frame, operands, sources[0], 1)
        expected = _counts(frame, operands, sources[1], 0) * (kind == "expect_tx")
        states = np.empty(len(frame.lanes), np.uint64)
        for barrier, who, at in found(frame):
            phase = barrier.phase
            states[at] = barrier.arrive(who, counts[at], expected[at], order, drops=drops)
            if kind == "noComplete" and barrier.phase != phase:
                action = f"completes a phase of {barrier.name} with .noComplete"
                raise who.fault("divergent_barrier", who.lanes[-1], action)
        frame.write(result, states)

    return step


def _wait(modifiers: Modifiers, operands: Operands, may_suspend: bool) -> Step:
    by_parity, is_relaxed = modifiers.flag("parity"), _order(modifiers, "acquire").is_relaxed
    space = modifiers.space("shared")
    to, address, phase, *time_limit = operands.exactly(*((3, 4) if may_suspend else (3,)))
    result, found = (
        operands.destination(to, "pred"),
        _barriers(operands, address, space, is_own=True),
    )
    source = operands.source(phase, "u32" if by_parity else "b64")
    for each in time_limit:
        operands.source(each, "u32")

    def step(frame: Frame) -> None:
        given = source.read(frame)
        require_initialized(frame.access(operands.site), frame.taint_of(source.key), "waits on")
        parities = (given if by_parity else given >> PHASE_SHIFT) & 1
        parities = np.broadcast_to(parities, frame.lanes.shape)
        passes = np.empty(len(frame.lanes), bool)
        for barrier, who, at in found(frame):
            passes[at] = frame.context.mbarriers.test(who, barrier, parities[at], is_relaxed)
        frame.write(result, passes)

    return step


def _pending_count(modifiers: Modifiers, operands: Operands) -> Step:
    return apply_form(Form("u32", ("b64",), lambda state: state.astype(np.uint32)), operands)


_OPERATIONS: dict[str, Callable[[Modifiers, Operands], Step]] = {
    "init": _initialize,
    "inval": _invalidate,
    "arrive": lambda modifiers, operands: _arrive(modifiers, operands, drops=False),
    "arrive_drop": lambda modifiers, operands: _arrive(modifiers, operands, drops=True),
    "expect_tx": lambda modifiers, operands: _transactions(modifiers, operands, MBarrier.expect),
    "complete_tx": lambda modifiers, operands: _transactions(modifiers, operands, MBarrier.receive),
    "test_wait": lambda modifiers, operands: _wait(modifiers, operands, may_suspend=False),
    "try_wait": lambda modifiers, operands: _wait(modifiers, operands, may_suspend=True),
    "pending_count": _pending_count,
}


def _mbarrier(modifiers: Modifiers, operands: Operands) -> Step:
    operation = modifiers.need(*_OPERATIONS)
    modifiers.need("b64")
    return _OPERATIONS[operation](modifiers, operands)


def _arrive_after_copies(modifiers: Modifiers, operands: Operands) -> Step:
    for required in ("async", "mbarrier", "arrive", "b64"):
        modifiers.need(required)
    counts_as_arrival, space = modifiers.flag("noinc"), modifiers.space("shared")
    found = _barriers(operands, operands.exactly(1)[0], space, is_own=True)

    def step(frame: Frame) -> None:
        for barrier, who, at in found(frame):
            frame.context.copies.hand_over(who.lanes, barrier.agent)
            barrier.receive(who, 0)
            if counts_as_arrival:
                barrier.arrive(who, np.ones_like(at), np.zeros_like(at), Order())
            else:
                barrier.pass_on(who, Order())

    return step


ROWS: dict[str, Row] = {"mbarrier": _mbarrier, "cp.async.mbarrier": _arrive_after_copies}
