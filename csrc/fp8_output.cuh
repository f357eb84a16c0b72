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

// Onto a result in bf16 the old values are added first, so that it rounds once.
__device__ inline void add_bf16(Sums& sums, const Arguments& p, int row, int column) {
  constexpr bool PAIRS = ALIGNED && !SWAPPED;  // a lane's two columns are one load
  const u32 lane = fresh_lane();
  row += lane / 4, column += lane % 4 * 2;
  char* first = p.out + ((SWAPPED ? column : row) * p.out_pitch + (SWAPPED ? row : column)) * 2;
  UNROLLED for (int j = 0; j < WIDTH / 8; ++j) {
    UNROLLED for (int i = 0; i < 4 * SUBTILES; i += 1 + PAIRS) {
      const int r = i / 2 * 8, c = 8 * j + i % 2;
      const char* at = rows_below(first, SWAPPED ? c : r, 2 * p.out_pitch) + 2 * (SWAPPED ? r : c);
      u32 inside = (r < p.rows - row) & (c < p.columns - column), old = 0;
      if (PAIRS) asm volatile(IF_WANTED("ld.global.b32 %1, [%2]") : "+r"(inside), "+r"(old) : "l"(at));
      else asm volatile(IF_WANTED("ld.global.u16 %1, [%2]") : "+r"(inside), "+r"(old) : "l"(at));
      sums.at(i / 2, j, i % 2) += __uint_as_float(old << 16);
      if (PAIRS) sums.at(i / 2, j, 1) += __uint_as_float(old & 0xffff0000);
    }
  }
}

// Onto fp32, L2 does the adding. Each element gets one addition, so the bits are the same on every run.
#if ACCUMULATE && FP32_OUT
#define PUT "red.global.add"
#else
#define PUT "st.global"
#endif

// Moves 16 bytes from shared memory to the result, or one value if its rows are not aligned.
__device__ inline void put(int wanted, char* to, u32 from) {
  if constexpr (ALIGNED) {
    const float4 v = shared<float4>(from);
    asm volatile(IF_WANTED(PUT ".v4.f32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(to), "f"(v.x), "f"(v.y), "f"(v.z),
                 "f"(v.w));
  } else if constexpr (FP32_OUT) {
    asm volatile(IF_WANTED(PUT ".f32 [%1], %2")::"r"(wanted), "l"(to), "f"(shared<float>(from)));
  } else {
    asm volatile(IF_WANTED(PUT ".b16 [%1], %2")::"r"(wanted), "l"(to), "h"(shared<unsigned short>(from)));
  }
}

// The sums go through shared memory in pieces, so that they leave in runs of up to 128 bytes. Here rows and columns
// are those of the result, and sizes count blocks of 8 x 8.
namespace pieces {
constexpr int BYTES = FP32_OUT ? 4 : 2;
constexpr int TALL = SWAPPED ? WIDTH / 8 : 2 * SUBTILES, WIDE = SWAPPED ? 2 * SUBTILES : WIDTH / 8;  // a warp's sums
constexpr int MATES = SWAPPED && SUBTILES == 2 && !FP32_OUT ? 2 : 1;  // warps that join their runs of 64 bytes
constexpr int OWN = WIDE > 4 && !FP32_OUT ? 8 : WIDE > 2 ? 4 : 2;     // the width of a warp's share of a piece
constexpr int ROW = 8 * OWN * MATES * BYTES, DOWN = STAGING_BYTES / (8 * ROW);  // a piece's bytes a row, and its height

__device__ inline u32 place(u32 row, u32 column) {
  const u32 at = row * ROW + column * BYTES;
  return at ^ (at / 8 & ROW - 16);
}

// The swizzle is linear in the bits of a place, so a lane finds its own share once and constants add the rest.
__device__ inline u32 moved(u32 at, u32 by) { return (at ^ by % 128) + by / 128 * 128; }

__device__ inline void write(Sums& sums, int top, int left, u32 staging, u32 lane, u32 mate) {
  const auto sum = [&](int block, int e) {  // those past the tile's edge are never read back
    const int r = min(top + block / OWN, TALL - 1), c = min(left + block % OWN, WIDE - 1);
    return SWAPPED ? sums.at(c, r, e) : sums.at(r, c, e);
  };
  const u32 down = !FP32_OUT ? lane / 8 / OWN * 8 + lane % 8 : SWAPPED ? lane % 4 * 2 : lane / 4;
  const u32 across = !FP32_OUT ? (lane / 8 % OWN + mate * OWN) * 8 : SWAPPED ? lane / 4 : lane % 4 * 2;
  const u32 mine = staging - mate * WARP_BYTES + place(down, across);
  UNROLLED for (int block = 0; block < MATES * DOWN * OWN; block += FP32_OUT ? 1 : 4) {
    const int r = block / OWN, c = block % OWN;
    if (top + r >= TALL || left + c >= WIDE) continue;
    const u32 to = moved(mine, place(r % DOWN * 8, c * 8)) + r / DOWN * WARP_BYTES;
    if constexpr (!FP32_OUT) {
      float four[8];
      UNROLLED for (int i = 0; i < 8; ++i) four[i] = sum(block + i / 2, i % 2);
      store_matrix<SWAPPED>(to, four);
    } else {
      UNROLLED for (int e = 0; e < 2; ++e)  // one by one: a pair would tie the sums to their products' register banks
        shared<volatile float>(moved(to, SWAPPED ? place(e, 0) : place(0, e))) = sum(block, e);
    }
  }
}
}  // namespace pieces

__device__ inline void store(Sums& sums, const Arguments& p, int row, int column, u32 staging, u32 warp) {
  using namespace pieces;
  if (ACCUMULATE && !FP32_OUT) add_bf16(sums, p, row, column);
  constexpr int EACH = ALIGNED ? 16 : BYTES;  // bytes, a lane
  const u32 lane = fresh_lane(), mate = warp % MATES;
  const int down = EACH * lane / ROW + 8 * DOWN * mate, across = EACH * lane % ROW / BYTES;
  const int m = SWAPPED ? column : row, n = (SWAPPED ? row : column) - 8 * OWN * mate;
  const int rows = min((SWAPPED ? p.columns : p.rows) - m, 8 * TALL) - down;
  const int columns = min((SWAPPED ? p.rows : p.columns) - n, 8 * WIDE * MATES) - across;
  char* mine = p.out + ((m + down) * p.out_pitch + n + across) * BYTES;
  const u32 from = staging + place(EACH * lane / ROW, across);
  const auto sync = [&] { MATES > 1 ? named_wait(3 + warp / MATES, 32 * MATES) : __syncwarp(); };

  UNROLLED for (int top = 0; top < TALL; top += DOWN * MATES) {
    UNROLLED for (int left = 0; left < WIDE; left += OWN) {
      write(sums, top, left, staging, lane, mate);
      sync();
      UNROLLED for (int at = 0; at < min(DOWN, TALL - top) * 8 * ROW; at += 32 * EACH) {
        const int r = 8 * top + at / ROW, c = 8 * left + at % ROW / BYTES;
        char* to = rows_below(mine, r, BYTES * p.out_pitch) + BYTES * c;
        put((r < rows) & (c < columns), to, moved(from, place(at / ROW, at % ROW / BYTES)));
      }
      sync();
    }
  }
}
