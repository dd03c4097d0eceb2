// A Linear of many tokens over float weights, read as they are mapped, kLanes outputs to a task.
#pragma once

#include "fused.h"
#include "pool.h"
#include "tiles.h"

template <class A, class T>
class LinearKernel {
 public:
  explicit LinearKernel(const Linear& op)
      : op_(op), gated_(op.gated()), vectors_(vectors_for<A>(op.inputs)),
        tiles_(op.tiles(kLanes)) {}

  void run(Pool& pool) const {
    static thread_local Scratch scratch;
    const int columns = ceil_div(op_.rows, kLanes), panels = ceil_div(columns, kPanelVectors);
    const size_t words = vectors_ * kLanes;
    const auto first_column = [&](int panel) { return int(int64_t{panel} * columns / panels); };
    Vec* packed = scratch.reserve(columns * words);

    pool.for_each(panels, [&](int panel) {
      static thread_local Scratch token_scratch;
      Vec* tokens = token_scratch.reserve(words);
      const int first = first_column(panel), width = first_column(panel + 1) - first;
      for (int v = 0; v < width; v++) {
        const int row = (first + v) * kLanes, count = std::min(kLanes, op_.rows - row);
        for (int t = 0; t < count; t++) normalize<A>(op_, row + t, tokens + t * vectors_);
        interleave(tokens, count, vectors_, packed + first * words + v, width);
      }
    });
    // A thread keeps one panel in its cache while the weights stream past.
    pool.for_each(panels * tiles_, [&](int task) {
      const int panel = task / tiles_, first = first_column(panel);
      with_constant<kPanelVectors>(first_column(panel + 1) - first, [&](auto width) {
        multiply<width>(op_.tile(task % tiles_, kLanes), packed + first * words, first * kLanes);
      });
    });
  }

 private:
  static constexpr int kWidenedElements = 256;  // of a weight row at a time, to stay in L1

  template <int Width>
  void multiply(const Tile& tile, const Vec* panel, int first_row) const {
    // Each row of the result is one cache line, far from the next.
    for (int row = first_row; row < std::min(first_row + Width * kLanes, op_.rows); row++)
      prefetch(op_.out + size_t(row) * op_.outputs + tile.column);
    Vec sums[2][kLanes * Width], spare[kProductRows * kWidenedElements / kLanes];
    for (int side = 0; side <= gated_; side++) {
      for (int r = 0; r < kLanes; r += kProductRows) {
        const T* rows = tile.rows<T>(side, op_.inputs);
        rows += size_t(std::min(r, tile.count - 1)) * op_.inputs;
        const int count = std::max(tile.count - r, 1);
        const bool in_place = std::is_same_v<T, typename A::Element> && count >= kProductRows;
        const int step = in_place ? op_.inputs : kWidenedElements;
        for (int k = 0; k < op_.inputs; k += step) {
          const int length = std::min(step, op_.inputs - k);
          const size_t skip = tile_bytes() + k * kProductRows * sizeof(T);
          product<A, Width>(as_words<A>(rows + k, count, op_.inputs, length, spare),
                            panel + k / A::kPerWord * Width, length / A::kPerWord,
                            sums[side] + r * Width, k > 0,
                            Lookahead(rows, skip, A::kPerWord * sizeof(T)));
        }
      }
    }
    for (int v = 0; v < Width; v++) {
      Vec by_token[2][kLanes];
      for (int side = 0; side <= gated_; side++) {
        UNROLL for (int r = 0; r < kLanes; r++) by_token[side][r] = sums[side][r * Width + v];
        transpose(by_token[side]);
      }
      const int row = first_row + v * kLanes;
      finish(op_, tile, row, std::min(kLanes, op_.rows - row), by_token[0], by_token[1]);
    }
  }

  size_t tile_bytes() const { return sizeof(T) * kLanes * op_.inputs; }

  const Linear& op_;
  const int gated_;
  const int vectors_;  // in one token's words
  const int tiles_;
};
