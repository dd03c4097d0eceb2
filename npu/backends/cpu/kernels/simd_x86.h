// simd.h's instructions with AVX2 and with AVX-512.
#pragma once

#include <immintrin.h>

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

using Shorts = uint16_t __attribute__((vector_size(sizeof(Vec))));

// The compiler must have the value in a register here, and may assume nothing of it afterwards.
// Without this, GCC regroups a loop's additions or copies its sums, and runs out of registers.
// Whether it stands before or after an addition was chosen by reading the assembly.
INLINE void pin(Bits& b) { asm("" : "+v"(b)); }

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

// Whether 16-bit integers multiply faster than floats, and whether add_byte_products takes the
// bytes of `a` as signed.
constexpr bool kFastShorts = true, kSignedBytes = false;

// For each turn of a loop that waits for another thread.
INLINE void spin_pause() { _mm_pause(); }
