// What the roles of attention.cu share: the arguments, and the ring in shared memory.
// Defines: BF16, DIM, INDEX_BYTES (0 without indices), and MASK and SINKS (0 for none, else 1 bf16, 2 fp16, 3 fp32).
#pragma once
#include "attention_keys.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

static_assert(DIM % 8 == 0 && DIM <= 512, "rows are copied 16 bytes at a time, and q must fit in 128 registers");

constexpr int TILE = 64;                   // heads of a block, and keys of a tile
constexpr int PANEL = TILE * 128;          // bytes of 64 columns of a tile, swizzled
constexpr int PANELS = (DIM + 127) / 128;  // in each half of the columns
constexpr int STAGES = 3;
constexpr float LOG2E = 1.4426950408889634f;

template <int TYPE>
struct Float {
  unsigned short bits;
  __device__ operator float() const {
    if (TYPE == 1) return __int_as_float(bits << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
template <>
struct Float<3> {
  float x;
  __device__ operator float() const { return x; }
};

#if INDEX_BYTES == 8
using Index = long long;
#else
using Index = int;
#endif

struct Arguments {
  const char *kv, *compressed;
  const Float<SINKS>* sinks;
  long long sink_stride;
  Visibility<Index, Float<MASK>> sees;
  u32 kv_pitch, compressed_pitch;  // bytes
  int tokens, heads;
  int turn;  // the queries that the blocks take at once
  float scale;
};

// A block keeps to the same 64 heads, of one query in each turn.
struct Share {
  int token, head;  // its first query, and a warp's first head
  __device__ Share(const Arguments& p, int warp)
      : token(blockIdx.x % p.turn), head(blockIdx.x / p.turn * TILE + 16 * warp) {}
};

// What the loads tell the scores of a tile.
enum Flags : u32 { LAST = 1, BIASED = 2 };

// What the scores tell the values, for the two rows of four lanes: the factors for the sums so far, and those for the
// result. These are -1 before the query's last tile.
struct alignas(16) Factors {
  float earlier[2], result[2];
};

// A query's first tile is the one that ends at its own row, or holds nothing if the window is shorter than a tile.
__device__ inline int own_rows(const Arguments& p) { return p.sees.window < TILE ? 0 : TILE; }

// Offsets into shared memory. A stage holds a tile of keys: before a query's first tile its q, and after its last its
// result. Each half of the columns is loaded by itself.
struct Memory {
  static constexpr u32 KEYS = 2 * PANELS * PANEL, SIDE = 896;
  static constexpr u32 WEIGHTS = STAGES * KEYS, SPARE = WEIGHTS + STAGES * PANEL, SIDES = SPARE + PANEL;
  u32 base;

  __device__ u32 keys(int stage, int half = 0) const { return base + stage * KEYS + half * (KEYS / 2); }
  __device__ u32 weights(int stage) const { return base + WEIGHTS + stage * PANEL; }
  __device__ u32 spare_query() const { return base + SPARE; }
  __device__ u32 side(int stage) const { return base + SIDES + stage * SIDE; }
  __device__ u32 factors(int stage) const { return side(stage) + threadIdx.x % 128 / 4 * sizeof(Factors); }
  __device__ u32 biases(int stage) const { return side(stage) + 512; }
  __device__ u32 flags(int stage) const { return side(stage) + 768; }  // a byte for each 16 keys

  __device__ u32 loaded(int stage, int half) const { return side(STAGES) + 16 * stage + 8 * half; }
  __device__ u32 own_loaded(int half) const { return loaded(STAGES, half); }
  __device__ u32 scored(int stage) const { return loaded(STAGES + 1, stage); }

  // Every thread that touches a stage arrives. One a warp is 2% faster, but compute-sanitizer cannot follow that.
  __device__ void init_barriers() const {
    barriers_init<2 * STAGES>(loaded(0, 0), 128), barriers_init<2>(own_loaded(0), 4);
    barriers_init<STAGES>(scored(0), 128);
  }
};

// In boxes of a warp's 16 rows and a panel's 64 columns.
struct Maps {
  const TensorMap &q, &kv, &compressed, &out;
};

// Where in a panel this lane's 16 bytes of `load_matrix` or `store_matrix` lie, for columns 16 * step and on.
__device__ inline u32 matrix_offset(int step) {
  u32 lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
  return row * 128 + (lane / 16 ^ lane % 8) * 16 ^ step * 32;
}
