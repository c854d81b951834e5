"""Each check sees a fault that the others miss, and the library's functions say so."""

from dataclasses import replace

import numpy as np
import pytest

import accy
import oracle
from accy.passes.pipeline import DEFAULT
from accy.tracing import rewrite
from oracle import DeviceExecutor
from oracle.judge import tolerance
from oracle.judge.inputs.generated import input_kinds
from oracle.judge.programs import recorded_launches
from reports.model import Cell, Tally
from tests.oracle.damaged import with_code_changed

VECTOR = accy.spec(accy.f32, n=40)
ADD = accy.trace(lambda a, b: a + b, VECTOR, VECTOR)
MUL_ADD = accy.trace(lambda a, b, c: a * b + c, VECTOR, VECTOR, VECTOR)
A, B, C = np.random.default_rng(0).standard_normal((3, 40), np.float32)


def layers(x, w):
    for _ in range(8):
        x = x.contract(w, "i").rename(j="i")
    return x


DEEP = accy.trace(layers, accy.spec(accy.f32, i=32), accy.spec(accy.f32, i=32, j=32))
DEEP_INPUTS = A[:32], np.random.default_rng(1).standard_normal((32, 32), np.float32) / 6


def subtract(trace, op):
    return trace.emit("sub", *op.operands) if op.name == "add" else None


def only_finding(report):
    assert not report
    (finding,) = report.findings
    return finding


def test_a_right_program_passes_on_every_kind_of_input():
    report = oracle.check(MUL_ADD, on=("interp", "cpu", "emu"), math="strict", seed=7)
    assert report.ok
    every = Tally(passed=len(input_kinds(MUL_ADD)))
    assert report.executors == dict.fromkeys(("interp", "cpu", "emu"), every)
    assert report.coverage.keys() == {Cell("mul", "f32"), Cell("add", "f32")}


def test_a_wrong_pass_is_seen_against_the_truth():
    pipeline = DEFAULT.replace("simplify", lambda program, context: rewrite(program, subtract))
    report = oracle.check(ADD, on=[DeviceExecutor("cpu", pipeline=pipeline)], inputs=(A, B))
    finding = only_finding(report)
    assert (finding.kind, finding.executor, finding.stage) == (
        "wrong_value",
        "cpu",
        "simplify",
    )
    assert [op.name for op in finding.program.body.ops] == ["add"]
    assert (finding.mismatch.total, [x.size for x in finding.inputs]) == (40, [1, 1])


def test_a_back_end_that_stays_inside_the_enclosure_is_seen_against_the_interpreter():
    total = accy.trace(lambda x: x.sum(), VECTOR)
    executor = with_code_changed("emu", r"add\.rn\.f32", "add.rp.f32")
    oracle.assert_conforms(executor.run(total, [abs(A)])[0], total, abs(A))
    finding = only_finding(oracle.check(total, on=[executor], inputs=[abs(A)]))
    assert finding.stage == "ptx back end"
    assert "interpreter" in finding.detail


def test_a_deep_program_passes_kernel_by_kernel_or_else_statistically():
    report = oracle.check(DEEP, on="cpu", inputs=DEEP_INPUTS)
    assert report.ok
    assert not report.statistical
    report = oracle.check(DEEP, subject=accy.compile(DEEP), inputs=DEEP_INPUTS)
    assert report.ok
    assert report.statistical == {("subject", "passed"): 1}


def test_passing_on_zeros_alone_is_not_conclusive():
    chaotic = accy.trace(lambda x: accy.sin((x / 7).sum() * 1e9), VECTOR)
    report = oracle.check(chaotic, subject=accy.compile(chaotic))
    assert report.executors["subject"].passed
    assert (report.ok, report.findings) == (False, [])


