// Hopper's asynchronous instructions: barriers, TMA and WGMMA. Shared memory is addressed by 32-bit offsets.
// The includer defines BF16: 1 for bf16 operands, 0 for fp16.
#pragma once
#include "cluster.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

// ---- registers

template <int REGISTERS>
__device__ inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- barriers

__device__ inline void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ inline void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
               "r"(arrivals)
               : "memory");
}

__device__ inline void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives on the barrier at this offset in block `rank` of the cluster.
__device__ inline void barrier_arrive(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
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

// ---- TMA. A load gives zeros outside the tensor, and a store writes nothing there.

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

// Waits until all but the latest PENDING stores of this thread have read their shared memory.
template <int PENDING>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
__device__ inline void tma_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- WGMMA

// An operand whose rows are 128 bytes along K, swizzled as TMA writes them. Add 2 to move 32 bytes along K.
__device__ inline u64 wgmma_operand(u32 address) {
  constexpr u64 SWIZZLE_128B = 1ull << 62, EIGHT_ROWS = u64(1024 >> 4) << 32;
  return SWIZZLE_128B | EIGHT_ROWS | ((address & 0x3FFFF) >> 4);
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the accumulators across a wait.
template <int N>
__device__ inline void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define F4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define F32(i) F4(i), F4(i + 4), F4(i + 8), F4(i + 12), F4(i + 16), F4(i + 20), F4(i + 24), F4(i + 28)

// d [64, 192] (+)= a [64, 16] @ b [192, 16].T. Lane l of warp w holds, in d[4j + 2h + e], row 16w + 8h + l/4 and
// column 8j + 2(l % 4) + e.
__device__ inline void wgmma(float (&d)[96], u64 a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %98, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n192k16.f32." ELEMENT "." ELEMENT " "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95}, "
      "%96, %97, p, 1, 1, 0, 0; }"
      : F32(0), F32(32), F32(64)
      : "l"(a), "l"(b), "r"(int(accumulate)));
}

// Rounds 16 x 16 accumulators, d[0..7], and writes them. Lane l names the 16 bytes at row l % 16, column 8 (l / 16).
__device__ inline void store_matrix(u32 to, const float* d) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(d[2 * i + 1]), "f"(d[2 * i]));
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pairs[0]),
               "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
