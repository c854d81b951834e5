"""Triton's matmuls and attention, in the forms that use Hopper's instructions."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], mask=k[None, :] < K, other=0.0)
        right = tl.load(b + k[:, None] * N + columns, mask=k[:, None] < K, other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total.to(tl.float16))


@triton.jit
def described(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        total = tl.dot(a.load([row, start]), b.load([start, column]), total)
    c.store([row, column], total.to(tl.float16))


@triton.jit
def persistent(
    a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr
):
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BK, BN])
    out = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    across, first, step = tl.cdiv(N, BN), tl.program_id(0), tl.num_programs(0)
    count = tl.cdiv(M, BM) * across
    for tile in tl.range(first, count, step, flatten=not SPLIT, warp_specialize=SPLIT):
        row, column = tile // across * BM, tile % across * BN
        total = tl.zeros((BM, BN), tl.float32)
        for i in range(tl.cdiv(K, BK)):
            total = tl.dot(left.load([row, i * BK]), right.load([i * BK, column]), total)
        out.store([row, column], total.to(tl.float16))


@triton.jit
def _rows(start, B: tl.constexpr, D: tl.constexpr):
    return (start + tl.arange(0, B))[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def attention(q, k, v, out, logsums, N, B: tl.constexpr, D: tl.constexpr):
    start = tl.program_id(0) * B
    queries = tl.load(q + _rows(start, B, D))
    top, sums = tl.full((B,), float("-inf"), tl.float32), tl.zeros((B,), tl.float32)
    total = tl.zeros((B, D), tl.float32)
    for key in range(0, N, B):
        scores = tl.dot(queries, tl.load(k + _rows(key, B, D)).T)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + _rows(key, B, D))
        total = tl.dot(weights.to(tl.float16), values, total * shrink[:, None])
        top, sums = higher, sums * shrink + tl.sum(weights, 1)
    tl.store(out + _rows(start, B, D), (total / sums[:, None]).to(tl.float16))
    tl.store(logsums + start + tl.arange(0, B), top + tl.log(sums))


@triton.jit
def attention_backward(
    q, k, v, do, logsums, deltas, dq, dk, dv, N, B: tl.constexpr, D: tl.constexpr
):
    start = tl.program_id(0) * B
    own = _rows(start, B, D)
    keys, values = tl.load(k + own), tl.load(v + own)
    by_key, by_value = tl.zeros((B, D), tl.float32), tl.zeros((B, D), tl.float32)
    for row in range(0, N, B):
        at = row + tl.arange(0, B)
        queries, slopes = tl.load(q + _rows(row, B, D)), tl.load(do + _rows(row, B, D))
        weights = tl.exp(tl.dot(keys, queries.T) - tl.load(logsums + at)[None, :])
        by_value = tl.dot(weights.to(tl.float16), slopes, by_value)
        by_score = weights * (tl.dot(values, slopes.T) - tl.load(deltas + at)[None, :])
        by_key = tl.dot(by_score.to(tl.float16), queries, by_key)
    tl.store(dk + own, by_key.to(tl.float16))
    tl.store(dv + own, by_value.to(tl.float16))
    queries, slopes, at = tl.load(q + own), tl.load(do + own), start + tl.arange(0, B)
    logsum, delta = tl.load(logsums + at)[:, None], tl.load(deltas + at)[:, None]
    by_query = tl.zeros((B, D), tl.float32)
    for key in range(0, N, B):
        keys, values = tl.load(k + _rows(key, B, D)), tl.load(v + _rows(key, B, D))
        weights = tl.exp(tl.dot(queries, keys.T) - logsum)
        by_score = weights * (tl.dot(slopes, values.T) - delta)
        by_query = tl.dot(by_score.to(tl.float16), keys, by_query)
    tl.store(dq + own, by_query.to(tl.float16))
