"""The emitter hides from ptxas what ptxas 13.0 folds wrongly, and nothing else."""

import re

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.backends.ptx import BACKEND, assemble
from accy.ir import INTEGERS, TARGETS, f32, i32, i64
from accy.passes.lowering import lower
from properties import SUITES
from properties.ops.idioms import IDIOMS, Setting

SM_90 = TARGETS["sm_90"]
LEAST, GREATEST = i32.min, i32.max
RESULT, OPERAND = "result", "operand"

# For each idiom in i32: x, y, the right result, and the instruction whose result or operand must
# be hidden. The constants are those of `kernel_of`.
EXPECTED = {
    "abs is negative": (LEAST, 0, 1, "abs.s32", RESULT),
    "modulo of abs": (LEAST, 0, 5, "abs.s32", RESULT),
    "signed quotient": (LEAST, 0, -107_374_182, "abs.s32", RESULT),
    "negated abs": (32, 0, 1, "abs.s32", RESULT),
    "clamp in two orders": (-5, 0, -5, "min.s32", OPERAND),
    "clamp by selection": (-5, 0, -5, "min.s32", OPERAND),
    "clamp the other way": (-5, 0, -5, "max.u32", OPERAND),
    "shifted sign, unsigned": (0, 0, 0, "shr.s32", OPERAND),
    "shifted sign": (0, 0, 1, "shr.s32", OPERAND),
    "maximum of a negation": (9, -20, -9, "neg.s32", RESULT),
    "minimum of a negation": (9, 20, -9, "min.s32", OPERAND),
    "low bits of a square": (1, 0, 0, "mul.lo.s32", OPERAND),
    "high bits of a square": (1, 0, 0, "mul.lo.s32", OPERAND),
    "mask against zero": (1, 0, 1, "setp.ge.u32", OPERAND),
    "complement of a known value": (20, 0, -90, "xor.b32", OPERAND),
    "sum of high products": (1, 32, 1 + 31 * 23, "mul.hi.u32", RESULT),
    "signed, then unsigned": (-1, 4, 45, "setp.gt.u32", OPERAND),
    "late negation": (0, 0, -GREATEST, "neg.s32", OPERAND),
    "negated low product": (1, 0, 2**29, "sub.u32", RESULT),
    "one or all ones": (0, 0, -1, "mov.b32", OPERAND),
}


def kernel_of(idiom, format=i32):
    setting = Setting(format, small=20, shift=3, negative=-0x4482002E, is_kernel=True)

    @k.define(k.buffer(format), grid=1, block=1)
    def kernel(x):
        x[2] = idiom(setting, x[0], x[1]).astype(format)

    return kernel


def hidden(text):
    """The instructions with a result or an operand that passes through the zero in memory."""
    zeros = set(re.findall(r"ld\.const\.\w+ (%\w+)", text))
    lines = [
        (opcode, *operands.split(", "))
        for opcode, operands in re.findall(r"^\t([a-z][\w.]*) (.*);", text, re.M)
    ]
    hiding = [line for line in lines if zeros & set(line[2:])]
    before, after = {line[-1] for line in hiding}, {line[1] for line in hiding}
    return {(line[0], RESULT) for line in lines if line[1] in before} | {
        (line[0], OPERAND) for line in lines if after & set(line[2:])
    }


@pytest.mark.parametrize("name", IDIOMS)
def test_each_idiom_is_hidden_from_the_assembler_and_keeps_its_value(name):
    x, y, expected, *where = EXPECTED[name]
    code = lower(kernel_of(IDIOMS[name]), SM_90, BACKEND)
    assert tuple(where) in hidden(code.text)
    array = np.array([x, y, 0], np.int32)
    accy.device("emu").run(code, args=[array])
    assert array[2] == expected
    assemble(code.text, SM_90)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("abs is negative", ("abs.s64", RESULT)),
        ("clamp in two orders", ("min.s64", OPERAND)),
        ("complement of a known value", ("xor.b64", OPERAND)),
        ("one or all ones", ("mov.b64", OPERAND)),
    ],
)
def test_so_are_those_that_go_wrong_in_64_bits(name, where):
    text = lower(kernel_of(IDIOMS[name], i64), SM_90, BACKEND).text
    assert where in hidden(text)
    assemble(text, SM_90)


@pytest.mark.parametrize("format", [each for each in INTEGERS if each.is_signed], ids=str)
def test_the_absolute_value_of_the_least_integer_wraps(format):
    program = accy.trace(lambda x: (abs(x), abs(x) < 0, abs(x) % 7), accy.spec(format, n=1))
    results = accy.compile(program, accy.device("emu"))(np.array([format.min], format.dtype))
    assert [np.asarray(each).item() for each in results] == [format.min, True, format.min % 7]


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (lambda x: x.sum("col"), [accy.spec(f32, row=999, col=1001)]),
        (lambda x: x.sum("row"), [accy.spec(f32, row=999, col=1001)]),
        (lambda x: x.max("col"), [accy.spec(i32, row=64, col=1024)]),
        (lambda x: x.transpose("col", "row"), [accy.spec(f32, row=999, col=1001)]),
        (lambda x, y: x + y, [accy.spec(f32, batch=7, row=99, col=101), accy.spec(f32, row=99)]),
        (lambda x: x.cumsum("n"), [accy.spec(f32, n=1 << 20)]),
        (accy.exp, [accy.spec(f32, n=1000)]),
    ],
)
def test_index_arithmetic_is_left_alone(function, specs):
    executable = accy.compile(accy.trace(function, *specs), accy.device("emu"))
    assert not any(".const" in launch.code for launch in executable.kernels)


def test_a_default_run_of_the_ops_suite_judges_the_idioms_on_telling_inputs():
    suite = SUITES["ops"]
    cases = [case for case in suite.cases(0, suite.batches - 1) if "_i32_" in case.name]
    assert sum(len(case.function.outputs) for case in cases) == 2 * len(IDIOMS)
    for case in cases:
        (inputs,) = case.inputs
        assert {LEAST, -1, 0} <= set(inputs.arrays[0].tolist())
        assert oracle.check(case.function, on=["emu"], inputs=inputs.arrays).ok
