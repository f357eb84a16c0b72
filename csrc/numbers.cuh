// Integer types, and the floats that a softmax needs. NVRTC has no standard headers.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

constexpr float LARGEST = 3.402823466e38f;
#define MINUS_INF __int_as_float(0xff800000)

__device__ inline float inverse_power_of_two(float x) { return __int_as_float(0x7f000000 - __float_as_int(x)); }

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
