#include "hopper.cuh"

// The launcher defines BF16, REDUCE, ENTROPY, STORE, BIAS, SOFTCAP, and the tile: BM, BN, BK, STAGES.
constexpr int MT = PINGPONG ? BM / 64 : BM / 128;
constexpr int A_BYTES = BM * BK * 2, B_BYTES = BN * BK * 2, STAGE_BYTES = A_BYTES + B_BYTES;
constexpr int STAGING_BYTES = 16 * 64 * 2;
constexpr float LOWEST = -3.402823466e38f;
#define MINUS_INF __int_as_float(0xff800000)
static_assert(BK == 64, "a row of a stage is one 128-byte swizzle");

struct Arguments {
  const int* count;
  const int* target;
  const float *scale, *origin, *constant, *slope, *bias;
  float *partials, *picked;
  int first, rows, start, columns, stored, depth, band, pitch;
  float softcap;
};

struct Ring {
  int stage = 0;
  u32 parity = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  __device__ void skip(int steps) {
    stage += steps;
    parity ^= (stage / STAGES) & 1;
    stage %= STAGES;
  }
};

struct Schedule {
  int blocks, tiles, band;
  __device__ int size() const { return blocks * tiles; }
  __device__ int2 at(int item) const {
    const int base = item / (band * tiles) * band, height = min(band, blocks - base), rest = item - base * tiles;
    return {int(((base + rest % height) * cluster_size() + cluster_rank()) * BM), rest / height};
  }
};

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

struct Row {
  bool live;
  int target;
  float scale, origin, constant, slope;
  __device__ void load(const Arguments& p, int row, int rows) {
    live = row < rows;
    const int at = p.first + (live ? row : 0);
    target = live ? p.target[at] - p.start : -1;
    scale = p.scale[at];
    if (STORE) origin = p.origin[at];
    if (!REDUCE) constant = p.constant[at];
    if (!REDUCE && ENTROPY) slope = p.slope[at];
  }
};

#define EACH(i) _Pragma("unroll") for (int i = 0; i < BN / 4; ++i)
#define Z(i) z[(i) / 2 * 4 + (i) % 2]
#define COLUMN(i) ((i) / 2 * 8 + (i) % 2)

__device__ inline void finish_row(float* z, const Arguments& p, const Row& r, int row, int tile, int tiles) {
  const int quad = threadIdx.x % 4, column = tile * BN + 2 * quad;
  if (u32(r.target - tile * BN) < BN) {
    float picked = 0;
    const int mine = r.target - column;
    EACH(i) if (mine == COLUMN(i)) picked = Z(i), Z(i) = MINUS_INF;
    if (REDUCE && (mine & 6) == 0) p.picked[p.first + row] = picked;
  }
  if ((tile + 1) * BN > p.columns) {
    EACH(i) if (COLUMN(i) >= p.columns - column) Z(i) = MINUS_INF;
  }
  float top = r.origin, factor = r.constant;
  if (REDUCE) {
    float tops[4] = {LOWEST, LOWEST, LOWEST, LOWEST};
    EACH(i) tops[i % 4] = fmaxf(tops[i % 4], Z(i));
    top = quad_max(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])));
    if (STORE) factor = exp2_fast((top - r.origin) * r.scale);
  }
  if (!r.live) top = -LOWEST, factor = 0;
  float sums[2] = {}, moments[2] = {};
  const float inverse_cap = 1 / p.softcap;
  EACH(i) {
    const float x = __fmul_rn(Z(i) - top, r.scale), e = exp2_fast(x), finite = fmaxf(x, -256);
    if (REDUCE) sums[i % 2] += e;
    if (REDUCE && ENTROPY) moments[i % 2] = fmaf(e, finite, moments[i % 2]);
    if (STORE) {
      float value = e * (!REDUCE && ENTROPY ? fmaf(r.slope, finite, factor) : factor);
      if (SOFTCAP) {
        const float t = fmaxf(Z(i) * inverse_cap, -1);
        value *= fmaf(-t, t, 1);
      }
      Z(i) = value;
    }
  }
  if (REDUCE) {
    const float sum = quad_sum(sums[0] + sums[1]), moment = ENTROPY ? quad_sum(moments[0] + moments[1]) : 0;
    if (r.live && quad < 2 + ENTROPY)
      p.partials[(u64(quad) * tiles + tile) * p.pitch + row] = quad == 0 ? top : quad == 1 ? sum : moment;
  }
}

__device__ inline void activate(float (&z)[BN / 2], const Arguments& p, int tile) {
  if (BIAS) {
    const float2* bias = reinterpret_cast<const float2*>(p.bias + p.start + tile * BN) + threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < BN / 8; ++j) {
      const float2 b = __ldg(bias + 4 * j);
      z[4 * j] += b.x, z[4 * j + 1] += b.y, z[4 * j + 2] += b.x, z[4 * j + 3] += b.y;
    }
  }
  if (SOFTCAP) {
    const float inverse_cap = 1 / p.softcap;
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) z[i] = __fmul_rn(p.softcap, tanhf(z[i] * inverse_cap));
  }
}

