// Finds a filter's cut: the key at which the count or the mass of the tokens, from the highest down, reaches a goal.
//
// Nothing is sorted. The tiles' maxima bound the cut from below, so that most tiles are never read again. Histograms
// then narrow the range of keys until its tokens fit a list in shared memory, and again until so few are left that
// each can be compared with all the others. Masses are integers, so every route gives the same cut.
#pragma once
#include "keys.cuh"
#include "logit_row.cuh"

constexpr int LISTED = 2048, FEW = 128, BINS = Bins::BINS;
constexpr float REACH = 60, NO_REACH = LARGEST;  // a first histogram does not stretch to tokens masked with -1e9

// A tally is a count of tokens above their mass. A row's whole mass lies just under 2^44.
constexpr u64 ONE_TOKEN = 1ull << 45, MASS = ONE_TOKEN - 1;

struct Softmax {
  float top, scale, unit;

  __device__ float exponential(float z) const { return exp2_fast((z - top) * scale); }
  __device__ u64 mass(float z) const { return __float2ull_rn(exponential(z) * unit); }
};

struct Goal {
  bool by_mass;
  u64 left;  // to reach from the top of the range; at least 1
};

struct Search {
  struct Found {
    u64 above;  // the tally of the tokens above the range
    u32 members, least, most, tiles;
  };
  struct Shared {
    u32 low_words[BINS], high_words[BINS];
    union {
      Key mine[LISTED];  // this thread block's finds
      u64 bins[BINS];    // the team's histogram
    };
    Key list[LISTED];
    ulonglong2 few[FEW];  // a key and its weight
    Found found;
    Key cut;
  };

  Shared& shared;
  Block& block;
  const Team team;
  const LogitRow row;
  const Softmax softmax;
  const int tiles;
  const float* tops;
  u64* tallies;  // the team's first block gets, for each tile, the tally of its tokens above the listed range
  unsigned short* active;
  u64 above = 0;
  int listed = 0;

  __device__ u64 weight(const Goal& goal, float z) const { return goal.by_mass ? softmax.mass(z) : 1; }

  // Narrows the range to one bin of a histogram over each(visit), or to nothing if the goal is out of reach.
  template <class Each>
  __device__ void narrow(Team among, Range& range, Goal& goal, float reach, Each each) {
    const Bins bins(range, reach);
    for (int i = threadIdx.x; i < BINS; i += THREADS) shared.low_words[i] = shared.high_words[i] = 0;
    __syncthreads();
    each([&](float z, Key key) {
      const int bin = bins.of(z, key);
      if (range.holds(key)) add_atomically(shared.low_words[bin], shared.high_words[bin], weight(goal, z));
    });
    among.sync();
#pragma unroll
    for (int j = 0; j < BINS / THREADS; ++j) {
      const int i = threadIdx.x * (BINS / THREADS) + j;  // those that this thread scans
      u64 sum = u64(shared.high_words[i]) << 32 | shared.low_words[i];
#pragma unroll 4
      for (int other = 1; other < among.size; ++other) {
        const int rank = among.rank ^ other;
        sum += u64(remote(shared.high_words[i], rank)) << 32 | remote(shared.low_words[i], rank);
      }
      shared.bins[i] = sum;
    }
    const Located bin = block.locate(shared.bins, BINS, ~0ull, [&](u64) { return goal.left; });
    if (among.size > 1) cluster_sync();  // the others have read this histogram
    range = bin.index < 0 ? Range{range.low, range.low - 1} : bins[bin.index];
    goal.left -= bin.before;
  }

  __device__ void reset() {
    if (threadIdx.x == 0) shared.found = {0, 0, ~0u, 0, 0};
    __syncthreads();
  }

  // Lists those of this block's tiles that reach `low`. Returns their count.
  __device__ int activate(Key low) {
    reset();
    const int span = (tiles + team.size - 1) / team.size, end = min((team.rank + 1) * span, tiles);
    for (int tile = team.rank * span + threadIdx.x; tile < end; tile += THREADS) {
      if (key_of(tops[tile], tile * WIDTH) >= low) active[atomicAdd(&shared.found.tiles, 1)] = tile;
      else remote(tallies[tile], 0) = 0;
    }
    __syncthreads();
    return shared.found.tiles;
  }

  __device__ void report(u32 least, u32 most) {
    least = __reduce_min_sync(ALL_LANES, least), most = __reduce_max_sync(ALL_LANES, most);
    if (lane() == 0 && most) atomicMin(&shared.found.least, least), atomicMax(&shared.found.most, most);
  }

