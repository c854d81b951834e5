"""CUDA C through NVRTC, with the headers that pip has installed. It needs the `cuda` extra."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from accy.backends.ptx.entries import read_entry
from accy.ir import AccyError, Target, bf16, f16, require
from accy.ir.extras import require_extra
from accy.ir.foreign import PtxKernel, PtxParam
from fakegpu.compilers.targets import gpu

# For each package, a header that shows where its folder of them is.
_LANDMARKS = {
    "nvidia-cuda-runtime": "include/cuda_fp16.h",
    "nvidia-cuda-crt": "include/crt/mma.h",
    "nvidia-cuda-cccl": "include/cccl/nv/target",
}
_MATH = """#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#endif
#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_LOG2E 1.4426950408889634
#define M_PI 3.141592653589793
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define M_2_SQRTPI 1.1283791670955126
"""
_MATH_IN_STD = """abs acos asin atan atan2 cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
    floor fma fmax fmin fmod frexp hypot isfinite isinf isnan ldexp lgamma log log10 log1p log2 pow
    rint round signbit sin sinh sqrt tan tanh tgamma trunc"""
_TYPES_IN_STD = [f"{sign}int{size}_t" for sign in ("", "u") for size in (8, 16, 32, 64, "ptr")]


def _in_std(names: Sequence[str]) -> str:
    return f"\nnamespace std {{ {' '.join(f'using ::{name};' for name in names)} }}"


# NVRTC has no C library's headers, though it has their functions built in.
_STAND_INS = {
    name: f"#pragma once\n{text}\n"
    for stem, text in {
        **dict.fromkeys(("assert", "stdio", "stdlib", "string"), ""),
        **{stem: f"#include <cuda/std/c{stem}>" for stem in ("float", "limits")},
        "stddef": _in_std(["size_t", "ptrdiff_t"]),
        "stdint": "#include <cuda/std/cstdint>" + _in_std(_TYPES_IN_STD),
        "math": _MATH + _in_std(_MATH_IN_STD.split()),
    }.items()
    for name in (f"{stem}.h", f"c{stem}")
} | {"cuda.h": ""}  # Kernels include it by habit, and it has only the host's functions.
# These are structs, so PTX shows only their bytes.
_HALVES = {"half": f16, "__half": f16, "nv_bfloat16": bf16, "__nv_bfloat16": bf16}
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
        try:
            source = Path(filename).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise AccyError("bad_file", f"cannot read {filename}: {error}") from None
    require(isinstance(source, str), "bad_operand", "the source is a str of CUDA C, or a Path")
    source = source.removeprefix("\ufeff")
    flags += _includes()
    try:
        kernel = read_entry(*_compile(source, filename, flags, name))
    except AccyError:
        if name is None:
            raise
        # Either the source is at fault, or else `name` is no expression but may be a symbol.
        kernel = read_entry(_compile(source, filename, flags, None)[0], name)
    return replace(kernel, params=_named(kernel, source))


@functools.cache
def _includes() -> list[str]:
    folders = [
        Path(str(file.locate())).parents[landmark.count("/") - 1 - ("cccl" in landmark)]
        for package, landmark in _LANDMARKS.items()
        for file in distribution(package).files or ()
        if file.as_posix().endswith(landmark)
    ]
    return [f"-I{folder}" for folder in dict.fromkeys(folders)]


def _compile(
    source: str, filename: str, flags: Sequence[str], name: str | None
) -> tuple[str, str | None]:
    """The PTX, and the symbol that `name` has in it."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    headers = [[each.encode() for each in column] for column in (_STAND_INS.values(), _STAND_INS)]
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(), filename.encode(), len(_STAND_INS), *headers
    )
    try:
        if name is not None:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(nvrtc, program, "ProgramLog") or status.name
            raise AccyError("bad_source", f"NVRTC cannot compile {filename}:\n{log}")
        symbol = name and nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode()
        # NVRTC puts the working directory before the file's name.
        text = _fetch(nvrtc, program, "PTX").replace(f'"{Path.cwd() / filename}"', f'"{filename}"')
        return text + "\n", symbol
    finally:
        nvrtc.nvrtcDestroyProgram(program)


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
