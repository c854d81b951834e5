"""Reductions over sliding windows, and the gradient of max pooling."""

from collections.abc import Sequence

from accy.interop.lowerings.indexing import scatter
from accy.interop.lowerings.reductions import SHORT, Combine, ScalarFunction, fold, reduce
from accy.interop.lowerings.scans import associative_scan
from accy.tensor.indexing import counter
from accy.tensor.positional import Node, broadcast, iota, repeated_number, reshape, reverse
from accy.tensor.reductions import cumsum
from accy.tensor.windows import Window, slide
from accy.tracing.elementwise import select


def reduce_window(
    body: ScalarFunction, xs: list[Node], inits: list[Node], windows: Sequence[Window]
) -> list[Node]:
    if scanned := _as_scan(body, xs, inits, windows):
        return scanned
    slid = [slide(x, init, windows) for x, init in zip(xs, inits, strict=True)]
    return reduce(body, slid, inits, range(len(windows), slid[0].rank))


def _as_scan(
    body: ScalarFunction, xs: list[Node], inits: list[Node], windows: Sequence[Window]
) -> list[Node] | None:
    """Compute whole-axis windows, as in JAX's `cumsum`, by a scan, to avoid quadratic work."""
    axes = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(axes) != 1 or (extent := xs[0].shape[axes[0]]) <= SHORT:
        return None
    (axis,), combiners = axes, body.combiners() or []
    if windows[axis] not in (Window(extent, low=extent - 1), Window(extent, high=extent - 1)):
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
    return body([*inits, *associative_scan(body, xs, inits, axis, is_backward)])


def select_and_scatter(
    prefers: Combine, body: ScalarFunction, x: Node, source: Node, init: Node, windows: list[Window]
) -> Node:
    """Combine each element of `source` into the position that `prefers` selects in its window."""
    places = reshape(iota(counter(x.type.size), [x.type.size]), x.shape)

    def choose(pairs: Sequence[Node]) -> list[Node]:
        """Padding has the place -1, and is never chosen over an element."""
        a, a_place, b, b_place = pairs
        is_first = (b_place < 0) | ((a_place >= 0) & prefers([a, b])[0])
        return [select(is_first, a, b), select(is_first, a_place, b_place)]

    slid = [slide(x, 0, windows), slide(places, -1, windows)]
    _, chosen = fold(choose, slid, range(x.rank, slid[0].rank))
    (flat,) = scatter(body, [broadcast(init, [x.type.size])], [chosen], [source], [0])
    return reshape(flat, x.shape)
