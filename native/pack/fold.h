/* Lay out fields of five and six bits as kernels/folded.h has them. `w` is the words of a GGUF block. */
#ifndef NP_FOLD_H
#define NP_FOLD_H

#include "kernels/folded.h"
#include "pack/transpose.h"

/* The quad at column 32 * g + i. In GGUF, its low four bits are apart from the others. */
INLINE vu quad_at(format f, const vu *w, int g, int i) {
    vu low, high;
    if (f.type == NP_Q6_K) {
        low = w[g / 4 * 16 + g % 2 * 8 + i / 4] >> g / 2 % 2 * 4;
        high = w[32 + g / 4 * 8 + i / 4] >> g % 4 * 2 & 0x03030303;
    } else if (f.type == NP_Q5_K) {
        low = w[11 + g / 2 * 8 + i / 4] >> g % 2 * 4;
        high = w[3 + i / 4] >> g & 0x01010101;
    } else { /* Q5_0 and Q5_1: code n's fifth bit is bit n of one word */
        low = w[1 + i % 16 / 4] >> i / 16 * 4;
        high = w[0] >> i & 15;
        high |= high << 14;
        high = (high | high << 7) & 0x01010101;
    }
    return (low & 0x0F0F0F0F) | high << 4;
}

#define WORD(n) w[n]
/* Flip the bits of word n that, shifted down, are the wrong ones of the quad under the mask. */
#define MEND(UNFOLD, quad, n, shift, mask) w[n] ^= ((UNFOLD(WORD, quad) ^ q[quad]) & 0x01010101u * mask) << shift

INLINE void put_six(const vu *q, uint8_t *rows, int byte) {
    vu w[3] = {q[0], q[1], q[2]};
    MEND(UNFOLD_SIX, 3, 0, 6, 0x03);
    MEND(UNFOLD_SIX, 3, 1, 4, 0x0C);
    MEND(UNFOLD_SIX, 3, 2, 2, 0x30);
    EACH(n, 3) put(rows, byte + 4 * n, w[n]);
}

/* In this order, no step disturbs what an earlier one has mended. */
INLINE void put_five(const vu *q, uint8_t *rows, int byte) {
    vu w[5] = {q[0], q[1], q[2], q[3], q[4]};
    MEND(UNFOLD_FIVE, 5, 3, 3, 0x18);
    MEND(UNFOLD_FIVE, 6, 4, 3, 0x18);
    MEND(UNFOLD_FIVE, 7, 3, 2, 0x08);
    MEND(UNFOLD_FIVE, 7, 4, 1, 0x10);
    MEND(UNFOLD_FIVE, 5, 0, 5, 0x07);
    MEND(UNFOLD_FIVE, 6, 1, 5, 0x07);
    MEND(UNFOLD_FIVE, 7, 2, 5, 0x07);
    EACH(n, 5) put(rows, byte + 4 * n, w[n]);
}

#undef MEND
#undef WORD

INLINE void fold_codes(format f, const vu *w, uint8_t *rows) {
    for (int g = 0; g < f.block / 32; g++) {
        vu q[8];
        EACH(i, 8) q[i] = quad_at(f, w, g, 4 * i);
        if (f.type == NP_Q6_K)
            EACH(half, 2) put_six(q + 4 * half, rows, 24 * g + 12 * half);
        else
            put_five(q, rows, (f.type == NP_Q5_K ? 16 : f.words) + 20 * g);
    }
    EACH(n, f.type == NP_Q6_K ? 4 : 0) put(rows, 192 + 4 * n, w[48 + n]);
}

/* GGUF keeps the top bits of the last four scales, and minimums, above the first four. */
INLINE void fold_scales(const vu *w, uint8_t *rows) {
    vu q[4];
    EACH(which, 2) {
        q[2 * which] = w[which] & 0x3F3F3F3F;
        q[2 * which + 1] = (w[2] >> 4 * which & 0x0F0F0F0F) | (w[which] >> 2 & 0x30303030);
    }
    put_six(q, rows, 4);
}

#endif
