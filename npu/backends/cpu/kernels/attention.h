// Attention over pages read in place. A query is one head of one row, and the queries of a sequence
// that share a KV head are worked on together. Scores are in base 2.
//
// The end of a sequence's last page may hold anything. Scores there are replaced, not multiplied by
// zero, and values there are never read.
#pragma once

#include <cmath>
#include <vector>

#include "pages.h"
#include "tiles.h"

template <class A, class T>
class AttentionKernel {
 public:
  AttentionKernel(const Paged& kv, const float* qkv, float* out)
      : kv_(kv), qkv_(qkv), out_(out), dim_(kv.head_dim), group_(kv.heads / kv.kv_heads) {}

  void run(Pool& pool) const {
    const std::vector<Task> tasks = plan();
    pool.for_each(tasks.size(), [&](int i) {
      const Task& task = tasks[i];
      if (task.lone)
        with_constant<kDotTokens>(task.count, [&](auto count) { attend_few<count>(task); });
      else
        with_constant<kPanelVectors>(ceil_div(task.count, kLanes),
                                     [&](auto width) { attend_many<width>(task); });
    });
  }

 private:
  static constexpr int kKeysPerRound = 64;
  static constexpr int kMaxVectors = kMaxHeadDim / kLanes;

  // Queries first .. first + count of a KV head, numbered row * group + place in the group.
  struct Task {
    int table, kv_head, first, count;
    bool lone;  // all the queries belong to one row
  };

  std::vector<Task> plan() const {
    std::vector<Task> tasks;
    for (int begin = 0, end; begin < kv_.row_count; begin = end) {
      const int table = kv_.rows[begin].table;
      int keys = 0;
      for (end = begin; end < kv_.row_count && kv_.rows[end].table == table; end++) {
        if (kv_.rows[end].visible < 1) throw std::invalid_argument("a row sees no key");
        keys = std::max(keys, kv_.rows[end].visible);
      }
      for (int64_t key = 0; key < keys; key += kBlockSize) kv_.check(table, key);
      const bool lone = end - begin == 1;
      const int step = lone ? kDotTokens : kPanelVectors * kLanes;
      for (int head = 0; head < kv_.kv_heads; head++)
        for (int first = begin * group_; first < end * group_; first += step)
          tasks.push_back({table, head, first, std::min(step, end * group_ - first), lone});
    }
    return tasks;
  }

  // Decoding: all the scores first, with keys in lanes, and then the values.
  template <int Count>
  void attend_few(const Task& task) const {
    static thread_local Scratch scratch;
    const int keys = visible(task, 0), vectors = ceil_div(keys, kLanes);
    Vec* scores = scratch.reserve(size_t(vectors) * Count);  // [vectors][Count]
    Vec queries[Count * kMaxVectors];
    for (int q = 0; q < Count; q++) {
      Vec* query = queries + q * Dots<A, T>::vectors(dim_);
      load_queries(task, q, 1, query);
      Dots<A, T>::arrange(query, dim_);
    }
    for (int key = 0; key < keys; key += kLanes)
      score<Count>(kv_.key<T>(task.table, key, task.kv_head), std::min(kLanes, keys - key), queries,
                   upcoming(task, key), scores + key / kLanes * Count);
    float scales[Count];
    for (int q = 0; q < Count; q++) {
      Vec& last = scores[(vectors - 1) * Count + q];
      last = keep_first(keys - (vectors - 1) * kLanes, last, -INFINITY);
      Vec top = last, total{};
      for (int v = 0; v < vectors; v++) top = vmax(top, scores[v * Count + q]);
      top = splat(max_lanes(top));
      for (int v = 0; v < vectors; v++) {
        Vec& score = scores[v * Count + q];
        score = pow2(score - top);
        total += score;
      }
      scales[q] = 1 / sum_lanes(total);
    }
    constexpr int kSpan = Count * 5 < kRegisters ? 4 : 2;
    int i = 0;
    for (; i + kSpan * kLanes <= dim_; i += kSpan * kLanes)
      mix_values<Count, kSpan>(task, scores, scales, i, kLanes);
    for (; i < dim_; i += kLanes) mix_values<Count, 1>(task, scores, scales, i, dim_ - i);
  }

