// Vectors of the instruction set's own width. Everything that needs an intrinsic is here; the rest of the kernels is
// written once, with the compiler's vector operators.
#pragma once
#include <cstring>

#include "interface.h"

#if QX_AVX512 || QX_AVX2
#include <immintrin.h>
#elif QX_NEON
#include <arm_neon.h>
#endif

#if QX_AVX512 || QX_AVX2 || QX_NEON
#define QX_INT8 1
#else
#define QX_INT8 0  // without a byte dot product, activations stay float32
#endif

// QX_EMULATED is the tests' build of AVX-512 on SIMDe. It and a sanitized build would take many minutes to unroll.
#if QX_EMULATED || defined(__SANITIZE_ADDRESS__)
#define INLINED
#define UNROLL
#else
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define INLINE inline INLINED

// No symbol leaves the file that includes this, or the linker could give one instruction set's code to another.
namespace qx {
namespace {

#if QX_AVX512
constexpr int LANES = 16;
#elif QX_AVX2
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

constexpr int LANE_BITS = __builtin_ctz(LANES);

template <class T, int N = LANES> using Vector __attribute__((vector_size(N * sizeof(T)))) = T;
using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t, 2 * LANES>;
using U16 = Vector<uint16_t, 2 * LANES>;

template <class T> constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T max(T a, T b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T> INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void store(void* to, T value) { std::memcpy(to, &value, sizeof value); }
INLINE F32 splat(float value) { return value - F32{}; }
INLINE U32 splat_word(const void* from) { return load<uint32_t>(from) + U32{}; }
INLINE F32 to_float(U32 value) { return __builtin_convertvector((I32)value, F32); }

INLINE U32 lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<U32>(numbers);
}

template <class V> INLINE V permute(V values, U32 indices) {
#if defined(__clang__) && QX_AVX512
  return (V)_mm512_permutexvar_epi32((__m512i)indices, (__m512i)values);
#elif defined(__clang__) && QX_AVX2
  return (V)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)indices);
#elif defined(__clang__)
  V result;
  UNROLL for (int lane = 0; lane < LANES; lane++) result[lane] = values[indices[lane] % LANES];
  return result;
#else
  return __builtin_shuffle(values, indices);
#endif
}

template <class V, class Combine> INLINE auto reduce(V values, Combine combine) {
  UNROLL for (int round = 1; round <= LANE_BITS; round++) values =
      combine(values, permute(values, lane_numbers() ^ (LANES >> round)));
  return values[0];
}
template <class V> INLINE auto sum(V values) {
  return reduce(values, [](V a, V b) { return a + b; });
}

// Lane i of the result is the sum of vector i % 4.
INLINE F32 sum_each_of_four(const F32* vectors) {
  const auto merge = [](F32 a, F32 b, int bit) INLINED {
    const auto second = (lane_numbers() & bit) != 0;
    return (second ? b : a) + permute(second ? a : b, lane_numbers() ^ bit);
  };
  F32 sums = merge(merge(vectors[0], vectors[1], 1), merge(vectors[2], vectors[3], 1), 2);
  UNROLL for (int bit = 2; bit < LANE_BITS; bit++) sums += permute(sums, lane_numbers() ^ (1 << bit));
  return sums;
}

// Keeps a running sum in its register: left alone, the compiler regroups unrolled sums and spills their terms.
template <class V> INLINE void pin([[maybe_unused]] V& value) {
#if QX_EMULATED
#elif QX_AVX512 || QX_AVX2
  asm("" : "+v"(value));
#elif QX_NEON
  asm("" : "+w"(value));
#endif
}

INLINE U32 load_bytes(const void* from) {
#if QX_AVX512
  return (U32)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif QX_AVX2
  return (U32)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Vector<uint8_t> >(from), U32);
#endif
}

INLINE U32 load_shorts(const void* from) {
#if QX_AVX512
  return (U32)_mm512_cvtepu16_epi32(load<__m256i>(from));
#elif QX_AVX2
  return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Vector<uint16_t> >(from), U32);
#endif
}

// Each lane is below 65536.
INLINE void store_shorts(void* to, U32 values) {
#if QX_AVX2
  const __m256i both = (__m256i)values;
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  store(to, __builtin_convertvector(values, Vector<uint16_t>));
#endif
}

