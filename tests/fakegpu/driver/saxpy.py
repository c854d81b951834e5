"""A cuda-python program that knows nothing of accy."""

import ctypes

import numpy as np
from cuda.bindings import driver, nvrtc

SOURCE = b"""extern "C" __global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def check(answer):
    status, *results = answer
    if status:
        raise RuntimeError(status.name)
    return results[0] if results else None


check(driver.cuInit(0))
check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(0))))))
program = check(nvrtc.nvrtcCreateProgram(SOURCE, b"saxpy.cu", 0, [], []))
check(nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_80"]))
ptx = bytes(check(nvrtc.nvrtcGetPTXSize(program)))
check(nvrtc.nvrtcGetPTX(program, ptx))
saxpy = check(driver.cuModuleGetFunction(check(driver.cuModuleLoadData(ptx)), b"saxpy"))

host = np.arange(1000, dtype=np.float32)
x, y = (check(driver.cuMemAlloc(host.nbytes)) for _ in range(2))
for buffer in x, y:
    check(driver.cuMemcpyHtoD(buffer, host, host.nbytes))
arguments = (2.0, x, y, host.size), (ctypes.c_float, None, None, ctypes.c_size_t)
check(driver.cuLaunchKernel(saxpy, 4, 1, 1, 256, 1, 1, 0, 0, arguments, 0))
result = np.empty_like(host)
check(driver.cuMemcpyDtoH(result, y, host.nbytes))
print(np.count_nonzero(result == 3 * host), "elements are right")