__device__ inline void store_rows(const float (&z)[BN / 2], const TensorMap& out, int row, int tile, u32 staging) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int part = 0; part < BN / 64; ++part) {
    const u32 buffer = staging + part % BUFFERS * STAGING_BYTES;
    if (lane == 0) tma_store_wait<BUFFERS - 1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; ++j)
      store_matrix(buffer + lane % 16 * 128 + ((2 * j + lane / 16) ^ (lane % 8)) * 16, z + 32 * part + 8 * j);
    tma_fence();
    __syncwarp();
    if (lane == 0) tma_store(out, row, tile * BN + 64 * part, buffer);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void logp_tiles(const __grid_constant__ TensorMap hidden,
                                                                const __grid_constant__ TensorMap weight,
                                                                const __grid_constant__ TensorMap out,
                                                                const __grid_constant__ Arguments p) {
  extern __shared__ char memory[];
  const u32 stages = (__cvta_generic_to_shared(memory) + 1023) & ~1023u;
  const u32 staging = stages + STAGES * STAGE_BYTES;
  const u32 full = staging + 8 * BUFFERS * STAGING_BYTES, empty = full + 8 * STAGES;

  const int rows = min(*p.count - p.first, p.rows), blocks = cluster_size();
  if (rows <= 0) return;
  const Schedule schedule{(rows + blocks * BM - 1) / (blocks * BM), (p.columns + BN - 1) / BN, p.band};
  const int steps = (p.depth + BK - 1) / BK, me = blockIdx.x / blocks, clusters = gridDim.x / blocks;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (threadIdx.x < STAGES) {
    barrier_init(full + 8 * threadIdx.x, 1);
    barrier_init(empty + 8 * threadIdx.x, (PINGPONG ? 4 : 8) * blocks);
  }
  cluster_sync();

  Ring ring;
  if (warp >= 8) {
    release_registers<40>();
    if (threadIdx.x == 256) {
      for (int item = me; item < schedule.size(); item += clusters) {
        const int2 at = schedule.at(item);
        const int column = p.start + at.y * BN;
        for (int step = 0; step < steps; ++step, ring.advance()) {
          const u32 a = stages + ring.stage * STAGE_BYTES, b = a + A_BYTES, barrier = full + 8 * ring.stage;
          barrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
          barrier_expect(barrier, STAGE_BYTES);
          tma_load(a, hidden, at.x, step * BK, barrier);
          if (blocks == 2) {
            const int half = cluster_rank();
            tma_multicast(b + half * B_BYTES / 2, weight, column + half * BN / 2, step * BK, barrier, 0b11);
          } else {
            tma_load(b, weight, column, step * BK, barrier);
            tma_load(b + B_BYTES / 2, weight, column + BN / 2, step * BK, barrier);
          }
        }
      }
    }
  } else {
    claim_registers<232>();
    const int group = warp / 4, offset = PINGPONG ? 0 : group * 64 * MT;
    if (PINGPONG && group == 1) ring.skip(steps);
    if (!PINGPONG && LAG && group == 1 && me < schedule.size()) named_wait(1, 256);
    for (int item = me + (PINGPONG ? group * clusters : 0); item < schedule.size();
         item += (PINGPONG ? 2 : 1) * clusters) {
      const int2 at = schedule.at(item);
      const int row = at.x + offset + warp % 4 * 16;
      Row mine[MT][2];
      if (MT == 1)
        for (int h = 0; h < 2; ++h) mine[0][h].load(p, row + 8 * h + lane / 4, rows);
      float z[MT][BN / 2];
      if (PINGPONG && item != me) named_wait(1 + group, 256);
      u32 used = 0;
      for (int step = 0; step < steps; ++step, ring.advance()) {
        const u32 stage = stages + ring.stage * STAGE_BYTES;
        const u64 a = wgmma_operand(stage + offset * 128), b = wgmma_operand(stage + A_BYTES);
        barrier_wait(full + 8 * ring.stage, ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < BK / 16; ++k)
#pragma unroll
          for (int m = 0; m < MT; ++m) wgmma(z[m], a + m * 512 + 2 * k, b + 2 * k, step > 0 || k > 0);
        wgmma_commit();
        if (PINGPONG && step == steps - 1 && item + clusters < schedule.size()) named_arrive(2 - group, 256);
        if (!PINGPONG && LAG && group == 0 && item == me && step == min(LAG, steps - 1)) named_arrive(1, 256);
        wgmma_wait<1>();
        if (step > 0 && lane < blocks) barrier_arrive(used, lane);
        used = empty + 8 * ring.stage;
      }
      wgmma_wait<0>();
#pragma unroll
      for (int m = 0; m < MT; ++m) pin(z[m]);
      if (lane < blocks) barrier_arrive(used, lane);
      if (PINGPONG) ring.skip(steps);
#pragma unroll
      for (int m = 0; m < MT; ++m) {
        if (MT > 1)
#pragma unroll
          for (int h = 0; h < 2; ++h) mine[m][h].load(p, row + 64 * m + 8 * h + lane / 4, rows);
        activate(z[m], p, at.y);
#pragma unroll
        for (int h = 0; h < 2; ++h)
          finish_row(z[m] + 2 * h, p, mine[m][h], row + 64 * m + 8 * h + lane / 4, at.y, schedule.tiles);
        if (STORE && at.y * BN < p.stored)
          store_rows(z[m], out, row + 64 * m, at.y, staging + warp * BUFFERS * STAGING_BYTES);
      }
    }
    if (STORE && lane == 0) tma_store_wait<0>();
  }
  cluster_sync();
}
