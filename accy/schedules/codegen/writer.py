"""What every schedule starts from: a kernel with the group's buffers, and ways to fill it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from accy import kernel as k
from accy import limits
from accy.ir import BufferType, CpuTarget, Format, Kernel, Target, Type, Var, i32, i64
from accy.kernel import Buffer, Value
from accy.schedules.codegen.elements import Elements
from accy.schedules.codegen.hoisting import hoist
from accy.schedules.group import Axes, Group, Place, offset_of
from accy.schedules.indexing.addressing import Mask
from accy.schedules.indexing.index import Index, known
from accy.tracing import Trace, prune, share

# Half of i32's range is left for the padding of tiles and the offsets that masks discard.
_NARROW_REACH = 2**30


@dataclass(frozen=True)
class Scheduled:
    """A group's kernel. It takes the inputs, the outputs, the workspace and then the scalars."""

    kernel: Kernel
    schedule: str
    blocks: int
    threads: int
    workspace: tuple[Type, ...]
    scalars: tuple[int, ...]


class Writer:
    """The kernel that a schedule is writing for `group`."""

    def __init__(self, trace: Trace, group: Group, target: Target) -> None:
        body = group.graph.body
        self.trace = trace
        self.group = group
        self.target = target
        self.format = i64 if isinstance(target, CpuTarget) or group.reach > _NARROW_REACH else i32
        self._names: list[str] = []
        self._workspace: list[Type] = []
        self._scalars: list[int] = []
        inputs = {var: self._buffer(f"x{i}", var.format) for i, var in enumerate(body.params)}
        self.outputs = {var: self._buffer(f"y{i}", var.format) for i, var in enumerate(body.yields)}
        self.elements = Elements(trace, group, target, self.format, inputs)
        self.address = self.elements.address

    def _buffer(self, name: str, format: Format) -> Buffer:
        self._names.append(name)
        return Buffer(self.trace, self.trace.parameter(BufferType(format)))

    def workspace(self, name: str, format: Format, count: int) -> Buffer:
        """Global memory that is zero when the launch starts."""
        self._workspace.append(Type(format, (count,)))
        return self._buffer(name, format)

    def scalar(self, name: str, value: int) -> Value:
        """An argument that the plan passes as `value`."""
        self._names.append(name)
        self._scalars.append(value)
        return Value(self.trace, self.trace.parameter(Type(self.format)))

    def block(self, count: int) -> Index:
        return known(k.block_id("x").astype(self.format), count)

    def thread(self, count: int) -> Index:
        return known(k.thread_id("x").astype(self.format), count)

    def vector_width(self, registers: int = 1) -> int:
        """The lanes of the group's widest format that fill a CPU's vector registers."""
        assert isinstance(self.target, CpuTarget)
        return min(registers * self.target.vector_bytes // self.group.widest, limits.VECTOR_LANES)

    def outputs_by_columns(self) -> dict[Axes, list[Var]]:
        """The outputs of a row pipeline, by the loops that they have beside its rows."""
        found: dict[Axes, list[Var]] = {}
        for var in self.outputs:
            columns = tuple(axis for axis in self.group.layouts[var] if axis not in self.group.rows)
            found.setdefault(columns, []).append(var)
        return found

    def write(self, place: Place, mask: Mask = None, outputs: Sequence[Var] | None = None) -> None:
        """Compute the outputs' elements at `place`, and store them where `mask` is on."""
        chosen = self.outputs if outputs is None else outputs
        values = [self.elements.at(var, self.group.point(var, place)) for var in chosen]
        for var, value in zip(chosen, values, strict=True):
            offset = offset_of(place, self.group.layouts[var])
            self.address.store(self.outputs[var], offset, value, mask)

    def finish(self, schedule: str, blocks: int, threads: int = 1) -> Scheduled:
        graph, grid, block = self.group.graph, (blocks, 1, 1), (threads, 1, 1)
        body = self.trace.finish()
        kernel = Kernel(graph.name, body, graph.math, tuple(self._names), grid, block)
        read_only = {buffer.var for buffer in self.elements.inputs.values()}
        kernel = share(hoist(prune(kernel), read_only))
        return Scheduled(
            kernel, schedule, blocks, threads, tuple(self._workspace), tuple(self._scalars)
        )
