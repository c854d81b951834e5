"""The CPU's schedules at the sizes where they change, natively and under the sanitizer."""

import re

import numpy as np
import pytest

import accy
from accy.backends.cpu import polling, toolchain
from accy.backends.cpu.streams import find_streams
from accy.ir import TARGETS
from tests.accy.programs import product, schedules, softmax

HOSTS = [target.name for target in toolchain.host_targets()]


@pytest.fixture(
    params=[*(("cpu", name) for name in HOSTS), ("interp", "avx512bf16"), ("interp", "neon")],
    ids="-".join,
)
def device(request):
    name, target = request.param
    return accy.device(name, target=target)


def integers(*specs):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, spec.shape).astype(spec.format.dtype) for spec in specs]


@pytest.mark.parametrize("format", [accy.f32, accy.bf16])
@pytest.mark.parametrize(("left", "right"), [("mk", "kn"), ("km", "nk")])
def test_products_of_each_layout(device, format, left, right):
    sizes = {"m": 61, "k": 67, "n": 83}
    specs = [accy.spec(format, {axis: sizes[axis] for axis in axes}) for axes in (left, right)]
    a, b = integers(*specs)
    expected = np.einsum(f"{left},{right}->mn", a.astype(np.float32), b.astype(np.float32))
    found = accy.compile(accy.trace(product, *specs), device)(a, b)
    assert (found == expected.astype(format.dtype)).all()


@pytest.mark.parametrize("format", [accy.f32, accy.f16, accy.bf16])
@pytest.mark.parametrize("target", HOSTS)
def test_products_of_several_steps_and_blocks(target, format):
    specs = accy.spec(format, m=131, k=2707), accy.spec(format, k=2707, n=269)
    a, b = integers(*specs)
    found = accy.compile(accy.trace(product, *specs), "cpu", target=target)(a, b)
    assert (found == (a.astype(np.float32) @ b.astype(np.float32)).astype(format.dtype)).all()


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("term", [0, 5000])
@pytest.mark.parametrize(("x", "y"), [(2.0**-130, 4), (4, 2.0**-130), (2.0**-65, 2.0**-65)])
def test_a_bf16_product_keeps_subnormals(target, term, x, y):
    """The instruction for pairs of bf16 flushes them, so it must not be used on these."""
    specs = accy.spec(accy.bf16, m=16, k=5001), accy.spec(accy.bf16, k=5001, n=320)
    a, b = (np.zeros(spec.shape, accy.bf16.dtype) for spec in specs)
    a[7, term], b[term, 100] = x, y
    found = accy.compile(accy.trace(product, *specs), "cpu", target=target)(a, b)
    assert float(found[7, 100]) == x * y
    assert np.count_nonzero(found) == 1


@pytest.mark.parametrize(("m", "n"), [(61, 64), (71, 64), (55, 80), (5, 1024), (1, 4096)])
def test_every_row_of_a_bf16_product_is_right_where_the_factors_are_tiny(device, m, n):
    specs = accy.spec(accy.bf16, m=m, k=67), accy.spec(accy.bf16, k=67, n=n)
    a, b = ((x.astype(np.float32) * 2.0**-65).astype(x.dtype) for x in integers(*specs))
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    found = accy.compile(accy.trace(product, *specs), device)(a, b)
    assert (found == expected.astype(a.dtype)).all()


@pytest.mark.parametrize("format", [accy.f32, accy.f16, accy.bf16])
@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512bf16"])
@pytest.mark.parametrize("side", [512, 1021, 1024])
def test_a_products_sums_stay_in_registers(format, target, side):
    specs = accy.spec(format, m=side, k=side), accy.spec(format, k=side, n=side)
    (launch,) = accy.compile(accy.trace(product, *specs), target=target).kernels
    assembly = toolchain.assembly(launch.code, TARGETS[target])
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", assembly, re.MULTILINE)
    multiplying = [body for _, body in loops if re.search("vfmadd|vdpbf16ps", body)]
    assert multiplying
    assert not any(re.search(r"[yz]mm\d+, \d*\(%rsp\)", body) for body in multiplying)


