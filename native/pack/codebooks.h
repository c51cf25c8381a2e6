/* The IQ types' codebooks. An entry's low nibbles are the levels of its first four columns, and its
 * high nibbles those of any others. */
#ifndef NP_CODEBOOKS_H
#define NP_CODEBOOKS_H

#include <stdint.h>

typedef struct {
    uint32_t iq1_s[2048], iq2_xxs[256], iq2_xs[512], iq2_s[1024], iq3_xxs[256], iq3_s[512];
} codebooks;

extern codebooks np_codebooks; /* filled when the library is loaded */

#endif
