"""The machine that the stand-in pretends to be, and the faults that are injected in it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass

from accy.ir import TARGETS, GpuTarget, require

MACHINE_FILE = "machine.json"
_FORMAT = 1
# Each fault's default instruction. Few kernels use these, so most of a run stays sound.
INJECTIONS = {"rounding": "sqrt.rp.f32", "address": "popc.b64", "hang": "sqrt.rm.f64"}
_WRONG_MODES = {"rn": "rz", "rz": "rn", "rm": "rn", "rp": "rn"}
_MODE = re.compile(r"(?<=\.)r[nzmp](?=i?(\.|$))")


@dataclass(frozen=True)
class Machine:
    """`gpus` alike GPUs, each with `memory` bytes, and `shared_bytes` for a block that asks.

    `injected` pairs a kind of fault with the start of the opcodes that suffer it.
    """

    sm: int = 90
    gpus: int = 1
    memory: int = 4 << 30
    shared_bytes: int = TARGETS["sm_90"].max_shared_bytes
    injected: tuple[tuple[str, str], ...] = ()

    @property
    def target(self) -> GpuTarget:
        """What the emulator runs as: the latest known architecture that is not later."""
        known = [each for each in TARGETS.values() if isinstance(each, GpuTarget)]
        nearest = max(known, key=lambda each: (each.sm <= self.sm, each.sm))
        return GpuTarget(self.sm, nearest.ptx_version, nearest.tensor_core, self.shared_bytes)

    def dump(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)})

    @staticmethod
    def read(text: str) -> Machine:
        fields = json.loads(text)
        require(fields.pop("format") == _FORMAT, "bad_file", "another accy built this driver")
        return Machine(**{**fields, "injected": tuple(map(tuple, fields["injected"]))})

    def opcodes(self, kind: str) -> tuple[str, ...]:
        """The starts of the opcodes that have a fault of this kind."""
        return tuple(opcode for each, opcode in self.injected if each == kind)

    def misrounded(self, ptx: str) -> str:
        """`ptx` with another mode in each instruction whose rounding is at fault."""
        for opcode in self.opcodes("rounding"):
            wrong = _MODE.sub(lambda mode: _WRONG_MODES[mode[0]], opcode)
            ptx = re.sub(rf"(?<![\w.$%]){re.escape(opcode)}", wrong, ptx)
        return ptx


def injection(text: str) -> tuple[str, str]:
    """A fault as the user names it: its kind, and perhaps a colon and an opcode."""
    kind, _, opcode = text.strip().partition(":")
    kinds = ", ".join(INJECTIONS)
    require(kind in INJECTIONS, "bad_usage", f"{kind!r} is not a fault. Use one of: {kinds}.")
    opcode = opcode or INJECTIONS[kind]
    is_opcode = re.fullmatch(r"[a-z][\w.:]*", opcode)
    require(is_opcode, "bad_usage", f"{opcode!r} is not an opcode, such as {INJECTIONS[kind]}")
    has_mode = kind != "rounding" or _MODE.search(opcode)
    require(has_mode, "bad_usage", f"{opcode!r} has no rounding mode, as div.rn.f32 has")
    return kind, opcode
