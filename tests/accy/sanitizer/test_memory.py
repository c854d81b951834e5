"""Bad addresses, and values that were never written."""

import numpy as np
import pytest

import accy
from accy import f32, i32
from accy import kernel as k
from tests.accy.sanitizer.support import fault, line_of, run, tid


@pytest.mark.parametrize("space", ["global", "shared", "scratch"])
@pytest.mark.parametrize("index", [-1, 64, 2**31 - 1])
@pytest.mark.parametrize("access", ["load", "store"])
def test_an_index_outside_its_buffer_is_reported(device, space, index, access):
    def body(out, x):
        cells = x if space == "global" else getattr(k, space)(i32, 64)
        at = accy.select(tid() == 9, index, tid())
        if access == "load":
            cells[tid()] = 0
            out[tid()] = cells[at]
        else:
            cells[at] = 1

    error = fault(device, body)
    assert error.kind == "out_of_bounds"
    assert "thread 9 " in str(error)


def test_a_vector_may_overhang_only_where_it_is_masked(device):
    def body(out, x, is_masked=True):
        inside = k.constant(i32, [0, 1, 2, 3]) + 4 * tid() < k.splat(k.constant(i32, 6), 4)
        mask = inside if is_masked else None
        out.store(4 * tid(), x.load(4 * tid(), lanes=4, mask=inside) + 1, mask=mask)

    assert run(device, body, block=3, size=6)[0].tolist() == [1] * 6
    error = fault(device, lambda out, x: body(out, x, False), block=2, size=6)
    assert error.kind == "out_of_bounds"
    assert "out[6]" in str(error)


def test_a_broken_promise_of_alignment_is_reported(device):
    def body(out, x):
        out[tid()] = x.load(2 * tid(), lanes=4, aligned=True)[0]

    assert fault(device, body, block=2, size=8).kind == "misaligned"


def test_a_vector_needs_its_memory_declared_with_its_alignment(device):
    def body(out, x):
        k.shared(i32, 4, align=4).store(0, k.splat(tid(), 4), aligned=True)

    assert "align=4" in str(fault(device, body, block=1))


USES = {
    "store": lambda out, value: out.store(tid(), value * 2),
    "address": lambda out, value: out.store(tid(), out[value & 1]),
    "branch": lambda out, value: k.cond(value > 0, lambda: out.store(tid(), 1)),
    "loop": lambda out, value: k.for_loop(0, value, 1, None, lambda i, _: out.store(tid(), i)),
    "atomic": lambda out, value: k.atomic("add", out, 0, value),
    "shuffle": lambda out, value: out.store(tid(), k.shuffle("xor", value, 1), mask=tid() == 62),
}


@pytest.mark.parametrize("use", USES)
def test_an_uninitialised_value_is_reported_where_it_is_used(device, use):
    def body(out, x):
        stage = k.shared(i32, 64, name="stage")
        stage.store(tid(), 1, mask=tid() < 63)
        USES[use](out, stage[tid()])

    error = fault(device, body)
    assert error.kind == "uninitialized"
    assert "stage[63]" in str(error)
    assert line_of(body, "USES[use]") in str(error)


def test_an_uninitialised_value_may_be_discarded(device):
    def body(out, x):
        cells = k.scratch(i32, 2)
        cells[0] = 5
        both = cells.load(0, lanes=2) + 1
        out[tid()] = accy.select(tid() < 64, both[0], both[1]) + cells.load(1, mask=tid() > 64)
        with k.when((tid() > 64) & (both[1] > 0)):
            out[tid()] = 0

    assert (run(device, body)[0] == 6).all()


def test_fresh_memory_is_uninitialised_and_a_copy_keeps_it_so(device):
    @k.define(k.buffer(f32), k.buffer(f32), grid=1)
    def move(out, x):
        out[tid()] = x[tid()]

    fresh, known, out = (device.alloc(f32, 4) for _ in range(3))
    device.upload(known, np.ones(4, np.float32))
    device.copy(known, fresh, 1, at=3)
    module = device.load(move)
    device.launch(module, block=3, args=[out, known])
    with pytest.raises(accy.AccyError, match=r"x\[3\]") as caught:  # noqa: PT012
        device.launch(module, block=4, args=[out, known])
        device.synchronize()
    assert caught.value.kind == "uninitialized"
