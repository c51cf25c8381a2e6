/* Steps by sdot: four rows times the four activations in one lane, 16 multiply-adds. */
#define RUNNING_SUMS true
#include "kernels/arm/neon.h"

typedef vi dot_sum;
typedef int8x16_t dot_words;

INLINE int run_length(format f) { return f.group; }
INLINE bool is_corrected(format f) { return f.zero_point && !is_wide(f); }
INLINE int32_t correction(format f, vi sums) { return -f.zero_point * vaddvq_s32(sums); }
INLINE dot_words load_words(const int32_t *from) { return (int8x16_t)vld1q_s32(from); }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, splat_i(start); }
INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) { return (void)f, (void)multiples, sum; }

INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    (void)f, (void)first;
    /* Given the intrinsic, GCC 12 moves the sums between registers at every fourth step. */
#define SDOT(lane) __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(w), "w"(words))
    switch (index) {
    case 0: SDOT(0); break;
    case 1: SDOT(1); break;
    case 2: SDOT(2); break;
    default: SDOT(3);
    }
    return sum;
}

#include "kernels/signed_bytes.h"
