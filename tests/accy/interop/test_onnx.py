"""Models pass ONNX's checker, and mean what the program does on ONNX's own reference evaluator."""

import numpy as np
import pytest

import accy
from accy.interop.onnx import RULES, refusal
from accy.ir import OPS, SCALAR_OPS, Program, Type
from accy.tensor.indexing import gather
from accy.tensor.positional import emit, nodes, reshape, vars_of
from accy.tensor.reductions import extreme
from accy.tensor.windows import Window, slide
from accy.tracing import Trace
from oracle.executors.onnxruntime import OnnxRuntime, deviations
from oracle.truth import evaluate, judge
from properties import SUITES, choose_inputs
from properties.ops import operands
from properties.ops.variants import VARIANTS

F32, I32 = accy.spec("f32", n=6), accy.spec("i32", n=6)


def checked(program):
    onnx = pytest.importorskip("onnx")
    model = accy.to_onnx(program)
    onnx.checker.check_model(model, full_check=True)
    return model


def op_types(function, *specs, math="fast"):
    return [node.op_type for node in checked(accy.trace(function, *specs, math=math)).graph.node]


def elementary_ops():
    """NumPy's errors depend on the processor, except in `longdouble`, where it calls libm."""
    from onnx.reference.op_run import OpRun

    def op(name, function):
        def run(self, *xs):
            return (function(*(x.astype(np.longdouble) for x in xs)).astype(xs[0].dtype),)

        return type(name, (OpRun,), {"op_domain": "", "_run": run})

    names = {"Atan": "arctan", "Pow": "power"}
    every = "Atan", "Cos", "Exp", "Log", "Pow", "Sin", "Tan", "Tanh"
    return [op(name, getattr(np, names.get(name, name.lower()))) for name in every]


def on_the_reference(program, inputs):
    model = checked(program)
    from onnx.reference import ReferenceEvaluator

    feeds = {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(model, new_ops=elementary_ops())
        return [np.asarray(x) for x in evaluator.run(None, feeds)]


def on_the_runtime(program, inputs):
    checked(program)
    return OnnxRuntime().run(program, inputs)


def wrong_outputs(program, inputs, run=on_the_reference):
    outputs = run(program, inputs)
    ulps = {**deviations.ULPS, "atan2": 4}
    allowed = evaluate(program, inputs, ulps=ulps, open_cases=deviations.OPEN_CASES)
    pairs = zip(allowed, outputs, strict=True)
    return [at for at, pair in enumerate(pairs) if judge(*pair).failed.any()]


def test_every_graph_op_has_a_rule():
    graph_ops = {name for name, row in OPS.items() if "graph" in row.dialects}
    assert set(RULES) == graph_ops - {"constant", "custom_call"}


def test_without_onnx_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    with pytest.raises(accy.AccyError, match=r"pip install '\.\[onnx\]'"):
        accy.to_onnx(accy.trace(abs, F32))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: accy.add(x, x, rounding="down"), "ONNX.*rounding.*add.*down"),
        (lambda x: accy.custom_call("mine", 1, [x], x.spec), "ONNX.*custom_call"),
    ],
)
def test_what_cannot_be_said_is_refused_by_name_and_line(function, words):
    with pytest.raises(accy.AccyError, match=rf"test_onnx.py:\d+: {words}") as caught:
        checked(accy.trace(function, F32))
    assert caught.value.kind == "unsupported"


@pytest.mark.extras
def test_names_are_kept_and_never_collide():
    def function(result, v0, c0, tree):
        return result + v0 + 2

    name = 'é"} \n\ud800'
    program = accy.trace(function, F32, F32, F32, {name: F32})
    graph = checked(program).graph
    assert [port.name for port in graph.input][:3] == ["result", "v0", "c0"]
    assert "é" in graph.input[3].name
    assert [port.name for port in graph.output] == ["result_"]
    assert on_the_runtime(program, [np.ones(6, np.float32)] * 4)[0].tolist() == [4] * 6


@pytest.mark.extras
def test_an_output_may_be_an_input_a_constant_or_repeated():
    def function(x):
        y = x + 1
        return x, y, y, accy.constant(np.arange(3, dtype=np.int32), "m")

    program = accy.trace(function, I32)
    assert wrong_outputs(program, [np.arange(6, dtype=np.int32)], on_the_runtime) == []


