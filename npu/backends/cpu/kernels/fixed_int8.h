// A Linear over 8-bit weights (npu/quantization/gptq.py), with tokens in fixed point (fixed.h).
//
// Lanes run along the outputs. A vector of packed words becomes two vectors of pairs in two
// instructions, and the tokens' pairs are broadcast across those. A group's scale and zero come in
// once for each band, so a group's inputs must be adjacent.
#pragma once

#include "fixed.h"
#include "fused.h"
#include "pool.h"
#include "stream.h"

constexpr int kStripWidth = 16;  // outputs: a cache line of words

class FixedInt8Kernel {
 public:
  explicit FixedInt8Kernel(const Linear& op)
      : op_(op), in_strips_(op.projections[0].width == kStripWidth) {
    // In a checkpoint's layout each row of words is a stream of its own, so few are read at once.
    const int longest = in_strips_ ? kBand : op.rows <= 2 ? 32 : 128;
    const int32_t* groups = op.projections[0].groups;
    for (int first = 0, end; first < op.inputs; first = end) {
      const int limit = std::min(first + longest, op.inputs);
      for (end = first; end < limit && groups[end] == groups[first];) end += kPacked;
      bands_.push_back({first, end - first, groups[first], vectors_});
      vectors_ += ceil_div(end - first, kFixedStep);
    }
  }

  // Whether all projections have the same groups, and those change only between words.
  static bool suits(const Linear& op) {
    const int32_t* groups = op.projections[0].groups;
    int changes = 0;
    for (int k = 1; k < op.inputs; k++) changes |= k % kPacked ? groups[k] ^ groups[k - 1] : 0;
    return !changes && std::all_of(op.projections.begin(), op.projections.end(), [&](auto& p) {
      return std::equal(groups, groups + op.inputs, p.groups);
    });
  }

  // The kernel keeps no state between runs, so it can be made once and run repeatedly.
  void run(Pool& pool) const {
    static thread_local Scratch scratch;
    static thread_local std::vector<Level> level_scratch;
    level_scratch.resize(op_.rows * bands_.size());
    const Tokens tokens{reinterpret_cast<Bits*>(scratch.reserve(size_t(op_.rows) * vectors_)),
                        level_scratch.data()};
    pool.for_each(ceil_div(op_.rows, kTokensAtOnce), [&](int task) {
      for (int row = task * kTokensAtOnce; row < std::min((task + 1) * kTokensAtOnce, op_.rows);)
        pack(row++, tokens);
    });

    // Strips are streams, as in stream.h. In a checkpoint's layout a task's tiles are adjacent.
    const int tiles = op_.tiles(kStripWidth), least = 2 * pool.threads();
    const int streams = std::max((op_.rows > 2 ? kAbreast : kStreams) >> op_.gated(), 1);
    const Spread spread(tiles, streams, pool.threads());
    const int tasks =
        in_strips_ ? spread.tasks() : ceil_div(ceil_div(tiles, kMaxTiles), least) * least;
    const int each = in_strips_ ? streams : ceil_div(tiles, tasks);
    pool.for_each(ceil_div(op_.rows, kBatchTokens) * tasks, [&](int index) {
      const int task = index % tasks, row = index / tasks * kBatchTokens;
      Tile own[kMaxTiles];
      int count = 0;
      for (int i = 0; i < each; i++) {
        const int tile = in_strips_ ? spread.tile(task, i) : task * each + i;
        if (0 <= tile && tile < tiles) own[count++] = op_.tile(tile, kStripWidth);
      }
      multiply(own, count, tokens, row, std::min(kBatchTokens, op_.rows - row));
    });
  }

 private:
  static constexpr int kVectors = kStripWidth / kLanes;  // across a tile
  static constexpr int kTokensAtOnce = kRegisters / 4, kBatchTokens = 96, kMaxTiles = 64;
  // Strips that share each broadcast of many tokens, so that it feeds two products.
  static constexpr int kAbreast = 2 / kVectors;
  static constexpr int kAlongRow = 4 * kCacheLine;  // fetched early in a checkpoint's layout

