"""A case's folder: a finding with all that it takes to run it again on another machine.

A case may come from anyone, so reading one runs none of it, and follows no link.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from accy.host.files import read_text
from accy.ir import (
    AccyError,
    Array,
    BufferType,
    Format,
    Kernel,
    Program,
    Type,
    as_format,
    load,
    require,
)
from accy.ptx_kernel import PtxKernel
from reports import records
from reports.arrays import as_npz, read_npz, restored
from reports.findings import Finding, input_names
from reports.reading import contains_mark, errors_in, is_plain, plain_file
from reports.records import decode
from reports.settings import require_well_formed

CASES, CASE, INPUTS, REPRODUCER = "cases", "case.json", "inputs.npz", "reproduce.py"
PROGRAM, _PTX, _REFERENCE = "program.accy", "program.ptx", "reference.accy"
_ORIGINAL = "original.mlir"
_MEMORY = "memory.npz"

# The executor of a finding in a user's function, which a case cannot hold.
SUBJECT = "subject"

# The fields that have files of their own, and those that a record spells in another way.
_APART = (
    "program", "inputs", "memory", "reference", "reproducer", "also_on", "saved_signature",
    "instance",
)  # fmt: skip
# Those that belong to a run, and not to its case.
_OF_RUN = ("occurrences",)
# The checksum of case.json is taken with this in its own place.
_BLANK = "-" * 64


def case_folder(finding: Finding) -> PurePosixPath:
    return PurePosixPath(CASES, finding.signature)


def as_record(finding: Finding, but: tuple[str, ...]) -> dict[str, Any]:
    names = [each.name for each in fields(finding) if each.name not in (*_APART, *but)]
    return {"signature": finding.signature, **{name: getattr(finding, name) for name in names}}


def from_record(record: Any, place: str, but: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a finding that `record` holds."""
    found = records.decode_fields(Finding, record, place, but=(*_APART, *but))
    place = f"{place}.signature".removeprefix(".")
    signature = decode(str, record.get("signature"), place)
    is_name = re.fullmatch(r"[\w-]{1,100}", signature, re.ASCII)
    require(is_name, "bad_file", f"{place} may hold only letters, digits and hyphens")
    return {**found, "saved_signature": signature}


def case_files(finding: Finding, folder_name: str) -> dict[str, bytes]:
    """The folder's contents. case.json, which lists the others, comes first."""
    function = finding.program
    template = "subject_test" if finding.executor == SUBJECT else "replay_test"
    texts = {
        _PTX if isinstance(function, PtxKernel) else PROGRAM: function,
        _ORIGINAL: function.original if isinstance(function, Program) else None,
        _REFERENCE: finding.reference,
        REPRODUCER: finding.reproducer,
    }
    files = {
        name: str(text).encode(errors="backslashreplace") for name, text in texts.items() if text
    }
    files[INPUTS] = as_npz(finding.named_inputs)
    if finding.memory:
        files[_MEMORY] = as_npz(finding.memory)
    test = resources.files("reports").joinpath(f"templates/{template}.jinja")
    files[_test_name(folder_name)] = test.read_bytes()
    record = {**as_record(finding, but=_OF_RUN), "files": list(files)}
    if isinstance(function, PtxKernel):  # whose text does not tell them
        record["input_formats"] = [as_format(array.dtype) for array in finding.inputs]
    elif _ORIGINAL in files:
        record["original_of"] = function.fingerprint
    record["sha256"] = {**{name: _checksum(data) for name, data in files.items()}, CASE: _BLANK}
    record["sha256"][CASE] = _checksum(records.as_file(record))
    return {CASE: records.as_file(record), **files}


