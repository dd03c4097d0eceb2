// Attention over the pages, with an online softmax in base 2. A query is one head of one row, and a
// task has queries of one sequence that share a KV head. `A` is from attention_arithmetic.h.
//
// Prompts and decoding do the same sums, so a query's result has the same bits in any task. Keys
// come in rounds that begin at fixed positions, and no sum or unit crosses queries or depends on a
// later key. A key that a query cannot see has a weight of exactly zero, which changes no sum.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "attention_round.h"
#include "scratch.h"

template <class A, class T>
class AttentionKernel {
 public:
  AttentionKernel(const Paged& kv, const float* qkv, float* out)
      : kv_(kv), qkv_(qkv), out_(out), dim_(kv.head_dim), group_(kv.heads / kv.kv_heads),
        vectors_(2 * ceil_div(dim_, 2 * kLanes)), word_vectors_(vectors_ / A::kPerWord) {}

  void run(Pool& pool) const {
    const std::vector<Task> tasks = plan(pool.threads());
    const int count = tasks.size();
    pool.for_each(count, [&](int i) { attend(tasks[i], tasks[std::min(i + 1, count - 1)]); });
  }

 private:
  // The registers hold the sums of a few queries.
  static constexpr int kFewQueries = 6, kTaskQueries = 384;
  // How far, in log2, a score may pass its query's reference before the sums are rescaled.
  static constexpr float kHeadroom = 24;

  // Queries first .. first + count of a KV head, numbered row * group + place in the group.
  struct Task {
    int table, kv_head, first, count;
    int keys;  // the most that one of them sees
  };

  // A query's softmax so far. A key counts as 2^(score - reference) in its total and its sums.
  struct Query {
    Vec total;  // by lanes
    float reference;
    float unit;  // in fixed point
    int visible;
  };

  // A task's working memory.
  struct Work {
    Vec* words;  // [queries][word_vectors_]
    Vec* sums;   // [queries][vectors_]
    Vec *keys, *values;  // of a round. There are no `values` if they are read in place.
    Query queries[kTaskQueries];
  };

