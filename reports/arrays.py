"""Named arrays in a .npz file. Nothing in one is unpickled."""

from __future__ import annotations

import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from accy import limits
from accy.ir import AccyError, Array, Format, as_format, require
from reports.reading import errors_in

# Of one file's arrays together, once inflated. The largest case that is judged has 2 GiB.
_MOST_BYTES = 3 * 2**30

# NumPy writes no others, and zipfile cannot bound what the others inflate to.
_COMPRESSIONS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_DAMAGED_ARCHIVE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
_DAMAGED_HEADER = ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError


def read_npz(path: Path) -> dict[str, Array]:
    """The arrays are read-only, in the machine's byte order."""
    require(os.path.isfile(path), "bad_file", f"{path} is missing, or is not a file")
    with errors_in(path), path.open("rb") as file:
        is_whole = zipfile.is_zipfile(file)
        require(is_whole, "bad_file", "it is not a whole .npz file. Write it with numpy.savez.")
        try:
            with zipfile.ZipFile(file) as archive:
                return _arrays(archive)
        except _DAMAGED_ARCHIVE as error:
            raise AccyError("bad_file", f"it is damaged: {error}") from None


def _arrays(archive: zipfile.ZipFile) -> dict[str, Array]:
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    limits.check("bytes of arrays", sum(member.file_size for member in members), _MOST_BYTES)
    arrays = {}
    for member in members:
        name = member.filename.removesuffix(".npy")
        with errors_in(f"array {name!r}"):
            require(name not in arrays, "bad_file", "it is there twice")
            is_usual = member.compress_type in _COMPRESSIONS
            require(is_usual, "bad_file", "it is not compressed as numpy.savez_compressed does it")
            with archive.open(member) as stream:
                # With no size, zipfile would inflate all that there is, whatever was declared.
                arrays[name] = _array(stream.read(member.file_size))
    return arrays


def _array(stored: bytes) -> Array:
    shape, is_fortran, dtype, start = _header(stored)
    require(not dtype.hasobject, "bad_file", "it holds Python objects, which accy never unpickles")
    held, claimed = len(stored) - start, math.prod(shape) * dtype.itemsize
    message = f"its header claims {dtype} of shape {shape}, but it holds {held:,} bytes"
    require(held == claimed, "bad_file", message)
    array = np.frombuffer(stored, dtype, offset=start)
    array = array.reshape(shape, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)


def _header(stored: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the dtype, and where the data starts."""
    # NumPy refuses the header that it writes for f8e5m2.
    stream = io.BytesIO(stored[: 2**16].replace(b"{'descr': '<f1'", b"{'descr': '|V1'", 1))
    try:
        return *_HEADER_READERS[npy.read_magic(stream)](stream), stream.tell()
    except _DAMAGED_HEADER:
        raise AccyError("bad_file", "its header is damaged, or is not of plain numbers") from None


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


def restored(array: Array, format: Format) -> Array:
    """`array` in `format`, if it is the plain bytes that stand for that in a file."""
    is_bytes = format.is_narrow and array.dtype == f"V{format.nbytes}"
    return array.view(format.dtype) if is_bytes else array
