// The thin vector layer: the only file that names an instruction. Arithmetic and comparisons on
// Vec are the compiler's own operators.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINED __attribute__((always_inline))  // for a lambda
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

#if defined(__AVX512F__)

constexpr int kLanes = 16, kRegisters = 32;
using Vec = __m512;
using Halves = __m256i;  // kLanes values of 16 bits
using Bytes = __m128i;   // and of 8
using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }  // b, if either is NaN
INLINE Vec vmin(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE Vec vsqrt(Vec v) { return _mm512_sqrt_ps(v); }
INLINE Vec zero_extend(Halves h) { return (Vec)_mm512_cvtepu16_epi32(h); }
INLINE Vec from_integers(Bits b) { return _mm512_cvtepi32_ps((__m512i)b); }
// In each lane, the sum of the products of its two signed halves.
INLINE Bits pair_products(Bits a, Bits b) {
  return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
// In each half of a lane, the sum of the products of its two bytes, unsigned in a and signed in b.
INLINE Bits byte_pair_products(Bits a, Bits b) {
  return (Bits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE Vec from_bytes(Bytes b) { return from_integers((Bits)_mm512_cvtepu8_epi32(b)); }
INLINE Vec from_float16(Halves h) { return _mm512_cvtph_ps(h); }
INLINE Halves to_float16(Vec v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves low_halves(Vec v) { return _mm512_cvtepi32_epi16((__m512i)v); }
// In each lane, the low half of a and then that of b.
INLINE Bits zip_low_halves(Vec a, Vec b) { return ((Bits)a & 0xFFFF) | (Bits)b << 16; }

// The even (or odd) lanes of a, followed by those of b.
template <int Odd>
INLINE Vec alternate(Vec a, Vec b) {
  const __v16si evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)(evens + Odd), b);
}

// Rounds n = 2, 4 ... kLanes of this together do what as many of `alternate` would.
template <int Odd>
INLINE Vec alternate_in_round(int, Vec a, Vec b) { return alternate<Odd>(a, b); }

#else

constexpr int kLanes = 8, kRegisters = 16;
using Vec = __m256;
using Halves = __m128i;
using Bytes = long long;
using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec vsqrt(Vec v) { return _mm256_sqrt_ps(v); }
INLINE Vec zero_extend(Halves h) { return (Vec)_mm256_cvtepu16_epi32(h); }
INLINE Vec from_integers(Bits b) { return _mm256_cvtepi32_ps((__m256i)b); }
INLINE Bits pair_products(Bits a, Bits b) {
  return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINE Bits byte_pair_products(Bits a, Bits b) {
  return (Bits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Vec from_bytes(Bytes b) { return from_integers((Bits)_mm256_cvtepu8_epi32(__m128i{b})); }
INLINE Vec from_float16(Halves h) { return _mm256_cvtph_ps(h); }
INLINE Halves to_float16(Vec v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE Halves low_halves(Vec v) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                          _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE Bits zip_low_halves(Vec a, Vec b) {
  return (Bits)_mm256_blend_epi16((__m256i)a, (__m256i)((Bits)b << 16), 0xAA);
}

template <int Odd>
INLINE Vec alternate(Vec a, Vec b) {
  return (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, Odd ? 0xDD : 0x88), 0xD8);
}

// Crossing between a vector's halves is costly, so only the last round does.
template <int Odd>
INLINE Vec alternate_in_round(int n, Vec a, Vec b) {
  if (n < kLanes) return _mm256_shuffle_ps(a, b, Odd ? 0xDD : 0x88);
  return _mm256_permute2f128_ps(a, b, Odd ? 0x31 : 0x20);
}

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

using Shorts = uint16_t __attribute__((vector_size(sizeof(Vec))));

// The compiler must have the value in a register here, and may assume nothing of it afterwards.
// Without this, GCC regroups a loop's additions or copies its sums, and runs out of registers.
// Whether it stands before or after an addition was chosen by reading the assembly.
INLINE void pin(Bits& b) { asm("" : "+v"(b)); }

// The compiler may assume nothing of the pointer, and so keeps what it points to out of registers.
template <class T>
INLINE void forget(T*& p) { __asm__ volatile("" : "+r"(p)); }

// add_short_products adds to each lane of `sums` the products of its two signed halves in a and b.
// add_byte_products does so for its four bytes, unsigned in a and signed in b. Unless
// kWideByteSums, it keeps them in two halves of 16 bits, until byte_product_sums adds those.
#if defined(__AVX512VNNI__)

constexpr bool kWideByteSums = true;

INLINE void add_short_products(Bits a, Bits b, Bits& sums) {
  pin(sums);
  sums = (Bits)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
INLINE void add_byte_products(Bits a, Bits b, Bits& sums) {
  pin(sums);
  sums = (Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
INLINE Bits byte_product_sums(Bits sums) { return sums; }

#else

constexpr bool kWideByteSums = false;

INLINE void add_short_products(Bits a, Bits b, Bits& sums) {
  pin(sums);
  sums += pair_products(a, b);
}
INLINE void add_byte_products(Bits a, Bits b, Bits& sums) {
  sums = (Bits)((Shorts)sums + (Shorts)byte_pair_products(a, b));
  pin(sums);
}
INLINE Bits byte_product_sums(Bits sums) { return pair_products(sums, Bits{} + 0x00010001); }

#endif

#if defined(__AVX512BF16__)

INLINE void add_bfloat16_products(Vec a, Vec b, Vec& sums) {
  sums = _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
// In each lane, a and then b.
INLINE Vec zip_as_bfloat16(Vec a, Vec b) {
  const __v32hi order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                         8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

#endif

constexpr bool kFastShorts = true;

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
