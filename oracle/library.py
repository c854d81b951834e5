"""The oracle's Python functions. Only `cpu`'s machine code runs outside the caller's process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from accy.host.float_mode import in_default_mode
from accy.host.memory import room_for
from accy.ir import AccyError, Array, Math, Program, Target, as_target, require
from accy_startup.listener import listener
from oracle.executors.device import isolated
from oracle.executors.frameworks import Framework, PyTorch, import_reference
from oracle.executors.registry import Choice, Panel
from oracle.executors.subject import Computed, Subject
from oracle.judge import Trial, judge
from oracle.judge.inputs.aliases import require_unchanged
from oracle.judge.inputs.generated import generate, input_kinds, is_informative
from oracle.judge.inputs.given import by_name, by_position
from oracle.judge.inputs.indices import in_range
from oracle.judge.launches.reference_program import as_program
from oracle.judge.programs.black_box import drop_incidental
from oracle.judge.sizes import require_within_limits
from oracle.judge.tolerance import allowances
from oracle.reducer.findings import QUICK_BUDGET, shrink
from oracle.running.environment import must_judge, new_report
from oracle.truth import Enclosure, evaluate
from properties import InputSet, Launch
from properties.references import is_module
from reports import Report, files
from reports.checkpoints import supersede
from reports.settings import Standard


@in_default_mode
def check(
    program: Program | Launch | Callable[..., Any],
    *,
    on: Choice | Iterable[Choice] | None = None,
    math: Math | None = None,
    inputs: Any = None,
    seed: int | None = None,
    target: Target | str | None = None,
    subject: Callable[..., Any] | None = None,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
    timeout: float = 60,
    out: str | Path | None = None,
    standard: str = "default",
) -> Report:
    """Judge a program or a launch on each executor, or judge a `subject` that claims to compute it.

    `inputs` is a sequence of arguments, or a mapping from the inputs' names; without it, a set of
    every kind is generated from `seed`. `math` replaces the freedoms that the program records,
    and "strict" also withholds those that an executor declares. `allow` grants further ones, and
    `ulps` sets the error allowed for each op. A kernel on `cpu` has hung after `timeout` seconds.
    The report and its cases are saved in the folder `out`.
    Under pytest, `on` and `seed` default to --accy-on and --accy-seed; else the seed is 0.

    Under `standard="accuracy"` a result need only be as close to the true value as a sound
    implementation's, and `allow` may also name an accumulator, such as "bf16_accumulator".
    `program` may be a PyTorch or JAX function or module, if `inputs` are that library's. The
    subject then takes the same.
    """
    rules, framework = Standard.of(standard), PyTorch() if is_module(subject) else Framework()
    if callable(program) and not isinstance(program, Program):
        arguments = inputs if isinstance(inputs, tuple | list) else [inputs]
        program, framework = import_reference(program, arguments)
        inputs = framework.plain(program, arguments)
    _require(program, rules)
    is_time = isinstance(timeout, Real) and timeout > 0
    require(is_time, "bad_number", f"timeout={timeout!r} is not a positive number of seconds")
    caller = listener()
    seed = caller.seed if seed is None else seed
    require(isinstance(seed, Integral), "bad_number", f"seed={seed!r} is not a whole number")
    seed = int(seed) % 2**64  # as the generators take it; a report holds no negative number
    ulps = {} if ulps is None else ulps
    require(isinstance(ulps, Mapping), "bad_operand", 'ulps is by op, as in ulps={"tanh": 5}')
    is_chosen = on is not None
    if subject is None:
        on = caller.on if on is None else on
        panel = Panel.of(on, None if target is None else as_target(target))
        panel = replace(panel, executors=tuple(isolated(each, timeout) for each in panel.executors))
    elif callable(subject) and on is None:
        if isinstance(program, Launch):
            program = as_program(program, None if inputs is None else _given(program, inputs))
        kind = Computed if isinstance(subject, _Result) else Subject
        panel = Panel.of([kind(subject, framework=framework)])
    else:
        raise AccyError("bad_operand", "a subject is a function, and is in place of on=")
    function = program if math is None else program.with_math(math)
    granted, is_strict = allowances(allow, rules), math is not None and not function.math
    if isinstance(subject, _Result) and isinstance(program, Program):
        require_unchanged(program, framework.result(program, subject()), inputs)
    report = new_report(panel, seed)
    report.named_executors = must_judge(panel.names if is_chosen else ())
    name = function.name
    blank = Trial(
        function, (), name, name, allow=granted, ulps=ulps, must_decide=True, is_strict=is_strict
    )
    blank = replace(blank, standard=rules, seed=seed)
    with nullcontext() if out is None else files.reserved(Path(out)):
        if out is not None:
            supersede(Path(out))
        with room_for(f"judging {name}"):
            _judge_each(report, blank, _input_sets(blank, inputs), panel)
        # The inputs may be the caller's own arrays, and a finding outlives the call.
        report.findings = [
            replace(each, inputs=tuple(map(np.array, each.inputs))) for each in report.findings
        ]
        if subject is not None:
            report.findings = drop_incidental(report.findings)
        # A subject may be valid only on the given inputs, so those are not reduced.
        if subject is None or inputs is None:
            executors = {each.name: each for each in panel.executors}
            report.findings = [
                shrink(finding, executors[finding.executor], QUICK_BUDGET)
                for finding in report.findings
            ]
        if out is not None:
            files.write(report, Path(out))
    caller.heard.append(report)
    return report


def assert_conforms(
    actual: Any,
    program: Program | Launch,
    *inputs: Any,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
) -> None:
    """Raise `AssertionError` unless `actual` is conclusively a correct result on `inputs`."""
    __tracebackhide__ = True

    def subject(*_: Any) -> Any:
        return actual

    subject.__qualname__ = _caller()
    _asserted(check(program, subject=subject, inputs=inputs, allow=allow, ulps=ulps))


def assert_accurate(
    actual: Any, reference: Program | Launch | Callable[..., Any], *inputs: Any, allow: Math = ()
) -> Report:
    """Raise `AssertionError` unless `actual` is as accurate as a sound implementation's result.

    `reference` is a program, or a PyTorch or JAX function or module, as the type of `inputs`
    shows. `allow` may name freedoms such as "tf32", and accumulators such as "bf16_accumulator".
    An inconclusive test raises too. The report of a pass says if only a sample was judged.
    """
    __tracebackhide__ = True
    subject = _Result(actual, _caller())
    return _asserted(
        check(reference, subject=subject, inputs=inputs, allow=allow, standard="accuracy")
    )


class _Result:
    """A subject that only returns what has been computed."""

    def __init__(self, actual: Any, name: str) -> None:
        self._actual, self.__name__ = actual, name

    def __call__(self) -> Any:
        return self._actual


def _caller() -> str:
    """Name the assertion's caller. Signatures use it, since the code under test is unknown."""
    caller = sys._getframe(2).f_code
    return f"{Path(caller.co_filename).name}:{caller.co_qualname}"


