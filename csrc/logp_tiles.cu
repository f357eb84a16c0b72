// Tiles of logits, each reduced or stored straight from the accumulators: the job that workbench/kernels/logp/tiles.py
// describes.
constexpr int ITEM_BYTES = 2;
#include "logp_products.cuh"

// The launcher defines BF16, REDUCE, STORE, LOGITS, ENTROPY, BIAS and SOFTCAP as 0 or 1, and HALVES of a tile's rows.
static_assert(!LOGITS || (REDUCE && !STORE && !ENTROPY), "the count of finite logits takes the moment's place");

struct Arguments {
  const int *count, *target;
  const float *scale, *origin, *constant, *slope, *bias;
  float *partials, *picked, *logits;
  int first, rows, start, columns, stored, depth, band, pitch;
  float softcap, lost;
};

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// From sums to capped logits. `lost` is the share that WGMMA's truncation takes: see hopper.py.
__device__ inline void activate(Sums& z, const Arguments& p, int tile) {
  const float inverse_cap = 1 / p.softcap;
  ByToken bias(p.bias + p.start + tile * BN);
#pragma unroll
  for (int j = 0; j < BN / 8; ++j) {
    const float2 pair = BIAS ? bias.pair(j) : float2{};
#pragma unroll
    for (int i = 0; i < 4 * HALVES; ++i) {
      float& logit = z[i / 4][4 * j + i % 4];
      logit = fmaf(logit, p.lost, logit);
      if (BIAS) logit += i % 2 ? pair.y : pair.x;
      if (SOFTCAP) logit = __fmul_rn(p.softcap, tanhf(logit * inverse_cap));
    }
  }
}

// A lane's share of one row: Z(i) lies COLUMN(i) tokens after the lane's first.
#define EACH(i) FOR(i, BN / 4)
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
  const int rows = min(*p.count - p.first, p.rows), tiles = (p.columns + BN - 1) / BN;
  auto corner = [&](int row, int tile) { return int2{row, p.start + tile * BN}; };
  auto finish = [&](Sums& z, int first_row, int tile, int warp, u32 staging) {
    activate(z, p, tile);
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int row = first_row + 64 * half + warp * 16, mine = row + threadIdx.x % 32 / 4;
      finish_row(z[half], p, mine, mine < rows, tile, tiles);
      finish_row(z[half] + 2, p, mine + 8, mine + 8 < rows, tile, tiles);
      if (STORE && tile * BN < p.stored) store_rows(z[half], out, row, tile, staging);
    }
  };
  each_tile<!REDUCE, HALVES>(hidden, weight, rows, tiles, p.band, p.depth, corner, finish);
}
