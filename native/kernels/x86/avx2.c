/* AVX2, with FMA and F16C.
 *
 * Steps are vpmaddubsw, summed in 16 bits over a whole run. Those sums may wrap: the run starts from
 * minus what the codes' zero point adds, and its true total fits. For weights of up to 6 bits it always
 * does. For larger ones, and the longer runs of the IQ2 and IQ3 types, whole_bytes.h makes activations
 * for which it does.
 */
#include <immintrin.h>

#define TILE_TOKENS 4
#include "kernels/x86/ymm.h"

typedef vi dot_sum;
typedef const int32_t *dot_words;

INLINE bool is_corrected(format f) { return f.zero_point; }
INLINE int run_length(format f) { return is_wide(f) ? 16 : f.group; }
INLINE vi operand(format f, vu codes) { return (void)f, (vi)codes; }

/* Two 16-bit corrections: for bytes 0 and 1 of each quad, and for bytes 2 and 3. */
INLINE int32_t correction(format f, vi sums) {
    __m128i x = _mm_add_epi32(_mm256_castsi256_si128(I(sums)), _mm256_extracti128_si256(I(sums), 1));
    x = _mm_madd_epi16(_mm_packs_epi32(x, x), _mm_set1_epi16((short)-f.zero_point));
    return _mm_cvtsi128_si32(_mm_shufflelo_epi16(x, 0x08));
}

INLINE dot_words load_words(const int32_t *from) { return from; }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, splat_i(start); }

INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    __m256i products = _mm256_maddubs_epi16(I(w), _mm256_set1_epi32(words[index]));
    if (first && !is_corrected(f)) return (vi)products;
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
