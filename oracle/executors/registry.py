"""Finding executors by name. A new built-in executor gets a row in `_BUILT_IN`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import TypeAlias

import accy
from accy.ir import AccyError, CpuTarget, GpuTarget, Target
from accy.runtime.device import Device
from accy.runtime.devices import device_names
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor

_GROUP = "accy.executors"
# Named here and not in the package's metadata, so that a bare checkout has them too.
_BUILT_IN = (
    EntryPoint("inductor", "oracle.executors.pytorch:Inductor", _GROUP),
    EntryPoint("iree", "oracle.executors.iree:Iree", _GROUP),
    EntryPoint("onnxruntime", "oracle.executors.onnxruntime:OnnxRuntime", _GROUP),
    EntryPoint("torch", "oracle.executors.pytorch:Torch", _GROUP),
    EntryPoint("xla", "oracle.executors.xla:Xla", _GROUP),
)
DEFAULT_EXECUTORS = ("interp", "cpu", "emu")
_TARGET_FAMILIES = {"cpu": CpuTarget, "emu": GpuTarget, "cuda": GpuTarget}


Choice: TypeAlias = str | Executor | Device


def _entry_points() -> EntryPoints:
    return EntryPoints((*entry_points(group=_GROUP), *_BUILT_IN))


def executor_names() -> list[str]:
    return sorted({*device_names(), *_entry_points().names})


def require_known(name: str, known: Sequence[str]) -> None:
    """Tell a misspelt name, which is bad usage, from a device that this machine lacks."""
    if name not in known and not re.fullmatch("cuda:[0-9]+", name):
        raise AccyError("no_executor", f"{name!r} is not one of: {', '.join(known)}")


def executor(name: str, target: Target | None = None) -> Executor:
    """The executor of that name. A CPU device ignores a GPU `target`, and vice versa."""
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
