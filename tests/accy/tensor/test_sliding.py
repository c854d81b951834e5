"""Convolution and pooling with named axes, against loops over the taps."""

import itertools

import numpy as np
import pytest

import accy
from tests.accy.programs import assert_right, schedules


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def taps(shape, sizes, stride, dilation):
    """Each tap of a window, and the index of what it meets in the last two axes."""
    counts = [
        (n - (k - 1) * dilation - 1) // stride + 1 for n, k in zip(shape[-2:], sizes, strict=True)
    ]
    for tap in itertools.product(*map(range, sizes)):
        cuts = (
            slice(at * dilation, at * dilation + (count - 1) * stride + 1, stride)
            for at, count in zip(tap, counts, strict=True)
        )
        yield (..., *tap), (..., *cuts)


def surrounded(x, edge, fill=0):
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(edge, edge)] * 2, constant_values=fill)


def by_taps(x, w, stride, dilation, edge):
    """For `ngchw` and `gfchw`: the result, a cotangent, and the two gradients that it gives."""
    padded = surrounded(x, edge)
    places = list(taps(padded.shape, w.shape[-2:], stride, dilation))
    y = sum(np.einsum("ngchw,gfc->ngfhw", padded[at], w[tap]) for tap, at in places)
    dy, dx, dw = integers(*y.shape, seed=2), np.zeros_like(padded), np.zeros_like(w)
    for tap, at in places:
        dx[at] += np.einsum("ngfhw,gfc->ngchw", dy, w[tap])
        dw[tap] = np.einsum("ngfhw,ngchw->gfc", dy, padded[at])
    return y, dy, dx[..., edge : edge + x.shape[-2], edge : edge + x.shape[-1]], dw


def laid_out(array, names, order):
    return accy.tensor(np.ascontiguousarray(np.einsum(f"{names}->{order}", array)), *order)


LAYOUTS = [("ngchw", "gfchw"), ("nhwgc", "hwcgf")]
# The image, the kernel, the stride, the dilation and the padding.
CASES = {
    "plain": ((2, 1, 5, 9, 11), (1, 19, 5, 3, 3), 1, 1, 1),
    "strided groups": ((3, 2, 3, 10, 13), (2, 4, 3, 3, 2), 2, 1, 2),
    "dilated": ((1, 1, 2, 9, 21), (1, 3, 2, 2, 3), 1, 3, 0),
    "depthwise": ((2, 18, 1, 9, 21), (18, 1, 1, 3, 3), 2, 1, 1),
    "pointwise": ((2, 1, 6, 5, 7), (1, 4, 6, 1, 1), 1, 1, 0),
}


