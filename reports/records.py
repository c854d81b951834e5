"""Converting annotated classes to and from JSON. Field names are part of the stored format."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from accy import limits
from accy.host.files import read_text
from accy.ir import AccyError, Format, as_format, require
from reports.evidence import Element
from reports.reading import errors_in, plain_file

MARK = rb'"tool"\s*:\s*"accy"'

_VERSION = 1
# Above any count or seed, and far below what Python refuses to print.
_MOST_BITS = 512
_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def as_file(record: Mapping[str, Any]) -> bytes:
    marked = {"format": _VERSION, "tool": "accy", **encode(record)}
    return json.dumps(marked, indent=1).encode() + b"\n"


def read_file(file: Path) -> dict[str, Any]:
    text = read_text(plain_file(file))
    with errors_in(file):
        record: dict[str, Any] = _of(dict, json.loads(text), "its contents")
        version = record.get("format")
        message = f"its format is {version!r}, and this accy reads format {_VERSION}"
        require(type(version) is int and version == _VERSION, "bad_file", message)
    return record


def encode(value: Any) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case Element():
            return {"format": value.format.name, "value": value.value, "bits": value.hex}
        case Format():
            return value.name
        case np.generic():
            return value.item()
        case Mapping():
            return {key: encode(item) for key, item in value.items()}
        case _ if hints := _hints(type(value)):  # type: ignore[arg-type]
            return {name: encode(getattr(value, name)) for name in hints}
        case set() | frozenset():
            return encode(sorted(value))
        case tuple() | list():
            return list(map(encode, value))
    return str(value)


def decode(kind: Any, value: Any, place: str) -> Any:
    """Convert a JSON `value` to the type `kind`. Negative numbers are refused."""
    if kind is Any:
        require(_is_shallow(value, limits.NESTING), "limit", f"{place} is nested too deeply")
        return value
    if get_origin(kind) is not None:
        return _generic(get_origin(kind), get_args(kind), value, place)
    if kind in (int, float):
        return _number(kind, value, place)
    if kind in _NAMES:
        return _of(kind, value, place)
    if kind is Element:
        format = decode(Format, _of(dict, value, place).get("format"), f"{place}.format")
        bits = _of(str, value.get("bits"), f"{place}.bits")
        with errors_in(f"{place}.bits"):
            return Element(format, int(bits, 16))
    if kind is Format or issubclass(kind, Enum):
        name = _of(str, value, place)
        with errors_in(place):
            return as_format(name) if kind is Format else kind(name)
    fields = decode_fields(kind, value, place)
    with errors_in(place):
        return kind(**fields)


def decode_fields(kind: Any, value: Any, place: str, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields of a dataclass or named tuple. Only those with a default may be left out."""
    record = _of(dict, value, place)
    return {
        name: decode(hint, record.get(name), f"{place}.{name}".removeprefix("."))
        for name, hint in _hints(kind).items()
        if name not in but and (name in record or name not in _optional(kind))
    }


def _generic(origin: Any, arguments: tuple[Any, ...], value: Any, place: str) -> Any:
    """An optional value, a mapping or a collection."""
    if origin is UnionType:
        (present,) = set(arguments) - {NoneType}
        return None if value is None else decode(present, value, place)
    if origin in (dict, Mapping):
        items = _of(dict, value, place).items()
        return {key: decode(arguments[1], item, f"{place}.{key}") for key, item in items}
    items = _of(list, value, place)
    is_fixed = origin is tuple and ... not in arguments
    kinds = arguments if is_fixed else arguments[:1] * len(items)
    require(len(kinds) == len(items), "bad_file", f"{place} must have {len(kinds)} items")
    places = (f"{place}[{position}]" for position in range(len(items)))
    return origin(map(decode, kinds, items, places))


def _number(kind: type, value: Any, place: str) -> Any:
    if type(value) is int:
        require(value.bit_length() <= _MOST_BITS, "bad_file", f"{place} is too large")
    else:
        _of(kind, value, place)
    require(value >= 0, "bad_file", f"{place} must be 0 or more")
    return value


def _of(kind: type, value: Any, place: str) -> Any:
    if type(value) is not kind:
        raise AccyError("bad_file", f"{place} must be {_NAMES[kind]}")
    return value


def _is_shallow(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return get_type_hints(kind) if is_record else {}


@functools.cache
def _optional(kind: Any) -> set[str]:
    parameters = inspect.signature(kind).parameters.values()
    return {each.name for each in parameters if each.default is not each.empty}
