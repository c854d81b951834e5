"""The arguments of a `jit` function that are fixed in its code, and so are compared by value."""

from __future__ import annotations

import functools
import struct
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from fractions import Fraction
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from accy import limits
from accy.ir import AccyError, Format

# A subclass of one of these could have attributes that change.
_PLAIN = frozenset({type(None), type(...), bool, int, str, bytes, Fraction})
# What a function or a class reads can change, but `guards` watches that.
_BY_IDENTITY = Enum, Format, np.dtype, type, FunctionType


@dataclass(frozen=True)
class Static:
    """Two are equal if they would be traced alike: 1 differs from 1.0, and 0.0 from −0.0."""

    key: Hashable
    value: Any = field(compare=False)


def static(value: object) -> Static:
    return Static(_key(value, "it", 0), value)


def _key(value: Any, path: str, depth: int) -> Hashable:
    limits.check("levels of nesting", depth, limits.NESTING)
    kind: Any = type(value)
    if kind in _PLAIN or isinstance(value, _BY_IDENTITY):
        return kind, value
    if kind in (float, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return value.dtype, value.tobytes()
    if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType):
        return kind, value
    parts = _parts(value)
    if parts is None:
        raise AccyError(
            "bad_operand",
            f"{path} is a {kind.__name__}, which could change after the code is compiled. Pass "
            "tensors directly or in a dict, and settings as numbers, strings or a frozen dataclass "
            "of them.",
        )
    stem = "its " if path == "it" else f"{path}."
    return kind, *((name, _key(x, f"{stem}{name}", depth + 1)) for name, x in parts.items())


def _parts(value: Any) -> dict[Any, object] | None:
    """By name, all that an immutable value consists of."""
    if is_dataclass(value) and vars(type(value)).get("__dataclass_params__"):
        is_frozen = vars(type(value))["__dataclass_params__"].frozen
        return {x.name: getattr(value, x.name, None) for x in fields(value)} if is_frozen else None
    if isinstance(value, tuple | frozenset) and not hasattr(value, "__dict__"):
        return dict(enumerate(value))
    if isinstance(value, slice | range):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if type(value) is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": (*value.keywords.items(),)}
    return None
