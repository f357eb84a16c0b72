// The sampler's last steps for a row that may keep many tokens, from what each of its tiles keeps.
#pragma once
#include "shortlist.cuh"

// One warp finds the token at `point` of the tile's kept mass, which was summed as `mass`. Returns its key.
__device__ inline Key draw_in_tile(const Summed& s, const Softmax& softmax, int tile, Key cut, u64 point, u64 mass) {
  InOrder z;
  s.row.load(z, tile);
  u64 masses[InOrder::SIZE], mine = 0;
#pragma unroll
  for (int i = 0; i < z.SIZE; ++i) {
    const bool kept = key_of(z[i], z.token(tile, i)) >= cut;
    mine += masses[i] = kept ? max(softmax.mass(z[i]), u64(z[i] == s.tops()[tile])) : 0;
  }
  // An unfiltered tile's mass comes from a sum in fp32, so the point is stretched to the sum here.
  const u64 before = warp_before(mine), total = __shfl_sync(ALL_LANES, before + mine, 31);
  point += (long long)(point * __fdividef((long long)(total - mass), mass));
  point = min(point, total - 1) - before;
  Key drawn = 0;
#pragma unroll
  for (int i = 0; i < z.SIZE; point -= masses[i++])
    if (point < masses[i]) drawn = key_of(z[i], z.token(tile, i));
  return warp_sum(drawn);
}

// By one warp. `groups` sums mass_of(tile), which is in the unit of `softmax`.
template <class Mass>
__device__ inline Drawn draw_by_tiles(const Summed& s, const Softmax& softmax, Key cut, u64 chance,
                                      const Groups& groups, Mass mass_of) {
  const u64 sum = groups.sums[lane()], mass = warp_sum(sum);
  u64 point = __umul64hi(chance, mass);
  const int tile = Groups::pick(s.tiles, sum, point, mass_of);
  return {draw_in_tile(s, softmax, tile, cut, point, mass_of(tile)), mass};
}

// By one warp: the first token of the tile that has the row's top logit.
__device__ inline Key top_in_tile(const Summed& s, int tile) {
  InOrder z;
  s.row.load(z, tile);
  const u32 hits = z.between(s.softmax.top, s.softmax.top);
  return key_of(s.softmax.top, __reduce_min_sync(ALL_LANES, hits ? u32(z.token(tile, __ffs(hits) - 1)) : ~0u));
}

// By one warp.
__device__ inline u32 count_kept(const Tiles& s) {
  u32 kept = 0;
#pragma unroll 4
  for (int tile = lane(); tile < s.tiles; tile += 32) kept += s.tallies()[tile] / ONE_TOKEN;
  return __reduce_add_sync(ALL_LANES, kept);
}

// The lowest kept ids, in order. It overwrites the tiles' maxima.
__device__ inline void write_support(const Tiles& s, const LogitRow& row, Block block, Key cut, long long* support,
                                     int size) {
  int* places = reinterpret_cast<int*>(s.tops());
  __syncthreads();
  const u64 all = block.scan(s.tallies(), s.tiles, [&](int tile, u64 before) {
    places[tile] = before / ONE_TOKEN;
  });
  __syncthreads();
  EACH_STEP(tile, warp(), s.tiles, WARPS) {
    if (s.tallies()[tile] < ONE_TOKEN || places[tile] >= size) continue;
    InOrder z;
    row.load(z, tile);
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < z.SIZE; ++i) kept |= (key_of(z[i], z.token(tile, i)) >= cut) << i;
#pragma unroll 1
    for (int at = places[tile] + warp_before(__popc(kept)); kept && at < size; kept &= kept - 1)
      support[at++] = z.token(tile, __ffs(kept) - 1);
  }
  EACH_STEP(i, int(all / ONE_TOKEN) + threadIdx.x, size, THREADS) support[i] = -1;
}
