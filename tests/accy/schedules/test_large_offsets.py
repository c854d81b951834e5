"""GPU kernels read past 2^31 and 2^32 elements. Only the pages that they touch are committed."""

from dataclasses import replace

import numpy as np
import pytest

import accy
from accy.sanitizer import new_storage
from accy.schedules.codegen import writer

ROWS, LENGTH, KEPT = 5, 2**30 + 3, 40
HEADS = np.random.default_rng(0).integers(0, 256, (ROWS, KEPT), np.uint8)


def heads(builder, x):
    return builder.slice(x, (0, 0), (ROWS, KEPT))


READS = {
    "slice": (heads, HEADS),
    "row": (lambda b, x: b.reduce(heads(b, x), "maximum", 0, (1,)), HEADS.max(1)),
    "column": (lambda b, x: b.reduce(heads(b, x), "maximum", 0, (0,)), HEADS.max(0)),
    "scan": (lambda b, x: b.cumsum(heads(b, x), 1), HEADS.cumsum(1, np.uint8)),
    "gather": (lambda b, x: b.gather(heads(b, x), b.constant([4, 2, 3])), HEADS[[4, 2, 3]]),
    "matmul": (
        lambda b, x: b.dot_general(heads(b, x), heads(b, x), ((1,), (1,))),
        HEADS @ HEADS.T,
    ),
}


def run(read):
    emu, builder = accy.device("emu"), accy.Builder()
    program = builder.finish(read(builder, builder.input(accy.u8, (ROWS, LENGTH))))
    storage = new_storage(ROWS * LENGTH)
    for row, head in enumerate(HEADS):
        storage.copy_from(emu.wrap(head).storage, row * LENGTH, 0, KEPT)
    buffer = replace(emu.alloc(accy.u8, 1), count=ROWS * LENGTH, storage=storage)
    (result,) = accy.compile(program, emu).run([buffer])
    return emu.download(result).tolist()


@pytest.mark.parametrize("name", READS)
def test_the_start_of_each_row_is_read(name):
    read, expected = READS[name]
    assert run(read) == expected.ravel().tolist()


def test_offsets_of_32_bits_would_be_noticed(monkeypatch):
    monkeypatch.setattr(writer, "_NARROW_REACH", 2**40)
    with pytest.raises(accy.AccyError):
        run(heads)