def _asserted(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(f"{report.summary}\n{report}")
    return report


@in_default_mode
def reference(
    program: Program | Launch,
    *inputs: Any,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
) -> list[Enclosure]:
    """The enclosure of each output: from `lo` to `hi`, or a NaN where `may_be_nan`."""
    _require(program)
    with room_for(f"the reference of {program.name}"):
        arrays = tuple(map(np.array, by_position(program, inputs)))
        program = as_program(program, arrays) if isinstance(program, Launch) else program
        return evaluate(program, arrays, allow=allow, ulps=ulps)


def _require(program: object, standard: Standard = Standard.DEFAULT) -> None:
    if not isinstance(program, Program | Launch):
        raise AccyError(
            "bad_operand",
            f"this {type(program).__name__} is not a program. "
            "Give a PyTorch or JAX function, use accy.trace on one of accy's, "
            "or put a kernel in an oracle.Launch.",
        )
    require_within_limits(program, standard)


def _judge_each(report: Report, blank: Trial, input_sets: Iterable[InputSet], panel: Panel) -> None:
    for given in input_sets:
        origin = f"{blank.group} on {given.kind} inputs"
        trial = replace(
            blank, inputs=given.arrays, origin=origin, is_informative=is_informative(given.kind)
        )
        report.add(judge(replace(trial, input_kind=given.kind), panel))
        if any(finding.kind == "hang" for finding in report.findings):
            report.notes.append("no further inputs were tried after the hang")
            break


def _input_sets(blank: Trial, inputs: Any) -> Iterable[InputSet]:
    function = blank.function
    if inputs is None:
        kinds = input_kinds(function, blank.standard)
        # One set at a time, since all of them together may not fit in memory.
        return (InputSet(kind, generate(function, kind, blank.seed)) for kind in kinds)
    arrays = in_range(function, _given(function, inputs))
    # An executor might change them. But a copy would double the memory that a real shape takes.
    is_copied = blank.standard is Standard.DEFAULT
    return [InputSet("the given", tuple(map(np.array, arrays)) if is_copied else arrays)]


def _given(function: Program | Launch, inputs: Any) -> tuple[Array, ...]:
    if isinstance(inputs, Mapping):
        return by_name(function, inputs)
    return by_position(function, inputs if isinstance(inputs, tuple | list) else [inputs])
