/* The ATTEND stage: rotate and cache the new keys and values, then attend.
 *
 * A job takes a block of the queries that share a KV head, so it reads that head once for all of
 * them. The softmax is taken over each span of keys by itself and the spans are merged in order.
 * That lets a single token's spans run on different threads, with the same bits as in a batch.
 */
#include <math.h>
#include <string.h>

#include "stage.h"

enum { BLOCK = 96 }; /* queries in a job */

typedef struct {
    const np_stage *stage;
    int kv_heads, group; /* group: query heads for each KV head */
    int padded;
    int blocks, block;   /* of each KV head's queries, which run token by token */
    int first_span, spans;
    bool split;          /* each span is a job, and leaves its state in the shared scratch */
} plan;

/* A softmax part-way, for `block` queries: peaks, totals, then the weighted sums. */
static size_t state_floats(const plan *p) {
    return np_aligned(sizeof(float) * (size_t)p->block * (size_t)(2 + p->padded)) / sizeof(float);
}

static float *peaks_of(const plan *p, float *state) { return state + p->block * p->padded; }
static float *totals_of(const plan *p, float *state) { return peaks_of(p, state) + p->block; }

static int first_key(const np_op *op, int position) {
    return op->window ? np_max(0, position - op->window + 1) : 0;
}

static plan plan_of(const np_stage *stage) {
    const np_op *op = stage->op;
    plan p = {.stage = stage, .padded = np_padded_head(op->head_size)};
    p.kv_heads = op->in[1].width / op->head_size;
    p.group = op->in[0].width / op->in[1].width;
    p.block = np_max(1, np_min(BLOCK, stage->count * p.group));
    p.blocks = np_ceil_div(stage->count * p.group, p.block);
    p.first_span = first_key(op, stage->step->position + stage->first) / NP_SPAN;
    p.spans = np_ceil_div(stage->step->position + stage->step->tokens, NP_SPAN) - p.first_span;
    p.split = stage->count == 1 && p.spans > 1;
    return p;
}

size_t np_cache_bytes(int kv_type, int kv_heads, int head_size) {
    return (size_t)kv_heads * np_head_bytes(kv_type, head_size);
}

np_needs np_attention_needs(const np_stage *stage) {
    plan p = plan_of(stage);
    /* Counting every span from the first makes the need grow only when a new span starts. */
    size_t states = stage->count == 1 ? (size_t)(p.kv_heads * p.blocks) * (size_t)(p.first_span + p.spans) : 0;
    size_t own = 3 * state_floats(&p) + NP_PAGE * (size_t)(p.padded + p.block);
    return (np_needs){sizeof(float) * states * state_floats(&p), sizeof(float) * own};
}

static np_head head_at(const np_stage *stage, int page, int head) {
    int type = stage->program->kv_type, size = stage->op->head_size;
    uint8_t *data = stage->step->pages[page] + stage->op->cache_offset;
    return (np_head){data + (size_t)head * np_head_bytes(type, size), type, size};
}

/* One KV head's new tokens in one page. */
static void store_page(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_op *op = stage->op;
    int position = stage->step->position, head = index % p->kv_heads;
    int page = position / NP_PAGE + index / p->kv_heads;
    int end = np_min(stage->step->tokens, (page + 1) * NP_PAGE - position);
    float *key = (float *)np_scratch(stage, thread);
    for (int token = np_max(0, page * NP_PAGE - position); token < end; token++) {
        int at = head * op->head_size;
        np_rotate_head(stage, &op->in[3], token, np_at(stage, &op->in[1], token) + at, key);
        stage->kernels->store(head_at(stage, page, head), (position + token) % NP_PAGE, key,
                              np_at(stage, &op->in[2], token) + at);
    }
}

/* The queries of one job. Query i is head i % group of the token i / group. */
typedef struct {
    int head, start, count;
} block;

static block block_of(const plan *p, int index) {
    /* Late tokens cost the most, so they go first and the cheap ones are left for stealing. */
    int start = (p->blocks - 1 - index % p->blocks) * p->block;
    return (block){index / p->blocks, start, np_min(p->block, p->stage->count * p->group - start)};
}

static int token_of(const plan *p, block b, int i) { return p->stage->first + (b.start + i) / p->group; }

static float *query_in(const plan *p, const np_slot *slot, block b, int i) {
    int head = b.head * p->group + (b.start + i) % p->group;
    return np_at(p->stage, slot, token_of(p, b, i)) + head * p->stage->op->head_size;
}

