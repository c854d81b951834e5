"""NVIDIA's `tileiras`, which needs the `tile` extra but no GPU."""

from __future__ import annotations

import functools
import importlib.metadata
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS
from accy.host.float_mode import in_default_mode
from accy.ir import AccyError, require
from accy.ir.tile_ops import ARCHITECTURES
from accy.tile.definition import TileKernel

# A cubin from Tile IR chooses its own threads, and must be launched with this block.
CUBIN_BLOCK = 1, 1, 1

_EXTRA = EXTRAS["tile"]


@in_default_mode
def assemble(kernel: TileKernel, sm: int = 90) -> bytes:
    """A cubin for one architecture. Names that PTX cannot spell are escaped, as in our PTX."""
    gpu = f"sm_{sm}"
    known = f"tileiras has no {gpu}, only {' '.join(ARCHITECTURES)}"
    require(gpu in ARCHITECTURES, "unsupported", known)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        _run("tileiras", kernel, folder, f"--gpu-name={gpu}", f"--output-file={cubin}")
        return cubin.read_bytes()


def cubin_arguments(kernel: TileKernel, args: Sequence[Any]) -> list[Any]:
    """`args` as the cubin takes them: scalars with their formats, then the lengths it needs."""
    typed = [
        np.asarray(arg, param.format.dtype)[()] if isinstance(arg, int | float) else arg
        for arg, param in zip(args, kernel.body.params, strict=True)
    ]
    measured = [args[position] for position in kernel.traced.measured]
    return [*typed, *(np.int64(x.size if isinstance(x, np.ndarray) else x.count) for x in measured)]


@functools.cache
def _tools() -> dict[str, str]:
    try:
        files = importlib.metadata.files(*_EXTRA.distributions) or []
    except importlib.metadata.PackageNotFoundError:
        return {}
    return {file.stem: str(file.locate()) for file in files if file.parent.name == "bin"}


def _run(tool: str, kernel: TileKernel, folder: str, *options: str) -> str:
    if tool not in _tools():
        raise AccyError("unsupported", f"this needs NVIDIA's {tool}: {_EXTRA.advice}.")
    source = Path(folder, "kernel.tilebc")
    source.write_bytes(kernel.bytecode())
    command = [_tools()[tool], *options, str(source)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        words = done.stderr.strip() or f"it ended with status {done.returncode}"
        kind = "unsupported" if "Incompatibility with architecture" in words else "bad_tile_ir"
        raise AccyError(kind, f"{tool} refuses {kernel.name}: {words}")
    return done.stdout
