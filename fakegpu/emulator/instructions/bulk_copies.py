"""Bulk and tensor copies (TMA), their reductions, and asynchronous stores to other blocks.

Each moves its data when it is issued. Its accesses are an agent's, so they race with whatever has
not waited for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from accy.arithmetic import Function, scalar_function
from accy.ir import Array, Format, Source
from accy.sanitizer import Access, Groups, Memory, Operation, require_initialized
from fakegpu.emulator.errors import malformed, unmodelled
from fakegpu.emulator.execution.frames import Context, Frame, Step
from fakegpu.emulator.execution.spaces import WINDOWS, Piece, is_within
from fakegpu.emulator.instructions.atomics import UPDATES, flushing_add
from fakegpu.emulator.instructions.clusters import with_rank
from fakegpu.emulator.instructions.fragments import read_bytes
from fakegpu.emulator.instructions.loads_stores import take_hints
from fakegpu.emulator.instructions.mbarriers import barrier_in
from fakegpu.emulator.instructions.operands import (
    Input,
    Modifiers,
    Operands,
    Pointer,
    Row,
    format_of,
    is_group,
)
from fakegpu.emulator.instructions.proxies import read_map
from fakegpu.emulator.parsing.syntax import Operand
from fakegpu.emulator.tensor_maps import TensorMap, swizzled

_CHUNK = 16
_BOX_ALIGNMENT = 128
_SIGNAL = "mbarrier::complete_tx::bytes"
_SPACES = ("global", "shared::cta", "shared::cluster")
_DIMENSIONS = ("1d", "2d", "3d", "4d", "5d")
_ORDERED = ("u32", "s32", "u64", "s64", "f16", "bf16")
# The types of each reduction, by the state space that it updates.
REDUCTIONS = {
    "global": {
        "add": ("u32", "s32", "u64", "f32", "f64", "f16", "bf16"),
        **dict.fromkeys(("min", "max"), _ORDERED),
        **dict.fromkeys(("inc", "dec"), ("u32",)),
        **dict.fromkeys(("and", "or", "xor"), ("b32", "b64")),
    },
    "shared::cluster": {
        "add": ("u32", "s32", "u64"),
        **dict.fromkeys(("min", "max"), ("u32", "s32")),
        **dict.fromkeys(("inc", "dec"), ("u32",)),
        **dict.fromkeys(("and", "or", "xor"), ("b32",)),
    },
}
# Repeated, these 16 bits are a NaN in every float format.
_NAN_FILL = np.full(4, 0x7FF7, np.uint16)
_UNREAD = (
    "The copy may still be reading: its thread must first run cp.async.bulk.commit_group and "
    "cp.async.bulk.wait_group.read, and then a barrier if this is another thread."
)
_UNWRITTEN = (
    "The copy may be unfinished: its thread must first run cp.async.bulk.commit_group and "
    "cp.async.bulk.wait_group (without .read), and then a barrier if this is another thread."
)

# Runs of elements, a row for each, and their taint.
_Data = tuple[Array, Array | None]


class _Place(NamedTuple):
    """Runs of `run` elements. In a box, `is_inside` says which of its runs these are."""

    memory: Memory
    starts: Array
    run: int
    is_inside: Array | None = None


class _Lane(NamedTuple):
    """One thread's execution of an instruction. `stores` has what its earlier lanes stored."""

    frame: Frame
    who: Access
    stores: set[Hashable]

    def number(self, source: Input) -> int:
        value = source.read(self.frame)
        require_initialized(self.who, self.frame.taint_of(source.key), "describes a copy with")
        return int(value.flat[0])

    def address(self, pointer: Pointer, alignment: int = _CHUNK) -> int:
        address = int(pointer.read(self.frame, cast(Source, self.who.site)).flat[0])
        if address % alignment:
            detail = f", which is not aligned to {alignment} bytes."
            action = f"gives a copy the address {address:#x}"
            raise self.who.fault("misaligned", self.who.lanes[0], action, detail)
        return address

    def piece(self, space: str, address: int) -> Piece:
        context, addresses = self.frame.context, np.array([address])
        if space == "shared::cluster":
            return next(context.window.split(self.who, addresses))
        return context.spaces.pieces(self.who, space.removesuffix("::cta"), addresses)[0]


