"""Ops that slide a window over a tensor: `reduce_window`, `select_and_scatter` and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from accy.interop import combining, indexing
from accy.interop.combining import SHORT, Scalarwise
from accy.interop.products import contract
from accy.interop.syntax import Site
from accy.ir import Number, other_axes
from accy.tensor import positional
from accy.tensor.indexing import counter, gather
from accy.tensor.positional import (
    Ints,
    Node,
    broadcast,
    cut,
    full,
    inverse,
    iota,
    repeated_number,
    reshape,
    reverse,
    transpose,
)
from accy.tensor.reductions import cumsum
from accy.tracing.elementwise import select


@dataclass(frozen=True)
class _Window:
    """Along one axis: the input is `spread` apart and padded, and a window is `dilation` apart."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    low: int = 0
    high: int = 0


def _windows(site: Site, sizes: Ints, dilations: str = "", spreads: str = "") -> list[_Window]:
    steps = [
        site.attrs.get(key) or [1] * len(sizes) for key in ("window_strides", dilations, spreads)
    ]
    padding = site["padding"].array.tolist() if "padding" in site.attrs else [(0, 0)] * len(sizes)
    return [_Window(*row, *pair) for *row, pair in zip(sizes, *steps, padding, strict=True)]


def pad(x: Node, fill: Node | Number, low: Ints, high: Ints, interior: Ints) -> Node:
    """Negative padding at an end takes elements away."""
    x = positional.pad(x, fill, [max(n, 0) for n in low], [max(n, 0) for n in high], interior)
    ends = enumerate(zip(low, high, x.shape, strict=True))
    return cut(x, {axis: slice(max(-a, 0), max(n + min(b, 0), 0)) for axis, (a, b, n) in ends})


def _slide(x: Node, fill: Node | Number, windows: Sequence[_Window]) -> Node:
    """An axis for each of `x` that counts the windows, then one for each that runs within them.

    Only windows of more than one element have the latter. Nothing is copied yet: fusion turns the
    result into loads from `x`.
    """
    low, high = [each.low for each in windows], [each.high for each in windows]
    x = pad(x, fill, low, high, [each.spread - 1 for each in windows])
    for axis, window in enumerate(windows):
        x = _slide_along(x, axis, window)
    return x


