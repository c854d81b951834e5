"""What holds of every suite, and what the kernels and programs suites reach."""

import functools
import hashlib
import math
import os
import statistics
import subprocess
import sys

import numpy as np

import accy
from accy.ir import ELEMENTWISE, FORMATS, FREEDOMS, OPS, WARP, verify
from accy.tensor.transforms.tangents import TANGENTS
from properties import SUITES, Launch
from properties.programs.coverage import SCHEDULES, schedules


@functools.cache
def default_run(name):
    return [case for batch in range(SUITES[name].batches) for case in SUITES[name].cases(0, batch)]


def digest(seed, batch):
    hasher = hashlib.sha256()
    for suite in SUITES.values():
        for case in suite.cases(seed, batch):
            is_launch = isinstance(case.function, Launch)
            hasher.update(str(case.function.kernel if is_launch else case.function).encode())
            hasher.update(b"".join(x.tobytes() for each in case.inputs for x in each.arrays))
    return hasher.hexdigest()


def test_a_unit_of_work_is_the_same_in_another_process_and_differs_from_its_neighbours():
    script = "from tests.properties.test_suites import digest; print(digest(1, 300))"
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert found.strip() == digest(1, 300)
    assert found.strip() not in (digest(2, 300), digest(1, 301))


def missing(dialect, functions):
    reached = {op.name for function in functions for op in function.body.walk()}
    return {name for name, row in OPS.items() if dialect in row.dialects} - reached - ELEMENTWISE


def test_kernels_reach_every_op_that_a_user_can_write_but_print():
    kernels = [case.function.kernel for case in default_run("kernels")]
    only_in_schedules = {"fma_pairs", "load_matrix", "prefetch"}
    assert missing("kernel", kernels) == {"print", "estimate", *only_in_schedules}
    assert {var.format for each in kernels for var in each.body.params} == set(FORMATS.values())


def test_kernels_have_partial_warps_three_dimensions_and_barriers_in_loops():
    launches = [case.function for case in default_run("kernels")]
    assert any(math.prod(each.block) % WARP and min(each.block) > 1 for each in launches)
    loops = [op for each in launches for op in each.kernel.body.walk() if op.name == "while"]
    assert any(op.name == "barrier" for loop in loops for op in loop.regions[1].walk())


def test_kernels_are_valid_and_the_sanitizer_is_silent_on_them():
    for case in default_run("kernels")[:40]:
        verify(case.function.kernel)
        case.function.run(accy.device("interp"), case.inputs[0].arrays)


def test_each_back_end_matches_the_interpreter_on_generated_kernels(device):
    for case in default_run("kernels")[40:56]:
        launch, (inputs,) = case.function, case.inputs
        expected = launch.run(accy.device("interp", target=device.target), inputs.arrays)
        for found, wanted in zip(launch.run(device, inputs.arrays), expected, strict=True):
            assert bits_but_of_nans(found) == bits_but_of_nans(wanted), case.name


def bits_but_of_nans(array):
    with np.errstate(invalid="ignore"):
        is_nan = array != array
    return is_nan.tolist(), array[~is_nan].tobytes()


def test_programs_reach_every_tensor_op_format_freedom_and_transform():
    cases = default_run("programs")
    ops = [op for case in cases for op in case.function.body.walk()]
    assert missing("graph", [case.function for case in cases]) == set()
    assert {var.format for op in ops for var in op.results} == set(FORMATS.values())
    assert {freedom for case in cases for freedom in case.math} == set(FREEDOMS)
    chains = {tuple(each.transform.name for each in case.derivations) for case in cases}
    assert {(), ("grad",), ("jvp",), ("vmap",)} < chains


def test_a_longer_run_of_programs_reaches_every_scalar_op():
    wanted = {name for name in ELEMENTWISE if "graph" in OPS[name].dialects}
    for case in programs_of(batches=400):
        wanted -= {op.name for op in case.function.body.walk()}
        if not wanted:
            break
    assert wanted == set()


def test_programs_differentiate_every_op_that_has_a_rule():
    sources = [
        each.source
        for case in default_run("programs")
        for each in case.derivations
        if each.transform.name == "grad"
    ]
    assert {op.name for each in sources for op in each.body.walk()} >= set(TANGENTS)


def test_programs_are_long_and_a_tenth_are_large():
    ops = [list(case.function.body.walk()) for case in default_run("programs")]
    assert statistics.median(map(len, ops)) >= 8
    sizes = [[v.type.size for op in each for v in (*op.operands, *op.results)] for each in ops]
    assert statistics.mean(max(each, default=0) > 4096 for each in sizes) >= 0.1
    extents = {n for each in ops for op in each for var in op.operands for n in var.shape}
    assert {0, 1, 31, 32, 33} <= extents


def test_programs_reach_every_schedule_of_a_cpu_and_of_a_gpu():
    wanted, targets = set(SCHEDULES), [accy.device(name).target for name in ("cpu", "emu")]
    for case in default_run("programs"):
        for family, target in zip(("cpu", "gpu"), targets, strict=True):
            if not case.derivations and any(name.startswith(family) for name in wanted):
                wanted -= schedules(case.function, target)
    assert wanted == set()


def programs_of(batches):
    return (case for batch in range(batches) for case in SUITES["programs"].cases(0, batch))
