"""The executor `xla`. Faults are planted, so that no test needs one of XLA's to stay unfixed."""

import json
import runpy

import numpy as np
import pytest

import accy
import oracle
from accy.interop.stablehlo.reading import for_checking
from oracle.executors.interface import Due
from oracle.executors.registry import Panel
from oracle.executors.xla import Xla, deviations
from oracle.executors.xla.reproducer import script
from oracle.judge import Trial, judge
from oracle.reducer import Budget
from oracle.reducer.findings import shrink, trial_of
from oracle.truth import Enclosure
from properties import values
from reports.cases import read_case
from reports.model import Tally, Verdict

F32 = accy.spec("f32", n=8)
ONES = np.ones(8, np.float32)


@pytest.fixture
def xla():
    pytest.importorskip("jax")
    return Xla()


@pytest.fixture
def reproduce(tmp_path):
    def run(text):
        assert "accy" not in text
        (tmp_path / "reproduce.py").write_text(text, encoding="utf-8")
        jax = pytest.importorskip("jax")
        was_wide = jax.config.jax_enable_x64
        try:
            return runpy.run_path(str(tmp_path / "reproduce.py"))
        except SystemExit as end:
            return end.code
        finally:
            jax.config.update("jax_enable_x64", was_wide)

    return run


def test_without_jax_it_is_unavailable_and_says_what_to_install(monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    assert "pip install '.[jax]'" in Panel.of("xla").unavailable["xla"]


@pytest.mark.parametrize(
    ("function", "zeros", "is_open"),
    [
        (lambda a, b: a.sum(), [-0.0, -0.0], True),
        (lambda a, b: a.sum(), [-0.0, 0.0], False),
        (lambda a, b: a.sum(), [-1.0, 1.0], False),
        (lambda a, b: a.reduce("add", 1, "n"), [-1.0, -0.0], False),
        (lambda a, b: a.contract(b, "n"), [-0.0, -0.0], True),
        (lambda a, b: a.contract(-b, "n"), [-0.0, -0.0], False),
        (lambda a, b: a.contract(-b, "n"), [0.0, 0.0], True),
    ],
)
def test_only_a_sum_of_negative_zeros_may_be_one(function, zeros, is_open):
    program = accy.trace(function, *[accy.spec("f32", n=2)] * 2)
    inputs = np.array(zeros, np.float32), ONES[:2]
    (total,) = oracle.truth.evaluate(program, inputs, open_cases=deviations.OPEN_CASES)
    assert (np.signbit(total.lo), np.signbit(total.hi)) == (is_open, False)


@pytest.mark.parametrize(("format", "is_fixed"), [(accy.bf16, False), (accy.f32, True)])
def test_a_narrow_nan_may_change_its_bits_but_must_stay_a_nan(format, is_fixed):
    program = accy.trace(lambda x: -x, accy.spec(format))
    nan = np.array(np.nan, format.dtype)
    (negated,) = oracle.truth.evaluate(program, [nan], open_cases=deviations.OPEN_CASES)
    assert (negated.is_nan, negated.exact_nan) == (True, is_fixed)


def test_a_narrow_nan_may_change_its_bits_in_an_iterate():
    program = accy.trace(
        lambda x: accy.iterate(lambda y: (y, y == y), x, max_steps=1), accy.spec("f8e5m2", n=1)
    )
    nan = np.full(1, np.nan, accy.f8e5m2.dtype)
    (kept,) = oracle.truth.evaluate(program, [nan], open_cases=deviations.OPEN_CASES)
    assert (kept.is_nan.all(), kept.exact_nan.any()) == (True, False)


@pytest.mark.parametrize(("allow", "greatest"), [((), 0), ("contract", 2.0**-24)])
def test_a_contraction_of_one_term_is_a_product_that_may_be_fused(allow, greatest):
    specs = accy.spec("f32", m=2, k=1), accy.spec("f32", k=1, n=3)
    program = accy.trace(lambda a, b: a.contract(b, "k") - (1 + 2.0**-11), *specs)
    inputs = [np.full(spec.shape, 1 + 2.0**-12, np.float32) for spec in specs]
    (difference,) = oracle.truth.evaluate(program, inputs, allow=allow)
    assert (difference.lo.min(), difference.hi.max()) == (0, greatest)


def test_only_a_signalling_nan_to_the_power_of_zero_may_be_a_nan():
    program = accy.trace(lambda x: x**0, accy.spec("f32", n=3))
    x = np.array([0x7F800001, 0x7FC00001, 0x3F800001], np.uint32).view(np.float32)
    (power,) = oracle.truth.evaluate(program, [x], open_cases=deviations.OPEN_CASES)
    assert (power.lo.tolist(), power.may_be_nan.tolist()) == ([1, 1, 1], [True, False, False])


def test_an_error_that_is_declared_for_one_format_is_not_granted_to_another():
    def width(format, ulps):
        program = accy.trace(accy.tanh, accy.spec(format))
        return oracle.truth.width(oracle.reference(program, np.array(0.5, format), ulps=ulps)[0])

    assert width(np.float32, {"tanh f32": 5}) == width(np.float32, {"tanh": 5}) == 9
    assert width(np.float16, {"tanh f32": 5}) == 1


class Flushing(oracle.Executor):
    name, freedoms = "flushing", frozenset({"flush"})

    def run(self, program, inputs):
        return [np.zeros(port.shape, port.format.dtype) for port in program.outputs]

    def refusal(self, op):
        return "it has no roots" * (op.name == "sqrt")


def test_an_explicit_strict_grants_nothing_that_is_declared_even_in_a_replay():
    program, tiny = accy.trace(lambda x: x * 0.5, F32), ONES * 2.0**-126
    assert oracle.check(program, on=[Flushing()], inputs=[tiny]).by_design
    (finding,) = oracle.check(program, on=[Flushing()], inputs=[tiny], math="strict").findings
    assert finding.allowed_by == ("flush",)
    assert judge(trial_of(finding), Panel.of([Flushing()])).findings


def test_a_refused_output_is_skipped_and_the_others_are_still_judged():
    program = accy.trace(lambda x: {"a": accy.sqrt(x) + 1, "b": x * x}, F32)
    report = judge(Trial(program, (ONES * 0,), "tests", "tests"), Panel.of([Flushing()]))
    assert report.executors == {"flushing": Tally(skipped=1)}
    assert report.reasons == {("flushing", "skipped: it has no roots"): 1}
    assert {cell.op for cell, _, verdict in report.cells if verdict is Verdict.PASSED} == {"mul"}
    (finding,) = oracle.check(program, on=[Flushing()], inputs=[ONES]).findings
    assert finding.mismatch.output == "result.b"


@pytest.mark.extras
def test_ordinary_programs_pass_in_narrow_and_wide_formats(xla):
    def function(x, w, ids):
        y = accy.tanh(x.contract(w, "k")).gather(ids, "m")
        return y.argmax("n") * 0, y.max("n"), ids.cumsum("i") * 3

    for format in ("bf16", "f32", "f64"):
        specs = accy.spec(format, m=3, k=4), accy.spec(format, k=4, n=5), accy.spec("u64", i=2)
        x, w = (np.full(spec.shape, 0.25, spec.format.dtype) for spec in specs[:2])
        ids = np.array([2**64 - 1, 1], np.uint64)
        report = oracle.check(accy.trace(function, *specs), on="xla", inputs=(x, w, ids))
        assert not report.findings
        assert report.executors["xla"].skipped == 0


@pytest.mark.extras
@pytest.mark.parametrize("format", accy.ir.FORMATS.values(), ids=str)
def test_a_reproducer_holds_its_inputs_to_the_bit(format, reproduce):
    mixed = values.mixed(np.random.default_rng(0), format, 200)
    sparse = np.zeros((30, 40), format.dtype)
    sparse[7, : values.specials(format).size] = values.specials(format)
    inputs = [mixed, mixed[:12].reshape(3, 4), mixed[:0], np.asarray(mixed[0]), sparse, sparse[0]]
    specs = [accy.spec(format, dict(zip("ab", x.shape, strict=False))) for x in inputs]
    program = accy.trace(lambda *xs: xs, *specs)
    found = reproduce(script(accy.to_stablehlo(program), program, inputs, None, "jaxlib"))
    for at, x in enumerate(inputs):
        assert (found[f"arg{at}"].shape, found[f"arg{at}"].tobytes()) == (x.shape, x.tobytes())


@pytest.mark.extras
@pytest.mark.parametrize(
    ("given", "lo", "hi", "status"),
    [
        (1.5, 1.5, 1.5, 0),
        (1.5, 1, 1.25, 1),
        (-0.0, 0.0, 1, 1),
        (-0.0, -0.0, 0.0, 0),
        (0.0, -np.inf, -0.0, 1),
        (np.nan, np.nan, np.nan, 0),
        (1, np.nan, np.nan, 1),
        (np.nan, -np.inf, np.inf, 1),
    ],
)
def test_a_reproducer_fails_only_on_a_wrong_element(given, lo, hi, status, xla, reproduce):
    allowed = Enclosure.between(np.array(lo, np.float32), np.array(hi, np.float32), np.isnan(lo))
    inputs = [np.full(8, given, np.float32)]
    text = xla.reproducer(accy.trace(lambda x: x, F32), inputs, Due(0, (3,), allowed))
    assert reproduce(text) == status


@pytest.mark.extras
@pytest.mark.parametrize("wrong", [lambda x: x.astype(accy.f16), lambda x: x.sum()])
def test_a_reproducer_fails_on_a_result_of_the_wrong_type(wrong, reproduce):
    module, program = accy.to_stablehlo(accy.trace(wrong, F32)), accy.trace(lambda x: x, F32)
    assert reproduce(script(module, program, [np.ones(8, np.float32)], None, "jaxlib")) == 1


@pytest.mark.extras
def test_a_planted_fault_is_reduced_and_saved_with_a_script_that_shows_it(
    xla, reproduce, monkeypatch, tmp_path
):
    def swapped(program):
        return accy.to_stablehlo(program).replace("stablehlo.xor", "stablehlo.or")

    monkeypatch.setattr("oracle.executors.stablehlo.to_stablehlo", swapped)
    program = accy.trace(lambda a, b: (a ^ b) + 1, *[accy.spec("u16", n=9)] * 2)
    oracle.check(program, on="xla", inputs=[np.ones(9, np.uint16)] * 2, out=tmp_path / "out")
    (finding,) = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert finding["signature"].startswith("xla-xor-")
    text = (tmp_path / "out" / finding["case"] / "reproduce.py").read_text()
    assert reproduce(text) == 1
    assert reproduce(text.replace("stablehlo.or", "stablehlo.xor")) == 0


@pytest.mark.extras
def test_an_imported_program_runs_as_it_was_written_and_so_does_its_case(
    xla, reproduce, monkeypatch, tmp_path
):
    import jax

    compile = oracle.executors.xla._compile

    def with_a_fault_in_windows(module):  # accy's rewrite of this program has no such op
        return compile(module.replace("maximum", "minimum") if "_window" in module else module)

    monkeypatch.setattr("oracle.executors.xla._compile", with_a_fault_in_windows)
    x = np.arange(8, dtype=np.float32)
    program = accy.from_jax(
        lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2,), (2,), "VALID"), x
    )
    assert oracle.check(accy.parse(str(program)), on="xla", inputs=[x]).ok
    (finding,) = oracle.check(program, on="xla", inputs=[x], math="fast", out=tmp_path).findings
    case = tmp_path / "cases" / finding.signature
    assert judge(trial_of(read_case(case)), Panel.of([xla])).findings
    assert reproduce(finding.reproducer.replace("maximum", "minimum")) == 1

    edited = accy.from_jax(lambda x: x[:4], x)
    (case / "program.accy").write_text(str(edited))
    assert not judge(trial_of(read_case(case)), Panel.of([xla])).findings


