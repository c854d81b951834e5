"""Named arrays in a .npz file. Nothing in one is unpickled."""

from __future__ import annotations

import io
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib.format import read_array

from accy.ir import AccyError, Array, as_format

_HEADER_BYTES = 32
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz file. Write it with numpy.savez.")
            with zipfile.ZipFile(file) as archive:
                members = (name for name in archive.namelist() if name.endswith(".npy"))
                return {name.removesuffix(".npy"): _array(archive.read(name)) for name in members}
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise AccyError("bad_file", f"cannot read {path}: {error}") from None


def _array(stored: bytes) -> Array:
    # NumPy refuses the header that it writes for f8e5m2.
    header = stored[:_HEADER_BYTES].replace(b"{'descr': '<f1'", b"{'descr': '|V1'")
    array: Array = read_array(io.BytesIO(header + stored[_HEADER_BYTES:]), allow_pickle=False)
    return array


def as_npz(arrays: Mapping[str, Array]) -> bytes:
    """Formats that NumPy itself lacks are stored as plain bytes."""
    # numpy.savez takes names as keywords, so it cannot store an input that is called "file".
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            format = as_format(array.dtype)
            is_foreign = format.is_narrow and format.dtype != np.float16
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.view(f"V{format.nbytes}") if is_foreign else array)
    return stream.getvalue()
