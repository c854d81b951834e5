"""A GPU's arrays pass in and out by DLPack."""

import gc

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import accy
from accy.ir import FORMATS
from accy.tensor import dlpack


class Foreign:
    """Another library's array: it offers DLPack and nothing else."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.fixture
def driver(install):
    return install()


def on_gpu(array, device):
    flip = accy.jit(lambda x: x.transpose("col", "row"), device=device)
    return flip(accy.tensor(array.T, "row", "col"))


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_a_result_is_exported_and_taken_back_where_it_lies(driver, format):
    array = np.array([[0, 1, 1], [1, 0, 0]]).astype(format.dtype)
    result = on_gpu(array, accy.device("cuda"))
    assert result.__dlpack_device__() == (2, 0)
    taken = dlpack.take(Foreign(result))
    assert (taken.address, taken.format, taken.shape) == (result.contents.address, format, (2, 3))
    assert np.asarray(taken).tobytes() == array.tobytes()


def test_a_gpu_array_reaches_a_kernel_with_no_copy(driver, monkeypatch):
    device, array = accy.device("cuda"), np.arange(6, dtype=np.float32).reshape(2, 3)
    foreign = Foreign(on_gpu(array, device))
    with monkeypatch.context() as patch:
        for copy in ("cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD"):
            patch.setattr(cuda, copy, None)
        doubled = accy.jit(lambda x: x * 2, device=device)(accy.tensor(foreign, "row", "col"))
    np.testing.assert_array_equal(doubled.numpy(), 2 * array)
    program = accy.trace(lambda x: x + 1, accy.spec(accy.f32, row=2, col=3))
    for other in (device, "cpu"):
        np.testing.assert_array_equal(accy.compile(program, other)(foreign), array + 1)


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0), "stream": 7}])
def test_a_capsule_keeps_the_memory_until_it_is_dropped(driver, options):
    capsule = on_gpu(np.ones((2, 3), np.float32), accy.device("cuda")).__dlpack__(**options)
    gc.collect()
    assert len(driver.heap.blocks) == 1
    del capsule
    gc.collect()
    assert not driver.heap.blocks


def test_a_copy_on_the_gpu_is_refused_as_the_protocol_says(driver):
    with pytest.raises(BufferError):
        on_gpu(np.ones((2, 3), np.float32), accy.device("cuda")).__dlpack__(copy=True)


# x[0] = y[1]
MOVE = """.version 7.0
.target sm_75
.address_size 64
.entry move(.param .u64 x, .param .u64 y) {
    .reg .u64 %x, %y;
    .reg .b32 %v;
    ld.param.u64 %x, [x];
    ld.param.u64 %y, [y];
    ld.global.b32 %v, [%y+4];
    st.global.b32 [%x], %v;
    ret;
}"""


def test_run_gives_a_foreign_kernel_views_as_they_lie(driver):
    array, device = np.arange(6, dtype=np.float32).reshape(2, 3), accy.device("cuda")
    device.run(MOVE, grid=1, block=1, args=[array[::-1, 2], array.T])
    assert array.tolist() == [[0, 1, 2], [3, 4, 1]]


def test_run_updates_a_gpu_array_in_place_or_refuses_it(driver):
    device, y = accy.device("cuda"), np.float32([0, 7])
    result = on_gpu(np.zeros((2, 3), np.float32), device)
    device.run(MOVE, grid=1, block=1, args=[Foreign(result), y])
    assert result.numpy()[0, 0] == 7
    with pytest.raises(accy.AccyError, match="Copy it to the host"):
        accy.device("emu").run(MOVE, grid=1, block=1, args=[Foreign(result), y])
