import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy import kernel as k
from tests.accy.runtime.mock_driver import MockDriver, has_real_driver


@pytest.fixture
def install(monkeypatch):
    drivers = []

    def install(**options):
        drivers.append(MockDriver(**options))
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", drivers[-1])
        return drivers[-1]

    yield install
    for driver in drivers:
        driver.tries_real_bindings = False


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


@pytest.mark.skipif(has_real_driver(), reason="this machine has a driver")
def test_with_no_driver_it_says_so_in_one_line():
    error = refusal(accy.device, "cuda")
    assert (error.kind, "\n" in str(error)) == ("no_device", False)
    assert "no NVIDIA driver" in str(error)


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
    assert not driver.memory
    assert not driver.modules
    count = device.module_global(device.load(tally), "count")
    device.alloc(accy.f32, 5)
    gc.collect()
    assert device.download(count).tolist() == [10]
    del device, count
    gc.collect()
    assert (driver.memory, driver.modules, driver.retained) == ({}, {}, 0)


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

    install(sm=86, shared_limit=99 * 1024)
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
    assert refusal(device.synchronize).kind == kind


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
    assert (error.kind, "vase is not declared" in error.message) == ("bad_ptx", True)