  // Lane k of out[q] becomes the score of key k, for k < count.
  template <int Count>
  INLINE void score(const T* keys, int count, const Vec* queries, const T* next, Vec* out) const {
    constexpr int kRows = Count * 5 < kRegisters ? 4 : 2;
    Vec partials[Count][kLanes];
    for (int first = 0; first < kLanes; first += kRows) {
      const T* rows[kRows];
      UNROLL for (int r = 0; r < kRows; r++) rows[r] = keys + std::min(first + r, count - 1) * dim_;
      Vec sums[kRows][Count] = {};
      Dots<A, T>::dots(rows, dim_, queries, intptr_t(next) - intptr_t(keys), sums);
      UNROLL for (int r = 0; r < kRows; r++)
        UNROLL for (int q = 0; q < Count; q++) partials[q][first + r] = sums[r][q];
    }
    for (int q = 0; q < Count; q++) out[q] = sum_each(partials[q]);
  }

  // Span vectors of each query's result, from element `first` on.
  template <int Count, int Span>
  INLINE void mix_values(const Task& task, const Vec* weights, const float* scales, int first,
                         int left) const {
    const int keys = visible(task, 0);
    Vec sums[Count][Span] = {};
    for (int key = 0; key < keys; key += kLanes, weights += Count) {
      const T* value = kv_.value<T>(task.table, key, task.kv_head) + first;
      const T* next = upcoming(task, ceil_div(keys, kLanes) * kLanes + key) + first;
      for (int k = 0; k < std::min(kLanes, keys - key); k++, value += dim_, next += dim_) {
        UNROLL for (int i = 0; i < Span * kLanes; i += kCacheLine / sizeof(T)) prefetch(next + i);
        UNROLL for (int s = 0; s < Span; s++) {
          const Vec v = load(value + s * kLanes, left);
          UNROLL for (int q = 0; q < Count; q++)
            sums[q][s] = fmadd(splat(weights[q][k]), v, sums[q][s]);
        }
      }
    }
    UNROLL for (int q = 0; q < Count; q++)
      UNROLL for (int s = 0; s < Span; s++)
        store(result(task, q) + first + s * kLanes, sums[q][s] * scales[q], left);
  }

  // What attend_few reads two pages after row `at`, counting its keys and then its values. Pages
  // are scattered, so the hardware cannot guess.
  const T* upcoming(const Task& task, int at) const {
    const int keys = ceil_div(visible(task, 0), kLanes) * kLanes;
    at += 2 * kBlockSize;
    if (at < keys) return kv_.key<T>(task.table, at, task.kv_head);
    return kv_.value<T>(task.table, std::min(at - keys, keys - kLanes), task.kv_head);
  }

