"""CUDA C through NVRTC, with the headers that pip has installed. It needs the `cuda` extra."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accy.backends.ptx.entries import read_entry
from accy.backends.ptx.symbols import quoted
from accy.ir import AccyError, Target, bf16, f16, require
from accy.ir.extras import require_extra
from accy.ir.foreign import PtxKernel, PtxParam
from accy.ir.limits import check
from fakegpu.compilers.headers import STAND_INS, include_folders
from fakegpu.compilers.sources import source_text
from fakegpu.compilers.targets import gpu
from fakegpu.emulator import limits
from fakegpu.emulator.paths import read_path

# These are structs, so PTX shows only their bytes.
_HALVES = {"half": f16, "__half": f16, "nv_bfloat16": bf16, "__nv_bfloat16": bf16}
_FILE = re.compile(r'(\.file\s+\d+\s+)"(.*)"')
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)


def from_cuda(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    target: Target | str = "sm_80",
    options: Sequence[str] = (),
    filename: str = "kernel.cu",
) -> PtxKernel:
    """Compile the `__global__` function `name`, as C++ would write it: "f", "ns::f<float, 8>".

    `source` is text, which reports call `filename`, or a path. `options` go to NVRTC.
    """
    require_extra("cuda", "from_cuda")
    require(not isinstance(options, str), "bad_operand", "options is a list, such as ['-DN=4']")
    flags = [f"-arch=compute_{gpu(target).sm}", "-lineinfo", "--device-int128", *options]
    if isinstance(source, os.PathLike):
        filename = os.fspath(source)
        flags.append(f"-I{Path(filename).parent}")
    source = _cleaned(source_text(source, "CUDA C"))
    flags += [f"-I{folder}" for folder in include_folders()]
    try:
        ptx, symbol = _compile(source, filename, flags, name)
    except AccyError:
        # A template's errors show only while it is named.
        if name is None or "<" in name:
            raise
        # Either the source is at fault, or else `name` is no expression but may be a symbol.
        ptx, symbol = _compile(source, filename, flags, None)[0], name
    advice = 'A template needs its arguments in the name, as in "f<float>".'
    require(".entry" in ptx, "no_kernel", f"{filename} has no __global__ function. {advice}")
    kernel = read_entry(ptx, symbol)
    return replace(kernel, params=_named(kernel, source))


def _cleaned(source: str) -> str:
    """Without what only NVRTC trips on, such as spaces after the backslash that joins lines."""
    check("characters of CUDA C", len(source), limits.CHARACTERS)
    # NVRTC would take a NUL for the end of the text.
    require("\0" not in source.rstrip("\0"), "bad_source", "the source has a NUL character in it")
    source = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    return re.sub(r"(?<=\\)[ \t]+\n", "\n", source)


def _compile(
    source: str, filename: str, flags: Sequence[str], name: str | None
) -> tuple[str, str | None]:
    """The PTX, and the symbol that `name` has in it."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    headers = [[each.encode() for each in column] for column in (STAND_INS.values(), STAND_INS)]
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(errors="replace"), os.fsencode(filename), len(STAND_INS), *headers
    )
    try:
        if name is not None:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(nvrtc, program, "ProgramLog") or status.name
            if "\ufeff" in log:
                log += "\nNVRTC does not take a byte-order mark in a header. Save it without one."
            raise AccyError("bad_source", f"NVRTC cannot compile {filename}:\n{log}")
        symbol = name and nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode()
        return _citing(filename, _fetch(nvrtc, program, "PTX")) + "\n", symbol
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _citing(filename: str, ptx: str) -> str:
    """`ptx` without the working directory, which NVRTC puts before the file's name."""

    def shortened(directive: re.Match[str]) -> str:
        is_own = Path(read_path(directive[2])) == Path.cwd() / filename
        return f'{directive[1]}"{quoted(filename)}"' if is_own else directive[0]

    return _FILE.sub(shortened, ptx)


def _fetch(nvrtc: Any, program: Any, what: str) -> str:
    data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return data.decode(errors="replace").strip("\0\n")


def _named(kernel: PtxKernel, source: str) -> tuple[PtxParam, ...]:
    """PTX has lost the parameters' names, so they are taken from a plainly written definition."""
    head = rf"\b{re.escape(kernel.name)}\s*\(([^(){{}};]*)\)\s*\{{"
    found = re.findall(head, _NOT_CODE.sub(" ", source))
    declarations = re.sub(r"<[^<>]*>", "", found[0]).split(",") if len(found) == 1 else []
    names = [re.search(r"[\s*&](\w+)\s*(\[[^=]*)?(=.*)?$", x.strip(), re.S) for x in declarations]
    if not len({each[1] for each in names if each}) == len(names) == len(kernel.params):
        return tuple(each._replace(name=f"arg{i}") for i, each in enumerate(kernel.params))
    return tuple(
        PtxParam(name[1], None, True)
        if name[2] or "*" in text.partition("=")[0]
        else PtxParam(name[1], next(filter(None, map(_HALVES.get, text.split())), param.format))
        for param, name, text in zip(kernel.params, names, declarations, strict=True)
        if name
    )
