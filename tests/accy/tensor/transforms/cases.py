"""Small f64 programs with inputs, which between them use every op of a graph."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

import accy
from accy import kernel as k
from accy.ir import COMBINERS, SCALAR_OPS


@dataclass(frozen=True)
class Case:
    """`build(builder, *inputs)`. An input is an array, or the shape of one with random values."""

    name: str
    build: object
    inputs: tuple

    def __str__(self):
        return self.name

    @property
    def random(self):
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    @cached_property
    def arrays(self):
        random = self.random
        return [
            np.asarray(random.uniform(0.3, 1.4, x) if isinstance(x, tuple) else x)
            for x in self.inputs
        ]

    @cached_property
    def program(self):
        b = accy.Builder(self.name)
        results = self.build(b, *(b.input(x.dtype, x.shape) for x in self.arrays))
        return b.finish(accy.ir.flatten(results)[0])


def case(name, build, *inputs):
    return Case(name, build, inputs)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, np.float64)


@k.define(k.buffer(accy.f64, 3), k.buffer(accy.f64, 3), k.buffer(accy.f64, 3), grid=1, block=3)
def square_times(a, b, out):
    i = k.thread_id("x")
    out[i] = a[i] * a[i] * b[i]


accy.register_custom_call(
    "square_times",
    1,
    square_times,
    reference=lambda a, b: a * a * b,
    derivative=lambda x, t: x[0] * (accy.fma(3 * t[0], x[1], x[0] * t[1]) - x[1] * t[0]),
)


def _scalar(row):
    if accy.f64 in row.formats:
        inputs = [(3,)] * row.arity
    else:
        format = row.formats[-1]
        inputs = [np.array([7, 2, 5 + i], format.dtype) for i in range(row.arity)]
    return case(row.name, lambda b, *xs: b.emit(row.name, *xs), *inputs)


def _recurrence(b, h, xs, w, reverse=False):
    def body(carry, x):
        h, count = carry
        return (accy.tanh(h * w + x), count + 1), (h * x, count)

    return b.scan(body, (h, 0), xs, reverse=reverse)


def _nested(b, h, xs, w):
    def outer(h, row):
        last, ys = b.scan(lambda c, x: (accy.sin(c * w + x), c * h), h, row)
        return last * w, ys

    return b.scan(outer, h, xs)


def _passed_along(b, x):
    """The third carry meets `x` only at the third step."""
    ones = b.full(accy.f64, 1, x.shape)
    return b.scan(lambda c: (c[0] * x, c[0] + c[1], c[1] * c[2]), (ones,) * 3, length=4)[2]


def _branches(b, flag, x, y):
    return b.cond(
        flag, lambda: (x * y, 2.0, y), lambda: (accy.exp(x), b.reduce(y, "add", 0, [0]), x)
    )


def _newton(b, x, y):
    def body(carry):
        root, steps = carry
        better = (root + x / root) * 0.5
        return (better, steps + y), abs(better - root) > 0.01

    return b.iterate(body, (x + y, y), max_steps=6)


MIXED = floats(-1.5, 0.25, 2.5)
TIED = floats([1, 3, 3], [2, 0.5, 2], [1, 1, 0])
IDS = ints(2, -1, 2, 7, 0)
FLOAT_COMBINERS = [op for op in COMBINERS if op not in ("and", "or")]

CASES = [
    *(_scalar(row) for row in SCALAR_OPS.values() if not row.kernel_only),
    case(
        "signs",
        lambda b, x, y: (abs(x), accy.copysign(x, y), accy.rem(x * 7, y)),
        MIXED,
        -MIXED[::-1] - 0.1,
    ),
    case("negative_base", lambda b, x: (x**3, x**1, x**0, 2**x), MIXED),
    case("quadrants", lambda b, y, x: accy.atan2(y, x), MIXED, floats(-2, -1, 3)),
    case("ties", lambda b, x, y: (accy.maximum(x, y), accy.fmin(x, y)), MIXED, floats(-1.5, 0, 3)),
    case("select", lambda b, p, x, y: accy.select(p, x, y), np.array([True, False]), (2,), (2,)),
    case(
        "convert",
        lambda b, x, n: x.astype("i32").astype("f64") * x * n.astype("f64"),
        MIXED,
        IDS[:3],
    ),
    case("bitcast", lambda b, x: x.bitcast("u64").bitcast("f64") * x, (3,)),
    case("stop_gradient", lambda b, x: b.stop_gradient(x * x) * x, (3,)),
    case("iota", lambda b, x: x * b.iota("f64", (2, 3), 1), (2, 3)),
    case("broadcast", lambda b, x: b.broadcast_in_dim(x, (4, 2, 2, 3), (2, 3, 0)), (2, 3, 4)),
    case("reshape", lambda b, x: b.reshape(x, (3, 2)), (2, 3)),
    case("transpose", lambda b, x: b.transpose(x, (2, 0, 1)), (2, 3, 2)),
    case("slice", lambda b, x: b.slice(x, (1, 0), (6, 2), (2, 1)), (7, 3)),
    case("backwards", lambda b, x: b.emit("slice", x, starts=(5,), steps=(-2,), shape=(3,)), (7,)),
    case("pad", lambda b, x, fill: b.pad(x, fill, (1, 0), (0, 2), (1, 0)), (3, 2), ()),
    case("pad_nothing", lambda b, x, fill: b.pad(x, fill, [1], [2], [1]), (0,), ()),
    case("concatenate", lambda b, x, y: b.concatenate([x, y, x], 1), (2, 1), (2, 3)),
    case("gather", lambda b, x, ids: b.gather(x, ids, 1), (2, 3), IDS),
    case(
        "gather_two",
        lambda b, x, i, j: b.gather(x, [i, j], [2, 0]),
        (2, 2, 3),
        IDS,
        IDS.astype(np.uint8),
    ),
    case("dynamic_slice", lambda b, x, i: b.dynamic_slice(x, [i, 1], [2, 2]), (4, 3), np.int32(9)),
    case("dynamic_update", lambda b, x, u, i: b.dynamic_update(x, u, [i]), (4,), (2,), np.int32(1)),
    *(
        case(
            f"scatter_{op}",
            lambda b, x, i, u, op=op: b.scatter(x, i, u, 1, op),
            (2, 3),
            IDS,
            (5, 2),
        )
        for op in ("replace", *FLOAT_COMBINERS)
    ),
    case(
        "scatter_ties",
        lambda b, x, i, u: b.scatter(x, i, u, 0, "maximum"),
        floats(1, 2, 3),
        IDS,
        floats(3, 1, 3, 3, 1),
    ),
    case(
        "scatter_zeros",
        lambda b, x, i, u: b.scatter(x, i, u, 0, "mul"),
        floats(0, 2, 3),
        IDS,
        floats(0, 1, 5, 3, 0),
    ),
    *(
        case(f"reduce_{op}", lambda b, x, init, op=op: b.reduce(x, op, init, [0, 2]), (3, 2, 3), ())
        for op in FLOAT_COMBINERS
    ),
    case("reduce_ties", lambda b, x, init: b.reduce(x, "maximum", init, [1]), TIED, np.float64(2)),
    case("reduce_zeros", lambda b, x: b.reduce(x * (x - 0.5), "mul", 2, [1]), TIED),
    case("reduce_nothing", lambda b, x, init: b.reduce(x, "mul", init, [1]), (2, 0), ()),
    case("reduce_or", lambda b, x, init: b.reduce(x, "or", init, [0]), IDS[::2], np.int32(8)),
    case("cumsum", lambda b, x: b.cumsum(x, 1), (2, 4)),
    case("dot", lambda b, x, y: b.dot_general(x, y, ([2], [0]), ([0], [1])), (2, 3, 2), (2, 2, 4)),
    case("scan", _recurrence, (2,), (3, 2), (2,)),
    case("scan_backwards", lambda *args: _recurrence(*args, reverse=True), (2,), (3, 2), (2,)),
    case("scan_of_nothing", _recurrence, (2,), (0, 2), (2,)),
    case("scan_nested", _nested, (), (2, 3), ()),
    case("scan_passed_along", _passed_along, (2,)),
    case(
        "scan_swap", lambda b, x, y: b.scan(lambda c: (c[1], c[0] * y), (x, y), length=3)[0], (), ()
    ),
    case("if_true", _branches, np.True_, (2,), (2,)),
    case("if_false", _branches, np.False_, (2,), (2,)),
    case("iterate", _newton, floats(0.9, 4, 1000), (3,)),
    case(
        "while",
        lambda b, x, y: b.while_loop(lambda c: c < 9, lambda c: c * y + 1, x),
        (),
        np.float64(1.5),
    ),
    case(
        "while_counted",
        lambda b, x, n: b.while_loop(lambda c: c[1] < n, lambda c: (c[0] * x, c[1] + 1), (x, 0)),
        (2,),
        np.int32(3),
    ),
    case("custom_call", lambda b, x, y: b.custom_call("square_times", 1, [x, y], x), (3,), (3,)),
]


def _narrowed(b, x, y):
    product = b.dot_general(x.astype("bf16"), y.astype("bf16"), ([1], [1]))
    wide = b.emit("dot", x.astype("f16"), b.transpose(y, [1, 0]).astype("f16"), to=accy.f32)[0]
    return b.reduce(product.astype("f64") * wide.astype("f64"), "add", 0, [0, 1])


# Its inputs are small integers, for which narrow formats round nothing.
NARROWED = case("narrowed", _narrowed, floats([1, 2], [3, -1]), floats([2, 1], [-1, 1], [0, 3]))
