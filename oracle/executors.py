"""Executors: whatever maps a program and inputs to outputs, with the freedoms that it takes."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

import accy
from accy.ir import AccyError, Array, CpuTarget, Freedoms, GpuTarget, Op, Port, Program, Target
from accy.passes.pipeline import DEFAULT, Pipeline
from accy.runtime.cuda import CudaDevice
from accy.runtime.device import Device
from accy.runtime.devices import device_names
from accy.runtime.executable import Executable
from oracle.truth import Enclosure
from oracle.truth.latitude import OpenCases

_GROUP = "accy.executors"
# Named here and not in the package's metadata, so that a bare checkout has it too.
_XLA = EntryPoint("xla", "oracle.xla:Xla", _GROUP)
DEFAULT_EXECUTORS = ("interp", "cpu", "emu")

_DEVICES = {
    "interp": "kernel IR on the interpreter, sanitized",
    "cpu": "machine code",
    "emu": "PTX on the emulator, sanitized; no GPU",
    "cuda": "PTX through the CUDA driver",
}
_TARGET_FAMILIES = {"cpu": CpuTarget, "emu": GpuTarget, "cuda": GpuTarget}


@dataclass(frozen=True)
class Due:
    """What the element at `index` of the program's output number `output` had to be."""

    output: int
    index: tuple[int, ...]
    allowed: Enclosure


class Executor(ABC):
    """`freedoms` and `ulps` are what it takes beyond the program's own `math`.

    A key of `ulps` is an op, or an op and a format, as in "tanh f32". `open_cases` finds, for an
    op, the elements that its own specification leaves open. An explicit `strict` grants none.
    An entry point of the group `accy.executors` names a function from a target, or None, to one.
    """

    name: str
    description: str = ""
    freedoms: Freedoms = frozenset()
    ulps: Mapping[str, float] = MappingProxyType({})
    open_cases: OpenCases = MappingProxyType({})

    @abstractmethod
    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        """One array for each of the program's outputs, from one for each of its inputs."""

    def refusal(self, op: Op) -> str:
        """Why it cannot run `op`, if it cannot. The outputs that need that op are skipped."""
        return ""

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        """A script for a bug report. With nothing `due`, the fault was that no result came."""
        return ""


class DeviceExecutor(Executor):
    """A device with the pipeline that compiles for it. It is judged kernel by kernel too."""

    def __init__(
        self, device: Device | str, *, pipeline: Pipeline = DEFAULT, name: str | None = None
    ) -> None:
        self.device = _guarded(accy.device(device) if isinstance(device, str) else device)
        self.pipeline = pipeline
        self.name = name or self.device.name
        runs = _DEVICES.get(self.device.name.partition(":")[0], self.device.name)
        self.description = f"{runs} ({self.device.target.name})"
        if isinstance(self.device, CudaDevice):
            self.description += f" on {self.device.gpu}"
        # A program's sets of inputs come one after another, so one entry is enough.
        self.compile = functools.lru_cache(maxsize=1)(self._compile)

    def _compile(self, program: Program) -> Executable:
        return accy.compile(program, self.device, pipeline=self.pipeline)

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        return self.compile(program).capture(inputs).outputs


def _guarded(device: Device) -> Device:
    if device.name != "cpu":
        return device
    from oracle.native.zones import GuardedCpu  # which loads LLVM

    return GuardedCpu.of(device)


def isolated(executor: Executor, timeout: float) -> Executor:
    """`executor`, with any machine code that it makes run in another process."""
    if type(executor) is not DeviceExecutor or executor.device.name != "cpu":
        return executor
    from oracle.native.isolated import IsolatedCpu  # which loads LLVM

    device = IsolatedCpu.of(executor.device, timeout)
    return DeviceExecutor(device, pipeline=executor.pipeline, name=executor.name)


