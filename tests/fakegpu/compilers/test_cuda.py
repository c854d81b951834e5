import functools
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import accy
import fakegpu
from tests.fuzz.ptx import read
from tests.fuzz.support import damaged, quick

pytest.importorskip("cuda.bindings.nvrtc")
SOURCE = Path(__file__).with_name("kernels.cu")
F32, BF16 = np.float32, ml_dtypes.bfloat16


@functools.cache
def ptx():
    return fakegpu.from_cuda(SOURCE, "saxpy").text


def run(name, *args, grid=1, block=128, shared_bytes=0):
    """The first argument, after a launch."""
    kernel = fakegpu.from_ptx(ptx(), name)
    accy.device("emu").run(kernel, grid=grid, block=block, args=args, shared_bytes=shared_bytes)
    return args[0]


def whole(*shape, dtype=F32, low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_elementwise():
    x = whole(1000)
    assert_array_equal(run("saxpy", x[::-1].copy(), x, 3, 1000, grid=2), x[::-1] + 3 * x)
    x = whole(128, 4)
    assert_array_equal(run("vector_copy", x * 0, x), x[:, ::-1])


def test_reductions():
    x = whole(512)
    assert run("tree_sum", F32([0]), x, 500, grid=4) == x[:500].sum()
    assert run("last_block_sum", F32([0]), np.zeros(4, F32), x, grid=4) == x.sum()
    assert run("float_max", F32([-99]), x[:64], block=64) == x[:64].max()
    x = whole(3, 64, dtype=np.int32)
    sums = run("volatile_sum", np.zeros(3, np.int32), x, grid=3, block=64, shared_bytes=256)
    assert_array_equal(sums, x.sum(axis=1))


def test_softmax_and_layer_norm():
    x = normal(3, 300)
    e = np.exp(x.astype(float))
    assert_allclose(run("softmax", x * 0, x, 300, grid=3), e / e.sum(1, keepdims=True), rtol=2e-6)
    x = normal(3, 128, dtype=BF16)
    centred = x.astype(float) - x.astype(float).mean(1, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    assert_allclose(run("layer_norm", x.copy(), x, grid=3).astype(float), expected, rtol=2**-8)


def test_scans():
    x = whole(4, 32, dtype=np.int64) << 40
    assert_array_equal(run("warp_scan", x.copy()), x.cumsum(axis=1))
    x = whole(128, dtype=np.int32)
    assert_array_equal(run("blelloch_scan", x.copy()), x.cumsum() - x)
    count = np.int32([0])
    kept = run("compact", x * 0, count, x)[: count[0]]
    assert sorted(kept) == sorted(x[x > 0])


def test_transpose():
    x = whole(20, 37)
    out = run("transpose", np.zeros((37, 20), F32), x, 20, 37, grid=(3, 2), block=(16, 16))
    assert_array_equal(out, x.T)


def test_histograms():
    x = whole(3000, dtype=np.uint8, low=0, high=256)
    bins = run("histogram", np.zeros(256, np.uint32), x, 3000, grid=2)
    assert_array_equal(bins, np.bincount(x, minlength=256))
    x = whole(128, dtype=np.int32, low=0)
    assert_array_equal(run("matched_histogram", np.zeros(10, np.int32), x), np.bincount(x))


def test_sorts():
    x = normal(128)
    assert_array_equal(run("bitonic_sort", x.copy()), np.sort(x))
    x = whole(64, dtype=np.int16)
    assert_array_equal(run("odd_even_sort", x.copy(), block=32), np.sort(x))
    x = whole(32, 11, dtype=np.int32)
    assert_array_equal(run("insertion_sort", x.copy(), 11, block=32), np.sort(x))


def test_stencils():
    x = whole(150)
    out = run("convolve", x * 0, x, 150, grid=3, block=64)
    assert_array_equal(out, np.convolve(x, [1, -4, 6, -4, 1], "same"))
    x = whole(20, 20, dtype=float)
    out = run("jacobi", x * 0, x, 20, grid=(2, 2), block=(16, 16))[1:-1, 1:-1]
    assert_array_equal(4 * out, x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1])


def test_products():
    a, b = whole(2, 32, 32)
    assert_array_equal(run("tiled_product", a * 0, a, b, 32, grid=(2, 2), block=(16, 16)), a @ b)
    a, x = whole(32, 50) > 4, whole(50)
    starts, at = np.int32([0, *a.sum(1).cumsum()]), np.int32(a.nonzero()[1])
    assert_array_equal(run("sparse_product", np.zeros(32, F32), starts, at, x, block=32), a @ x)


@pytest.mark.parametrize(
    ("name", "shape", "factor", "total", "order"),
    [
        ("f16", (16, 16, 16), np.float16, F32, "C"),
        ("f16_sums", (32, 8, 16), np.float16, np.float16, "F"),
        ("bf16", (8, 32, 16), BF16, F32, "C"),
        ("tf32", (16, 16, 8), F32, F32, "F"),
        ("s8", (32, 8, 16), np.int8, np.int32, "C"),
        ("f64", (8, 8, 4), float, float, "C"),
    ],
)
def test_tensor_core_products(name, shape, factor, total, order):
    (m, n, k), (a, b, c) = shape, whole(3, 32, 32)
    stored = [x.astype(dtype).ravel(order) for x, dtype in [(c, total), (a, factor), (b, factor)]]
    c[:m, :n] += a[:m, :k] @ b[:k, :n]
    assert_array_equal(run(f"wmma_{name}", *stored, block=32), c.ravel(order))


@pytest.mark.parametrize(("name", "dtype"), [("half_pairs", np.float16), ("bf16_pairs", BF16)])
def test_pairs_of_halves(name, dtype):
    x = whole(4, 8, 2, low=-4, high=5)
    turned = x[..., ::-1]
    expected = (x * turned + np.maximum(abs(x), -turned) + (x > turned)).sum(axis=0)
    out = run(name, np.zeros((8, 2), dtype), x.astype(dtype), block=32)
    assert_array_equal(out.astype(F32), expected)


def test_the_library_on_halves():
    x = normal(128, dtype=np.float16)
    v = x.astype(float) / 2
    out = run("half_math", x.copy(), x, np.float16(0.5))
    assert_allclose(out, np.exp(v) + np.sqrt(abs(v)) / (np.cos(v) + 2), rtol=2**-9)


@pytest.mark.parametrize(("name", "dtype"), [("library_f32", F32), ("library_f64", np.float64)])
def test_the_math_library(name, dtype):
    """NVIDIA documents at most 6 ULP for each of these."""
    x = normal(64, dtype=dtype) * np.geomspace(0.01, 500, 64, dtype=dtype)
    expected = [
        [
            *(math.sin(v), math.cos(v), math.tan(v), math.exp(v / 64), math.expm1(v / 64)),
            *(math.log(abs(v)), math.log1p(abs(v)), abs(v) ** float(dtype(1.7)), math.tanh(v)),
            *(math.atan2(v, 3), math.cbrt(v), math.hypot(v, 2), math.fmod(v, dtype(0.7))),
            *(math.asinh(v), math.erf(v), math.lgamma(dtype(abs(v)) + 3), 1 / v),
            math.sin(v * 2.0**60),
        ]
        for v in x.tolist()
    ]
    out = run(name, np.zeros((18, 64), dtype), x, block=64)
    assert_allclose(out.T, expected, rtol=8 * np.finfo(dtype).eps)


def test_wide_integers():
    x = np.random.default_rng(0).integers(2**64, size=32, dtype=np.uint64)
    expected = [
        (v * v + v) % 1000000007 + int(f"{v:064b}"[::-1], 2) // (v % 97 + 1) + 73 - v.bit_length()
        for v in x.tolist()
    ]
    assert run("wide_integers", x * 0, x, block=32).tolist() == expected


def test_structures_are_passed_by_value():
    layout = np.dtype([("degree", "i4"), ("coefficients", "f8", 4)], align=True)
    x, polynomial = whole(8, dtype=float), np.array((2, [1, 2, 3, 4]), layout)[()]
    expected = 1 + 2 * x + 3 * x * x + ord("p") + [1, 2, 3, 4] * 2
    assert_array_equal(run("structures", x.copy(), polynomial, block=8), expected)


def test_recursion_through_a_table_of_functions():
    assert run("pointers", np.int32([7, 7, 1, 3]), block=4).tolist() == [13, 49, 1, 9]


def line_of(tag):
    lines = SOURCE.read_text().splitlines()
    return next(i for i, line in enumerate(lines, 1) if line.endswith(f"// {tag}"))


def test_printf_and_assert(capsys):
    run("talk", np.int32([0, 1]), block=2)
    assert capsys.readouterr().out == (
        " 0|no  |a|0.00|ffffffffffffffff|+1.0e+09|  0%\n"
        " 1|some|b|0.25|ffffffffffffffff|+1.0e+09|  1%\n"
    )
    with pytest.raises(accy.AccyError, match=r"thread 1 .* v < 2") as caught:
        run("talk", np.int32([0, 2]), block=2)
    assert (caught.value.kind, caught.value.source.line) == ("assertion", line_of("assertion"))


LAUNCHES = {
    "tree_sum": {"grid": 2, "block": 128, "args": [F32([0]), whole(256), 200]},
    "transpose": {"grid": 1, "block": (16, 16), "args": [whole(256), whole(16, 16), 16, 16]},
    "histogram": {"grid": 1, "block": 64, "args": [np.zeros(256, "u4"), np.zeros(64, "u1"), 64]},
    "convolve": {"grid": 1, "block": 64, "args": [whole(64), whole(1, 64), 64]},
}


@pytest.mark.parametrize(
    ("name", "tag", "code", "kind", "blamed", "words"),
    [
        ("tree_sum", "barrier", "", "race", "fold", "partial["),
        ("transpose", "turn", "", "race", "turned", "tile["),
        ("tree_sum", "total", "if (t == 0) *out += partial[0];", "race", "total", "out[0]"),
        ("histogram", "count", "own[x[threadIdx.x]] += 1;", "race", "count", "own[0]"),
        ("convolve", "halo", "window[i] = x[max(at, -1)];", "out_of_bounds", "halo", "x[-1]"),
        ("tree_sum", "fill", "partial[t - 1] = 0;", "out_of_bounds", "fill", "partial[-1]"),
        ("tree_sum", "fill", "if (t) partial[t] = 1;", "uninitialized", "fold", "partial[0]"),
        ("histogram", "clear", "", "uninitialized", "count", "own[0]"),
    ],
)
def test_a_fault_is_reported_at_its_line(name, tag, code, kind, blamed, words):
    lines = SOURCE.read_text().splitlines()
    lines[line_of(tag) - 1] = code
    start = next(i for i, line in enumerate(lines) if f" {name}(" in line)
    helpers = [
        i for i, line in enumerate(lines) if line.startswith(("__device__ int glo", "__con"))
    ]
    kept = {*helpers, *range(start, lines.index("}", start) + 1)}
    source = "\n".join(line * (i in kept) for i, line in enumerate(lines))
    with pytest.raises(accy.AccyError) as caught:
        accy.device("emu").run(fakegpu.from_cuda(source, name), **LAUNCHES[name])
    assert (caught.value.kind, caught.value.source) == (kind, ("kernel.cu", line_of(blamed)))
    assert words in caught.value.message


def test_damaged_output_of_the_compiler_loads_or_is_refused_with_a_line():
    source = """struct P { int i; double v[2]; };
        __device__ __noinline__ P g(P p) { p.v[p.i] = 1; printf("%d", p.i); return p; }
        __device__ P (*table[])(P) = {g, 0};
        __global__ void f(P *x, P p) { *x = table[p.i](p); __syncthreads(); }"""
    text = fakegpu.from_cuda(source, "f").text.encode()
    assert read(text)
    modules = [read(text[: len(text) * percent // 100]) for percent in range(100)]

    @quick(300)
    @given(damaged([text]))
    def reads(data):
        modules.append(read(data))

    reads()
    assert modules.count(None) > 200


STORE = """#define AT(i) \\
    x[i]
// é 名
__global__ void f(float *x,
    int n) {
    AT(n) = 1;
}"""


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \t\n"])
def test_source_reads_the_same_however_it_was_saved(ending, tmp_path):
    text, path = "\ufeff" + STORE.replace("\n", ending), tmp_path / "a b" / 'я "名".cu'
    path.parent.mkdir()
    path.write_bytes(text.encode())
    for source, file in (text, "名 1.cu"), (path, str(path)):
        kernel = fakegpu.from_cuda(source, filename="名 1.cu")
        with pytest.raises(accy.AccyError, match=r"x\[3\]") as caught:
            accy.device("emu").run(kernel, grid=1, block=1, args=[whole(1), 3])
        assert (kernel.param_names, caught.value.source) == (("x", "n"), (file, 6))


def test_a_header_with_a_byte_order_mark_is_named(tmp_path):
    (tmp_path / "own.cuh").write_text("#define N 1", "utf-8-sig")
    (path := tmp_path / "k.cu").write_text('#include "own.cuh"\n__global__ void f() {}')
    with pytest.raises(accy.AccyError, match=r"(?s)own.cuh\(1\).*byte-order mark"):
        fakegpu.from_cuda(path)


TEMPLATE = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdint>
namespace cg = cooperative_groups;
namespace sums {
template <class T, int N> __global__ void tiles(T out[], const T *x /* any, really */, uint8_t k) {
    auto tile = cg::tiled_partition<N>(cg::this_thread_block());
    T total = cg::reduce(tile, x[threadIdx.x], cg::plus<T>());
    cg::this_thread_block().sync();
    if (tile.thread_rank() == 0) atomicAdd(out + tile.meta_group_rank(), k * total);
}}"""


def test_a_template_in_a_namespace_with_cooperative_groups():
    kernel = fakegpu.from_cuda(TEMPLATE, "sums::tiles<int, 8>")
    assert (kernel.name, kernel.param_names) == ("tiles", ("out", "x", "k"))
    x, out = whole(8, 8, dtype=np.int32), np.zeros(8, np.int32)
    accy.device("emu").run(kernel, grid=1, block=64, args=[out, x, 3])
    assert_array_equal(out, 3 * x.sum(axis=1))
    with pytest.raises(accy.AccyError, match=r"out\[7\]") as caught:
        accy.device("emu").run(kernel, grid=1, block=64, args=[out[:7], x, 3])
    assert caught.value.source == ("kernel.cu", 10)


@pytest.mark.parametrize(
    ("source", "name", "kind", "words"),
    [
        ("__global__ void f() {\n oops; }", "f", "bad_source", r"kernel.cu\(2\).*oops"),
        ("__global__ void f() {}", "g", "no_kernel", "no entry 'g'"),
        ("__global__ void f() {} __global__ void f(int) {}", "f", "no_kernel", "_Z1fv, _Z1fi"),
        ("__global__ void f() {}\0 more", "f", "bad_source", "NUL"),
        ("", None, "no_kernel", "kernel.cu has no __global__"),
        ("template <class T> __global__ void f(T x) { x.oops; }", "f<int>", "bad_source", "oops"),
        (Path("absent.cu"), "f", "bad_file", "absent.cu"),
    ],
)
def test_what_cannot_be_compiled_is_refused(source, name, kind, words):
    with pytest.raises(accy.AccyError, match=words) as caught:
        fakegpu.from_cuda(source, name)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("args", "kind", "words"),
    [
        ([whole(1)], "bad_arity", r"2 arguments \(x, n\)"),
        ([3, 3], "bad_operand", "'x' of f: it is a pointer"),
        ([whole(1), 0.5], "format_mismatch", "'n' of f: it must be an integer"),
        ([whole(1), 2**32], "bad_number", "does not fit 32 bits"),
        ([whole(1), whole(1)], "format_mismatch", "'n' of f"),
    ],
)
def test_arguments_are_checked_by_name(args, kind, words):
    kernel = fakegpu.from_cuda("__global__ void f(float *x, int n) { *x = n; }")
    with pytest.raises(accy.AccyError, match=words) as caught:
        accy.device("emu").run(kernel, grid=1, block=1, args=args)
    assert caught.value.kind == kind
