"""What a run ran on."""

from __future__ import annotations

import platform
from importlib.metadata import version
from typing import Any

from oracle.executors import Panel
from reports import Report

_PACKAGES = ("accy", "numpy", "ml_dtypes", "llvmlite", "hypothesis")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def new_report(panel: Panel, seed: int) -> Report:
    """A report of nothing yet."""
    environment: dict[str, Any] = {
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": versions(),
        "executors": {executor.name: executor.description for executor in panel.executors},
    }
    return Report(
        seed,
        environment,
        panel.names,
        unavailable=dict(panel.unavailable),
        notes=list(panel.notes),
    )
