"""From a decoded program to the records that native code runs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accy.ir import WARP, Array, Source
from accy.ir.targets import TensorCore
from fakegpu.emulator.execution.frames import Supplied
from fakegpu.emulator.execution.machine import undefined_bits
from fakegpu.emulator.execution.spaces import WINDOWS
from fakegpu.emulator.instructions.fragments import Layout
from fakegpu.emulator.instructions.operands import Input, Jump, SyncPoint, block_ids, format_of
from fakegpu.emulator.instructions.operations import (
    Collective,
    Compute,
    Copy,
    Group,
    Kind,
    Matmul,
    Move,
    Operation,
    Transfer,
)
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.linking.flow import Decoded, successors
from fakegpu.emulator.linking.wgmma_registers import is_move
from fakegpu.emulator.native import accesses, arithmetic, control, matmuls, shadow
from fakegpu.emulator.native.handlers import Read, Signature
from fakegpu.emulator.native.slots import Slots, bits_of
from fakegpu.emulator.native.state import ALL_LANES, MOST_PENDING, SPACES
from fakegpu.emulator.native.values import Untraceable
from fakegpu.emulator.parsing.syntax import Register

_WIDEST = 16


class Logged(NamedTuple):
    """An access in a log. Its elements have at most `size` bytes, and `untyped` in raw memory.

    A verb after the first is logged only for memory that the launch may write.
    """

    site: Source
    verbs: tuple[str, ...]
    size: int
    untyped: int


@dataclass(frozen=True)
class Lowered:
    """`words` has the records, but for the handlers: those of `signatures` go at the `places`.

    `nodes` has the word at which each starts. `granules` has the narrowest store to each space.
    """

    words: Array
    places: list[int]
    signatures: list[Signature]
    nodes: Array
    slots: Slots
    logged: list[Logged]
    granules: dict[str, int]
    has_copies: bool


def lower(program: Program, core: TensorCore) -> Lowered:
    """Raises `Untraceable` for a program that the native engine cannot run."""
    return _Lowering(program, core).lowered()


@functools.cache
def _undefined(bits: int) -> Input:
    value = undefined_bits(bits)
    return Input(Supplied(lambda context: value), value.dtype)


def _read(operand: Input, may_be_scalar: bool) -> Read:
    is_uniform = may_be_scalar and isinstance(operand.key, Supplied) and operand.key.is_uniform
    return Read(operand.dtype, bits_of(operand), operand.is_negated, is_uniform)


def _kind(decoded: Decoded) -> Kind | None:
    return decoded.operands.operation and decoded.operands.operation.kind


def _stored_bytes(decoded: Decoded, space: str) -> int:
    """What each lane of the instruction may write to that space."""
    kind, operands = _kind(decoded), decoded.operands
    if isinstance(kind, Copy):
        return kind.nbytes * (space == "shared")
    if (
        not isinstance(kind, Transfer)
        or kind.is_load
        or operands.pointers[0][1] not in (space, None)
    ):
        return 0
    assert operands.operation
    return _nbytes(kind, operands.operation)


def _nbytes(transfer: Transfer, operation: Operation) -> int:
    count = len(operation.inputs) + len(operation.results)
    return accesses.ROW_BYTES if transfer.order else count * format_of(transfer.type).nbytes


def _near_shared_stores(code: Sequence[Decoded]) -> list[bool]:
    """Whether each instruction may run between the same two barriers as a write to shared memory.

    All threads pass a barrier at one instruction, so any other load from there can have no race.
    """
    neighbours: dict[int, list[int]] = defaultdict(list)
    for i, each in enumerate(code):
        for j in () if _kind(each) == "barrier" else successors(each, i + 1):
            neighbours[i].append(j)
            neighbours[j].append(i)
    found = [
        i
        for i, each in enumerate(code)
        if _stored_bytes(each, "shared")
        or (isinstance(x := _kind(each), Group) and x.of == "copies")
    ]
    is_near = [False] * (len(code) + 1)
    for i in found:
        if not is_near[i]:
            is_near[i] = True
            found += neighbours[i]
    return is_near


class _Lowering:
    def __init__(self, program: Program, core: TensorCore) -> None:
        self._program, self._core, self._code = program, core, program.code
        self._slots = Slots(program)
        self._words: list[int] = []
        self._places: list[int] = []
        self._signatures: list[Signature] = []
        self._logged: list[Logged] = []
        self._is_near_store = _near_shared_stores(self._code)
        self._watched = {register: i for i, register in enumerate(program.wgmma_registers)}
        starts = {0}
        for i, each in enumerate(self._code):
            if isinstance(each.action, Jump):
                starts.update((i + 1, each.action.target or 0))
            elif isinstance(each.action, SyncPoint) or isinstance(_kind(each), Group):
                starts.add(i)
        # Node 0 begins a block.
        self._node_at = {start: i for i, start in enumerate(sorted(starts), 1)}

    def lowered(self) -> Lowered:
        code, program, nodes = self._code, self._program, [0]
        self._add(control.begin_block, numbers=[len(code)])
        for register in program.undefined:
            self._add(arithmetic.move, inputs=[_undefined(register.bits)], results=[register])
            if register not in program.filler:
                self._add(arithmetic.undefine, results=[register])
        axes, operations = block_ids(), filter(None, (each.operands.operation for each in code))
        for each in {x for operation in operations for x in operation.inputs if x.key in axes}:
            assert isinstance(each.key, Supplied)
            self._add(arithmetic.block_id, numbers=[axes[each.key]], results=[each])
        for i, decoded in enumerate(code):
            if i in self._node_at:
                nodes.append(len(self._words))
                self._add(control.enter, numbers=[self._node_at[i]])
            if isinstance(decoded.action, Jump):
                self._jump(i, decoded.action.target, decoded.guard)
            else:
                self._instruction(i, decoded)
        granules = {
            space: min(filter(None, (_stored_bytes(x, space) for x in code)), default=_WIDEST)
            for space in ("global", "shared")
        }
        has_copies = any(isinstance(_kind(each), Copy) for each in code)
        words, starts = np.array(self._words, np.int64), np.array([*nodes, 0])
        records = words, self._places, self._signatures, starts
        return Lowered(*records, self._slots, self._logged, granules, has_copies)

    def _add(
        self,
        emit: Callable[..., None],
        *details: Hashable,
        numbers: Sequence[int] = (),
        inputs: Sequence[Input] = (),
        results: Sequence[Register | Input] = (),
        guard: Input | None = None,
    ) -> None:
        slot, widths = self._slots.word, tuple(map(bits_of, results))
        # Only arithmetic gains from knowing which inputs are uniform.
        reads = tuple(_read(each, emit is arithmetic.compute) for each in inputs)
        self._places.append(len(self._words))
        self._signatures.append(Signature(emit, details, len(numbers), reads, widths, bool(guard)))
        self._words += (
            0,
            *((slot(guard), ALL_LANES * guard.is_negated) if guard else (0, 0)),
            *numbers,
        )
        self._words += map(slot, (*inputs, *results))

    def _jump(self, i: int, target: int | None, guard: Input | None) -> None:
        following = self._node_at[i + 1]
        if target is None:
            self._add(control.leave, numbers=[following], guard=guard)
        else:
            numbers = [self._node_at[target], following, *[i + 1 - target] * (target <= i)]
            self._add(control.jump, target <= i, numbers=numbers, guard=guard)

    def _instruction(self, i: int, decoded: Decoded) -> None:
        action, guard, operands = decoded
        assert operands.operation
        kind, inputs, results = operands.operation
        if isinstance(action, SyncPoint) or isinstance(kind, Group):
            if guard or (
                isinstance(kind, Group) and (kind.pending or 0) not in range(MOST_PENDING)
            ):
                raise Untraceable(operands.opcode)
            self._await(i, operands.opcode, operands.operation)
        self._watch(decoded)
        match kind:
            case Compute():
                self._add(arithmetic.compute, kind, inputs=inputs, results=results, guard=guard)
            case Move():
                self._add(arithmetic.move, inputs=inputs, results=results, guard=guard)
            case Collective():
                self._add(arithmetic.collective, kind, inputs=inputs, results=results)
            case Transfer():
                self._transfer(i, decoded, kind)
            case Copy():
                self._copy(decoded, kind.nbytes, inputs[0])
            case Group():
                self._add(
                    accesses.group_copies if kind.of == "copies" else matmuls.group_matmuls, kind
                )
            case Matmul():
                emit = matmuls.mma if isinstance(kind.b, Layout) else matmuls.wgmma
                self._add(emit, kind, self._core, inputs=inputs, results=results)
            case "fault" | "barrier" | "proxy fence" | "wgmma fence":
                self._add(_MARKERS[kind], guard=guard)
            case "nothing" if guard:
                self._add(control.nothing, guard=guard)

    def _await(self, i: int, opcode: str, operation: Operation) -> None:
        node = [self._node_at[i]]
        if isinstance(operation.kind, Collective):
            self._add(control.await_members, numbers=node, inputs=operation.inputs[-1:])
        elif opcode.startswith("wgmma"):
            self._add(control.await_all, "warpgroups", numbers=node)
        else:
            is_block = operation.kind == "barrier" or isinstance(operation.kind, Group)
            self._add(control.await_all, "block" if is_block else "warps", numbers=node)

    def _watch(self, decoded: Decoded) -> None:
        """Show the uses of a `wgmma`'s registers to their checks."""
        operands, kind = decoded.operands, _kind(decoded)
        reads, writes = (
            [self._watched[x] for x in registers if x in self._watched]
            for registers in (operands.reads, operands.writes)
        )
        if isinstance(kind, Matmul) and operands.opcode.startswith("wgmma"):
            assert operands.operation
            held = (
                operands.operation.inputs[: kind.a.registers] if isinstance(kind.a, Layout) else ()
            )
            factors = [self._watched[x.key] for x in held if isinstance(x.key, Register)]
            shape = kind.c.shape[2] << 16 | (kind.b.type == "tf32")
            self._add(matmuls.start_wgmma, len(factors), numbers=[shape, *factors, *writes])
        elif reads or writes:
            details = len(reads), is_move(operands)
            self._add(matmuls.use_registers, *details, numbers=reads + writes, guard=decoded.guard)

    def _locate(
        self,
        decoded: Decoded,
        which: int,
        nbytes: int,
        logged: Logged,
        lanes: int = ALL_LANES,
        size: Input | None = None,
    ) -> None:
        (pointer, space), is_write = decoded.operands.pointers[which], logged.verbs == ("writes",)
        spaces = SPACES[space] & ~(SPACES["param"] * is_write)
        window = 0 if space in (None, "const") else WINDOWS[space]
        number = len(self._logged)
        place = accesses.Place(which, pointer.offset, window, spaces, lanes, is_write, number)
        self._logged.append(logged)
        inputs = [each for each in (pointer.base, pointer.scaled, size) if each]
        details = nbytes, bool(pointer.scaled), bool(size)
        self._add(accesses.locate, *details, numbers=place, inputs=inputs, guard=decoded.guard)

    def _transfer(self, i: int, decoded: Decoded, transfer: Transfer) -> None:
        operands, (_, space) = decoded.operands, decoded.operands.pointers[0]
        assert operands.operation
        _, inputs, results = operands.operation
        nbytes, rows = _nbytes(transfer, operands.operation), len(transfer.order) // _WIDEST
        size = 8 if rows else format_of(transfer.type).nbytes
        logged = Logged(operands.site, ("reads" if transfer.is_load else "writes",), size, size)
        self._locate(decoded, 0, nbytes, logged, (1 << (rows or WARP)) - 1)
        effect: shadow.Effect = "constant" if transfer.is_noncoherent else "read"
        if not transfer.is_load:
            names = {each.name for each in self._program.variables if each.space == "shared"}
            is_scratch = space == "shared" and names == {self._program.policy.replicated_scratch}
            effect = "replicas" if is_scratch else "write"
        if space not in ("local", "param") and (space != "shared" or self._is_near_store[i]):
            self._add(shadow.check, effect, numbers=[0, nbytes])
        if transfer.is_load:
            emit = accesses.load_matrices if rows else accesses.load
        else:
            emit = accesses.store_matrices if rows else accesses.store
        moved = Transfer(transfer.is_load, transfer.type, order=transfer.order)
        self._add(emit, moved, inputs=inputs, results=results, guard=decoded.guard)

    def _copy(self, decoded: Decoded, nbytes: int, size: Input) -> None:
        site, verbs = decoded.operands.site, ("reads", "copies asynchronously from")
        self._locate(decoded, 1, nbytes, Logged(site, verbs, min(nbytes, 8), 4), size=size)
        self._add(shadow.check, "lasting", numbers=[1, nbytes])
        self._locate(decoded, 0, nbytes, Logged(site, ("writes",), nbytes, nbytes))
        self._add(shadow.check, "write", numbers=[0, nbytes])
        self._add(accesses.start_copy, nbytes, guard=decoded.guard)


_MARKERS = {
    "fault": control.fault,
    "barrier": control.barrier,
    "proxy fence": matmuls.proxy_fence,
    "wgmma fence": matmuls.wgmma_fence,
}
