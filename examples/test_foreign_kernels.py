"""A CUDA C reduction and a Triton softmax, judged against accy programs with no GPU.

Run it with `pytest examples/test_foreign_kernels.py`. It needs the extras `cuda` and `triton`.
"""

import pytest

import accy
import fakegpu
import oracle

ROW_SUMS = """
__global__ void row_sums(float *out, const float *x, int columns) {
    __shared__ float partial[64];
    int t = threadIdx.x;
    float sum = 0;
    for (int i = t; i < columns; i += 64) sum += x[blockIdx.x * columns + i];
    partial[t] = sum;
    for (int half = 32; half > 0; half /= 2) {
        __syncthreads();
        if (t < half) partial[t] += partial[t + half];
    }
    if (t == 0) out[blockIdx.x] = partial[0];
}
"""
X = accy.spec(accy.f32, row=4, col=200)


def row_sums(source):
    return oracle.Launch(
        fakegpu.from_cuda(source, "row_sums"),
        grid=4,
        block=64,
        args=[accy.spec(accy.f32, row=4), X, 200],
        outputs=[0],
        reference=accy.trace(lambda x: x.sum("col"), X),
    )


def test_cuda_reduction():
    report = oracle.check(row_sums(ROW_SUMS))
    assert report.ok, report


def test_a_missing_barrier_is_found():
    findings = oracle.check(row_sums(ROW_SUMS.replace("__syncthreads();", ""))).findings
    # The read on line 10 races with the write on line 7, and with that on line 10.
    assert [finding.kind for finding in findings] == ["race", "race"]
    assert all("kernel.cu:10" in finding.detail for finding in findings)


def test_a_dropped_column_is_found():
    report = oracle.check(row_sums(ROW_SUMS.replace("i < columns", "i < columns - 1")))
    assert {finding.kind for finding in report.findings} == {"wrong_value"}


def softmax(x):
    e = accy.exp(x - x.max("col"))
    return e / e.sum("col")


def test_triton_softmax():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def kernel(out, x, columns, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        at = tl.program_id(0) * columns + i
        row = tl.load(x + at, mask=i < columns, other=-float("inf"))
        e = tl.exp(row - tl.max(row, axis=0))
        tl.store(out + at, e / tl.sum(e, axis=0), mask=i < columns)

    signature = {"out": "*fp32", "x": "*fp32", "columns": "i32"}
    launch = oracle.Launch(
        fakegpu.from_triton(kernel, signature, {"BLOCK": 256}),
        grid=4,
        args=[X, X, 200],
        outputs=[0],
        reference=accy.trace(softmax, X),
    )
    # Triton's `exp` and `/` are the GPU's approximations.
    report = oracle.check(launch, allow={"approx"})
    assert report.ok, report
