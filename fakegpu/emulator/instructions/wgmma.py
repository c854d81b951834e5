"""A warpgroup's asynchronous matmul, `wgmma`, and `setmaxnreg`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes, fp8_warpgroup_multiply_add
from accy.ir import WARP, Array
from accy.sanitizer import Access, Operation, require_initialized
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.clusters import OFFSET_BITS
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.execution.warp_sync import whole_warps
from fakegpu.emulator.execution.warpgroups import WARPGROUP
from fakegpu.emulator.instructions import mma, operations
from fakegpu.emulator.instructions.fragments import ELEMENT_BITS, element_dtype, tiled
from fakegpu.emulator.instructions.operands import (
    Input,
    Modifiers,
    Operands,
    Row,
    SyncPoint,
    is_group,
)
from fakegpu.emulator.instructions.operations import Group, Matmul, SharedOperand
from fakegpu.emulator.parsing.syntax import Literal, Operand, Register
from fakegpu.emulator.tensor_maps import swizzled

_FACTORS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "u8", "s8", "b1")
_ROWS = 64
_CHUNK = 16
# Whatever its type, a row of an operand has this many bits along k.
_DEPTH_BITS = 256

_Matrices = tuple[Array, Array | None]


def shapes(type: str) -> list[str]:
    """Those of `wgmma` on operands of `type`."""
    is_integer = type in ("u8", "s8", "b1")
    widths = (n for n in range(8, 257, 8) if not is_integer or n <= 32 or n % 16 == 0)
    return [f"m{_ROWS}n{n}k{_DEPTH_BITS // ELEMENT_BITS[type]}" for n in widths]


def _whole_warpgroups(what: str, operands: Operands, step: Step) -> SyncPoint:
    def absent(frame: Frame) -> Array | None:
        batch = frame.context.batch
        ranks, threads = frame.pick(batch.rank_of), batch.grid.block_threads
        if (is_short := ranks >= threads - threads % WARPGROUP).any():
            who = frame.access(operands.site)
            action = f"reaches {what} in a warpgroup of only {threads % WARPGROUP} threads"
            raise who.fault("divergent_barrier", who.first(is_short)[0], action)
        starts, which = np.unique(frame.lanes - ranks % WARPGROUP, return_inverse=True)
        if len(starts) * WARPGROUP == len(ranks):
            return None
        is_missing = np.ones((len(starts), WARPGROUP), bool)
        is_missing[which, ranks % WARPGROUP] = False
        missing: Array = np.where(is_missing.any(axis=1), starts + is_missing.argmax(axis=1), -1)
        return missing[which]

    return SyncPoint(what, absent, step)


def _uniform(frame: Frame, who: Access, source: Input) -> Array:
    """An operand's value in each warpgroup."""
    values = np.broadcast_to(source.read(frame), frame.lanes.shape)
    require_initialized(who, frame.taint_of(source.key), "describes a wgmma with")
    if (differs := values != values[::WARPGROUP].repeat(WARPGROUP)).any():
        detail = ", but the threads of its warpgroup differ in a descriptor or in scale-d."
        raise who.fault("divergent_barrier", who.first(differs)[0], "starts a wgmma", detail)
    return values[::WARPGROUP]


def chunk_address(descriptor: Lanes, number: Lanes, is_transposed: bool) -> Lanes:
    """A matrix's chunks of 16 bytes are numbered by row and k, or if transposed by 8 rows and k."""

    def field(at: int, bits: int) -> Lanes:
        return (descriptor >> at & (1 << bits) - 1).astype(np.int32)

    start, leading, stride = (field(at, 14) * _CHUNK for at in (0, 16, 32))
    is_plain = (mode := field(62, 2)) == 0
    span = np.where(is_plain, _CHUNK, 256 >> mode)
    if is_transposed:
        across, k = (number >> 4) * _CHUNK, number & 15
        leading, stride = np.where(is_plain, stride, leading), np.where(is_plain, leading, stride)
        offset = across % span + across // span * leading + (k & 7) * span + (k >> 3) * stride
    else:
        row, half = number >> 1, number & 1
        offset = (row & 7) * span + (row >> 3) * stride + half * np.where(is_plain, leading, _CHUNK)
    return swizzled(start + offset, span, field(49, 3)) & (1 << OFFSET_BITS) - 1


