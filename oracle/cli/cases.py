"""Reading a saved case. It may come from anyone, so none of it is run, and no link is followed."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np

from accy.ir import (
    SCALAR_OPS,
    AccyError,
    Array,
    Kernel,
    Program,
    Type,
    as_freedoms,
    as_target,
    load,
    require,
)
from oracle.inputs import by_name, read_npz
from properties import Launch
from properties.transforms import Name
from reports import Finding
from reports.files import CASE, INPUTS, PROGRAM, REPORT

_FORMAT = 1
_WORDS = ("kind", "executor", "stage", "site", "cause", "what")
_LAUNCH = {"grid": list, "block": list, "shared_bytes": int, "outputs": list}
_OPTIONAL = {"target": str, "allow": list, "ulps": dict, "transform": dict, "has_reference": bool}
_TRANSFORM = {"name": str, "fixed": list, "size": int}
_JSON_NAMES = {str: "a string", list: "a list", dict: "an object", int: "an integer", bool: "true"}


def read_case(path: Path) -> Finding:
    """The finding saved in a case's folder, which `path` is or is a file of."""
    folder = path.parent if path.name in (CASE, PROGRAM, INPUTS) and path.is_file() else path
    if (folder / REPORT).is_file() and not (folder / CASE).exists():
        raise AccyError("bad_file", f"{folder} is a report. Name a folder in {folder / 'cases'}.")
    require(folder.is_dir(), "bad_file", f"{folder} is not a case's folder")
    record_file, program_file, inputs_file = (_plain(folder / n) for n in (CASE, PROGRAM, INPUTS))
    function = load(program_file)
    arrays = read_npz(inputs_file)
    with _naming(record_file):
        record = _record(record_file, function)
    with _naming(inputs_file):
        inputs = _inputs(function, arrays)
    if isinstance(function, Kernel):
        with _naming(record_file):
            Launch(function, args=inputs, **{key: record["settings"][key] for key in _LAUNCH})
    words = {key: record[key] for key in _WORDS}
    return Finding(
        **words, program=function, inputs=inputs, origin=str(folder), settings=record["settings"]
    )


def _plain(file: Path) -> Path:
    require(not file.is_symlink(), "bad_file", f"{file} is a link. Put the file itself there.")
    require(file.is_file(), "bad_file", f"{file} is missing, or is not a file")
    return file


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (AccyError, OSError, ValueError, RecursionError) as error:
        raise AccyError("bad_file", f"cannot use {file}: {error}") from None


def _record(file: Path, function: Program | Kernel) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(file.read_bytes())
    require(isinstance(record, dict), "bad_file", "it does not hold an object")
    version = record.get("format")
    require(version == _FORMAT, "bad_file", f"its format is {version!r}; this accy reads {_FORMAT}")
    _require_fields(record, {**dict.fromkeys(_WORDS, str), "settings": dict})
    settings = record["settings"]
    _require_fields(settings, {key: kind for key, kind in _OPTIONAL.items() if key in settings})
    if "target" in settings:
        as_target(settings["target"])
    as_freedoms(settings.get("allow", ()))
    for op, ulps in settings.get("ulps", {}).items():
        is_valid = op in SCALAR_OPS and type(ulps) in (int, float) and ulps >= 0
        require(is_valid, "bad_file", f"{op!r} cannot have {ulps!r} ulps")
    if (transform := settings.get("transform")) is not None:
        _require_fields(transform, _TRANSFORM)
        is_valid = transform["name"] in get_args(Name) and transform["size"] >= 0
        require(is_valid, "bad_file", f"{transform} is not a transform")
    if isinstance(function, Kernel):
        _require_fields(settings, _LAUNCH)
        require(settings["shared_bytes"] >= 0, "bad_file", "'shared_bytes' cannot be negative")
    return record


def _require_fields(record: Mapping[str, Any], kinds: Mapping[str, type]) -> None:
    for key, kind in kinds.items():
        require(type(record.get(key)) is kind, "bad_file", f"{key!r} must be {_JSON_NAMES[kind]}")


def _inputs(function: Program | Kernel, arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    if isinstance(function, Program):
        return by_name(function, arrays)
    specs = []
    for name, param in zip(function.param_names, function.body.params, strict=True):
        require(name in arrays, "bad_arity", f"it has no array for {name!r}")
        specs.append(Type(param.format, np.shape(arrays[name])))
    return by_name(Launch(function, grid=1, block=1, args=specs), arrays)
