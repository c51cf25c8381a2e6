/* The ATTEND stage: rotate and cache the new keys and values, then attend.
 *
 * A job takes a block of the queries that share a KV head, so it reads that head once for all of
 * them. The softmax is taken over each span of keys by itself and the spans are merged in order.
 * That lets a single token's spans run on different threads, with the same bits as in a batch.
 *
 * A token that sees only chosen blocks has jobs of its own. They copy its keys and values together, a
 * page at a time, and attend to those as if they were the whole text.
 */
#include <math.h>
#include <string.h>

#include "ops/blocks.h"

enum { BLOCK = 96, SPLIT_ROWS = 8 }; /* queries in a job; the most tokens whose spans are jobs */
enum { STORING, ATTENDING, MERGING, PHASES };

/* The work on one segment. The plans lie at the start of the shared scratch. */
typedef struct {
    const np_stage *stage;
    const np_attend *op;
    const np_segment *segment;
    int group;            /* query heads for each KV head */
    int padded;           /* of a query */
    int padded_sums;
    bool sparse;          /* some token has more blocks than it may see */
    int first_row, rows;  /* of its queries, which are those of the segment's last tokens */
    int blocks, block;    /* of each KV head's queries, which run token by token */
    int first_span, spans;
    bool split;           /* each span is a job, and leaves its state in `memory` */
    uint8_t *memory;      /* those states, or the pages of a text that is not cached */
    int jobs[PHASES], first_job[PHASES];
} plan;

/* A softmax part-way, for `block` queries: peaks, totals, then the weighted sums. */
static size_t state_floats(const plan *p) {
    return np_aligned(sizeof(float) * (size_t)p->block * (size_t)(2 + p->padded)) / sizeof(float);
}

static float *peaks_of(const plan *p, float *state) { return state + p->block * p->padded_sums; }
static float *totals_of(const plan *p, float *state) { return peaks_of(p, state) + p->block; }

static int first_key(const np_attend *op, int position) {
    return op->window ? np_max(0, position - op->window + 1) : 0;
}

/* How many of the blocks before a token it does not see. */
static int blocks_hidden(const plan *p, int position) {
    return p->op->block ? np_max(0, (position + 1) / p->op->block - p->stage->op->in[4].width) : 0;
}

/* Among the keys that the token sees, if they are chosen. */
static int last_key(const plan *p, int position) {
    const np_segment *s = p->segment;
    int end = s->count;
    if (p->op->both_ways && s->tokens) return np_min(s->tokens[position - s->position].last, s->position + end - 1);
    position -= blocks_hidden(p, position) * p->op->block;
    return p->op->causal ? position : np_min(end, position + (p->op->window ? p->op->window : end)) - 1;
}

static int first_position(const plan *p) { return p->segment->position + p->segment->count - p->rows; }

static plan plan_of(const np_stage *stage, const np_segment *segment) {
    const np_attend *op = &stage->op->attend;
    bool wanted = stage->op->out.wanted;
    int end = segment->position + segment->count;
    plan p = {.stage = stage, .op = op, .segment = segment, .padded = np_padded_head(op->heads.head_size)};
    p.padded_sums = np_padded_head(op->value_size);
    p.sparse = blocks_hidden(&p, end - 1) > 0;
    p.first_row = wanted ? segment->first_wanted : segment->first;
    p.rows = op->only_stores ? 0 : wanted ? segment->wanted : segment->count;
    p.group = stage->op->out.width / op->value_size / op->kv_heads;
    p.block = np_max(1, np_min(BLOCK, p.rows * p.group));
    while (p.sparse && p.group % p.block) p.block--;
    p.blocks = np_ceil_div(p.rows * p.group, p.block);
    p.first_span = first_key(op, first_position(&p)) / NP_SPAN;
    p.spans = np_ceil_div(p.sparse ? (stage->op->in[4].width + 1) * op->block - 1 : end, NP_SPAN) - p.first_span;
    p.split = op->causal && p.rows <= SPLIT_ROWS && p.spans > 1;
    if (stage->op->in[1].width)
        p.jobs[STORING] = op->kv_heads * (np_ceil_div(end, NP_PAGE) - segment->position / NP_PAGE);
    p.jobs[ATTENDING] = op->kv_heads * p.blocks * (p.split ? p.spans : 1);
    p.jobs[MERGING] = p.split ? op->kv_heads * p.blocks : 0;
    return p;
}

