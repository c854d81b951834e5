"""CUDA C with host code, through nvcc. The `nvcc` extra installs one."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from accy.host.extras import EXTRAS
from accy.ir import AccyError

# A variable that points at the wanted kernel makes nvcc instantiate it, and shows its symbol.
_POINTER = "\n__device__ void *accy_wanted_kernel = (void *)({});\n"
_POINTED_AT = re.compile(r"^.*\baccy_wanted_kernel = (?:generic\()?([\w$]+)\)?;$", re.M)


def find_nvcc(needed_for: str) -> str:
    """pip's comes first, since it is sure to be of CUDA 13."""
    try:
        files = distribution("nvidia-cuda-nvcc").files or []
    except PackageNotFoundError:
        files = []
    homes = filter(None, [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda"])
    candidates = [
        *(str(file.locate()) for file in files if file.name == "nvcc"),
        "nvcc",
        *(os.path.join(home, "bin", "nvcc") for home in homes),
    ]
    if found := next(filter(None, map(shutil.which, candidates)), None):
        return found
    raise AccyError("missing_extra", f"{needed_for} needs nvcc: {EXTRAS['nvcc'].advice}.")


def run_nvcc(nvcc: str, filename: str, arguments: Sequence[str | Path]) -> None:
    done = subprocess.run(
        [nvcc, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode:
        raise AccyError("bad_source", f"nvcc cannot compile {filename}:\n{done.stdout.rstrip()}")


def compile_ptx(
    nvcc: str, flags: Sequence[str], source: str, filename: str, name: str | None
) -> tuple[str, str | None]:
    """The PTX of the device code, and the symbol that `name` has in it."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", filename)
    text = f'#line 1 "{escaped}"\n' + source.rstrip("\0") + (_POINTER.format(name) if name else "")
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "source.cu"), Path(folder, "source.ptx")
        given.write_text(text, encoding="utf-8", errors="replace")
        run_nvcc(nvcc, filename, ["-ptx", *flags, given, "-o", made])
        ptx = made.read_text(encoding="utf-8", errors="replace")
    pointer = _POINTED_AT.search(ptx)
    return _POINTED_AT.sub("", ptx), pointer[1] if pointer else name
