// One row of logits in global memory, in tiles of WIDTH tokens, and the passes over it.
// The includer defines WIDTH, and ALIGNED, BF16 and FP16 as 0 or 1. With neither type, the logits are fp32. ALIGNED
// promises that a row is whole, aligned runs of 16 bytes, which spares the code for any other.
#pragma once
#include "collectives.cuh"

#if BF16 || FP16
using Element = unsigned short;
#else
using Element = u32;
#endif

constexpr int PER_WORD = 4 / sizeof(Element);
constexpr Element ABSENT = BF16 ? 0xff80 : FP16 ? 0xfc00 : 0xff800000;  // -inf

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

// A lane's share of a tile that LANES lanes hold: RUNS runs of neighbouring logits, each of which is one load.
template <int LANES, int RUNS>
struct Share {
  static constexpr int RUN = WIDTH / LANES / RUNS, SIZE = RUN * RUNS, WORDS = RUN / PER_WORD;
  static_assert(SIZE <= 32 && WORDS % 2 == 0, "a lane marks its logits in one word, and loads 8 bytes or more");
  struct alignas(WORDS % 4 ? 8 : 16) Run {
    u32 words[WORDS];
  };
  Run runs[RUNS];

  __device__ u32 word(int i) const { return runs[i / WORDS].words[i % WORDS]; }
  __device__ float operator[](int i) const { return unpack(word(i / PER_WORD), i % PER_WORD); }
  __device__ static int token(int tile, u32 i) {
    return tile * WIDTH + (i / RUN * LANES + lane() % LANES) * RUN + i % RUN;
  }

  // For an index that is not a constant, which would move the logits to local memory.
  __device__ float select(u32 i) const {
    u32 words[SIZE / PER_WORD];
#pragma unroll
    for (int w = 0; w < SIZE / PER_WORD; ++w) words[w] = word(w);
#pragma unroll
    for (int step = 1; step < SIZE / PER_WORD; step *= 2)
#pragma unroll
      for (int w = 0; w + step < SIZE / PER_WORD; w += 2 * step)
        words[w] = i / PER_WORD & step ? words[w + step] : words[w];
    return unpack(words[0], i % PER_WORD);
  }

  // A bit for each logit from `low` to `high`.
  __device__ u32 between(float low, float high) const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < SIZE; ++i) bits += (*this)[i] >= low & (*this)[i] <= high ? 1u << i : 0;
    return bits;
  }

  template <class T>
  __device__ static T sum(T x) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
  }
};

// A pass gives a tile to a few lanes with up to 64 bytes each, so that there are few sums across lanes.
constexpr int STRIPE_RUNS = WIDTH % 3 ? 4 : 3, STRIPE_LANES = WIDTH * sizeof(Element) / 16 / STRIPE_RUNS;
constexpr int STRIPE_TILES = 32 / STRIPE_LANES;  // a warp's
using Stripe = Share<STRIPE_LANES, STRIPE_RUNS>;
constexpr int NO_TILE = 0xffff;                  // past any row's end
using InOrder = Share<32, 1>;

struct LogitRow {
  const Element* base;
  long long step;
  int vocab;

  // Past the row's end they are -inf.
  template <int LANES, int RUNS>
  __device__ void load(Share<LANES, RUNS>& z, int tile) const {
    const int first = z.token(tile, 0);
    __builtin_assume(__isGlobal(base));
    if (ALIGNED || (step == 1 && u64(base) % 16 == 0 && (tile + 1) * WIDTH <= vocab)) {
      using Run = typename Share<LANES, RUNS>::Run;
#pragma unroll
      for (int r = 0; r < RUNS; ++r) {
        Run run;
#pragma unroll
        for (u32& word : run.words) word = PER_WORD == 2 ? ABSENT * 0x10001u : ABSENT;
        if (first + r * LANES * z.RUN < vocab) run = reinterpret_cast<const Run*>(base + first)[r * LANES];
        z.runs[r] = run;
      }
      return;
    }
    const Element* from = base + first * step;
#pragma unroll
    for (int i = 0; i < z.SIZE; ++i) {
      const u32 bits = i / z.RUN * LANES * z.RUN + i % z.RUN < vocab - first ? *from : ABSENT;
      u32& word = z.runs[i / z.RUN].words[i % z.RUN / PER_WORD];
      word = i % PER_WORD ? word | bits << 16 : bits;
      from += (i + 1) % z.RUN ? step : ((LANES - 1) * z.RUN + 1) * step;
    }
  }

  // Over the listed tiles. visit(tile, stripe) returns a bit for each logit that needs more, which then goes to
  // marked(token, logit): that keeps rare work out of the unrolled code. Lanes past the list's end get NO_TILE.
  // AHEAD loads the next stripe early. It then reads a marked logit again, since two stripes would spill.
  template <bool AHEAD, class Visit, class Marked>
  __device__ void walk(const unsigned short* tiles, int count, Visit visit, Marked marked) const {
    const auto tile_at = [&](int first) {
      return first + lane() / STRIPE_LANES < count ? tiles[first + lane() / STRIPE_LANES] : NO_TILE;
    };
    Stripe next;
    if (AHEAD) load(next, tile_at(warp() * STRIPE_TILES));
    EACH_STEP(first, warp() * STRIPE_TILES, count, WARPS * STRIPE_TILES) {
      const int tile = tile_at(first);
      Stripe z = next;
      AHEAD ? load(next, tile_at(first + WARPS * STRIPE_TILES)) : load(z, tile);
      u32 marks = visit(tile, z);
      __syncwarp();
#pragma unroll 1
      for (; marks; marks &= marks - 1) {
        const int i = __ffs(marks) - 1, token = z.token(tile, i);
        marked(token, AHEAD ? unpack(base[ALIGNED ? token : token * step], 0) : z.select(i));
      }
      __syncwarp();  // or the lanes that had no marks run the next round apart from the others
    }
  }
};

// A tile's largest logit, its sum of 2^((z - top) * scale), and how many of its logits are finite.
struct Summary {
  float top, total;
  u32 finite;
};

__device__ inline Summary summarise(const Stripe& z, float scale) {
  u32 most = z.word(0), least = most;
#pragma unroll
  for (int i = 1; i < z.SIZE / PER_WORD; ++i)
    most = extreme<true>(most, z.word(i)), least = extreme<false>(least, z.word(i));
  Summary tile{fmaxf(fmaxf(unpack(most, 0), unpack(most, 1)), MINUS_INF), 0, WIDTH};  // never NaN: the total is
#pragma unroll
  for (int step = 1; step < STRIPE_LANES; step *= 2)
    tile.top = fmaxf(tile.top, __shfl_xor_sync(ALL_LANES, tile.top, step));
  if (__any_sync(ALL_LANES, fminf(unpack(least, 0), unpack(least, 1)) == MINUS_INF)) {
    u32 absent = 0;  // by their bits: the floats, kept for the sum below, would not fit the registers
#pragma unroll
    for (int i = 0; i < z.SIZE; ++i) absent += Element(z.word(i / PER_WORD) >> i % PER_WORD * 16) == ABSENT;
    tile.finite -= z.sum(absent);
  }
  const float origin = fmaxf(tile.top, -LARGEST);
  float totals[2] = {};
#pragma unroll
  for (int i = 0; i < z.SIZE; ++i) totals[i % 2] += exp2_fast((z[i] - origin) * scale);
  tile.total = z.sum(totals[0] + totals[1]);
  return tile;
}
