/* The weight types, as data.
 *
 * A quantized weight is  delta * scale * (code - zero_point) + minimum.  A block has one delta. Each of
 * its groups may have a minimum and, in the 256-value blocks, an integer scale. Q5_1 and Q5_K get a
 * zero point from us, since centred codes can be summed in 16 bits for twice as long.
 *
 * A packed panel holds NP_PANEL rows. It is their GGUF blocks transposed: each 4-byte word of a
 * block, and each 2-byte field outside the words, stands beside the same one of the other rows.
 *
 *     block 0: [field 0 of rows 0..31][word 0 of rows 0..31][word 1 of rows 0..31]...  block 1: ...
 *
 * So a field at byte b of a GGUF block is at byte b * NP_PANEL of a packed one, a vector's 32-bit
 * lanes are rows, and no kernel ever sums across lanes. A float is a block of one value. Fields of five
 * and six bits are then laid out again within their words: see folded.h. Types with a codebook get
 * larger blocks of our own: see levels.h. An NVFP4 block is cut in two, each with a delta for each group.
 */
#ifndef NP_FORMATS_H
#define NP_FORMATS_H

#include <stdbool.h>

#include "api.h"

#define INLINE static inline __attribute__((always_inline))

/* A loop over a compile-time count, which unrolls so that a tile's arrays become registers. */
#ifdef NP_ROLLED
#define EACH(i, count) for (int i = 0, i##_end = (count); i < i##_end; i++)
#elif defined(__clang__) /* which would take GCC's bound as an order to unroll by 32 */
#define EACH(i, count) _Pragma("clang loop unroll(full)") for (int i = 0, i##_end = (count); i < i##_end; i++)
#else
#define EACH(i, count) _Pragma("GCC unroll 32") for (int i = 0, i##_end = (count); i < i##_end; i++)
#endif

#define ROLLED _Pragma("GCC unroll 1")

typedef struct {
    int type;
    int block, bytes;      /* values in a block, and its size */
    int words, words_end;  /* the bytes that are 4-byte words; the rest are 2-byte fields, or one byte */
    int delta_at;          /* the byte where its delta is: f16, or a byte in the FP4 types */
    int group;             /* values that share a scale and a minimum */
    int zero_point, reach; /* reach is the largest size of code - zero_point */
    bool has_minimum;
} format;

#define NP_QUANTIZED(X) \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(MXFP4) X(NVFP4) \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(TQ2_0)

/* Types that are packed into another's panels, and use its kernels. */
#define NP_HELD_AS_OTHERS(X) X(IQ2_XS) X(TQ1_0)
INLINE int held_as(int type) { return type == NP_IQ2_XS ? NP_IQ2_S : type == NP_TQ1_0 ? NP_TQ2_0 : type; }

INLINE format format_of(int type) {
    switch (type) {
    case NP_F32:    return (format){type,   1,   4, 0,   4,   0,  0,   0,   0, false};
    case NP_F16:
    case NP_BF16:   return (format){type,   1,   2, 0,   0,   0,  0,   0,   0, false};
    case NP_Q4_0:   return (format){type,  32,  18, 2,  18,   0, 32,   8,   8, false};
    case NP_Q4_1:   return (format){type,  32,  20, 4,  20,   0, 32,   0,  15, true};
    case NP_Q5_0:   return (format){type,  32,  22, 2,  22,   0, 32,  16,  16, false};
    case NP_Q5_1:   return (format){type,  32,  24, 4,  24,   0, 32,  16,  16, true};
    case NP_Q8_0:   return (format){type,  32,  34, 2,  34,   0, 32, 128, 128, false};
    case NP_IQ4_NL: return (format){type,  32,  18, 2,  18,   0, 32, 128, 128, false};
    case NP_MXFP4:  return (format){type,  32,  17, 1,  17,   0, 32,  12,  12, false};
    case NP_Q2_K:   return (format){type, 256,  84, 0,  80,  80, 16,   0,   3, true};
    case NP_Q3_K:   return (format){type, 256, 110, 0, 108, 108, 16,   4,   4, false};
    case NP_Q4_K:   return (format){type, 256, 144, 4, 144,   0, 32,   0,  15, true};
    case NP_Q5_K:   return (format){type, 256, 176, 4, 176,   0, 32,  16,  16, true};
    case NP_Q6_K:   return (format){type, 256, 210, 0, 208, 208, 16,  32,  32, false};
    case NP_IQ4_XS: return (format){type, 256, 136, 4, 136,   0, 32, 128, 128, false};
    case NP_NVFP4:  return (format){type,  32,  18, 2,  18,   0, 16,  12,  12, false};
    case NP_TQ2_0:  return (format){type, 256,  66, 0,  64,  64, 32,   1,   2, false};
    case NP_IQ1_S:  return (format){type, 256,  70, 0,  68,  68, 32,   9,   9, false};
    case NP_IQ1_M:  return (format){type, 256,  78, 0,  76,  76, 16,   9,   9, false};
    case NP_IQ2_XXS:return (format){type, 256,  98, 0,  96,  96, 32,  43,  43, false};
    case NP_IQ2_S:  return (format){type, 256, 106, 0, 104, 104, 16,  43,  43, false};
    case NP_IQ3_XXS:return (format){type, 256, 122, 0, 120, 120, 32,  31,  31, false};
    case NP_IQ3_S:  return (format){type, 256, 134, 0, 132, 132, 32,  15,  15, false};
    default:        return (format){type,   1,   0, 0,   0,   0,  0,   0,   0, false};
    }
}

/* Whole-byte weights, whose products do not fit in 16 bits for long. */
INLINE bool is_wide(format f) { return f.reach > 64; }

/* The types that levels.h lays out. */
INLINE bool is_crossed(format f) { return f.type == NP_IQ2_XXS || f.type == NP_IQ3_XXS; }
INLINE bool has_codebook(format f) {
    return is_crossed(f) || f.type == NP_IQ1_S || f.type == NP_IQ1_M || f.type == NP_IQ2_S || f.type == NP_IQ3_S;
}

#endif
