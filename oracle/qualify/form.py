"""An instruction form, and the kernel that runs it on a table of operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.backends.ptx.entries import read_entry
from accy.ir import WARP, Array, GpuTarget, Target
from accy.ptx_kernel import PtxKernel
from accy.runtime.device import Device
from fakegpu.emulator.linking.architectures import first_sm, first_version
from fakegpu.emulator.parsing.syntax import TYPE_BITS


@dataclass(frozen=True)
class Form:
    """`code` computes %d0, %d1... from %a0, %a1..., whose types are `results` and `operands`.

    `%own` is the address of eight bytes of the lane's own, and `slots` is shared memory.

    A form of several instructions has `declarations` of its own. Each 32 rows may then go to a
    cluster of `blocks` blocks of `threads` threads, of which all but one warp must exit in `code`.
    """

    opcode: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    code: str
    spans_warp: bool = False
    declarations: str = ""
    threads: int = WARP
    blocks: int = 1
    tuning: str = ""

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def ptx_version(self) -> str:
        """That of CUDA 12.4, unless the form came later, as all but one shape of fp8 `mma` did."""
        return "{}.{}".format(*max(first_version(self.opcode, 90), (8, 4)))

    def exists_on(self, target: Target) -> bool:
        if not isinstance(target, GpuTarget):
            return False
        return target.sm == 90 if self._is_specific else first_sm(self.opcode) <= target.sm

    @property
    def _is_specific(self) -> bool:
        return any(each in self.code for each in ("wgmma", "tensormap.replace", "setmaxnreg"))

    def shape(self, rows: int) -> dict[str, Any]:
        return {"grid": (rows // WARP * self.blocks, 1, 1), "block": (self.threads, 1, 1)}

    def kernel(self, target: Target) -> PtxKernel:
        """A lane has a row of u64 in `out` and in `x`, one for each value."""
        name = "sm_90a" if self._is_specific else target.name
        is_clustered = self.blocks > 1
        group = "%clusterid" if is_clustered else "%ctaid"
        tuning = f".reqnctapercluster {self.blocks}\n" * is_clustered + self.tuning
        lines = [
            ".reg .b32 %lane, %word; .reg .b64 %own, %row, %offset;",
            *(f".reg {bank(type)} %d{i};" for i, type in enumerate(self.results)),
            *(f".reg {bank(type)} %a{i};" for i, type in enumerate(self.operands)),
            f"mov.u32 %lane, %laneid; mov.u32 %word, {group}.x;",
            f"mad.lo.u32 %word, %word, {WARP}, %lane;",
            *_row("%own", "out", len(self.results)),
            *_row("%row", "x", len(self.operands)),
            *(_load(type, f"%a{i}", f"[%row+{8 * i}]") for i, type in enumerate(self.operands)),
            self.code,
            *(_store(type, f"%d{i}", f"[%own+{8 * i}]") for i, type in enumerate(self.results)),
        ]
        body = "".join(f"\t{line}\n" for line in lines)
        return read_entry(
            f".version {self.ptx_version}\n.target {name}\n.address_size 64\n\n"
            f".shared .align 8 .b64 slots[{WARP}];\n{self.declarations}\n"
            f".visible .entry form(.param .u64 out, .param .u64 x)\n{tuning}{{\n{body}\tret;\n}}\n"
        )

    def run(self, device: Device, operands: Array) -> Array:
        """A row of results for each row of operands, all as their bits."""
        out = np.zeros((len(operands), len(self.results)), np.uint64)
        text = self.kernel(device.target).text
        device.run(text, **self.shape(len(out)), args=[out, operands])
        return out


def bank(type: str) -> str:
    return ".pred" if type == "pred" else f".b{max(TYPE_BITS[type], 16)}"


def _row(register: str, param: str, count: int) -> list[str]:
    return [
        f"ld.param.u64 {register}, [{param}]; mul.wide.u32 %offset, %word, {8 * count};",
        f"add.u64 {register}, {register}, %offset;",
    ]


def _load(type: str, register: str, address: str) -> str:
    if type == "pred":
        return f"ld.u32 %word, {address}; setp.ne.u32 {register}, %word, 0;"
    return f"ld.b{TYPE_BITS[type]} {register}, {address};"


def _store(type: str, register: str, address: str) -> str:
    if type == "pred":
        return f"selp.u32 %word, 1, 0, {register}; st.u32 {address}, %word;"
    return f"st.b{TYPE_BITS[type]} {address}, {register};"


def registers(letter: str, start: int, count: int) -> str:
    return ", ".join(f"%{letter}{start + i}" for i in range(count))
