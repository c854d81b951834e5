"""Loads and stores of the matrices that a warp holds: `ldmatrix`, `stmatrix` and `wmma`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import WARP, Array
from accy.sanitizer import Access, require_initialized
from fakegpu.emulator.execution.frames import Frame
from fakegpu.emulator.execution.warp_sync import whole_warps
from fakegpu.emulator.instructions import mma
from fakegpu.emulator.instructions.fragments import Layout, read_bytes, tiled, write_bytes
from fakegpu.emulator.instructions.loads_stores import gather, scatter
from fakegpu.emulator.instructions.operands import Modifiers, Operands, Row, SyncPoint
from fakegpu.emulator.instructions.operations import Operation, Transfer
from fakegpu.emulator.parsing.syntax import Literal, Operand

_ROW_BYTES = 16


def _small_matrices(modifiers: Modifiers) -> None:
    for required in ("sync", "aligned", "m8n8", "b16"):
        modifiers.need(required)


def _vector_and_address(given: Sequence[Operand], is_load: bool) -> tuple[Operand, Operand]:
    return (given[0], given[1]) if is_load else (given[1], given[0])


def _by_rows(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    """`ldmatrix` and `stmatrix`. A row counts as an access by the lane that gives its address."""
    _small_matrices(modifiers)
    count, is_turned = int(modifiers.need("x1", "x2", "x4")[1]), modifiers.flag("trans")
    space, is_load = modifiers.space("shared"), modifiers.name == "ldmatrix"
    vector, address = _vector_and_address(operands.exactly(2), is_load)
    pointer, site = operands.pointer(address, space), operands.site
    registers = operands.vector(vector, count)
    results = [operands.destination(x, "b32") for x in registers if is_load]
    inputs = [operands.source(x, "b32") for x in registers if not is_load]
    # Where each byte of each lane's registers lies among the bytes of its warp's rows.
    cells: Array = np.arange(count * 8 * _ROW_BYTES).reshape(count, 8, 8, 2)
    cells = (cells.swapaxes(1, 2) if is_turned else cells).reshape(count, WARP, 4).swapaxes(0, 1)
    order = cells.ravel() if is_load else np.argsort(cells.ravel())
    transfer = Transfer(is_load, "b32", order=tuple(order.tolist()))
    operands.operation = Operation(transfer, inputs, results)

    def rearranged(data: Array | None) -> Lanes:
        if data is None:
            return None
        moved = data.reshape(-1, len(order)).take(order, axis=1)
        return moved.reshape(-1, 4 * count if is_load else _ROW_BYTES)

    def step(frame: Frame) -> None:
        rows = frame if count == 4 else frame.part(np.flatnonzero(frame.lane_ids < 8 * count))
        addresses = pointer.read(rows, site)
        rows.count(operands.instruction, space, addresses, _ROW_BYTES)
        if is_load:
            data, taint = gather(rows, site, space, addresses, _ROW_BYTES)
            write_bytes(frame, results, rearranged(data), rearranged(taint))
        else:
            data, taint = read_bytes(frame, inputs)
            scatter(rows, site, space, addresses, rearranged(data), rearranged(taint))

    return whole_warps("an ldmatrix" if is_load else "a stmatrix", operands, step)


def _transpose(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    _small_matrices(modifiers)
    modifiers.need("trans")
    to, source = operands.exactly(2)
    inputs, results = [operands.source(source, "b32")], [operands.destination(to, "b32")]
    before, after = tiled("a", "b16", 8, 8), tiled("b", "b16", 8, 8)

    def step(frame: Frame) -> None:
        matrices = before.read(frame, inputs)
        after.write(frame, results, matrices, before.taint(frame, inputs) if frame.taint else None)

    return whole_warps("a movmatrix", operands, step)


def _wmma_layout(modifiers: Modifiers, operand: str) -> Layout:
    is_sum = operand == "c"
    type = modifiers.need(*(mma.SUMS if is_sum else mma.KIND_OF))
    kinds = [kind for kind in mma.KINDS if type in (kind.sums if is_sum else kind.factors)]
    shape = modifiers.need(*dict.fromkeys(shape for kind in kinds for shape in kind.wmma))
    return mma.layout(operand, type, shape, is_wmma=True)


def _require_aligned_and_uniform(who: Access, value: Lanes, alignment: int) -> None:
    """`value` is a matrix's address or stride, in bytes."""
    if (is_off := value % alignment != 0).any():
        detail = f", whose address and stride must be multiples of {alignment} bytes."
        raise who.fault("misaligned", who.first(is_off)[0], "moves a matrix", detail)
    if value.ndim and (differs := value != value[::WARP].repeat(WARP)).any():
        detail = ", but the lanes of its warp differ in its address or stride."
        raise who.fault("divergent_barrier", who.first(differs)[0], "moves a matrix", detail)


