"""What Triton, libcu++ and cooperative groups emit for Hopper."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import accy
import fakegpu
from accy.ptx_kernel import PtxKernel
from fakegpu.compilers.triton import labelled
from tests.fakegpu.compilers.hopper_launches import CASES


@functools.cache
def case(name):
    pytest.importorskip("triton")
    return CASES[name]()


@pytest.mark.extras
@pytest.mark.parametrize("name", CASES)
def test_tritons_matmuls_and_attention_are_right_with_no_fault(name):
    kernel = case(name).kernel
    assert "wgmma" in kernel.text
    assert PtxKernel.parse(str(kernel)) == kernel
    case(name).run(accy.device("emu"))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "deleted", "words"),
    [
        ("plain", "fence.proxy.async.shared::cta;", "put fence.proxy.async"),
        ("descriptors", "wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group must come first"),
        ("descriptors", "cp.async.bulk.commit_group;", "exits"),
        ("forward", "wgmma.fence.sync.aligned;", "wgmma.fence"),
    ],
)
def test_a_deleted_wait_or_fence_is_reported_in_the_kernels_source(name, deleted, words):
    right = case(name)
    faulty = replace(right.kernel, text=right.kernel.text.replace(deleted, ""))
    with pytest.raises(accy.AccyError, match=rf"hopper_kernels\.py:\d+.*{words}") as caught:
        right._replace(kernel=faulty).run(accy.device("emu"))
    assert caught.value.kind == "race"


@pytest.mark.extras
def test_an_older_tritons_copies_need_no_proxy_fence_but_its_stores_do(monkeypatch):
    def unfenced(name):
        text = labelled(case(name).kernel.text.replace("fence.proxy.async.shared::cta;", ""))
        return case(name)._replace(kernel=replace(case(name).kernel, text=text))

    case("plain"), case("descriptors")
    monkeypatch.setattr("triton.__version__", "3.5.1")
    emu = accy.device("emu")
    with emu.collecting() as found:
        unfenced("plain").run(emu)
    assert not found.errors
    assert {"no proxy fence" in each for each in found.benign} == {True}
    with pytest.raises(accy.AccyError, match=r"put fence\.proxy\.async"):
        unfenced("descriptors").run(emu)


SOURCE = """
#include <cooperative_groups.h>
#include <cuda/barrier>
namespace cg = cooperative_groups;

extern "C" __global__ void staged(int *out, const int *x, int waits) {
    __shared__ alignas(16) int tile[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    auto block = cg::this_thread_block();
    if (threadIdx.x == 0) init(&barrier, blockDim.x);
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async;" ::: "memory");
#endif
    block.sync();
    cuda::memcpy_async(block, tile, x + 64 * blockIdx.x, cuda::aligned_size_t<16>(256), barrier);
    if (waits) barrier.arrive_and_wait(); else block.sync();
    out[64 * blockIdx.x + threadIdx.x] = tile[63 - threadIdx.x];
}

extern "C" __global__ void across_grid(int *out, int *x, int waits) {
    auto grid = cg::this_grid();
    for (int round = 0; round < 2; round++) {
        x[grid.thread_rank()] += 1;
        if (waits) grid.sync();
        out[grid.thread_rank()] = x[127 - grid.thread_rank()];
        grid.sync();
    }
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(2) across_cluster(int *out, const int *x, int waits) {
    __shared__ int tile[64];
    auto cluster = cg::this_cluster();
    tile[threadIdx.x] = x[cluster.thread_rank()];
    cluster.sync();
    int *other = cluster.map_shared_rank(tile, 1 - cluster.block_rank());
    out[cluster.thread_rank()] = other[63 - threadIdx.x];
    if (waits) cluster.sync();
}
#endif
"""
X = np.arange(128, dtype=np.int32)


@functools.cache
def ptx(target):
    pytest.importorskip("cuda.bindings.nvrtc")
    return fakegpu.from_cuda(SOURCE, "staged", target=target).text


@pytest.mark.parametrize(
    ("name", "target", "expected", "words"),
    [
        ("staged", "sm_80", X.reshape(2, 64)[:, ::-1].ravel(), "may be unfinished"),
        ("staged", "sm_90a", X.reshape(2, 64)[:, ::-1].ravel(), "may be unfinished"),
        ("across_grid", "sm_80", X[::-1] + 2, "in a race"),
        ("across_cluster", "sm_90a", X[::-1], "must outlive"),
    ],
)
def test_nvidias_headers_order_what_they_promise(name, target, expected, words):
    def run(waits):
        out, args = np.zeros_like(X), [X.copy(), np.int32(waits)]
        accy.device("emu").run(ptx(target), entry=name, grid=2, block=64, args=[out, *args])
        return out

    assert run(1).tolist() == expected.tolist()
    with pytest.raises(accy.AccyError, match=words) as caught:
        run(0)
    assert caught.value.kind == "race"


def test_a_grid_that_does_not_fit_the_gpu_has_no_barrier():
    x, shape = np.zeros(133, np.int32), {"grid": 133, "block": 1, "shared_bytes": 200_000}
    with pytest.raises(accy.AccyError, match="cooperative launch, of at most 132 such blocks"):
        accy.device("emu").run(
            ptx("sm_80"), entry="across_grid", **shape, args=[x, x.copy(), np.int32(1)]
        )
