"""Wrong passes and plans in programs that are too deep for an enclosure to show them."""

from dataclasses import replace

import numpy as np
import pytest

import accy
import oracle
from accy.passes.pipeline import DEFAULT, Pipeline
from accy.passes.plan import Launch, Loop, map_steps
from accy.tracing import Value, rewrite
from oracle.judge.programs import validation
from oracle.judge.tolerance import Tolerance
from oracle.truth import is_conclusive
from reports.model import Verdict

DEPTH = 12
X, W = accy.spec(accy.f32, m=2, k=32), accy.spec(accy.f32, k=32, n=32)
RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((2, 32), "f4"), RNG.standard_normal((32, 32), "f4") / 3


def layer(x, w, activation=accy.sin):
    return activation(x.contract(w, "k").rename(n="k"))


def network(marked=DEPTH - 1):
    """Its one `tanh` is in the layer `marked`."""

    def layers(x, w):
        for number in range(DEPTH):
            x = layer(x, w, accy.tanh if number == marked else accy.sin)
        return accy.cos(x), x + 1

    return accy.trace(layers, X, W)


def scanned(x, w):
    def step(carry):
        return layer(carry[0], w, accy.tanh) * 2, carry[1] + 1  # the second carry is dead

    return accy.scan(step, (x, x), length=DEPTH)[0]


def looped(x, w):
    def step(carry):
        branch = accy.cond(carry[1] < 0, lambda: carry[0], lambda: layer(carry[0], w, accy.tanh))
        return branch * 2, carry[1] + 1

    return accy.while_loop(lambda carry: carry[1] < DEPTH, step, (x, np.int32(0)))[0]


LOOPS = [accy.trace(scanned, X, W), accy.trace(looped, X, W)]


def check(program, pipeline=DEFAULT, inputs=INPUTS, **options):
    assert not is_conclusive(oracle.reference(program, *inputs)[0]).all()
    executor = oracle.DeviceExecutor(accy.device("interp"), pipeline=pipeline)
    return oracle.check(program, on=[executor], inputs=inputs, **options)


@pytest.fixture(autouse=True)
def _no_reducing(monkeypatch):
    monkeypatch.setattr("oracle.library.shrink", lambda finding, *_: finding)


def stages(report):
    return [each.stage for each in report.findings]


def with_pass(change):
    first, *rest = DEFAULT.stages
    return Pipeline((first, ("trial", lambda graph, _: change(graph)), *rest))


def halve(trace, op):
    if op.name == "tanh":
        return [(Value(trace, *trace.emit("tanh", *op.operands, **op.attrs)) * 0.5).var]
    return None


def drop(trace, op):
    return op.operands if op.name == "tanh" else None


@pytest.mark.parametrize("math", ["strict", "fast"])
@pytest.mark.parametrize("program", [network(), *LOOPS])
def test_the_right_pipeline_passes(program, math):
    assert check(program, math=math).ok


def test_widened_and_split_ops_pass():
    def layers(x, w):
        for _ in range(DEPTH):
            y = layer(x, w).astype(accy.bf16)
            x = ((y * y - y) * y + y * 3).astype(accy.f32)
        return x.contract(w.slice(n=slice(1)), "k")

    program = accy.trace(layers, X, W).with_math({"excess"})
    passes = validation.history(oracle.DeviceExecutor("interp"), program).passes
    assert {"widen", "split"} <= {each.name for each in passes}
    for each in passes:
        assert validation.validate(each, INPUTS, Tolerance(program.math)) is Verdict.PASSED


@pytest.mark.parametrize(("rule", "math"), [(halve, "fast"), (drop, "strict")])
@pytest.mark.parametrize("program", [network(0), network(6), network(), *LOOPS])
def test_a_wrong_rewrite_is_blamed_wherever_it_is(program, rule, math):
    report = check(program, with_pass(lambda graph: rewrite(graph, rule)), math=math)
    assert stages(report) == ["trial"]


def test_swapped_outputs_are_blamed():
    def swap(graph):
        return replace(graph, body=replace(graph.body, yields=graph.body.yields[::-1]))

    assert stages(check(network(), with_pass(swap))) == ["trial"]


