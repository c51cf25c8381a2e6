/* NEON with int8 matrix multiplies, as on a Neoverse V1. smmla takes two tokens and two rows of
 * eight columns, 32 multiply-adds. A single token has no pair, so it uses sdot.
 *
 *     operands   [r0 r1 r2 r3] x 4 columns, twice   ->   [r0 r1] x 8 columns, [r2 r3] x 8 columns
 *     scales     [r0 r1 r2 r3]   ->   [r0 r1 r0 r1], [r2 r3 r2 r3]
 *     totals     [t0r0 t0r1 t1r0 t1r1], [t0r2 t0r3 t1r2 t1r3]   ->   t0's four rows, t1's four rows
 */
#define TILE_TOKENS 4
#define TILE_VECTORS 2
#define DECODE_VECTORS 4
#define PAIRED_TOKENS
#include "kernels/arm/sdot.h"

INLINE vi low_halves(vi a, vi b) { return (vi)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
INLINE vi high_halves(vi a, vi b) { return (vi)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }

INLINE void pair_operands(vi *first, vi *second) {
    vi a = *first, b = *second;
    *first = vzip1q_s32(a, b);
    *second = vzip2q_s32(a, b);
}

INLINE void pair_scales(vi *scales) {
    scales[1] = high_halves(scales[0], scales[0]);
    scales[0] = low_halves(scales[0], scales[0]);
}

/* Four steps, for the whole tile. */
INLINE void paired_steps(vi *sums, const vi (*w)[TILE_VECTORS], const dot_words *a) {
    EACH(half, 2) {
        vi pairs[TILE_TOKENS / 2];
        EACH(p, TILE_TOKENS / 2)
            pairs[p] = half ? high_halves((vi)a[2 * p], (vi)a[2 * p + 1])
                            : low_halves((vi)a[2 * p], (vi)a[2 * p + 1]);
        EACH(rows, 2) EACH(v, TILE_VECTORS) EACH(p, TILE_TOKENS / 2) {
            vi *sum = &sums[(2 * p + rows) * TILE_VECTORS + v];
            __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(*sum) : "w"(pairs[p]), "w"(w[2 * half + rows][v]));
        }
    }
}

INLINE void unpair_totals(vi *totals) {
    EACH(p, TILE_TOKENS / 2) EACH(v, TILE_VECTORS) {
        vi *first = &totals[2 * p * TILE_VECTORS + v], *second = first + TILE_VECTORS;
        vi a = *first, b = *second;
        *first = low_halves(a, b);
        *second = high_halves(a, b);
    }
}

#include "kernels/set.h"
KERNEL_SET(i8mm)
