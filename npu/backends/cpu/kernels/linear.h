// out = (or +=) activation(norm(x) @ weights^T + bias), for any number of rows and any format.
//
// The threads first encode the rows as panels (matrix.h). Then each task takes a few strips and a
// batch of panels. It goes through a strip one span at a time, which stays in L1 while every panel
// of the batch meets it, and meanwhile the next span arrives from memory.
#pragma once

#include <numeric>
#include <vector>

#include "matrix.h"
#include "pool.h"

enum class Activation { kNone, kGelu, kSwiglu };

struct Linear {
  // Their outputs lie side by side, except under SwiGLU, where they are gate and up.
  std::vector<Matrix> matrices;
  // For each matrix, the first one that takes its activations in the same encoding.
  std::vector<int> encoded_by;
  int inputs, outputs;
  const float* norm_weight;  // null for no norm
  const float* norm_bias;    // or null
  bool norm_centres;         // LayerNorm does, and RMSNorm does not
  float norm_eps;
  Activation activation;
  bool residual;

  bool gated() const { return activation == Activation::kSwiglu; }
};

// A Linear applied to some rows.
struct Product {
  const Linear* linear;
  const float* x;
  float* out;
  int rows;
  const int32_t* picks = nullptr;  // the row of `x` for each row of `out`, if not the same one
};

// Fills `vectors` vectors with the norm of a row, and then zeros.
inline void normalize(const Linear& op, const float* x, Vec* out, int vectors) {
  const int n = op.inputs;
  const float *weight = op.norm_weight, *bias = op.norm_bias;
  for (int v = 0; v < vectors; v++) out[v] = load(x + v * kLanes, n - v * kLanes);
  if (!weight) return;
  Vec sum{}, squares{};
  for (int i = 0; op.norm_centres && i < n; i += kLanes) sum += out[i / kLanes];
  const float mean = sum_lanes(sum) / n;
  for (int i = 0; i < n; i += kLanes) {
    const Vec centred = keep_first(n - i, out[i / kLanes] - mean, 0);
    squares += centred * centred;
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / n + op.norm_eps);
  for (int i = 0; i < n; i += kLanes)
    out[i / kLanes] = fmadd((out[i / kLanes] - mean) * scale, load(weight + i, n - i),
                            bias ? load(bias + i, n - i) : Vec{});
}

// The rows of a Product, as one matrix takes them.
class Encoded {
 public:
  Encoded(const Product& product, const Matrix& matrix)
      : panels(product.rows, kPanelRows), product_(&product), matrix_(&matrix),
        row_words_(matrix.inputs / matrix.format->activations_per_word),
        row_floats_(row_words_ + matrix.blocks() * sizeof(BlockScale) / sizeof(float)) {}

  size_t floats() const { return product_->rows * row_floats_; }

  Panel panel(int index) const {
    float* words = memory + panels.first(index) * row_floats_;
    const int rows = panels.size(index);
    return {words, reinterpret_cast<BlockScale*>(words + rows * row_words_), rows};
  }

  void encode(int index) const {
    static thread_local Scratch scratch;
    const Linear& op = *product_->linear;
    const Matrix& m = *matrix_;
    const int vectors = std::max(ceil_div(op.inputs, kLanes), m.inputs / kLanes);
    Vec *values = scratch.reserve(2 * vectors + kRowMargin), *ordered = values + vectors;
    const Panel own = panel(index);
    for (int r = 0, row = panels.first(index); r < own.rows; r++, row++) {
      const size_t source = product_->picks ? product_->picks[row] : row;
      normalize(op, product_->x + source * op.inputs, values, vectors);
      const float* from = reinterpret_cast<float*>(values);
      for (int i = 0; m.order && i < m.inputs; i++)
        reinterpret_cast<float*>(ordered)[i] = m.order[i] < 0 ? 0 : from[m.order[i]];
      m.format->encode(m, m.order ? ordered : values, own, r);
    }
  }

  EvenParts panels;
  float* memory = nullptr;

 private:
  const Product* product_;
  const Matrix* matrix_;
  size_t row_words_, row_floats_;
};

// A few strips of one matrix, or under SwiGLU of both, times a batch of panels.
class StripsTask {
 public:
  static constexpr int kBatchRows = 96, kStrips = 64 / kStrip;

  // `encoded` is for the Product's first matrix, and `column` is where this one's outputs begin.
  StripsTask(const Product& product, const Encoded* encoded, int matrix, int column)
      : product_(&product), encoded_(encoded), matrix_(matrix), column_(column),
        batches_(encoded->panels.count, kBatchRows / kPanelRows),
        strips_(product.linear->matrices[matrix].strips()) {}

  int count() const { return batches_.count * ceil_div(strips_, kStrips); }

