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
    int size = count / r->op->top_k.groups, k = r->width / r->op->top_k.groups;
    for (int group = 0; group < r->op->top_k.groups; group++) {
        np_top_k(r->kernels, scores + group * size, size, k, best);
        for (int i = 0; i < k; i++) r->out[group * k + i] = (float)(group * size + best[i]);
    }
}

static void mask(const np_row *r) {
    for (int i = 0; i < r->width; i++) r->out[i] = 0;
    for (int i = 0; i < r->op->in[0].width; i++) r->out[(int)r->x[i]] = 1;
}

static void take(const np_row *r) {
    for (int i = 0; i < r->width; i++) r->out[i] = r->x[(int)r->y[i]];
}

static void weighted_sum(const np_row *r) {
    for (int i = 0; i < r->op->in[1].width; i++)
        r->kernels->axpby(r->y[i], r->x + i * r->width, 1, i ? r->out : NULL, r->out, r->width);
}

const np_op_kind np_top_k_op = {.needs = top_k_needs, .row = top_k}, np_take_op = {.row = take},
                 np_weighted_sum_op = {.row = weighted_sum}, np_mask_op = {.row = mask};
