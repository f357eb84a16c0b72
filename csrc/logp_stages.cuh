// The ring of stages that feeds the products of the log-probability kernels.
//
// A block is persistent. One thread fills the stages by TMA, and two warpgroups empty them. The two blocks of a cluster
// take the same columns, and each loads half of that operand for both.
#pragma once
#include "hopper.cuh"
#include "wgmma.cuh"

// The launcher defines BM, BN, BK and STAGES, and the includer an operand's ITEM_BYTES.
static_assert(BK * ITEM_BYTES == 128, "a row of a stage is one 128-byte swizzle");

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int A_BYTES = BM * 128, B_BYTES = BN * 128, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int STAGING_BYTES = 2048;  // a warp's

// A cluster's work items. A band of rows stays in L2 while the tiles of columns stream past it.
struct Schedule {
  int blocks, tiles, band;  // blocks and band in units of a cluster's rows

  __device__ Schedule(int rows, int tiles, int band)
      : blocks((rows + cluster_size() * BM - 1) / (cluster_size() * BM)), tiles(tiles), band(band) {}
  __device__ int first() const { return blockIdx.x / cluster_size(); }
  __device__ int clusters() const { return gridDim.x / cluster_size(); }
  __device__ int size() const { return blocks * tiles; }
  __device__ int2 row_and_tile(int item) const {
    const int base = item / (band * tiles) * band, height = min(band, blocks - base), rest = item - base * tiles;
    return {int(((base + rest % height) * cluster_size() + cluster_rank()) * BM), rest / height};
  }
};

struct Stages {
  u32 first;

  __device__ u32 at(int stage) const { return first + stage * STAGE_BYTES; }
  __device__ u32 staging(int warp) const { return at(STAGES) + warp * STAGING_BYTES; }
  __device__ u32 full(int stage) const { return staging(8) + 8 * stage; }
  __device__ u32 empty(int stage) const { return full(STAGES + stage); }

  // So many warps of a block read each stage.
  __device__ Stages(int readers) {
    extern __shared__ char memory[];
    first = (__cvta_generic_to_shared(memory) + 1023) & ~1023u;
    if (threadIdx.x == 0) {
      barriers_init<STAGES>(full(0), 1);
      barriers_init<STAGES>(empty(0), readers * cluster_size());  // a multicast overwrites the stage in every block
    }
    cluster_sync();
  }

  // By the third warpgroup. `corner(row, tile)` gives a tile's first rows in the two operands. A TRANSPOSED `a` has
  // them as its columns.
  template <bool TRANSPOSED, class Corner>
  __device__ void feed(const TensorMap& a, const TensorMap& b, const Schedule& schedule, int depth,
                       Corner corner) const {
    release_registers<24>();
    Ring<STAGES> ring;
    for (int item = schedule.first(); threadIdx.x == 256 && item < schedule.size(); item += schedule.clusters()) {
      const auto [first_row, tile] = schedule.row_and_tile(item);
      const auto [row, column] = corner(first_row, tile);
#pragma unroll 1
      for (int k = 0; k < depth; k += BK, ring.advance()) {
        const u32 to = at(ring.stage) + A_BYTES, barrier = full(ring.stage), rank = cluster_rank();
        barrier_wait(empty(ring.stage), ring.parity ^ 1);
        barrier_expect(barrier, STAGE_BYTES);
        tma_load(at(ring.stage), a, TRANSPOSED ? k : row, TRANSPOSED ? row : k, barrier);
        if (cluster_size() == 2) {
          tma_multicast(to + rank * B_BYTES / 2, b, column + rank * BN / 2, k, barrier, 0b11);
        } else {
          tma_load(to, b, column, k, barrier);
          tma_load(to + B_BYTES / 2, b, column + BN / 2, k, barrier);
        }
      }
    }
  }
};
