#include "factor.cuh"

// y = kFactor * x + OFFSET, one element per thread.
extern "C" __global__ void scale(const float* x, float* y, int n) {
  const int index = threadIdx.x + blockDim.x * blockIdx.x;
  if (index >= n) return;
  y[index] = kFactor * x[index] + OFFSET;
}
