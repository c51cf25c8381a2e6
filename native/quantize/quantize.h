/* Rounds weights to the block types. cffi reads this file, less the lines that start with #. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* Sums of squares: of the source, of the values as stored, and of their difference. */
typedef struct {
    double signal, stored, noise;
} np_energy;

/* Encodes `count` finite values, which are whole blocks of the GGUF type `type`, and adds to
   `energy`. The noise is not finite if a scale overflowed. Returns 0 for a type that it lacks.
   `importance` weighs the squared error in each of the `columns`, which are whole blocks too.
   It keeps no state, so any number of threads may call it. */
int np_quantize(int type, const float *values, size_t count, const float *importance,
                size_t columns, uint8_t *out, np_energy *energy);

/* Half-precision numbers as floats, exactly. */
void np_widen(const uint16_t *halves, size_t count, float *out);
