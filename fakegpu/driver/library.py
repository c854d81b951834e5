"""Building the stand-in libraries, and the environment in which a process finds them."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accy.ir import AccyError, require
from accy.runtime.cache import cache_folder
from fakegpu.driver import entries, exports  # noqa: F401
from fakegpu.driver.machine import MACHINE_FILE, Machine

DRIVER, RUNTIME = "libcuda.so.1", "libcudart.so.13"
_SOURCE = Path(__file__).with_name("stub.c")


def compiler() -> str | None:
    return next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)


def environment(machine: Machine) -> dict[str, str]:
    """This process's variables, changed so that any process which has them uses the stand-in."""
    require(sys.platform == "linux", "no_device", "the stand-in driver needs Linux")
    variables = dict(os.environ)
    variables["LD_LIBRARY_PATH"] = _joined(
        str(folder_for(machine)), variables.get("LD_LIBRARY_PATH")
    )
    variables |= {"ACCY_PYTHON": sys.executable, "ACCY_LIBPYTHON": _python_library()}
    root = _SOURCE.parents[2]
    if root != Path(sysconfig.get_path("purelib")):  # a checkout, which may not be installed
        variables["PYTHONPATH"] = _joined(variables.get("PYTHONPATH"), str(root))
    return variables


def _joined(*paths: str | None) -> str:
    return os.pathsep.join(filter(None, paths))


def _python_library() -> str:
    """What a compiled program loads to run the emulator. A bare name is left to the loader."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR") or "")
    return next((str(each / name) for each in folders if (each / name).is_file()), name)


def folder_for(machine: Machine) -> Path:
    """A folder with links to the libraries, and beside them the machine that they are to be."""
    sources = {DRIVER: exports.driver_source(), RUNTIME: exports.runtime_source()}
    built = cache_folder().absolute() / "driver"
    built /= _digest(platform.platform(), _SOURCE.read_text(encoding="utf-8"), *sources.values())
    folder = built / _digest(machine.dump())
    try:
        if not all((built / name).exists() for name in sources):
            _build(built, sources)
        # The linker looks for the names that have no version.
        links = {x: name for name in sources for x in (name, name.rpartition(".")[0])}
        if not all((folder / name).exists() for name in (*links, MACHINE_FILE)):
            with _filling(folder) as scratch:
                (scratch / MACHINE_FILE).write_text(machine.dump(), encoding="utf-8")
                for link, name in links.items():
                    (scratch / link).symlink_to(Path(os.pardir, name))
    except OSError as error:
        raise AccyError(
            "no_device", f"cannot build the stand-in driver: {error}. Set ACCY_CACHE_DIR."
        ) from None
    is_usable = not set(str(folder)) & set(":;")
    require(is_usable, "no_device", f"the loader cannot search {folder}. Set ACCY_CACHE_DIR.")
    return folder


def _digest(*texts: str) -> str:
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files are then renamed, so others see each whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        yield Path(scratch)
        for name in os.listdir(scratch):
            os.replace(Path(scratch, name), folder / name)


def _build(folder: Path, sources: dict[str, str]) -> None:
    program = compiler()
    if program is None:
        raise AccyError(
            "no_device",
            "the stand-in driver needs a C compiler, and the PATH has no cc, gcc or clang. "
            "Install one, as with `apt install gcc libc6-dev` or `dnf install gcc`.",
        )
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Programs ask for the runtime's symbols by a version, which has the library's name.
    more = {DRIVER: [str(_SOURCE), "-ldl"], RUNTIME: [DRIVER, "-Wl,--version-script=versions"]}
    with _filling(folder) as scratch:
        (scratch / "versions").write_text(f"{RUNTIME} {{ global: *; }};", encoding="utf-8")
        for name, source in sources.items():
            options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", "-o", name]
            command = [program, *options, "-xc", "-", "-xnone", *more[name]]
            built = subprocess.run(
                command, input=source, cwd=scratch, capture_output=True, text=True
            )
            problem = f"the C compiler {program} cannot build the stand-in driver: {built.stderr}"
            require(built.returncode == 0, "no_device", problem)
