"""A fault is laid in its stage, under one signature, with a small case."""

from dataclasses import replace
from unittest import mock

import pytest

import accy
import oracle
from accy import kernel as k
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Launch, Loop, map_steps
from accy.tensor.transforms.derivatives import DERIVATIVES
from accy.tracing import rewrite
from oracle import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.reducer import count_ops
from oracle.reducer.findings import shrink, trial_of
from properties import choose_inputs
from properties.transforms import Derivation, Transform
from tests.oracle.damaged import with_code_changed

VECTOR = accy.spec(accy.f32, n=40)
MATRIX = accy.spec(accy.f32, i=8, j=8)
PROGRAM = accy.trace(lambda a, b: abs(a * b + a) * 3, VECTOR, VECTOR)


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=1, block=40)
def shift(out, x):
    out[k.thread_id()] = x[k.thread_id()] + 1


LAUNCH = oracle.Launch(shift, args=[VECTOR, VECTOR], outputs=[0])


def subtract(trace, op):
    is_sum = op.name == "add" and op.result.format.is_float
    return trace.emit("sub", *op.operands) if is_sum else None


def after(stage, change, device="interp"):
    def damaged(value, context):
        return change(DEFAULT[stage](value, context))

    return DeviceExecutor(device, pipeline=DEFAULT.replace(stage, damaged))


def in_steps(kind, change):
    return lambda plan: replace(
        plan, steps=map_steps(plan.steps, lambda s: change(s) if isinstance(s, kind) else s)
    )


def in_kernels(field, rule):
    return in_steps(Launch, lambda s: replace(s, **{field: rewrite(getattr(s, field), rule)}))


def in_groups(fused):
    def change(group):
        body = group.graph.body
        ops = [replace(op, name="sub") if op.name == "add" else op for op in body.ops]
        return replace(group, graph=replace(group.graph, body=replace(body, ops=tuple(ops))))

    return replace(fused, nodes=tuple(map(change, fused.nodes)))


def findings(function, *executors, kind="scaled", seed=0):
    inputs = choose_inputs(function, seed=seed, kinds=[kind])[0].arrays
    return judge(Trial(function, inputs, "tests", "tests"), Panel.of(executors)).findings


DAMAGE = {
    **dict.fromkeys(
        ("simplify", "fold", "share", "widen", "split"), lambda graph: rewrite(graph, subtract)
    ),
    "fuse": in_groups,
    **dict.fromkeys(("schedule", "reuse", "spend"), in_kernels("kernel", subtract)),
    "expand": in_kernels("expanded", subtract),
}


@pytest.mark.parametrize("stage", DAMAGE)
def test_the_damaged_stage_is_named(stage):
    (finding,) = findings(PROGRAM, after(stage, DAMAGE[stage], "cpu"), "interp")
    assert (finding.stage, finding.agreeing) == (stage, ("interp",))


@pytest.mark.parametrize("stage", ["spend", "expand"])
def test_an_authored_kernel_goes_through_the_last_stages(stage):
    (finding,) = findings(LAUNCH, after(stage, DAMAGE[stage]))
    assert finding.stage == stage


def test_a_fault_in_the_default_pipeline_is_found_there(monkeypatch):
    monkeypatch.setattr("accy.passes.pipeline.share", lambda graph: rewrite(graph, subtract))
    (finding,) = findings(PROGRAM, "interp", "emu")
    assert (finding.stage, finding.executors) == ("share", ("interp", "emu"))


def test_a_wrong_expansion_is_told_from_the_schedule_though_every_executor_has_it(monkeypatch):
    def expand(kernel, *rest):
        def as_cos(trace, op):
            return trace.emit("cos", *op.operands) if op.name == "sin" else None

        return accy.expand.expand(rewrite(kernel, as_cos), *rest)

    for module in ("pipeline", "lowering"):
        monkeypatch.setattr(f"accy.passes.{module}.expand", expand)
    (finding,) = findings(accy.trace(lambda x: accy.sin(x * 2) + x, VECTOR), "interp")
    assert (finding.stage, finding.site) == ("expand", "sin")


def test_a_buffer_that_is_reused_too_early_is_not_laid_on_the_back_end():
    def cube(x):
        for _ in range(3):
            x = x.contract(x.rename(i="j", j="k"), "j").rename(k="j")
        return x

    def overwrite(plan):
        first, second, third = plan.steps
        second = replace(second, writes=first.writes)
        return replace(plan, steps=(first, second, replace(third, reads=first.writes)))

    (finding,) = findings(accy.trace(cube, MATRIX), after("reuse", overwrite, "cpu"))
    assert finding.stage == "reuse"


def test_a_loop_that_is_planned_wrongly_is_laid_on_the_schedule():
    program = accy.trace(lambda x: accy.scan(lambda c: c * c.max(), x, length=3), VECTOR)
    shorten = in_steps(Loop, lambda loop: replace(loop, trips=loop.trips - 1))
    (finding,) = findings(program, after("schedule", shorten))
    assert finding.stage == "schedule"


