"""The pool of native threads, and the memory that it gives each."""

import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import f32, i64, u32
from tests.accy.backends.cpu.support import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

# Each block ends only once all have begun. The plain load hides the wait from the scheduler, which
# would otherwise start extra threads, so this needs the pool's own.
MEETING = """
    @k.define(k.buffer(accy.u32))
    def meet(arrived):
        k.atomic("add", arrived, 0, 1)
        k.while_loop(lambda _: arrived[0] < k.grid_size(), lambda _: k.fence())

    def meeting(blocks):
        arrived = np.zeros(1, np.uint32)
        accy.device("cpu").run(meet, grid=blocks, block=1, args=[arrived])
        return arrived[0]

    def threads():
        return len(os.listdir("/proc/self/task"))
"""


@k.define(k.buffer(u32), block=1)
def count_blocks(counts):
    x, y, z = (k.block_id(axis) for axis in "xyz")
    k.atomic("add", counts, (z * k.grid_size("y") + y) * k.grid_size("x") + x, 1)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("grid", [(1,), (2,), (10_007,), (1, 300), (211, 3, 5), (2, 1, 700)])
def test_every_block_runs_once(monkeypatch, grid, threads):
    monkeypatch.setenv("ACCY_NUM_THREADS", threads)
    counts = np.zeros(grid, np.uint32)
    accy.device("cpu").run(count_blocks, grid=grid, args=[counts])
    assert (counts == 1).all()


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("ACCY_NUM_THREADS", setting)
    with pytest.raises(accy.AccyError, match="ACCY_NUM_THREADS"):
        accy.device("cpu")


def test_python_threads_can_launch_at_once(monkeypatch):
    monkeypatch.setenv("ACCY_NUM_THREADS", "3")
    device = accy.device("cpu")
    args = [device.alloc(u32, 500)]
    launcher = device.bind(device.prepare(device.load(count_blocks), 500, 1, args))

    def launch_often(_):
        counts = np.zeros(500, np.uint32)
        for _ in range(300):
            launcher(counts)
        return counts

    with ThreadPoolExecutor(4) as pool:
        assert (np.stack(list(pool.map(launch_often, range(4)))) == 300).all()


@on_linux
def test_workers_start_when_needed_then_sleep_and_survive_a_fork():
    script = """
    before = threads()
    print(meeting(1), threads() - before)
    print(meeting(3), meeting(3), threads() - before)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - start < 0.05, meeting(3), flush=True)
    if os.fork() == 0:
        os._exit(int(meeting(3)))
    print(os.waitstatus_to_exitcode(os.wait()[1]), meeting(3))
    """
    printed = run_script(MEETING + script, ACCY_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")
    assert printed == ["1", "0", "3", "3", "2", "True", "3", "3", "3"]


def test_blocks_may_wait_for_more_blocks_than_there_are_threads():
    script = """
    @k.define(k.buffer(accy.u32), k.buffer(accy.u32), grid=9, block=40)
    def reverse(x, arrived):
        def meet(count):
            k.barrier()
            with k.when(k.thread_id() == 0):
                k.atomic("add", arrived, 0, 1, order="release")
                k.while_loop(
                    lambda _: k.atomic_load(arrived, 0, order="acquire") < count, lambda _: None
                )
            k.barrier()

        opposite = x[359 - k.global_id()]
        meet(9)
        x[k.global_id()] = opposite
        meet(18)

    for os.environ["ACCY_NUM_THREADS"] in "12":
        x = np.arange(360, dtype=np.uint32)
        accy.device("cpu").run(reverse, args=[x, np.zeros(1, np.uint32)])
        print((x == np.arange(360)[::-1]).all())
    """
    assert run_script(script) == ["True", "True"]


def test_each_thread_has_megabytes_of_scratch():
    size = 3_000_000

    @k.define(k.buffer(i64), block=1)
    def kernel(out):
        own, block = k.scratch(i64, size), k.block_id().astype(i64)
        with k.loop(block.full(0), size) as i:
            own[i] = block
        out[block] = k.for_loop(block.full(0), size, 1, block.full(0), lambda i, sum: sum + own[i])

    out = np.zeros(4, np.int64)
    accy.device("cpu").run(kernel, grid=4, args=[out])
    assert out.tolist() == [0, size, 2 * size, 3 * size]


def test_scratch_that_cannot_be_had_is_an_error():
    @k.define(grid=1, block=1024)
    def kernel():
        k.scratch(i64, 2**40)[0] = 1
        k.barrier()  # so that every thread needs its own at once

    with pytest.raises(accy.AccyError) as caught:
        accy.device("cpu").run(kernel)
    assert caught.value.kind == "out_of_memory"


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"),
    reason="it knows the layout of glibc's fenv_t",
)
def test_the_callers_floating_point_state_is_neither_used_nor_changed():
    @k.define(k.buffer(f32), grid=1, block=1)
    def kernel(x):
        x[0], x[1], x[2] = x[0] * 2.0**-40, x[1] * 2, x[2] + 2.0**-30

    x = np.array([2.0**-100, 2.0**-140, 1], np.float32)
    device = accy.device("cpu")
    module, libm = device.load(kernel), ctypes.CDLL("libm.so.6")
    usual, hostile, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(usual)
    hostile[:] = [*usual[:7], 0xDFC0]  # MXCSR: flush results and operands, and round up
    libm.fesetenv(hostile)
    try:
        device.launch(module, args=[device.wrap(x)])
        libm.fegetenv(after)
    finally:
        libm.fesetenv(usual)
    assert x.tolist() == [2.0**-140, 2.0**-139, 1]
    assert after[7] & ~0x3F == 0xDFC0
