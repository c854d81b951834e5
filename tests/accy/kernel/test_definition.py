"""What the language refuses, its limits, and that a finished kernel is sealed."""

import contextlib
import dataclasses
import inspect
import math

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy import limits
from tests.accy.kernel.running import refused

PARAMS = k.buffer(accy.f32), k.scalar(accy.u32)

MISTAKES = {
    "shape_mismatch": [
        (lambda x, n: x.load(0, lanes=4) < x[0], r"k\.splat\(x, 4\)"),
        (lambda x, n: x.load(0, lanes=4) + x.load(0, lanes=2), r"add: .*f32\[4\] and f32\[2\]"),
    ],
    "format_mismatch": [
        (lambda x, n: x[0] + n, "add: .*astype"),
        (lambda x, n: x.store(0, n), "store: .*astype"),
        (lambda x, n: k.for_loop(k.constant("i32", 0), n, 1, None, lambda *_: None), "for: "),
    ],
    "missing_yield": [
        (lambda x, n: k.cond(n > 0, lambda: n, lambda: None), "second branch returns nothing"),
        (lambda x, n: k.for_loop(0, n, 1, n, lambda i, c: None), "body returns nothing"),
        (lambda x, n: k.while_loop(lambda c: None, lambda c: c, n), "test returns nothing"),
    ],
    "carry_mismatch": [
        (lambda x, n: k.for_loop(0, n, 1, n, lambda i, c: (c, c)), "2 values"),
        (lambda x, n: k.for_loop(0, n, 1, n, lambda i, c: x[i]), r"for: .*\[f32\].*\[u32\]"),
        (lambda x, n: k.cond(n > 0, lambda: n, lambda: x[0]), "if: "),
    ],
    "bad_shape": [
        (lambda x, n: k.shared(accy.f32, 0), "at least 1"),
        (lambda x, n: k.scratch(accy.f32, 0), "at least 1"),
    ],
    "bad_step": [
        (lambda x, n: k.for_loop(0, n, 0, None, lambda *_: None), "step is 0"),
        (lambda x, n: k.loop(0, 9, k.constant("i32", -1)).__enter__(), "step is -1"),
    ],
    "bad_type": [
        (lambda x, n: k.when(n).__enter__(), "x != 0"),
        (lambda x, n: k.when(x.load(0, lanes=2) > 0).__enter__(), "select"),
        (lambda x, n: k.loop(0, x[0]).__enter__(), "scalar integers"),
        (lambda x, n: k.extract(5, 0), "not a vector"),
        (lambda x, n: k.atomic("add", k.scratch("i32", 1), 0, 1), "global and shared"),
    ],
    "bad_operand": [
        (lambda x, n: x[1:3], "one integer index"),
        (lambda x, n: x[n, n], "one integer index"),
        (lambda x, n: k.atomic("add", x[0], 0, 1), "not a buffer"),
        (lambda x, n: k.constant("f32", n), "not a traced value or a number|Value"),
        (lambda x, n: k.print(n), "text comes first"),
    ],
    "bad_format": [
        (lambda x, n: x[x[0]], "index is an integer"),
        (lambda x, n: n / 2, "//"),
        (lambda x, n: k.atomic("xor", x, 0, 1), "for integers"),
    ],
    "bad_attribute": [
        (lambda x, n: k.thread_id("w"), "x, y, z"),
        (lambda x, n: k.warp_reduce("sum", n), "add, mul"),
        (lambda x, n: k.shared("f32", n), "size"),
        (lambda x, n: k.shared("f32", 4, align=24), "24 bytes"),
    ],
    "bad_number": [(lambda x, n: n + -1, "does not fit u32"), (lambda x, n: n * 0.5, "is a float")],
    "misaligned": [(lambda x, n: k.dynamic_shared("f32", 2), "byte 2")],
    "traced_bool": [(lambda x, n: 1 if n > 0 else 0, r"k\.when")],
    "traced_number": [(lambda x, n: range(n), r"k\.loop"), (lambda x, n: math.sqrt(x[0]), "math")],
}


@pytest.mark.parametrize(
    ("kind", "mistake", "advice"), [(kind, *row) for kind, rows in MISTAKES.items() for row in rows]
)
def test_a_mistake_is_refused_with_its_line_and_the_rule(kind, mistake, advice):
    with refused(kind, advice) as caught:
        k.define(*PARAMS)(mistake)
    assert caught.value.source == (__file__, mistake.__code__.co_firstlineno)


def test_a_value_cannot_escape_its_region():
    def escapes(x, n):
        with k.when(n > 0):
            inner = x[0]
        x[1] = inner

    with refused("escaped_value") as caught:
        k.define(*PARAMS)(escapes)
    assert caught.value.source.line == escapes.__code__.co_firstlineno + 3


def test_an_early_return_is_refused_rather_than_dropping_the_rest():
    def guarded(x, n):
        with k.when(k.thread_id() >= n):
            return
        x[0] = 1

    with refused("traced_jump", "return would leave for every thread") as caught:
        k.define(*PARAMS)(guarded)
    assert caught.value.source.line == guarded.__code__.co_firstlineno + 2


