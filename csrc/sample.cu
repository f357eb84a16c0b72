// Draws a token from each row of logits under top-k, top-p and min-p. The one read of the logits bounds it.
//
// A cluster takes a row. Its blocks sum up the row's tiles, unless a GEMM's epilogue has done so (SUMMARISED). The
// filters' cut is then found by search.cuh, which leaves the kept mass of each tile. One uniform number picks a tile,
// and a token in it, in the order of the ids. Where the settings keep few tokens, the first block does that alone and
// the others make room for the next row.
#include "search.cuh"

// The launcher defines THREADS and WIDTH, and BF16, FP16 and SUMMARISED as 0 or 1.
static_assert(WIDTH == 128 || (SUMMARISED && WIDTH % 64 == 0), "a stripe covers tiles of 128, and a lane loads 8 bytes");
static_assert(BINS % THREADS == 0 && THREADS % FEW == 0 && WARPS >= 8, "every block of a cluster of 8 needs a warp");

constexpr float LOG2E = 1.4426950408889634f, LN2 = 0.6931471805599453f;
constexpr int ALONE = 256;  // up to this top-k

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

struct Arguments {
  const Element* logits;
  const float* summaries;  // [3, tiles, pitch]
  long long* token;
  float *logp, *full_logp;
  long long *kept, *support;
  long long outer_stride, inner_stride, step;
  int inner, vocab, first, pitch, support_size, span;  // a block of a cluster sums up `span` tiles
  Setting temperature, top_k, top_p, min_p, seed, offset;
};

struct Filters {
  float scale, top_p, min_p;
  int top_k;  // 0 if it is off
  bool valid, greedy;

  __device__ Filters(const Arguments& p, int row) : top_p(p.top_p.as_real(row)), min_p(p.min_p.as_real(row)) {
    const float temperature = p.temperature.as_real(row);
    const long long k = p.top_k.as_whole(row);
    valid = temperature >= 0 && temperature <= LARGEST && k >= 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1;
    greedy = temperature == 0 || k == 1 || top_p == 0;
    scale = fminf(LOG2E / (temperature > 0 ? temperature : 1), LARGEST);
    top_k = k < p.vocab ? k : 0;
  }

  __device__ bool any() const { return top_k || top_p < 1 || min_p > 0; }
  __device__ bool need_team() const { return valid && !greedy && any() && (top_k == 0 || top_k > ALONE); }
};

// 53 bits of Philox4x32-10, as in philox.py.
__device__ inline double uniform(u64 seed, u64 offset, u32 stream) {
  u32 a = offset, b = offset >> 32, c = stream, d = 0, key[2] = {u32(seed), u32(seed >> 32)};
#pragma unroll
  for (int round = 0; round < 10; ++round, key[0] += 0x9E3779B9, key[1] += 0xBB67AE85) {
    const u64 x = u64(a) * 0xD2511F53, y = u64(c) * 0xCD9E8D57;
    a = u32(y >> 32) ^ b ^ key[0], b = y, c = u32(x >> 32) ^ d ^ key[1], d = x;
  }
  return (u64(a) << 21 | b >> 11) * 0x1p-53;
}

// Returns the cut, and leaves the kept tokens' tallies in the team's first block. `mass` is the whole row's.
__device__ inline Key filter(Search& search, const Filters& f, u64 mass, float lowest_top) {
  const Softmax& softmax = search.softmax;
  const auto key_at = [&](float bits) {  // of the logit that lies so far below the top
    return lowest_key(fmaxf(__fadd_ru(softmax.top, bits / softmax.scale), -LARGEST));
  };
  const Key highest = key_of(softmax.top, 0), by_min_p = key_at(log2f(f.min_p));
  Key cut = f.top_k && f.top_p < 1 ? lowest_key(-LARGEST) : by_min_p;  // top-p needs the mass of all that top-k keeps
  bool listed = false;
#pragma unroll 1
  for (int by_mass = !f.top_k; by_mass <= (f.top_p < 1 || !f.top_k); ++by_mass) {
    Goal goal{bool(by_mass), u64(f.top_k)};
    if (by_mass) {
      if (listed) mass = search.mass_from(cut);
      // Less the rounding of top_p to fp32, so that 3 of 10 equal tokens reach 0.3.
      goal.left = max(__double2ull_ru(double(f.top_p) * (1 - 0x1p-23) * mass), 1ull);
      // The tokens below this, however many, hold less than half of what is left out.
      const float negligible = log2f((1 - f.top_p) * (mass / softmax.unit) / (2 * search.row.vocab));
      cut = max(max(cut, by_min_p), key_at(negligible));
    }
    Range range{cut, by_mass && f.top_p == 1 ? cut - 1 : highest};  // min-p alone needs no search
    if (!listed || search.above) search.list_around(range, goal, lowest_top);
    cut = search.cut_in_list(range, goal), listed = true;
  }
  search.tally_from(cut);
  return cut;
}

