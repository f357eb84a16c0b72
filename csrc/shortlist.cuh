// The sampler's short route, for a row that keeps few tokens: bound the kept logits from below by the tiles' maxima,
// gather the tokens above that bound, compare them in pairs, and let one warp filter and draw.
#pragma once
#include "filters.cuh"
#include "logit_row.cuh"

constexpr int LISTED = 2048, FEW = 128;  // tokens that shared memory lists, and that are compared in pairs
constexpr float REACH = 60;  // below the top logit; a search starts there, not at tokens that are masked with -1e9

extern __shared__ u64 per_tile[];

struct Tiles {
  int tiles;

  __device__ u64* tallies() const { return per_tile; }
  __device__ float* tops() const { return reinterpret_cast<float*>(per_tile + tiles); }
  __device__ unsigned short* active() const { return reinterpret_cast<unsigned short*>(tops() + tiles); }  // a list
};

// What both routes know of a row.
struct Summed : Tiles {
  LogitRow row;
  Filters filters;
  Softmax softmax;
  u64 mass;
};

struct Drawn {
  Key key;
  u64 mass;  // of all that are kept
};

// No kept token lies below `floor`, and `count` threads have a logit that reaches it.
struct Bound {
  float floor;
  int count;
};

// Raises a bound by bisection. Each thread gives the logit of a token of its own, or -inf; none is below `lowest`.
__device__ inline Bound raise(const Summed& s, Block& block, float floor, float own, float lowest) {
  const Filters& f = s.filters;
  const Bound given{floor, __syncthreads_count(own >= floor)};
  if (!f.has_top_k() && f.has_top_p() && FEW * s.softmax.unit < f.top_p * s.mass) return given;  // a flat row
  const int wanted = f.has_top_k() ? f.top_k : f.has_top_p() ? FEW / 2 : THREADS;
  Bound bound = given;
  float low = fmaxf(fmaxf(floor, lowest), s.softmax.top - REACH), high = s.softmax.top;
#pragma unroll 1
  for (int step = 0; step < 14 && bound.count > wanted + 10 && low < high; ++step) {
    const float middle = 0.5f * low + 0.5f * high;
    const int count = __syncthreads_count(own >= middle);
    if (count >= wanted) bound = {low = middle, count};
    else high = middle;
  }
  if (f.has_top_k() || bound.count == given.count) return bound;
  return block.sum(own >= bound.floor ? s.softmax.mass(own) : 0) >= f.goal(s.mass) ? bound : given;
}

struct alignas(16) Entry {
  Key key;
  u64 tally;
};

struct Shortlist {
  struct Counts {
    u32 tiles, listed, few;
  };
  struct Shared {
    Key list[LISTED];
    Entry few[FEW], by_id[FEW];
    u64 above[FEW];  // by id: the tally of the tokens that outrank each
  };
  Shared& shared;
  Counts& counts;  // all 0
  const Summed& s;
  int size = 0;

  __device__ Entry entry(Key key) const { return {key, ONE_TOKEN + s.softmax.mass(logit_of(key))}; }

  // Returns whether few enough are left.
  __device__ bool gather(Block& block, float floor) {
    EACH_THREAD(tile, s.tiles) if (s.tops()[tile] >= floor) s.active()[append(counts.tiles)] = tile;
    __syncthreads();
    const auto visit = [&](int, const Stripe& z) { return z.between(floor, LARGEST); };
    s.row.walk<false>(s.active(), counts.tiles, visit, [&](int token, float z) {
      const u32 at = append(counts.listed);
      if (at < LISTED) shared.list[at] = key_of(z, token);
      if (at < FEW) shared.few[at] = entry(key_of(z, token));
    });
    __syncthreads();
    size = counts.listed;
    if (size <= FEW || size > LISTED) return size <= FEW;

    // A trained model's likely tokens crowd into the first tiles, whose maxima then say little.
    float own = MINUS_INF;
    EACH_THREAD(i, size) own = fmaxf(own, logit_of(shared.list[i]));
    const Key low = lowest_key(raise(s, block, floor, own, floor).floor);
    EACH_THREAD(i, size) {
      if (shared.list[i] < low) continue;
      if (const u32 at = append(counts.few); at < FEW) shared.few[at] = entry(shared.list[i]);
    }
    __syncthreads();
    return (size = counts.few) <= FEW;
  }

  __device__ void rank() {
    constexpr int LANES = THREADS / FEW;  // that share a token
    if (warp() * 32 / LANES < size) {
      const Entry mine = shared.few[threadIdx.x / LANES];
      u64 above = 0;
      u32 place = 0;
#pragma unroll 4
      for (int i = lane() % LANES; i < size; i += LANES) {
        const Entry other = shared.few[i];
        if (other.key > mine.key) above += other.tally;
        place += u32(other.key) > u32(mine.key);
      }
#pragma unroll
      for (int step = 1; step < LANES; step *= 2)
        above += __shfl_xor_sync(ALL_LANES, above, step), place += __shfl_xor_sync(ALL_LANES, place, step);
      if (threadIdx.x / LANES < size) shared.by_id[place] = mine, shared.above[place] = above;
    }
    __syncthreads();
  }

  // By one warp.
  __device__ Drawn draw(u64 chance, float by_min_p, long long& kept, long long* support, int support_size) const {
    constexpr int EACH = FEW / 32;
    const Filters& f = s.filters;
    const int first = lane() * EACH;
    u64 tallies[EACH], mine = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const bool in_top_k = first + i < size && !(f.has_top_k() && shared.above[first + i] / ONE_TOKEN >= f.top_k);
      mine += tallies[i] = in_top_k ? shared.by_id[first + i].tally : 0;
    }
    const u64 goal = f.has_top_p() ? f.goal(f.has_top_k() ? warp_sum(mine) & MASS : s.mass) : ONE_TOKEN;
    const Key low = lowest_key(by_min_p);
    mine = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if ((shared.above[first + i] & MASS) >= goal || shared.by_id[first + i].key < low) tallies[i] = 0;
      mine += tallies[i];
    }
    u64 before = warp_before(mine);
    const u64 all = __shfl_sync(ALL_LANES, before + mine, 31), point = __umul64hi(chance, all & MASS);
    u32 drawn = 0;
#pragma unroll
    for (int i = 0; i < EACH; before += tallies[i++]) {
      if (point - (before & MASS) < (tallies[i] & MASS)) drawn = first + i;
      const int at = before / ONE_TOKEN;
      if (tallies[i] && at < support_size) support[at] = token_of(shared.by_id[first + i].key);
    }
    if (lane() == 0) kept = all / ONE_TOKEN;
    EACH_STEP(i, int(all / ONE_TOKEN) + lane(), support_size, 32) support[i] = -1;
    return {shared.by_id[__reduce_max_sync(ALL_LANES, drawn)].key, all & MASS};
  }
};
