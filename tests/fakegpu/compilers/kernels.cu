// Kernels of the kinds that people write. A line that ends in a tag is damaged by a test.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <math.h>
#include <mma.h>
#include <stdio.h>

using namespace nvcuda;
constexpr unsigned ALL = 0xffffffffu;

__device__ int global_id() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void saxpy(float *y, const float *__restrict__ x, float a, int n) {
    for (int i = global_id(); i < n; i += gridDim.x * blockDim.x) y[i] += a * x[i];
}

__global__ void vector_copy(float4 *out, const float4 *x) {
    float4 v = __ldg(x + global_id());
    out[global_id()] = make_float4(v.w, v.z, v.y, v.x);
}

__global__ void tree_sum(float *out, const float *x, int n) {
    __shared__ float partial[128];
    int t = threadIdx.x;
    partial[t] = global_id() < n ? x[global_id()] : 0.0f;  // fill
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (t < half) partial[t] += partial[t + half];  // fold
        __syncthreads();  // barrier
    }
    if (t == 0) atomicAdd(out, partial[0]);  // total
}

__global__ void volatile_sum(int *out, const int *x) {
    extern __shared__ int staged[];
    int t = threadIdx.x;
    staged[t] = x[global_id()];
    __syncthreads();
    if (t >= 32) return;
    volatile int *s = staged;
    for (int half = 32; half > 0; half /= 2) {
        int sum = s[t] + s[t + half];
        __syncwarp();
        s[t] = sum;
        __syncwarp();
    }
    if (t == 0) out[blockIdx.x] = s[0];
}

template <class Op> __device__ __noinline__ float block_reduce(float v, Op op, float identity) {
    __shared__ float warps[32];
    for (int d = 16; d; d /= 2) v = op(v, __shfl_xor_sync(ALL, v, d));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
    __syncthreads();
    v = threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : identity;
    for (int d = 16; d; d /= 2) v = op(v, __shfl_xor_sync(ALL, v, d));
    return v;
}
struct Add { __device__ float operator()(float a, float b) const { return a + b; } };
struct Max { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };

__device__ unsigned tickets = 0;
__global__ void last_block_sum(float *out, float *partials, const float *x) {
    __shared__ bool is_last;
    float sum = block_reduce(x[global_id()], Add(), 0);
    if (threadIdx.x == 0) {
        partials[blockIdx.x] = sum;
        __threadfence();
        is_last = atomicInc(&tickets, gridDim.x) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    sum = block_reduce(threadIdx.x < gridDim.x ? partials[threadIdx.x] : 0, Add(), 0);
    if (threadIdx.x == 0) *out = sum;
}

__global__ void softmax(float *out, const float *x, int columns) {
    x += blockIdx.x * columns, out += blockIdx.x * columns;
    float top = -INFINITY, sum = 0;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) top = fmaxf(top, x[i]);
    top = block_reduce(top, Max(), -INFINITY);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += expf(x[i] - top);
    sum = block_reduce(sum, Add(), 0);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) out[i] = expf(x[i] - top) / sum;
}

__global__ void layer_norm(__nv_bfloat16 *out, const __nv_bfloat16 *x) {
    float v = __bfloat162float(x[global_id()]);
    v -= block_reduce(v, Add(), 0) / blockDim.x;
    float variance = block_reduce(v * v, Add(), 0) / blockDim.x;
    out[global_id()] = __float2bfloat16(v * rsqrtf(variance + 1e-5f));
}

__global__ void warp_scan(long long *x) {
    long long v = x[global_id()];
    for (int d = 1; d < 32; d *= 2) {
        long long below = __shfl_up_sync(ALL, v, d);
        if (threadIdx.x % 32 >= d) v += below;
    }
    x[global_id()] = v;
}

__global__ void blelloch_scan(int *x) {
    __shared__ int tree[128];
    int t = threadIdx.x;
    tree[t] = x[t];
    for (int d = 1; d < 128; d *= 2) {
        __syncthreads();
        if ((t + 1) % (2 * d) == 0) tree[t] += tree[t - d];
    }
    if (t == 127) tree[t] = 0;
    for (int d = 64; d; d /= 2) {
        __syncthreads();
        if ((t + 1) % (2 * d) == 0) {
            int left = tree[t - d];
            tree[t - d] = tree[t];
            tree[t] += left;
        }
    }
    __syncthreads();
    x[t] = tree[t];
}

__global__ void transpose(float *out, const float *x, int rows, int columns) {
    __shared__ float tile[16][17];
    int i = blockIdx.y * 16, j = blockIdx.x * 16, tx = threadIdx.x, ty = threadIdx.y;
    if (i + ty < rows && j + tx < columns) tile[ty][tx] = x[(i + ty) * columns + j + tx];
    __syncthreads();  // turn
    if (j + ty < columns && i + tx < rows) out[(j + ty) * rows + i + tx] = tile[tx][ty];  // turned
}