@pytest.mark.extras
def test_a_layer_is_written_with_the_ops_that_people_would_use():
    def layer(x, w, b):
        y = x.contract(w, "k") + b
        e = accy.exp(y - y.max("n"))
        return e / e.sum("n")

    specs = accy.spec("f32", m=8, k=4), accy.spec("f32", k=4, n=6), F32
    assert op_types(layer, *specs) == ["MatMul", "Add", "Softmax"]
    assert op_types(layer, *specs, math="strict")[-1] == "Div"
    assert op_types(lambda x: x.cumsum("n").sum(), F32) == ["CumSum", "ReduceSum"]


@pytest.mark.extras
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (e := accy.exp(x - x.max("m"))) / e.sum("n"),
        lambda x: (e := accy.exp(x - x.min("n"))) / e.sum("n"),
        lambda x: (e := accy.exp(x - x.max("n"))) / e.reduce("add", 1, "n"),
        lambda x: (e := accy.exp(x - x.max("n"))) / e.sum("n").rename(m="n"),
        lambda x: accy.exp(x - x.max("n")) / x.sum("n"),
    ],
)
def test_what_only_resembles_a_softmax_is_not_one(function):
    assert "Softmax" not in op_types(function, accy.spec("f32", m=4, n=4))


@pytest.mark.extras
def test_a_repeated_constant_is_stored_once():
    program = accy.trace(
        lambda x: x * 2 + accy.full(accy.f32, 3.0, n=2**30), accy.spec("f32", n=2**30)
    )
    assert checked(program).ByteSize() < 1000


@pytest.mark.extras
@pytest.mark.parametrize("format", accy.ir.FORMATS.values(), ids=str)
def test_scalar_ops_are_right_at_the_edges(format):
    rng = np.random.default_rng(0)
    variants = [each for each in VARIANTS if each.format is format and each.op in RULES]
    variants = [each for each in variants if set(each.formats) == {format}]
    # This is a single op, which the evaluator computes with too little precision.
    variants = [each for each in variants if each.op != "erf"]
    variants = [each for each in variants if each.rounding == "nearest_even"]
    edges, others = (f(rng, [format] * 3, 200) for f in (operands.crossed_edges, operands.sample))
    inputs = [np.concatenate(pair) for pair in zip(edges, others, strict=True)]
    with Trace("graph") as trace:
        params = [trace.parameter(Type(format, x.shape)) for x in inputs]
        outputs = {each.cell(): each.emit(trace, params[: len(each.formats)]) for each in variants}
    program = Program.of("edges", trace.finish(list(outputs.values())))
    assert [list(outputs)[at] for at in wrong_outputs(program, inputs)] == []


