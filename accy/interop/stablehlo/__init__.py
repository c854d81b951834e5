"""Reading StableHLO, from text or from JAX, and writing it."""