def _slide_along(x: Node, axis: int, window: _Window) -> Node:
    size, stride, dilation = window.size, window.stride, window.dilation
    if size == 1:
        return cut(x, {axis: slice(None, None, stride)})
    span = max((size - 1) * dilation + 1, 0)
    count = max((x.shape[axis] - span) // stride + 1, 0) if x.shape[axis] else 0
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if count * size == 0:
        return full(x.format, 0, (*before, count, *after, size))
    if count == 1 or (stride == size * dilation and count * stride <= x.shape[axis]):
        apart = cut(x, {axis: slice(0, count * size * dilation, dilation)})
        split = reshape(apart, (*before, count, size, *after))
        return positional.move_axis(split, axis + 1, x.rank)
    format = counter(x.shape[axis])
    places = iota(format, (count, size), 0) * stride + iota(format, (count, size), 1) * dilation
    return transpose(gather(x, places, axis), inverse([axis, x.rank, *other_axes(x.rank, [axis])]))


def reduce_window(site: Site, *operands: Node) -> list[Node]:
    body, xs, inits = combining.reduction(site, operands)
    windows = _windows(site, site["window_dimensions"], "window_dilations", "base_dilations")
    if running := _running(body, xs, inits, windows):
        return running
    slid = [_slide(x, init, windows) for x, init in zip(xs, inits, strict=True)]
    return combining.reduce(body, slid, inits, range(len(windows), slid[0].rank))


def _running(
    body: Scalarwise, xs: list[Node], inits: list[Node], windows: Sequence[_Window]
) -> list[Node] | None:
    """JAX spells `cumsum` and its like as windows as long as the axis, which is quadratic work."""
    axes = [axis for axis, window in enumerate(windows) if window != _Window()]
    if len(axes) != 1 or (extent := xs[0].shape[axes[0]]) <= SHORT:
        return None
    (axis,), combiners = axes, body.combiners() or []
    if windows[axis] not in (_Window(extent, low=extent - 1), _Window(extent, high=extent - 1)):
        return None
    neutral = {"add": 0, "mul": 1}
    pairs = zip(combiners, inits, strict=False)
    if any(op in neutral and repeated_number(init) != neutral[op] for op, init in pairs):
        return None
    is_backward = windows[axis].high > 0
    if combiners == ["add"]:
        flipped = [axis] if is_backward else []
        sums = cumsum(reverse(xs[0], flipped), axis, accumulate=body.accumulator(xs[0], axes))
        return [reverse(sums, flipped) + inits[0]]
    for level in range((extent - 1).bit_length()):
        distance = -(2**level) if is_backward else 2**level
        shift = [distance if at == axis else 0 for at in range(len(windows))]
        moves = shift, [-amount for amount in shift], [0] * len(shift)
        others = [pad(x, init, *moves) for x, init in zip(xs, inits, strict=True)]
        xs = body([*xs, *others] if is_backward else [*others, *xs])
    return body([*inits, *xs])


def select_and_scatter(site: Site, x: Node, source: Node, init: Node) -> Node:
    prefers_first = Scalarwise.of(site.bodies[0], [x.format] * 2)
    windows = _windows(site, site.attrs.get("window_dimensions", []))
    places = reshape(iota(counter(x.type.size), [x.type.size]), x.shape)

    def choose(pairs: Sequence[Node]) -> list[Node]:
        """Padding has the place -1, and is never chosen over an element."""
        a, a_place, b, b_place = pairs
        is_first = (b_place < 0) | ((a_place >= 0) & prefers_first([a, b])[0])
        return [select(is_first, a, b), select(is_first, a_place, b_place)]

    slid = [_slide(x, 0, windows), _slide(places, -1, windows)]
    _, chosen = combining.fold(choose, slid, range(x.rank, slid[0].rank))
    init, source = combining.promoted([init, source], [site.type] * 2)
    body = combining.reducer(site.bodies[1], site.types)
    (flat,) = indexing.update(body, [broadcast(init, [x.type.size])], [chosen], [source], [0])
    return reshape(flat, x.shape)


def convolution(site: Site, x: Node, kernel: Node) -> Node:
    """One product of all the windows with the kernel, batched over the groups."""

    def order(*parts: str) -> list[int]:
        fields = [site[part] for part in parts]
        return [axis for each in fields for axis in (each if isinstance(each, list) else [each])]

    x = transpose(
        x, order("input_batch_dimension", "input_spatial_dimensions", "input_feature_dimension")
    )
    kernel = transpose(
        kernel,
        order(
            "kernel_spatial_dimensions",
            "kernel_input_feature_dimension",
            "kernel_output_feature_dimension",
        ),
    )
    *sizes, features, filters = kernel.shape
    kernel = reverse(
        kernel, [at for at, flag in enumerate(site.attrs.get("window_reversal", [])) if flag]
    )
    windows = _windows(site, sizes, "rhs_dilation", "lhs_dilation")
    slid = _slide(x, 0, [_Window(), *windows, _Window()])

    by_batch, by_feature = site["batch_group_count"], site["feature_group_count"]
    groups, batch = by_batch * by_feature, x.shape[0] // by_batch
    counts, within = slid.shape[1 : x.rank - 1], slid.shape[x.rank :]
    if by_batch > 1:
        slid, group_axis = reshape(slid, (groups, batch, *counts, features, *within)), 0
    else:
        slid, group_axis = reshape(slid, (batch, *counts, groups, features, *within)), x.rank - 1
    kernel = reshape(kernel, (*within, features, groups, filters // groups))
    summed = [*range(x.rank + 1, slid.rank), x.rank], range(len(within) + 1)
    sums = contract(slid, kernel, summed, ([group_axis], [len(within) + 1]), site.type.format)
    result = reshape(positional.move_axis(sums, 0, x.rank - 1), (batch, *counts, filters))
    layout = order(
        "output_batch_dimension", "output_spatial_dimensions", "output_feature_dimension"
    )
    return transpose(result, inverse(layout))