def is_edited(folder: Path) -> bool:
    """Whether a file that accy wrote there has changed since. With no checksums, it may have."""
    _, files = written_files(folder)
    if not files:
        return False
    try:
        sums = decode(dict[str, str], records.read_file(folder / CASE).get("sha256"), "sha256")
    except AccyError:
        return True
    contents = {file.name: file.read_bytes() for file in files}
    own = sums.get(CASE, _BLANK).encode(errors="replace")
    contents[CASE] = contents[CASE].replace(own, _BLANK.encode())
    return any(_checksum(data) != sums.get(name) for name, data in contents.items())


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_case(folder: Path) -> Finding:
    record = records.read_file(folder / CASE)
    with errors_in(folder / CASE):
        found = from_record(record, "", but=_OF_RUN)
        listed = decode(list[str], record.get("files"), "files")
    function = _ptx(folder / _PTX) if _PTX in listed else load(plain_file(folder / PROGRAM))
    with errors_in(folder / CASE):
        require_well_formed(found.get("settings", {}), is_launch=not isinstance(function, Program))
        types = _input_types(function, record)
    # Once a user has edited the program, the original no longer stands for it.
    if isinstance(function, Program) and record.get("original_of") == function.fingerprint:
        function = function.with_original(read_text(plain_file(folder / _ORIGINAL)))
    if _REFERENCE in listed:
        found["reference"] = reference = load(plain_file(folder / _REFERENCE))
        require(isinstance(reference, Program), "bad_file", f"{folder / _REFERENCE} is a kernel")
    if REPRODUCER in listed:
        found["reproducer"] = read_text(plain_file(folder / REPRODUCER))
    if _MEMORY in listed:
        found["memory"] = read_npz(plain_file(folder / _MEMORY))
    inputs = _inputs(folder / INPUTS, input_names(function), types)
    return Finding(**found, program=function, inputs=inputs)


def written_files(folder: Path) -> tuple[str, list[Path]]:
    """The signature of the case in `folder`, and the files that accy wrote, case.json last."""
    if folder.is_symlink() or not contains_mark(folder / CASE, records.MARK):
        return "", []
    signature, listed = "", [PROGRAM, INPUTS, _test_name(folder.name)]
    with suppress(AccyError):
        record = records.read_file(folder / CASE)
        signature = str(record.get("signature"))
        listed = decode(list[str], record.get("files"), "files")
    files = [path for path in folder.iterdir() if path.name in listed and is_plain(path)]
    return signature, [*files, folder / CASE]


def _test_name(folder_name: str) -> str:
    """pytest cannot collect two files of one name. Other scripts are spelled by code point."""
    spelled = folder_name.encode("ascii", "backslashreplace").decode()
    return f"test_{re.sub('[^A-Za-z0-9]', '_', spelled)[:200]}.py"


def _ptx(file: Path) -> PtxKernel:
    text = read_text(plain_file(file))
    with errors_in(file):
        return PtxKernel.parse(text)


def _input_types(
    function: Program | Kernel | PtxKernel, record: Mapping[str, Any]
) -> list[Type | BufferType]:
    if not isinstance(function, PtxKernel):
        return [param.type for param in function.body.params]
    formats = decode(list[Format], record.get("input_formats"), "input_formats")
    message = "input_formats must have one item for each of the kernel's parameters"
    require(len(formats) == len(function.params), "bad_file", message)
    return [BufferType(format, None) for format in formats]


def _inputs(
    file: Path, names: Sequence[str], types: Sequence[Type | BufferType]
) -> tuple[Array, ...]:
    arrays = read_npz(plain_file(file))
    with errors_in(file):
        inputs = tuple(_input(arrays, name, type) for name, type in zip(names, types, strict=True))
        for name in arrays:
            require(name in names, "bad_file", f"it has an array {name!r}, which nothing takes")
    return inputs


def _input(arrays: Mapping[str, Array], name: str, type: Type | BufferType) -> Array:
    require(name in arrays, "bad_file", f"it has no array for {name!r}")
    array = restored(arrays[name], type.format)
    if isinstance(type, BufferType):
        fits = type.size in (None, array.size)
    else:
        fits = type.shape == array.shape
    message = f"{name!r} is {array.dtype} of shape {array.shape}, but must be {type}"
    require(fits and array.dtype == type.format.dtype, "bad_file", message)
    return np.array(array, order="C")
