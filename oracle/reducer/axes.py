"""Which axes of a graph must have one extent, and how the others bound each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from accy.ir import ELEMENTWISE, Op, Region, Shape, Var, other_axes

# An axis of a value, or with an op in the value's place, a scan's length.
Axis: TypeAlias = tuple[Var | Op, int]
# Lists of axes, which agree position by position.
_Tie: TypeAlias = Sequence[Sequence[Axis]]


def _axes_of(var: Var, positions: Iterable[int] | None = None) -> list[Axis]:
    return [(var, i) for i in (range(len(var.shape)) if positions is None else positions)]


def _others(var: Var, positions: Sequence[int]) -> list[Axis]:
    return _axes_of(var, other_axes(len(var.shape), positions))


def _alike(*vars: Var) -> _Tie:
    return [_axes_of(var) for var in vars]


def _reshape_groups(op: Op) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """Runs of a reshape's old and new axes that hold the same elements, but for extents of 1."""
    if 0 in op.result.shape:
        return
    old, new = (
        [(var, axis) for axis, extent in enumerate(var.shape) if extent != 1]
        for var in (*op.operands, op.result)
    )
    while old:
        left, right = [old.pop(0)], [new.pop(0)]
        while difference := _size(left) - _size(right):
            shorter, rest = (left, old) if difference < 0 else (right, new)
            shorter.append(rest.pop(0))
        yield list(left), list(right)


def _size(axes: Sequence[tuple[Var, int]]) -> int:
    return math.prod(var.shape[i] for var, i in axes)


def _unchanged(op: Op) -> Iterator[_Tie]:
    """The axes that a slice or a pad leaves as long as they were."""
    x = op.operands[0]
    same = [i for i, extent in enumerate(x.shape) if op.result.shape[i] == extent]
    yield _axes_of(x, same), _axes_of(op.result, same)


def _indexed(op: Op, table: Var, picked: Var, indices: Sequence[Var]) -> Iterator[_Tie]:
    yield _alike(*indices)
    yield _axes_of(picked), [*_axes_of(indices[0]), *_others(table, op.attrs["axes"])]


def _scatter(op: Op) -> Iterator[_Tie]:
    x, updates, *indices = op.operands
    yield _alike(x, op.result)
    yield from _indexed(op, x, updates, indices)


def _dot(op: Op) -> Iterator[_Tie]:
    a, b, result = map(_axes_of, (*op.operands, op.result))
    yield a[:-1], result[:-1]
    yield b, [*a[:-2], a[-1], result[-1]]


def _if(op: Op) -> Iterator[_Tie]:
    for side in op.regions:
        yield from map(_alike, op.operands[1:], side.params)
        yield from map(_alike, op.results, side.yields)


def _while(op: Op) -> Iterator[_Tie]:
    test, body = op.regions
    return map(_alike, op.operands, test.params, body.params, body.yields, op.results)


def _scan(op: Op) -> Iterator[_Tie]:
    (body,), carries = op.regions, op.attrs["carries"]
    yield from map(_alike, op.operands[:carries], body.yields)
    for x, each in zip((*op.operands, *op.results), (*body.params, *body.yields), strict=True):
        is_stacked = len(x.shape) > len(each.shape)
        yield _axes_of(x), [*[(op, 0)] * is_stacked, *_axes_of(each)]


TIES: dict[str, Callable[[Op], Iterable[_Tie]]] = {
    **dict.fromkeys(
        (*ELEMENTWISE, "stop_gradient", "cumsum", "iterate"),
        lambda op: [_alike(*op.operands, *op.results)],
    ),
    **dict.fromkeys(("constant", "iota", "custom_call"), lambda op: []),
    "broadcast": lambda op: [(_axes_of(op.operands[0]), _axes_of(op.result, op.attrs["axes"]))],
    "transpose": lambda op: [(_axes_of(op.operands[0], op.attrs["order"]), _axes_of(op.result))],
    "reshape": lambda op: [each for each in _reshape_groups(op) if len(each[0] + each[1]) == 2],
    "slice": _unchanged,
    "pad": _unchanged,
    "concatenate": lambda op: [[_others(v, [op.attrs["axis"]]) for v in (*op.operands, op.result)]],
    "gather": lambda op: _indexed(op, op.operands[0], op.result, op.operands[1:]),
    "scatter": _scatter,
    "reduce": lambda op: [(_others(op.operands[0], op.attrs["axes"]), _axes_of(op.result))],
    "dot": _dot,
    "if": _if,
    "while": _while,
    "scan": _scan,
}


