// With an argument, it leaves out a barrier. It checks no error, and exits with 0 either way.
#include <iostream>
#include <vector>

template <class T> __global__ void reverse(T *out, const T *numbers, bool waits) {
    __shared__ T tile[64];
    tile[threadIdx.x] = numbers[threadIdx.x];  // barrier
    if (waits) __syncthreads();
    out[threadIdx.x] = tile[63 - threadIdx.x];  // barrier
}

int main(int count, char **) {
    std::vector<float> host(64);
    host[63] = 5;
    float *x, *y;
    cudaMalloc(&x, 256), cudaMalloc(&y, 256);
    cudaMemcpy(x, host.data(), 256, cudaMemcpyHostToDevice);
    reverse<<<1, 64>>>(y, x, count == 1);
    cudaMemcpy(host.data(), y, 256, cudaMemcpyDeviceToHost);
    std::cout << host[0] << "\n";
}