static size_t head_bytes(const np_attend *op) {
    return np_half_bytes(op->kv_type, op->heads.head_size) + (op->viewed ? 0 : np_half_bytes(op->kv_type, op->value_size));
}

size_t np_attend_bytes(const np_attend *op) { return (size_t)op->kv_heads * head_bytes(op); }

static np_head head_in(const np_attend *op, uint8_t *data, int head) {
    return (np_head){.data = data + (size_t)head * head_bytes(op), .type = op->kv_type, .head_size = op->heads.head_size,
                     .value_size = op->value_size, .by_token = op->viewed || op->block, .viewed = op->viewed};
}

void np_erase(const np_program *program, int table, uint8_t *page, int first) {
    static const float zeros[NP_HEAD_SIZE];
    for (const np_op *op = program->ops; op < program->ops + program->op_count; op++) {
        const np_attend *a = &op->attend;
        if (op->kind == NP_CHOOSE_BLOCKS && op->choose_blocks.table == table) np_erase_blocks(&op->choose_blocks, page, first);
        for (int head = 0; op->kind == NP_ATTEND && a->table == table && head < a->kv_heads; head++)
            for (int token = first; token < NP_PAGE; token++)
                program->kernels->store(head_in(a, page + a->offset, head), token, zeros, zeros);
    }
}

static size_t memory_bytes(const plan *p) {
    if (!p->op->causal) return np_aligned(np_attend_bytes(p->op) * (size_t)np_ceil_div(p->segment->count, NP_PAGE));
    return p->split ? sizeof(float) * (size_t)p->jobs[ATTENDING] * state_floats(p) : 0;
}

static size_t plans_bytes(const np_step *step) { return np_aligned(sizeof(plan) * (size_t)step->segment_count); }

static np_needs needs(const np_stage *stage) {
    np_needs total = {.shared = plans_bytes(stage->step)};
    for (int s = 0; s < stage->step->segment_count; s++) {
        plan p = plan_of(stage, &stage->step->segments[s]);
        size_t own = sizeof(float) * (3 * state_floats(&p) + NP_PAGE * (size_t)(p.padded + p.block));
        if (p.sparse) own += head_bytes(p.op);
        total.shared += memory_bytes(&p);
        if (own > total.each_thread) total.each_thread = own;
    }
    return total;
}

/* The plan that one of a phase's jobs belongs to. The index becomes the job's place in that plan. */
static const plan *plan_for(const np_stage *stage, int phase, int *index) {
    const plan *p = (const plan *)stage->shared;
    while (*index >= p->first_job[phase] + p->jobs[phase]) p++;
    *index -= p->first_job[phase];
    return p;
}

static np_head head_at(const plan *p, int page, int head) {
    uint8_t *data = p->op->causal ? p->segment->tables[p->op->table][page] + p->op->offset
                                  : p->memory + (size_t)page * np_attend_bytes(p->op);
    return head_in(p->op, data, head);
}

/* One KV head's new tokens in one page. */
static void store_page(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const plan *p = plan_for(stage, STORING, &index);
    const np_slot *in = stage->op->in;
    int position = p->segment->position, head = index % p->op->kv_heads;
    int page = position / NP_PAGE + index / p->op->kv_heads, at = head * p->op->heads.head_size;
    int end = np_min(p->segment->count, (page + 1) * NP_PAGE - position);
    float *key = (float *)np_scratch(stage, thread);
    for (int i = np_max(0, page * NP_PAGE - position); i < end; i++) {
        int token = p->segment->first + i;
        np_rotate_head(stage, p->op->heads, &in[3], token, np_at(stage, &in[1], token) + at, key);
        const float *value = p->op->viewed ? NULL : np_at(stage, &in[2], token) + head * p->op->value_size;
        stage->kernels->store(head_at(p, page, head), (position + i) % NP_PAGE, key, value);
    }
}