@dataclass(frozen=True)
class Subject(Executor):
    """Any function that claims to compute the program."""

    function: Callable[..., Any]
    name: str = "subject"

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        # The inputs overflow on purpose, so NumPy's warnings say nothing of the subject.
        with np.errstate(all="ignore"):
            returned = self.function(*program.arguments.build([np.array(x) for x in inputs]))
        if program.results.kind == "leaf" and _is_wrapped(returned, program.outputs[0]):
            (returned,) = returned
        is_bare = len(program.outputs) == 1 and not isinstance(returned, tuple | list | dict)
        leaves = [returned] if is_bare else program.results.leaves(returned, "the result")
        return list(map(_typed, leaves, program.outputs))


def _is_wrapped(value: Any, port: Port) -> bool:
    """Other compilers' graphs return even a lone result in a tuple."""
    is_single = isinstance(value, tuple | list) and len(value) == 1
    return is_single and getattr(value[0], "shape", None) == port.shape


def _typed(value: Any, port: Port) -> Any:
    """Python's numbers have no format, so they take the output's if it holds them."""
    if hasattr(value, "dtype"):
        return value
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        return given
    with np.errstate(all="ignore"):
        converted = given.astype(port.format.dtype)
        holds = np.array_equal(converted.astype(given.dtype), given, equal_nan=True)
    return converted if holds else given


Choice: TypeAlias = str | Executor | Device


def _entry_points() -> EntryPoints:
    return EntryPoints((*entry_points(group=_GROUP), _XLA))


def executor_names() -> list[str]:
    return sorted({*device_names(), *_entry_points().names})


def require_known(name: str, known: Sequence[str]) -> None:
    """Tell a misspelt name, which is bad usage, from a device that this machine lacks."""
    if name not in known and not re.fullmatch("cuda:[0-9]+", name):
        raise AccyError("no_executor", f"{name!r} is not one of: {', '.join(known)}")


def executor(name: str, target: Target | None = None) -> Executor:
    """The executor of that name. A device keeps its own target if it cannot have this kind."""
    for point in _entry_points().select(name=name):
        made: Executor = point.load()(target)
        made.name = name
        return made
    require_known(name, executor_names())
    fits = isinstance(target, _TARGET_FAMILIES.get(name.partition(":")[0], object))
    return DeviceExecutor(accy.device(name, target=target if fits else None), name=name)


@dataclass(frozen=True)
class Panel:
    """The executors of a run. Those that were asked for but cannot run are `unavailable`."""

    executors: tuple[Executor, ...]
    unavailable: Mapping[str, str]
    notes: tuple[str, ...] = ()

    @staticmethod
    def of(on: Choice | Iterable[Choice] | None, target: Target | None = None) -> Panel:
        """The executors in `on`; or the default ones, and cuda where there is a GPU."""
        if on is None:
            panel = Panel.of((*DEFAULT_EXECUTORS, "cuda"), target)
            unavailable = dict(panel.unavailable)
            notes = (unavailable.pop("cuda"),) if "cuda" in unavailable else ()
            return Panel(panel.executors, unavailable, notes)
        executors: dict[str, Executor] = {}
        unavailable = {}
        for choice in _choices(on):
            try:
                made = _executor(choice, target)
            except AccyError as error:
                if error.kind not in ("no_device", "unsupported"):
                    raise
                unavailable[str(choice)] = str(error)
                continue
            if executors.setdefault(made.name, made) is not made:
                raise AccyError("no_executor", f"two executors are called {made.name!r}")
        return Panel(tuple(executors.values()), unavailable)

    @property
    def names(self) -> tuple[str, ...]:
        return (*(each.name for each in self.executors), *self.unavailable)


def _choices(on: Choice | Iterable[Choice]) -> list[Choice]:
    if isinstance(on, str):
        on = filter(None, map(str.strip, on.split(",")))
    choices: list[Choice] = list(dict.fromkeys(on)) if isinstance(on, Iterable) else [on]
    if not choices:
        raise AccyError("no_executor", f"name an executor: any of {', '.join(executor_names())}")
    return choices


def _executor(choice: Choice, target: Target | None) -> Executor:
    if isinstance(choice, Executor):
        return choice
    return DeviceExecutor(choice) if isinstance(choice, Device) else executor(str(choice), target)
