// Draws a token from each row of logits under top-k, top-p and min-p. The one read of the logits bounds it.
//
// A cluster takes a row. Its blocks sum up the row's tiles, unless a GEMM's epilogue has done so (SUMMARISED). A row
// that keeps few tokens then takes the route of shortlist.cuh in the first block, while the others make room for the
// next row. Any other takes that of search.cuh. One uniform number picks the token, in the order of the ids.
//
// After the read, every instruction that all warps run costs about 8 cycles. That is why the short route exists: the
// long one alone took 9 us more under top-k. Blocks of 256 threads lost at every batch under 1,024.
#include "search.cuh"

// The launcher defines THREADS and WIDTH, and BF16, FP16 and SUMMARISED as 0 or 1.
static_assert(WIDTH == 128 || (SUMMARISED && WIDTH % 64 == 0), "a stripe's tiles have 128, and a lane loads 8 bytes");
static_assert(BINS % THREADS == 0 && THREADS % FEW == 0 && WARPS >= 8, "every block of a cluster of 8 needs a warp");

constexpr int ALONE = 256;  // up to this top-k, the first block needs no help

struct Arguments {
  const Element* logits;
  const float* summaries;  // [3, tiles, pitch]
  long long* token;
  float *logp, *full_logp;
  long long *kept, *support;
  long long outer_stride, inner_stride, step;
  int inner, vocab, first, pitch, support_size, span;  // a block of a cluster sums up `span` tiles
  Settings settings;
};

// Until a search overwrites it, a tile's tally holds its total in place of a mass.
__device__ inline u64 summary_tally(u32 finite, float total) { return finite * ONE_TOKEN + __float_as_uint(total); }
__device__ inline float total_of(u64 tally) { return __uint_as_float(u32(tally)); }

// One warp finds the token at `point` of the tile's kept mass, which was summed as `mass`. Returns its key.
__device__ inline Key draw_in_tile(const Summed& s, const Softmax& softmax, int tile, Key cut, u64 point, u64 mass) {
  Run<PER_LANE> z[1];
  const int first[1] = {tile * WIDTH + lane() * PER_LANE};
  s.row.load(z, first);
  u64 masses[PER_LANE], mine = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const bool kept = key_of(z[0][i], first[0] + i) >= cut;
    mine += masses[i] = kept ? max(softmax.mass(z[0][i]), u64(z[0][i] == s.tops[tile])) : 0;
  }
  // An unfiltered tile's mass comes from a sum in fp32, so the point is stretched to the sum here.
  const u64 before = warp_before(mine), total = __shfl_sync(ALL_LANES, before + mine, 31);
  point += (long long)(point * __fdividef((long long)(total - mass), mass));
  point = min(point, total - 1) - before;
  Key drawn = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; point -= masses[i++])
    if (point < masses[i]) drawn = key_of(z[0][i], first[0] + i);
  return warp_sum(drawn);
}

