"""Exported text means what the program does. It is read back, and held against the reference."""

import numpy as np
import pytest

import accy
from accy.interop.stablehlo.writing import RULES, refusal, scalars
from accy.ir import OPS, Program, Type
from accy.tracing import Trace
from oracle.truth import evaluate, judge
from properties import SUITES, choose_inputs
from properties.ops import operands
from properties.ops.variants import VARIANTS

F32, I32 = accy.spec("f32", n=6), accy.spec("i32", n=6)


def read_back(program):
    pytest.importorskip("jax")
    return accy.from_stablehlo(accy.to_stablehlo(program))


def wrong_outputs(program, inputs):
    outputs = accy.compile(read_back(program), "interp").capture(inputs).outputs
    pairs = zip(evaluate(program, inputs), outputs, strict=True)
    return [at for at, pair in enumerate(pairs) if judge(*pair).failed.any()]


def test_every_graph_op_has_a_rule():
    graph_ops = {name for name, row in OPS.items() if "graph" in row.dialects}
    assert set(RULES) == graph_ops - {"constant", "custom_call"}


@pytest.mark.parametrize(
    ("function", "format", "words"),
    [
        (lambda x: accy.add(x, x, rounding="down"), "f32", "rounding.*add.*down"),
        (lambda x: accy.scan(lambda c: accy.sqrt(c, rounding="up"), x, length=2), "f16", "sqrt"),
        (lambda x: accy.custom_call("mine", 1, [x], x.spec), "f32", "custom_call"),
    ],
)
def test_what_cannot_be_said_is_refused_by_name_and_line(function, format, words):
    program = accy.trace(function, accy.spec(format, n=2))
    with pytest.raises(accy.AccyError, match=rf"test_export.py:\d+: .*{words}") as caught:
        accy.to_stablehlo(program)
    assert caught.value.kind == "unsupported"


def test_only_a_program_is_taken():
    with pytest.raises(accy.AccyError, match=r"accy\.trace"):
        accy.to_stablehlo(abs)


@pytest.mark.extras
def test_names_stay_text():
    name = 'é"} \\ """ // \n'

    def function(tree):
        return tree[name] + 1

    function.__name__ = name
    program = accy.trace(function, {name: accy.spec("f32", {name: 2})})
    assert accy.to_stablehlo(program).isascii()
    assert accy.compile(read_back(program), "interp")(np.ones(2, np.float32)).tolist() == [2, 2]


@pytest.mark.extras
@pytest.mark.parametrize("format", accy.ir.FORMATS.values(), ids=str)
def test_constants_keep_every_bit(format):
    (column,) = operands.sample(np.random.default_rng(0), [format], 40)
    arrays = column, column[:0], *(np.full(2, x) for x in column)
    program = accy.trace(lambda: [accy.constant(x, "n") for x in arrays])
    assert [x.lo.tobytes() for x in evaluate(read_back(program), [])] == [
        x.tobytes() for x in arrays
    ]


def composed(variant):
    """Whether it takes more than one op of StableHLO's. In f64, `log2` is not faithful."""
    if variant.op == "convert":
        return variant.attrs.get("saturate") or not variant.attrs["to"].is_float
    if variant.op not in RULES or (variant.op, variant.format) == ("log2", accy.f64):
        return False
    return getattr(RULES[variant.op], "func", None) is not scalars._plain


@pytest.mark.extras
@pytest.mark.parametrize("format", ["i1", "i8", "u16", "i64", "f8e4m3", "bf16", "f32", "f64"])
def test_composed_scalar_ops_are_right_at_the_edges(format):
    format, rng = accy.ir.as_format(format), np.random.default_rng(0)
    variants = [each for each in VARIANTS if each.format is format and composed(each)]
    variants = [each for each in variants if each.rounding == "nearest_even"]
    edges, others = (f(rng, [format] * 3, 600) for f in (operands.crossed_edges, operands.sample))
    inputs = [np.concatenate(pair) for pair in zip(edges, others, strict=True)]
    with Trace("graph") as trace:
        params = [trace.parameter(Type(format, x.shape)) for x in inputs]
        outputs = {each.cell(): each.emit(trace, params[: len(each.formats)]) for each in variants}
    program = Program.of("edges", trace.finish(list(outputs.values())))
    assert [list(outputs)[at] for at in wrong_outputs(program, inputs)] == []


