"""The harness that judges programs and kernels, with no tolerance to choose."""

import importlib
from typing import TYPE_CHECKING, Any

from accy_startup.imports import why_hidden

if TYPE_CHECKING:
    from oracle.executors.device import DeviceExecutor
    from oracle.executors.interface import Executor
    from oracle.library import assert_accurate, assert_conforms, check, reference
    from properties import Launch

__all__ = [
    "DeviceExecutor",
    "Executor",
    "Launch",
    "assert_accurate",
    "assert_conforms",
    "check",
    "reference",
]

# Each name is imported on first use, so that `accy --help` does not wait for the compiler.
_HOMES = {
    "DeviceExecutor": "oracle.executors.device",
    "Executor": "oracle.executors.interface",
    "Launch": "properties",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if message := why_hidden():
        raise ImportError(message)
    from accy.host.float_mode import default_mode

    with default_mode():  # modules compute constants as they are imported
        return getattr(importlib.import_module(_HOMES.get(name, "oracle.library")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
