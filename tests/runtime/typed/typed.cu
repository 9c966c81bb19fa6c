// Kernels that show what a launch gave them, for the types that are not plain words.
#include "types.h"

extern "C" __global__ void small(long long* out, signed char a, __half b, unsigned char c, short d,
                                 __nv_bfloat16 e, unsigned short f) {
  const long long values[] = {a, __half_as_short(b), c, d, __bfloat16_as_short(e), f};
  for (int i = 0; i < 6; ++i) out[i] = values[i];
}

extern "C" __global__ void fields(signed char before, Batch batch, double* out) {
  const View view = batch.view;
  const double values[] = {(double)before,
                           (double)batch.tag,
                           view.data ? view.data[view.n - 1] : -1,
                           __half2float(batch.scale),
                           (double)batch.pair.low,
                           batch.pair.high,
                           __bfloat162float(batch.shift),
                           (double)batch.flag};
  for (int i = 0; i < 8; ++i) out[i] = values[i];
}

namespace shapes {
template <class T, int Count>
__global__ void fill(T* out, T value) {
  for (int i = 0; i < Count; ++i) out[i] = value;
}
}  // namespace shapes

// Copies the box at (x, y, z) to shared memory, and from there to `out` as it lies.
__device__ void copy_box(const CUtensorMap* map, int rank, char* out, int bytes, int x, int y,
                         int z) {
#if __CUDA_ARCH__ >= 900
  __shared__ alignas(1024) char box[8192];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(done) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(done), "r"(bytes)
               : "memory");
#define COPY(dimensions, coordinates)                                                        \
  asm volatile("cp.async.bulk.tensor." dimensions                                            \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " coordinates \
               "], [%2];" ::"r"(to), "l"(map), "r"(done), "r"(x), "r"(y), "r"(z) : "memory")
  if (rank == 1) COPY("1d", "{%3}");
  if (rank == 2) COPY("2d", "{%3, %4}");
  if (rank == 3) COPY("3d", "{%3, %4, %5}");
  int arrived = 0;
  for (int tries = 0; tries < 100000 && !arrived; ++tries) {  // a wrong map must not hang a test
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0;"
        "selp.s32 %0, 1, 0, p; }"
        : "=r"(arrived)
        : "r"(done)
        : "memory");
    __nanosleep(200);
  }
  for (int i = 0; arrived && i < bytes; ++i) out[i] = box[i];
#endif
}

extern "C" __global__ void box(char* out, const __grid_constant__ CUtensorMap map, int rank,
                               int bytes, int x, int y, int z) {
  copy_box(&map, rank, out, bytes, x, y, z);
}

extern "C" __global__ void first_box(char* out, const __grid_constant__ Tiles tiles, int bytes) {
  copy_box(&tiles.map, tiles.rank, out, bytes, 0, 0, 0);
}
