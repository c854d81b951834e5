"""Proxy fences, and the instructions that edit and publish tensor maps."""

from __future__ import annotations

import numpy as np

from accy.sanitizer import Access, Memory, Proxy, by_group, require_initialized
from fakegpu.emulator import tensor_maps
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame, Step
from fakegpu.emulator.execution.spaces import Piece
from fakegpu.emulator.execution.warp_sync import whole_warps
from fakegpu.emulator.instructions.loads_stores import SCOPES, each_piece, require_writable
from fakegpu.emulator.instructions.operands import Action, Modifiers, Operands, Row, format_of
from fakegpu.emulator.instructions.operations import Operation
from fakegpu.emulator.tensor_maps import TensorMap

_ASYNC = {
    None: [Proxy.ASYNC_SHARED, Proxy.ASYNC_GLOBAL],
    "global": [Proxy.ASYNC_GLOBAL],
    "shared::cta": [Proxy.ASYNC_SHARED],
    "shared::cluster": [Proxy.ASYNC_SHARED],
}
_WORDS = tensor_maps.NBYTES // 4
_MAP_ALIGNMENT = 64


def _fence_of(proxies: list[Proxy]) -> Step:
    return lambda frame: frame.context.clocks.proxy_fence(frame.lanes, proxies)


def _proxy_fence(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("proxy")
    kind = modifiers.need("alias", "async", "async::generic", "tensormap::generic")
    if kind == "alias":
        operands.exactly(0)
        # No two addresses are mapped to one byte.
        return _fence_of([])
    if kind == "async":
        proxies = _ASYNC[modifiers.take("global", "shared::cta", "shared::cluster")]
        operands.exactly(0)
        operands.operation = Operation(
            "proxy fence" if Proxy.ASYNC_SHARED in proxies else "nothing"
        )
        return _fence_of(proxies)
    is_release = modifiers.need("release", "acquire") == "release"
    if kind == "async::generic":
        modifiers.need(f"sync_restrict::shared::{'cta' if is_release else 'cluster'}")
        modifiers.need("cluster")
        operands.exactly(0)
        return _fence_of([Proxy.ASYNC_SHARED])
    modifiers.need(*SCOPES)
    if is_release:
        operands.exactly(0)
        return _fence_of([Proxy.TENSOR_MAP])
    address, size = operands.exactly(2)
    _require_whole_map(operands, operands.integer(size))

    def acquire(frame: Frame, who: Access, piece: Piece) -> None:
        for offset, lanes in by_group(who.lanes, np.broadcast_to(piece.offsets, who.lanes.shape)):
            memory, index = _map_words(who, piece.region.memory, offset)
            memory.acquire_tensor_map(who._replace(lanes=lanes), index, _WORDS)

    return each_piece(operands, address, None, acquire, 0)


def _init_fence(modifiers: Modifiers, operands: Operands) -> Step:
    for required in ("mbarrier_init", "release", "cluster"):
        modifiers.need(required)
    operands.exactly(0)
    return _fence_of([Proxy.MBARRIER_INIT])


def _require_whole_map(operands: Operands, size: int) -> None:
    if size != tensor_maps.NBYTES:
        raise malformed(f"{operands.opcode} takes the size {tensor_maps.NBYTES}, not {size}")


def _map_words(who: Access, memory: Memory, offset: int) -> tuple[Memory, np.int64]:
    words = memory.view(np.uint32)
    return words, words.index_of(who, np.int64(offset), _MAP_ALIGNMENT // 4)


def read_map(frame: Frame, who: Access, address: int, rank: int) -> TensorMap:
    """The tensor map that one lane names by its generic address."""
    (piece,) = frame.context.spaces.pieces(who, None, np.int64(address))
    if piece.space in ("shared", "local"):
        advice = "It must be in global or constant memory, or be a __grid_constant__ parameter."
        action = f"uses a tensor map in .{piece.space} memory"
        raise who.fault("out_of_bounds", who.lanes[0], action, f". {advice}")
    memory, index = _map_words(who, piece.region.memory, piece.offsets)
    words, taint = memory.load_tensor_map(who, index, _WORDS)
    require_initialized(who, taint, "takes a tensor map from")
    found = TensorMap.read(words.tobytes())
    problem = found.problem()
    if not problem and len(found.extents) != rank:
        problem = f"it has {len(found.extents)} dimensions, and the instruction has {rank}"
    if problem:
        action = f"uses a bad tensor map in {memory.name}"
        raise who.fault("out_of_bounds", who.lanes[0], action, f": {problem}.")
    found.require_modelled()
    return found


def _replace(modifiers: Modifiers, operands: Operands) -> Step:
    modifiers.need("tile")
    modifiers.need("b1024")
    name = modifiers.need(*tensor_maps.FIELDS)
    field, start = tensor_maps.FIELDS[name]
    type, space = modifiers.need(f"b{8 * field.base.itemsize}"), modifiers.space("global", "shared")
    address, *axis, value = operands.exactly(3 if field.shape else 2)
    for each in map(operands.integer, axis):
        if not 0 <= each < field.shape[0]:
            raise malformed(f"a tensor map has no {name} number {each}")
        start += each * field.base.itemsize
    source = operands.source(value, type)

    def store(frame: Frame, who: Access, piece: Piece) -> None:
        require_writable(who, piece)
        memory = piece.region.memory.view(format_of(type).dtype)
        index = memory.index_of(who, piece.offsets + start)
        memory.store(who, index, source.read(frame), frame.taint_of(source.key))

    return each_piece(operands, address, space, store, 0)


def _publish(modifiers: Modifiers, operands: Operands) -> Action:
    """Each lane of a warp copies a word, and they release the whole map together."""
    for required in ("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"):
        modifiers.need(required)
    modifiers.need(*SCOPES)
    to, source, size = operands.exactly(3)
    _require_whole_map(operands, operands.integer(size))
    pointers = {
        "shared": operands.pointer(source, "shared"),
        "global": operands.pointer(to, "global"),
    }

    def step(frame: Frame) -> None:
        if operands.around.policy.map_copy_orders_warp:
            frame.context.batch.warp_barrier(frame.lanes)
        who = frame.access(operands.site)
        words, taint = np.zeros(len(who.lanes), np.uint32), np.zeros(len(who.lanes), np.int64)
        for space, pointer in pointers.items():
            addresses = pointer.read(frame, operands.site) + 4 * frame.lane_ids.astype(np.int64)
            for piece in frame.context.spaces.pieces(who, space, addresses):
                part, at, memory = (
                    piece.part_of(who),
                    piece.rows,
                    piece.region.memory.view(np.uint32),
                )
                index = memory.index_of(part, piece.offsets)
                if space == "shared":
                    words[at], found = memory.load(part, index)
                    taint[at] = 0 if found is None else found
                else:
                    memory.store(part, index, words[at], taint[at], may_be_padding=True)
        frame.context.batch.warp_barrier(frame.lanes)
        frame.context.clocks.proxy_fence(frame.lanes, [Proxy.TENSOR_MAP])

    return whole_warps("a tensormap.cp_fenceproxy", operands, step)


def _tensor_map(modifiers: Modifiers, operands: Operands) -> Action:
    is_replace = modifiers.need("replace", "cp_fenceproxy") == "replace"
    return (_replace if is_replace else _publish)(modifiers, operands)


ROWS: dict[str, Row] = {
    "fence.proxy": _proxy_fence,
    "fence.mbarrier_init": _init_fence,
    "membar.proxy": _proxy_fence,
    "tensormap": _tensor_map,
}
