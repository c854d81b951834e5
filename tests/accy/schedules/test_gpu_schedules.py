"""What the GPU's schedules ask of memory, by the emulator's counters, and their larger tiles."""

import numpy as np
import pytest

import accy
from accy.backends.ptx.assembler import assemble
from accy.schedules.gpu import matmul
from tests.accy.programs import floats, layer_norm, product, softmax
from tests.accy.schedules.test_products import attention, heads

MATRIX, ODD = floats(row=64, col=1024), floats(row=17, col=1021)


def integers(program):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, port.shape).astype(port.format.dtype) for port in program.inputs]


def counted(program, target="sm_90", used=0.9, in_16_bytes=0.8):
    emu = accy.device("emu", target=target)
    executable, arrays = accy.compile(program, emu), integers(program)
    with emu.counting() as launches:
        result = executable(*arrays)
    for launch, counts in zip(executable.kernels, launches, strict=True):
        assert not any(assemble(launch.code, target).spilled_bytes.values())
        assert counts.efficiency >= used, counts
        assert not counts.bank_conflicts, counts
        moved = {width: width * count for width, count in counts.global_requests.items()}
        assert moved.get(16, 0) >= in_16_bytes * sum(moved.values()), counts
    return arrays, result, launches


@pytest.mark.parametrize(
    ("fn", "specs"),
    [
        (accy.tanh, [floats(i=8191)]),
        (lambda x: x.cumsum("i"), [floats(i=12_287)]),
        (softmax, [MATRIX]),
        (softmax, [accy.spec(accy.f16, row=8, col=1024)]),
        (layer_norm, [MATRIX, floats(col=1024), floats(col=1024)]),
        (lambda x: x.sum("col"), [MATRIX]),
        (lambda x: x.sum("row"), [floats(row=1024, col=128)]),
        (lambda x: x.transpose("col", "row"), [MATRIX]),
        (lambda x, ids: x.gather(ids, "row") + 1, [MATRIX, accy.spec(accy.i32, id=8)]),
    ],
)
def test_memory_is_moved_in_whole_sectors_and_16_bytes_at_a_time(fn, specs):
    counted(accy.trace(fn, *specs))


@pytest.mark.parametrize(
    ("fn", "spec"),
    [
        (softmax, ODD),
        (softmax, accy.spec(accy.f16, row=17, col=1021)),
        (softmax, floats(batch=3, row=5, col=1022)),
        (lambda x: x.sum("col"), floats(row=9, col=9001)),
    ],
)
def test_odd_rows_are_moved_in_whole_sectors_and_16_bytes_at_a_time(fn, spec):
    counted(accy.trace(fn, spec))


@pytest.mark.parametrize(
    ("fn", "specs", "used"),
    [
        (layer_norm, [ODD, floats(col=1021), floats(col=1021)], 0.9),
        (lambda x: x.sum("row"), [floats(row=67, col=1021)], 0.9),
        (lambda x: x.transpose("col", "row"), [floats(row=127, col=253)], 0.9),
        (lambda x: x.transpose("col", "row"), [accy.spec(accy.f16, row=127, col=253)], 0.84),
        (lambda x, ids: x.gather(ids, "row") + 1, [ODD, accy.spec(accy.i32, id=17)], 0.86),
    ],
)
def test_runs_that_cannot_all_be_aligned_split_few_sectors(fn, specs, used):
    counted(accy.trace(fn, *specs), used=used, in_16_bytes=0)


@pytest.mark.parametrize(("format", "math"), [("f32", "strict"), ("f32", "tf32"), ("bf16", ())])
@pytest.mark.parametrize(("left", "right"), [("mk", "kn"), ("km", "nk")])
@pytest.mark.parametrize("fewest_blocks", [1, 2, 128], ids=["128x128", "128x64", "64x64"])
def test_products_have_no_bank_conflicts(monkeypatch, format, math, left, right, fewest_blocks):
    monkeypatch.setattr(matmul, "_BLOCKS_TO_FILL_A_GPU", fewest_blocks)
    sizes = {"m": 128, "k": 96, "n": 128}
    specs = [accy.spec(format, {axis: sizes[axis] for axis in axes}) for axes in (left, right)]
    (a, b), result, (counts,) = counted(accy.trace(product, *specs, math=math))
    expected = np.einsum(f"{left},{right}->mn", a.astype(np.float32), b.astype(np.float32))
    assert (result == expected.astype(result.dtype)).all()
    assert ("ldmatrix" in str(counts)) == (format == "bf16")


@pytest.mark.parametrize("format", [accy.f32, accy.f16])
def test_attention_has_no_bank_conflicts(format):
    *_, (counts,) = counted(accy.trace(attention, *heads(32, 256, 64, format), math="fast"))
    opcodes = " ".join(counts.instructions)
    assert "cp.async" in opcodes
    assert ("mma.sync" in opcodes) == (format is accy.f16)


@pytest.mark.parametrize("format", [accy.f32, accy.f16, accy.f64, accy.i8])
@pytest.mark.parametrize("n", [131, 132])
def test_the_largest_tiles_at_odd_sizes(monkeypatch, device, format, n):
    monkeypatch.setattr(matmul, "_BLOCKS_TO_FILL_A_GPU", 1)
    program = accy.trace(product, accy.spec(format, m=133, k=37), accy.spec(format, k=37, n=n))
    a, b = integers(program)
    expected = (a.astype(np.int64) @ b.astype(np.int64)).astype(format.dtype)
    assert (accy.compile(program, device)(a, b) == expected).all()


def test_a_scan_looks_back_over_more_tiles_than_a_warp_has_lanes(device):
    program = accy.trace(lambda x: x.cumsum("i"), accy.spec(accy.i32, row=2, i=70 * 4096 + 1))
    (x,) = integers(program)
    assert (accy.compile(program, device)(x) == x.cumsum(1)).all()
