// RMSNorm of each of a row's leading heads, in place, with a row of `weights` for each head.
#pragma once

#include <cmath>

#include "pool.h"
#include "simd.h"

struct HeadNorm {
  float* qkv;
  const float* weights;
  int rows, width, heads, head_dim;
  float eps;

  void run(Pool& pool) const {
    constexpr int kTaskRows = 8;
    pool.for_each(ceil_div(rows, kTaskRows), [&](int task) {
      for (int r = task * kTaskRows; r < std::min((task + 1) * kTaskRows, rows); r++)
        for (int head = 0; head < heads; head++)
          normalize(qkv + size_t(r) * width + head * head_dim, weights + head * head_dim);
    });
  }

  void normalize(float* head, const float* weight) const {
    Vec squares{};
    for (int i = 0; i < head_dim; i += kLanes) {
      const Vec v = load(head + i, head_dim - i);
      squares = fmadd(v, v, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / head_dim + eps);
    for (int i = 0; i < head_dim; i += kLanes) {
      const int left = head_dim - i;
      store(head + i, load(head + i, left) * scale * load(weight + i, left), left);
    }
  }
};
