/* The CHOOSE_BLOCKS stage: cache a key for each finished block, and rank the blocks for each query.
 *
 * A page holds its blocks' keys as f32, [dimension][block], since rounding them would change choices.
 * Rows go in waves, so that the scores in hand do not grow with the step.
 */
#include "ops/blocks.h"

#include <math.h>
#include <string.h>

enum { WAVE = 64, RUN = 16 }; /* rows that are scored together; pages in a job */

typedef struct {
    const np_stage *stage;
    int first, rows;
    size_t stride; /* of each row's scores */
} wave;

static int columns_of(const np_choose_blocks *op) { return np_max(16, NP_PAGE / op->block); }

size_t np_blocks_bytes(const np_choose_blocks *op) { return sizeof(float) * (size_t)(columns_of(op) * op->head_size); }

static void store_key(const np_choose_blocks *op, uint8_t *page, int column, const float *key) {
    float *keys = (float *)(page + op->offset);
    for (int i = 0; i < op->head_size; i++) keys[i * columns_of(op) + column] = key ? key[i] : 0;
}

void np_erase_blocks(const np_choose_blocks *op, uint8_t *page, int first) {
    for (int column = first / op->block; column < columns_of(op); column++) store_key(op, page, column, NULL);
}

static int pages_of(const np_step *step) {
    int longest = 0;
    for (int s = 0; s < step->segment_count; s++) longest = np_max(longest, step->segments[s].position + step->segments[s].count);
    return np_ceil_div(longest, NP_PAGE);
}

static size_t scores_of(const np_stage *stage) {
    return (size_t)pages_of(stage->step) * (size_t)(NP_PAGE / stage->op->choose_blocks.block);
}

static np_needs needs(const np_stage *stage) {
    return (np_needs){sizeof(float) * WAVE * scores_of(stage), sizeof(int32_t) * (size_t)stage->op->out.width};
}

static int finished_blocks(const np_stage *stage, int row) { return (np_position(stage, row) + 1) / stage->op->choose_blocks.block; }

/* One row against a run of pages. Neighbouring jobs share the pages. */
static void score(const void *context, int index, int thread) {
    const wave *w = context;
    const np_stage *stage = w->stage;
    const np_choose_blocks *op = &stage->op->choose_blocks;
    int row = w->first + index % w->rows, run = index / w->rows, each = NP_PAGE / op->block;
    int blocks = finished_blocks(stage, row), heads = stage->op->in[0].width / op->head_size;
    float *scores = (float *)stage->shared + (size_t)(row - w->first) * w->stride, some[NP_PAGE];
    (void)thread;
    if (blocks <= stage->op->out.width) return;
    for (int page = run * RUN; page < np_min((run + 1) * RUN, np_ceil_div(blocks, each)); page++) {
        const float *keys = (const float *)(stage->places[row].segment->tables[op->table][page] + op->offset);
        stage->kernels->score_keys(np_at(stage, &stage->op->in[0], row), heads, op->head_size, keys, columns_of(op), some);
        for (int i = 0; i < each; i++) scores[page * each + i] = isnan(some[i]) ? -INFINITY : some[i];
    }
}

static void choose(const void *context, int index, int thread) {
    const wave *w = context;
    const np_stage *stage = w->stage;
    int blocks = finished_blocks(stage, w->first + index), count = stage->op->out.width;
    float *out = np_at(stage, &stage->op->out, w->first + index);
    if (blocks <= count) {
        for (int i = 0; i < count; i++) out[i] = i < blocks ? (float)i : -1;
        return;
    }
    const float *scores = (float *)stage->shared + (size_t)index * w->stride;
    int32_t *best = (int32_t *)np_scratch(stage, thread);
    np_top_k(stage->kernels, scores, blocks, count, best);
    int worst = best[count - 1];
    for (int i = 0; i < blocks; i++)
        if (scores[i] > scores[worst] || (scores[i] == scores[worst] && i <= worst)) *out++ = (float)i;
}

/* It fills the cache even when no result is wanted. */
static void run(const np_stage *stage) {
    const np_choose_blocks *op = &stage->op->choose_blocks;
    for (const np_segment *s = stage->step->segments; s < stage->step->segments + stage->step->segment_count; s++)
        for (int i = op->block - 1 - s->position % op->block; i < s->count; i += op->block)
            store_key(op, s->tables[op->table][(s->position + i) / NP_PAGE], (s->position + i) % NP_PAGE / op->block,
                      np_at(stage, &stage->op->in[1], s->first + i));
    for (int first = 0; first < stage->rows; first += WAVE) {
        wave w = {stage, first, np_min(WAVE, stage->rows - first), scores_of(stage)};
        np_parallel(stage->pool, w.rows * np_ceil_div(pages_of(stage->step), RUN), score, &w);
        np_parallel(stage->pool, w.rows, choose, &w);
    }
}

const np_op_kind np_choose_blocks_op = {.needs = needs, .run = run};
