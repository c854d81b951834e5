"""Where a GPU departs from the ISA's text, or settles what the text leaves open.

Expected values come from recordings and from the SASS of ptxas 13.0 for sm_90.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import accy
from oracle.qualify.forms import all_forms
from tests.fakegpu.emulator.running import fault, run

LEAST, UNDER_ONE = "0f00800000", "0f3F7FFFFF"
STORES = {"%h1": "b16", "%r1": "b32", "%rd2": "b64"}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("bfe.u64 %rd2, 0xABCD, 0x104, 8", 0),
        ("bfe.u64 %rd2, 0xABCD, 4, 0x100", 0xABC),
        ("bfe.u64 %rd2, 0xABCD, 4, -1", 0xABC),
        ("bfe.s64 %rd2, 0x8000000000000000, 0x100, 4", 2**64 - 1),
        ("bfe.s64 %rd2, 0x8000000000000000, 60, 0x100", 2**64 - 8),
        ("bfi.b64 %rd2, 0, 0xFFFF, 0x104, 8", 0xFFFF),
        ("bfi.b64 %rd2, 0, -1, 4, 0x100", 0xF),
        ("bfe.u32 %r1, 0xABCD, 0x104, 0x108", 0xBC),
        ("bfi.b32 %r1, 0, 0xFFFF, 0x104, 0x108", 0xF00F),
        ("cvt.rp.ftz.f16.f32 %h1, 0f00000001", 1),
        ("cvt.rp.ftz.sat.f16.f32 %h1, 0f00000001", 1),
        ("cvt.rm.ftz.f16.f32 %h1, 0f80000001", 0x8001),
        ("cvt.rp.ftz.bf16.f32 %h1, 0f00000001", 0),
        (f"mul.rn.f32 %r1, {LEAST}, {UNDER_ONE}", 0x00800000),
        (f"mul.rn.ftz.f32 %r1, {LEAST}, {UNDER_ONE}", 0),
        (f"fma.rn.ftz.f32 %r1, 0f80800000, {UNDER_ONE}, 0.0", 0x80000000),
        (f"fma.rn.ftz.f32 %r1, 0f7F000000, 0.0, {LEAST}", 0x00800000),
        ("rcp.rp.ftz.f32 %r1, 0f7E800001", 0),
        ("rcp.rp.ftz.f32 %r1, 0f7E800000", 0x00800000),
        # The SASS flushes what is below this constant.
        ("cvt.rn.ftz.f32.f64 %r1, 0d380FFFFFF0000000", 0x00800000),
        ("cvt.rn.ftz.f32.f64 %r1, 0d380FFFFFEFFFFFFF", 0),
    ],
)
def test_an_instruction_gives_a_gpus_bits(code, expected):
    result = code.split()[1].rstrip(",")
    assert run(f"{code}; st.{STORES[result]} [%rd0], {result};") == [expected]


def test_a_long_64_bit_field_takes_in_bytes_that_were_never_written():
    code = "mov.b64 %rd3, {{%r0, %r5}}; bfe.u64 %rd2, %rd3, 0, {}; st.b64 [%rd0], %rd2;"
    assert run(code.format(8)) == [0]
    assert fault(code.format(0x108)).kind == "uninitialized"


def fp8_dots(type, total, a, b, c):
    """`a[i] · b[i] + c[i]`, each as the first element of a warp's result."""
    count, depth = a.shape
    form = all_forms()[f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{type}.{type}.{total}"]
    dtype, sums = accy.ir.FORMATS[f"f8{type}"].dtype, accy.ir.FORMATS[total]
    # Lanes 0 to 3 hold the first row of A and the first column of B, four terms to a register.
    rows, columns = (x.astype(dtype).view(np.uint32).reshape(count, -1, 4) for x in (a, b))
    operands, words = np.zeros((count, 32, len(form.operands)), np.uint64), depth // 16
    for word in range(words):
        operands[:, :4, 2 * word] = rows[:, word]
        operands[:, :4, 2 * words + word] = columns[:, word]
    operands[:, 0, 3 * words] = c.astype(sums.dtype).view(sums.unsigned.dtype)
    results = form.run(accy.device("emu"), operands.reshape(32 * count, -1))
    return results[::32, 0].astype(sums.unsigned.dtype).view(sums.dtype)


@pytest.mark.parametrize("type", ["e4m3", "e5m2"])
@pytest.mark.parametrize("depth", [16, 32])
def test_fp8_mma_sums_the_low_halves_then_the_high_halves_then_the_accumulator(type, depth):
    # In f16, 2048 + 1 rounds to 2048. So two ones count only if they are added at once.
    a, b, c = np.zeros((4, depth)), np.ones((4, depth)), np.array([0, 0, 1, 2048])
    a[:3, 0], b[:3, 0] = 64, 32
    for row, ones in enumerate([(1, depth - 3), (1, 2), (1,), (0, 2)]):
        a[row, ones] = 1
    assert fp8_dots(type, "f16", a, b, c).tolist() == [2050, 2048, 2048, 2050]


def test_fp8_mma_adds_an_f32_accumulator_with_rounding_to_nearest():
    a, b = np.zeros((2, 1, 32))
    a[0, 0], b[0, 0] = 1.5, 1
    assert fp8_dots("e4m3", "f32", a, b, np.array([2.0**24])).tolist() == [2**24 + 2]


@pytest.mark.skipif("ACCY_CORPORA" not in os.environ, reason="ACCY_CORPORA is not set")
@pytest.mark.parametrize("type", ["e4m3", "e5m2"])
def test_fp8_mma_gives_the_bits_that_khattak_and_mikaitis_recorded_on_an_h100(type):
    recorded = np.load(Path(os.environ["ACCY_CORPORA"], "tensor-core", f"h100_{type}.npz"))
    found = fp8_dots(type, "f16", recorded["a"], recorded["b"], recorded["c"])
    assert found.astype(np.float32).tobytes() == recorded["d_mma_f16"].tobytes()
