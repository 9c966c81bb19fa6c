// The three floating-point formats, handled as bits so that no toolkit header is needed.
#pragma once

#include "block.cuh"

template <class Storage, u32 INFINITY_BITS>
struct Format {
  using Bits = Storage;
  static constexpr int WIDTH = 8 * sizeof(Bits);
  static constexpr int PER_VECTOR = sizeof(uint4) / sizeof(Bits);
  static constexpr u32 SIGN = 1u << (WIDTH - 1);

  // An integer above zero that orders as the number does. The two zeros are equal, and so are all
  // NaNs, which rank above infinity as they do in torch.
  __device__ static u32 key(u32 bits) {
    const u32 magnitude = bits & (SIGN - 1);
    if (magnitude > INFINITY_BITS) return SIGN + INFINITY_BITS + 1;
    return bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
  }

  // The bits of a number that has this key. A key outside the numbers' range gives a NaN.
  __device__ static u32 bits_of(u32 key) { return key >= SIGN ? key - SIGN : SIGN | (SIGN - key); }

  // False for the keys that the zeros and the NaNs share.
  __device__ static bool is_one_number(u32 key) {
    return key != SIGN && key <= SIGN + INFINITY_BITS;
  }

  // The i-th number of a vector.
  __device__ static u32 element(const uint4& v, int i) {
    const u32 words[] = {v.x, v.y, v.z, v.w};
    return Bits(words[i * WIDTH / 32] >> (i * WIDTH % 32));
  }
};

// Each format adds: `max` of two words, number by number, in which NaN wins; `widen`, from bits to
// float; and `pack`, which rounds as many floats as fill a word.

struct F32 : Format<u32, 0x7f800000> {
  __device__ static u32 max(u32 a, u32 b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(widen(a)), "f"(widen(b)));
    return __float_as_uint(larger);
  }
  __device__ static float widen(u32 bits) { return __uint_as_float(bits); }
  __device__ static u32 pack(const float* from) { return __float_as_uint(from[0]); }
};

struct F16 : Format<u16, 0x7c00> {
  __device__ static u32 max(u32 a, u32 b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  __device__ static float widen(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
  __device__ static u32 pack(const float* from) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return word;
  }
};

struct BF16 : Format<u16, 0x7f80> {
  __device__ static u32 max(u32 a, u32 b) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  __device__ static float widen(u32 bits) { return __uint_as_float(bits << 16); }
  __device__ static u32 pack(const float* from) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(from[1]), "f"(from[0]));
    return word;
  }
};

// Calls `body` with the format that the host names by number: 0, 1 or 2 in the order above.
template <class Body>
__device__ inline void with_format(int format, Body body) {
  if (format == 0) {
    body(F32{});
  } else if (format == 1) {
    body(F16{});
  } else {
    body(BF16{});
  }
}
