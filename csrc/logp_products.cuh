// The products of logp_tiles.cu and screened_tiles.cu: hidden states times the head, in tiles of 128 rows x 192 tokens
// that stay in the accumulators. The tensor cores bound them, and under load the card's power limit.
//
// A block is persistent. One thread feeds a ring of stages by TMA, and two warpgroups take turns: while one
// multiplies, the other finishes its tile, so the epilogue costs no time. The two blocks of a cluster take the same
// tokens, and each loads half of the weights for both.
//
// What lost on an H100: both warpgroups on one 128 x 256 tile (the epilogue shows: 5 to 10% slower); 64 x 256
// tiles in turns, or no multicast (L2 traffic, over 20% slower).
#pragma once
#include "hopper.cuh"
#include "wgmma.cuh"

// The launcher defines BM, BN, BK and STAGES, and the includer an operand's ITEM_BYTES.
static_assert(BM == 128 && BN == 192, "a warpgroup's tile is two WGMMAs of 64 x 192");
static_assert(BK * ITEM_BYTES == 128, "a row of a stage is one 128-byte swizzle");

constexpr int A_BYTES = BM * 128, B_BYTES = BN * 128, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int STAGING_BYTES = 2048;  // a warp's

using Sums = float[2][BN / 2];

// A cluster's work items. A band of rows stays in L2 while the vocabulary streams past it.
struct Schedule {
  int blocks, tiles, band;  // blocks and band in units of a cluster's rows

  __device__ int size() const { return blocks * tiles; }
  __device__ int2 row_and_tile(int item) const {
    const int base = item / (band * tiles) * band, height = min(band, blocks - base), rest = item - base * tiles;
    return {int(((base + rest % height) * cluster_size() + cluster_rank()) * BM), rest / height};
  }
};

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

// `corner(row, tile)` gives a tile's first rows in the two operands. `finish(sums, row, tile, warp, staging)` takes
// each tile, and may store by TMA from its warp's staging bytes. Sums that are not ZEROED count as alive all through
// the last epilogue. Which way spills less depends on that epilogue.
template <bool ZEROED, class Corner, class Finish>
__device__ inline void each_tile(const TensorMap& hidden, const TensorMap& weight, int rows, int tiles, int band,
                                 int depth, Corner corner, Finish finish) {
  extern __shared__ char memory[];
  const u32 stages = (__cvta_generic_to_shared(memory) + 1023) & ~1023u;
  const u32 staging = stages + STAGES * STAGE_BYTES, full = staging + 8 * STAGING_BYTES, empty = full + 8 * STAGES;

  const int blocks = cluster_size();
  if (rows <= 0) return;
  const Schedule schedule{(rows + blocks * BM - 1) / (blocks * BM), tiles, band};
  const int steps = (depth + BK - 1) / BK, me = blockIdx.x / blocks, clusters = gridDim.x / blocks;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // the shuffle marks it uniform

  if (threadIdx.x == 0) {
    barriers_init<STAGES>(full, 1);
    barriers_init<STAGES>(empty, 4 * blocks);  // a multicast overwrites the stage in every block
  }
  cluster_sync();

  Ring<STAGES> ring;
  if (warp >= 8) {
    release_registers<24>();
    for (int item = me; threadIdx.x == 256 && item < schedule.size(); item += clusters) {
      const auto [first_row, tile] = schedule.row_and_tile(item);
      const auto [row, token] = corner(first_row, tile);
#pragma unroll 1
      for (int k = 0; k < depth; k += BK, ring.advance()) {
        const u32 a = stages + ring.stage * STAGE_BYTES, b = a + A_BYTES, barrier = full + 8 * ring.stage;
        barrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
        barrier_expect(barrier, STAGE_BYTES);
        tma_load(a, hidden, row, k, barrier);
        if (blocks == 2) {
          tma_multicast(b + cluster_rank() * B_BYTES / 2, weight, token + cluster_rank() * BN / 2, k, barrier, 0b11);
        } else {
          tma_load(b, weight, token, k, barrier);
          tma_load(b + B_BYTES / 2, weight, token + BN / 2, k, barrier);
        }
      }
    }
  } else {
    claim_registers<240>();
    const int group = warp / 4;
    ring.skip(group * steps);
    for (int item = me + group * clusters; item < schedule.size(); item += 2 * clusters) {
      Sums z;
      if (ZEROED) {
#pragma unroll
        for (int i = 0; i < BN / 2; ++i) z[0][i] = z[1][i] = 0;
        pin(z[0]), pin(z[1]);
      }
      // Wait for the turn: a parity cannot tell this tile's stages from those of the other warpgroup's tile.
      if (item != me) named_wait(1 + group, 256);
      u32 used = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        const u64 a = wgmma_operand(stages + ring.stage * STAGE_BYTES), b = a + A_BYTES / 16;
        barrier_wait(full + 8 * ring.stage, ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          wgmma(z[0], a + 2 * k, b + 2 * k, step > 0 || k > 0);
          wgmma(z[1], a + 2 * k + A_BYTES / 32, b + 2 * k, step > 0 || k > 0);
        }
        wgmma_commit();
        if (step == steps - 1 && item + clusters < schedule.size()) named_arrive(2 - group, 256);
        wgmma_wait<1>();
        if (step > 0 && lane < blocks) barrier_arrive(used, lane);
        used = empty + 8 * ring.stage;
      }
      wgmma_wait<0>();
      pin(z[0]), pin(z[1]);
      if (lane < blocks) barrier_arrive(used, lane);
      ring.skip(steps);

      const auto [first_row, tile] = schedule.row_and_tile(item);
      finish(z, first_row, tile, warp % 4, staging + warp * STAGING_BYTES);
    }
    if (lane == 0) tma_store_wait<0>();
  }
  cluster_sync();  // the other block may still signal this one's barriers
}
