// Walks through a block's queries and their tiles, a ring ahead of the products. A warp loads 16 rows of one half.
#pragma once
#include "attention_tile.cuh"

constexpr bool INDEXED = INDEX_BYTES;

struct Loads {
  const Arguments& p;
  Maps maps;
  Memory memory;
  int half, warp, head, token;
  int visible = 0;
  int place = 0, places = 0;  // below 0 are the raw keys before the query's first tile, and from 0 the compressed
  Index named = 0;            // the index at this lane's next place, read a tile ahead
  u32 gathering = 0;          // the barrier that waits for this warp's copies

  __device__ int column(int panel) const { return (half * PANELS + panel) * 64; }
  __device__ bool has_heads() const { return head < p.heads; }
  __device__ int key() const { return 16 * warp + threadIdx.x % 16; }
  __device__ u32 rows(int stage, int panel) const { return memory.keys(stage, half) + panel * PANEL + 2048 * warp; }

  __device__ void describe(int stage, Key mine) const {
    if (half == 0) {
      shared<float>(memory.biases(stage) + 4 * key()) = mine.row < 0 ? MINUS_INF : mine.bias * LOG2E;
      bool biased = __any_sync(~0u, mine.row < 0 || mine.bias != 0);
      shared<char>(memory.flags(stage) + warp) = (place >= places ? LAST : 0) | (biased ? BIASED : 0);
    }
  }

  template <class... Matrix>
  __device__ void by_tma(int stage, const TensorMap& map, int row, Matrix... matrix) const {
    if (!elected()) return barrier_arrive(memory.loaded(stage, half));
    barrier_expect(memory.loaded(stage, half), PANELS * 2048);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      tma_load(rows(stage, panel), map, matrix..., row, column(panel), memory.loaded(stage, half));
  }

  // A key that is not seen becomes zeros, whatever its row holds.
  __device__ void gather(int stage, const char* matrix, u32 pitch, int row) {
    u32 lane = threadIdx.x % 32, first_byte = 2 * column(0) + lane % 8 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int key = 4 * i + lane / 8, its_row = __shfl_sync(~0u, row, key);
      const char* from = matrix + first_byte + u64(u32(max(its_row, 0))) * pitch;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        bool inside = DIM % 128 == 0 || first_byte + 128 * panel < 2 * DIM;
        u32 to = rows(stage, panel) + key * 128 + (lane % 8 ^ key % 8) * 16;
        copy_async(to, from + 128 * panel, its_row >= 0 && inside);
      }
    }
    gathering = memory.loaded(stage, half);
  }

  __device__ void finish_gather() {
    if (!gathering) return;
    await_copies();
    tma_fence();
    barrier_arrive(gathering);
    gathering = 0;
  }

  // A query that sees fewer rows than it has indices must have some to skip. They are usually its last.
  __device__ int places_in_use() const {
    int all = p.sees.places<INDEXED>(visible), used = 0;
    if (visible >= all) return all;
#pragma unroll 4
    for (int at = threadIdx.x % 32; at < all; at += 32)
      if (p.sees.compressed<false>(token, p.sees.named<true>(token, at), visible).row >= 0) used = at + 1;
    return __reduce_max_sync(~0u, used);
  }

  // Loads q, and describes the first tile, which the scores load in its place.
  __device__ void query(int stage) {
    if ((token += p.turn) >= p.tokens) return;
    visible = p.sees.visible(token), places = INDEXED ? places_in_use() : visible;
    place = -(max(p.sees.raw_count(token) - own_rows(p), 0) + TILE - 1 & -TILE);
    describe(stage, {own_rows(p) ? p.sees.history + token + 1 - TILE + key() : -1, 0});
    by_tma(stage, maps.q, head, token);
    if (token + p.turn < p.tokens) prefetch_query(token + p.turn);
  }

  // The ring has no room for the next query yet, so it waits in L2, with its own row and its indices.
  __device__ void prefetch_query(int next) const {
    u32 thread = threadIdx.x % 128;
    if (half == 0 && 64 * thread < DIM) prefetch(p.kv + u64(p.sees.history + next) * p.kv_pitch + 128 * thread);
    if (half == 1 && INDEXED && 16 * thread < p.sees.listed) prefetch(p.sees.index_at(next, 16 * thread));
    if (has_heads() && elected())
      for (int panel = 0; panel < PANELS; ++panel) tma_prefetch(maps.q, next, head, column(panel));
  }

  __device__ void tile(int stage) {
    bool raw = place < 0;
    int start = raw ? p.sees.history + token + 1 - own_rows(p) + place : place;
    Key mine = {start + key() < p.sees.first_raw(token) ? -1 : start + key(), 0};
    if (!raw) mine = p.sees.compressed<MASK != 0>(token, INDEXED ? named : place + key(), visible);
    place += TILE;
    describe(stage, mine);
    bool adjacent = (raw || !INDEXED) && __all_sync(~0u, mine.row >= 0);
    if (adjacent) by_tma(stage, raw ? maps.kv : maps.compressed, start + 16 * warp);
    else gather(stage, raw ? p.kv : p.compressed, raw ? p.kv_pitch : p.compressed_pitch, mine.row);
  }

  // Every warp must have done with this warp's rows of the stage.
  __device__ void refill(int stage) {
    if (place >= places) query(stage);
    else tile(stage);
    if (INDEXED && place >= 0 && place < places) named = p.sees.named<true>(token, place + key());
  }
};
