"""Buffers: where they come from, and how threads read, write and update them."""

from __future__ import annotations

from typing import Any

import numpy as np

from accy.ir import (
    AccyError,
    Array,
    BufferType,
    Constant,
    Format,
    FormatLike,
    Type,
    Var,
    as_format,
    i1,
)
from accy.ir.kernel_ops import AtomicKind, Order, Scope
from accy.kernel.values import Operand, Value, as_value, index_format, perform, plain
from accy.tracing import Trace, current_trace, step


class Buffer:
    """Flat memory. `x[i]` reads and `x[i] = v` writes; an index never wraps or clamps."""

    def __init__(self, trace: Trace, var: Var) -> None:
        assert isinstance(var.type, BufferType)
        self.trace = trace
        self.var = var
        self.format: Format = var.type.format
        self.size: int | None = var.type.size
        self.space = var.type.space

    def __repr__(self) -> str:
        return f"<traced {self.var.type}>"

    __iter__ = None  # Python would otherwise iterate by indexing, without end

    def __getitem__(self, index: Value | int) -> Value:
        return self.load(index)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        self.store(index, value)

    @step
    def load(
        self,
        index: Value | int,
        *,
        mask: Value | bool | None = None,
        other: Operand = 0,
        lanes: int | None = None,
        aligned: bool = False,
    ) -> Value:
        """Read one element, `lanes` adjacent ones, or one for each lane of a vector index.

        Where `mask` is false nothing is read, and the result is `other`. `aligned` promises that
        the index is a multiple of `lanes`, which lets a GPU read them with one instruction.
        """
        index = _index(index)
        shape = index.shape if lanes is None else (plain(lanes),)
        guard = [] if mask is None else [as_value(mask, i1), as_value(other, self.format, shape)]
        (result,) = self._access("load", index, *guard, shape=shape, aligned=aligned)
        return result

    @step
    def store(
        self,
        index: Value | int,
        value: Operand,
        *,
        mask: Value | bool | None = None,
        aligned: bool = False,
    ) -> None:
        """Write a scalar or a vector where `load` would read it."""
        index = _index(index)
        guard = [] if mask is None else [as_value(mask, i1)]
        stored = as_value(value, self.format, index.shape)
        self._access("store", index, stored, *guard, aligned=aligned)

    def _access(self, name: str, *operands: Value | Buffer, **attrs: Any) -> list[Value]:
        trace = current_trace("kernel")
        results = trace.emit(name, self.var, *(operand.var for operand in operands), **attrs)
        return [Value(trace, result) for result in results]


def _index(index: Value | int) -> Value:
    if isinstance(index, Value):
        return index
    if isinstance(index, slice | tuple):
        raise AccyError(
            "bad_operand",
            "a buffer takes one integer index: x[row * width + col], or x.load(i, lanes=4)",
        )
    return as_value(index, index_format([index]))


def _buffer(operand: object) -> Buffer:
    if not isinstance(operand, Buffer):
        raise AccyError(
            "bad_operand",
            f"{operand!r} is not a buffer. Pass the buffer and the index separately: x, i.",
        )
    return operand


def _declare(op: str, /, **attrs: Any) -> Buffer:
    trace = current_trace("kernel")
    (var,) = trace.emit(op, **attrs)
    return Buffer(trace, var)


@step
def shared(format: FormatLike, size: int, *, name: str = "shared", align: int = 16) -> Buffer:
    """Uninitialised memory that the threads of a block share. Reports call it `name`."""
    return _declare("shared", format=as_format(format), size=plain(size), name=name, align=align)


@step
def dynamic_shared(format: FormatLike, offset: int = 0, *, name: str = "dynamic") -> Buffer:
    """The shared memory that the launch sizes with `shared_bytes`, from a byte offset on."""
    return _declare("dynamic_shared", format=as_format(format), offset=plain(offset), name=name)


@step
def scratch(format: FormatLike, size: int, *, name: str = "scratch", align: int = 16) -> Buffer:
    """Uninitialised memory that is private to the thread."""
    return _declare("scratch", format=as_format(format), size=plain(size), name=name, align=align)


@step
def module_global(name: str, contents: Array, *, align: int = 16) -> Buffer:
    """Global memory that starts as `contents` when the kernel is loaded, and outlasts launches."""
    value = Constant.of(np.asarray(contents))
    flat = Constant(Type(value.type.format, (value.type.size,)), value.data)
    return _declare("global", name=name, value=flat, align=align)


@step
def atomic(
    kind: AtomicKind,
    buffer: Buffer,
    index: Value | int,
    value: Operand,
    *,
    expected: Operand | None = None,
    order: Order = "relaxed",
) -> Value:
    """Update an element indivisibly, and return what it held. Only "cas" takes `expected`."""
    given = [as_value(x, _buffer(buffer).format) for x in (value, expected) if x is not None]
    (before,) = buffer._access("atomic", _index(index), *given, kind=kind, order=order)
    return before


@step
def atomic_load(buffer: Buffer, index: Value | int, *, order: Order = "relaxed") -> Value:
    """Read an element that other threads update with atomics."""
    (value,) = _buffer(buffer)._access("atomic_load", _index(index), order=order)
    return value


@step
def copy_async(
    to: Buffer,
    to_index: Value | int,
    source: Buffer,
    index: Value | int,
    count: int = 1,
    *,
    mask: Value | bool = True,
) -> None:
    """Start to copy 4, 8 or 16 aligned bytes to shared memory, or zeros where `mask` is false."""
    operands = _index(to_index), _buffer(source), _index(index), as_value(mask, i1)
    _buffer(to)._access("copy_async", *operands, count=plain(count))


@step
def copy_commit() -> None:
    """Make a group of the copies that this thread has started since its last commit."""
    perform("copy_commit")


@step
def copy_wait(pending: int = 0) -> None:
    """Wait for all but this thread's last `pending` groups. Others see them after a barrier."""
    perform("copy_wait", pending=pending)


@step
def barrier() -> None:
    """Wait for every thread of the block, and order their accesses."""
    perform("barrier")


@step
def warp_barrier() -> None:
    """Wait for every lane of the warp, and order their accesses."""
    perform("warp_barrier")


@step
def fence(scope: Scope = "device") -> None:
    """Order this thread's accesses around an atomic, for the threads within `scope`."""
    perform("fence", scope=scope)