static void clear(const plan *p, float *state) {
    memset(state, 0, sizeof(float) * state_floats(p));
    for (int i = 0; i < p->block; i++) peaks_of(p, state)[i] = -INFINITY;
}

static void merge(const plan *p, int count, float *into, float *span) {
    for (int i = 0; i < count; i++) {
        float *peak = &peaks_of(p, into)[i], *total = &totals_of(p, into)[i];
        float other = peaks_of(p, span)[i], a = 1, b = 1;
        if (totals_of(p, span)[i] == 0) continue; /* the query sees none of this span */
        if (other > *peak) {
            a = expf(*peak - other);
            *peak = other;
        } else {
            b = expf(other - *peak);
        }
        *total = a * *total + b * totals_of(p, span)[i];
        float *sums = into + i * p->padded;
        p->stage->kernels->combine(a, sums, b, span + i * p->padded, sums, p->padded);
    }
}

static void finish(const plan *p, block b, float *state) {
    const np_op *op = p->stage->op;
    for (int i = 0; i < b.count; i++)
        p->stage->kernels->combine(1 / totals_of(p, state)[i], state + i * p->padded, 0, NULL,
                                   query_in(p, &op->out, b, i), op->head_size);
}

static void attend_span(const plan *p, int head, int span, np_queries queries, float *state, float *scratch) {
    const np_stage *stage = p->stage;
    int first_page = queries.first[0] / NP_PAGE, last_page = queries.last[queries.count - 1] / NP_PAGE;
    clear(p, state);
    queries.sums = state;
    queries.peak = peaks_of(p, state);
    queries.total = totals_of(p, state);
    int end = np_min(last_page + 1, (span + 1) * (NP_SPAN / NP_PAGE));
    for (int page = np_max(first_page, span * (NP_SPAN / NP_PAGE)); page < end; page++) {
        np_head next = page < last_page ? head_at(stage, page + 1, head)
                                        : head_at(stage, first_page, (head + 1) % p->kv_heads);
        stage->kernels->attend(&queries, head_at(stage, page, head), page * NP_PAGE, next.data, scratch);
    }
}

static float *shared_state(const plan *p, int index) {
    return (float *)p->stage->shared + (size_t)index * state_floats(p);
}

static void attend_block(const void *context, int index, int thread) {
    const plan *p = context;
    const np_stage *stage = p->stage;
    const np_op *op = stage->op;
    block b = block_of(p, p->split ? index / p->spans : index);
    float *q = (float *)np_scratch(stage, thread), *state = q + state_floats(p);
    float *merged = state + state_floats(p), *scratch = merged + state_floats(p);
    int first[BLOCK] = {0}, last[BLOCK] = {0};
    for (int i = 0; i < b.count; i++) {
        float *row = q + i * p->padded;
        np_rotate_head(stage, &op->in[3], token_of(p, b, i), query_in(p, &op->in[0], b, i), row);
        stage->kernels->combine(op->factor, row, 0, NULL, row, op->head_size);
        last[i] = stage->step->position + token_of(p, b, i);
        first[i] = first_key(op, last[i]);
    }
    np_queries queries = {.count = b.count, .q = q, .first = first, .last = last, .softcap = op->softcap};
    if (p->split) {
        attend_span(p, b.head, p->first_span + index % p->spans, queries, shared_state(p, index), scratch);
        return;
    }
    clear(p, merged);
    for (int span = first[0] / NP_SPAN; span <= last[b.count - 1] / NP_SPAN; span++) {
        attend_span(p, b.head, span, queries, state, scratch);
        merge(p, b.count, merged, state);
    }
    finish(p, b, merged);
}

static void merge_block(const void *context, int index, int thread) {
    const plan *p = context;
    block b = block_of(p, index);
    float *merged = (float *)np_scratch(p->stage, thread);
    clear(p, merged);
    for (int span = 0; span < p->spans; span++)
        merge(p, b.count, merged, shared_state(p, index * p->spans + span));
    finish(p, b, merged);
}

void np_attention(const np_stage *stage) {
    plan p = plan_of(stage);
    int position = stage->step->position, jobs = p.kv_heads * p.blocks;
    int pages = np_ceil_div(position + stage->step->tokens, NP_PAGE) - position / NP_PAGE;
    np_parallel(stage->pool, pages * p.kv_heads, store_page, &p);
    np_parallel(stage->pool, p.split ? jobs * p.spans : jobs, attend_block, &p);
    if (p.split) np_parallel(stage->pool, jobs, merge_block, &p);
}
