// The tile of fp8_gemm.cu: its sizes, its place in shared memory, and which tiles a block takes.
//
// The kernel multiplies x [rows, K] by y [columns, K]. These are a and b, or with SWAPPED b and a.
#pragma once
#define E4M3
#define BF16 1
#include "fp8_formats.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

// The launcher defines WARPGROUPS, SUBTILES (of 64 rows, a warpgroup), WIDTH and STAGES; the bytes of a scale as
// X_SCALE and Y_SCALE; and as 0 or 1 BLOCKWISE, FOLDED, SWAPPED, SMALL, FP32_OUT, ALIGNED and ACCUMULATE.
static_assert(WARPGROUPS <= 2 && SUBTILES <= 2 && SUBTILES * WIDTH <= 256, "a thread's registers hold the tile");
static_assert(!FOLDED || (Y_SCALE == 4 && !BLOCKWISE), "the fold leaves groupwise scales in fp32");

constexpr bool X_BLOCKS = BLOCKWISE && SWAPPED, Y_BLOCKS = BLOCKWISE && !SWAPPED;
static_assert(Y_BLOCKS || WIDTH * Y_SCALE % 16 == 0, "TMA reads scales from multiples of 16 bytes");

constexpr int WARPS = 4 * WARPGROUPS, WARP_ROWS = 16 * SUBTILES, HEIGHT = WARPS * WARP_ROWS;

// A stage holds one group of x and y, in rows of one 128-byte swizzle, and their scales.
constexpr int Y_AT = HEIGHT * GROUP, X_SCALES_AT = Y_AT + WIDTH * GROUP, Y_SCALES_AT = X_SCALES_AT + HEIGHT * 4;
constexpr int STAGE_BYTES = (Y_SCALES_AT + WIDTH * 4 + 1023) / 1024 * 1024;
// After the stages come each warp's own bytes, the barriers, and the sums from the other blocks of a split.
constexpr int STAGING_BYTES = 2048, WARP_BYTES = STAGING_BYTES + 768;
constexpr int WARPS_AT = STAGES * STAGE_BYTES, FULL_AT = WARPS_AT + WARPS * WARP_BYTES, EMPTY_AT = FULL_AT + 8 * STAGES;
constexpr int RECEIVED_AT = EMPTY_AT + 8 * STAGES, INBOX_AT = FULL_AT + 512;
static_assert(RECEIVED_AT + 8 * WARPS <= INBOX_AT && STAGING_BYTES + 4 * WIDTH <= WARP_BYTES);

// A division by a number that the host knows, without the divider's few hundred cycles between two tiles.
struct Divisor {
  u32 value, inverse;  // (2^32 - 1) / value

  __device__ friend u32 operator/(u32 n, Divisor d) {
    const u32 low = __umulhi(n, d.inverse);
    return low + (n - low * d.value >= d.value);
  }
};

struct Arguments {
  const char *a, *b, *block_scales;
  char* out;
  long long a_pitch, b_pitch, block_stride, group_stride, out_pitch;  // in elements
  int rows, columns, groups;
  int items, clusters;
  int paired;      // 1 if the two blocks of a cluster take the same rows, and each loads half of x for both
  int full_band_items;
  Divisor split;  // blocks of a cluster that share a tile's groups
  Divisor band_items, band, last_band;
};

struct Work {
  const Arguments& p;
  bool split;
  int item, first_group, end_group;

  __device__ Work(const Arguments& p) : p(p), split(SMALL && p.split.value > 1) {
    item = SMALL ? blockIdx.x / p.split >> p.paired : blockIdx.x >> p.paired;
    first_group = split ? rank() * p.groups / p.split : 0;
    end_group = split ? (rank() + 1) * p.groups / p.split : p.groups;
  }

  __device__ u32 rank() const { return blockIdx.x - blockIdx.x / p.split * p.split.value; }
  __device__ bool any() const { return item < p.items; }
  __device__ void next() { item += p.clusters; }

  // The tile's first row and column. A band of rows stays in L2 while the columns stream past it.
  __device__ int2 corner() const {
    const u32 band = item / p.band_items, rest = item - band * p.band_items.value;
    const Divisor height = item < p.full_band_items ? p.band : p.last_band;
    const u32 across = rest / height, down = band * p.band.value + rest - across * height.value;
    return {int(down * HEIGHT), int((across << p.paired | blockIdx.x & p.paired) * WIDTH)};
  }
};

// A thread's sums. Subtiles are interleaved by eights of rows, so that a warp's rows are adjacent.
struct Sums {
  float of[SUBTILES][WIDTH / 2];

  // In the warp's `row`th eight rows and `column`th eight columns, lane l has row l / 4 and column 2 (l % 4) + e.
  __device__ float& at(int row, int column, int e) { return of[row % SUBTILES][4 * column + row / SUBTILES * 2 + e]; }
};
