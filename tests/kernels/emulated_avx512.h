// AVX-512 on AVX2: SIMDe's versions of the integer products, and the conversions that it lacks, as two halves.
#define QX_EMULATED 1
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>

template <class Result, class Half, class Whole, class Convert> Result by_halves(Whole whole, Convert convert) {
  union {
    Whole whole;
    Half halves[2];
  } in{whole};
  union {
    decltype(convert(in.halves[0])) halves[2];
    Result whole;
  } out{{convert(in.halves[0]), convert(in.halves[1])}};
  return out.whole;
}
#define _mm512_cvtepu8_epi32(x) \
  by_halves<__m512i, long long>(x, [](long long h) { return _mm256_cvtepu8_epi32(__m128i{h}); })
#define _mm512_cvtepu16_epi32(x) by_halves<__m512i, __m128i>(x, [](__m128i h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtph_ps(x) by_halves<__m512, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, mode) by_halves<__m256i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
