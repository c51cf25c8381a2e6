/* The EMBED_NGRAMS stage. Its state is a sequence's last `longest` - 1 ids. */
#include "ops/tables.h"

/* The id of a segment's nth token. Before its first, that is in the state. */
static int32_t id_at(const np_stage *stage, const np_segment *segment, int n) {
    const np_embed_ngrams *op = &stage->op->embed_ngrams;
    if (n >= 0) return stage->step->ids[segment->first + n];
    return segment->position + n < 0 ? op->boundary : ((const int32_t *)(segment->state + op->offset))[op->longest - 1 + n];
}

/* A job is one head of one token, so that rows which are still on disk are waited for together. */
static void gather(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const np_embed_ngrams *op = &stage->op->embed_ngrams;
    int token = index / op->heads, head = index % op->heads, width = stage->op->out.width / op->heads;
    const np_segment *segment = stage->places[token].segment;
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0; back < op->orders[head]; back++) {
        int32_t id = ended ? op->boundary : id_at(stage, segment, token - segment->first - back);
        ended = back && id == op->boundary;
        hash ^= (uint64_t)id * (uint64_t)op->multipliers[back];
    }
    int row = (int)(hash % (uint64_t)op->sizes[head] + (uint64_t)op->offsets[head]);
    np_table_row(stage->kernels, &op->table, row, np_at(stage, &stage->op->out, token) + head * width, np_scratch(stage, thread));
}

static void run(const np_stage *stage) {
    const np_embed_ngrams *op = &stage->op->embed_ngrams;
    np_parallel(stage->pool, stage->rows * op->heads, gather, stage);
    for (const np_segment *s = stage->step->segments; s < stage->step->segments + stage->step->segment_count; s++)
        for (int n = 0; n < s->count; n++)
            for (int i = 0; np_state_after(s, n) && i < op->longest - 1; i++)
                ((int32_t *)(np_state_after(s, n) + op->offset))[i] = id_at(stage, s, n + 1 - (op->longest - 1) + i);
}

static np_needs needs(const np_stage *stage) { return np_table_needs(&stage->op->embed_ngrams.table); }

const np_op_kind np_embed_ngrams_op = {.needs = needs, .run = run};
