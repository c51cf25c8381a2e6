/* What the executor hands to each op.
 *
 * The workspace is  [ordinary values][tail values][shared scratch][each thread's scratch].
 */
#ifndef NP_STAGE_H
#define NP_STAGE_H

#include "kernels/kernels.h"
#include "pool.h"

typedef struct {
    const np_program *program;
    const np_step *step;
    const np_op *op;
    const np_kernels *kernels;
    np_pool *pool;
    int first, count; /* the tokens whose results are needed */
    uint8_t *shared;
    uint8_t *scratch;
    size_t scratch_stride;
} np_stage;

typedef struct {
    size_t shared, each_thread;
} np_needs;

static inline size_t np_aligned(size_t bytes) { return (bytes + 127) / 128 * 128; }

static inline float *np_at(const np_stage *stage, const np_slot *slot, int token) {
    const np_step *step = stage->step;
    size_t rows = (size_t)(slot->tail ? step->wanted : step->tokens);
    size_t before = slot->tail ? stage->program->floats[0] * (size_t)step->tokens : 0;
    size_t row = (size_t)token + rows - (size_t)step->tokens;
    return (float *)step->workspace + before + slot->offset * rows + row * (size_t)slot->width;
}

static inline uint8_t *np_scratch(const np_stage *stage, int thread) {
    return stage->scratch + (size_t)thread * stage->scratch_stride;
}

/* The op's norm on one token's row: as a whole, or head by head. */
void np_normalize(const np_stage *stage, const float *x, float *out);

/* Rotate one head by a token's angles, and copy the values past them. */
void np_rotate_head(const np_stage *stage, const np_slot *angles, int token, const float *x, float *out);

np_needs np_linear_needs(const np_stage *stage);
void np_linear(const np_stage *stage);
np_needs np_attention_needs(const np_stage *stage);
void np_attention(const np_stage *stage);

#endif