def has_all(module, *ops):
    return all(f"stablehlo.{op}" in module for op in ops)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("triggers", "site"),
    [
        (["reduce_window"], "stablehlo.reduce_window"),
        (["pad", "reduce_window"], "stablehlo.reduce_window after pad"),
    ],
)
def test_a_fault_that_only_the_module_shows_is_named_and_reduced_in_it(
    triggers, site, xla, reproduce, monkeypatch
):
    import jax

    compile = oracle.executors.xla._compile

    def faulty(module):
        return compile(
            module.replace("maximum", "minimum") if has_all(module, *triggers) else module
        )

    def function(x):
        _, y = jax.lax.cond(True, lambda: (-x, x), lambda: (x, -x))
        y = jax.lax.pad(y, 0.0, [(-1, 1, 0)])
        return x * x, jax.lax.reduce_window(y, -np.inf, jax.lax.max, (2,), (2,), "VALID") * 2

    monkeypatch.setattr("oracle.executors.xla._compile", faulty)
    x = np.arange(8, dtype=np.float32)
    (found,) = judge(Trial(accy.from_jax(function, x), (x,), "t", "t"), Panel.of([xla])).findings
    assert found.site == site
    small = shrink(found, xla, Budget(attempts=12))
    assert small.signature == found.signature
    assert not any(has_all(small.reproducer, op) for op in ("case", "multiply"))
    assert has_all(small.reproducer, "pad") == ("pad" in triggers)
    assert reproduce(small.reproducer.replace("maximum", "minimum")) == 1


