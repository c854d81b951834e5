"""The `cpu` device with a guard zone at each end of every buffer."""

from __future__ import annotations

import weakref

import numpy as np

from accy.ir import AccyError, Array, FormatLike, u8
from accy.runtime.cpu import CpuDevice
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Dispatch
from accy.runtime.host_memory import aligned_empty

# In bytes. Between these a zone is as long as its buffer, to take a tile's rows past the end.
_LEAST_ZONE, _MOST_ZONE = 4096, 65_536
_ZONES: weakref.WeakKeyDictionary[Buffer, tuple[Array, Array]] = weakref.WeakKeyDictionary()


class GuardedCpu(CpuDevice):
    """A launch that writes to a zone raises `out_of_bounds`."""

    @staticmethod
    def of(device: Device) -> Device:
        """`device` with guard zones, if it is the plain `cpu` device."""
        if type(device) is not CpuDevice:
            return device
        made = GuardedCpu(device.target)
        vars(made).update(vars(device))
        return made

    def alloc(self, format: FormatLike, count: int) -> Buffer:
        buffer = super().alloc(format, count)
        zone = min(max(buffer.nbytes // _LEAST_ZONE, 1) * _LEAST_ZONE, _MOST_ZONE)
        whole = aligned_empty(u8, buffer.nbytes + 2 * zone)
        buffer.storage = whole[zone:-zone].view(buffer.format.dtype)
        _ZONES[buffer] = whole[:zone], whole[-zone:]
        return buffer

    def wrap(self, array: Array) -> Buffer:
        return Device.wrap(self, array)

    def _launch(self, dispatch: Dispatch) -> None:
        pairs = zip(dispatch.args, dispatch.module.params, strict=True)
        names = {arg: p.name for arg, p in pairs if isinstance(arg, Buffer) and arg in _ZONES}
        # Each buffer has a byte of its own, or a copy from zone to zone would leave no trace.
        fills = {buffer: np.uint8((0xA1 + 2 * i) % 256) for i, buffer in enumerate(names)}
        for buffer, fill in fills.items():
            for zone in _ZONES[buffer]:
                zone[:] = fill
        super()._launch(dispatch)
        for buffer, fill in fills.items():
            sides = "before the start", "past the end"
            for zone, side in zip(_ZONES[buffer], sides, strict=True):
                if count := np.count_nonzero(zone != fill):
                    raise AccyError(
                        "out_of_bounds",
                        f"kernel {dispatch.module.name!r} changed {count:,} bytes {side} of "
                        f"{names[buffer]!r}, which is {buffer.format}[{buffer.count}]",
                    )
