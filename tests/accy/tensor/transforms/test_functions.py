"""`grad`, `jvp` and `vmap` as users meet them, with values worked out by hand."""

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.tensor import as_function
from tests.accy.tensor.support import assert_tensor, counting, op_names, true_results, vector

X = accy.spec(accy.f32, i=4)


def slopes(fn, *values, format=accy.f32):
    """The derivative of an elementwise function at each of `values`."""
    return true_results(accy.grad(lambda x: fn(x).sum()), vector(values, format)).tolist()


@pytest.mark.parametrize("format", [accy.f32, accy.bf16], ids=str)
def test_the_gradient_of_a_dot_product_is_exactly_the_other_side(device, format):
    a, b = vector([1, 2, 3, 4], format), vector([-0.0, np.nan, np.inf, 1e-39], format)
    executable = accy.compile(
        accy.trace(accy.grad(lambda a, b: (a * b).sum()), a, b), device=device
    )
    assert len(executable.kernels) <= 1
    assert executable(a.numpy(), b.numpy()).tobytes() == b.numpy().tobytes()


def test_a_gradient_has_the_form_and_axis_order_of_its_argument(run):
    def loss(x, params):
        return (x * params["w"] + params["b"][0]).sum(), {"n": x.argmax()}

    params = {"w": counting(col=3, row=2), "b": [counting(col=3)], "idle": counting(i=2)}
    x = counting(row=2, col=3)
    (value, aux), found = run(accy.value_and_grad(loss, wrt=1, has_aux=True), x, params)
    assert (float(value), int(aux["n"])) == (56, 5)
    assert_tensor(found["w"], x.numpy().T, "col", "row")
    assert_tensor(found["b"][0], [2, 2, 2], "col")
    assert_tensor(found["idle"], [0, 0], "i")


def test_the_three_transforms_compose_through_a_scan(run):
    def fifth_power(x):
        return accy.scan(lambda c: c * x, x, length=4)

    def second_and_third(x):
        return accy.jvp(accy.grad(accy.grad(fifth_power)), [x], [1.0])

    second, third = run(accy.vmap(second_and_third, "i"), vector([1, 2, -3]))
    assert_tensor(second, [20, 160, -540], "i")
    assert_tensor(third, [60, 240, 540], "i")


def test_vmap_puts_its_axis_first_and_shares_the_rest(run):
    mapped = accy.vmap(lambda x, w, scale: (x.contract(w, "i") * scale, w), "batch")
    products, shared = run(
        lambda x, w: mapped(x, w, scale=2), counting(i=2, batch=3), vector([1, 10])
    )
    assert_tensor(products, [60, 82, 104], "batch")
    assert_tensor(shared, [[1, 10]] * 3, "batch", "i")


def test_ties_share_the_gradient_evenly(run):
    gradient = accy.grad(lambda x: x.max() + accy.minimum(x, 1).sum() * 8)
    assert_tensor(run(gradient, vector([3, 1, 3, 0])), [0.5, 4, 0.5, 8], "i")


def test_a_clamped_gather_sends_its_gradient_where_it_read(run):
    gradient = accy.grad(lambda x, ids: x.gather(ids, "i").sum())
    assert_tensor(run(gradient, counting(i=3), vector([-5, 2, 9], accy.i32, "n")), [1, 0, 2], "i")


def test_the_gradient_of_cross_entropy_is_stable(run):
    gradient = accy.grad(lambda x: accy.sparse_cross_entropy(x, 1, "i"))
    assert_tensor(run(gradient, vector([1e4, -1e4, 1e4, -np.inf])), [0.5, -1, 0.5, 0], "i")


def test_narrow_gradients_accumulate_in_f32(run):
    def loss(w, xs):
        total, _ = accy.scan(lambda c, x: (c + w * x, None), w * 0, xs, axis="i", reverse=True)
        return total + (w * xs).sum() + w.contract(xs).sum()

    found = run(accy.grad(loss), accy.bf16.dtype.type(1), vector([256] + [1] * 8, accy.bf16))
    assert (found.format, float(found)) == (accy.bf16, 3 * 264)


def test_narrow_products_stay_narrow_in_the_gradient():
    specs = accy.spec("bf16", m=2, k=3), accy.spec("bf16", k=3, n=4)
    gradient = accy.grad(lambda a, b: accy.tanh(a.contract(b, "k")).sum(), (0, 1))
    dots = [op for op in accy.trace(gradient, *specs).body.ops if op.name == "dot"]
    assert [op.operands[0].format for op in dots] == [accy.bf16] * 3


def test_a_saturated_factor_stays_saturated_in_the_gradient_of_a_product():
    def loss(a, b, weight):
        return (a.contract(b, "k") * weight.astype(accy.f32, saturate=True)).sum()

    a, b = accy.tensor([[1.0]], "m", "k"), accy.tensor([[0.5]], "k", "n")
    args = a, b, accy.tensor([[np.inf]], "m", "n")
    assert true_results(accy.grad(loss), *args).tolist() == [[accy.f32.max / 2]]


def test_an_inner_gradient_holds_outer_values_fixed():
    def outer(x):
        return x * accy.grad(lambda y: x + y)(1.0)

    assert true_results(accy.grad(outer), accy.tensor(1.0)) == 1


