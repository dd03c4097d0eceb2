// A Linear over 8-bit weights (npu/quantization/gptq.py) that widens them to floats, and takes any groups.
//
// A vector of packed words holds four inputs of kLanes outputs. So here lanes run along the
// outputs and tokens are broadcast, and each input can have a group of its own: desc_act needs no
// reordering of either side. A task is a strip of outputs, walked a few rows of words at a time.
#pragma once

#include "fused.h"
#include "pool.h"

template <class A>
class Int8Kernel {
 public:
  explicit Int8Kernel(const Linear& op) : op_(op) {}

  void run(Pool& pool) const {
    if (op_.rows <= kMaxFew) run_few(pool);
    else run_many(pool);
  }

 private:
  static constexpr int kMaxFew = kRegisters / 4;
  static constexpr int kFewInputs = 32, kManyInputs = 64;  // at a time
  static constexpr int kMaxStrip = 48;                     // vectors: most of a page of each row
  static constexpr int kMaxTokens = 96;                    // in one task

  // What turns the levels of one group into weights, for one vector of outputs.
  struct Grid {
    Vec scale, offset;

    INLINE Grid(const Tile& tile, int group) {
      const Projection& p = *tile.projection;
      const size_t at = size_t(group) * p.outputs + tile.first;
      scale = load(p.scales + at, tile.count);
      offset = -load(p.zeros + at, tile.count) * scale;
    }
    INLINE Vec weights(Bits words, int byte) const {
      return fmadd(from_integers(words >> 8 * byte & 0xFF), scale, offset);
    }
  };

  // Inputs [first, first + count) of one projection.
  struct Band {
    int first, count;
    bool one_group;

    Band(const Projection& p, int first, int count) : first(first), count(count) {
      const int32_t* groups = p.groups + first;
      one_group = std::equal(groups + 1, groups + count, groups);
    }
  };

  // Calls use(k, weights) with the weights of the band's inputs k to k + 3, for each such k.
  template <class F>
  static INLINE void widen(const Tile& tile, const Band& band, F use) {
    const Projection& p = *tile.projection;
    const auto walk = [&](int left, auto grid_of) INLINED {
      const size_t stride = p.width, next_band = band.count / kPacked * stride;
      const uint32_t* row = p.word(band.first, tile.first);
      for (int k = 0; k < band.count; k += kPacked, row += stride) {
        prefetch(row + next_band);
        const Bits words = load_raw<Bits>(row, left);
        Vec weights[kPacked];
        UNROLL for (int i = 0; i < kPacked; i++) weights[i] = grid_of(k + i).weights(words, i);
        use(k, weights);
      }
    };
    const int32_t* groups = p.groups + band.first;
    if (tile.count < kLanes) {
      walk(tile.count, [&](int k) INLINED { return Grid(tile, groups[k]); });
    } else if (band.one_group) {
      walk(kLanes, [grid = Grid(tile, *groups)](int) INLINED { return grid; });
    } else {
      const Tile whole{&p, tile.first, kLanes, tile.column};
      walk(kLanes, [&](int k) INLINED { return Grid(whole, groups[k]); });
    }
  }

  // Each weight is used at once, and never leaves its register.
  void run_few(Pool& pool) const {
    static thread_local Scratch scratch;
    const int vectors = vectors_for<Floats>(op_.inputs), width = strip_width(pool);
    Vec* tokens = scratch.reserve(size_t(op_.rows) * vectors);
    for (int row = 0; row < op_.rows; row++) normalize<Floats>(op_, row, tokens + row * vectors);
    pool.for_each(op_.tiles(width), [&](int index) {
      with_constant<kMaxFew>(op_.rows, [&](auto count) {
        few<count>(op_.tile(index, width), reinterpret_cast<float*>(tokens), vectors * kLanes);
      });
    });
  }

  template <int Tokens>
  void few(const Tile& strip, const float* tokens, int stride) const {
    // Sums for each token, so that no addition waits for the one before.
    constexpr int kChains = Tokens > 4 ? 1 : Tokens > 2 ? 2 : 4;
    const int vectors = ceil_div(strip.count, kLanes);
    Vec sums[2][kMaxStrip][Tokens];
    for (int side = 0; side <= op_.gated(); side++) {
      for (int first = 0; first < op_.inputs; first += kFewInputs) {
        const Band band(strip.projection[side], first, std::min(kFewInputs, op_.inputs - first));
        for (int v = 0; v < vectors; v++) {
          Vec chains[Tokens][kChains] = {};
          widen(strip.part(side, v), band, [&](int k, const Vec* weights) INLINED {
            UNROLL for (int i = 0; i < kPacked; i++)
              UNROLL for (int t = 0; t < Tokens; t++) {
                Vec& chain = chains[t][i % kChains];
                chain = fmadd(weights[i], splat(tokens[t * stride + first + k + i]), chain);
              }
          });
          UNROLL for (int t = 0; t < Tokens; t++) {
            Vec sum = first ? sums[side][v][t] : Vec{};
            UNROLL for (int c = 0; c < kChains; c++) sum += chains[t][c];
            sums[side][v][t] = sum;
          }
        }
      }
    }
    for (int v = 0; v < vectors; v++)
      finish(op_, strip.part(0, v), 0, Tokens, sums[0][v], sums[1][v]);
  }

