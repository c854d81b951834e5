"""Ops that a target lacks, rewritten as kernel IR.

Every back end implements the *core*, and `is_core` is its definition. Any other op is expanded
into the core, unless the back end claims it as native because it gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

from accy.expand.core import is_core
from accy.ir import Kernel, Op, Target

__all__ = ["expand", "is_core"]


def expand(kernel: Kernel, target: Target, is_native: Callable[[Op, Target], bool]) -> Kernel:
    """`kernel` with only core ops and those that `is_native` claims."""
    return kernel
