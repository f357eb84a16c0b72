// Clusters of blocks, and their shared memory.
#pragma once
#include "numbers.cuh"

__device__ inline u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline u32 cluster_size() {
  u32 size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The halves of a barrier that orders no memory. Once past it, every block of the cluster has started.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same variable in the shared memory of block `rank`.
template <class T>
__device__ inline T& remote(T& mine, u32 rank) {
  u64 address;
  asm("mapa.u64 %0, %1, %2;" : "=l"(address) : "l"(&mine), "r"(rank));
  return *reinterpret_cast<T*>(address);
}
