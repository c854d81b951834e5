// Each part of the runtime API, checked against what NVIDIA's reference says of it.
#include <cuda.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#define EXPECT(holds) if (!(holds)) { printf("line %d: %s\n", __LINE__, #holds); exit(9); }
#define OK(call) EXPECT((call) == cudaSuccess)

__constant__ int table[4];
__device__ int total = 5;
__managed__ int shared_with_host = 7;

struct Pair { char step; int *to; };

template <class T> __global__ void add(T *x, T step) { x[threadIdx.x] += step; }
__global__ void add_pair(Pair pair) { pair.to[threadIdx.x] += pair.step; }
__global__ void use_symbols() { total += table[3]; shared_with_host *= 2; }
__global__ void positions(int *out) {
    if (!threadIdx.x && threadIdx.y == 2 && threadIdx.z == 3 && blockIdx.y == 1 && blockIdx.z == 4)
        *out = gridDim.y * 1000 + gridDim.z * 100 + blockDim.y * 10 + blockDim.z;
}
__global__ void __launch_bounds__(64) greet() { printf("from the kernel\n"); }
__global__ void never_launched(float *out, cudaTextureObject_t image) { *out = tex1D<float>(image, 0); }

void devices() {
    int count, version, value;
    cudaDeviceProp properties;
    OK(cudaGetDeviceCount(&count)); EXPECT(count == 1);
    OK(cudaRuntimeGetVersion(&version)); EXPECT(version / 1000 == 13);
    memset(&properties, 1, sizeof properties);
    OK(cudaGetDeviceProperties(&properties, 0));
    EXPECT(properties.major == 9 && properties.minor == 0 && properties.warpSize == 32);
    EXPECT(properties.maxThreadsDim[2] == 64 && properties.maxGridSize[1] == 65535);
    EXPECT(properties.managedMemory && properties.memoryPoolsSupported && !properties.reserved[55]);
    EXPECT(properties.sharedMemPerBlockOptin == 227 * 1024 && strstr(properties.name, "accy"));
    OK(cudaDeviceGetAttribute(&value, cudaDevAttrMaxThreadsPerMultiProcessor, 0));
    EXPECT(value == properties.maxThreadsPerMultiProcessor);
    OK(cudaDeviceGetAttribute(&value, cudaDevAttrClusterLaunch, 0));
    EXPECT(value == properties.clusterLaunch);
}

void errors() {
    void *nothing = &nothing;
    EXPECT(cudaSetDevice(1) == cudaErrorInvalidDevice);
    OK(cudaMalloc(&nothing, 0)); EXPECT(!nothing);
    EXPECT(cudaPeekAtLastError() == cudaErrorInvalidDevice);
    std::thread([] { OK(cudaGetLastError()); cudaFree(&table); EXPECT(cudaGetLastError()); }).join();
    EXPECT(cudaGetLastError() == cudaErrorInvalidDevice); OK(cudaGetLastError());
    EXPECT(cudaMalloc(&nothing, 1ull << 50) == cudaErrorMemoryAllocation);
    EXPECT(!strcmp(cudaGetErrorString(cudaGetLastError()), "out of memory"));
    EXPECT(!strcmp(cudaGetErrorName(cudaErrorInvalidValue), "cudaErrorInvalidValue"));
    greet<<<0, 1>>>();
    EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
}

