// Logits in tiles of 128 rows x 192 tokens, each reduced or stored straight from the accumulators: the job that
// workbench/kernels/logp/tiles.py describes. The tensor cores bound it, and under load the card's power limit.
//
// A block is persistent. One thread feeds a ring of stages by TMA, and two warpgroups take turns: while one
// multiplies, the other finishes its tile, so the epilogue costs no time. The two blocks of a cluster take the same
// tokens, and each loads half of the weights for both.
//
// What lost on an H100: both warpgroups on one 128 x 256 tile (the epilogue shows: 5 to 10% slower); 64 x 256
// tiles in turns, or no multicast (L2 traffic, over 20% slower).
#include "hopper.cuh"
#include "wgmma.cuh"

// The launcher defines BF16, REDUCE, STORE, LOGITS, ENTROPY, BIAS and SOFTCAP as 0 or 1, and the tile's sizes.
static_assert(BM == 128 && BN == 192, "a warpgroup's tile is two WGMMAs of 64 x 192");
static_assert(BK == 64, "a row of a stage is one 128-byte swizzle");
static_assert(!LOGITS || (REDUCE && !STORE && !ENTROPY), "the count of finite logits takes the moment's place");

constexpr int A_BYTES = BM * BK * 2, B_BYTES = BN * BK * 2, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int STAGING_BYTES = 16 * 64 * 2;  // a warp's

struct Arguments {
  const int *count, *target;
  const float *scale, *origin, *constant, *slope, *bias;
  float *partials, *picked, *logits;
  int first, rows, start, columns, stored, depth, band, pitch;
  float softcap, lost;
};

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

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// From sums to capped logits. `lost` is the share that WGMMA's truncation takes: see hopper.py.
__device__ inline void activate(float (&z)[2][BN / 2], const Arguments& p, int tile) {
  const float inverse_cap = 1 / p.softcap;
  const float2* bias = reinterpret_cast<const float2*>(p.bias + p.start + tile * BN) + threadIdx.x % 32;
  float2 pair, held;  // by shuffles: the assembler would hoist 24 loads, and spill
#pragma unroll
  for (int j = 0; j < BN / 8; ++j) {
    const int holder = j % 8 * 4 + threadIdx.x % 4;
    if (BIAS && j % 8 == 0) held = __ldg(bias + 4 * j);
    if (BIAS) pair = {__shfl_sync(~0u, held.x, holder), __shfl_sync(~0u, held.y, holder)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& logit = z[i / 4][4 * j + i % 4];
      logit = fmaf(logit, p.lost, logit);
      if (BIAS) logit += i % 2 ? pair.y : pair.x;
      if (SOFTCAP) logit = __fmul_rn(p.softcap, tanhf(logit * inverse_cap));
    }
  }
}

// A lane's share of one row: Z(i) lies COLUMN(i) tokens after the lane's first.
#define EACH(i) _Pragma("unroll") for (int i = 0; i < BN / 4; ++i)
#define Z(i) z[(i) / 2 * 4 + (i) % 2]
#define COLUMN(i) ((i) / 2 * 8 + (i) % 2)

