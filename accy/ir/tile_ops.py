"""Ops that only tile kernels have. They share the others with graphs or with thread kernels.

One block does each op on whole tiles. Its reads and writes take effect in the order written.
"""

from __future__ import annotations

from typing import TypeAlias

from accy.errors import require
from accy.ir.formats import FLOATS, Format, f32, f64, i1, i8, i32, i64, u8
from accy.ir.graph_ops import Combiner
from accy.ir.scalar_ops import same_type
from accy.ir.table import OPS, Types, define
from accy.ir.types import BufferType, Shape, Type

# A latency for each of some architectures, as in ("sm_86",) and (3,).
Architectures: TypeAlias = tuple[str, ...]
Latencies: TypeAlias = tuple[int, ...]

ARCHITECTURES = tuple(f"sm_{sm}" for sm in (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121))
ACCUMULATORS: dict[Format, Format] = {**dict.fromkeys(FLOATS, f32), f64: f64, i8: i32, u8: i32}


def _access(offsets: Type, mask: Type | None, on: Architectures, latency: Latencies) -> None:
    require(offsets.format is i64, "bad_format", f"offsets are i64, not {offsets.format}")
    if mask is not None:
        same_type(Type(i1, offsets.shape), mask)
    require(len(set(on)) == len(on) == len(latency), "bad_attribute", "each GPU takes one latency")
    for name, hint in zip(on, latency, strict=True):
        known = f"{name!r} takes no hints. Use one of: {' '.join(ARCHITECTURES)}."
        require(name in ARCHITECTURES, "bad_attribute", known)
        require(1 <= hint <= 10, "bad_attribute", f"a latency is from 1 to 10, not {hint}")


@define("read", "tile", pure=False)
def _read(
    buffer: BufferType,
    offsets: Type,
    mask: Type | None = None,
    other: Type | None = None,
    *,
    on: Architectures = (),
    latency: Latencies = (),
) -> Type:
    """The element at each offset, or that of `other` where `mask` is false."""
    _access(offsets, mask, on, latency)
    require(
        (mask is None) == (other is None), "bad_arity", "give both a mask and `other`, or neither"
    )
    result = Type(buffer.format, offsets.shape)
    return same_type(result, other or result)


@define("write", "tile", pure=False)
def _write(
    buffer: BufferType,
    offsets: Type,
    value: Type,
    mask: Type | None = None,
    *,
    on: Architectures = (),
    latency: Latencies = (),
) -> Types:
    """Writes where `read` would read. Two elements that go to one offset race."""
    _access(offsets, mask, on, latency)
    same_type(Type(buffer.format, offsets.shape), value)
    return ()


@define("subtile", "tile")
def _subtile(x: Type, *indices: Type, shape: Shape) -> Type:
    """One of the pieces of `shape` that `x` is cut into. Indices count pieces, and are clamped."""
    require(len(indices) == len(shape) == x.rank, "bad_arity", f"{x} takes {x.rank} indices")
    same_type(Type(i32), *indices)
    fits = all(part <= whole for part, whole in zip(shape, x.shape, strict=True))
    require(fits, "shape_mismatch", f"{x} has no piece of {list(shape)}")
    return Type(x.format, shape)


@define("prefix", "tile")
def _prefix(x: Type, *, op: Combiner, axis: int, reverse: bool = False) -> Type:
    """Combines each element with those before it along `axis`, or after it, in any order."""
    OPS["reduce"].rule(x, Type(x.format), op=op, axes=(axis,))
    return x


@define("matmul", "tile")
def _matmul(a: Type, b: Type, c: Type) -> Type:
    """`a @ b + c`, for matrices or a batch of them, summed as in `dot`."""
    taken = " ".join(map(str, ACCUMULATORS))
    require(a.format in ACCUMULATORS, "bad_format", f"it takes {taken}, not {a.format}")
    same_type(Type(a.format), Type(b.format))
    fits = a.rank == b.rank in (2, 3) and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(fits, "shape_mismatch", f"{a} cannot multiply {b}")
    return same_type(Type(ACCUMULATORS[a.format], (*a.shape[:-1], b.shape[-1])), c)
