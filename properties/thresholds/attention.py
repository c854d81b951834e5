"""Attention, and programs that are nearly attention but must not be computed online."""

from __future__ import annotations

import accy
from accy.ir import Format, f16, f32, f64, i32
from accy.tensor.positional import Node
from properties.thresholds.rows import ALL, CPU, GPU, LARGE_CPU, Builder, row


def _weights(b: Builder, scores: Node, form: str) -> Node:
    last = scores.rank - 1
    peak = b.across(scores, last, op="minimum" if form == "minimum" else "maximum")
    powers = accy.exp((scores * 0.5 if form == "other scores" else scores) - peak)
    total = b.across(powers * powers if form == "squares" else powers, last)
    match form:
        case "reciprocal":
            return powers * (1 / total)
        case "reciprocal first":
            return (1 / total) * powers
        case "times total":
            return powers * total
        case "over peak":
            return powers / (abs(peak) + 1)
        case "unnormalised":
            return powers
        case "linear":
            return scores - peak
        case "two totals":
            return powers / (total + b.across(powers, last, op="minimum"))
        case "unit axis":
            column = b.reshape(scores, (*scores.shape, 1))
            return scores - b.reshape(b.across(column, last, last + 1), scores.shape)
    return powers / total


def _attention(
    b: Builder,
    *extents: int,
    form: str = "softmax",
    format: Format = f32,
    is_transposed: bool = False,
    accumulate: Format | None = None,
) -> Node:
    """The extents are any batch, the queries, the keys, their depth and the values' width."""
    *batch, m, keys, depth, n = extents
    q, k, v = (b.x(*batch, *s, format=format) for s in ((m, depth), (keys, depth), (keys, n)))
    q = accy.tanh(q) if form == "costly queries" else q * 0.25 + 0.25
    v = abs(v) if format.is_narrow else v  # if rounded weights cancel, the sum is inconclusive
    scores = b.matmul(q, b.swap(k), accumulate)
    if form == "divided last":
        powers = _weights(b, scores * 0.125, "unnormalised")
        mixed = b.matmul(powers, v)
        totals = b.total(powers, powers.rank - 1)
        return mixed / b.broadcast_in_dim(totals, mixed.shape, range(totals.rank))
    if form == "columns":
        return b.matmul(scores - b.across(scores, scores.rank - 2), v)
    weights = _weights(b, scores * 0.125, form).astype(format)
    if is_transposed:
        return b.matmul(b.swap(v), b.swap(weights), accumulate)
    return b.matmul(weights, v, accumulate)


def _in_a_loop(b: Builder, keys: int) -> Node:
    """Attention over rows so long that a reduction on its own would be split."""
    k, v = b.x(2, keys), b.x(keys, 2)
    last: Node = b.scan(
        lambda q: b.matmul(_weights(b, b.matmul(q, k), "linear"), v), b.x(2, 2), length=1
    )
    return last


_NOT_ONLINE = ("times total", "over peak", "minimum", "other scores", "squares", "two totals")


def _keys_first(b: Builder, m: int, keys: int) -> Node:
    """The scores have a column for each query."""
    scores = b.matmul(b.x(keys, 2), b.x(2, m)) * 0.125
    powers = accy.exp(scores - b.across(scores, 0, op="maximum"))
    return b.matmul(b.x(3, keys), powers / b.across(powers, 0))


def _narrowed_weights(b: Builder, keys: int, format: Format = f16) -> Node:
    scores = b.matmul(b.x(2, 2), b.x(2, keys)) * 0.125
    powers = _weights(b, scores, "unnormalised")
    weights = (powers if format.is_float else powers > 0.3).astype(format)
    return b.matmul(weights, abs(b.x(keys, 3, format=format)))


def _not_attention(b: Builder, m: int, keys: int) -> list[Node]:
    """Scores that another kernel needs, and scores whose rows are not those of the weights."""
    shared, folded = b.matmul(b.x(m, 2), b.x(2, keys)), b.matmul(b.x(2 * m, 2), b.x(2, keys))
    both = shared, b.reshape(folded, (m, 2 * keys))
    mixed = [b.matmul(_weights(b, x, "linear"), b.x(x.shape[1], 3)) for x in both]
    return [*mixed, b.cumsum(shared, 0)]


def _with_statistics(b: Builder, keys: int) -> Node:
    """A result that also needs each row's maximum and total, as a log-sum-exp does."""
    scores = b.matmul(b.x(2, 2), b.x(2, keys)) * 0.125
    peak = b.total(scores, 1, op="maximum")
    powers = accy.exp(scores - b.broadcast_in_dim(peak, scores.shape, (0,)))
    mixed = b.matmul(powers, abs(b.x(keys, 3)))
    return mixed + b.broadcast_in_dim(peak + b.total(powers, 1), mixed.shape, (0,))


ROWS = (
    row(_attention, ALL, 2, 3, 9, 4, 5),
    row(_attention, ALL, 5, 7, 3, 35, is_transposed=True),
    row(_attention, ALL, 3, 5, 4, 2, form="columns"),
    row(_attention, ALL, 3, 32, 4, 6, format=f16, accumulate=f32),
    row(_attention, CPU, 27, 133, 3, 4, form="divided last"),
    row(_attention, CPU, 2, 3, 2, 260, form="linear"),
    row(_attention, LARGE_CPU, 2, 8200, 130, 130, form="linear"),
    row(_attention, LARGE_CPU, 530, 20, 9, 10, form="linear"),
    row(_attention, LARGE_CPU, 70, 130, 64, 70, form="linear"),
    row(_in_a_loop, LARGE_CPU, 33_000),
    row(_attention, GPU, 2, 3, 2, 260, form="linear"),
    row(_attention, GPU, 2, 90, 2, 3, format=f64),
    row(_attention, GPU, 2, 165, 2, 3, form="linear"),
    row(_attention, GPU, 2, 165, 2, 3, math="rescale"),
    *(
        row(_attention, GPU, 2, 165, 2, 3, math="rescale", form=form)
        for form in ("reciprocal", "reciprocal first", "unnormalised", "divided last", *_NOT_ONLINE)
    ),
    row(_attention, CPU, 3, 5, 6, 2, form="costly queries"),
    row(_attention, CPU, 3, 5, 2, 2, form="unit axis"),
    row(_attention, LARGE_CPU, 1, 260, 256, 256, form="linear"),
    row(_attention, GPU, 2, 5, 2, 3, format=f16, accumulate=f16, form="linear"),
    row(_keys_first, ALL, 3, 9),
    row(_keys_first, GPU, 2, 515, math="rescale"),
    row(_narrowed_weights, GPU, 165, math="rescale"),
    row(_not_attention, CPU, 3, 5),
    row(_narrowed_weights, GPU, 165, math="rescale", format=i32),
    row(_with_statistics, GPU, 165, math="rescale"),
)