// The lowest kept ids, in order. It overwrites the tiles' maxima.
__device__ inline void write_support(const Summed& s, Block& block, u32& count, Key cut, long long* support, int size) {
  int* places = reinterpret_cast<int*>(s.tops);
  if (threadIdx.x == 0) count = 0;
  const u64 all = block.scan(s.tallies, s.tiles, [&](int tile, u64 before) {
    places[tile] = before / ONE_TOKEN;
    if (s.tallies[tile] >= ONE_TOKEN && places[tile] < size) s.active[atomicAdd(&count, 1)] = tile;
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
  s.row.walk(s.active, count, visit, [](int, float) {});
  EACH_STEP(i, int(all / ONE_TOKEN) + threadIdx.x, size, THREADS) support[i] = -1;
}

extern "C" __global__ __launch_bounds__(THREADS, 1024 / THREADS) void sample(const __grid_constant__ Arguments p) {
  struct Shared {
    union {
      Shortlist::Shared shortlist;
      Search::Shared search;
    };
    Block::Shared block;
    Groups groups;
    Shortlist::Counts counts;
    u64 chance;
  };
  __shared__ Shared shared;
  extern __shared__ u64 tallies[];
  const int tiles = (p.vocab + WIDTH - 1) / WIDTH, rank = cluster_rank(), blocks = cluster_size();
  float* tops = reinterpret_cast<float*>(tallies + tiles);

  const u32 here = cluster_index(), at = p.first + here, outer = here < p.inner ? 0 : here / p.inner;
  const LogitRow row{p.logits + outer * p.outer_stride + (here - outer * p.inner) * p.inner_stride, p.step, p.vocab};
  const int begin = rank * p.span + warp() * Stripe::TILES, end = min((rank + 1) * p.span, tiles);
  Stripe next;
  if (!SUMMARISED && begin < end) next.load(row, begin);  // ahead of the settings, which may come from memory too

  if (threadIdx.x == THREADS - 1) shared.counts = {}, shared.chance = p.settings.chance(at);
  const Filters f(p.settings, at, p.vocab);
  Team team{rank, f.valid && f.any() && (f.top_k == 0 || f.top_k > ALONE) ? blocks : 1};

  if (SUMMARISED) {
#pragma unroll 2
    for (int tile = threadIdx.x; tile < tiles && rank < team.size; tile += THREADS) {
      const float* mine = p.summaries + tile * p.pitch + here;
      const float top = mine[0], total = mine[tiles * p.pitch], finite = mine[2 * tiles * p.pitch];
      tops[tile] = finite ? top : MINUS_INF, tallies[tile] = summary_tally(finite, total);
    }
    __syncthreads();
  } else {
    EACH_STEP(first, begin, end, WARPS * Stripe::TILES) {
      const Stripe stripe = next;
      if (first + WARPS * Stripe::TILES < end) next.load(row, first + WARPS * Stripe::TILES);
      const auto [top, total, finite] = stripe.summarise(f.scale);
      const int tile = first + lane() / Stripe::LANES;
      if (tile < end) tops[tile] = top, tallies[tile] = summary_tally(finite, total);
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

  Block block{shared.block};
  float own = MINUS_INF;
  bool broken = !f.valid;
  EACH_THREAD(tile, tiles) own = fmaxf(own, tops[tile]), broken |= !(total_of(tallies[tile]) >= 0);  // by NaN or +inf
  const uint2 extremes = block.largest(broken ? ~0u : ordered(own), own > MINUS_INF ? ~ordered(own) : 0);
  const Softmax by_top{from_ordered(extremes.x), f.scale, 0x1p43f};
  long long* support = p.support + u64(at) * p.support_size;
  if (!(by_top.top > MINUS_INF)) {
    if (rank) return;
    if (threadIdx.x == 0) p.token[at] = -1, p.kept[at] = 0, p.logp[at] = p.full_logp[at] = __int_as_float(0x7fc00000);
    EACH_THREAD(i, p.support_size) support[i] = -1;
    return;
  }

  const auto whole_tile = [&](int tile) {
    return __float2ull_rn(total_of(tallies[tile]) * by_top.exponential(tops[tile]) * by_top.unit);
  };
  shared.groups.fill(tiles, whole_tile);
  __syncthreads();
  const u64 whole = warp_sum(shared.groups.sums[lane()]);
  const int excess = 20 - __clzll(whole);  // of bits, over a tally's
  const Softmax softmax{by_top.top, f.scale, __int_as_float(127 + 43 - excess << 23)};
  const Summed s{row, f, softmax, whole >> excess, tiles, tops, tallies, reinterpret_cast<unsigned short*>(tops + tiles)};
  const auto finish = [&](Drawn drawn) {
    const float logp = softmax.log_probability(logit_of(drawn.key), lane() ? s.mass : drawn.mass);
    if (lane() == 0) p.token[at] = token_of(drawn.key);
    if (lane() < 2) (lane() ? p.full_logp : p.logp)[at] = logp;
  };

  Key cut = lowest_key(-LARGEST);
  if (f.any()) {
    const float by_min_p = f.by_min_p(softmax);
    float floor = f.top_k && f.top_p < 1 ? -LARGEST : by_min_p;  // top-p needs the mass of all that top-k keeps
    if (!f.top_k && f.top_p < 1) floor = fmaxf(floor, f.by_top_p(softmax, s.mass, p.vocab));
    const Bound bound = raise(s, block, floor, own, from_ordered(~extremes.y));
    if (bound.count <= FEW) {
      if (rank) return;
      Shortlist shortlist{shared.shortlist, shared.counts, s};
      if (shortlist.gather(block, bound.floor)) {
        shortlist.rank();
        if (warp() == 0) finish(shortlist.draw(shared.chance, by_min_p, p.kept[at], support, p.support_size));
        return;
      }
      team.size = 1;
    }
    cut = Search{shared.search, block, s, team, team.size > 1 ? p.span : tiles}.cut(bound, by_min_p);
    if (rank) return;
    shared.groups.fill(tiles, [&](int tile) { return tallies[tile] & MASS; });
    __syncthreads();
  }

  if (warp() == 0) {
    const auto kept_of = [&](int tile) { return f.any() ? tallies[tile] & MASS : whole_tile(tile); };
    const u64 sum = shared.groups.sums[lane()], mass = f.any() ? warp_sum(sum) : whole;
    u64 point = __umul64hi(shared.chance, mass);
    const int tile = Groups::pick(tiles, sum, point, kept_of);
    finish({draw_in_tile(s, f.any() ? softmax : by_top, tile, cut, point, kept_of(tile)), f.any() ? mass : s.mass});
  } else if (warp() == 1) {
    u32 kept = 0;
    EACH_STEP(tile, lane(), tiles, 32) kept += tallies[tile] / ONE_TOKEN;
    p.kept[at] = __reduce_add_sync(ALL_LANES, kept);
  }
  if (p.support_size) write_support(s, block, shared.counts.tiles, cut, support, p.support_size);
}
