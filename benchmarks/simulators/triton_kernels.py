"""The Triton kernels. If TRITON_INTERPRET=1 as this is imported, Triton's interpreter runs them."""

import triton
import triton.language as tl


@triton.jit
def matmul(c, a, b, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    a_tile = a + rows[:, None] * n + depth[None, :]
    b_tile = b + depth[:, None] * n + cols[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, n, BLOCK_K):
        left = tl.load(a_tile, (rows[:, None] < n) & (depth[None, :] < n - start), 0.0)
        right = tl.load(b_tile, (depth[:, None] < n - start) & (cols[None, :] < n), 0.0)
        total = tl.dot(left, right, total)
        a_tile += BLOCK_K
        b_tile += BLOCK_K * n
    inside = (rows[:, None] < n) & (cols[None, :] < n)
    tl.store(c + rows[:, None] * n + cols[None, :], total.to(tl.float16), inside)


@triton.jit
def attention(
    out, q, k, v, scale, length, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    first = tl.program_id(0) * BLOCK_M
    rows = first + tl.arange(0, BLOCK_M)
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + rows[:, None] * WIDTH)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        keys = tl.load(k + head + cols[:, None] * WIDTH)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(rows[:, None] >= cols[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        values = tl.load(v + head + cols[:, None] * WIDTH)
        result = tl.dot(weights.to(tl.float16), values, result * shrink[:, None])
        peak = new_peak
    tl.store(out + head + rows[:, None] * WIDTH, (result / total[:, None]).to(tl.float16))


@triton.jit
def softmax(out, x, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    peak, total = float("-inf"), 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        logits = tl.load(x + row + cols, cols < n, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak))
        peak = new_peak
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        logits = tl.load(x + row + cols, cols < n)
        tl.store(out + row + cols, tl.exp(logits - peak) / total, cols < n)
