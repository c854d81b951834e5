"""The CUDA C kernels. Each is a module of its own, so that loading one parses no other."""

SAXPY = """
__global__ void saxpy(float *out, const float *x, const float *y, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}
"""

BLOCK_SUMS = """
__global__ void block_sums(float *out, const float *x, int n) {
    __shared__ float partial[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (t < half) partial[t] += partial[t + half];
        __syncthreads();
    }
    if (t == 0) out[blockIdx.x] = partial[0];
}
"""

SGEMM = """
__global__ void sgemm(float *c, const float *a, const float *b, int n) {
    constexpr int TILE = 32;
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y;
    int col = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float sum = 0;
    for (int start = 0; start < n; start += TILE) {
        a_tile[y][x] = a[row * n + start + x];
        b_tile[y][x] = b[(start + y) * n + col];
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    c[row * n + col] = sum;
}
"""

COLLATZ = """
__global__ void collatz(int *out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int steps = 0;
    for (unsigned long long x = i + 1; x != 1; steps++) {
        if (x % 2 == 0) x /= 2;
        else x = 3 * x + 1;
    }
    out[i] = steps;
}
"""

WAIT_FOR_FLAG = """
__global__ void wait_for_flag(int *out, volatile int *flag) {
    while (*flag == 0) {}
    out[threadIdx.x] = 1;
}
"""

COUNT_TRIES = """
__global__ void count_tries(int *out, volatile int *flag) {
    for (int tries = 1; *flag == 0; tries++) out[threadIdx.x] = tries;
}
"""
