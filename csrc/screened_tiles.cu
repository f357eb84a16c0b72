// Tiles of FP8 logits, each reduced to its two best tokens and its sums, or stored as their gradient in FP8: the job
// that workbench/kernels/logp/screened/tiles.py describes.
//
// The head's rows come shuffled, so that a lane holds three runs of 16 adjacent tokens. It can then store their bytes
// in whole sectors, straight from its registers.
#define E4M3
#define BF16 1
constexpr int ITEM_BYTES = 1;
#include "logp_products.cuh"

// The launcher defines STORE, ENTROPY, BIAS and SOFTCAP as 0 or 1.
constexpr float MASKED = -1e30f;

struct alignas(16) Row {  // its fields are those of tiles.py
  float gain, offset, along, scale;
  float origin, constant, slope;
  int target;
  float picked, unused[7];
};

struct Arguments {
  const int* count;
  Row* records;
  const float* terms;
  const float2* tile_records;
  float *partials, *tops;
  char* out;
  int first, rows, padded_rows, first_tile, tiles, part_tiles, all_tiles, saved_tiles, terms_pitch, out_pitch;
  int depth, band;
  float softcap, lost, step, step_bias;
};

// Z(r, i) lies ROW(r) rows and COLUMN(i) tokens after the lane's first.
#define Z(r, i) z[(r) / 2][(i) / 2 * 4 + (r) % 2 * 2 + (i) % 2]
#define COLUMN(i) ((i) / 16 * 64 + (i) % 16)
#define ROW(r) ((r) / 2 * 64 + (r) % 2 * 8)
constexpr int COLUMNS = BN / 4;

// From sums to capped logits.
__device__ inline void activate(Sums& z, const Arguments& p, const Row* rows, int tile) {
  const float tile_gain = p.tile_records[tile].x * (1 + p.lost), inverse_cap = 1 / p.softcap;
  FOR(r, 4) {
    const float gain = rows[ROW(r)].gain * tile_gain, offset = rows[ROW(r)].offset;
    FOR(i, COLUMNS) Z(r, i) = fmaf(Z(r, i), gain, offset);
  }
#pragma unroll 1
  for (int term = 0; term <= BIAS; ++term) {
    ByToken values(p.terms + term * p.terms_pitch + tile * BN);
    float along[4];
    FOR(r, 4) along[r] = term ? 1 : rows[ROW(r)].along;
    FOR(j, BN / 8) {
      const float2 pair = values.pair(j);
      FOR(r, 4) FOR(e, 2) Z(r, 2 * j + e) = fmaf(along[r], e ? pair.y : pair.x, Z(r, 2 * j + e));
    }
  }
  if (SOFTCAP) FOR(r, 4) FOR(i, COLUMNS) Z(r, i) = p.softcap * tanhf(Z(r, i) * inverse_cap);
}

// Row r as saved.py reads it. Z holds each logit's bits above the best.
__device__ inline void save(const Sums& z, const Arguments& p, int r, u64 place, float best, float second,
                            float scale) {
  const float dither = __int_as_float(__float_as_uint(second) * 0x1E3779B1u >> 9 | 0x3F800000) - 1.5f;
  const float slope = __fdividef(1, 15 * p.step), origin = fmaf(dither, p.step, (second - best) * scale) * slope;
  const int quad = threadIdx.x % 4;
  FOR(run, 3) {
    // Added to 2^23, a number is rounded into the last bits. The exponents add up to 0xFB000000.
    u32 words[2] = {};
    FOR(i, 16) {
      const float level = fmaf(__saturatef(fmaf(Z(r, 16 * run + i), -slope, origin)), 15, 0x1p23f);
      words[i / 8] += __float_as_uint(level) << i % 8 * 4;
    }
    __stcs(reinterpret_cast<uint2*>(p.out + place * (BN / 2)) + 4 * run + quad,
           uint2{words[0] - 0xFB000000, words[1] - 0xFB000000});
  }
  if (quad < 2) p.tops[2 * place + quad] = quad ? second + __fdividef((dither - p.step_bias) * p.step, scale) : best;
}

