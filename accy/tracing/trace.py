"""The one builder: it records checked ops into nested regions."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ParamSpec, Self, TypeVar

from accy import limits
from accy.host.float_mode import default_mode, is_default_mode
from accy.ir import AccyError, BufferType, Constant, Dialect, Op, Region, Source, Type, Var, infer
from accy.ir.table import check_type

P = ParamSpec("P")
R = TypeVar("R")

_ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)
_DEFINERS = {"graph": "accy.trace or accy.jit", "kernel": "k.define", "tile": "t.define"}
_TILE_AS_KERNEL = "tile", "kernel"
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The library's kernels are written as a user's are, and reports should name their lines.
_LIBRARY = os.path.join(_PACKAGE, "kernel", "library")


def user_source() -> Source | None:
    """The innermost line on the stack that is not the compiler's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        ours = file.startswith(_PACKAGE) and not file.startswith(_LIBRARY)
        if not ours and frame.f_globals.get("__name__") != "contextlib":
            return Source(file, frame.f_lineno)
        frame = frame.f_back
    return None


@dataclass(eq=False)
class Scope:
    """A region that is being built."""

    params: list[Var] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    is_open: bool = True

    def finish(self, yields: Sequence[Var] = ()) -> Region:
        return Region(tuple(self.params), tuple(self.ops), tuple(yields))


_UNDONE = Scope(is_open=False)


class Trace:
    """Builds one function. Inside `with trace:` it is the one that free functions add to.

    A trace `by_user` keeps to the stated limits, and gives each op the line that made it. The
    compiler's own traces have no limits, and give each op the line that `at` last set.
    """

    def __init__(self, dialect: Dialect, *, by_user: bool = True) -> None:
        self.dialect = dialect
        self.by_user = by_user
        self.scopes = [Scope()]
        self.producers: dict[Var, Op] = {}
        self._homes: dict[Var, Scope] = {}
        self._source: Source | None = None
        self._count = 0
        self._outer: list[Trace | None] = []

    def __enter__(self) -> Self:
        self._outer.append(_ACTIVE.get())
        _ACTIVE.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _ACTIVE.set(self._outer.pop())

    def parameter(self, type: Type | BufferType, scope: Scope | None = None) -> Var:
        """Add a parameter to a region, by default the innermost."""
        check_type(type, self.dialect)
        var, scope = Var(type), scope or self.scopes[-1]
        scope.params.append(var)
        self._homes[var] = scope
        return var

    def emit(
        self, name: str, /, *operands: Var, regions: Sequence[Region] = (), **attrs: Any
    ) -> tuple[Var, ...]:
        """Check an op and add it to the innermost region. A refused op leaves no mark."""
        source = self._source or (user_source() if self.by_user else None)
        try:
            self.check(operands)
            if self.by_user:
                limits.check("ops", self._count + 1, limits.OPS)
            types, attrs = infer(name, self.dialect, [v.type for v in operands], attrs, regions)
        except AccyError as error:
            raise error.at(source) from None
        op = Op(name, operands, tuple(map(Var, types)), attrs, tuple(regions), source)
        scope = self.scopes[-1]
        scope.ops.append(op)
        self._count += 1
        for var in op.results:
            self.producers[var] = op
            self._homes[var] = scope
        return op.results

    def producer(self, var: Var, *names: str) -> Op | None:
        """The op that made `var`, if it has one of these names."""
        op = self.producers.get(var)
        return op if op and op.name in names else None

    def constant(self, var: Var) -> Constant | None:
        """The contents of `var`, if a `constant` op made it."""
        return op.attrs["value"] if (op := self.producer(var, "constant")) else None

    def in_scope(self, var: Var) -> bool:
        return var in self._homes and self._homes[var].is_open

    def check(self, vars: Sequence[Var]) -> None:
        """Refuse to go on if this trace is finished, or one of `vars` is not in scope."""
        if not self.scopes[0].is_open:
            raise AccyError(
                "foreign_value", "this value's trace is finished. Pass it in as an argument."
            )
        for var in vars:
            home = self._homes.get(var)
            if home is None:
                raise AccyError(
                    "foreign_value", "this value is from another trace. Pass it in as an argument."
                )
            if not home.is_open:
                raise AccyError(
                    "escaped_value",
                    "this value was made inside a branch or loop, and is used outside it. "
                    "Return it from a cond, or carry it through the loop.",
                )

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """Open an inner region. Its values cannot be used once it has closed."""
        if self.by_user:
            limits.check("levels of nesting", len(self.scopes), limits.NESTING)
        scope, count = Scope(), self._count
        self.scopes.append(scope)
        try:
            with self:
                yield scope
        except BaseException:
            self._count = count
            raise
        finally:
            self.scopes.pop().is_open = False

    def region(
        self, types: Sequence[Type | BufferType], body: Callable[..., Sequence[Var]]
    ) -> Region:
        """The region that `body` builds from parameters of `types`. It may capture values."""
        with self.scope() as scope:
            yields = body(*map(self.parameter, types))
            self.check(yields)
        return scope.finish(yields)

    def finish(self, yields: Sequence[Var] = ()) -> Region:
        self.check(yields)
        self.scopes[0].is_open = False
        return self.scopes[0].finish(yields)

    @contextmanager
    def at(self, source: Source | None) -> Iterator[None]:
        """Give `source` to the ops that are added inside."""
        outer, self._source = self._source, source or self._source
        try:
            yield
        finally:
            self._source = outer

    def attempt(self, action: Callable[[], R]) -> R:
        """Run `action`. If it is refused, drop the ops that it added and name the user's line."""
        mark = self.mark()
        try:
            return action()
        except AccyError as error:
            self.undo(mark)
            raise error.at(self._source or user_source()) from None

    def mark(self) -> tuple[int, int]:
        """A point in the innermost region that `undo` can go back to."""
        return len(self.scopes[-1].ops), self._count

    def undo(self, mark: tuple[int, int]) -> None:
        """Drop the ops that were added since `mark`. Their values cannot be used again."""
        length, self._count = mark
        ops = self.scopes[-1].ops
        for op in ops[length:]:
            self._homes.update(dict.fromkeys(op.results, _UNDONE))
        del ops[length:]


def active_trace() -> Trace | None:
    return _ACTIVE.get()


def current_trace(dialect: Dialect) -> Trace:
    """The active trace. A tile kernel counts as a kernel, whose branches and loops it shares."""
    trace = _ACTIVE.get()
    if trace is None or (trace.dialect != dialect and (trace.dialect, dialect) != _TILE_AS_KERNEL):
        inside = _DEFINERS[dialect]
        raise AccyError("no_trace", f"this works only in a function given to {inside}")
    return trace


def step(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of a language: it adds all of its ops or none, and errors name the line.

    It runs in the default floating-point mode.
    """

    @functools.wraps(function)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_default_mode():
            with default_mode():
                return attempt(*args, **kwargs)
        if trace := _ACTIVE.get():
            return trace.attempt(lambda: function(*args, **kwargs))
        try:
            return function(*args, **kwargs)
        except AccyError as error:
            raise error.at(user_source()) from None

    return attempt
