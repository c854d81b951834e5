"""The executors `iree` and `onnxruntime`. Faults are planted, so no test needs a real one."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import accy
import oracle
from accy.ir import AccyError
from oracle.executors.interface import Due, SkipError
from oracle.executors.iree import Iree, diagnostics
from oracle.executors.onnxruntime import OnnxRuntime, deviations
from oracle.executors.registry import Panel
from oracle.truth import Enclosure
from properties import values

F32 = accy.spec("f32", n=2)
EXECUTORS = {"iree": Iree, "onnxruntime": OnnxRuntime}


@pytest.fixture(params=EXECUTORS)
def executor(request):
    pytest.importorskip(request.param)
    return EXECUTORS[request.param]()


@pytest.fixture
def reproduce(tmp_path):
    def run(text):
        assert "import accy" not in text
        assert "oracle" not in text
        (tmp_path / "reproduce.py").write_text(text, encoding="utf-8")
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(tmp_path / "reproduce.py"))
        return end.value.code

    return run


@pytest.mark.parametrize(("name", "extra"), [("iree", "iree"), ("onnxruntime", "onnx")])
def test_without_its_extra_it_is_unavailable_and_says_what_to_install(name, extra, monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    assert f"pip install '.[{extra}]'" in Panel.of(name).unavailable[name]


@pytest.mark.parametrize(
    ("function", "a", "b", "signs"),
    [
        (lambda a, b: accy.maximum(a, b).max(), [0.0, -1], [-0.0, -1], {True, False}),
        (lambda a, b: accy.maximum(a, b).max(), [0.0, -1], [-1, -1], {False}),
        (lambda a, b: a.min(), [0.0, -0.0], [1, 1], {True, False}),
        (lambda a, b: a.min(), [1, -0.0], [1, 1], {True}),
        (lambda a, b: a.sum(), [-0.0, -0.0], [1, 1], {True, False}),
        (lambda a, b: a.sum(), [-1, 1], [1, 1], {False}),
        (lambda a, b: accy.rem(a, b).max(), [-0.0, -0.0], [1, 1], {True, False}),
        (lambda a, b: accy.rem(a, b).max(), [-2, -0.0], [1, -1], {True}),
    ],
)
def test_only_zeros_that_onnx_leaves_open_may_have_either_sign(function, a, b, signs):
    program, inputs = accy.trace(function, F32, F32), list(np.array([a, b], np.float32))
    (zero,) = oracle.truth.evaluate(program, inputs, open_cases=deviations.OPEN_CASES)
    assert zero.lo == zero.hi == 0
    assert {bool(np.signbit(zero.lo)), bool(np.signbit(zero.hi))} == signs


@pytest.mark.parametrize(
    ("output", "outcome"),
    [
        ("error: undefined symbol: tanh", SkipError),
        ("error: failed to legalize operation 'math.absf' that was: vector<8xf8E5M2>", SkipError),
        ("error: failed to legalize operation 'math.absf' that was: vector<8xf32>", AccyError),
        ("error: failed to legalize unresolved target materialization of f8E5M2", AccyError),
        ("Error code: -11\nStack dump", AccyError),
    ],
)
def test_only_what_iree_lacks_is_a_skip(output, outcome):
    assert isinstance(diagnostics.compile_failure(output), outcome)


class Dying(oracle.Executor):
    name = "dying"

    def run(self, program, inputs):
        if {"sqrt", "exp"} & {op.name for op in program.body.ops}:
            raise diagnostics.run_failure(-11, "")
        return [each.lo for each in oracle.truth.evaluate(program, inputs)]


@pytest.mark.parametrize("op", [accy.sqrt, accy.exp])
def test_a_runner_that_dies_is_placed_at_the_op_that_kills_it(op):
    program = accy.trace(lambda x: op(x * x) + x, F32)
    (finding,) = oracle.check(program, on=[Dying()], inputs=[np.ones(2, np.float32)]).findings
    assert finding.site == f"the process died in {op.__name__}"


def test_iree_may_flush_only_the_least_normal_power():
    program = accy.trace(accy.exp2, accy.spec("bf16", n=2))
    x = np.array([-126, -125], accy.bf16.dtype)
    (power,) = oracle.truth.evaluate(program, [x], open_cases=Iree.open_cases)
    assert power.lo.astype(float).tolist() == [0, 2.0**-125]


@pytest.mark.extras
def test_every_format_goes_in_and_comes_out_to_the_bit(executor):
    rng = np.random.default_rng(0)
    columns = [values.mixed(rng, format, 12) for format in accy.ir.FORMATS.values()]
    inputs = [*(x.reshape(3, 4) for x in columns), np.asarray(columns[-1][0]), columns[0][:0]]
    specs = [accy.spec(x.dtype, dict(zip("ab", x.shape, strict=False))) for x in inputs]
    outputs = executor.run(accy.trace(lambda *xs: xs, *specs), inputs)
    assert [(y.dtype, y.shape, y.tobytes()) for y in outputs] == [
        (x.dtype, x.shape, x.tobytes()) for x in inputs
    ]


@pytest.mark.extras
def test_wide_formats_stay_wide(executor):
    specs = accy.spec("f64", m=2, k=2), accy.spec("i64", m=2)
    program = accy.trace(lambda x, n: ((x + 2.0**-40).sum("k"), n * 3), *specs)
    report = oracle.check(program, on=[executor], inputs=(np.ones((2, 2)), np.array([2**40, 1])))
    assert report.executors[executor.name].passed == 1


@pytest.mark.extras
def test_an_op_that_it_lacks_is_skipped_and_the_other_outputs_are_judged(executor):
    program = accy.trace(lambda x: (accy.tan(x), x + x), accy.spec("f64", n=2))
    report = oracle.check(program, on=[executor], inputs=[np.ones(2)])
    assert (report.executors[executor.name].skipped, report.findings) == (1, [])
    assert {cell.op for cell, _, verdict in report.cells if verdict.name == "PASSED"} == {"add"}
    ((_, reason),) = report.reasons
    assert "has no" in reason


@pytest.mark.extras
@pytest.mark.parametrize(("due", "status"), [(3, 0), (4, 1)])
def test_a_reproducer_fails_only_on_a_wrong_element(due, status, executor, reproduce):
    table = np.array([np.nan, 2], np.float32)
    program = accy.trace(
        lambda x: (x.astype("f32") + accy.constant(table, "n")).astype("bf16"),
        accy.spec("bf16", n=2),
    )
    allowed = Enclosure.between(*[np.array(due, accy.bf16.dtype)] * 2, False)
    text = executor.reproducer(program, [np.ones(2, accy.bf16.dtype)], Due(0, (1,), allowed))
    assert reproduce(text) == status


@pytest.mark.extras
def test_a_planted_fault_is_found_and_its_script_shows_it(executor, reproduce, monkeypatch):
    for writer in ("stablehlo.writing", "onnx"):
        rules = sys.modules[f"accy.interop.{writer}"].RULES
        monkeypatch.setitem(rules, "xor", lambda op, a, b: a | b)
    program = accy.trace(lambda a, b: a ^ b, *[accy.spec("u16", n=11)] * 2)
    (finding,) = oracle.check(program, on=[executor], inputs=[np.ones(11, np.uint16)] * 2).findings
    assert finding.signature.startswith(f"{executor.name}-xor-")
    assert reproduce(finding.reproducer) == 1


@pytest.mark.extras
def test_iree_needs_no_jax():
    pytest.importorskip("iree")
    code = (
        "import sys, numpy, accy, oracle; sys.modules['jax'] = sys.modules['jaxlib'] = None;"
        "program = accy.trace(lambda x: x + 1, accy.spec('i32', n=2));"
        "assert oracle.check(program, on='iree', inputs=[numpy.ones(2, 'int32')]).ok"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.extras
def test_iree_gets_an_imported_module_as_it_was():
    pytest.importorskip("iree")
    jax = pytest.importorskip("jax")
    x = np.arange(8, dtype=np.float32)
    program = accy.from_jax(
        lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2,), (2,), "VALID"), x
    )
    assert "reduce_window" in Iree().reproducer(program, [x], None)
    assert oracle.check(program, on="iree", inputs=[x]).ok
