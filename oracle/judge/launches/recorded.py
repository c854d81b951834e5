"""A launch that `accy emulate` saw, which runs again on a snapshot of the memory it touched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from accy.ir import AccyError, Array
from accy.ir.launches import as_block, as_grid
from accy.ptx_kernel import PtxKernel, PtxParam
from accy.runtime.device import Device
from fakegpu import EmulatedDevice
from fakegpu.session import snapshots
from fakegpu.session.calls import Call
from properties import Launch
from reports import Finding


@dataclass(frozen=True, eq=False)
class RecordedLaunch(Launch):
    """Each argument is a number, such as an address, or else the bytes of a struct."""

    memory: Mapping[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(call: Call, memory: Mapping[str, Array]) -> RecordedLaunch:
        args = list(map(_argument, call.kernel.params, call.args))
        return RecordedLaunch(
            call.kernel,
            grid=call.grid,
            block=call.block,
            args=args,
            shared_bytes=call.shared_bytes,
            memory=memory,
        )

    @staticmethod
    def of_case(saved: Finding) -> RecordedLaunch:
        if not isinstance(saved.program, PtxKernel):
            raise AccyError("bad_file", "only a kernel in PTX runs on saved memory")
        grid, block, shared = (saved.settings[key] for key in ("grid", "block", "shared_bytes"))
        args = tuple(each.tobytes() for each in saved.inputs)
        return RecordedLaunch.of(Call(saved.program, grid, block, shared, args), saved.memory)

    def __post_init__(self) -> None:
        """It has no buffers of its own, so none of a `Launch`'s checks of those apply."""
        object.__setattr__(self, "grid", as_grid(self.grid or ()))
        object.__setattr__(self, "block", as_block(self.block or ()))
        snapshots.require_well_formed(self.memory, self._call)

    @property
    def _call(self) -> Call:
        assert isinstance(self.kernel, PtxKernel)
        args = tuple(np.asarray(each).tobytes() for each in self.args)
        grid, block = as_grid(self.grid or ()), as_block(self.block or ())
        return Call(self.kernel, grid, block, self.shared_bytes, args)

    def buffers_after(self, device: Device, inputs: Sequence[Array] = ()) -> dict[int, Array]:
        if not isinstance(device, EmulatedDevice):
            raise AccyError("unsupported", "its memory has addresses that only emu can give it")
        snapshots.replay(device, self._call, self.memory)
        return {}


def _argument(param: PtxParam, data: bytes) -> Array | np.generic:
    if len(data) not in (1, 2, 4, 8):
        return np.frombuffer(data, np.uint8)
    format = None if param.is_pointer else param.format
    dtype = format.dtype if format and format.nbytes == len(data) else f"u{len(data)}"
    number: np.generic = np.frombuffer(data, dtype)[0]
    return number
