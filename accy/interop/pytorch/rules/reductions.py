"""Reductions, scans, softmax and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from accy.interop.lowerings import sorting
from accy.interop.lowerings.elementwise import multiply
from accy.interop.lowerings.functions import logaddexp
from accy.interop.lowerings.scans import associative_scan
from accy.interop.pytorch.dtypes import cast, opmath, widen
from accy.interop.pytorch.rules.table import Call, Rule, along
from accy.interop.pytorch.writing import sorts
from accy.ir import i1, i64, other_axes
from accy.ir.graph_ops import Combiner, identity
from accy.tensor import reductions
from accy.tensor.positional import Ints, Node, cut, expand, extents, full, iota, reshape
from accy.tensor.reductions import extreme, first_extreme, total
from accy.tensor.regions import reemit
from accy.tracing.elementwise import exp, log, select

Dims: TypeAlias = int | Ints | None


def _axes(x: Node, dims: Dims) -> list[int]:
    """None and an empty list both mean every axis."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in listed) if x.rank else []


def unreduce(reduced: Node, x: Node, axes: Ints) -> Node:
    """A reduction of `x` over `axes`, repeated to the shape of `x`."""
    return expand(reduced, x.shape, other_axes(x.rank, axes))


def _accumulated(call: Call, x: Node) -> Node:
    return widen(cast(x, call.format))


def _sum(call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    x, axes = _accumulated(call, x), _axes(x, dims)
    return reshape(extreme(x, "or", axes) if x.format is i1 else total(x, axes), call.shape)


def _prod(call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    x = _accumulated(call, x)
    return reshape(extreme(x, "and" if x.format is i1 else "mul", _axes(x, dims)), call.shape)


def _mean(call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return reshape(reductions.mean(cast(x, opmath(call.format)), _axes(x, dims)), call.shape)


def _var_mean(
    call: Call, x: Node, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> list[Node]:
    x, axes = widen(x), _axes(x, dims)
    mean = reductions.mean(x, axes)
    deviations = x - unreduce(mean, x, axes)
    freedom = math.prod(extents(x, axes)) - (1 if correction is None else correction)
    variance = total(deviations * deviations, axes) / max(freedom, 0)
    return [reshape(each, call.shape) for each in (variance, mean)][: len(call.types)]


def _truth(op: Combiner, call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return reshape(extreme(cast(x, i1), op, [] if dims == [] else _axes(x, dims)), call.shape)


def _position(op: Combiner, call: Call, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    return reshape(first_extreme(x, op, _axes(x, dim)), call.shape) if x.rank else full(i64, 0)


def _extreme(op: Combiner, call: Call, x: Node, dims: Dims = None, keepdim: bool = False) -> Any:
    value = reshape(extreme(x, op, _axes(x, dims)), call.shape)
    return value if len(call.types) == 1 else (value, _position(op, call, x, dims))


def softmax_parts(x: Node, axis: int, *, is_safe: bool = False) -> tuple[Node, Node, Node]:
    """The row maxima, `x` less those, and the sums of the exponentials of that.

    If it `is_safe`, a row that is all -inf has the maximum 0 and the sum 1, so its softmax is 0.
    """
    peak = extreme(x, "maximum", [axis])
    is_masked = peak == -math.inf
    peak = select(is_masked, 0, peak) if is_safe else peak
    shifted = x - unreduce(peak, x, [axis])
    sums = total(exp(shifted), [axis])
    return peak, shifted, select(is_masked, 1, sums) if is_safe else sums


def _softmax(call: Call, x: Node, dim: int, half_to_float: bool = False, **how: bool) -> Node:
    x, axis = along(_accumulated(call, x), dim)
    _, shifted, sums = softmax_parts(x, axis, **how)
    return reshape(exp(shifted) / unreduce(sums, x, [axis]), call.shape)


def _log_softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Node:
    x, axis = along(_accumulated(call, x), dim)
    _, shifted, sums = softmax_parts(x, axis)
    return reshape(shifted - unreduce(log(sums), x, [axis]), call.shape)


def _cumsum(call: Call, x: Node, dim: int) -> Node:
    x, axis = along(_accumulated(call, x), dim)
    return reshape(reductions.cumsum(x.astype(i64) if x.format is i1 else x, axis), call.shape)


def _scan(combine: Callable[..., Node], start: float, call: Call, x: Node, dim: int) -> Node:
    x, axis = along(_accumulated(call, x), dim)
    (result,) = associative_scan(lambda xs: [combine(*xs)], [x], [cast(start, x.format)], axis)
    return reshape(result, call.shape)


def _running_extreme(op: Combiner, call: Call, x: Node, dim: int) -> list[Node]:
    """Among equal elements, and among NaNs, the last one is chosen."""

    def later_or_earlier(pairs: Sequence[Node]) -> list[Node]:
        a, a_index, b, b_index = pairs
        is_later = (b != b) | (b >= a if op == "maximum" else b <= a)
        return [select(is_later, b, a), select(is_later, b_index, a_index)]

    x, axis = along(x, dim)
    starts = [full(x.format, identity(op, x.format)), full(i64, 0)]
    results = associative_scan(later_or_earlier, [x, iota(i64, x.shape, axis)], starts, axis)
    return [reshape(each, call.shape) for each in results]


def _sort(
    call: Call, x: Node, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Node]:
    """It is always stable, but notes if it need not be. NaN is the greatest value."""
    x, axis = along(x, dim)
    count = call.shape[axis] if call.shape else 1
    results = sorting.sort([x], axis, sorts.descending if descending else sorts.ascending)
    if not stable and (loop := x.trace.producer(results[1].var, "scan")):
        operands = [Node(x.trace, var) for var in loop.operands]
        results = reemit(loop, operands, unstable_along=(axis,))
    return [reshape(cut(each, {axis: slice(count)}), call.shape) for each in results]


RULES: dict[str, Rule] = {
    "_log_softmax": _log_softmax,
    "_safe_softmax": partial(_softmax, is_safe=True),
    "_softmax": _softmax,
    "all": partial(_truth, "and"),
    "amax": partial(_extreme, "maximum"),
    "amin": partial(_extreme, "minimum"),
    "any": partial(_truth, "or"),
    "argmax": partial(_position, "maximum"),
    "argmin": partial(_position, "minimum"),
    "cummax": partial(_running_extreme, "maximum"),
    "cummin": partial(_running_extreme, "minimum"),
    "cumprod": partial(_scan, multiply, 1),
    "cumsum": _cumsum,
    "logcumsumexp": partial(_scan, logaddexp, -math.inf),
    "max": partial(_extreme, "maximum"),
    "mean": _mean,
    "min": partial(_extreme, "minimum"),
    "prod": _prod,
    "sort": _sort,
    "sum": _sum,
    "topk": lambda call, x, k, dim, largest, is_sorted: _sort(call, x, dim, largest),
    "var": _var_mean,
    "var_mean": _var_mean,
}
