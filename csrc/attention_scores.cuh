// The warpgroup of attention.cu that keeps q in registers, and turns each tile of keys into weights.
#pragma once
#include "attention_tile.cuh"

// A lane holds 16 scores of each of two rows. Most tiles are weighed against the largest score of earlier ones, which
// spares the maximum and the rescaling. If a lane's weights then pass this sum, the tile is weighed again.
constexpr float HEAVIEST = 256;

struct Softmax {
  float top[2] = {-LARGEST, -LARGEST}, total[2] = {};  // `top` is in log2, and `total` is over the lane's own columns

  // Writes the weights, and adds them to the totals unless they are too heavy.
  __device__ bool weigh(const float (&s)[32], float scale, u32 to, float heaviest) {
    float sum[2] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i / 2 % 2] += weights[i] = exp2_fast(fmaf(s[8 * k + i], scale, -top[i / 2 % 2]));
      store_matrix(to + matrix_offset(k), weights);
    }
    if (__any_sync(~0u, sum[0] > heaviest || sum[1] > heaviest)) return false;
    total[0] += sum[0], total[1] += sum[1];
    return true;
  }

  // Returns the factor for row h's earlier sums.
  __device__ float raise_top(const float (&s)[32], int h) {
    float most = top[h];
#pragma unroll
    for (int j = 0; j < 8; ++j) most = fmaxf(most, fmaxf(s[4 * j + 2 * h], s[4 * j + 2 * h + 1]));
    for (int lanes = 1; lanes < 4; lanes *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
    float earlier = exp2_fast(top[h] - most);
    top[h] = most, total[h] *= earlier;
    return earlier;
  }

  __device__ Factors add_tile(float (&s)[32], float scale, Memory memory, int stage, bool first, bool biased) {
    if (!first && !biased && weigh(s, scale, memory.weights(stage), HEAVIEST)) return {{1, 1}, {-1, -1}};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float2 bias = biased ? shared<float2>(memory.biases(stage) + 32 * j + threadIdx.x % 4 * 8) : float2{};
#pragma unroll
      for (int i = 0; i < 4; ++i) s[4 * j + i] = fmaf(s[4 * j + i], scale, i % 2 ? bias.y : bias.x);
    }
    Factors factors = {{raise_top(s, 0), raise_top(s, 1)}, {-1, -1}};
    // The scores are rounded by now, so that the largest less itself is 0 even under a mask of -1e30.
    weigh(s, 1, memory.weights(stage), LARGEST);
    return factors;
  }

  __device__ float inverse_total(float sink, int h) const {
    float sum = total[h];
    for (int lanes = 1; lanes < 4; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (SINKS) sum += exp2_fast(sink - top[h]);
    return __fdividef(1, sum);
  }
};

struct Query {
  // WGMMA's operands start at register 24, which leaves no room for the last 16 of 512 columns.
  static constexpr int STEPS = 8 * PANELS, KEPT = STEPS < 32 ? STEPS : 31;
  u32 fragments[KEPT][4];

  // Moves q out of its stage, and loads the query's first tile in its place.
  __device__ void take(const Arguments& p, Maps maps, Memory memory, Ring<STAGES> at, int token, int warp) {
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      if (k % (STEPS / 2) == 0) barrier_wait(memory.loaded(at.stage, k > 0), at.parity);
      u32 spare[4];
      load_matrix(k < KEPT ? fragments[k] : spare, memory.keys(at.stage) + matrix_offset(k % 4) + k / 4 * PANEL);
      if (k == KEPT) store_matrix(memory.spare_query() + matrix_offset(0), spare);
    }
    tma_fence();
    __syncwarp();
    // Rows below 0 come as zeros.
    int row = own_rows(p) ? p.sees.history + token + 1 - TILE + 16 * warp : -TILE;
    if (!elected()) return;
#pragma unroll
    for (int panel = 0; panel < 2 * PANELS; ++panel) {
      u32 barrier = memory.own_loaded(panel / PANELS);
      if (panel % PANELS == 0) barrier_expect(barrier, PANELS * 2048);
      tma_load(memory.keys(at.stage) + panel * PANEL + 2048 * warp, maps.kv, row, 64 * panel, barrier);
    }
  }

  template <int FIRST, int END>
  __device__ void multiply(float (&s)[32], Memory memory, int stage) const {
    u64 tile = wgmma_operand(memory.keys(stage));
    wgmma_fence();
#pragma unroll
    for (int k = FIRST; k < END; ++k) {
      u64 keys = further(tile, k / 4 * (PANEL / 16) + k % 4 * 2);
      if (k < KEPT) wgmma(s, fragments[k], keys, k > 0);
      else wgmma(s, wgmma_operand(memory.spare_query()), keys, 1);
    }
  }
};

__device__ inline void scores(const Arguments& p, Maps maps, Memory memory, int warp) {
  constexpr int STEPS = Query::STEPS;
  Ring<STAGES> ring;
  Query query;
  Share share(p, warp);
  u32 own_parity = 0;
  float sinks[2] = {};
  for (int h = 0; SINKS && h < 2; ++h)
    sinks[h] = LOG2E * p.sinks[min(share.head + 8 * h + threadIdx.x % 32 / 4, p.heads - 1) * p.sink_stride];

  for (int token = share.token; token < p.tokens; token += p.turn, own_parity ^= 1) {
    query.take(p, maps, memory, ring, token, warp);
    Softmax softmax;
    // A tile's weights are handed on only as the next tile's scores near their end. Any sooner, the two products would
    // share the matrix units, and leave them idle during the softmax: that cost 12%. A wait for keys hands them on too.
    u32 owed = 0;
    auto hand_on = [&] {
      if (owed) barrier_arrive(owed);
      owed = 0;
    };
    for (bool first = true, last = false; !last; first = false, ring.advance()) {
      auto await_keys = [&](int half) {
        u32 barrier = (first ? memory.own_loaded(0) : memory.loaded(ring.stage, 0)) + 8 * half;
        u32 parity = first ? own_parity : ring.parity;
        if (!__all_sync(~0u, barrier_passed(barrier, parity))) hand_on(), barrier_wait(barrier, parity);
      };
      float s[32];
      await_keys(0);
      query.multiply<0, STEPS / 2>(s, memory, ring.stage);
      u32 flags = shared<u32>(memory.flags(ring.stage));
      await_keys(1);
      query.multiply<STEPS / 2, STEPS * 3 / 4>(s, memory, ring.stage);
      hand_on();
      query.multiply<STEPS * 3 / 4, STEPS>(s, memory, ring.stage);
      wgmma_commit();
      last = __any_sync(~0u, flags & LAST);  // by votes, so that the assembler knows them to be uniform
      bool biased = __any_sync(~0u, flags & BIASED * 0x01010101);
      wgmma_wait<0>();
      pin(s);

      Factors factors = softmax.add_tile(s, p.scale * LOG2E, memory, ring.stage, first, biased);
      if (last) {
#pragma unroll
        for (int h = 0; h < 2; ++h) factors.result[h] = softmax.inverse_total(sinks[h], h);
      }
      if (threadIdx.x % 4 == 0) shared<Factors>(memory.factors(ring.stage)) = factors;
      tma_fence();
      owed = memory.scored(ring.stage);
    }
    hand_on();
  }
}
