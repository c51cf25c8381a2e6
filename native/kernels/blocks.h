/* Decode the fields of a packed chunk: up to 256 columns of a panel. `v` picks LANES of its rows.
 *
 * The byte offsets are those of the GGUF blocks, but see folded.h and levels.h. Each lane does what scalar
 * code would do for a row.
 */
#ifndef NP_BLOCKS_H
#define NP_BLOCKS_H

#include "kernels/fields.h"
#include "kernels/folded.h"
#include "kernels/levels.h"

#define CHUNK 256

INLINE int chunk_bytes(format f) { return CHUNK / f.block * f.bytes * NP_PANEL; }

/* The block that holds a column. */
INLINE const uint8_t *block_at(format f, const uint8_t *chunk, size_t column) {
    return f.block == CHUNK ? chunk : chunk + column / 32 * (size_t)f.bytes * NP_PANEL;
}

INLINE vu non_linear(vu indices) { /* IQ4's sixteen levels, plus 128 */
    static const uint8_t levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
    return (vu)look_up(levels, (vb)indices);
}

INLINE vu doubled_fp4(vu indices) { /* twice each E2M1 number, plus 12 */
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return (vu)look_up(levels, (vb)indices);
}

/* A quad of the codes that folded.h stores in the words from byte `at`. */
INLINE vu unfolded(int bits, const uint8_t *block, size_t at, size_t quad, int v) {
    const uint8_t *words = opaque(block + at * NP_PANEL);
    /* With few registers, reading a word again is cheaper than holding it. */
    if (REGISTERS < 32 && quad >= (bits == 6 ? 3u : 5u)) __asm__ volatile("" : "+r"(words));
#define WORD(n) word_at(words, 4 * (n), v)
    return bits == 6 ? UNFOLD_SIX(WORD, quad) : UNFOLD_FIVE(WORD, quad);
#undef WORD
}

/* The codes of four neighbouring columns, a byte each: 32 * g + i onward, where i < 32. */
INLINE vu codes(format f, const uint8_t *chunk, size_t g, size_t i, int v) {
    const uint8_t *b = opaque(block_at(f, chunk, 32 * g));
    size_t words = (size_t)f.words, nibble = i / 16 * 4;
#define AT(group_start, byte) word_at(opaque(b + (group_start) * NP_PANEL), byte, v)
    if (has_codebook(f)) return level_codes(f, b, g, i, v);
    switch (f.type) {
    case NP_Q4_0:
    case NP_Q4_1: return quad_bits(AT(0, words + i % 16), nibble, 4, 0);
    case NP_Q5_0:
    case NP_Q5_1: return unfolded(5, b, words, i / 4, v);
    case NP_Q8_0: return AT(0, 2 + i) ^ 0x80808080;
    case NP_IQ4_NL: return non_linear(quad_bits(AT(0, 2 + i % 16), nibble, 4, 0));
    case NP_MXFP4: return doubled_fp4(quad_bits(AT(0, 1 + i % 16), nibble, 4, 0));
    case NP_NVFP4: return doubled_fp4(quad_bits(AT(0, 2 + i / 16 * 8 + i % 8), i / 8 % 2 * 4, 4, 0));
    case NP_TQ2_0: return quad_bits(AT(g / 4 * 32, i), g % 4 * 2, 2, 0);
    case NP_IQ4_XS: return non_linear(quad_bits(AT(16 * g, 8 + i % 16), nibble, 4, 0));
    case NP_Q2_K: return quad_bits(AT(g / 4 * 32, 16 + i), g % 4 * 2, 2, 0);
    case NP_Q3_K: return quad_bits(AT(g / 4 * 32, 32 + i), g % 4 * 2, 2, 0) | quad_bits(AT(0, i), g, 1, 2);
    case NP_Q4_K: return quad_bits(AT(g / 2 * 32, 16 + i), g % 2 * 4, 4, 0);
    case NP_Q5_K: return unfolded(5, b, 16 + 20 * g, i / 4, v);
    default: return unfolded(6, b, 24 * g + i / 16 * 12, i / 4 % 4, v); /* Q6_K */
    }
#undef AT
}

