"""Buffers whose pages are committed lazily, and launches of which only some blocks run."""

import numpy as np
import pytest

import accy
from accy.sanitizer import Storage, new_storage
from fakegpu import EmulatedDevice, from_ptx
from fakegpu.session import snapshots
from fakegpu.session.calls import Call, Execution, load
from fakegpu.session.launches import sample_of

BASE, STRIDE, BLOCKS = 1 << 48, 1 << 28, 1 << 12  # so the buffer has 1 TiB
PTX = """.version 8.0
.target sm_80
.address_size 64
.visible .entry rows(.param .u64 out) {{
    .reg .b32 b, t, x;
    .reg .b64 p, row;
    ld.param.u64 p, [out];
    mov.u32 b, %ctaid.x;
    mov.u32 t, %tid.x;
    mad.wide.u32 row, b, 268435456, p;
    mad.wide.u32 p, t, 4, row;
    {}
    ret;
}}"""
INCREMENT = "ld.global.u32 x, [p];\n add.u32 x, x, b;\n st.global.u32 [p], x;"


def run(storage, body, sample=(1, BLOCKS - 1)):
    emu, kernel = EmulatedDevice(), from_ptx(PTX.format(body))
    call = Call(kernel, (BLOCKS, 1, 1), (2, 1, 1), 0, (BASE.to_bytes(8, "little"),), {}, sample)
    execution = Execution(call, {BASE: storage})
    with emu.collecting() as found:
        execution.run(emu, load(emu, kernel)[0])
    return execution, [str(each) for each in found.errors]


def rows(storage, *blocks):
    return [storage.data[at * STRIDE :][:8].view(np.uint32).tolist() for at in blocks]


@pytest.fixture
def storage():
    return new_storage(BLOCKS * STRIDE)


def test_only_the_sampled_blocks_run_and_their_writes_last(storage):
    assert run(storage, "st.global.u32 [p], t;")[1] == []
    assert run(storage, INCREMENT)[1] == []
    assert rows(storage, 1, 2, BLOCKS - 1) == [[1, 2], [0, 0], [4095, 4096]]


def test_a_page_that_was_never_written_is_uninitialised(storage):
    run(storage, "st.global.u32 [p], t;", sample=(1,))
    (error,) = run(storage, INCREMENT)[1]
    assert "of block 4095 stores to out[274810798080] an uninitialised value" in error
    assert "comes from out[" in error


def test_a_race_between_accesses_of_two_widths_is_found_and_undone_between_runs(storage):
    sixes = Storage(8)
    sixes.upload(np.uint32([6, 6]))
    storage.copy_from(sixes, STRIDE, 0, 8)
    execution, errors = run(storage, f"{INCREMENT}\n st.global.u8 [row + 7], 0;", sample=(1,))
    assert ["in a race" in each for each in errors] == [True] * 2  # with the load, and the store
    assert rows(storage, 1) == [[7, 7]]

    snapshot = snapshots.capture(execution)
    assert snapshot["pages"].tolist() == [[0, STRIDE // 4096]]
    assert snapshot["data"][0, :8].view(np.uint32).tolist() == [6, 6]
    with pytest.raises(accy.AccyError, match=r"of block 1 .*in a race"):
        snapshots.replay(EmulatedDevice(), execution.call, snapshot)


def test_a_sample_has_the_corners_of_the_grid():
    sample = sample_of((100, 7, 1), 10)
    assert len(set(sample)) == 10
    assert {0, 99, 600, 699} < set(sample)
    assert sample_of((100, 7, 1), 2) == (0, 699)
    assert sample_of((5, 2, 1), 10) == ()