def test_a_refusal_inside_a_with_block_is_placed_at_the_code_that_was_refused():
    def mix_formats(out):
        out[0] = k.constant(accy.f32, 1) + k.constant(accy.i8, 1)

    def schedule(plan):
        @k.define(k.buffer(accy.f32))
        def kernel(out):
            with k.when(k.thread_id() == 0):
                mix_formats(out)

    (finding,) = findings(PROGRAM, after("schedule", schedule))
    assert (finding.stage, finding.site) == ("schedule", "format_mismatch in mix_formats")
    assert "in kernel, test_blame.py" in finding.detail


def test_a_malformed_graph_is_laid_on_the_pass_that_made_it_not_the_one_that_raised():
    def lose_an_op(graph):
        return replace(graph, body=replace(graph.body, ops=graph.body.ops[1:]))

    (finding,) = findings(PROGRAM, after("fold", lose_an_op))
    assert (finding.kind, finding.stage) == ("exception", "fold")


def test_one_fault_has_one_signature_for_any_program_format_and_inputs():
    executor = with_code_changed("emu", r"\badd\.rn\.f(32|64)", r"sub.rn.f\1")
    functions = [
        PROGRAM,
        LAUNCH,
        accy.trace(lambda x: x.cumsum("j"), MATRIX),
        accy.trace(lambda a, b: a + b, *[accy.spec(accy.f64, n=3)] * 2),
    ]
    found = [findings(each, executor, seed=seed) for seed, each in enumerate(functions)]
    found.append(findings(PROGRAM, executor, kind="edges"))
    assert {(each.stage, each.site) for (each,) in found} == {("ptx back end", "add on emu")}
    (other,) = findings(PROGRAM, with_code_changed("emu", r"\bmul\.rn\.f32", "div.rn.f32"))
    assert other.signature != found[0][0].signature


def test_a_fault_that_twin_ops_share_has_one_signature():
    executor = with_code_changed("emu", r"\b(min|max)\.NaN\.", r"\1.")
    programs = (accy.trace(op, VECTOR, VECTOR) for op in (accy.minimum, accy.maximum))
    (least,), (most,) = (findings(each, executor, kind="edges") for each in programs)
    assert (least.signature, least.cause) == (most.signature, "lost NaN")


def test_a_finding_is_reduced_and_its_case_gives_the_same_signature():
    executor = after("fold", DAMAGE["fold"])
    (finding,) = findings(PROGRAM, executor)
    small = shrink(finding, executor)
    assert (count_ops(small.program), small.reduced[0].ops) == (1, count_ops(PROGRAM))
    assert small.mismatch.total == 1
    (again,) = judge(trial_of(small), Panel.of([executor])).findings
    assert again.signature == finding.signature


def test_a_wrong_derivative_is_found_against_its_source_and_reduced():
    source = accy.trace(lambda x: accy.tanh(x * 2) + x, accy.spec(accy.f32, n=3))
    with mock.patch.dict(DERIVATIVES, tanh=DERIVATIVES["exp"]):
        derivation = Derivation(source, Transform("grad"))
        inputs = choose_inputs(derivation.program)[0].arrays
        trial = Trial(derivation.program, inputs, "tests", "tests", derivations=(derivation,))
        (finding,) = judge(trial, Panel.of("interp")).findings
        assert (finding.stage, finding.program, finding.executor) == ("jvp", source, "reference")
        assert [op.name for op in shrink(finding, None).program.body.ops] == ["tanh"]


def test_a_finding_has_every_executors_answer_its_spread_and_its_code():
    wrong = with_code_changed("emu", r"\badd\.rn\.f32", "sub.rn.f32")
    for function in (PROGRAM, LAUNCH):
        (finding,) = findings(function, wrong, "interp")
        mismatch = finding.mismatch
        assert [(each.executor, each.verdict, each.element) for each in finding.answers] == [
            ("emu", "failed", mismatch.observed),
            ("interp", "passed", mismatch.expected[0]),
        ]
        assert sum(mismatch.spread.histogram) == mismatch.count
        assert ["sub.rn.f32" in each.text for each in finding.code] == [False, True]


@pytest.mark.parametrize(
    "reference", [accy.trace(lambda x: x + 2, VECTOR), lambda out, x: x + 2], ids=["graph", "code"]
)
def test_a_launchs_case_keeps_its_reference(reference):
    (finding,) = oracle.check(replace(LAUNCH, reference=reference), on="interp").findings
    (again,) = judge(trial_of(finding), Panel.of("interp")).findings
    assert (again.signature, again.stage) == (finding.signature, "the kernel itself")


def test_a_users_kernel_is_reduced_and_keeps_its_signature():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), grid=2, block=20)
    def racy(out, x):
        i = k.global_id()
        out[i // 2] = accy.exp(x[i]) * 3 + x[39 - i]

    (finding,) = findings(oracle.Launch(racy, args=[VECTOR, VECTOR]), "interp")
    small = shrink(finding, DeviceExecutor("interp"))
    assert small.reduced[1].ops <= 2 < small.reduced[0].ops
    (again,) = judge(trial_of(small), Panel.of("interp")).findings
    assert (again.kind, again.signature) == ("race", finding.signature)
