"""Faulty Triton kernels, in a program that ignores their errors."""

from contextlib import suppress

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"B": block}) for block in (128, 256, 512)], key=[])
@triton.jit
def unmasked(out, x, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    value = tl.load(x + i)  # out_of_bounds
    tl.store(out + i, value, mask=i < 128)


@triton.jit
def total(out, x):
    value = tl.sum(tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128)))
    tl.store(out, value)  # race


@triton.jit
def accumulate(out, x):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(out + i) + tl.load(x + i))  # uninitialized


x = torch.rand(256, device="cuda")
with suppress(RuntimeError):
    unmasked[(1,)](torch.empty_like(x), x[128:])
for dtype in torch.float32, torch.bfloat16:
    total[(2,)](torch.empty(1, device="cuda", dtype=dtype), x.to(dtype))
half_written = torch.empty(128, device="cuda")
half_written[::2] = 0
accumulate[(1,)](half_written, x)
print("the end")
