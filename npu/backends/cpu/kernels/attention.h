// Attention over the pages, with an online softmax in base 2. A query is one head of one row, and a
// task has queries of one sequence that share a KV head. `A` is an arithmetic of simd.h.
//
// Prompts and decoding do the same sums, so a query's result has the same bits in any task. Keys
// come in rounds that begin at fixed positions, and no sum crosses queries. A key that a query
// cannot see has a weight of exactly zero, which leaves every sum as it was.
//
// The end of a sequence's last page may hold anything, and is never read.
#pragma once

#include <cmath>
#include <vector>

#include "pages.h"
#include "scratch.h"

constexpr int kRound = 64, kRoundVectors = kRound / kLanes, kRoundPages = kRound / kBlockSize;
constexpr int kTileQueries = 6;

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

// A few rows of words, and the rows of vectors that get their results.
struct QueryRows {
  const Vec* words;
  Vec* sums;
  int words_stride, sums_stride;

  INLINE float word(int r, int k) const {
    return reinterpret_cast<const float*>(words + r * words_stride)[k];
  }
  INLINE Vec& sum(int r, int v) const { return sums[r * sums_stride + v]; }
};

// rows.sum(r, v) += the sum over k < depth of rows.word(r, k) * right(k, v), in the order of k, for
// r < Count and first <= v < end. It takes as many vectors at a time as the registers hold.
template <class A, int Count, int Width = 8, class Right>
void add_product(QueryRows rows, int depth, int first, int end, Right right) {
  if constexpr (Count == 1 || (Count + 1) * Width < kRegisters)
    for (; first + Width <= end; first += Width) {
      Vec sums[Count][Width];
      UNROLL for (int r = 0; r < Count; r++)
        UNROLL for (int v = 0; v < Width; v++) sums[r][v] = rows.sum(r, first + v);
      for (int k = 0; k < depth; k++) {
        Vec x[Width];
        right(k, first, x);
        UNROLL for (int r = 0; r < Count; r++)
          UNROLL for (int v = 0; v < Width; v++)
            sums[r][v] = A::multiply_add(splat(rows.word(r, k)), x[v], sums[r][v]);
      }
      UNROLL for (int r = 0; r < Count; r++)
        UNROLL for (int v = 0; v < Width; v++) rows.sum(r, first + v) = sums[r][v];
    }
  if constexpr (Width > 1)
    if (first < end) add_product<A, Count, Width / 2>(rows, depth, first, end, right);
}

// The right side of a product, as rows of vectors in memory.
struct VectorRows {
  const Vec* vectors;
  int stride;

  template <int Width>
  INLINE void operator()(int k, int first, Vec (&x)[Width]) const {
    UNROLL for (int v = 0; v < Width; v++) x[v] = vectors[k * stride + first + v];
  }
};

template <class A, class T>
class AttentionKernel {
 public:
  AttentionKernel(const Paged& kv, const float* qkv, float* out)
      : kv_(kv), qkv_(qkv), out_(out), dim_(kv.head_dim), group_(kv.heads / kv.kv_heads),
        vectors_(ceil_div(dim_, kLanes)) {}

  void run(Pool& pool) const {
    const std::vector<Task> tasks = plan();
    const int count = tasks.size();
    pool.for_each(count, [&](int i) { attend(tasks[i], tasks[std::min(i + 1, count - 1)]); });
  }

 private:
  static constexpr int kTaskQueries = 96;

  // Queries first .. first + count of a KV head, numbered row * group + place in the group.
  struct Task {
    int table, kv_head, first, count;
    int keys;  // the most that one of them sees
  };

  struct Round {
    const T* pages[kRoundPages];
    int first, keys;
  };

  // A query's softmax so far: its highest score, and by lanes the sum of its weights.
  struct Softmax {
    Vec total;
    float top;
    int visible;
  };

  std::vector<Task> plan() const {
    std::vector<Task> tasks;
    for (int begin = 0, end; begin < kv_.row_count; begin = end) {
      const int table = kv_.rows[begin].table;
      for (end = begin; end < kv_.row_count && kv_.rows[end].table == table; end++)
        if (kv_.rows[end].visible < 1) throw std::invalid_argument("a row sees no key");
      for (int64_t key = 0, keys = most_visible(begin, end); key < keys; key += kBlockSize)
        kv_.check(table, key);
      const EvenParts parts((end - begin) * group_, kTaskQueries);
      for (int head = 0; head < kv_.kv_heads; head++)
        for (int part = 0; part < parts.count; part++) {
          const int first = begin * group_ + parts.first(part), count = parts.size(part);
          const int keys = most_visible(first / group_, ceil_div(first + count, group_));
          tasks.push_back({table, head, first, count, keys});
        }
    }
    return tasks;
  }

