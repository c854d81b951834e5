import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import accy
import fakegpu

pytestmark = pytest.mark.extras
triton = pytest.importorskip("triton")
tl = triton.language
RNG = np.random.default_rng(0)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, SHIFT: tl.constexpr = 0):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + i + SHIFT, mask=i < n)
    tl.store(out + i, a + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit
def softmax(out, x, columns, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + i, mask=i < columns, other=-float("inf"))
    e = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + tl.program_id(0) * columns + i, e / tl.sum(e, axis=0), mask=i < columns)


@triton.jit
def layer_norm(out, x, scale, columns, epsilon, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + i, mask=i < columns, other=0.0)
    centred = tl.where(i < columns, row - tl.sum(row) / columns, 0.0)
    normed = centred / tl.sqrt(tl.sum(centred * centred) / columns + epsilon)
    scaled = normed * tl.load(scale + i, mask=i < columns)
    tl.store(out + tl.program_id(0) * columns + i, scaled, mask=i < columns)


@triton.jit
def product(c, a, b, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        i = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + i[None, :], mask=(rows < m) & (i[None, :] < k), other=0.0)
        right = tl.load(
            b + i[:, None] * n + columns, mask=(columns < n) & (i[:, None] < k), other=0.0
        )
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), mask=(rows < m) & (columns < n))


@triton.jit
def assorted(out, x, N: tl.constexpr):
    i = tl.arange(0, N)
    tile = tl.load(x + i[:, None] * N + i[None, :])
    tl.store(out + i, tl.sum(tile, axis=0))
    tl.store(out + N + i, tl.argmax(tile, axis=1))
    tl.store(out + 2 * N + i, tl.sort(tl.max(tl.trans(tl.cumsum(tile, axis=0)), axis=0)))
    tl.atomic_add(out + 3 * N + i, tl.histogram(tl.ravel(tile), N))


@triton.jit
def careless_sum(out, x, BLOCK: tl.constexpr):
    part = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))
    tl.store(out, tl.load(out) + part)


def run(function, signature, constants, grid, *args, **options):
    kernel = fakegpu.from_triton(function, signature, constants, **options)
    accy.device("emu").run(kernel, grid=grid, args=args)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def line_of(function, words):
    lines, first = inspect.getsourcelines(function.fn)
    return first + next(i for i, line in enumerate(lines) if words in line)


ADD = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32"}


def test_vector_add():
    x, y, out = normal(3, 1000)
    run(add, ADD, {"BLOCK": 128}, 8, x, y, out, 1000)
    assert_array_equal(out, x + y)


@pytest.mark.parametrize(("columns", "block"), [(20, 32), (781, 1024)])
def test_softmax(columns, block):
    x, out = normal(2, 5, columns)
    run(softmax, "*fp32, *fp32, i32", {"BLOCK": block}, 5, out, x, columns)
    e = np.exp(x.astype(float))
    assert_allclose(out, e / e.sum(1, keepdims=True), rtol=2e-6)


def test_layer_norm():
    (x, out), scale = normal(2, 5, 300), normal(300)
    signature = ["*fp32"] * 3 + ["i32", "fp32"]
    run(layer_norm, signature, {"BLOCK": 512}, 5, out, x, scale, 300, 1e-5, num_warps=8)
    centred = x - x.mean(1, keepdims=True, dtype=float)
    assert_allclose(out, centred / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale, atol=2e-6)