def test_attentions_tiles_do_not_check_for_interrupts():
    """The check is a call, around which LLVM may keep the sums on the stack."""

    def attention(q, k, v):
        scores = q.contract(k, "d")
        return (scores - scores.max("key")).contract(v, "key")

    extents = {"query": 64, "d": 64}, {"key": 512, "d": 64}, {"key": 512, "e": 64}
    program = accy.trace(attention, *(accy.spec(accy.f32, each) for each in extents))
    (launch,) = accy.compile(program, target="avx2").kernels
    loops = [op for op in launch.kernel.body.walk() if op.name == "for"]
    tiles = {loop for loop in loops if any(op.name == "fma" for op in loop.regions[0].ops)}
    assert len(tiles) == 2
    assert tiles.isdisjoint(polling.find_costs(launch.kernel).loops)


def test_bf16_products_use_the_instruction_for_pairs():
    program = accy.trace(product, accy.spec("bf16", m=64, k=64), accy.spec("bf16", k=64, n=64))
    for target in "avx512bf16", "avx512":
        (launch,) = accy.compile(program, target=target).kernels
        assembly = toolchain.assembly(launch.code, accy.ir.TARGETS[target])
        assert ("vdpbf16ps" in assembly) == (target == "avx512bf16")


@pytest.mark.parametrize("format", [accy.f32, accy.bf16])
def test_attention_over_several_slabs_and_steps(device, format):
    def attention(q, k, v):
        scores = q.contract(k, "d").astype(accy.f32)
        is_best = scores == scores.max("key")
        return is_best.astype(format).contract(v, "key") + scores.min("key").astype(format)

    specs = [accy.spec(format, query=53, d=19)]
    specs += [accy.spec(format, key=301, d=19), accy.spec(format, key=301, e=21)]
    arrays = integers(*specs)
    q, k, v = (x.astype(np.float32) for x in arrays)
    scores = q @ k.T
    expected = (scores == scores.max(1, keepdims=True)) @ v + scores.min(1, keepdims=True)
    executable = accy.compile(accy.trace(attention, *specs), device)
    assert (executable(*arrays) == expected).all()


def test_no_two_blocks_of_attention_write_the_same_row():
    """80 values to a key make tiles of 5 rows, and so slabs of 25."""

    def attention(q, k, v):
        scores = q.contract(k, "d")
        return (scores - scores.max("key")).contract(v, "key")

    specs = [accy.spec(accy.f32, query=530, d=2)]
    specs += [accy.spec(accy.f32, key=16, d=2), accy.spec(accy.f32, key=16, e=80)]
    q, k, v = integers(*specs)
    sanitizer = accy.device("interp", target="avx512")
    executable = accy.compile(accy.trace(attention, *specs), sanitizer)
    assert [launch.grid[0] for launch in executable.kernels] == [2]
    assert (executable(q, k, v) == (q @ k.T - (q @ k.T).max(1, keepdims=True)) @ v).all()


@pytest.mark.parametrize(("format", "columns"), [(accy.f32, 3), (accy.i16, 2), (accy.i64, 7)])
def test_lanes_a_little_apart_are_read_up_to_the_last_element(device, format, columns):
    def last_and_sum(x):
        return x.slice(col=slice(columns - 1, None)), x.sum("col")

    spec = accy.spec(format, row=131, col=columns)
    (x,) = integers(spec)
    last, total = accy.compile(accy.trace(last_and_sum, spec), device)(x)
    assert (last == x[:, -1:]).all()
    assert (total == x.sum(1)).all()


def test_short_rows_are_summed_with_no_gather():
    program = accy.trace(lambda x: x.sum("col"), accy.spec(accy.f32, row=4099, col=4))
    assert "gather" not in accy.compile(program, target="avx512").kernels[0].code


