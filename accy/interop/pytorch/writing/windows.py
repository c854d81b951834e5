"""Sliding windows as `unfold`, pools and convolutions.

A program has only views for them, so they are recognised from the elements that a view reads.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from accy.interop.pytorch.writing.code import Code, dtype, indexed, listed, permuted
from accy.interop.pytorch.writing.tensors import span, starts_from_identity
from accy.ir import Array, Op, Var, other_axes
from accy.tensor.positional import inverse

_VIEWS = ("broadcast", "reshape", "slice", "transpose")
_MOST_ELEMENTS = 1 << 22


class _Run(NamedTuple):
    """An `axis` of a view, which takes `length` steps along one axis of its base."""

    axis: int = -1
    length: int = 1
    step: int = 1


@dataclass(frozen=True)
class _View:
    """For each axis of `base`: where the view starts, and the view's axes that run along it."""

    base: Var
    starts: Sequence[int]
    runs: Sequence[Sequence[_Run]]
    overlaps: bool

    def split(self, inner: Collection[int]) -> tuple[list[_Run], list[_Run]] | None:
        """For each axis of the base, the run from one window to the next and that within one."""
        sides = [
            [[run for run in runs if (run.axis in inner) == side] or [_Run()] for runs in self.runs]
            for side in (False, True)
        ]
        if any(len(runs) > 1 for side in sides for runs in side):
            return None
        return [run for (run,) in sides[0]], [run for (run,) in sides[1]]

    def cropped(self, code: Code, sliding: Collection[int]) -> str:
        """The base, less what is never read. Along the other axes, steps are taken too."""
        spans = []
        for at, (start, runs, n) in enumerate(
            zip(self.starts, self.runs, self.base.shape, strict=True)
        ):
            if at in sliding:
                spans.append(span(start, 1 + sum((r.length - 1) * r.step for r in runs), 1, n))
            else:
                (run,) = runs or [_Run()]
                spans.append(span(start, run.length, run.step, n))
        return indexed(code[self.base], spans)


def _moved(op: Op, x: Array) -> Array:
    shape = op.result.shape
    if op.name == "broadcast":
        axes = op.attrs["axes"]
        spread = np.expand_dims(x.transpose(inverse(axes)), other_axes(len(shape), axes))
        return np.broadcast_to(spread, shape)
    if op.name == "slice":
        each = zip(op.attrs["starts"], op.attrs["steps"], shape, strict=True)
        return x[np.ix_(*(start + step * np.arange(n) for start, step, n in each))]
    return x.reshape(shape) if op.name == "reshape" else x.transpose(op.attrs["order"])


def _views(code: Code, last: Op | None) -> Iterator[_View]:
    """The result of `last` as windows of each earlier tensor that it is such a view of."""
    chain: list[Op] = []
    while last and 0 < last.operands[0].size <= _MOST_ELEMENTS >= last.result.size:
        chain.insert(0, last)
        last = code.producer(last.operands[0], *_VIEWS)
    for at, first in enumerate(chain):
        base = first.operands[0]
        if first.name not in ("broadcast", "reshape") or not base.shape:
            continue
        offsets = np.arange(base.size).reshape(base.shape)
        for op in chain[at:]:
            offsets = _moved(op, offsets)
        if found := _runs(np.stack(np.unravel_index(offsets, base.shape), -1)):
            yield _View(base, *found, any(op.name == "broadcast" for op in chain[at:]))


def _runs(places: Array) -> tuple[list[int], list[list[_Run]]] | None:
    """`places` holds each element's index in the base. Some axis of that must have two runs."""
    *shape, rank = places.shape
    runs: list[list[_Run]] = [[] for _ in range(rank)]
    for axis, length in enumerate(shape):
        if length > 1:
            steps = np.diff(places, axis=axis).reshape(-1, rank)
            if (steps != steps[0]).any() or np.count_nonzero(steps[0]) != 1 or steps.min() < 0:
                return None
            runs[steps[0].argmax()].append(_Run(axis, length, int(steps[0].max())))
    return (places.reshape(-1, rank)[0].tolist(), runs) if max(map(len, runs)) == 2 else None


def _arranged(code: Code, x: str, axes: Sequence[int], result: Var) -> str:
    """`x`, whose axes stand for the view's `axes`, in the view's order and the result's shape."""
    return f"{permuted(x, inverse(axes))}.reshape({code.shape(result.shape)})"


def unfold(code: Code, op: Op, *_: str) -> str | None:
    for view in _views(code, op):
        pairs = {at: runs for at, runs in enumerate(view.runs) if len(runs) == 2}
        if not view.overlaps:
            continue
        x, axes = view.cropped(code, pairs), [runs[0].axis if runs else -1 for runs in view.runs]
        for at, runs in pairs.items():
            within, across = sorted(runs, key=lambda run: run.length)
            x += f".unfold({at}, {(within.length - 1) * within.step + 1}, {across.step})"
            x += f"[..., ::{within.step}]" * (within.step > 1)
            axes[at] = across.axis
            axes.append(within.axis)
        return _arranged(code, x, axes, op.result)
    return None


