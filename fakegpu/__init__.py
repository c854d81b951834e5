"""GPUs without hardware."""

from fakegpu.emulator import EmulatedDevice
from fakegpu.references import Reference
from fakegpu.table import TableDevice

__all__ = ["EmulatedDevice", "Reference", "TableDevice"]
