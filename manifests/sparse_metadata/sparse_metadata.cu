// Index tables for block-sparse attention: a thread block per group of adjacent queries.
//
// A sorted union needs no sort. Each selected KV block sets its bit in a bitmap in shared memory.
// Its place in the union is then the number of set bits before it: a scan and a population count.

#include "block.cuh"

constexpr int MAX_THREADS = 1024;

// A small batch is one long chain of instructions, and a division adds twenty to it. So each
// divisor is inverted once, while the previous kernel still runs.
struct Divisor {
  u32 value, inverse;

  __device__ explicit Divisor(u32 value) : value(value), inverse(~0u / value) {}
  __device__ u32 floor_of(u32 n) const {
    const u32 estimate = __umulhi(n, inverse);  // right, or one too small
    return estimate + (n - estimate * value >= value);
  }
  __device__ int ceiling_of(u32 n) const { return floor_of(n + value - 1); }
};

struct Group {
  int request;
  int first_query;
  int queries;  // 0 for the spare groups after the last request
  int visible;  // the tokens that its first query sees, itself included
};

// Groups are numbered request by request, so finding one is a scan over the requests' group counts.
__device__ inline Group find_group(const int* query_offsets, const int* seq_lens, int requests,
                                   int tokens, Divisor per_group, Divisor per_thread) {
  __shared__ Group found;
  const auto offset = [&](int request) { return min(max(query_offsets[request], 0), tokens); };
  const auto groups_of = [&](int request) {
    return per_group.ceiling_of(max(offset(request + 1) - offset(request), 0));
  };
  const int group_size = per_group.value, share = per_thread.ceiling_of(requests);
  const int begin = min(threadIdx.x * share, requests), end = min(begin + share, requests);
  const int first_seq_len = begin < end ? seq_lens[begin] : 0;  // early, to hide its latency
  int mine = 0;
#pragma unroll 1
  for (int request = begin; request < end; ++request) mine += groups_of(request);
  const Scan scan = block_scan(mine);

  int within = blockIdx.x - scan.before;
  if (within >= 0 && within < mine) {
    int request = begin;
    for (; within >= groups_of(request); ++request) within -= groups_of(request);
    const int first = offset(request) + within * group_size, left = offset(request + 1) - first;
    const int seq_len = max(request == begin ? first_seq_len : seq_lens[request], 0);
    found = {request, first, min(left, group_size), seq_len - left + 1};
  }
  if (threadIdx.x == 0 && blockIdx.x >= scan.total) found = {0, offset(requests), 0, 0};
  __syncthreads();
  return found;
}

// 32 KV blocks of the bitmap.
struct alignas(8) Word {
  u32 bits;
  u32 before;  // the set bits in earlier words
};

// Fills in `before`, and returns the number of set bits.
__device__ inline int count_bits(Word* bitmap, int words, Divisor per_thread) {
  const int share = per_thread.ceiling_of(words) | 1;  // odd, to spread over the banks
  const int begin = min(threadIdx.x * share, words), end = min(begin + share, words);
  u32 mine = 0;
#pragma unroll 1
  for (int w = begin; w < end; ++w) mine += __popc(bitmap[w].bits);
  Scan scan = block_scan(mine);
#pragma unroll 1
  for (int w = begin; w < end; ++w) {
    bitmap[w].before = scan.before;
    scan.before += __popc(bitmap[w].bits);
  }
  return scan.total;
}