// The arithmetic of softmax.py's log_probability, step for step, so that the trainer gets the same bits.
__device__ inline float log_probability(const Softmax& softmax, float z, u64 mass) {
  const float others = float(mass - min(softmax.mass(z), mass)) / softmax.unit, total = others + softmax.exponential(z);
  float log_sum = logf(total);
  if (z == softmax.top) log_sum = total == 1 ? others : __fmul_rn(log_sum, others / (total - 1));
  return __fmul_rn((z - softmax.top) * softmax.scale, LN2) - log_sum;
}

// One warp finds the token at `share` of the tile's kept mass. Returns its key.
__device__ inline Key draw_in_tile(const LogitRow& row, const Softmax& of_tile, int tile, Key cut, double share) {
  Run<PER_LANE> z[1];
  const int first[1] = {tile * WIDTH + lane() * PER_LANE};
  row.load(z, first);
  u64 masses[PER_LANE], mine = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) mine += masses[i] = key_of(z[0][i], first[0] + i) >= cut ? of_tile.mass(z[0][i]) : 0;
  const u64 total = warp_sum(mine);
  u64 point = min(__double2ull_rd(share * total), total - 1) - warp_before(mine);
  Key drawn = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; point -= masses[i++])
    if (point < masses[i]) drawn = key_of(z[0][i], first[0] + i);
  return warp_sum(drawn);
}

// The lowest kept ids, in order. It overwrites the tiles' maxima.
__device__ inline void write_support(Search& search, int* places, Key cut, long long* support, int size) {
  search.reset();
  search.block.scan(search.tallies, search.tiles, [&](int tile, u64 before, u64) {
    places[tile] = before / ONE_TOKEN;
    if (search.tallies[tile] && places[tile] < size) search.active[atomicAdd(&search.shared.found.tiles, 1)] = tile;
  });
  __syncthreads();
  const auto visit = [&](int tile, const Run<PER_LANE>& z) {
    const int first = tile * WIDTH + lane() * PER_LANE;
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) kept |= (key_of(z[i], first + i) >= cut) << i;
#pragma unroll 1
    for (int at = places[tile] + warp_before(__popc(kept)); kept && at < size; kept &= kept - 1)
      support[at++] = first + __ffs(kept) - 1;
    return 0u;
  };
  search.row.walk(search.active, search.shared.found.tiles, visit, [](int, float) {});
}

