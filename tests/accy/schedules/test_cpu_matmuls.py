"""Each way in which a CPU reads a matmul's operands, natively and under the sanitizer."""

import numpy as np
import pytest

import accy
import oracle
from accy.backends.cpu import toolchain
from accy.passes.fold import FOLD_LIMIT
from tests.accy.programs import product, schedules

SANITIZED = ("interp", "avx512bf16")
HOSTS = [("cpu", target.name) for target in toolchain.host_targets() if not target.has_fma_pairs]


@pytest.fixture(params=[*HOSTS, SANITIZED], ids="-".join)
def device(request):
    name, target = request.param
    return accy.device(name, target=target)


def integers(format, *shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(format.dtype)


def exact(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


def with_weights(a, b, order):
    weights = b if order == "kn" else b.T
    spec = accy.spec(a.dtype, m=a.shape[0], k=a.shape[1])
    return accy.trace(lambda x: product(x, accy.constant(weights, *order)), spec)


def with_arguments(a, b, order):
    sizes = dict(zip("kn", b.shape, strict=True))
    right = accy.spec(b.dtype, {axis: sizes[axis] for axis in order})
    return accy.trace(product, accy.spec(a.dtype, m=a.shape[0], k=a.shape[1]), right)


def constant_shapes(executable):
    return [slot.contents.type.shape for slot in executable.plan.buffers if slot.contents]


def kernel_ops(executable):
    return [op for launch in executable.kernels for op in launch.kernel.body.walk()]


def scratch_names(executable):
    return {op.attrs["name"] for op in kernel_ops(executable) if op.name == "scratch"}


@pytest.mark.parametrize(("m", "order"), [(1, "nk"), (3, "kn"), (29, "nk")])
def test_constant_weights_are_packed_once(device, m, order):
    a, b = integers(accy.f32, m, 257), integers(accy.f32, 257, 259)
    executable = accy.compile(with_weights(a, b, order), device)
    ((strips, terms, span),) = constant_shapes(executable)
    assert (strips, terms) == (-(-259 // span), 257)
    assert scratch_names(executable) == {"sums"}
    assert (executable(a) == exact(a, b)).all()


@pytest.mark.parametrize("format", [accy.bf16, accy.f16, accy.f64, accy.i8, accy.i32])
@pytest.mark.parametrize("m", [2, 37])
def test_packed_weights_of_other_formats(format, m):
    a, b = integers(format, m, 131), integers(format, 131, 149)
    expected = (a.astype(np.int64) @ b.astype(np.int64)).astype(format.dtype)
    assert (accy.compile(with_weights(a, b, "nk"))(a) == expected).all()


def test_packed_weights_are_right_for_the_reference():
    b = np.random.default_rng(0).standard_normal((131, 149), np.float32)
    b[5, -1], b[-1, 7] = np.inf, np.nan
    a = integers(accy.f32, 5, 131) / np.float32(7)
    assert oracle.check(with_weights(a, b, "nk"), on="cpu", inputs=[a]).ok


def test_weights_are_packed_for_each_batch_and_through_views():
    a, b = integers(accy.f32, 3, 7, 90), integers(accy.f32, 101, 3, 90)

    def batched(x):
        weights = accy.constant(b, "n", "batch", "k").slice(n=slice(None, 0, -1))
        return product(x, weights).transpose("batch", "m", "n")

    executable = accy.compile(accy.trace(batched, accy.spec(accy.f32, batch=3, m=7, k=90)))
    assert [shape[::2] for shape in constant_shapes(executable)] == [(3, 90)]
    assert (executable(a) == exact(a, b[:0:-1].transpose(1, 2, 0))).all()


@pytest.mark.parametrize(("target", "n"), [("sm_90", 200), ("avx2", FOLD_LIMIT // 128)])
def test_small_weights_and_a_gpus_are_not_packed(target, n):
    program = with_weights(integers(accy.f32, 8, 128), integers(accy.f32, 128, n), "kn")
    assert constant_shapes(accy.compile(program, target=target)) == [(128, n)]


@pytest.mark.parametrize(("m", "order"), [(1, "kn"), (5, "kn"), (1, "nk"), (13, "nk")])
def test_a_few_rows_read_the_right_operand_in_place(device, m, order):
    a, b = integers(accy.f32, m, 261), integers(accy.f32, 261, 267)
    executable = accy.compile(with_arguments(a, b, order), device)
    assert schedules(executable) == ["matrix"]
    assert scratch_names(executable) == {"sums"}
    assert (executable(a, b if order == "kn" else b.T) == exact(a, b)).all()


@pytest.mark.parametrize("order", ["kn", "nk"])
@pytest.mark.parametrize("format", [accy.f32, accy.bf16, accy.f64])
def test_what_lies_past_a_row_does_not_reach_its_sums(format, order):
    a, b = integers(format, 3, 261), integers(format, 261, 21)
    a[1, 0], b[0, 10] = np.nan, np.nan
    found = accy.compile(with_arguments(a, b, order))(a, b if order == "kn" else b.T)
    np.testing.assert_array_equal(found.astype(np.float64), exact(a, b).astype(np.float64))


@pytest.mark.parametrize("order", ["mk", "km"])
def test_a_large_matrix_times_a_column(order):
    specs = accy.spec(accy.f32, dict.fromkeys(order, 263)), accy.spec(accy.f32, k=263)
    a, b = integers(accy.f32, 263, 263), integers(accy.f32, 263)
    executable = accy.compile(accy.trace(product, *specs))
    assert schedules(executable) == ["matrix"]
    assert (executable(a, b) == exact(a if order == "mk" else a.T, b)).all()


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("m", "k", "n", "order"), [(531, 2063, 131, "nk"), (43, 300, 2111, "kn"), (2, 1500, 4200, "kn")]
)
def test_blocks_of_many_rows_steps_and_panels_prefetch(m, k, n, order, is_constant):
    a, b = integers(accy.f32, m, k), integers(accy.f32, k, n)
    executable = accy.compile((with_weights if is_constant else with_arguments)(a, b, order))
    assert "prefetch" in {op.name for op in kernel_ops(executable)}
    arguments = [a] if is_constant else [a, b if order == "kn" else b.T]
    assert (executable(*arguments) == exact(a, b)).all()


def test_a_weights_gradient_prefetches_its_left_operand():
    specs = accy.spec(accy.f32, k=257, m=523), accy.spec(accy.f32, k=257, n=67)
    a, b = (integers(accy.f32, *spec.shape) for spec in specs)
    executable = accy.compile(accy.trace(product, *specs))
    assert "prefetch" in {op.name for op in kernel_ops(executable)}
    assert (executable(a, b) == exact(a.T, b)).all()


@pytest.mark.parametrize(("n", "expected"), [(511, ["matrix"]), (512, ["flat", "matrix"])])
def test_a_factor_of_a_wide_matmul_is_computed_once(n, expected):
    specs = accy.spec(accy.f32, m=20, k=30), accy.spec(accy.f32, k=30, n=n)
    a, b = (integers(accy.f32, *spec.shape) for spec in specs)
    executable = accy.compile(accy.trace(lambda a, b: product(a * a, b), *specs))
    assert schedules(executable) == expected
    assert (executable(a, b) == exact(a * a, b)).all()


def test_heads_are_merged_by_the_kernel_that_computes_them():
    def project(weights, values, out):
        heads = weights.contract(values, "key").transpose("m", "head", "e")
        return product(heads.merge("head", "e", into="k"), out)

    specs = [accy.spec(accy.f32, head=3, m=91, key=5), accy.spec(accy.f32, head=3, key=5, e=61)]
    specs.append(accy.spec(accy.f32, k=183, n=40))
    weights, values, out = (integers(accy.f32, *spec.shape) for spec in specs)
    executable = accy.compile(accy.trace(project, *specs))
    assert schedules(executable) == ["matrix", "matrix"]
    assert not any("gather" in launch.code for launch in executable.kernels)
    merged = (weights @ values).transpose(1, 0, 2).reshape(91, 183)
    assert (executable(weights, values, out) == merged @ out).all()


def test_a_large_transpose_prefetches():
    x = integers(accy.f32, 601, 223)
    program = accy.trace(lambda x: x.transpose("n", "m"), accy.spec(accy.f32, m=601, n=223))
    executable = accy.compile(program)
    assert "prefetch" in {op.name for op in kernel_ops(executable)}
    assert (executable(x) == x.T).all()
