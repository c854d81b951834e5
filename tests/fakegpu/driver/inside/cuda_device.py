"""accy's own cuda device, through NVIDIA's bindings."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import accy
from accy import kernel as k


def refusal(action, *args, **options):
    with pytest.raises(accy.AccyError) as caught:
        action(*args, **options)
    return caught.value


@k.define(k.buffer(accy.i64), k.scalar(accy.i8), k.scalar(accy.i64), k.scalar(accy.i1))
def tally(out, small, large, flag):
    count = k.module_global("count", np.int64([10]))
    out[k.block_id("y")] = accy.select(flag, small.astype(accy.i64) + large, 0) + count[0]


def run_tally(device):
    out = np.zeros(2, np.int64)
    device.run(tally, grid=(1, 2), block=1, args=[out, -3, 2**40 + 1, True])
    return out.tolist()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [("cuda", {"gpus": 0}, "NO_DEVICE"), ("cuda:1", {}, "no GPU 1"), ("cuda", {"sm": 70}, "sm_70")],
)
def test_with_no_usable_gpu_it_says_why(install, name, options, words):
    install(**options)
    error = refusal(accy.device, name)
    assert (error.kind, words in error.message) == ("no_device", True)


@pytest.mark.parametrize(("sm", "target"), [(75, 75), (80, 80), (89, 80), (90, 90), (120, 90)])
def test_it_takes_the_best_target_that_the_gpu_runs(install, sm, target):
    install(sm=sm)
    assert accy.device("cuda").target.sm == target


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
def test_a_target_that_the_gpu_cannot_run_is_refused(install, target):
    install(sm=86)
    assert refusal(accy.device, "cuda", target=target).kind == "unsupported"


def test_it_runs_from_any_thread_and_leaves_no_context_current(install):
    driver, device = install(), accy.device("cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_tally, device).result() == [2**40 + 8] * 2
        assert pool.submit(lambda: driver.stack).result() == driver.stack == []


def test_everything_is_released_and_a_global_keeps_its_module(install):
    driver, device = install(), accy.device("cuda")
    run_tally(device)
    assert (driver.heap.blocks, driver.resources) == ({}, {})
    count = device.module_global(device.load(tally), "count")
    device.alloc(accy.f32, 5)
    gc.collect()
    assert device.download(count).tolist() == [10]
    del count
    gc.collect()
    assert (driver.heap.blocks, driver.resources) == ({}, {})
    del device
    gc.collect()
    assert (driver.heap.blocks, driver.resources, driver.primaries[0].retained) == ({}, {}, 0)


def test_empty_buffers_and_overlapping_copies_work(install):
    install()
    device = accy.device("cuda")
    assert device.download(device.wrap(np.zeros(0, np.float32))).size == 0
    buffer = device.wrap(np.arange(5, dtype=np.int16))
    device.copy(buffer, buffer, 4, at=1)
    assert device.download(buffer).tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("count", [2**40, 2**70])
def test_exhausted_memory_is_an_error_that_leaves_the_device_usable(install, count):
    install()
    device = accy.device("cuda")
    assert refusal(device.alloc, accy.u8, count).kind == "out_of_memory"
    assert run_tally(device) == [2**40 + 8] * 2


def test_dynamic_shared_memory_may_pass_48_kb_up_to_the_gpus_own_limit(install):
    @k.define(k.buffer(accy.u8), grid=1, block=1)
    def far(out):
        stage = k.dynamic_shared(accy.u8)
        stage[90_000] = 7
        out[0] = stage[90_000]

    install(sm=86, shared_bytes=99 * 1024)
    device, out = accy.device("cuda"), np.zeros(1, np.uint8)
    device.run(far, args=[out], shared_bytes=99 * 1024)
    assert out[0] == 7
    assert refusal(device.run, far, args=[out], shared_bytes=100 * 1024).kind == "bad_launch"


FAULTS = {
    "assertion": lambda x: k.assert_(x[0] == 1),
    "out_of_bounds": lambda x: x.store(99, 0),
    "misaligned": lambda x: x.store(1, k.constant(accy.u32, [1, 2]), aligned=True),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_surfaces_with_our_kind_and_stays(install, kind):
    install()
    device, kernel = accy.device("cuda"), k.define(k.buffer(accy.u32))(FAULTS[kind])
    error = refusal(device.run, kernel, grid=1, block=1, args=[np.zeros(4, np.uint32)])
    assert (error.kind, "cannot be used again" in error.message) == (kind, True)
    assert refusal(device.synchronize).kind == refusal(device.alloc, accy.u8, 1).kind == kind


TEXT = """.version 7.0
.target sm_75
.address_size 64
.global .align 4 .s32 base = -5; // .entry commented()
.visible .entry f(.param .u64 out, .param .s32 n) {
    .reg .b64 at; .reg .b32 a, b;
    ld.param.u64 at, [out]; ld.param.s32 a, [n]; ld.global.s32 b, [base];
    add.s32 a, a, b; st.s32 [at], a;
}"""


def test_text_runs_with_its_arguments_checked(install):
    install()
    device, out = accy.device("cuda"), np.zeros(1, np.int32)
    device.run(TEXT, grid=1, block=1, args=[out, np.int32(7)])
    assert out[0] == 2
    assert device.download(device.module_global(device.load(TEXT), "base")).tolist() == [-5]
    for args, kind in ([out], "bad_arity"), ([out, np.int64(7)], "format_mismatch"):
        assert refusal(device.run, TEXT, grid=1, block=1, args=args).kind == kind
    assert refusal(device.load, TEXT, entry="g").kind == "no_kernel"


def test_a_failed_load_carries_the_compilers_log(install):
    install()
    error = refusal(accy.device("cuda").load, TEXT.replace("[base]", "[vase]"))
    assert (error.kind, "line 7 of the PTX: vase" in error.message) == ("bad_ptx", True)


def test_assembled_code_is_refused_by_the_stand_in_in_so_many_words(install):
    install()
    error = refusal(accy.device("cuda").load_binary, b"\x7fELF\2\1\1" + bytes(57), "f")
    assert (error.kind, "runs only PTX, and this is a cubin" in error.message) == (
        "unsupported",
        True,
    )


def test_a_fault_that_has_no_kind_of_its_own_still_says_that_the_gpu_is_lost(install):
    install()
    device = accy.device("cuda")
    racing = k.define(k.buffer(accy.u32))(lambda x: x.store(0, k.thread_id("x")))
    error = refusal(device.run, racing, grid=1, block=2, args=[np.zeros(1, np.uint32)])
    assert (error.kind, "cannot be used again" in error.message) == ("driver", True)


def test_a_block_past_the_functions_own_limit_is_refused_and_does_no_harm(install):
    install()
    device, text = accy.device("cuda"), TEXT.replace("n) {", "n) .maxntid 64, 1, 1 {")
    args = [np.zeros(1, np.int32), np.int32(7)]
    assert refusal(device.run, text, grid=1, block=65, args=args).kind == "bad_launch"
    assert run_tally(device) == [2**40 + 8] * 2


def test_memory_that_is_freed_can_be_had_again(install):
    install(memory=1000)
    device = accy.device("cuda")
    held = device.alloc(accy.u8, 600)
    assert refusal(device.alloc, accy.u8, 600).kind == "out_of_memory"
    device.free(held)
    assert device.alloc(accy.u8, 600).count == 600


def test_it_works_beside_a_context_of_the_callers_and_on_a_second_gpu(install):
    driver = install(gpus=2)
    device = accy.device("cuda:1")
    _, theirs = cuda.cuDevicePrimaryCtxRetain(0)
    cuda.cuCtxPushCurrent(theirs)
    held = device.alloc(accy.u8, 8)
    assert run_tally(device) == [2**40 + 8] * 2
    assert driver.heap.holding(held.storage.address).gpu == 1
    assert int(cuda.cuCtxGetCurrent()[1]) == int(theirs)


def test_it_says_what_it_is_and_times_work_by_events(install, monkeypatch):
    driver, device = install(sm=86), accy.device("cuda")
    assert not device.gpu.is_real
    assert device.gpu.facts() == {
        "name": "accy's stand-in driver: no real GPU was used",
        "architecture": "sm_86",
        "driver": "CUDA 13.0",
        "memory": "4,096 MiB",
    }
    clock = [10.0]
    monkeypatch.setattr("fakegpu.driver.streams.perf_counter", lambda: clock[-1])
    assert device.time(lambda: clock.append(10.25)) == 0.25
    assert not driver.resources


def test_a_profile_is_timed_by_events(install, monkeypatch):
    install()
    device = accy.device("cuda")
    monkeypatch.setattr(type(device), "time", lambda _, work: work() or 0.5)
    program = accy.trace(lambda x: x + 1, accy.spec(accy.f32, n=4))
    profile = accy.compile(program, device).profile(np.ones(4, np.float32), repeats=2)
    assert [(each.ops, each.seconds) for each in profile.kernels] == [({"add": 1}, 0.5)]