void memory() {
    int host[3][2] = {{1, 2}, {3, 4}, {5, 6}}, back[3][4] = {}, *rows, *managed;
    size_t pitch;
    OK(cudaMallocPitch(&rows, &pitch, 12, 3));
    OK(cudaMemset2D(rows, pitch, 0xFF, 12, 3));
    OK(cudaMemcpy2D(rows, pitch, host, 8, 8, 3, cudaMemcpyHostToDevice));
    add<<<1, 3>>>(rows + pitch / 4, 10);
    OK(cudaMemcpy2D(back, 16, rows, pitch, 12, 3, cudaMemcpyDeviceToHost));
    int expected[3][4] = {{1, 2, -1, 0}, {13, 14, 9, 0}, {5, 6, -1, 0}};
    EXPECT(!memcmp(back, expected, sizeof back));
    EXPECT(cudaMemcpy2D(back, 8, rows, pitch, 12, 3, cudaMemcpyDefault) == cudaErrorInvalidPitchValue);
    EXPECT(cudaMemcpy(back, rows, 4, cudaMemcpyHostToDevice) == cudaErrorInvalidValue);
    OK(cudaMallocManaged(&managed, 8));
    managed[0] = 1, managed[1] = 2;
    add_pair<<<1, 2>>>({3, managed});
    OK(cudaDeviceSynchronize());
    EXPECT(managed[0] == 4 && managed[1] == 5);
    cudaPointerAttributes where;
    OK(cudaPointerGetAttributes(&where, managed + 1)); EXPECT(where.type == cudaMemoryTypeManaged);
    OK(cudaPointerGetAttributes(&where, rows)); EXPECT(where.type == cudaMemoryTypeDevice);
    OK(cudaPointerGetAttributes(&where, host)); EXPECT(where.type == cudaMemoryTypeUnregistered);
    OK(cudaFree(rows)); OK(cudaFree(managed));
    EXPECT(cudaFree(rows) == cudaErrorInvalidValue);
    cudaGetLastError();
}

void symbols() {
    int value = 30;
    size_t size;
    shared_with_host += 1;
    OK(cudaMemcpyToSymbol(table, &value, 4, 12));
    use_symbols<<<1, 1>>>();
    OK(cudaMemcpyFromSymbol(&value, total, 4));
    EXPECT(value == 35 && shared_with_host == 16);
    OK(cudaGetSymbolSize(&size, table)); EXPECT(size == 16);
    EXPECT(cudaMemcpyToSymbol(table, &value, 4, 13) == cudaErrorInvalidValue);
    EXPECT(cudaMemcpyToSymbol(value, &value, 4) == cudaErrorInvalidSymbol);
    cudaGetLastError();
}

void launches() {
    int *x, step = 2, blocks;
    cudaStream_t stream;
    cudaEvent_t start, end;
    float milliseconds;
    OK(cudaMallocHost(&x, 4)); OK(cudaStreamCreate(&stream));
    OK(cudaEventCreate(&start)); OK(cudaEventCreate(&end));
    OK(cudaEventRecord(start, stream));
    positions<<<dim3(1, 2, 5), dim3(2, 3, 4), 0, stream>>>(x);
    void *arguments[] = {&x, &step};
    OK(cudaLaunchKernel(add<int>, 1, 1, arguments, 0, stream));
    cudaLaunchConfig_t config = {1, 1, 0, stream};
    OK(cudaLaunchKernelEx(&config, add<int>, x, 10));
    OK(cudaEventRecord(end, stream)); OK(cudaEventSynchronize(end));
    EXPECT(*x == 2534 + 2 + 10);
    OK(cudaEventElapsedTime(&milliseconds, start, end)); EXPECT(milliseconds > 0);
    cudaFuncAttributes attributes;
    OK(cudaFuncGetAttributes(&attributes, greet));
    EXPECT(attributes.maxThreadsPerBlock == 64 && attributes.ptxVersion == 90);
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add<int>, 256, 0)); EXPECT(blocks == 8);
    printf("from the host\n");
    greet<<<1, 1>>>();
    OK(cudaDeviceSynchronize());
}

void the_driver() {
    CUresult (*allocate)(CUdeviceptr *, size_t);
    CUdeviceptr address;
    cudaDriverEntryPointQueryResult found;
    OK(cudaGetDriverEntryPointByVersion("cuMemAlloc", (void **)&allocate, 12000, 0, &found));
    EXPECT(found == cudaDriverEntryPointSuccess && allocate(&address, 4) == CUDA_SUCCESS);
    OK(cudaMemset((void *)address, 0, 4));
    EXPECT(cuMemFree(address) == CUDA_SUCCESS);
}

void after_a_reset() {
    int value;
    OK(cudaDeviceReset());
    OK(cudaMemcpyFromSymbol(&value, total, 4));
    EXPECT(value == 5);
}

int main(int count, char **words) {
    devices(); errors(); memory(); symbols(); launches(); the_driver(); after_a_reset();
    printf("%s\n", words[count - 1]);
}
