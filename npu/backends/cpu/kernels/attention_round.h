// A round is up to kRound consecutive keys of one KV head, with their values. This file reads them
// from their pages, as the words of an arithmetic.
#pragma once

#include "attention_arithmetic.h"
#include "pages.h"

constexpr int kRound = 64, kRoundVectors = kRound / kLanes, kRoundPages = kRound / kBlockSize;

// In fixed point, no value exceeds 2^kValueBits units and no weight 2^kWeightBits. The largest
// bfloat16 below a power of two is 255/256 of it, so a round's sum stays below 2^31.
constexpr int kValueBits = 12, kWeightBits = 13;
static_assert(kRound <= 1 << (31 - kValueBits - kWeightBits));

// Prefetches the pages of a round, side by side, a little in each turn of an inner loop. Pages are
// scattered, so the hardware cannot guess them.
struct Lookahead {
  const void* pages[kRoundPages];
  int done, page_bytes;

  INLINE void advance() {
    if (done >= page_bytes) return;
    UNROLL for (const void* page : pages) prefetch(page, done);
    done += kCacheLine;
  }
};

template <class A, class T>
struct Round {
  // bfloat16 is read in pairs. So two vectors of values have the even and then the odd elements.
  static constexpr bool kReadsPairs = std::is_same_v<T, BFloat16>;

  const T* pages[kRoundPages];
  int first, keys, dim;
  Lookahead ahead;  // for the next round
  // In fixed point, by key. A value's unit is a power of two, and these are its log2 and inverse.
  // A key's unit, or a value's log2, is NaN where that key or value is not finite.
  Vec key_units[kRoundVectors], value_logs[kRoundVectors], value_inverses[kRoundVectors];

  INLINE const T* key(unsigned k) const { return pages[k / kBlockSize] + k % kBlockSize * dim; }
  INLINE const T* value(unsigned k) const { return key(k) + kBlockSize * dim; }

  // The end of a sequence's last page may hold anything. So a short round reads a copy of that
  // page, in which zeros follow the keys and the values. The copy stands for missing pages too.
  void pad(T* copy) {
    const int last = (keys - 1) / kBlockSize, half = kBlockSize * dim;
    const int used = (keys - last * kBlockSize) * dim;
    for (int at : {0, half}) {
      std::memcpy(copy + at, pages[last] + at, used * sizeof(T));
      std::memset(copy + at + used, 0, (half - used) * sizeof(T));
    }
    std::fill(pages + last, pages + kRoundPages, copy);
  }

  static int key_vectors(int keys) { return 2 * ceil_div(keys, 2 * kLanes); }

  // Keys in lanes: [words along a head][kRoundVectors]. `out` has room for whole squares of them.
  void load_keys(Vec* out) {
    // bfloat16 is transposed in pairs, which halves the shuffles, and widened afterwards.
    constexpr int kAtOnce = kReadsPairs ? 2 : 1, kParts = kAtOnce / A::kPerWord;
    const int dim = this->dim;
    for (int k = 0, v = 0; v < key_vectors(keys); k += kLanes, v++) {
      const T* const own = key(k);
      Vec squares[4] = {};
      const auto put = [&](int i, int left) INLINED {
        ahead.advance();
        Vec square[kLanes];
        const T* key = own + i;
        UNROLL for (int lane = 0; lane < kLanes; lane++, key += dim)
          square[lane] = kAtOnce == 2 ? load_raw<Vec>(key, left) : load(key, left);
        transpose(square);
        Vec* column = out + i / A::kPerWord * kRoundVectors + v;
        UNROLL for (int w = 0; w < kLanes; w++) {
          UNROLL for (int part = 0; part < kParts; part++, column += kRoundVectors)
            *column = kParts == 2 ? widen_alternate((Bits)square[w], part) : square[w];
          // Read as a float, a pair is its second half, or at most 1% longer.
          const Vec even = widen_alternate((Bits)square[w], 0);
          if constexpr (A::kFixedPoint)
            squares[w % 4] = fmadd(even, even, fmadd(square[w], square[w], squares[w % 4]));
        }
      };
      int i = 0;
      for (; i + kAtOnce * kLanes <= dim; i += kAtOnce * kLanes) put(i, kAtOnce * kLanes);
      if (i < dim) put(i, dim - i);
      if constexpr (A::kFixedPoint) {
        const Vec length = vsqrt(squares[0] + squares[1] + (squares[2] + squares[3]));
        key_units[v] = vmax(splat(kLeastUnit), length * (1 / A::kLongestWeights)) + length * 0;
      }
    }
    if constexpr (A::kFixedPoint) round_keys(out);
  }

