// Which keys a query sees. It builds as CUDA and as HIP.
#pragma once

// A row of `kv` or of `compressed`, or -1 for none, and what is added to its score.
struct Key {
  int row;
  float bias;
};

// Strides count elements. Without indices or a mask, its pointer is null.
template <class Index, class Bias>
struct Visibility {
  const Index* indices;
  const Bias* mask;
  long long index_strides[2], mask_strides[2];
  int history;  // rows of kv before the first query's
  int window, ratio, position, compressed_rows, listed;

  __device__ int first_raw(int token) const { return max(history + token + 1 - window, 0); }
  __device__ int raw_count(int token) const { return min(history + token + 1, window); }
  __device__ int visible(int token) const { return min((position + token + 1) / ratio, compressed_rows); }

  // A query's compressed keys stand in places: one an index, or one a visible row.
  template <bool BY_INDEX>
  __device__ int places(int visible) const {
    return BY_INDEX && visible ? listed : visible;
  }

  __device__ const Index* index_at(int token, int place) const {
    return indices + token * index_strides[0] + place * index_strides[1];
  }

  template <bool BY_INDEX>
  __device__ Index named(int token, int place) const {
    if (!BY_INDEX) return place;
    return place < listed ? *index_at(token, place) : -1;
  }

  template <bool WITH_MASK>
  __device__ Key compressed(int token, Index named, int visible) const {
    if (named < 0 || named >= visible) return {-1, 0};
    float bias = WITH_MASK ? float(mask[token * mask_strides[0] + named * mask_strides[1]]) : 0;
    return {bias == __int_as_float(0xff800000) ? -1 : int(named), bias};
  }
};
