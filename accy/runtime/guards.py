"""Notices when something that a traced function read from outside its arguments has changed.

Starting from the function, this follows closure variables, defaults, globals, the items of
containers, and each attribute whose name appears in the code that it has found so far, or every
attribute where names are computed. It does not look inside libraries' code. Each value that it
passes gets a *guard*, which says if it is still the same.
"""

from __future__ import annotations

import dis
import functools
import operator
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

import numpy as np

from accy.ir.custom import registered
from accy.tensor.concrete import Concrete
from accy.tensor.dlpack import GpuArray, is_torch_tensor, take

Guard: TypeAlias = Callable[[], bool]

_MISSING = object()
_LIBRARIES = sys.stdlib_module_names | {"accy"}
_INSTALLED = re.compile(r"\b(site|dist)-packages\b")
# Python calls these methods although the code does not name them.
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__init__", "_value_")
# Code that uses one of these may read attributes and globals that it does not name.
_REFLECTIVE = frozenset(
    {"getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple", "globals"}
)
_SCALARS = int, float, complex, str, bytes, type(None), np.generic


@contextmanager
def watching(function: object, *statics: object) -> Iterator[list[Guard]]:
    """Trace inside this. Afterwards the list has the guards for `function` and its `statics`."""
    guards: list[Guard] = []
    before = _Walk(function, statics)
    yield guards
    # What the function changes by itself, such as a log of its calls, must not make it stale.
    # What it sets up on first use, in place of None, is state like any other.
    own = {place for place, holds in before.guards.items() if not holds()} - before.unset
    guards += [x for place, x in _Walk(function, statics).guards.items() if place not in own]
    if calls := dict(registered()):
        guards.append(lambda: all(registered().get(key) is old for key, old in calls.items()))


class _Walk:
    def __init__(self, function: object, statics: Iterable[object]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.unset: set[Hashable] = set()
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._names = set(_IMPLICIT)
        self._owners: list[object] = []
        self._seen: dict[int, object] = {}
        self._pending = [function, *statics]
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if not isinstance(value, _SCALARS) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            # A method that was found late may name further attributes of any object.
            for owner in self._owners:
                self._attributes(owner)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Concrete):
            self._pending.append(value.contents)
        elif isinstance(value, np.ndarray | GpuArray) or is_torch_tensor(value):
            self.guards[id(value)] = _same_contents(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._pending += value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, ModuleType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if not self._is_library(name):
                self._owners.append(value)
            self._pending += getattr(value, "__bases__", ())
        elif not type(value).__module__.startswith("accy."):  # whose objects are immutable
            if isinstance(value, dict | list | set | deque | tuple | frozenset):
                self._container(value)
            self._owners.append(value)
            self._pending.append(type(value))

    def _container(self, value: Any) -> None:
        def items() -> list[object]:
            return [*value, *value.values()] if isinstance(value, dict) else [*value]

        old = items()
        self._pending += old
        if not isinstance(value, tuple | frozenset):
            self.guards[id(value)] = lambda: _all_same(items(), old)

    def _function(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        if self._is_library(function.__globals__.get("__name__", "")):
            # It may wrap a function of the user's, as `grad` does.
            wrapped = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
            self._pending += wrapped or filter(callable, map(_held, cells))
            return
        names = set(_names(function.__code__))
        if "globals" in names:
            names |= _public(function.__globals__)
        self._names |= names
        self._owners.append(function)
        self._pending += function.__defaults__, function.__kwdefaults__
        self._watch(id(function), functools.partial(getattr, function, "__code__"))
        for cell in cells:
            self._watch(id(cell), functools.partial(_held, cell))
        self._entries(function.__globals__, function.__globals__, names)

    def _attributes(self, owner: object) -> None:
        is_computed = self._computes_names(owner)
        if hasattr(type(owner), "__slots__"):
            for name in _public(dir(type(owner))) if is_computed else self._names:
                if isinstance(getattr(type(owner), name, None), MemberDescriptorType):
                    self._watch((id(owner), name), functools.partial(getattr, owner, name, None))
        if type(owner).__dictoffset__:
            own = vars(owner)
            names = self._names | _public(own) if is_computed else self._names
            self._entries(owner, own, names)
            # A new attribute may hide its class's default, or that of a `getattr`.
            missing, count, place = names - own.keys(), len(own), (id(owner), None)
            if not isinstance(owner, FunctionType):
                self.unset.add(place)
                self.guards[place] = lambda: (
                    len(own) == count if is_computed else own.keys().isdisjoint(missing)
                )

    def _computes_names(self, owner: object) -> bool:
        """Whether any of its attributes may be read, as a PyTorch module's `__getattr__` does."""
        if isinstance(owner, FunctionType):
            return False
        if isinstance(owner, Mapping) or hasattr(type(owner), "__getattr__"):
            return True
        is_plain = isinstance(owner, SimpleNamespace | Namespace | ModuleType | type)
        is_users = is_plain or not self._is_library(type(owner).__module__)
        return is_users and not _REFLECTIVE.isdisjoint(self._names)

    def _entries(self, owner: object, entries: Mapping[str, object], names: set[str]) -> None:
        for name in names & entries.keys():
            if isinstance(entries[name], ModuleType):
                self._pending += [entries[name]] if id(entries[name]) not in self._seen else []
            else:
                self._watch((id(owner), name), functools.partial(entries.get, name, _MISSING))

    def _watch(self, place: Hashable, read: Callable[[], object]) -> None:
        if place not in self.guards:
            old = read()
            self.guards[place] = lambda: (new := read()) is old or _is_same(new, old)
            self._pending.append(old)
            if old is None:
                self.unset.add(place)

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in _LIBRARIES:
            return True
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package != self._package and bool(_INSTALLED.search(file))


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` may read. A string may be given to `getattr`."""
    is_literal = "getattr" in code.co_names and _gets_only_literals(code)
    yield from (name for name in code.co_names if not (is_literal and name == "getattr"))
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):
            constants += constant
        elif isinstance(constant, str):
            yield constant


def _gets_only_literals(code: CodeType) -> bool:
    """Whether each use of `getattr` is like `getattr(x.y, "name", 0)`, and so computes no name."""
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("LOAD_ATTR", "PRECALL")]
    listing = " ".join("getattr" if x.argval == "getattr" else x.opname for x in steps)
    return not re.search(r"getattr(?! LOAD_\w+ LOAD_CONST( LOAD_\w+)? CALL\b)", listing)


def _public(names: Iterable[str]) -> set[str]:
    return {name for name in names if not str(name).startswith("__")}


def _held(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING


def _is_same(new: object, old: object) -> bool:
    """Compare numbers by value, since an equal number needs no new code."""
    is_alike = type(new) is type(old) and isinstance(old, _SCALARS)
    return new is old or (is_alike and new == old and repr(new) == repr(old))


def _all_same(new: list[object], old: list[object]) -> bool:
    return len(new) == len(old) and (
        all(map(operator.is_, new, old)) or all(map(_is_same, new, old))
    )


def _same_contents(array: Any) -> Guard:
    def contents() -> object:
        now = np.asarray(take(array) if is_torch_tensor(array) else array)
        return now.shape, now.dtype, now.tobytes()

    old = contents()
    return lambda: contents() == old
