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

constexpr int OUT_BYTES = FP32_OUT ? 4 : 2;

// Read anew for each tile, so that nothing derived from it holds a register through the products.
__device__ inline u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Copies 16 bytes out of shared memory, with no branch.
__device__ inline void copy_out(bool wanted, char* to, u32 from) {
  asm volatile(
      "{ .reg .pred p; .reg .v4 .b32 v; setp.ne.b32 p, %0, 0; ld.shared.v4.b32 v, [%2]; @p st.global.v4.b32 [%1], v; }" ::"r"(int(wanted)),
      "l"(to), "r"(from)
      : "memory");
}

// Calls `visit(sum, address, e)` for each of the thread's sums that lies inside the result.
template <class Visit>
__device__ inline void each_inside(Sums& sums, const Arguments& p, int row, int column, Visit visit) {
  const u32 lane = fresh_lane();
  row += lane / 4, column += lane % 4 * 2;
  const long long down = (SWAPPED ? 1 : p.out_pitch) * OUT_BYTES, across = (SWAPPED ? p.out_pitch : 1) * OUT_BYTES;
  char* first = p.out + row * down + column * across;
  UNROLLED for (int j = 0; j < WIDTH / 8; ++j) {
    UNROLLED for (int i = 0; i < 4 * SUBTILES; ++i) {
      const int r = i / 2 * 8, c = 8 * j + i % 2;
      if (r < p.rows - row && c < p.columns - column) visit(sums.at(i / 2, j, i % 2), first + r * down + c * across, i % 2);
    }
  }
}

constexpr bool PAIRS = FP32_OUT && ALIGNED && !SWAPPED;  // a lane's two columns are one access

__device__ inline void add_output(Sums& sums, const Arguments& p, int row, int column) {
  each_inside(sums, p, row, column, [](float& sum, const char* at, int e) {
    if (!FP32_OUT) sum += __uint_as_float(*reinterpret_cast<const unsigned short*>(at) << 16);
    else if (!PAIRS) sum += *reinterpret_cast<const float*>(at);
    else if (e == 0) {
      const float2 pair = *reinterpret_cast<const float2*>(at);
      sum += pair.x, (&sum)[1] += pair.y;
    }
  });
}

__device__ inline void store_each(Sums& sums, const Arguments& p, int row, int column) {
  each_inside(sums, p, row, column, [](float& sum, char* at, int e) {
    if (!FP32_OUT) *reinterpret_cast<unsigned short*>(at) = round_pair(sum, 0);
    else if (!PAIRS) *reinterpret_cast<float*>(at) = sum;
    else if (e == 0) *reinterpret_cast<float2*>(at) = {sum, (&sum)[1]};
  });
}

// Aligned bf16 goes through shared memory, sixteen blocks of 8 x 8 at a time, and leaves 16 bytes a lane.
__device__ inline void store_staged(Sums& sums, const Arguments& p, int row, int column, u32 staging) {
  // From here on rows and columns are those of the result, and these four count eights.
  constexpr int TALL = SWAPPED ? WIDTH / 8 : 2 * SUBTILES, WIDE = SWAPPED ? 2 * SUBTILES : WIDTH / 8;
  constexpr int ACROSS = WIDE > 4 ? 8 : WIDE > 2 ? 4 : 2, DOWN = 16 / ACROSS;
  const u32 lane = fresh_lane();
  const auto swizzled = [&](u32 unit) { return staging + 16 * (unit ^ (unit / 8 & ACROSS - 1)); };
  const int m = SWAPPED ? column : row, n = SWAPPED ? row : column, down = lane / ACROSS, across = lane % ACROSS * 8;
  const int rows = min((SWAPPED ? p.columns : p.rows) - m, 8 * TALL) - down;
  const int columns = min((SWAPPED ? p.rows : p.columns) - n, 8 * WIDE) - across;
  char* first = p.out + ((m + down) * p.out_pitch + n + across) * 2;

  UNROLLED for (int top = 0; top < TALL; top += DOWN) {
    UNROLLED for (int left = 0; left < WIDE; left += ACROSS) {
      UNROLLED for (int four = 0; four < 16; four += 4) {
        if (top + four / ACROSS >= TALL || left + four % ACROSS >= WIDE) continue;
        float d[8];
        UNROLLED for (int i = 0; i < 8; ++i) {
          const int r = min(top + (four + i / 2) / ACROSS, TALL - 1), c = min(left + (four + i / 2) % ACROSS, WIDE - 1);
          d[i] = SWAPPED ? sums.at(c, r, i % 2) : sums.at(r, c, i % 2);
        }
        const u32 block = four + lane / 8;
        store_matrix<SWAPPED>(swizzled((block / ACROSS * 8 + lane % 8) * ACROSS + block % ACROSS), d);
      }
      __syncwarp();
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int r = 8 * top + 32 / ACROSS * i;
        if (r < 8 * TALL) copy_out((r < rows) & (8 * left < columns), first + r * 2 * p.out_pitch + 16 * left, swizzled(32 * i + lane));
      }
      __syncwarp();
    }
  }
}

__device__ inline void store(Sums& sums, const Arguments& p, int row, int column, u32 staging) {
  if (ACCUMULATE) add_output(sums, p, row, column);
  if (ALIGNED && !FP32_OUT) store_staged(sums, p, row, column, staging);
  else store_each(sums, p, row, column);
}
