import numpy as np

import accy
from accy import kernel as k
from accy.ir import verify
from accy.tracing import prune, rewrite, share
from properties.generation import generate
from properties.kernels import kernel_cases
from properties.programs import programs
from tests.accy.kernel.running import refused

define = k.define(k.buffer(accy.f32), k.scalar(accy.f32), name="kernel", grid=1, block=1)


def names(function):
    return [op.name for op in function.body.walk() if op.name != "constant"]


def test_a_rule_that_keeps_every_op_gives_the_same_text_with_its_lines():
    kernels = [case.function.kernel for case in generate(kernel_cases, 4, "rewrite")]
    for function in (*kernels, *generate(programs, 20, "rewrite")):
        assert str(rewrite(function, lambda trace, op: None)) == str(function)
        verify(prune(share(function)))


def test_a_rule_reaches_ops_at_any_depth():
    @define
    def kernel(out, x):
        out[0] = k.for_loop(0, 3, 1, x, lambda _, total: total + x)

    def multiply(trace, op):
        return trace.emit("mul", *op.operands) if op.name == "add" else None

    out = np.zeros(1, "f4")
    accy.device("interp").run(rewrite(kernel, multiply), args=[out, 3])
    assert out[0] == 81


def test_pruning_drops_unused_arithmetic_and_keeps_effects():
    @define
    def kernel(out, x):
        with k.when(x > 0):
            accy.exp(x * x)
            k.atomic("add", out, 0, -x)

    assert names(prune(kernel)) == ["gt", "if", "neg", "atomic"]


def test_sharing_merges_pure_twins_in_scope_and_never_loads():
    @define
    def kernel(out, x):
        with k.when(x > 0):
            out[0] = -x
        out[0] = out[0] * -x
        with k.when(x > 0):
            out[0] = out[0] * -x

    after_first_branch = ["load", "neg", "mul", "store", "if", "load", "mul", "store"]
    assert names(share(kernel)) == ["gt", "if", "neg", "store", *after_first_branch]


def test_sharing_tells_the_zeros_apart():
    kernel = share(define(lambda out, x: out.store(0, (x + 0.0) * (x + -0.0))))
    assert names(kernel) == ["add", "add", "mul", "store"]


def test_the_values_of_a_refused_step_cannot_be_used():
    @define
    def kernel(out, x):
        with refused("format_mismatch"), k.when(True):
            doubled = x * 2
            out[0] = k.thread_id()
        with refused("escaped_value"):
            out[0] = doubled

    assert kernel.body.ops == ()
