// Kernels that show how they were launched.
#include <cooperative_groups.h>

namespace cg = cooperative_groups;

// Each block writes a row: its cluster's sides, the input of the next block in its cluster as read
// from the end of that block's shared memory, and the sum of all inputs if the launch is cooperative.
__device__ void report(const int* in, int* out, int words) {
  extern __shared__ int staged[];
  const cg::grid_group grid = cg::this_grid();
  int* row = out + 5 * grid.block_rank();
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cg::cluster_group cluster = cg::this_cluster();
  staged[words - 1] = __ldcg(in + grid.block_rank());
  cluster.sync();
  const int next = (cluster.block_rank() + 1) % cluster.num_blocks();
  const dim3 sides = cluster.dim_blocks();
  row[0] = sides.x, row[1] = sides.y, row[2] = sides.z;
  row[3] = cluster.map_shared_rank(staged, next)[words - 1];
  cluster.sync();
#endif
  int sum = -1;
  if (grid.is_valid()) {
    grid.sync();
    sum = 0;
    for (int block = 0; block < grid.num_blocks(); ++block) sum += __ldcg(out + 5 * block + 3);
  }
  row[4] = sum;
}

#if __CUDA_ARCH__ >= 900
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#else
#define CLUSTER(blocks)
#endif

extern "C" __global__ void any(const int* in, int* out, int words) { report(in, out, words); }

extern "C" __global__ void CLUSTER(2) pairs(const int* in, int* out, int words) {
  report(in, out, words);
}

extern "C" __global__ void CLUSTER(16) sixteens(const int* in, int* out, int words) {
  report(in, out, words);
}

extern "C" __global__ void idle() {}

// Lets the next kernel start, and notes whether that one answers within about 50 ms.
extern "C" __global__ void listen(int* flags) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  volatile int* answer = flags;
  for (const long long start = clock64(); !*answer && clock64() - start < 100000000;) {
  }
  flags[1] = *answer;
}

extern "C" __global__ void answer(int* flags) { atomicExch(flags, 1); }
