// Moves an operand's power-of-two scales into its e4m3 exponents, so that a row has one scale and the product needs
// one multiply, not two. A warp takes a row. Memory bounds it.
//
// A group moves to its row's largest scale, by a shift down. That rounds the values that become subnormal, by at most
// 2^-10. It is allowed only if the group keeps a value of 16 or more, so that the rounding stays below 2^-14 of the
// group's largest, under what WGMMA itself truncates. Any other group stays as it is, and the row's first scale is
// negated: fp8_gemm.cu then gives the row's tiles both multiplies.
#include "fp8_formats.cuh"
#include "hopper.cuh"

struct Arguments {
  const unsigned char *q, *scales;
  unsigned char* folded;
  float* left;  // the scales after the fold, a group's adjacent
  long long pitch, row_stride, group_stride, folded_pitch, left_pitch;
  int rows, depth;
};

constexpr int AHEAD = 4;  // loads of 16 bytes in flight, a lane
constexpr u32 MAGNITUDES = 0x7f7f7f7f, EACH_BYTE = 0x01010101;

// Four values times 2^-shift, through fp16, which holds the product exactly.
__device__ inline u32 shifted(u32 four, int shift) {
  asm("{ .reg .b16 a, b; .reg .b32 x, y; mov.b32 {a, b}, %0; cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b;\n"
      "mul.f16x2 x, x, %1; mul.f16x2 y, y, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 a, x; cvt.rn.satfinite.e4m3x2.f16x2 b, y; mov.b32 %0, {a, b}; }"
      : "+r"(four)
      : "r"((15 - shift) * 0x04000400));
  return four;
}

// Eight lanes share a group.
__device__ inline bool any_of_group(bool mine) { return __ballot_sync(~0u, mine) >> threadIdx.x % 32 / 8 * 8 & 0xff; }

extern "C" __global__ __launch_bounds__(32 * ROWS) void fp8_fold(const __grid_constant__ Arguments p) {
  const int row = blockIdx.x * ROWS + threadIdx.x / 32, lane = threadIdx.x % 32, groups = (p.depth + GROUP - 1) / GROUP;
  const unsigned char *q = p.q + row * p.pitch, *scales = p.scales + row * p.row_stride;
  await_earlier_kernels();
  if (row >= p.rows) return;

  uint4 values[AHEAD];
  int exponents[AHEAD];
  const auto fetch = [&](int i, int k) {
    values[i] = k < p.depth ? __ldcs(reinterpret_cast<const uint4*>(q + k)) : uint4{};
    exponents[i] = k < p.depth ? scales[k / GROUP * p.group_stride] : 0;
  };
  UNROLLED for (int i = 0; i < AHEAD; ++i) fetch(i, 512 * i + 16 * lane);

  int unit = 0;
  for (int group = lane; group < groups; group += 32) {
    const int exponent = scales[group * p.group_stride];
    // A group of zeros has the scale 1, which may be far above the rest. A wrong guess only leaves a group unfolded.
    if (exponent != 127 || *reinterpret_cast<const u32*>(q + group * GROUP) & MAGNITUDES) unit = max(unit, exponent);
  }
  unit = __reduce_max_sync(~0u, unit);

  bool whole = true;
  float first_scale;
  for (int start = 0; start < p.depth; start += 512 * AHEAD) {
    UNROLLED for (int i = 0; i < AHEAD; ++i) {
      if (start + 512 * i >= p.depth) break;
      const int k = start + 512 * i + 16 * lane, own = exponents[i], shift = min(max(unit - own, 0), 5);
      uint4 v = values[i];
      fetch(i, k + 512 * AHEAD);
      u32 any = 0, large = 0;
      const u32 words[] = {v.x, v.y, v.z, v.w};
      UNROLLED for (const u32 four : words)
        any |= four, large |= (four & MAGNITUDES) + (128 - 8 * (11 + shift)) * EACH_BYTE;  // 16 has the exponent 11
      const bool zeros = !any_of_group(any & MAGNITUDES), keeps_large = any_of_group(large & ~MAGNITUDES);
      const bool folds = own == unit || (zeros && own != 255) || (own < unit && shift < 5 && keeps_large);
      if (folds) v = {shifted(v.x, shift), shifted(v.y, shift), shifted(v.z, shift), shifted(v.w, shift)};
      const unsigned char exponent = folds ? unit : own;
      const float scale = decode_scale<1>(&exponent);
      whole &= folds || k >= p.depth;
      if (k == 0) first_scale = scale;
      if (k < p.depth) *reinterpret_cast<uint4*>(p.folded + row * p.folded_pitch + k) = v;
      if (k < p.depth && k % GROUP == 0 && k > 0) p.left[k / GROUP * p.left_pitch + row] = scale;
    }
  }
  whole = __all_sync(~0u, whole);
  if (lane == 0) p.left[row] = __int_as_float(__float_as_int(first_scale) | !whole << 31);
}