// The block has `group_size` equal teams of threads, one for each query. Dynamic shared memory has
// a bitmap as wide as the page table, then a logical block and a mask for each possible entry.
// `lengths` is three tables end to end: the counts, the KV lengths and the groups' offsets.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    sparse_metadata(const int* selected, const int* query_offsets, const int* seq_lens,
                    const int* page_table, int* blocks, u8* masks, int* lengths, int tokens,
                    int selections, int requests, int pages, int block_size, int blocks_per_page,
                    int group_size) {
  extern __shared__ Word bitmap[];
  const int table_blocks = pages * blocks_per_page, capacity = group_size * (selections + 1);
  int* logical = reinterpret_cast<int*>(bitmap + ceil_div(table_blocks, 32));
  u32* users = reinterpret_cast<u32*>(logical + capacity);  // four masks to a word

  for (int w = threadIdx.x; w < ceil_div(table_blocks, 32); w += blockDim.x) bitmap[w] = {};
  for (int w = threadIdx.x; w < ceil_div(capacity, 4); w += blockDim.x) users[w] = 0;
  const Divisor per_group(group_size), per_thread(blockDim.x);
  const Divisor per_block(block_size), per_page(blocks_per_page);
  const int team = per_group.floor_of(blockDim.x);
  const int query = Divisor(team).floor_of(threadIdx.x), member = threadIdx.x - query * team;
  // This never returns. Without a use here, the assembler moves the divisions after the wait.
  u32 least = min(min(per_thread.inverse, per_block.inverse), per_page.inverse);
  asm volatile("" : "+r"(least));
  if (least == 0 || member < 0) return;
  wait_for_previous_kernel();
  const Group group = find_group(query_offsets, seq_lens, requests, tokens, per_group, per_thread);

  const auto blocks_within = [&](int length) {
    return min(per_block.ceiling_of(max(length, 0)), table_blocks);
  };
  const int visible = query < group.queries ? group.visible + query : 0;
  const u32 reach = blocks_within(visible);
  const int* row = selected + i64(group.first_query + query) * selections;
  const auto each_block = [&](auto visit) {
    if (reach == 0) return;
#pragma unroll 1
    for (int i = member; i < selections; i += team) {
      const u32 block = row[i];
      if (block < reach) visit(block);  // unsigned, so padding fails too
    }
    const u32 partial = per_block.floor_of(visible);  // out of reach if the query's block is full
    if (member == 0 && partial < reach) visit(partial);
  };

  each_block([&](u32 block) { atomicOr(&bitmap[block / 32].bits, 1u << block % 32); });
  __syncthreads();
  const int last_visible = group.visible + (group.queries - 1);
  const int count = count_bits(bitmap, ceil_div(blocks_within(last_visible), 32), per_thread);
  __syncthreads();
  each_block([&](u32 block) {
    const Word word = bitmap[block / 32];
    const u32 place = word.before + __popc(word.bits & ((1u << block % 32) - 1));
    const u32 byte = 8 * (place % 4);
    const u32 earlier = atomicOr(&users[place / 4], 1u << (byte + query));
    if (u8(earlier >> byte) == 0) logical[place] = block;
  });
  __syncthreads();

  const int* table = page_table + i64(group.request) * pages;
  const i64 out = i64(blockIdx.x) * capacity;
#pragma unroll 1
  for (int place = threadIdx.x; place < capacity; place += blockDim.x) {
    const u32 block = place < count ? logical[place] : 0;
    const u32 logical_page = per_page.floor_of(block);
    const int page = place < count ? table[logical_page] : -1;
    const int within = block - logical_page * blocks_per_page;
    blocks[out + place] = page < 0 ? -1 : page * blocks_per_page + within;
    masks[out + place] = page < 0 ? 0 : reinterpret_cast<const u8*>(users)[place];
  }
  if (threadIdx.x == 0) {
    int *counts = lengths, *kv_lens = counts + gridDim.x, *group_offsets = kv_lens + gridDim.x;
    const int in_last = count ? min(block_size, last_visible - logical[count - 1] * block_size) : 0;
    counts[blockIdx.x] = count;
    kv_lens[blockIdx.x] = max(count - 1, 0) * block_size + in_last;
    group_offsets[blockIdx.x] = group.first_query;
    if (blockIdx.x == gridDim.x - 1) group_offsets[gridDim.x] = group.first_query + group.queries;
  }
}