// 32 lanes, each within int8.
INLINE void store_32_bytes(int8_t* to, const I32* values) {
#if QX_AVX2
  const __m256i low = _mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]);
  const __m256i high = _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]);
  store(to, permute((U32)_mm256_packs_epi16(low, high), U32{0, 4, 1, 5, 2, 6, 3, 7}));
#else
  // In one step, GCC would narrow each lane on its own.
  UNROLL for (int v = 0; v < 32 / LANES; v++) store(
      to + v * LANES, __builtin_convertvector(__builtin_convertvector(values[v], Vector<int16_t>), Vector<int8_t>));
#endif
}

// To nearest, for magnitudes below 2^22.
INLINE I32 to_integer(F32 values) { return (I32)((U32)(values + 0x1.8p23f) - 0x4B400000); }

INLINE F32 load_halves(const void* from) {
#if QX_AVX512
  return (F32)_mm512_cvtph_ps(load<__m256i>(from));
#elif QX_AVX2
  return (F32)_mm256_cvtph_ps(load<__m128i>(from));
#elif QX_NEON
  return (F32)vcvt_f32_f16(load<float16x4_t>(from));
#else
  const U32 halves = load_shorts(from), magnitude = halves & 0x7FFF;
  const U32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? U32{} + (224 << 23) : U32{} + (112 << 23));
  return (F32)((magnitude < 0x400 ? (U32)(to_float(magnitude) * 0x1p-24f) : normal) | (halves & 0x8000) << 16);
#endif
}

INLINE void store_halves(void* to, F32 values) {
#if QX_AVX512
  store(to, _mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT));
#elif QX_AVX2
  store(to, _mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT));
#elif QX_NEON
  store(to, vcvt_f16_f32((float32x4_t)values));
#else
  const U32 magnitude = (U32)values & 0x7FFFFFFF;
  U32 halves = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  halves = magnitude < (113 << 23) ? (U32)((F32)magnitude + 0.5f) - 0x3F000000 : halves;
  halves = magnitude >= (143u << 23) ? U32{} + 0x7C00 : halves;
  halves = magnitude > 0x7F800000 ? U32{} + 0x7E00 : halves;
  store_shorts(to, halves | ((U32)values >> 16 & 0x8000));
#endif
}

// The two float16 values in each lane.
INLINE void split_halves(U32 pairs, F32& low, F32& high) {
#if QX_AVX2
  const U32 order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A, 0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)pairs, (__m256i)order), 0xD8);
  low = (F32)_mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
  high = (F32)_mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
#else
  const auto lows = __builtin_convertvector(pairs, Vector<uint16_t>);
  const auto highs = __builtin_convertvector(pairs >> 16, Vector<uint16_t>);
  low = load_halves(&lows), high = load_halves(&highs);
#endif
}

// words[indices], with the indices in memory.
INLINE U32 gather(const void* words, const uint32_t* indices) {
  const auto word = [&](int lane) INLINED { return static_cast<const uint8_t*>(words) + 4 * size_t{indices[lane]}; };
#if QX_AVX512 && !QX_EMULATED
  (void)word;
  return (U32)_mm512_mask_i32gather_epi32(__m512i{}, 0xFFFF, load<__m512i>(indices), words, 4);
#elif QX_AVX2
  // Faster than the gather instruction on AMD's cores.
  const auto pair = [&](int lane) INLINED {
    return _mm256_blend_epi32((__m256i)splat_word(word(lane)), (__m256i)splat_word(word(lane + 1)), 0xAA);
  };
  const __m256i low = _mm256_blend_epi32(pair(0), pair(2), 0xCC), high = _mm256_blend_epi32(pair(4), pair(6), 0xCC);
  return (U32)_mm256_blend_epi32(low, high, 0xF0);
#else
  U32 result;
  UNROLL for (int lane = 0; lane < LANES; lane++) result[lane] = load<uint32_t>(word(lane));
  return result;
#endif
}

