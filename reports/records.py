"""JSON records and the annotated classes that they stand for. An error names its file and place."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from accy.ir import AccyError, Format, as_format, require
from reports.evidence import Element

VERSION = 1
MARK = rb'"tool":\s*"accy"'

_DEEPEST = 24
_NAMES = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def as_file(record: Mapping[str, Any]) -> bytes:
    marked = {"format": VERSION, "tool": "accy", **encode(record)}
    return json.dumps(marked, indent=1).encode() + b"\n"


def read_file(file: Path) -> dict[str, Any]:
    plain_file(file)
    with naming(file):
        record: dict[str, Any] = _of(dict, json.loads(file.read_bytes()), "its contents")
        version = record.get("format")
        message = f"its format is {version!r}, and this accy reads format {VERSION}"
        require(type(version) is int and version == VERSION, "bad_file", message)
    return record


def is_plain(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def bears(file: Path, mark: bytes) -> bool:
    """Whether the pattern `mark` is in a file, which may well be damaged."""
    return is_plain(file) and re.search(mark, file.read_bytes()) is not None


def plain_file(file: Path) -> Path:
    """A link could lead out of a folder that came from someone else."""
    require(not file.is_symlink(), "bad_file", f"{file} is a link. Put the file itself there.")
    require(file.is_file(), "bad_file", f"{file} is missing, or is not a file")
    return file


@contextmanager
def naming(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (AccyError, OSError, ValueError, RecursionError) as error:
        raise AccyError("bad_file", f"{place}: {error}") from None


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
    """`value` as the annotation `kind` has it. No integer in a record is negative."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        require(_is_shallow(value, _DEEPEST), "bad_file", f"{place} is nested too deeply")
        return value
    if origin is UnionType:
        (present,) = set(arguments) - {NoneType}
        return None if value is None else decode(present, value, place)
    if origin in (dict, Mapping):
        items = _of(dict, value, place).items()
        return {key: decode(arguments[1], item, f"{place}.{key}") for key, item in items}
    if origin is not None:
        items = _of(list, value, place)
        is_fixed = origin is tuple and ... not in arguments
        kinds = arguments if is_fixed else arguments[:1] * len(items)
        require(len(kinds) == len(items), "bad_file", f"{place} must have {len(kinds)} items")
        places = (f"{place}[{position}]" for position in range(len(items)))
        return origin(map(decode, kinds, items, places))
    if kind in _NAMES:
        is_negative = _of(kind, value, place) and kind is int and value < 0
        require(not is_negative, "bad_file", f"{place} cannot be negative")
        return value
    if kind is Element:
        format = decode(Format, _of(dict, value, place).get("format"), f"{place}.format")
        bits = _of(str, value.get("bits"), f"{place}.bits")
        with naming(f"{place}.bits"):
            return Element(format, int(bits, 16))
    if kind is Format or issubclass(kind, Enum):
        name = _of(str, value, place)
        with naming(place):
            return as_format(name) if kind is Format else kind(name)
    return kind(**decode_fields(kind, value, place))


def decode_fields(kind: Any, value: Any, place: str, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields of a dataclass or named tuple. Only those with a default may be left out."""
    record = _of(dict, value, place)
    return {
        name: decode(hint, record.get(name), re.sub(r"^\.", "", f"{place}.{name}"))
        for name, hint in _hints(kind).items()
        if name not in but and (name in record or name not in _optional(kind))
    }


def _of(kind: type, value: Any, place: str) -> Any:
    if type(value) is not kind:
        raise AccyError("bad_file", f"{place} must be {_NAMES[kind]}")
    return value


def _is_shallow(value: Any, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return get_type_hints(kind) if is_record else {}


@functools.cache
def _optional(kind: Any) -> set[str]:
    if not dataclasses.is_dataclass(kind):
        return set(kind._field_defaults)
    return {
        each.name for each in dataclasses.fields(kind) if each.default is not each.default_factory
    }