  std::vector<Task> plan(int threads) const {
    // Larger tasks read each key fewer times, but every thread should get several.
    const int share = int64_t{kv_.row_count} * kv_.heads / (8 * threads);
    const int most = std::clamp(share, kTaskQueries / 8, kTaskQueries);
    std::vector<Task> tasks;
    for (int begin = 0, end; begin < kv_.row_count; begin = end) {
      const int table = kv_.rows[begin].table;
      for (end = begin; end < kv_.row_count && kv_.rows[end].table == table; end++)
        if (kv_.rows[end].visible < 1) throw std::invalid_argument("a row sees no key");
      for (int64_t key = 0, keys = most_visible(begin, end); key < keys; key += kBlockSize)
        kv_.check(table, key);
      const EvenParts parts((end - begin) * group_, most);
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

  // `following` is the task that this thread will probably take next.
  void attend(const Task& task, const Task& following) const {
    static thread_local Scratch scratch;
    const int tile = kRound / A::kPerWord * vectors_;
    const int page = 2 * kBlockSize * vectors_;
    const bool in_place = task.count <= kFewQueries && dim_ == vectors_ * kLanes;
    Work work;
    work.keys = scratch.reserve(2 * tile + page + task.count * (word_vectors_ + vectors_));
    work.values = in_place ? nullptr : work.keys + tile;
    work.words = work.keys + 2 * tile + page, work.sums = work.words + task.count * word_vectors_;
    std::fill_n(work.sums, task.count * vectors_, Vec{});
    for (int q = 0; q < task.count; q++) {
      const float unit = load_query(task, q, work.words + q * word_vectors_);
      work.queries[q] = {Vec{}, -FLT_MAX, unit, kv_.rows[row(task, q)].visible};
    }
    Round<A, T> round{};
    round.dim = dim_;
    for (; round.first < task.keys; round.first += kRound) {
      round.keys = std::min(kRound, task.keys - round.first);
      for (int p = 0; p * kBlockSize < round.keys; p++)
        round.pages[p] = kv_.key<T>(task.table, round.first + p * kBlockSize, task.kv_head);
      if (round.keys < kRound) round.pad(reinterpret_cast<T*>(work.keys + 2 * tile));
      round.ahead = after(round.first + kRound, task, following);
      attend_round(round, task.count, work);
    }
    for (int q = 0; q < task.count; q++) {
      const float scale = 1 / sum_lanes(work.queries[q].total);
      float* out = out_ + (size_t(row(task, q)) * kv_.heads + head(task, q)) * dim_;
      Vec* sums = work.sums + q * vectors_;
      for (int i = 0; i < dim_; i += kLanes, sums++) {
        if (Round<A, T>::kReadsPairs && i % (2 * kLanes) == 0) interleave(sums);
        store(out + i, *sums * scale, dim_ - i);
      }
    }
  }

  void attend_round(Round<A, T>& round, int queries, Work& work) const {
    round.load_keys(work.keys);
    if constexpr (A::kFixedPoint) round.measure_values();
    if (work.values) round.load_values(work.values);
    Vec scores[kFewQueries][kRoundVectors] = {};
    for (int q = 0; q < queries; q += kFewQueries) {
      const int count = std::min(kFewQueries, queries - q), vectors = vectors_;
      int keys = 0;
      for (int i = q; i < q + count; i++)
        keys = std::max(keys, std::min(work.queries[i].visible - round.first, kRound));
      if (!keys) continue;
      with_constant<kFewQueries>(count, [&](auto few) {
        small_product<A, few>({work.words + q * word_vectors_, word_vectors_},
                              VectorRows{work.keys, kRoundVectors}, dim_ / A::kPerWord, 0,
                              round.key_vectors(keys), StoreTo{scores[0], kRoundVectors});
      });
      Vec* const sums = work.sums + q * vectors;
      float tops[kFewQueries], gains[kFewQueries];
      // In two loops, so that one query's arithmetic goes on while another waits for its top.
      for (int i = 0; i < count; i++) tops[i] = top_of(round, work.queries[q + i], scores[i]);
      for (int i = 0; i < count; i++)
        gains[i] = weigh(round, work.queries[q + i], tops[i], scores[i], sums + i * vectors);
      const auto add_values = [&](auto values) {
        with_constant<kFewQueries>(count, [&](auto few) {
          small_product<A, few>({scores[0], kRoundVectors}, values, round.value_words(keys), 0,
                                vectors, AddTo{sums, vectors, gains});
        });
      };
      if (work.values) add_values(VectorRows{work.values, vectors});
      else add_values(typename Round<A, T>::ValuesInPlace{round});
    }
  }

  // Scales and masks a query's scores, and returns the highest. In fixed point, a weight is to
  // include its value's unit, so the score gets that unit's log2.
  INLINE float top_of(const Round<A, T>& round, const Query& query, Vec* scores) const {
    const int seen = query.visible - round.first;
    const Vec unit = splat(query.unit);
    Vec own[kRoundVectors];
    UNROLL for (int v = 0; v < kRoundVectors; v++) {
      own[v] = scores[v];
      if (A::kFixedPoint) own[v] = fmadd(own[v] * round.key_units[v], unit, round.value_logs[v]);
    }
    if (seen < kRound)
      UNROLL for (int v = 0; v < kRoundVectors; v++)
        own[v] = keep_first(seen - v * kLanes, own[v], -INFINITY);
    Vec tops = splat(-FLT_MAX);
    UNROLL for (int v = 0; v < kRoundVectors; v++) tops = vmax(scores[v] = own[v], tops);
    return max_lanes(tops);
  }

  // Turns scores into words of weights, which are relative to the round's top and so use all their
  // bits. Returns the factor that makes them relative to the query's reference.
  INLINE float weigh(const Round<A, T>& round, Query& query, float top, Vec* scores,
                     Vec* sums) const {
    if (top > query.reference + kHeadroom) {
      const Vec decay = pow2(splat(std::exchange(query.reference, top) - top));
      for (int v = 0; v < vectors_; v++) sums[v] *= decay;
      query.total *= decay;
    }
    Vec total{};
    UNROLL for (int w = 0; w < kRoundVectors / A::kPerWord; w++) {
      Vec weights[A::kPerWord];
      UNROLL for (int part = 0, v = w * A::kPerWord; part < A::kPerWord; part++, v++) {
        const Vec weight = exponential<kWeightBits>(scores[v] - top);
        total = A::kFixedPoint ? fmadd(weight, round.value_inverses[v], total) : total + weight;
        weights[part] = A::kFixedPoint ? weight + kRounder : weight;
      }
      scores[w] = A::zip(weights);
    }
    const Vec gain = exponential<0>(splat(top - query.reference));
    query.total = fmadd(total, gain, query.total);
    return gain[0];
  }

  // Weights that are rounded to 16 bits need no exact powers, and are 2^Shift times as large.
  template <int Shift>
  static INLINE Vec exponential(Vec x) { return A::kPerWord > 1 ? rough_pow2<Shift>(x) : pow2(x); }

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

  // Returns the query's unit.
  float load_query(const Task& task, int q, Vec* out) const {
    const float scale = kLog2E / std::sqrt(float(dim_));
    const float* query = qkv_ + kv_.head_offset(row(task, q), head(task, q));
    float unit = 1;
    if constexpr (A::kFixedPoint) {
      Vec largest{}, squares{};
      for (int i = 0; i < dim_; i += kLanes) {
        const Vec x = load(query + i, dim_ - i);
        largest = vmax(largest, vabs(x)), squares = fmadd(x, x, squares);
      }
      unit = std::max(A::unit(largest, squares), kLeastUnit);
    }
    for (int i = 0; i < dim_;) {
      Vec parts[A::kPerWord];
      UNROLL for (Vec& part : parts) {
        const Vec x = load(query + i, dim_ - i);
        part = A::kFixedPoint ? fmadd(x, splat(1 / unit), splat(kRounder)) : x * scale;
        i += kLanes;
      }
      deinterleave<A::kPerWord>(parts);
      *out++ = A::zip(parts);
    }
    return unit * scale + unit * 0;  // NaN, if the query is not finite
  }

  int row(const Task& task, int q) const { return (task.first + q) / group_; }
  int head(const Task& task, int q) const {
    return task.kv_head * group_ + (task.first + q) % group_;
  }

  const Paged& kv_;
  const float* qkv_;
  float* out_;
  const int dim_, group_;
  const int vectors_, word_vectors_;  // in a head: an even number of floats, and of words
};