  // Finds each value's unit, from the exponent of its largest element.
  void measure_values() {
    constexpr uint32_t kLeastExponent = 127 - 40;  // which keeps a sum of inverses finite
    const auto larger = [](auto a, auto b) INLINED { return a > b ? a : b; };
    const int dim = this->dim;
    for (int k = 0, v = 0; k < keys; k += kLanes, v++) {
      const T* const own = value(k);
      Shorts largest[kLanes] = {};
      const auto take = [&](int i, int left) INLINED {
        const T* value = own + i;
        UNROLL for (int lane = 0; lane < kLanes; lane++, value += dim)
          largest[lane] = larger(largest[lane], load_raw<Shorts>(value, left) & 0x7FFF);
      };
      int i = 0;
      for (; i + 2 * kLanes <= dim; i += 2 * kLanes) take(i, 2 * kLanes);
      if (i < dim) take(i, dim - i);
      UNROLL for (int n = 2; n <= kLanes; n *= 2)
        UNROLL for (int j = 0; j < kLanes / n; j++) {
          const Vec a = (Vec)largest[2 * j], b = (Vec)largest[2 * j + 1];
          largest[j] = larger((Shorts)alternate_in_round<0>(n, a, b),
                              (Shorts)alternate_in_round<1>(n, a, b));
        }
      const Bits pairs = (Bits)largest[0];
      const Bits exponent = larger(larger(pairs, pairs << 16) >> 23, Bits{} + kLeastExponent);
      value_logs[v] = exponent == 255 ? splat(NAN) : from_integers(exponent - 126 - kValueBits);
      value_inverses[v] = (Vec)((127 + 126 + kValueBits - exponent) << 23);
    }
  }

  // The parts of a word of values are kLanes keys apart, so that weights are zipped lane by lane.
  static int value_words(int keys) {
    constexpr int kSpan = A::kPerWord * kLanes;
    return keys / kSpan * kLanes + std::min(keys % kSpan, kLanes);
  }

  // Word k of the values, along a head.
  struct ValueWords {
    const T* rows[A::kPerWord];
    Vec inverses[A::kPerWord];

    INLINE ValueWords(Round& round, unsigned k) {
      round.ahead.advance();
      UNROLL for (int part = 0; part < A::kPerWord; part++) {
        const unsigned key = (k / kLanes * A::kPerWord + part) * kLanes + k % kLanes;
        const bool shares_page = part && kLanes < kBlockSize;
        rows[part] = shares_page ? rows[0] + kLanes * round.dim : round.value(key);
        inverses[part] = splat(reinterpret_cast<const float*>(round.value_inverses)[key]);
      }
    }

    // Two vectors, from element i on.
    INLINE void read(ptrdiff_t i, int left, Vec* out) const {
      UNROLL for (int v = 0; v < 2; v++) {
        Vec parts[A::kPerWord];
        UNROLL for (int p = 0; p < A::kPerWord; p++) {
          parts[p] = kReadsPairs ? widen_alternate(load_raw<Bits>(rows[p] + i, left), v)
                                 : load(rows[p] + i + v * kLanes, left - v * kLanes);
          if (A::kFixedPoint) parts[p] = fmadd(parts[p], inverses[p], splat(kRounder));
        }
        out[v] = A::zip(parts);
      }
    }
  };

  // The right side of a product that reads the values where they lie, in whole pairs of vectors.
  struct ValuesInPlace {
    Round& round;

    template <int Width>
    INLINE void operator()(int k, int first, Vec (&x)[Width]) const {
      const ValueWords words(round, k);
      UNROLL for (int v = 0; v < Width; v += 2)
        words.read((ptrdiff_t{first} + v) * kLanes, 2 * kLanes, x + v);
    }
  };

  // For queries that are many enough to share the cost: [words along the keys][vectors in a head].
  void load_values(Vec* out) {
    const int dim = this->dim;
    for (int k = 0, end = value_words(keys); k < end; k++) {
      const ValueWords words(*this, k);
      int i = 0;
      for (; i + 2 * kLanes <= dim; i += 2 * kLanes, out += 2) words.read(i, 2 * kLanes, out);
      if (i < dim) words.read(i, dim - i, out), out += 2;
    }
  }

 private:
  // Turns pairs of bfloat16 into pairs of levels.
  void round_keys(Vec* words) {
    for (int v = 0, end = key_vectors(keys), depth = dim / 2; v < end; v++) {
      const Vec inverse = 1 / key_units[v];
      Vec* word = words + v;
      _Pragma("GCC unroll 4") for (int w = 0; w < depth; w++, word += kRoundVectors) {
        Vec parts[2];
        UNROLL for (int part = 0; part < 2; part++)
          parts[part] = fmadd(widen_alternate((Bits)*word, part), inverse, splat(kRounder));
        *word = A::zip(parts);
      }
    }
  }
};
