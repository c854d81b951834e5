"""A launch: its global memory, and its blocks run batch by batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from accy.backends.ptx.entries import check_argument_size
from accy.backends.ptx.symbols import user_name
from accy.ir import WARP, AccyError, Dim3, GpuTarget, require
from accy.runtime.handles import Buffer, Dispatch
from accy.sanitizer import AccessLog, Checker, Findings, Grid, Memory, Storage, Window, schedule
from fakegpu.emulator.execution.counters import Counts
from fakegpu.emulator.execution.engines import Compilation, Forecast, engine_setting
from fakegpu.emulator.execution.frames import Context
from fakegpu.emulator.execution.machine import Machine
from fakegpu.emulator.execution.spaces import (
    WINDOWS,
    Region,
    Space,
    Spaces,
    global_space,
    variable_region,
)
from fakegpu.emulator.execution.views import ViewedMemory
from fakegpu.emulator.instructions.calls import TrapError
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.parsing.syntax import WORKSPACE, Function, Unit, Variable
from fakegpu.emulator.tensor_maps import TensorMap, driver_type

# Few enough lanes for a register to stay in cache, yet enough to hide Python's cost.
_BATCH_LANES = 1 << 15
_BATCH_BYTES = 1 << 22
_BATCH_REGISTERS = 1 << 24
# The most that an H100 allows, and only for a kernel that opts in.
MOST_BLOCKS_IN_CLUSTER = 16
# The multiprocessors of the largest GPU of each target, and the blocks and threads that each holds.
_CAPACITIES = {75: (72, 16, 1024), 80: (108, 32, 2048), 90: (132, 32, 2048)}
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Loaded:
    """An entry, with the memory of the module's global and constant variables."""

    program: Program
    storage: Mapping[Variable, Buffer]
    static_shared_bytes: int
    variables: tuple[Variable, ...]
    # A driver's addresses outlast a launch, so it lays out global memory itself.
    layout: Callable[[Dispatch], tuple[Space, dict[Variable, int]]] | None = None
    # The numbers of the blocks to run, if not all.
    sample: tuple[int, ...] = ()
    # A driver's launch may give a cluster's extents, and says whether it is cooperative.
    # Any other is cooperative if all its blocks fit on the GPU at once.
    cluster: Dim3 | None = None
    is_cooperative: bool | None = None
    # If there is one, it gains what the launch does to each allocation in global memory.
    logs: dict[Storage, AccessLog] | None = None


def initial_bytes(unit: Unit, variable: Variable, addresses: Mapping[Variable, int]) -> bytes:
    """What the start of a variable holds, given the global address of each of the module's."""
    data = bytearray(variable.initial)
    for at, size, shift, target, addend, is_generic, _ in variable.relocations:
        if isinstance(target, str):
            address = unit.function_addresses[target]
        else:
            address = addresses[target] + WINDOWS[target.space] * is_generic
        data[at : at + size] = (((address + addend) >> shift) % 256**size).to_bytes(size, "little")
    return bytes(data)


def run(
    dispatch: Dispatch, target: GpuTarget, counts: Counts | None, found: Findings | None
) -> None:
    """Run to the end, or raise the first fault that `found` does not collect."""
    _check_block(dispatch)
    loaded: Loaded = dispatch.module.loaded
    setting, compilation = engine_setting(), Compilation.of(loaded.program, target.tensor_core)
    threads = math.prod(dispatch.grid) * math.prod(dispatch.block)
    is_tiny = setting == "auto" and compilation.is_quicker_without(threads)
    if counts or loaded.sample or is_tiny or setting == "reference":
        _interpret(dispatch, target, counts, _checker(loaded, found))
        return
    compilation.advance(compilation.interpreted if setting == "auto" else math.inf)
    if not compilation.is_over and _interpret_until_compiled(dispatch, target, found, compilation):
        return

    def interpret(found: Findings | None) -> None:
        _interpret(dispatch, target, None, _checker(loaded, found))

    engine = compilation.engine
    native = engine and engine.run(next(_contexts(dispatch, target, None, Checker(), most=1)))
    if not native:
        interpret(found)
    elif setting == "both":
        native.compare(loaded.logs, interpret)
    else:
        native.publish_logs()


def _checker(loaded: Loaded, found: Findings | None) -> Checker:
    return Checker(found, allows_benign=loaded.program.policy.allows_benign_races)


