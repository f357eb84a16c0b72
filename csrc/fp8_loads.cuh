// What fills the stages of fp8_gemm.cu: one warp for the operands, and one for their scales.
#pragma once
#include "fp8_scales.cuh"

__device__ inline void prefetch_line(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// With few rows, gets memory busy in the microsecond before TMA is: with a's first rows, and the block's first two groups of b.
// More only delays the first stage. It may run before earlier kernels end, since L2 is coherent.
__device__ inline void prefetch(const Work& work) {
  constexpr int TALL = SWAPPED ? HEIGHT : WIDTH;
  const Arguments& p = work.p;
  const int m = SWAPPED ? p.columns : p.rows, n = SWAPPED ? p.rows : p.columns;
  const int first = SWAPPED ? work.corner().x : work.corner().y;
  const int early = min(work.first_group + threadIdx.x % 2, p.groups - 1), pair = threadIdx.x / 2;
  UNROLLED for (int row = 0; row < TALL; row += 16 * WARPS)
    if (row + pair < min(TALL, n - first)) prefetch_line(p.b + (first + row + pair) * p.b_pitch + early * GROUP);
#pragma unroll 1
  for (int group = blockIdx.x; threadIdx.x < m && group < p.groups; group += gridDim.x)
    prefetch_line(p.a + threadIdx.x * p.a_pitch + group * GROUP);
}

// One thread runs this.
__device__ inline void load_operands(const TensorMap& x, const TensorMap& y, Work work, u32 memory) {
  for (Ring<STAGES> ring; work.any(); work.next()) {
    const auto [row, column] = work.corner();
#pragma unroll 1
    for (int group = work.first_group; group < work.end_group; ++group, ring.advance()) {
      const u32 stage = memory + ring.stage * STAGE_BYTES, full = memory + FULL_AT + 8 * ring.stage;
      const int k = group * GROUP, half = blockIdx.x % 2 * HEIGHT / 2;
      barrier_wait(memory + EMPTY_AT + 8 * ring.stage, ring.parity ^ 1);
      tma_load(stage + Y_AT, y, column, k, full);
      if (work.p.paired) tma_multicast(stage + half * GROUP, x, row + half, k, full, 0b11);
      else tma_load(stage, x, row, k, full);
      barrier_expect(full, X_SCALES_AT);
    }
  }
}

// A row of a map is a group. The few scales of blocks are read in any strides instead, a lane for each run.
__device__ inline void load_scales(const TensorMap& x, const TensorMap& y, Work work, u32 memory) {
  constexpr int AHEAD = BLOCKWISE ? 4 : 1, BYTES = SWAPPED ? X_SCALE : Y_SCALE, RUNS = (SWAPPED ? HEIGHT : WIDTH) / RUN;
  const Arguments& p = work.p;
  const int lane = threadIdx.x % 32;
  for (Ring<STAGES> ring; work.any(); work.next()) {
    const auto [row, column] = work.corner();
    const int block = min((SWAPPED ? row : column) + lane * RUN, (SWAPPED ? p.rows : p.columns) - 1) / GROUP;
#pragma unroll 1
    for (int group = work.first_group; group < work.end_group;) {
      float ahead[AHEAD];
      UNROLLED for (int i = 0; BLOCKWISE && i < AHEAD; ++i) {
        const long long at = block * p.block_stride + min(group + i, p.groups - 1) * p.group_stride;
        if (lane < RUNS) ahead[i] = decode_scale<BYTES>(p.block_scales + at * BYTES);
      }
      UNROLLED for (int i = 0; i < AHEAD && group < work.end_group; ++i, ++group, ring.advance()) {
        const u32 stage = memory + ring.stage * STAGE_BYTES, full = memory + FULL_AT + 8 * ring.stage;
        barrier_wait(memory + EMPTY_AT + 8 * ring.stage, ring.parity ^ 1);
        if (BLOCKWISE && lane < RUNS) shared<float>(stage + (SWAPPED ? X_SCALES_AT : Y_SCALES_AT) + 4 * lane) = ahead[i];
        __syncwarp();
        if (!elected()) continue;
        if (!X_BLOCKS) tma_load(stage + X_SCALES_AT, x, group, row, full);
        if (!Y_BLOCKS) tma_load(stage + Y_SCALES_AT, y, group, column, full);
        barrier_expect(full, !X_BLOCKS * HEIGHT * X_SCALE + !Y_BLOCKS * WIDTH * Y_SCALE);
      }
    }
  }
}
