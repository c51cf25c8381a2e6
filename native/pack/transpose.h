/* Turn rows into vectors whose lanes are rows. The file that includes this defines LANES, as 4 or 8. */
#ifndef NP_TRANSPOSE_H
#define NP_TRANSPOSE_H

#include "kernels/vectors.h"

typedef uint16_t halves VECTOR;

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) (vu) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) (vu) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* Indices that interleave two vectors from element n, within each 16 bytes. */
#define TWO_PAIRS(n, size) n, n + size, n + 1, n + 1 + size
#if LANES == 8
#include <immintrin.h>
#define WORD_PAIRS(n) TWO_PAIRS(n, 8), TWO_PAIRS(n + 4, 8)
#define HALF_PAIRS(n) TWO_PAIRS(n, 16), TWO_PAIRS(n + 2, 16), TWO_PAIRS(n + 8, 16), TWO_PAIRS(n + 10, 16)

INLINE vu load_sixteens(const uint8_t *from, size_t apart) {
    return (vu)_mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const void *)from)),
                                       _mm_loadu_si128((const void *)(from + apart)), 1);
}
#else
#define WORD_PAIRS(n) TWO_PAIRS(n, 4)
#define HALF_PAIRS(n) TWO_PAIRS(n, 8), TWO_PAIRS(n + 2, 8)

INLINE vu load_sixteens(const uint8_t *from, size_t apart) { return (void)apart, (vu)load(from); }
#endif

/* From 16 bytes of as many rows as a vector holds fields of this size, make a vector of each field.
 * They go `step` bytes apart. Each round interleaves the upper rows with the lower ones. */
INLINE void transpose(int size, const uint8_t *from, size_t stride, void *to, size_t step) {
    int count = 16 / size;
    vu x[8], y[8];
    EACH(i, count) x[i] = load_sixteens(from + (size_t)i * stride, (size_t)count * stride);
    EACH(round, size == 2 ? 3 : 2) {
        EACH(i, count / 2) {
            vu a = x[i], b = x[i + count / 2];
            y[2 * i] = size == 2 ? SHUFFLE(halves, a, b, HALF_PAIRS(0)) : SHUFFLE(vu, a, b, WORD_PAIRS(0));
            y[2 * i + 1] = size == 2 ? SHUFFLE(halves, a, b, HALF_PAIRS(4)) : SHUFFLE(vu, a, b, WORD_PAIRS(2));
        }
        EACH(i, count) x[i] = y[i];
    }
    EACH(i, count) store((uint8_t *)to + (size_t)i * step, (vf)x[i]);
}

/* At least four words of LANES rows. The last four may overlap those before. */
INLINE void transpose_words(int count, const uint8_t *from, size_t stride, void *to, size_t step) {
    for (size_t n = 0; n + 4 < (size_t)count; n += 4) transpose(4, from + 4 * n, stride, (uint8_t *)to + n * step, step);
    transpose(4, from + 4 * (count - 4), stride, (uint8_t *)to + (size_t)(count - 4) * step, step);
}

/* One small field of all a panel's rows. */
INLINE void transpose_field(size_t size, const uint8_t *from, size_t stride, uint8_t *to) {
    for (int row = 0; row < NP_PANEL; row += 8, from += 8 * stride, to += 8 * size)
        EACH(i, 8) memcpy(to + (size_t)i * size, from + (size_t)i * stride, size);
}

/* Write the word at a byte of a packed block. `rows` points to the first word of the vector's rows. */
INLINE void put(uint8_t *rows, int byte, vu word) { store(rows + byte * NP_PANEL, (vf)word); }

#endif
