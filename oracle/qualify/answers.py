"""A GPU's answers to the instruction forms, saved so that a machine with none can replay them.

The file is JSON, compressed with xz. Its arrays are little-endian u64 in hexadecimal, by lane.
"""

from __future__ import annotations

import json
import lzma
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from accy import limits
from accy.ir import TARGETS, WARP, AccyError, Array, GpuTarget, require
from fakegpu import EmulatedDevice
from oracle.qualify.forms import all_forms
from oracle.qualify.opcodes import refusal
from oracle.qualify.tolerance import differences, is_decidable
from reports.reading import errors_in
from reports.records import decode

KEPT_LANES = 3 * WARP
_FORMAT = 1
_MOST_BYTES = 1 << 26  # before inflating, and after
_XZ_MEMORY = 1 << 27  # twice what `xz -9` needs
# Format 1 may name a b1 `mma` with these two modifiers in the wrong order.
_POPC_FIRST = re.compile(r"\.popc\.(xor|and)\b")


class _Saved(NamedTuple):
    """Forms share tables of `operands`. Each has the number of its table, and its results."""

    origin: dict[str, str]
    is_real_gpu: bool
    target: str
    operands: list[str]
    forms: dict[str, tuple[int, str]]


@dataclass(frozen=True)
class Answers:
    """`forms` has the operands and the results of each opcode. `origin` says who gave them."""

    origin: Mapping[str, str]
    is_real_gpu: bool
    target: str
    forms: Mapping[str, tuple[Array, Array]]

    def save(self, path: Path) -> None:
        tables: dict[str, int] = {}
        forms = {
            opcode: (tables.setdefault(_text(operands), len(tables)), _text(results))
            for opcode, (operands, results) in sorted(self.forms.items())
        }
        saved = _Saved(dict(self.origin), self.is_real_gpu, self.target, list(tables), forms)
        text = json.dumps({"format": _FORMAT, **saved._asdict()})
        try:
            # A failed write must not cost an earlier GPU's answers.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                staged = Path(folder, path.name)
                staged.write_bytes(lzma.compress(text.encode(), preset=2))
                staged.replace(path)
        except OSError as error:
            raise AccyError("bad_file", f"cannot write {path}: {error.strerror}") from None

    @staticmethod
    def read(path: Path) -> Answers:
        with errors_in(path):
            record = json.loads(_inflated(path))
            version = decode(dict, record, "its contents").get("format")
            problem = f"its format is {version!r}, and this accy reads format {_FORMAT}"
            require(version == _FORMAT, "bad_file", problem)
            saved: _Saved = decode(_Saved, record, "")
            require(saved.forms, "bad_file", "it has no answers")
            is_known = isinstance(TARGETS.get(saved.target), GpuTarget)
            require(is_known, "bad_file", f"it is for {saved.target!r}, which is not a known GPU")
            tables = [_array(text, f"operands[{n}]") for n, text in enumerate(saved.operands)]
            forms = {}
            for opcode, (table, results) in saved.forms.items():
                require(table < len(tables), "bad_file", f"forms.{opcode} has no table of operands")
                forms[opcode] = tables[table], _array(results, f"forms.{opcode}")
        return Answers(saved.origin, saved.is_real_gpu, saved.target, forms)

    def disagreements(self) -> list[str]:
        """The opcodes that today's emulator answers otherwise, or no longer has.

        The stand-in driver has answered opcodes that the assembler refuses. The emulator is right
        to refuse those too, unless the answer is a real GPU's.
        """
        target, wrong = TARGETS[self.target], []
        assert isinstance(target, GpuTarget)
        emulator = EmulatedDevice(target)
        for opcode, (operands, results) in self.forms.items():
            spelling = _POPC_FIRST.sub(r".\1.popc", opcode)
            if not self.is_real_gpu and refusal(spelling, target.sm) == "bad_ptx":
                continue
            form = all_forms().get(spelling)
            if form and not is_decidable(form):
                continue
            shapes = form and (len(form.operands), len(form.results))
            if (
                form is None
                or not form.exists_on(target)
                or shapes != (operands.shape[1], results.shape[1])
                or differences(form, operands, form.run(emulator, operands), results).any()
            ):
                wrong.append(opcode)
        return wrong


def _inflated(path: Path) -> bytes:
    require(path.is_file(), "bad_file", "it is missing, or is not a file")
    limits.check("bytes", path.stat().st_size, _MOST_BYTES)
    inflater = lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
    try:
        text = inflater.decompress(path.read_bytes(), _MOST_BYTES + 1)
    except lzma.LZMAError as error:
        raise AccyError("bad_file", f"it is damaged, or is not xz: {error}") from None
    require(len(text) <= _MOST_BYTES, "limit", f"it inflates to over {_MOST_BYTES:,} bytes")
    require(inflater.eof, "bad_file", "it is cut short")
    return text


def _text(array: Array) -> str:
    return array[:KEPT_LANES].astype("<u8").tobytes().hex()


def _array(text: str, place: str) -> Array:
    with errors_in(place):
        return np.frombuffer(bytes.fromhex(text), "<u8").reshape(KEPT_LANES, -1)