def test_a_wrong_kernel_deep_in_a_program_is_seen_on_its_own_inputs():
    def coarsen(trace, op):
        if op.name != "store":
            return None
        buffer, index, value, *mask = op.operands
        (coarse,) = trace.emit("tf32_round", value)
        return trace.emit("store", buffer, index, coarse, *mask, **op.attrs)

    def schedule(fused, context):
        plan = DEFAULT["schedule"](fused, context)
        *earlier, last = plan.steps
        return replace(plan, steps=(*earlier, replace(last, kernel=rewrite(last.kernel, coarsen))))

    executor = DeviceExecutor("cpu", pipeline=DEFAULT.replace("schedule", schedule))
    end_to_end = oracle.check(DEEP, subject=executor.compile(DEEP), inputs=DEEP_INPUTS)
    assert end_to_end.statistical == {("subject", "failed"): 1}
    finding = only_finding(oracle.check(DEEP, on=[executor], inputs=DEEP_INPUTS))
    assert finding.stage == "schedule"


def test_a_term_dropped_from_a_long_sum_is_seen_on_exact_inputs():
    total = accy.trace(lambda x: x.sum(), accy.spec(accy.f32, n=65_536))
    x = np.random.default_rng(0).uniform(0.5, 1, 65_536).astype(np.float32)
    assert not oracle.check(total, subject=lambda x: x[:-1].sum(), inputs=[x]).findings
    assert oracle.check(total, subject=lambda x: x[:-1].sum(), inputs=[x.round()]).findings


def test_interp_and_emu_share_the_interpreters_and_the_references_work(monkeypatch):
    evaluated = []

    def evaluate(graph, *args, real=tolerance.evaluate, **options):
        evaluated.append(graph)
        return real(graph, *args, **options)

    monkeypatch.setattr(tolerance, "evaluate", evaluate)
    monkeypatch.setattr(
        recorded_launches, "interpret", lambda *args, **options: pytest.fail("run again")
    )
    assert oracle.check(DEEP, on=("interp", "emu"), inputs=DEEP_INPUTS).ok
    kernels = [each for each in evaluated if each.name != "rewrite"]
    assert len(kernels) == 1 + 8


def test_hardware_approximations_raise_no_alarm():
    program = accy.trace(lambda a, b: accy.tanh(a) * accy.exp(b), VECTOR, VECTOR)
    assert oracle.check(program, on="interp,cpu,emu", math="fast", inputs=(A, B)).ok


def test_a_compilers_exception_is_a_finding_of_its_stage():
    def fuse(program, context):
        return {}["missing"]

    broken = DeviceExecutor("interp", pipeline=DEFAULT.replace("fuse", fuse), name="broken")
    report = oracle.check(ADD, on=[broken, "cpu"], inputs={"a": A, "b": B})
    finding = only_finding(report)
    assert (finding.kind, finding.stage, finding.cause) == ("exception", "fuse", "KeyError in fuse")
    assert report.executors == {"broken": Tally(failed=1), "cpu": Tally(passed=1)}


def test_a_signature_is_the_same_for_any_seed():
    reports = [oracle.check(ADD, subject=lambda a, b: b + a + 0, seed=seed) for seed in (1, 2)]
    first, second = ({finding.signature for finding in each.findings} for each in reports)
    assert first == second
    assert len(first) == 1


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("given", "returned", "cause"),
    [
        (floats(np.nan, 1), floats(0, -1), "lost NaN"),
        (floats(0, 1), floats(0, -1), "sign of zero"),
        (floats(1e-40, 1), floats(-0.0, -1), "subnormal flushed to zero"),
        (floats(2, 1), floats(np.nan, -1), "unexpected NaN"),
        (floats(0, 1), floats(0, 1), "wrong value"),
        (floats(2, 1), floats(-2), "wrong shape"),
        (floats(2, 1), np.array([-2.0, -1.0]), "wrong format"),
    ],
)
def test_a_plain_cause_is_named(given, returned, cause):
    negate = accy.trace(lambda x: -x, accy.spec(accy.f32, n=2))
    assert (
        only_finding(oracle.check(negate, subject=lambda x: returned, inputs=given)).cause == cause
    )


