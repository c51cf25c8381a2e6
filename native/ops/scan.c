/* A gated recurrence, with or without the delta rule.
 *
 * The columns of a head's state never meet, so it is kept as strips, [key_size][NP_STRIP]. A job takes
 * one strip through a segment's tokens in order, in the first cache. So a token's arithmetic is the same
 * in a prompt as in decoding.
 */
#include <math.h>

#include "ops/stage.h"

static size_t strip_bytes(int key_size) { return sizeof(float) * (size_t)key_size * NP_STRIP; }

size_t np_scan_bytes(int heads, int key_size, int value_size) {
    return (size_t)heads * (size_t)np_ceil_div(value_size, NP_STRIP) * strip_bytes(key_size);
}

static int strips_of(const np_op *op) { return op->in[3].width * np_ceil_div(op->scan.value_size, NP_STRIP); }

static void scan_strip(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const np_scan *op = &stage->op->scan;
    const np_slot *in = stage->op->in;
    const np_segment *segment = &stage->step->segments[index / strips_of(stage->op)];
    int strip = index % strips_of(stage->op), each_head = np_ceil_div(op->value_size, NP_STRIP);
    int head = strip / each_head, column = strip % each_head * NP_STRIP;
    int key_heads = in[1].width / op->key_size;
    int key = (op->grouped ? head / (in[3].width / key_heads) : head % key_heads) * op->key_size;
    int value = head * op->value_size + column;
    size_t at = op->offset + (size_t)strip * strip_bytes(op->key_size);
    np_update update = {.from = (const float *)(segment->state + at), .key_size = op->key_size,
                        .columns = np_min(NP_STRIP, op->value_size - column), .scale = op->scale};
    (void)thread;
    for (int token = segment->first; token < segment->first + segment->count; token++, update.from = update.to) {
        bool sure = segment->sure_state && token < segment->first + segment->sure;
        update.to = (float *)((sure ? segment->sure_state : segment->next_state) + at);
        update.q = np_at(stage, &in[0], token) + key;
        update.k = np_at(stage, &in[1], token) + key;
        update.v = np_at(stage, &in[2], token) + value;
        float decay = np_at(stage, &in[3], token)[head];
        update.decay = decay < -60 ? 0 : expf(decay); /* keeps denormals out of the state */
        update.beta = in[4].width ? np_at(stage, &in[4], token) + head : NULL;
        stage->kernels->scan(&update, np_at(stage, &stage->op->out, token) + value);
    }
}

static void run(const np_stage *stage) {
    np_parallel(stage->pool, stage->step->segment_count * strips_of(stage->op), scan_strip, stage);
}

const np_op_kind np_scan_op = {.run = run};
