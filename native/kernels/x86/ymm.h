/* What the sets with 256-bit vectors share. */
#define LANES 8
#define REGISTERS 16
#define TILE_VECTORS 2
#define DECODE_VECTORS 4
#define FLOAT_VECTORS 2
#define VECTOR_REGISTER "+x"
#include "kernels/vectors.h"

#define I(x) ((__m256i)(x))
#define HALVES(join, x) join(_mm256_castps256_ps128((__m256)(x)), _mm256_extractf128_ps((__m256)(x), 1))

INLINE vf madd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf max_f(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi max_i(vi a, vi b) { return (vi)_mm256_max_epi32(I(a), I(b)); }
INLINE vi round_i(vf x) { return (vi)_mm256_cvtps_epi32(x); }

INLINE __m128 max_as_ints(__m128 a, __m128 b) { return (__m128)_mm_max_epi32((__m128i)a, (__m128i)b); }

#define FOLD(join, x)                          \
    __m128 y = HALVES(join, x);                \
    y = join(y, _mm_movehl_ps(y, y));          \
    y = join(y, _mm_movehdup_ps(y))

INLINE float sum_lanes(vf x) { FOLD(_mm_add_ps, x); return y[0]; }
INLINE float max_lanes_f(vf x) { FOLD(_mm_max_ps, x); return y[0]; }
INLINE int32_t max_lanes_i(vi x) { FOLD(max_as_ints, x); return _mm_cvtsi128_si32((__m128i)y); }

INLINE vf load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vu load_u16(const void *from) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vi load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE void store_f16(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }

INLINE vb look_up(const void *table, vb indices) {
    return (vb)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), I(indices));
}

INLINE void store_words(void *to, vi q) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(I(q)), _mm256_extracti128_si256(I(q), 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}
