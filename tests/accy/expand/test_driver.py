"""What `expand` leaves alone, what it shares, and the atomics that it builds."""

from collections import Counter

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.expand import expand, is_core
from accy.expand.rules import PLAIN
from accy.ir import SCALAR_OPS, TARGETS, Op, Type, Var, f16, f32, verify
from tests.accy.expand.running import nothing_native, same

TARGET = TARGETS["sm_80"]


def names(kernel):
    return Counter(op.name for op in kernel.body.walk())


def test_every_float_op_outside_the_core_has_a_rule():
    x = Var(Type(f32))
    on_floats = [name for name, row in SCALAR_OPS.items() if f32 in row.formats]
    assert set(PLAIN) == {name for name in on_floats if not is_core(Op(name, (x,), (x,), {}))}


def test_a_kernel_with_nothing_to_expand_is_returned_as_it_is():
    @k.define(k.buffer(f32))
    def kernel(x):
        x[0] = accy.exp(x[0] + 1)

    assert expand(kernel, TARGET, lambda op, target: op.name == "exp") is kernel


def test_an_expansion_uses_the_native_conversions():
    @k.define(k.buffer(f16))
    def kernel(x):
        x[0] = x[0] + x[1]

    found = names(expand(kernel, TARGET, lambda op, target: op.name == "convert"))
    assert found - names(kernel) == {"convert": 3}


def test_expanded_ops_keep_the_line_of_their_source():
    @k.define(k.buffer(f32))
    def kernel(x):
        x[0] = accy.sin(x[0])

    (source,) = {op.source for op in kernel.body.walk()}
    assert {op.source for op in expand(kernel, TARGET, nothing_native).body.walk()} == {source}


def test_constants_are_shared_across_regions_and_other_values_do_not_escape():
    def constants(repeats):
        @k.define(k.buffer(f16))
        def kernel(x):
            value, index = x[0], k.thread_id()
            for _ in range(repeats):
                with k.when(index == index):
                    x[index] = accy.tanh(value)

        expanded = expand(kernel, TARGET, nothing_native)
        verify(expanded)
        return names(expanded)["constant"]

    assert constants(3) == constants(1)


def test_expanding_does_not_change_the_kernel():
    @k.define(k.buffer(f16))
    def kernel(x):
        x[0] = k.for_loop(0, 3, 1, x[0], lambda i, value: accy.exp(value))

    before = str(kernel)
    verify(expand(kernel, TARGET, nothing_native))
    assert str(kernel) == before


def updated(device, kind, start, operands):
    format = accy.ir.as_format(operands.dtype)

    @k.define(*[k.buffer(format)] * 3)
    def update(cell, before, operands):
        before[k.global_id()] = k.atomic(kind, cell, 0, operands[k.global_id()])

    cell, before = np.array([start], format.dtype), np.zeros_like(operands)
    expanded = expand(update, device.target, nothing_native)
    assert all(map(is_core, expanded.body.walk()))
    device.run(expanded, grid=2, block=operands.size // 2, args=[cell, before, operands])
    return cell, before


@pytest.mark.parametrize("format", [accy.i16, accy.u16, f16, accy.bf16, f32, accy.f64], ids=str)
def test_a_swap_loop_loses_no_update(device, format):
    cell, before = updated(device, "add", 0, np.ones(80, format.dtype))
    assert cell.tolist() == [80]
    assert sorted(before.tolist()) == list(range(80))


@pytest.mark.parametrize(
    ("kind", "format", "start", "operands", "expected"),
    [
        ("min", f32, 1, [0.0, -0.0, 2, 0.0], -0.0),
        ("max", f32, -0.0, [0.0, -0.0, -2, -0.0], 0.0),
        ("max", f16, 1, [3, np.nan, 2, 5], np.nan),
        ("add", f32, np.nan, [1, 2], np.nan),
        ("exchange", f16, np.nan, [7, 7], 7),
        ("min", accy.i16, 0, [3, -5, 2, 1], -5),
        ("and", accy.u16, 15, [7, 14], 6),
        ("or", accy.u16, 1, [4, 32768], 32773),
        ("xor", accy.i16, 1, [3, 6], 4),
    ],
)
def test_a_swap_loop_means_what_its_op_does(device, kind, format, start, operands, expected):
    cell, _ = updated(device, kind, start, np.array(operands, format.dtype))
    assert same(cell, [expected]).all()