class _Compiled(Exception):
    """There is native code now, and the launch has been undone."""


def _interpret_until_compiled(
    dispatch: Dispatch, target: GpuTarget, found: Findings | None, compilation: Compilation
) -> bool:
    """Whether the launch ended first."""
    checker = _checker(dispatch.module.loaded, found)
    checker.keeps_originals = True

    def stop() -> None:
        # A replay follows a fault, at which the native engine would give up.
        if not checker.is_replay:
            checker.restore()
            checker.benign.clear()
            raise _Compiled

    forecast = Forecast(compilation, stop)
    try:
        _interpret(dispatch, target, None, checker, forecast)
    except _Compiled:
        return False
    forecast.tally()
    return True


def _interpret(
    dispatch: Dispatch,
    target: GpuTarget,
    counts: Counts | None,
    checker: Checker,
    forecast: Forecast | None = None,
) -> None:
    """Run on the reference engine."""
    program: Program = dispatch.module.loaded.program
    room = _resident_blocks(dispatch, target)

    def has_room_beside(resident: list[Machine]) -> bool:
        return sum(each.live_blocks() for each in resident) < room

    def once() -> None:
        if counts:
            counts.clear()
        contexts = _contexts(dispatch, target, counts, checker)
        for machine in schedule((Machine(program, x, forecast) for x in contexts), has_room_beside):
            machine.run()

    try:
        checker.run(once)
    except TrapError as trap:
        if _is_cooperative(dispatch, room) or all(x.name != WORKSPACE for x in program.variables):
            raise
        advice = f"A grid's barrier needs a cooperative launch, of at most {room:,} such blocks."
        raise TrapError(trap.kind, f"{trap.message.rstrip('.')}. {advice}", trap.source) from None


def _resident_blocks(dispatch: Dispatch, target: GpuTarget) -> int:
    """The most that a GPU runs at once. Registers, which the emulator does not assign, may bind."""
    nearest = max((sm for sm in _CAPACITIES if sm <= target.sm), default=min(_CAPACITIES))
    processors, blocks, threads = _CAPACITIES[nearest]
    reserved = _RESERVED_SHARED_BYTES * (target.sm >= 80)
    shared = dispatch.module.static_shared_bytes + dispatch.shared_bytes + reserved
    by_threads = threads // WARP // -(-math.prod(dispatch.block) // WARP)
    by_memory = (target.max_shared_bytes + reserved) // max(shared, 1)
    return processors * max(min(blocks, by_threads, by_memory), 1)


def _is_cooperative(dispatch: Dispatch, room: int) -> bool:
    given: bool | None = dispatch.module.loaded.is_cooperative
    return math.prod(dispatch.grid) <= room if given is None else given


def _check_block(dispatch: Dispatch) -> None:
    function, block = dispatch.module.loaded.program.function, dispatch.block
    most, required = function.max_threads, function.required_block
    if required not in (None, block) or (most and math.prod(block) > most):
        rule = f"a block of {required}" if required else f"at most {most} threads"
        raise AccyError("bad_launch", f"{dispatch.module.name} takes {rule}, not block={block}")


def cluster_of(function: Function, grid: Dim3, given: Dim3 | None) -> Dim3 | None:
    """The extents of a launch's clusters, from the kernel or else as `given`, if it has any."""
    cluster, name = function.required_cluster or given, user_name(function.name)
    if cluster is None:
        problem = f"{name} must be launched in clusters, and gives no .reqnctapercluster"
        require(not function.needs_clusters, "bad_launch", problem)
        return None
    most = min(function.max_cluster_size or MOST_BLOCKS_IN_CLUSTER, MOST_BLOCKS_IN_CLUSTER)
    require(
        given in (None, cluster), "bad_launch", f"{name} takes clusters of {cluster}, not {given}"
    )
    problem = f"a cluster of {name} has at most {most} blocks, not {cluster}"
    require(math.prod(cluster) <= most, "bad_launch", problem)
    divides = all(extent % size == 0 for extent, size in zip(grid, cluster, strict=True))
    require(divides, "bad_launch", f"grid={grid} is not a multiple of {name}'s clusters, {cluster}")
    return cluster


