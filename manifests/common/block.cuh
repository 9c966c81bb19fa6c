// Integer types and block-wide primitives. NVRTC has no standard headers, so nothing is included.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Blocks are one-dimensional and made of whole warps.
__device__ inline int lane_id() { return threadIdx.x % WARP; }
__device__ inline int warp_id() { return threadIdx.x / WARP; }
__device__ inline u32 lanes_below() { return (1u << lane_id()) - 1; }

__device__ inline int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
__device__ inline int bit_width(u32 value) { return 32 - __clz(value); }

// Reads 16 bytes that this block will not want again, so they should not displace others from L1.
__device__ inline uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// For a kernel that hides its launch by overlapping the previous one: waits until that one has
// ended, and lets the next start. Such a kernel uses neither __restrict__ nor load_once, because a
// load from memory that is declared constant may be moved above the wait.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Scan {
  u32 before;  // the sum over the threads before this one
  u32 total;
};

// Every thread must call this, and two calls need a barrier between them.
__device__ inline Scan block_scan(u32 value) {
  __shared__ u32 warp_totals[WARP];
  u32 through = value;
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane_id() >= step) through += earlier;
  }
  if (lane_id() == WARP - 1) warp_totals[warp_id()] = through;
  __syncthreads();
  const u32 sum = lane_id() < blockDim.x / WARP ? warp_totals[lane_id()] : 0;
  const u32 earlier_warps = __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? sum : 0);
  return {earlier_warps + through - value, __reduce_add_sync(ALL_LANES, sum)};
}
