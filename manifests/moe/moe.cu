// A mixture-of-experts layer, less its matrix products: route, sort, scatter and combine.
//
// A token's choice of an expert is an assignment, and its row among the sorted tokens is its slot.
// Scatter and combine both walk the tokens, not the slots, so that every row crosses memory once.

#include "floats.cuh"
#include "route.cuh"

constexpr int MAX_EXPERTS = 512;
constexpr int SORT_THREADS = 1024;  // at least one for each expert, and one for the dropped
constexpr int MOVE_THREADS = 256;
constexpr int LOADS = 8;  // in flight per thread

#define ROUTE(EXPERTS)                                                                            \
  extern "C" __global__ void __launch_bounds__(ROUTE_WARPS * WARP) route_##EXPERTS(               \
      const void* logits, const void* bias, float* weights, int* chosen, int logits_format,       \
      int bias_format, int tokens, int experts, int k, int groups, int top_groups, bool sigmoid,  \
      bool renormalize, float scale) {                                                            \
    route<EXPERTS / WARP>({logits, bias, weights, chosen, logits_format, bias_format, tokens,     \
                           experts, k, groups, top_groups, sigmoid, renormalize, scale});         \
  }

ROUTE(64)
ROUTE(128)
ROUTE(256)
ROUTE(384)
ROUTE(512)

// A stable counting sort of the assignments, in which each block places one chunk. Every block
// counts all the assignments for itself: they are few and sit in L2, and so no block waits for
// another and no workspace is needed. Those to no valid expert come last; their slot is inverted.
extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    sort_assignments(const int* __restrict__ chosen, int* __restrict__ slots,
                     int* __restrict__ offsets, int assignments, int experts, int chunk) {
  __shared__ u32 cursor[MAX_EXPERTS + 1];  // first, the assignments before this chunk
  __shared__ u32 later[MAX_EXPERTS + 1];   // and the others
  const int begin = blockIdx.x * chunk, end = min(begin + chunk, assignments);
  const auto bucket_at = [&](int i) { return min(u32(chosen[i]), u32(experts)); };
  const bool has_bucket = threadIdx.x <= experts;

  if (has_bucket) cursor[threadIdx.x] = later[threadIdx.x] = 0;
  __syncthreads();
  for (int first = threadIdx.x; first < assignments; first += LOADS * SORT_THREADS) {
    u32 buckets[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      buckets[i] = bucket_at(min(first + i * SORT_THREADS, assignments - 1));
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int at = first + i * SORT_THREADS;
      if (at < assignments) atomicAdd(&(at < begin ? cursor : later)[buckets[i]], 1);
    }
  }
  __syncthreads();
  const u32 offset = block_scan(has_bucket ? cursor[threadIdx.x] + later[threadIdx.x] : 0).before;
  if (has_bucket) {
    cursor[threadIdx.x] += offset;
    if (blockIdx.x == 0) offsets[threadIdx.x] = offset;
  }

  // Warps take their slots in turn, and lanes with the same expert in lane order.
  for (int first = begin; first < end; first += SORT_THREADS) {
    const int at = first + threadIdx.x;
    const u32 bucket = at < end ? bucket_at(at) : ~0u;
    const u32 peers = __match_any_sync(ALL_LANES, bucket);
    const int place = __popc(peers & lanes_below());
    u32 start = 0;
    for (int turn = 0; turn < ceil_div(min(end - first, SORT_THREADS), WARP); ++turn) {
      __syncthreads();
      if (turn == warp_id() && at < end && place == 0) {
        start = cursor[bucket];
        cursor[bucket] = start + __popc(peers);
      }
    }
    const int slot = __shfl_sync(ALL_LANES, start, __ffs(peers) - 1) + place;
    if (at < end) slots[at] = bucket < experts ? slot : ~slot;
  }
}

// The two kernels below give a thread one 16-byte vector of one token.
struct Place {
  i64 token;
  int vector;

  __device__ explicit Place(int row_vectors) {
    const u32 blocks_per_row = ceil_div(row_vectors, blockDim.x);
    token = blockIdx.x / blocks_per_row;
    vector = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x;
  }
};

extern "C" __global__ void __launch_bounds__(MOVE_THREADS)
    scatter_tokens(const uint4* __restrict__ x, const int* __restrict__ slots,
                   uint4* __restrict__ sorted, int row_vectors, int k) {
  const auto [token, vector] = Place(row_vectors);
  if (vector >= row_vectors) return;
  const uint4 loaded = load_once(x + token * row_vectors + vector);
#pragma unroll 4
  for (int choice = 0; choice < k; ++choice) {
    const int slot = slots[token * k + choice];
    sorted[i64(slot < 0 ? ~slot : slot) * row_vectors + vector] = loaded;
  }
}

// Sums in float32, in the order of the choices. A slot outside `sorted` adds nothing.
template <class F>
__device__ inline void combine(const uint4* __restrict__ sorted, const int* __restrict__ slots,
                               const float* __restrict__ weights, uint4* __restrict__ out,
                               int rows, int row_vectors, int k) {
  constexpr int BATCH = 4;
  const auto [token, vector] = Place(row_vectors);
  if (vector >= row_vectors) return;
  float sums[F::PER_VECTOR] = {};
  for (int first = 0; first < k; first += BATCH) {
    u32 slot[BATCH];
    uint4 loaded[BATCH] = {};
    float weight[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) slot[i] = first + i < k ? slots[token * k + first + i] : -1;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (slot[i] >= rows) continue;
      loaded[i] = load_once(sorted + i64(slot[i]) * row_vectors + vector);
      weight[i] = weights[token * k + first + i];
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
#pragma unroll
      for (int j = 0; j < F::PER_VECTOR; ++j) {
        sums[j] = fmaf(weight[i], F::widen(F::element(loaded[i], j)), sums[j]);
      }
    }
  }
  constexpr int PER_WORD = F::PER_VECTOR / 4;
  out[token * row_vectors + vector] = {F::pack(sums), F::pack(sums + PER_WORD),
                                       F::pack(sums + 2 * PER_WORD), F::pack(sums + 3 * PER_WORD)};
}

#define COMBINE(name, F)                                                                          \
  extern "C" __global__ void __launch_bounds__(MOVE_THREADS)                                      \
      name(const uint4* sorted, const int* slots, const float* weights, uint4* out, int rows,     \
           int row_vectors, int k) {                                                              \
    combine<F>(sorted, slots, weights, out, rows, row_vectors, k);                                \
  }

COMBINE(combine_f32, F32)
COMBINE(combine_f16, F16)
COMBINE(combine_bf16, BF16)
