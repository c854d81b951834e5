"""Handlers: the functions that run one instruction for a whole block.

A kernel is a list of records of 64-bit words. Each has a handler's address, its guard's slot and
negation, its numbers, and the slots of its inputs and results. A handler returns the next record,
or 0 once it has set the worker's status. Handlers know no kernel, so all kernels share them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.cpu import toolchain
from accy.ir import WARP
from accy.runtime.cpu import compile_cached
from fakegpu.emulator.native import ufuncs
from fakegpu.emulator.native.builder import SYMBOL, Builder
from fakegpu.emulator.native.state import TIME_BITS, Status
from fakegpu.emulator.native.values import FUNCTIONS

FUNCTIONS.update(ufuncs.FUNCTIONS)
HEAD_WORDS = 3


class Read(NamedTuple):
    """How an input is taken from a slot of `bits` bits."""

    dtype: np.dtype[Any]
    bits: int
    is_negated: bool
    is_uniform: bool


class Signature(NamedTuple):
    """All that a handler's code depends on. `emit` takes the handler and the `details`."""

    emit: Callable[..., None]
    details: tuple[Hashable, ...] = ()
    numbers: int = 0
    inputs: tuple[Read, ...] = ()
    results: tuple[int, ...] = ()
    is_guarded: bool = False


class Slot(NamedTuple):
    """Offsets in a frame."""

    values: Lanes
    taint: Lanes


class Handler(Builder):
    def __init__(self, signature: Signature) -> None:
        super().__init__(2)
        self.signature = signature
        self.record: Lanes = self.arguments[1]
        self.numbers = [self.number(i) for i in range(signature.numbers)]
        self.operand_count = len(signature.inputs) + len(signature.results)
        self.following = self.record + 8 * (HEAD_WORDS + signature.numbers + self.operand_count)

    def word(self, i: Lanes) -> Lanes:
        return self.load(self.record + 8 * i, np.int64)

    def number(self, i: Lanes) -> Lanes:
        return self.word(HEAD_WORDS + i)

    def slot(self, i: Lanes) -> Slot:
        """That of an input, or after those, of a result."""
        return _slot(self.word(HEAD_WORDS + self.signature.numbers + i))

    def uniform(self, i: int) -> Lanes | None:
        """An input as a scalar, if it is a number that all threads have."""
        dtype, bits, _, is_uniform = self.signature.inputs[i]
        address = self.worker.frames + self.slot(i).values
        return self.load(address, dtype) if is_uniform and bits > 1 else None

    def lane_ids(self) -> Lanes:
        return self.constant(range(WARP), np.uint32)

    def stop(self, status: Status) -> None:
        self.worker.status, self.worker.record = int(status), self.record
        self.leave(0)

    def stop_if(self, condition: Lanes, status: Status) -> None:
        with self.when(condition, is_rare=True):
            self.stop(status)

    def tick(self) -> Lanes:
        """A time that is above every access so far, and not above any later one."""
        self.worker.now = now = self.worker.now + 1
        self.stop_if(now >= (1 << TIME_BITS) - 1, Status.LONG_LOOP)
        return now

    def fill(self, address: Lanes, byte: int, nbytes: Lanes) -> None:
        size = self.cast(nbytes, np.int64)
        self.call(self.external("memset"), address, self.constant(byte, np.int32), size)

    @contextmanager
    def each_warp(self, warps: Lanes = None, *, has_slots: bool = True) -> Iterator[Warp]:
        """Those that have an active lane, or those with a bit in `warps`.

        A handler that loops over its operands has no use for their slots beforehand.
        """
        slots = [self.slot(i) for i in range(self.operand_count * has_slots)]
        guard, negation = _slot(self.word(1)), self.word(2).astype(np.uint32)
        frames, frame_bytes = self.worker.frames, self.worker.frame_bytes
        with self.each_bit(self.worker.active_warps if warps is None else warps) as number:
            yield Warp(self, number, frames + number * frame_bytes, slots, guard, negation)


def _slot(word: Lanes) -> Slot:
    return Slot(word & 2**32 - 1, word >> 32)


class Warp:
    """`lanes` are those that are active, and for which the guard holds."""

    def __init__(
        self, h: Handler, number: Lanes, frame: Lanes, slots: list[Slot], guard: Slot, flip: Lanes
    ) -> None:
        self._h, self._slots, self.number, self.frame = h, slots, number, frame
        self.lanes = self.mask("active")
        if h.signature.is_guarded:
            h.stop_if(
                h.load(frame + guard.taint, np.uint32) & self.lanes != 0, Status.UNINITIALIZED
            )
            self.lanes &= h.load(frame + guard.values, np.uint32) ^ flip

    def mask(self, name: str) -> Lanes:
        return self._h.load(self._h.worker.address(name) + 4 * self.number, np.uint32)

    def address(self, i: int) -> Lanes:
        return self.frame + self._slots[i].values

    def read(self, i: int) -> Lanes:
        dtype, bits, is_negated, _ = self._h.signature.inputs[i]
        if bits == 1:
            flags: Lanes = self._h.load(self.address(i), np.uint32)
            return (~flags if is_negated else flags).unpacked()
        value = self._h.load(self.address(i), f"u{bits // 8}", WARP)
        return value.astype(f"u{dtype.itemsize}").view(dtype)

    def taint(self, *inputs: int) -> Lanes:
        masks = (
            self._h.load(self.frame + self._slots[i].taint, np.uint32)
            for i in inputs
            if not self._h.signature.inputs[i].is_uniform
        )
        return functools.reduce(np.bitwise_or, masks, self._h.constant(0, np.uint32))

    def require_initialized(self, *inputs: int) -> None:
        self._h.stop_if(self.taint(*inputs) & self.lanes != 0, Status.UNINITIALIZED)

    def write(self, i: int, value: Lanes, taint: Lanes) -> None:
        """`i` counts the results."""
        h, at = self._h, len(self._h.signature.inputs) + i
        value, address = h.cast(value, value.dtype, WARP), self.address(at)
        assert h.signature.results[i] == (1 if value.dtype == bool else 8 * value.itemsize)
        if value.dtype == bool:
            self._merge(address, value.packed())
        else:
            old = h.load(address, value.dtype, WARP)
            h.store(address, np.where(self.lanes.unpacked(), value, old))
        self.write_taint(i, taint)

    def write_taint(self, i: int, taint: Lanes) -> None:
        self._merge(self.frame + self._slots[len(self._h.signature.inputs) + i].taint, taint)

    def _merge(self, address: Lanes, bits: Lanes) -> None:
        old: Lanes = self._h.load(address, np.uint32)
        self._h.store(address, old & ~self.lanes | bits & self.lanes)


def handler_text(signature: Signature) -> str:
    """Raises `Untraceable` for an instruction whose function cannot be compiled."""
    handler = Handler(signature)
    with np.errstate(all="ignore"):
        signature.emit(handler, *signature.details)
    handler.leave(handler.following)
    return handler.text()


@functools.cache
def load(text: str) -> int:
    """The address of the function, which is compiled unless the cache on disk has it."""
    code = compile_cached(text, toolchain.host_target(), has_variables=True)
    library = toolchain.Library(code)
    address = library.address(SYMBOL)
    library.keep_for_ever()
    return address
