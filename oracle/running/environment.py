"""The environment that a report records: the platform, the versions and the executors."""

from __future__ import annotations

import functools
import platform
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from accy.runtime.cuda import CudaDevice
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import DEFAULT_EXECUTORS, Panel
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


def must_judge(named: Iterable[str]) -> frozenset[str]:
    """Which of the executors that a user named must each have a conclusive case.

    Spelling out the default ones asks for no more than leaving them out, so PTX passes either way.
    """
    names = frozenset(named)
    return names.difference(DEFAULT_EXECUTORS) if names.issuperset(DEFAULT_EXECUTORS) else names


def new_report(panel: Panel, seed: int) -> Report:
    """An empty report that describes the machine and its executors."""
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
