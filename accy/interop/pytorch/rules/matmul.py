"""Matmuls and attention. Narrow operands stay narrow, and their products are summed in f32."""

import math
from typing import Any

from accy.interop.lowerings.matmul import contract
from accy.interop.pytorch.dtypes import RANDOM, cast, opmath, unsupported, widen
from accy.interop.pytorch.rules.reductions import softmax_parts, unreduce
from accy.interop.pytorch.rules.table import Call, Rule
from accy.ir import i32
from accy.tensor.positional import Node, broadcast, iota, reshape
from accy.tensor.reductions import total
from accy.tracing.elementwise import exp, log, select


def _matmul(call: Call, a: Node, b: Node) -> Node:
    if a.format is not b.format:
        raise unsupported(f"the operands are {a.format} and {b.format}, but must have one dtype")
    batch = range(max(b.rank - 2, 0))
    return contract(a, b, ([a.rank - 1], [len(batch)]), (batch, batch), opmath(call.format))


def _add_to(call: Call, x: Node, product: Node, beta: Any, alpha: Any) -> Node:
    """With a `beta` of 0, even a NaN in `x` is ignored."""
    product = product if alpha == 1 else product * cast(alpha, product.format)
    if beta == 0:
        return product
    x = broadcast(cast(x, product.format), call.shape)
    return product + (x if beta == 1 else x * cast(beta, x.format))


def _addmm(call: Call, x: Node, a: Node, b: Node, *, beta: Any, alpha: Any) -> Node:
    return _add_to(call, x, _matmul(call, a, b), beta, alpha)


def _addbmm(call: Call, x: Node, a: Node, b: Node, *, beta: Any, alpha: Any) -> Node:
    product = contract(a, b, ([0, 2], [0, 1]), ((), ()), opmath(call.format))
    return _add_to(call, x, product, beta, alpha)


def _per_head(a: Node, b: Node, a_axis: int, b_axis: int) -> Node:
    return contract(a, b, ([a_axis], [b_axis]), ([0, 1], [0, 1]), opmath(a.format))


def _grouped(x: Node, key: Node) -> Node:
    """`x` with the rows of all the query heads that share a key head, one after another."""
    batch, heads, rows, width = x.shape
    return reshape(x, (batch, key.shape[1], heads // key.shape[1] * rows, width))


def _probabilities(
    query: Node, key: Node, dropout: float, is_causal: bool, mask: Node | None, scale: float
) -> tuple[Node, Node]:
    """The grouped attention weights, and the log of each row's sum of exponentials."""
    if dropout:
        raise unsupported(RANDOM)
    shape = (*query.shape[:3], key.shape[2])
    scores = reshape(_per_head(_grouped(query, key), key, 3, 3), shape) * scale
    if mask is not None:
        scores += broadcast(cast(mask, scores.format), shape)
    if is_causal:
        scores = select(iota(i32, shape, 3) <= iota(i32, shape, 2), scores, -math.inf)
    peak, shifted, sums = softmax_parts(scores, 3, is_safe=True)
    return _grouped(exp(shifted) / unreduce(sums, scores, [3]), key), peak + log(sums)


def _attention(
    call: Call, query: Node, key: Node, value: Node, *how: Any, attn_mask: Any, scale: Any
) -> tuple[Node, Node]:
    scale = query.shape[3] ** -0.5 if scale is None else scale
    weights, logsumexp = _probabilities(query, key, how[0], how[1], attn_mask, scale)
    return reshape(_per_head(weights, value, 3, 2), call.shape), logsumexp


def _attention_backward(
    call: Call, grad: Node, query: Node, key: Node, *rest: Any, attn_mask: Any, scale: Any
) -> tuple[Node, Node, Node]:
    value, output, _, dropout, is_causal = rest
    scale = query.shape[3] ** -0.5 if scale is None else scale
    weights, _ = _probabilities(query, key, dropout, is_causal, attn_mask, scale)
    grad, output = _grouped(grad, key), _grouped(output, key)
    expected = unreduce(total(widen(grad) * widen(output), [3]), weights, [3])
    grad_scores = weights * (_per_head(grad, value, 3, 3) - expected)
    return (
        reshape(_per_head(grad_scores, key, 3, 2) * scale, query.shape),
        _per_head(grad_scores, _grouped(query, key), 2, 2) * scale,
        _per_head(weights, grad, 2, 2),
    )


RULES: dict[str, Rule] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "addbmm": _addbmm,
}
RULES |= dict.fromkeys(("_int_mm", "bmm", "dot", "mm", "mv", "vdot"), _matmul)
RULES |= dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm)
