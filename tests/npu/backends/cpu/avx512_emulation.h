// The AVX-512 instructions of simd.h, lane by lane as Intel's guide defines them, so that an AVX2
// machine can check the 16-lane kernels. Included ahead of the module, with -DEMULATE_BF16 or not.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __AVX512F__ 1
#ifdef EMULATE_BF16
#define __AVX512BF16__ 1
#define __AVX512VNNI__ 1
#endif
#define asm(...)  // no register is that wide

namespace emulated {

template <class T, class V>
T lane(const V& v, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&v) + i * sizeof(T), sizeof(T));
  return value;
}

template <class V, class T, class F>
V make(F of_lane) {
  V v;
  for (int i = 0; i < int(sizeof(V) / sizeof(T)); i++) reinterpret_cast<T*>(&v)[i] = of_lane(i);
  return v;
}

inline float widen(uint32_t bfloat16) { return lane<float>(bfloat16 << 16, 0); }

inline uint16_t narrow(float value) {
  const uint32_t bits = lane<uint32_t>(value, 0);
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#define LANES(V, T, value) { return make<V, T>([&](int i) -> T { return value; }); }
#define FLOATS(value) LANES(__m512, float, value)

inline __m512 set1_ps(float x) LANES(__m512, uint32_t, lane<uint32_t>(x, 0))
inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) FLOATS(__builtin_fmaf(a[i], b[i], c[i]))
inline __m512 max_ps(__m512 a, __m512 b) FLOATS(a[i] > b[i] ? a[i] : b[i])
inline __m512 min_ps(__m512 a, __m512 b) FLOATS(a[i] < b[i] ? a[i] : b[i])
inline __m512 sqrt_ps(__m512 a) FLOATS(std::sqrt(a[i]))
inline __m512 cvtepi32_ps(__m512i a) FLOATS(lane<int32_t>(a, i))
inline __m512 cvtph_ps(__m256i a) FLOATS(_cvtsh_ss(lane<uint16_t>(a, i)))
inline __m256i cvtps_ph(__m512 a, int) LANES(__m256i, uint16_t, _cvtss_sh(a[i], 0))
inline __m512i cvtepu16_epi32(__m256i a) LANES(__m512i, uint32_t, lane<uint16_t>(a, i))
inline __m512i cvtepu8_epi32(__m128i a) LANES(__m512i, uint32_t, lane<uint8_t>(a, i))
inline __m256i cvtepi32_epi16(__m512i a) LANES(__m256i, uint16_t, lane<uint32_t>(a, i))
inline __m512 permutex2var_ps(__m512 a, __m512i at, __m512 b)
    LANES(__m512, uint32_t, lane<uint32_t>(lane<int>(at, i) & 16 ? b : a, lane<int>(at, i) & 15))
inline __m512i permutexvar_epi16(__m512i at, __m512i a)
    LANES(__m512i, uint16_t, lane<uint16_t>(a, lane<uint16_t>(at, i) & 31))
inline __m512i madd_epi16(__m512i a, __m512i b)
    LANES(__m512i, uint32_t, int64_t{lane<int16_t>(a, 2 * i)} * lane<int16_t>(b, 2 * i) +
                                 lane<int16_t>(a, 2 * i + 1) * lane<int16_t>(b, 2 * i + 1))
inline __m512i dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  return (__m512i)((__v16su)sum + (__v16su)madd_epi16(a, b));
}
inline int byte_pair(__m512i a, __m512i b, int i) {
  return lane<uint8_t>(a, 2 * i) * lane<int8_t>(b, 2 * i) +
         lane<uint8_t>(a, 2 * i + 1) * lane<int8_t>(b, 2 * i + 1);
}
inline __m512i maddubs_epi16(__m512i a, __m512i b)
    LANES(__m512i, int16_t, std::clamp(byte_pair(a, b, i), -32768, 32767))
inline __m512i dpbusd_epi32(__m512i sum, __m512i a, __m512i b)
    LANES(__m512i, uint32_t,
          lane<uint32_t>(sum, i) + byte_pair(a, b, 2 * i) + byte_pair(a, b, 2 * i + 1))
inline __m512i cvtne2ps_pbh(__m512 a, __m512 b)
    LANES(__m512i, uint16_t, narrow(i < 16 ? b[i] : a[i - 16]))
inline __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
    FLOATS(sum[i] + widen(lane<uint16_t>(a, 2 * i + 1)) * widen(lane<uint16_t>(b, 2 * i + 1)) +
           widen(lane<uint16_t>(a, 2 * i)) * widen(lane<uint16_t>(b, 2 * i)))

}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_set1_ps emulated::set1_ps
#define _mm512_fmadd_ps emulated::fmadd_ps
#define _mm512_max_ps emulated::max_ps
#define _mm512_min_ps emulated::min_ps
#define _mm512_sqrt_ps emulated::sqrt_ps
#define _mm512_cvtepi32_ps emulated::cvtepi32_ps
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph emulated::cvtps_ph
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtepi32_epi16 emulated::cvtepi32_epi16
#define _mm512_permutex2var_ps emulated::permutex2var_ps
#define _mm512_permutexvar_epi16 emulated::permutexvar_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_dpwssd_epi32 emulated::dpwssd_epi32
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_dpbf16_ps emulated::dpbf16_ps
