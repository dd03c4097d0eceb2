// The gated delta net, and the gate on attention's output.
//
// A task takes one key head of one sequence through that sequence's rows, in order. Every row does
// the same arithmetic on a float32 state, so no bit of a result depends on the batch, or on where
// a prompt was cut into steps.
#pragma once

#include <cmath>
#include <stdexcept>
#include <vector>

#include "arrays.h"
#include "pool.h"
#include "simd.h"

INLINE Vec logistic(Vec x) { return 1.0f / (1.0f + pow2(x * -kLog2E)); }

// x *= sigmoid(gates)
inline void gate_attention(Pool& pool, float* x, const float* gates, int rows, int width) {
  constexpr int kTaskRows = 8;
  pool.for_each(ceil_div(rows, kTaskRows), [&](int task) {
    for (int r = task * kTaskRows; r < std::min((task + 1) * kTaskRows, rows); r++)
      for (int i = 0; i < width; i += kLanes) {
        const size_t at = size_t(r) * width + i;
        store(x + at, load(x + at, width - i) * logistic(load(gates + at, width - i)), width - i);
      }
  });
}

struct DeltaNet {
  // A task keeps one key head's state on its stack.
  static constexpr int kMaxFloats = 1 << 17, kMaxChannels = 1 << 11;
  static constexpr int kAhead = 4096;  // bytes

  const float* x;
  float* out;
  int rows;
  // As DeltaWeights has them.
  int key_heads, group, key_dim, value_dim, taps;
  const float *convolution, *decay_rates, *decay_biases, *norm;
  float eps;
  // As StateCache and StateMetadata have them.
  float* states;
  int pages;
  const int64_t *sources, *targets, *offsets;

  int columns() const { return group * value_dim; }
  int channels() const { return 2 * key_dim + columns(); }
  int head_floats() const { return key_dim * columns() + (taps - 1) * channels(); }
  int row_width() const { return key_heads * (channels() + columns() + 2 * group); }

  // `objects` are x, out, states, table, convolution, decay_rates, decay_biases and norm.
  void bind(PyObject* const* objects, Arrays& arrays) {
    const Array& weights = arrays.hold("convolution", objects[4], kFloat32, {kAny, kAny, kAny});
    const Array& rates = arrays.hold("decay_rates", objects[5], kFloat32, {kAny});
    const Array& scales = arrays.hold("norm", objects[7], kFloat32, {kAny});
    key_heads = weights.size(0), taps = weights.size(1), value_dim = scales.size(0);
    require(std::min({key_heads, taps, key_dim, value_dim, rates.size(0)}) > 0, "a size is zero");
    group = rates.size(0) / key_heads;
    const int64_t count = weights.size(2), width = int64_t{group} * value_dim;
    require(group * key_heads == rates.size(0) && count == 2 * int64_t{key_dim} + width,
            "the delta net's weights do not match one another");
    require(count <= kMaxChannels && key_dim * width + taps * count <= kMaxFloats,
            "a head of the delta net is too large");
    convolution = weights.data<float>(), decay_rates = rates.data<float>();
    decay_biases = arrays.hold("decay_biases", objects[6], kFloat32, {rates.size(0)}).data<float>();
    norm = scales.data<float>();

    const Array& inputs = arrays.hold("x", objects[0], kFloat32, {kAny, row_width()});
    x = inputs.data<float>(), rows = inputs.size(0);
    out = arrays.output<float>("out", objects[1], {rows, key_heads * columns()});
    const Array& cache = arrays.hold("states", objects[2], kFloat32,
                                     {kAny, key_heads, head_floats()}, PyBUF_WRITABLE);
    states = cache.data<float>(), pages = cache.size(0);
    sources = arrays.hold("table", objects[3], "lq", {4, rows + 1}).data<int64_t>();
    targets = sources + rows + 1, offsets = targets + rows + 1;
  }

  // The table changes between replays, so it is checked at each run.
  void run(Pool& pool) const {
    std::vector<int> starts;
    for (int r = 0; r < rows; r++) {
      if (std::min(sources[r], targets[r]) < 0 || std::max(sources[r], targets[r]) >= pages)
        throw std::invalid_argument("a page of recurrent state is outside the cache");
      if (r == 0 || offsets[r] == 0) starts.push_back(r);
    }
    starts.push_back(rows);
    pool.for_each((starts.size() - 1) * key_heads, [&](int task) {
      const int sequence = task / key_heads;
      run_head(task % key_heads, starts[sequence], starts[sequence + 1]);
    });
  }

 private:
  void run_head(int head, int first, int end) const {
    alignas(kCacheLine) float unread[kMaxFloats];
    const auto page = [&](int64_t id) { return states + (id * key_heads + head) * head_floats(); };
    const float* before = page(sources[first]);
    for (int r = first; r < end; r++) {
      float* after = targets[r] == pages - 1 ? unread : page(targets[r]);
      run_row(r, head, before, after);
      before = after;
    }
  }