  struct Band { int first, count, group, vector; };
  struct Level { float unit, sum; };  // of one token's band; the sum is in units
  struct Tokens {
    Bits* pairs;    // [rows, vectors]
    Level* levels;  // [rows, bands]
  };
  // One side of a tile.
  struct Target {
    Tile tile;
    const uint32_t* words;
    Vec* sums;  // [kVectors, the task's rows]
  };
  // The words of one band of a target.
  struct Source {
    const uint32_t* words;
    size_t stride;
  };
  // One band of a task's tokens.
  struct Pass {
    const Band& band;
    const Bits* pairs;
    const Level* levels;
    int rows;
  };

  void pack(int row, const Tokens& tokens) const {
    static thread_local Scratch scratch;
    Vec* floats = scratch.reserve(vectors_for<Floats>(op_.inputs));
    normalize<Floats>(op_, row, floats);
    Level* level = tokens.levels + row * bands_.size();
    for (const Band& band : bands_) {
      Bits *pairs = tokens.pairs + size_t(row) * vectors_ + band.vector, sum{};
      const float unit = to_fixed(reinterpret_cast<float*>(floats) + band.first, band.count, pairs);
      for (int v = 0; v < ceil_div(band.count, kFixedStep); v++) {
        sum += pair_products(pairs[v], Bits{} + 0x10001);
        pairs[v] = swap_middles(pairs[v]);  // a word's even bytes are one pair, and its odd another
      }
      *level++ = {unit, sum_lanes(from_integers(sum))};
    }
  }

  void multiply(const Tile* tiles, int count, const Tokens& tokens, int row, int rows) const {
    static thread_local Scratch scratch;
    const int gated = op_.gated(), targets = count << gated;
    Vec* sums = scratch.reserve(targets * rows * kVectors);
    Target all[2 * kMaxTiles];
    bool whole = true;
    for (int i = 0; i < targets; i++) {
      const Tile& tile = tiles[i >> gated];
      const Projection* side = tile.projection + (i & gated);
      all[i] = {{side, tile.first, tile.count, tile.column}, side->word(0, tile.first),
                sums + i * rows * kVectors};
      if (in_strips_) prefetch_for_finish(op_, tile, row, row + rows);
      whole &= tile.count == kStripWidth;
    }
    for (size_t b = 0; b < bands_.size(); b++) {
      const Pass pass{bands_[b], tokens.pairs + size_t(row) * vectors_ + bands_[b].vector,
                      tokens.levels + row * bands_.size() + b, rows};
      int i = 0;
      for (; whole && rows == 1 && i < targets; i += 4)
        with_constant<4>(targets - i, [&](auto n) { side_by_side<n, 1>(all + i, pass); });
      for (; whole && rows == 2 && i + 2 <= targets; i += 2) side_by_side<2, 2>(all + i, pass);
      for (; whole && in_strips_ && i + kAbreast <= targets; i += kAbreast) abreast(all + i, pass);
      for (; i < targets; i++) alone(all[i], pass);
    }
    for (int i = 0; i < targets; i += 1 + gated)
      for (int v = 0; v * kLanes < all[i].tile.count; v++)
        finish(op_, all[i].tile.part(0, v), row, rows, all[i].sums + v * rows,
               all[i + gated].sums + v * rows);
  }

  template <int Targets, int Count>
  void side_by_side(const Target* targets, const Pass& pass) const {
    Source sources[Targets];
    UNROLL for (int i = 0; i < Targets; i++) sources[i] = source(targets[i], pass.band);
    product<Targets, Count>(targets, sources, in_strips_ ? kAhead : kAlongRow, pass, 0);
  }

  void abreast(const Target* targets, const Pass& pass) const {
    Source sources[kAbreast];
    UNROLL for (int i = 0; i < kAbreast; i++) sources[i] = source(targets[i], pass.band);
    in_groups<kAbreast>(targets, sources, kStripWidth * op_.inputs, pass);
  }

