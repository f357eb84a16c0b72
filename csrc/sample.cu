// Draws a token from each row of logits under top-k, top-p and min-p. The one read of the logits bounds it.
//
// A cluster takes a row. Its blocks sum up the row's tiles, unless a GEMM's epilogue has done so (SUMMARISED). A row
// that keeps few tokens then takes the route of shortlist.cuh in the first block, while the others make room for the
// next row. Any other takes that of search.cuh. One uniform number picks the token, in the order of the ids.
//
// After the read, time follows the length of the code, so the short route saves 8 us over a search by histograms.
// What lost on an H100: blocks of 256 threads for wide rows, below batch 1,024; more blocks a row, to keep flat rows
// in L2.
#include "draw.cuh"
#include "search.cuh"

// The launcher defines what the headers ask for, and SUMMARISED as 0 or 1.
static_assert(BINS % THREADS == 0 && THREADS % FEW == 0, "each thread takes as many bins, and tokens, as the others");

constexpr int ALONE = 256;  // up to this top-k, the first block needs no help

struct Arguments {
  const Element* logits;
  const float4* summaries;  // [rows, tiles]: the top, the total and the count of finite logits
  long long* token;
  float *logp, *full_logp;
  long long *kept, *support;
  long long outer_stride, inner_stride, step;
  int inner, vocab, first, support_size, span;  // a block of a cluster sums up `span` tiles
  Settings settings;
};

// Until a search overwrites it, a tile's tally holds its total in place of a mass.
__device__ inline u64 summary_tally(u32 finite, float total) { return finite * ONE_TOKEN + __float_as_uint(total); }
__device__ inline float total_of(u64 tally) { return __uint_as_float(u32(tally)); }

struct Shared {
  union {
    Shortlist::Shared shortlist;
    Search::Shared search;
  };
  Block::Shared block;
  Groups groups;
  Shortlist::Counts counts;
  Summed summed;  // for the long route, whose passes need the registers
  u64 chance;
  int team_size;
  u32 top_tile;  // the first that has the row's top logit
};
__shared__ Shared on_chip;

// By one warp.
__device__ inline void write_draw(const Arguments& p, u32 at, const Summed& s, Drawn drawn) {
  const float logp = s.softmax.log_probability(logit_of(drawn.key), lane() ? s.mass : drawn.mass);
  if (lane() == 0) p.token[at] = token_of(drawn.key);
  if (lane() < 2) (lane() ? p.full_logp : p.logp)[at] = logp;
}

// Called, not inlined, so that its code lies after the rest.
__device__ __noinline__ void support_by_tiles(const Arguments& p, const Tiles tiles, const LogitRow row, Key cut) {
  write_support(tiles, row, Block{on_chip.block}, cut, p.support + u64(p.first + cluster_index()) * p.support_size,
                p.support_size);
}

// Beside top-k it is rarely taken, and is called so that it leaves the short route its registers. Otherwise it is
// inlined: with a cold L2, code that lies far into the kernel runs several microseconds slower.
#if TOP_K
__noinline__
#endif
__device__ void long_route(const Arguments& p, Team team, Bound bound, float by_min_p) {
  const Summed& s = on_chip.summed;
  Block block{on_chip.block};
  const Key cut = Search{on_chip.search, block, s, team, team.size > 1 ? p.span : s.tiles}.cut(bound, by_min_p);
  if (team.rank) return;
  const auto mass_of = [&](int tile) { return s.tallies()[tile] & MASS; };
  on_chip.groups.fill(s.tiles, mass_of);
  __syncthreads();
  const u32 at = p.first + cluster_index();
  if (warp() == 0) write_draw(p, at, s, draw_by_tiles(s, s.softmax, cut, on_chip.chance, on_chip.groups, mass_of));
  if (warp() == 1) p.kept[at] = count_kept(s);
  if (p.support_size) support_by_tiles(p, s, s.row, cut);
}

