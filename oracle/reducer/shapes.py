"""Shrinking and dropping a graph's axes, consistently through all of its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from accy.ir import Array, Constant, Op, Port, Region, Type, Var
from oracle.reducer.axes import Axis, Extents
from oracle.reducer.candidates import Candidate
from oracle.reducer.edits import with_attrs
from oracle.reducer.search import Search

T = TypeVar("T")

_FEW = 3


def collapse(search: Search) -> None:
    """Shrink every axis at once, since most faults need only one element or a few."""
    classes = Extents(search.best.body).classes
    for most in (1, _FEW):
        if max(classes.values(), default=0) <= most:
            return
        if search.attempt(_resized(search.best, dict.fromkeys(classes, most))):
            return


def shrink(search: Search) -> None:
    """Each class of axes, the longest first. Either end of the inputs may be the one to keep."""

    # A resized graph has new values, but its axes come in the same order.
    def variants(position: int, most: int) -> Iterator[Candidate | None]:
        axis = Extents(search.best.body).axes[position]
        return (_resized(search.best, {axis: most}, at_end=end) for end in (False, True))

    first = Extents(search.best.body)
    positions = [i for i, axis in enumerate(first.axes) if first.classes.get(axis, 0) > 1]
    for position in sorted(positions, key=lambda i: -first[first.axes[i]]):
        now = Extents(search.best.body)
        search.lower(now[now.axes[position]], partial(variants, position))


def drop_axes(search: Search) -> None:
    base = search.best
    single = [axis for axis, extent in Extents(base.body).classes.items() if extent == 1]
    search.remove(single, lambda gone: _resized(base, {}, dropped=gone))


def _resized(
    base: Candidate, caps: Mapping[Axis, int], *, dropped: Iterable[Axis] = (), at_end: bool = False
) -> Candidate | None:
    """`base` with some classes no longer than `caps`; None if a custom call would be changed."""
    extents, program = Extents(base.body), base.program
    extents.shrink(caps)
    resize = _Resize(extents, set(dropped), at_end)
    calls = (op for op in base.body.walk() if op.name == "custom_call")
    if any(resize.var(v).type != v.type for op in calls for v in (*op.operands, *op.results)):
        return None
    smaller = replace(
        program,
        body=resize.region(base.body),
        inputs=tuple(map(resize.port, program.inputs, base.body.params)),
        outputs=tuple(map(resize.port, program.outputs, base.body.yields)),
    )
    return Candidate(smaller, tuple(map(resize.array, base.inputs, base.body.params)))


class _Resize:
    """Copies a graph at new extents. Arrays lose their ends, or if `at_end` their beginnings."""

    def __init__(self, extents: Extents, dropped: set[Axis], at_end: bool) -> None:
        self.extents = extents
        self.dropped = dropped
        self.at_end = at_end
        self._vars: dict[Var, Var] = {}

    def kept(self, var: Var, each: Iterable[T]) -> tuple[T, ...]:
        """Filter a sequence with one item for each axis of `var` to the axes that are kept."""
        return tuple(
            x for i, x in enumerate(each) if self.extents.root((var, i)) not in self.dropped
        )

    def renumbered(self, var: Var, axes: Sequence[int]) -> tuple[int, ...]:
        staying = self.kept(var, range(len(var.shape)))
        return tuple(staying.index(axis) for axis in axes if axis in staying)

    def type(self, var: Var) -> Type:
        return Type(var.format, self.kept(var, self.extents.shape(var)))

    def var(self, var: Var) -> Var:
        return self._vars.setdefault(var, Var(self.type(var)))

    def port(self, port: Port, var: Var) -> Port:
        return Port.of(port.name, self.var(var), self.kept(var, port.axis_names))

    def array(self, array: Array, var: Var) -> Array:
        pairs = zip(var.shape, self.extents.shape(var), strict=True)
        window = [slice(old - new, old) if self.at_end else slice(new) for old, new in pairs]
        return np.array(array[(*window, ...)], order="C").reshape(self.type(var).shape)

    def region(self, region: Region) -> Region:
        params, yields = tuple(map(self.var, region.params)), tuple(map(self.var, region.yields))
        return Region(params, tuple(map(self.op, region.ops)), yields)

    def op(self, op: Op) -> Op:
        return replace(
            with_attrs(op, **_ATTRIBUTES[op.name](op, self)) if op.name in _ATTRIBUTES else op,
            operands=tuple(map(self.var, op.operands)),
            results=tuple(map(self.var, op.results)),
            regions=tuple(map(self.region, op.regions)),
        )


def _constant(op: Op, resize: _Resize) -> dict[str, Any]:
    value = op.attrs["value"]
    if value.is_uniform:
        return {"value": replace(value, type=resize.type(op.result))}
    return {"value": Constant.of(resize.array(value.array, op.result))}


def _axis(op: Op, resize: _Resize) -> dict[str, Any]:
    """If the op's own axis is dropped, it gets one that the verifier refuses."""
    return {"axis": next(iter(resize.renumbered(op.result, [op.attrs["axis"]])), -1)}


def _axes(op: Op, resize: _Resize) -> dict[str, Any]:
    return {"axes": resize.renumbered(op.operands[0], op.attrs["axes"])}


def _slice(op: Op, resize: _Resize) -> dict[str, Any]:
    x, starts = op.operands[0], []
    for i, (start, step) in enumerate(zip(op.attrs["starts"], op.attrs["steps"], strict=True)):
        reach = max(resize.extents[op.result, i] - 1, 0) * step
        starts.append(max(min(start, resize.extents[x, i] - 1 - max(reach, 0)), -min(reach, 0)))
    return {
        "starts": resize.kept(x, starts),
        "steps": resize.kept(x, op.attrs["steps"]),
        "shape": resize.type(op.result).shape,
    }


def _pad(op: Op, resize: _Resize) -> dict[str, Any]:
    x, low, high, interior = op.operands[0], [], [], []
    for i, extent in enumerate(resize.extents.shape(x)):
        spare, gaps = resize.extents[op.result, i] - extent, max(extent - 1, 0)
        interior.append(min(op.attrs["interior"][i], spare // gaps) if gaps else 0)
        spare -= gaps * interior[-1]
        low.append(min(op.attrs["low"][i], spare))
        high.append(spare - low[-1])
    paddings = {"low": low, "high": high, "interior": interior}
    return {name: resize.kept(x, each) for name, each in paddings.items()}


_ATTRIBUTES: dict[str, Callable[[Op, _Resize], dict[str, Any]]] = {
    "constant": _constant,
    "iota": lambda op, resize: {"type": resize.type(op.result), **_axis(op, resize)},
    "broadcast": lambda op, resize: {
        "shape": resize.type(op.result).shape,
        "axes": resize.renumbered(op.result, op.attrs["axes"]),
    },
    "reshape": lambda op, resize: {"shape": resize.type(op.result).shape},
    "transpose": lambda op, resize: {"order": resize.renumbered(op.operands[0], op.attrs["order"])},
    "slice": _slice,
    "pad": _pad,
    "scan": lambda op, resize: {"length": resize.extents[op, 0]},
    **dict.fromkeys(("concatenate", "cumsum"), _axis),
    **dict.fromkeys(("gather", "scatter", "reduce"), _axes),
}