#if QX_AVX512 && !QX_EMULATED
#define QX_PERMUTED_GRIDS 1
// One of 64 << BITS shorts for each short of `indices`, which gives the low six bits of its index. The higher ones are
// in `masks`. Three times as fast as a gather.
template <int BITS> INLINE U32 look_up_shorts(const uint16_t* table, U32 indices, const uint32_t* masks) {
  if constexpr (BITS == 0) {
    return (U32)_mm512_permutex2var_epi16(load<__m512i>(table), (__m512i)indices, load<__m512i>(table + 32));
  } else {
    const U32 low = look_up_shorts<BITS - 1>(table, indices, masks);
    const U32 high = look_up_shorts<BITS - 1>(table + (32 << BITS), indices, masks);
    return (U32)_mm512_mask_blend_epi16(masks[BITS - 1], (__m512i)low, (__m512i)high);
  }
}
INLINE uint32_t shorts_with(U32 shorts, uint32_t bits) {
  return _mm512_test_epi16_mask((__m512i)shorts, _mm512_set1_epi32(bits));
}
#else
#define QX_PERMUTED_GRIDS 0
#endif

// table[indices % 16]
INLINE F32 look_up(const float* table, U32 indices) {
#if QX_AVX512
  return permute(load<F32>(table), indices);
#elif QX_AVX2
  return (I32)(indices << 28) < 0 ? permute(load<F32>(table + 8), indices) : permute(load<F32>(table), indices);
#else
  F32 result;
  UNROLL for (int lane = 0; lane < LANES; lane++) result[lane] = table[indices[lane] % 16];
  return result;
#endif
}

// Sums the products of int16 pairs into their lane.
INLINE U32 dot_pairs(U32 total, U32 a, U32 b) {
#if QX_AVX512
  return (U32)_mm512_dpwssd_epi32((__m512i)total, (__m512i)a, (__m512i)b);
#elif QX_AVX2
  return total + (U32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif QX_NEON
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return total + (U32)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return total + (U32)(((I32)(a << 16) >> 16) * ((I32)(b << 16) >> 16)) + (U32)(((I32)a >> 16) * ((I32)b >> 16));
#endif
}

// Adds `factor` times the sum of each lane's four bytes; `factor` fills both halves of its lane.
INLINE U32 add_byte_sums(U32 total, U32 bytes, U32 factor) {
#if QX_AVX512
  return dot_pairs(total, (U32)_mm512_maddubs_epi16((__m512i)bytes, _mm512_set1_epi8(1)), factor);
#elif QX_AVX2
  return dot_pairs(total, (U32)_mm256_maddubs_epi16((__m256i)bytes, _mm256_set1_epi8(1)), factor);
#else
  return dot_pairs(total, (bytes & 0x00FF00FF) + (bytes >> 8 & 0x00FF00FF), factor);
#endif
}

#if QX_INT8

// The entries of a table of 16 bytes, repeated across the vector, that each byte of `nibbles` selects.
INLINE U32 look_up_bytes(U32 table, U32 nibbles) {
#if QX_AVX512
  return (U32)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
#elif QX_AVX2
  return (U32)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
#else
  return (U32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
#endif
}

// Whether Dot<8> wants its weights as signed bytes. Narrower ones are always unsigned.
constexpr bool SIGNED_BYTES = LANES == 4;
// Whether Dot<8> also needs each even activation and the next to sum to within +-128: AVX2 adds their two products in
// 16 bits, and saturates.
constexpr bool PAIRS_SATURATE = LANES == 8;

// The sum of up to eight products of a quad of weights, BITS wide, and a quad of activations within +-127.
template <int BITS> struct Dot {
  U32 total{};
#if QX_AVX2
  // Pairs of products are added in 16 bits for as long as they cannot overflow.
  static constexpr int RUN = BITS <= 4 ? 8 : BITS <= 6 ? 128 >> BITS : 1;
  U16 run{};
  INLINE void add(int index, int count, U32 weights, U32 x) {
    const U16 products = (U16)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    run = index % RUN ? run + products : products;
    pin(run);
    if ((index + 1) % RUN && index + 1 < count) return;
    total = dot_pairs(total, (U32)run, U32{} + 0x00010001);
    pin(total);
  }
#elif QX_AVX512
  INLINE void add(int, int, U32 weights, U32 x) {
    total = (U32)_mm512_dpbusd_epi32((__m512i)total, (__m512i)weights, (__m512i)x);
    pin(total);
  }
#else
  INLINE void add(int, int, U32 weights, U32 x) {
    total = (U32)vdotq_s32((int32x4_t)total, (int8x16_t)weights, (int8x16_t)x);
  }
#endif
};

#endif  // QX_INT8

}  // namespace
}  // namespace qx
