// A Linear of a few tokens over float weights, which goes as fast as memory can deliver them.
//
// A core reads fastest from several long streams at once. So a task takes its tiles from four
// distant parts of the weights, a row of each at a time, and the next task carries on in each.
#pragma once

#include "fused.h"
#include "pool.h"

#ifndef PF
#define PF 1024
#endif
#ifndef PFC
#define PFC (Tokens > 1)
#endif
constexpr int kStreams = 4;

template <class A, class T>
class StreamKernel {
 public:
  static constexpr int kMaxTokens = 2 * kLanes;

  explicit StreamKernel(const Linear& op)
      : op_(op), vectors_(ceil_div(op.inputs, kStep) * kParts), tiles_(op.tiles(kLanes)),
        tasks_(ceil_div(tiles_, kStreams >> op.gated())) {}

  void run(Pool& pool) const {
    static thread_local Scratch scratch;
    Vec* tokens = scratch.reserve(size_t(op_.rows) * vectors_);
    for (int row = 0; row < op_.rows; row++) {
      Vec* token = tokens + row * vectors_;
      token[vectors_ - 1] = Vec{};
      normalize<A>(op_, row, token);
      for (Vec* v = token; kParts == 2 && v < token + vectors_; v += 2) {
        const Vec evens = alternate<0>(v[0], v[1]), odds = alternate<1>(v[0], v[1]);
        v[0] = evens, v[1] = odds;
      }
    }
    pool.for_each(tasks_, [&](int task) { multiply(task, tokens); });
  }

 private:
  // A vector of bfloat16 is widened in two parts: its even elements, and its odd ones.
  static constexpr int kParts = std::is_same_v<T, BFloat16> && A::kPerWord == 1 ? 2 : 1;
  static constexpr int kStep = kLanes * A::kPerWord * kParts;
  static constexpr int kTokensAtOnce = kRegisters > 16 ? 4 : 3;

  using Partials = Vec[kStreams][kLanes];  // of one token, for each stream's rows

  void multiply(int task, const Vec* tokens) const {
    const int gated = op_.gated(), passes = ceil_div(op_.rows, kTokensAtOnce);
    const auto index = [&](int stream) { return (stream >> gated) * tasks_ + task; };
    Tile tiles[kStreams];
    for (int s = 0; s < kStreams; s++) tiles[s] = op_.tile(std::min(index(s), tiles_ - 1), kLanes);

    Partials partials[kMaxTokens];
    for (int r = 0; r < kLanes; r++) {
      const T* rows[kStreams];
      UNROLL for (int s = 0; s < kStreams; s++)
        rows[s] = tiles[s].template rows<T>(s & gated, op_.inputs) +
                  size_t(std::min(r, tiles[s].count - 1)) * op_.inputs;
      for (int t = 0, pass = passes; pass > 0; pass--)
        with_constant<kTokensAtOnce>(ceil_div(op_.rows - t, pass), [&](auto count) {
          dots<count>(rows, tokens + t * vectors_, partials + t, r);
          t += count;
        });
    }
    for (int s = 0; s < kStreams && index(s) < tiles_; s += 1 + gated) {
      Vec sums[2][kMaxTokens];
      for (int side = 0; side <= gated; side++)
        for (int t = 0; t < op_.rows; t++) sums[side][t] = sum_each(partials[t][s + side]);
      finish(op_, tiles[s], 0, op_.rows, sums[0], sums[1]);
    }
  }

  template <int Tokens>
  void dots(const T* const* rows, const Vec* tokens, Partials* out, int lane) const {
    const int length = op_.inputs, stride = vectors_;
    Vec sums[kStreams][Tokens] = {};
    const auto step = [&](size_t at, int left) INLINED {
      UNROLL for (int part = 0; part < kParts; part++, tokens++)
        UNROLL for (int s = 0; s < kStreams; s++) {
          if (PFC && part == 0) __builtin_prefetch((const char*)(rows[s] + at) + PF);
          const Vec weights = words(rows[s] + at, left, part);
          UNROLL for (int t = 0; t < Tokens; t++)
            sums[s][t] = A::multiply_add(weights, tokens[t * stride], sums[s][t]);
        }
    };
    const size_t whole = length - length % kStep;
    for (size_t at = 0; at < whole; at += kStep) step(at, kStep);
    if (length % kStep) step(whole, length % kStep);
    UNROLL for (int s = 0; s < kStreams; s++)
      UNROLL for (int t = 0; t < Tokens; t++) out[t][s][lane] = sums[s][t];
  }

  static INLINE Vec words(const T* weights, int left, int part) {
    if constexpr (kParts == 2) return widen_alternate(load_raw<Bits>(weights, left), part);
    else return A::words(weights, left);
  }

  const Linear& op_;
  const int vectors_;  // in one token's words
  const int tiles_, tasks_;
};
