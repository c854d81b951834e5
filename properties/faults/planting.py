"""What a planted fault is, and the two ways to plant one: edit a function, or add a rewrite."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from types import CodeType, FunctionType
from typing import Any

from accy.ir import AccyError, require
from accy.passes.pipeline import DEFAULT, Context, Pipeline
from accy.passes.plan import Launch, Plan, Step, map_steps
from accy.tracing import prune, rewrite
from accy.tracing.rewrite import Rule


class Kind(StrEnum):
    """The kinds of fault that real compilers have shipped, and one for the rest."""

    NAN_LOST = "NaN lost"
    SIGNED_ZERO = "signed zero"
    UNSOUND_REWRITE = "unsound rewrite"
    CAST_PAIR = "cast pair removed"
    DOUBLE_ROUNDING = "double rounding"
    TIE_OR_MODE = "wrong tie or mode"
    EXCESS_PRECISION = "excess precision"
    CONTRACTION = "unasked contraction"
    FLUSH = "subnormal flush"
    FLOAT_TO_INTEGER = "float to integer"
    DIVISION_AND_SHIFT = "division and shift edges"
    NARROW_WRAP = "narrow wrap skipped"
    OFFSETS = "32-bit offsets"
    VECTOR_TAIL = "vector tail"
    REDUCTION_INIT = "reduction init"
    SCATTER_DUPLICATES = "scatter duplicates"
    EARLY_REUSE = "buffer reused too early"
    LOOP_SWAP = "loop-carried swap"
    BARRIER = "missing barrier"
    LARGE_ARGUMENTS = "large arguments"
    POW = "pow special cases"
    GRADIENT = "wrong gradient"
    OTHER = "other"


@dataclass(frozen=True)
class Edit:
    """A bug in one of accy's functions: `new` where its source has `old`. No file changes.

    `function` is "module:name", with the module counted from `accy`.
    """

    function: str
    old: str
    new: str

    @contextmanager
    def applied(self) -> Iterator[None]:
        # Tables and other modules hold the function itself, so it is the code that is swapped.
        function, edited = _compiled(self)
        sound, function.__code__ = function.__code__, edited
        try:
            yield
        finally:
            function.__code__ = sound


@functools.cache
def _compiled(edit: Edit) -> tuple[FunctionType, CodeType]:
    try:
        function = inspect.unwrap(pkgutil.resolve_name(f"accy.{edit.function}"))
    except (ImportError, AttributeError):
        raise AccyError("stale_fault", f"accy has no {edit.function}") from None
    lines, first = inspect.getsourcelines(function)
    source = textwrap.dedent("".join(lines))
    count = source.count(edit.old)
    require(count == 1, "stale_fault", f"{edit.function} has {edit.old!r} {count} times")
    edited = "\n" * (first - 1) + source.replace(edit.old, edit.new)
    module = compile(edited, function.__code__.co_filename, "exec")
    codes = (each for each in module.co_consts if isinstance(each, CodeType))
    return function, next(code for code in codes if code.co_name == function.__name__)


@dataclass(frozen=True)
class PlantedFault:
    """`change` is an edit that holds while `stage` runs, or a rule that rewrites what it gives.

    `stage` is one of the pipeline's, or a transform. It is run on `device`, unless it is in a
    transform, whose wrong program every device would run faithfully. Where the stage gives a plan,
    a rule rewrites the kernels of one `schedule`, or of all.
    """

    name: str
    stage: str
    kind: Kind
    change: Edit | Rule
    device: str = "cpu"
    schedule: str | None = None

    @property
    def is_in_transform(self) -> bool:
        return self.stage not in DEFAULT

    def pipeline(self) -> Pipeline:
        return DEFAULT if self.is_in_transform else DEFAULT.replace(self.stage, self._stage)

    def applied(self) -> AbstractContextManager[None]:
        """Hold the edit, if there is one. It is an error if accy no longer has what it edits."""
        return self.change.applied() if isinstance(self.change, Edit) else nullcontext()

    def rewritten(self, result: Any) -> Any:
        """The stage's `result` after the rule, if there is one."""
        if isinstance(rule := self.change, Edit):
            return result
        if not isinstance(result, Plan):
            return prune(rewrite(result, rule))

        def with_fault(step: Step) -> Step:
            if isinstance(step, Launch) and self.schedule in (None, step.schedule):
                return replace(step, kernel=self.rewritten(step.kernel))
            return step

        return replace(result, steps=map_steps(result.steps, with_fault))

    def _stage(self, value: Any, context: Context) -> Any:
        with self.applied():
            return self.rewritten(DEFAULT[self.stage](value, context))
