/* The host's bit-accurate model of one call of an NPU's unit: c += a b. npu.py includes it once for each unit,
   having defined NAME, M, N, K, the types A, B, WIDE and ACCUMULATOR, WIDEN, ZERO_POINT and MANTISSA_BITS. */

#ifndef NPU_UNIT_SHARED
#define NPU_UNIT_SHARED
#include <stdint.h>
#include <string.h>

static inline float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float from_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

static inline float from_float16(uint16_t bits) {
  /* Moved into a float32's fields, the number is 2^112 times too small; subnormals too. */
  uint32_t magnitude = (uint32_t)(bits & 0x7fff) << 13;
  uint32_t infinite = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return from_bits(to_bits(from_bits(magnitude) * 0x1p112f) | infinite | (uint32_t)(bits & 0x8000) << 16);
}

/* Sixteen values take the largest one's exponent, at least 2^-100, and keep `bits` of mantissa each. */
static inline void share_exponent(float* group, int bits) {
  int32_t largest = 27 << 23;
  for (int i = 0; i < 16; i++) {
    int32_t exponent = to_bits(group[i]) & 0x7f800000;
    largest = exponent > largest ? exponent : largest;
  }
  float step = from_bits(largest) / (1 << (bits - 1)), most = (1 << bits) - 1;
  for (int i = 0; i < 16; i++) {
    /* Adding 1.5 * 2^23 pushes the fraction out of the mantissa, rounding ties to even. */
    float steps = (group[i] / step + 0x1.8p23f) - 0x1.8p23f;
    group[i] = (steps > most ? most : steps < -most ? -most : steps) * step;
  }
}
#endif

int NAME(const A* a, int a_stride, const B* b, int b_stride, ACCUMULATOR* c, int c_stride) {
  WIDE left[M][K], right[K][N];
  for (int i = 0; i < M; i++)
    for (int k = 0; k < K; k++) left[i][k] = WIDEN(a[(int64_t)i * a_stride + k]) - ZERO_POINT;
  for (int k = 0; k < K; k++)
    for (int j = 0; j < N; j++) right[k][j] = WIDEN(b[(int64_t)k * b_stride + j]);
#if MANTISSA_BITS
  for (int i = 0; i < M; i++)
    for (int k = 0; k < K; k += 16) share_exponent(&left[i][k], MANTISSA_BITS);
  for (int k = 0; k < K; k++)
    for (int j = 0; j < N; j += 16) share_exponent(&right[k][j], MANTISSA_BITS);
#endif
  for (int i = 0; i < M; i++) {
    ACCUMULATOR row[N];
    memcpy(row, c + (int64_t)i * c_stride, sizeof row);
    /* Products are added in the order of k, each rounded once, so every blocking of k gives the same bits. */
    for (int k = 0; k < K; k++)
#pragma GCC unroll 8
      for (int j = 0; j < N; j++) row[j] += (ACCUMULATOR)left[i][k] * (ACCUMULATOR)right[k][j];
    memcpy(c + (int64_t)i * c_stride, row, sizeof row);
  }
  return 0;
}
