"""GPUs without hardware."""

from fakegpu.references import Reference
from fakegpu.table import TableDevice

__all__ = ["Reference", "TableDevice"]