@functools.lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, is_transposed: bool) -> Array:
    addresses: Array = chunk_address(np.uint64(descriptor), np.arange(2 * rows), is_transposed)
    return addresses


def arranged(chunks: Sequence[Array], rows: int, is_transposed: bool) -> Array:
    """Matrices with k on the last axis, from the elements of their chunks."""
    stacked = np.stack(chunks)
    if is_transposed:
        stacked = stacked.reshape(len(chunks), -1, 16, 8).swapaxes(2, 3)
    return np.ascontiguousarray(stacked).reshape(len(chunks), rows, -1)


class _Described(NamedTuple):
    """An operand in shared memory. A warp reads a quarter of the left one, and all the right."""

    descriptor: Input
    type: str
    rows: int
    is_transposed: bool
    is_left: bool

    def read(self, frame: Frame, who: Access) -> _Matrices:
        """Each warpgroup's matrix, with k on the last axis."""
        context, size = frame.context, max(ELEMENT_BITS[self.type] // 8, 1)
        found = []
        for lanes, descriptor in zip(
            frame.lanes.reshape(-1, WARPGROUP), _uniform(frame, who, self.descriptor), strict=True
        ):
            readers = who._replace(lanes=lanes[::WARP])
            addresses = _chunk_addresses(int(descriptor), self.rows, self.is_transposed)
            region, start = context.window.at_offset(readers, int(addresses[0]))
            (agent,) = context.warpgroups.groups_of(int(lanes[0])).agents
            operation = Operation(readers, agent, "asynchronously multiplies")
            starts = ((addresses - start) // size).reshape(4 if self.is_left else 1, -1)
            found.append(
                region.memory.view(f"u{size}").read_async(operation, starts, _CHUNK // size)
            )
        shape = self.rows, self.is_transposed
        values, taint = arranged([each for each, _ in found], *shape), None
        if any(each is not None for _, each in found):
            filled = [np.zeros(x.shape, np.int64) if t is None else t for x, t in found]
            taint = arranged(filled, *shape)
        if self.type == "b1":
            return np.unpackbits(values, axis=2, bitorder="little"), taint
        return values.view(element_dtype(self.type)), taint


class _Held(NamedTuple):
    """The left operand or the accumulator in registers. Each warp has 16 rows, as for `mma`."""

    operand: str
    type: str
    columns: int
    fragment: Sequence[Input]

    def read(self, frame: Frame, who: Access) -> _Matrices:
        layout, shape = tiled(self.operand, self.type, 16, self.columns), (-1, _ROWS, self.columns)
        values = layout.read(frame, self.fragment).reshape(shape)
        if any(each.key in frame.taint for each in self.fragment):
            return values, layout.taint(frame, self.fragment).reshape(shape)
        return values, None


def _choice(operands: Operands, operand: Operand, *choices: int) -> int:
    value = (operands.integer(operand) + 1) % 2**32 - 1
    if value not in choices:
        raise malformed(f"{operands.opcode} takes {choices[0]} or {choices[1]} there, not {value}")
    return value


def _multiply(modifiers: Modifiers, operands: Operands) -> Step:
    total, left = modifiers.need("f32", "f16", "s32"), modifiers.need(*_FACTORS)
    kind = mma.KIND_OF[left]
    right, shape = modifiers.need(*kind.factors), modifiers.need(*shapes(left))
    if total not in kind.sums or ".xor" in modifiers.opcode:
        raise malformed(f"{modifiers.opcode} has no such form on .{left} operands")
    product, is_fp8 = mma.product(modifiers, left, total), left in ("e4m3", "e5m2")
    width, depth = map(int, shape.partition("n")[2].split("k"))
    in_registers = len(operands.all) > 1 and is_group(operands.all[1], "{")
    scale_count = 0 if total == "s32" else 2
    transpose_count = (2 - in_registers) * (left in ("f16", "bf16"))
    to, a, b, scale, *rest = operands.exactly(4 + scale_count + transpose_count)
    is_negated = [_choice(operands, each, 1, -1) < 0 for each in rest[:scale_count]].count(
        True
    ) == 1
    transposes = [False, False, *(_choice(operands, x, 0, 1) > 0 for x in rest[scale_count:])][-2:]
    layout = tiled("c", total, 16, width)
    sums, factors = (
        operands.vector(to, layout.registers),
        operands.vector(a, 4 if in_registers else 1),
    )
    first: _Held | _Described = (
        _Held("a", left, depth, [operands.source(each, "b32") for each in factors])
        if in_registers
        else _Described(operands.source(a, "b64"), left, _ROWS, transposes[0], True)
    )
    second = _Described(operands.source(b, "b64"), right, width, transposes[1], False)
    adds = operands.source(scale, "pred")
    addends = [Literal(0)] * len(sums) if scale == Literal(0) else sums
    third = _Held("c", total, width, [operands.source(each, "b32") for each in addends])
    results = [operands.destination(each, "b32") for each in sums]
    known = operands.around.wgmma_registers
    numbers = [
        np.array([known.setdefault(x, len(known)) for x in each if isinstance(x, Register)], int)
        for each in (results, factors if in_registers else ())
    ]
    if left in mma.BY_BLOCKS:
        matmul = Matmul(
            tiled("a", left, 16, depth)
            if in_registers
            else SharedOperand(left, _ROWS, transposes[0]),
            SharedOperand(right, width, transposes[1]),
            layout,
            is_negated,
        )
        held = first.fragment if isinstance(first, _Held) else [first.descriptor]
        inputs = [*held, second.descriptor, *third.fragment, adds]
        operands.operation = operations.Operation(matmul, inputs, results)

    def step(frame: Frame) -> None:
        who, context = frame.access(operands.site), frame.context
        context.warpgroups.multiply(who, numbers[0], numbers[1], width << 16 | depth)
        (a, a_taint), (b, b_taint), (c, taint) = (
            x.read(frame, who) for x in (first, second, third)
        )
        keeps = _uniform(frame, who, adds)[:, None, None]
        a, b, c = -a if is_negated else a, b.swapaxes(1, 2), np.where(keeps, c, np.zeros_like(c))
        compute = fp8_warpgroup_multiply_add if is_fp8 else product
        # One warpgroup at a time keeps the products in the cache.
        d = np.concatenate(
            [
                compute(a[i, None], b[i, None], c[i, None], context.tensor_core)
                for i in range(len(c))
            ]
        )
        if any(each is not None for each in (a_taint, b_taint, taint)):
            taint = np.zeros(d.shape, np.int64) if taint is None else taint * keeps
            if a_taint is not None:
                taint = np.maximum(taint, a_taint.max(axis=2)[:, :, None])
            if b_taint is not None:
                taint = np.maximum(taint, b_taint.max(axis=2)[:, None, :])
        layout.write(frame, results, d, taint)

    return step


def _wgmma(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    kind = modifiers.need("mma_async", "fence", "commit_group", "wait_group")
    modifiers.need("sync")
    modifiers.need("aligned")
    if kind == "mma_async":
        return _whole_warpgroups("a wgmma", operands, _multiply(modifiers, operands))
    pending = sum(map(operands.integer, operands.exactly(int(kind == "wait_group"))))
    if pending < 0:
        raise malformed(f"{operands.opcode} cannot leave {pending} groups pending")
    group = Group("matmuls", kind == "commit_group", pending if kind == "wait_group" else None)
    operands.operation = operations.Operation("wgmma fence" if kind == "fence" else group)
    steps: dict[str, Step] = {
        "fence": lambda frame: frame.context.warpgroups.fence(frame.lanes),
        "commit_group": lambda frame: frame.context.warpgroups.commit(frame.lanes),
        "wait_group": lambda frame: frame.context.warpgroups.wait(frame.lanes, pending),
    }
    return _whole_warpgroups(f"a wgmma.{kind}", operands, steps[kind])


def _set_register_count(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    """The emulator assigns no registers, so there are always enough."""
    modifiers.need("inc", "dec")
    for required in ("sync", "aligned", "u32"):
        modifiers.need(required)
    if (count := operands.integer(operands.exactly(1)[0])) not in range(24, 257, 8):
        raise malformed(f"setmaxnreg takes a multiple of 8 from 24 to 256, not {count}")
    return whole_warps("a setmaxnreg", operands, lambda frame: None)


ROWS: dict[str, Row] = {"wgmma": _wgmma, "setmaxnreg": _set_register_count}
