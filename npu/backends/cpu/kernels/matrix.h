// One packed matrix, and its product with a panel of activations.
//
// A strip is kStrip adjacent outputs, one to a lane, and a panel is up to kPanelRows rows of
// activations. The registers hold the sums of one strip and one panel. No sum ever crosses lanes or
// rows, and each runs through the inputs in order, in blocks that the matrix alone decides. So a
// row's result has the same bits whatever else is computed, and by whichever thread.
//
// A core reads memory half as fast again from four places as from one. So a strip's words are dealt
// in turn to four planes, which lie far apart, and each of which is read from start to end.
#pragma once

#include "formats.h"
#include "scratch.h"

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;
constexpr int kPanelRows = kRegisters * 3 / 4 / kStripVectors;
constexpr int kPlanes = 4;
constexpr int kStepBytes = kStripVectors * sizeof(Vec);  // a word for each of a strip's outputs

// A value for each output and each group of inputs, [strips, groups, kStrip].
struct Table {
  const char* data;
  int groups;  // 1 if all the groups have the same values
  int value_bytes;

  ptrdiff_t step() const { return groups > 1 ? kStrip * value_bytes : 0; }
  const char* at(int strip, int group) const {
    return data + ptrdiff_t(strip) * groups * kStrip * value_bytes + group * step();
  }
};

// How a W8A8 checkpoint has its activations rounded. Other matrices leave that to their format.
enum class Rounding { kByFormat, kDynamic, kStatic };

struct Format;

struct Matrix {
  const Format* format;
  const char* words;  // [kPlanes, strips, steps, kStrip]
  int outputs, steps;
  int inputs;            // with their padding, which is zero
  int group, block;      // inputs that share a scale, and a unit. A group is whole blocks.
  const int32_t* order;  // where each input is in x, or -1 for padding. Null if they are in order.
  Table scales, zeros;   // float32 or float16, and uint8
  const float* bias;  // or null
  Rounding rounding;
  float input_scale, input_offset;

  int strips() const { return ceil_div(outputs, kStrip); }
  int blocks() const { return ceil_div(inputs, block); }
};

// What a row's block of activations needs besides its words.
struct BlockScale {
  float unit, negated_sum;
};

struct Panel {
  float* words;        // [words, rows]
  BlockScale* scales;  // [blocks, rows]
  int rows;
};

using StripSums = Vec[kStripVectors];

// A run of blocks in one strip.
struct Span {
  int strip, first_block, end_block;
  // Memory and arithmetic should overlap. So at each of its steps, the product prefetches from a
  // place that begins `ahead` bytes on in each plane, and moves by `pace` bytes.
  int ahead, pace;
};

// Rounds a row to the integers of W8A8's arithmetic, and returns their unit.
inline float round_as_w8a8(const Matrix& m, Vec* row) {
  Vec largest{}, poison{};
  for (int i = 0; i < m.inputs / kLanes; i++)
    largest = vmax(largest, vabs(row[i])), poison += row[i] * 0;
  const bool dynamic = m.rounding == Rounding::kDynamic;
  const float step = dynamic ? std::max(max_lanes(largest) / 127, 0x1p-126f) : m.input_scale;
  for (int i = 0; i < m.inputs / kLanes; i++) {
    const Vec level = vmin(splat(127), vmax(splat(-128), row[i] / step + m.input_offset));
    row[i] = level + kRounder - kRounder;
  }
  return (dynamic ? step : 1) + sum_lanes(poison);  // NaN, if a value is not finite
}

// How many vectors past its end `encode` may read in a row.
constexpr int kRowMargin = 8;

// Makes `values`, which it overwrites, row `r` of the panel.
template <class W>
void encode(const Matrix& m, Vec* values, const Panel& panel, int r) {
  using A = typename W::Arithmetic;
  const bool is_rounded = m.rounding != Rounding::kByFormat;
  const float row_unit = is_rounded ? round_as_w8a8(m, values) : 1;
  for (int b = 0; W::kScaled && b < m.blocks(); b++) {
    Vec* const begin = values + b * m.block / kLanes;
    Vec* const end = values + std::min((b + 1) * m.block, m.inputs) / kLanes;
    float unit = 1;
    Vec sum{};
    if constexpr (A::kPerWord > 1) {
      Vec largest{}, squares{};
      for (Vec* v = begin; v < end; v++)
        largest = vmax(largest, vabs(*v)), squares = fmadd(*v, *v, squares);
      if (!is_rounded) unit = std::max(A::unit(largest, squares), kLeastUnit);
      for (Vec* v = begin; v < end; v++) {
        *v = fmadd(*v, splat(1 / unit), splat(kRounder));
        sum += *v - kRounder;
      }
    } else {
      for (Vec* v = begin; v < end; v++) sum += *v;
    }
    unit *= row_unit;
    panel.scales[b * panel.rows + r] = {unit, -unit * sum_lanes(sum)};
  }

  // Each turn gives the activations for kLanes words of weights, in the order of W::part.
  constexpr int kParts = W::kParts, kVectors = kParts * A::kPerWord, kBits = 32 / A::kPerWord;
  const ptrdiff_t stride = panel.rows;
  float* out = panel.words + r;
  for (int left = m.steps * kPlanes; left > 0; left -= kLanes, values += kVectors) {
    Vec v[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) v[i] = values[i];
    deinterleave<kVectors>(v);
    Bits words[kParts] = {};
    UNROLL for (int i = 0; i < kVectors; i++)
      words[i % kParts] |= ((Bits)v[i] & ~0u >> (32 - kBits)) << i / kParts * kBits;
    for (int lane = 0; lane < std::min(left, kLanes); lane++)
      UNROLL for (int part = 0; part < kParts; part++, out += stride)
        *reinterpret_cast<uint32_t*>(out) = words[part][lane];
  }
}

