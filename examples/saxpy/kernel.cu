#include "kernel.cuh"

namespace {

constexpr int kThreads = 256;

__global__ void saxpy(float a, const float* x, float* y, long n) {
  const long index = threadIdx.x + static_cast<long>(kThreads) * blockIdx.x;
  if (index < n) y[index] += a * x[index];
}

}  // namespace

cudaError_t launch_saxpy(float a, const float* x, float* y, long n, cudaStream_t stream) {
  if (n > 0) saxpy<<<(n + kThreads - 1) / kThreads, kThreads, 0, stream>>>(a, x, y, n);
  return cudaGetLastError();
}