def test_zero_tangents_build_no_ops():
    def function(x, y):
        return x + accy.scan(accy.sin, accy.exp(y) * accy.floor(x), length=3)

    plain = accy.trace(function, X, X)
    assert op_names(
        accy.trace(lambda x, y, t: accy.jvp(function, (x, y), (t, None)), X, X, X)
    ) == op_names(plain)


def test_a_scan_saves_only_the_carries_that_its_gradient_needs():
    def loss(w):
        return accy.scan(lambda c: (accy.sin(c[0] * w), c[1] + c[0].sum()), (w, 0.0), length=7)[1]

    stacked = [
        var
        for op in accy.trace(accy.grad(loss), X).body.ops
        for var in op.results
        if 7 in var.shape
    ]
    assert [var.shape for var in stacked] == [(7, 4)]


def test_the_untaken_side_of_a_select_gives_no_nan():
    def guarded(x):
        return accy.select(x > 0, accy.log(accy.select(x > 0, x, 1)), x * 3)

    assert slopes(guarded, 0, -np.inf, 2) == [3, 3, 0.5]


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (accy.tanh, np.inf, 0),
        (lambda x: x**0, 0, 0),
        (lambda x: x**1, 0, 1),
        (lambda x: x**3, 0, 0),
        (lambda x: 0**x, 2, 0),
        (lambda x: accy.atan2(x, 2.0**100), 0, 2.0**-100),
        (abs, 0, 0),
        (accy.tf32_round, 1.1, 1),
        (lambda x: x.astype(accy.f16), 1.1, 1),
        (lambda x: x.astype(accy.f8e4m3, saturate=True), 448, 1),
        (lambda x: x.astype(accy.f8e4m3, saturate=True), -449, 0),
        (lambda x: x.max(), -np.inf, 1),
        (lambda x: x % 3, -7, 1),
    ],
)
def test_slopes_at_edges(function, at, expected):
    assert slopes(function, at) == [expected]


def test_stop_gradient_holds_inside_iterate():
    def cube(x):
        return accy.iterate(lambda c: (accy.stop_gradient(c) * x, True), x, max_steps=2)

    assert slopes(cube, 3) == [9]


@pytest.mark.parametrize("how", ["reduce", "scatter"])
def test_the_second_derivative_of_a_product_is_right_at_zeros(how):
    b = accy.Builder()
    x = b.input(accy.f64, [3], axes=["i"])
    scattered = b.scatter(b.full("f64", 1, [1]), b.full("i32", 0, [3]), x, op="mul")
    product = as_function(b.finish(b.reduce(x, "mul", 1, [0]) if how == "reduce" else scattered))
    gradient = accy.grad(lambda x: product(x).sum())
    at, along = vector([0, 0, 5], accy.f64), vector([1, 10, 100], accy.f64)
    assert true_results(lambda x, t: accy.jvp(gradient, x, t)[1], at, along).tolist() == [50, 5, 0]


def doubling(x):
    return accy.while_loop(lambda c: c < 9, lambda c: c * 2, x)


def test_reverse_mode_refuses_a_while_loop():
    with pytest.raises(accy.AccyError, match="scan or iterate") as caught:
        accy.trace(accy.grad(doubling), accy.spec("f32"))
    assert caught.value.kind == "not_differentiable"
    assert caught.value.source.line == doubling.__code__.co_firstlineno + 1


def test_a_while_loop_that_the_gradient_does_not_need_is_accepted():
    gradient = accy.grad(lambda x: (x * accy.stop_gradient(doubling(x)), doubling(x)), has_aux=True)
    assert true_results(gradient, accy.tensor(3.0)) == (12, 12)


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=4)
def copy(x, out):
    out[k.thread_id("x")] = x[k.thread_id("x")]


@pytest.mark.parametrize(
    ("derivative", "kind"),
    [
        (None, "not_differentiable"),
        (lambda x, t: t[0] * t[0], "not_differentiable"),
        (lambda x, t: accy.exp(t[0]), "not_differentiable"),
        (lambda x, t: t[0].sum(), "tangent_mismatch"),
        (lambda x, t: t + t, "tangent_mismatch"),
    ],
)
def test_a_custom_call_needs_a_linear_derivative(derivative, kind):
    accy.register_custom_call("copy", 1, copy, derivative=derivative)
    with pytest.raises(accy.AccyError) as caught:
        accy.trace(accy.grad(lambda x: accy.custom_call("copy", 1, [x], X).sum()), X)
    assert caught.value.kind == kind


def test_a_long_program_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = -x
        return x

    program = accy.trace(accy.vmap(accy.grad(chain), "i"), X)
    assert op_names(program).count("neg") == 5000


def test_a_branch_that_is_not_taken_under_vmap_adds_no_nan_to_a_gradient():
    def total(x, w):
        def one(x):
            return accy.cond(x > 0, lambda: accy.sqrt(x) * w, lambda: x * w)

        return accy.vmap(one, "i")(x).sum()

    slopes = accy.jit(accy.grad(total, wrt=(0, 1)), device="interp")
    dx, dw = slopes(accy.tensor([-1.0, 4.0], "i"), accy.tensor(2.0))
    assert (dx.numpy().tolist(), float(dw)) == ([2, 0.5], 1)
