// A mixture of experts: `Router` sorts a step's pairs by expert, and `add_experts` computes them.
//
// A pair is a row and one of the experts that it chose. A row's results are added to it in the
// order of the experts' numbers. So it has the same bits in any batch, however the work is cut.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "linear.h"

// This rank's pairs, sorted by expert. Those after them have the expert kNoExpert.
struct SortedPairs {
  static constexpr int kNoExpert = -1;

  int32_t *rows, *experts;  // experts count from this rank's first
  float* weights;
  int size;
};

inline void add_scaled(float weight, const float* x, float* y, int n) {
  for (int i = 0; i < n; i += kLanes)
    store(y + i, fmadd(splat(weight), load(x + i, n - i), load(y + i, n - i)), n - i);
}

struct Router {
  const float* logits;  // [rows, experts], and a last column if there is a shared expert
  const float* shared;  // that expert's output, or null
  float* out;
  int rows, hidden, experts, top_k, first, end;  // this rank has the experts [first, end)
  bool renormalize, residual;

  // Also makes `out` all of the result but what the pairs add to it.
  void run(Pool& pool, const SortedPairs& sorted) const {
    constexpr int kTaskRows = 8;
    std::vector<int> chosen(sorted.size), starts(end - first + 1);
    std::vector<float> weights(sorted.size);
    pool.for_each(ceil_div(rows, kTaskRows), [&](int task) {
      for (size_t r = task * kTaskRows; r < size_t(std::min((task + 1) * kTaskRows, rows)); r++) {
        const float* own = logits + r * (experts + !!shared);
        choose(own, &chosen[r * top_k], &weights[r * top_k]);
        if (!residual) std::fill_n(out + r * hidden, hidden, 0.0f);
        if (!shared) continue;
        const float gate = 1 / (1 + std::exp(-own[experts]));
        add_scaled(gate, shared + r * hidden, out + r * hidden, hidden);
      }
    });
    for (const int expert : chosen)
      if (first <= expert && expert < end) starts[expert - first + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::fill(sorted.experts + starts.back(), sorted.experts + sorted.size, SortedPairs::kNoExpert);
    for (int pair = 0; pair < sorted.size; pair++) {
      if (chosen[pair] < first || chosen[pair] >= end) continue;
      const int expert = chosen[pair] - first, at = starts[expert]++;
      sorted.rows[at] = pair / top_k, sorted.experts[at] = expert;
      sorted.weights[at] = weights[pair];
    }
  }

 private:
  // Of equal logits the first wins. Even a row of NaN chooses `top_k` different experts.
  void choose(const float* row, int* chosen, float* weights) const {
    for (int expert = 0; expert < experts; expert++) {
      int at = std::min(expert, top_k);
      for (; at > 0 && row[expert] > row[chosen[at - 1]]; at--)
        if (at < top_k) chosen[at] = chosen[at - 1];
      if (at < top_k) chosen[at] = expert;
    }
    const auto share = [&](int expert) { return std::exp(row[expert] - row[chosen[0]]); };
    float total = 0;
    for (int i = 0; i < (renormalize ? top_k : experts); i++)
      total += share(renormalize ? chosen[i] : i);
    for (int k = 0; k < top_k; k++) weights[k] = share(chosen[k]) / total;
  }
};

struct ExpertLayer {
  std::vector<Linear> ups, downs;  // an up is gate and up, with SwiGLU
  int hidden, width;
};

// Adds the results of some of this rank's pairs to `out`: of the share [from, to) of `pairs.size`.
// Only the kernel knows how many they are, so it scales that share to them.
inline void add_experts(Pool& pool, const ExpertLayer& layer, const SortedPairs& pairs, int from,
                        int to, const float* x, float* out, int rows) {
  static thread_local Scratch scratch;
  const int64_t own = std::find(pairs.experts, pairs.experts + pairs.size, SortedPairs::kNoExpert) -
                      pairs.experts;
  const int first = own * from / pairs.size, end = own * to / pairs.size;
  const size_t count = end - first, hidden = layer.hidden, width = layer.width;
  float* results = reinterpret_cast<float*>(scratch.reserve(count * (hidden + width) / kLanes + 1));
  float* inner = results + count * hidden;

  std::vector<Product> ups, downs;
  for (int pair = first; pair < end; pair++) {
    const size_t expert = pairs.experts[pair], at = pair - first;
    if (expert >= layer.ups.size() || pairs.rows[pair] < 0 || pairs.rows[pair] >= rows)
      throw std::invalid_argument("a pair has no such row or expert");
    if (!at || pairs.experts[pair - 1] != int(expert)) {
      ups.push_back({&layer.ups[expert], x, inner + at * width, 0, pairs.rows + pair});
      downs.push_back({&layer.downs[expert], inner + at * width, results + at * hidden, 0});
    }
    ups.back().rows++, downs.back().rows++;
  }
  multiply(pool, ups);
  multiply(pool, downs);

  // Several pairs add to one row, so the threads divide the columns. A few are not worth a round.
  const int columns = count * hidden < (1 << 16) ? hidden : 256;
  pool.for_each(ceil_div(hidden, columns), [&](int task) {
    const int column = task * columns, length = std::min(columns, int(hidden) - column);
    for (int pair = first; pair < end; pair++)
      add_scaled(pairs.weights[pair], results + (pair - first) * hidden + column,
                 out + pairs.rows[pair] * hidden + column, length);
  });
}
