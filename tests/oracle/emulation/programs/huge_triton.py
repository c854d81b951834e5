"""A launch of 2^33 threads on a buffer of 1 TiB. With `narrow`, its offsets wrap at 2^31."""

import resource
import sys

import torch
import triton
import triton.language as tl

ROWS, STRIDE = 2**26, 2**14


@triton.jit
def add_to_rows(cache, x, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    if WIDE:
        row = row.to(tl.int64)
    i = tl.arange(0, 128)
    tl.store(cache + row * stride + i, tl.load(x + i) + (row == 0).to(tl.int8))


cache = torch.empty(ROWS, STRIDE, dtype=torch.int8, device="cuda")
x = torch.ones(128, dtype=torch.int8, device="cuda")
add_to_rows[(ROWS,)](cache, x, STRIDE, sys.argv[1] == "wide")
assert (cache[0, :128].tolist(), cache[-1, :128].tolist()) == ([2] * 128, [1] * 128)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20  # KiB
