// The ladder of notebooks/prefill_attention.ipynb, in fp32, as CUDA and as HIP. Each rung differs from the last by one
// template argument. None uses the matrix units, so all are bound by loads. Rung 4 is attention/pipeline.py.
// Defines: RUNG, FP64 (rung 6's correction factors), DIM, WAVE (32 or 64), INDEXED, MASKED, SINKS.
#include "attention_keys.cuh"

static_assert(DIM % 4 == 0 && DIM <= 512, "rows are read as float4, and a tile of them must fit in 48 KB");

constexpr int THREADS = 256, WAVES = THREADS / WAVE;
#define UNSEEN __int_as_float(0xff800000)

// A key's values and what is added to its score, or null and -inf.
struct Row {
  const float* values;
  float bias;
};

struct Query {
  const float *kv, *compressed;
  Visibility<int, float> sees;
  int token, raw = sees.raw_count(token), visible = sees.visible(token);
  int places = raw + sees.places<INDEXED>(visible);

  __device__ Row operator[](int place) const {
    if (place < raw) return {kv + (long long)(sees.first_raw(token) + place) * DIM, 0};
    Key key = sees.compressed<MASKED>(token, sees.named<INDEXED>(token, place - raw), visible);
    return key.row < 0 ? Row{nullptr, UNSEEN} : Row{compressed + (long long)key.row * DIM, key.bias};
  }
};

// ---- one load's worth of a row

template <int N>
struct alignas(4 * N) Vector {
  float x[N];
};

template <int N>
__device__ inline Vector<N> load(const float* row, int i) {
  return reinterpret_cast<const Vector<N>*>(row)[i];
}

template <int N>
__device__ inline float dot(Vector<N> a, Vector<N> b, float sum) {
  for (int i = 0; i < N; ++i) sum += a.x[i] * b.x[i];
  return sum;
}

// a = factor * a + weight * b
template <int N, class Factor>
__device__ inline void add(Vector<N>& a, Factor factor, float weight, Vector<N> b) {
  for (int i = 0; i < N; ++i) a.x[i] = factor * a.x[i] + weight * b.x[i];
}

template <int N>
__device__ inline void store(float* row, int i, Vector<N> sums, float total) {
  for (float& x : sums.x) x /= total;
  reinterpret_cast<Vector<N>*>(row)[i] = sums;
}

// ---- reductions

template <bool MAX>
__device__ inline float combine(float a, float b) {
  return MAX ? fmaxf(a, b) : a + b;
}

__device__ inline float from_lane(float x, int lane) {
#ifdef __CUDA_ARCH__
  return __shfl_sync(~0u, x, lane);
#else
  return __shfl(x, lane, WAVE);
#endif
}

template <bool MAX>
__device__ inline float over_wave(float x) {
  for (int lanes = WAVE / 2; lanes > 0; lanes /= 2) x = combine<MAX>(x, from_lane(x, threadIdx.x % WAVE ^ lanes));
  return x;
}

// The maximum and the sum each have their own shared memory, so neither needs a barrier at its end.
template <bool MAX, bool SHUFFLES>
__device__ inline float over_block(float x) {
  __shared__ float parts[SHUFFLES ? WAVES : THREADS];
  int thread = threadIdx.x;
  if (SHUFFLES) {
    x = over_wave<MAX>(x);
    if (thread % WAVE == 0) parts[thread / WAVE] = x;
    __syncthreads();
    x = parts[0];
    for (int wave = 1; wave < WAVES; ++wave) x = combine<MAX>(x, parts[wave]);
    return x;
  }
  parts[thread] = x;
  __syncthreads();
  for (int stride = THREADS / 2; stride > 0; stride /= 2) {
    if (thread < stride) parts[thread] = combine<MAX>(parts[thread], parts[thread + stride]);
    __syncthreads();
  }
  return parts[0];
}

// ---- rungs 1 to 3: a block a head, and all its scores in shared memory

extern __shared__ float scores[];

template <int N, bool SHUFFLES>
__device__ void whole_rows(const Query& query, const float* q, float sink, float scale, float* out) {
  float top = UNSEEN, total = 0;
  for (int place = threadIdx.x; place < query.places; place += THREADS) {
    Row key = query[place];
    float sum = 0;
    for (int i = 0; key.values && i < DIM / N; ++i) sum = dot(load<N>(q, i), load<N>(key.values, i), sum);
    top = fmaxf(top, scores[place] = sum * scale + key.bias);
  }
  top = over_block<true, SHUFFLES>(top);
  for (int place = threadIdx.x; place < query.places; place += THREADS)
    total += scores[place] = expf(scores[place] - top);
  total = over_block<false, SHUFFLES>(total) + expf(sink - top);

  for (int i = threadIdx.x; i < DIM / N; i += THREADS) {
    Vector<N> sums = {};
    for (int place = 0; place < query.places; ++place)
      if (const float* values = query[place].values) add(sums, 1.f, scores[place], load<N>(values, i));
    store(out, i, sums, total);
  }
}

