"""The headers that CUDA C may include: those that pip has installed, and stand-ins for C's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

# For each package, one of its headers as `#include` names it, which shows where its folder is.
_LANDMARKS = {
    "nvidia-cuda-runtime": "cuda_fp16.h",
    "nvidia-cuda-crt": "crt/mma.h",
    "nvidia-cuda-cccl": "nv/target",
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
STAND_INS = {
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


@functools.cache
def include_folders() -> list[Path]:
    folders = [
        Path(str(file.locate()).removesuffix(landmark))
        for package, landmark in _LANDMARKS.items()
        for file in distribution(package).files or ()
        if file.as_posix().endswith(f"/{landmark}")
    ]
    return list(dict.fromkeys(folders))
