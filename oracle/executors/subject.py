"""A user's function as an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accy.host.float_mode import callers_mode
from accy.ir import Array, Port, Program
from oracle.executors.frameworks import Framework
from oracle.executors.interface import Executor


@dataclass(frozen=True)
class Subject(Executor):
    """Any function that claims to compute the program."""

    function: Callable[..., Any]
    name: str = "subject"
    framework: Framework = field(default_factory=Framework)

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        returned = self.framework.result(program, self._call(program, inputs))
        if program.results.kind == "leaf" and _is_wrapped(returned, program.outputs[0]):
            (returned,) = returned
        is_bare = len(program.outputs) == 1 and not isinstance(returned, tuple | list | dict)
        leaves = [returned] if is_bare else program.results.leaves(returned, "the result")
        return list(map(_typed, leaves, program.outputs))

    def _call(self, program: Program, inputs: Sequence[Array]) -> Any:
        # The inputs overflow on purpose, so NumPy's warnings say nothing of the subject.
        with np.errstate(all="ignore"), callers_mode():
            return self.function(*self.framework.arguments(program, inputs))


class Computed(Subject):
    """A result that already exists. Its `function` returns that, so no input is copied."""

    def _call(self, program: Program, inputs: Sequence[Array]) -> Any:
        return self.function()


@dataclass(frozen=True, kw_only=True)
class Original(Subject):
    """The `function` that the program was imported from, as `executor` runs it through `call`.

    `uncompiled` is the same function without the compiler, if there is one.
    """

    executor: Executor
    call: Callable[[Program, Sequence[Array]], Sequence[Any]]
    uncompiled: Original | None = None

    def __post_init__(self) -> None:
        for name in ("name", "freedoms", "ulps", "open_cases"):
            object.__setattr__(self, name, getattr(self.executor, name))

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Any]:
        return list(map(_typed, self.call(program, inputs), program.outputs))


def _is_wrapped(value: Any, port: Port) -> bool:
    """Other compilers' graphs return even a lone result in a tuple."""
    is_single = isinstance(value, tuple | list) and len(value) == 1
    return is_single and getattr(value[0], "shape", None) == port.shape


def _typed(value: Any, port: Port) -> Any:
    """Python's numbers have no format, so they take the output's if it holds them."""
    if hasattr(value, "dtype"):
        return value
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        return given
    with np.errstate(all="ignore"):
        converted = given.astype(port.format.dtype)
        holds = np.array_equal(converted.astype(given.dtype), given, equal_nan=True)
    return converted if holds else given
