"""GPUs without hardware."""

from fakegpu.table import Reference, TableDevice

__all__ = ["Reference", "TableDevice"]
