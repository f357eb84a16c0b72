// A token's key orders it by logit, and then by lowest id. Every filter keeps the keys from some cut upwards.
#pragma once
#include "numbers.cuh"

using Key = u64;

// Unsigned, in the floats' order. Adding 0 turns -0 into 0.
__device__ inline u32 ordered(float z) {
  const int bits = __float_as_int(z + 0.f);
  return bits ^ (bits >> 31 | 0x80000000);
}

__device__ inline float from_ordered(u32 x) { return __int_as_float(x ^ (~int(x) >> 31 | 0x80000000)); }
__device__ inline Key key_of(float z, int token) { return u64(ordered(z)) << 32 | ~u32(token); }
__device__ inline Key lowest_key(float z) { return u64(ordered(z)) << 32; }
__device__ inline float logit_of(Key key) { return from_ordered(key >> 32); }
__device__ inline int token_of(Key key) { return ~u32(key); }

struct Range {
  Key low, high;  // both belong to it

  __device__ bool empty() const { return low > high; }
  __device__ bool holds(Key key) const { return key >= low && key <= high; }

  // To the ordered logits that its members turned out to have. No id reaches 2^20.
  __device__ void tighten(u32 least, u32 most) {
    low = max(low, u64(least) << 32 | 0xfff00000), high = min(high, u64(most) << 32 | 0xffffffff);
  }
};

// Cuts a range into BINS, the highest keys first. Bins of keys would crowd around 0, so they are bins of equal width
// in the logit, a power of two, unless the range is too narrow or too wide for that to be exact.
struct Bins {
  static constexpr int BINS = 1024;
  static constexpr float WHOLE = 12582912;  // adding 1.5 * 2^23 leaves an integer in the low bits
  Range range;
  float bottom, density, origin;
  int shift;

  // The last bin takes all that lies more than `reach` below the highest logit.
  __device__ Bins(Range range, float reach) : range(range) {
    const float top = logit_of(range.high);
    bottom = fmaxf(logit_of(range.low), top - reach);
    const float width = top - bottom;
    const bool even = width > fmaxf(fmaxf(top, -bottom) / 1024, 1e-30f) && width < 1e30f;
    density = even ? __int_as_float(__float_as_int(__fdividef(BINS - 3, width)) & 0x7f800000) : 0;
    origin = __fmaf_rd(top, density, WHOLE);
    shift = max(54 - __clzll(range.high - range.low), 0);
  }

  __device__ int of_logit(float z) const {
    return __float_as_int(origin) - __float_as_int(__fmaf_rd(fmaxf(z, bottom), density, WHOLE));
  }

  __device__ int of(Key key) const { return density ? of_logit(logit_of(key)) : int((range.high - key) >> shift); }

  __device__ Range operator[](int bin) const {
    if (density) {
      const float edge = origin - WHOLE - bin, step = inverse_power_of_two(density);
      const Key low = bin == of_logit(bottom) ? range.low : lowest_key(edge * step);
      return {low, min(range.high, lowest_key((edge + 1) * step) - 1)};
    }
    const Key high = range.high - (u64(bin) << shift);
    return {high - min(high - range.low, (1ull << shift) - 1), high};
  }
};
