import io
import struct
import zipfile

import numpy as np
import pytest
from numpy.lib.format import write_array_header_1_0

import accy
from reports.arrays import read_npz

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)


def member(shape, data, descr="<f4"):
    stream = io.BytesIO()
    write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue() + data


def archive(stored, compression=zipfile.ZIP_DEFLATED, declared=None):
    """An .npz file of one array, `x`. Its directory may have `declared` another size for that."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as zipped:
        zipped.writestr("x.npy", stored)
    whole = bytearray(stream.getvalue())
    if declared is not None:
        struct.pack_into("<I", whole, whole.rindex(b"PK\x01\x02") + 24, declared)
    return bytes(whole)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_order_of_bytes_or_elements_is_read_as_the_same_array(tmp_path, save):
    forms = {"plain": TABLE, "swapped": TABLE.astype(">f4"), "列 x": np.asfortranarray(TABLE)}
    save(tmp_path / "a.npz", **forms)
    found = {name: (x.dtype, x.tolist()) for name, x in read_npz(tmp_path / "a.npz").items()}
    assert found == dict.fromkeys(forms, (np.dtype("=f4"), [[0, 1, 2], [3, 4, 5]]))


SOUND = member((2,), bytes(8))
DAMAGE = {
    "it is not a whole .npz file": archive(SOUND)[:-9],
    "array 'x': it holds Python objects": archive(member((1,), b"\x80\x04N.", descr="|O")),
    r"array 'x': its header claims .* \(1099511627776,\), but it holds 8 bytes": archive(
        member((2**40,), bytes(8))
    ),
    r"array 'x': its header claims .* \(1,\), but it holds 8": archive(member((1,), bytes(8))),
    "array 'x': its header is damaged": archive(SOUND.replace(b"}", b"(")),
    "array 'x': it is not compressed as": archive(SOUND, zipfile.ZIP_BZIP2),
    "too many bytes of arrays: 3,221,225,473": archive(SOUND, declared=3 * 2**30 + 1),
    "it is damaged: Bad CRC": archive(SOUND + bytes(10**5), declared=len(SOUND)),
}


@pytest.mark.parametrize(("message", "contents"), DAMAGE.items(), ids=DAMAGE)
def test_damage_is_placed(tmp_path, message, contents):
    (tmp_path / "a.npz").write_bytes(contents)
    with pytest.raises(accy.AccyError, match=f"a.npz: {message}"):
        read_npz(tmp_path / "a.npz")
