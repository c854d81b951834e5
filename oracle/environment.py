"""What a run ran on."""

from __future__ import annotations

import functools
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from accy.runtime.cuda import CudaDevice
from oracle.executors import DeviceExecutor, Panel
from reports import Report

_PACKAGES = ("accy", "numpy", "ml_dtypes", "llvmlite", "hypothesis")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}


@functools.cache
def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # accy also runs from a bare checkout
        return "not installed"


def new_report(panel: Panel, seed: int) -> Report:
    """A report of nothing yet."""
    environment: dict[str, Any] = {
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": versions(),
        "executors": {executor.name: executor.description for executor in panel.executors},
    }
    gpus = {
        each.name: each.device.gpu
        for each in panel.executors
        if isinstance(each, DeviceExecutor) and isinstance(each.device, CudaDevice)
    }
    if gpus:
        environment["gpus"] = {name: gpu.facts() for name, gpu in gpus.items()}
    stand_ins = [f"{name} ran on {gpu}" for name, gpu in gpus.items() if not gpu.is_real]
    return Report(
        seed,
        environment,
        panel.names,
        unavailable=dict(panel.unavailable),
        notes=[*panel.notes, *stand_ins],
    )
