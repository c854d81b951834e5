"""The oracle's functions. They run in the caller's process, but for `cpu`'s machine code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from accy.ir import AccyError, Array, Math, Program, Target, as_freedoms, as_target, require
from accy.ir.memory import room_for
from oracle.environment import new_report
from oracle.executors import Choice, Panel, Subject, isolated
from oracle.inputs import by_name, by_position, is_telling
from oracle.judge import Trial, judge
from oracle.judge.opaque import without_accidents
from oracle.judge.sizes import require_modest
from oracle.listening import listener
from oracle.restating import as_program
from oracle.shrinking import QUICK_BUDGET, shrink
from oracle.truth import Enclosure, evaluate
from properties import INPUT_KINDS, InputSet, Launch, choose_inputs
from reports import Report, files


def check(
    program: Program | Launch,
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
) -> Report:
    """Judge a program or a launch on each executor, or judge a `subject` that claims to compute it.

    `inputs` is a sequence of arguments, or a mapping from the inputs' names; without it, a set of
    every kind is generated from `seed`. `math` replaces the freedoms that the program records,
    and "strict" also withholds those that an executor declares. `allow` grants further ones, and
    `ulps` gives ops an error of their own. A kernel on `cpu` has hung after `timeout` seconds.
    The report and its cases are saved in the folder `out`.
    Under pytest, `on` and `seed` default to --accy-on and --accy-seed; else the seed is 0.
    """
    _require(program)
    is_time = isinstance(timeout, Real) and timeout > 0
    require(is_time, "bad_number", f"timeout={timeout!r} is not a positive number of seconds")
    caller = listener()
    seed = caller.seed if seed is None else seed
    require(isinstance(seed, Integral), "bad_number", f"seed={seed!r} is not a whole number")
    seed = int(seed) % 2**64  # as the generators take it; a report holds no negative number
    ulps = {} if ulps is None else ulps
    require(isinstance(ulps, Mapping), "bad_operand", 'ulps is by op, as in ulps={"tanh": 5}')
    if subject is None:
        on = caller.on if on is None else on
        panel = Panel.of(on, None if target is None else as_target(target))
        panel = replace(panel, executors=tuple(isolated(each, timeout) for each in panel.executors))
    elif callable(subject) and on is None:
        if isinstance(program, Launch):
            program = as_program(program, None if inputs is None else _given(program, inputs))
        panel = Panel.of([Subject(subject)])
    else:
        raise AccyError("bad_operand", "a subject is a function, and is in place of on=")
    function = program if math is None else program.with_math(math)
    granted, is_strict = as_freedoms(allow), math is not None and not function.math
    report = new_report(panel, seed)
    if out is not None:
        files.claim(Path(out))
    name = function.name
    blank = Trial(
        function, (), name, name, allow=granted, ulps=ulps, must_decide=True, is_strict=is_strict
    )
    with room_for(f"judging {name}"):
        _judge_each(report, blank, _input_sets(function, inputs, seed), panel)
    if subject is not None:
        report.findings = without_accidents(report.findings)
    # A subject may be right to know only the inputs that it was given.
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
    """Raise `AssertionError` unless `actual` is conclusively what `program` makes of `inputs`."""
    __tracebackhide__ = True
    report = check(program, subject=lambda *_: actual, inputs=inputs, allow=allow, ulps=ulps)
    if not report.ok:
        raise AssertionError(f"{report.summary}\n{report}")


def reference(
    program: Program | Launch,
    *inputs: Any,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
) -> list[Enclosure]:
    """What each output may be: from `lo` to `hi`, or a NaN where `may_be_nan`."""
    _require(program)
    with room_for(f"the reference of {program.name}"):
        arrays = by_position(program, inputs)
        program = as_program(program, arrays) if isinstance(program, Launch) else program
        return evaluate(program, arrays, allow=allow, ulps=ulps)


def _require(program: object) -> None:
    if not isinstance(program, Program | Launch):
        raise AccyError(
            "bad_operand",
            f"this {type(program).__name__} is not a program. "
            "Use accy.trace on a function, or put a kernel in an oracle.Launch.",
        )
    require_modest(program)


def _judge_each(report: Report, blank: Trial, input_sets: Iterable[InputSet], panel: Panel) -> None:
    for given in input_sets:
        origin = f"{blank.group} on {given.kind} inputs"
        trial = replace(
            blank, inputs=given.arrays, origin=origin, is_telling=is_telling(given.kind)
        )
        report.add(judge(trial, panel))
        if any(finding.kind == "hang" for finding in report.findings):
            report.notes.append("no further inputs were tried after the hang")
            break


def _input_sets(function: Program | Launch, inputs: Any, seed: int) -> Iterable[InputSet]:
    if inputs is None:
        # One set at a time, since all of them together may not fit in memory.
        kinds = INPUT_KINDS if function.inputs else INPUT_KINDS[:1]
        return (choose_inputs(function, seed=seed, kinds=[kind])[0] for kind in kinds)
    return [InputSet("the given", _given(function, inputs))]


def _given(function: Program | Launch, inputs: Any) -> tuple[Array, ...]:
    if isinstance(inputs, Mapping):
        return by_name(function, inputs)
    return by_position(function, inputs if isinstance(inputs, tuple | list) else [inputs])
