"""PTX from a compiler that has already run, or from a person."""

from __future__ import annotations

import os

from accy.backends.ptx.entries import read_entry
from accy.ir import AccyError
from accy.limits import check
from accy.ptx_kernel import PtxKernel
from fakegpu.compilers.sources import source_text
from fakegpu.emulator import limits
from fakegpu.emulator.parsing.parser import parse


def from_ptx(source: str | os.PathLike[str], entry: str | None = None) -> PtxKernel:
    """The kernel `entry` of a module, which is text or a path. A lone kernel needs no `entry`.

    Only its signature is read here, since a GPU runs some PTX that the emulator refuses.
    """
    text = source_text(source, "PTX")
    check("characters in a module of PTX", len(text), limits.CHARACTERS)
    try:
        return read_entry(text, entry)
    except AccyError:
        # Damage may have hidden the entry, and the parser says where.
        parse(text).require_entry()
        raise
