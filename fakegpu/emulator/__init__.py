"""A GPU made of NumPy: it parses PTX text and runs it, with every access checked."""

from fakegpu.emulator.device import EmulatedDevice

__all__ = ["EmulatedDevice"]
