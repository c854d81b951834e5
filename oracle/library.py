"""The oracle's functions. They run in the caller's process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from accy.ir import AccyError, Math, Program, Target, as_freedoms, as_target
from oracle.environment import new_report
from oracle.executors import Choice, Panel, Subject
from oracle.inputs import by_name, by_position
from oracle.judge import Trial, judge
from oracle.truth import Enclosure, evaluate
from properties import InputSet, Launch, choose_inputs
from reports import Report


def check(
    program: Program | Launch,
    *,
    on: Choice | Iterable[Choice] | None = None,
    math: Math | None = None,
    inputs: Any = None,
    seed: int = 0,
    target: Target | str | None = None,
    subject: Callable[..., Any] | None = None,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
) -> Report:
    """Judge a program or a launch on each executor, or judge a `subject` that claims to compute it.

    `inputs` is a sequence of arguments, or a mapping from the inputs' names; without it, a set of
    every kind is generated from `seed`. `math` replaces the freedoms that the program records.
    `allow` grants further ones, and `ulps` gives ops an error of their own.
    """
    _require(program, Program | Launch)
    if subject is None:
        panel = Panel.of(on, None if target is None else as_target(target))
    elif callable(subject) and on is None and isinstance(program, Program):
        panel = Panel.of([Subject(subject)])
    else:
        raise AccyError("bad_operand", "a subject is a function, for a program, in place of on=")
    function = program if math is None else program.with_math(math)
    granted = as_freedoms(allow)
    report = new_report(panel, seed)
    for given in _input_sets(function, inputs, seed):
        origin = f"{function.name} on {given.kind} inputs"
        trial = Trial(function, given.arrays, function.name, origin, (), granted, ulps or {}, True)
        report.add(judge(trial, panel))
    return report


def assert_conforms(
    actual: Any,
    program: Program,
    *inputs: Any,
    allow: Math = (),
    ulps: Mapping[str, float] | None = None,
) -> None:
    """Raise `AssertionError` unless `actual` is conclusively what `program` makes of `inputs`."""
    __tracebackhide__ = True
    _require(program, Program)
    report = check(program, subject=lambda *_: actual, inputs=inputs, allow=allow, ulps=ulps)
    if not report.ok:
        raise AssertionError(f"{report.summary}\n{report}")


def reference(
    program: Program, *inputs: Any, allow: Math = (), ulps: Mapping[str, float] | None = None
) -> list[Enclosure]:
    """What each output may be: from `lo` to `hi`, or a NaN where `may_be_nan`."""
    _require(program, Program)
    return evaluate(program, by_position(program, inputs), allow=allow, ulps=ulps)


def _require(program: object, kinds: Any) -> None:
    if not isinstance(program, kinds):
        raise AccyError(
            "bad_operand",
            f"a {type(program).__name__} is not a program. "
            "Use accy.trace on a function; oracle.check also takes a kernel in an oracle.Launch.",
        )


def _input_sets(function: Program | Launch, inputs: Any, seed: int) -> Iterable[InputSet]:
    if inputs is None:
        return choose_inputs(function, seed=seed)
    if isinstance(inputs, Mapping):
        return [InputSet("the given", by_name(function, inputs))]
    arguments = inputs if isinstance(inputs, tuple | list) else [inputs]
    return [InputSet("the given", by_position(function, arguments))]
