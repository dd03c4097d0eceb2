// Products in 16-bit fixed point, of which an instruction does twice as many as of floats.
//
// A word holds two values, and a band of up to kBand inputs is summed in 32 bits. That cannot
// overflow, since no sum exceeds the product of its two vectors' lengths, and units are chosen to
// bound those. A value is then off by about 1e-4 of its band's root mean square.
#pragma once

#include <cmath>

#include "simd.h"

constexpr int kBand = 768;
constexpr int kFixedStep = 2 * kLanes;  // values in a vector
// In units, with a margin for rounding: 32,714 * 65,514 < 2^31.
constexpr float kLargestValue = 32700, kLongestWeights = 32700, kLongestToken = 65500;
constexpr float kLeastUnit = 0x1p-60f;

// Adding this many units to a float leaves the nearest whole number of them in its low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Bits to_pairs(Vec evens, Vec odds) { return blend_halves((Bits)evens, (Bits)odds << 16); }

// Writes `count` floats as whole vectors of pairs, and returns their unit: NaN if one of them is.
inline float to_fixed(const float* values, int count, Bits* out) {
  Vec squares{}, top{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load(values + i, count - i);
    squares = fmadd(v, v, squares), top = vmax(v * v, top);
  }
  const float unit = std::max({std::sqrt(sum_lanes(squares)) / kLongestToken,
                               std::sqrt(max_lanes(top)) / kLargestValue, kLeastUnit});
  const Vec scale = splat(1 / unit), rounder = splat(kRounder);
  for (int i = 0; i < count; i += kFixedStep) {
    const Vec a = fmadd(load(values + i, count - i), scale, rounder);
    const Vec b = fmadd(load(values + i + kLanes, count - i - kLanes), scale, rounder);
    *out++ = to_pairs(alternate<0>(a, b), alternate<1>(a, b));
  }
  return unit;
}

// How many inputs go to a band, so that all of a row's bands are about alike.
constexpr int band_length(int inputs) {
  return ceil_div(ceil_div(inputs, ceil_div(inputs, kBand)), kFixedStep) * kFixedStep;
}

// The unit for a row of weights. It is a power of two, so that all but the smallest stay exact.
inline float unit_of_row(const BFloat16* row, int inputs) {
  float longest = kLeastUnit * kLongestWeights;
  for (int first = 0, band = band_length(inputs); first < inputs; first += band) {
    Vec squares[2] = {};
    for (int i = first; i < std::min(first + band, inputs); i += kFixedStep)
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const Vec v = widen_alternate(load_raw<Bits>(row + i, inputs - i), odd);
        squares[odd] = fmadd(v, v, squares[odd]);
      }
    const float length = std::sqrt(sum_lanes(squares[0] + squares[1]));
    if (!std::isfinite(length)) return NAN;
    longest = std::max(longest, length);
  }
  return std::ldexp(2.0f, std::ilogb(longest / kLongestWeights));
}
