// The arithmetics of attention, and the small matrix product that both of its halves use.
//
// Operands come in 32-bit words, and an arithmetic says what a word holds. Its `zip` makes a vector
// of words from the same lane of kPerWord vectors of floats.
#pragma once

#include "formats.h"

// A word is a float32. Narrower operands are widened, which is exact.
struct Floats : InFloats {
  static constexpr bool kFixedPoint = false;

  static INLINE Vec zip(const Vec* parts) { return parts[0]; }
};

// A word is two 16-bit integers. Each query, key and value has a unit that depends on it alone.
struct FixedPoint : InShorts {
  static constexpr bool kFixedPoint = true;

  // Each part is a level plus kRounder.
  static INLINE Vec zip(const Vec* parts) { return (Vec)zip_low_halves(parts[0], parts[1]); }
};

#if defined(__AVX512BF16__)

// A word is two bfloat16, so keys and values need no conversion. Sums stay float32.
struct Pairs : InFloats {
  static constexpr int kPerWord = 2;
  static constexpr bool kFixedPoint = false;

  static INLINE void multiply_add(Vec a, Vec b, Sum& sum) { add_bfloat16_products(a, b, sum); }
  static INLINE Vec zip(const Vec* parts) { return zip_as_bfloat16(parts[0], parts[1]); }
};
using ForBFloat16 = Pairs;

#else

using ForBFloat16 = std::conditional_t<kFastShorts, FixedPoint, Floats>;

#endif

// The fastest arithmetic that is as precise as keys and values of type T.
template <class T>
using Fastest = std::conditional_t<std::is_same_v<T, BFloat16>, ForBFloat16, Floats>;

// The left side of a product: a few rows of words.
struct WordRows {
  const Vec* words;
  int stride;

  INLINE float word(int r, ptrdiff_t k) const {
    return reinterpret_cast<const float*>(words + r * stride)[k];
  }
};

// The right side of a product, as rows of vectors in memory.
struct VectorRows {
  const Vec* vectors;
  int stride;

  template <int Width>
  INLINE void operator()(ptrdiff_t k, int first, Vec (&x)[Width]) const {
    UNROLL for (int v = 0; v < Width; v++) x[v] = vectors[k * stride + first + v];
  }
};

// What becomes of a product's sums: they replace rows of vectors, or are scaled and added to them.
struct StoreTo {
  Vec* rows;
  int stride;

  INLINE void operator()(int r, int v, Vec sum) const { rows[ptrdiff_t(r) * stride + v] = sum; }
};

struct AddTo {
  Vec* rows;
  int stride;
  const float* factors;

  INLINE void operator()(int r, int v, Vec sum) const {
    Vec& own = rows[ptrdiff_t(r) * stride + v];
    own = fmadd(sum, splat(factors[r]), own);
  }
};

// The most vectors of sums, for each of `count` rows, that the registers hold beside the operands.
constexpr int widest(int count) {
  int width = 8;
  while (count > 1 && (count + 1) * width >= kRegisters) width /= 2;
  return width;
}

// Calls finish(r, v, sum) for r < Count and first <= v < end, where end - first is even. The sum is
// of left.word(r, k) * right(k, v), in the order of k < depth.
template <class A, int Count, int Width = widest(Count), class Right, class Finish>
__attribute__((noinline)) void small_product(WordRows left, Right right, int depth, int first,
                                             int end, Finish finish) {
  for (; first + Width <= end; first += Width) {
    typename A::Sum sums[Count][Width] = {};
    ptrdiff_t k = 0;
    do {
      Vec x[Width];
      right(k, first, x);
      UNROLL for (int r = 0; r < Count; r++)
        UNROLL for (int v = 0; v < Width; v++)
          A::multiply_add(x[v], splat(left.word(r, k)), sums[r][v]);
    } while (++k < depth);
    UNROLL for (int r = 0; r < Count; r++)
      UNROLL for (int v = 0; v < Width; v++) finish(r, first + v, A::to_floats(sums[r][v]));
  }
  if constexpr (Width > 2)
    if (first < end) small_product<A, Count, 2>(left, right, depth, first, end, finish);
}
