"""The names of a kernel's parameters in the user's source, which its PTX has lost."""

from __future__ import annotations

import linecache
from dataclasses import replace

from accy.backends.ptx.symbols import user_name
from accy.ptx_kernel import PtxKernel, PtxParam
from fakegpu.compilers.parameters import read_params
from fakegpu.emulator.parsing.syntax import Function, Unit

# By entry, those that a compiler in this process has told of.
KNOWN: dict[str, tuple[PtxParam, ...]] = {}


def named_kernel(text: str, unit: Unit, entry: Function) -> PtxKernel:
    """CUDA C's are read from the file that the entry's first `.loc` points into."""
    params = tuple(PtxParam(user_name(each.name), None) for each in entry.params)
    kernel = PtxKernel(user_name(entry.name), text, entry.name, params)
    if len(KNOWN.get(entry.name, ())) == len(params) > 0:
        return replace(kernel, params=KNOWN[entry.name])
    places = next((each.places for each in entry.instructions if each.places), ((0, 0),))
    file, line = places[-1]
    source = "".join(linecache.getlines(unit.files.get(file, "")))
    return replace(kernel, params=read_params(kernel, source, line) or params)