def test_a_pass_that_keeps_no_record_passes_only_if_it_is_seen_to_be_right(monkeypatch):
    def reparsed(change):
        return with_pass(lambda graph: accy.parse(str(change(graph))))

    assert check(network(0), reparsed(lambda graph: graph)).ok
    assert stages(check(network(), reparsed(lambda graph: rewrite(graph, halve)))) == ["trial"]
    wrong_early = reparsed(lambda graph: rewrite(graph, halve))
    assert [each.cause for each in check(network(0), wrong_early).findings] == ["error too large"]
    monkeypatch.setattr("oracle.judge.Trial.backs_enclosures", False)
    report = check(network(0), wrong_early)
    assert not report.ok
    assert "the pass trial could not be validated" in str(report)


def after(name, change):
    return DEFAULT.replace(name, lambda value, context: change(DEFAULT[name](value, context)))


def test_a_group_that_reads_the_wrong_value_is_blamed_on_fuse():
    def rewire(fused):
        *early, last = fused.nodes
        body, stale = last.graph.body, early[-2].graph.body.yields[0]
        fresh = early[-1].graph.body.yields[0]
        return replace(fused, nodes=(*early, _reading(last, body, fresh, stale)))

    assert stages(check(network(), after("fuse", rewire))) == ["fuse"]


def _reading(group, body, fresh, stale):
    def swapped(vars):
        return tuple(stale if var is fresh else var for var in vars)

    ops = tuple(replace(op, operands=swapped(op.operands)) for op in body.ops)
    body = replace(body, params=swapped(body.params), ops=ops)
    accesses = tuple((*swapped([var]), index) for var, index in group.accesses)
    return replace(group, graph=replace(group.graph, body=body), accesses=accesses)


@pytest.mark.parametrize("stage", ["schedule", "reuse"])
def test_a_launch_that_reads_the_wrong_buffer_is_blamed(stage):
    def rewire(plan):
        *early, last = plan.steps
        reads = tuple(slot if slot in plan.inputs else plan.inputs[0] for slot in last.reads)
        return replace(plan, steps=(*early, replace(last, reads=reads)))

    assert stages(check(network(), after(stage, rewire))) == [stage]


@pytest.mark.parametrize("more", [-1, 1])
def test_a_loop_with_the_wrong_number_of_trips_is_blamed(more):
    def change(step):
        return replace(step, trips=step.trips + more) if isinstance(step, Loop) else step

    pipeline = after("schedule", lambda plan: replace(plan, steps=map_steps(plan.steps, change)))
    assert stages(check(LOOPS[0], pipeline)) == ["schedule"]


def test_a_launch_of_another_graph_is_not_passed():
    def schedule(fused, context):
        halved = DEFAULT["fuse"](rewrite(fused.program, halve), context)
        plan = DEFAULT["schedule"](halved, context)
        assert all(isinstance(step, Launch) for step in plan.steps)
        return plan

    assert stages(check(network(6), DEFAULT.replace("schedule", schedule))) == ["schedule"]


def test_a_pass_cannot_grant_itself_a_freedom():
    def layers(x, w):
        for _ in range(DEPTH):
            x = layer(x, w)
        return accy.scan(lambda y: y * y + y, x, length=1)  # a kernel of its own

    pipeline = with_pass(lambda graph: graph.with_math({"contract"}))
    assert stages(check(accy.trace(layers, X, W), pipeline)) == ["trial"]


def test_a_small_error_is_found_inside_an_enclosure_that_is_conclusive():
    def nudge(trace, op):
        if op.name == "tanh":
            return [(Value(trace, *trace.emit("tanh", *op.operands, **op.attrs)) * 1.000001).var]
        return None

    program = accy.trace(lambda x, w: layer(layer(x, w, accy.tanh), w), X, W)
    pipeline = with_pass(lambda graph: rewrite(graph, nudge))
    wrong = accy.compile(program, "interp", pipeline=pipeline)(*INPUTS)
    oracle.assert_conforms(wrong, program, *INPUTS)
    executor = oracle.DeviceExecutor("interp", pipeline=pipeline)
    assert stages(oracle.check(program, on=[executor], inputs=INPUTS)) == ["trial"]