  void run(int index) const {
    const int batch = index / ceil_div(strips_, kStrips);
    const int first_strip = index % ceil_div(strips_, kStrips) * kStrips;
    const int first = batches_.first(batch), end = batches_.first(batch + 1);
    const int first_row = encoded_->panels.first(first);
    const int rows = encoded_->panels.first(end) - first_row;
    const Linear& op = *product_->linear;
    for (int strip = first_strip; strip < std::min(first_strip + kStrips, strips_); strip++) {
      float* out = product_->out + size_t(first_row) * op.outputs + column_ + strip * kStrip;
      for (int r = 0; r < rows; r++)
        UNROLL for (int i = 0; i < kStrip; i += kCacheLine / sizeof(float))
          prefetch_to_write(out + size_t(r) * op.outputs + i);
      StripSums totals[2][kBatchRows];
      for (int side = 0; side <= op.gated(); side++)
        multiply(matrix_ + side, strip, first, end, rows, totals[side]);
      finish(std::min(kStrip, op.matrices[matrix_].outputs - strip * kStrip), rows, totals, out);
    }
  }

 private:
  static constexpr int kSpanBytes = 16 << 10;  // half of a small L1
  // How far ahead a lone panel prefetches. At the distance that suits a Zen 3, a Zen 5 takes a
  // quarter longer for eight rows.
  static constexpr int kNearBytes = kLanes == 16 ? 3072 : 512;

  void multiply(int matrix, int strip, int first, int end, int rows, StripSums* totals) const {
    const Matrix& m = product_->linear->matrices[matrix];
    const Encoded& x = encoded_[product_->linear->encoded_by[matrix]];
    for (int v = 0, at = strip * kStrip; v < kStripVectors; v++, at += kLanes) {
      const Vec bias = m.bias ? load(m.bias + at, m.outputs - at) : Vec{};
      for (int r = 0; r < rows; r++) totals[r][v] = bias;
    }
    const int panels = end - first, blocks = m.blocks();
    if (panels == 1)
      return m.format->multiply(m, {strip, 0, blocks, kNearBytes, kStepBytes}, x.panel(first),
                                totals);
    const int block_bytes = m.block / m.format->weights_per_word * kStepBytes;
    const EvenParts spans(blocks, std::max(kSpanBytes / block_bytes, 1));
    for (int s = 0; s < spans.count; s++) {
      // Each panel prefetches its share of the next span.
      const int bytes = spans.size(s) * block_bytes / kPlanes;
      Span span{strip, spans.first(s), spans.first(s + 1), bytes, ceil_div(kStepBytes, panels)};
      StripSums* own = totals;
      for (int p = first; p < end; p++, span.ahead += bytes / panels) {
        const Panel panel = x.panel(p);
        m.format->multiply(m, span, panel, own);
        own += panel.rows;
      }
    }
  }

  void finish(int outputs, int rows, const StripSums (*totals)[kBatchRows], float* out) const {
    const Activation activation = product_->linear->activation;
    const bool residual = product_->linear->residual;
    const size_t stride = product_->linear->outputs;
    for (int r = 0; r < rows; r++, out += stride)
      for (int v = 0, at = 0; at < outputs; v++, at += kLanes) {
        Vec y = totals[0][r][v];
        if (activation == Activation::kSwiglu) y = times_sigmoid(y * totals[1][r][v], y);
        // GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
        if (activation == Activation::kGelu)
          y = times_sigmoid(y, y * fmadd(y * y, splat(0.07135482f), splat(1.59576912f)));
        store(out + at, residual ? y + load(out + at, outputs - at) : y, outputs - at);
      }
  }

  const Product* product_;
  const Encoded* encoded_;
  int matrix_, column_;
  EvenParts batches_;  // of panels
  int strips_;
};

// Calls task(i, j) for each j < counts[i], in one round of the pool.
template <class F>
void for_each_of_each(Pool& pool, std::vector<int> counts, const F& task) {
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  pool.for_each(counts.empty() ? 0 : counts.back(), [&](int index) {
    const int i = std::upper_bound(counts.begin(), counts.end(), index) - counts.begin();
    task(i, index - (i ? counts[i - 1] : 0));
  });
}

// Computes all the products, such as those of a layer's experts, in two rounds of the pool.
inline void multiply(Pool& pool, const std::vector<Product>& products) {
  static thread_local Scratch scratch;
  std::vector<Encoded> encoded;
  std::vector<StripsTask> tasks;
  std::vector<int> panel_counts, task_counts;
  size_t floats = 0, matrices = 0;
  for (const Product& product : products) matrices += product.linear->matrices.size();
  encoded.reserve(matrices);  // the tasks point into it
  for (const Product& product : products) {
    const Linear& op = *product.linear;
    for (int i = 0, column = 0; product.rows && i < int(op.matrices.size()); i++) {
      const Encoded& own = encoded.emplace_back(product, op.matrices[i]);
      panel_counts.push_back(op.encoded_by[i] == i ? own.panels.count : 0);
      floats += op.encoded_by[i] == i ? own.floats() : 0;
      if (op.gated() && i) continue;
      task_counts.push_back(tasks.emplace_back(product, &own - i, i, column).count());
      column += op.matrices[i].outputs;
    }
  }
  float* memory = reinterpret_cast<float*>(scratch.reserve(floats / kLanes + 1));
  for (size_t i = 0; i < encoded.size(); i++)
    if (panel_counts[i]) encoded[i].memory = std::exchange(memory, memory + encoded[i].floats());
  for_each_of_each(pool, std::move(panel_counts), [&](int i, int j) { encoded[i].encode(j); });
  for_each_of_each(pool, std::move(task_counts), [&](int i, int j) { tasks[i].run(j); });
}