  // A few kilobytes of weights are widened into a panel, which then serves all the task's tokens.
  void run_many(Pool& pool) const {
    static thread_local Scratch scratch;
    // An odd length keeps the tokens out of one another's cache sets.
    const int vectors = vectors_for<A>(op_.inputs) | 1, width = strip_width(pool);
    const int blocks = ceil_div(op_.rows, kProductRows), strips = op_.tiles(width);
    Vec* tokens = scratch.reserve(size_t(blocks) * kProductRows * vectors);
    pool.for_each(blocks * kProductRows, [&](int row) {
      normalize<A>(op_, std::min(row, op_.rows - 1), tokens + size_t(row) * vectors);
    });
    const int batches = ceil_div(op_.rows, kMaxTokens);
    const auto first_row = [&](int batch) {
      return std::min(int(int64_t{batch} * blocks / batches) * kProductRows, op_.rows);
    };
    pool.for_each(strips * batches, [&](int task) {
      const int batch = task % batches, row = first_row(batch);
      const auto* first = reinterpret_cast<const float*>(tokens + size_t(row) * vectors);
      const Tile strip = op_.tile(task / batches, width);
      many(strip, {first, vectors * kLanes, 1}, row, first_row(batch + 1) - row);
    });
  }

  void many(const Tile& strip, Words tokens, int first_row, int count) const {
    static thread_local Scratch scratch;
    const int vectors = ceil_div(strip.count, kLanes);
    const int rows = ceil_div(count, kProductRows) * kProductRows;
    // For each side and each panel, [rows, the panel's width].
    Vec* sums = scratch.reserve(2 * vectors * rows);
    for (int side = 0; side <= op_.gated(); side++) {
      for (int first = 0; first < op_.inputs; first += kManyInputs) {
        const Band band(strip.projection[side], first, std::min(kManyInputs, op_.inputs - first));
        for (int v = 0; v < vectors; v += kPanelVectors)
          with_constant<kPanelVectors>(vectors - v, [&](auto width) {
            multiply<width>(strip, side, v, band, tokens, rows, sums + (side * vectors + v) * rows);
          });
      }
    }
    for (int v = 0; v < vectors; v++) {
      const int panel = v - v % kPanelVectors, width = std::min(kPanelVectors, vectors - panel);
      Vec by_token[2][kMaxTokens];
      for (int side = 0; side <= op_.gated(); side++)
        for (int t = 0; t < count; t++)
          by_token[side][t] = sums[(side * vectors + panel) * rows + t * width + v - panel];
      finish(op_, strip.part(0, v), first_row, count, by_token[0], by_token[1]);
    }
  }

  template <int Width>
  static void multiply(const Tile& strip, int side, int first_vector, const Band& band,
                       Words tokens, int rows, Vec* sums) {
    Vec panel[kManyInputs / A::kPerWord * Width];
    for (int v = 0; v < Width; v++)
      widen(strip.part(side, first_vector + v), band, [&](int k, const Vec* weights) INLINED {
        UNROLL for (int i = 0; i < kPacked; i += A::kPerWord)
          panel[(k + i) / A::kPerWord * Width + v] = A::zip([&](int j) { return weights[i + j]; });
      });
    tokens.data += band.first / A::kPerWord;
    for (int row = 0; row < rows; row += kProductRows) {
      product<A, Width>(tokens, panel, band.count / A::kPerWord, sums + row * Width, band.first > 0,
                        Lookahead(panel, 0, 0));
      tokens.data += kProductRows * tokens.row_stride;
    }
  }

  // In outputs: as wide as leaves each thread two strips, since wide rows are read faster.
  int strip_width(const Pool& pool) const {
    const int panels = ceil_div(op_.outputs, kPanelVectors * kLanes), least = 2 * pool.threads();
    const int strips = ceil_div(ceil_div(panels, kMaxStrip / kPanelVectors), least) * least;
    return ceil_div(panels, strips) * kPanelVectors * kLanes;
  }

  const Linear& op_;
};
