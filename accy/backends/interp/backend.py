"""The interpreter as a back end: the ops that it runs as they are. Its text is the kernel's."""

from __future__ import annotations

from collections.abc import Sequence

from accy.backends import Backend
from accy.backends.interp.pure import ELEMENTARY
from accy.expand.core import COMPOSITE
from accy.ir import AccyError, GpuTarget, Kernel, Op, Target


def _is_native(op: Op, target: Target) -> bool:
    """All but the elementary functions, so that comparing back ends with it tests expansions.

    The `COMPOSITE` ops are defined by their expansions.
    """
    return op.name not in ELEMENTARY and op.name not in COMPOSITE


def _emit(kernels: Sequence[Kernel], target: Target) -> tuple[str, list[str]]:
    products = (op for kernel in kernels for op in kernel.body.walk() if op.name == "mma")
    if isinstance(target, GpuTarget) and not target.has_mma and (first := next(products, None)):
        message = f"{target.name} lacks the shapes of mma. Use sm_80 or later."
        raise AccyError("unsupported", message, first.source)
    return "\n".join(map(str, kernels)), [kernel.name for kernel in kernels]


BACKEND = Backend("kernel", _is_native, _emit)
