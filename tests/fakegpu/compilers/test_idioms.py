"""CUDA C as it is usually written raises no alarm, and its near misses do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import accy
import fakegpu

pytest.importorskip("cuda.bindings.nvrtc")


def run(source, *args, grid=1, block=32, **options):
    """The first argument, after a launch."""
    accy.device("emu").run(fakegpu.from_cuda(source), grid=grid, block=block, args=args, **options)
    return args[0]


def fault(*args, **options):
    with pytest.raises(accy.AccyError) as caught:
        run(*args, **options)
    return caught.value


LAST_BLOCK = """__device__ unsigned count;
__global__ void f(int *out, int *partials) {
    __shared__ bool is_last;
    if (threadIdx.x == 0) {
        partials[blockIdx.x] = blockIdx.x;
        __threadfence();
        is_last = atomicInc(&count, gridDim.x) == gridDim.x - 1;
    }
    __syncthreads();
    if (is_last && threadIdx.x == 1) {
        for (int i = 0; i < gridDim.x; i++) *out += partials[i];
        count = 0;
    }
}"""


@pytest.mark.parametrize("update", ["atomicInc(&count, gridDim.x)", "atomicAdd(&count, 1)"])
def test_the_last_block_reads_all_and_resets_the_counter(update):
    source = LAST_BLOCK.replace("atomicInc(&count, gridDim.x)", update)
    assert run(source, np.int32([0]), np.zeros(5, np.int32), grid=5) == 10


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("__threadfence();", "", "partials[0]"),
        ("__threadfence();", "__threadfence_block();", "partials[0]"),
        (
            "__syncthreads();",
            "__syncthreads(); if (!blockIdx.x && !threadIdx.x) count = 0;",
            "count",
        ),
    ],
)
def test_the_last_block_needs_a_fence_and_the_last_ticket(old, new, words):
    error = fault(LAST_BLOCK.replace(old, new), np.int32([0]), np.zeros(5, np.int32), grid=5)
    assert error.kind == "race"
    assert words in error.message


@pytest.mark.parametrize("poll", ["atomicAdd(x + 1, 0)", "atomicCAS(x + 1, 1, 2)"])
def test_polling_acquires_nothing_without_a_fence(poll):
    source = f"""__global__ void f(int *x) {{
        if (blockIdx.x) {{ x[0] = 7; __threadfence(); atomicExch(x + 1, 1); }}
        else {{ while (!{poll}); x[2] = x[0]; }} }}"""
    assert fault(source, np.zeros(3, np.int32), grid=2, block=1).kind == "race"


def test_an_atomic_of_block_scope_is_atomic_only_in_its_block():
    def kernel(body):
        return f"__global__ void f(int *x) {{ {body}; }}", np.zeros(2, np.int32)

    assert_array_equal(run(*kernel("atomicAdd_block(x + blockIdx.x, 1)"), grid=2), 32)
    for body in (
        "atomicAdd_block(x, 1)",
        "if (blockIdx.x) atomicAdd_block(x, 1); else atomicMax(x, 1)",
        "if (blockIdx.x) atomicAdd(x, 1); else atomicMax_block(x, 1)",
    ):
        assert "only within its block" in fault(*kernel(body), grid=2).message


ARGMAX = """struct Best { double value; int index; };
__global__ void f(Best *out, const double *x) {
    __shared__ Best best[32];
    int t = threadIdx.x;
    best[t].value = x[t];
    best[t].index = t;
    for (int half = 16; half; half /= 2) {
        __syncthreads();
        if (t < half && best[t + half].value > best[t].value) best[t] = best[t + half];
    }
    if (t == 0) *out = best[0];
}"""


def test_a_struct_is_assigned_with_its_padding_but_not_with_a_field_unset():
    out, x = np.zeros(4, np.int32), -abs(np.arange(32.0) - 21)
    assert run(ARGMAX, out, x)[2] == 21
    assert fault(ARGMAX.replace("best[t].index = t;", ""), out, x).kind == "uninitialized"


def test_bytes_that_are_no_padding_must_be_initialised():
    source = """__global__ void f(char *out) {
        __shared__ char s[32];
        if (threadIdx.x) s[threadIdx.x] = 1;
        __syncthreads();
        out[threadIdx.x] = s[31 - threadIdx.x]; }"""
    assert fault(source, np.zeros(32, np.int8)).kind == "uninitialized"


def test_the_name_of_tritons_shared_memory_excuses_no_race():
    source = (
        "__global__ void f() { extern __shared__ int global_smem[]; *global_smem = threadIdx.x; }"
    )
    assert fault(source, shared_bytes=4).kind == "race"


def test_a_null_pointer_is_not_blamed_on_a_buffer():
    source = "__global__ void f(float *out, float *x) { out[threadIdx.x] = x[threadIdx.x + 1]; }"
    error = fault(source, np.zeros(32, np.float32), 0)
    assert error.kind == "out_of_bounds"
    assert "address 0x4" in error.message


def test_python_numbers_fit_doubles_and_halves_under_the_usual_headers():
    source = """#include <cuda.h>
        #include <cmath>
        #include <cstddef>
        #include <cstdint>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void f(double *out, double a, const half b, __nv_bfloat16 c, std::uint8_t d) {
            *out = std::sqrt(a) + float(b) + float(c) + std::size_t(d); }"""
    assert run(source, np.zeros(1), 0.0625, 0.5, 2, 16, block=1) == 18.75


def test_wide_division_needs_the_carry_to_mean_no_borrow():
    source = "__global__ void f(unsigned __int128 *x) { x[threadIdx.x] /= x[threadIdx.x + 32]; }"
    x = np.random.default_rng(0).integers(2**64, size=(64, 2), dtype=np.uint64)
    x[32:, 1] >>= np.arange(2, 66, 2, dtype=np.uint64)
    values = [high << 64 | low for low, high in x.tolist()]
    quotients = [high << 64 | low for low, high in run(source, x)[:32].tolist()]
    assert quotients == [a // b for a, b in zip(values[:32], values[32:], strict=True)]
