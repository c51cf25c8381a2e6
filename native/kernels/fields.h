/* Read a packed block's fields, by the byte where they are in one row's block. `v` picks LANES of its rows. */
#ifndef NP_FIELDS_H
#define NP_FIELDS_H

INLINE vu word_at(const uint8_t *block, size_t byte, int v) {
    return (vu)load(block + byte * NP_PANEL + v * LANES * 4);
}

INLINE vf half_at(const uint8_t *block, int byte, int v) {
    return load_f16(block + byte * NP_PANEL + v * LANES * 2);
}

/* `width` bits of a byte, from bit `shift`. */
INLINE vu byte_bits(const uint8_t *block, size_t byte, size_t shift, int width, int v) {
    return word_at(block, byte & ~(size_t)3, v) >> (8 * (byte & 3) + shift) & ((1u << width) - 1);
}

/* The same bits of each of a word's four bytes, moved from bit `from` to bit `to`. */
INLINE vu quad_bits(vu word, size_t from, int width, size_t to) {
    if (__builtin_constant_p(from) && from == 4 && width == 4 && to == 0) return (vu)((vb)word >> 4);
    vu mask = (0x01010101u * ((1u << width) - 1) << to) + (vu){0};
    if (__builtin_constant_p(from)) return (from > to ? word >> (from - to) : word << (to - from)) & mask;
    return word >> from << to & mask;
}

#endif
