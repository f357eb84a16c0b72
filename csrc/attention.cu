// Prefill attention over one shared head of keys and values. A persistent block takes 64 heads of a query at a time,
// and its keys in tiles of 64. Few keys leave it bound by moving q and the result, and many by the power limit.
//
// Its three warpgroups meet only at a ring of stages, so that one query's loads and stores overlap the products of its
// neighbours. One keeps q in registers, which halves what the scores read of shared memory. The other two keep half of
// the result each, add up the weighted keys, and load the ring. No registers are left for a fourth to do that.
#include "attention_loads.cuh"
#include "attention_scores.cuh"

template <int N>
__device__ inline void scale_rows(float* sums, const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= factor[i / 2 % 2];
}

// The result takes the place of the last keys, on its way out.
__device__ inline void store(float (&sums)[32 * PANELS], const float (&factor)[2], const Loads& loads, int stage,
                             int token) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      scale_rows<8>(sums + 32 * panel + 8 * k, factor);
      store_matrix(loads.memory.keys(stage, loads.half) + matrix_offset(k) + panel * PANEL, sums + 32 * panel + 8 * k);
    }
    tma_fence();
    __syncwarp();
    if (loads.has_heads() && elected())
      tma_store(loads.maps.out, token, loads.head, loads.column(panel), loads.rows(stage, panel));
  }
  tma_store_wait<0>();
  __syncwarp();
}

__device__ inline void values(const Arguments& p, Maps maps, Memory memory, int half, int warp) {
  Share share(p, warp);
  Loads loads = {p, maps, memory, half, warp, share.head, share.token - p.turn};
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) loads.finish_gather(), loads.refill(stage);

  Ring<STAGES> ring;
  float sums[32 * PANELS];
  bool first = true;
  for (int token = share.token; token < p.tokens; ring.advance()) {
    barrier_wait(memory.scored(ring.stage), ring.parity);
    Factors factors = shared<Factors>(memory.factors(ring.stage));
    if (!first && __any_sync(~0u, factors.earlier[0] != 1 || factors.earlier[1] != 1))
      scale_rows<32 * PANELS>(sums, factors.earlier);
    u64 weights = wgmma_operand(memory.weights(ring.stage));
    u64 keys = transposed_operand(memory.keys(ring.stage, half), PANEL);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma_transposed(sums, further(weights, 2 * k), further(keys, 128 * k), k || !first);
    wgmma_commit();
    loads.finish_gather();
    wgmma_wait<0>();
    pin(sums);
    named_wait(1 + half, 128);  // all four warps have read the keys

    if ((first = __any_sync(~0u, factors.result[0] != -1))) {
      store(sums, factors.result, loads, ring.stage, token);
      token += p.turn;
    }
    loads.refill(ring.stage);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void attention(const __grid_constant__ TensorMap q,
                                                               const __grid_constant__ TensorMap kv,
                                                               const __grid_constant__ TensorMap compressed,
                                                               const __grid_constant__ TensorMap out,
                                                               const __grid_constant__ Arguments p) {
  extern __shared__ __align__(1024) char bytes[];
  Memory memory = {u32(__cvta_generic_to_shared(bytes))};
  Maps maps = {q, kv, compressed, out};
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) memory.init_barriers();
  __syncthreads();

  if (warp < 4) {
    claim_registers<184>();
    scores(p, maps, memory, warp);
  } else {
    release_registers<160>();
    values(p, maps, memory, warp / 4 - 1, warp % 4);
  }
}
