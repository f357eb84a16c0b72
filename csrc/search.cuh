// The sampler's long route, for any row. It finds each filter's cut: the key at which the count or the mass of the
// tokens, from the highest down, reaches a goal.
//
// Nothing is sorted. Histograms narrow the range of keys until its tokens fit a list in shared memory, and again until
// one is left. A flat row under top-p takes two more passes over its logits, which the blocks of a team share.
#pragma once
#include "shortlist.cuh"

constexpr int BINS = Bins::BINS;

struct Goal {
  bool by_mass;
  u64 point;  // the cut is the token that holds this point of the count or the mass, from the top of the range
};

struct Search {
  static constexpr int LOW_BITS = 13;  // a weight goes into two words, so that neither can overflow

  struct Found {
    u64 above;  // the tally of the tokens above the range
    u32 members, least, most, tiles;
  };
  struct Shared {
    u32 low_words[BINS + 32], high_words[BINS + 32];  // with a bin a lane for what lies outside
    Key mine[LISTED], list[LISTED];                   // this block's finds, and the team's
    Groups groups;
    Found found;
    Range range;
    u64 point;
  };

  Shared& shared;
  Block& block;
  const Summed& s;  // the tallies become those of the kept tokens; only the team's first block gets them all
  const Team team;
  const int span;  // tiles a block of the team
  u64 above = 0;
  int listed = 0;

  __device__ Softmax weights(const Goal& goal) const { return goal.by_mass ? s.softmax : Softmax{0, 0, 1}; }
  __device__ u64 tally(float z) const { return ONE_TOKEN + s.softmax.mass(z); }

  __device__ void add(int bin, u64 weight) {
    atomicAdd(&shared.low_words[bin], u32(weight) % (1 << LOW_BITS));
    atomicAdd(&shared.high_words[bin], u32(weight >> LOW_BITS));
  }

  __device__ static u64 in_bin(const Shared& of, int bin) {
    return (u64(of.high_words[bin]) << LOW_BITS) + of.low_words[bin];
  }

  // Narrows the range to one bin of the histogram that `fill` makes, or to nothing if the goal is out of reach.
  template <class Fill>
  __device__ void narrow(Team among, Range& range, Goal& goal, float reach, Fill fill) {
    const Bins bins(range, reach);
#pragma unroll
    for (int i = 0; i < BINS; i += THREADS) shared.low_words[i + threadIdx.x] = shared.high_words[i + threadIdx.x] = 0;
    __syncthreads();
    fill(bins, [&](Key key) {
      if (range.holds(key)) add(bins.of(key), weights(goal).mass(logit_of(key)));
    });
    __syncthreads();
    shared.groups.fill(BINS, [&](int bin) { return in_bin(shared, bin); });
    among.sync();
    if (warp() == 0) {
      const auto over_team = [&](auto value) {
        u64 sum = value(shared);
#pragma unroll
        for (int other = 1; other < 8; ++other)
          if (other < among.size) sum += value(remote(shared, among.rank ^ other));
        return sum;
      };
      const u64 sum = over_team([](const Shared& of) { return of.groups.sums[lane()]; });
      const int bin = Groups::pick(BINS, sum, goal.point, [&](int bin) {
        return over_team([&](const Shared& of) { return in_bin(of, bin); });
      });
      shared.range = bin < 0 ? Range{range.low, range.low - 1} : bins[bin], shared.point = goal.point;
    }
    among.sync();
    range = shared.range, goal.point = shared.point;
  }

  __device__ void reset() {
    if (threadIdx.x == 0) shared.found = {0, 0, ~0u, 0, 0};
    __syncthreads();
  }

