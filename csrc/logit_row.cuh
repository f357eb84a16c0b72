// One row of logits in global memory, in tiles of WIDTH tokens, and the pass that sums up each tile.
// The includer defines WIDTH, and BF16 and FP16 as 0 or 1. With neither, the logits are fp32.
#pragma once
#include "collectives.cuh"

#if BF16 || FP16
using Element = unsigned short;
#else
using Element = u32;
#endif

constexpr int PER_WORD = 4 / sizeof(Element), PER_LANE = WIDTH / 32, IN_FLIGHT = 4;
constexpr Element ABSENT = BF16 ? 0xff80 : FP16 ? 0xfc00 : 0xff800000;  // -inf

static_assert(IN_FLIGHT * PER_LANE <= 32, "a lane marks its logits in one word");

__device__ inline float unpack(u32 word, int half) {
  if (!FP16) return __uint_as_float(!BF16 ? word : half ? word & 0xffff0000 : word << 16);
  float z;
  asm("cvt.f32.f16 %0, %1;" : "=f"(z) : "h"((unsigned short)(word >> 16 * half)));
  return z;
}

// The larger or smaller of each element of two words.
template <bool LARGER>
__device__ inline u32 extreme(u32 a, u32 b) {
  if (BF16 && LARGER) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (BF16 && !LARGER) asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (FP16 && LARGER) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if (FP16 && !LARGER) asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  const float x = __uint_as_float(a), y = __uint_as_float(b);
  return BF16 || FP16 ? a : __float_as_uint(LARGER ? fmaxf(x, y) : fminf(x, y));
}

// N neighbouring logits, which one instruction loads where it can.
template <int N>
struct alignas(N / PER_WORD % 4 ? 8 : 16) Run {
  u32 words[N / PER_WORD];

  __device__ float operator[](int i) const { return unpack(words[i / PER_WORD], i % PER_WORD); }

  // A bit for each from `low` to `high`.
  __device__ u32 between(float low, float high) const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) bits |= ((*this)[i] >= low && (*this)[i] <= high) << i;
    return bits;
  }
};

struct LogitRow {
  const Element* base;
  long long step;
  int vocab;

  // Past the row's end they are -inf.
  template <int N, int RUNS>
  __device__ void load(Run<N> (&runs)[RUNS], const int (&firsts)[RUNS]) const {
    int last = firsts[0];
#pragma unroll
    for (int r = 1; r < RUNS; ++r) last = max(last, firsts[r]);
    if (step == 1 && u64(base) % 16 == 0 && last + N <= vocab) {
#pragma unroll
      for (int r = 0; r < RUNS; ++r) runs[r] = *reinterpret_cast<const Run<N>*>(base + firsts[r]);
      return;
    }
#pragma unroll
    for (int r = 0; r < RUNS; ++r) {
      const Element* from = base + firsts[r] * step;
#pragma unroll
      for (int i = 0; i < N; ++i, from += step) {
        const u32 bits = firsts[r] + i < vocab ? *from : ABSENT;
        u32& word = runs[r].words[i / PER_WORD];
        word = i % PER_WORD ? word | bits << 16 : bits;
      }
    }
  }

  // A warp a tile. visit(tile, the lane's logits) returns a bit for each that needs more, which is then given to
  // marked(token, its logit). That keeps rare work out of the unrolled code.
  template <class Visit, class Marked>
  __device__ void walk(const unsigned short* tiles, int count, Visit visit, Marked marked) const {
    EACH_STEP(at, warp(), count, IN_FLIGHT * WARPS) {
      Run<PER_LANE> runs[IN_FLIGHT];
      int firsts[IN_FLIGHT];
#pragma unroll
      for (int r = 0; r < IN_FLIGHT; ++r) firsts[r] = tiles[min(at + r * WARPS, count - 1)] * WIDTH + lane() * PER_LANE;
      load(runs, firsts);
      u32 marks = 0;
#pragma unroll
      for (int r = 0; r < IN_FLIGHT; ++r)
        if (at + r * WARPS < count) marks |= visit(u32(firsts[r]) / WIDTH, runs[r]) << r * PER_LANE;
      __syncwarp();
#pragma unroll 1
      for (; marks; marks &= marks - 1) {
        const u32 bit = __ffs(marks) - 1;
        const int token = tiles[at + bit / PER_LANE * WARPS] * WIDTH + lane() * PER_LANE + bit % PER_LANE;
        marked(token, unpack(base[token * step], 0));
      }
    }
  }
};

// A tile's largest logit, its sum of 2^((z - top) * scale), and how many of its logits are finite.
struct Summary {
  float top, total;
  u32 finite;
};

// The first pass gives a tile to a few lanes with 64 bytes each, since shuffles would otherwise outnumber the sums.
struct Stripe {
  static constexpr int RUN = 16 / sizeof(Element), LANES = 128 / (IN_FLIGHT * RUN), TILES = 32 / LANES;
  Run<RUN> runs[IN_FLIGHT];

  // A warp's TILES tiles from `first` on.
  __device__ void load(const LogitRow& row, int first) {
    int firsts[IN_FLIGHT];
#pragma unroll
    for (int r = 0; r < IN_FLIGHT; ++r) firsts[r] = (first + lane() / LANES) * WIDTH + (r * LANES + lane() % LANES) * RUN;
    row.load(runs, firsts);
  }

  __device__ Summary summarise(float scale) const {
    u32 most = runs[0].words[0], least = most;
#pragma unroll
    for (int i = 1; i < 4 * IN_FLIGHT; ++i) {
      most = extreme<true>(most, runs[i / 4].words[i % 4]);
      least = extreme<false>(least, runs[i / 4].words[i % 4]);
    }
    Summary tile{fmaxf(fmaxf(unpack(most, 0), unpack(most, 1)), MINUS_INF), 0, WIDTH};  // never NaN: the total is
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) tile.top = fmaxf(tile.top, __shfl_xor_sync(ALL_LANES, tile.top, step));
    const float origin = fmaxf(tile.top, -LARGEST);
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < RUN * IN_FLIGHT; ++i) totals[i % 2] += exp2_fast((runs[i / RUN][i % RUN] - origin) * scale);
    tile.total = lanes_sum(totals[0] + totals[1]);
    if (__any_sync(ALL_LANES, fminf(unpack(least, 0), unpack(least, 1)) == MINUS_INF)) {
      u32 finite = 0;
#pragma unroll
      for (int i = 0; i < RUN * IN_FLIGHT; ++i) finite += runs[i / RUN][i % RUN] > MINUS_INF;
      tile.finite = lanes_sum(finite);
    }
    return tile;
  }

  template <class T>
  __device__ static T lanes_sum(T x) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
  }
};
