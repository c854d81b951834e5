"""StableHLO in and out."""

from accy.interop.export import to_stablehlo
from accy.interop.importing import from_jax, from_stablehlo

__all__ = ["from_jax", "from_stablehlo", "to_stablehlo"]