def _wmma(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    """A load or a store is the whole warp's, so it is ordered with what any lane does around it."""
    action = modifiers.need("load", "store", "mma")
    if action == "mma":
        return mma.multiply(modifiers, operands)
    modifiers.need("sync")
    modifiers.flag("aligned")
    is_load = action == "load"
    operand = modifiers.need(*("abc" if is_load else "d")).replace("d", "c")
    layout = _wmma_layout(modifiers, operand)
    usual = "col" if operand == "b" else "row"
    order = modifiers.need(*(("row", "col") if layout.bits >= 8 else [usual]))
    space, site = modifiers.space("global", "shared"), operands.site
    vector, address = _vector_and_address(operands.exactly(2, 3), is_load)
    rows, columns = np.divmod(layout.cells, layout.shape[2])
    lines, places = (rows, columns) if order == "row" else (columns, rows)
    length = int(places.max()) + 1
    pointer = operands.pointer(address, space)
    pitch = operands.source(operands.all[2] if operands.all[2:] else Literal(length), "u32")
    registers = operands.vector(vector, layout.registers)
    results = [operands.destination(x, layout.word) for x in registers if is_load]
    inputs = [operands.source(x, layout.word) for x in registers if not is_load]
    # The elements of one word move together where they are adjacent in memory.
    run = max(32 // layout.bits, 1) if order == usual else 1
    nbytes, alignment = run * layout.bits // 8, min(_ROW_BYTES, length * layout.bits // 8)

    def parts(frame: Frame) -> Iterator[Array]:
        """The addresses of each part of the fragment, but for those that repeat another."""
        who = frame.access(site)
        start = pointer.read(frame, site)
        step = pitch.read(frame).astype(np.int64) * layout.bits // 8
        require_initialized(who, frame.taint_of(pitch.key), "takes a stride from")
        _require_aligned_and_uniform(who, start, alignment)
        _require_aligned_and_uniform(who, step, alignment)
        for i in range(0, layout.shape[1] * layout.shape[2] // WARP, run):
            line, place = lines[frame.lane_ids, i], places[frame.lane_ids, i]
            addresses = start + line * step + place * layout.bits // 8
            frame.count(operands.instruction, space, addresses, nbytes)
            yield addresses

    def load(frame: Frame) -> None:
        found = [gather(frame, site, space, each, nbytes) for each in parts(frame)]
        found *= layout.cells.shape[1] // (run * len(found))
        taint = None
        if any(each is not None for _, each in found):
            taint = np.hstack([np.zeros(x.shape, np.int64) if m is None else m for x, m in found])
        write_bytes(frame, results, np.hstack([data for data, _ in found]), taint)

    def store(frame: Frame) -> None:
        data, taint = read_bytes(frame, inputs)
        for i, addresses in enumerate(parts(frame)):
            own = slice(i * nbytes, (i + 1) * nbytes)
            own_taint = None if taint is None else taint[:, own]
            scatter(frame, site, space, addresses, data[:, own], own_taint)

    def step(frame: Frame) -> None:
        frame.context.batch.warp_barrier(frame.lanes)
        (load if is_load else store)(frame)
        frame.context.batch.warp_barrier(frame.lanes)

    return whole_warps(f"a wmma.{action}", operands, step)


ROWS: dict[str, Row] = {
    "ldmatrix": _by_rows,
    "stmatrix": _by_rows,
    "movmatrix": _transpose,
    "wmma": _wmma,
}