def _each_lane(operands: Operands, run: Callable[[_Lane], None]) -> Step:
    def step(frame: Frame) -> None:
        stores: set[Hashable] = set()
        for i in range(len(frame.lanes)):
            one = frame.part(np.array([i]))
            run(_Lane(one, one.access(operands.site), stores))

    return step


def _chunks(piece: Piece, offsets: Array, size: int) -> _Place:
    """The 16 bytes at each of `offsets` from a piece, as elements of `size` bytes."""
    memory = piece.region.memory.view(f"u{size}")
    return _Place(memory, (piece.offsets + offsets) // size, _CHUNK // size)


def _box(lane: _Lane, tensor: TensorMap, corner: Sequence[int], is_store: bool) -> _Place:
    who, size = lane.who, tensor.itemsize
    if corner[0] * size % _CHUNK:
        detail = f", whose first coordinate is not a multiple of {_CHUNK} bytes."
        raise who.fault("misaligned", who.lanes[0], f"copies a box at {tuple(corner)}", detail)
    if is_store and min(corner) < 0:
        detail = ", but a store's coordinates may not be negative."
        raise who.fault("out_of_bounds", who.lanes[0], f"stores a box at {tuple(corner)}", detail)
    run = 1 if tensor.extents[0] * size % _CHUNK else _CHUNK // size
    offsets, is_inside = tensor.box_at(corner, run)
    piece = lane.piece("global", int(np.uint64(tensor.address).view(np.int64)))
    return _chunks(piece, offsets[is_inside], size)._replace(run=run, is_inside=is_inside)


def _read(place: _Place, operation: Operation, tensor: TensorMap | None) -> _Data:
    values, taint = place.memory.read_async(operation, place.starts[None], place.run)
    if tensor is None or place.is_inside is None:
        return values, taint
    if tensor.type.startswith("tf32"):
        values = _to_tf32(values)
    fill = (_NAN_FILL * tensor.fill).view(values.dtype)[0]
    box = np.full((len(place.is_inside), place.run), fill, values.dtype)
    box[place.is_inside], spread = values, None
    if taint is not None:
        spread = np.zeros(box.shape, np.int64)
        spread[place.is_inside] = taint
    return box, spread


def _to_tf32(bits: Array) -> Array:
    """A load through a map of tf32 rounds to the nearest, and to even on a tie."""
    rounded = bits + 0xFFF + (bits >> 13 & 1) & 0xFFFF_E000
    return np.where(np.isnan(bits.view(np.float32)), bits, rounded)


def _write(place: _Place, operation: Operation, data: _Data, reduction: Function | None) -> None:
    kept = slice(None) if place.is_inside is None else place.is_inside
    values, taint = (None if x is None else x.reshape(-1, place.run)[kept] for x in data)
    assert values is not None
    place.memory.write_async(operation, place.starts, values, taint, reduction)


def _reduction(name: str, type: str) -> Function:
    """On the bits of elements."""
    format: Format = format_of(type)
    if name in ("inc", "dec"):
        function = UPDATES[name]
    elif type == "f32":
        function = flushing_add
    elif name in ("min", "max"):
        function = scalar_function(f"f{name}" if format.is_float else f"{name}imum", format)
    else:
        function = scalar_function(name, format)
    return lambda a, b: function(a.view(format.dtype), b.view(format.dtype)).view(a.dtype)


def _tensor_reduction(lane: _Lane, name: str, tensor: TensorMap) -> Function:
    type, allowed = tensor.type.removesuffix(".ftz"), REDUCTIONS["global"][name]
    type = f"b{type[1:]}" if "b32" in allowed and type[0] in "us" else type
    if type not in allowed or type == "f64":
        action = f"reduces a tensor of .{tensor.type} with .{name}"
        raise lane.who.fault("out_of_bounds", lane.who.lanes[0], action, ", which TMA cannot do.")
    return _reduction(name, type)


def _groups_of(context: Context, lane: int) -> Groups:
    if lane not in context.bulk_groups:
        name = f"a bulk copy by {context.batch.thread_name(lane)}"
        agents = (context.clocks.new_agent(lane, name, advice) for advice in (_UNREAD, _UNWRITTEN))
        context.bulk_groups[lane] = Groups(tuple(agents))
    return context.bulk_groups[lane]


def _tensor_operand(operands: Operands, operand: Operand, rank: int) -> tuple[Pointer, list[Input]]:
    if not is_group(operand, "[") or len(operand.items) != 2:
        raise malformed(f"{operands.opcode} needs a tensor map and coordinates, as [map, {{x, y}}]")
    address, corner = operand.items
    coordinates = [operands.source(each, "s32") for each in operands.vector(corner, rank)]
    return operands.pointer(address, None), coordinates


def _ranks(lane: _Lane, mask: int) -> list[int]:
    """The blocks of a multicast. The thread's own comes first, if it is among them."""
    who, size = lane.who, lane.who.batch.grid.cluster_size
    if not 0 < mask < 1 << size:
        action, detail = f"multicasts with the mask {mask:#x}", f", in a cluster of {size} blocks."
        raise who.fault("out_of_bounds", who.lanes[0], action, detail)
    own = who.batch.block_of[who.lanes[0]] % size
    return sorted((rank for rank in range(size) if mask >> rank & 1), key=lambda rank: rank != own)


def _signalled(
    lane: _Lane, space: str, address: int, barrier: int, ranks: Sequence[int] | None
) -> Iterator[tuple[Piece, Piece]]:
    """Each destination of a copy, and the place of the mbarrier that it signals."""
    given = np.array([address, barrier])
    for both in [with_rank(given, np.int64(rank)) for rank in ranks] if ranks else [given]:
        to, signal = (lane.piece(space, each) for each in both.tolist())
        blocks = [cast(Array, x.region.memory.owners)[lane.who.lanes[0]] for x in (to, signal)]
        if blocks[0] != blocks[1]:
            action, detail = "copies to one block", ", but signals an mbarrier in another."
            raise lane.who.fault("out_of_bounds", lane.who.lanes[0], action, detail)
        yield to, signal


def _copy(modifiers: Modifiers, operands: Operands) -> Step:
    is_reduction, is_tensor = modifiers.flag("reduce"), modifiers.flag("tensor")
    rank = int(modifiers.need(*_DIMENSIONS)[0]) if is_tensor else 0
    if is_tensor:
        modifiers.flag("tile")
    to_space, from_space = modifiers.need(*_SPACES), modifiers.need(*_SPACES[:2])
    is_store, is_load = to_space == "global", from_space == "global"
    is_between_blocks = (to_space, from_space) == ("shared::cluster", "shared::cta")
    if not (is_store != is_load or (is_between_blocks and not is_tensor)) or (
        is_reduction and is_load
    ):
        raise malformed(f"{modifiers.opcode} cannot go from .{from_space} to .{to_space}")
    modifiers.need("bulk_group" if is_store else _SIGNAL)
    is_multicast = (
        is_load and to_space == "shared::cluster" and modifiers.flag("multicast::cluster")
    )
    name = modifiers.need(*REDUCTIONS[to_space]) if is_reduction else ""
    type = modifiers.need(*REDUCTIONS[to_space][name]) if name and not is_tensor else ""
    if name == "add" and type in ("f16", "bf16"):
        modifiers.need("noftz")
    take_hints(modifiers, operands)
    modifiers.finish()
    to, source, *rest = operands.exactly(2 + (not is_tensor) + (not is_store) + is_multicast)
    near, far = (source, to) if is_store else (to, source)
    near_space, far_space = (from_space, to_space) if is_store else (to_space, from_space)
    pointer = operands.pointer(near, near_space)
    other, corner = (
        _tensor_operand(operands, far, rank)
        if is_tensor
        else (operands.pointer(far, far_space), [])
    )
    size = None if is_tensor else operands.source(rest.pop(0), "u32")
    signal = None if is_store else operands.pointer(rest.pop(0), to_space)
    mask = operands.source(rest[0], "b16") if is_multicast else None

    def run(lane: _Lane) -> None:
        """`near` is the end that is always in shared memory: a store's source, or the target."""
        who, tensor = lane.who, None
        address = lane.address(pointer, _BOX_ALIGNMENT if is_tensor else _CHUNK)
        if size is None:
            tensor = read_map(lane.frame, who, lane.address(other), rank)
            place = _box(lane, tensor, [lane.number(each) for each in corner], is_store)
            assert place.is_inside is not None
            nbytes = len(place.is_inside) * place.run * tensor.itemsize
            offsets = swizzled(address + np.arange(0, nbytes, _CHUNK), tensor.span) - address
            reduction = _tensor_reduction(lane, name, tensor) if name else None
        else:
            nbytes, piece = _size(lane, size), lane.piece(far_space, lane.address(other))
            offsets = np.arange(0, nbytes, _CHUNK)
            itemsize = format_of(type).nbytes if name else piece.region.itemsize or 4
            place = _chunks(piece, offsets, itemsize)
            reduction = _reduction(name, type) if name else None
        itemsize, verb = place.memory.itemsize, "reduces" if name else "copies"
        reading, writing = "copies asynchronously from", f"{verb} asynchronously to"
        if signal is None:
            reader, writer = _groups_of(lane.frame.context, int(who.lanes[0])).agents
            staged = _chunks(lane.piece(near_space, address), offsets, itemsize)
            data = _read(staged, Operation(who, reader, reading), None)
            if reduction or not _repeats(lane, address, place):
                _write(place, Operation(who, writer, writing), data, reduction)
            return
        ranks = mask and _ranks(lane, lane.number(mask))
        read: _Data | None = None
        for to, at in _signalled(lane, to_space, address, lane.address(signal, 8), ranks):
            barrier = barrier_in(lane.frame, who, at)
            read = read or _read(place, Operation(who, barrier.agent, reading), tensor)
            staged = _chunks(to, offsets, itemsize)
            _write(staged, Operation(who, barrier.agent, writing), read, reduction)
            barrier.receive(who, nbytes)

    return _each_lane(operands, run)


def _repeats(lane: _Lane, source: int, place: _Place) -> bool:
    """Whether another lane of the block has just made this very store, as CUTLASS's do."""
    who, memory = lane.who, place.memory
    block = int(who.batch.block_of[who.lanes[0]])
    is_inside = None if place.is_inside is None else place.is_inside.tobytes()
    key = block, source, id(memory.allocation), place.starts.tobytes(), is_inside
    if is_repeat := key in lane.stores:
        what = f"threads store the same value to {memory.name} at {who.site}"
        who.batch.grid.checker.benign[what] = None
    lane.stores.add(key)
    return is_repeat


def _size(lane: _Lane, source: Input) -> int:
    nbytes, who = lane.number(source), lane.who
    if nbytes % _CHUNK:
        detail = f", which is not a multiple of {_CHUNK}."
        raise who.fault("misaligned", who.lanes[0], f"copies {nbytes} bytes in bulk", detail)
    if nbytes > 1 << 18:
        detail = ", which is more than any shared memory holds."
        raise who.fault("out_of_bounds", who.lanes[0], f"copies {nbytes:,} bytes in bulk", detail)
    return nbytes


def _groups(modifiers: Modifiers, operands: Operands, waits: bool) -> Step:
    only_reads = waits and modifiers.flag("read")
    pending = sum(map(operands.integer, operands.exactly(int(waits))))
    if pending < 0:
        raise malformed(f"{operands.opcode} cannot leave {pending} groups pending")

    def step(frame: Frame) -> None:
        context = frame.context
        for lane in np.intersect1d(frame.lanes, [*context.bulk_groups]).astype(int).tolist():
            groups = context.bulk_groups[lane]
            if not waits:
                groups.commit(context.batch.grid.tick())
                continue
            for agent in groups.agents[: 1 if only_reads else 2]:
                context.clocks.learn(np.array([lane]), agent, groups.finished_before(pending))

    return step


def _prefetch(modifiers: Modifiers, operands: Operands) -> Step:
    is_tensor = modifiers.flag("tensor")
    modifiers.need("L2")
    modifiers.need("global")
    take_hints(modifiers, operands)
    if is_tensor:
        modifiers.flag("tile")
        rank = int(modifiers.need(*_DIMENSIONS)[0])
        modifiers.finish()
        _tensor_operand(operands, operands.exactly(1)[0], rank)
    else:
        address, size = operands.exactly(2)
        operands.pointer(address, "global")
        operands.source(size, "u32")
    return lambda frame: None


def _bulk(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("async")
    modifiers.need("bulk")
    kind = modifiers.take("commit_group", "wait_group", "prefetch")
    if kind == "prefetch":
        return _prefetch(modifiers, operands)
    return (
        _groups(modifiers, operands, kind == "wait_group") if kind else _copy(modifiers, operands)
    )


def _remote_store(modifiers: Modifiers, operands: Operands) -> Step:
    """`st.async` and `red.async`, which are in the generic proxy."""
    modifiers.need("async")
    if not modifiers.flag(_SIGNAL):
        raise unmodelled(f"{modifiers.opcode}, only its form that signals an mbarrier")
    modifiers.take("weak", "relaxed")
    modifiers.flag("cluster")
    space = modifiers.take("shared::cluster")
    if modifiers.name == "red":
        name = modifiers.need(*REDUCTIONS["shared::cluster"])
        type, count = modifiers.need(*REDUCTIONS["shared::cluster"][name]), 1
        reduction = _reduction(name, type)
    else:
        type = modifiers.need(*(f"{kind}{bits}" for kind in "busf" for bits in (32, 64)))
        count, reduction = modifiers.vector_length(), None
    size = format_of(type).nbytes
    if count * size > _CHUNK:
        raise malformed(f"{modifiers.opcode} would move more than {_CHUNK} bytes")
    to, source, at = operands.exactly(3)
    pointer, signal = operands.pointer(to, space), operands.pointer(at, space)
    inputs = [operands.source(each, type) for each in operands.vector(source, count)]

    def run(lane: _Lane) -> None:
        who, addresses = (
            lane.who,
            np.array([lane.address(pointer, count * size), lane.address(signal, 8)]),
        )
        if space is None and not is_within("shared", addresses).all():
            raise who.fault("out_of_bounds", who.lanes[0], "stores asynchronously outside .shared")
        addresses -= 0 if space else WINDOWS["shared"]
        address, signalled = addresses.tolist()
        ((piece, place),) = _signalled(lane, "shared::cluster", address, signalled, None)
        barrier, (data, taint) = barrier_in(lane.frame, who, place), read_bytes(lane.frame, inputs)
        target = _chunks(piece, np.zeros(1, np.int64), size)._replace(run=count)
        taint = None if taint is None else taint.reshape(count, size).max(axis=1)
        operation = Operation(who, barrier.agent, "stores asynchronously to", False)
        _write(target, operation, (data.view(f"u{size}"), taint), reduction)
        barrier.receive(who, count * size)

    return _each_lane(operands, run)


ROWS: dict[str, Row] = {
    "cp.async.bulk": _bulk,
    "cp.reduce": _bulk,
    "st.async": _remote_store,
    "red.async": _remote_store,
}
