// What fills the stages of fp8_gemm.cu. Each of the loaders arrives once on a stage's barrier.
#pragma once
#include "fp8_scales.cuh"

// Gets memory busy in the microsecond before TMA is: with a's first rows, and the block's first two groups of b.
// More only delays the first stage. It may run before earlier kernels end, since L2 is coherent.
__device__ inline void prefetch_start(const Work& work) {
  constexpr int TALL = SWAPPED ? HEIGHT : WIDTH;
  const Arguments& p = work.p;
  const int m = SWAPPED ? p.columns : p.rows, n = SWAPPED ? p.rows : p.columns;
  const int first = SWAPPED ? work.corner().x : work.corner().y;
  const int early = min(work.first_group + threadIdx.x % 2, p.groups - 1), pair = threadIdx.x / 2;
  UNROLLED for (int row = 0; row < TALL; row += 16 * WARPS)
    if (row + pair < min(TALL, n - first)) prefetch(p.b + (first + row + pair) * p.b_pitch + early * GROUP);
#pragma unroll 1
  for (int group = blockIdx.x; threadIdx.x < m && group < p.groups; group += gridDim.x)
    prefetch(p.a + threadIdx.x * p.a_pitch + group * GROUP);
}

// Calls `fill(stage, full, group)` for each of a tile's groups, as soon as a stage is free.
template <class Fill>
__device__ inline void each_stage(Ring<STAGES>& ring, int first, int end, u32 memory, Fill fill) {
#pragma unroll 1
  for (int group = first; group < end; ++group, ring.advance()) {
    barrier_wait(memory + EMPTY_AT + 8 * ring.stage, ring.parity ^ 1);
    fill(memory + ring.stage * STAGE_BYTES, memory + FULL_AT + 8 * ring.stage, group);
  }
}

// By one thread.
__device__ inline void load_operands(const TensorMap& x, const TensorMap& y, Work work, u32 memory) {
  for (Ring<STAGES> ring; work.any(); work.next()) {
    const int row = work.corner().x, column = work.corner().y, half = blockIdx.x % 2 * HEIGHT / 2;
    each_stage(ring, work.first_group, work.end_group, memory, [&](u32 stage, u32 full, int group) {
      tma_load(stage + Y_AT, y, column, group * GROUP, full);
      if (work.p.paired) tma_multicast(stage + half * GROUP, x, row + half, group * GROUP, full, 0b11);
      else tma_load(stage, x, row, group * GROUP, full);
      barrier_expect(full, X_SCALES_AT);
    });
  }
}

// By one thread. A row of these maps is a group.
__device__ inline void load_scales(const TensorMap& x, const TensorMap& y, Work work, u32 memory) {
  for (Ring<STAGES> ring; work.any(); work.next()) {
    const int row = work.corner().x, column = work.corner().y;
    each_stage(ring, work.first_group, work.end_group, memory, [&](u32 stage, u32 full, int group) {
      if (!X_BLOCKS) tma_load(stage + X_SCALES_AT, x, group, row, full);
      if (!Y_BLOCKS) tma_load(stage + Y_SCALES_AT, y, group, column, full);
      barrier_expect(full, !X_BLOCKS * HEIGHT * X_SCALE + !Y_BLOCKS * WIDTH * Y_SCALE);
    });
  }
}

// By a warp, and in any strides, since blocks have too few scales for TMA. A lane fetches those of one group.
__device__ inline void load_block_scales(Work work, u32 memory) {
  constexpr int BYTES = SWAPPED ? X_SCALE : Y_SCALE, TALL = SWAPPED ? HEIGHT : WIDTH;
  constexpr int BLOCKS = GROUP % TALL == 0 ? 1 : (GROUP - RUN + TALL - 1) / GROUP + 1;  // that a tile can touch
  const Arguments& p = work.p;
  const int lane = threadIdx.x % 32, last = ((SWAPPED ? p.rows : p.columns) - 1) / GROUP;
  for (Ring<STAGES> ring; work.any(); work.next()) {
    const u32 first = SWAPPED ? work.corner().x : work.corner().y, nth = (first % GROUP + lane * RUN) / GROUP;
#pragma unroll 1
    for (int start = work.first_group; start < work.end_group; start += 32) {
      const char* of_group = p.block_scales + min(start + lane, p.groups - 1) * p.group_stride * BYTES;
      float scales[BLOCKS];
      UNROLLED for (int i = 0; i < BLOCKS; ++i)
        scales[i] = decode_scale<BYTES>(of_group + min(int(first / GROUP) + i, last) * p.block_stride * BYTES);
      each_stage(ring, start, min(start + 32, work.end_group), memory, [&](u32 stage, u32 full, int group) {
        float of_run;
        UNROLLED for (int i = 0; i < BLOCKS; ++i)
          if (const float scale = __shfl_sync(~0u, scales[i], group - start); i == 0 || i == nth) of_run = scale;
        if (lane < TALL / RUN) shared<float>(stage + (SWAPPED ? X_SCALES_AT : Y_SCALES_AT) + 4 * lane) = of_run;
        __syncwarp();
        if (lane == 0) barrier_arrive(full);
      });
    }
  }
}
