"""Compiling a program, and calling the result."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from accy.backends import Backend
from accy.host.memory import room_for
from accy.ir import AccyError, Array, GpuTarget, Math, Port, Program, Target, as_target
from accy.passes.pipeline import DEFAULT, Context, Pipeline
from accy.passes.plan import Launch, Plan, Slot
from accy.runtime import devices
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Module
from accy.runtime.steps import Run
from accy.runtime.transfer import as_argument, fetch, place
from accy.tensor.arrays import contiguous
from accy.tensor.dlpack import GpuArray

if TYPE_CHECKING:
    from accy.runtime.host import HostPlan
    from accy.runtime.profiling import Profile

POISON = 0xCD


def compile(
    program: Program,
    device: Device | str | None = None,
    *,
    math: Math | None = None,
    target: Target | str | None = None,
    pipeline: Pipeline = DEFAULT,
) -> Executable:
    """Compile for a device, by default "cpu", or for a target, which needs no device.

    `math` replaces the program's own freedoms, which are "strict" unless it was given others.
    """
    if not isinstance(program, Program):
        raise AccyError(
            "bad_operand",
            f"compile takes a Program, not a {type(program).__name__}. "
            "Make one with accy.trace(fn, *specs).",
        )
    program = program if math is None else program.with_math(math)
    if device is None and target is not None:
        context = Context(as_target(target), _backend(as_target(target)))
    else:
        if not isinstance(device, Device):
            device = devices.device(device or "cpu", target=target)
        elif target is not None and as_target(target).name != device.target.name:
            raise AccyError("unknown_target", f"{device!r} cannot run code for {target}")
        context = Context(device.target, device.backend)
    return Executable(program, pipeline(program, context), device)


def _backend(target: Target) -> Backend:
    name = "ptx" if isinstance(target, GpuTarget) else "cpu"
    backend: Backend = import_module(f"accy.backends.{name}").BACKEND
    return backend


@dataclass(frozen=True)
class Record:
    """What one launch really read and wrote."""

    launch: Launch
    inputs: list[Array]
    outputs: list[Array]


@dataclass(frozen=True)
class Capture:
    outputs: list[Array]
    launches: list[Record]


class Executable:
    """A compiled program. Call it with arrays, from any number of threads."""

    def __init__(self, program: Program, plan: Plan, device: Device | None) -> None:
        self.program = program
        self.plan = plan
        self._devices = [] if device is None else [device]
        self._plain_arguments = [
            (port.format.dtype, port.shape) if isinstance(port, Port) else None
            for port in program.arguments.build(program.inputs)
        ]
        ports = {*plan.inputs, *plan.outputs}
        self._temporaries = [s for s in plan.buffers if s not in ports and not s.contents]
        # Each call borrows a set of temporaries, so that calls at the same time do not share one.
        self._idle: list[dict[Slot, Buffer]] = []
        weakref.finalize(self, _free_all, self._idle).atexit = False

    def __repr__(self) -> str:
        return f"<Executable {self.program.name!r} for {self.plan.target.name}>"

    @property
    def kernels(self) -> list[Launch]:
        return self.plan.launches

    @property
    def device(self) -> Device:
        """The device that it runs on; if only a target was given, the real one for that."""
        target = self.plan.target
        name = "cuda" if isinstance(target, GpuTarget) else "cpu"
        if not self._devices:
            self._devices.append(devices.device(name, target=target))
        return self._devices[0]  # first calls at the same time must find the same one

    @functools.cached_property
    def _device_with_room(self) -> Device:
        """Buffers that fit one by one may not fit together. The inputs are in memory already."""
        device, made = self.device, self.plan.buffers[len(self.plan.inputs) :]
        nbytes = device.host_cost * sum(slot.count * slot.format.nbytes for slot in made)
        with room_for(f"{self.program.name} on {device.name}", nbytes):
            return device

    @functools.cached_property
    def _modules(self) -> dict[Launch, Module]:
        load = self._device_with_room.load
        return {each: load(each.lowered or each.kernel) for each in self.kernels}

    @functools.cached_property
    def _constants(self) -> dict[Slot, Buffer]:
        slots = self.plan.buffers
        buffers = {s: place(self.device, s.contents.array) for s in slots if s.contents}
        weakref.finalize(self, _free_all, [buffers]).atexit = False
        return buffers

    @functools.cached_property
    def _host(self) -> HostPlan | None:
        """The fast path on `cpu`. Subclasses of that device do not use it."""
        if self.device.name != "cpu":
            return None
        from accy.runtime.cpu import CpuDevice  # which loads LLVM
        from accy.runtime.host import HostPlan

        device = self.device
        return HostPlan(self.plan, device, self._modules) if type(device) is CpuDevice else None

    @property
    def runs_on_arrays(self) -> bool:
        """Whether its kernels read and write NumPy's memory, so that a call transfers nothing."""
        return self._host is not None

    def __call__(self, *args: Any) -> Any:
        """Fresh NumPy results, nested as the program's are."""
        if host := self._host:
            arrays = args if self._are_ready(args) else map(contiguous, self._arguments(args))
            results = host.outputs()
            host.run([*arrays, *results])
            tree = self.program.results
            return results[0] if tree.kind == "leaf" else tree.build(results)
        with (
            _owned(place(self.device, array) for array in self._arguments(args)) as inputs,
            _owned(self.run(inputs)) as outputs,
        ):
            ports = zip(outputs, self.program.outputs, strict=True)
            return self.program.results.build([fetch(b, port.shape) for b, port in ports])

    def run(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Run on the device's buffers, one for each input port. The caller frees the results."""
        expected = [(slot.format, slot.count) for slot in self.plan.inputs]
        if [(buffer.format, buffer.count) for buffer in inputs] != expected:
            raise AccyError(
                "bad_operand", f"the buffers must have these formats and sizes: {expected}"
            )
        with _owned(self._allocate(self.plan.outputs)) as outputs:
            self._start(inputs, outputs)
            self.device.synchronize()
            results, outputs[:] = list(outputs), []
        return results

    def prepare(self, *args: Any) -> Invocation:
        """Put the arguments on the device, for any number of launches."""
        return Invocation(self, self._arguments(args))

    def profile(self, *args: Any, repeats: int | None = None) -> Profile:
        """Time each kernel, over `repeats` calls or as many as fit in about a second."""
        from accy.runtime.profiling import measure

        device, arrays = self.device, self._arguments(args)
        if host := self._host:
            stepper = host.stepper([*map(contiguous, arrays), *host.outputs()])
            return measure(self.plan, device, stepper, repeats)
        with (
            _owned(place(device, array) for array in arrays) as inputs,
            _owned(self._allocate(self.plan.outputs)) as outputs,
            self._bound(inputs, outputs) as run,
        ):
            return measure(self.plan, device, run, repeats)

    def capture(self, inputs: Sequence[Array]) -> Capture:
        """Run on flat inputs, keeping what each launch read and wrote. Outputs start poisoned."""
        records: list[Record] = []

        @contextmanager
        def watch(launch: Launch) -> Iterator[None]:
            reads = _download(run, launch.reads, launch.graph.inputs)
            _poison(run, launch.writes)
            yield
            records.append(
                Record(launch, reads, _download(run, launch.writes, launch.graph.outputs))
            )

        arrays = self._arguments(self.program.arguments.build(inputs))
        with (
            _owned(_copied(self.device, array) for array in arrays) as placed,
            _owned(self._allocate(self.plan.outputs)) as outputs,
            self._bound(placed, outputs) as run,
        ):
            _poison(run, self.plan.outputs)
            replace(run, watch=watch).steps(self.plan.steps)
            self.device.synchronize()
            return Capture(_download(run, self.plan.outputs, self.program.outputs), records)

    def _start(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        if host := self._host:
            host.run([host.device.memory(buffer) for buffer in (*inputs, *outputs)])
        else:
            with self._bound(inputs, outputs) as run:
                run.steps(self.plan.steps)

    def _are_ready(self, args: Sequence[Any]) -> bool:
        """Whether a kernel can read each of `args` as it is."""
        if len(args) != len(self._plain_arguments):
            return False
        for x, plain in zip(args, self._plain_arguments, strict=False):
            if type(x) is not np.ndarray or (x.dtype, x.shape) != plain:
                return False
            if not ((flags := x.flags).c_contiguous and flags.aligned):
                return False
        return True

    def _arguments(self, args: Sequence[Any]) -> list[Array | GpuArray]:
        program = self.program
        if len(args) != len(program.arguments.children):
            names = ", ".join(dict.fromkeys(port.name.split(".")[0] for port in program.inputs))
            count = len(program.arguments.children)
            raise AccyError(
                "bad_arity", f"{program.name} takes {count} arguments ({names}), not {len(args)}"
            )
        leaves = program.arguments.leaves(tuple(args), "arguments")
        return [as_argument(x, port) for x, port in zip(leaves, program.inputs, strict=True)]

    def _allocate(self, slots: Sequence[Slot]) -> Iterator[Buffer]:
        return (self._device_with_room.alloc(slot.format, slot.count) for slot in slots)

    @contextmanager
    def _bound(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Iterator[Run]:
        """The plan with a buffer for every slot. A device runs launches in order, so the next
        call can have the same temporaries even if these are still queued.
        """
        try:
            temporaries = self._idle.pop()
        except IndexError:
            temporaries = dict(
                zip(self._temporaries, self._allocate(self._temporaries), strict=True)
            )
        ports = zip((*self.plan.inputs, *self.plan.outputs), (*inputs, *outputs), strict=True)
        try:
            yield Run(self.device, self._modules, {**self._constants, **temporaries, **dict(ports)})
        finally:
            self._idle.append(temporaries)


class Invocation:
    """A call whose data stays on the device. Use it in a `with` block, or `close` it."""

    def __init__(self, executable: Executable, arrays: Sequence[Array | GpuArray]) -> None:
        self._executable = executable
        self._inputs = [_copied(executable.device, array) for array in arrays]
        self._outputs = list(executable._allocate(executable.plan.outputs))
        self._has_run = False
        self.close = weakref.finalize(self, _free, [*self._inputs, *self._outputs])
        self.close.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def launch(self, *, wait: bool = True) -> None:
        """Unless told to `wait`, a GPU only queues the work, and a fault surfaces later."""
        self._executable._start(self._inputs, self._outputs)
        if wait:
            self._executable.device.synchronize()
        self._has_run = True

    def output(self, which: int | str = 0) -> Array:
        """A copy of one output of the last launch, by position or by name."""
        if not self._has_run:
            raise AccyError("uninitialized", "there is no output yet. Call launch() first.")
        ports = self._executable.program.outputs
        for position, port in enumerate(ports):
            if which in (position, port.name):
                return self._executable.device.download(self._outputs[position]).reshape(port.shape)
        names = ", ".join(repr(port.name) for port in ports)
        raise AccyError("bad_operand", f"there is no output {which!r}; the outputs are {names}")

    def result(self) -> Any:
        """A copy of all outputs, nested as the program's are."""
        outputs = [self.output(position) for position in range(len(self._outputs))]
        return self._executable.program.results.build(outputs)


def _copied(device: Device, given: Array | GpuArray) -> Buffer:
    """A buffer that shares no memory with `given`."""
    array = np.asarray(given)
    with room_for("a copy of an argument", array.nbytes):
        return device.wrap(np.array(array, order="C"))


def _download(run: Run, slots: Sequence[Slot], ports: Sequence[Port]) -> list[Array]:
    pairs = zip(slots, ports, strict=True)
    return [run.device.download(run.buffers[slot]).reshape(port.shape) for slot, port in pairs]


def _poison(run: Run, slots: Sequence[Slot]) -> None:
    """Fill with values that a kernel is unlikely to leave there: not zero, and not NaN."""
    for slot in slots:
        pattern = np.array([POISON] if slot.format.bits > 1 else [1, 0], np.uint8)
        with room_for("a poisoned output"):
            filled = np.tile(pattern, slot.count * slot.format.nbytes).view(slot.format.dtype)
        run.device.upload(run.buffers[slot], filled[: slot.count])


@contextmanager
def _owned(buffers: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """`buffers`, freed when the block ends, or when making one of them fails."""
    made: list[Buffer] = []
    try:
        made.extend(buffers)
        yield made
    finally:
        _free(made)


def _free(buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:
        buffer.device.free(buffer)


def _free_all(sets: Iterable[Mapping[Slot, Buffer]]) -> None:
    _free(buffer for buffers in sets for buffer in buffers.values())
