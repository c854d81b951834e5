"""The search for the first stage of a pipeline whose own output is wrong.

No other pipeline is consulted, since a real fault would be in all of them. The caller judges each
graph by the reference, and each plan on the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from accy.ir import Kernel, Op, Program, Region, Var, verify
from accy.ir.launches import as_block, as_grid
from accy.passes import plan as steps
from accy.passes.fuse import Fused, Unfused
from accy.passes.pipeline import Context, Pipeline
from accy.passes.plan import Plan, map_steps
from accy.tracing import Trace, inline
from oracle.executors.device import DeviceExecutor
from oracle.judge.outcomes import Fault, FaultError, Guard, back_end, blaming
from properties import Launch

# The stage at which an authored kernel enters a pipeline.
FIRST_FOR_KERNELS = "spend"


def first_wrong(
    executor: DeviceExecutor,
    function: Program | Launch,
    is_wrong: Callable[[Program | Plan], bool],
    guard: Guard,
) -> tuple[str, Fault | None]:
    """The first stage whose output is wrong, or else the back end.

    With it comes what was raised, if the stage did not finish, or its output is malformed, or the
    sanitizer rejects that.
    """
    pipeline, value = _start(executor, function)
    judged: Program | Plan = value
    for name, stage in pipeline.stages:
        if name == "emit":
            break
        try:
            with guard(executor.name, name), blaming(name, "compiling"):
                value = stage(value, context_of(executor))
                before, judged = judged, _meaning(value)
                if not _is_same(before, judged) and is_wrong(judged):
                    return name, None
        except FaultError as error:
            return name, error.fault
    return back_end(executor.device.backend.language), None


def context_of(executor: DeviceExecutor) -> Context:
    return Context(executor.device.target, executor.device.backend)


def lowered(executor: DeviceExecutor, launch: Launch) -> steps.Launch:
    """An authored kernel after the executor's last stages."""
    return kernels(executor, launch, list(executor.pipeline)[-1])[0]


def kernels(
    executor: DeviceExecutor, function: Program | Launch, through: str = "expand"
) -> list[steps.Launch]:
    pipeline, start = _start(executor, function)
    plan: Plan = pipeline.through(through)(start, context_of(executor))
    return plan.launches


def latest(step: steps.Launch) -> Kernel:
    """The kernel's most lowered form so far, with no freedoms left."""
    return replace(step.expanded or step.kernel, math=frozenset())


def unlowered(plan: Plan) -> Plan:
    """`plan` with its latest kernels in place of any code, so that the interpreter can run it."""

    def change(step: steps.Step) -> steps.Step:
        if isinstance(step, steps.Launch):
            return replace(step, kernel=latest(step), lowered=None)
        return step

    return replace(plan, steps=map_steps(plan.steps, change))


def _start(executor: DeviceExecutor, function: Program | Launch) -> tuple[Pipeline, Program | Plan]:
    pipeline = executor.pipeline
    if isinstance(function, Program):
        return pipeline, function
    nothing = Program.of(function.name, Region((), (), ()), function.math)
    assert isinstance(function.kernel, Kernel)
    assert function.grid is not None
    assert function.block is not None
    shape = as_grid(function.grid), as_block(function.block)
    step = steps.Launch(function.kernel, "authored", *shape, nothing, (), ())
    rest = Pipeline(pipeline.stages[list(pipeline).index(FIRST_FOR_KERNELS) :])
    return rest, Plan(nothing, executor.device.target, (), (), (step,))


def _meaning(value: Program | Fused | Plan) -> Program | Plan:
    """Verify a stage's output, and return it in a form that can be run."""
    if isinstance(value, Plan):
        for step in value.launches:
            verify(latest(step))
        return value
    graph = joined(value) if isinstance(value, Fused) else value
    verify(graph)
    return graph


def _is_same(a: Program | Plan, b: Program | Plan) -> bool:
    if isinstance(a, Program) or isinstance(b, Program):
        return a == b
    return _outline(a) == _outline(b)


def _outline(plan: Plan) -> object:
    return str(plan), [(latest(step), step.scalars) for step in plan.launches]


def joined(fused: Fused) -> Program:
    """The one graph that the groups make when they run in order."""
    program = fused.program
    groups = [node for node in fused.nodes if not isinstance(node, Unfused)]
    with Trace("graph", by_user=False) as trace:
        params = [trace.parameter(var.type) for var in program.body.params]
        body = trace.finish(_in_order(trace, fused, *params))
    return replace(program, body=body, math=program.math.union(*(g.graph.math for g in groups)))


def _in_order(trace: Trace, fused: Fused, *params: Var) -> Sequence[Var]:
    body = fused.program.body
    values = dict(zip(body.params, params, strict=True))
    for node in fused.nodes:
        region = _alone(node) if isinstance(node, Unfused) else node.graph.body
        results = inline(trace, region, [values[var] for var in region.params])
        values.update(zip(region.yields, results, strict=True))
    return [values[var] for var in body.yields]


def _alone(node: Unfused) -> Region:
    op: Op = node.op
    if node.bodies:
        op = replace(op, regions=tuple(joined(body).body for body in node.bodies))
    return Region(tuple(dict.fromkeys(op.operands)), (op,), op.results)
