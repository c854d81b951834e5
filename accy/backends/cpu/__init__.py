"""Kernel IR to LLVM IR text. Only `toolchain` and `pool`, which compile and run it, load LLVM."""

from accy.backends import Backend
from accy.backends.cpu.arithmetic import is_native
from accy.backends.cpu.entry import emit

__all__ = ["BACKEND"]

BACKEND = Backend("llvm", is_native, emit)
