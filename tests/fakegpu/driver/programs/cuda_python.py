"""A cuda-python program that asks for a cubin. With an argument, it runs one thread too many."""

import ctypes
import sys

import numpy as np
from cuda.bindings import driver, nvrtc

SOURCE = b"""
extern "C" __global__ void count_up(int *numbers) {
    numbers[threadIdx.x] = threadIdx.x;
}
extern "C" __global__ void never_launched(float *out, cudaTextureObject_t image) {
    *out = tex1D<float>(image, 0);
}
"""

_, program = nvrtc.nvrtcCreateProgram(SOURCE, b"count.cu", 0, [], [])
nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_80"])
image = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
nvrtc.nvrtcGetCUBIN(program, image)
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
_, module = driver.cuModuleLoadData(image)
driver.cuModuleGetFunction(module, b"never_launched")
_, kernel = driver.cuModuleGetFunction(module, b"count_up")
_, numbers = driver.cuMemAlloc(16)
arguments = (int(numbers),), (ctypes.c_void_p,)
driver.cuLaunchKernel(kernel, 1, 1, 1, 3 + len(sys.argv), 1, 1, 0, 0, arguments, 0)
result = np.zeros(4, np.int32)
driver.cuMemcpyDtoH(result, numbers, 16)
print(result)
