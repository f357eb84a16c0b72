// out (+)= a.T @ b.T in FP8: the product of workbench/kernels/logp/screened/product.py, in tiles of 128 x 256.
//
// In FP8, WGMMA reads shared memory only along the sum. So `a` is transposed on its way through the registers.
// One block of the logits' gradient then serves as `a` for the weight gradient, and as `b` for the hidden gradient.
//
// WGMMA keeps 14 bits of its sums, and cuts each product towards 0. Over 8,192 products of one sign that could lose a
// quarter, so the sums move out after a run of stages. The registers have room for them only in fp16.
#define E4M3
constexpr int ITEM_BYTES = 1;
#include "logp_stages.cuh"

// The launcher defines BF16, and NARROW if `out` has 16-bit values and rows of whole 16 bytes. Otherwise it is fp32,
// and PAIRED if a lane's two rows are one aligned pair in it.
static_assert(BM == 128 && BN == 256, "a warpgroup's tile is one WGMMA of 64 x 256");

struct Arguments {
  const int* count;
  const float *row_scales, *column_scales;
  char* out;
  long long pitch, step;
  int height, rows, columns, depth;  // `a` has `height` columns, and `out` has `rows`
  int first, over_rows, add, width, part_tiles, parts, band, run;
  float shrink;  // into fp16's range
};

using Held = u32[BN / 4];  // pairs of fp16, in the order of the accumulators

__device__ inline void wgmma(float (&d)[BN / 2], const u32 (&a)[4], u64 b, int accumulate) {
  u64 unused = 0;  // it keeps the numbers of the others
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n256" OPERANDS
               " {" NAMES_256 "}, {%131, %132, %133, %134}, %1, p, 1, 1; }"
               : "+l"(unused), "+l"(b), "+r"(accumulate), BOUND_256
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}

// A warp's 16 columns of `a`, 32 rows at a time. ldmatrix transposes pairs of bytes, so a lane's two rows of the
// accumulators are adjacent columns. Half of the lanes get their rows in the other order, or banks would collide.
struct Transposer {
  u32 offset, even;

  __device__ Transposer(int warp, int lane) {
    const int row = lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 8 ^ lane / 4) % 2 * 2 + lane % 2;
    offset = row * 128 + (warp ^ row % 8) * 16, even = lane & 2 ? 0x2064 : 0x6420;
  }
  __device__ void load(u32 (&a)[4], u32 rows) const {
    u32 pairs[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(rows + offset)
                 : "memory");
    FOR(i, 4) {
      asm volatile("prmt.b32 %0, %1, %2, %3;"
                   : "=r"(a[i])
                   : "r"(pairs[i & 2]), "r"(pairs[i | 1]), "r"(even + i % 2 * 0x1111));
    }
  }
};

__device__ inline void hold(u32& sum, float low, float high) {
  asm("{ .reg .b32 pair; cvt.rn.f16x2.f32 pair, %2, %1; add.rn.f16x2 %0, %0, pair; }"
      : "+r"(sum)
      : "f"(low), "f"(high));
}

__device__ inline float2 widen(u32 pair) {
  float2 two;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(two.x), "=f"(two.y)
      : "r"(pair));
  return two;
}

// The row of `out` for a column of `a`, or `p.rows` for none.
__device__ inline int destination(const Arguments& p, int m) {
  const int tile = m / p.width, part = tile / p.part_tiles;
  const int token = (m % p.width * p.part_tiles + tile % p.part_tiles) * p.parts + part;
  return m < p.height ? min(token, p.rows) : p.rows;
}

// To address %1, by an addition if %0. L2 does that. An element gets one, so its bits are the same on every run.
#define WRITE(added, stored, values)                                                   \
  "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add." added " [%1], " values "; " \
  "@!p st.global." stored " [%1], " values "; }"

