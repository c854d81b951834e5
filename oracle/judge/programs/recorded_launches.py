"""One launch of a plan, run again: on the interpreter, or alone on its own device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from accy.ir import Array, Kernel, Port, Target, Type, as_format
from accy.passes.plan import Plan, Slot
from accy.runtime.device import Device
from accy.runtime.executable import Executable, Record
from oracle.judge.diagnosis.mismatches import Label
from oracle.judge.interpreter import interpret
from oracle.truth import Enclosure


def on_interpreter(
    record: Record, kernel: Kernel, target: Target
) -> tuple[list[Array], list[Enclosure]]:
    """What `kernel` writes in the launch's place, and what it may write on another device."""
    launch = record.launch
    outputs: list[Array | Type] = [Type(as_format(x.dtype), x.shape) for x in record.outputs]
    if launch.updates:
        outputs[0] = record.inputs[0].reshape(outputs[0].shape)
    workspace = [np.zeros(slot.count, slot.format.dtype) for slot in launch.workspace]
    args = [*record.inputs, *outputs, *workspace, *launch.scalars]
    results = interpret(kernel, target, grid=launch.grid, block=launch.block, args=args)
    written = [results[len(record.inputs) + position] for position in range(len(outputs))]
    return [values for values, _ in written], [allowed for _, allowed in written]


def alone(record: Record, device: Device, inputs: Sequence[Array]) -> list[Array]:
    """What the launch's code writes from other inputs."""
    launch = record.launch
    plan = Plan(launch.graph, device.target, launch.reads, launch.writes, (launch,))
    return Executable(launch.graph, plan, device).capture(inputs).outputs


def positions(
    slots: Sequence[Slot], held: Sequence[Array], ports: Sequence[Slot], ends: Sequence[Array]
) -> list[int | None]:
    """Which port each slot is. A port's buffer may serve for other values too, hence the bytes."""

    def position(slot: Slot, x: Array) -> int | None:
        is_port = slot in ports and x.tobytes() == ends[ports.index(slot)].tobytes()
        return ports.index(slot) if is_port else None

    return list(map(position, slots, held))


def labels(
    kernel: str, ports: Sequence[Port], positions: Sequence[int | None], known: Sequence[Label]
) -> list[Label]:
    """The program's own label for each port that has a position among the `known`."""
    return [
        Label(f"{kernel}.{port.name}", port.shape) if position is None else known[position]
        for port, position in zip(ports, positions, strict=True)
    ]
