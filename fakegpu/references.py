"""Host functions that stand for kernels on the table device, the kernel library's among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Dim3, as_format


@dataclass(frozen=True)
class Reference:
    """What a kernel computes, as a host function of its arguments.

    `fn` gets a flat copy of each buffer, and each scalar. It returns one array for each argument
    position in `writes`, which by default is the last buffer. If it has a parameter `globals`,
    that maps the module's globals to their own storage, which it may change. Keyword-only
    parameters `grid` and `block` get the launch's shape.
    """

    fn: Callable[..., Any]
    writes: tuple[int, ...] | None = None


def _first(count: int, buffer: Array) -> Array:
    """The start of a buffer. Floats are widened, so that sums are rounded only on storing."""
    if not 0 <= count <= buffer.size:
        raise AccyError("out_of_bounds", f"a buffer of {buffer.size} has no {count} elements")
    return buffer[:count].astype(np.float64 if as_format(buffer.dtype).is_float else buffer.dtype)


def _starting_with(values: Array, out: Array) -> Array:
    result = _first(out.size, out)
    result[: _first(values.size, out).size] = values
    return result


def _sums(parts: list[Array], out: Array) -> Array:
    return _starting_with(np.array([part.sum(dtype=part.dtype) for part in parts]), out)


def _prefix_sum(out: Array, x: Array, n: int) -> Array:
    terms = _first(int(n), x)
    return _starting_with(terms.cumsum(dtype=terms.dtype), out)


def _segment_sum(out: Array, x: Array, offsets: Array, n: int, *, grid: Dim3) -> Array:
    terms = _first(int(n), x)
    bounds = _first(grid[0] + 1, offsets).astype(np.int64).clip(0, int(n))
    return _sums([terms[start:end] for start, end in pairwise(bounds)], out)


def _block_sums(out: Array, x: Array, n: int, *, grid: Dim3, block: Dim3) -> Array:
    terms = _first(int(n), x)
    owners = np.arange(terms.size) // block[0] % grid[0]
    return _sums([terms[owners == each] for each in range(grid[0])], out)


def _matmul(out: Array, a: Array, b: Array, rows: int, depth: int, cols: int) -> Array:
    left = _first(int(rows) * int(depth), a).reshape(rows, depth)
    right = _first(int(depth) * int(cols), b).reshape(depth, cols)
    return _starting_with((left @ right).ravel(), out)


def _library(fn: Callable[..., Array]) -> Reference:
    return Reference(np.errstate(all="ignore")(fn), writes=(0,))


LIBRARY = {
    "prefix_sum": _library(_prefix_sum),
    "segment_sum": _library(_segment_sum),
    "block_sums": _library(_block_sums),
    "matmul": _library(_matmul),
}
