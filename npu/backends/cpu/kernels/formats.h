// How weights are stored, and the arithmetic that multiplies them.
//
// Both operands come in 32-bit words. A word of weights holds adjacent inputs of one output, the
// first in its lowest bits, and each lane of a vector has another output. A word of activations is
// broadcast to all lanes. Where weights are narrower than activations, a word of weights is taken
// in several parts, and each part meets one word of activations.
#pragma once

#include <cmath>

#include "simd.h"

// A word of activations is one float32.
struct InFloats {
  using Sum = Vec;
  static constexpr int kPerWord = 1;

  static INLINE void multiply_add(Vec weights, Vec x, Sum& sum) { sum = fmadd(weights, x, sum); }
  static INLINE Vec to_floats(Sum sum) { return sum; }
};

// A word is two 16-bit integers. No sum exceeds the product of its two vectors' lengths, and units
// are chosen to bound those. A value is then off by about 1e-4 of its block's root mean square.
struct InShorts {
  using Sum = Bits;
  static constexpr int kPerWord = 2;
  // In units, with a margin for rounding: 32,714 * 65,514 < 2^31.
  static constexpr float kLargest = 32700, kLongestWeights = 32700, kLongestActivations = 65500;

  static INLINE void multiply_add(Vec weights, Vec x, Sum& sum) {
    add_short_products((Bits)weights, (Bits)x, sum);
  }
  static INLINE Vec to_floats(Sum sum) { return from_integers(sum); }
  static INLINE float unit(Vec largest, Vec squares) {
    return std::max(std::sqrt(sum_lanes(squares)) * (1 / kLongestActivations),
                    max_lanes(largest) * (1 / kLargest));
  }
};

// A word is four signed bytes.
struct InBytes {
  using Sum = Bits;
  static constexpr int kPerWord = 4;

  static INLINE void multiply_add(Vec weights, Vec x, Sum& sum) {
    add_byte_products((Bits)weights, (Bits)x, sum);
  }
  static INLINE Vec to_floats(Sum sum) { return from_integers(byte_product_sums(sum)); }
  static INLINE float unit(Vec largest, Vec) { return max_lanes(largest) * (1.0f / 127); }
};

// A block is a run of inputs whose activations share a unit, and whose products are summed before
// they are scaled. Its length is a multiple of kLeastBlock, and at most its format's kBlock.
constexpr int kLeastBlock = 32, kLongestBlock = 256;

// Floats as the checkpoint has them. Those of 16 bits are not paired in words, since they are
// widened a vector at a time: a strip has all its outputs' first parts, and then their second.
template <class T>
struct FloatWeights {
  using Arithmetic = InFloats;
  static constexpr int kParts = sizeof(float) / sizeof(T), kBlock = kLongestBlock;
  static constexpr bool kScaled = false;

  static INLINE Vec part(const char* words, int vectors, int v, int part) {
    return load(reinterpret_cast<const T*>(words) + (part * vectors + v) * kLanes, kLanes);
  }
};

// Integers of `Width` bits, which stand for (level - zero) * scale. Those of 16 bits are signed.
template <int Width, class A>
struct IntegerWeights {
  using Arithmetic = A;
  static constexpr int kParts = 32 / Width / A::kPerWord;
  // Bytes are coarse, so few of them share a unit. Sums of 16 bits hold 16 products of 15 and 127.
  static constexpr int kBlock = A::kPerWord < 4 ? kLongestBlock : kWideByteSums ? 64 : 32;
  static constexpr bool kScaled = true;
  // `part` lowers the levels by this, where the CPU can multiply only signed bytes.
  static constexpr int kLowered = kSignedBytes && Width == 8 && A::kPerWord == 4 ? 128 : 0;

  // Part p has the word's levels p, p + kParts and so on.
  static INLINE Vec part(const char* words, int, int v, int part) {
    constexpr uint32_t kOnes = A::kPerWord == 1 ? 1 : A::kPerWord == 2 ? 0x00010001 : 0x01010101;
    const Bits word = load_raw<Bits>(words + v * sizeof(Vec), sizeof(Vec));
    if constexpr (kParts == 1) return (Vec)(word ^ kLowered * kOnes);
    if (A::kPerWord == 2 && Width == 8 && part) return (Vec)((Shorts)word >> 8);
    const Bits levels = word >> part * Width & kOnes * ((1u << Width) - 1);
    return A::kPerWord == 1 ? from_integers(levels) : (Vec)levels;
  }
};

constexpr float kLeastUnit = 0x1p-60f;
// Adding this to a float leaves the nearest whole number in its low bits. Halves go to even.
constexpr float kRounder = 0x1.8p23f;

// Writes a row of weights as 16-bit levels, and returns their scale: NaN if a weight is not finite.
// The scale is a power of two, so all but the smallest weights stay exact.
inline float to_fixed_point(const BFloat16* row, int inputs, int16_t* levels) {
  float longest = kLeastUnit * InShorts::kLongestWeights;
  for (int first = 0; first < inputs; first += kLongestBlock) {
    Vec squares{};
    for (int i = first; i < std::min(first + kLongestBlock, inputs); i += kLanes) {
      const Vec weights = load(row + i, inputs - i);
      squares += weights * weights;
    }
    const float length = std::sqrt(sum_lanes(squares));
    longest = std::isfinite(length) ? std::max(longest, length) : NAN;
  }
  const int exponent = std::ilogb(longest / InShorts::kLongestWeights);
  const float scale = std::isnan(longest) ? NAN : std::ldexp(2.0f, exponent);
  for (int i = 0; i < inputs; i += kLanes) {
    const Vec rounded = fmadd(load(row + i, inputs - i), splat(1 / scale), splat(kRounder));
    store_raw(levels + i, low_halves((Vec)((Bits)rounded & 0xFFFF)), inputs - i);
  }
  return scale;
}