class Extents:
    """An extent for each class of tied axes. A class is named by its first axis."""

    def __init__(self, body: Region) -> None:
        self._ops = list(body.walk())
        vars = list(body.params)
        for op in self._ops:
            vars += (*op.results, *(var for region in op.regions for var in region.params))
        extents: dict[Axis, int] = {(v, i): n for v in vars for i, n in enumerate(v.shape)}
        extents |= {(op, 0): op.attrs["length"] for op in self._ops if op.name == "scan"}
        self.axes = list(extents)
        order = {axis: position for position, axis in enumerate(extents)}
        self._parents: dict[Axis, Axis] = {}
        for op in self._ops:
            for tie in TIES[op.name](op):
                for axes in zip(*tie, strict=True):
                    first, *rest = sorted(set(map(self.root, axes)), key=order.__getitem__)
                    self._parents.update(dict.fromkeys(rest, first))
        self.classes = {axis: n for axis, n in extents.items() if axis not in self._parents}

    def root(self, axis: Axis) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def __getitem__(self, axis: Axis) -> int:
        return self.classes[self.root(axis)]

    def shape(self, var: Var) -> Shape:
        return tuple(self[axis] for axis in _axes_of(var))

    def cap(self, axis: Axis, most: int) -> None:
        self.classes[self.root(axis)] = min(self[axis], most)

    def shrink(self, caps: Mapping[Axis, int]) -> None:
        """Apply `caps`, then lower extents until they suit every op, if any do. None ever grows."""
        joins = (op for op in self._ops if op.name == "concatenate")
        least = {self.root((op.result, op.attrs["axis"])): len(op.operands) for op in joins}
        for axis, most in caps.items():
            self.cap(axis, max(most, least.get(self.root(axis), 0)))
        before = None
        while before != self.classes:
            before = dict(self.classes)
            for op in self._ops:
                if op.name in _BOUNDS:
                    _BOUNDS[op.name](op, self)


def _bound_slice(op: Op, extents: Extents) -> None:
    for i, step in enumerate(op.attrs["steps"]):
        extents.cap((op.result, i), (extents[op.operands[0], i] - 1) // abs(step) + 1)


def _bound_pad(op: Op, extents: Extents) -> None:
    x = op.operands[0]
    paddings = zip(op.attrs["low"], op.attrs["high"], op.attrs["interior"], strict=True)
    for i, (low, high, gap) in enumerate(paddings):
        extents.cap((x, i), extents[op.result, i])
        extents.cap((op.result, i), low + extents[x, i] + max(extents[x, i] - 1, 0) * gap + high)


def _bound_concatenate(op: Op, extents: Extents) -> None:
    whole = op.result, op.attrs["axis"]
    parts = [extents.root((var, op.attrs["axis"])) for var in op.operands]
    excess = sum(extents[part] for part in parts) - extents[whole]
    if excess > 0:
        longest = max(parts, key=extents.__getitem__)
        extents.cap(longest, max(extents[longest] - math.ceil(excess / parts.count(longest)), 1))
    else:
        extents.cap(whole, extents[whole] + excess)


def _bound_reshape(op: Op, extents: Extents) -> None:
    for group in _reshape_groups(op):
        size = min(math.prod(extents[axis] for axis in side) for side in group)
        for side in group:
            left = size
            *shorter, longest = sorted(side, key=extents.__getitem__)
            for axis in shorter:
                extents.cap(axis, math.gcd(extents[axis], left))
                left //= max(extents[axis], 1)
            extents.cap(longest, left)


_BOUNDS = {
    "slice": _bound_slice,
    "pad": _bound_pad,
    "concatenate": _bound_concatenate,
    "reshape": _bound_reshape,
}
