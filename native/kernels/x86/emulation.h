/* For tests only: the AVX-512 intrinsics on a CPU with AVX2. QEMU has no AVX-512, so they come from
 * SIMDe, and the conversions and reductions that its older releases lack are two AVX2 halves. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

typedef union {
    __m512i whole;
    __m512 floats;
    __m256i half[2];
    __m256 float_half[2];
    int32_t lane[16];
    float float_lane[16];
} emulated;

#define JOINED(low, high) ((emulated){.half = {(__m256i)(low), (__m256i)(high)}})
#define HALF(x, i) ((emulated){.whole = (__m512i)(x)}.half[i])
#define LANE_BY_LANE(type, field, x, expression)         \
    __extension__({                                      \
        emulated all = {.whole = (__m512i)(x)};          \
        type a = all.field[0];                           \
        for (int lane = 1; lane < 16; lane++) {          \
            type b = all.field[lane];                    \
            a = (expression);                            \
        }                                                \
        a;                                               \
    })

static inline __m128i low_bytes(__m512i x) {
    int8_t bytes[16];
    for (int i = 0; i < 16; i++) bytes[i] = (int8_t)(emulated){.whole = x}.lane[i];
    return _mm_loadu_si128((const __m128i *)bytes);
}

#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_reduce_add_epi32
#undef _mm512_reduce_max_epi32

#define EACH_128(convert, x) JOINED(convert(_mm256_castsi256_si128(x)), convert(_mm256_extracti128_si256(x, 1)))
#define _mm512_cvtps_epi32(x) \
    JOINED(_mm256_cvtps_epi32((__m256)HALF(x, 0)), _mm256_cvtps_epi32((__m256)HALF(x, 1))).whole
#define _mm512_cvtph_ps(x) EACH_128(_mm256_cvtph_ps, x).floats
#define _mm512_cvtps_ph(x, mode) \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)HALF(x, 1), mode), _mm256_cvtps_ph((__m256)HALF(x, 0), mode))
#define _mm512_cvtepu16_epi32(x) EACH_128(_mm256_cvtepu16_epi32, x).whole
#define _mm512_cvtepi8_epi32(x) \
    JOINED(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))).whole
#define _mm512_cvtepi32_epi8(x) low_bytes(x)
#define _mm512_reduce_add_ps(x) LANE_BY_LANE(float, float_lane, x, a + b)
#define _mm512_reduce_max_ps(x) LANE_BY_LANE(float, float_lane, x, a > b ? a : b)
#define _mm512_reduce_add_epi32(x) LANE_BY_LANE(int32_t, lane, x, a + b)
#define _mm512_reduce_max_epi32(x) LANE_BY_LANE(int32_t, lane, x, a > b ? a : b)
