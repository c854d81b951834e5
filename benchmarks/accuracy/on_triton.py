"""Causal flash attention in Triton, run on the emulator with its tensor cores."""

import functools
from typing import Any

import numpy as np
import triton
from triton import language as tl

import accy
import fakegpu
from accy.ir import Array, as_format

_BLOCK = 32


@triton.jit
def _attend(out, q, k, v, TOKENS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(1) * TOKENS * DEPTH + tl.arange(0, DEPTH)[None, :]
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    queries = tl.load(q + start + rows[:, None] * DEPTH)
    highest = tl.full([BLOCK], -float("inf"), tl.float32)
    total, mixed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, DEPTH], tl.float32)
    for block in range(tl.program_id(0) + 1):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        keys = tl.load(k + start + columns[:, None] * DEPTH)
        values = tl.load(v + start + columns[:, None] * DEPTH)
        scores = tl.dot(queries, tl.trans(keys), input_precision="tf32x3")
        scores *= 1.4426950408889634 / DEPTH**0.5
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total, highest = total * shrink + tl.sum(weights, 1), new_highest
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="tf32x3")
    tl.store(out + start + rows[:, None] * DEPTH, mixed / total[:, None])


@functools.cache
def _kernel(format: str, tokens: int, depth: int) -> Any:
    pointer = "*" + {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}[format]
    sizes = {"TOKENS": tokens, "DEPTH": depth, "BLOCK": _BLOCK}
    return fakegpu.from_triton(_attend, [pointer] * 4, sizes)


def attention(q: Array, k: Array, v: Array) -> tuple[Array]:
    _, heads, tokens, depth = q.shape
    kernel, out = _kernel(as_format(q.dtype).name, tokens, depth), np.zeros_like(q)
    accy.device("emu").run(kernel, grid=(tokens // _BLOCK, heads), args=[out, q, k, v])
    return (out,)
