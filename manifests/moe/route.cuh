// Routing: a warp per token, with the token's scores in registers and no block-wide barrier.
//
// The k-th largest of the 32 lanes' maxima is a threshold that few experts beyond the best k reach.
// Those few are ranked against each other, which is much less work than k rounds over all experts.
#pragma once

#include "floats.cuh"

constexpr int ROUTE_WARPS = 4;  // tokens per block

struct Routing {
  const void* logits;
  const void* bias;  // may be null
  float* weights;
  int* chosen;
  int logits_format, bias_format, tokens, experts, k, groups, top_groups;
  bool sigmoid, renormalize;
  float scale;
};

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }
__device__ inline u32 key_of(float value) { return F32::key(__float_as_uint(value)); }
__device__ inline float value_of(u32 key) { return F32::widen(F32::bits_of(key)); }

// A lane holds experts lane, lane + 32 and so on.
__device__ inline int expert_at(int i) { return i * WARP + lane_id(); }

template <int N>
__device__ inline void load_experts(float (&to)[N], const void* from, int format, i64 start,
                                    int experts) {
  with_format(format, [&](auto f) {
    using F = decltype(f);
    const auto* row = static_cast<const typename F::Bits*>(from) + start;
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = F::widen(row[min(expert_at(i), experts - 1)]);
  });
}

// Adds in the order that torch's softmax does, so that the two round alike.
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <int N>
__device__ inline void softmax(float (&scores)[N], const float (&logits)[N], int experts) {
  float peak = minus_infinity(), sum = 0;
#pragma unroll
  for (const float logit : logits) peak = fmaxf(peak, logit);
  peak = value_of(__reduce_max_sync(ALL_LANES, key_of(peak)));
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scores[i] = expert_at(i) < experts ? expf(logits[i] - peak) : 0;
    sum += scores[i];
  }
  sum = warp_sum(sum);
#pragma unroll
  for (float& score : scores) score /= sum;
}

// Zeroes the keys of experts outside the best groups. A group counts for its best key or, with a
// bias, for the sum of its best two. `staged` is this warp's, with room for 33 N keys.
template <int N>
__device__ inline void keep_best_groups(u32 (&keys)[N], const Routing& r, u32* staged) {
  const auto spread = [](int expert) { return expert + expert / WARP; };  // over the banks
#pragma unroll
  for (int i = 0; i < N; ++i) staged[spread(expert_at(i))] = keys[i];
  __syncwarp();

  // Each group gets a team of 2^team_shift lanes, and each lane a run of the group's experts.
  const int size = u32(r.experts) / r.groups, team_shift = 5 - bit_width(r.groups - 1);
  const int group = lane_id() >> team_shift, member = lane_id() - (group << team_shift);
  const int run = ((size - 1) >> team_shift) + 1;
  const int end = group < r.groups ? min(size, (member + 1) * run) : 0;
  u32 best = 0, second = 0;
#pragma unroll 8
  for (int i = member * run; i < end; ++i) {
    const u32 key = staged[spread(group * size + i)];
    second = max(second, min(best, key));
    best = max(best, key);
  }
  for (int step = 1; step < 1 << team_shift; step *= 2) {
    const u32 other_best = __shfl_xor_sync(ALL_LANES, best, step);
    second = max(max(second, __shfl_xor_sync(ALL_LANES, second, step)), min(best, other_best));
    best = max(best, other_best);
  }
  const u32 worth = r.bias && size > 1 ? key_of(value_of(best) + value_of(second)) : best;

  int ahead = 0;
#pragma unroll 8
  for (int other = 0; other < r.groups; ++other) {
    const u32 rival = __shfl_sync(ALL_LANES, worth, other << team_shift);
    ahead += rival > worth || (rival == worth && other < group);
  }
  const u32 kept = __ballot_sync(ALL_LANES, ahead < r.top_groups);
  const float reciprocal = __fdividef(1, size);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const u32 its_group = (expert_at(i) + 0.5f) * reciprocal;  // the half absorbs any rounding
    if (!(kept >> (its_group << team_shift) % WARP & 1)) keys[i] = 0;
  }
  __syncwarp();
}

// Routes among up to 32 N experts.
template <int N>
__device__ inline void route(const Routing r) {
  __shared__ struct {
    u64 candidates[N * WARP];  // a key above its inverted expert, so that ties go to the lower one
    float scores[N * WARP];
    int winners[WARP];
  } scratch[ROUTE_WARPS];
  auto& mine = scratch[warp_id()];
  const i64 token = i64(blockIdx.x) * ROUTE_WARPS + warp_id();
  wait_for_previous_kernel();
  if (token >= r.tokens) return;

  float logits[N], bias[N], scores[N];
  load_experts(logits, r.logits, r.logits_format, token * r.experts, r.experts);
  if (r.bias) load_experts(bias, r.bias, r.bias_format, 0, r.experts);
  if (r.sigmoid) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = 1 / (1 + expf(-logits[i]));
  } else {
    softmax(scores, logits, r.experts);
  }

  // Without a bias the logits order the experts as the scores do, and rounding cannot tie them.
  u32 keys[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    keys[i] = expert_at(i) < r.experts ? key_of(r.bias ? scores[i] + bias[i] : logits[i]) : 0;
    mine.scores[expert_at(i)] = scores[i];
  }
  if (r.top_groups < r.groups) keep_best_groups(keys, r, reinterpret_cast<u32*>(mine.candidates));

  // Lanes that tie leave together, which can only lower the threshold.
  u32 lane_best = 0, threshold = 0;
#pragma unroll
  for (const u32 key : keys) lane_best = max(lane_best, key);
  for (int round = 0; round < r.k; ++round) {
    threshold = __reduce_max_sync(ALL_LANES, lane_best);
    if (lane_best == threshold) lane_best = 0;
  }

  int count = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool passes = keys[i] >= max(threshold, 1u);
    const u32 passing = __ballot_sync(ALL_LANES, passes);
    const int slot = count + __popc(passing & lanes_below());
    if (passes) mine.candidates[slot] = u64(keys[i]) << 32 | ~u32(expert_at(i));
    count += __popc(passing);
  }
  __syncwarp();
  for (int i = lane_id(); i < count; i += WARP) {
    const u64 candidate = mine.candidates[i];
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < count; ++other) rank += mine.candidates[other] > candidate;
    if (rank < r.k) mine.winners[rank] = ~u32(candidate);
  }
  __syncwarp();

  const bool writes = lane_id() < r.k;
  const int expert = writes ? mine.winners[lane_id()] : 0;
  float weight = writes ? mine.scores[expert] : 0;
  if (r.renormalize) {
    const float sum = warp_sum(weight);
    if (writes && sum != 0) weight /= sum;
  }
  if (writes) {
    r.weights[token * r.k + lane_id()] = weight * r.scale;
    r.chosen[token * r.k + lane_id()] = expert;
  }
}
