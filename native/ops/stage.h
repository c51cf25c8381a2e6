/* What the executor hands to each op, and what each op gives it.
 *
 * The workspace is  [every token's values][wanted values][places][shared scratch][each thread's scratch].
 */
#ifndef NP_STAGE_H
#define NP_STAGE_H

#include "kernels/kernels.h"
#include "pool.h"

/* Where a row comes from. */
typedef struct {
    const np_segment *segment;
    int token; /* among the step's */
} np_place;

typedef struct {
    const np_program *program;
    const np_step *step;
    const np_op *op;
    const np_kernels *kernels;
    np_pool *pool; /* NULL in `needs` */
    int threads;
    int rows; /* of the result */
    const np_place *places;
    uint8_t *shared;
    uint8_t *scratch;
    size_t scratch_stride;
    int32_t *resume; /* the step's */
    double deadline;
} np_stage;

typedef struct {
    size_t shared, each_thread;
} np_needs;

/* One row of an op that treats each by itself. `x` and `y` are its first inputs' rows, if it has them. */
typedef struct {
    const np_stage *stage;
    const np_op *op;
    const np_kernels *kernels;
    int index, width;
    const float *x, *y;
    float *out;
    uint8_t *scratch;
} np_row;

/* An op has `run` or `row`. It has `needs` if it uses scratch. */
typedef struct {
    np_needs (*needs)(const np_stage *stage);
    void (*run)(const np_stage *stage);
    void (*row)(const np_row *row);
} np_op_kind;

static inline size_t np_aligned(size_t bytes) { return (bytes + 127) / 128 * 128; }

static inline size_t np_start(const np_program *program, const np_step *step, const np_slot *slot) {
    if (!slot->wanted) return slot->offset * (size_t)step->tokens;
    return program->floats[0] * (size_t)step->tokens + slot->offset * (size_t)step->wanted;
}

static inline float *np_at(const np_stage *stage, const np_slot *slot, int row) {
    size_t start = np_start(stage->program, stage->step, slot);
    return (float *)stage->step->workspace + start + (size_t)row * (size_t)slot->width;
}

static inline int np_position(const np_stage *stage, int row) {
    np_place place = stage->places[row];
    return place.segment->position + place.token - place.segment->first;
}

static inline const np_token *np_token_of(const np_stage *stage, int row) {
    np_place place = stage->places[row];
    return place.segment->tokens ? place.segment->tokens + place.token - place.segment->first : NULL;
}

/* Where to leave the recurrent state after a segment's nth token, if anywhere. */
static inline uint8_t *np_state_after(const np_segment *segment, int n) {
    return n + 1 == segment->count ? segment->next_state : n + 1 == segment->sure ? segment->sure_state : NULL;
}

/* np_parallel, for an op's last or longest phase. It may leave `resume` set, to be called again. The op
 * must then skip the phases before, and find the shared scratch as it left it. */
void np_parallel_until(const np_stage *stage, int count, np_job *job, const void *context);

static inline uint8_t *np_scratch(const np_stage *stage, int thread) {
    return stage->scratch + (size_t)thread * stage->scratch_stride;
}

static inline void np_normalize(const np_kernels *kernels, const np_norm *norm, const float *x, float *out, int width) {
    np_norm run = *norm;
    for (int at = 0; at < width; at += run.size) {
        kernels->norm(&run, x + at, out + at);
        if (run.separate && run.weight) run.weight += run.size;
        if (run.separate && run.bias) run.bias += run.size;
    }
}

/* Rotate one head by a row of angles, if there are any, and copy the values past them. */
void np_rotate_head(const np_stage *stage, np_rotate heads, const np_slot *angles, int row, const float *x, float *out);

#endif
