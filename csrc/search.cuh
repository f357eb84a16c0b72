// The sampler's long route, for any row. It finds each filter's cut: the key at which the count or the mass of the
// tokens, from the highest down, reaches a goal.
//
// Nothing is sorted. Histograms narrow the range of keys until its tokens fit a list in shared memory, and again until
// one is left. A flat row under top-p takes two more passes over its logits, which the blocks of a team share.
#pragma once
#include "shortlist.cuh"

constexpr int BINS = Bins::BINS;
constexpr bool TEAMS = THREADS == 512;  // smaller blocks take narrow rows, alone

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
    Key mine[TEAMS ? LISTED : 32], list[LISTED];      // this block's finds, and the team's
    Groups groups;
    Found found;
    Range range;
    Key cut;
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

  __device__ static u64 in_bin(const Shared& of, int bin) {
    return (u64(of.high_words[bin]) << LOW_BITS) + of.low_words[bin];
  }

  // The atomic sums bound this pass, so it takes one a token: masses are rounded to the high word. Bins of equal width
  // need no keys either, since a first range holds all ties at its top, and more ties at its bottom do no harm.
  __device__ void fill_roughly(const Bins& bins, const Goal& goal, int count) {
    const float low = logit_of(bins.range.low);
    const Softmax weight = weights(goal);
    const float unit = goal.by_mass ? weight.unit / (1 << LOW_BITS) : 1;
    u32* words = goal.by_mass ? shared.high_words : shared.low_words;
    const auto visit = [&](int, const Stripe& z) {
#pragma unroll
      for (int i = 0; i < z.SIZE; ++i) {
        const int bin = z[i] >= low ? bins.of_logit(z[i]) : BINS + lane();
        atomicAdd(words + bin, __float2uint_rn(weight.exponential(z[i]) * unit));
      }
      return 0u;
    };
    LogitRow(s.row).walk<true>(s.active(), count, visit, [](int, float) {});
  }

  // Narrows the range to the bins that can hold the goal's point, or to nothing if it is out of reach. The histogram
  // is over the list, or over `count` active tiles. `first` says that the range still reaches the row's top.
  __device__ void narrow(Range& range, const Goal& goal, bool in_list, int count, bool first) {
    const Team among = in_list ? Team{0, 1} : team;
    const Bins bins(range, first ? REACH : LARGEST);
    const bool rough = first && !in_list && bins.density;
#pragma unroll
    for (int i = 0; i < BINS; i += THREADS) shared.low_words[i + threadIdx.x] = shared.high_words[i + threadIdx.x] = 0;
    __syncthreads();
    const auto add = [&](Key key) {
      if (!range.holds(key)) return;
      const u64 weight = weights(goal).mass(logit_of(key));
      atomicAdd(&shared.low_words[bins.of(key)], u32(weight) % (1 << LOW_BITS));
      atomicAdd(&shared.high_words[bins.of(key)], u32(weight >> LOW_BITS));
    };
    const auto visit = [&](int, const Stripe& z) { return z.between(logit_of(range.low), logit_of(range.high)); };
    if (in_list) EACH_THREAD(i, listed) add(shared.list[i]);
    else if (rough) fill_roughly(bins, goal, count);
    else s.row.walk<false>(s.active(), count, visit, [&](int token, float z) { add(key_of(z, token)); });
    __syncthreads();
    shared.groups.fill(BINS, [&](int bin) { return in_bin(shared, bin); });
    among.sync();
    if (warp() == 0) choose(bins, among, goal.point, rough && goal.by_mass ? u64(s.row.vocab) << LOW_BITS - 1 : 0);
    among.sync();
    range = shared.range;
  }

  // By one warp. The sums of the bins may be off by `slack` in all.
  __device__ void choose(const Bins& bins, Team among, u64 point, u64 slack) {
    const auto over_team = [&](auto value) {
      u64 sum = value(shared);
      if (among.size > 1) {
#pragma unroll
        for (int other = 1; other < 8; ++other)
          if ((among.rank ^ other) < among.size) sum += value(remote(shared, among.rank ^ other));
      }
      return sum;
    };
    const u64 of_group = over_team([](const Shared& of) { return of.groups.sums[lane()]; });
    Range range{bins.range.low, bins.range.low - 1};
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      u64 left = side ? point + slack : point - min(point, slack), weight;
      const int bin = Groups::pick(BINS, of_group, left, [&](int bin) {
        return weight = over_team([&](const Shared& of) { return in_bin(of, bin); });
      });
      range.low = bins.range.low;
      if (bin < 0) break;
      const Range found = bins[bin];
      range = {found.low, side ? range.high : point < slack ? bins.range.high : found.high};
      if (left + 2 * slack < __shfl_sync(ALL_LANES, weight, bin)) break;
    }
    shared.range = range;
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
      s.tallies()[tile] = 0;
      if (key_of(s.tops()[tile], tile * WIDTH) >= low) s.active()[atomicAdd(&shared.found.tiles, 1)] = tile;
    }
    __syncthreads();
    return shared.found.tiles;
  }

  // Tallies the tokens above the range, and lists those in it. Returns whether they fit.
  __device__ bool collect(Range& range, int count) {
    const float low = logit_of(range.low), high = logit_of(range.high);
    u32 least = ~0u, most = 0;
    u64 mine = 0;
    const Softmax softmax = s.softmax;
    const auto visit = [&](int tile, const Stripe& z) {
      MassSum masses;
      u32 over = 0, reach = 0;
#pragma unroll
      for (int i = 0; i < z.SIZE; ++i) {
        masses.add(softmax, z[i] > high ? z[i] : MINUS_INF);
        if (z[i] > high) over += 1u << i;
        if (z[i] >= low) reach += 1u << i;
      }
      const u64 own = masses.total() + __popc(over) * ONE_TOKEN, sum = z.sum(own);
      mine += own;
      if (tile != NO_TILE) s.tallies()[tile] = sum;
      return reach & ~over;
    };
    LogitRow(s.row).walk<true>(s.active(), count, visit, [&](int token, float z) {
      const Key key = key_of(z, token);
      if (key > range.high) {  // a tie
        add_atomically(s.tallies()[u32(token) / WIDTH], tally(z)), mine += tally(z);
      } else if (key >= range.low) {
        if (const u32 at = append(shared.found.members); at < LISTED) (TEAMS ? shared.mine : shared.list)[at] = key;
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
    } else if (TEAMS) {
      const int from = team.source(), members = __shfl_sync(ALL_LANES, found.members, from);
      const int before = __reduce_add_sync(ALL_LANES, lane() < from ? found.members : 0);
      EACH_STEP(i, team.place(), members, team.step()) shared.list[before + i] = remote(shared.mine[i], from);
      if (team.rank == 0 && from > 0)
        EACH_STEP(i, from * span + team.place(), min((from + 1) * span, s.tiles), team.step())
          s.tallies()[i] = remote(s.tallies()[i], from);
    }
    team.sync();
    return listed <= LISTED;
  }

  __device__ void report(u32 least, u32 most) {
    least = __reduce_min_sync(ALL_LANES, least), most = __reduce_max_sync(ALL_LANES, most);
    if (lane() == 0 && most) atomicMin(&shared.found.least, least), atomicMax(&shared.found.most, most);
  }

  // Gathers the list's keys that lie in the range, if a warp can hold them, and sums the weights of those above.
  __device__ bool collect_from_list(Range& range, const Goal& goal, u64& weight_above) {
    reset();
    u32 least = ~0u, most = 0;
    u64 mine = 0;
    EACH_THREAD(i, listed) {
      const Key key = shared.list[i];
      if (key > range.high) mine += weights(goal).mass(logit_of(key));
      if (!range.holds(key)) continue;
      if (const u32 at = append(shared.found.members); at < 32) shared.mine[at] = key;
      least = min(least, u32(key >> 32)), most = max(most, u32(key >> 32));
    }
    report(least, most);
    weight_above = block.sum(mine);
    if (shared.found.members <= 32) return true;
    range.tighten(shared.found.least, shared.found.most);
    return false;
  }

  // Narrows and collects in turns, first over the row and then over the list. It starts by collecting where the range
  // is `promising`. If the goal is out of reach, the whole range is kept.
  __device__ Key find(Range range, const Goal whole, bool in_list, bool promising) {
    Goal goal = whole;
    const Key highest = range.high;
#pragma unroll 1
    for (bool first = true;;) {
      const int count = in_list ? 0 : activate(range.low, !promising);
      if (!promising) {
        narrow(range, goal, in_list, count, first);
        // If all that top-k keeps fit the list, top-p needs no further pass over the row.
        if (first && !in_list && !goal.by_mass && s.filters.has_top_p() && goal.point < LISTED * 3 / 4)
          range.high = highest;
        promising = true, first = false;
        continue;
      }
      u64 in_list_above = 0;
      const bool fits = in_list ? collect_from_list(range, goal, in_list_above) : collect(range, count);
      goal.point = whole.point - in_list_above - (goal.by_mass ? above & MASS : above / ONE_TOKEN);
      if (fits && in_list) break;
      in_list |= fits, promising = fits && listed <= 32;
    }
    if (warp() == 0) {
      const int members = shared.found.members;
      const Key key = shared.mine[lane()];
      const u64 weight = lane() < members ? weights(goal).mass(logit_of(key)) : 0;
      u64 before = 0;
      EACH_STEP(i, 0, members, 1) {
        const u64 other = __shfl_sync(ALL_LANES, weight, i);
        if (shared.mine[i] > key) before += other;
      }
      const u32 found = __ballot_sync(ALL_LANES, goal.point - before < weight);
      shared.cut = found ? shared.mine[__ffs(found) - 1] : range.low;
    }
    __syncthreads();
    return shared.cut;
  }

  // Returns the cut of all the filters. No kept token lies below the bound.
  __device__ Key cut(Bound bound, float by_min_p) {
    const Filters& f = s.filters;
    const Key highest = key_of(s.softmax.top, 0);
    Key cut = lowest_key(bound.floor);
    bool again = false;
#pragma unroll 1
    for (int by_mass = !f.has_top_k(); by_mass <= (f.has_top_p() || !f.has_top_k()); ++by_mass, again = true) {
      Goal goal{bool(by_mass), by_mass ? f.goal(s.mass) - 1 : f.top_k - 1};
      if (again) {
        u64 mass = 0;
        EACH_THREAD(i, listed) mass += shared.list[i] >= cut ? s.softmax.mass(logit_of(shared.list[i])) : 0;
        mass = block.sum(mass) + (above & MASS);
        goal.point = f.goal(mass) - 1;
        cut = max(cut, lowest_key(fmaxf(by_min_p, f.by_top_p(s.softmax, mass, s.row.vocab))));
      }
      Range range{cut, by_mass && !f.has_top_p() ? cut - 1 : highest};  // min-p alone needs no search
      const bool in_list = again && !above, few_tiles = bound.count < min(s.tiles, THREADS) * 7 / 8;
      cut = find(range, goal, in_list, in_list ? listed <= 32 : few_tiles || range.empty());
    }
    EACH_THREAD(i, listed) {
      const Key key = shared.list[i];
      if (key >= cut) add_atomically(s.tallies()[u32(token_of(key)) / WIDTH], tally(logit_of(key)));
    }
    __syncthreads();
    return cut;
  }
};
