/* How a panel holds the IQ1, IQ2 and IQ3 types.
 *
 * In a file, an index into a codebook of up to 2,048 entries gives each eight columns their levels.
 * No register holds that, and a gather costs more than the product. So a panel holds each weight's
 * level and sign instead, which takes up to a bit more, and one byte shuffle gives its value.
 *
 * An octet is a word of eight nibbles: its low nibbles are one quad, and its high ones the next.
 *
 *                  codes    bytes of a block                                          and a delta
 *     IQ1_S        2 bits   64 codes, 4 scales with a sign each                        70
 *     IQ1_M        2 bits   64 codes, 4 signs, 8 scales                                78
 *     IQ2_XXS      3 bits   96 codes                                                   98
 *     IQ2_S, _XS   3 bits   96 codes, 8 scales                                        106
 *     IQ3_XXS      4 bits   96 codes, 16 + 4 for the fourth octets, 4 scales          122
 *     IQ3_S        4 bits   128 codes, 4 scales                                       134
 *
 * A scale is a nibble n, for 2n + 1. IQ1's signs say whether 1/8 is added to the levels or taken away.
 * Of codes of three bits, a group's fourth octet is folded into the spare bits of the other three.
 *
 * In the XXS types, eight neighbours have an even count of minus signs, and in IQ3_XXS four have an even
 * sum of levels. To use that, their groups are crossed: each eight neighbours lie in the same byte of
 * the four words, and the activations are put in the same order. Then the exclusive or of the words has
 * bits that are known. IQ3_XXS stores only the others, in place of its fourth word. IQ2_XXS flips a sign
 * for each set bit of the group's scale, and finds the scale again as the counts that are odd.
 */
#ifndef NP_LEVELS_H
#define NP_LEVELS_H

#include "kernels/fields.h"
#include "kernels/folded.h"

/* The column whose weight, and activation, stands at a place in a crossed group. */
INLINE size_t crossed_column(size_t place) { return place % 4 * 8 + place / 8 + (place & 4); }

/* The same pointer, for words that are to be read again rather than held in registers. */
INLINE const uint8_t *again(const uint8_t *words) {
    if (REGISTERS < 32) __asm__(" " : "+r"(words));
    return words;
}

/* Bit 6 of each byte is set if the signs of an IQ2_XXS group's eight neighbours are odd. */
INLINE vu odd_signs(const uint8_t *words, int v) {
    vu a = word_at(words, 0, v), b = word_at(words, 4, v), c = word_at(words, 8, v);
    vu all = a ^ b ^ c ^ FOURTH_OF_THREES(a, b, c);
    return (all ^ all << 4) & 0x40404040;
}

/* Octet k of group g, in a type that has three words for each group. */
INLINE vu octet(format f, const uint8_t *block, size_t g, size_t k, int v) {
    const uint8_t *words = opaque(block + 12 * g * NP_PANEL);
    if (k < 3) return word_at(words, 4 * k, v);
    words = again(words);
    vu a = word_at(words, 0, v), b = word_at(words, 4, v), c = word_at(words, 8, v);
    if (f.type == NP_IQ2_S) return FOURTH_OF_THREES(a, b, c);
    if (f.type == NP_IQ2_XXS) return FOURTH_OF_THREES(a, b, c) ^ odd_signs(words, v);
    vu pair = word_at(block, 96 + g / 2 * 4, v), sign = quad_bits(word_at(block, 112, v), g, 1, 3);
    return a ^ b ^ c ^ ((g % 2 ? pair >> 1 : pair << 1) & 0x66666666) ^ sign ^ sign << 4;
}

/* 2 in each byte if the bit is clear. */
INLINE vu two_unless(vu word, size_t bit) { return ~(vu)((vi)(word << (31 - bit)) >> 31) & 0x02020202; }

/* As `codes`, in blocks.h. */
INLINE vu level_codes(format f, const uint8_t *block, size_t g, size_t i, int v) {
    static const uint8_t iq2[16] = {51, 68, 86, 0, 35, 18, 0, 0, 51, 68, 86, 0, 35, 18, 0, 0};   /* 8, 25, 43 */
    static const uint8_t iq3[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0}; /* GGUF's, halved */
    size_t nibble = i & 4;
    if (f.type == NP_IQ1_S || f.type == NP_IQ1_M) {
        vu levels = quad_bits(word_at(opaque(block + 8 * g * NP_PANEL), i / 16 * 4, v), nibble + i / 8 % 2 * 2, 2, 3);
        return levels | two_unless(word_at(block, 64, v), 4 * g + (f.type == NP_IQ1_S ? 3 : i / 8));
    }
    if (f.type == NP_IQ3_S) return quad_bits(word_at(opaque(block + 16 * g * NP_PANEL), i / 8 * 4, v), nibble, 4, 1);
    return (vu)look_up(f.type == NP_IQ3_XXS ? iq3 : iq2, (vb)quad_bits(octet(f, block, g, i / 8, v), nibble, 4, 0));
}

INLINE vi level_scale(format f, const uint8_t *block, size_t s, int v) {
    if (f.type == NP_IQ2_XXS) /* the product brings the four bits together at its top */
        return (vi)(odd_signs(again(opaque(block + 12 * s * NP_PANEL)), v) * 0x00408102 >> 27 | 1);
    vu word = word_at(block, (size_t)(f.delta_at - 128 / f.group) + s / 8 * 4, v);
    vu twice = __builtin_constant_p(s) && s % 8 ? word >> (s % 8 * 4 - 1) : word >> s % 8 * 4 << 1;
    return (vi)((twice & (f.type == NP_IQ1_S ? 14 : 30)) | 1);
}

/* What the stored delta is multiplied by, since levels and scales are held as whole numbers. */
INLINE float level_unit(format f) { return f.type == NP_IQ3_S ? 1 : f.type == NP_IQ3_XXS ? 0.5f : 0.125f; }

#endif
