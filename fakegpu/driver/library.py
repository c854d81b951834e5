"""Building the stand-in `libcuda.so.1`, and the environment in which a process finds it."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from accy.ir import AccyError, require
from accy.runtime.cache import cache_folder
from fakegpu.driver.machine import Machine

MACHINE_FILE = "machine.json"
_SONAME = "libcuda.so.1"
_SOURCE = Path(__file__).with_name("stub.c")


def compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def environment(machine: Machine) -> dict[str, str]:
    """This process's variables, changed so that any process which has them uses the stand-in."""
    require(sys.platform == "linux", "no_device", "the stand-in driver needs Linux")
    variables = dict(os.environ)
    variables["LD_LIBRARY_PATH"] = _joined(str(_folder(machine)), variables.get("LD_LIBRARY_PATH"))
    root = _SOURCE.parents[2]
    if root != Path(sysconfig.get_path("purelib")):  # a checkout, which may not be installed
        variables["PYTHONPATH"] = _joined(variables.get("PYTHONPATH"), str(root))
    return variables


def _joined(*paths: str | None) -> str:
    return os.pathsep.join(filter(None, paths))


def _folder(machine: Machine) -> Path:
    """A folder with the library, and beside it the machine that it is to be."""
    key = hashlib.sha256(f"{platform.platform()}{machine.dump()}".encode() + _SOURCE.read_bytes())
    folder = cache_folder().absolute() / "driver" / key.hexdigest()[:16]
    try:
        if not all((folder / name).exists() for name in (_SONAME, MACHINE_FILE)):
            _build(folder, machine)
    except OSError as error:
        raise AccyError(
            "no_device", f"cannot build the stand-in driver: {error}. Set ACCY_CACHE_DIR."
        ) from None
    is_usable = not set(str(folder)) & set(":;")
    require(is_usable, "no_device", f"the loader cannot search {folder}. Set ACCY_CACHE_DIR.")
    return folder


def _build(folder: Path, machine: Machine) -> None:
    program = compiler()
    if program is None:
        raise AccyError(
            "no_device",
            "the stand-in driver needs a C compiler, and the PATH has no cc, gcc or clang. "
            "Install one, as with `apt install gcc libc6-dev` or `dnf install gcc`.",
        )
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        library = Path(scratch, _SONAME)
        options = ["-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", "-o", str(library)]
        built = subprocess.run([program, *options, _SOURCE, "-ldl"], capture_output=True, text=True)
        problem = f"the C compiler {program} cannot build the stand-in driver: {built.stderr}"
        require(built.returncode == 0, "no_device", problem)
        Path(scratch, MACHINE_FILE).write_text(machine.dump(), encoding="utf-8")
        # Renaming lets other processes see each file whole or not at all.
        for name in (MACHINE_FILE, _SONAME):
            os.replace(Path(scratch, name), folder / name)
