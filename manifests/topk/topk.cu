// The k largest numbers of each row, sorted, in one launch and little more than one read.
//
// Cut a row into segments of adjacent columns. Its k largest numbers lie in the k segments with the
// largest maxima, and none is below the least of those maxima. So:
//   1. Stream the row and keep each segment's maximum in shared memory. Nothing here depends on the
//      data, so it runs at the speed of memory. A cluster of blocks can share the row: they all
//      write to the first block's shared memory, which is why no workspace is needed.
//   2. Find a threshold that about k maxima reach.
//   3. Read those segments again and keep the numbers that reach it: usually just over k.
//   4. Sort them.
// What is compared is an item: a number's key above its inverted column. Items are distinct, so
// ties go to the lower column, and the result is the same however the work is split.

#include "floats.cuh"
#include "select.cuh"

constexpr int MAX_THREADS = 1024;
constexpr int STREAM_LOADS = 8;  // vectors in flight per thread in step 1
constexpr int GATHER_LOADS = 4;  // and in step 3, where a word has a bit for each of their numbers

#if __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __cluster_dims__(blocks)
constexpr bool HAS_CLUSTERS = true;
#else
#define CLUSTER_OF(blocks)
constexpr bool HAS_CLUSTERS = false;
#endif

// Dynamic shared memory. The host sizes it in kernelpkg/ops/topk_plan.py.
struct Scratch {
  u32* histogram;   // BINS_PER_THREAD per thread
  u64* candidates;  // `capacity` items
  u16* chosen;      // `capacity` segment numbers
  u32* maxima;      // a word per segment; the sort reuses it for `capacity` items

  __device__ explicit Scratch(int capacity) {
    extern __shared__ uint4 memory[];
    histogram = reinterpret_cast<u32*>(memory);
    candidates = reinterpret_cast<u64*>(histogram + BINS_PER_THREAD * blockDim.x);
    chosen = reinterpret_cast<u16*>(candidates + capacity);
    maxima = reinterpret_cast<u32*>(chosen + capacity);
  }
};

// A row is whole 16-byte vectors, 2^segment_shift of them to a segment, between two ragged ends.
// The few numbers in the ends belong to no segment and are always looked at.
template <class F>
struct Row {
  const typename F::Bits* numbers;
  int columns, segment_shift, head, vectors;

  __device__ Row(const typename F::Bits* numbers, int columns, int segment_shift)
      : numbers(numbers), columns(columns), segment_shift(segment_shift) {
    head = min(columns, int(-reinterpret_cast<u64>(numbers) % sizeof(uint4) / sizeof(*numbers)));
    vectors = (columns - head) / F::PER_VECTOR;
  }
  __device__ int segments() const { return (vectors + (1 << segment_shift) - 1) >> segment_shift; }
  __device__ int column_of(int vector) const { return head + vector * F::PER_VECTOR; }
  __device__ const uint4* vector_at(int vector) const {
    return reinterpret_cast<const uint4*>(numbers + head) + vector;
  }
};

// Step 1, for thread number `thread` of the `threads` that share the row. It leaves a word of one
// or two numbers for each segment, and further arithmetic to the next step, which has less to do.
template <class F>
__device__ inline void find_maxima(const Row<F>& row, int thread, int threads, u32* maxima) {
  const int lanes = 1 << row.segment_shift;
  const int stores_below = (thread & (lanes - 1)) == 0 ? row.vectors : 0;
  u32* to = maxima + (thread >> row.segment_shift);
  for (int first = thread; first - lane_id() < row.vectors; first += STREAM_LOADS * threads) {
    uint4 loaded[STREAM_LOADS];
    u32 words[STREAM_LOADS];
    // Past the end, the last vector stands in: it is in the only segment that can be short.
#pragma unroll
    for (int i = 0; i < STREAM_LOADS; ++i) {
      loaded[i] = load_once(row.vector_at(min(first + i * threads, row.vectors - 1)));
    }
#pragma unroll
    for (int i = 0; i < STREAM_LOADS; ++i) {
      words[i] = F::max(F::max(loaded[i].x, loaded[i].y), F::max(loaded[i].z, loaded[i].w));
    }
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
      for (u32& word : words) word = F::max(word, __shfl_xor_sync(ALL_LANES, word, step));
    }
#pragma unroll
    for (int i = 0; i < STREAM_LOADS; ++i, to += threads >> row.segment_shift) {
      if (first + i * threads < stores_below) *to = words[i];
    }
  }
}

