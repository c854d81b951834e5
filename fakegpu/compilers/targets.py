"""The architecture that another compiler is asked for."""

from __future__ import annotations

from accy.ir import AccyError, GpuTarget, Target, as_target


def gpu(target: Target | str) -> GpuTarget:
    if not isinstance(found := as_target(target), GpuTarget):
        raise AccyError("unknown_target", f"{found.name} is not a GPU. Use one such as sm_80.")
    return found
