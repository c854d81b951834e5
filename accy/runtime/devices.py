"""Finding a device by its name."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points

from accy.ir import AccyError, Target, as_target
from accy.runtime.device import Device

_GROUP = "accy.devices"
# This project's own entry point, for a checkout that runs without being installed.
_UNLESS_REGISTERED = {"emu": "fakegpu:EmulatedDevice"}
_BUILT_IN = {
    "interp": "accy.runtime.interp:InterpreterDevice",
    "cpu": "accy.runtime.cpu:CpuDevice",
    "cuda": "accy.runtime.cuda:CudaDevice",
}


@functools.cache
def _classes() -> dict[str, EntryPoint]:
    registered = {point.name: point.value for point in entry_points(group=_GROUP)}
    values = {**_UNLESS_REGISTERED, **registered, **_BUILT_IN}
    return {name: EntryPoint(name, value, _GROUP) for name, value in values.items()}


def device_names() -> list[str]:
    return sorted(_classes())


def device(name: str = "cpu", *, target: Target | str | None = None) -> Device:
    """A new device: "interp", "cpu", "emu", "cuda", "cuda:1", or one that a plugin adds."""
    kind, colon, ordinal = str(name).partition(":")
    if kind not in _classes() or (colon and not (kind == "cuda" and ordinal.isdecimal())):
        known = ", ".join(device_names())
        raise AccyError("no_device", f"{name!r} is not a device. Use one of: {known}.")
    options = {"ordinal": int(ordinal)} if colon else {}
    made: Device = _classes()[kind].load()(None if target is None else as_target(target), **options)
    return made