__device__ inline void write_out(const Held& held, const Arguments& p, int first_row, int first_column, int columns,
                                 u32 staging) {
  const int lane = threadIdx.x % 32;
  const float* scales = p.column_scales + first_column + lane % 4 * 2;
  float2 by[BN / 8];  // all at once: a load behind an addition would wait for it
  FOR(j, BN / 8) {
    asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(by[j].x), "=f"(by[j].y) : "l"(scales + 8 * j));
  }
  int rows[2];
  float row_scales[2];
  FOR(h, 2) {
    const int m = first_row + lane / 4 * 2 + h;
    rows[h] = destination(p, m), row_scales[h] = __fdividef(p.row_scales[min(m, p.height - 1)], p.shrink);
  }
  const auto scaled = [&](int j, int h) {
    const float2 sum = widen(held[2 * j + h]);
    return float2{sum.x * row_scales[h] * by[j].x, sum.y * row_scales[h] * by[j].y};
  };
  if (NARROW) {  // through shared memory, so that a row's 128 bytes leave together
    const int column = first_column + lane % 8 * 8;
    FOR(part, BN / 64) {
      FOR(j, 4) {
        u32 pairs[4];
        FOR(i, 4) {
          const float2 two = scaled(8 * part + 2 * j + i / 2, i % 2);
          pairs[i] = round_pair(two.x, two.y);
        }
        store_matrix(staging + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, pairs);
      }
      __syncwarp();
      FOR(i, 4) {
        const int line = 4 * i + lane / 8, row = __shfl_sync(~0u, rows[i / 2], line % 8 * 4);
        const uint4 v = shared<uint4>(staging + line * 128 + (lane ^ line) % 8 * 16);
        char* to = p.out + 2 * (row * p.pitch + column + 64 * part);
        if (row < p.rows && 64 * part < columns - column)
          asm volatile(WRITE("noftz.v4." ELEMENT "x2", "v4.b32", "{%2, %3, %4, %5}")::"r"(p.add), "l"(to), "r"(v.x),
                       "r"(v.y), "r"(v.z), "r"(v.w));
      }
      __syncwarp();
    }
  } else if (rows[0] < p.rows) {
    const int column = first_column + lane % 4 * 2;
    char *upper = p.out + 4 * (rows[0] * p.pitch + column * p.step), *lower = upper + 4 * (rows[1] - rows[0]) * p.pitch;
    FOR(i, BN / 4) {
      if (i / 2 * 8 + i % 2 >= columns - column) break;
      const float2 first = scaled(i / 2, 0), second = scaled(i / 2, 1);
      const float x = i % 2 ? first.y : first.x, y = i % 2 ? second.y : second.x;
      if (PAIRED) asm volatile(WRITE("v2.f32", "v2.f32", "{%2, %3}")::"r"(p.add), "l"(upper), "f"(x), "f"(y));
      else asm volatile(WRITE("f32", "f32", "%2")::"r"(p.add), "l"(upper), "f"(x));
      if (!PAIRED && rows[1] < p.rows) asm volatile(WRITE("f32", "f32", "%2")::"r"(p.add), "l"(lower), "f"(y));
      upper += (i % 2 ? 28 : 4) * p.step, lower += (i % 2 ? 28 : 4) * p.step;
    }
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void screened_product(const __grid_constant__ TensorMap a,
                                                                      const __grid_constant__ TensorMap b,
                                                                      const __grid_constant__ Arguments p) {
  const int live = *p.count - p.first, depth = p.over_rows ? min(live, p.depth) : p.depth;
  const int columns = p.over_rows ? p.columns : min(live, p.columns);
  if (columns <= 0 || (depth <= 0 && p.add)) return;
  const Schedule schedule(p.height, (columns + BN - 1) / BN, p.band);
  const Stages stages(8);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // the shuffle marks it uniform
  if (warp >= 8) {
    stages.feed<true>(a, b, schedule, depth, [](int row, int tile) { return int2{row, tile * BN}; });
  } else {
    claim_registers<240>();
    const Transposer transposer(warp, lane);
    Ring<STAGES> ring;
    for (int item = schedule.first(); item < schedule.size(); item += schedule.clusters()) {
      Held held = {};
      float sums[BN / 2] = {};  // or they would count as alive all through the last epilogue
      pin(sums);
      // The warpgroups' runs end in turn, so that one multiplies while the other moves its sums.
#pragma unroll 1
      for (int left = (depth + BK - 1) / BK, run = p.run >> warp / 4; left > 0; left -= run, run = p.run) {
        u32 used = 0, operands[4][4];
#pragma unroll 1
        for (int step = 0; step < min(left, run); ++step, ring.advance()) {
          const u64 of_b = wgmma_operand(stages.at(ring.stage) + A_BYTES);
          barrier_wait(stages.full(ring.stage), ring.parity);
          FOR(half, 2) {  // one half of a stage is loaded while the other is multiplied
            FOR(k, 2) transposer.load(operands[2 * half + k], stages.at(ring.stage) + (2 * half + k) * 32 * 128);
            wgmma_fence();
            FOR(k, 2) wgmma(sums, operands[2 * half + k], further(of_b, 4 * half + 2 * k), step + half + k > 0);
            wgmma_commit();
            wgmma_wait<1>();
            if (half == 0 && step > 0 && lane < cluster_size()) barrier_arrive(used, lane);
          }
          used = stages.empty(ring.stage);
        }
        wgmma_wait<0>();
        pin(sums);
        if (lane < cluster_size()) barrier_arrive(used, lane);
        FOR(i, BN / 4) hold(held[i], sums[2 * i] * p.shrink, sums[2 * i + 1] * p.shrink);
      }
      const auto [first_row, tile] = schedule.row_and_tile(item);
      write_out(held, p, first_row + 16 * warp, tile * BN, columns, stages.staging(warp));
    }
  }
  cluster_sync();  // the other block may still signal this one's barriers
}
