// How a warp of fp8_gemm.cu turns its sums into the result: across a split of K, onto `out`, and into memory.
#pragma once
#include "fp8_tile.cuh"

// Block `warp % blocks` of the cluster finishes this warp's rows. Returns whether that is this one. The order of
// the sum is fixed, so every run gives the same bits.
__device__ inline bool sum_over_cluster(Sums& sums, const Work& work, u32 memory, u32 warp) {
  constexpr int FOURS = SUBTILES * WIDTH / 8, BYTES = FOURS * 512;
  const u32 blocks = work.p.split.value, nth = warp / work.p.split, owner = warp - nth * blocks;
  const u32 rank = work.rank(), lane = threadIdx.x % 32;
  const u32 inbox = memory + INBOX_AT + nth * (blocks - 1) * BYTES + 16 * lane;
  const u32 received = memory + RECEIVED_AT + 8 * warp;
  float* flat = sums.of[0];
  if (rank != owner) {
    const u32 mine = inbox + (rank - (rank > owner)) * BYTES;
    // Backwards, which puts each sum in the other register bank from its product.
    UNROLLED for (int i = 0; i < FOURS; ++i, flat += 4)
      send(mine + 512 * i, {flat[3], flat[2], flat[1], flat[0]}, received, owner);
    return false;
  }
  if (lane == 0) barrier_expect(received, (blocks - 1) * BYTES);
  barrier_wait(received, 0);
#pragma unroll 1
  for (u32 other = 0; other < blocks - 1; ++other) {
    UNROLLED for (int i = 0; i < FOURS; ++i) {
      const float4 four = shared<float4>(inbox + other * BYTES + 512 * i);
      flat[4 * i] += four.w, flat[4 * i + 1] += four.z, flat[4 * i + 2] += four.y, flat[4 * i + 3] += four.x;
    }
  }
  return true;
}

// Read anew for each tile, so that nothing derived from it holds a register through the products.
__device__ inline u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Opaque to the compiler, so that it keeps a pointer a row and reaches the columns by constants.
__device__ inline char* rows_below(char* first, int rows, long long pitch_bytes) {
  first += rows * pitch_bytes;
  asm("" : "+l"(first));
  return first;
}

// An access that happens only if %0 is not 0. The compiler would branch around each, and wait for each load in turn.
#define IF_WANTED(ACCESS) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " ACCESS "; }"

// Calls `visit(sum, address, inside)` for each of the thread's sums, or with STEP 2 for the first of each pair.
template <int STEP, class Visit>
__device__ inline void each_sum(Sums& sums, const Arguments& p, int row, int column, Visit visit) {
  constexpr int BYTES = FP32_OUT ? 4 : 2;
  const bool whole = row + WARP_ROWS <= p.rows && column + WIDTH <= p.columns;
  const u32 lane = fresh_lane();
  row += lane / 4, column += lane % 4 * 2;
  char* first = p.out + ((SWAPPED ? column : row) * p.out_pitch + (SWAPPED ? row : column)) * BYTES;
  const auto each = [&](bool inside) {
    UNROLLED for (int j = 0; j < WIDTH / 8; ++j) {
      UNROLLED for (int i = 0; i < 4 * SUBTILES; i += STEP) {
        const int r = i / 2 * 8, c = 8 * j + i % 2;
        char* at = rows_below(first, SWAPPED ? c : r, p.out_pitch * BYTES) + (SWAPPED ? r : c) * BYTES;
        visit(&sums.at(i / 2, j, i % 2), at, inside | (r < p.rows - row) & (c < p.columns - column));
      }
    }
  };
  whole ? each(true) : each(false);
}

constexpr bool PAIRS = ALIGNED && !SWAPPED;  // a lane's two columns are one access

// L2 does the adding, so no load waits. Each element gets one addition, so the bits are the same on every run.
#if ACCUMULATE
#define PUT "red.global.add"
#else
#define PUT "st.global"
#endif

__device__ inline void store_fp32(Sums& sums, const Arguments& p, int row, int column) {
  each_sum<1 + PAIRS>(sums, p, row, column, [](float* sum, char* at, int inside) {
    if (PAIRS) asm volatile(IF_WANTED(PUT ".v2.f32 [%1], {%2, %3}")::"r"(inside), "l"(at), "f"(sum[0]), "f"(sum[1]));
    else asm volatile(IF_WANTED(PUT ".f32 [%1], %2")::"r"(inside), "l"(at), "f"(sum[0]));
  });
}

