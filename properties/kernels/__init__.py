"""The `kernels` suite: kernels that are race-free and terminate by construction."""

from properties.kernels.suite import BATCHES, cases, kernel_cases, repeatable_tile_cases, tile_cases

__all__ = ["BATCHES", "cases", "kernel_cases", "repeatable_tile_cases", "tile_cases"]
