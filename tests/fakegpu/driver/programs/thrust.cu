#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>

int main() {
    thrust::device_vector<int> x(6000);
    thrust::sequence(x.begin(), x.end());
    printf("%d %d\n", thrust::reduce(x.begin(), x.end()), (int)x[100]);
}