@pytest.mark.parametrize(
    ("type", "shape", "tile", "multiples"),
    [
        ("fp16", (70, 96, 160), 64, ("n", "k")),
        ("fp16", (21, 19, 45), 16, ()),
        ("fp32", (32, 32, 64), 32, ("n", "k")),
    ],
)
def test_product(type, shape, tile, multiples):
    (m, n, k), dtype = shape, type.replace("p", "loat")
    a, b, c = (RNG.integers(-3, 4, each).astype(dtype) for each in [(m, k), (k, n), (m, n)])
    signature, constants = [f"*{type}"] * 3 + ["i32"] * 3, {"TILE": tile, "DEPTH": 32}
    grid = -(-m // tile), -(-n // tile)
    run(product, signature, constants, grid, c, a, b, *shape, multiples_of_16=multiples)
    assert_array_equal(c, a.astype(int) @ b.astype(int))


def test_reductions_scans_sorts_and_histograms():
    x, out = RNG.integers(0, 16, (16, 16), np.int32), np.zeros((4, 16), np.int32)
    run(assorted, "*i32, *i32", {"N": 16}, 1, out, x)
    assert_array_equal(out, [x.sum(0), x.argmax(1), x.cumsum(0).max(1), np.bincount(x.ravel())])


def test_an_index_of_minus_one_is_reported_at_its_line():
    with pytest.raises(accy.AccyError, match=r"x\[-1\]") as caught:
        run(add, ADD, {"BLOCK": 128, "SHIFT": -1}, 1, *normal(3, 128), 128)
    assert caught.value.kind == "out_of_bounds"
    assert caught.value.source == (__file__, line_of(add, "SHIFT, mask"))


def test_an_uninitialised_read_is_reported_at_its_line():
    emu = accy.device("emu")
    x = emu.alloc(accy.f32, 32)
    kernel = fakegpu.from_triton(softmax, "*fp32, *fp32, i32", {"BLOCK": 32})
    with pytest.raises(
        accy.AccyError, match=f"read at .*:{line_of(softmax, 'tl.load')} "
    ) as caught:
        emu.run(kernel, grid=1, args=[normal(32), x, 32])
    assert caught.value.kind == "uninitialized"


def test_a_sum_that_is_not_atomic_is_reported_at_its_line():
    with pytest.raises(accy.AccyError, match=r"out\[0\]") as caught:
        run(careless_sum, "*fp32, *fp32", {"BLOCK": 128}, 2, normal(1), normal(256))
    assert caught.value.kind == "race"
    assert caught.value.source == (__file__, line_of(careless_sum, "tl.store"))


def test_a_missing_barrier_is_reported_at_the_line_that_calls_the_library():
    kernel = fakegpu.from_triton(softmax, "*fp32, *fp32, i32", {"BLOCK": 1024})
    damaged = kernel.parse(str(kernel).replace("bar.sync", "// bar.sync"))
    with pytest.raises(accy.AccyError) as caught:
        accy.device("emu").run(damaged, grid=1, args=[*normal(2, 781), 781])
    assert caught.value.kind == "race"
    assert caught.value.source == (__file__, line_of(softmax, "tl.max"))


@pytest.mark.parametrize(
    ("function", "signature", "constants", "kind", "words"),
    [
        (add, ADD, {}, "bad_arity", "'BLOCK' needs"),
        (add, ADD, {"BLOCKS": 8}, "bad_arity", "no parameter 'BLOCKS'"),
        (add, "*fp32", {"BLOCK": 8}, "bad_arity", "x, y, out, n"),
        (add, ADD, {"BLOCK": 7}, "bad_source", "power of 2"),
        (add, {**ADD, "x": "*float32"}, {"BLOCK": 8}, "bad_format", "'x' has the type"),
        (normal, ADD, {}, "no_kernel", "triton.jit"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, signature, constants, kind, words):
    with pytest.raises(accy.AccyError, match=words) as caught:
        fakegpu.from_triton(function, signature, constants)
    assert caught.value.kind == kind


def test_a_misspelt_option_is_refused():
    with pytest.raises(accy.AccyError, match="no option 'num_warp'"):
        fakegpu.from_triton(add, ADD, {"BLOCK": 8}, num_warp=2)


def test_a_tile_smaller_than_the_block_is_updated_in_place():
    x = np.ones(64, np.float32)
    run(add, ADD, {"BLOCK": 32}, 2, x, x, x, 64)
    assert_array_equal(x, 2)
    with pytest.raises(accy.AccyError, match="in a race"):
        run(add, ADD, {"BLOCK": 32, "SHIFT": 1}, 1, x, x, x, 32)


def test_a_pointer_takes_only_its_own_format():
    with pytest.raises(accy.AccyError, match="'y' of add: it is f64, but must be f32"):
        run(add, ADD, {"BLOCK": 128}, 1, normal(8), np.zeros(8), normal(8), 8)
