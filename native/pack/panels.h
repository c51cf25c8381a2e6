/* Transpose GGUF rows into the panels that kernels/formats.h draws.
 *
 * A model that runs from its file packs a panel for each product, so this is a kernel like the others.
 */
#ifndef NP_PANELS_H
#define NP_PANELS_H

#include "pack/fold.h"
#include "pack/recode.h"

/* A type's block in a file. The fields are as a format's. */
typedef struct {
    int block, bytes, words, words_end;
} stored;

INLINE stored stored_as(int type) {
    format f = format_of(type);
    switch (type) {
    case NP_IQ1_S:   return (stored){256,  50, 2,  50};
    case NP_IQ1_M:   return (stored){256,  56, 0,  56};
    case NP_IQ2_XXS: return (stored){256,  66, 2,  66};
    case NP_IQ2_XS:  return (stored){256,  74, 2,  74};
    case NP_IQ2_S:   return (stored){256,  82, 2,  82};
    case NP_IQ3_XXS: return (stored){256,  98, 2,  98};
    case NP_IQ3_S:   return (stored){256, 110, 2, 110};
    case NP_TQ1_0:   return (stored){256,  54, 0,  52};
    case NP_NVFP4:   return (stored){ 64,  36, 0,  36};
    default:         return (stored){f.block, f.bytes, f.words, f.words_end};
    }
}

enum { STRETCH = 256 }; /* bytes of each row that are copied at a time; no block is larger */

/* NVFP4's block of 64 becomes two of 32, each of two scales and four words. */
INLINE void split_nvfp4(const vu *w, int v, uint8_t *to) {
    EACH(half, 2) {
        uint8_t *block = to + half * format_of(NP_NVFP4).bytes * NP_PANEL;
        EACH(s, 2) {
            vu scale = bits_at(w, 16 * half + 8 * s, 8);
            scale &= (vu)(scale != 0x7F) & 0x7F; /* GGUF reads NaN as 0 */
            EACH(lane, LANES) block[s * NP_PANEL + v * LANES + lane] = (uint8_t)scale[lane];
        }
        EACH(n, 4) put(block + 4 * v * LANES, 2 + 4 * n, w[1 + 4 * half + n]);
    }
}

INLINE void pack_words(int type, const uint8_t *from, size_t stride, int v, uint8_t *to) {
    stored s = stored_as(type);
    format f = format_of(held_as(type));
    int count = (s.words_end - s.words) / 4;
    bool is_folded = type == NP_Q5_0 || type == NP_Q5_1 || type == NP_Q5_K || type == NP_Q6_K;
    uint8_t *rows = to + 4 * v * LANES;
    vu w[STRETCH / 4];
    from += (size_t)(v * LANES) * stride + (size_t)s.words;
    if (is_folded || s.bytes != f.bytes) {
        transpose_words(count, from, stride, w, sizeof *w);
    } else {
        transpose_words(count, from, stride, rows + s.words * NP_PANEL, 4 * NP_PANEL);
        EACH(n, type == NP_Q4_K ? 3 : 0) w[n] = (vu)load(rows + (4 + 4 * n) * NP_PANEL);
    }
    if (type == NP_Q4_K || type == NP_Q5_K) fold_scales(w, rows);
    if (is_folded) fold_codes(f, w, rows);
    if (has_codebook(f)) recode_codebook(type, w, rows, to + f.delta_at * NP_PANEL + 2 * v * LANES);
    if (type == NP_TQ1_0) recode_ternary(w, rows);
    if (type == NP_NVFP4) split_nvfp4(w, v, to);
}

INLINE void pack_block(int type, const uint8_t *from, size_t stride, uint8_t *to) {
    stored s = stored_as(type);
    format f = format_of(held_as(type));
    int before = has_codebook(f) ? f.delta_at : 0;
    EACH(n, (s.words + 1) / 2) transpose_field(s.words == 1 ? 1 : 2, from + 2 * n, stride, to + (before + 2 * n) * NP_PANEL);
    ROLLED for (int v = 0; v < PANEL_VECTORS; v++) pack_words(type, from, stride, v, to);
    EACH(n, (s.bytes - s.words_end) / 2)
        transpose_field(2, from + s.words_end + 2 * n, stride, to + (f.words_end + 2 * n) * NP_PANEL);
}