// Steps 2 to 4, by one block. Not inlined, so that it is compiled once for all cluster sizes.
template <class F>
__device__ __noinline__ void select_from_maxima(const Row<F> row, int k, int capacity,
                                                typename F::Bits* values, i64* indices) {
  __shared__ u32 least_key, greatest_key, chosen_count, candidate_count;
  const Scratch scratch(capacity);
  const int segments = row.segments();
  const int enough = k + k / 4 + 16;  // a threshold may pass this many; `capacity` is no smaller
  const int column_bits = bit_width(row.columns + WARP * F::PER_VECTOR);
  const u32 column_mask = (1u << column_bits) - 1;
  const auto item_of = [&](u32 key, int column) {
    return u64(key) << column_bits | (column_mask - column);
  };

  const int end_column = threadIdx.x + (threadIdx.x < row.head ? 0 : row.vectors * F::PER_VECTOR);
  const u32 end_key = end_column < row.columns ? F::key(row.numbers[end_column]) : 0;

  if (threadIdx.x == 0) least_key = ~0u, greatest_key = chosen_count = candidate_count = 0;
  __syncthreads();  // for the maxima too
  u32 least = ~0u, greatest = end_key;
#pragma unroll 2
  for (int s = threadIdx.x; s < segments; s += blockDim.x) {
    const u32 word = scratch.maxima[s];
    const u32 key = scratch.maxima[s] = F::key(F::WIDTH == 16 ? F::max(word, word >> 16) : word);
    least = min(least, key);
    greatest = max(greatest, key);
  }
  least = __reduce_min_sync(ALL_LANES, least);
  greatest = __reduce_max_sync(ALL_LANES, greatest);
  if (lane_id() == 0) atomicMin(&least_key, least), atomicMax(&greatest_key, greatest);
  __syncthreads();
  const u64 ceiling = item_of(greatest_key, 0);

  // A segment stands at its last column, so its best number is at least as large an item.
  const int length = F::PER_VECTOR << row.segment_shift;
  const auto segment_item = [&](int s) {
    return item_of(scratch.maxima[s], row.head + length - 1 + s * length);
  };
  const auto each_segment = [&](auto visit) {
#pragma unroll 2
    for (int s = threadIdx.x; s < segments; s += blockDim.x) visit(segment_item(s));
  };
  u64 threshold = 0;
  if (segments >= k) {
    const Bins bins(item_of(least_key, column_mask), ceiling);
    threshold = find_threshold(each_segment, bins, k, enough, scratch.histogram);
  }
  for (int s = threadIdx.x; s < segments; s += blockDim.x) {
    if (segment_item(s) >= threshold) scratch.chosen[atomicAdd(&chosen_count, 1)] = s;
  }
  __syncthreads();

  const int chosen_vectors = chosen_count << row.segment_shift;
  // Visits at least those numbers that reach the threshold.
  const auto each_number = [&](auto visit) {
    const float floor = F::widen(F::bits_of(max(u32(threshold >> column_bits), 1u)));
    if (end_key) visit(item_of(end_key, end_column));
    for (int first = threadIdx.x; first < chosen_vectors; first += GATHER_LOADS * blockDim.x) {
      int vector[GATHER_LOADS];
      uint4 loaded[GATHER_LOADS];
#pragma unroll
      for (int i = 0; i < GATHER_LOADS; ++i) {
        const int at = first + i * blockDim.x, within = at & ((1 << row.segment_shift) - 1);
        vector[i] = at < chosen_vectors
                        ? scratch.chosen[at >> row.segment_shift] << row.segment_shift | within
                        : row.vectors;
        if (vector[i] < row.vectors) loaded[i] = __ldg(row.vector_at(vector[i]));
      }
      u32 passed = 0;  // a bit for each number; a NaN on either side passes
#pragma unroll
      for (int i = 0; i < GATHER_LOADS; ++i) {
        if (vector[i] >= row.vectors) continue;
#pragma unroll
        for (int j = 0; j < F::PER_VECTOR; ++j) {
          const float number = F::widen(F::element(loaded[i], j));
          if (!(number < floor)) passed |= 1u << (i * F::PER_VECTOR + j);
        }
      }
      // Few pass, so one loop that takes them from L1 keeps more lanes busy than a branch for each.
      for (; passed; passed &= passed - 1) {
        const u32 bit = __ffs(passed) - 1;
        int its_vector = vector[0];
#pragma unroll
        for (int i = 1; i < GATHER_LOADS; ++i) {
          if (bit >= i * F::PER_VECTOR) its_vector = vector[i];
        }
        const int column = row.column_of(its_vector) + bit % F::PER_VECTOR;
        visit(item_of(F::key(__ldg(row.numbers + column)), column));
      }
    }
  };
  // The candidates overflow when large numbers sit together, as in a sorted or constant row. A
  // threshold over the numbers themselves then makes them fit on the second round.
  int count;
  while (true) {
    each_number([&](u64 item) {
      if (item < threshold) return;
      const u32 slot = atomicAdd(&candidate_count, 1);
      if (slot < capacity) scratch.candidates[slot] = item;
    });
    __syncthreads();
    count = candidate_count;
    if (count <= capacity) break;
    threshold = find_threshold(each_number, Bins(threshold, ceiling), k, enough, scratch.histogram);
    if (threadIdx.x == 0) candidate_count = 0;
    __syncthreads();
  }

  emit_sorted(scratch.candidates, count, Bins(threshold, ceiling), k, scratch.histogram,
              reinterpret_cast<u64*>(scratch.maxima), [&](int rank, u64 item) {
                const int column = column_mask - (item & column_mask);
                const u32 key = item >> column_bits;
                values[rank] = F::is_one_number(key) ? F::bits_of(key) : row.numbers[column];
                indices[rank] = column;
              });
}

