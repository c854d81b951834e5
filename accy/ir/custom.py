"""What users have registered for the targets of `custom_call`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from accy.errors import AccyError
from accy.ir.functions import Kernel


@dataclass(frozen=True)
class CustomCall:
    kernel: Kernel
    reference: Callable[..., Any] | None
    derivative: Callable[..., Any] | None


_REGISTERED: dict[tuple[str, int], CustomCall] = {}


def register_custom_call(
    target: str,
    version: int,
    kernel: Kernel,
    *,
    reference: Callable[..., Any] | None = None,
    derivative: Callable[..., Any] | None = None,
) -> None:
    """Give a target its meaning.

    `kernel` has a default grid and block, and takes a buffer for each operand and then for each
    result. `reference` maps NumPy operands to the exact results. `derivative(primals, tangents)`
    is traced, and gives the results' tangents.
    """
    if not isinstance(kernel, Kernel) or kernel.grid is None or kernel.block is None:
        raise AccyError(
            "bad_launch", f"{target!r} needs a kernel with a shape: k.define(..., grid=, block=)"
        )
    if kernel.measured:
        raise AccyError("bad_launch", f"{target!r} needs cells with a whole shape=, and no None")
    _REGISTERED[target, version] = CustomCall(kernel, reference, derivative)


def registered() -> Mapping[tuple[str, int], CustomCall]:
    """What each target and version means now. Later registrations show in it."""
    return _REGISTERED


def find_custom_call(target: str, version: int) -> CustomCall:
    if (target, version) not in _REGISTERED:
        raise AccyError(
            "no_kernel",
            f"nothing is registered for {target!r} version {version}. "
            "Call accy.register_custom_call first.",
        )
    return _REGISTERED[target, version]
