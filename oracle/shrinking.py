"""From a finding back to a trial, and on to the smallest case with the same signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from accy.ir import Array, Kernel, Program, Type, as_format, as_freedoms
from accy.ir.foreign import PtxKernel
from oracle.executors import DeviceExecutor, Executor, Panel, Subject
from oracle.judge import Trial, checks, judge
from oracle.reducer import Budget, count_ops, reduce
from properties import Launch
from properties.transforms import Derivation, Transform
from reports import Finding
from reports.evidence import Answer
from reports.findings import Size

# For each finding of a library call or a test, which should stay quick. `accy reduce` goes further.
QUICK_BUDGET = Budget(attempts=60, seconds=2.0)
_DEFAULT_BUDGET = Budget()


def trial_of(finding: Finding) -> Trial:
    """The finding's case. A kernel's has its reference only if that is a program."""
    function, settings = finding.program, finding.settings
    if isinstance(function, Kernel | PtxKernel):
        args = [_argument(finding, position) for position in range(len(finding.inputs))]
        shape = {key: settings[key] for key in ("grid", "block", "shared_bytes", "outputs")}
        launch = Launch(function, args=args, reference=finding.reference, **shape)
        return _trial(finding, launch, [finding.inputs[at] for at in launch.input_positions])
    return _trial(finding, function, finding.inputs)


def _argument(finding: Finding, position: int) -> Array | Type:
    """A spec, where other values may be tried.

    A kernel may meet its reference only with the sizes, indices and first contents that it had.
    """
    x = finding.inputs[position]
    format = as_format(x.dtype)
    is_data = format.is_float and x.ndim > 0 and position not in finding.settings["outputs"]
    return Type(format, x.shape) if is_data or finding.reference is None else x


def _trial(finding: Finding, function: Program | Launch, inputs: Sequence[Array]) -> Trial:
    settings, derivations = finding.settings, []
    if isinstance(function, Program) and (saved := settings.get("transform")):
        transform = Transform(saved["name"], tuple(saved["fixed"]), saved["size"])
        derivations.append(Derivation(function, transform))
    return Trial(
        function,
        tuple(inputs),
        function.name,
        finding.origin,
        allow=as_freedoms(settings.get("allow", ())),
        ulps=settings.get("ulps", {}),
        derivations=tuple(derivations),
        checks=checks.from_settings(settings.get("checks", ())),
        is_strict=bool(settings.get("strict")),
    )


def is_reducible(finding: Finding) -> bool:
    """Each step towards a smaller hang would take the whole timeout.

    PTX is not edited. A function's results and a file's checks hold only for their own inputs.
    """
    is_recorded = any(map(finding.settings.get, ("has_outside_reference", "checks")))
    return not (finding.kind == "hang" or isinstance(finding.program, PtxKernel) or is_recorded)


def shrink(
    finding: Finding, executor: Executor | None, budget: Budget = _DEFAULT_BUDGET
) -> Finding:
    """`finding` with a reduced case. `executor` is its own, or None for a transform's finding.

    What is shown of a user's program stays as it was found, in their names and at their indices.
    """
    if not is_reducible(finding):
        return finding
    is_transform = executor is None or "transform" in finding.settings
    panel = Panel(() if executor is None or is_transform else (executor,), {})
    smallest: dict[Program | Launch, Finding] = {}

    def still_fails(function: Program | Launch, inputs: Sequence[Array]) -> bool:
        found = judge(_trial(finding, function, inputs), panel).findings
        same = [each for each in found if each.signature == finding.signature]
        if same:
            smallest[function] = same[0]
        return bool(same)

    trial = trial_of(finding)
    reduction = reduce(
        trial.function,
        trial.inputs,
        still_fails,
        budget=budget,
        only_inputs=isinstance(executor, Subject),
        target=executor.device.target if isinstance(executor, DeviceExecutor) else None,
    )
    if reduction.function not in smallest:
        return finding
    small = smallest[reduction.function]
    case = {
        key: getattr(small, key)
        for key in ("program", "inputs", "settings", "reference", "code", "reproducer")
    }
    if finding.is_generated:
        shown = "kind", "cause", "what", "detail", "mismatch", "allowed_by"
        case |= {key: getattr(small, key) for key in shown}
        case["answers"] = tuple(_answer(each, small) for each in finding.answers)
        if small.mismatch and finding.mismatch:
            # One element would make a poor map.
            case["mismatch"] = replace(small.mismatch, spread=finding.mismatch.spread)
    return replace(finding, **case, reduced=(_size(finding), _size(small)))


def _answer(first: Answer, small: Finding) -> Answer:
    """Only the finding's own executor has seen the smaller case."""
    earlier = replace(first, element=None, remark=first.remark or "on the case as first found")
    return next((each for each in small.answers if each.executor == first.executor), earlier)


def _size(finding: Finding) -> Size:
    return Size(count_ops(finding.program), sum(x.size for x in finding.inputs))
