// Kernels that show what a launch gave them.

extern "C" __global__ void echo(long long* out, const long long* maybe, bool flag, int a, double b,
                                unsigned c, float d, long long e, unsigned long long f) {
  const long long values[] = {maybe ? *maybe : -1, flag, a, (long long)(4 * b),
                              c, (long long)(4 * d), e, (long long)f};
  for (int i = 0; i < 8; ++i) out[i] = values[i];
}

extern "C" __global__ void dimensions(long long* out) {
  const unsigned sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
  for (int i = 0; i < 6; ++i) out[i] = sizes[i];
}

extern "C" __global__ __launch_bounds__(256) void reverse(const float* x, float* y, int n) {
  extern __shared__ float staged[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = staged[n - 1 - i];
}

extern "C" __global__ void add(const float* x, float* y, float amount, long long n) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const long long i = threadIdx.x + (long long)blockDim.x * blockIdx.x;
  if (i < n) y[i] = x[i] + amount;
}

extern "C" __global__ void nothing() {}
