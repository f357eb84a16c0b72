// Groups, and the types of their scales.
#pragma once
#include "numbers.cuh"

#define UNROLLED _Pragma("unroll")

constexpr int GROUP = 128;  // values of K that share a scale

// Of 4 bytes is fp32, of 2 bf16, and of 1 e8m0.
template <int BYTES>
__device__ inline float decode_scale(const void* scale) {
  if (BYTES == 4) return *static_cast<const float*>(scale);
  if (BYTES == 2) return __uint_as_float(*static_cast<const unsigned short*>(scale) << 16);
  const float power = __uint_as_float(max(*static_cast<const unsigned char*>(scale) << 23, 1 << 22));  // 0 is 2^-127
  return fmaf(power, 0, power);                                                                       // 255 is NaN
}
