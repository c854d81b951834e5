"""NVIDIA's assembler, in this process and with no GPU. It needs the `cuda` extra."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accy.host.extras import EXTRAS
from accy.host.float_mode import in_default_mode
from accy.host.forks import compiling
from accy.ir import AccyError, Target, as_target

_USAGE = re.compile(
    r"Compiling entry function '([^']+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.S
)


@dataclass(frozen=True)
class Assembled:
    """Machine code, with each entry's registers for a thread and the bytes that it spills."""

    cubin: bytes
    registers: Mapping[str, int]
    spilled_bytes: Mapping[str, int]


@in_default_mode
@compiling()
def assemble(ptx: str, target: Target | str) -> Assembled:
    """Assemble a module, or refuse it as `bad_ptx` in the assembler's own words."""
    options = [f"-arch={as_target(target).name}", "-Xptxas=-v", "-verbose", "-no-cache"]
    try:
        from cuda.bindings import nvjitlink

        linker = nvjitlink.create(len(options), options)
    except (ImportError, RuntimeError) as error:
        raise AccyError("unsupported", _why_unavailable(error)) from None
    try:
        text = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "module.ptx")
        nvjitlink.complete(linker)
        cubin = _fetch(nvjitlink, linker, "linked_cubin")
        usage = _USAGE.findall(_log(nvjitlink, linker, "info_log"))
    except nvjitlink.nvJitLinkError as error:
        raise AccyError("bad_ptx", _log(nvjitlink, linker, "error_log") or str(error)) from None
    finally:
        nvjitlink.destroy(linker)
    return Assembled(
        cubin,
        registers={entry: int(registers) for entry, _, registers in usage},
        spilled_bytes={entry: int(spilled) for entry, spilled, _ in usage},
    )


def _why_unavailable(error: Exception) -> str:
    if not EXTRAS["cuda"].installed():
        return f"assembling PTX needs nvJitLink: {EXTRAS['cuda'].advice}."
    reason = str(error).partition("\n")[0]
    return (
        f"nvJitLink is installed, but cuda-bindings could not load it ({reason}). "
        "No driver is needed: run `pip install --upgrade cuda-bindings`."
    )


def _fetch(nvjitlink: Any, linker: int, what: str) -> bytes:
    data = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, data)
    return bytes(data)


def _log(nvjitlink: Any, linker: int, what: str) -> str:
    return _fetch(nvjitlink, linker, what).decode(errors="replace").strip("\0\n")