@pytest.mark.parametrize("target", ["avx512", "sm_90"])
def test_a_tall_sum_goes_by_columns_even_if_its_pieces_are_padded(target):
    program = accy.trace(lambda x: x.sum("row"), accy.spec(accy.f32, row=41_943, col=100))
    assert set(schedules(accy.compile(program, target=target))) == {"column"}


@pytest.mark.parametrize("columns", [65, 1100])
def test_wide_column_reductions_sweep_memory_in_order(device, columns):
    def centred(x):
        lowest = x.min("row")
        return (x - lowest).reduce("add", 5, "row") + x, lowest

    spec = accy.spec(accy.i32, batch=2, row=17, col=columns)
    (x,) = integers(spec)
    executable = accy.compile(accy.trace(centred, spec), device)
    total, lowest = executable(x)
    assert set(schedules(executable)) == {"column"}
    assert (lowest == x.min(1)).all()
    expected = (x - x.min(1, keepdims=True)).sum(1, keepdims=True) + 5 + x
    assert (total == expected.transpose(0, 2, 1)).all()


def test_a_large_column_sum_is_shared_among_many_blocks():
    spec = accy.spec(accy.f32, row=1031, col=1021)
    executable, (x,) = accy.compile(accy.trace(lambda x: x.sum("row"), spec)), integers(spec)
    assert executable.kernels[0].grid[0] >= 16
    assert (executable(x) == x.sum(0)).all()


def test_streams_are_prefetched_and_short_runs_are_not():
    def prefetches(fn, columns=1024):
        program = accy.trace(fn, accy.spec(accy.f32, row=4096, col=columns))
        (launch, *_) = accy.compile(program, target="avx512").kernels
        return "llvm.prefetch" in launch.code and bool(find_streams(launch.kernel))

    assert prefetches(accy.neg)
    assert prefetches(lambda x: softmax(x, "col"))
    assert prefetches(lambda x: x.sum("row"), columns=100)
    assert not prefetches(lambda x: x.transpose("col", "row"))


def test_nothing_is_prefetched_past_a_gathered_row():
    specs = accy.spec(accy.f32, row=4096, col=1024), accy.spec(accy.i32, id=4096)
    program = accy.trace(lambda table, ids: table.gather(ids, "row"), *specs)
    (launch,) = accy.compile(program, target="avx512").kernels
    assert {access.name for access in find_streams(launch.kernel)} == {"store"}


@pytest.mark.parametrize(
    ("processor", "name"), [("znver5", "avx512bf16"), ("emeraldrapids", "avx512")]
)
def test_bf16_pairs_are_the_default_only_where_they_are_quicker(monkeypatch, processor, name):
    monkeypatch.setattr(toolchain.llvm, "get_host_cpu_name", lambda: processor)
    both = [TARGETS["avx512bf16"], TARGETS["avx512"]]
    monkeypatch.setattr(toolchain, "host_targets", lambda: both)
    assert toolchain.host_target.__wrapped__().name == name


def test_a_reduction_over_no_axis_may_share_an_expensive_value(device):
    def shared(x):
        sine = accy.sin(x)
        return (sine + 1).sum().broadcast(i=2), sine

    total, sine = accy.compile(accy.trace(shared, accy.spec(accy.f32)), device)(0.0)
    assert (list(total), sine) == ([1, 1], 0)


@pytest.mark.parametrize(("rows", "columns"), [(70, 131), (19, 512), (512, 17)])
def test_transposes_by_patches(device, rows, columns):
    def turned(x):
        return x.slice(row=slice(None, None, -1)).transpose("col", "row")

    spec = accy.spec(accy.f32, row=rows, col=columns)
    (x,) = integers(spec)
    executable = accy.compile(accy.trace(turned, spec), device)
    assert schedules(executable) == ["transpose"]
    assert (executable(x) == x[::-1].T).all()
