// A Linear of a few tokens over float weights, which goes as fast as memory can deliver them.
//
// A core reads fastest from several long streams at once. So a task takes its tiles from four
// distant parts of the weights, a row of each at a time, and the next task carries on in each.
#pragma once

#include "fused.h"
#include "pool.h"

constexpr int kStreams = 4;
constexpr int kAhead = 1024;  // how many bytes of a stream are fetched early

// Which tiles a task takes: one from each of `streams` distant places in its thread's share.
class Spread {
 public:
  Spread(int tiles, int streams, int threads)
      : tiles_(tiles), shares_(std::min(threads, tiles)),
        run_(ceil_div(ceil_div(tiles, shares_), streams)) {}

  int tasks() const { return shares_ * run_; }

  // Negative where a task's tiles have run out.
  int tile(int task, int stream) const {
    const int64_t share = task / run_;
    const int index = share * tiles_ / shares_ + stream * run_ + task % run_;
    return index < (share + 1) * tiles_ / shares_ ? index : -1;
  }

 private:
  const int tiles_, shares_, run_;
};

template <class A, class T>
class StreamKernel {
 public:
  static constexpr int kMaxTokens = 2 * kLanes;

  explicit StreamKernel(const Linear& op) : op_(op), vectors_(Dots<A, T>::vectors(op.inputs)) {}

  void run(Pool& pool) const {
    static thread_local Scratch scratch;
    Vec* tokens = scratch.reserve(size_t(op_.rows) * vectors_);
    for (int row = 0; row < op_.rows; row++) {
      normalize<A>(op_, row, tokens + row * vectors_);
      Dots<A, T>::arrange(tokens + row * vectors_, op_.inputs);
    }
    const Spread spread(op_.tiles(kLanes), kStreams >> op_.gated(), pool.threads());
    pool.for_each(spread.tasks(), [&](int task) {
      Tile tiles[kStreams];
      int count = 0;
      for (int index; count < kStreams >> op_.gated() && (index = spread.tile(task, count)) >= 0;)
        tiles[count++] = op_.tile(index, kLanes);
      if (count) multiply(tiles, count, tokens);
    });
  }

 private:
  static constexpr int kTokensAtOnce = kRegisters > 16 ? 4 : 3;

  using Partials = Vec[kStreams][kLanes];  // of one token, for each stream's rows

  // Under SwiGLU a tile is two streams. Spare streams repeat the last tile.
  void multiply(const Tile* tiles, int count, const Vec* tokens) const {
    const int gated = op_.gated(), passes = ceil_div(op_.rows, kTokensAtOnce);
    for (int i = 0; i < count; i++) prefetch_for_finish(op_, tiles[i], 0, op_.rows);
    Partials partials[kMaxTokens];
    for (int r = 0; r < kLanes; r++) {
      const T* rows[kStreams];
      UNROLL for (int s = 0; s < kStreams; s++) {
        const Tile& tile = tiles[std::min(s >> gated, count - 1)];
        rows[s] = tile.rows<T>(s & gated, op_.inputs);
        rows[s] += size_t(std::min(r, tile.count - 1)) * op_.inputs;
      }
      for (int t = 0, pass = passes; pass > 0; pass--)
        with_constant<kTokensAtOnce>(ceil_div(op_.rows - t, pass), [&](auto n) {
          dots<n>(rows, tokens + t * vectors_, partials + t, r);
          t += n;
        });
    }
    for (int i = 0; i < count; i++) {
      Vec sums[2][kMaxTokens];
      for (int side = 0; side <= gated; side++)
        for (int t = 0; t < op_.rows; t++)
          sums[side][t] = sum_each(partials[t][(i << gated) + side]);
      finish(op_, tiles[i], 0, op_.rows, sums[0], sums[1]);
    }
  }

  template <int Tokens>
  void dots(const T* const* rows, const Vec* tokens, Partials* out, int lane) const {
    Vec sums[kStreams][Tokens] = {};
    Dots<A, T>::dots(rows, op_.inputs, tokens, kAhead, sums);
    UNROLL for (int s = 0; s < kStreams; s++)
      UNROLL for (int t = 0; t < Tokens; t++) out[t][s][lane] = sums[s][t];
  }

  const Linear& op_;
  const int vectors_;  // in one token's words
};
