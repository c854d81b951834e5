"""The op table: each op's name, dialects, attributes and typing rule.

A rule is a plain function from operand types to result types. Its keyword-only parameters are
the op's attributes, but for `regions`, which receives the op's regions.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from accy import limits
from accy.errors import AccyError
from accy.ir.formats import Format
from accy.ir.nodes import Attrs, Dialect, Region
from accy.ir.types import BufferType, Constant, Type, check_shape

Types: TypeAlias = tuple[Type | BufferType, ...]
Rule = TypeVar("Rule", bound=Callable[..., Type | BufferType | Types])

_REQUIRED = inspect.Parameter.empty
# Most ops of a kernel repeat a few signatures, with small attributes.
_SMALL = frozenset({bool, int, str, Format})
_SMALL_BYTES = 512


@dataclass(frozen=True)
class OpDef:
    """A row of the table. Equal `pure` ops may be merged, and unused ones dropped."""

    name: str
    dialects: tuple[Dialect, ...]
    rule: Callable[..., Type | BufferType | Types]
    pure: bool
    regions: int
    operands: tuple[type, ...]
    fewest_operands: int
    variadic: bool
    defaults: Mapping[str, Any]
    annotations: Mapping[str, Any]


OPS: dict[str, OpDef] = {}


def define(
    name: str, *dialects: Dialect, pure: bool = True, regions: int = 0
) -> Callable[[Rule], Rule]:
    """Add a row, reading its operands and attributes from the rule's signature."""

    def add(rule: Rule) -> Rule:
        params = inspect.signature(rule).parameters.values()
        hints = typing.get_type_hints(rule)
        operands = [p for p in params if p.kind is p.POSITIONAL_OR_KEYWORD]
        OPS[name] = OpDef(
            name,
            dialects,
            rule,
            pure,
            regions,
            operands=tuple(BufferType if hints[p.name] is BufferType else Type for p in operands),
            fewest_operands=sum(p.default is _REQUIRED for p in operands),
            variadic=any(p.kind is p.VAR_POSITIONAL for p in params),
            defaults={
                p.name: p.default
                for p in params
                if p.kind is p.KEYWORD_ONLY and p.name != "regions"
            },
            annotations=hints,
        )
        return rule

    return add


def infer(
    name: str,
    dialect: Dialect,
    operands: Sequence[Type | BufferType],
    attrs: Mapping[str, Any],
    regions: Sequence[Region] = (),
) -> tuple[Types, Attrs]:
    """An op's result types and full attributes, or an error that names the broken rule."""
    if regions or not all(map(_is_small, attrs.values())):
        return _infer(name, dialect, operands, regions, attrs)
    return _remembered(name, dialect, *operands, **attrs)


def _is_small(value: Any) -> bool:
    """Whether `value` is cheap to keep, and equals nothing that a rule would treat otherwise."""
    if type(value) is tuple:
        return all(type(item) is int for item in value)
    return len(value.data) <= _SMALL_BYTES if type(value) is Constant else type(value) in _SMALL


@functools.lru_cache(4096, typed=True)
def _remembered(
    name: str, dialect: Dialect, /, *operands: Type | BufferType, **attrs: Any
) -> tuple[Types, Attrs]:
    return _infer(name, dialect, operands, (), attrs)


def _infer(
    name: str,
    dialect: Dialect,
    operands: Sequence[Type | BufferType],
    regions: Sequence[Region],
    attrs: Mapping[str, Any],
) -> tuple[Types, Attrs]:
    row = OPS.get(name)
    if row is None or dialect not in row.dialects:
        function = "tile kernel" if dialect == "tile" else dialect
        raise AccyError("unknown_op", f"a {function} has no op {name!r}")
    try:
        _check_operands(row, operands, regions)
        complete = _complete(row, attrs)
        found = row.rule(*operands, **complete, **({"regions": regions} if regions else {}))
        results = found if isinstance(found, tuple) else (found,)
        for result in results:
            check_type(result, dialect)
    except AccyError as error:
        raise AccyError(error.kind, f"{name}: {error.message}") from None
    return results, complete


def check_type(type: Type | BufferType, dialect: Dialect) -> None:
    """Refuse a type that no value of `dialect` can have."""
    if isinstance(type, BufferType):
        if dialect == "graph":
            raise AccyError("bad_type", "only a kernel has buffers")
        check_shape((type.size or 0,))
    elif type.shape:
        check_shape(type.shape)
        if dialect == "kernel":
            if type.rank > 1 or type.size == 0:
                raise AccyError("bad_type", f"{type} is neither a scalar nor a vector")
            limits.check("vector lanes", type.size, limits.VECTOR_LANES)
        elif dialect == "tile":
            if type.size.bit_count() != 1:
                raise AccyError(
                    "bad_shape", f"{type} has an extent that is no power of two. Round up and mask."
                )
            limits.check("elements in a tile", type.size, limits.TILE_ELEMENTS)


def _check_operands(
    row: OpDef, operands: Sequence[Type | BufferType], regions: Sequence[Region]
) -> None:
    count = len(operands)
    if count < row.fewest_operands or (count > len(row.operands) and not row.variadic):
        raise AccyError("bad_arity", f"it cannot take {count} operands")
    if len(regions) != row.regions:
        raise AccyError("bad_arity", f"it takes {row.regions} regions, not {len(regions)}")
    for position, operand in enumerate(operands):
        expected = row.operands[position] if position < len(row.operands) else Type
        if not isinstance(operand, expected):
            wanted = "a buffer" if expected is BufferType else "a value"
            raise AccyError("bad_type", f"operand {position} must be {wanted}, not {operand}")


def _complete(row: OpDef, attrs: Mapping[str, Any]) -> Attrs:
    for key, value in attrs.items():
        if key not in row.defaults:
            raise AccyError("bad_attribute", f"it has no option {key!r}")
        hint = row.annotations[key]
        if value is not row.defaults[key] and not conforms(value, hint):
            choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
            advice = f". Use one of: {', '.join(choices)}." if choices else ""
            raise AccyError("bad_attribute", f"{key} cannot be {value!r}{advice}")
    complete = Attrs({**row.defaults, **attrs})
    for key, value in complete.items():
        if value is _REQUIRED:
            raise AccyError("bad_attribute", f"it needs {key}")
    return complete


def conforms(value: object, hint: Any) -> bool:
    """Whether `value` is of a class, a `Literal` or a `tuple[X, ...]`."""
    if isinstance(hint, type):
        return type(value) is hint
    if typing.get_origin(hint) is Literal:
        return isinstance(value, str) and value in hint.__args__
    return isinstance(value, tuple) and all(conforms(item, hint.__args__[0]) for item in value)
