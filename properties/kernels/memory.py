"""Statements that use memory. A thread writes only what it owns, or else uses atomics."""

from __future__ import annotations

import typing

import numpy as np

import accy
from accy import kernel as k
from accy.ir import FORMATS, INTEGERS, Format, Shape, Type
from accy.ir.kernel_ops import AtomicKind, Order, Scope
from properties.kernels.writer import Statement, Tally, Window, Writer, without_nan

ATOMIC_FORMATS = tuple(format for format in FORMATS.values() if format.bits >= 16)
TABLE_SIZE = 80


def commuting_kinds(format: Format) -> tuple[AtomicKind, ...]:
    """The atomics whose order cannot show."""
    return ("min", "max") if format.is_float else ("add", "min", "max", "and", "or", "xor")


def _index(writer: Writer, window: Window, shape: Shape) -> tuple[k.Value, bool]:
    """An index inside `window` for a value of `shape`, and whether it is aligned."""
    lanes = shape[0] if shape else 1
    aligned = lanes > 1 and lanes.bit_count() == 1 and window.is_aligned and writer.chance(0.4)
    if aligned:
        offset = writer.below(window.size // lanes) * lanes
    elif lanes > window.size or (shape and writer.chance(0.4)):
        offset = writer.below(window.size, shape)
    else:
        offset = writer.below(window.size - lanes + 1)
    is_small = isinstance(window.base, int) and window.base + window.size <= accy.i8.max
    formats = [format for format in INTEGERS if is_small or format.bits >= 16]
    return (offset + window.base).astype(writer.pick(formats)), aligned


def _masked(writer: Writer, index: k.Value, shape: Shape) -> tuple[k.Value, k.Value | None]:
    """Perhaps a mask, and an index that may be far outside where the mask is off."""
    if writer.chance(0.6):
        return index, None
    mask = writer.flag(writer.pick((shape, ())))
    if mask.shape not in ((), index.shape):
        return index, mask
    return accy.select(mask, index, writer.pick((index.format.min, index.format.max))), mask


def _shape(writer: Writer, window: Window) -> Shape:
    return writer.shape() if writer.recipe.lanes <= window.size else ()


def read(writer: Writer, window: Window) -> None:
    shape = _shape(writer, window)
    index, aligned = _index(writer, window, shape)
    index, mask = _masked(writer, index, shape)
    other = 0 if mask is None else writer.value(Type(window.buffer.format, shape))
    lanes = shape[0] if shape else None
    writer.keep(window.buffer.load(index, mask=mask, other=other, lanes=lanes, aligned=aligned))


def _load(writer: Writer) -> None:
    read(writer, writer.recent(writer.scope.windows))


def _store(writer: Writer) -> None:
    window = writer.recent([each for each in writer.scope.windows if each.is_writable])
    shape = _shape(writer, window)
    index, aligned = _index(writer, window, shape)
    index, mask = _masked(writer, index, shape)
    value = writer.value(Type(window.buffer.format, shape))
    window.buffer.store(index, value, mask=mask, aligned=aligned)
    if writer.chance(0.5):
        read(writer, window)


def _private_memory(writer: Writer) -> None:
    """Elements of the thread's own, in scratch, shared or module memory."""
    format, recipe = writer.format(), writer.recipe
    base: k.Value | int
    match writer.pick(("scratch", "scratch", "shared", "global")):
        case "shared" if recipe.threads * recipe.cells <= 512:
            buffer = writer.shared(format, recipe.threads * recipe.cells)
            base = writer.rank * recipe.cells
        case "global":
            zeros = np.zeros(recipe.all_threads * recipe.cells, format.dtype)
            buffer = k.module_global(f"state{writer.between(0, 2**32)}", zeros)
            base = writer.global_rank * recipe.cells
        case _:
            buffer, base = k.scratch(format, recipe.cells), 0
    buffer.store(base, writer.value(Type(format, (recipe.cells,))))
    window = Window(buffer, recipe.cells, base, is_writable=True)
    writer.scope.windows.append(window)
    _store(writer)
    read(writer, window)


def _constant_table(writer: Writer) -> None:
    contents, align = writer.contents(writer.format(), TABLE_SIZE), writer.pick((16, 64, 256))
    table = k.module_global(f"table{writer.between(0, 2**32)}", contents, align=align)
    writer.scope.windows.append(Window(table, TABLE_SIZE))
    read(writer, writer.scope.windows[-1])


def _own_atomic(writer: Writer) -> None:
    """An atomic that no other thread contends for, so that its result is decided."""
    windows = [
        each
        for each in writer.scope.windows
        if each.is_writable and each.buffer.format.bits >= 16 and not isinstance(each.base, int)
    ]
    if not windows:
        return
    window = writer.pick(windows)
    buffer, type, (index, _) = window.buffer, Type(window.buffer.format), _index(writer, window, ())
    kind: AtomicKind = writer.pick((*commuting_kinds(type.format), "exchange", "cas"))
    expected = None
    if kind == "cas":
        held = k.atomic_load(buffer, index, order=writer.pick(("relaxed", "acquire")))
        expected = without_nan(accy.select(writer.flag(), held, writer.value(type)))
    order = writer.pick(typing.get_args(Order))
    writer.keep(k.atomic(kind, buffer, index, writer.value(type), expected=expected, order=order))


def contribute(writer: Writer, tally: Tally) -> None:
    value = writer.value(Type(tally.buffer.format))
    k.atomic(tally.kind, tally.buffer, writer.below(tally.size), value)


def _contended_atomic(writer: Writer) -> None:
    contribute(writer, writer.recent(writer.scope.tallies))


def _fence(writer: Writer) -> None:
    k.fence(writer.pick(typing.get_args(Scope)))


STATEMENTS = (
    Statement(_load, 3),
    Statement(_store, 3),
    Statement(_private_memory, 0.8),
    Statement(_constant_table, 0.4),
    Statement(_own_atomic, 1),
    Statement(_contended_atomic, 1),
    Statement(_fence, 0.2),
)
