// Sums and searches over a warp, a block, or the blocks of a cluster. The sums are of integers, so no order of
// threads, and no split of the work, can change them. The includer defines THREADS.
#pragma once
#include "cluster.cuh"

constexpr int WARPS = THREADS / 32;
constexpr u32 ALL_LANES = ~0u;

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }

// Most of this code runs once a row, and its length is its cost: short loops are not unrolled.
#define EACH_STEP(i, begin, end, step) _Pragma("unroll 1") for (int i = (begin); i < (end); i += (step))
#define EACH_THREAD(i, end) EACH_STEP(i, threadIdx.x, end, THREADS)

__device__ inline u64 warp_sum(u64 x) {
  constexpr u32 PART = (1 << 22) - 1;
  const u64 low = __reduce_add_sync(ALL_LANES, u32(x) & PART), high = __reduce_add_sync(ALL_LANES, u32(x >> 44));
  return low + (u64(__reduce_add_sync(ALL_LANES, u32(x >> 22) & PART)) << 22) + (high << 44);
}

// The sum over the lanes before this one.
template <class T>
__device__ inline T warp_before(T x) {
  T sum = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T other = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane() >= step) sum += other;
  }
  return sum - x;
}

// The lanes' weights lie end to end. Returns the lane that holds `point`, which becomes the place within that weight.
// If they end before it, returns -1, and `point` becomes what is left.
__device__ inline int warp_pick(u64 weight, u64& point) {
  const u64 before = warp_before(weight);
  const int found = __ffs(__ballot_sync(ALL_LANES, point - before < weight)) - 1;
  point -= __shfl_sync(ALL_LANES, found < 0 ? before + weight : before, found);
  return found;
}

// The place of a new entry in a list. With a plain sum the assembler would first gather the warp's, which is slower.
__device__ inline u32 append(u32& size) { return atomicInc(&size, 1 << 30); }

// Shared memory has no 64-bit atomic sum but a loop of compare-and-swap.
__device__ inline void add_atomically(u64& sum, u64 x) {
  u32* words = reinterpret_cast<u32*>(&sum);
  const u32 carry = u32((atomicAdd(words, u32(x)) + x) >> 32);
  if (carry) atomicAdd(words + 1, carry);
}

// The thread blocks that share a piece of work: a whole cluster, or one of them alone.
struct Team {
  int rank, size;

  __device__ void sync() const { size > 1 ? cluster_sync_shared() : __syncthreads(); }

  // For reading from all of them at once: the block that this warp reads from, which may lie past the last, and its
  // thread's place and step there.
  __device__ int bits() const { return 32 - __clz(size - 1); }
  __device__ int source() const { return warp() % (1u << bits()); }
  __device__ int place() const { return warp() >> bits() << 5 | lane(); }
  __device__ int step() const { return THREADS >> bits(); }
};

// A sequence of weights, summed in 32 groups so that one warp can find a point in it.
struct Groups {
  u64 sums[32];

  __device__ static int size(int n) { return (n + 1023) / 1024 * 32; }

  // By the whole block. A barrier must follow.
  template <class Weight>
  __device__ void fill(int n, Weight weight) {
#pragma unroll
    for (int turn = 0; turn < 32 / WARPS; ++turn) {
      const int group = turn * WARPS + warp();
      u64 sum = 0;
      EACH_STEP(i, group * size(n) + lane(), min((group + 1) * size(n), n), 32) sum += weight(i);
      sum = warp_sum(sum);
      if (lane() == 0) sums[group] = sum;
    }
  }

  // As `warp_pick`, over the whole sequence. `sum` is that of group `lane`.
  template <class Weight>
  __device__ static int pick(int n, u64 sum, u64& point, Weight weight) {
    const int group = warp_pick(sum, point);
    if (group < 0) return -1;
#pragma unroll 1
    for (int first = group * size(n);; first += 32)
      if (const int found = warp_pick(first + lane() < n ? weight(first + lane()) : 0, point); found >= 0)
        return first + found;
  }
};

// Every thread of the block calls each of these, and gets the result.
struct Block {
  struct Shared {
    u64 by_warp[2][WARPS];  // used in turn, so that one barrier a call is enough
  };
  Shared& shared;
  int turn = 0;

  // Takes each warp's value from its last lane, and returns that of warp `lane`.
  __device__ u64 exchange(u64 of_warp) {
    u64* slots = shared.by_warp[turn ^= 1];
    if (lane() == 31) slots[warp()] = of_warp;
    __syncthreads();
    return lane() < WARPS ? slots[lane()] : 0;
  }

  __device__ u64 sum(u64 x) { return warp_sum(exchange(warp_sum(x))); }

  // The largest of each of two numbers.
  __device__ uint2 largest(u32 x, u32 y) {
    const u64 both = exchange(u64(__reduce_max_sync(ALL_LANES, y)) << 32 | __reduce_max_sync(ALL_LANES, x));
    return {__reduce_max_sync(ALL_LANES, u32(both)), __reduce_max_sync(ALL_LANES, u32(both >> 32))};
  }

  // Calls visit(i, the sum of the values before i) once for each i < n. Returns the sum of all.
  template <class Visit>
  __device__ u64 scan(const u64* values, int n, Visit visit) {
    const int each = (n + THREADS - 1) / THREADS, begin = threadIdx.x * each, end = min(begin + each, n);
    u64 mine = 0;
    EACH_STEP(i, begin, end, 1) mine += values[i];
    const u64 in_warp = warp_before(mine), of_warp = exchange(in_warp + mine);
    u64 before = in_warp + warp_sum(lane() < warp() ? of_warp : 0);
    EACH_STEP(i, begin, end, 1) visit(i, before), before += values[i];
    return warp_sum(of_warp);
  }
};