  // Prefill and vision: an online softmax with queries in lanes, so that no step crosses lanes.
  template <int Width>
  void attend_many(const Task& task) const {
    const int padded = ceil_div(dim_, kLanes) * kLanes;
    Vec panel[kMaxHeadDim * Width], sums[kMaxHeadDim * Width], scores[kKeysPerRound * Width];
    Vec spare[kKeysPerRound * kMaxVectors], limits[Width], tops[Width], totals[Width] = {};
    int fewest = INT_MAX, most = 0;
    for (int q = 0; q < Width * kLanes; q++) {
      const int keys = visible(task, std::min(q, task.count - 1));
      limits[q / kLanes][q % kLanes] = keys;
      fewest = std::min(fewest, keys), most = std::max(most, keys);
    }
    for (int v = 0; v < Width; v++) {
      const int count = std::min(kLanes, task.count - v * kLanes);
      load_queries(task, v * kLanes, count, spare);
      interleave(spare, count, vectors_for<A>(dim_), panel + v, Width);
      tops[v] = splat(-INFINITY);
    }
    std::fill_n(sums, padded * Width, Vec{});

    for (int first = 0; first < most; first += kKeysPerRound) {
      const int keys = std::min(kKeysPerRound, most - first), words = ceil_div(keys, A::kPerWord);
      for (int k = 0; k < keys; k += kProductRows) {
        const T* rows = kv_.key<T>(task.table, first + k, task.kv_head);
        const Lookahead values(rows + kBlockSize * dim_, 0, A::kPerWord * sizeof(T));
        // Which queries fall into a narrow task depends on where their prompt was cut.
        product<A, Width, false>(as_words<A>(rows, kProductRows, dim_, dim_, spare), panel,
                                 dim_ / A::kPerWord, scores + k * Width, false, values);
      }
      for (int v = 0; v < Width; v++) {
        Vec *column = scores + v, top = tops[v], total{};
        for (int k = std::max(fewest - first, 0); k < words * A::kPerWord; k++)
          column[k * Width] = splat(first + k) < limits[v] ? column[k * Width] : splat(-INFINITY);
        for (int k = 0; k < keys; k++) top = vmax(top, column[k * Width]);
        for (int word = 0; word < words; word++)
          column[word * Width] = A::zip([&](int part) {
            const Vec weight = pow2(column[(word * A::kPerWord + part) * Width] - top);
            total += weight;
            return weight;
          });
        const Vec decay = pow2(tops[v] - top);
        for (int i = 0; i < dim_; i++) sums[i * Width + v] *= decay;
        tops[v] = top, totals[v] = fmadd(totals[v], decay, total);
      }
      zip_values(task, first, keys, spare);
      for (int i = 0; i < dim_; i += kProductRows)
        product<A, Width>({reinterpret_cast<const float*>(spare) + i, 1, padded}, scores, words,
                          sums + i * Width, true, Lookahead(spare, 0, 0));
    }

    for (int v = 0; v < Width; v++) {
      const Vec scale = 1 / totals[v];
      for (int i = 0; i < dim_; i += kLanes) {
        Vec square[kLanes];
        UNROLL for (int d = 0; d < kLanes; d++) square[d] = sums[(i + d) * Width + v] * scale;
        transpose(square);
        for (int q = v * kLanes; q < std::min((v + 1) * kLanes, task.count); q++)
          store(result(task, q) + i, square[q % kLanes], dim_ - i);
      }
    }
  }

  // Values as words along the keys: [words][head_dim, padded to whole vectors].
  void zip_values(const Task& task, int first, int keys, Vec* out) const {
    const int dim = dim_;
    for (int k = 0; k < keys; k += A::kPerWord) {
      const T* value = kv_.value<T>(task.table, first + k, task.kv_head);
      const auto put = [&](int i, int left) INLINED {
        *out++ = A::zip([&](int part) INLINED {
          return k + part < keys ? load(value + part * dim + i, left) : Vec{};
        });
      };
      int i = 0;
      _Pragma("GCC unroll 4") for (; i + kLanes <= dim; i += kLanes) put(i, kLanes);
      if (i < dim) put(i, dim - i);
    }
  }

  void load_queries(const Task& task, int first, int count, Vec* out) const {
    const float scale = kLog2E / std::sqrt(float(dim_));
    for (int q = first; q < first + count; q++, out += vectors_for<A>(dim_)) {
      const float* query = qkv_ + kv_.head_offset(row(task, q), head(task, q));
      to_words<A>(dim_, out, [&](int i) { return load(query + i, dim_ - i) * scale; });
    }
  }

  int row(const Task& task, int q) const { return (task.first + q) / group_; }
  int head(const Task& task, int q) const {
    return task.kv_head * group_ + (task.first + q) % group_;
  }
  int visible(const Task& task, int q) const { return kv_.rows[row(task, q)].visible; }
  float* result(const Task& task, int q) const {
    return out_ + (size_t(row(task, q)) * kv_.heads + head(task, q)) * dim_;
  }

  const Paged& kv_;
  const float* qkv_;
  float* out_;
  const int dim_, group_;
};