// Reads the scales and zeros of a strip, block by block.
class Groups {
 public:
  Groups(const Matrix& m, int strip, int block)
      : has_halves_(m.scales.value_bytes == sizeof(Float16)), blocks_(ceil_div(m.group, m.block)),
        left_(blocks_ - block % blocks_),
        scales_(m.scales.at(strip, block / blocks_)), zeros_(m.zeros.at(strip, block / blocks_)),
        scales_step_(m.scales.step()), zeros_step_(m.zeros.step()) {}

  INLINE Vec scales(int v) const {
    return has_halves_ ? load(reinterpret_cast<const Float16*>(scales_) + v * kLanes, kLanes)
                       : load(reinterpret_cast<const float*>(scales_) + v * kLanes, kLanes);
  }
  INLINE Vec zeros(int v) const {
    return load(reinterpret_cast<const uint8_t*>(zeros_) + v * kLanes, kLanes);
  }
  INLINE void next_block() {
    if (--left_) return;
    left_ = blocks_, scales_ += scales_step_, zeros_ += zeros_step_;
    prefetch(scales_, 8 * kCacheLine), prefetch(zeros_, 4 * kCacheLine);
  }

 private:
  const bool has_halves_;
  const int blocks_;  // in a group
  int left_;
  const char *scales_, *zeros_;
  const ptrdiff_t scales_step_, zeros_step_;
};

// totals[r] += the product of a span with row r of the panel.
template <class W, int Rows>
__attribute__((noinline)) void multiply_rows(const Matrix& m, const Span& span, const Panel& panel,
                                             StripSums* totals) {
  using A = typename W::Arithmetic;
  constexpr int kStepInputs = kPlanes * W::kParts * A::kPerWord;
  const ptrdiff_t plane = ptrdiff_t(m.strips()) * m.steps * kStepBytes;
  const int block_steps = W::kBlock > kStepInputs ? m.block / kStepInputs : 1;
  const int first_step = span.first_block * block_steps, drift = span.pace - kStepBytes;
  const char* words = m.words + (size_t(span.strip) * m.steps + first_step) * kStepBytes;
  const float* x = panel.words + size_t(first_step) * kPlanes * W::kParts * Rows;
  const BlockScale* x_scales = panel.scales + span.first_block * Rows;
  ptrdiff_t ahead = span.ahead;
  Groups groups(m, span.strip, span.first_block);

  for (int left = std::min(span.end_block * block_steps, m.steps) - first_step; left > 0;) {
    typename A::Sum sums[Rows][kStripVectors] = {};
    const auto multiply_word = [&](const char* at) INLINED {
      UNROLL for (int i = 0; i < kStepBytes; i += kCacheLine) prefetch(at, ahead + i);
      _Pragma("GCC unroll 2") for (int part = 0; part < W::kParts; part++, x += Rows) {
        Vec weights[kStripVectors];
        UNROLL for (int v = 0; v < kStripVectors; v++)
          weights[v] = W::part(at, kStripVectors, v, part);
        UNROLL for (int r = 0; r < Rows; r++)
          UNROLL for (int v = 0; v < kStripVectors; v++)
            A::multiply_add(weights[v], splat(x[r]), sums[r][v]);
      }
    };
    const int stop = std::max(left - block_steps, 0);
    do {
      if constexpr (A::kPerWord > 1) {
        UNROLL for (int p = 0; p < kPlanes; p++) multiply_word(words + p * plane);
      } else {  // floats are slow enough to hide a loop, which compiles sooner
        _Pragma("GCC unroll 1") for (int p = 0; p < kPlanes; p++) multiply_word(words + p * plane);
      }
      words += kStepBytes, ahead += drift, left--;
    } while (W::kBlock > kStepInputs && left > stop);

    forget(totals), forget(x_scales);
    UNROLL for (int v = 0; v < kStripVectors; v++) {
      if constexpr (W::kScaled) {
        const Vec zero = groups.zeros(v) - float{W::kLowered}, scale = groups.scales(v);
        UNROLL for (int r = 0; r < Rows; r++) {
          const Vec sum = A::to_floats(sums[r][v]) * splat(x_scales[r].unit);
          const Vec centred = fmadd(zero, splat(x_scales[r].negated_sum), sum);
          totals[r][v] = fmadd(centred, scale, totals[r][v]);
        }
      } else {
        UNROLL for (int r = 0; r < Rows; r++) totals[r][v] += sums[r][v];
      }
    }
    if constexpr (W::kScaled) x_scales += Rows, groups.next_block();
  }
}

// A format of formats.h, as a value.
struct Format {
  int weights_per_word, activations_per_word, longest_block;
  void (*encode)(const Matrix&, Vec* values, const Panel&, int row);
  void (*multiply)(const Matrix&, const Span&, const Panel&, StripSums* totals);
};

template <class W>
inline constexpr Format kFormat = {
    W::kParts * W::Arithmetic::kPerWord, W::Arithmetic::kPerWord, W::kBlock, encode<W>,
    [](const Matrix& m, const Span& span, const Panel& panel, StripSums* totals) {
      with_constant<kPanelRows>(panel.rows, [&](auto rows) {
        multiply_rows<W, rows>(m, span, panel, totals);
      });
    }};