@pytest.mark.extras
@pytest.mark.parametrize("format", ["u8", "i32", "i64", "u64"])
def test_sums_and_products_of_integers_wrap(format):
    format = accy.ir.as_format(format)
    x = np.array([format.max, format.max - 2, 3, 5, format.max // 3, 7], format.dtype)
    program = accy.trace(lambda x: (x.sum(), x.reduce("mul", 1, "n")), accy.spec(format, n=6))
    assert wrong_outputs(program, [x], on_the_runtime) == []


@pytest.mark.extras
@pytest.mark.parametrize("format", [np.float16, np.float32, np.float64])
def test_an_op_that_is_no_select_keeps_a_negative_zero_on_the_runtime(format):
    def function(a, b, c):
        return accy.fmin(a, c), accy.fmax(c, a), accy.fma(a, b, c)

    tiny = np.finfo(format).smallest_subnormal
    rows = [[-0.0, np.nan, -0.0, -tiny], [1, 1, 1, tiny], [np.nan, -0.0, -0.0, 0]]
    program = accy.trace(function, *[accy.spec(format, n=4)] * 3)
    assert wrong_outputs(program, list(np.array(rows, format)), on_the_runtime) == []


@pytest.mark.extras
@pytest.mark.parametrize("at", range(6))
def test_an_extreme_keeps_a_nan_wherever_it_is(at):
    x = np.arange(6, dtype=np.float32)
    x[at] = np.nan
    program = accy.trace(lambda x: (x.max(), x.min(), x.argmax("n")), F32)
    assert wrong_outputs(program, [x], on_the_runtime) == []


@pytest.mark.extras
@pytest.mark.parametrize("format", ["i1", "i32", "f32", "f8e5m2"])
def test_scatters_drop_and_gathers_clamp_what_is_out_of_range(format):
    format = accy.ir.as_format(format)
    names = [name for name in accy.ir.graph_ops.COMBINERS if format in SCALAR_OPS[name].formats]
    with Trace("graph") as trace:
        x, updates, ids = nodes(trace.parameter(Type(f, (6,))) for f in (format, format, accy.i32))
        ys = [emit("scatter", x, updates, ids, axes=(0,), op=op) for op in ("replace", *names)]
        program = Program.of("all", trace.finish(vars_of([*ys, gather(x, ids)])))
    odd = np.nan if format.is_float else 2
    numbers = [1, 0, 2, 3, 1, -odd], [0, odd, 3, 1, 2, 3]
    inputs = [*np.array(numbers).astype(format.dtype), np.array([2, 2, -1, 0, 2, 6], np.int32)]
    run = on_the_reference if format.is_narrow else on_the_runtime
    assert wrong_outputs(program, inputs, run) == []


@pytest.mark.extras
def test_loops_and_branches_keep_their_meaning():
    def function(x, limit):
        total, trail = accy.scan(lambda c, row: (c * 2 + row, c), 1, x, axis="n", reverse=True)
        halved = accy.iterate(lambda c: (c >> 1, c > limit), x, max_steps=3)
        grown = accy.while_loop(lambda c: c.max() < 9, lambda c: c + 4, x & 7)
        return total, trail, halved, accy.cond(limit > 0, lambda: grown, lambda: x.cumsum("n"))

    program = accy.trace(function, I32, accy.spec("i32"))
    for inputs in choose_inputs(program, kinds=["scaled", "random", "negative_zero"]):
        assert wrong_outputs(program, inputs.arrays, on_the_runtime) == []


@pytest.mark.extras
@pytest.mark.parametrize(
    "batch", [0, 1, 2, 3, *(pytest.param(batch, marks=pytest.mark.slow) for batch in range(4, 24))]
)
def test_generated_programs_pass_the_checker(batch):
    programs = [case.function for case in SUITES["programs"].cases(0, batch)]
    programs = [each for each in programs if not any(map(refusal, each.body.walk()))]
    assert programs
    for program in programs:
        assert len(checked(program).graph.output) == len(program.outputs)


@pytest.mark.extras
@pytest.mark.parametrize("order", ["nchw", "nhwc", "wcnh"])
@pytest.mark.parametrize(
    "options", [{}, {"stride": 2, "padding": 1}, {"dilation": {"h": 2}, "stride": {"w": 3}}]
)
def test_windows_become_conv_and_max_pool(order, options):
    def function(x, kernel):
        pooled = accy.max_pool(x, h=3, w=2, **{"stride": 1, **options})
        return accy.conv(x, kernel, "h", "w", over="c", **options), pooled

    extents = {"n": 2, "c": 3, "h": 9, "w": 8}
    specs = accy.spec("f32", {a: extents[a] for a in order}), accy.spec("f32", f=4, c=3, h=3, w=2)
    types = op_types(function, *specs)
    assert {"Conv", "MaxPool"} <= set(types)
    assert not {"Expand", "MatMul"} & set(types)
    rng = np.random.default_rng(0)
    x, kernel = (rng.integers(-9, 9, spec.shape).astype(np.float32) for spec in specs)
    x.flat[40] = np.nan
    assert wrong_outputs(accy.trace(function, *specs), [x, kernel], on_the_runtime) == []


@pytest.mark.extras
def test_windows_may_cross_the_rows_of_what_was_reshaped():
    with Trace("graph") as trace:
        (x,) = nodes([trace.parameter(Type(accy.f32, (4, 5)))])
        slid = slide(reshape(x, [20]), 0, [Window(size=3)])
        program = Program.of("wrapped", trace.finish(vars_of([extreme(slid, "maximum", [1])])))
    x = np.random.default_rng(0).permutation(20).astype(np.float32).reshape(4, 5)
    assert wrong_outputs(program, [x], on_the_runtime) == []
