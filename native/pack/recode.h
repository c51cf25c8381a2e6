/* Turn the blocks whose codes cannot be read in registers into those that kernels/levels.h draws.
 * Nothing is rounded. `w` is the words of a GGUF block. */
#ifndef NP_RECODE_H
#define NP_RECODE_H

#include "kernels/folded.h"
#include "pack/codebooks.h"
#include "pack/transpose.h"

#define NIBBLES 0x11111111u
#define BYTES 0x01010101u

INLINE vu bits_at(const vu *w, int bit, int width) { return w[bit / 32] >> bit % 32 & ((1u << width) - 1); }

INLINE int entries_in_group(int type) { return type == NP_IQ3_XXS || type == NP_IQ3_S ? 8 : 4; }

/* The index in the codebook of group g's entry k. */
INLINE vu index_at(int type, const vu *w, int g, int k) {
    switch (type) {
    case NP_IQ1_S: return bits_at(w + g, 8 * k, 8) | (w[8 + g / 2] >> (g % 2 * 16 + 3 * k) & 7) << 8;
    case NP_IQ1_M: return bits_at(w + g, 8 * k, 8) | (w[8 + g / 2] >> (g % 2 * 16 + 4 * k) & 7) << 8;
    case NP_IQ2_XXS: return bits_at(w + 2 * g, 8 * k, 8);
    case NP_IQ2_XS: return bits_at(w + 2 * g, 16 * k, 9);
    case NP_IQ2_S: return bits_at(w + g, 8 * k, 8) | (w[16 + g / 4] >> (g % 4 * 8 + 2 * k) & 3) << 8;
    case NP_IQ3_XXS: return bits_at(w + 2 * g, 8 * k, 8);
    default: return bits_at(w + 2 * g, 8 * k, 8) | (w[16 + g / 4] >> (g % 4 * 8 + k) & 1) << 8;
    }
}

INLINE const uint32_t *codebook_of(int type) {
    switch (type) {
    case NP_IQ2_XXS: return np_codebooks.iq2_xxs;
    case NP_IQ2_XS: return np_codebooks.iq2_xs;
    case NP_IQ2_S: return np_codebooks.iq2_s;
    case NP_IQ3_XXS: return np_codebooks.iq3_xxs;
    case NP_IQ3_S: return np_codebooks.iq3_s;
    default: return np_codebooks.iq1_s;
    }
}

/* Replace indices by entries. Scalar loads beat gathers on AMD's cores, and on Intel's with their
 * microcode for Downfall. The asm keeps a compiler from making vectors of them. */
static __attribute__((noinline)) void look_up_entries(const uint32_t *codebook, vu *indices, int count) {
    for (uint32_t *at = (uint32_t *)indices; at < (uint32_t *)(indices + count); at += 32) EACH(i, 32) {
        uint32_t entry = codebook[at[i]];
        __asm__ volatile("" : "+r"(entry) : : "memory");
        at[i] = entry;
    }
}

/* Of each byte, in its lowest bit. */
INLINE vu parities(vu bytes) {
    EACH(round, 3) bytes ^= bytes >> (4 >> round);
    return bytes & BYTES;
}

/* A group's signs, a byte for each octet. Where GGUF has seven, the eighth makes their count even. */
INLINE vu signs_at(int type, const vu *w, int g) {
    if (type == NP_IQ2_S) return w[8 + g];
    if (type == NP_IQ3_S) return w[18 + g];
    vu sevens = {0};
    EACH(k, 4) {
        vu seven = type == NP_IQ2_XS ? bits_at(w + 2 * g, 16 * k + 9, 7) : bits_at(w + (type == NP_IQ2_XXS ? 2 * g + 1 : 16 + g), 7 * k, 7);
        sevens |= seven << 8 * k;
    }
    return sevens | parities(sevens) << 7;
}

/* Each of a byte's bits, to the bottom of its column's nibble. */
INLINE vu spread(vu byte) {
    byte |= byte << 14;
    return (byte | byte << 7) & NIBBLES;
}

/* Swap byte i of word j with byte j of word i. */
INLINE void cross(vu *o) {
    EACH(round, 2) EACH(pair, 2) {
        int i = round ? pair : 2 * pair, j = i + 1 + round, shift = 8 << round;
        vu swapped = (o[i] >> shift ^ o[j]) & (round ? 0x0000FFFF : 0x00FF00FF);
        o[i] ^= swapped << shift;
        o[j] ^= swapped;
    }
}

INLINE void put_threes(const vu *o, uint8_t *rows, int byte) {
    vu wrong = o[3] ^ FOURTH_OF_THREES(o[0], o[1], o[2]);
    EACH(n, 3) put(rows, byte + 4 * n, o[n] | (wrong << (n + 1) & 8 * NIBBLES));
}

/* The bits that levels.h gathers from all a block's groups. */
typedef struct {
    vu scales, signs, pair;
} gathered;