__global__ void histogram(unsigned *bins, const unsigned char *x, size_t n) {
    __shared__ unsigned own[256];
    for (int i = threadIdx.x; i < 256; i += blockDim.x) own[i] = 0;  // clear
    __syncthreads();
    for (size_t i = global_id(); i < n; i += gridDim.x * blockDim.x) atomicAdd(own + x[i], 1);  // count
    __syncthreads();
    for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(bins + i, own[i]);
}

__global__ void matched_histogram(int *bins, const int *x) {
    int key = x[global_id()];
    unsigned peers = __match_any_sync(ALL, key);
    if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(bins + key, __popc(peers));
}

__global__ void compact(int *out, int *count, const int *x) {
    int v = x[global_id()], lane = threadIdx.x % 32, start;
    unsigned kept = __ballot_sync(ALL, v > 0);
    if (lane == 0) start = atomicAdd(count, __popc(kept));
    start = __shfl_sync(ALL, start, 0);
    if (v > 0) out[start + __popc(kept & ((1u << lane) - 1))] = v;
}

__global__ void bitonic_sort(float *x) {
    __shared__ float s[128];
    unsigned t = threadIdx.x;
    s[t] = x[t];
    for (unsigned k = 2; k <= 128; k *= 2)
        for (unsigned j = k / 2; j; j /= 2) {
            __syncthreads();
            if ((t ^ j) > t && (s[t] > s[t ^ j]) == !(t & k)) {
                float held = s[t];
                s[t] = s[t ^ j], s[t ^ j] = held;
            }
        }
    __syncthreads();
    x[t] = s[t];
}

__global__ void odd_even_sort(short *x) {
    int t = threadIdx.x;
    for (bool moved = true; __syncthreads_or(moved);) {
        moved = false;
        for (int i = 2 * t; i < 2 * t + 2; i++) {
            if (i + 1 < 2 * blockDim.x && x[i] > x[i + 1]) {
                short held = x[i];
                x[i] = x[i + 1], x[i + 1] = held, moved = true;
            }
            __syncthreads();
        }
    }
}

__global__ void insertion_sort(int *x, int length) {
    int own[16];
    x += global_id() * length;
    for (int i = 0; i < length; i++) {
        int j = i;
        for (; j > 0 && own[j - 1] > x[i]; j--) own[j] = own[j - 1];
        own[j] = x[i];
    }
    for (int i = 0; i < length; i++) x[i] = own[i];
}

__constant__ float weights[5] = {1, -4, 6, -4, 1};
__global__ void convolve(float *out, const float *x, int n) {
    __shared__ float window[68];
    for (int i = threadIdx.x; i < 68; i += 64) {
        int at = blockIdx.x * 64 + i - 2;
        window[i] = at >= 0 && at < n ? x[at] : 0;  // halo
    }
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < 5; i++) sum += weights[i] * window[threadIdx.x + i];
    if (global_id() < n) out[global_id()] = sum;
}

__global__ void jacobi(double *out, const double *x, int n) {
    int i = blockIdx.y * blockDim.y + threadIdx.y, j = global_id();
    if (i < 1 || j < 1 || i >= n - 1 || j >= n - 1) return;
    out[i * n + j] = (x[i * n + j - 1] + x[i * n + j + 1] + x[i * n + j - n] + x[i * n + j + n]) / 4;
}

__global__ void sparse_product(float *y, const int *starts, const int *at, const float *x) {
    float sum = 0;
    for (int i = starts[global_id()]; i < starts[global_id() + 1]; i++) sum += x[at[i]];
    y[global_id()] = sum;
}

__global__ void tiled_product(float *c, const float *a, const float *b, int n) {
    __shared__ float left[16][16], right[16][16];
    int tx = threadIdx.x, ty = threadIdx.y, i = blockIdx.y * 16 + ty, j = global_id();
    float sum = 0;
    for (int k = 0; k < n; k += 16) {
        __pipeline_memcpy_async(&left[ty][tx], a + i * n + k + tx, 4);
        __pipeline_memcpy_async(&right[ty][tx], b + (k + ty) * n + j, 4);
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
        for (int l = 0; l < 16; l++) sum += left[ty][l] * right[l][tx];
        __syncthreads();
    }
    c[i * n + j] = sum;
}