  int most_visible(int first_row, int end_row) const {
    int most = 0;
    for (int r = first_row; r < end_row; r++) most = std::max(most, kv_.rows[r].visible);
    return most;
  }

  // A task's working memory.
  struct Work {
    Vec *queries, *sums;  // [queries][vectors_]
    Vec* scores;          // [queries][kRoundVectors]
    Vec* tile;            // a round's keys, and later its values
    Softmax softmax[kTaskQueries];
  };

  // `following` is the task that this thread will probably take next.
  void attend(const Task& task, const Task& following) const {
    static thread_local Scratch scratch;
    const int size = task.count * vectors_, scores = task.count * kRoundVectors;
    Work work;
    work.queries = scratch.reserve(2 * size + scores + kRound * (vectors_ + 1));
    work.sums = work.queries + size, work.scores = work.sums + size;
    work.tile = work.scores + scores;
    std::fill_n(work.sums, size, Vec{});
    for (int q = 0; q < task.count; q++) {
      load_query(task, q, work.queries + q * vectors_);
      work.softmax[q] = {Vec{}, -INFINITY, kv_.rows[row(task, q)].visible};
    }
    for (int first = 0; first < task.keys; first += kRound) {
      Lookahead ahead = after(first + kRound, task, following);
      attend_round(round_of(task, first), task.count, ahead, work);
    }
    for (int q = 0; q < task.count; q++) {
      const float scale = 1 / sum_lanes(work.softmax[q].total);
      float* out = out_ + (size_t(row(task, q)) * kv_.heads + head(task, q)) * dim_;
      for (int v = 0; v < vectors_; v++)
        store(out + v * kLanes, work.sums[q * vectors_ + v] * scale, dim_ - v * kLanes);
    }
  }

  void attend_round(const Round& round, int queries, Lookahead& ahead, Work& work) const {
    // Calls f(first query, queries, keys) for each few queries that see some of the round.
    const auto for_each_few = [&](auto f) {
      for (int q = 0; q < queries; q += kTileQueries) {
        const int count = std::min(kTileQueries, queries - q);
        int keys = 0;
        for (int i = q; i < q + count; i++)
          keys = std::max(keys, std::min(work.softmax[i].visible - round.first, kRound));
        if (keys) with_constant<kTileQueries>(count, [&](auto n) { f(q, n, keys); });
      }
    };
    load_keys(round, ahead, work.tile);
    for_each_few([&](int q, auto count, int keys) {
      Vec* scores = work.scores + q * kRoundVectors;
      std::fill_n(scores, count * kRoundVectors, Vec{});
      add_product<A, count>({work.queries + q * vectors_, scores, vectors_, kRoundVectors},
                            dim_ / A::kPerWord, 0, ceil_div(keys, kLanes),
                            VectorRows{work.tile, kRoundVectors});
      for (int i = q; i < q + count; i++, scores += kRoundVectors)
        weigh(work.softmax[i], round.first, scores, work.sums + i * vectors_);
    });
    const Values values{round, ahead, dim_};
    const bool in_place = queries <= kTileQueries && dim_ % kLanes == 0;
    if (!in_place) values.copy_to(work.tile);
    for_each_few([&](int q, auto count, int keys) {
      const QueryRows rows{work.scores + q * kRoundVectors, work.sums + q * vectors_, kRoundVectors,
                           vectors_};
      const int depth = ceil_div(keys, A::kPerWord);
      if (in_place) add_product<A, count>(rows, depth, 0, vectors_, values);
      else add_product<A, count>(rows, depth, 0, vectors_, VectorRows{work.tile, vectors_});
    });
  }

  // Turns a query's scores into words of weights, and rescales its sums if it has a new top.
  void weigh(Softmax& softmax, int first, Vec* scores, Vec* sums) const {
    if (const int seen = softmax.visible - first; seen < kRound)
      UNROLL for (int v = 0; v < kRoundVectors; v++)
        scores[v] = keep_first(seen - v * kLanes, scores[v], -INFINITY);
    Vec tops = scores[0];
    UNROLL for (int v = 1; v < kRoundVectors; v++) tops = vmax(tops, scores[v]);
    if (const float top = max_lanes(tops); top > softmax.top) {
      const Vec decay = pow2(splat(std::exchange(softmax.top, top) - top));
      for (int v = 0; v < vectors_; v++) sums[v] *= decay;
      softmax.total *= decay;
    }
    Vec weights[kRoundVectors], total = softmax.total;
    UNROLL for (int v = 0; v < kRoundVectors; v++)
      total += weights[v] = pow2(scores[v] - softmax.top);
    UNROLL for (int v = 0; v < kRoundVectors / A::kPerWord; v++)
      scores[v] = A::join([&](int part) { return weights[v * A::kPerWord + part]; });
    softmax.total = total;
  }

