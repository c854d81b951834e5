"""Hashes how each value was computed, to tell redundant stores from those equal by chance.

Two threads that store `x[0]` store the same value whatever `x` holds. Two that store `x[0]` and
`x[1]` do not, even if the test fills `x` with ones. So when a launch is replayed, each register has
a companion with a hash of the operations and the loads that made it. The hash is 0 for a value that
depends on no data, such as a constant or a function of the thread's index.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import Array
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.instructions.operands import Action, Held, Jump, Operands, SyncPoint
from fakegpu.emulator.linking.flow import Decoded
from fakegpu.emulator.parsing.syntax import Address, Literal, Register

_NO_DATA = np.uint64(0)
_COMMUTATIVE = frozenset({"add", "mul", "min", "max", "and", "or", "xor"})
_ACROSS_LANES = frozenset(
    {"shfl", "vote", "match", "redux", "elect", "mma", "wmma", "movmatrix", "call"}
)


def mix(x: Lanes) -> Lanes:
    """A hash that is never 0."""
    x = (x ^ x >> np.uint64(31)) * np.uint64(0x9E37_79B9_7F4A_7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xD6E8_FEB8_6659_FD93)
    return x ^ x >> np.uint64(32) | np.uint64(1 << 63)


def _bits(value: Lanes) -> Lanes:
    return value.view(f"u{value.itemsize}").astype(np.uint64)


class Provenance:
    """The steps that keep a companion hash for each of a kernel's registers."""

    def __init__(self) -> None:
        self._companions: dict[Register, Register] = {}
        # For a register that is written in several places, the predicates that choose among them.
        self._guards: dict[object, set[Register]] = defaultdict(set)
        # The ids of the loads that call `loaded` themselves.
        self.plain_loads: set[int] = set()

    def companion(self, register: Register) -> Register:
        if register not in self._companions:
            self._companions[register] = Register(f"the provenance of {register.name}", 64)
        return self._companions[register]

    def of(self, frame: Frame, key: object) -> Lanes:
        origin = _NO_DATA
        for each in (key, *self._guards.get(key, ())):
            if isinstance(each, Register) and frame.holds(companion := self.companion(each)):
                origin = origin + frame[companion]
        return origin

    def trace(
        self, code: Sequence[Decoded], deaths: Sequence[Sequence[Register]]
    ) -> tuple[list[Decoded], list[list[Register]]]:
        """The code with steps that also set companions, and the registers that die at each."""
        writes = Counter(register for *_, operands in code for register in operands.writes)
        for place, (action, guard, _) in enumerate(code):
            if guard is None or not isinstance(guard.key, Register):
                continue
            target = action.target if isinstance(action, Jump) else None
            start, stop = sorted((place, place + 1 if target is None else target))
            for *_, operands in code[start:stop]:
                for register in operands.writes:
                    if writes[register] > 1:
                        self._guards[register].add(guard.key)
        kept = set[Register]().union(*self._guards.values())
        dying = [[*each, *(self.companion(x) for x in each if x not in kept)] for each in deaths]
        return [x._replace(action=self._traced(x.action, x.operands)) for x in code], dying

    def loaded(self, frame: Frame, operands: Operands, hashes: Array) -> None:
        """`hashes` has a row for each element that a load is about to put in its results."""
        base = sum((self.of(frame, each) for each in _sources(operands)), _NO_DATA)
        results = operands.writes
        by_result = mix(hashes).reshape(len(results), -1, hashes.shape[-1]).sum(axis=1)
        for result, own in zip(results, by_result, strict=True):
            frame[self.companion(result)] = np.broadcast_to(mix(own + base), frame.lanes.shape)

    def stored(
        self, frame: Frame, operands: Operands, keys: Sequence[object], elements: Array
    ) -> Array:
        """The hashes of a store of the registers `keys`, which has a row for each element."""
        rows = [np.broadcast_to(self.of(frame, key), frame.lanes.shape) for key in keys]
        origins = np.stack(rows).repeat(len(elements) // len(keys), axis=0)
        if id(operands.instruction) in operands.around.idioms.keyed:
            origins = (origins != 0) * np.uint64(zlib.crc32(str(operands.site).encode()))
        hashes: Array = mix(mix(_bits(elements) + np.uint64(elements.itemsize)) + origins)
        return hashes

    def _traced(self, action: Action, operands: Operands) -> Action:
        """An action that also sets the companions of the registers that it writes."""
        if (
            isinstance(action, Jump)
            or not operands.writes
            or id(operands.instruction) in self.plain_loads
        ):
            return action
        if isinstance(action, SyncPoint):
            return self._sync_point(action, operands)
        name = operands.opcode.split(".")[0]
        is_memory = any(type(x) is Address for x in operands.all)
        if is_memory and operands.opcode.startswith("ld.param") and not _sources(operands):
            return self._parameter(action, operands)
        if is_memory or name in _ACROSS_LANES:
            return self._opaque(action, operands)
        return self._pure(action, operands, name)

    def _set(self, frame: Frame, registers: Iterable[Register], origin: Lanes) -> None:
        for i, register in enumerate(registers):
            own = origin + np.uint64(i) * (origin != 0) if i else origin
            frame[self.companion(register)] = own

    def _pure(self, step: Step, operands: Operands, name: str) -> Step:
        literals = [(i, x) for i, x in enumerate(operands.all) if isinstance(x, Literal)]
        seed = np.uint64(zlib.crc32(f"{operands.opcode} {literals}".encode()))
        sources = _sources(operands)
        is_copy = name in ("mov", "ld", "st") and len(sources) == len(operands.writes) == 1

        def traced(frame: Frame) -> None:
            origins = [self.of(frame, each) for each in sources]
            origin = _NO_DATA
            if is_copy:
                origin = origins[0]
            elif any(each.any() for each in origins):
                origin, has_data = seed, np.False_
                for source, own in zip(sources, origins, strict=True):
                    term = mix(own + _bits(frame[source]))
                    origin = origin + term if name in _COMMUTATIVE else mix(origin) + term
                    has_data = has_data | (own != 0)
                origin = mix(origin) * has_data
            step(frame)
            self._set(frame, operands.writes, origin)

        return traced

    def _parameter(self, step: Step, operands: Operands) -> Step:
        """A float parameter is data. An integer one is taken to be a size or a pointer."""
        is_float = operands.opcode.endswith(("f32", "f64"))
        origin = mix(np.array([operands.instruction.line], np.uint64))[0] if is_float else _NO_DATA

        def traced(frame: Frame) -> None:
            step(frame)
            self._set(frame, operands.writes, origin)

        return traced

    def _opaque(self, step: Step, operands: Operands) -> Step:
        """Each lane's result is like no other."""

        def traced(frame: Frame) -> None:
            step(frame)
            self._set(frame, operands.writes, _unique(frame, frame.lanes))

        return traced

    def _sync_point(self, sync: SyncPoint, operands: Operands) -> SyncPoint:
        name, exchange = operands.opcode.split(".")[0], sync.exchange

        def step(frame: Frame) -> None:
            batch = frame.context.batch
            if exchange and name == "shfl":
                moved, *steering, members = exchange.inputs
                held: list[Held] = [(each.read(frame), None) for each in steering]
                present = members.read(frame) & frame.present
                origin = exchange.compute(frame, present, (self.of(frame, moved.key), None), *held)
                origin = origin[0][0]
            elif exchange and name in ("vote", "redux"):
                members = _bits(exchange.inputs[-1].read(frame))
                origin = mix(_unique(frame, frame.pick(batch.warp_of)) + members)
            elif name in ("bar", "barrier"):
                origin = _unique(frame, frame.pick(batch.block_of))
            else:
                origin = _unique(frame, frame.lanes)
            sync.step(frame)
            self._set(frame, operands.writes, origin)

        if exchange is None:
            return sync._replace(step=step)

        def compute(frame: Frame, *arguments: object) -> list[Held]:
            """For lanes that meet from different instructions."""
            outcomes = exchange.compute(frame, *arguments)[: len(exchange.results)]
            return [*outcomes, *((_unique(frame, frame.lanes), None) for _ in outcomes)]

        results = [*exchange.results, *map(self.companion, exchange.results)]
        apart = exchange._replace(results=results, compute=compute)
        return sync._replace(step=step, exchange=apart)


def _sources(operands: Operands) -> list[Register]:
    """The registers that an instruction reads, less its guard, which is read first."""
    return operands.reads[operands.instruction.guard is not None :]


def _unique(frame: Frame, groups: Array) -> Lanes:
    """A hash for each group of lanes that nothing else in the launch has."""
    now = frame.context.batch.grid.checker.step()
    return mix(groups.astype(np.uint64) + np.uint64(now << 24))
