"""Clusters, cooperative launches and tensor maps, as the driver API's reference gives them."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import accy
from accy.backends.ptx.entries import read_entry
from accy.ptx_kernel import Descriptor
from tests.fakegpu.driver.inside.rules import context, error, ok  # noqa: F401

HEAD = ".version 8.1\n.target sm_90a\n.address_size 64\n"
# Each block stores its rank in its cluster, and whether the launch has a grid's workspace.
PLACES = f"""{HEAD}.visible .entry places(.param .u64 out) {{
    .reg .b32 a, b; .reg .b64 at;
    ld.param.u64 at, [out]; mov.u32 a, %ctaid.x; mad.wide.u32 at, a, 8, at;
    mov.u32 a, %cluster_ctarank; mov.u32 b, %envreg1; min.u32 b, b, 1; st.v2.u32 [at], {{a, b}};
}}"""
BOX = f"""{HEAD}.shared .align 128 .b8 tile[32]; .shared .align 8 .b64 bar;
.visible .entry box(.param .u64 out, .param .align 64 .b8 map[128], .param .u32 rows,
    .param .u32 columns, .param .u64 down, .param .u64 across) {{
    .reg .pred p; .reg .b64 at;
    mov.b64 at, map; cvta.param.u64 at, at;
    mbarrier.init.shared.b64 [bar], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bar], 32;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [at, {{4, 2}}], [bar];
    again: mbarrier.try_wait.parity.shared.b64 p, [bar], 0; @!p bra again;
    ld.param.u64 at, [out]; cp.async.bulk.global.shared::cta.bulk_group [at], [tile], 32;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
}}"""
ATTRIBUTE = cuda.CUlaunchAttributeID


@pytest.fixture
def places(context):  # noqa: F811
    return ok(cuda.cuModuleGetFunction(ok(cuda.cuModuleLoadData(PLACES.encode())), b"places"))


def configured(grid, cluster=None, cooperative=0):
    config, attribute = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    if cluster:
        attribute.id, extents = ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attribute.value
        extents.clusterDim.x, extents.clusterDim.y, extents.clusterDim.z = cluster, 1, 1
    else:
        attribute.id = ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = cooperative
    config.attrs, config.numAttrs = [attribute], 1
    return config


def launched(function, grid, **attributes):
    """What the blocks stored, or the launch's error."""
    out, found = ok(cuda.cuMemAlloc(8 * grid)), np.zeros((grid, 2), np.uint32)
    args = (int(out),), (ctypes.c_void_p,)
    if (
        name := error(cuda.cuLaunchKernelEx(configured(grid, **attributes), function, args, 0))
    ) != "CUDA_SUCCESS":
        return name
    ok(cuda.cuMemcpyDtoH(found, out, found.nbytes))
    return found.T.tolist()


def test_a_launch_gives_its_clusters(places):
    assert launched(places, 6, cluster=3) == [[0, 1, 2] * 2, [0] * 6]
    assert launched(places, 6, cluster=4) == "INVALID_CLUSTER_SIZE"
    assert ok(cuda.cuOccupancyMaxActiveClusters(places, configured(4, cluster=2))) == 4 * 32 // 2
    assert ok(cuda.cuOccupancyMaxPotentialClusterSize(places, configured(4))) == 8


def test_a_cluster_past_eight_blocks_must_be_asked_for(places):
    assert launched(places, 16, cluster=16) == "INVALID_CLUSTER_SIZE"
    large = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
    ok(cuda.cuFuncSetAttribute(places, large, 1))
    assert launched(places, 16, cluster=16)[0] == list(range(16))


def test_only_a_cooperative_launch_has_a_workspace_and_it_must_fit_the_gpu(places):
    assert launched(places, 2, cooperative=0) == [[0, 0], [0, 0]]
    assert launched(places, 2, cooperative=1) == [[0, 0], [1, 1]]
    assert launched(places, 4 * 32 + 1, cooperative=1) == "COOPERATIVE_LAUNCH_TOO_LARGE"


@pytest.mark.parametrize(("device", "room"), [("cuda", 4 * 2), ("emu", 132 * 2)])
def test_a_device_launches_cooperatively_if_the_grid_fits(install, device, room):
    install()
    text = PLACES.replace("st.v2", "mov.u32 a, %tid.x; setp.eq.u32 p, a, 0; @p st.v2")
    text = text.replace(".reg .b64 at;", ".reg .b64 at; .reg .pred p;")
    for grid in room, room + 1:
        out = np.zeros((grid, 2), np.uint32)
        accy.device(device).run(text, grid=grid, block=1024, args=[out])
        assert out[:, 1].tolist() == [grid == room] * grid


@pytest.mark.parametrize("device", ["cuda", "emu"])
def test_a_device_encodes_a_kernels_tensor_map(install, device):
    install()
    kernel, out = read_entry(BOX), np.zeros(8, np.int32)
    params = [each._replace(is_pointer=each.name == "map") for each in kernel.params]
    described = {"params": tuple(params), "descriptors": (Descriptor(1, 3, 0, (2, 4)),)}
    kernel, x = replace(kernel, **described), np.arange(24, dtype=np.int32)
    accy.device(device).run(kernel, grid=1, block=1, args=[out, x, 3, 7, 8, 1])
    assert out.tolist() == [20, 21, 22, 0, 0, 0, 0, 0]
    with pytest.raises(accy.AccyError, match=r"INVALID_VALUE|multiples of 16"):
        accy.device(device).run(kernel, grid=1, block=1, args=[out, x, 3, 7, 7, 1])