  // Tallies the tokens above the range, and lists those in it. Returns whether they fit.
  __device__ bool collect(Range& range) {
    u32 least = ~0u, most = 0;
    u64 of_warp = 0;
    row.walk(active, activate(range.low), [&](int tile, int first, const Run<PER_LANE>& z) {
      u64 tally = 0;
      u32 inside = 0;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        const Key key = key_of(z[i], first + i);
        if (key > range.high) tally += ONE_TOKEN + softmax.mass(z[i]);
        else inside |= (key >= range.low) << i;
      }
      of_warp += tally = warp_sum(tally);
      if (lane() == 0) remote(tallies[tile], 0) = tally;
      if (!inside) return;
      u32 at = atomicAdd(&shared.found.members, __popc(inside));
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        if (!(inside >> i & 1)) continue;
        least = min(least, ordered(z[i])), most = max(most, ordered(z[i]));
        if (at < LISTED) shared.mine[at++] = key_of(z[i], first + i);
      }
    });
    report(least, most);
    if (lane() == 0 && of_warp) add_atomically(shared.found.above, of_warp);
    team.sync();

    const Found found = lane() < team.size ? remote(shared.found, lane()) : Found{0, 0, ~0u, 0, 0};
    above = warp_sum(found.above), listed = __reduce_add_sync(ALL_LANES, found.members);
    if (listed > LISTED) {
      range.tighten(__reduce_min_sync(ALL_LANES, found.least), __reduce_max_sync(ALL_LANES, found.most));
    } else {
      const int rank = warp() & (team.size - 1), count = __shfl_sync(ALL_LANES, found.members, rank);
      const int before = __reduce_add_sync(ALL_LANES, lane() < rank ? found.members : 0);
      for (int i = warp() / team.size * 32 + lane(); i < count; i += THREADS / team.size)
        shared.list[before + i] = remote(shared.mine[i], rank);
    }
    team.sync();
    return listed <= LISTED;
  }

  // Leaves a list that holds the cut. `floor` is a logit below which the tiles' maxima are of no interest.
  __device__ void list_around(Range& range, Goal& goal, float floor) {
    // Each maximum is some token's logit, so the tokens reach the goal no later than the maxima do.
    Range bound{max(range.low, lowest_key(floor)), range.high};
    Goal by_maxima = goal;
    narrow(Team{0, 1}, bound, by_maxima, REACH, [&](auto visit) {
      for (int tile = threadIdx.x; tile < tiles; tile += THREADS) visit(tops[tile], lowest_key(tops[tile]));
    });
    bool promising = bound.low <= bound.high;
    if (promising) range.low = bound.low;
    promising |= tiles * WIDTH <= LISTED;
    for (float reach = REACH; !(promising && collect(range)); promising = true, reach = NO_REACH) {
      const int count = activate(range.low);
      narrow(team, range, goal, reach, [&](auto visit) {
        row.walk(active, count, [&](int, int first, const Run<PER_LANE>& z) {
#pragma unroll
          for (int i = 0; i < PER_LANE; ++i) visit(z[i], key_of(z[i], first + i));
        });
      });
    }
  }

  template <class Visit>
  __device__ void each_listed(Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < listed; i += THREADS) visit(logit_of(shared.list[i]), shared.list[i]);
  }

  // If the goal is out of reach, the whole range is kept.
  __device__ Key cut_in_list(Range range, Goal goal) {
    int members;
    while (true) {
      reset();
      if (threadIdx.x == 0) shared.cut = range.low;
      u32 least = ~0u, most = 0;
      each_listed([&](float z, Key key) {
        if (!range.holds(key)) return;
        const u32 at = atomicAdd(&shared.found.members, 1);
        if (at < FEW) shared.few[at] = {key, weight(goal, z)};
        least = min(least, u32(key >> 32)), most = max(most, u32(key >> 32));
      });
      if (listed > FEW) report(least, most);
      __syncthreads();
      if ((members = shared.found.members) <= FEW) break;
      range.tighten(shared.found.least, shared.found.most);
      narrow(Team{0, 1}, range, goal, NO_REACH, [&](auto visit) { each_listed(visit); });
    }
    constexpr int LANES = THREADS / FEW;  // that share a token
    if (warp() * 32 / LANES < members) {
      const ulonglong2 mine = shared.few[threadIdx.x / LANES];
      u64 before = 0;
#pragma unroll 4
      for (int i = lane() % LANES; i < members; i += LANES) before += shared.few[i].x > mine.x ? shared.few[i].y : 0;
#pragma unroll
      for (int step = 1; step < LANES; step *= 2) before += __shfl_xor_sync(ALL_LANES, before, step);
      if (threadIdx.x / LANES < members && goal.left - 1 - before < mine.y) shared.cut = mine.x;
    }
    __syncthreads();
    return shared.cut;
  }

  // These two complete the tallies with the listed tokens that are kept.
  __device__ u64 mass_from(Key cut) {
    u64 mass = 0;
    each_listed([&](float z, Key key) { mass += key >= cut ? softmax.mass(z) : 0; });
    return (above & MASS) + block.sum(mass);
  }

  __device__ void tally_from(Key cut) {
    each_listed([&](float z, Key key) {
      if (key >= cut) add_atomically(tallies[token_of(key) / WIDTH], ONE_TOKEN + softmax.mass(z));
    });
  }
};
