/* NEON without dot products, as on a Cortex-A72. Products of bytes are 16 bits wide: weights of up
 * to 7 bits sum in them over a whole run, and whole bytes are widened at each step. */
#define TILE_TOKENS 4
#define TILE_VECTORS 2
#define DECODE_VECTORS 4
#include "kernels/arm/neon.h"

typedef struct {
    vi low, high; /* rows 0 and 1; rows 2 and 3 */
} dot_sum;
typedef const int32_t *dot_words;

INLINE int run_length(format f) { return is_wide(f) || f.reach * 127 * (f.group / 4) <= INT16_MAX ? f.group : 16; }
INLINE dot_words load_words(const int32_t *from) { return from; }
INLINE dot_sum dot_start(format f, int32_t start) { return (void)f, (void)start, (dot_sum){{0}, {0}}; }

INLINE dot_sum dot_step(format f, dot_sum sum, vi weights, dot_words words, int index, bool first) {
    int8x16_t w = (int8x16_t)weights, a = (int8x16_t)vld1q_dup_s32(words + index);
    if (!is_wide(f) && !first)
        return (dot_sum){(vi)vmlal_s8((int16x8_t)sum.low, vget_low_s8(w), vget_low_s8(a)),
                         (vi)vmlal_high_s8((int16x8_t)sum.high, w, a)};
    int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(a)), high = vmull_high_s8(w, a);
    if (!is_wide(f)) return (dot_sum){(vi)low, (vi)high};
    if (first) return (dot_sum){vpaddlq_s16(low), vpaddlq_s16(high)};
    return (dot_sum){vpadalq_s16(sum.low, low), vpadalq_s16(sum.high, high)};
}

INLINE vi dot_total(format f, dot_sum sum, const int32_t *multiples) {
    (void)multiples;
    if (is_wide(f)) return vpaddq_s32(sum.low, sum.high);
    return vpaddq_s32(vpaddlq_s16((int16x8_t)sum.low), vpaddlq_s16((int16x8_t)sum.high));
}

#include "kernels/signed_bytes.h"

#include "kernels/set.h"
KERNEL_SET(neon)