  void alone(const Target& target, const Pass& pass) const {
    Source from = source(target, pass.band);
    size_t ahead = in_strips_ ? kStripWidth * op_.inputs : kAlongRow;
    // A checkpoint's rows can be far enough apart to share a cache set, and its last tile short.
    Bits copy[kBand / kPacked][kVectors];
    const int outputs = target.tile.count;
    if (from.stride != kStripWidth && (pass.rows > kTokensAtOnce || outputs < kStripWidth)) {
      for (int k = 0; k < pass.band.count / kPacked; k++, from.words += from.stride) {
        prefetch(from.words, ahead);
        UNROLL for (int v = 0; v < kVectors; v++)
          copy[k][v] = load_raw<Bits>(from.words + v * kLanes, outputs - v * kLanes);
      }
      from = {reinterpret_cast<uint32_t*>(copy), kStripWidth}, ahead = 0;
    }
    in_groups<1>(&target, &from, ahead, pass);
  }

  template <int Targets>
  void in_groups(const Target* targets, const Source* from, size_t ahead, const Pass& pass) const {
    for (int t = 0; t < pass.rows; t += kTokensAtOnce)
      with_constant<kTokensAtOnce>(pass.rows - t, [&](auto count) {
        product<Targets, count>(targets, from, ahead, pass, t);
      });
  }

  static INLINE Source source(const Target& target, const Band& band) {
    const Projection& p = *target.tile.projection;
    prefetch(p.scales + table_index(target.tile, band));
    prefetch(p.zeros + table_index(target.tile, band));
    return {target.words + size_t(band.first / kPacked) * p.width, size_t(p.width)};
  }

  // Adds one band's products to the sums of a few targets, for Count tokens from `token` on.
  // Meanwhile it fetches what lies `ahead` bytes from their words.
  template <int Targets, int Count>
  __attribute__((noinline)) void product(const Target* targets, const Source* sources, size_t ahead,
                                         const Pass& pass, int token) const {
    constexpr int kTogether = Count > 2 ? Targets : 1;
    const Band& band = pass.band;
    const uint32_t* words[Targets];
    UNROLL for (int i = 0; i < Targets; i++) words[i] = sources[i].words;
    const size_t pitch = vectors_ * kLanes;
    Bits totals[Targets][kVectors][Count] = {};
    const float* pair = reinterpret_cast<const float*>(pass.pairs) + token * pitch;
    for (const float* end = pair + band.count / 2; pair < end; pair += 2)
      UNROLL for (int first = 0; first < Targets; first += kTogether) {
        UNROLL for (int i = first; i < first + kTogether; i++) prefetch(words[i], ahead);
        UNROLL for (int odd = 0; odd < 2; odd++) {
          Bits levels[Targets][kVectors];
          UNROLL for (int i = first; i < first + kTogether; i++)
            UNROLL for (int v = 0; v < kVectors; v++)
              levels[i][v] = alternate_bytes(load_raw<Bits>(words[i] + v * kLanes, kLanes), odd);
          UNROLL for (int t = 0; t < Count; t++)
            UNROLL for (int i = first; i < first + kTogether; i++)
              UNROLL for (int v = 0; v < kVectors; v++)
                add_products(levels[i][v], (Bits)splat(pair[t * pitch + odd]), totals[i][v][t]);
        }
        UNROLL for (int i = first; i < first + kTogether; i++) words[i] += sources[i].stride;
      }

    const Level* levels = pass.levels + token * bands_.size();
    UNROLL for (int i = 0; i < Targets; i++)
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Tile part = targets[i].tile.part(0, v);
        const Vec scale = load(part.projection->scales + table_index(part, band), part.count);
        const Vec zero = load(part.projection->zeros + table_index(part, band), part.count);
        Vec* sums = targets[i].sums + v * pass.rows + token;
        UNROLL for (int t = 0; t < Count; t++) {
          const Level level = levels[t * bands_.size()];
          const Vec total = from_integers(totals[i][v][t]) - zero * level.sum;
          sums[t] = fmadd(total, scale * level.unit, band.first ? sums[t] : Vec{});
        }
      }
  }

  static INLINE size_t table_index(const Tile& tile, const Band& band) {
    return size_t(band.group) * tile.projection->outputs + tile.first;
  }

  const Linear op_;
  const bool in_strips_;
  std::vector<Band> bands_;
  int vectors_ = 0;  // of pairs, in one token
};
