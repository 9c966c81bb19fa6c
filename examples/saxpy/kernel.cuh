#pragma once
#include <cuda_runtime_api.h>

// y += a * x
cudaError_t launch_saxpy(float a, const float* x, float* y, long n, cudaStream_t stream);