// ---- rungs 5 and 6: a wave a head, and tiles of keys in shared memory for all the block's heads

__device__ inline float exponential(float x) { return expf(x); }
__device__ inline double exponential(double x) { return exp(x); }

// Two passes read a tile twice, and correct the sums once. One pass reads it once, and corrects them at every key.
template <int PASSES, class Factor>
__device__ void tiles(const Query& query, const float* q, float sink, float scale, float* out) {
  constexpr int TILE = 16;  // keys
  constexpr int PARTS = (DIM / 4 + WAVE - 1) / WAVE, PITCH = PARTS * WAVE;  // a lane's float4s, and a row's
  __shared__ Vector<4> tile[TILE][PITCH];
  __shared__ float biases[TILE];
  int lane = threadIdx.x % WAVE;
  auto part = [&](const float* row, int j) {
    return row && j * WAVE + lane < DIM / 4 ? load<4>(row, j * WAVE + lane) : Vector<4>{};
  };
  Vector<4> mine[PARTS], sums[PARTS] = {};
  for (int j = 0; j < PARTS; ++j) mine[j] = part(q, j);
  float top = UNSEEN, total = 0;

  auto score = [&](int k) {
    float sum = 0;
    for (int j = 0; j < PARTS; ++j) sum = dot(mine[j], tile[k][j * WAVE + lane], sum);
    return over_wave<false>(sum) * scale + biases[k];
  };
  auto raise_top = [&](float s) {
    Factor before = top;
    return exponential(before - (top = fmaxf(top, s)));
  };
  auto add_key = [&](int k, Factor earlier, float weight) {
    total = earlier * total + weight;
    for (int j = 0; j < PARTS; ++j) add(sums[j], earlier, weight, tile[k][j * WAVE + lane]);
  };

  for (int start = 0; start < query.places; start += TILE) {
    for (int k = threadIdx.x / WAVE; k < TILE; k += WAVES) {
      Row key = start + k < query.places ? query[start + k] : Row{nullptr, UNSEEN};
      for (int j = 0; j < PARTS; ++j) tile[k][j * WAVE + lane] = part(key.values, j);
      if (lane == 0) biases[k] = key.bias;
    }
    __syncthreads();
    if (PASSES == 2) {
      float kept = UNSEEN;  // lane k keeps key k's score
#pragma unroll 4
      for (int k = 0; k < TILE; ++k)
        if (float s = score(k); lane == k) kept = s;
      Factor earlier = raise_top(over_wave<true>(kept));
      kept = expf(kept - top);
      add_key(0, earlier, from_lane(kept, 0));
#pragma unroll 3
      for (int k = 1; k < TILE; ++k) add_key(k, 1, from_lane(kept, k));
    } else {
#pragma unroll 4
      for (int k = 0; k < TILE; ++k) {
        float s = score(k);
        Factor earlier = raise_top(s);
        add_key(k, earlier, expf(s - top));
      }
    }
    __syncthreads();
  }
  for (int j = 0; out && j < PARTS; ++j)
    if (j * WAVE + lane < DIM / 4) store(out, j * WAVE + lane, sums[j], total + expf(sink - top));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_ladder(const float* q, const float* kv, const float* sinks, const float* compressed, const int* indices,
                     const float* mask, float* out, int heads, int history, int window, int ratio, int position,
                     int compressed_rows, int listed, double scale) {
  constexpr int HEADS = RUNG <= 3 ? 1 : WAVES;  // of a block
  int blocks = (heads + HEADS - 1) / HEADS, head = blockIdx.x % blocks * HEADS + threadIdx.x / (THREADS / HEADS);
  Visibility<int, float> sees = {indices, mask,  {listed, 1}, {compressed_rows, 1}, history,
                                 window,  ratio, position,    compressed_rows,      listed};
  Query query = {kv, compressed, sees, int(blockIdx.x / blocks)};
  long long offset = ((long long)query.token * heads + head) * DIM;
  q = head < heads ? q + offset : nullptr, out = head < heads ? out + offset : nullptr;
  float sink = SINKS && head < heads ? sinks[head] : UNSEEN;

  if constexpr (RUNG == 1) whole_rows<1, false>(query, q, sink, scale, out);
  if constexpr (RUNG == 2) whole_rows<4, false>(query, q, sink, scale, out);
  if constexpr (RUNG == 3) whole_rows<4, true>(query, q, sink, scale, out);
  if constexpr (RUNG == 5) tiles<2, float>(query, q, sink, scale, out);
  if constexpr (RUNG == 6 && !FP64) tiles<1, float>(query, q, sink, scale, out);
  if constexpr (RUNG == 6 && FP64) tiles<1, double>(query, q, sink, scale, out);
}