  // Lists those of this block's tiles that reach `low`, and clears their tallies. Returns their count. A pass starts
  // where the one before ended, since that is what L2 still holds.
  __device__ int activate(Key low, bool backwards) {
    reset();
    const int begin = team.rank * span, count = min(span, s.tiles - begin);
    EACH_THREAD(i, count) {
      const int tile = begin + (backwards ? count - 1 - i : i);
      s.tallies[tile] = 0;
      if (key_of(s.tops[tile], tile * WIDTH) >= low) s.active[atomicAdd(&shared.found.tiles, 1)] = tile;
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
          add(z[i] >= low & z[i] <= high ? bins.of_logit(z[i]) : BINS + lane(), weight.mass(z[i]));
        return 0u;
      };
      s.row.walk(s.active, count, visit, [&](int token, float z) { add_key(key_of(z, token)); });
    });
  }

  // Tallies the tokens above the range, and lists those in it. Returns whether they fit.
  __device__ bool collect(Range& range, int count) {
    const float low = logit_of(range.low), high = logit_of(range.high);
    u32 least = ~0u, most = 0;
    u64 mine = 0;
    const auto visit = [&](int tile, const Run<PER_LANE>& z) {
      u64 sum = 0;
      u32 tokens = 0;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) sum += s.softmax.mass(z[i] > high ? z[i] : MINUS_INF), tokens += z[i] > high;
      mine += sum += tokens * ONE_TOKEN;
      // A tile's tally has 53 bits, so two words will do.
      const u64 upper = __reduce_add_sync(ALL_LANES, u32(sum >> 24));
      sum = (upper << 24) + __reduce_add_sync(ALL_LANES, u32(sum) % (1 << 24));
      if (lane() == 0) s.tallies[tile] = sum;
      return z.between(low, high);
    };
    s.row.walk(s.active, count, visit, [&](int token, float z) {
      const Key key = key_of(z, token);
      if (key > range.high) {  // a tie
        add_atomically(s.tallies[u32(token) / WIDTH], tally(z)), mine += tally(z);
      } else if (key >= range.low) {
        if (const u32 at = atomicAdd(&shared.found.members, 1); at < LISTED) shared.mine[at] = key;
        least = min(least, ordered(z)), most = max(most, ordered(z));
      }
    });
    report(least, most);
    mine = warp_sum(mine);
    if (lane() == 0) add_atomically(shared.found.above, mine);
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
        EACH_STEP(i, from * span + team.place(), min((from + 1) * span, s.tiles), team.step())
          s.tallies[i] = remote(s.tallies[i], from);
    }
    team.sync();
    return listed <= LISTED;
  }

  __device__ void report(u32 least, u32 most) {
    least = __reduce_min_sync(ALL_LANES, least), most = __reduce_max_sync(ALL_LANES, most);
    if (lane() == 0 && most) atomicMin(&shared.found.least, least), atomicMax(&shared.found.most, most);
  }

  // Leaves a list that holds the cut. A range that is `promising` is likely to fit as it is.
  __device__ void list_around(Range& range, Goal& goal, bool promising) {
#pragma unroll 1
    for (float reach = REACH;; promising = !promising) {
      const int count = activate(range.low, !promising);
      if (!promising) narrow_by_row(range, goal, reach, count), reach = LARGEST;
      else if (collect(range, count)) return;
    }
  }

  // If the goal is out of reach, the whole range is kept.
  __device__ Key cut_in_list(Range range, Goal goal) {
    int members;
#pragma unroll 1
    while (true) {
      reset();
      u32 least = ~0u, most = 0;
      EACH_THREAD(i, listed) {
        const Key key = shared.list[i];
        if (!range.holds(key)) continue;
        if (const u32 at = atomicAdd(&shared.found.members, 1); at < 32) shared.mine[at] = key;
        least = min(least, u32(key >> 32)), most = max(most, u32(key >> 32));
      }
      report(least, most);
      __syncthreads();
      if ((members = shared.found.members) <= 32) break;
      range.tighten(shared.found.least, shared.found.most);
      narrow(Team{0, 1}, range, goal, LARGEST, [&](const Bins&, auto add_key) {
        EACH_THREAD(i, listed) add_key(shared.list[i]);
      });
    }
    if (warp() == 0) {
      const Key key = shared.mine[lane()];
      const u64 weight = lane() < members ? weights(goal).mass(logit_of(key)) : 0;
      u64 before = 0;
      EACH_STEP(i, 0, members, 1) {
        const u64 other = __shfl_sync(ALL_LANES, weight, i);
        if (shared.mine[i] > key) before += other;
      }
      const u32 found = __ballot_sync(ALL_LANES, goal.point - before < weight);
      shared.range.low = found ? shared.mine[__ffs(found) - 1] : range.low;
    }
    __syncthreads();
    return shared.range.low;
  }

  // Returns the cut of all the filters. No kept token lies below the bound.
  __device__ Key cut(Bound bound, float by_min_p) {
    const Filters& f = s.filters;
    const Key highest = key_of(s.softmax.top, 0);
    Key cut = lowest_key(bound.floor);
    bool again = false;
#pragma unroll 1
    for (int by_mass = !f.top_k; by_mass <= (f.top_p < 1 || !f.top_k); ++by_mass, again = true) {
      Goal goal{bool(by_mass), by_mass ? f.goal(s.mass) - 1 : f.top_k - 1};
      if (again) {
        u64 mass = 0;
        EACH_THREAD(i, listed) mass += shared.list[i] >= cut ? s.softmax.mass(logit_of(shared.list[i])) : 0;
        mass = block.sum(mass) + (above & MASS);
        goal.point = f.goal(mass) - 1;
        cut = max(cut, lowest_key(fmaxf(by_min_p, f.by_top_p(s.softmax, mass, s.row.vocab))));
      }
      Range range{cut, by_mass && f.top_p == 1 ? cut - 1 : highest};  // min-p alone needs no search
      if (!again || above) list_around(range, goal, range.empty() || bound.count < min(s.tiles, THREADS) * 7 / 8);
      cut = cut_in_list(range, goal);
    }
    EACH_THREAD(i, listed) {
      const Key key = shared.list[i];
      if (key >= cut) add_atomically(s.tallies[u32(token_of(key)) / WIDTH], tally(logit_of(key)));
    }
    __syncthreads();
    return cut;
  }
};
