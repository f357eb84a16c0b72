// Hopper's asynchronous instructions: barriers and TMA. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "cluster.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A plain access to shared memory.
template <class T>
__device__ inline T& shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// True in one lane of a converged warp, in a way that the assembler knows of.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// ---- registers

template <int REGISTERS>
__device__ inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- kernels that start early

// Returns once the results of those in front can be read and their inputs written, and lets the next one start.
__device__ inline void await_earlier_kernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// ---- barriers

// A place in a ring of stages, and the parity that the stage's barrier will have completed.
template <int SIZE>
struct Ring {
  int stage = 0;
  u32 parity = 0;

  __device__ void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }
  __device__ void skip(int steps) {
    parity ^= (stage + steps) / SIZE % 2;
    stage = (stage + steps) % SIZE;
  }
};

__device__ inline void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// By one thread: where each lane takes one, the hardware runs them in turn, with a fence apiece.
template <int COUNT>
__device__ inline void barriers_init(u32 first, u32 arrivals) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(first + 8 * i), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives on the barrier at this offset in block `rank` of the cluster.
__device__ inline void barrier_arrive(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Writes 16 bytes at an offset in block `rank`, and counts them on that block's barrier.
__device__ inline void send(u32 to, float4 four, u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(to),
      "r"(barrier), "r"(rank), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w)
      : "memory");
}

__device__ inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ inline bool barrier_passed(u32 barrier, u32 parity) {
  u32 passed;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed;
}

// ---- copies by each thread, for rows that lie apart

// Writes 16 bytes: those at `from`, or zeros without reading it.
__device__ inline void copy_async(u32 to, const void* from, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read ? 16 : 0) : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Fetches the line as far as L2.
__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// ---- TMA. A load gives zeros outside the tensor, and a store writes nothing there.

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void tma_load(u32 to, const TensorMap& map, int row, int column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// Writes to the same offset, and signals the same barrier, in each block of the mask.
__device__ inline void tma_multicast(u32 to, const TensorMap& map, int row, int column, u32 barrier,
                                     unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

// Marks the lines evict-first, so that a stream of results does not push the operands out of L2.
__device__ inline void tma_store(const TensorMap& map, int row, int column, u32 from) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], policy;\n"
      "cp.async.bulk.commit_group; }" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

// The same for one matrix of a stack, which is read or written once.
__device__ inline void tma_load(u32 to, const TensorMap& map, int matrix, int row, int column, u32 barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], policy; }" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

__device__ inline void tma_store(const TensorMap& map, int matrix, int row, int column, u32 from) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], policy;\n"
      "cp.async.bulk.commit_group; }" ::"l"(&map),
      "r"(column), "r"(row), "r"(matrix), "r"(from)
      : "memory");
}

// Fetches a box as far as L2.
__device__ inline void tma_prefetch(const TensorMap& map, int matrix, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column), "r"(row),
               "r"(matrix));
}

// Waits until all but the latest PENDING stores of this thread have read their shared memory.
template <int PENDING>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
__device__ inline void tma_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
