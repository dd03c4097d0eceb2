// The two inner loops behind float projections and attention. Both read their large operand,
// weights or keys, row-major and where it lies. `A` is an arithmetic of simd.h.
//
//   dots     few tokens: lanes run along the shared dimension, and are summed at the end
//   product  many tokens: they are interleaved into a panel, one to a lane, and each word of the
//            large operand is broadcast across them
#pragma once

#include "scratch.h"

constexpr int kDotTokens = 4;     // most tokens in one call of dots
constexpr int kPanelVectors = 3;  // most vectors across a panel
constexpr int kProductRows = 8;

// Prefetches what is needed next, a little in every iteration of an inner loop, so that memory and
// arithmetic overlap.
struct Lookahead {
  uintptr_t address;
  int step;

  Lookahead(const void* from, size_t skip, int step)
      : address(uintptr_t(from) + skip), step(step) {}
  INLINE void advance(int steps = 1) {
    prefetch(reinterpret_cast<const void*>(address));
    address += steps * step;
  }
};

template <class A>
constexpr int vectors_for(int elements) { return ceil_div(elements, kLanes * A::kPerWord); }

// Writes a token as vectors of words. value(i) gives its floats from element i on.
template <class A, class F>
INLINE void to_words(int elements, Vec* out, F value) {
  for (int i = 0; i < elements; i += kLanes * A::kPerWord)
    *out++ = A::join([&](int part) { return value(i + part * kLanes); });
}

// How `dots` reads rows of T. Where bfloat16 must be widened, a vector of it goes in two parts, its
// even elements and its odd ones, and tokens are arranged to match.
template <class A, class T>
struct Dots {
  static constexpr int kParts = std::is_same_v<T, BFloat16> && A::kPerWord == 1 ? 2 : 1;
  static constexpr int kStep = kLanes * A::kPerWord * kParts;

  static int vectors(int length) { return ceil_div(length, kStep) * kParts; }

  // Arranges what `to_words` wrote, in place. The token must have space for vectors(length).
  static INLINE void arrange(Vec* token, int length) {
    for (int v = 0; kParts == 2 && v * kLanes < length; v += 2) {
      const Vec a = token[v], b = (v + 1) * kLanes < length ? token[v + 1] : Vec{};
      token[v] = alternate<0>(a, b), token[v + 1] = alternate<1>(a, b);
    }
  }

  // The lanes of sums[r][t] add up to rows[r] . tokens[t]. Meanwhile it fetches what lies
  // `ahead` bytes from each row.
  template <int Rows, int Tokens>
  static INLINE void dots(const T* const* rows, int length, const Vec* tokens, intptr_t ahead,
                          Vec (&sums)[Rows][Tokens]) {
    const int stride = vectors(length);
    const auto step = [&](size_t at, int left) INLINED {
      UNROLL for (int part = 0; part < kParts; part++, tokens++)
        UNROLL for (int r = 0; r < Rows; r++) {
          if (!part) prefetch(rows[r] + at, ahead);
          const Vec row = words(rows[r] + at, left, part);
          UNROLL for (int t = 0; t < Tokens; t++)
            sums[r][t] = A::multiply_add(row, tokens[t * stride], sums[r][t]);
        }
    };
    const size_t whole = length - length % kStep;
    for (size_t at = 0; at < whole; at += kStep) step(at, kStep);
    if (length % kStep) step(whole, length % kStep);
  }

  static INLINE Vec words(const T* row, int left, int part) {
    if constexpr (kParts == 2) return widen_alternate(load_raw<Bits>(row, left), part);
    else return A::words(row, left);
  }
};

// Turns up to kLanes tokens of `vectors` vectors each into one column of a panel `width` vectors
// wide: word k of token t goes to lane t of column[k * width].
inline void interleave(const Vec* tokens, int count, int vectors, Vec* column, int width) {
  for (int v = 0; v < vectors; v++) {
    Vec square[kLanes];
    UNROLL for (int t = 0; t < kLanes; t++) square[t] = t < count ? tokens[t * vectors + v] : Vec{};
    transpose(square);
    UNROLL for (int k = 0; k < kLanes; k++) column[(v * kLanes + k) * width] = square[k];
  }
}

