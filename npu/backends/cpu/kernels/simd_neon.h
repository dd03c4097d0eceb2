// simd.h's instructions on ARMv8.2 with the dot product. simd_x86.h says what each function does.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4, kRegisters = 32;
using Vec = float32x4_t;
using Halves = uint16x4_t;
using Bytes = uint32_t;
using Bits = uint32x4_t;
using Shorts = uint16x8_t;

INLINE Vec splat(float x) { return vdupq_n_f32(x); }
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
// NEON's own maximum and minimum treat NaN in other ways.
INLINE Vec vmax(Vec a, Vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Vec vmin(Vec a, Vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE Vec vsqrt(Vec v) { return vsqrtq_f32(v); }
INLINE Vec zero_extend(Halves h) { return (Vec)vmovl_u16(h); }
INLINE Vec from_integers(Bits b) { return vcvtq_f32_s32((int32x4_t)b); }
INLINE Bits pair_products(Bits a, Bits b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (Bits)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
INLINE Vec from_bytes(Bytes b) {
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(b)))));
}
INLINE Vec from_float16(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_float16(Vec v) { return (Halves)vcvt_f16_f32(v); }
INLINE Halves low_halves(Vec v) { return vmovn_u32((Bits)v); }
INLINE Bits zip_low_halves(Vec a, Vec b) { return vsliq_n_u32((Bits)a, (Bits)b, 16); }

template <int Odd>
INLINE Vec alternate(Vec a, Vec b) { return Odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b); }

template <int Odd>
INLINE Vec alternate_in_round(int, Vec a, Vec b) { return alternate<Odd>(a, b); }

// `yield` does nothing on most cores, and `isb` takes about as long as x86's pause.
INLINE void spin_pause() { asm volatile("isb"); }

// Products of 16-bit integers are slower here than those of floats.
constexpr bool kFastShorts = false;
// Both of the dot product's operands are signed.
constexpr bool kWideByteSums = true, kSignedBytes = true;

INLINE void add_short_products(Bits a, Bits b, Bits& sums) { sums += pair_products(a, b); }
INLINE void add_byte_products(Bits a, Bits b, Bits& sums) {
  sums = (Bits)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
}
INLINE Bits byte_product_sums(Bits sums) { return sums; }
