"""CUDA C programs for `accy emulate`: building a `.cu` file, and checking an executable."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from accy.ir import AccyError, GpuTarget, require
from fakegpu.compilers.nvcc import find_nvcc, run_nvcc
from fakegpu.driver.library import RUNTIME

_LIBRARIES = "cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|nccl|npp|nvjpeg"
_NO_LIBRARY = (
    "{} uses {}, whose kernels are machine code that the emulator cannot run. "
    "Leave those calls out, or replace them with a kernel or host code of your own."
)


def is_executable(path: str) -> bool:
    """Whether it is machine code, or a script for another interpreter than Python."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        line = file.readline(256)
    is_python = path.endswith(".py") or b"python" in line
    return line.startswith(b"\x7fELF") or (line.startswith(b"#!") and not is_python)


def build(source: str, gpu: GpuTarget, stand_ins: Path, scratch: Path) -> str:
    """The executable. nvcc takes further options and files from `NVCC_APPEND_FLAGS`."""
    program = scratch / "bin" / Path(source).stem
    program.parent.mkdir()
    # An sm_90 GPU also runs what only sm_90a has. With -arch, nvcc would compile for both.
    arch = f"compute_{gpu.sm}{'a' * (gpu.sm == 90)}"
    code = f"-gencode=arch={arch},code={arch}", "-lineinfo", "-Xcompiler=-g1"
    libraries = "-cudart=shared", f"-L{stand_ins}", "-lcuda"
    path = os.path.join(os.curdir, source) if source.startswith("-") else source
    language = [] if source.endswith(".cu") else ["-x=cu"]  # nvcc does not know .CU
    try:
        run_nvcc(find_nvcc(source), source, [*code, *language, path, *libraries, "-o", program])
    except AccyError as error:
        lacking = rf"(?:error: |undefined reference to .|cannot find -l)({_LIBRARIES})"
        if found := re.search(lacking, error.message):
            raise AccyError("no_device", _NO_LIBRARY.format(source, found[1])) from None
        raise
    return str(program)


def preloads(program: str, name: str, stand_ins: Path, scratch: Path) -> list[str]:
    """Refuse an executable that cannot run, or else say which libraries to load before its own."""
    if not shutil.which("readelf"):  # It comes with the C compiler. The run gives the cause too.
        return []
    command = ["readelf", "--wide", "--dynamic", "--section-headers", "--dyn-syms", program]
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", listing)
    for library in needed:
        found = re.match(f"lib({_LIBRARIES})", library)
        require(not found, "no_device", _NO_LIBRARY.format(name, found and found[1]))
        require(
            library == RUNTIME or not library.startswith("libcudart"),
            "no_device",
            f"{name} needs {library}, and the stand-in is {RUNTIME}. Build it with CUDA 13.",
        )
    require(
        RUNTIME in needed or ".nvFatBinSegment" not in listing,
        "no_device",
        f"{name} has the CUDA runtime linked in statically, which is nvcc's default and cannot "
        "be emulated. Build it with `nvcc -cudart shared -lineinfo`.",
    )
    # The loader searches an RPATH before LD_LIBRARY_PATH, and would find NVIDIA's runtime.
    if RUNTIME not in needed or "(RPATH)" not in listing:
        return []
    (link := scratch / "stand-ins").symlink_to(stand_ins)  # LD_PRELOAD takes no path with a space
    return [str(link / RUNTIME)]