// Word k of row r is at data[r * row_stride + k * word_stride].
struct Words {
  const float* data;
  ptrdiff_t row_stride, word_stride;
};

// The first `length` elements of kProductRows rows, of which only `count` exist. They are read in
// place if they are words already, and otherwise widened into `spare`.
template <class A, class T>
INLINE Words as_words(const T* rows, int count, int stride, int length, Vec* spare) {
  if (std::is_same_v<T, typename A::Element> && count >= kProductRows)
    return {reinterpret_cast<const float*>(rows), stride / A::kPerWord, 1};
  constexpr int kStep = kLanes * A::kPerWord;
  const int vectors = vectors_for<A>(length);
  for (int r = 0; r < kProductRows; r++) {
    const T* row = rows + size_t(std::min(r, count - 1)) * stride;
    Vec* out = spare + r * vectors;
    _Pragma("GCC unroll 4") for (int v = 0; v < length / kStep; v++)
      out[v] = A::words(row + v * kStep, kStep);
    if (length % kStep) out[vectors - 1] = A::words(row + (vectors - 1) * kStep, length % kStep);
  }
  return {reinterpret_cast<const float*>(spare), vectors * kLanes, 1};
}

// `product` for a panel one vector wide, where a broadcast for each multiplication would be the
// bottleneck. It broadcasts two words at once, and gives each token two lanes.
template <class A>
INLINE void narrow_product(Words rows, const Vec* panel, int words, Vec* out, Lookahead ahead) {
  Vec low[kProductRows] = {}, high[kProductRows] = {};
  const float* word = rows.data;
  for (const Vec* x = panel; x < panel + words; x += 2, word += 2) {
    ahead.advance(2 * kProductRows);
    const Vec x_low = A::template mingle<0>(x[0], x[1]), x_high = A::template mingle<1>(x[0], x[1]);
    UNROLL for (int r = 0; r < kProductRows; r++) {
      const Vec broadcast = A::splat_two(word + r * rows.row_stride);
      low[r] = A::multiply_add(broadcast, x_low, low[r]);
      high[r] = A::multiply_add(broadcast, x_high, high[r]);
    }
  }
  UNROLL for (int r = 0; r < kProductRows; r++)
    out[r] = alternate<0>(low[r], high[r]) + alternate<1>(low[r], high[r]);
}

// out[r * Width + v] = (or +=) the sum over k < words of rows[r][k] * panel[k * Width + v], for
// kProductRows rows. `ahead` advances once for each word of `rows`. The order of a sum is the same
// at every Width, unless it MayReorder.
template <class A, int Width, bool MayReorder = true>
void product(Words rows, const Vec* panel, int words, Vec* out, bool add, Lookahead ahead) {
  if constexpr (MayReorder && Width == 1 && A::kPerWord == 2) {
    if (!add && rows.word_stride == 1 && words % 2 == 0)
      return narrow_product<A>(rows, panel, words, out, ahead);
  }
  constexpr int kRows = (kProductRows + 1) * Width < kRegisters ? kProductRows : kProductRows / 2;
  for (int first = 0; first < kProductRows; first += kRows, out += kRows * Width) {
    Vec sums[kRows * Width];
    UNROLL for (int i = 0; i < kRows * Width; i++) sums[i] = add ? out[i] : Vec{};
    const float* word = rows.data + first * rows.row_stride;
    for (const Vec* x = panel; x < panel + words * Width; x += Width, word += rows.word_stride) {
      ahead.advance(kRows);
      UNROLL for (int r = 0; r < kRows; r++) {
        const Vec broadcast = splat(word[r * rows.row_stride]);
        UNROLL for (int v = 0; v < Width; v++)
          sums[r * Width + v] = A::multiply_add(broadcast, x[v], sums[r * Width + v]);
      }
    }
    UNROLL for (int i = 0; i < kRows * Width; i++) out[i] = sums[i];
  }
}
