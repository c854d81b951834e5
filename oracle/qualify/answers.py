"""A GPU's answers to the instruction forms, saved so that a machine with none can replay them.

The file is JSON, compressed with xz. Its arrays are little-endian u64 in hexadecimal, by lane.
"""

from __future__ import annotations

import json
import lzma
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from accy.ir import TARGETS, WARP, AccyError, Array, GpuTarget, require
from fakegpu import EmulatedDevice
from oracle.qualify.forms import all_forms
from oracle.qualify.leeway import differences

KEPT_LANES = 3 * WARP
_FORMAT = 1
_MOST_BYTES = 1 << 26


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
            opcode: [tables.setdefault(_text(operands), len(tables)), _text(results)]
            for opcode, (operands, results) in sorted(self.forms.items())
        }
        saved = {"format": _FORMAT, **vars(self), "operands": list(tables), "forms": forms}
        try:
            # A failed write must not cost an earlier GPU's answers.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                staged = Path(folder, path.name)
                staged.write_bytes(lzma.compress(json.dumps(saved).encode(), preset=2))
                staged.replace(path)
        except OSError as error:
            raise AccyError("bad_file", f"cannot write {path}: {error.strerror}") from None

    @staticmethod
    def read(path: Path) -> Answers:
        try:
            with lzma.open(path) as file:
                text = file.read(_MOST_BYTES + 1)
            require(len(text) <= _MOST_BYTES, "bad_file", f"{path} is over {_MOST_BYTES:,} bytes")
            saved = json.loads(text)
            problem = f"{path} has format {saved['format']!r}, and this accy reads {_FORMAT}"
            require(saved["format"] == _FORMAT, "bad_file", problem)
            forms = {
                opcode: (_array(saved["operands"][table]), _array(results))
                for opcode, (table, results) in saved["forms"].items()
            }
            require(forms, "bad_file", f"{path} has no answers")
            target = saved["target"]
            is_known = isinstance(TARGETS.get(target), GpuTarget)
            require(is_known, "bad_file", f"{path} is for {target!r}, which is not a known GPU")
            return Answers(dict(saved["origin"]), saved["is_real_gpu"] is True, target, forms)
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise AccyError("bad_file", f"cannot read {path}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise AccyError("bad_file", f"{path} is not from accy qualify --answers") from None

    def disagreements(self) -> list[str]:
        """The opcodes that today's emulator answers otherwise, or no longer has."""
        emulator, wrong = EmulatedDevice(TARGETS[self.target]), []
        for opcode, (operands, results) in self.forms.items():
            form = all_forms().get(opcode)
            shapes = form and (len(form.operands), len(form.results))
            if (
                form is None
                or shapes != (operands.shape[1], results.shape[1])
                or differences(form, operands, form.run(emulator, operands), results).any()
            ):
                wrong.append(opcode)
        return wrong


def _text(array: Array) -> str:
    return array[:KEPT_LANES].astype("<u8").tobytes().hex()


def _array(text: str) -> Array:
    return np.frombuffer(bytes.fromhex(text), "<u8").reshape(KEPT_LANES, -1)