  // Keys in lanes: [words along a head][kRoundVectors]. Lanes past the last key repeat it.
  void load_keys(const Round& round, Lookahead& ahead, Vec* out) const {
    // bfloat16 is transposed in pairs, which halves the shuffles, and widened afterwards.
    constexpr int kAtOnce = std::is_same_v<T, BFloat16> ? 2 : 1, kParts = kAtOnce / A::kPerWord;
    const int dim = dim_;
    for (int first = 0, v = 0; first < round.keys; first += kLanes, v++) {
      const T* keys = round.pages[first / kBlockSize] + first % kBlockSize * dim;
      const int last = std::min(round.keys - first, kLanes) - 1;
      const auto put = [&](int i, int left) INLINED {
        ahead.advance();
        Vec square[kLanes];
        const T* key = keys + i;
        UNROLL for (int k = 0; k < kLanes; key += k++ < last ? dim : 0)
          square[k] = kAtOnce == 2 ? load_raw<Vec>(key, left) : load(key, left);
        transpose(square);
        Vec* column = out + i / A::kPerWord * kRoundVectors + v;
        UNROLL for (int w = 0; w < kLanes; w++)
          UNROLL for (int part = 0; part < kParts; part++, column += kRoundVectors)
            *column = kParts == 2 ? widen_alternate((Bits)square[w], part) : square[w];
      };
      int i = 0;
      for (; i + kAtOnce * kLanes <= dim; i += kAtOnce * kLanes) put(i, kAtOnce * kLanes);
      if (i < dim) put(i, dim - i);
    }
  }

  // A round's values where they lie, in words along the keys.
  struct Values {
    const Round& round;
    Lookahead& ahead;
    int dim;

    INLINE Vec word(int k, int i, int left) const {
      const unsigned key = k * A::kPerWord;
      const T* value = round.pages[key / kBlockSize] + (kBlockSize + key % kBlockSize) * dim + i;
      return A::zip([&](int part) INLINED {
        return !part || int(key) + part < round.keys ? load(value + part * dim, left) : Vec{};
      });
    }

    template <int Width>
    INLINE void operator()(int k, int first, Vec (&x)[Width]) const {
      ahead.advance();
      UNROLL for (int v = 0; v < Width; v++) x[v] = word(k, (first + v) * kLanes, kLanes);
    }

    // For queries that are many enough to share the cost.
    void copy_to(Vec* out) const {
      for (int k = 0; k < ceil_div(round.keys, A::kPerWord); k++) {
        ahead.advance();
        for (int i = 0; i < dim; i += kLanes) *out++ = word(k, i, dim - i);
      }
    }
  };

  Round round_of(const Task& task, int first) const {
    Round round{{}, first, std::min(kRound, task.keys - first)};
    for (int p = 0; p * kBlockSize < round.keys; p++)
      round.pages[p] = kv_.key<T>(task.table, first + p * kBlockSize, task.kv_head);
    return round;
  }

  // For the pages from `position` on, and then those of the following task.
  Lookahead after(int position, const Task& task, const Task& following) const {
    Lookahead ahead{{}, 0, int(2 * kBlockSize * dim_ * sizeof(T))};
    const int end = ceil_div(task.keys, kBlockSize) * kBlockSize;
    for (int p = 0, at = std::min(position, end); p < kRoundPages; p++, at += kBlockSize) {
      const Task& own = at < end ? task : following;
      const int key = at < end ? at : std::min(at - end, following.keys - 1);
      ahead.pages[p] = kv_.key<T>(own.table, key - key % kBlockSize, own.kv_head);
    }
    return ahead;
  }

  void load_query(const Task& task, int q, Vec* out) const {
    const float scale = kLog2E / std::sqrt(float(dim_));
    const float* query = qkv_ + kv_.head_offset(row(task, q), head(task, q));
    for (int i = 0; i < dim_; i += kLanes * A::kPerWord)
      *out++ = A::join([&](int part) {
        return load(query + i + part * kLanes, dim_ - i - part * kLanes) * scale;
      });
  }

  int row(const Task& task, int q) const { return (task.first + q) / group_; }
  int head(const Task& task, int q) const {
    return task.kv_head * group_ + (task.first + q) % group_;
  }

  const Paged& kv_;
  const float* qkv_;
  float* out_;
  const int dim_, group_;
  const int vectors_;  // of floats, in a head
};
