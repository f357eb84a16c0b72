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
    alignas(16) u32 low_words[BINS], high_words[BINS];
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
  const int tiles, span;  // a block of the team has `span` tiles
  const float* tops;
  u64* tallies;  // of each tile's tokens above the listed range; only the team's first block gets them all
  unsigned short* active;
  u64 above = 0;
  int listed = 0;

  __device__ Softmax weights(const Goal& goal) const { return goal.by_mass ? softmax : Softmax{0, 0, 1}; }

  __device__ void add(int bin, u64 weight) { add_atomically(shared.low_words[bin], shared.high_words[bin], weight); }

  // Narrows the range to one bin of the histogram that `fill` makes, or to nothing if the goal is out of reach.
  template <class Fill>
  __device__ void narrow(Team among, Range& range, Goal& goal, float reach, Fill fill) {
    constexpr int EACH = BINS / THREADS;
    const int first = threadIdx.x * EACH;  // of the bins that this thread scans
    const Bins bins(range, reach);
#pragma unroll
    for (int i = 0; i < EACH; ++i) shared.low_words[first + i] = shared.high_words[first + i] = 0;
    __syncthreads();
    fill(bins, [&](Key key) {
      if (range.holds(key)) add(bins.of(key), weights(goal).mass(logit_of(key)));
    });
    among.sync();
    u64 sums[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) sums[i] = u64(shared.high_words[first + i]) << 32 | shared.low_words[first + i];
#pragma unroll 4
    for (int other = 1; other < among.size; ++other) {
      const Shared& theirs = remote(shared, among.rank ^ other);
#pragma unroll
      for (int i = 0; i < EACH; ++i) sums[i] += u64(theirs.high_words[first + i]) << 32 | theirs.low_words[first + i];
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i) shared.bins[first + i] = sums[i];
    const Located bin = block.locate(shared.bins, BINS, ~0ull, [&](u64) { return goal.left; });
    if (among.size > 1) among.sync();  // the others have read this histogram
    range = bin.index < 0 ? Range{range.low, range.low - 1} : bins[bin.index];
    goal.left -= bin.before;
  }

  __device__ void reset() {
    if (threadIdx.x == 0) shared.found = {0, 0, ~0u, 0, 0};
    __syncthreads();
  }

  // Lists those of this block's tiles that reach `low`, and clears their tallies. Returns their count.
  __device__ int activate(Key low) {
    reset();
    EACH_STEP(tile, team.rank * span + threadIdx.x, min((team.rank + 1) * span, tiles), THREADS) {
      tallies[tile] = 0;
      if (key_of(tops[tile], tile * WIDTH) >= low) active[atomicAdd(&shared.found.tiles, 1)] = tile;
    }
    __syncthreads();
    return shared.found.tiles;
  }

  // Bins of equal width need no keys: no range that is wide enough for them ends among the ties at its top, and more
  // ties at its bottom do no harm.
  __device__ void narrow_by_row(Range& range, Goal& goal, float reach, int count) {
    narrow(team, range, goal, reach, [&](const Bins& bins, auto add_key) {
      const float low = logit_of(range.low), high = logit_of(range.high);
      const Softmax weight = weights(goal);
      const auto visit = [&](int, const Run<PER_LANE>& z) {
        if (!bins.density) return z.between(low, high);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i)
          if (z[i] >= low && z[i] <= high) add(bins.of_logit(z[i]), weight.mass(z[i]));
        return 0u;
      };
      row.walk(active, count, visit, [&](int token, float z) { add_key(key_of(z, token)); });
    });
  }

  // Tallies the tokens above the range, and lists those in it. Returns whether they fit.
  __device__ bool collect(Range& range, int count) {
    const float low = logit_of(range.low), high = logit_of(range.high);
    u32 least = ~0u, most = 0;
    u64 mine = 0;
    const auto visit = [&](int tile, const Run<PER_LANE>& z) {
      if (tops[tile] > high) {
        u64 tally = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) tally += z[i] > high ? ONE_TOKEN + softmax.mass(z[i]) : 0;
        mine += tally, tally = warp_sum(tally);
        if (lane() == 0) tallies[tile] = tally;
      }
      return z.between(low, high);
    };
    row.walk(active, count, visit, [&](int token, float z) {
      const Key key = key_of(z, token);
      if (key > range.high) {  // a tie
        add_atomically(tallies[token / WIDTH], ONE_TOKEN + softmax.mass(z)), mine += ONE_TOKEN + softmax.mass(z);
      } else if (key >= range.low) {
        const u32 at = atomicAdd(&shared.found.members, 1);
        if (at < LISTED) shared.mine[at] = key;
        least = min(least, ordered(z)), most = max(most, ordered(z));
      }
    });
    report(least, most);
    if (__any_sync(ALL_LANES, mine != 0)) {
      mine = warp_sum(mine);
      if (lane() == 0) add_atomically(shared.found.above, mine);
    }
    team.sync();

    const Found found = lane() < team.size ? remote(shared.found, lane()) : Found{0, 0, ~0u, 0, 0};
    above = warp_sum(found.above), listed = __reduce_add_sync(ALL_LANES, found.members);
    if (listed > LISTED) {
      range.tighten(__reduce_min_sync(ALL_LANES, found.least), __reduce_max_sync(ALL_LANES, found.most));
    } else {
      const int from = team.source(), members = __shfl_sync(ALL_LANES, found.members, from);
      const int before = __reduce_add_sync(ALL_LANES, lane() < from ? found.members : 0);
      EACH_STEP(i, team.place(), members, team.step()) shared.list[before + i] = remote(shared.mine[i], from);
      if (team.rank == 0 && from > 0)
        EACH_STEP(i, from * span + team.place(), min((from + 1) * span, tiles), team.step())
          tallies[i] = remote(tallies[i], from);
    }
    team.sync();
    return listed <= LISTED;
  }

  __device__ void report(u32 least, u32 most) {
    least = __reduce_min_sync(ALL_LANES, least), most = __reduce_max_sync(ALL_LANES, most);
    if (lane() == 0 && most) atomicMin(&shared.found.least, least), atomicMax(&shared.found.most, most);
  }

  // Leaves a list that holds the cut. `floor` is a logit below which the tiles' maxima are of no interest.
  __device__ void list_around(Range& range, Goal& goal, float floor) {
    bool promising = range.empty() || tiles * WIDTH <= LISTED;
    if (!range.empty()) {
      // Each maximum is some token's logit, so the tokens reach the goal no later than the maxima do.
      Range bound{max(range.low, lowest_key(floor)), range.high};
      Goal by_maxima = goal;
      narrow(Team{0, 1}, bound, by_maxima, REACH, [&](const Bins&, auto add_key) {
        EACH_THREAD(tile, tiles) add_key(lowest_key(tops[tile]));
      });
      if (!bound.empty()) range.low = bound.low, promising = true;
    }
#pragma unroll 1
    for (float reach = REACH;; promising = !promising) {
      const int count = activate(range.low);
      if (!promising) narrow_by_row(range, goal, reach, count), reach = NO_REACH;
      else if (collect(range, count)) return;
    }
  }

  // If the goal is out of reach, the whole range is kept.
  __device__ Key cut_in_list(Range range, Goal goal) {
    int members;
#pragma unroll 1
    while (true) {
      reset();
      if (threadIdx.x == 0) shared.cut = range.low;
      u32 least = ~0u, most = 0;
      EACH_THREAD(i, listed) {
        const Key key = shared.list[i];
        if (!range.holds(key)) continue;
        const u32 at = atomicAdd(&shared.found.members, 1);
        if (at < FEW) shared.few[at] = {key, weights(goal).mass(logit_of(key))};
        least = min(least, u32(key >> 32)), most = max(most, u32(key >> 32));
      }
      if (listed > FEW) report(least, most);
      __syncthreads();
      if ((members = shared.found.members) <= FEW) break;
      range.tighten(shared.found.least, shared.found.most);
      narrow(Team{0, 1}, range, goal, NO_REACH, [&](const Bins&, auto add_key) {
        EACH_THREAD(i, listed) add_key(shared.list[i]);
      });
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

  __device__ u64 mass_from(Key cut) {
    u64 mass = 0;
    EACH_THREAD(i, listed) mass += shared.list[i] >= cut ? softmax.mass(logit_of(shared.list[i])) : 0;
    return (above & MASS) + block.sum(mass);
  }

  // Completes the tallies with the listed tokens that are kept.
  __device__ void tally_from(Key cut) {
    EACH_THREAD(i, listed) {
      const Key key = shared.list[i];
      if (key >= cut) add_atomically(tallies[u32(token_of(key)) / WIDTH], ONE_TOKEN + softmax.mass(logit_of(key)));
    }
  }
};
