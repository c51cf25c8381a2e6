/* Rotary position embeddings. */
#include <math.h>
#include <string.h>

#include "ops/stage.h"

/* The angle is rounded to f32 before its cosine is taken, as it was in training. */
static void angles(const np_row *r) {
    const np_angles *op = &r->op->angles;
    bool is_long = op->long_frequencies && r->stage->places[r->index].segment->length > op->long_after;
    const float *frequencies = is_long ? op->long_frequencies : op->frequencies;
    const np_token *token = np_token_of(r->stage, r->index);
    int pairs = r->width / 2, position = np_position(r->stage, r->index);
    if (op->axes) position -= r->stage->places[r->index].segment->lag;
    for (int i = 0; i < pairs; i++) {
        float angle = (float)((op->axes && token ? token->axes[op->axes[i]] : position) + op->shift) * frequencies[i];
        r->out[i] = cosf(angle) * op->magnitude;
        r->out[pairs + i] = sinf(angle) * op->magnitude;
    }
}

void np_rotate_head(const np_stage *stage, np_rotate heads, const np_slot *table, int row, const float *x, float *out) {
    int turned = table->width;
    if (turned) stage->kernels->rotate(x, np_at(stage, table, row), turned / 2, heads.halves, out);
    memcpy(out + turned, x + turned, sizeof(float) * (size_t)(heads.head_size - turned));
}

static void rotate(const np_row *r) {
    for (int at = 0; at < r->width; at += r->op->rotate.head_size)
        np_rotate_head(r->stage, r->op->rotate, &r->op->in[1], r->index, r->x + at, r->out + at);
}

const np_op_kind np_angles_op = {.row = angles}, np_rotate_op = {.row = rotate};
