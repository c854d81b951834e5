"""Global memory of which a kernel was given only some bytes: the elements of views of an array."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from accy.arithmetic import Lanes
from accy.ir import AccyError, Array
from accy.sanitizer import Access, Allocation, Memory


class ViewedMemory(Memory):
    """`covered` says which bytes are in some view, and `pointers` where each parameter points.

    An index counts from the start of the allocation. A message counts from a parameter's pointer.
    """

    def __init__(
        self,
        name: str,
        allocation: Allocation,
        covered: Array,
        pointers: Mapping[str, int],
        dtype: DTypeLike = np.uint8,
    ) -> None:
        super().__init__(name, allocation, dtype)
        self.origin = pointers[name]
        self.covered, self._pointers = covered, pointers
        words = covered[: self.count * self.itemsize].view(f"u{self.itemsize}")
        # An index outside the allocation is clipped to the false at one end.
        self._is_passed = np.pad(words == int.from_bytes(b"\1" * self.itemsize), 1)

    def view(self, dtype: DTypeLike) -> Memory:
        dtype = np.dtype(dtype)
        if dtype not in self._views:
            layout = self.covered, self._pointers
            self._views[dtype] = ViewedMemory(self.name, self.allocation, *layout, dtype)
        return self._views[dtype]

    def _locate(self, who: Access, index: Lanes, count: int, verb: str) -> Lanes:
        for step in range(count or 1):
            elements = index.astype(np.int64) + step
            is_passed = self._is_passed.take(elements + 1, mode="clip")
            if not is_passed.all():
                raise self._outside(who, verb, *who.first(~is_passed, elements))
        return super()._locate(who, index, count, verb)

    def _outside(self, who: Access, verb: str, lane: int, element: int) -> AccyError:
        byte = element * self.itemsize
        # The nearest pointer below is the likeliest to have been used.
        name, start = min(self._pointers.items(), key=lambda x: (x[1] > byte, abs(byte - x[1])))
        action = f"{verb} {name}[{(byte - start) // self.itemsize}]"
        detail = ", out of bounds: that is no element of the views that were passed."
        return who.fault("out_of_bounds", lane, action, detail)