/* The queries of one job. Query i is head i % group of the token i / group. */
typedef struct {
    int head, start, count;
} block;

static block block_of(const plan *p, int index) {
    /* Late tokens cost the most, so they go first and the cheap ones are left for stealing. */
    int start = (p->blocks - 1 - index % p->blocks) * p->block;
    return (block){index / p->blocks, start, np_min(p->block, p->rows * p->group - start)};
}

static int row_of(const plan *p, block b, int i) { return (b.start + i) / p->group; }
static int head_of(const plan *p, block b, int i) { return b.head * p->group + (b.start + i) % p->group; }

static float *query_in(const plan *p, const np_slot *slot, block b, int i) {
    int size = slot->width / (p->group * p->op->kv_heads);
    return np_at(p->stage, slot, p->first_row + row_of(p, b, i)) + head_of(p, b, i) * size;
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
        float *sums = into + i * p->padded_sums;
        p->stage->kernels->axpby(a, sums, b, span + i * p->padded_sums, sums, p->padded_sums);
    }
}

static void finish(const plan *p, block b, float *state) {
    for (int i = 0; i < b.count; i++) {
        float total = totals_of(p, state)[i];
        if (p->op->sinks) total += expf(p->op->sinks[head_of(p, b, i)] - peaks_of(p, state)[i]);
        p->stage->kernels->axpby(1 / total, state + i * p->padded_sums, 0, NULL, query_in(p, &p->stage->op->out, b, i),
                                 p->op->value_size);
    }
}

/* Copy some tokens' keys, or their values, from one page to another. */
static void copy_tokens(int type, int size, const uint8_t *from, int token, uint8_t *to, int place, int count) {
    size_t padded = (size_t)np_padded_head(size), row = type == NP_F16 ? 2 * padded : padded;
    memcpy(to + (size_t)place * row, from + (size_t)token * row, (size_t)count * row);
    for (size_t scales = row * NP_PAGE; scales < np_half_bytes(type, size); scales += 2 * NP_PAGE)
        memcpy(to + scales + 2 * place, from + scales + 2 * token, 2 * (size_t)count);
}

/* One page of what the block's token sees: its chosen blocks, and then the unfinished one. */
static np_head gather_page(const plan *p, block b, int page, uint8_t *memory) {
    const np_attend *op = p->op;
    const np_slot *chosen = &p->stage->op->in[4];
    const float *numbers = np_at(p->stage, chosen, p->first_row + row_of(p, b, 0));
    int position = first_position(p) + row_of(p, b, 0), seen = last_key(p, position) + 1;
    size_t values = np_half_bytes(op->kv_type, op->heads.head_size);
    for (int at = page * NP_PAGE; at < np_min(seen, (page + 1) * NP_PAGE); at += op->block) {
        int count = np_min(op->block, seen - at);
        int token = count < op->block ? position + 1 - count : (int)numbers[at / op->block] * op->block;
        const uint8_t *from = head_at(p, token / NP_PAGE, b.head).data;
        copy_tokens(op->kv_type, op->heads.head_size, from, token % NP_PAGE, memory, at % NP_PAGE, count);
        if (!op->viewed)
            copy_tokens(op->kv_type, op->value_size, from + values, token % NP_PAGE, memory + values, at % NP_PAGE, count);
    }
    return head_in(op, memory, 0);
}

