"""Every legal execution of a generated program lands inside its enclosure."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from accy.ir import FREEDOMS
from oracle.truth import Enclosure, evaluate
from oracle.truth.enclosure import meet
from properties import SUITES
from tests.oracle.truth.executions import Execution, NotModelledError

MOST_WORK = 1500
PROGRAMS = 60


def work(op):
    size = max([var.type.size for var in (*op.operands, *op.results)])
    if op.name in ("dot", "cumsum"):
        return size * op.operands[0].shape[op.attrs.get("axis", -1)]
    inner = sum(work(each) for region in op.regions for each in region.ops)
    return size + inner * (5 * size if op.name == "iterate" else 5)


def small_cases(seed):
    cases = (case for batch in itertools.count() for case in SUITES["programs"].cases(seed, batch))
    return (case for case in cases if sum(map(work, case.function.body.ops)) <= MOST_WORK)


def escapes(case, granted, taken, rng):
    """For each output of each execution, whether it leaves the enclosure under `granted`."""
    for inputs in case.inputs:
        enclosures = evaluate(case.function.with_math(granted), inputs.arrays)
        with contextlib.suppress(NotModelledError):
            results = Execution(taken, rng)(case.function, inputs.arrays)
            for enclosure, result in zip(enclosures, results, strict=True):
                yield not meet(enclosure, Enclosure.of(np.asarray(result))).all()


def test_random_legal_executions_land_inside_the_enclosure():
    rng, count = random.Random(0), 0
    for case in itertools.islice(small_cases(seed=0), PROGRAMS):
        for freedoms in ((), rng.sample(FREEDOMS, rng.randint(1, len(FREEDOMS)))):
            found = list(escapes(case, freedoms, freedoms, rng))
            assert not any(found), f"{case.name} under {freedoms}"
            count += len(found)
    assert count > 8 * PROGRAMS


@pytest.mark.parametrize("freedom", ["contract", "reciprocal", "approx", "flush", "excess", "tf32"])
def test_executions_that_take_a_freedom_leave_the_strict_enclosure(freedom):
    rng, cases = random.Random(0), itertools.islice(small_cases(seed=0), 10 * PROGRAMS)
    assert any(any(escapes(case, (), [freedom], rng)) for case in cases)
