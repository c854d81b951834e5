"""Patches libraries as they are imported, in each Python that runs under `accy emulate`.

Python imports this as it starts, since `accy emulate` puts its folder first in PYTHONPATH.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# For a library, the module whose `install` is called once the library has been imported.
_PATCHES = {
    "torch": "fakegpu.torch_cuda",
    "triton": "fakegpu.triton_driver",
    "numba.cuda": "fakegpu.session.numba_cuda",
    "cuda.bindings.nvrtc": "fakegpu.session.nvrtc",
}


class _Patcher:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    importlib.import_module(_PATCHES[name]).install()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if "ACCY_EMULATE" in os.environ:
        sys.meta_path.insert(0, _Patcher())
    # The system or the user may have a module of this name, which this one hides.
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


_start()
