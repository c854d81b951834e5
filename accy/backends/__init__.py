"""Back ends: kernel IR in, something runnable out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from accy.ir import Kernel, Op, Target


@dataclass(frozen=True)
class Backend:
    """`language` is "kernel", "llvm" or "ptx".

    `is_native` says which ops outside the core (see `accy.expand`) need no expansion on a
    target. `emit` turns expanded kernels into one module's text, and gives each one's entry name.
    """

    language: str
    is_native: Callable[[Op, Target], bool]
    emit: Callable[[Sequence[Kernel], Target], tuple[str, list[str]]]


@dataclass(frozen=True)
class Code:
    """An expanded kernel with its text. A device runs the text; the interpreter, the kernel.

    The kernel's last parameters take the lengths of the arguments at the `measured` positions.
    """

    kernel: Kernel
    target: Target
    language: str
    text: str
    entry: str
    measured: tuple[int, ...] = ()
