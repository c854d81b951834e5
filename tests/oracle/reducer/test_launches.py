import itertools
import math
import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from oracle import Launch
from oracle.reducer import count_ops, reduce
from properties import SUITES
from tests.oracle.reducer.support import UNTIMED, finding, having, miscompiling, names_in, ops_of

SPEC = accy.spec(accy.f32, n=128)
INPUTS = np.zeros(128, np.float32), np.arange(128, dtype=np.float32)


@k.define(k.buffer(accy.f32), k.buffer(accy.f32, 128), k.scalar(accy.u32))
def busy(out, x, n):
    i = k.global_id("x")
    with k.when(i < n):
        total = k.for_loop(0, 9, 1, x[i], lambda _, total: total * 0.5 + x[127 - i])
        count = k.while_loop(lambda count: count < 5, lambda count: count + 1, i)
        out[i] = accy.floor(total) * count.astype(accy.f32)


@k.define(k.buffer(accy.f32), k.buffer(accy.f32))
def racy(out, x):
    i = k.thread_id("x")
    stage = k.shared(accy.f32, 128)
    stage[i] = accy.sqrt(x[i] * 3)
    k.barrier()
    stage[i] = stage[127 - i] + 1
    k.barrier()
    out[i] = stage[i]


BUSY = Launch(busy, grid=2, block=64, args=[SPEC, SPEC, 100], outputs=[0])


def test_branches_loops_threads_and_parameters_go():
    reduced = reduce(BUSY, INPUTS, having("floor"), budget=UNTIMED)
    launch = reduced.function
    assert names_in(launch) == ["floor", "store"]
    assert (launch.grid, launch.block) == ((1, 1, 1), (1, 1, 1))
    assert [x.tolist() for x in reduced.inputs] == [[0.0]]


def test_threads_that_matter_stay():
    def two_warps(launch, inputs):
        return launch.block[0] > 32 and having("store")(launch, inputs)

    launch = reduce(BUSY, INPUTS, two_warps, budget=UNTIMED).function
    assert (launch.grid, launch.block) == ((1, 1, 1), (33, 1, 1))


def test_the_predicate_sees_only_launches_that_the_sanitizer_accepts():
    interpreter, refusals = accy.device("interp"), []

    def still_fails(launch, inputs):
        try:
            launch.run(interpreter, inputs)
        except accy.AccyError as error:
            refusals.append(error)
        return launch.block[0] > 1 and having("while", "load", "store")(launch, inputs)

    assert reduce(BUSY, INPUTS, still_fails, budget=UNTIMED).attempts > 10
    assert not refusals


def test_a_race_stays_the_same_race():
    launch = Launch(racy, grid=1, block=128, args=[SPEC, SPEC])
    line = [op.source for op in ops_of(launch) if op.name == "store"][1]
    reduced = reduce(launch, INPUTS, finding("race", "interp"), budget=UNTIMED)
    assert "sqrt" not in names_in(reduced.function)
    assert reduced.function.block == (2, 1, 1)
    with pytest.raises(accy.AccyError) as refusal:
        reduced.function.run(accy.device("interp"), reduced.inputs)
    assert set(re.findall(r"\w+\.py:\d+", str(refusal.value))) == {str(line)}


def test_a_kernel_that_is_wrong_by_its_reference_keeps_its_code():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32))
    def double(out, x):
        i = k.thread_id("x")
        out[i] = x[i] * x[i]

    twice = accy.trace(lambda x: x + x, SPEC)
    launch = Launch(double, grid=1, block=128, args=[SPEC, SPEC], outputs=[0], reference=twice)
    reduced = reduce(launch, INPUTS, finding("wrong_value", "interp"), budget=UNTIMED)
    assert reduced.function is launch
    assert reduced.inputs[1][reduced.inputs[1] != 0].tolist() == [1.0]


def test_generated_kernels_come_down_to_the_wrong_instruction():
    still_fails = finding("wrong_value", miscompiling("emu", r"\bxor\.b32", "or.b32"))
    cases = (case for batch in range(4) for case in SUITES["kernels"].cases(0, batch))
    pairs = ((case.function, case.inputs[0].arrays) for case in cases)
    sizes = []
    for launch, inputs in itertools.islice((pair for pair in pairs if still_fails(*pair)), 2):
        reduced = reduce(launch, inputs, still_fails, budget=UNTIMED)
        assert still_fails(reduced.function, reduced.inputs)
        assert math.prod(reduced.function.grid) == 1
        sizes.append(count_ops(reduced.function))
    assert len(sizes) == 2
    assert max(sizes) <= 3
