// x @ y.T in e4m3, scaled and summed in fp32 after every 128 of K, in tiles of up to 256 x 128.
//
// A block is persistent. Up to three warps feed a ring of stages, and one or two warpgroups multiply. Many rows are
// bound by the registers' bandwidth, which WGMMA shares with the scaling, and few rows by reading b. There the blocks
// of a cluster may split K; otherwise a cluster of two shares its rows of x by multicast.
//
// What lost on an H100: forcing the warpgroups to take turns; three warpgroups; two on alternate groups of a small
// tile; multiplying the next group while adding this one, or the next tile while storing this one; rescaling the sums
// during WGMMA in place of the products after it; storing by TMA; an exact fold, with a branch for each few columns
// that it leaves. With few rows: loading several groups at once; prefetching b all along, the scales or the result's
// lines; a different first group for each block; a dry run that warms the instruction cache; less shared memory.
#include "fp8_loads.cuh"
#include "fp8_output.cuh"

constexpr int LOADING_REGISTERS = SMALL || BLOCKWISE ? 40 : 24;  // the two warpgroups share the rest
// Whether scales are read before WGMMA starts or while it runs: up to 10% either way, by how they get scheduled.
constexpr bool READ_FIRST = SUBTILES == 1 && (Y_BLOCKS || Y_SCALE == 4);

// A multiplying warp's view of the stages.
struct Reader {
  const Work& work;
  u32 memory, warp;
  Ring<STAGES> ring;

  __device__ u32 stage() const { return memory + ring.stage * STAGE_BYTES; }
  __device__ u32 full() const { return memory + FULL_AT + 8 * ring.stage; }
  __device__ u32 staging() const { return memory + WARPS_AT + warp * WARP_BYTES; }
  __device__ u32 spare() const { return staging() + STAGING_BYTES; }

  __device__ void release(u32 empty) const {
    const u32 lane = threadIdx.x % 32;
    if (work.split && lane == 0) barrier_arrive(empty);
    if (!work.split && lane <= work.p.paired) barrier_arrive(empty, lane);
  }

  template <class Columns>
  __device__ void sum(Sums& sums) {
    const u64 x = wgmma_operand(memory + warp / 4 * 64 * SUBTILES * GROUP, 1024 * SUBTILES);
    const u64 y = wgmma_operand(memory + Y_AT);
    if (!SMALL) barrier_wait(full(), ring.parity);
#pragma unroll 1
    for (int group = work.first_group; group < work.end_group; ++group) {
      const u32 scales = stage(), empty = memory + EMPTY_AT + 8 * ring.stage, offset = STAGE_BYTES / 16 * ring.stage;
      if (SMALL) barrier_wait(full(), ring.parity);
      ring.advance();
      Columns columns;
      UNROLLED for (int subtile = 0; subtile < SUBTILES; ++subtile) {
        const bool last = subtile == SUBTILES - 1;
        float products[WIDTH / 2];
        float2 rows;
        const auto read_scales = [&] {
          if (subtile == 0) columns.read(scales, spare());
          rows = row_pair(scales, warp * WARP_ROWS + 8 * subtile);
        };
        if (READ_FIRST) read_scales();
        wgmma_fence();
        UNROLLED for (int k = 0; k < GROUP / 32; ++k)
          wgmma(products, further(x, offset + 64 * subtile + 2 * k), further(y, offset + 2 * k), k > 0);
        wgmma_commit();
        if (!READ_FIRST) read_scales();
        // Here the barrier's latency is hidden. A small tile waits on memory, and must free this stage first.
        if (!SMALL && last && group + 1 < work.end_group) barrier_wait(full(), ring.parity);
        wgmma_wait<0>();
        pin(products);
        if (last && Columns::HELD) release(empty);
        columns.add(sums.of[subtile], products, rows);
        if (last && !Columns::HELD) release(empty);
        pin(sums.of[subtile]);
      }
    }
  }
};

__device__ inline void multiply(Work work, u32 memory, u32 warp) {
  for (Reader reader{work, memory, warp}; work.any(); work.next()) {
    Sums sums = {};
    if (FOLDED) barrier_wait(reader.full(), reader.ring.parity);
    if (Y_BLOCKS) {
      reader.sum<Blockwise>(sums);
    } else if (!FOLDED || copy_columns(reader.spare(), reader.stage())) {
      reader.sum<Groupwise>(sums);
    } else {
      reader.sum<Constant>(sums);
      Constant::finish(sums, reader.spare());
    }
    const auto [top, column] = work.corner();
    const int row = top + warp * WARP_ROWS;
    if (!work.split || (row < work.p.rows && sum_over_cluster(sums, work, memory, warp)))
      store(sums, work.p, row, column, reader.staging(), warp);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS + 128, 1) void fp8_gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
    const __grid_constant__ TensorMap x_scales, const __grid_constant__ TensorMap y_scales,
    const __grid_constant__ Arguments p) {
  extern __shared__ __align__(1024) char dynamic[];
  const u32 memory = __cvta_generic_to_shared(dynamic);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle marks it uniform
  const Work work(p);
  const bool clustered = work.split || p.paired;

  if (warp < WARPS) {
    if (SMALL) prefetch_start(work);
    if (clustered) cluster_arrive();
    named_wait(1, 32 * WARPS + 128);
    if (clustered) cluster_wait();
    await_earlier_kernels();
    if (WARPGROUPS > 1) claim_registers<252 - LOADING_REGISTERS / 2>();
    multiply(work, memory, warp);
  } else {
    if (elected()) {
      if (warp == WARPS) prefetch_map(y), prefetch_map(x);
      if (warp == WARPS && !X_BLOCKS) prefetch_map(x_scales);
      if (warp == WARPS && !Y_BLOCKS) prefetch_map(y_scales);
      if (warp == WARPS + 1) barriers_init<STAGES>(memory + FULL_AT, 2 + BLOCKWISE);
      if (warp == WARPS + 2) barriers_init<STAGES>(memory + EMPTY_AT, WARPS << p.paired);
      if (warp == WARPS + 3 && work.split) barriers_init<WARPS>(memory + RECEIVED_AT, 1);
    }
    __syncwarp();
    if (clustered) cluster_arrive();
    named_wait(2, 128);
    named_arrive(1, 32 * WARPS + 128);
    if (p.paired) cluster_wait();
    await_earlier_kernels();
    if (WARPGROUPS > 1) release_registers<LOADING_REGISTERS>();
    if (warp == WARPS && elected()) load_operands(x, y, work, memory);
    if (warp == WARPS + 1 && elected()) load_scales(x_scales, y_scales, work, memory);
    if (warp == WARPS + 2 && BLOCKWISE) load_block_scales(work, memory);
  }
  if (p.paired) cluster_arrive(), cluster_wait();  // the other block may still signal this one's barriers
}
