/* Steps by sdot: four rows times the four activations in one lane, 16 multiply-adds. */
#define RUNNING_SUMS true
#include "kernels/arm/neon.h"

typedef vi dot_sum;
typedef int8x16_t dot_words;

INLINE dot_words load_words(const int32_t *from) { return (int8x16_t)vld1q_s32(from); }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, (void)start, (vi){0}; }
INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) { return (void)f, (void)multiples, sum; }

INLINE dot_sum dot_step(format f, dot_sum sum, vi w, dot_words words, int index, bool first) {
    (void)f, (void)first;
    switch (index) {
    case 0: return vdotq_laneq_s32(sum, (int8x16_t)w, words, 0);
    case 1: return vdotq_laneq_s32(sum, (int8x16_t)w, words, 1);
    case 2: return vdotq_laneq_s32(sum, (int8x16_t)w, words, 2);
    default: return vdotq_laneq_s32(sum, (int8x16_t)w, words, 3);
    }
}

#include "kernels/signed_bytes.h"
