// A row's settings, and the masses that its filters and its draw work on. Masses are integers, so that every route
// through the sampler, and every split of a row over blocks, gives the same result.
// The includer defines GREEDY, TOP_K, TOP_P, MIN_P and UNFILTERED as whether any row can be so.
#pragma once
#include "keys.cuh"

constexpr float LOG2E = 1.4426950408889634f, LN2 = 0.6931471805599453f;

// A tally is a count of tokens above their mass. A row's whole mass lies just under 2^44.
constexpr u64 ONE_TOKEN = 1ull << 45, MASS = ONE_TOKEN - 1;

// One number, or one a row.
struct Setting {
  const char* rows;
  long long whole;
  float real;
  short stride, size;  // in bytes

  __device__ float as_real(int row) const { return rows ? *(const float*)(rows + u64(row) * stride) : real; }
  __device__ long long as_whole(int row) const {
    const char* at = rows + u64(row) * stride;
    return !rows ? whole : size == 8 ? *(const long long*)at : *(const int*)at;
  }
};

struct Settings {
  Setting temperature, top_k, top_p, min_p, seed, offset;

  __device__ float scale(int row) const {
    const float divisor = temperature.as_real(row);
    return fminf(LOG2E / (divisor > 0 ? divisor : 1), LARGEST);
  }

  // A fraction of 2^64, from 53 bits of Philox4x32-10, as in philox.py.
  __device__ u64 chance(int row) const {
    const u64 key = seed.as_whole(row), count = offset.as_whole(row);
    u32 a = count, b = count >> 32, c = seed.stride ? 0 : row + 1, d = 0, low = key, high = key >> 32;
#pragma unroll 1
    for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
      const u64 x = u64(a) * 0xD2511F53, y = u64(c) * 0xCD9E8D57;
      a = u32(y >> 32) ^ b ^ low, b = y, c = u32(x >> 32) ^ d ^ high, d = x;
    }
    return u64(a) << 32 | b >> 11 << 11;
  }
};

struct Softmax {
  float top, scale, unit;

  __device__ float exponential(float z) const { return exp2_fast((z - top) * scale); }
  __device__ u64 mass(float z) const { return __float2ull_rn(exponential(z) * unit); }

  // The lowest logit whose exponential reaches 2^bits.
  __device__ float logit_at(float bits) const { return fmaxf(__fadd_ru(top, bits / scale), -LARGEST); }

  // The arithmetic of softmax.py's log_probability, step for step, so that the trainer gets the same bits.
  __device__ float log_probability(float z, u64 whole) const {
    const float others = float(whole - min(mass(z), whole)) * inverse_power_of_two(unit);
    const float total = others + exponential(z);
    float log_sum = logf(total);
    if (z == top) log_sum = total == 1 ? others : __fmul_rn(log_sum, others / (total - 1));
    return __fmul_rn((z - top) * scale, LN2) - log_sum;
  }
};

// A sum of up to 32 of Softmax::mass, with the same bits but without its slow conversion: adding a large float
// leaves an integer in the low bits, and a mass is two of those.
struct MassSum {
  static constexpr float HIGH = 0x1p23f, LOW = 0x1.8p23f, SPLIT = 0x1p22f;
  u32 highs = 0, lows = 0;

  __device__ void add(const Softmax& softmax, float z) {
    const float e = softmax.exponential(z), high = fmaf(e, softmax.unit / SPLIT, HIGH);
    const float low = fmaf(e, softmax.unit, fmaf(high, -SPLIT, HIGH * SPLIT + LOW));
    highs += __float_as_uint(high) - __float_as_uint(HIGH), lows += __float_as_uint(low) - __float_as_uint(LOW);
  }
  __device__ u64 total() const { return (u64(highs) << 22) + int(lows); }
};

struct Filters {
  float top_p, min_p;
  int top_k;  // 0 if it is off
  bool greedy, valid;

  __device__ static Filters of(const Settings& s, int row, int vocab) {
    const float temperature = s.temperature.as_real(row), top_p = s.top_p.as_real(row), min_p = s.min_p.as_real(row);
    const long long k = s.top_k.as_whole(row);
    const bool shares = top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
    const bool greedy = temperature == 0 || k == 1 || top_p == 0;
    const bool valid = shares && temperature >= 0 && temperature <= LARGEST && k >= 0;
    return {top_p, min_p, k < vocab ? int(k) : 0, greedy, valid};
  }

  __device__ bool is_greedy() const { return GREEDY && greedy; }
  __device__ bool has_top_k() const { return TOP_K && top_k; }
  __device__ bool has_top_p() const { return TOP_P && top_p < 1; }
  __device__ bool has_min_p() const { return MIN_P && min_p > 0; }
  __device__ bool any() const { return !UNFILTERED || has_top_k() || has_top_p() || has_min_p(); }

  // What top-p must reach of this mass, with problem.py's TOP_P_SLACK.
  __device__ u64 goal(u64 mass) const { return max(__double2ull_ru(double(top_p) * (1 - 0x1p-23) * mass), 1ull); }

  __device__ float by_min_p(const Softmax& softmax) const {
    return has_min_p() ? softmax.logit_at(log2f(min_p)) : -LARGEST;
  }

  // The tokens below this, however many, hold less than half of what top-p leaves out of the mass.
  __device__ float by_top_p(const Softmax& softmax, u64 mass, int vocab) const {
    return softmax.logit_at(__log2f(__fdividef((1 - top_p) * mass, 2 * softmax.unit * vocab)));
  }
};
