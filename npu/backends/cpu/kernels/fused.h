// out = (or +=) activation(norm(x) @ weights^T + bias): the operation, and what comes before and
// after its products, whatever form the weights have.
#pragma once

#include <cmath>
#include <vector>

#include "tiles.h"

enum class Activation { kNone, kGelu, kSwiglu };

constexpr int kPacked = 4;  // 8-bit weights in a word

struct Projection {
  const void* weight;  // floats [outputs, inputs], or packed words [strips, inputs / 4, width]
  const float* bias;   // or null
  int outputs;
  // For packed words, [groups, outputs]. For floats, each row's unit in fixed point, or null.
  const float* scales = nullptr;
  // For packed words alone.
  const int32_t* groups = nullptr;  // of each input
  const uint8_t* zeros = nullptr;   // [groups, outputs]
  int width = 0, depth = 0;         // of a strip, in words

  const uint32_t* word(int input, int output) const {
    const size_t row = size_t(output / width) * depth + input / kPacked;
    return static_cast<const uint32_t*>(weight) + row * width + output % width;
  }
};

// Adjacent outputs of one projection, and the column of `out` at which they begin.
struct Tile {
  const Projection* projection;
  int first, count, column;

  // One vector of it, which may be empty. Side 1 is SwiGLU's up projection.
  INLINE Tile part(int side, int v) const {
    const int skip = v * kLanes;
    return {projection + side, first + skip, std::min(kLanes, count - skip), column + skip};
  }

  // Its first row of float weights.
  template <class T>
  INLINE const T* rows(int side, int inputs) const {
    return static_cast<const T*>(projection[side].weight) + size_t(first) * inputs;
  }
};

struct Linear {
  const float* x;
  float* out;
  int rows, inputs, outputs;
  std::vector<Projection> projections;
  const float* norm_weight;  // null for no norm
  const float* norm_bias;    // null for RMSNorm
  float norm_eps;
  Activation activation;
  bool residual;

  int gated() const { return activation == Activation::kSwiglu; }

  // How many tiles of up to `width` cover the outputs.
  int tiles(int width) const {
    int count = 0;
    for (size_t i = 0; i < (gated() ? 1 : projections.size()); i++)
      count += ceil_div(projections[i].outputs, width);
    return count;
  }

  INLINE Tile tile(int index, int width) const {
    const Projection* projection = projections.data();
    int column = 0;
    for (; index * width >= projection->outputs; projection++) {
      index -= ceil_div(projection->outputs, width);
      column += projection->outputs;
    }
    const int first = index * width;
    return {projection, first, std::min(width, projection->outputs - first), column + first};
  }
};

// The bound keeps the quotient from being denormal, which is slow.
INLINE Vec times_sigmoid(Vec y, Vec of) {
  return y / (1 + pow2(vmin(splat(64), of * -kLog2E)));
}

template <class A>
void normalize(const Linear& op, int row, Vec* out) {
  const int n = op.inputs;
  const float *x = op.x + size_t(row) * n, *weight = op.norm_weight, *bias = op.norm_bias;
  if (!weight) return to_words<A>(n, out, [&](int i) { return load(x + i, n - i); });
  Vec sum{}, squares{};
  for (int i = 0; bias && i < n; i += kLanes) sum += load(x + i, n - i);
  const float mean = sum_lanes(sum) / n;
  for (int i = 0; i < n; i += kLanes) {
    const Vec centred = keep_first(n - i, load(x + i, n - i) - mean, 0);
    squares = fmadd(centred, centred, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / n + op.norm_eps);
  to_words<A>(n, out, [&](int i) {
    const Vec unit = (load(x + i, n - i) - mean) * scale;
    return fmadd(unit, load(weight + i, n - i), bias ? load(bias + i, n - i) : Vec{});
  });
}

// What `finish` will touch. Each row of the result is one cache line, far from the next.
INLINE void prefetch_for_finish(const Linear& op, const Tile& tile, int first_row, int end_row) {
  for (int row = first_row; row < std::min(end_row, op.rows); row++)
    prefetch_to_write(op.out + size_t(row) * op.outputs + tile.column);
}

// Bias, activation and residual, for `count` rows of one tile.
inline void finish(const Linear& op, const Tile& tile, int first_row, int count, const Vec* sums,
                   const Vec* up) {
  const auto bias_of = [&](const Projection& p) INLINED {
    return p.bias ? load(p.bias + tile.first, tile.count) : Vec{};
  };
  const Vec bias = bias_of(tile.projection[0]), up_bias = bias_of(tile.projection[op.gated()]);
  float* out = op.out + size_t(first_row) * op.outputs + tile.column;
  for (int t = 0; t < count; t++, out += op.outputs) {
    Vec y = sums[t] + bias;
    if (op.gated()) y = times_sigmoid(y * (up[t] + up_bias), y);
    // GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
    if (op.activation == Activation::kGelu)
      y = times_sigmoid(y, y * fmadd(y * y, splat(0.07135482f), splat(1.59576912f)));
    store(out, op.residual ? y + load(out, tile.count) : y, tile.count);
  }
}
