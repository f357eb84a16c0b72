// The products of logp_tiles.cu and screened_tiles.cu: hidden states times the head, in tiles of 128 rows x 192 tokens
// that stay in the accumulators. The tensor cores bound them, and under load the card's power limit.
//
// The two warpgroups take turns: while one multiplies, the other finishes its tile, so the epilogue costs no time.
//
// What lost on an H100: both warpgroups on one 128 x 256 tile (the epilogue shows: 5 to 10% slower); 64 x 256
// tiles in turns, or no multicast (L2 traffic, over 20% slower).
#pragma once
#include "logp_stages.cuh"

static_assert(BM == 128 && BN == 192, "a warpgroup's tile is two WGMMAs of 64 x 192");

using Sums = float[2][BN / 2];

// The four lanes of a quad share a row.
__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// A value for each of a tile's tokens. They come by shuffles: the assembler would hoist 24 loads, and spill.
struct ByToken {
  const float2* mine;
  float2 held;

  __device__ ByToken(const float* values) : mine(reinterpret_cast<const float2*>(values) + threadIdx.x % 32) {}

  // Those of the lane's two columns in the `j`th eight. Call it for each j in turn.
  __device__ float2 pair(int j) {
    const int holder = j % 8 * 4 + threadIdx.x % 4;
    if (j % 8 == 0) held = __ldg(mine + 4 * j);
    return {__shfl_sync(~0u, held.x, holder), __shfl_sync(~0u, held.y, holder)};
  }
};

// `corner` is that of `Stages::feed`. `finish(sums, row, tile, warp, staging)` takes each tile, and may store by TMA
// from its warp's staging bytes. Sums that are not ZEROED count as alive all through the last epilogue.
// Which way spills less depends on that epilogue. With 64 rows or fewer, one half of a tile is USED.
template <bool ZEROED, int USED = 2, class Corner, class Finish>
__device__ inline void each_tile(const TensorMap& hidden, const TensorMap& weight, int rows, int tiles, int band,
                                 int depth, Corner corner, Finish finish) {
  if (rows <= 0) return;
  const Schedule schedule(rows, tiles, band);
  const Stages stages(4);
  const int blocks = cluster_size(), steps = (depth + BK - 1) / BK;
  const int me = schedule.first(), clusters = schedule.clusters();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // the shuffle marks it uniform
  if (warp >= 8) {
    stages.feed<false>(hidden, weight, schedule, depth, corner);
  } else {
    claim_registers<240>();
    const int group = warp / 4;
    Ring<STAGES> ring;
    ring.skip(group * steps);
    for (int item = me + group * clusters; item < schedule.size(); item += 2 * clusters) {
      Sums z;
      if (ZEROED) {
#pragma unroll
        for (int i = 0; i < BN / 2; ++i) z[0][i] = z[1][i] = 0;
        FOR(half, USED) pin(z[half]);
      }
      // Wait for the turn: a parity cannot tell this tile's stages from those of the other warpgroup's tile.
      if (item != me) named_wait(1 + group, 256);
      u32 used = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        const u64 a = wgmma_operand(stages.at(ring.stage)), b = a + A_BYTES / 16;
        barrier_wait(stages.full(ring.stage), ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          wgmma(z[0], a + 2 * k, b + 2 * k, step > 0 || k > 0);
          if (USED == 2) wgmma(z[1], a + 2 * k + A_BYTES / 32, b + 2 * k, step > 0 || k > 0);
        }
        wgmma_commit();
        if (step == steps - 1 && item + clusters < schedule.size()) named_arrive(2 - group, 256);
        wgmma_wait<1>();
        if (step > 0 && lane < blocks) barrier_arrive(used, lane);
        used = stages.empty(ring.stage);
      }
      wgmma_wait<0>();
      FOR(half, USED) pin(z[half]);
      if (lane < blocks) barrier_arrive(used, lane);
      ring.skip(steps);

      const auto [first_row, tile] = schedule.row_and_tile(item);
      finish(z, first_row, tile, warp % 4, stages.staging(warp));
    }
    if (lane == 0) tma_store_wait<0>();
  }
  cluster_sync();  // the other block may still signal this one's barriers
}
