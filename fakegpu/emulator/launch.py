"""A launch: its global memory, and its blocks run batch by batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from accy.backends.interp.memory import Memory
from accy.backends.interp.threads import Batch, Grid
from accy.backends.ptx.entries import check_argument_size
from accy.backends.ptx.symbols import user_name
from accy.ir import AccyError, GpuTarget
from accy.runtime.device import Buffer, Dispatch
from fakegpu.emulator import limits
from fakegpu.emulator.counters import Counts
from fakegpu.emulator.decoder import Program
from fakegpu.emulator.frames import Context
from fakegpu.emulator.machine import Machine
from fakegpu.emulator.spaces import WINDOWS, Region, Space, Spaces, global_space, variable_region
from fakegpu.emulator.syntax import Unit, Variable

# Few enough lanes for a register to stay in cache, yet enough to hide Python's cost.
_BATCH_LANES = 1 << 15
_BATCH_BYTES = 1 << 22
_BATCH_REGISTERS = 1 << 24
# How many turns resting batches take before the next is let in, unless they are all stuck.
_TURNS = 4


@dataclass(frozen=True)
class Loaded:
    """An entry, with the memory of the module's global and constant variables."""

    program: Program
    storage: Mapping[Variable, Buffer]
    # A driver hands out lasting addresses, and so lays out global memory itself.
    layout: Callable[[Dispatch], tuple[Space, dict[Variable, int]]] | None = None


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


def run(dispatch: Dispatch, target: GpuTarget, counts: Counts | None) -> None:
    """Run to the end, or raise the first fault."""
    _check_block(dispatch)
    machines = _machines(dispatch, target, counts)
    alive: list[Machine] = []
    with np.errstate(all="ignore"):
        while True:
            is_stuck = all(machine.is_stuck for machine in alive)
            has_room = sum(machine.threads for machine in alive) < limits.WAITING_THREADS
            if has_room and (following := next(machines, None)):
                alive.append(following)
            elif not alive:
                return
            elif is_stuck:
                nobody = "no other thread" if has_room else "no thread that a GPU has room to start"
                raise alive[0].timeout(nobody)
            for _ in range(_TURNS):
                for machine in alive:
                    machine.run()
                alive = [machine for machine in alive if machine.resting]


def _check_block(dispatch: Dispatch) -> None:
    function, block = dispatch.module.loaded.program.function, dispatch.block
    most, required = function.max_threads, function.required_block
    if required not in (None, block) or (most and math.prod(block) > most):
        rule = f"a block of {required}" if required else f"at most {most} threads"
        raise AccyError("bad_launch", f"{dispatch.module.name} takes {rule}, not block={block}")


def _machines(dispatch: Dispatch, target: GpuTarget, counts: Counts | None) -> Iterator[Machine]:
    module = dispatch.module
    loaded: Loaded = module.loaded
    program = loaded.program
    space, addresses = (loaded.layout or _global_memory)(dispatch)
    arguments = {}
    for variable, param, arg in zip(program.params, module.params, dispatch.args, strict=True):
        value = np.uint64(addresses.get(variable, 0)) if isinstance(arg, Buffer) else arg
        check_argument_size(module.name, param.name, value.nbytes, variable.nbytes)
        arguments[variable] = value.tobytes()
    grid = Grid(module.name, dispatch.grid, dispatch.block)
    size = _blocks_in_batch(program, grid.block_threads, dispatch.shared_bytes)
    for first in range(0, grid.block_count, size):
        batch = Batch(grid, first, min(size, grid.block_count - first))
        spaces = Spaces(
            batch,
            space,
            addresses,
            program.variables,
            arguments,
            dispatch.shared_bytes,
            program.dialect,
        )
        context = Context(batch, spaces, arguments, target.tensor_core, counts)
        yield Machine(program, context)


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
    buffers = {**loaded.storage, **{v: arg for v, arg in given if isinstance(arg, Buffer)}}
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
        is_given = variable.space == "param"
        regions.append(
            Region(memory, buffer.format.nbytes) if is_given else variable_region(variable, memory)
        )
    space = global_space(regions)
    bases = dict(zip(buffers, space.bases, strict=True))
    if program.dialect != "accy":
        # Other compilers' code may compare two pointers to one buffer.
        first: dict[Buffer, int] = {}
        bases = {
            variable: first.setdefault(buffers[variable], at) for variable, at in bases.items()
        }
    return space, bases