def assert_convolves(device, layout, image, kernel, stride, dilation, edge):
    def both(x, w, dy):
        def loss(x, w):
            y = accy.conv(x, w, "h", "w", over="c", stride=stride, dilation=dilation, padding=edge)
            return (y * dy).sum(), y

        (dx, dw), y = accy.grad(loss, wrt=(0, 1), has_aux=True)(x, w)
        return y, dx, dw

    x, w, result = integers(*image), integers(*kernel, seed=1), layout[0].replace("c", "f")
    y, dy, dx, dw = by_taps(x, w, stride, dilation, edge)
    given = map(laid_out, (x, w, dy), ("ngchw", "gfchw", "ngfhw"), (*layout, result))
    found = accy.jit(both, device=device)(*given)
    assert found[0].axis_names == tuple(result)
    for each, names, expected in zip(found, ("ngfhw", "ngchw", "gfchw"), (y, dx, dw), strict=True):
        np.testing.assert_array_equal(each.numpy(*names), expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
@pytest.mark.parametrize("case", CASES)
def test_a_convolution_and_its_gradients(case, layout):
    assert_convolves("cpu", layout, *CASES[case])


@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
@pytest.mark.parametrize(("name", "target"), [("interp", "avx512bf16"), ("emu", "sm_90")])
def test_they_pass_the_sanitizer(name, target, layout):
    assert_convolves(
        accy.device(name, target=target), layout, (2, 1, 3, 5, 6), (1, 5, 3, 3, 2), 2, 1, 1
    )


@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
def test_several_steps_blocks_and_pieces(layout):
    assert_convolves("cpu", layout, (6, 1, 67, 27, 29), (1, 70, 67, 3, 3), 1, 1, 1)


@pytest.mark.parametrize("layout", [*LAYOUTS, ("nhwgc", "gfchw")], ids="-".join)
def test_a_depthwise_kernel_s_gradient_over_many_pixels(layout):
    assert_convolves("cpu", layout, (3, 21, 1, 7, 51), (21, 1, 1, 3, 3), 1, 1, 1)


@pytest.mark.parametrize("layout", [("nchw", "fchw"), ("nhwc", "hwcf")], ids="-".join)
@pytest.mark.parametrize(("device", "schedule"), [("cpu", "convolution"), ("emu", "matrix")])
def test_windows_are_not_written_out(device, schedule, layout):
    sizes = {"n": 2, "c": 8, "f": 8, "h": 9, "w": 9}, {"c": 8, "f": 8, "h": 3, "w": 3}
    pairs = zip(layout, sizes, strict=True)
    specs = [accy.spec(accy.f16, {name: own[name] for name in order}) for order, own in pairs]
    program = accy.trace(lambda x, w: accy.maximum(accy.conv(x, w, "h", "w", over="c"), 0), *specs)
    executable = accy.compile(program, device)
    assert schedules(executable) == [schedule]
    assert_right(executable, ["small_integers"])


@pytest.mark.parametrize("order", ["chw", "hwc"])
@pytest.mark.parametrize(("size", "stride", "edge"), [(3, 2, 1), (2, 2, 0), (4, 1, 2)])
def test_pooling_and_its_gradients(order, size, stride, edge):
    x = np.random.default_rng(0).permutation(5 * 9 * 22).reshape(5, 9, 22).astype(np.float32)
    low, zeros = surrounded(x, edge, -np.inf), surrounded(x, edge)
    places = [at for _, at in taps(low.shape, (size, size), stride, 1)]
    greatest, wins, visits = np.max([low[at] for at in places], 0), zeros * 0, zeros * 0
    for at in places:
        wins[at] += low[at] == greatest
        visits[at] += 1 / size**2
    means = np.mean([zeros[at] for at in places], 0)
    for pool, y, dx in (accy.max_pool, greatest, wins), (accy.avg_pool, means, visits):

        def loss(x, pool=pool):
            pooled = pool(x, h=size, w=size, stride=stride, padding=edge)
            return pooled.sum(), pooled

        gradient, found = accy.jit(accy.grad(loss, has_aux=True))(laid_out(x, "chw", order))
        np.testing.assert_allclose(found.numpy(*"chw"), y, rtol=1e-6)
        inside = dx[:, edge : edge + 9, edge : edge + 22]
        np.testing.assert_allclose(gradient.numpy(*"chw"), inside, rtol=1e-6)


def test_the_gradient_of_a_large_narrow_window_is_not_unrolled():
    x, w = np.ones((1, 1, 2, 15, 17), np.float32), integers(1, 3, 2, 7, 7)
    _, dy, dx, _ = by_taps(x, w, 1, 1, 0)
    pairs = (x, "ngchw"), (w, "gfchw"), (dy, "ngfhw")
    args = [accy.tensor(array.astype(np.float16), *names) for array, names in pairs]
    gradient = accy.grad(lambda x, w, dy: (accy.conv(x, w, "h", "w", over="c") * dy).sum())
    executable = accy.compile(accy.trace(gradient, *(accy.spec("f16", **a.axes) for a in args)))
    assert max(len(list(each.kernel.body.walk())) for each in executable.kernels) < 1500
    np.testing.assert_array_equal(executable(*(each.numpy() for each in args)), dx)


def test_same_padding_puts_the_odd_element_last():
    x, w = accy.tensor([1.0, 2, 3, 4], "t"), accy.tensor([1.0, 10], "t")
    found = accy.jit(lambda x, w: accy.conv(x, w, "t", padding="same"))(x, w)
    assert found.numpy().tolist() == [21, 32, 43, 4]


def test_a_pool_steps_by_its_size():
    found = accy.jit(lambda x: accy.max_pool(x, t=2))(accy.tensor([1, 5, 3, 2, 9], "t"))
    assert found.numpy().tolist() == [5, 3]


@pytest.mark.parametrize("pool", [accy.max_pool, accy.avg_pool])
def test_so_it_does_along_an_axis_that_its_strides_leave_out(pool):
    program = accy.jit(lambda x: pool(x, h=2, w=3, stride={"h": 1}))
    assert program(accy.tensor(integers(4, 6), "h", "w")).axes == {"h": 3, "w": 2}


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("bad_arity", lambda x, w: accy.conv(x, w)),
        ("bad_arity", lambda x, w: accy.max_pool(x)),
        ("unknown_axis", lambda x, w: accy.conv(x, w, "f")),
        ("unknown_axis", lambda x, w: accy.conv(x, w, "t", stride={"c": 2})),
        ("unknown_axis", lambda x, w: accy.avg_pool(x, row=2)),
        ("repeated_axis", lambda x, w: accy.conv(x, w, "t", over="t")),
        ("extent_mismatch", lambda x, w: accy.conv(x, w.slice(c=slice(1)), "t", over="c")),
        ("extent_mismatch", lambda x, w: accy.conv(x, w, "t", dilation=3)),
        ("bad_attribute", lambda x, w: accy.conv(x, w, "t", stride=0)),
        ("bad_attribute", lambda x, w: accy.max_pool(x, t=2, padding=-1)),
        ("bad_shape", lambda x, w: accy.conv(x, w, "t", padding="valid")),
        ("bad_shape", lambda x, w: accy.conv(x, w, "t", stride=(1, 1))),
        ("bad_format", lambda x, w: accy.avg_pool(x.astype(accy.i32), t=2)),
    ],
)
def test_refusals(kind, function):
    with pytest.raises(accy.AccyError) as caught:
        accy.trace(function, accy.spec(accy.f32, c=2, t=5), accy.spec(accy.f32, f=4, c=2, t=3))
    assert caught.value.kind == kind
