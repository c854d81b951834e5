"""The shapes of grids and blocks. Every device keeps to a GPU's limits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TypeAlias

from accy.errors import AccyError
from accy.ir.functions import Dim3

Extents: TypeAlias = int | Sequence[int]

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024


def as_grid(grid: Extents) -> Dim3:
    return _as_dim3("grid", grid, MAX_GRID)


def as_block(block: Extents) -> Dim3:
    extents = _as_dim3("block", block, MAX_BLOCK)
    if math.prod(extents) > MAX_THREADS:
        raise AccyError("bad_launch", f"block={block!r} has more than {MAX_THREADS} threads")
    return extents


def _as_dim3(what: str, given: Extents, most: Dim3) -> Dim3:
    extents = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(extents) <= 3 or not all(
        isinstance(extent, numbers.Integral) and 1 <= int(extent) <= limit
        for extent, limit in zip(extents, most, strict=False)
    ):
        raise AccyError(
            "bad_launch", f"{what}={given!r} must be one to three ints, from 1 up to {most}"
        )
    x, y, z = (*map(int, extents), 1, 1)[:3]  # type: ignore[arg-type]
    return x, y, z