INLINE void pack_floats(size_t size, const uint8_t *from, size_t stride, size_t bytes, uint8_t *to) {
    size_t at = 0;
    for (; at + 16 <= bytes; at += 16)
        for (size_t row = 0; row < NP_PANEL; row += sizeof(vu) / size)
            transpose((int)size, from + row * stride + at, stride, to + at * NP_PANEL + row * size, size * NP_PANEL);
    for (; at < bytes; at += size) transpose_field(size, from + at, stride, to + at * NP_PANEL);
}

/* Pack some bytes of each of a panel's rows, and prefetch as many from `ahead`. Return the end. */
INLINE uint8_t *pack_stretch(int type, const uint8_t *from, size_t stride, size_t bytes, uintptr_t ahead, uint8_t *to) {
    stored s = stored_as(type);
    size_t step = s.block == 1 ? 32 : (size_t)s.bytes;
    for (size_t at = 0; at < bytes; at += step) {
        size_t some = bytes - at < step ? bytes - at : step;
        for (size_t line = 0; line < step * NP_PANEL; line += 64) prefetch_far(ahead + at * NP_PANEL + line);
        if (s.block == 1)
            pack_floats((size_t)s.bytes, from + at, stride, some, to);
        else
            pack_block(type, from + at, stride, to);
        format f = format_of(held_as(type));
        to += (s.block == 1 ? some : (size_t)(s.block / f.block * f.bytes)) * NP_PANEL;
    }
    return to;
}

typedef uint8_t *packer(const uint8_t *from, size_t stride, size_t bytes, uintptr_t ahead, uint8_t *to);

#define PACKER(T)                                                                                             \
    static uint8_t *pack_##T(const uint8_t *from, size_t stride, size_t bytes, uintptr_t ahead, uint8_t *to) { \
        return pack_stretch(NP_##T, from, stride, bytes, ahead, to);                                          \
    }
NP_QUANTIZED(PACKER) NP_HELD_AS_OTHERS(PACKER) PACKER(F32) PACKER(F16)
#undef PACKER

/* Rows go through a copy if some are missing, or if they would all fall in a few sets of the first cache. */
static void pack_copies(packer *pack_some, size_t step, const uint8_t *from, int rows, size_t row_bytes, uint8_t *to) {
    _Alignas(64) uint8_t copy[NP_PANEL][STRETCH];
    memset(copy + rows, 0, (size_t)(NP_PANEL - rows) * STRETCH);
    for (size_t at = 0; at < row_bytes; at += step) {
        size_t bytes = row_bytes - at < step ? row_bytes - at : step;
        for (size_t row = 0; row < (size_t)rows; row++) {
            const uint8_t *part = from + row * row_bytes + at;
            if (bytes == STRETCH)
                EACH(i, STRETCH / (int)sizeof(vf)) store(copy[row] + i * 4 * LANES, load(part + i * 4 * LANES));
            else
                memcpy(copy[row], part, bytes);
        }
        to = pack_some(*copy, STRETCH, bytes, (uintptr_t)from + (row_bytes + at) * NP_PANEL, to);
    }
}

static void pack(int type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
#define PACKER(T) [NP_##T] = pack_##T,
    static packer *const packers[] = {NP_QUANTIZED(PACKER) NP_HELD_AS_OTHERS(PACKER) PACKER(F32) PACKER(F16)[NP_BF16] = pack_F16};
#undef PACKER
    size_t row_bytes = np_row_bytes(type, columns), panel_bytes = np_panel_bytes(type, columns);
    size_t block = (size_t)stored_as(type).bytes;
    for (; rows > 0; rows -= NP_PANEL, panels += panel_bytes) {
        if (rows < NP_PANEL || row_bytes % 1024 == 0)
            pack_copies(packers[type], STRETCH / block * block, source, np_min(rows, NP_PANEL), row_bytes, panels);
        else
            packers[type](source, row_bytes, row_bytes, (uintptr_t)source + row_bytes * NP_PANEL, panels);
        if (rows > NP_PANEL) source += row_bytes * NP_PANEL;
    }
}

#endif
