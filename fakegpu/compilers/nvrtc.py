"""CUDA C through NVRTC, with the headers that pip has installed. It needs the `cuda` extra."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accy.backends.ptx.entries import read_entry
from accy.backends.ptx.symbols import quoted
from accy.host.extras import require_extra
from accy.host.float_mode import in_default_mode
from accy.host.forks import compiling
from accy.ir import AccyError, Target, require
from accy.limits import check
from accy.ptx_kernel import PtxKernel
from fakegpu.compilers import nvcc
from fakegpu.compilers.headers import STAND_INS, include_folders
from fakegpu.compilers.parameters import describe
from fakegpu.compilers.sources import source_text
from fakegpu.compilers.targets import gpu
from fakegpu.emulator import limits
from fakegpu.emulator.parsing.paths import read_path

# How NVRTC complains of host code, or of the headers that it needs.
_HOST_CODE = re.compile(
    r"host (function|variable)|space annotation|(cannot|could not) open source file"
    r'|"(cuda[A-Z]\w+|FILE|std)" is undefined|must be a class or namespace name'
)
_FILE = re.compile(r'(\.file\s+\d+\s+)"(.*)"')
# From a source, its file's name and a kernel's, to the PTX and that kernel's symbol.
_Compiler = Callable[[str, str, str | None], tuple[str, str | None]]


@in_default_mode
def from_cuda(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    target: Target | str = "sm_80",
    options: Sequence[str] = (),
    filename: str = "kernel.cu",
) -> PtxKernel:
    """Compile the `__global__` function `name`, as C++ would write it: "f", "ns::f<float, 8>".

    `source` is text, which reports call `filename`, or a path. `options` go to NVRTC, or to
    nvcc if the source has host code.
    """
    require_extra("cuda", "from_cuda")
    require(not isinstance(options, str), "bad_operand", "options is a list, such as ['-DN=4']")
    flags = [f"-arch={gpu(target).name.replace('sm', 'compute')}", "-lineinfo", *options]
    if isinstance(source, os.PathLike):
        filename = os.fspath(source)
        flags.append(f"-I{Path(filename).parent}")
    source = _cleaned(source_text(source, "CUDA C"))
    try:
        return _kernel(source, filename, name, functools.partial(_compile, flags))
    except AccyError as error:
        if error.kind != "bad_source" or not _HOST_CODE.search(error.message):
            raise
        try:
            compiler = nvcc.find_nvcc("A source with host code")
        except AccyError as lack:
            raise AccyError("bad_source", f"{error.message}\n{lack}") from None
    return _kernel(source, filename, name, functools.partial(nvcc.compile_ptx, compiler, flags))


def _kernel(source: str, filename: str, name: str | None, compile: _Compiler) -> PtxKernel:
    try:
        ptx, symbol = compile(source, filename, name)
    except AccyError as error:
        # A template's errors show only while it is named.
        if name is None or "<" in name or _HOST_CODE.search(error.message):
            raise
        # Either the source is at fault, or else `name` is no expression but may be a symbol.
        ptx, symbol, name = compile(source, filename, None)[0], name, None
    advice = 'A template needs its arguments in the name, as in "f<float>".'
    require(".entry" in ptx, "no_kernel", f"{filename} has no __global__ function. {advice}")
    kernel = read_entry(_citing(filename, ptx), symbol)
    params = describe(kernel, source, name, lambda text: compile(text, filename, None)[0])
    return replace(kernel, params=params)


def _cleaned(source: str) -> str:
    """Without what only NVRTC trips on, such as spaces after the backslash that joins lines."""
    check("characters of CUDA C", len(source), limits.CHARACTERS)
    # NVRTC would take a NUL for the end of the text.
    require("\0" not in source.rstrip("\0"), "bad_source", "the source has a NUL character in it")
    source = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    return re.sub(r"(?<=\\)[ \t]+\n", "\n", source)


@compiling()
def _compile(
    flags: Sequence[str], source: str, filename: str, name: str | None
) -> tuple[str, str | None]:
    """The PTX, and the symbol that `name` has in it."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        advice = "Run `pip install --upgrade cuda-bindings nvidia-cuda-nvrtc`."
        reason = str(error).partition("\n")[0]
        raise AccyError("missing_extra", f"cannot load NVRTC ({reason}). {advice}") from None
    flags = [*flags, "--device-int128", *(f"-I{folder}" for folder in include_folders())]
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
        return _fetch(nvrtc, program, "PTX") + "\n", symbol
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
