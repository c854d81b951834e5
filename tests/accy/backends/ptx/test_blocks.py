"""What the PTX assumes of a launch's block: its warps' masks and its shared memory."""

import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy import tile as t
from accy.backends.ptx import BACKEND, assemble
from accy.ir import TARGETS, f32, u32
from accy.passes.lowering import emit, lower

SM_90 = TARGETS["sm_90"]


def masks(text):
    return set(re.findall(r"^\t(?:shfl|vote)\.sync.*, (\S+);", text, re.M))


@k.define(k.buffer(u32), k.buffer(u32), grid=1, block=64)
def neighbours(votes, next_ids):
    i = k.thread_id("y") * k.block_size("x") + k.thread_id("x")
    votes[i] = k.ballot(i >= 0)
    next_ids[i] = k.shuffle("down", i, 1)


def assert_right_in(block, kernel):
    count = int(np.prod(block))
    votes, next_ids = np.zeros(count, np.uint32), np.zeros(count, np.uint32)
    accy.device("emu").run(kernel, block=block, args=[votes, next_ids])
    assert votes.tolist() == [2 ** min(32, count - i // 32 * 32) - 1 for i in range(count)]
    assert next_ids.tolist() == [i if i % 32 == 31 else min(i + 1, count - 1) for i in range(count)]


@pytest.mark.parametrize("function", [lambda x: x.sum("col"), lambda x: x.cumsum("col")])
def test_a_scheduled_kernel_has_a_literal_mask(function):
    program = accy.trace(function, accy.spec(f32, row=64, col=1024))
    (launch,) = accy.compile(program, accy.device("emu")).kernels
    assert masks(launch.code) == {"0xFFFFFFFF"}
    assemble(launch.code, SM_90)


def test_a_tile_kernel_has_a_literal_mask():
    @t.define(t.cells(f32, 256))
    def total(x):
        x.store(x.load() - x.load().sum(0, keepdims=True))

    assert masks(lower(total, SM_90, BACKEND).text) == {"0xFFFFFFFF"}


@pytest.mark.parametrize(
    ("block", "literal"),
    [((5, 1, 1), "0x0000001F"), ((16, 4, 1), "0xFFFFFFFF"), ((40, 1, 1), None), ((7, 5, 1), None)],
)
def test_a_fixed_block_has_a_literal_mask_only_if_its_warps_are_alike(block, literal):
    code = emit(neighbours, SM_90, BACKEND, block)
    (mask,) = masks(code.text)
    assert mask == literal if literal else mask.startswith("%r")
    assert_right_in(block, code)
    assemble(code.text, SM_90)
    with pytest.raises(accy.AccyError, match="takes a block of"):
        assert_right_in(33, code)


@pytest.mark.parametrize("block", [64, 5, 40, (7, 5)])
def test_an_authored_kernel_runs_in_other_blocks_than_its_default(block):
    assert_right_in(block, neighbours)


@k.define(k.buffer(f32), grid=1, block=1)
def both_kinds(x):
    static, dynamic = k.shared(f32, 1), k.dynamic_shared(f32)
    static[0] = dynamic[0] = x[0]
    x[0] = static[0] + dynamic[0]


@pytest.mark.parametrize("name", ["interp", "cpu", "emu", "emu, as text"])
def test_static_shared_memory_is_padded_to_16_beside_dynamic(name):
    device, x = accy.device(name.partition(",")[0]), np.ones(1, np.float32)
    kernel = lower(both_kinds, SM_90, BACKEND).text if "text" in name else both_kinds
    room = device.target.max_shared_bytes - 16
    device.run(kernel, grid=1, block=1, args=[x], shared_bytes=room)
    assert x[0] == 2
    with pytest.raises(accy.AccyError, match=f"from 0 to {room}"):
        device.run(kernel, grid=1, block=1, args=[x], shared_bytes=room + 1)


# These are the sizes that `ptxas -v` reports. The entry does not use the dynamic array.
@pytest.mark.parametrize(("align", "nbytes"), [(None, 4), (4, 16), (16, 16), (128, 128)])
def test_any_dynamic_array_in_a_module_pads_to_its_alignment(align, nbytes):
    text = f"""
        .version 8.0
        .target sm_90
        .address_size 64
        {f".extern .shared .align {align} .b8 rest[];" if align else ""}
        .visible .entry f() {{ .shared .f32 one[1]; st.shared.f32 [one], 0f00000000; ret; }}
    """
    assert accy.device("emu").load(text).static_shared_bytes == nbytes
