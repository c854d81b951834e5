"""The PTX back end: kernel IR to text for NVIDIA's GPUs, and for the emulator."""

from accy.backends import Backend
from accy.backends.ptx.assembler import assemble
from accy.backends.ptx.module import emit
from accy.backends.ptx.native import is_native

__all__ = ["BACKEND", "assemble"]

BACKEND = Backend("ptx", is_native, emit)
