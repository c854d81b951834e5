"""StableHLO in and out."""

from accy.interop.importing import from_jax, from_stablehlo

__all__ = ["from_jax", "from_stablehlo"]