extern "C" __global__ __launch_bounds__(THREADS, 1024 / THREADS) void sample(const __grid_constant__ Arguments p) {
  const int tiles = (p.vocab + WIDTH - 1) / WIDTH, rank = cluster_rank(), blocks = cluster_size();
  float* tops = Tiles{tiles}.tops();
  u64* tallies = Tiles{tiles}.tallies();

  const u32 here = cluster_index(), at = p.first + here, outer = here < p.inner ? 0 : here / p.inner;
  const LogitRow row{p.logits + outer * p.outer_stride + (here - outer * p.inner) * p.inner_stride, p.step, p.vocab};
  const int begin = rank * p.span + warp() * STRIPE_TILES, end = min((rank + 1) * p.span, tiles);
  Stripe next;  // loaded ahead of the settings, which may come from memory too
  if (!SUMMARISED && begin < end) row.load(next, min(begin + lane() / STRIPE_LANES, end - 1));

  const float scale = p.settings.scale(at);
  if (threadIdx.x == THREADS - 1) on_chip.counts = {}, on_chip.top_tile = ~0u, on_chip.chance = p.settings.chance(at);
  if (threadIdx.x == THREADS - 33) {
    const Filters f = on_chip.summed.filters = Filters::of(p.settings, at, p.vocab);
    on_chip.team_size = f.valid && !f.is_greedy() && f.any() && (!f.has_top_k() || f.top_k > ALONE) ? blocks : 1;
  }

  if (SUMMARISED) {
#pragma unroll 2
    for (int tile = threadIdx.x; tile < tiles; tile += THREADS) {
      const auto [top, total, finite, _] = p.summaries[here * tiles + tile];
      tops[tile] = finite ? top : MINUS_INF, tallies[tile] = summary_tally(finite, total);
    }
    __syncthreads();
  } else {
    EACH_STEP(first, begin, end, WARPS * STRIPE_TILES) {
      const Stripe stripe = next;
      const int tile = first + lane() / STRIPE_LANES;
      if (first + WARPS * STRIPE_TILES < end) row.load(next, min(tile + WARPS * STRIPE_TILES, end - 1));
      const auto [top, total, finite] = summarise(stripe, scale);
      if (tile < end) tops[tile] = top, tallies[tile] = summary_tally(finite, total);
    }
    const Team all{rank, blocks};
    all.sync();
    if (blocks > 1) {
      const int from = all.source();
      if (rank < on_chip.team_size && from != rank)
        EACH_STEP(tile, from * p.span + all.place(), min((from + 1) * p.span, tiles), all.step()) {
          const float top = remote(tops[tile], from);
          tallies[tile] = remote(tallies[tile], from), tops[tile] = top;
        }
      all.sync();
    }
  }
  Team team{rank, on_chip.team_size};
  if (rank >= team.size) return;
  const Filters f = on_chip.summed.filters;

  Block block{on_chip.block};
  float own = MINUS_INF;
  bool broken = !f.valid;
  EACH_THREAD(tile, tiles) own = fmaxf(own, tops[tile]), broken |= !(total_of(tallies[tile]) >= 0);  // by NaN or +inf
  const uint2 extremes = block.largest(broken ? ~0u : ordered(own), own > MINUS_INF ? ~ordered(own) : 0);
  const Softmax by_top{from_ordered(extremes.x), scale, 0x1p43f};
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
  on_chip.groups.fill(tiles, whole_tile);
  if (f.is_greedy() && own == by_top.top)
    EACH_THREAD(tile, tiles) if (tops[tile] == own) atomicMin(&on_chip.top_tile, tile);
  __syncthreads();
  const u64 whole = warp_sum(on_chip.groups.sums[lane()]);
  const int excess = 20 - __clzll(whole);  // of bits, over a tally's
  const Softmax softmax{by_top.top, scale, __int_as_float(127 + 43 - excess << 23)};
  const Summed s{{tiles}, row, f, softmax, whole >> excess};

  if (f.is_greedy()) {
    if (warp()) return;
    const Key key = top_in_tile(s, on_chip.top_tile);
    write_draw(p, at, s, {key, 0});
    p.kept[at] = 1;
    EACH_STEP(i, lane(), p.support_size, 32) support[i] = i ? -1 : token_of(key);
    return;
  }
  if (!f.any()) {
    if (warp() == 0) {
      const Key key = draw_by_tiles(s, by_top, 0, on_chip.chance, on_chip.groups, whole_tile).key;
      write_draw(p, at, s, {key, s.mass});
    }
    if (warp() == 1) p.kept[at] = count_kept(s);
    if (p.support_size) support_by_tiles(p, s, row, lowest_key(-LARGEST));
    return;
  }

  const float by_min_p = f.by_min_p(softmax);
  float floor = f.has_top_k() && f.has_top_p() ? -LARGEST : by_min_p;  // top-p needs the mass of all that top-k keeps
  if (!f.has_top_k() && f.has_top_p()) floor = fmaxf(floor, f.by_top_p(softmax, s.mass, p.vocab));
  const Bound bound = raise(s, block, floor, own, from_ordered(~extremes.y));
  if (bound.count <= FEW && f.top_k <= FEW) {
    if (rank) return;
    Shortlist shortlist{on_chip.shortlist, on_chip.counts, s};
    if (shortlist.gather(block, bound.floor)) {
      shortlist.rank();
      if (warp() == 0)
        write_draw(p, at, s, shortlist.draw(on_chip.chance, by_min_p, p.kept[at], support, p.support_size));
      return;
    }
    team.size = 1;
  }
  if (threadIdx.x == 0) on_chip.summed = s;
  __syncthreads();
  long_route(p, team, bound, by_min_p);
}
