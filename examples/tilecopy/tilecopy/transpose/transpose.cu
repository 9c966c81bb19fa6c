// A transpose, with a block for each square tile. The tensor memory accelerator (TMA) copies the
// tile into shared memory, and its swizzle spreads a column over the banks. The threads then write
// each column as a row.
#include <cuda.h>
#include <cuda_bf16.h>

#include <cuda/ptx>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#error "the transpose needs compute capability 9.0"
#endif

namespace tilecopy {

namespace ptx = cuda::ptx;

constexpr int kRowBytes = 128;   // of a tile, and the span of the swizzle
constexpr int kChunkBytes = 16;  // what the swizzle moves as one
constexpr int kChunks = kRowBytes / kChunkBytes;

template <typename T>
struct Matrix {
  T* data;
  int rows, columns;
};

template <typename T>
__global__ void transpose(const __grid_constant__ CUtensorMap x, Matrix<T> out) {
  constexpr int kSide = kRowBytes / sizeof(T), kChunk = kChunkBytes / sizeof(T);
  alignas(kChunks * kRowBytes) __shared__ T tile[kSide][kSide];
  __shared__ uint64_t arrived;

  const int across = (out.columns + kSide - 1) / kSide;
  const int top = blockIdx.x / across * kSide, left = blockIdx.x % across * kSide;
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&arrived, 1);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived,
                                   uint32_t{sizeof(tile)});
    const int32_t corner[] = {top, left};  // x's column comes first, and is a row of `out`
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &x, corner, &arrived);
  }
  __syncthreads();
  while (!ptx::mbarrier_try_wait_parity(&arrived, 0)) {
  }

  for (int i = threadIdx.x; i < kSide * kSide; i += blockDim.x) {
    const int row = i / kSide, column = i % kSide;
    if (top + row < out.rows && left + column < out.columns) {
      const int swizzled = row ^ (column % kChunks * kChunk);
      out.data[int64_t{top + row} * out.columns + left + column] = tile[column][swizzled];
    }
  }
}

}  // namespace tilecopy
