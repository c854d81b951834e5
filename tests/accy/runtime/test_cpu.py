"""What the cpu device has beyond the interface of every device."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import f32
from accy.passes.lowering import lower
from accy.runtime.cpu import Launcher


@k.define(k.buffer(f32), k.scalar(f32), k.buffer(f32), grid=1, block=4)
def shift(out, amount, x):
    i = k.thread_id()
    k.assert_(x[i] >= 0, "negative")
    out[i] = x[i] + amount


@pytest.fixture
def cpu():
    return accy.device("cpu")


def numbers():
    return np.arange(4, dtype=np.float32)


def test_a_wrapped_array_is_shared_and_may_be_passed_twice(cpu):
    x = numbers()
    buffer = cpu.wrap(x.reshape(2, 2))
    cpu.launch(cpu.load(shift), args=[buffer, 10, buffer])
    assert x.tolist() == [10, 11, 12, 13]
    assert np.shares_memory(cpu.unwrap(buffer), x)


@pytest.mark.parametrize(
    "x", [numbers()[::-1], numbers().astype(">f4")], ids=["reversed", "swapped"]
)
def test_an_array_that_a_kernel_could_not_read_is_copied(cpu, x):
    assert cpu.wrap(x).storage.tobytes() == np.array(x.tolist(), np.float32).tobytes()


def test_allocations_are_aligned_to_cache_lines(cpu):
    assert {cpu.alloc("u8", count).storage.ctypes.data % 64 for count in range(1, 50)} == {0}


def test_memory_that_cannot_be_had_is_an_error(cpu):
    with pytest.raises(accy.AccyError) as caught:
        cpu.alloc(f32, 2**58)
    assert caught.value.kind == "out_of_memory"


def test_a_bound_launch_runs_on_new_arrays_and_keeps_only_its_code(cpu):
    first, module = cpu.alloc(f32, 4), cpu.load(shift)
    launcher = cpu.bind(cpu.prepare(module, None, None, [first, 0.5, first]))
    memory, code = weakref.ref(first.storage), weakref.ref(module.loaded.library)
    del first, module
    gc.collect()
    out = numbers()
    launcher(out, 2 * numbers())
    assert out.tolist() == [0.5, 2.5, 4.5, 6.5]
    assert memory() is None
    del launcher
    gc.collect()
    assert code() is None


def test_a_fault_waits_for_the_thread_that_launched(cpu):
    buffer = cpu.wrap(-numbers())
    cpu.launch(cpu.load(shift), args=[buffer, 1, buffer])
    with ThreadPoolExecutor(1) as other:
        other.submit(cpu.synchronize).result()
    with pytest.raises(accy.AccyError, match="negative"):
        cpu.synchronize()
    cpu.synchronize()


def test_the_text_is_what_runs(cpu):
    code, out = lower(shift, cpu.target, cpu.backend), numbers()
    cpu.run(code, args=[out, 1, numbers()])
    cpu.run(replace(code, text=code.text.replace("fadd", "fsub")), args=[out, 1, numbers()])
    assert out.tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    ("old", "new", "kind"), [("fadd", "fad", "bad_code"), ("shift", "other", "no_kernel")]
)
def test_broken_text_is_refused(cpu, old, new, kind):
    code = lower(shift, cpu.target, cpu.backend)
    with pytest.raises(accy.AccyError) as caught:
        cpu.load(replace(code, text=code.text.replace(old, new)))
    assert caught.value.kind == kind


def test_code_for_another_processor_is_refused(cpu):
    for name in ("sm_90", "avx2" if cpu.target.name == "neon" else "neon"):
        with pytest.raises(accy.AccyError, match=name) as caught:
            accy.device("cpu", target=name)
        assert caught.value.kind == "no_device"


def test_a_large_result_is_recycled_only_when_no_view_of_it_is_left():
    executable = accy.compile(accy.trace(accy.neg, accy.spec(accy.f32, i=2**23)))
    x = np.ones(2**23, np.float32)
    view = executable(x)[:4]
    address = view.ctypes.data
    other = executable(-x)
    assert (view == -1).all()
    assert other.ctypes.data != address
    del view
    assert executable(x).ctypes.data == address
    assert (other == 1).all()


def test_a_row_of_small_kernels_is_one_native_call(monkeypatch):
    def cubed(x):
        right = x.rename(i="j", j="k")
        return x.contract(right, "j").rename(k="j").contract(right, "j"), x.sum("i")

    executable = accy.compile(accy.trace(cubed, accy.spec(f32, i=4, j=4)))
    assert len(executable.kernels) > 1
    monkeypatch.delattr(Launcher, "__call__")
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    cube, total = executable(x)
    assert (cube.tolist(), total.tolist()) == ((x @ x @ x).tolist(), [24, 28, 32, 36])
