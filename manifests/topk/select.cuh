// Selection and sorting of distinct 64-bit items by one block.
//
// Both rest on a histogram whose bins span just the range that the items occupy. Real scores crowd
// into a few exponents, where a radix pass over fixed bits learns little; here one pass often does.
//
// `Items` is a callable that hands each item, once per block, to the visitor that it is given.
#pragma once

#include "block.cuh"

constexpr int BINS_PER_THREAD = 4;  // one uint4
constexpr u32 CROWDED_BIN = 128;    // the most to rank by counting, which is quadratic

// Equal bins over [low, high], the largest items first. The block's size is a power of two.
struct Bins {
  u64 low, high;
  int shift;

  __device__ Bins(u64 low, u64 high) : low(low), high(high) {
    const int bin_bits = bit_width(BINS_PER_THREAD * blockDim.x - 1);
    shift = max(0, 64 - __clzll(high - low) - bin_bits);
  }
  __device__ bool hold(u64 item) const { return high - item <= high - low; }
  __device__ u32 of(u64 item) const { return (high - item) >> shift; }
  __device__ Bins inside(u32 bin) const {
    const u64 top = high - (u64(bin) << shift);
    return Bins(top - min(top - low, (1ull << shift) - 1), top);
  }
};

// This thread's bins: bin i has the ranks from edge[i] up to edge[i + 1].
struct Ranks {
  u32 edge[BINS_PER_THREAD + 1];
};

template <class Items>
__device__ inline Ranks count_into_bins(Items items, Bins bins, u32* histogram) {
  uint4& mine = reinterpret_cast<uint4*>(histogram)[threadIdx.x];
  mine = {};
  __syncthreads();
  items([&](u64 item) {
    if (bins.hold(item)) atomicAdd(&histogram[bins.of(item)], 1);
  });
  __syncthreads();
  const uint4 n = mine;
  const u32 at = block_scan(n.x + n.y + n.z + n.w).before;
  return {{at, at + n.x, at + n.x + n.y, at + n.x + n.y + n.z, at + n.x + n.y + n.z + n.w}};
}

// A threshold that between `fewest` and `most` items reach. At least `fewest` lie in `bins`, and
// none above. Each round looks inside the bin where the count crosses `fewest`.
template <class Items>
__device__ inline u64 find_threshold(Items items, Bins bins, u32 fewest, u32 most, u32* histogram) {
  __shared__ struct { u32 bin, before, through; } crossing;
  for (u32 above = 0;; above = crossing.before) {
    const Ranks ranks = count_into_bins(items, bins, histogram);
#pragma unroll
    for (u32 i = 0; i < BINS_PER_THREAD; ++i) {
      const u32 before = above + ranks.edge[i], through = above + ranks.edge[i + 1];
      if (before < fewest && fewest <= through) {
        crossing = {BINS_PER_THREAD * threadIdx.x + i, before, through};
      }
    }
    __syncthreads();
    bins = bins.inside(crossing.bin);
    if (crossing.through <= most) return bins.low;
  }
}

// Sorts in place, largest first. `items` has room for the next power of two, and none is zero.
__device__ inline void bitonic_sort(u64* items, int count) {
  const int padded = 1 << bit_width(count - 1);
  for (int i = count + threadIdx.x; i < padded; i += blockDim.x) items[i] = 0;
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += blockDim.x) {
        const int i = 2 * pair - (pair & (gap - 1));
        const u64 a = items[i], b = items[i + gap];
        if ((a < b) == ((i & run) == 0)) items[i] = b, items[i + gap] = a;
      }
      __syncthreads();
    }
  }
}

// Calls emit(rank, item) for the k largest of `items`, which all lie in `bins`. The items are dealt
// into their bins in `spare`, and each then counts the larger ones in its own.
template <class Emit>
__device__ inline void emit_sorted(u64* items, int count, Bins bins, int k, u32* histogram,
                                   u64* spare, Emit emit) {
  const auto each_item = [&](auto visit) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) visit(items[i]);
  };
  const Ranks ranks = count_into_bins(each_item, bins, histogram);
  bool crowded = false;
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; ++i) {
    histogram[BINS_PER_THREAD * threadIdx.x + i] = ranks.edge[i];
    crowded |= ranks.edge[i + 1] - ranks.edge[i] > CROWDED_BIN;
  }
  if (__syncthreads_or(crowded)) {
    bitonic_sort(items, count);
    for (int rank = threadIdx.x; rank < k; rank += blockDim.x) emit(rank, items[rank]);
    return;
  }
  // Dealing moves each bin's entry in the histogram from its start to its end.
  each_item([&](u64 item) { spare[atomicAdd(&histogram[bins.of(item)], 1)] = item; });
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const u64 item = spare[i];
    const u32 bin = bins.of(item);
    const int start = bin ? histogram[bin - 1] : 0, end = histogram[bin];
    if (start >= k) break;
    int rank = start;
#pragma unroll 2
    for (int other = start; other < end; ++other) rank += spare[other] > item;
    if (rank < k) emit(rank, item);
  }
}
