"""Tensor maps: their 128 bytes, their limits, and the elements of a box.

The bytes are opaque on a GPU, so this layout is the emulator's own. Its enumerations are PTX's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from fakegpu.emulator.errors import unmodelled

NBYTES = 128
MOST_DIMENSIONS = 5
# The fields have the names that `tensormap.replace` gives them, and `rank` counts from 0.
LAYOUT = np.dtype(
    [
        ("global_address", "<u8"),
        # CUTLASS and Triton clear a bit of this word, to work around a fault of some drivers.
        ("unused", "<u8"),
        ("global_stride", "<u8", MOST_DIMENSIONS - 1),
        *((name, "<u4", MOST_DIMENSIONS) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "<u4") for name in ("rank", "elemtype", "interleave_layout")),
        *((name, "<u4") for name in ("swizzle_mode", "fill_mode")),
    ]
)
FIELDS = {name: field[:2] for name, field in (LAYOUT.fields or {}).items() if name != "unused"}
ELEMENT_TYPES = (
    "u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32.ftz", "f64", "bf16", "tf32",
    "tf32.ftz",
)  # fmt: skip
# For each `CUtensorMapDataType` that Hopper has, its place among those.
_FROM_DRIVER = dict(enumerate((0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12)))
_SIZES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)


def driver_type(code: int) -> int:
    """PTX's number for an element type of the driver's, or −1."""
    return _FROM_DRIVER.get(code, -1)


def swizzled(addresses: Array, span: Lanes, first_row: Lanes = 0) -> Array:
    """Permute the 16-byte chunks of each `span` bytes by the number of their row of 128 bytes."""
    permuted: Array = addresses ^ ((addresses >> 7) - first_row & span // 16 - 1) << 4
    return permuted


class TensorMap(NamedTuple):
    """Axes run from the innermost. `strides` are in bytes, and begin with the second axis's."""

    address: int
    elemtype: int
    extents: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    steps: Sequence[int]
    interleave: int = 0
    swizzle: int = 0
    fill: int = 0

    @staticmethod
    def read(data: bytes) -> TensorMap:
        raw = np.frombuffer(data, LAYOUT)[0]
        rank = int(raw["rank"]) + 1
        return TensorMap(
            int(raw["global_address"]),
            int(raw["elemtype"]),
            raw["global_dim"][:rank].tolist() if rank <= MOST_DIMENSIONS else [],
            raw["global_stride"][: rank - 1].tolist(),
            raw["box_dim"][:rank].tolist(),
            raw["element_stride"][:rank].tolist(),
            *(int(raw[name]) for name in ("interleave_layout", "swizzle_mode", "fill_mode")),
        )

    def to_bytes(self) -> bytes:
        if problem := self.problem():
            raise AccyError("bad_operand", f"this tensor map is not valid: {problem}")
        raw, rank = np.zeros((), LAYOUT), len(self.extents)
        raw["global_address"], raw["elemtype"], raw["rank"] = self.address, self.elemtype, rank - 1
        # A coordinate is an s32, so the last element of 2^32 is out of reach in any case.
        raw["global_dim"][:rank] = [min(extent, 2**32 - 1) for extent in self.extents]
        raw["global_stride"][: rank - 1] = self.strides
        raw["box_dim"][:rank], raw["element_stride"][:rank] = self.box, self.steps
        raw["interleave_layout"], raw["swizzle_mode"] = self.interleave, self.swizzle
        raw["fill_mode"] = self.fill
        return raw.tobytes()

    @property
    def type(self) -> str:
        return ELEMENT_TYPES[self.elemtype]

    @property
    def itemsize(self) -> int:
        return _SIZES[self.elemtype]

    @property
    def span(self) -> int:
        """The bytes within which chunks are swizzled."""
        return 16 << self.swizzle

    def problem(self) -> str | None:
        """Which of the rules of `cuTensorMapEncodeTiled` it breaks, if any."""
        is_known = 0 <= self.elemtype < len(ELEMENT_TYPES) and 0 <= self.interleave < 3
        if not (is_known and 0 <= self.swizzle < 4 and 0 <= self.fill < 2):
            return "its type, interleave, swizzle or fill is not one that Hopper has"
        if not 1 <= len(self.extents) <= MOST_DIMENSIONS:
            return f"it must have from 1 to {MOST_DIMENSIONS} dimensions"
        row = self.box[0] * self.itemsize
        rules = {
            "its address must be a multiple of 16": self.address % 16 == 0,
            "its extents must be from 1 to 2^32": all(0 < x <= 2**32 for x in self.extents),
            "its strides must be multiples of 16 bytes, below 2^40": all(
                x % 16 == 0 and 0 <= x < 2**40 for x in self.strides
            ),
            "the extents of its box must be from 1 to 256": all(0 < x <= 256 for x in self.box),
            "its element strides must be from 1 to 8": all(0 < x <= 8 for x in self.steps),
            "a row of its box must be a multiple of 16 bytes": row % 16 == 0 or self.interleave,
            f"a row of its box must fit the swizzle's {self.span} bytes": (
                not self.swizzle or self.interleave or row <= self.span
            ),
            "only floats can be filled with NaN": not self.fill or "f" in self.type,
        }
        return next((rule for rule, holds in rules.items() if not holds), None)

    def require_modelled(self) -> None:
        if self.interleave:
            raise unmodelled("a tensor map with an interleaved layout")
        if self.swizzle and self.box[0] * self.itemsize < self.span:
            raise unmodelled("a tensor map whose box has rows shorter than its swizzle")

    def box_at(self, corner: Sequence[int], run: int) -> tuple[Array, Array]:
        """For each `run` elements of a box: their byte offset, and whether they are in bounds."""
        offsets, is_inside = np.zeros(1, np.int64), np.ones(1, bool)
        strides, steps = (self.itemsize, *self.strides), (run, *self.steps[1:])
        for axis in reversed(range(len(self.extents))):
            places = corner[axis] + np.arange(0, self.box[axis], steps[axis])
            offsets = np.add.outer(offsets, places * strides[axis]).ravel()
            is_within = (places >= 0) & (places < self.extents[axis])
            is_inside = np.logical_and.outer(is_inside, is_within).ravel()
        return offsets, is_inside