static void attend_span(const plan *p, block b, int span, np_queries queries, float *state, float *scratch) {
    const np_stage *stage = p->stage;
    int head = b.head;
    int first_page = queries.first[0] / NP_PAGE, last_page = queries.last[queries.count - 1] / NP_PAGE;
    clear(p, state);
    queries.sums = state;
    queries.peak = peaks_of(p, state);
    queries.total = totals_of(p, state);
    int end = np_min(last_page + 1, (span + 1) * (NP_SPAN / NP_PAGE));
    for (int page = np_max(first_page, span * (NP_SPAN / NP_PAGE)); page < end; page++) {
        if (p->sparse) {
            np_head gathered = gather_page(p, b, page, (uint8_t *)(scratch + NP_PAGE * (p->padded + p->block)));
            stage->kernels->attend(&queries, gathered, page * NP_PAGE, gathered.data, scratch);
            continue;
        }
        np_head next = page < last_page ? head_at(p, page + 1, head)
                                        : head_at(p, first_page, (head + 1) % p->op->kv_heads);
        stage->kernels->attend(&queries, head_at(p, page, head), page * NP_PAGE, next.data, scratch);
    }
}

static float *shared_state(const plan *p, int index) {
    return (float *)p->memory + (size_t)index * state_floats(p);
}

static void attend_block(const void *context, int index, int thread) {
    const np_stage *stage = context;
    const plan *p = plan_for(stage, ATTENDING, &index);
    const np_slot *in = stage->op->in;
    block b = block_of(p, p->split ? index / p->spans : index);
    float *q = (float *)np_scratch(stage, thread), *state = q + state_floats(p);
    float *merged = state + state_floats(p), *scratch = merged + state_floats(p);
    int first[BLOCK] = {0}, last[BLOCK] = {0};
    for (int i = 0; i < b.count; i++) {
        float *row = q + i * p->padded;
        int position = first_position(p) + row_of(p, b, i);
        int token = p->segment->first + position - p->segment->position;
        np_rotate_head(stage, p->op->heads, &in[3], token, query_in(p, &in[0], b, i), row);
        stage->kernels->axpby(p->op->scale, row, 0, NULL, row, p->op->heads.head_size);
        first[i] = first_key(p->op, position);
        last[i] = last_key(p, position);
    }
    np_queries queries = {.count = b.count, .q = q, .first = first, .last = last, .softcap = p->op->softcap};
    if (p->split) {
        attend_span(p, b, p->first_span + index % p->spans, queries, shared_state(p, index), scratch);
        return;
    }
    clear(p, merged);
    for (int span = first[0] / NP_SPAN; span <= last[b.count - 1] / NP_SPAN; span++) {
        attend_span(p, b, span, queries, state, scratch);
        merge(p, b.count, merged, state);
    }
    finish(p, b, merged);
}

static void merge_block(const void *context, int index, int thread) {
    const plan *p = plan_for(context, MERGING, &index);
    block b = block_of(p, index);
    float *merged = (float *)np_scratch(p->stage, thread);
    clear(p, merged);
    for (int span = 0; span < p->spans; span++)
        merge(p, b.count, merged, shared_state(p, index * p->spans + span));
    finish(p, b, merged);
}

/* It fills the cache even when no result is wanted. */
static void run(const np_stage *stage) {
    plan *plans = (plan *)stage->shared;
    uint8_t *memory = stage->shared + plans_bytes(stage->step);
    int jobs[PHASES] = {0};
    for (int s = 0; s < stage->step->segment_count; s++) {
        plans[s] = plan_of(stage, &stage->step->segments[s]);
        plans[s].memory = memory;
        memory += memory_bytes(&plans[s]);
        for (int phase = 0; phase < PHASES; phase++) {
            plans[s].first_job[phase] = jobs[phase];
            jobs[phase] += plans[s].jobs[phase];
        }
    }
    if (!*stage->resume) np_parallel(stage->pool, jobs[STORING], store_page, stage);
    np_parallel_until(stage, jobs[ATTENDING], attend_block, stage);
    if (!*stage->resume) np_parallel(stage->pool, jobs[MERGING], merge_block, stage);
}

const np_op_kind np_attend_op = {.needs = needs, .run = run};
