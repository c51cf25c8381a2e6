/* A short causal convolution. Its state is a sequence's last (taps - 1) * dilation rows of input. */
#include <string.h>

#include "ops/stage.h"

/* The input at a segment's nth token. Before its first, that is in the state. */
static const float *input_at(const np_stage *stage, const np_segment *segment, int n) {
    const np_conv *op = &stage->op->conv;
    if (n >= 0) return np_at(stage, &stage->op->in[0], segment->first + n);
    return (const float *)(segment->state + op->offset) + (size_t)((op->taps - 1) * op->dilation + n) * (size_t)stage->op->out.width;
}

static void convolve(const void *context, int token, int thread) {
    const np_stage *stage = context;
    const np_conv *op = &stage->op->conv;
    const np_segment *segment = stage->places[token].segment;
    int width = stage->op->out.width, n = token - segment->first, kept = (op->taps - 1) * op->dilation;
    float *out = np_at(stage, &stage->op->out, token);
    (void)thread;
    for (int tap = 0; tap < op->taps; tap++)
        stage->kernels->multiply_add(input_at(stage, segment, n - kept + tap * op->dilation),
                                     op->weights + (size_t)tap * (size_t)width, tap ? out : op->bias, out, width);
    if (op->function) stage->kernels->activate(op->function, out, NULL, out, width);
    uint8_t *state = np_state_after(segment, n);
    for (int row = 0; state && row < kept; row++)
        memcpy((float *)(state + op->offset) + (size_t)row * (size_t)width, input_at(stage, segment, n + 1 - kept + row),
               sizeof(float) * (size_t)width);
}

static void run(const np_stage *stage) { np_parallel(stage->pool, stage->rows, convolve, stage); }

const np_op_kind np_conv_op = {.run = run};
