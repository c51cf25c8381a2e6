/* Decode the fields of a packed chunk: up to 256 columns of a panel. `v` picks LANES of its rows.
 *
 * The byte offsets are those of the GGUF blocks. Each lane does what scalar code would do for a row.
 */
#ifndef NP_BLOCKS_H
#define NP_BLOCKS_H

#define CHUNK 256

INLINE int chunk_bytes(format f) { return CHUNK / f.block * f.bytes * NP_PANEL; }

/* The block that holds a column. */
INLINE const uint8_t *block_at(format f, const uint8_t *chunk, unsigned column) {
    return f.block == CHUNK ? chunk : chunk + column / 32 * (unsigned)f.bytes * NP_PANEL;
}

INLINE vu word_at(const uint8_t *block, unsigned byte, int v) {
    return (vu)load(block + (size_t)byte * NP_PANEL + v * LANES * 4);
}

INLINE vf half_at(const uint8_t *block, int byte, int v) {
    return load_f16(block + byte * NP_PANEL + v * LANES * 2);
}

/* `width` bits of a byte, from bit `shift`. */
INLINE vu byte_bits(const uint8_t *block, unsigned byte, unsigned shift, int width, int v) {
    return word_at(block, byte & ~3u, v) >> (8 * (byte & 3) + shift) & ((1u << width) - 1);
}

/* The same bits of each of a word's four bytes, moved from bit `from` to bit `to`. */
INLINE vu quad_bits(vu word, unsigned from, int width, unsigned to) {
    if (__builtin_constant_p(from) && from == 4 && width == 4) return (vu)((vb)word >> 4);
    vu mask = (0x01010101u * ((1u << width) - 1) << to) + (vu){0};
    if (__builtin_constant_p(from)) return (from > to ? word >> (from - to) : word << (to - from)) & mask;
    return word >> from << to & mask;
}

INLINE vu non_linear(vu indices) { /* IQ4's sixteen levels, plus 128 */
    static const uint8_t levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                       129, 141, 153, 166, 181, 197, 217, 241};
    return (vu)look_up(levels, (vb)indices);
}

/* The codes of four neighbouring columns, a byte each: 32 * g + i onward, where i < 32. */
INLINE vu codes(format f, const uint8_t *chunk, unsigned g, unsigned i, int v) {
    const uint8_t *b = block_at(f, chunk, 32 * g);
    unsigned words = (unsigned)f.words, nibble = i / 16 * 4;
    switch (f.type) {
    case NP_Q4_0:
    case NP_Q4_1: return quad_bits(word_at(b, words + i % 16, v), nibble, 4, 0);
    case NP_Q5_0:
    case NP_Q5_1:
        return quad_bits(word_at(b, words + 4 + i % 16, v), nibble, 4, 0) |
               quad_bits(word_at(b, words, v), i / 4, 1, 4);
    case NP_Q8_0: return word_at(b, 2 + i, v) ^ 0x80808080;
    case NP_IQ4_NL: return non_linear(quad_bits(word_at(b, 2 + i % 16, v), nibble, 4, 0));
    case NP_IQ4_XS: return non_linear(quad_bits(word_at(b, 8 + 16 * g + i % 16, v), nibble, 4, 0));
    case NP_Q2_K: return quad_bits(word_at(b, 16 + g / 4 * 32 + i, v), g % 4 * 2, 2, 0);
    case NP_Q3_K:
        return quad_bits(word_at(b, 32 + g / 4 * 32 + i, v), g % 4 * 2, 2, 0) |
               quad_bits(word_at(b, i, v), g, 1, 2);
    case NP_Q4_K: return quad_bits(word_at(b, 16 + g / 2 * 32 + i, v), g % 2 * 4, 4, 0);
    case NP_Q5_K:
        return quad_bits(word_at(b, 48 + g / 2 * 32 + i, v), g % 2 * 4, 4, 0) |
               quad_bits(word_at(b, 16 + i, v), g, 1, 4);
    default: /* Q6_K */
        return quad_bits(word_at(b, g / 4 * 64 + g % 2 * 32 + i, v), g / 2 % 2 * 4, 4, 0) |
               quad_bits(word_at(b, 128 + g / 4 * 32 + i, v), g % 4 * 2, 2, 4);
    }
}

/* Q4_K and Q5_K hold eight 6-bit scales (which = 0) and eight minimums (1) in 12 bytes. */
INLINE vi six_bits(const uint8_t *b, unsigned s, unsigned which, int v) {
    if (s < 4) return (vi)byte_bits(b, 4 + 4 * which + s, 0, 6, v);
    return (vi)(byte_bits(b, 8 + s, 4 * which, 4, v) | byte_bits(b, 4 * which + s, 6, 2, v) << 4);
}

/* The integer scale of group s, in a block of 256. */
INLINE vi scale(format f, const uint8_t *b, unsigned s, int v) {
    switch (f.type) {
    case NP_Q2_K: return (vi)byte_bits(b, s, 0, 4, v);
    case NP_Q3_K:
        return (vi)(byte_bits(b, 96 + s % 8, s / 8 * 4, 4, v) |
                    byte_bits(b, 104 + s % 4, s / 4 * 2, 2, v) << 4) - 32;
    case NP_Q6_K: return (vi)(word_at(b, 192 + (s & ~3u), v) << (24 - 8 * (s & 3))) >> 24;
    case NP_IQ4_XS:
        return (vi)(byte_bits(b, 4 + s / 2, s % 2 * 4, 4, v) |
                    (load_u16(b + 2 * NP_PANEL + v * LANES * 2) >> 2 * s & 3) << 4) - 32;
    default: return six_bits(b, s, 0, v);
    }
}

INLINE vf delta(format f, const uint8_t *chunk, unsigned column, int v) {
    return half_at(block_at(f, chunk, column), f.delta_at, v);
}

INLINE vf minimum(format f, const uint8_t *chunk, unsigned s, int v) {
    const uint8_t *b = block_at(f, chunk, s * (unsigned)f.group);
    vf unit = half_at(b, f.delta_at + 2, v);
    switch (f.type) {
    case NP_Q4_1: return unit;
    case NP_Q5_1: return madd(half_at(b, 0, v), splat(16), unit); /* undoes our offset of 16 */
    case NP_Q2_K: return -unit * to_float((vi)byte_bits(b, s, 4, 4, v));
    default: return -unit * to_float(six_bits(b, s, 1, v));
    }
}

INLINE void read_quantized_row(format f, const uint8_t *panel, int row, int columns, float *out) {
    int v = row / LANES, lane = row % LANES;
    for (unsigned column = 0; column < (unsigned)columns; column += (unsigned)f.group) {
        const uint8_t *chunk = panel + (size_t)(column / CHUNK) * (size_t)chunk_bytes(f);
        unsigned at = column % CHUNK, s = at / (unsigned)f.group;
        float step = delta(f, chunk, at, v)[lane];
        if (f.block == CHUNK) step *= (float)scale(f, chunk, s, v)[lane];
        float floor = f.has_minimum ? minimum(f, chunk, s, v)[lane] : 0;
        for (unsigned i = 0; i < (unsigned)f.group; i += 4) {
            uint32_t four = codes(f, chunk, at / 32, at % 32 + i, v)[lane];
            EACH(j, 4) *out++ = step * (float)((int)(four >> 8 * j & 255) - f.offset) + floor;
        }
    }
}

#endif
