/* How a panel holds codes of five and six bits: in as many bytes as GGUF's, but in half the steps to read.
 *
 * A quad is four neighbouring codes, a byte each. Most quads are the low bits of a word's bytes, and
 * take one mask. The rest are spread over the bits that this leaves:
 *
 *     six bits    word 0   word 1   word 2        five bits   words 0 to 2   word 3     word 4
 *     each byte   33000000 33111111 33222222                  55500000       55733333   66744444
 *                                                             66611111
 *                                                             77722222
 *
 * Those are shifted into line and joined by exclusive or, with one mask at the end. The shifts drag
 * other bits along, so the packer stores whatever makes the result right.
 *
 * These are macros so that the packer can use them on scalars. W(n) is word n.
 */
#ifndef NP_FOLDED_H
#define NP_FOLDED_H

#define UNFOLD_SIX(W, quad) (((quad) < 3 ? W(quad) : W(0) >> 6 ^ W(1) >> 4 ^ W(2) >> 2) & 0x3F3F3F3F)

#define UNFOLD_FIVE(W, quad)                                          \
    (((quad) < 5   ? W(quad)                                          \
      : (quad) < 7 ? W((quad) - 5) >> 5 ^ W((quad) - 2) >> 3          \
                   : W(2) >> 5 ^ W(3) >> 2 ^ W(4) >> 1) & 0x1F1F1F1F)

/* Nibbles with codes of three bits: the spare bits of three words hold those of a fourth. See levels.h. */
#define FOURTH_OF_THREES(a, b, c) ((a) >> 1 ^ (b) >> 2 ^ (c) >> 3)

#endif
