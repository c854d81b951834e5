"""The `ops` suite: every scalar op in every format and rounding mode, read from the op table."""

from properties.ops.batches import BATCHES, CELLS, cases, cells_of

__all__ = ["BATCHES", "CELLS", "cases", "cells_of"]
