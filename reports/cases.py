"""A case's folder: a finding with all that it takes to run it again on another machine.

A case may come from anyone, so reading one runs none of it, and follows no link.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from accy.ir import AccyError, Array, Format, Kernel, Program, as_format, load, require
from accy.ir.foreign import PtxKernel
from reports import records
from reports.arrays import as_npz, read_npz
from reports.findings import Finding, input_names
from reports.records import decode, naming, plain_file

CASES, CASE, INPUTS = "cases", "case.json", "inputs.npz"
PROGRAM, PTX, REFERENCE, REPRODUCER = (
    "program.accy",
    "program.ptx",
    "reference.accy",
    "reproduce.py",
)

SUBJECT = "subject"

# The fields that have files of their own, and those that a record spells in another way.
_APART = ("program", "inputs", "reference", "reproducer", "also_on", "saved_signature")


def case_folder(finding: Finding) -> PurePosixPath:
    return PurePosixPath(CASES, finding.signature)


def as_record(finding: Finding, but: str) -> dict[str, Any]:
    names = [each.name for each in fields(finding) if each.name not in (*_APART, but)]
    return {"signature": finding.signature, **{name: getattr(finding, name) for name in names}}


def from_record(record: Any, place: str) -> dict[str, Any]:
    """The fields of a finding that `record` holds."""
    found = records.decode_fields(Finding, record, place, but=_APART)
    signature = decode(str, record.get("signature"), place := f"{place}.signature".lstrip("."))
    is_plain = re.fullmatch(r"[\w-]{1,100}", signature, re.ASCII)
    require(is_plain, "bad_file", f"{place} may hold only letters, digits and hyphens")
    return {**found, "saved_signature": signature}


def case_files(finding: Finding, folder_name: str) -> dict[str, bytes]:
    """The folder's contents. case.json, which lists the others, comes first."""
    function = finding.program
    template = "subject_test" if finding.executor == SUBJECT else "replay_test"
    texts = {
        PTX if isinstance(function, PtxKernel) else PROGRAM: function,
        REFERENCE: finding.reference,
        REPRODUCER: finding.reproducer,
    }
    files = {
        name: str(text).encode(errors="backslashreplace") for name, text in texts.items() if text
    }
    files[INPUTS] = as_npz(finding.named_inputs)
    test = resources.files("reports").joinpath(f"templates/{template}.jinja")
    files[_test_name(folder_name)] = test.read_bytes()
    record = {**as_record(finding, but="occurrences"), "files": list(files)}
    if isinstance(function, PtxKernel):  # whose text does not tell them
        record["formats"] = [as_format(array.dtype) for array in finding.inputs]
    return {CASE: records.as_file(record), **files}


def read_case(folder: Path) -> Finding:
    record = records.read_file(folder / CASE)
    with naming(folder / CASE):
        found = from_record(record, "")
        listed = decode(list[str], record.get("files", []), "files")
        formats = decode(list[Format], record.get("formats", []), "formats")
    function: Program | Kernel | PtxKernel
    if PTX in listed:
        text = _text(folder / PTX)
        with naming(folder / PTX):
            function = PtxKernel.parse(text)
        message = f"{folder / CASE}: formats must have one item for each of the kernel's parameters"
        require(len(formats) == len(function.params), "bad_file", message)
    else:
        function = load(plain_file(folder / PROGRAM))
        formats = [param.format for param in function.body.params]
    if REFERENCE in listed:
        found["reference"] = reference = load(plain_file(folder / REFERENCE))
        require(isinstance(reference, Program), "bad_file", f"{folder / REFERENCE} is a kernel")
    if REPRODUCER in listed:
        found["reproducer"] = _text(folder / REPRODUCER)
    arrays = read_npz(plain_file(folder / INPUTS))
    with naming(folder / INPUTS):
        inputs = tuple(map(partial(_input, arrays), input_names(function), formats))
        for port, array in zip(getattr(function, "inputs", ()), inputs, strict=False):
            message = f"the program takes {port}, not a shape of {list(array.shape)}"
            require(port.shape == array.shape, "bad_file", message)
    return Finding(**found, program=function, inputs=inputs)


def written_files(folder: Path) -> tuple[str, list[Path]]:
    """The signature of the case in `folder`, and the files that accy wrote, case.json last."""
    if folder.is_symlink() or not records.bears(folder / CASE, records.MARK):
        return "", []
    signature, listed = "", [PROGRAM, INPUTS, _test_name(folder.name)]
    with suppress(AccyError):
        record = records.read_file(folder / CASE)
        signature = str(record.get("signature"))
        listed = decode(list[str], record.get("files"), "files")
    files = [path for path in folder.iterdir() if path.name in listed and records.is_plain(path)]
    return signature, [*files, folder / CASE]


def _test_name(folder_name: str) -> str:
    """pytest cannot collect two files of one name."""
    return f"test_{re.sub('[^A-Za-z0-9]', '_', folder_name)[:100]}.py"


def _text(file: Path) -> str:
    plain_file(file)
    with naming(file):
        return file.read_text(encoding="utf-8-sig")


def _input(arrays: Mapping[str, Array], name: str, format: Format) -> Array:
    require(name in arrays, "bad_file", f"it has no array for {name!r}")
    array = arrays[name]
    is_bytes = format.is_narrow and array.dtype == f"V{format.nbytes}"
    message = f"{name!r} is {array.dtype}, and must be {format}"
    require(is_bytes or array.dtype == format.dtype, "bad_file", message)
    return array.view(format.dtype).copy()