INLINE void put_ones(int type, const vu *w, int g, const vu *o, uint8_t *rows, gathered *rest) {
    EACH(half, 2) put(rows, 8 * g + 4 * half, o[2 * half] | o[2 * half + 1] << 2);
    vu high = w[8 + g / 2] >> g % 2 * 16;
    if (type == NP_IQ1_S) rest->scales |= (high >> 12 & 15) << 4 * g;
    EACH(k, type == NP_IQ1_M ? 4 : 0) rest->signs |= (high >> (4 * k + 3) & 1) << (4 * g + k);
}

INLINE void put_signed(int type, const vu *w, int g, vu *o, uint8_t *rows, gathered *rest) {
    format f = format_of(held_as(type));
    vu signs = signs_at(type, w, g);
    if (type == NP_IQ2_XXS) signs ^= (spread(w[2 * g + 1] >> 28) & BYTES) << 7;
    if (is_crossed(f)) cross(o);
    EACH(k, 4) {
        vu negative = is_crossed(f) ? signs >> k & NIBBLES : spread(signs >> 8 * k & 255);
        if (type == NP_IQ3_S)
            put(rows, 16 * g + 4 * k, (o[k] | 8 * NIBBLES) ^ ((negative << 4) - negative));
        else
            o[k] |= negative << (type == NP_IQ3_XXS ? 3 : 2);
    }
    if (type == NP_IQ3_XXS) {
        vu all = o[0] ^ o[1] ^ o[2] ^ o[3], upper = all >> 1 & 3 * NIBBLES;
        EACH(k, 3) put(rows, 12 * g + 4 * k, o[k]);
        if (g % 2) put(rows, 96 + g / 2 * 4, rest->pair | upper << 2);
        rest->pair = upper;
        rest->signs |= (all >> 3 & BYTES) << g;
        rest->scales |= w[16 + g] >> 28 << 4 * g;
    } else if (type != NP_IQ3_S) {
        put_threes(o, rows, 12 * g);
    }
}

/* IQ1_M has sixteen scales of three bits, four to a field of 16. Its delta is the fields' top nibbles. */
INLINE void put_iq1_m_scales(const vu *w, uint8_t *rows, uint8_t *deltas) {
    vu delta = {0};
    EACH(half, 2) {
        vu scales = {0};
        EACH(s, 8) scales |= bits_at(w + 12 + half, s / 4 * 16 + s % 4 * 3, 3) << 4 * s;
        put(rows, 68 + 4 * half, scales);
        EACH(field, 2) delta |= bits_at(w + 12 + half, 16 * field + 12, 4) << (8 * half + 4 * field);
    }
    EACH(lane, LANES) ((uint16_t *)deltas)[lane] = (uint16_t)delta[lane];
}

INLINE void recode_codebook(int type, const vu *w, uint8_t *rows, uint8_t *deltas) {
    int each = entries_in_group(type);
    vu entries[64];
    gathered rest = {{0}, {0}, {0}};
    for (int g = 0; g < 8; g++) EACH(k, each) entries[g * each + k] = index_at(type, w, g, k);
    look_up_entries(codebook_of(type), entries, 8 * each);
    for (int g = 0; g < 8; g++) {
        vu o[4];
        EACH(k, 4) o[k] = each == 4 ? entries[4 * g + k] : entries[8 * g + 2 * k] | entries[8 * g + 2 * k + 1] << 4;
        if (type == NP_IQ1_S || type == NP_IQ1_M)
            put_ones(type, w, g, o, rows, &rest);
        else
            put_signed(type, w, g, o, rows, &rest);
    }
    switch (type) {
    case NP_IQ1_S: put(rows, 64, rest.scales); break;
    case NP_IQ1_M: put(rows, 64, rest.signs), put_iq1_m_scales(w, rows, deltas); break;
    case NP_IQ2_XS: EACH(n, 2) put(rows, 96 + 4 * n, w[16 + n]); break;
    case NP_IQ2_S: EACH(n, 2) put(rows, 96 + 4 * n, w[18 + n]); break;
    case NP_IQ3_XXS: put(rows, 112, rest.signs), put(rows, 116, rest.scales); break;
    case NP_IQ3_S: put(rows, 128, w[26]); break;
    }
}

/* TQ1_0 as TQ2_0. Each byte is a fraction of 256, whose first digits in base 3 are codes. */
INLINE void recode_ternary(const vu *w, uint8_t *rows) {
    vu quads[64];
    for (int n = 0; n < 13; n++) {
        int first = n < 8 ? n : n < 12 ? 32 + n : 60, step = n < 8 ? 8 : n < 12 ? 4 : 1;
        vu even = w[n], odd = w[n] >> 8;
        EACH(digit, 5) if (digit < 4 || n < 12) {
            even = (vu)((halves)(even & 0x00FF00FF) * 3);
            odd = (vu)((halves)(odd & 0x00FF00FF) * 3);
            quads[first + digit * step] = (even >> 8 & 0x00030003) | (odd & 0x03000300);
        }
    }
    for (int n = 0; n < 16; n++) {
        const vu *q = quads + n / 8 * 32 + n % 8;
        put(rows, 4 * n, q[0] | q[8] << 2 | q[16] << 4 | q[24] << 6);
    }
}

#endif
