"""The native engine among the host's threads, signals, memory and floating-point modes."""

import ctypes
import os
import platform
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy.host import float_mode
from accy.ir import u8
from accy.runtime.device import out_of_memory
from accy.sanitizer import storage_over
from fakegpu.emulator.execution import engines
from fakegpu.emulator.native import engine, regions
from tests.fakegpu.emulator.native.launches import using
from tests.fakegpu.emulator.running import module

INDEX = """mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 32, %r0;
    mad.wide.u32 %rd0, %r1, 4, %rd6; mad.wide.u32 %rd1, %r1, 4, %rd7;"""
INCREMENT = "ld.global.u32 %r2, [{0}]; add.u32 %r2, %r2, 1; st.global.u32 [{0}], %r2;"
BOTH_GAIN_ONE = INCREMENT.format("%rd0") + INCREMENT.format("%rd1")


def load(body):
    return accy.device("emu").load(module(INDEX + body))


def run(loaded, blocks=64, start=5):
    """The distinct values that `out` and `x` are left with."""
    out, x = (np.full(32 * blocks, start, np.uint32) for _ in range(2))
    loaded.device.run(loaded, grid=blocks, block=32, args=[out, x])
    return np.unique([out, x]).tolist()


def test_with_no_room_for_a_shadow_the_reference_engine_starts_afresh(monkeypatch):
    rooms = [regions._room]

    def room(nbytes):
        if not rooms:
            raise out_of_memory(u8, nbytes)
        return rooms.pop()(nbytes)

    loaded = load(BOTH_GAIN_ONE)
    with using("native") as finished:
        assert run(loaded) == [6]
        monkeypatch.setattr(regions, "_room", room)
        assert run(loaded) == [6]
    assert finished == [True, False]


def test_a_launch_goes_on_when_no_thread_can_start(monkeypatch):
    refused = []

    def refuse(thread):
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with using("native", 4) as finished:
        assert run(load(BOTH_GAIN_ONE)) == [6]
    assert (finished, len(refused)) == ([True], 1)


def test_buffers_that_overlap_in_the_hosts_memory_are_left_to_the_reference_engine():
    loaded = load(f"{BOTH_GAIN_ONE} setp.eq.u32 %p1, %r2, 3; @%p1 trap;")
    device, memory = loaded.device, np.zeros(64, np.uint32)
    buffers = [device.alloc(np.uint32, 32) for _ in range(2)]
    for start, expected in (32, True), (0, False):
        for buffer, at in zip(buffers, (0, start), strict=True):
            buffer.storage = storage_over(memory[at : at + 32].view(np.uint8), 128)
        memory[:] = 0
        with using("native") as finished:
            device.launch(loaded, grid=1, block=32, args=buffers)
        assert (finished, memory.sum()) == ([expected], 64)
    memory[:] = 1
    with using("native"), pytest.raises(accy.AccyError, match="traps"):
        device.launch(loaded, grid=1, block=32, args=buffers)
    assert memory[:32].tolist() == [3] * 32


def test_only_the_elements_of_a_view_may_be_used():
    device, whole = accy.device("emu"), np.zeros((32, 2), np.uint32)
    args = [whole[:, 0], np.zeros(1, np.uint32)]
    with using("both") as finished:
        device.run(module(INCREMENT.format("%rd0")), grid=1, block=32, args=args)
        with pytest.raises(accy.AccyError, match="no element of the views"):
            device.run(module(INCREMENT.format("%rd0+4")), grid=1, block=31, args=args)
    assert (finished, whole.sum(0).tolist()) == ([True, False], [32, 0])


def test_threads_of_python_may_launch_one_module_at_once():
    loaded = load(BOTH_GAIN_ONE)
    with using("native", 2) as finished, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda start: run(loaded, start=start), range(12)))
    assert (finished, results) == ([True] * 12, [[start + 1] for start in range(12)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:os.fork")
def test_a_forked_child_runs_natively():
    loaded = load(BOTH_GAIN_ONE)
    with using("native", 2) as finished:
        run(loaded)
        if (child := os.fork()) == 0:
            is_right = False
            try:
                signal.alarm(30)
                is_right = run(loaded) == [6] and finished == [True, True]
            finally:
                os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_stops_every_worker():
    count = (
        "mov.u32 %r2, 0; again: add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 9999; @%p1 bra again;"
    )
    loaded, before = load(count), threading.active_count()
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with using("native", 3) as finished:
            run(loaded, blocks=1)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                run(loaded, blocks=50_000)
            assert threading.active_count() == before
            assert run(loaded, blocks=1) == [5]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert finished == [True, True]


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR")
def test_subnormals_are_kept_when_the_caller_flushes_them(monkeypatch):
    double = "ld.global.u32 %r2, [{0}]; add.f32 %r2, %r2, %r2; st.global.u32 [{0}], %r2;"
    flushing = (ctypes.c_uint32 * 16)()
    float_mode._c_library().fegetenv(flushing)
    flushing[7] |= 0x8040
    monkeypatch.setattr(engine, "_addresses", {})
    with using("native", 3) as finished, float_mode._switched(flushing):
        assert not float_mode.is_default_mode()
        assert run(load(double.format("%rd0") + double.format("%rd1")), blocks=2048) == [10]
    assert finished == [True]


def test_a_first_launch_is_undone_when_the_native_engine_takes_over(monkeypatch):
    trips = []

    def compile_at_third(self, loop, gaps):
        trips.append(loop)
        if len(trips) == 3:
            self._consider(float("inf"))

    monkeypatch.setattr(engines.Forecast, "trip", compile_at_third)
    loop = "add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 20; @%p1 bra again;"
    with using("auto") as finished:
        assert run(load(f"mov.u32 %r3, 0; again: {BOTH_GAIN_ONE} {loop}")) == [25]
    assert (finished, len(trips)) == ([True], 3)
