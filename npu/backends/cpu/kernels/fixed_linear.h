// A Linear of many tokens over bfloat16 weights, in fixed point (fixed.h).
//
// Tokens lie in panels, one to a lane. A task turns a few rows of weights into pairs, in L1, and
// broadcasts them across each panel of its batch in turn, while it fetches the next rows.
#pragma once

#include "fixed.h"
#include "fused.h"
#include "pool.h"

class FixedKernel {
 public:
  explicit FixedKernel(const Linear& op)
      : op_(op), band_(band_length(op.inputs)), bands_(ceil_div(op.inputs, band_)),
        vectors_(ceil_div(op.inputs, kFixedStep)), columns_(ceil_div(op.rows, kLanes)),
        panels_(ceil_div(columns_, kPanelVectors)) {}

  void run(Pool& pool) {
    static thread_local Scratch scratch;
    units_ = scratch.reserve(size_t(columns_) * (bands_ + vectors_ * kLanes));
    packed_ = units_ + size_t(columns_) * bands_;
    pool.for_each(panels_, [&](int panel) { pack(panel); });
    const int tiles = op_.tiles(kTile), batches = ceil_div(panels_, kBatchPanels);
    pool.for_each(batches * tiles, [&](int task) {
      const int64_t batch = task / tiles;
      multiply(op_.tile(task % tiles, kTile), batch * panels_ / batches,
               (batch + 1) * panels_ / batches);
    });
  }

 private:
  static constexpr int kTile = 16;  // outputs: a cache line of each token's
  static constexpr int kRowsAtOnce = kRegisters / 4, kBatchPanels = 64 / kLanes;
  static constexpr int kBandWords = kBand / 2;

  using Sums = Vec[kBatchPanels * kPanelVectors][kTile];

  int first_column(int panel) const { return int64_t{panel} * columns_ / panels_; }

  void pack(int panel) const {
    static thread_local Scratch scratch;
    Vec* tokens = scratch.reserve(size_t(kLanes + 2) * vectors_);
    Vec* floats = tokens + kLanes * vectors_;
    const int first = first_column(panel), width = first_column(panel + 1) - first;
    for (int column = first; column < first + width; column++) {
      const int count = std::min(kLanes, op_.rows - column * kLanes);
      Vec* units = units_ + size_t(column) * bands_;
      std::fill_n(units, bands_, Vec{});
      for (int t = 0; t < count; t++) {
        normalize<Floats>(op_, column * kLanes + t, floats);
        for (int b = 0, k = 0; b < bands_; b++, k += band_)
          units[b][t] = to_fixed(reinterpret_cast<float*>(floats) + k,
                                 std::min(band_, op_.inputs - k),
                                 reinterpret_cast<Bits*>(tokens) + t * vectors_ + k / kFixedStep);
      }
      Vec* start = packed_ + size_t(first) * vectors_ * kLanes;
      interleave(tokens, count, vectors_, start + column - first, width);
    }
  }

  void multiply(const Tile& tile, int first_panel, int end_panel) const {
    const int base = first_column(first_panel), end = first_column(end_panel);
    prefetch_for_finish(op_, tile, base * kLanes, end * kLanes);
    Sums sums[2];
    Bits weights[kTile][kBand / kFixedStep];
    for (int side = 0; side <= op_.gated(); side++) {
      const BFloat16* rows = tile.rows<BFloat16>(side, op_.inputs);
      Lookahead ahead(rows, sizeof(BFloat16) * kTile * op_.inputs,
                      ceil_div(kCacheLine, end_panel - first_panel));
      for (int b = 0, k = 0; b < bands_; b++, k += band_) {
        const int length = std::min(band_, op_.inputs - k);
        for (int r = 0; r < kTile; r++) {
          const int row = std::min(r, tile.count - 1);
          const float unit = tile.projection[side].scales[tile.first + row];
          convert(rows + size_t(row) * op_.inputs + k, length, unit, weights[r]);
        }
        for (int panel = first_panel, first = base; panel < end_panel; panel++) {
          const int width = first_column(panel + 1) - first;
          const Vec* x = packed_ + size_t(first) * vectors_ * kLanes + k / 2 * width;
          const Vec* units = units_ + size_t(first) * bands_ + b;
          with_constant<kPanelVectors>(width, [&](auto n) {
            product<n>(weights[0], x, ceil_div(length, kFixedStep) * kLanes, units,
                       sums[side] + first - base, b > 0, ahead);
          });
          first += width;
        }
      }
    }
    for (int column = base; column < end; column++)
      for (int v = 0; v * kLanes < tile.count; v++) {
        Vec by_token[2][kLanes];
        for (int side = 0; side <= op_.gated(); side++) {
          const Tile part = tile.part(side, v);
          const Vec units = load(part.projection->scales + part.first, part.count);
          std::copy_n(sums[side][column - base] + v * kLanes, kLanes, by_token[side]);
          transpose(by_token[side]);
          UNROLL for (int t = 0; t < kLanes; t++) by_token[side][t] *= units;
        }
        const int row = column * kLanes, count = std::min(kLanes, op_.rows - row);
        finish(op_, tile.part(0, v), row, count, by_token[0], by_token[1]);
      }
  }

  static INLINE void convert(const BFloat16* row, int length, float unit, Bits* out) {
    const Vec rounder = splat(kRounder * unit);
    const auto pairs = [&](Bits raw) INLINED {
      return to_pairs(widen_alternate(raw, 0) + rounder, widen_alternate(raw, 1) + rounder);
    };
    const BFloat16* whole = row + length / kFixedStep * kFixedStep;
    _Pragma("GCC unroll 4") for (; row < whole; row += kFixedStep)
      *out++ = pairs(load_raw<Bits>(row, kFixedStep));
    if (length % kFixedStep) *out = pairs(load_tail<Bits>(row, length % kFixedStep));
  }

  // sums[v][r] = (or +=) row r of `weights` times vector v of the panel, in the row's unit.
  template <int Width>
  __attribute__((noinline)) void product(const Bits* weights, const Vec* panel, int words,
                                         const Vec* units, Vec (*sums)[kTile], bool add,
                                         Lookahead& ahead_ref) const {
    constexpr int kUnrolled = kCacheLine / sizeof(float) / kRowsAtOnce;
    Lookahead ahead = ahead_ref;
    for (int first = 0; first < kTile; first += kRowsAtOnce) {
      Bits totals[kRowsAtOnce][Width] = {};
      const float* word = reinterpret_cast<const float*>(weights) + first * kBandWords;
      for (const Vec* x = panel; x < panel + words * Width; ahead.advance())
        UNROLL for (int i = 0; i < kUnrolled; i++, word++, x += Width)
          UNROLL for (int r = 0; r < kRowsAtOnce; r++) {
            const Bits pair = (Bits)splat(word[r * kBandWords]);
            UNROLL for (int v = 0; v < Width; v++) add_products(pair, (Bits)x[v], totals[r][v]);
          }
      UNROLL for (int v = 0; v < Width; v++)
        UNROLL for (int r = 0; r < kRowsAtOnce; r++) {
          Vec& sum = sums[v][first + r];
          sum = fmadd(from_integers(totals[r][v]), units[v * bands_], add ? sum : Vec{});
        }
    }
    ahead_ref = ahead;
  }

  const Linear& op_;
  const int band_, bands_;
  const int vectors_;           // of pairs, in one token
  const int columns_, panels_;  // a column is kLanes tokens, and a panel a few columns
  Vec* units_ = nullptr;        // [columns, bands]
  Vec* packed_ = nullptr;       // for each panel, [words, its columns]
};
