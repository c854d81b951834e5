"""A numba-cuda program. With an argument, it leaves out a barrier and a wait between streams."""

import sys

import numpy as np
from numba import cuda, float32

IS_RIGHT = len(sys.argv) == 1


@cuda.jit(device=True)
def twice(value):
    return 2 * value


@cuda.jit
def reverse(out, x):
    tile = cuda.shared.array(32, float32)
    row, i = cuda.blockIdx.x, cuda.threadIdx.x
    tile[i] = twice(x[row, i])  # barrier
    if IS_RIGHT:
        cuda.syncthreads()
    out[row, i] = tile[31 - i]  # barrier


@cuda.jit
def fill(values, value):
    values[cuda.grid(1)] = value  # streams


@cuda.jit
def add_up(total, values):
    cuda.atomic.add(total, 0, values.reshape(4, 8)[cuda.grid(1) // 8, 0])  # streams


x = np.arange(64, dtype=np.float32).reshape(2, 32)
out = cuda.device_array_like(x)
reverse[2, 32](out, cuda.to_device(x))
assert not IS_RIGHT or (out.copy_to_host() == 2 * x[:, ::-1]).all()

first, second, event = cuda.stream(), cuda.stream(), cuda.event()
values, total = cuda.device_array(32, np.int32), cuda.managed_array(1, np.int32)
total[0] = 0
fill[1, 32, first](values, 3)
event.record(first)
if IS_RIGHT:
    event.wait(second)
add_up[1, 32, second](total, values)
cuda.synchronize()
print(total[0], cuda.reduce(lambda a, b: a + b)(np.arange(100.0)))
