// The most that this CPU can read and multiply in a second. limits.py compiles it for the machine.
//
// The multiplications stay in registers, so no matmul can be faster in the same arithmetic.

#include <immintrin.h>

#include <cstddef>

namespace {

#ifdef __AVX512BW__
using Vector = __m512i;
#else
using Vector = __m256i;
#endif
constexpr int kSums = 12;  // enough to hide any instruction's latency

// Runs an instruction on independent sums, and gives the operations that it has done.
#define REPEAT(instruction, products_per_32_bits)                         \
  Vector sums[kSums] = {}, a = {}, b = {};                                \
  for (long i = 0; i < rounds; i++) {                                     \
    _Pragma("GCC unroll 12") for (Vector& sum : sums) {                   \
      asm volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); \
    }                                                                     \
  }                                                                       \
  return 2.0 * rounds * kSums * (sizeof(Vector) / 4) * (products_per_32_bits)

}  // namespace

// In integers, as the matmuls are. Some CPUs multiply bfloat16 far more slowly.
extern "C" double multiply_16_bits(long rounds) {
#ifdef __AVX512VNNI__
  REPEAT("vpdpwssd", 2);
#else
  REPEAT("vpmaddwd", 2);
#endif
}

extern "C" double multiply_8_bits(long rounds) {
#ifdef __AVX512VNNI__
  REPEAT("vpdpbusd", 4);
#else
  REPEAT("vpmaddubsw", 4);
#endif
}

// Reads `bytes` as that many streams at once, each prefetched so many bytes ahead.
extern "C" long read_streams(const char* data, size_t bytes, size_t streams, size_t ahead) {
  const size_t length = bytes / streams / 4096 * 4096 - 4096 - 64;
  Vector sum = {};
  for (size_t at = 0; at < length; at += 64) {
    for (size_t stream = 0; stream < streams; stream++) {
      const char* line = data + stream * length + at;
      if (ahead) __builtin_prefetch(line + ahead);
      sum ^= *reinterpret_cast<const Vector*>(line);
    }
  }
  asm volatile("" : : "v"(sum));
  return length * streams;
}
