/* The ops that only move values. */
#include <string.h>

#include "ops/stage.h"

static float *copy(float *to, const float *from, int count) {
    memcpy(to, from, sizeof(float) * (size_t)count);
    return to + count;
}

/* A wanted row, from a value that has every token's. */
static void gather(const np_row *r) {
    copy(r->out, np_at(r->stage, &r->op->in[0], r->stage->places[r->index].token), r->width);
}

/* A wanted row, from as many of its segment's tokens as fill it. */
static void merge(const np_row *r) {
    const np_segment *segment = r->stage->places[r->index].segment;
    int count = r->width / r->op->in[0].width;
    copy(r->out, np_at(r->stage, &r->op->in[0], segment->first + (r->index - segment->first_wanted) * count), r->width);
}

static void slice(const np_row *r) {
    float *out = r->out;
    for (int at = r->op->slice.start; at < r->op->in[0].width; at += r->op->slice.period)
        out = copy(out, r->x + at, r->op->slice.size);
}

static void concat(const np_row *r) {
    int heads = r->op->concat.heads, first = r->op->in[0].width / heads, second = r->op->in[1].width / heads;
    float *out = r->out;
    for (int head = 0; head < heads; head++) out = copy(copy(out, r->x + head * first, first), r->y + head * second, second);
}

static void repeat(const np_row *r) {
    for (float *out = r->out; out < r->out + r->width;) out = copy(out, r->x, r->op->in[0].width);
}

const np_op_kind np_gather_op = {.row = gather}, np_slice_op = {.row = slice}, np_concat_op = {.row = concat},
                 np_repeat_op = {.row = repeat}, np_merge_op = {.row = merge};