def pool(code: Code, op: Op, kind: str) -> str | None:
    """The reduction `op` as a pool of the `kind` "max", or its mean as one of the kind "avg"."""
    source, axes = op.operands[0], op.attrs["axes"]
    if not source.format.is_float or not starts_from_identity(code, op):
        return None
    for view in _views(code, code.producer(source, *_VIEWS)):
        if not (split := view.split(axes)):
            continue
        across, within = split
        space = [at for at, run in enumerate(within) if run.length > 1]
        is_dilated = any(run.step > 1 for run in within)
        if not (1 if view.overlaps else 2) <= len(space) <= 3 or (is_dilated and kind == "avg"):
            continue
        sizes, others = [within[at].length for at in space], other_axes(len(across), space)
        options = [listed(sizes), listed(across[at].step for at in space)]
        options += [f"dilation={listed(within[at].step for at in space)}"] * is_dilated
        x = view.cropped(code, space)
        if padding := _padding(code, view, across, within, -math.inf if kind == "max" else 0.0):
            x = code[padding.operands[0]]
            options.append(f"padding={listed(padding.attrs['low'][at] for at in space)}")
        x = permuted(x, (*others, *space))
        if len(others) not in (1, 2):
            x = f"{x}[None].flatten(0, {len(others)})"
        lengths = code.shape(across[at].length for at in (*others, *space))
        pooled = f"F.{kind}_pool{len(space)}d({x}, {', '.join(options)}).reshape({lengths})"
        return _arranged(code, pooled, [across[at].axis for at in (*others, *space)], op.result)
    return None


def _padding(
    code: Code, view: _View, across: Sequence[_Run], within: Sequence[_Run], fill: float
) -> Op | None:
    """The pad that gives the view's base, if a pool's own `padding` can do the same."""
    op = code.producer(view.base, "pad")
    if not op or code.number(op.operands[1]) != fill or any(op.attrs["interior"]):
        return None
    if op.attrs["low"] != op.attrs["high"] or any(view.starts):
        return None
    for low, outer, inner, extent in zip(
        op.attrs["low"], across, within, view.base.shape, strict=True
    ):
        count = (extent - (inner.length - 1) * inner.step - 1) // outer.step + 1
        is_plain = outer.step == 1 or inner.length > 1
        fits = low <= inner.length // 2 and extent - 2 * low >= inner.length
        if count != outer.length or not is_plain or not fits:
            return None
    return op


def convolution(code: Code, op: Op, *operands: str) -> str | None:
    """A matmul of windows, without groups."""
    if not op.result.format.is_float or math.prod(op.result.shape[:-2]) != 1:
        return None
    for side, operand in enumerate(op.operands):
        merged = code.producer(operand, "reshape")
        shape = merged.operands[0].shape if merged else ()
        cuts = [at for at in range(len(shape)) if math.prod(shape[:at]) == operand.shape[-2]]
        if not merged or not cuts:
            continue
        terms = range(cuts[0]) if side else range(cuts[0], len(shape))
        for view in _views(code, code.producer(merged.operands[0], *_VIEWS)):
            pairs = sum(len(runs) == 2 for runs in view.runs)
            if view.overlaps and pairs <= 3 and (split := view.split(terms)):
                return _convolution(code, op, view, *split, side)
    return None


def _convolution(
    code: Code, op: Op, view: _View, across: Sequence[_Run], within: Sequence[_Run], side: int
) -> str:
    """The windows are the operand number `side` of the matmul `op`."""
    space = [at for at, runs in enumerate(view.runs) if len(runs) == 2]
    channels = [at for at, run in enumerate(within) if run.length > 1 and at not in space]
    batch = other_axes(len(across), (*channels, *space))
    count, filters = math.prod(within[at].length for at in channels), op.result.shape[-1 - side]
    widen = f".to({dtype(op.result.format)})" * (view.base.format is not op.result.format)

    x = code.let(permuted(view.cropped(code, space), (*batch, *channels, *space)))
    x = code.let(f"{x}.reshape(-1, {code.size(count)}, *{x}.shape[-{len(space)}:]){widen}")
    terms = [within[at] for at in (*channels, *space)]
    kernel = code[op.operands[1 - side]] + ".mT" * (side == 0)
    kernel += f".reshape({code.shape([filters, *(run.length for run in sorted(terms))])})"
    kernel = permuted(kernel, [0, *(1 + sorted(terms).index(run) for run in terms)])
    taps = [within[at].length for at in space]
    kernel = code.let(f"{kernel}.reshape({code.shape([filters, count, *taps])}){widen}")
    stride, dilation = (listed(runs[at].step for at in space) for runs in (across, within))
    y = code.let(f"F.conv{len(space)}d({x}, {kernel}, stride={stride}, dilation={dilation})")

    own = _Run(-2 if side else 1 + max(run.axis for run in across), filters)
    runs = [*(across[at] for at in batch), own, *(across[at] for at in space)]
    y = f"{y}.reshape({code.shape(run.length for run in runs)})"
    return _arranged(code, y, [run.axis for run in runs], op.result)