// Writes the row's partial sums, and leaves in z what is to be stored.
__device__ inline void finish_row(float* z, const Arguments& p, int row, bool live, int tile, int tiles) {
  const int quad = threadIdx.x % 4, column = tile * BN + 2 * quad, at = p.first + (live ? row : 0);
  const int target = p.target[at] - p.start;
  const float scale = p.scale[at], origin = STORE ? p.origin[at] : 0;
  if (!LOGITS && live && u32(target - tile * BN) < BN) {
    float picked = 0;
    EACH(i) if (target - column == COLUMN(i)) picked = Z(i), Z(i) = MINUS_INF;
    if (REDUCE && (target - tile * BN) % 8 / 2 == quad) p.picked[at] = picked;
  }
  if ((tile + 1) * BN > p.columns) {
    EACH(i) if (COLUMN(i) >= p.columns - column) Z(i) = MINUS_INF;
  }
  float finite_count = BN / 4;
  if (LOGITS) {  // counted only where there is need: counting in the loop below made it spill
    float least = 0;
    EACH(i) least = fminf(least, Z(i));
    if (least == MINUS_INF) EACH(i) finite_count -= Z(i) == MINUS_INF;
  }
  if (LOGITS && live) {  // a quad writes whole sectors
    float* to = p.logits + u64(row) * (tiles * BN) + column;
    EACH(i) if (i % 2 == 0) *reinterpret_cast<float2*>(to + COLUMN(i)) = {Z(i), Z(i + 1)};
  }

  float top = origin, factor = REDUCE ? 1 : p.constant[at], slope = !REDUCE && ENTROPY ? p.slope[at] : 0;
  if (REDUCE) {
    float tops[2] = {-LARGEST, -LARGEST};
    EACH(i) tops[i % 2] = fmaxf(tops[i % 2], Z(i));
    top = quad_max(fmaxf(tops[0], tops[1]));
    if (STORE) factor = exp2_fast((top - origin) * scale);
  }
  if (!live) top = LARGEST, factor = slope = 0;

  const float inverse_cap = 1 / p.softcap;
  float totals[2] = {}, moments[2] = {};
  EACH(i) {
    // Subtract, then scale: one fused step would leave the rounding of top * scale, huge at a small temperature.
    const float x = (Z(i) - top) * scale, e = exp2_fast(x), finite = fmaxf(x, -256);
    totals[i % 2] += e;
    moments[i % 2] = fmaf(e, finite, moments[i % 2]);
    const float tanh = fmaxf(Z(i) * inverse_cap, -1);
    Z(i) = e * (!REDUCE && ENTROPY ? fmaf(slope, finite, factor) : factor) * (SOFTCAP ? fmaf(-tanh, tanh, 1) : 1);
  }
  if (REDUCE) {
    constexpr int PLANES = ENTROPY || LOGITS ? 3 : 2;
    const float total = quad_sum(totals[0] + totals[1]);
    const float moment = PLANES == 3 ? quad_sum(LOGITS ? finite_count : moments[0] + moments[1]) : 0;
    const int place = LOGITS ? (row * tiles + tile) * 4 + quad : (quad * tiles + tile) * p.pitch + row;
    if (live && quad < PLANES) p.partials[place] = quad == 0 ? top : quad == 1 ? total : moment;
  }
}

// A warp sends its 16 rows through shared memory, 64 tokens at a time, swizzled as the tensor map expects.
__device__ inline void store_rows(const float (&z)[BN / 2], const TensorMap& out, int row, int tile, u32 staging) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int part = 0; part < BN / 64; ++part) {
    if (lane == 0) tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; ++j)
      store_matrix(staging + lane % 16 * 128 + ((2 * j + lane / 16) ^ (lane % 8)) * 16, z + 32 * part + 8 * j);
    tma_fence();
    __syncwarp();
    if (lane == 0) tma_store(out, row, tile * BN + 64 * part, staging);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void logp_tiles(const __grid_constant__ TensorMap hidden,
                                                                const __grid_constant__ TensorMap weight,
                                                                const __grid_constant__ TensorMap out,
                                                                const __grid_constant__ Arguments p) {
  extern __shared__ char memory[];
  const u32 stages = (__cvta_generic_to_shared(memory) + 1023) & ~1023u;
  const u32 staging = stages + STAGES * STAGE_BYTES, full = staging + 8 * STAGING_BYTES, empty = full + 8 * STAGES;

  const int rows = min(*p.count - p.first, p.rows), blocks = cluster_size();
  if (rows <= 0) return;
  const Schedule schedule{(rows + blocks * BM - 1) / (blocks * BM), (p.columns + BN - 1) / BN, p.band};
  const int steps = (p.depth + BK - 1) / BK, me = blockIdx.x / blocks, clusters = gridDim.x / blocks;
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
      const auto [row, tile] = schedule.row_and_tile(item);
      const int token = p.start + tile * BN;
#pragma unroll 1
      for (int k = 0; k < p.depth; k += BK, ring.advance()) {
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
      // Wait for the turn: a parity cannot tell this tile's stages from those of the other warpgroup's tile.
      if (item != me) named_wait(1 + group, 256);
      float z[2][BN / 2];
      u32 used = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        const u64 a = wgmma_operand(stages + ring.stage * STAGE_BYTES), b = a + A_BYTES / 16;
        barrier_wait(full + 8 * ring.stage, ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < BK / 16; ++k) {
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
      activate(z, p, tile);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + 64 * half + warp % 4 * 16, mine = row + lane / 4;
        finish_row(z[half], p, mine, mine < rows, tile, schedule.tiles);
        finish_row(z[half] + 2, p, mine + 8, mine + 8 < rows, tile, schedule.tiles);
        if (STORE && tile * BN < p.stored) store_rows(z[half], out, row, tile, staging + warp * STAGING_BYTES);
      }
    }
    if (STORE && lane == 0) tma_store_wait<0>();
  }
  cluster_sync();  // the other block may still signal this one's barriers
}
