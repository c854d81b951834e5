"""`accy emulate`: become a Python that finds the stand-in driver in place of NVIDIA's."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from accy.ir import AccyError, GpuTarget, as_target, require
from fakegpu.driver.library import environment
from fakegpu.driver.machine import Machine, injection


def run(
    command: Sequence[str], is_module: bool, target: str | None, gpus: int, faults: Sequence[str]
) -> NoReturn:
    """The script takes over this process, so its signals, streams and status are its own."""
    gpu = as_target(target or "sm_90")
    if not isinstance(gpu, GpuTarget):
        raise AccyError("bad_usage", f"--target {gpu.name} is not a GPU")
    require(
        is_module or os.path.exists(command[0]),
        "bad_file",
        f"{command[0]}: no such file. Name a Python file, or a module, as in: -m oracle qualify",
    )
    injected = tuple(map(injection, faults))
    machine = Machine(gpu.sm, gpus, shared_bytes=gpu.max_shared_bytes, injected=injected)
    arguments = [sys.executable, "-m" if is_module else "--", *command]
    os.execve(sys.executable, arguments, environment(machine))
