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
            EACH(i, 8) q[i] = quad_at(f, rows, g, 4 * i);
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

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

typedef uint16_t halves __attribute__((vector_size(16)));

/* Transpose 16 bytes of each of 16 / size rows, by interleaving the upper rows with the lower ones. */
INLINE void transpose(int size, const uint8_t *from, size_t row_bytes, uint8_t *to) {
    int count = 16 / size;
    words x[8], y[8];
    EACH(i, count) memcpy(&x[i], from + (size_t)i * row_bytes, 16);
    EACH(round, size == 2 ? 3 : 2) {
        EACH(i, count / 2) {
            words a = x[i], b = x[i + count / 2];
            y[2 * i] = size == 2 ? (words)SHUFFLE(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11) : SHUFFLE(words, a, b, 0, 4, 1, 5);
            y[2 * i + 1] = size == 2 ? (words)SHUFFLE(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(words, a, b, 2, 6, 3, 7);
        }
        EACH(i, count) x[i] = y[i];
    }
    EACH(i, count) memcpy(to + i * size * NP_PANEL, &x[i], 16);
}

/* Move the rows' fields of one size, which lie from one byte to another. */
INLINE void pack_fields(int size, size_t start, size_t end, const uint8_t *from, int rows, size_t row_bytes, uint8_t *to) {
    size_t at = start, width = (size_t)size;
    for (; size > 1 && rows == NP_PANEL && at + 16 <= end; at += 16)
        for (size_t row = 0; row < NP_PANEL; row += 16 / width)
            transpose(size, from + row * row_bytes + at, row_bytes, to + at * NP_PANEL + row * width);
    for (; at < end; at += width)
        for (size_t row = 0; row < (size_t)rows; row++) memcpy(to + at * NP_PANEL + row * width, from + row * row_bytes + at, width);
}

INLINE void pack_panel(format f, const uint8_t *from, int rows, size_t row_bytes, uint8_t *to) {
    if (f.block == 1) {
        pack_fields(f.bytes, 0, row_bytes, from, rows, row_bytes, to);
        return;
    }
    for (size_t at = 0; at < row_bytes; at += (size_t)f.bytes) {
        uint8_t *block = to + at * NP_PANEL;
        pack_fields(f.words == 1 ? 1 : 2, 0, (size_t)f.words, from + at, rows, row_bytes, block);
        pack_fields(4, (size_t)f.words, (size_t)f.words_end, from + at, rows, row_bytes, block);
        pack_fields(2, (size_t)f.words_end, (size_t)f.bytes, from + at, rows, row_bytes, block);
        if (f.type == NP_Q5_0 || f.type == NP_Q5_1 || f.type == NP_Q5_K || f.type == NP_Q6_K) fold_codes(f, block);
        if (f.type == NP_Q4_K || f.type == NP_Q5_K) fold_scales(block);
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
