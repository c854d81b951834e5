"""Finding PTX in a fatbin. test_programs.py has nvcc's own."""

import struct

import pytest

from tests.fakegpu.driver.support import needs_stand_in

pytestmark = needs_stand_in
zstandard = pytest.importorskip("zstandard")

from fakegpu.driver.calls import Refused  # noqa: E402
from fakegpu.driver.fatbins import MAGIC, ptx_of  # noqa: E402


def member(kind, sm, code):
    data = zstandard.compress(code)
    fields = kind, 64, len(data), len(data), sm, 0x8000, len(code)
    return struct.pack("<H2xIQI8xI8xQ8xQ", *fields) + data


def fatbin(*members):
    return MAGIC + struct.pack("<HHQ", 1, 16, sum(map(len, members))) + b"".join(members)


WHOLE = fatbin(*(member(1, sm, b"for %d" % sm) for sm in (75, 100, 86)), member(2, 90, b"cubin"))


def test_the_latest_ptx_that_the_gpu_can_run_is_chosen():
    assert [ptx_of(WHOLE, sm) for sm in (80, 90, 100)] == [b"for 75", b"for 86", b"for 100"]


def test_a_fatbin_that_is_cut_short_is_refused():
    for length in range(len(WHOLE)):
        with pytest.raises(Refused, match="damaged"):
            ptx_of(WHOLE[:length], 90)


def test_a_damaged_byte_gives_bytes_or_a_refusal():
    outcomes = set()
    for at in range(len(WHOLE)):
        for byte in b"\0", b"\xff":
            try:
                outcomes.add(type(ptx_of(WHOLE[:at] + byte + WHOLE[at + 1 :], 90)))
            except Refused:
                outcomes.add(Refused)
    assert outcomes == {bytes, Refused}
