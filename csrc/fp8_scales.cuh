// How fp8_gemm.cu adds one group's products to its sums, for each kind of scale.
//
// WGMMA's accumulators take most of the registers' bandwidth, so each instruction here costs tensor time.
#pragma once
#include "fp8_tile.cuh"

// Blockwise, a stage has an fp32 scale for each run of b's rows that can never straddle two blocks.
constexpr int RUN = SWAPPED ? 64 : WIDTH & -WIDTH;

// The scales of the lane's two columns in the `eight`th eight.
__device__ inline float2 column_pair(u32 scales, int eight) {
  return shared<float2>(scales + 32 * eight + threadIdx.x % 4 * 8);
}

// Each lane turns four of a stage's column scales into fp32, in the warp's own memory. Returns whether any is negative.
__device__ inline bool copy_columns(u32 to, u32 stage) {
  struct alignas(4 * Y_SCALE) Four {
    char bytes[4][Y_SCALE];
  };
  int signs = 0;
  __syncwarp();
  UNROLLED for (int first = 0; first < WIDTH / 4; first += 32) {
    const u32 four = min(first + threadIdx.x % 32, WIDTH / 4 - 1);
    const Four stored = shared<Four>(stage + Y_SCALES_AT + four * sizeof(Four));
    float wide[4];
    UNROLLED for (int i = 0; i < 4; ++i) signs |= __float_as_int(wide[i] = decode_scale<Y_SCALE>(stored.bytes[i]));
    shared<float4>(to + 16 * four) = {wide[0], wide[1], wide[2], wide[3]};
  }
  __syncwarp();
  return __any_sync(~0u, signs < 0);
}

// The scales of the lane's two rows in a subtile.
__device__ inline float2 row_pair(u32 stage, int first_row) {
  if (X_BLOCKS) {
    const float both = shared<float>(stage + X_SCALES_AT + first_row / RUN * 4);
    return {both, both};
  }
  const char* first = &shared<char>(stage + X_SCALES_AT + (first_row + threadIdx.x % 32 / 4) * X_SCALE);
  return {decode_scale<X_SCALE>(first), decode_scale<X_SCALE>(first + WARP_ROWS / 2 * X_SCALE)};
}

// Each kind of column scale is read once a stage, and adds a subtile's products to its sums.

// A scale for each column.
struct Groupwise {
  static constexpr bool HELD = WIDTH <= 128;  // a wider tile has no registers for them
  float2 pairs[WIDTH / 8];
  u32 at;

  __device__ void read(u32 stage, u32 spare) {
    if (Y_SCALE < 4) copy_columns(spare, stage);
    at = Y_SCALE < 4 ? spare : stage + Y_SCALES_AT;
    UNROLLED for (int j = 0; j < WIDTH / 8; ++j) if (HELD) pairs[j] = column_pair(at, j);
  }

  __device__ void add(float (&sums)[WIDTH / 2], const float (&products)[WIDTH / 2], float2 rows) const {
    UNROLLED for (int i = 0; i < WIDTH / 2; ++i) {
      const float2 pair = HELD ? pairs[i / 4] : column_pair(at, i / 4);
      const float column = i % 2 ? pair.y : pair.x;
      // Adding zero makes it an FFMA: the assembler lets the other warp issue between those, and not between FMULs.
      sums[i] = fmaf(fmaf(products[i], i / 2 % 2 ? rows.y : rows.x, 0), FOLDED ? fabsf(column) : column, sums[i]);
    }
  }
};

// A scale for each run of columns.
struct Blockwise {
  static constexpr bool HELD = true;
  float runs[(WIDTH + RUN - 1) / RUN];

  __device__ void read(u32 stage, u32) {
    UNROLLED for (int i = 0; i < WIDTH / RUN; ++i) runs[i] = shared<float>(stage + Y_SCALES_AT + 4 * i);
  }

  __device__ void add(float (&sums)[WIDTH / 2], const float (&products)[WIDTH / 2], float2 rows) const {
    UNROLLED for (int i = 0; i < WIDTH / 2; ++i)
      sums[i] = fmaf(products[i], (i / 2 % 2 ? rows.y : rows.x) * runs[2 * i / RUN], sums[i]);
  }
};

// A column has the same scale in every group, which waits until the tile's end.
struct Constant {
  static constexpr bool HELD = true;

  __device__ void read(u32, u32) {}

  __device__ void add(float (&sums)[WIDTH / 2], const float (&products)[WIDTH / 2], float2 rows) const {
    UNROLLED for (int i = 0; i < WIDTH / 2; ++i) sums[i] = fmaf(products[i], i / 2 % 2 ? rows.y : rows.x, sums[i]);
  }

  __device__ static void finish(Sums& sums, u32 scales) {
    UNROLLED for (int j = 0; j < WIDTH / 8; ++j) {
      const float2 pair = column_pair(scales, j);
      UNROLLED for (int i = 0; i < 4 * SUBTILES; ++i) sums.at(i / 2, j, i % 2) *= i % 2 ? pair.y : pair.x;
    }
  }
};
