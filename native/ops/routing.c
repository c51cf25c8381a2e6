/* Choosing experts, and mixing what they give. Indices are floats, and only TOP_K makes them. */
#include <math.h>

#include "ops/stage.h"

static np_needs top_k_needs(const np_stage *stage) {
    return (np_needs){.each_thread = sizeof(float) * (size_t)(stage->op->in[0].width + stage->op->out.width)};
}

static void top_k(const np_row *r) {
    int count = r->op->in[0].width;
    float *scores = (float *)r->scratch;
    int32_t *best = (int32_t *)(scores + count);
    for (int i = 0; i < count; i++) scores[i] = isnan(r->x[i]) ? -INFINITY : r->x[i];
    np_top_k(r->kernels, scores, count, r->width, best);
    for (int i = 0; i < r->width; i++) r->out[i] = (float)best[i];
}

static void take(const np_row *r) {
    for (int i = 0; i < r->width; i++) r->out[i] = r->x[(int)r->y[i]];
}

static void weighted_sum(const np_row *r) {
    for (int i = 0; i < r->op->in[1].width; i++)
        r->kernels->axpby(r->y[i], r->x + i * r->width, 1, i ? r->out : NULL, r->out, r->width);
}

const np_op_kind np_top_k_op = {.needs = top_k_needs, .row = top_k}, np_take_op = {.row = take},
                 np_weighted_sum_op = {.row = weighted_sum};