__device__ inline void reduce(Sums& z, const Arguments& p, int first_row, int tile) {
  const int quad = threadIdx.x % 4, mine = 16 * quad, columns = p.tile_records[tile].y;
  if (columns < BN - 64) FOR(i, COLUMNS - 16) if (COLUMN(i) >= columns - mine) FOR(r, 4) Z(r, i) = MASKED;
  FOR(i, 16) if (BN - 64 + i >= columns - mine) FOR(r, 4) Z(r, COLUMNS - 16 + i) = MASKED;

  tile += p.first_tile;
  FOR(r, 4) {
    Row& row = p.records[first_row + ROW(r)];
    const int target = row.target;
    const float scale = row.scale;
    if (target >> 8 == tile && (target & 48) == mine) {
      float picked = 0;
      FOR(i, COLUMNS) if ((target & 255) - mine == COLUMN(i)) picked = Z(r, i), Z(r, i) = MASKED;
      row.picked = picked;
    }
    float best = -LARGEST, second = -LARGEST;
    FOR(i, COLUMNS) {
      const u32 four_columns = (mine + COLUMN(i / 4 * 4)) * 0x01010101u + 0x03020100u;
      Z(r, i) = __int_as_float(__byte_perm(__float_as_int(Z(r, i)), four_columns, 0x3214 + i % 4));
      second = fmaxf(second, fminf(best, Z(r, i))), best = fmaxf(best, Z(r, i));
    }
    FOR(step, 2) {
      const float other = __shfl_xor_sync(~0u, best, 1 << step);
      second = fmaxf(fmaxf(second, __shfl_xor_sync(~0u, second, 1 << step)), fminf(best, other));
      best = fmaxf(best, other);
    }
    float totals[2] = {}, moments[2] = {};
    FOR(i, COLUMNS) {
      const float x = (Z(r, i) - best) * scale, e = exp2_fast(x);
      totals[i % 2] += e, Z(r, i) = x;
      if (ENTROPY) moments[i % 2] = fmaf(e, x, moments[i % 2]);
    }
    const float total = quad_sum(totals[0] + totals[1]), moment = ENTROPY ? quad_sum(moments[0] + moments[1]) : 0;
    const u64 place = (u64(first_row + ROW(r)) * p.all_tiles + tile) * 4 + quad;
    p.partials[place] = quad == 0 ? best : quad == 1 ? second : quad == 2 ? total : moment;
    if (tile < p.saved_tiles) save(z, p, r, u64(first_row + ROW(r)) * p.saved_tiles + tile, best, second, scale);
  }
}

__device__ inline u32 round_four(float a, float b, float c, float d) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

__device__ inline void store(Sums& z, const Arguments& p, int first_row, int tile) {
  const float inverse_cap = 1 / p.softcap;
  const float gain = p.tile_records[tile].x;
  FOR(r, 4) {
    const Row& row = p.records[first_row + ROW(r)];
    const float scale = row.scale, origin = row.origin, constant = row.constant * gain, slope = row.slope * gain;
    FOR(i, COLUMNS) {
      const float x = (Z(r, i) - origin) * scale, tanh = Z(r, i) * inverse_cap;
      const float bracket = ENTROPY ? fmaf(slope, fmaxf(x, -256), constant) : constant;
      Z(r, i) = exp2_fast(x) * bracket * (SOFTCAP ? fmaf(-tanh, tanh, 1) : 1);
    }
    u32 words[COLUMNS / 4];
    FOR(w, COLUMNS / 4) words[w] = round_four(Z(r, 4 * w), Z(r, 4 * w + 1), Z(r, 4 * w + 2), Z(r, 4 * w + 3));
    uint4* to = reinterpret_cast<uint4*>(p.out + u64(first_row + ROW(r)) * p.out_pitch + tile * BN) + threadIdx.x % 4;
    FOR(run, 3) __stcs(to + 4 * run, uint4{words[4 * run], words[4 * run + 1], words[4 * run + 2], words[4 * run + 3]});
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void screened_tiles(const __grid_constant__ TensorMap hidden,
                                                                    const __grid_constant__ TensorMap head,
                                                                    const __grid_constant__ Arguments p) {
  auto corner = [&](int row, int tile) { return int2{tile / p.part_tiles * p.padded_rows + row, tile * BN}; };
  auto finish = [&](Sums& z, int first_row, int tile, int warp, u32) {
    first_row += 16 * warp + threadIdx.x % 32 / 4;
    activate(z, p, p.records + first_row, tile);
    if (STORE) store(z, p, first_row, tile);
    else reduce(z, p, first_row, tile);
  };
  each_tile<true>(hidden, head, min(*p.count - p.first, p.rows), p.tiles, p.band, p.depth, corner, finish);
}