// c += a @ b, in one warp. Operands and sums are stored by rows or by columns alike.
template <int M, int N, int K, class Factor, class Order, class Stored, class Sum>
__device__ void tensor_product(Sum *c, const Stored *a, const Stored *b, wmma::layout_t order) {
    wmma::fragment<wmma::matrix_a, M, N, K, Factor, Order> left;
    wmma::fragment<wmma::matrix_b, M, N, K, Factor, Order> right;
    wmma::fragment<wmma::accumulator, M, N, K, Sum> sum;
    wmma::load_matrix_sync(left, a, 32);
    wmma::load_matrix_sync(right, b, 32);
    wmma::load_matrix_sync(sum, c, 32, order);
    wmma::mma_sync(sum, left, right, sum);
    wmma::store_matrix_sync(c, sum, 32, order);
}
#define PRODUCT(name, M, N, K, Factor, Stored, Sum, order)                                   \
    __global__ void name(Sum *c, const Stored *a, const Stored *b) {                         \
        tensor_product<M, N, K, Factor, wmma::order##_major>(c, a, b, wmma::mem_##order##_major); \
    }
PRODUCT(wmma_f16, 16, 16, 16, half, half, float, row)
PRODUCT(wmma_f16_sums, 32, 8, 16, half, half, half, col)
PRODUCT(wmma_bf16, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float, row)
PRODUCT(wmma_tf32, 16, 16, 8, wmma::precision::tf32, float, float, col)
PRODUCT(wmma_s8, 32, 8, 16, signed char, signed char, int, row)
PRODUCT(wmma_f64, 8, 8, 4, double, double, double, row)

template <class Pair> __device__ void pair_arithmetic(Pair *out, const Pair *x) {
    Pair v = x[global_id()], turned = __lowhigh2highlow(v);
    Pair larger = __hmax2(__habs2(v), __hneg2(turned));
    atomicAdd(out + global_id() % 8, __hfma2(v, turned, __hadd2(larger, __hgt2(v, turned))));
}
__global__ void half_pairs(half2 *out, const half2 *x) { pair_arithmetic(out, x); }
__global__ void bf16_pairs(__nv_bfloat162 *out, const __nv_bfloat162 *x) { pair_arithmetic(out, x); }

__global__ void half_math(half *out, const half *x, half scale) {
    half v = x[global_id()] * scale;
    out[global_id()] = hexp(v) + hsqrt(__habs(v)) / (hcos(v) + __float2half(2));
}

template <class T> __device__ void library(T *out, T v) {
    T all[] = {sin(v), cos(v), tan(v), exp(v / 64), expm1(v / 64), log(fabs(v)), log1p(fabs(v)),
               pow(fabs(v), T(1.7)), tanh(v), atan2(v, T(3)), cbrt(v), hypot(v, T(2)),
               fmod(v, T(0.7)), asinh(v), erf(v), lgamma(fabs(v) + 3), 1 / v, sin(v * T(0x1p60))};
    for (int i = 0; i < 18; i++) out[i * blockDim.x] = all[i];
}
__global__ void library_f32(float *out, const float *x) { library(out + global_id(), x[global_id()]); }
__global__ void library_f64(double *out, const double *x) { library(out + global_id(), x[global_id()]); }

__global__ void wide_integers(unsigned long long *out, const unsigned long long *x) {
    unsigned long long v = x[global_id()];
    unsigned __int128 square = (unsigned __int128)v * v + v;
    out[global_id()] = square % 1000000007 + __brevll(v) / (v % 97 + 1) + __clzll(v >> 9);
}

__global__ void float_max(float *out, const float *x) {
    int *word = (int *)out, seen = *word, expected;
    do {
        expected = seen;
        seen = atomicCAS(word, seen, __float_as_int(fmaxf(x[global_id()], __int_as_float(seen))));
    } while (seen != expected);
}

struct Polynomial { int degree; double coefficients[4]; };
struct Point { char tag; double value; };
__device__ __noinline__ Point evaluate(Polynomial p, double x) {
    double sum = 0;
    for (int i = p.degree; i >= 0; i--) sum = sum * x + p.coefficients[i];
    return {'p', sum};
}
__global__ void structures(double *x, Polynomial p) {
    Point point = evaluate(p, x[global_id()]);
    x[global_id()] = point.value + point.tag + p.coefficients[threadIdx.x % 4];
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ int square(int n) { return n * n; }
__device__ int (*functions[])(int) = {fibonacci, square};
__global__ void pointers(int *x) { x[global_id()] = functions[threadIdx.x % 2](x[global_id()]); }

__global__ void talk(const int *x) {
    int v = x[threadIdx.x];
    printf("%2d|%-4s|%c|%.2f|%llx|%+.1e|%*d%%\n", v, v ? "some" : "no", 'a' + v, v / 4.0f, ~0ull, 1e9, 3, v);
    assert(v < 2);  // assertion
}
