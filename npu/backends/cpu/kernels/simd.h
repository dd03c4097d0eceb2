// The thin vector layer. Only its two files of instructions, for x86-64 and for NEON, name one.
// Arithmetic and comparisons on Vec are the compiler's own operators.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINED __attribute__((always_inline))  // for a lambda
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

#if defined(__aarch64__)
#include "simd_neon.h"
#else
#include "simd_x86.h"
#endif

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

constexpr int kCacheLine = 64;

// Into L2, which can wait on more lines at once than L1.
// It never faults, so it may run past the end of a tensor.
INLINE void prefetch(const void* p, intptr_t skip = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(intptr_t(p) + skip), 0, 2);
}
// Takes a line from whichever core wrote or read it last.
INLINE void prefetch_to_write(const void* p) { __builtin_prefetch(p, 1); }

// Every load and store takes the number of elements that are left. It touches none beyond them,
// and missing lanes load as zero.
template <class V, class T>
__attribute__((noinline)) V load_tail(const T* p, int left) {
  V v{};
  if (left > 0) std::memcpy(&v, p, left * sizeof(T));
  return v;
}

template <class V, class T>
INLINE V load_raw(const T* p, int left) {
  if (__builtin_expect(left < int(sizeof(V) / sizeof(T)), 0)) return load_tail<V>(p, left);
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class V, class T>
INLINE void store_raw(T* p, V v, int left) {
  if (__builtin_expect(left >= kLanes, 1)) {
    std::memcpy(p, &v, sizeof v);
  } else {
    const V spilled = v;
    std::memcpy(p, &spilled, left * sizeof(T));
  }
}

INLINE Vec load(const float* p, int left) { return load_raw<Vec>(p, left); }
INLINE Vec load(const uint8_t* p, int left) { return from_bytes(load_raw<Bytes>(p, left)); }
INLINE Vec load(const Float16* p, int left) { return from_float16(load_raw<Halves>(p, left)); }
INLINE Vec load(const BFloat16* p, int left) {
  return (Vec)((Bits)zero_extend(load_raw<Halves>(p, left)) << 16);
}

INLINE void store(float* p, Vec v, int left) { store_raw(p, v, left); }
INLINE void store(Float16* p, Vec v, int left) { store_raw(p, to_float16(v), left); }
INLINE void store(BFloat16* p, Vec v, int left) {
  const Bits bits = (Bits)v, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_raw(p, low_halves((Vec)(v == v ? nearest_even : Bits{} + 0x7FC0)), left);
}

// The even (or odd) of 2 * kLanes bfloat16, which takes one instruction where `load` takes two.
INLINE Vec widen_alternate(Bits pairs, int odd) {
  return (Vec)(odd ? pairs & 0xFFFF0000 : pairs << 16);
}

// The compiler may assume nothing of the pointer, and so keeps what it points to out of registers.
template <class T>
INLINE void forget(T*& p) { __asm__ volatile("" : "+r"(p)); }

INLINE Vec vabs(Vec v) { return (Vec)((Bits)v & 0x7FFFFFFF); }

// Replaces the lanes from `left` on.
INLINE Vec keep_first(int left, Vec v, float rest) {
  if (left >= kLanes) return v;
  Vec lanes{};
  UNROLL for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  return lanes < splat(left) ? v : splat(rest);
}

INLINE float sum_lanes(Vec v) {
  UNROLL for (int n = 2; n <= kLanes; n *= 2)
    v = alternate_in_round<0>(n, v, v) + alternate_in_round<1>(n, v, v);
  return v[0];
}

INLINE float max_lanes(Vec v) {
  UNROLL for (int n = 2; n <= kLanes; n *= 2)
    v = vmax(alternate_in_round<0>(n, v, v), alternate_in_round<1>(n, v, v));
  return v[0];
}

INLINE void transpose(Vec (&v)[kLanes]) {
  UNROLL for (int n = 2; n <= kLanes; n *= 2) {
    Vec next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[i] = alternate_in_round<0>(n, v[2 * i], v[2 * i + 1]);
      next[i + kLanes / 2] = alternate_in_round<1>(n, v[2 * i], v[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; i++) v[i] = next[i];
  }
}

// Regroups N vectors of consecutive values, so that vector i has values i, i + N and so on.
template <int N>
INLINE void deinterleave(Vec* v) {
  UNROLL for (int n = 1; n < N; n *= 2) {
    Vec next[N];
    UNROLL for (int i = 0; i < N / 2; i++) {
      next[i] = alternate<0>(v[2 * i], v[2 * i + 1]);
      next[i + N / 2] = alternate<1>(v[2 * i], v[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < N; i++) v[i] = next[i];
  }
}

// Undoes deinterleave<2>, which comes back to where it began after log2(2 * kLanes) rounds.
INLINE void interleave(Vec* v) {
  UNROLL for (int n = 1; n < kLanes; n *= 2) deinterleave<2>(v);
}

constexpr float kLog2E = 1.44269504f;

// 2^x within two units in the last place. It is 0 from -127 down, and NaN stays NaN.
INLINE Vec pow2(Vec x) {
  x = vmin(splat(127), vmax(splat(-127), x));
  const Vec magic = splat(0x1.8p23f + 127);  // adding it leaves round(x) + 127 in the low bits
  const Vec shifted = x + magic, fraction = x - (shifted - magic);
  constexpr float taylor[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                              2.4022651e-1f, 6.9314718e-1f, 1.0f};
  Vec power = splat(1.5403530e-4f);
  UNROLL for (int i = 0; i < 6; i++) power = fmadd(power, fraction, splat(taylor[i]));
  return power * (Vec)((Bits)shifted << 23);
}

// 2^(x + Shift) within 8e-5 of itself, for x + Shift < 127. It is 0 and NaN as pow2 is.
template <int Shift>
INLINE Vec rough_pow2(Vec x) {
  x = vmax(splat(-127 - Shift), x);
  const Vec magic = splat(0x1.8p23f + 127 + Shift);
  const Vec shifted = x + magic, fraction = x - (shifted - magic);
  Vec power = splat(5.517167e-2f);
  UNROLL for (float term : {2.4261112e-1f, 6.9326098e-1f, 9.9992807e-1f})
    power = fmadd(power, fraction, splat(term));
  return power * (Vec)((Bits)shifted << 23);
}

// The bound keeps the quotient from being denormal, which is slow.
INLINE Vec times_sigmoid(Vec y, Vec of) {
  return y / (1 + pow2(vmin(splat(64), of * -kLog2E)));
}