// BLOCKS blocks share each row. On a GPU without clusters the first does it all.
template <class F, int BLOCKS>
__device__ inline void top_k(const typename F::Bits* x, typename F::Bits* values, i64* indices,
                             i64 row_stride, int columns, int k, int capacity, int segment_shift) {
  const i64 row_number = blockIdx.x / BLOCKS;
  const int part = blockIdx.x % BLOCKS;
  const Row<F> row(x + row_number * row_stride, columns, segment_shift);
  u32* maxima = Scratch(capacity).maxima;
  if constexpr (HAS_CLUSTERS && BLOCKS > 1) {
    // The first block must have started before another writes to its shared memory.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    asm("mapa.u64 %0, %0, 0;" : "+l"(maxima));
    find_maxima(row, part * blockDim.x + threadIdx.x, BLOCKS * blockDim.x, maxima);
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  } else if (part == 0) {
    find_maxima(row, threadIdx.x, blockDim.x, maxima);
  }
  if (part == 0) {
    select_from_maxima(row, k, capacity, values + row_number * k, indices + row_number * k);
  }
}

#define TOP_K(name, F, BLOCKS, cluster)                                                            \
  extern "C" __global__ void cluster __launch_bounds__(MAX_THREADS)                                \
      name(const F::Bits* x, F::Bits* values, i64* indices, i64 row_stride, int columns, int k,    \
           int capacity, int segment_shift) {                                                      \
    top_k<F, BLOCKS>(x, values, indices, row_stride, columns, k, capacity, segment_shift);         \
  }

#define TOP_K_FORMAT(prefix, F)           \
  TOP_K(prefix##_x1, F, 1, )              \
  TOP_K(prefix##_x2, F, 2, CLUSTER_OF(2)) \
  TOP_K(prefix##_x4, F, 4, CLUSTER_OF(4)) \
  TOP_K(prefix##_x8, F, 8, CLUSTER_OF(8))

TOP_K_FORMAT(topk_f32, F32)
TOP_K_FORMAT(topk_f16, F16)
TOP_K_FORMAT(topk_bf16, BF16)
