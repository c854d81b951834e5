"""Small programs that several tests of the compiler use, and how to hold one to the reference."""

import numpy as np

import accy
from oracle.truth import evaluate, judge
from properties import choose_inputs


def floats(**axes):
    return accy.spec(accy.f32, **axes)


def softmax(x, axis="col"):
    e = accy.exp(x - x.max(axis))
    return e / e.sum(axis)


def layer_norm(x, scale, shift):
    centred = x - x.mean("col")
    return centred * accy.rsqrt((centred * centred).mean("col") + 1e-5) * scale + shift


def product(a, b):
    return a.contract(b, "k")


def schedules(executable):
    return [launch.schedule for launch in executable.kernels]


def assert_right(executable, kinds=("scaled", "small_integers")):
    """Every output is inside its enclosure, and some kind of input decides each one."""
    program = executable.program
    is_decided = np.zeros(len(program.outputs), bool)
    for given in choose_inputs(program, kinds=kinds):
        outputs = executable.capture(given.arrays).outputs
        judgements = list(map(judge, evaluate(program, given.arrays), outputs))
        assert [int(each.failed.sum()) for each in judgements] == [0] * len(outputs), given.kind
        is_decided |= [each.passed.all() for each in judgements]
    assert is_decided.all()


def compiled_right(device, fn, *specs, math="strict", **options):
    executable = accy.compile(accy.trace(fn, *specs), device, math=math)
    assert_right(executable, **options)
    return executable