def _contexts(
    dispatch: Dispatch,
    target: GpuTarget,
    counts: Counts | None,
    checker: Checker,
    most: int | None = None,
) -> Iterator[Context]:
    """One for each batch, of `most` blocks if that is given."""
    module = dispatch.module
    loaded: Loaded = module.loaded
    program = loaded.program
    space, addresses = (loaded.layout or _global_memory)(dispatch)
    if loaded.logs is not None:
        for allocation in (region.memory.allocation for region in space.regions):
            storage = allocation.storage
            whole = storage.whole if isinstance(storage, Window) else storage
            allocation.log = loaded.logs.setdefault(whole, AccessLog())
    arguments = {}
    args = list(dispatch.args)
    for each in dispatch.descriptors:
        address = addresses[program.params[each.at]] + cast(Buffer, args[each.at]).offset
        tensor = TensorMap(
            address, driver_type(each.type), *each.layout(args), swizzle=each.swizzle
        )
        args[each.at] = np.void(tensor.to_bytes())
    for variable, param, arg in zip(program.params, module.params, args, strict=True):
        value = (
            np.uint64(addresses.get(variable, 0) + arg.offset) if isinstance(arg, Buffer) else arg
        )
        check_argument_size(module.name, param.name, value.nbytes, variable.nbytes)
        arguments[variable] = value.tobytes()
    grid = Grid(
        module.name,
        dispatch.grid,
        dispatch.block,
        checker,
        loaded.sample,
        cluster=cluster_of(program.function, dispatch.grid, loaded.cluster),
        is_asynchronous=program.is_asynchronous,
    )
    room = _resident_blocks(dispatch, target)
    most = most or _blocks_in_batch(program, grid.block_threads, dispatch.shared_bytes)
    if program.waits_on_memory and grid.block_count > room:
        # Whole batches then fill the GPU exactly, so one block too many is a deadlock.
        most = max(size for size in range(1, min(most, room) + 1) if room % size == 0)
    for batch in grid.batches(most):
        spaces = Spaces(
            batch,
            space,
            addresses,
            program.variables,
            arguments,
            dispatch.shared_bytes,
            program.policy,
        )
        yield Context(
            batch,
            spaces,
            arguments,
            target.tensor_core,
            counts,
            program.wgmma_registers,
            _is_cooperative(dispatch, room),
        )


def _blocks_in_batch(program: Program, threads: int, dynamic_bytes: int) -> int:
    nbytes = dynamic_bytes + program.bytes_in("shared") + program.bytes_in("local") * threads
    most = min(
        _BATCH_LANES // threads,
        _BATCH_BYTES // (nbytes or 1),
        _BATCH_REGISTERS // (threads * (program.most_live or 1)),
    )
    return max(most, 1)


def _global_memory(dispatch: Dispatch) -> tuple[Space, dict[Variable, int]]:
    """The global space, and the address in it of each variable and of each parameter's buffer."""
    loaded: Loaded = dispatch.module.loaded
    program = loaded.program
    given = zip(program.params, dispatch.args, strict=True)
    # The module's own come first, so that their addresses are the same in every launch.
    passed = {**loaded.storage, **{v: arg for v, arg in given if isinstance(arg, Buffer)}}
    buffers = {v: each.view.whole if each.view else each for v, each in passed.items()}
    written = {buffers[variable] for variable in program.written & buffers.keys()}
    memories: dict[Buffer, Memory] = {}
    names = {v: each.name for v, each in zip(program.params, dispatch.module.params, strict=True)}
    regions = []
    for variable, buffer in buffers.items():
        name = names.get(variable) or user_name(variable.name)
        if buffer not in memories:
            # An address that an earlier launch left in memory can only be the module's own.
            is_constant = buffer not in written and not buffer.is_borrowed
            memories[buffer] = Memory.of(name, buffer.storage, read_only=is_constant)
        memory = memories[buffer].renamed(name)
        if view := passed[variable].view:
            pointers = {names[v]: x.offset for v, x in passed.items() if buffers[v] is buffer}
            memory = ViewedMemory(name, memory.allocation, view.covered, pointers)
        is_given, size = variable.space == "param", passed[variable].format.nbytes
        regions.append(Region(memory, size) if is_given else variable_region(variable, memory))
    space = global_space(regions)
    bases = dict(zip(buffers, space.bases, strict=True))
    if program.policy.aliases_share_address:
        first: dict[Buffer, int] = {}
        bases = {
            variable: first.setdefault(buffers[variable], at) for variable, at in bases.items()
        }
    return space, bases
