"""The harness that judges programs and kernels, with no tolerance to choose."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.executors import DeviceExecutor, Executor
    from oracle.library import assert_conforms, check, reference
    from properties import Launch

__all__ = ["DeviceExecutor", "Executor", "Launch", "assert_conforms", "check", "reference"]

# Each name is imported on first use, so that `accy --help` does not wait for the compiler.
_HOMES = {
    "DeviceExecutor": "oracle.executors",
    "Executor": "oracle.executors",
    "Launch": "properties",
    "assert_conforms": "oracle.library",
    "check": "oracle.library",
    "reference": "oracle.library",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
