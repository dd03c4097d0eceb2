// The paged KV cache, and the rotary embedding on the way into it.
#pragma once

#include <stdexcept>

#include "pool.h"
#include "simd.h"

constexpr int kBlockSize = 16, kMaxHeadDim = 256;

struct Row {
  int32_t position, visible, table;
};

// One layer's pages, [blocks, kv_heads, 2, kBlockSize, head_dim], and the rows that use them.
struct Paged {
  void* pages;
  int blocks, heads, kv_heads, head_dim;
  const Row* rows;
  int row_count;
  const int32_t* tables;
  int table_entries;

  // Tables change between replays, so they are checked at each run.
  void check(int table, int position) const {
    if (table < 0 || position < 0 || position / kBlockSize >= table_entries - table)
      throw std::invalid_argument("a position lies outside its block table");
    const int block = tables[table + position / kBlockSize];
    if (block < 0 || block >= blocks)
      throw std::invalid_argument("a block id is outside the cache");
  }

  template <class T>
  T* key(int table, int position, int kv_head) const {
    const size_t page = size_t(tables[table + position / kBlockSize]) * kv_heads + kv_head;
    return static_cast<T*>(pages) + (page * 2 * kBlockSize + position % kBlockSize) * head_dim;
  }

  template <class T>
  T* value(int table, int position, int kv_head) const {
    return key<T>(table, position, kv_head) + kBlockSize * head_dim;
  }

  // Where a head starts in qkv. Key heads follow the query heads, and value heads follow those.
  size_t head_offset(int row, int head) const {
    return (size_t(row) * (heads + 2 * kv_heads) + head) * head_dim;
  }
};

inline void rotate(float* head, const float* rotary, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec cos = load(rotary + i, left), sin = load(rotary + half + i, left);
    const Vec low = load(head + i, left), high = load(head + half + i, left);
    store(head + i, low * cos - high * sin, left);
    store(head + half + i, high * cos + low * sin, left);
  }
}

template <class T>
void store_kv(Pool& pool, const Paged& kv, float* qkv, const float* rotary, int turned) {
  for (int r = 0; r < kv.row_count; r++) kv.check(kv.rows[r].table, kv.rows[r].position);
  constexpr int kTaskRows = 8;
  const int dim = kv.head_dim;
  pool.for_each(ceil_div(kv.row_count, kTaskRows), [&](int task) {
    for (int r = task * kTaskRows; r < std::min((task + 1) * kTaskRows, kv.row_count); r++) {
      for (int head = 0; rotary && head < kv.heads + kv.kv_heads; head++)
        rotate(qkv + kv.head_offset(r, head), rotary + size_t(r) * turned, turned / 2);
      const Row row = kv.rows[r];
      for (int head = 0; head < kv.kv_heads; head++) {
        const float *k = qkv + kv.head_offset(r, kv.heads + head), *v = k + kv.kv_heads * dim;
        T* key = kv.key<T>(row.table, row.position, head);
        T* value = kv.value<T>(row.table, row.position, head);
        for (int i = 0; i < dim; i += kLanes) {
          store(key + i, load(k + i, dim - i), dim - i);
          store(value + i, load(v + i, dim - i), dim - i);
        }
      }
    }
  });
}