TWO_FUNCTIONS = """
func.func @FIRST(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = stablehlo.negate %x : tensor<8xf32>
  return %y : tensor<8xf32>
}
func.func @other(%x: tensor<8xf32>) -> tensor<8xf32> {
  %y = func.call @FIRST(%x) : (tensor<8xf32>) -> tensor<8xf32>
  %z = stablehlo.add %y, %y : tensor<8xf32>
  return %z : tensor<8xf32>
}
"""


@pytest.mark.extras
@pytest.mark.parametrize("first", ["main", "first"])
def test_any_function_of_a_module_keeps_its_original(first, xla):
    text = TWO_FUNCTIONS.replace("FIRST", first)
    program = accy.from_stablehlo(text, entry="other")
    assert "call" in program.original
    assert xla.run(program, [ONES])[0].tolist() == [-2] * 8
    assert all(each.program.original for each in for_checking(text, "f.mlir").values())


@pytest.mark.extras
def test_a_module_that_cannot_be_cut_is_still_reported(xla, monkeypatch):
    compile = oracle.executors.xla._compile
    monkeypatch.setattr(
        "oracle.executors.xla._compile",
        lambda text: compile(text.replace("negate", "abs") if "call" in text else text),
    )
    program = accy.from_stablehlo(TWO_FUNCTIONS.replace("FIRST", "main"))
    (finding,) = oracle.check(program, on="xla", inputs=[ONES]).findings
    assert finding.site == "several ops"


@pytest.mark.extras
def test_xla_may_round_a_narrow_sum_as_the_original_says(xla):
    import jax

    x = np.float32([256, *[1] * 39]).astype(accy.bf16.dtype)
    program = accy.from_jax(lambda x: jax.numpy.cumsum(x), x)
    assert not oracle.check(program, on="xla", inputs=[x]).findings
