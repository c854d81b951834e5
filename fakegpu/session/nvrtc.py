"""cuda-python's NVRTC under `accy emulate`: it gives PTX for a cubin, with the source's lines."""

from __future__ import annotations

import importlib
import linecache
import os
from collections.abc import Sequence
from typing import Any


def install() -> None:
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    create, compile = nvrtc.nvrtcCreateProgram, nvrtc.nvrtcCompileProgram

    def create_and_keep(src: bytes, name: bytes | None, *rest: Any, **named: Any) -> Any:
        """Findings quote the source and its parameters' names, though it may be in no file."""
        path = os.path.abspath(os.fsdecode(name or b"default_program"))
        if isinstance(src, bytes) and not os.path.exists(path):
            lines = src.decode(errors="replace").splitlines(keepends=True)
            linecache.cache[path] = len(src), None, lines, path
        return create(src, name, *rest, **named)

    def compile_with_lines(prog: Any, numOptions: int, options: Sequence[bytes] | None) -> Any:
        given = [*(options or ())][:numOptions]
        if not {b"-lineinfo", b"--generate-line-info", b"-G", b"--device-debug"} & {*given}:
            given.append(b"-lineinfo")
        return compile(prog, len(given), given)

    vars(nvrtc).update(
        nvrtcCreateProgram=create_and_keep,
        nvrtcCompileProgram=compile_with_lines,
        nvrtcGetCUBINSize=nvrtc.nvrtcGetPTXSize,
        nvrtcGetCUBIN=nvrtc.nvrtcGetPTX,
    )
