"""Data movement on plain arrays. Enclosures and dual numbers move each of their parts by it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from accy.ir import Array, Shape, Type, other_axes
from accy.ir.graph_ops import Axes


def broadcast(x: Array, *, shape: Shape, axes: Axes) -> Array:
    ordered = x.transpose(sorted(range(x.ndim), key=axes.__getitem__))
    return np.broadcast_to(np.expand_dims(ordered, other_axes(len(shape), axes)), shape)


def _slice(x: Array, *, starts: Axes, steps: Axes, shape: Shape) -> Array:
    onward = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return np.asarray(x[onward][tuple(map(slice, shape))])


def _pad(x: Array, fill: Array, *, low: Axes, high: Axes, interior: Axes) -> Array:
    inner = [
        slice(before, before + extent + max(extent - 1, 0) * gap, gap + 1)
        for before, extent, gap in zip(low, x.shape, interior, strict=True)
    ]
    shape = [part.stop + after for part, after in zip(inner, high, strict=True)]
    result = np.broadcast_to(fill, shape).copy()
    result[tuple(inner)] = x
    return result


MOVES: dict[str, Callable[..., Array]] = {
    "stop_gradient": lambda x: x,
    "broadcast": broadcast,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.transpose(order),
    "slice": _slice,
    "pad": _pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
}


def positions(type: Type, axis: int) -> Array:
    return broadcast(np.arange(type.shape[axis], dtype=np.int64), shape=type.shape, axes=(axis,))


def clamp(ids: Array, extent: int) -> Array:
    highest = min(extent - 1, np.iinfo(ids.dtype).max)
    return np.asarray(np.clip(ids, 0, max(highest, 0))).astype(np.intp)


def gather(table: Array, indices: Sequence[Array], axes: Axes) -> Array:
    picks = [clamp(ids, table.shape[axis]) for ids, axis in zip(indices, axes, strict=True)]
    return np.asarray(np.moveaxis(table, axes, range(len(axes)))[tuple(picks)])


def destinations(shape: Shape, indices: Sequence[Array], axes: Axes) -> Array:
    """The flat position that each of a scatter's updates goes to, or −1 if it is dropped."""
    rest = [shape[axis] for axis in other_axes(len(shape), axes)]
    if 0 in shape:
        return np.full((*indices[0].shape, *rest), -1).ravel()
    inside = [(ids >= 0) & (ids < shape[axis]) for ids, axis in zip(indices, axes, strict=True)]
    kept = np.all(inside, axis=0).reshape((*indices[0].shape, *(1 for _ in rest)))
    places = np.arange(np.prod(shape)).reshape(shape)
    return np.where(kept, gather(places, indices, axes), -1).ravel()


def replace(x: Array, updates: Array, places: Array) -> Array:
    """`x`, with each place holding the last update that goes to it."""
    source, kept = np.arange(x.size), np.flatnonzero(places >= 0)
    np.maximum.at(source, places[kept], x.size + kept)
    return np.concatenate([x.ravel(), updates.ravel()])[source].reshape(x.shape)
