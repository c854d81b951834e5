"""The PTX in a fatbin, the container in which nvcc puts a file's code for each architecture."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fakegpu.driver.calls import Refused, demand, read
from fakegpu.emulator import limits

MAGIC = b"\x50\xed\x55\xba"
# What nvcc registers: a magic number, a version and the address of the fatbin.
_WRAPPER_MAGIC = b"\xb1\x43\x62\x46"
# The sizes of the header and of what follows it.
_HEADER = struct.Struct("<6xHQ")
_MEMBER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX = 1
_LZ4, _ZSTD = 0x2000, 0x8000
# The code is for an architecture such as sm_90a, and runs on no later one.
_SPECIFIC = 0x10_0000
_DAMAGED = "INVALID_IMAGE", "the fatbin is damaged"


class _Member(NamedTuple):
    """The header of the code for one architecture."""

    kind: int
    header_bytes: int
    padded_bytes: int
    compressed_bytes: int
    sm: int
    flags: int
    plain_bytes: int


def image_at(address: int) -> bytes:
    """A module's image, which comes with no length: a fatbin, or else a C string."""
    start = ctypes.string_at(address)
    if start.startswith(_WRAPPER_MAGIC):
        return image_at(read(address, index=1))
    if start.startswith(MAGIC):
        return ctypes.string_at(
            address, sum(_HEADER.unpack(ctypes.string_at(address, _HEADER.size)))
        )
    return start


def ptx_of(fatbin: bytes, sm: int) -> bytes:
    """The PTX for the latest architecture that is not later than `sm`."""
    members = [(each, data) for each, data in _members(fatbin) if each.kind == _PTX]
    demand(
        members,
        "NO_BINARY_FOR_GPU",
        "the program has only machine code, and the emulator runs PTX. "
        f"Build it with `nvcc -arch=sm_{sm}`, and without -rdc or -dlto.",
    )
    least = min(each.sm for each, _ in members)
    demand(
        least <= sm,
        "NO_BINARY_FOR_GPU",
        f"the program's PTX needs sm_{least}, and the emulated GPU is sm_{sm}. "
        f"Build it with `nvcc -arch=sm_{sm}`, or choose a later --target.",
    )

    def preference(member: _Member) -> tuple[bool, int, bool]:
        is_specific = bool(member.flags & _SPECIFIC)
        return member.sm == sm if is_specific else member.sm <= sm, member.sm, is_specific

    usable = (each for each in members if each[0].sm <= sm)
    return _decompressed(*max(usable, key=lambda each: preference(each[0])))


def _members(fatbin: bytes) -> Iterator[tuple[_Member, bytes]]:
    demand(len(fatbin) >= _HEADER.size, *_DAMAGED)
    at, size = _HEADER.unpack_from(fatbin)
    end = at + size
    demand(end <= len(fatbin), *_DAMAGED)
    while at < end:
        demand(at + _MEMBER.size <= end, *_DAMAGED)
        member = _Member(*_MEMBER.unpack_from(fatbin, at))
        start = at + member.header_bytes
        at = start + member.padded_bytes
        demand(member.header_bytes >= _MEMBER.size and at <= end, *_DAMAGED)
        yield member, fatbin[start:at]


def _decompressed(member: _Member, data: bytes) -> bytes:
    import lz4.block
    import zstandard

    if not member.flags & (_LZ4 | _ZSTD):
        return data
    reason = f"the fatbin's PTX has more than {limits.CHARACTERS:,} characters"
    demand(member.plain_bytes <= limits.CHARACTERS, "NOT_SUPPORTED", reason)
    data = data[: member.compressed_bytes]
    try:
        if member.flags & _LZ4:
            return bytes(lz4.block.decompress(data, member.plain_bytes))
        return zstandard.ZstdDecompressor().stream_reader(data).read(member.plain_bytes)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError):
        raise Refused(*_DAMAGED) from None
