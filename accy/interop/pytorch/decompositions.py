"""Ops written as other ATen ops, where PyTorch has no decomposition or an unstable one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from accy.interop.pytorch.dtypes import RANDOM, unsupported

aten = torch.ops.aten


def _widen(x: Any) -> Any:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Any, indices: list[Any]) -> list[Any]:
    """Masks become positions, which works only for masks that are constants."""
    result: list[Any] = []
    for index in indices:
        if is_mask(index):
            _check_mask(x, index, len(result))
        result += index.nonzero().unbind(1) if is_mask(index) else [index]
    return result


def _check_mask(x: Any, mask: Any, first: int) -> None:
    if mask.shape != x.shape[first : first + mask.ndim]:
        raise IndexError(f"a mask of {list(mask.shape)} does not fit a tensor of {list(x.shape)}")


def _index(x: Any, indices: list[Any]) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    return aten.index(x, _without_masks(x, indices))


def _index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    (first, mask), *others = [(at, each) for at, each in enumerate(indices) if each is not None]
    trailing = x.ndim - first - mask.ndim
    if others or math.prod(values.shape[: max(values.ndim - trailing, 0)]) != 1:
        return aten.index_put(x, _without_masks(x, indices), values, accumulate)
    # Every selected element gets the same value, so their number does not matter.
    _check_mask(x, mask, first)
    values = values.reshape(values.shape[max(values.ndim - trailing, 0) :])
    mask = mask.bool().reshape(*mask.shape, *[1] * trailing)
    return torch.where(mask, x + values if accumulate else values, x)


def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return aten.index(x, [mask])


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    if train is not False and p:
        raise unsupported(RANDOM)
    return x.clone(), torch.ones_like(x, dtype=torch.bool)


def _group_norm(
    x: Any, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    """PyTorch's decomposition scales `x` and the mean before it subtracts them, which cancels."""
    grouped = _widen(x).reshape(batch, groups, channels // groups * size)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    y = ((grouped - mean) * rstd).reshape(batch, channels, size)
    y = y if weight is None else y * weight.unsqueeze(1)
    y = y if bias is None else y + bias.unsqueeze(1)
    return y.reshape(x.shape), mean.squeeze(2), rstd.squeeze(2)


def _batch_norm(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """On a CPU, a batch is normalised by statistics that were rounded to the parameters' dtype."""
    y, mean, rstd = decomposition_table[aten.native_batch_norm.default](x, weight, bias, *options)
    *running, is_training, _, _ = options
    dtypes = {each.dtype for each in (x, weight, bias, *running) if each is not None}
    if is_training and x.device.type == "cpu" and x.element_size() < 4 and len(dtypes) == 1:
        shape = -1, *[1] * (x.ndim - 2)
        y = (x.float() - mean.reshape(shape)) * rstd.reshape(shape)
        y = y if weight is None else y * weight.reshape(shape)
        y = y if bias is None else y + bias.reshape(shape)
    return y, mean, rstd


def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, dim: int) -> Any:
    grad, direction = _widen(grad), _widen(v) / norms
    grad_g = (grad * direction).sum_to_size(g.shape)
    return g / norms * (grad - direction * grad_g), grad_g


def _scatter_into(view: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(x: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        result = x.clone()
        view(result, *args, **kwargs).copy_(source)
        return result

    return decomposition


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():
        return x
    positions = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[positions].reshape(x.shape), x)


def _masked_scatter_backward(grad: Any, mask: Any, sizes: list[int]) -> Any:
    mask, count = mask.expand(grad.shape).reshape(-1), math.prod(sizes)
    positions = torch.where(mask, mask.cumsum(0) - 1, count)
    return grad.new_zeros(count + 1).scatter(0, positions, grad.reshape(-1))[:count].reshape(sizes)


def _index_reduce(x: Any, dim: int, index: Any, source: Any, how: str, **options: Any) -> Any:
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return x.scatter_reduce(
        dim, index.long().reshape(shape).expand_as(source), source, how, **options
    )


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


def _cdist(a: Any, b: Any, p: float, mode: int | None) -> Any:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if a.shape[-1] else differences.sum(-1)


def _pdist(x: Any, p: float = 2) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    differences = x[rows] - x[columns]
    return torch.linalg.vector_norm(differences, p, -1) if x.shape[1] else differences.sum(-1)


def _norm_gradient(differences: Any, p: float, norms: Any) -> Any:
    """The derivative of each p-norm along the last axis. It is 0 where a difference is."""
    ratios = differences.abs() / norms.unsqueeze(-1)
    sizes = ratios == 1 if p == math.inf else ratios ** (p - 1)
    return torch.where((differences == 0) | (p == 0), 0, differences.sign() * sizes)


def _cdist_backward(grad: Any, a: Any, b: Any, p: float, norms: Any) -> Any:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return (grad.unsqueeze(-1) * _norm_gradient(differences, p, norms)).sum(-2)


def _pdist_backward(grad: Any, x: Any, p: float, norms: Any) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    terms = grad.unsqueeze(-1) * _norm_gradient(x[rows] - x[columns], p, norms)
    return torch.zeros_like(x).index_add(0, rows, terms).index_add(0, columns, -terms)


def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = [each.narrow(dim, k - 1, 1) for each in torch.atleast_1d(x).sort(dim)]
    return [each if keepdim and x.ndim else each.squeeze(dim) for each in picked]


def _median(x: Any, dim: int | None = None, keepdim: bool = False, *, skips: bool = False) -> Any:
    """The lower median. Unless it `skips` NaNs, the first one is the result."""
    if dim is None:
        if not x.numel():
            return x.new_full((), math.nan if x.is_floating_point() else torch.iinfo(x.dtype).min)
        return _median(x.reshape(-1), 0, skips=skips)[0]
    rows = torch.atleast_1d(x)
    count = (~rows.isnan()).sum(dim, keepdim=True)
    middle = (count - 1).clamp(min=0) // 2
    rank = middle if skips else torch.where(count < rows.shape[dim], count, middle)
    picked = [each.gather(dim, rank) for each in rows.sort(dim)]
    return [each if keepdim and x.ndim else each.squeeze(dim) for each in picked]


def _searchsorted(
    table: Any, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    """A binary search with the same probes as PyTorch's, so that NaNs land alike."""
    table = table if sorter is None else table.gather(-1, sorter)
    if not isinstance(x, torch.Tensor):
        x = torch.full((), x, dtype=torch.result_type(table, x), device=table.device)
    dtype, count = torch.result_type(table, x), table.shape[-1]
    table, keys = table.to(dtype), (x.reshape(-1) if table.ndim == 1 else x).to(dtype)
    low = torch.zeros_like(keys, dtype=torch.int64)
    high = low + count
    for _step in range(count.bit_length()):
        middle = (low + high) >> 1
        probe = table.gather(-1, middle.clamp(max=count - 1))
        is_above = (probe > keys if right or side == "right" else probe >= keys) | (low == high)
        low, high = torch.where(is_above, low, middle + 1), torch.where(is_above, middle, high)
    return low.reshape(x.shape)


def _bags(indices: Any, offsets: Any, count: int, padding: int = -1) -> Any:
    """The bag of each index, and the bags' sizes. An index in no bag goes to a spare last one."""
    positions = torch.arange(len(indices), device=indices.device)
    bags = torch.searchsorted(offsets.long(), positions, right=True) - 1
    bags = torch.where(indices == padding, count, bags)
    return bags, bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))


def _embedding_bag(
    weight: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Any = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    """The modes are sum, mean and max. Only max needs a further result for its gradient."""
    count = len(offsets) - include_last_offset
    bags, sizes = _bags(indices, offsets, count, padding)
    rows = _widen(weight[indices])
    rows = rows if scales is None else rows * scales.unsqueeze(1)
    zeros, places = rows.new_zeros(count + 1, rows.shape[1]), bags.unsqueeze(1).expand_as(rows)
    how = "amax" if mode == 2 else "sum"
    result = zeros.scatter_reduce(0, places, rows, how, include_self=False)
    if mode == 1:
        result = result / sizes.clamp(min=1).unsqueeze(1)
    chosen = None
    if mode == 2:
        positions = torch.arange(len(indices), device=indices.device).unsqueeze(1)
        hits = torch.where(rows == result[bags], positions, len(indices))
        first = torch.full_like(zeros, len(indices), dtype=torch.int64)
        first = first.scatter_reduce(0, places, hits, "amin")
        chosen = torch.cat([indices, indices.new_zeros(1)])[first[:count]]
    return result[:count], None, None, chosen


def _embedding_bag_backward(grad: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    _, _, chosen, weights, scale_grad_by_freq, mode, sparse, scales, *padding = options
    if sparse or scale_grad_by_freq:
        raise unsupported("sparse and scale_grad_by_freq are not supported")
    bags, sizes = _bags(indices, offsets, len(grad), *padding)
    grad = _widen(grad)
    zeros = grad.new_zeros(weights, grad.shape[1])
    if mode == 2:
        return zeros.scatter_add(0, chosen.long(), torch.where(sizes[:-1, None] > 0, grad, 0))
    rows = torch.cat([grad, grad.new_zeros(1, grad.shape[1])])[bags]
    rows = rows / sizes[bags].unsqueeze(1) if mode == 1 else rows
    return zeros.index_add(0, indices, rows if scales is None else rows * scales.unsqueeze(1))


def _bag_scales_backward(grad: Any, weight: Any, indices: Any, offsets: Any, *options: Any) -> Any:
    bags, _ = _bags(indices, offsets, len(grad), *options[2:])
    rows = torch.cat([grad, grad.new_zeros(1, grad.shape[1])])[bags]
    return torch.where(bags < len(grad), (_widen(rows) * weight[indices]).sum(1), 0)


def _embedding_renorm(weight: Any, indices: Any, limit: float, p: float) -> Any:
    rows = _widen(weight[indices])
    norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
    scaled = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight.index_put([indices], scaled.to(weight.dtype))


def _rrelu(x: Any, noise: Any, low: float = 1 / 8, high: float = 1 / 3, train: bool = False) -> Any:
    if train:
        raise unsupported(RANDOM)
    return aten.leaky_relu(x, (low + high) / 2)


def _multi_head_attention(*args: Any) -> Any:
    """The fused op of `torch.nn`'s attention in evaluation. A mask hides where it is not zero."""
    query, key, value, _, heads, weight, bias, out_weight, out_bias, *options = args
    mask, _, averages, mask_type = options + [None, True, True, None][len(options) :]
    q, k, v = (
        aten.linear(x, w, b).unflatten(2, (heads, -1)).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(3)
    y = aten.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, weights.mean(1) if averages else weights


def _encoder_layer(x: Any, *args: Any) -> Any:
    attention, (uses_gelu, norms_first, eps), norms = args[:6], args[6:9], args[9:13]
    up, down, (mask, mask_type) = args[13:15], args[15:17], (*args[17:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        return aten.linear((aten.gelu if uses_gelu else aten.relu)(aten.linear(x, *up)), *down)

    for layer, affine in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norms_first:
            x = x + layer(aten.layer_norm(x, x.shape[-1:], *affine, eps))
        else:
            x = aten.layer_norm(x + layer(x), x.shape[-1:], *affine, eps)
    return x


def _nested_encoder(*_: Any) -> Any:
    raise unsupported(
        "with a padding mask, TransformerEncoder may use nested tensors, which changes its padded "
        "rows. Construct it with enable_nested_tensor=False."
    )


def _floats_only(x: Any, *_: Any, **__: Any) -> Any:
    """PyTorch interpolates bytes in fixed point, and its decompositions can be off by one."""
    if not x.is_floating_point():
        raise unsupported(f"it is not supported on {x.dtype}. Convert to a float dtype.")
    return NotImplemented


# Each runs before PyTorch checks the call, and returns NotImplemented to leave it alone.
REWRITES: dict[str, Callable[..., Any]] = {
    "index": lambda x, indices, **out: NotImplemented if out else _index(x, indices),
    "index_put": _index_put,
    "_index_put_impl": lambda x, indices, values, accumulate=False, unsafe=False: aten.index_put(
        x, indices, values, accumulate
    ),
    "_nested_tensor_from_mask_left_aligned": _nested_encoder,
    **dict.fromkeys(("upsample_bicubic2d", "upsample_bilinear2d"), _floats_only),
    "take": lambda x, index, **out: NotImplemented if out else aten.index(x.reshape(-1), [index]),
    "masked_select": lambda x, mask, **out: NotImplemented if out else _masked_select(x, mask),
}

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_cdist_backward": _cdist_backward,
    "_cdist_forward": _cdist,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_embedding_bag_per_sample_weights_backward": _bag_scales_backward,
    "_native_multi_head_attention": _multi_head_attention,
    "_pdist_backward": _pdist_backward,
    "_pdist_forward": _pdist,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "_embedding_bag_backward": _embedding_bag_backward,
    "as_strided_scatter": _scatter_into(aten.as_strided),
    "bucketize": lambda x, table, **options: _searchsorted(table, x, **options),
    "embedding_renorm": _embedding_renorm,
    "rrelu_with_noise": _rrelu,
    "diagonal_scatter": _scatter_into(aten.diagonal),
    "hardshrink_backward": lambda grad, x, limit: torch.where(x.abs() <= limit, 0, grad),
    "index_reduce": _index_reduce,
    "kthvalue": _kthvalue,
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_scatter_backward,
    "median": _median,
    "nanmedian": lambda *args: _median(*args, skips=True),
    "native_batch_norm": _batch_norm,
    "native_dropout": _dropout,
    "native_group_norm": _group_norm,
    "put": _put,
    "searchsorted": _searchsorted,
    "select_scatter": _scatter_into(aten.select),
    "slice_scatter": _scatter_into(aten.slice),
    "softshrink_backward": lambda grad, x, limit: torch.where(x.abs() <= limit, 0, grad),
}