__device__ inline void add_bf16(Sums& sums, const Arguments& p, int row, int column) {
  each_sum<1 + PAIRS>(sums, p, row, column, [](float* sum, char* at, int inside) {
    u32 old = 0;
    if (PAIRS) asm volatile(IF_WANTED("ld.global.b32 %1, [%2]") : "+r"(inside), "+r"(old) : "l"(at));
    else asm volatile(IF_WANTED("ld.global.u16 %1, [%2]") : "+r"(inside), "+r"(old) : "l"(at));
    sum[0] += __uint_as_float(old << 16);
    if (PAIRS) sum[1] += __uint_as_float(old & 0xffff0000);
  });
}

// bf16 goes through shared memory, sixteen blocks of 8 x 8 at a time, so that a warp writes runs of up to 128 bytes.
__device__ inline void store_bf16(Sums& sums, const Arguments& p, int row, int column, u32 staging) {
  // From here on rows and columns are those of the result, and these four count eights.
  constexpr int TALL = SWAPPED ? WIDTH / 8 : 2 * SUBTILES, WIDE = SWAPPED ? 2 * SUBTILES : WIDTH / 8;
  constexpr int ACROSS = WIDE > 4 ? 8 : WIDE > 2 ? 4 : 2, DOWN = 16 / ACROSS;
  const u32 lane = fresh_lane();
  constexpr int EACH = ALIGNED ? 8 : 1, ROW = 8 * ACROSS;  // a lane takes eight values at a time, if it can
  // The swizzle is linear in the bits of a place, so the lane's share of it is found once.
  const auto swizzled = [](u32 place) { return 2 * place ^ (place / 4 & 16 * (ACROSS - 1)); };
  const auto of_block = [](u32 block) { return block / ACROSS * 8 * ROW + block % ACROSS * 8; };
  const auto moved = [&](u32 at, u32 place) { return (at ^ swizzled(place) % 128) + swizzled(place) / 128 * 128; };
  const u32 written = staging + swizzled(of_block(lane / 8) + lane % 8 * ROW), read = staging + swizzled(EACH * lane);
  const int m = SWAPPED ? column : row, n = SWAPPED ? row : column, down = EACH * lane / ROW, across = EACH * lane % ROW;
  const int rows = min((SWAPPED ? p.columns : p.rows) - m, 8 * TALL) - down;
  const int columns = min((SWAPPED ? p.rows : p.columns) - n, 8 * WIDE) - across;
  char* mine = p.out + ((m + down) * p.out_pitch + n + across) * 2;

  UNROLLED for (int top = 0; top < TALL; top += DOWN) {
    UNROLLED for (int left = 0; left < WIDE; left += ACROSS) {
      UNROLLED for (int four = 0; four < 16; four += 4) {
        if (top + four / ACROSS >= TALL || left + four % ACROSS >= WIDE) continue;
        float d[8];
        UNROLLED for (int i = 0; i < 8; ++i) {
          const int r = min(top + (four + i / 2) / ACROSS, TALL - 1), c = min(left + (four + i / 2) % ACROSS, WIDE - 1);
          d[i] = SWAPPED ? sums.at(c, r, i % 2) : sums.at(r, c, i % 2);
        }
        store_matrix<SWAPPED>(moved(written, of_block(four)), d);
      }
      __syncwarp();
      UNROLLED for (int first = 0; first < min(DOWN, TALL - top) * 8 * ROW; first += 32 * EACH) {
        const int r = 8 * top + first / ROW, c = 8 * left + first % ROW, inside = (r < rows) & (c < columns);
        const u32 from = moved(read, first);
        char* to = rows_below(mine, r, 2 * p.out_pitch) + 2 * c;
        if constexpr (ALIGNED) {
          const uint4 v = shared<uint4>(from);
          asm volatile(IF_WANTED("st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(inside), "l"(to), "r"(v.x), "r"(v.y),
                       "r"(v.z), "r"(v.w));
        } else {
          asm volatile(IF_WANTED("st.global.b16 [%1], %2")::"r"(inside), "l"(to), "h"(shared<unsigned short>(from)));
        }
      }
      __syncwarp();
    }
  }
}

__device__ inline void store(Sums& sums, const Arguments& p, int row, int column, u32 staging) {
  if (FP32_OUT) return store_fp32(sums, p, row, column);
  if (ACCUMULATE) add_bf16(sums, p, row, column);
  store_bf16(sums, p, row, column, staging);
}