@pytest.mark.extras
@pytest.mark.parametrize("format", [accy.f16, accy.f32, accy.f64], ids=str)
def test_fma_rounds_once_where_terms_cancel_tie_or_underflow(format):
    rng, formats = np.random.default_rng(0), [format] * 3
    parts = (draw(rng, formats, 20_000) for draw in (operands.crossed_edges, operands.troublesome))
    inputs = list(map(np.concatenate, zip(*parts, strict=True)))
    program = accy.trace(lambda *xs: accy.fma(*xs), *[accy.spec(format, n=inputs[0].size)] * 3)
    assert wrong_outputs(program, inputs) == []


@pytest.mark.extras
def test_nothing_is_left_to_what_stablehlo_leaves_open():
    """accy's importer settles these as the contract does, so a round trip alone cannot tell."""

    open_cases = {
        "div": lambda op, x, y: y.lo == 0,
        "rem": lambda op, x, y: (y.lo == 0) | ((x.lo == -(2**31)) & (y.lo == -1)),
        "shl": lambda op, x, amount: amount.lo.view(np.uint32) >= 32,
        "convert": lambda op, x: x.format.is_float & ~(np.abs(x.lo) < 2.0**31),
    }
    program = accy.trace(
        lambda a, b, x: (accy.div(a, b), accy.rem(a, b), a << b, x.astype("i32")), I32, I32, F32
    )
    a, b = np.array([[7, -(2**31), 7, 7, -7, 0], [0, -1, 32, -5, 2, 0]], np.int32)
    inputs = [a, b, np.array([np.nan, np.inf, -np.inf, 2**31, -(2**31), -1.5], np.float32)]
    found = evaluate(read_back(program), inputs, open_cases=open_cases)
    for settled, expected in zip(found, evaluate(program, inputs), strict=True):
        assert settled.lo.tolist() == settled.hi.tolist() == expected.lo.tolist()


@pytest.mark.extras
def test_an_init_is_kept_out_of_a_reduction_and_duplicates_out_of_a_scatter():
    def function(x, ids):
        return x.reduce("add", 5, "n"), x.rename(n="m").scatter(ids, x, "m")

    program = accy.trace(function, I32, I32)
    inputs = [np.arange(1, 7, dtype=np.int32), np.array([2, 2, -1, 0, 2, 6], np.int32)]
    back = read_back(program)
    ops = {op.attrs.get("op"): op for op in back.body.ops}
    probed = ops["add"].operands[1], ops["replace"].operands[2]
    body = accy.ir.Region(back.body.params, back.body.ops, probed)
    init, places = (x.lo.ravel() for x in evaluate(Program.of("probed", body), inputs))
    assert init == 0
    assert [place for place in places if 0 <= place < 6] == [0, 2]
    assert wrong_outputs(program, inputs) == []


@pytest.mark.extras
def test_loops_and_branches_keep_their_meaning():
    def function(x, limit):
        total, trail = accy.scan(lambda c, row: (c * 2 + row, c), 1, x, axis="n", reverse=True)
        halved = accy.iterate(lambda c: (c >> 1, c > limit), x, max_steps=3)
        grown = accy.while_loop(lambda c: c.max() < 9, lambda c: c + 4, x & 7)
        return total, trail, halved, accy.cond(limit > 0, lambda: grown, lambda: x.cumsum("n"))

    program = accy.trace(function, I32, accy.spec("i32"))
    for inputs in choose_inputs(program, kinds=["scaled", "random", "negative_zero"]):
        assert wrong_outputs(program, inputs.arrays) == []


@pytest.mark.extras
@pytest.mark.parametrize(
    "batch", [0, 3, *(pytest.param(batch, marks=pytest.mark.slow) for batch in range(4, 24))]
)
def test_generated_programs_keep_their_meaning(batch):
    cases = list(SUITES["programs"].cases(0, batch))
    cases = [case for case in cases if not any(map(refusal, case.function.body.walk()))]
    assert cases
    for case in cases:
        assert wrong_outputs(case.function, case.inputs[0].arrays) == []