  // `after` may be `before`.
  void run_row(int r, int head, const float* before, float* after) const {
    const int width = columns(), keys = key_heads * key_dim, values = key_heads * width;
    const float *row = x + size_t(r) * row_width(), *gates = row + 2 * keys + values;
    const float *strengths = gates + values, *decays = strengths + key_heads * group;

    alignas(kCacheLine) float mixed[kMaxChannels], decay[kMaxChannels], change[kMaxChannels];
    float *query = mixed, *key = query + key_dim, *value = key + key_dim;
    std::copy_n(row + head * key_dim, key_dim, query);
    std::copy_n(row + keys + head * key_dim, key_dim, key);
    std::copy_n(row + 2 * keys + head * width, width, value);
    convolve(mixed, head, before + key_dim * width, after + key_dim * width);
    scale(query, key_dim, 1 / std::sqrt((squares(query, key_dim) + 1e-6f) * key_dim));
    scale(key, key_dim, 1 / std::sqrt(squares(key, key_dim) + 1e-6f));

    std::fill_n(change, width, 0.0f);
    over_matrix([&](auto count, int i, int j, int left) INLINED {
      // A decode step finds both pages in memory, and would wait for each line in turn.
      for (int at = 0; before != after && at < count * kLanes; at += kCacheLine / sizeof(float)) {
        prefetch(before + i * width + j * count + at, kAhead);
        prefetch(after + i * width + j * count + at);
      }
      Vec sum = load(change + j, left);
      UNROLL for (int n = 0; n < count.value; n++)
        sum = fmadd(splat(key[i + n]), load(before + (i + n) * width + j, left), sum);
      store(change + j, sum, left);
    });
    for (int g = 0, own = head * group; g < group; g++, own++) {
      const float time = decays[own] + decay_biases[own];
      const float softplus = std::max(time, 0.0f) + std::log1p(std::exp(-std::abs(time)));
      const float kept = std::exp(decay_rates[own] * softplus);
      const float strength = 1 / (1 + std::exp(-strengths[own]));
      for (int j = g * value_dim; j < (g + 1) * value_dim; j++)
        decay[j] = kept, change[j] = strength * (value[j] - kept * change[j]);
    }

    float* result = value;
    std::fill_n(result, width, 0.0f);
    over_matrix([&](auto count, int i, int j, int left) INLINED {
      const Vec kept = load(decay + j, left), added = load(change + j, left);
      Vec sum = load(result + j, left);
      UNROLL for (int n = 0; n < count.value; n++) {
        const int at = (i + n) * width + j;
        const Vec updated = fmadd(splat(key[i + n]), added, load(before + at, left) * kept);
        store(after + at, updated, left);
        sum = fmadd(splat(query[i + n]), updated, sum);
      }
      store(result + j, sum, left);
    });
    for (int at = 0; at < width; at += value_dim)
      finish(result + at, gates + head * width + at, out + size_t(r) * values + head * width + at);
  }

  // Calls tile(count of rows, first row, first column, columns left) for a vector of a few rows.
  template <class F>
  INLINE void over_matrix(F tile) const {
    const int width = columns(), height = key_dim;
    const auto across = [&](auto count, int i) INLINED {
      int j = 0;
      for (; j + kLanes <= width; j += kLanes) tile(count, i, j, kLanes);
      if (j < width) tile(count, i, j, width - j);
    };
    int i = 0;
    for (; i + 4 <= height; i += 4) across(std::integral_constant<int, 4>{}, i);
    for (; i < height; i++) across(std::integral_constant<int, 1>{}, i);
  }

  // Convolves one head's inputs in place, and moves them into the history of its last inputs.
  void convolve(float* mixed, int head, const float* history, float* next) const {
    const int count = channels();
    const float* weights = convolution + size_t(head) * taps * count;
    for (int c = 0, left = count; left > 0; c += kLanes, left -= kLanes) {
      Vec sum{};
      for (int tap = 0; tap < taps; tap++) {
        const Vec input = load(tap + 1 < taps ? history + tap * count + c : mixed + c, left);
        sum = fmadd(input, load(weights + tap * count + c, left), sum);
        if (tap) store(next + (tap - 1) * count + c, input, left);
      }
      store(mixed + c, sum * logistic(sum), left);
    }
  }

  // The RMSNorm of one value head's result, times the SiLU of its gates.
  void finish(const float* result, const float* gates, float* to) const {
    const float unit = 1 / std::sqrt(squares(result, value_dim) / value_dim + eps);
    for (int j = 0, left = value_dim; left > 0; j += kLanes, left -= kLanes) {
      const Vec normed = load(result + j, left) * unit * load(norm + j, left);
      const Vec gate = load(gates + j, left);
      store(to + j, normed * gate * logistic(gate), left);
    }
  }

  static float squares(const float* values, int count) {
    Vec sum{};
    for (int i = 0; i < count; i += kLanes) {
      const Vec v = load(values + i, count - i);
      sum = fmadd(v, v, sum);
    }
    return sum_lanes(sum);
  }

  static void scale(float* values, int count, float factor) {
    for (int i = 0; i < count; i += kLanes)
      store(values + i, load(values + i, count - i) * factor, count - i);
  }
};
