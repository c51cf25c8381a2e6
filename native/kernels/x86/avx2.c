/* AVX2, with FMA and F16C.
 *
 * Steps are vpmaddubsw, summed in 16 bits over a whole run. Those sums may wrap: the run starts from
 * minus what the codes' offset adds, and its true total fits. For weights of up to 6 bits it always
 * does. For whole bytes, whole_bytes.h makes activations for which it does.
 */
#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define TILE_TOKENS 4
#define TILE_VECTORS 2
#define DECODE_VECTORS 4
#define FLOAT_VECTORS 2
/* Prefetch instructions alone cannot keep enough of a Zen 3's reads in flight. Its own prefetcher does,
 * given two streams and little to compute, as with Q8_0 and floats. */
#define READS_PAIRS true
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

typedef vi dot_sum;
typedef const int32_t *dot_words;

INLINE bool is_seeded(format f) { return f.offset; }
INLINE int run_length(format f) { return f.reach * 127 * (f.group / 2) <= INT16_MAX ? f.group : 16; }
INLINE vi operand(format f, vu codes) { return (void)f, (vi)codes; }

INLINE void store_words(void *to, vi q) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(I(q)), _mm256_extracti128_si256(I(q), 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

/* Two 16-bit seeds: for bytes 0 and 1 of each quad, and for bytes 2 and 3. */
INLINE int32_t seed(format f, vi sums) {
    __m128i x = _mm_add_epi32(_mm256_castsi256_si128(I(sums)), _mm256_extracti128_si256(I(sums), 1));
    x = _mm_madd_epi16(_mm_packs_epi32(x, x), _mm_set1_epi16((short)-f.offset));
    return _mm_cvtsi128_si32(_mm_shufflelo_epi16(x, 0x08));
}

INLINE dot_words load_words(const int32_t *from) { return from; }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, splat_i(start); }

INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    __m256i products = _mm256_maddubs_epi16(I(w), _mm256_set1_epi32(words[index]));
    if (first && !is_seeded(f)) return (vi)products;
    /* Given an intrinsic, compilers regroup these sums into a tree, which spills. */
    __asm__("vpaddw %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(products));
    return sum;
}

INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) {
    return (vi)_mm256_madd_epi16(I(sum), is_wide(f) ? _mm256_set1_epi32(*multiples) : _mm256_set1_epi16(1));
}

INLINE vi dot_scale(format f, vi scale) {
    vi low_half_twice = 0x01000100 + 0x04040404 * (vi){0, 1, 2, 3, 0, 1, 2, 3};
    return is_wide(f) ? scale : (vi)_mm256_shuffle_epi8(I(scale), I(low_half_twice));
}

INLINE vi dot_add_scaled(format f, vi total, dot_sum sum, const int32_t *multiples, vi scale) {
    return total + (is_wide(f) ? dot_total(f, sum, multiples) * scale : (vi)_mm256_madd_epi16(I(sum), I(scale)));
}

#include "kernels/x86/whole_bytes.h"

#include "kernels/set.h"
KERNEL_SET(avx2)
