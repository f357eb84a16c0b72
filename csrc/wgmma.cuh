// Hopper's matrix instruction, and the way from its accumulators to shared memory.
// The includer defines BF16: 1 if its 16-bit values are bf16, 0 for fp16. With E4M3 defined, the operands are FP8.
#pragma once
#include "numbers.cuh"

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

#ifdef E4M3
#define OPERANDS "k32.f32.e4m3.e4m3"
#define TRANSPOSES(B) ""
#else
#define OPERANDS "k16.f32." ELEMENT "." ELEMENT
#define TRANSPOSES(B) ", 0, " #B
#endif

// An operand whose rows are 128 bytes along K, swizzled as TMA writes them. Add 2 to move 32 bytes along K.
// Each eight rows start `pitch` bytes after the last eight.
__device__ inline u64 wgmma_operand(u32 address, u32 pitch = 1024) {
  constexpr u64 SWIZZLE_128B = 1ull << 62;
  return SWIZZLE_128B | u64(pitch >> 4) << 32 | ((address & 0x3FFFF) >> 4);
}

// A transposed operand: a row is 128 bytes along N, and the next 128 bytes of N start `pitch` bytes further on.
__device__ inline u64 transposed_operand(u32 address, u32 pitch) { return wgmma_operand(address) | (pitch >> 4) << 16; }

// An operand `units` of 16 bytes further on, by one addition of 32 bits.
__device__ inline u64 further(u64 operand, u32 units) { return operand >> 32 << 32 | u32(operand) + units; }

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

// The instruction names each accumulator, so each width needs its own text.
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BOUND_16 FOUR(0), FOUR(4)
#define BOUND_32 BOUND_16, FOUR(8), FOUR(12)
#define BOUND_48 BOUND_32, FOUR(16), FOUR(20)
#define BOUND_56 BOUND_48, FOUR(24)
#define BOUND_64 BOUND_56, FOUR(28)
#define BOUND_80 BOUND_64, FOUR(32), FOUR(36)
#define BOUND_88 BOUND_80, FOUR(40)
#define BOUND_96 BOUND_88, FOUR(44)
#define BOUND_112 BOUND_96, FOUR(48), FOUR(52)
#define BOUND_128 BOUND_112, FOUR(56), FOUR(60)
#define BOUND_160 BOUND_128, FOUR(64), FOUR(68), FOUR(72), FOUR(76)
#define BOUND_176 BOUND_160, FOUR(80), FOUR(84)
#define BOUND_192 BOUND_176, FOUR(88), FOUR(92)
#define BOUND_224 BOUND_192, FOUR(96), FOUR(100), FOUR(104), FOUR(108)
#define BOUND_256 BOUND_224, FOUR(112), FOUR(116), FOUR(120), FOUR(124)
#define NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NAMES_32 NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NAMES_48 NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NAMES_56 NAMES_48 ", %27, %28, %29, %30"
#define NAMES_64 NAMES_56 ", %31, %32, %33, %34"
#define NAMES_80 NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define NAMES_88 NAMES_80 ", %43, %44, %45, %46"
#define NAMES_96 NAMES_88 ", %47, %48, %49, %50"
#define NAMES_112 NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define NAMES_128 NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define NAMES_160 NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82"
#define NAMES_176 NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define NAMES_192 NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define NAMES_208 NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define NAMES_224 NAMES_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define NAMES_240 NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define NAMES_256 NAMES_240 ", %123, %124, %125, %126, %127, %128, %129, %130"
#define PRODUCT(NAME, N, TRANSPOSED)                                                                              \
  __device__ inline void NAME(float (&d)[N / 2], u64 a, u64 b, int accumulate) {                                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N OPERANDS            \
                 " {" NAMES_##N "}, %0, %1, p, 1, 1" TRANSPOSES(TRANSPOSED) "; }"                                 \
                 : "+l"(a), "+l"(b), "+r"(accumulate), BOUND_##N); /* as outputs, they are numbered first */      \
  }
#define WGMMA(N) PRODUCT(wgmma, N, 0)

// d [64, N] (+)= a [64, 32 bytes] @ b [N, 32 bytes].T. Lane l of warp w holds, in d[4j + 2h + e], row 16w + 8h + l/4
// and column 8j + 2(l % 4) + e.
WGMMA(16) WGMMA(32) WGMMA(48) WGMMA(56) WGMMA(64) WGMMA(80) WGMMA(88)
WGMMA(96) WGMMA(112) WGMMA(128) WGMMA(160) WGMMA(176) WGMMA(192)

#ifndef E4M3
// With b [16, N], from `transposed_operand`.
#define TRANSPOSED_WGMMA(N) PRODUCT(wgmma_transposed, N, 1)
TRANSPOSED_WGMMA(64) TRANSPOSED_WGMMA(128) TRANSPOSED_WGMMA(192) TRANSPOSED_WGMMA(256)

// With a in registers, from `load_matrix`.
__device__ inline void wgmma(float (&d)[32], const u32 (&a)[4], u64 b, int accumulate) {
  u64 unused = 0;  // it keeps the numbers of the others
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n64" OPERANDS
               " {" NAMES_64 "}, {%35, %36, %37, %38}, %1, p, 1, 1, 0; }"
               : "+l"(unused), "+l"(b), "+r"(accumulate), BOUND_64
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}
#endif

__device__ inline u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Writes four blocks of 8 x 8 values. Lane l names the 16 bytes of row l % 8 of block l / 8.
template <bool TRANSPOSED = false>
__device__ inline void store_matrix(u32 to, const u32 (&pairs)[4]) {
#define STMATRIX(HOW)                                                                                             \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),               \
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])                                         \
               : "memory")
  if (TRANSPOSED) STMATRIX(".trans");
  else STMATRIX("");
}

// The same of the accumulators d[0..7], which it rounds.
template <bool TRANSPOSED = false>
__device__ inline void store_matrix(u32 to, const float* d) {
  u32 pairs[4] = {round_pair(d[0], d[1]), round_pair(d[2], d[3]), round_pair(d[4], d[5]), round_pair(d[6], d[7])};
  store_matrix<TRANSPOSED>(to, pairs);
}

// Reads four such blocks.
__device__ inline void load_matrix(u32 (&a)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(from)
               : "memory");
}