def test_a_finding_shows_the_inputs_behind_its_element():
    specs = accy.spec(accy.f32, row=2, col=3), accy.spec(accy.f32, col=3, row=2)
    program = accy.trace(lambda x, y: x + y * y.sum("col"), *specs)
    x, y = np.ones((2, 3), np.float32), np.zeros((3, 2), np.float32)
    wrong = x.copy()
    wrong[1, 2] = 2
    mismatch = only_finding(oracle.check(program, subject=lambda *_: wrong, inputs=(x, y))).mismatch
    assert (mismatch.index, mismatch.count, mismatch.ulps) == ((1, 2), 1, 2**23)
    places = [(each.name, each.index, each.among_others) for each in mismatch.operands]
    assert places[:2] == [("x", (1, 2), False), ("y", (2, 1), True)]


def test_a_subject_may_take_only_the_freedoms_that_it_is_allowed():
    def fused(a, b, c):
        return (a.astype(np.float64) * b + c).astype(np.float32)

    assert oracle.check(MUL_ADD, subject=fused, inputs=(A, B, C)).findings
    assert oracle.check(MUL_ADD, subject=fused, inputs=(A, B, C), allow={"contract"}).ok


def test_an_op_may_be_given_an_error_of_its_own():
    program = accy.trace(accy.tanh, VECTOR)
    rough = (np.tanh(A.astype(float)).astype(np.float32).view(np.int32) + 3).view(np.float32)
    assert oracle.check(program, subject=lambda x: rough, inputs=[A]).findings
    assert oracle.check(program, subject=lambda x: rough, inputs=[A], ulps={"tanh": 5}).ok


def test_a_subject_gets_fresh_nested_arrays_and_may_return_lists():
    program = accy.trace(lambda p: {"sum": p["a"] + p["b"]}, {"a": VECTOR, "b": VECTOR})

    def subject(p):
        p["a"] += p["b"]
        return {"sum": p["a"].tolist()}

    a = A.copy()
    assert oracle.check(program, subject=subject, inputs=[{"b": B, "a": a}]).ok
    assert a.tobytes() == A.tobytes()


def test_a_subjects_exception_is_a_finding():
    finding = only_finding(oracle.check(ADD, subject=lambda a, b: 1 / 0, inputs=(A, B)))
    assert (finding.kind, finding.executor) == ("exception", "subject")


def test_assert_conforms_raises_on_fail_and_on_inconclusive():
    oracle.assert_conforms(A + B, ADD, A, B)
    with pytest.raises(AssertionError, match="1 ULP away"):
        oracle.assert_conforms(np.nextafter(A + B, np.float32(9)), ADD, A, B)
    chaotic = accy.trace(lambda x: accy.sin((x / 7).sum() * 1e9), VECTOR)
    with pytest.raises(AssertionError, match="inconclusive"):
        oracle.assert_conforms(accy.compile(chaotic)(A), chaotic, A)


def test_the_reference_gives_an_enclosure_for_each_output():
    program = accy.trace(lambda x: (x + 1, x - x), accy.spec(accy.f32, n=2))
    plus, minus = oracle.reference(program, floats(1, np.inf))
    assert plus.lo.tolist() == plus.hi.tolist() == [2, np.inf]
    assert minus.may_be_nan.tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"inputs": [A]}, "bad_arity"),
        ({"inputs": [A, B[1:]]}, "shape_mismatch"),
        ({"inputs": [A, B.astype(float)]}, "format_mismatch"),
        ({"on": "gpu"}, "no_executor"),
        ({"on": ()}, "no_executor"),
        ({"allow": ["speed"]}, "unknown_freedom"),
        ({"subject": np.add, "on": "cpu"}, "bad_operand"),
    ],
)
def test_bad_arguments_are_refused(options, kind):
    with pytest.raises(accy.AccyError) as caught:
        oracle.check(ADD, **options)
    assert caught.value.kind == kind