extern "C" __global__ __launch_bounds__(THREADS, 1024 / THREADS) void sample(const __grid_constant__ Arguments p) {
  __shared__ Search::Shared for_search;
  __shared__ Block::Shared for_block;
  __shared__ double chance;
  extern __shared__ u64 tallies[];  // at first, each tile's total and its count of finite logits
  const int tiles = (p.vocab + WIDTH - 1) / WIDTH, rank = cluster_rank(), blocks = cluster_size();
  float* tops = reinterpret_cast<float*>(tallies + tiles);

  const u32 here = cluster_index(), at = p.first + here, outer = here < p.inner ? 0 : here / p.inner;
  const LogitRow row{p.logits + outer * p.outer_stride + (here - outer * p.inner) * p.inner_stride, p.step, p.vocab};
  const int begin = rank * p.span + warp() * Stripe::TILES, end = min((rank + 1) * p.span, tiles);
  Stripe next;
  if (!SUMMARISED && begin < end) next.load(row, begin);  // ahead of the settings, which may come from memory too

  const Filters f(p, at);
  const Team team{rank, f.need_team() ? blocks : 1};
  if (threadIdx.x == THREADS - 1 && rank == 0)
    chance = f.greedy ? 0 : uniform(p.seed.as_whole(at), p.offset.as_whole(at), p.seed.stride ? 0 : at + 1);

  if (SUMMARISED) {
    for (int tile = threadIdx.x; tile < tiles && rank < team.size; tile += THREADS) {  // unrolled, to load at once
      const float* mine = p.summaries + tile * p.pitch + here;
      const float top = mine[0], total = mine[tiles * p.pitch], finite = mine[2 * tiles * p.pitch];
      tops[tile] = finite ? top : MINUS_INF, tallies[tile] = u64(u32(finite)) << 32 | __float_as_uint(total);
    }
    __syncthreads();
  } else {
    EACH_STEP(first, begin, end, WARPS * Stripe::TILES) {
      const Stripe stripe = next;
      if (first + WARPS * Stripe::TILES < end) next.load(row, first + WARPS * Stripe::TILES);
      const auto [top, total, finite] = stripe.summarise(f.scale);
      const int tile = first + lane() / Stripe::LANES;
      if (tile < end) tops[tile] = top, tallies[tile] = u64(finite) << 32 | __float_as_uint(total);
    }
    const Team all{rank, blocks};
    all.sync();
    if (blocks > 1) {
      const int from = all.source();
      if (rank < team.size && from != rank)
        EACH_STEP(tile, from * p.span + all.place(), min((from + 1) * p.span, tiles), all.step()) {
          const float top = remote(tops[tile], from);
          tallies[tile] = remote(tallies[tile], from), tops[tile] = top;
        }
      all.sync();
    }
  }
  if (rank >= team.size) return;

  Block block{for_block};
  const auto total_of = [&](int tile) { return __uint_as_float(u32(tallies[tile])); };
  u32 most = 0, least = ~0u;
  EACH_THREAD(tile, tiles) {
    most = max(most, total_of(tile) >= 0 ? ordered(tops[tile]) : ~0u);  // NaN and +inf both leave a total of NaN
    if (tops[tile] > MINUS_INF) least = min(least, ordered(tops[tile]));
  }
  const uint2 extremes = block.largest(most, ~least);
  Softmax softmax{from_ordered(extremes.x), f.scale, 0x1p43f};
  long long* support = p.support + u64(at) * p.support_size;
  if (!(f.valid && softmax.top > MINUS_INF)) {
    if (rank) return;
    if (threadIdx.x == 0) p.token[at] = -1, p.kept[at] = 0, p.logp[at] = p.full_logp[at] = __int_as_float(0x7fc00000);
    EACH_THREAD(i, p.support_size) support[i] = -1;
    return;
  }

  const auto mass_of = [&](int tile) {
    return __float2ull_rn(total_of(tile) * softmax.exponential(tops[tile]) * softmax.unit);
  };
  u64 whole_mass = 0;
  EACH_THREAD(tile, tiles) whole_mass += mass_of(tile);
  whole_mass = block.sum(whole_mass);
  const int excess = 20 - __clzll(whole_mass);
  whole_mass >>= excess, softmax.unit = 1ull << (43 - excess);

  unsigned short* active = reinterpret_cast<unsigned short*>(tops + tiles);
  Search search{for_search, block, team, row, softmax, tiles, team.size > 1 ? p.span : tiles, tops, tallies, active};
  Key cut = lowest_key(f.greedy ? softmax.top : -LARGEST);
  if (f.greedy || !f.any()) {
    EACH_THREAD(tile, tiles)
      tallies[tile] = f.greedy ? tops[tile] == softmax.top : (tallies[tile] >> 32) * ONE_TOKEN + mass_of(tile);
  } else {
    cut = filter(search, f, whole_mass, from_ordered(~extremes.y));
    if (rank) return;
  }
  __syncthreads();

  const Located tile =
      block.locate(tallies, tiles, MASS, [&](u64 mass) { return min(__double2ull_rd(chance * mass) + 1, mass); });
  const int kept = f.greedy ? 1 : tile.total / ONE_TOKEN;
  if (warp() == 0) {
    const u64 mass = tile.total & MASS;
    const double share = (chance * mass - tile.before) / (tallies[tile.index] & MASS);
    const Key drawn = draw_in_tile(row, Softmax{tops[tile.index], f.scale, 0x1p36f}, tile.index, cut, share);
    const float logp = log_probability(softmax, logit_of(drawn), lane() == 0 && f.any() ? mass : whole_mass);
    if (lane() == 0) p.token[at] = token_of(drawn), p.kept[at] = kept, p.logp[at] = f.greedy ? 0 : logp;
    if (lane() == 1) p.full_logp[at] = logp;
    if (lane() == 2 && f.greedy && p.support_size) support[0] = token_of(drawn);
  }
  EACH_STEP(i, kept + threadIdx.x, p.support_size, THREADS) support[i] = -1;
  if (p.support_size && !f.greedy) write_support(search, reinterpret_cast<int*>(tops), cut, support, p.support_size);
}
