/* Transpose GGUF rows into the panels that kernels/formats.h draws. */
#include <string.h>

#include "kernels/folded.h"
#include "kernels/formats.h"

size_t np_panel_bytes(int type, int columns) {
    format f = format_of(type);
    return (size_t)(columns / f.block) * (size_t)f.bytes * NP_PANEL;
}

/* The same word of four rows. */
typedef uint32_t words __attribute__((vector_size(16)));

INLINE words get(const uint8_t *rows, int byte) {
    words x;
    memcpy(&x, rows + byte * NP_PANEL, sizeof x);
    return x;
}

INLINE void put(uint8_t *rows, int byte, words x) { memcpy(rows + byte * NP_PANEL, &x, sizeof x); }

/* A quad of a transposed block, as GGUF lays it out: its low four bits are apart from the others. */
INLINE words quad_at(format f, const uint8_t *rows, int g, int i) {
    words low, high;
    if (f.type == NP_Q6_K) {
        low = get(rows, g / 4 * 64 + g % 2 * 32 + i) >> g / 2 % 2 * 4;
        high = get(rows, g / 4 * 32 + 128 + i) >> g % 4 * 2 & 0x03030303;
    } else if (f.type == NP_Q5_K) {
        low = get(rows, g / 2 * 32 + 48 + i) >> g % 2 * 4;
        high = get(rows, 16 + i) >> g & 0x01010101;
    } else { /* Q5_0 and Q5_1: code n's fifth bit is bit n of one word */
        low = get(rows, f.words + 4 + i % 16) >> i / 16 * 4;
        high = get(rows, f.words) >> i & 15;
        high = (high | high << 7 | high << 14 | high << 21) & 0x01010101;
    }
    return (low & 0x0F0F0F0F) | high << 4;
}

#define WORD(n) w[n]
/* Flip the bits of word n that, shifted down, are the wrong ones of the quad under the mask. */
#define MEND(UNFOLD, quad, n, shift, mask) w[n] ^= ((UNFOLD(WORD, quad) ^ q[quad]) & 0x01010101u * mask) << shift

INLINE void fold_six(const words *q, words *w) {
    memcpy(w, q, 3 * sizeof *q);
    MEND(UNFOLD_SIX, 3, 0, 6, 0x03);
    MEND(UNFOLD_SIX, 3, 1, 4, 0x0C);
    MEND(UNFOLD_SIX, 3, 2, 2, 0x30);
}

/* In this order, no step disturbs what an earlier one has mended. */
INLINE void fold_five(const words *q, words *w) {
    memcpy(w, q, 5 * sizeof *q);
    MEND(UNFOLD_FIVE, 5, 3, 3, 0x18);
    MEND(UNFOLD_FIVE, 6, 4, 3, 0x18);
    MEND(UNFOLD_FIVE, 7, 3, 2, 0x08);
    MEND(UNFOLD_FIVE, 7, 4, 1, 0x10);
    MEND(UNFOLD_FIVE, 5, 0, 5, 0x07);
    MEND(UNFOLD_FIVE, 6, 1, 5, 0x07);
    MEND(UNFOLD_FIVE, 7, 2, 5, 0x07);
}

/* Lay a transposed block's codes out again, as folded.h has them. */
INLINE void fold_codes(format f, uint8_t *block) {
    int bits = f.type == NP_Q6_K ? 6 : 5, start = f.type == NP_Q5_K ? 16 : f.words;
    for (uint8_t *rows = block; rows < block + 4 * NP_PANEL; rows += sizeof(words)) {
        words folded[8 * 6];
        for (int g = 0; g < f.block / 32; g++) {
            words q[8], *w = folded + g * bits;
            _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++) q[i] = quad_at(f, rows, g, 4 * i);
            if (bits == 5) {
                fold_five(q, w);
            } else {
                fold_six(q, w);
                fold_six(q + 4, w + 3);
            }
        }
        for (int n = 0; n < f.block / 32 * bits; n++) put(rows, start + 4 * n, folded[n]);
    }
}

/* GGUF keeps the top bits of the last four scales, and minimums, above the first four. */
INLINE void fold_scales(uint8_t *block) {
    for (uint8_t *rows = block; rows < block + 4 * NP_PANEL; rows += sizeof(words)) {
        words q[4], w[3];
        for (int which = 0; which < 2; which++) {
            words first = get(rows, 4 + 4 * which);
            q[2 * which] = first & 0x3F3F3F3F;
            q[2 * which + 1] = (get(rows, 12) >> 4 * which & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
        }
        fold_six(q, w);
        for (int n = 0; n < 3; n++) put(rows, 4 + 4 * n, w[n]);
    }
}

INLINE void pack_block(format f, const uint8_t *from, uint8_t *to, int row) {
    for (int at = 0; at < f.words; at += 2) memcpy(to + at * NP_PANEL + 2 * row, from + at, 2);
    for (int at = f.words; at < f.words_end; at += 4) memcpy(to + at * NP_PANEL + 4 * row, from + at, 4);
    for (int at = f.words_end; at < f.bytes; at += 2)
        memcpy(to + at * NP_PANEL + 2 * row, from + at, 2);
}

/* A few kilobytes of output at a time, so that the scattered writes stay in the first cache. */
INLINE void pack_panel(format f, const uint8_t *from, int rows, size_t row_bytes, uint8_t *to) {
    size_t bytes = (size_t)f.bytes, stretch = (256 / bytes) * bytes;
    for (size_t start = 0; start < row_bytes; start += stretch) {
        size_t end = start + stretch < row_bytes ? start + stretch : row_bytes;
        for (int row = 0; row < rows; row++)
            for (size_t at = start; at < end; at += bytes)
                pack_block(f, from + (size_t)row * row_bytes + at, to + at * NP_PANEL, row);
        for (size_t at = start; at < end; at += bytes) {
            if (f.type == NP_Q5_0 || f.type == NP_Q5_1 || f.type == NP_Q5_K || f.type == NP_Q6_K)
                fold_codes(f, to + at * NP_PANEL);
            if (f.type == NP_Q4_K || f.type == NP_Q5_K) fold_scales(to + at * NP_PANEL);
        }
    }
}

void np_pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
    size_t row_bytes = np_panel_bytes(type, columns) / NP_PANEL;
    for (int first = 0; first < rows; first += NP_PANEL) {
        size_t at = (size_t)first * row_bytes;
        int count = rows - first < NP_PANEL ? rows - first : NP_PANEL;
        switch (type) {
#define CASE(T) \
    case NP_##T: pack_panel(format_of(NP_##T), source + at, count, row_bytes, panels + at); break;
            NP_QUANTIZED(CASE) CASE(F32) CASE(F16) CASE(BF16)
#undef CASE
        }
    }
}
