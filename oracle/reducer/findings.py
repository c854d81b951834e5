"""Rebuild a finding's trial, and reduce it to the smallest case with the same signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from accy.host.float_mode import in_default_mode
from accy.ir import Array, Kernel, Program, Type, as_format
from accy.ptx_kernel import PtxKernel
from oracle.accuracy import as_allowances
from oracle.executors.device import DeviceExecutor
from oracle.executors.interface import Executor
from oracle.executors.registry import Panel
from oracle.executors.subject import Subject
from oracle.judge import Trial, judge
from oracle.judge.launches.recorded import RecordedLaunch
from oracle.judge.programs import checks
from oracle.reducer import Budget, count_ops, reduce
from properties import Launch
from properties.cases import Devices
from properties.launches import layouts_in
from properties.transforms import Derivation, Transform
from reports import Finding
from reports.evidence import Answer
from reports.findings import Cause, Size
from reports.settings import Standard, identity_in

# For each finding of a library call or a test, which should stay quick. `accy reduce` goes further.
QUICK_BUDGET = Budget(attempts=60, seconds=2.0)
_DEFAULT_BUDGET = Budget()


def trial_of(finding: Finding) -> Trial:
    """The finding's case. A kernel's has its reference only if that is a program."""
    function, settings = finding.program, finding.settings
    if finding.memory:
        return _trial(finding, RecordedLaunch.of_case(finding), ())
    if isinstance(function, Kernel | PtxKernel):
        args = [_argument(finding, position) for position in range(len(finding.inputs))]
        shape = {key: settings[key] for key in ("grid", "block", "shared_bytes", "outputs")}
        shape["scratch"] = settings.get("scratch", ())
        shape["layouts"] = layouts_in(settings)
        launch = Launch(function, args=args, reference=finding.reference, **shape)
        return _trial(finding, launch, [finding.inputs[at] for at in launch.input_positions])
    return _trial(finding, function, finding.inputs)


def _argument(finding: Finding, position: int) -> Array | Type:
    """A spec, where other values may be tried.

    A kernel may meet its reference only with the sizes, indices and first contents that it had.
    """
    x = finding.inputs[position]
    if finding.cause == Cause.NEVER_WRITTEN:
        return x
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
        allow=as_allowances(settings.get("allow", ())),
        ulps=settings.get("ulps", {}),
        derivations=tuple(derivations),
        checks=checks.from_settings(settings.get("checks", ())),
        is_strict=bool(settings.get("strict")),
        identity=identity_in(settings),
        must_write=finding.cause == Cause.NEVER_WRITTEN,
        standard=Standard.of(settings.get("standard", Standard.DEFAULT)),
        seed=settings.get("seed", 0),
        devices=Devices(is_large=bool(settings.get("is_large"))),
    )


def is_reducible(finding: Finding) -> bool:
    """Each step towards a smaller hang would take the whole timeout.

    PTX and a PyTorch function are not edited.
    A function's results and a file's checks hold only for their own inputs.
    An output that is never written would stay so in an empty kernel.
    A smaller case would weaken a statistical verdict, down to the very limit of the test.
    """
    if finding.cause in (Cause.NEVER_WRITTEN, *Cause.statistical()):
        return False
    if finding.settings.get("needs_function"):
        return False
    is_recorded = any(map(finding.settings.get, ("has_outside_reference", "checks")))
    return not (finding.kind == "hang" or isinstance(finding.program, PtxKernel) or is_recorded)


@in_default_mode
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
        trial = replace(_trial(finding, function, inputs), only_enclosures=True)
        found = judge(trial, panel).findings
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
        wrong_output=finding.mismatch.output if finding.mismatch else None,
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
