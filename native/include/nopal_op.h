/* The C form of a custom op: pass a function of this type as `native=` to `ops.custom`. */
#ifndef NOPAL_OP_H
#define NOPAL_OP_H

#include <stdint.h>

/* One token's work. Later versions only ever add fields at the end. */
typedef struct {
    float *output;
    const float *const *inputs;    /* in the order given to ops.custom */
    const int32_t *input_widths;
    const float *const *constants; /* each flattened in row order */
    const int64_t *constant_sizes;
    int32_t output_width;
    int32_t input_count;
    int32_t constant_count;
} nopal_row;

/* Fills row->output. It is called from several threads at once, without the GIL. */
typedef void nopal_op(const nopal_row *row);

#endif
