"""The stand-in's rules and error codes, as NVIDIA's driver API reference gives them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from accy import AccyError
from accy import kernel as k
from accy.backends.ptx import BACKEND
from accy.ir import TARGETS
from accy.passes.lowering import lower

PTX = b""".version 7.0
.target sm_75
.address_size 64
.global .align 4 .u32 total = 5;
.extern .shared .align 4 .b8 dynamic[];
.visible .entry add(.param .u8 step, .param .u64 x) {
    .reg .b64 at; .reg .b32 a, b;
    ld.param.u64 at, [x]; ld.param.u8 a, [step]; mov.u32 b, %tid.x; mad.wide.u32 at, b, 4, at;
    ld.u32 b, [at]; add.u32 b, b, a; st.u32 [at], b; red.global.add.u32 [total], 1;
}
.visible .entry chase(.param .align 8 .b8 pair[16]) .maxntid 64, 1, 1 {
    .reg .b64 at; .reg .b32 a;
    ld.param.u64 at, [pair+8]; ld.u64 at, [at]; ld.global.u32 a, [total]; st.u32 [at], a;
}"""
FUNCTION = cuda.CUfunction_attribute
DYNAMIC = FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def ok(answer):
    status, *results = answer
    assert status == cuda.CUresult.CUDA_SUCCESS
    return results[0] if len(results) == 1 else results


def error(answer):
    return answer[0].name.removeprefix("CUDA_ERROR_")


def new_context():
    # CUDA 13 added a first parameter.
    return ok(cuda.cuCtxCreate(*[None] * (cuda.CUDA_VERSION >= 13_000), 0, 0))


@pytest.fixture
def context(install):
    install(memory=1 << 20)
    ok(cuda.cuInit(0))
    return new_context()


@pytest.fixture
def module(context):
    return ok(cuda.cuModuleLoadData(PTX))


@pytest.fixture
def add(module):
    function = ok(cuda.cuModuleGetFunction(module, b"add"))

    def launch(address, block=(4, 1, 1), grid=(1, 1, 1), shared=0, stream=0):
        values = (3, int(address)), (ctypes.c_uint8, ctypes.c_void_p)
        return cuda.cuLaunchKernel(function, *grid, *block, shared, stream, values, 0)

    launch.function = function
    return launch


def zeros(count):
    address = int(ok(cuda.cuMemAlloc(4 * count)))
    ok(cuda.cuMemsetD32(address, 0, count))
    return address


def contents(address, count):
    array = np.empty(count, np.uint32)
    ok(cuda.cuMemcpyDtoH(array, address, array.nbytes))
    return array.tolist()


def test_nothing_works_before_init_nor_without_a_context(install):
    install()
    assert error(cuda.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert error(cuda.cuInit(1)) == "INVALID_VALUE"
    ok(cuda.cuInit(0))
    assert error(cuda.cuDeviceGet(1)) == "INVALID_DEVICE"
    primary = ok(cuda.cuDevicePrimaryCtxRetain(0))
    assert error(cuda.cuMemAlloc(4)) == error(cuda.cuCtxPopCurrent()) == "INVALID_CONTEXT"
    ok(cuda.cuCtxSetCurrent(primary))
    ok(cuda.cuMemAlloc(4))
    ok(cuda.cuDevicePrimaryCtxRelease(0))
    assert error(cuda.cuMemAlloc(4)) == "CONTEXT_IS_DESTROYED"
    assert error(cuda.cuDevicePrimaryCtxRelease(0)) == "INVALID_CONTEXT"


def test_a_context_is_current_to_one_thread_and_takes_its_memory_with_it(context):
    with ThreadPoolExecutor(1) as other:
        assert error(other.submit(cuda.cuMemAlloc, 4).result()) == "INVALID_CONTEXT"
        ok(other.submit(cuda.cuCtxPushCurrent, context).result())
        ok(other.submit(cuda.cuMemAlloc, 1000).result())
        assert ok(cuda.cuMemGetInfo()) == [(1 << 20) - 1000, 1 << 20]
        ok(cuda.cuCtxDestroy(context))
        assert error(other.submit(cuda.cuMemAlloc, 4).result()) == "CONTEXT_IS_DESTROYED"
    new_context()
    assert ok(cuda.cuMemGetInfo())[0] == 1 << 20


def test_errors_have_names_and_words():
    code = cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert ok(cuda.cuGetErrorName(code)) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert ok(cuda.cuGetErrorString(code)) == b"out of memory"


def test_memory_is_used_only_within_an_allocation(context):
    x, host = zeros(4), np.zeros(5, np.uint32)
    assert x % 256 == 0
    refused = [
        cuda.cuMemAlloc(0),
        cuda.cuMemcpyHtoD(x, host, 20),
        cuda.cuMemcpyDtoH(host, x + 4, 16),
        cuda.cuMemcpyHtoD(host.ctypes.data, x, 4),
        cuda.cuMemsetD32(x + 2, 0, 1),
        cuda.cuMemFree(x + 4),
    ]
    assert set(map(error, refused)) == {"INVALID_VALUE"}
    assert error(cuda.cuMemAlloc(1 << 20)) == "OUT_OF_MEMORY"
    ok(cuda.cuMemsetD8(x + 1, 0xAB, 2))
    ok(cuda.cuMemsetD16(x + 6, 0x1234, 1))
    ok(cuda.cuMemcpyDtoD(x + 8, x, 4))
    assert contents(x, 4) == [0xABAB00, 0x1234_0000, 0xABAB00, 0]
    ok(cuda.cuMemFree(x))
    assert error(cuda.cuMemFree(x)) == "INVALID_VALUE"


def test_a_kernel_follows_interior_and_stored_pointers_and_shares_its_modules_globals(module, add):
    x, table = zeros(6), zeros(2)
    ok(add(x + 4))
    ok(cuda.cuMemcpyHtoD(table, np.uint64([x + 20]), 8))
    pair, chase = np.uint64([0, table]), ok(cuda.cuModuleGetFunction(module, b"chase"))
    pointers = np.uint64([pair.ctypes.data])
    ok(cuda.cuLaunchKernel(chase, 1, 1, 1, 1, 1, 1, 0, 0, pointers.ctypes.data, 0))
    assert contents(x, 6) == [0, 3, 3, 3, 3, 9]
    total, size = ok(cuda.cuModuleGetGlobal(module, b"total"))
    assert (contents(total, 1), size) == ([9], 4)
    ok(cuda.cuModuleUnload(module))
    assert error(add(x)) == "INVALID_HANDLE"


def test_parameters_may_come_packed_in_one_buffer(add):
    x = zeros(2)
    packed, size = np.uint64([7, x]), np.uint64([16])
    extra = np.uint64([1, packed.ctypes.data, 2, size.ctypes.data, 0])
    shape = add.function, 1, 1, 1, 2, 1, 1, 0, 0
    ok(cuda.cuLaunchKernel(*shape, 0, extra.ctypes.data))
    assert contents(x, 2) == [7, 7]
    both = cuda.cuLaunchKernel(*shape, packed.ctypes.data, extra.ctypes.data)
    assert error(both) == error(cuda.cuLaunchKernel(*shape, 0, 0)) == "INVALID_VALUE"


def test_a_librarys_kernel_launches_by_a_configuration(context):
    library = ok(cuda.cuLibraryLoadData(PTX, [], [], 0, [], [], 0))
    function = ok(cuda.cuKernelGetFunction(ok(cuda.cuLibraryGetKernel(library, b"add"))))
    config, x = cuda.CUlaunchConfig(), zeros(3)
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = 2
    ok(cuda.cuLaunchKernelEx(config, function, ((9, x), (ctypes.c_uint8, ctypes.c_void_p)), 0))
    assert contents(x, 3) == [9, 9, 0]
    ok(cuda.cuLibraryUnload(library))


def test_kernels_reach_pinned_managed_and_registered_memory(add):
    array = np.zeros(4, np.uint32)
    ok(cuda.cuMemHostRegister(array.ctypes.data, 16, 2))
    for address in ok(cuda.cuMemHostAlloc(16, 2)), int(ok(cuda.cuMemAllocManaged(16, 1))):
        view = np.ctypeslib.as_array((ctypes.c_uint32 * 4).from_address(address))
        view[:] = [1, 2, 3, 4]
        ok(add(address))
        ok(cuda.cuCtxSynchronize())
        assert view.tolist() == [4, 5, 6, 7]
    ok(add(ok(cuda.cuMemHostGetDevicePointer(array.ctypes.data, 0))))
    ok(cuda.cuMemHostUnregister(array.ctypes.data))
    assert array.tolist() == [3] * 4


@pytest.mark.parametrize(
    "shape",
    [
        {"block": (1025, 1, 1)},
        {"block": (1, 1, 65)},
        {"block": (64, 32, 1)},
        {"grid": (0, 1, 1)},
        {"grid": (1, 65_536, 1)},
        {"shared": 48 * 1024 + 1},
    ],
    ids=str,
)
def test_a_launch_past_a_limit_is_refused_and_does_no_harm(add, shape):
    x = zeros(4)
    assert error(add(x, **shape)) == "INVALID_VALUE"
    assert contents(x, 4) == [0] * 4


def test_functions_have_attributes_and_occupancy(module, add):
    chase = ok(cuda.cuModuleGetFunction(module, b"chase"))
    threads = FUNCTION.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
    assert ok(cuda.cuFuncGetAttribute(threads, chase)) == 64
    assert ok(cuda.cuFuncGetParamInfo(add.function, 1)) == [8, 8]
    assert error(cuda.cuFuncSetAttribute(chase, threads, 32)) == "INVALID_VALUE"
    assert error(cuda.cuFuncSetAttribute(chase, DYNAMIC, 228 * 1024)) == "INVALID_VALUE"
    ok(cuda.cuFuncSetAttribute(add.function, DYNAMIC, 100_000))
    ok(add(zeros(4), shared=100_000))
    blocks = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
    assert (ok(blocks(add.function, 256, 0)), ok(blocks(add.function, 256, 100_000))) == (8, 2)
    assert ok(cuda.cuOccupancyMaxPotentialBlockSize(chase, None, 0, 0))[1] == 64


@pytest.mark.parametrize(
    ("offset", "code", "words"),
    [(4, "ILLEGAL_ADDRESS", "out of bounds"), (-2, "MISALIGNED_ADDRESS", "not aligned")],
)
def test_a_fault_comes_after_its_launch_and_poisons_the_context(add, capfd, offset, code, words):
    x = zeros(4)
    ok(add(x + offset))
    later = cuda.cuCtxSynchronize(), cuda.cuMemAlloc(4), cuda.cuMemFree(x), add(x)
    assert set(map(error, later)) == {code}
    assert words in capfd.readouterr().err


def test_a_trap_is_a_failed_launch_and_not_an_assertion(context):
    module = ok(cuda.cuModuleLoadData(PTX + b".visible .entry stop() { trap; }"))
    stop = ok(cuda.cuModuleGetFunction(module, b"stop"))
    ok(cuda.cuLaunchKernel(stop, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
    assert error(cuda.cuCtxSynchronize()) == "LAUNCH_FAILED"


def test_an_assertion_is_no_trap_whatever_it_says(context):
    kernel = k.define(name="stop")(lambda: k.assert_(False, "a thread of block 0 traps"))
    module = ok(cuda.cuModuleLoadData(lower(kernel, TARGETS["sm_75"], BACKEND).text.encode()))
    stop = ok(cuda.cuModuleGetFunction(module, b"stop"))
    ok(cuda.cuLaunchKernel(stop, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))
    assert error(cuda.cuCtxSynchronize()) == "ASSERT"


def test_what_the_emulator_lacks_refuses_one_launch_and_poisons_nothing(add, monkeypatch):
    def lack(*args, **options):
        raise AccyError("unsupported", "the emulator lacks it")

    x = zeros(4)
    with monkeypatch.context() as patch:
        patch.setattr("fakegpu.EmulatedDevice.launch", lack)
        assert error(add(x)) == "NOT_SUPPORTED"
    ok(add(x))
    assert contents(x, 4) == [3] * 4


def test_only_managed_memory_may_be_prefetched(context):
    # CUDA 13 names the place by a structure, and takes flags.
    place = (cuda.CUmemLocation(), 0) if cuda.CUDA_VERSION >= 13_000 else (0,)
    managed = ok(cuda.cuMemAllocManaged(16, 1))
    ok(cuda.cuMemPrefetchAsync(managed, 16, *place, 0))
    assert error(cuda.cuMemPrefetchAsync(managed, 17, *place, 0)) == "INVALID_VALUE"
    assert error(cuda.cuMemPrefetchAsync(zeros(4), 16, *place, 0)) == "INVALID_VALUE"


def test_each_context_has_an_id_of_its_own(context):
    assert ok(cuda.cuCtxGetId(context)) != ok(cuda.cuCtxGetId(new_context()))


def test_a_freed_pointer_is_an_illegal_address(add):
    x = zeros(4)
    ok(cuda.cuMemFree(x))
    zeros(4)
    ok(add(x))
    assert error(cuda.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (b"not code", "INVALID_IMAGE"),
        (PTX.replace(b"[total]", b"[totl]"), "INVALID_PTX"),
        (PTX.replace(b"sm_75", b"sm_100").replace(b"7.0", b"8.6"), "INVALID_PTX"),
        (PTX.replace(b"7.0", b"10.0"), "UNSUPPORTED_PTX_VERSION"),
        (b"\xef\xbb\xbf" + PTX.lstrip().replace(b"7.0", b"10.0"), "UNSUPPORTED_PTX_VERSION"),
        (b"\x7fELF", "NO_BINARY_FOR_GPU"),
    ],
    ids=["text", "undeclared", "later GPU", "later PTX", "byte-order mark", "cubin"],
)
def test_a_failed_load_says_why_and_does_no_harm(context, capfd, image, code):
    assert error(cuda.cuModuleLoadData(image)) == code
    assert capfd.readouterr().err.startswith("accy emulate: ")
    module = ok(cuda.cuModuleLoadData(PTX))
    assert error(cuda.cuModuleGetFunction(module, b"total")) == "NOT_FOUND"
    assert error(cuda.cuModuleGetGlobal(module, b"add")) == "NOT_FOUND"
    assert error(cuda.cuModuleLoad(b"no such file.ptx")) == "FILE_NOT_FOUND"


def test_streams_and_events_keep_to_their_context(add):
    stream, x, host = ok(cuda.cuStreamCreate(1)), zeros(4), np.ones(4, np.uint32)
    ok(cuda.cuCtxSynchronize())  # the stream does not wait for the memset
    start, end, untimed = (ok(cuda.cuEventCreate(flags)) for flags in (0, 0, 2))
    assert error(cuda.cuEventElapsedTime(start, end)) == "INVALID_HANDLE"
    ok(cuda.cuEventRecord(start, stream))
    ok(cuda.cuMemcpyHtoDAsync(x, host, 16, stream))
    ok(add(x, stream=stream))
    ok(cuda.cuMemcpyDtoHAsync(host, x, 16, stream))
    ok(cuda.cuEventRecord(end, stream))
    ok(cuda.cuEventRecord(untimed, stream))
    ok(cuda.cuEventSynchronize(end))
    assert host.tolist() == [4] * 4
    assert ok(cuda.cuEventElapsedTime(start, end)) > 0
    assert error(cuda.cuEventElapsedTime(start, untimed)) == "INVALID_HANDLE"
    new_context()
    assert error(cuda.cuEventRecord(start, 0)) == error(add(x)) == "INVALID_HANDLE"
    ok(cuda.cuStreamDestroy(stream))
    assert error(cuda.cuStreamSynchronize(stream)) == "INVALID_HANDLE"


def test_a_hung_launch_returns_and_is_never_ready(install):
    install(injected=(("hang", "red.global"),))
    ok(cuda.cuInit(0))
    new_context()
    function = ok(cuda.cuModuleGetFunction(ok(cuda.cuModuleLoadData(PTX)), b"add"))
    values = (3, zeros(1)), (ctypes.c_uint8, ctypes.c_void_p)
    ok(cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, values, 0))
    assert error(cuda.cuStreamQuery(0)) == "NOT_READY"


def test_a_call_that_it_lacks_is_refused_by_name(context, capfd):
    assert error(cuda.cuGraphCreate(0)) == "NOT_SUPPORTED"
    assert "does not have cuGraphCreate" in capfd.readouterr().err


@pytest.mark.parametrize(
    "other",
    [
        b".entry other() { .reg .b32 r; vadd.u32.u32.u32 r, 1, 2; }",
        b".entry other(.param .texref image) { { ret; } }",
        b".global .texref image; .entry other() { .reg .b64 r; mov.u64 r, image; }",
        b".func (.reg .v2 .b32 r) f() { ret; } .entry other() { call f; }",
    ],
    ids=["instruction", "parameter", "variable", "callee"],
)
def test_a_kernel_that_the_emulator_lacks_blocks_no_other(context, other):
    module = ok(cuda.cuModuleLoadData(PTX + other + b".entry last() { ret; }"))
    other, last = (ok(cuda.cuModuleGetFunction(module, name)) for name in (b"other", b"last"))
    shape = 1, 1, 1, 1, 1, 1, 0, 0, 0, 0
    assert error(cuda.cuLaunchKernel(other, *shape)) == "NOT_SUPPORTED"
    ok(cuda.cuLaunchKernel(last, *shape))
    ok(cuda.cuCtxSynchronize())


def test_rows_are_copied_and_filled_at_their_pitch(context):
    x, host, copy = zeros(8), np.arange(9, dtype=np.uint32), cuda.CUDA_MEMCPY2D()
    ok(cuda.cuMemsetD2D32(x, 16, 9, 1, 2))
    copy.srcMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_HOST
    copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.srcHost, copy.srcPitch, copy.srcY = host.ctypes.data, 12, 1
    copy.dstDevice, copy.dstPitch, copy.dstXInBytes = x, 16, 8
    copy.WidthInBytes, copy.Height = 8, 2
    ok(cuda.cuMemcpy2D(copy))
    assert contents(x, 8) == [9, 0, 3, 4, 9, 0, 6, 7]
    copy.Height = 3
    assert error(cuda.cuMemcpy2D(copy)) == "INVALID_VALUE"


@pytest.mark.parametrize(
    ("between", "flags", "is_race"),
    [
        ("nothing", 0, True),
        ("an event", 1, False),
        ("the host", 1, False),
        ("the default stream", 0, False),
        ("the default stream", 1, True),
    ],
)
def test_launches_on_two_streams_race_unless_something_orders_them(
    add, capfd, between, flags, is_race
):
    x, event = zeros(4), ok(cuda.cuEventCreate(0))
    first, second = ok(cuda.cuStreamCreate(flags)), ok(cuda.cuStreamCreate(flags))
    ok(cuda.cuCtxSynchronize())
    ok(add(x, stream=first))
    ok(cuda.cuEventRecord(event, first))
    if between == "an event":
        ok(cuda.cuStreamWaitEvent(second, event, 0))
    elif between == "the host":
        ok(cuda.cuEventSynchronize(event))
    elif between == "the default stream":
        zeros(1)
    ok(add(x + 12, block=(1, 1, 1), stream=second))
    assert error(cuda.cuCtxSynchronize()) == ("LAUNCH_FAILED" if is_race else "CUDA_SUCCESS")
    assert ("x[0] at <ptx>:9, in a race" in capfd.readouterr().err) == is_race


@pytest.mark.parametrize("waits", [False, True])
def test_the_host_races_with_a_kernel_until_it_has_waited(add, capfd, waits):
    address = int(ok(cuda.cuMemAllocManaged(16, 1)))
    ok(add(address))
    if waits:
        ok(cuda.cuStreamSynchronize(0))
    assert ctypes.c_uint32.from_address(address + 8).value == 3
    assert ("the host uses x[2] at rules.py" in capfd.readouterr().err) != waits