/* Q4_K and Q5_K hold eight 6-bit scales (which = 0) and then eight minimums (1), folded like codes. */
INLINE vi six_bits(const uint8_t *b, size_t s, size_t which, int v) {
    size_t quad = 2 * which + s / 4;
#define WORD(n) word_at(b, 4 + 4 * (n), v)
    vu four = quad < 3 ? WORD(quad) : UNFOLD_SIX(WORD, 3);
#undef WORD
    return (vi)(four >> s % 4 * 8 & 63);
}

/* The integer scale of group s, in a block of 256. */
INLINE vi scale(format f, const uint8_t *b, size_t s, int v) {
    if (has_codebook(f)) return level_scale(f, b, s, v);
    switch (f.type) {
    case NP_TQ2_0: return splat_i(1);
    case NP_Q2_K: return (vi)byte_bits(b, s, 0, 4, v);
    case NP_Q3_K:
        return (vi)(byte_bits(b, 96 + s % 8, s / 8 * 4, 4, v) |
                    byte_bits(b, 104 + s % 4, s / 4 * 2, 2, v) << 4) - 32;
    case NP_Q6_K: return (vi)(word_at(b, 192 + (s & ~(size_t)3), v) << (24 - 8 * (s & 3))) >> 24;
    case NP_IQ4_XS:
        return (vi)(byte_bits(b, 4 + s / 2, s % 2 * 4, 4, v) |
                    (load_u16(b + 2 * NP_PANEL + v * LANES * 2) >> 2 * s & 3) << 4) - 32;
    default: return six_bits(b, s, 0, v);
    }
}

INLINE vf delta(format f, const uint8_t *chunk, size_t column, int v) {
    const uint8_t *block = block_at(f, chunk, column);
    if (has_codebook(f)) return half_at(block, f.delta_at, v) * level_unit(f);
    if (f.type == NP_NVFP4) { /* half of an E4M3 number; the second term is the smaller for a denormal */
        vf normal = (vf)((load_i8(block + column / 16 % 2 * NP_PANEL + v * LANES) << 20) + (119 << 23));
        return -max_f(-normal, 0x1p-7f - 2 * normal);
    }
    if (f.type != NP_MXFP4) return half_at(block, f.delta_at, v);
    vi exponent = load_i8(block + v * LANES) & 255; /* the two smallest would be denormal, and give 0 */
    return (vf)(max_i(exponent - 1, (vi){0}) << 23);
}

/* The minimum of the chunk's group s. It makes up for a zero point that GGUF does not have. */
INLINE vf minimum(format f, const uint8_t *chunk, size_t s, int v) {
    size_t column = s * (size_t)f.group;
    vf stored = half_at(block_at(f, chunk, column), f.delta_at + 2, v), unit = delta(f, chunk, column, v);
    if (f.block != CHUNK) return f.zero_point ? madd(unit, splat((float)f.zero_point), stored) : stored;
    vf low = -stored * to_float(f.type == NP_Q2_K ? (vi)byte_bits(chunk, s, 4, 4, v) : six_bits(chunk, s, 1, v));
    return f.zero_point ? madd(unit * (float)f.zero_point, to_float(scale(f, chunk, s, v)), low) : low;
}

INLINE void read_quantized_row(format f, const uint8_t *panel, int row, int columns, float *out) {
    int v = row / LANES, lane = row % LANES;
    for (size_t column = 0; column < (size_t)columns; column += (size_t)f.group) {
        const uint8_t *chunk = panel + (size_t)(column / CHUNK) * (size_t)chunk_bytes(f);
        size_t at = column % CHUNK, s = at / (size_t)f.group;
        float step = delta(f, chunk, at, v)[lane];
        float floor = f.has_minimum ? minimum(f, chunk, s, v)[lane] : 0;
        if (f.block == CHUNK) step *= (float)scale(f, chunk, s, v)[lane];
        for (size_t i = 0; i < (size_t)f.group; i += 4) {
            uint32_t four = codes(f, chunk, at / 32, at % 32 + i, v)[lane];
            EACH(j, 4) {
                size_t place = i + (size_t)j;
                out[column + (is_crossed(f) ? crossed_column(place) : place)] =
                    step * (float)((int)(four >> 8 * j & 255) - f.zero_point) + floor;
            }
        }
    }
}

#endif
