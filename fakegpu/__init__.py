"""GPUs without hardware."""

from accy.host import float_mode as _float_mode

# Modules compute constants as they are imported.
with _float_mode.default_mode():
    from fakegpu.compilers import from_cuda, from_ptx, from_triton
    from fakegpu.emulator import EmulatedDevice
    from fakegpu.references import Reference
    from fakegpu.table import TableDevice

__all__ = ["EmulatedDevice", "Reference", "TableDevice", "from_cuda", "from_ptx", "from_triton"]
