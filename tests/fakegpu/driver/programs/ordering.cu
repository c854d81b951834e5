// Twins: with an argument, each case leaves out one wait. A line that then races is marked with
// the name of its case.
#include <cstdio>
#include <cstdlib>
#include <unistd.h>

bool waits;
cudaStream_t first, second, blocking;
cudaEvent_t event;
volatile int sink;

int *on_device(int count = 32) {
    int *x;
    cudaMalloc(&x, 4 * count); cudaMemset(x, 0, 4 * count); cudaDeviceSynchronize();
    return x;
}
int *pinned(int count = 32) { int *x; cudaMallocHost(&x, 4 * count); return x; }
int *managed() { int *x; cudaMallocManaged(&x, 128); return x; }

__global__ void fill(int *x) { x[threadIdx.x] = 1; }
__global__ void count(int *x) { atomicAdd(x, 1); }

__global__ void produce(int *made) { made[threadIdx.x] = 1; }  // streams
__global__ void consume(int *out, const int *in) { out[threadIdx.x] = in[threadIdx.x]; }  // streams
void streams() {
    int *x = on_device(), *y = on_device();
    if (!waits) cudaEventRecord(event, first);
    produce<<<1, 32, 0, first>>>(x);
    if (waits) cudaEventRecord(event, first);
    cudaStreamWaitEvent(second, event);
    consume<<<1, 32, 0, second>>>(y, x);
}

__global__ void on_a_side_stream(int *x) { x[threadIdx.x] = 1; }  // legacy
void legacy() {
    int *x = on_device(), result;
    on_a_side_stream<<<1, 32, 0, waits ? blocking : first>>>(x);
    cudaMemcpy(&result, x + 5, 4, cudaMemcpyDeviceToHost);  // legacy
}

__global__ void after_a_memset(int *x) { x[threadIdx.x] += 1; }  // memset
void memset_is_asynchronous() {
    int *x = on_device();
    cudaMemset(x, 0, 128);  // memset
    after_a_memset<<<1, 32, 0, waits ? blocking : first>>>(x);
}

__global__ void after_a_copy(int *x) { x[threadIdx.x] += 1; }  // staged
void staged() {
    int *x = on_device(), pageable[32] = {};
    cudaMemcpy(x, waits ? pinned() : pageable, 128, cudaMemcpyHostToDevice);  // staged
    after_a_copy<<<1, 32, 0, first>>>(x);
}

void result() {
    int *x = on_device(), *host = pinned();
    cudaMemcpyAsync(host, x, 128, cudaMemcpyDeviceToHost, first);  // result
    cudaStreamSynchronize(waits ? first : second);
    sink = host[3];  // result
}

void source() {
    int *x = on_device(), *host = pinned();
    cudaMemcpyAsync(x, host, 128, cudaMemcpyHostToDevice, first);  // source
    sink = host[3];
    if (waits) while (cudaStreamQuery(first) == cudaErrorNotReady) {}
    host[3] = 1;  // source
}

__global__ void sum(int *total) { atomicAdd(total, 1); }  // managed
void managed_result() {
    int *total = managed();
    sum<<<1, 32>>>(total);
    if (waits) cudaDeviceSynchronize();
    if (*total != 32) exit(9);  // managed
}

__global__ void last_use(int *x) { x[threadIdx.x] = 1; }  // free
void freed() {
    int *x = on_device();
    last_use<<<1, 32, 0, first>>>(x);
    cudaFreeAsync(x, waits ? first : second);  // free
}

__global__ void primary(int *bias) {
    cudaTriggerProgrammaticLaunchCompletion();
    bias[threadIdx.x] = 3;  // dependent
}
__global__ void secondary(int *out, const int *weights, const int *bias, bool waits) {
    int weight = weights[threadIdx.x];
    if (waits) cudaGridDependencySynchronize();
    out[threadIdx.x] = weight + bias[threadIdx.x];  // dependent
}
void dependent() {
    int *out = on_device(), *weights = on_device(), *bias = on_device();
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {1, 32, 0, first, &early, 1};
    fill<<<1, 32, 0, first>>>(weights);
    primary<<<1, 32, 0, first>>>(bias);
    cudaLaunchKernelEx(&config, secondary, out, weights, bias, waits);
    primary<<<1, 32, 0, first>>>(bias);
    secondary<<<1, 32, 0, first>>>(out, weights, bias, false);
}

// These are right with no wait.
__global__ void publish(int *data, volatile int *flag) { *data = 4; __threadfence_system(); *flag = 1; }
void look(void *host) { sink = *(int *)host; }
void unordered_but_right() {
    int *x = on_device(4096), *host = pinned(4096), *both = managed(), pageable[32] = {};
    fill<<<1, 32, 0, first>>>(x), fill<<<1, 32, 0, second>>>(x + 32);
    count<<<1, 32, 0, first>>>(x + 64), count<<<1, 32, 0, second>>>(x + 64);
    cudaMemcpyAsync(x + 96, pageable, 128, cudaMemcpyHostToDevice, first);
    pageable[0] = 1;
    cudaMemcpyAsync(pageable, x, 128, cudaMemcpyDeviceToHost, first);
    sink = pageable[0];
    fill<<<1, 16, 0, first>>>(both);
    both[16] = 1;
    cudaDeviceSynchronize();
    cudaMemcpyAsync(host, x, 6000, cudaMemcpyDeviceToHost, first);
    int ends[2];
    if (pipe(ends) || write(ends[1], "1234", 4) != 4 || read(ends[0], host + 1500, 4) != 4) exit(9);
    cudaLaunchHostFunc(first, look, host);
    int *data = pinned(), *flag = pinned();
    publish<<<1, 1, 0, second>>>(data, flag);
    while (!*(volatile int *)flag) {}
    sink = *data;
    fill<<<1, 32, 0, second>>>(both);
    cudaFree(x);
    sink = both[0];
}

int main(int count, char **) {
    waits = count == 1;
    cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
    cudaStreamCreate(&blocking);
    cudaEventCreate(&event);
    streams(); legacy(); memset_is_asynchronous(); staged(); result(); source(); managed_result();
    freed(); dependent(); unordered_but_right();
    return cudaDeviceSynchronize() || cudaGetLastError();
}