def test_branches_and_loops_carry_the_line_that_opens_them():
    first = inspect.currentframe().f_lineno

    @k.define(*PARAMS)
    def nested(x, n):
        with k.loop(0, n) as i:
            x[i] = 0
            with k.when(i > 0):
                x[i] = 1

    assert [op.source.line - first for op in nested.body.walk() if op.regions] == [4, 6]


def test_the_language_works_only_inside_a_definition():
    with refused("no_trace", r"k\.define"):
        k.thread_id()
    kept = []
    k.define(*PARAMS)(lambda x, n: kept.append(n))
    with refused("foreign_value"):
        k.define(*PARAMS)(lambda x, n: x.store(kept[0], 1))


def test_numpy_integers_and_arrays_stand_for_python_ones():
    def body(count, lanes):
        def fill(x):
            k.shared("f32", count).store(0, x.load(0, lanes=count) + k.constant("f32", lanes))

        return k.define(k.buffer("f32", count))(fill)

    assert body(np.int64(2), np.array([1.0, 2.0])) == body(2, [1, 2])


def scaled(factor, name="scale"):
    return k.define(*PARAMS, name=name)(lambda x, n: x.store(n, accy.exp(x[n]) * factor))


def test_equal_kernels_have_equal_fingerprints_and_the_name_counts():
    assert scaled(2).fingerprint == scaled(2).fingerprint
    assert len({scaled(2), scaled(3), scaled(2, "other"), scaled(2).with_math("fast")}) == 4


def test_compiling_never_changes_a_kernel(device):
    kernel = scaled(2)
    text = str(kernel)
    device.run(kernel, grid=1, block=1, args=[np.zeros(1, "f4"), 0])
    assert str(kernel) == text
    assert accy.parse(text).fingerprint == kernel.fingerprint
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.name = "other"


def test_a_stored_kernel_is_verified_again_when_read(tmp_path):
    path = tmp_path / "scale.accy"
    path.write_text(str(scaled(2)).replace("global<f32>", "global<i32>"))
    with refused("bad_type", r"scale\.accy:\d+:\d+: load"):
        accy.load(path)


@pytest.mark.parametrize("name", ['a"b\\c\n', "ядро 1", "ret", "%r1; }", "x" * limits.NAME_LENGTH])
def test_any_name_is_only_text(device, name):
    x = np.zeros(1, "f4")
    device.run(accy.parse(str(scaled(2, name))), grid=1, block=1, args=[x, 0])
    assert x[0] == 2


def test_the_most_parameters_are_accepted_and_one_more_is_refused(device):
    def add_up(out, *numbers):
        out[0] = sum(numbers)

    count, out = limits.KERNEL_PARAMETERS - 1, np.zeros(1, "i8")
    params = [k.buffer(accy.i64), *[k.scalar(accy.i64)] * count]
    device.run(k.define(*params)(add_up), grid=1, block=1, args=[out, *range(count)])
    assert out[0] == sum(range(count))
    with refused("limit", "parameters"):
        k.define(*params, params[-1])(add_up)


def test_a_name_past_the_limit_is_refused():
    with refused("limit", "name"):
        scaled(2, "x" * (limits.NAME_LENGTH + 1))


def nested(depth, innermost):
    def body(x, n):
        with contextlib.ExitStack() as stack:
            for _ in range(depth):
                stack.enter_context(k.when(n < 9))
            innermost(x, n)

    return k.define(*PARAMS)(body)


def test_the_deepest_nesting_is_accepted_and_one_more_leaves_no_mark(device):
    def too_deep(x, n):
        with refused("limit", "nesting"), k.loop(0, n):
            x[0] = 2
        x[0] = 1

    kernel, x = nested(limits.NESTING, too_deep), np.zeros(1, "f4")
    assert kernel == nested(limits.NESTING, lambda x, n: x.store(0, 1))
    device.run(accy.parse(str(kernel)), grid=1, block=1, args=[x, 0])
    assert x[0] == 1


def test_the_most_ops_are_accepted_and_one_more_leaves_no_mark(monkeypatch):
    monkeypatch.setattr(limits, "OPS", 5)

    @k.define(*PARAMS)
    def full(x, n):
        for _ in range(3):
            k.barrier()
        with refused("limit", "ops"):
            x[0] = 1
        with refused("limit", "ops"), k.when(True):
            k.barrier()
        k.fence()
        k.fence()
        with refused("limit", "ops"):
            k.fence()

    assert [op.name for op in full.body.walk()] == [*["barrier"] * 3, *["fence"] * 2]
    assert accy.parse(str(full)) == full


def test_static_shared_memory_has_a_limit():
    k.define()(lambda: k.shared(accy.u8, 48 * 1024).store(0, 1))
    with refused("limit", "shared memory"):
        k.define()(lambda: k.shared(accy.u8, 48 * 1024 + 1).store(0, 1))
